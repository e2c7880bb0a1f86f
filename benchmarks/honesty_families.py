"""Families of random problems whose log ratios are known without rbjax.

A family is a NumPyro model, a quantity, `draw(rng)` for the model's arguments, and
`solve(**arguments)` for some values of ψ and the true log ratio as a function. Observed sites are
named after their arguments. Large samples enter by their sufficient statistics.
"""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from honesty_draws import (
    Family,
    Solution,
    build_log_ratio,
    draw_conflict,
    draw_estimate,
    draw_log_uniform,
    draw_regression,
    draw_sample,
    draw_sample_size,
    draw_scale,
    round_count,
    select_test_points,
    solve_by_quadrature,
    update_normal,
)
from numpyro import deterministic, sample
from scipy import special, stats


def define_normal(m, s, se, x):
    sample("x", dist.Normal(sample("mu", dist.Normal(m, s)), se), obs=x)


def solve_normal(m, s, se, x):
    posterior = update_normal(m, s, se, x)
    return select_test_points((m, s), posterior), build_log_ratio(
        stats.norm(m, s), stats.norm(*posterior)
    )


def solve_square(m, s, se, x):
    posterior = update_normal(m, s, se, x)

    def compute_folded_log_density(v, centre, sd):
        return np.logaddexp(*(stats.norm.logpdf(k * v**0.5, centre, sd) for k in (1, -1)))

    return (
        select_test_points((m, s), posterior) ** 2,
        lambda v: compute_folded_log_density(v, *posterior) - compute_folded_log_density(v, m, s),
    )


def solve_sign(m, s, se, x):
    centre, sd = update_normal(m, s, se, x)
    return np.array(
        [0.0, 1.0]
    ), lambda v: special.log_ndtr((2 * v - 1) * centre / sd) - special.log_ndtr((2 * v - 1) * m / s)


def define_bounded(m, s, se, x):
    sample("x", dist.Normal(sample("mu", dist.TruncatedNormal(m, s, low=0.0)), se), obs=x)


def draw_bounded(rng):
    s = draw_scale(rng)
    m, se = (
        s * rng.uniform(-2, 4),
        s * draw_log_uniform(rng, 0.1, 10) / draw_sample_size(rng) ** 0.5,
    )
    return {"m": m, "s": s, "se": se, "x": rng.choice([se, np.hypot(s, se)]) * draw_conflict(rng)}


def solve_bounded(m, s, se, x):
    centre, sd = update_normal(m, s, se, x)
    log_mass_ratio = special.log_ndtr(centre / sd) - special.log_ndtr(m / s)
    at = abs(select_test_points((m, s), (max(centre, 0), sd / max(1, -centre / sd))))
    return np.r_[0, at], lambda v: solve_normal(m, s, se, x)[1](v) - log_mass_ratio


def define_heavy_prior(df, m, s, se, x):
    sample("x", dist.Normal(sample("mu", dist.StudentT(df, m, s)), se), obs=x)


def solve_heavy_prior(df, m, s, se, x):
    return solve_by_quadrature(stats.t(df, m, s).logpdf, stats.norm(x, se).logpdf, (m, s), (x, se))


def define_outliers(m, s, se, x):
    sample("x", dist.Cauchy(sample("mu", dist.Normal(m, s)), se), obs=x)


def draw_outliers(rng):
    arguments = draw_estimate(rng)
    return arguments | {
        "x": arguments["x"]
        + arguments["se"] * rng.standard_cauchy(3) * draw_log_uniform(rng, 1, 30)
    }


def solve_outliers(m, s, se, x):
    def compute_log_likelihood(v):
        return stats.cauchy.logpdf(x, v[:, None], se).sum(1)

    return solve_by_quadrature(
        stats.norm(m, s).logpdf, compute_log_likelihood, (m, s), *((value, se) for value in x)
    )


def define_proportion(a, b, n, k):
    sample("k", dist.Binomial(n, sample("p", dist.Beta(a, b))), obs=k)


def draw_proportion(rng):
    (a, b), n = draw_log_uniform(rng, 0.2, 1e3, 2), draw_sample_size(rng)
    p = rng.beta(a, b) if rng.random() < 0.5 else special.expit(5 * rng.normal())
    return {"a": a, "b": b, "n": n, "k": int(rng.binomial(n, p))}


