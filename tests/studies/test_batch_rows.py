"""An unusual row among many typical ones gets the answer of `infer`.

`test_calibration.py` runs further kinds of rows against the benchmark's references.
"""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import stats

import rbjax as rb

UNUSUAL_INDEX = 1  # with 512 rows or more, the pilot sample has only even indices


def test_a_distant_mode_of_the_likelihood_alone_moves_the_lrse():
    model = rb.Model(lambda mu: -(mu**2) / 50, lambda mu, y: -jnp.log1p((y - mu) ** 2), 0.0)
    y = np.random.default_rng(0).normal(size=(512, 41))
    y[UNUSUAL_INDEX, :21] -= 35  # the prior leaves this mode a posterior probability near 1e-7
    scores = rb.Batch(model, None, lambda belief: belief.lrse)(y)
    grid = np.linspace(-40, 5, 9001)
    expected = grid[np.log1p((y[:4, :, None] - grid) ** 2).sum(1).argmin(1)]
    assert expected[UNUSUAL_INDEX] < -30
    np.testing.assert_allclose(scores.values[:4], expected, atol=0.01)


def test_masked_nan_raises_and_a_changed_closure_is_planned_again():
    scale = np.array(1.0)

    def log_likelihood(mu, y):
        return jnp.where(y > -10, -((y - mu) ** 2) / 2, 0.0)

    model = rb.Model(lambda mu: -((mu / scale) ** 2) / 2, log_likelihood, 0.0)
    batch = rb.Batch(model, None, lambda belief: belief.log_ratio(0.0))
    y = np.random.default_rng(1).normal(0, 0.5, (512, 4))
    for value in (1.0, 3.0):
        scale[...] = value
        marginal = stats.norm(0, np.hypot(value, 0.5))
        expected = stats.norm.logpdf(y.mean(1), 0, 0.5) - marginal.logpdf(y.mean(1))
        np.testing.assert_allclose(batch(y).values, expected, atol=0.01)
    y[UNUSUAL_INDEX, 0] = np.nan
    with pytest.raises(rb.InputError, match=f"Data set {UNUSUAL_INDEX}.*NaN"):
        batch(y)


def test_a_support_that_reads_the_data_is_each_rows_own():
    def define_model(y):
        sample("y", dist.Normal(sample("mu", dist.Uniform(y.min() - 1, y.max() + 1))), obs=y)

    y = np.random.default_rng(2).normal(0, 0.7, (12, 4))
    model, _ = rb.from_numpyro(define_model, y[0])
    scores = rb.Batch(model, "mu", lambda belief: belief.log_ratio(0.0))({"y": y})
    likelihood, lower, upper = stats.norm(y.mean(1), 0.5), y.min(1) - 1, y.max(1) + 1
    evidence = (likelihood.cdf(upper) - likelihood.cdf(lower)) / (upper - lower)
    np.testing.assert_allclose(scores.values, likelihood.logpdf(0) - np.log(evidence), atol=0.01)
