"""Applied models on simulated data, each in the parameterisation that suits NUTS best."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from models import Case
from numpyro import deterministic, sample


def sample_scaled(name, count, scale=1.0):
    """Non-centred effects, for groups with few data."""
    tau = sample(f"{name}_sd", dist.HalfNormal(scale))
    return tau * sample(name, dist.Normal().expand([count]))


def sample_centered(name, count, scale=1.0):
    return sample(
        name, dist.Normal(0, sample(f"{name}_sd", dist.HalfNormal(scale))).expand([count])
    )


def sample_predictor(X):
    effect = sample("effect", dist.Normal())
    rest = sample("rest", dist.Normal(0, 2).expand([X.shape[1] - 1]))
    return X @ jnp.concatenate([effect[None], rest])


def crossed(X, subject, item, y):
    mean = sample_predictor(X) + sample_centered("subject", 48)[subject]
    mean += sample_centered("item", 32)[item]
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(2))), obs=y)


def nested(X, pupil_class, y):
    classes = sample_scaled("school", 20).repeat(4) + sample_scaled("class", 80)
    mean = sample_predictor(X) + classes[pupil_class]
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(2))), obs=y)


def correlated_slopes(times, y):
    beta = sample("beta", dist.Normal(0, 5).expand([2]))
    scales = sample("scales", dist.HalfNormal(2).expand([2]))
    cholesky = sample("cholesky", dist.LKJCholesky(2, 2.0))
    deterministic("correlation", cholesky[1, 0])
    effects = beta + sample("z", dist.Normal().expand([len(y), 2])) @ (scales[:, None] * cholesky).T
    mean = effects[:, :1] + effects[:, 1:] * times
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(2))), obs=y)


def cluster_trial(X, cluster, y):
    logits = sample_predictor(X) + sample_scaled("cluster", 40)[cluster]
    sample("y", dist.Bernoulli(logits=logits), obs=y)


def repeated_counts(X, patient, y):
    log_rate = sample_predictor(X) + sample_centered("patient", 60)[patient]
    sample("y", dist.Poisson(jnp.exp(log_rate + sample_scaled("visit", len(y)))), obs=y)


def frailty(X, center, times, is_observed):
    shape = sample("shape", dist.LogNormal(0, 0.5))
    log_rate = sample_predictor(X) + sample_scaled("center", 30)[center]
    survival = dist.Weibull(jnp.exp(-log_rate / shape), shape)
    sample("times", dist.RightCensoredDistribution(survival, 1 - is_observed), obs=times)


def penalized_spline(X, basis, y):
    mean = sample_predictor(X) + basis @ sample_scaled("spline", basis.shape[1], 5.0)
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(2))), obs=y)


def item_response(correct):
    discrimination = sample("discrimination", dist.LogNormal(0, 0.5).expand([correct.shape[1]]))
    difficulty = sample("difficulty", dist.Normal(0, 2).expand([correct.shape[1]]))
    deterministic("gap", difficulty[0] - difficulty[1])
    ability = sample("ability", dist.Normal().expand([len(correct), 1]))
    sample("correct", dist.Bernoulli(logits=discrimination * (ability - difficulty)), obs=correct)


def volatility(y):
    effect, floor = sample("effect", dist.Normal()), sample("floor", dist.HalfNormal())
    shock, memory, _ = sample("weights", dist.Dirichlet(jnp.ones(3)))

    def update_variance(variance, value):
        return floor + shock * (value - effect) ** 2 + memory * variance, variance

    variances = jax.lax.scan(update_variance, floor / (1 - shock - memory), y)[1]
    sample("y", dist.Normal(effect, jnp.sqrt(variances)), obs=y)


def epidemic(cases):
    contact, recovery = (sample(name, dist.LogNormal(-1, 1)) for name in ("contact", "recovery"))
    seed, size = sample("seed", dist.Beta(1, 100)), sample("size", dist.Gamma(2, 0.1))
    deterministic("reproduction", contact / recovery)

    def advance_day(state, _):
        infections = state[0] * -jnp.expm1(-contact * state[1])
        return (state[0] - infections, state[1] * jnp.exp(-recovery) + infections), infections

    infections = jax.lax.scan(advance_day, (1 - seed, seed), length=len(cases))[1]
    sample("cases", dist.NegativeBinomial2(5000 * infections + 0.1, size), obs=cases)


def build_cases():
    generator = np.random.default_rng(2028)
    normal = generator.normal

    def draw_design(row_count, effect):
        X = np.column_stack([normal(size=(row_count, 3)), np.ones(row_count)])
        return X, X @ [effect, 0.3, -0.2, 0.5]

    def draw_groups(group_count, size, scale):
        group = np.arange(group_count).repeat(size)
        return group, normal(0, scale, group_count)[group]

    cases = {}
    (X, mean), (subject, by_subject) = draw_design(48 * 32, 0.06), draw_groups(48, 32, 0.8)
    item = np.tile(np.arange(32), 48)
    y = normal(mean + by_subject + normal(0, 0.5, 32)[item])
    cases["crossed"] = crossed, (X, subject, item, y), "effect", 0.0
    (X, mean), (pupil_class, by_class) = draw_design(800, 0.2), draw_groups(80, 10, 0.3)
    y = normal(mean + by_class + draw_groups(20, 40, 0.3)[1])
    cases["three levels"] = nested, (X, pupil_class, y), "class_sd", 0.15
    times, effects = np.linspace(0, 2, 8), normal(size=(24, 2)) @ [[1.0, 0.3], [0, 0.6]]
    y = normal(effects[:, :1] + effects[:, 1:] * times, 0.7)
    cases["correlated slopes"] = correlated_slopes, (times, y), "correlation", 0.0
    (X, mean), (cluster, by_cluster) = draw_design(1000, 0.15), draw_groups(40, 25, 0.5)
    y = 1 * (generator.logistic(mean + by_cluster) > 0)
    cases["cluster trial"] = cluster_trial, (X, cluster, y), "effect", 0.0
    (X, mean), (patient, by_patient) = draw_design(240, 0.1), draw_groups(60, 4, 0.7)
    y = generator.poisson(np.exp(normal(1 + mean + by_patient, 0.3)))
    cases["repeated counts"] = repeated_counts, (X, patient, y), "effect", 0.0
    (X, mean), (center, by_center) = draw_design(450, 0.12), draw_groups(30, 15, 0.4)
    times = (generator.exponential(size=450) / np.exp(mean + by_center)) ** (1 / 1.3)
    cases["frailty"] = frailty, (X, center, np.minimum(times, 1), 1 * (times < 1)), "effect", 0.0
    (X, mean), x = draw_design(300, 0.08), generator.random(300)
    basis = np.cos(np.pi * x[:, None] * np.arange(1, 21)) / np.arange(1, 21) ** 2
    y = normal(mean + np.sin(7 * x), 0.6)
    cases["penalised spline"] = penalized_spline, (X, basis, y), "effect", 0.0
    correct = 1 * (generator.logistic(normal(size=(150, 1)) - np.linspace(-1, 1.5, 8)) > 0)
    cases["item response"] = item_response, (correct,), "gap", 0.0
    y, variance = np.zeros(500), 1.0
    for index in range(500):
        y[index] = normal(0.08, variance**0.5)
        variance = 0.2 + 0.2 * (y[index] - 0.08) ** 2 + 0.6 * variance
    cases["GARCH"] = volatility, (y,), "effect", 0.0
    counts = generator.negative_binomial(20, 20 / (20 + 250 / np.cosh(np.arange(-25, 35) / 7) ** 2))
    cases["epidemic"] = epidemic, (counts,), "reproduction", 2.0
    return {
        name: Case(model, dict(zip(model.__code__.co_varnames, arguments, strict=False)), *rest)
        for name, (model, arguments, *rest) in cases.items()
    }


CASES = build_cases()