def locate_log_odds(a, b):
    """Return the centre and width of the log of a ratio of gamma variables."""
    return np.log(a / b), min((1 / a + 1 / b) ** 0.5, 0.6)


def solve_proportion(a, b, n, k):
    at = special.expit(
        np.clip(
            select_test_points(locate_log_odds(a, b), locate_log_odds(a + k, b + n - k)), -60, 15
        )
    )
    return at, build_log_ratio(stats.beta(a, b), stats.beta(a + k, b + n - k))


def define_simplex(a, n, k):
    sample("k", dist.Multinomial(n, sample("p", dist.Dirichlet(a))), obs=k)


def draw_simplex(rng):
    a, n = draw_log_uniform(rng, 0.5, 100, 3), draw_sample_size(rng)
    return {
        "a": a,
        "n": n,
        "k": rng.multinomial(n, rng.dirichlet(a if rng.random() < 0.5 else [1] * 3)),
    }


def define_rates(a, b, exposure, k):
    sample("k", dist.Poisson(sample("rate", dist.Gamma(a, b)) * exposure), obs=k)


def draw_rates(rng, shape=()):
    a, unit = draw_log_uniform(rng, 0.3, 300, shape), draw_scale(rng)
    exposure = draw_sample_size(rng) * draw_log_uniform(rng, 0.1, 1, shape) / unit
    rate = unit * np.exp(np.clip(draw_conflict(rng, shape) / (1 + a) ** 0.5, -8, 2.5))
    return {"a": a, "b": a / unit, "exposure": exposure, "k": rng.poisson(rate * exposure)}


def solve_rate(a, b, exposure, k):
    pairs = (a, b), (a + k, b + exposure)
    at = np.exp(select_test_points(*((np.log(u / v), min(u**-0.5, 0.6)) for u, v in pairs)))
    return at, build_log_ratio(*(stats.gamma(u, scale=1 / v) for u, v in pairs))


def solve_rate_ratio(a, b, exposure, k):
    pairs = (a, b), (a + k, b + exposure)
    logs = [np.add(locate_log_odds(*u), [np.log(v[1] / v[0]), 0]) for u, v in pairs]
    return np.exp(select_test_points(*logs)), build_log_ratio(
        *(stats.betaprime(*u, scale=v[1] / v[0]) for u, v in pairs)
    )


def define_uniform_bound(m, s, n, largest):
    upper_bound = sample("top", dist.LogNormal(m, s))
    distribution = dist.TransformedDistribution(
        dist.Beta(n, 1.0), dist.transforms.AffineTransform(0.0, upper_bound)
    )
    sample("largest", distribution, obs=largest)


def draw_uniform_bound(rng):
    m, s = np.log(draw_scale(rng)), draw_log_uniform(rng, 0.1, 3)
    return {
        "m": m,
        "s": s,
        "n": float(draw_sample_size(rng)),
        "largest": np.exp(m + np.clip(s * draw_conflict(rng), -9, 9)),
    }


def solve_uniform_bound(m, s, n, largest):
    z = (np.log(largest) - m) / s
    evidence = np.log(special.erfcx((z + n * s) / 2**0.5) / 2) - z * z / 2
    if z + n * s < 0:
        evidence = special.log_ndtr(-z - n * s) + n * s * (z + n * s / 2)
    at = largest * np.exp(np.r_[-0.5, np.array([0.3, 2, 9, 50]) / (n + 1 / s), 1])
    return at, lambda v: np.where(v >= largest, -n * np.log(v / largest) - evidence, -np.inf)


def define_normal_sample(m, weight, a, b, n, mean, squares):
    variance = sample("variance", dist.InverseGamma(a, b))
    mu = sample("mu", dist.Normal(m, (variance / weight) ** 0.5))
    sample("mean", dist.Normal(mu, (variance / n) ** 0.5), obs=mean)
    sample("squares", dist.Gamma((n - 1) / 2, 0.5 / variance), obs=squares)
    return variance, mu


def update_normal_sample(m, weight, a, b, n, mean, squares):
    total = weight + n
    extra = squares + weight * n / total * (mean - m) ** 2
    return (m, weight, a, b), (m + n / total * (mean - m), total, a + n / 2, b + extra / 2)


