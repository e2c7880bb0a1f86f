"""Funnels and latent effects, against marginal likelihoods integrated on a grid."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from known import assert_logs
from numpyro import plate, sample
from scipy import special, stats

import rbjax as rb


def on_grid(log_likelihood, prior, nuisance, at):
    """log RB of a first parameter, from a likelihood of two whose priors are independent."""
    shares = (np.arange(400) + 0.5) / 400
    # Crowding toward both ends keeps the tails of the priors on the grid.
    levels, weights = (1 - np.cos(np.pi * shares)) / 2, np.sin(np.pi * shares)
    weights /= weights.sum()

    def integrated(values):
        terms = [log_likelihood(value, nuisance.ppf(levels)) for value in values]
        return special.logsumexp(terms, 1, b=weights)

    return integrated(at) - special.logsumexp(integrated(prior.ppf(levels)), b=weights)


ERRORS = np.array([1.0, 0.6, 2.0, 0.8, 1.5, 1.1])
EFFECTS = np.array([2.1, -0.3, 1.0, 0.9, -1.8, 0.4])


def trials(effects):
    mean, spread = sample("mean", dist.Normal(0, 2)), sample("spread", dist.HalfCauchy(1))
    with plate("trials", len(effects)):
        sample(
            "seen", dist.Normal(sample("effect", dist.Normal(mean, spread)), ERRORS), obs=effects
        )


def trials_given(spread, mean):
    sd = np.hypot(np.asarray(spread)[..., None], ERRORS)
    return stats.norm.logpdf(EFFECTS, np.asarray(mean)[..., None], sd).sum(-1)


def test_a_centred_funnel():
    model, data = rb.from_numpyro(trials, EFFECTS)
    beliefs = rb.infer(model, data, ["spread", "mean"])
    at, spread, mean = np.array([0, 1, 6.0]), stats.halfcauchy(), stats.norm(0, 2)
    want = on_grid(trials_given, spread, mean, at)
    assert_logs(beliefs["spread"].log_ratio(at), want, 0.01)
    swapped = on_grid(lambda mean, spread: trials_given(spread, mean), mean, spread, at)
    assert_logs(beliefs["mean"].log_ratio(at), swapped, 0.01)


def test_the_effect_of_one_group():
    belief = rb.infer(*rb.from_numpyro(trials, EFFECTS), "effect[0]")
    spread = stats.halfcauchy.ppf((np.arange(4000) + 0.5) / 4000)[:, None, None]
    covariance = 4 + spread**2 * np.eye(6)
    seen = covariance + np.diag(ERRORS**2)
    gain = np.linalg.solve(seen, covariance[..., :1])[..., 0]
    evidence = -(np.linalg.slogdet(seen)[1] + np.linalg.inv(seen) @ EFFECTS @ EFFECTS) / 2
    variance, at = covariance[:, 0, 0], np.array([[-2.0], [1], [5]])
    after = stats.norm.pdf(at, gain @ EFFECTS, (variance - (gain * covariance[:, 0]).sum(1)) ** 0.5)
    want = np.log(after @ special.softmax(evidence) / stats.norm.pdf(at, 0, variance**0.5).mean(1))
    assert_logs(belief.log_ratio(at[:, 0]), want, 0.01)


def test_a_poisson_mixed_model_with_hundreds_of_groups():
    rng = np.random.default_rng(1)
    group = rng.permutation(np.repeat(np.arange(150), 2))
    counts = rng.poisson(np.exp(0.5 + 0.4 * rng.normal(size=150)[group]))

    def model(group, counts):
        mean, spread = sample("mean", dist.Normal(0.5, 0.2)), sample("spread", dist.HalfNormal(0.5))
        z = sample("z", dist.Normal().expand([150]))
        sample("counts", dist.Poisson(jnp.exp(mean + spread * z[group])), obs=counts)

    totals, repeats = np.unique(np.bincount(group, counts), return_counts=True)
    z = np.linspace(-6, 6, 61)

    def given(spread, mean):
        logs = mean[:, None, None] + spread * z
        terms = totals[:, None] * logs - 2 * np.exp(logs) - z**2 / 2
        return np.log(np.exp(terms).sum(-1)) @ repeats

    at = np.array([0, 0.4, 0.9])
    belief = rb.infer(*rb.from_numpyro(model, group, counts), "spread")
    want = on_grid(given, stats.halfnorm(scale=0.5), stats.norm(0.5, 0.2), at)
    assert_logs(belief.log_ratio(at), want, 0.01)


def test_a_discrete_latent_for_each_observation():
    y = np.r_[stats.norm.ppf(np.linspace(0.05, 0.95, 20)), 2.2, 3.0, 3.5, 4.1]

    def model():
        share, shift = sample("share", dist.Beta(2, 2)), sample("shift", dist.Normal(2, 2))
        with plate("rows", len(y)):
            sample("y", dist.Normal(shift * sample("kind", dist.Bernoulli(share))), obs=y)

    def given(shift, share):
        mixed = np.outer(share, stats.norm.pdf(y, shift)) + np.outer(1 - share, stats.norm.pdf(y))
        return np.log(mixed).sum(1)

    at = np.array([0.0, 3, 6])
    want = on_grid(given, stats.norm(2, 2), stats.beta(2, 2), at)
    assert_logs(rb.infer(*rb.from_numpyro(model), "shift").log_ratio(at), want, 0.01)


def test_a_badly_scaled_and_collinear_design():
    rng = np.random.default_rng(2)
    X = (rng.normal(size=(40, 1)) + 1e-3 * rng.normal(size=(40, 5))) * [1e4, 1, 1e-3, 10, 1]
    y = X @ [1e-4, 1, 0, 0, -1] + rng.normal(size=40)
    model = rb.Model(lambda b: -b @ b / 200, lambda b, y: -((y - X @ b) ** 2) / 2, np.zeros(5))
    covariance = np.linalg.inv(X.T @ X + np.eye(5) / 100)
    posterior = stats.norm((covariance @ X.T @ y)[0], covariance[0, 0] ** 0.5)
    at = posterior.ppf([1e-9, 0.5, 0.99])
    want = posterior.logpdf(at) - stats.norm.logpdf(at, 0, 10)
    assert_logs(rb.infer(model, y, "theta[0]").log_ratio(at), want, 0.01)
