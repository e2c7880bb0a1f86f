"""Sampled beliefs against closed forms, and the planner's choice of the sampler."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import special, stats

import rbjax as rb

SAMPLING = rb.Method(sampling=True)
ROW_COUNT, COLUMN_COUNT = 6, 5
TABLE = np.random.default_rng(0).normal(size=(ROW_COUNT, COLUMN_COUNT))
TABLE += 0.7 + np.linspace(-1, 1, ROW_COUNT)[:, None]
LOG_SCALES = np.linspace(-12, 2.5, 200)


def assert_within_error(belief, values, expected):
    errors = abs(belief.log_ratio(values) - expected) / np.maximum(abs(expected) / 10, 1)
    assert errors.max() <= belief.error <= 0.05


def sample_crossed_effects(y):
    mean, tau, omega = (
        sample("mean", dist.Normal()),
        *(sample(n, dist.HalfNormal()) for n in ("tau", "omega")),
    )
    rows = sample("rows", dist.Normal(0, tau).expand([ROW_COUNT, 1]))
    columns = omega * sample("columns", dist.Normal().expand([COLUMN_COUNT]))
    sample("y", dist.Normal(mean + rows + columns, 1), obs=y)


def compute_crossed_likelihood(tau, omega, mean=None):
    """The log likelihood by strata. Without `mean`, that is integrated out."""
    by_row, by_column = 1 + COLUMN_COUNT * tau**2, 1 + ROW_COUNT * omega**2
    variance = (by_row + by_column - 1) / TABLE.size + (mean is None)
    terms = (ROW_COUNT - 1) * np.log(by_row) + TABLE.size * TABLE.mean(1).var() / by_row
    terms = (
        terms
        + (COLUMN_COUNT - 1) * np.log(by_column)
        + TABLE.size * TABLE.mean(0).var() / by_column
    )
    return stats.norm.logpdf(TABLE.mean(), mean or 0, variance**0.5) - terms / 2


def test_crossed_effects_are_sampled():
    model, data = rb.from_numpyro(sample_crossed_effects, TABLE)
    scales = np.exp(LOG_SCALES)
    weights = special.softmax(LOG_SCALES - scales**2 / 2)

    def integrate(tau, mean=None):
        terms = compute_crossed_likelihood(tau[:, None], scales, mean)
        return special.logsumexp(terms, 1, b=weights)

    log_evidence = special.logsumexp(integrate(scales), b=weights)
    beliefs = rb.infer(model, data, ["tau", "mean"])
    assert beliefs["tau"].method.sampling
    taus, means = np.array([0, 0.2, 0.8, 2.5]), np.array([-1.5, 0, 0.7, 2.5])
    assert_within_error(beliefs["tau"], taus, integrate(taus) - log_evidence)
    expected = [special.logsumexp(integrate(scales, mean), b=weights) for mean in means]
    assert_within_error(beliefs["mean"], means, np.array(expected) - log_evidence)


@functools.cache
def build_means():
    return rb.Model(lambda mu: -(mu @ mu) / 2, lambda mu, x: -8 * (x - mu) ** 2, np.zeros(3))


def test_far_tails_are_sampled_on_request_whatever_was_asked_before():
    x = np.array([0.5, 0.0, 1.0])
    first, second = (rb.infer(build_means(), x, "theta[0]", method=SAMPLING) for _ in range(2))
    posterior, values = stats.norm(x[0] * 16 / 17, 17**-0.5), np.array([0, 0.5, 1.5, 4.0])
    assert_within_error(first, values, posterior.logpdf(values) - stats.norm.logpdf(values))
    assert first.lrse == pytest.approx(x[0], abs=0.01)
    actual = second.assess(between=(3, 4)).log_ratio
    assert actual == pytest.approx(
        posterior.logsf(3) - np.log(stats.norm.sf(3) - stats.norm.sf(4)), rel=0.005
    )
    assert second.log_ratio(4.0) == first.log_ratio(4.0)
    assert second.assess(between=(-np.inf, 30)).log_posterior_odds == np.inf


def test_a_sampled_method_is_replaced_by_quadrature_under_jit():
    x = np.array([0.5, 0.0, 1.0])
    method = rb.infer(build_means(), x, "theta[0]", method=SAMPLING).method
    infer = functools.partial(rb.infer, build_means(), psi="theta[0]")
    assert not jax.eval_shape(lambda x: infer(x, method=method), x).method.sampling
    with pytest.raises(rb.InputError, match="eager"):
        jax.eval_shape(lambda x: infer(x, method=SAMPLING), x)


def test_the_ratio_at_a_bound_is_its_limit_beyond_the_panels_of_the_prior():
    def log_likelihood(scale, x):
        return -(10 * jnp.log1p(scale**2) + x / (1 + scale**2)) / 2

    model = rb.Model(lambda scale: -scale, log_likelihood, 1.0, dist.constraints.positive)
    expected = rb.infer(model, 40.0, method=rb.Method()).log_ratio(np.array([0, 1.0]))
    assert_within_error(rb.infer(model, 40.0, method=SAMPLING), np.array([0, 1.0]), expected)


def test_separate_modes_are_refused():
    model = rb.Model(lambda mu: -(mu @ mu) / 2, lambda mu, x: -50 * (x - mu @ mu) ** 2, np.zeros(1))
    with pytest.raises(rb.AccuracyError, match="separate modes"):
        rb.infer(model, 2.0, method=SAMPLING)