def solve_student_t(*parameters: tuple) -> Solution:
    """Solve for tuples of a centre, a relative precision and the noise's inverse gamma prior."""
    locations = [(m, (b / a / weight) ** 0.5) for m, weight, a, b in parameters]
    return select_test_points(*locations), build_log_ratio(
        *(stats.t(2 * s[2], *p) for s, p in zip(parameters, locations, strict=True))
    )


def solve_deviation(**arguments):
    pairs = [parameter_set[2:] for parameter_set in update_normal_sample(**arguments)]
    at = np.exp(select_test_points(*((np.log(b / a), min(a**-0.5, 0.6)) for a, b in pairs)) / 2)
    return at, lambda v: build_log_ratio(*(stats.invgamma(a, scale=b) for a, b in pairs))(v**2)


def define_separate_priors(m, weight, a, b, n, mean, squares):
    variance = sample("variance", dist.InverseGamma(a, b))
    mu = sample("mu", dist.Normal(m, (b / a / weight) ** 0.5))
    sample("mean", dist.Normal(mu, (variance / n) ** 0.5), obs=mean)
    sample("squares", dist.Gamma((n - 1) / 2, 0.5 / variance), obs=squares)


def solve_separate_priors(m, weight, a, b, n, mean, squares):
    df, s = 2 * a + n - 1, (b / a / weight) ** 0.5
    se = ((2 * b + squares) / n / df) ** 0.5
    return solve_by_quadrature(
        stats.norm(m, s).logpdf, stats.t(df, mean, se).logpdf, (m, s), (mean, se)
    )


def define_groups(m, s, unit, se, x):
    mu, tau = sample("mu", dist.Normal(m, s)), sample("tau", dist.HalfCauchy(unit))
    sample("x", dist.Normal(mu, jnp.sqrt(tau**2 + se**2)), obs=x)


def draw_groups(rng):
    arguments = draw_estimate(rng)
    unit, se = (
        arguments["s"] * draw_log_uniform(rng, 0.1, 10),
        arguments["se"] * draw_log_uniform(rng, 0.5, 2, 6),
    )
    x = arguments["x"] + np.hypot(se, unit * draw_log_uniform(rng, 1e-3, 30)) * rng.normal(size=6)
    return arguments | {"unit": unit, "se": se, "x": x}


def solve_groups(m, s, unit, se, x):
    def compute_log_likelihood(u):
        w = 1 / (np.exp(2 * np.clip(u, -300, 300))[:, None] + se**2)
        mean = w @ x / w.sum(1)
        within = np.log(w).sum(1) - np.log(w.sum(1)) - (w * (x - mean[:, None]) ** 2).sum(1)
        return within / 2 + stats.norm.logpdf(mean, m, (s**2 + 1 / w.sum(1)) ** 0.5)

    at, reference = solve_by_quadrature(
        stats.hypsecant(np.log(unit)).logpdf, compute_log_likelihood, (np.log(unit), 1)
    )
    return np.exp(at), lambda v: reference(np.log(v))


def define_point_null(probability, m, s, se, x):
    effect, present = (
        sample("effect", dist.Normal(m, s)),
        sample("present", dist.Bernoulli(probability)),
    )
    sample("x", dist.Normal(present * effect, se), obs=x)


def draw_null(rng):
    arguments = draw_estimate(rng) | {"probability": special.expit(3 * rng.normal())}
    return arguments | ({"x": arguments["se"] * draw_conflict(rng)} if rng.random() < 0.6 else {})


def solve_null(probability, m, s, se, x):
    log_evidences = stats.norm.logpdf(x, [0, m], [se, np.hypot(s, se)])
    ratios = log_evidences - special.logsumexp(log_evidences, b=[1 - probability, probability])
    return np.array([0.0, 1.0]), lambda v: ratios[v.astype(int)]


def define_population(mean, p, observed_count):
    sample("observed_count", dist.Binomial(sample("N", dist.Poisson(mean)), p), obs=observed_count)


def draw_population(rng):
    mean, p = float(draw_sample_size(rng)), rng.uniform(0.05, 0.95)
    return {
        "mean": mean,
        "p": p,
        "observed_count": round_count(mean * p + (mean * p) ** 0.5 * draw_conflict(rng)),
    }


def solve_population(mean, p, observed_count):
    unobserved_mean = mean * (1 - p)
    at = np.maximum(
        select_test_points(
            (mean, mean**0.5), (observed_count + unobserved_mean, unobserved_mean**0.5)
        ).round(),
        0,
    )
    return (
        at,
        lambda v: (
            stats.binom.logpmf(observed_count, v, p)
            - stats.poisson.logpmf(observed_count, mean * p)
        ),
    )


def define_regression(s, a, b, n, root, projected, squares, w):
    variance = sample("variance", dist.InverseGamma(a, b))
    beta = sample("beta", dist.Normal(0.0, s * variance**0.5))
    sample("projected", dist.Normal(root @ beta, variance**0.5), obs=projected)
    sample("squares", dist.Gamma((n - len(s)) / 2, 0.5 / variance), obs=squares)


def define_prediction(s, a, b, n, root, projected, squares, w):
    beta = sample("beta", dist.Normal(0.0, s * (b / a) ** 0.5))
    deterministic("fit", w @ beta)
    sample("projected", dist.Normal(root @ beta, (b / a) ** 0.5), obs=projected)


def fit_ridge(s, root, projected, w):
    """Return the posterior mean and relative precision of w·β, and the penalised residual sum."""
    left, values, right = np.linalg.svd(root * s)
    rotated_w, y, shrinkage = right @ (w * s), left.T @ projected, 1 / (1 + values**2)
    return rotated_w @ (values * shrinkage * y), 1 / (rotated_w**2 @ shrinkage), y**2 @ shrinkage


def solve_regression(s, a, b, n, root, projected, squares, w):
    centre, weight, extra = fit_ridge(s, root, projected, np.eye(len(s))[0])
    return solve_student_t(
        (0, s[0] ** -2, a, b), (centre, weight, a + n / 2, b + (squares + extra) / 2)
    )


def solve_prediction(s, a, b, n, root, projected, squares, w):
    centre, weight, _ = fit_ridge(s, root, projected, w)
    locations = (0, np.linalg.norm(w * s) * (b / a) ** 0.5), (centre, (b / a / weight) ** 0.5)
    return select_test_points(*locations), build_log_ratio(
        *(stats.norm(*location) for location in locations)
    )


FAMILIES = {
    "normal mean": Family(define_normal, "mu", draw_estimate, solve_normal),
    "squared mean": Family(define_normal, lambda t: t["mu"] ** 2, draw_estimate, solve_square),
    "sign of a mean": Family(define_normal, lambda t: t["mu"] > 0, draw_estimate, solve_sign),
    "bounded mean": Family(define_bounded, "mu", draw_bounded, solve_bounded),
    "Student prior": Family(
        define_heavy_prior,
        "mu",
        lambda r: draw_estimate(r) | {"df": draw_log_uniform(r, 0.5, 8)},
        solve_heavy_prior,
    ),
    "Cauchy data": Family(define_outliers, "mu", draw_outliers, solve_outliers),
    "proportion": Family(define_proportion, "p", draw_proportion, solve_proportion),
    "Poisson rate": Family(define_rates, "rate", draw_rates, solve_rate),
    "uniform ceiling": Family(define_uniform_bound, "top", draw_uniform_bound, solve_uniform_bound),
    "population size": Family(define_population, "N", draw_population, solve_population),
    "share of three": Family(
        define_simplex,
        "p[0]",
        draw_simplex,
        lambda a, n, k: solve_proportion(a[0], a[1:].sum(), n, k[0]),
        2,
    ),
    "rate ratio": Family(
        define_rates,
        lambda t: jnp.divide(*t["rate"]),
        lambda r: draw_rates(r, 2),
        solve_rate_ratio,
        2,
    ),
    "sample mean": Family(
        define_normal_sample,
        "mu",
        draw_sample,
        lambda **arguments: solve_student_t(*update_normal_sample(**arguments)),
        2,
    ),
    "sample deviation": Family(
        define_normal_sample, lambda t: t["variance"] ** 0.5, draw_sample, solve_deviation, 2
    ),
    "separate priors": Family(define_separate_priors, "mu", draw_sample, solve_separate_priors, 2),
    "group spread": Family(define_groups, "tau", draw_groups, solve_groups, 2),
    "null or not": Family(define_point_null, "present", draw_null, solve_null, 2),
    "coefficient of 5": Family(
        define_regression, "beta[0]", lambda r: draw_regression(r, 5), solve_regression, 6
    ),
    "prediction from 10": Family(
        define_prediction, "fit", lambda r: draw_regression(r, 10), solve_prediction, 10
    ),
}
