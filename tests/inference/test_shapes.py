"""Quantities with no simple chart: norms, maxima and absolute values."""

import jax.numpy as jnp
import known
import numpy as np
import pytest
from known import assert_logs
from scipy import special, stats

import rbjax as rb


def test_a_norm():
    x, at = np.array([1.0, -2, 0.5, 0]), np.array([0.01, 1.5, 7])
    mean, sd = known.normal_update(x, sd=2)
    posterior = stats.ncx2(4, mean @ mean / sd**2, scale=sd**2)
    want = posterior.logpdf(at**2) - stats.chi2.logpdf(at**2, 4, scale=4)
    belief = rb.infer(known.means(4, sd=2), x, jnp.linalg.norm)
    assert_logs(belief.log_ratio(at), want, belief.error)
    assert_logs(belief.log_ratio(0), want[0], 0.01)


def test_the_spread_of_several_means():
    x, at = np.array([3.0, 2, 5]), np.array([0.01, 1.5, 9])
    mean, sd = known.normal_update(x)
    posterior = stats.ncx2(2, 3 * mean.var() / sd**2, scale=sd**2 / 3)
    belief = rb.infer(known.means(3), x, jnp.var)
    want = posterior.logpdf(at) - stats.chi2.logpdf(at, 2, scale=1 / 3)
    assert_logs(belief.log_ratio(at), want, belief.error)


def test_a_maximum():
    def log_density(at, mean, sd):
        below = stats.norm.logcdf(at[:, None], mean, sd)
        hazards = stats.norm.logpdf(at[:, None], mean, sd) - below
        return below.sum(1) + special.logsumexp(hazards, 1)

    x, at = np.array([1.0, 4, 3.5]), np.array([-2.0, 2, 5])
    belief = rb.infer(known.means(3), x, jnp.max, tolerance=0.05)
    want = log_density(at, *known.normal_update(x)) - log_density(at, np.zeros(3), 1)
    assert_logs(belief.log_ratio(at), want, belief.error)


def test_an_absolute_difference():
    x, at = np.array([0.3, 1.9]), np.array([0, 1e-5, 1, 9])
    mean, sd = known.normal_update(x)
    posterior = stats.foldnorm(np.ptp(mean) / (sd * 2**0.5), scale=sd * 2**0.5)
    belief = rb.infer(known.means(2), x, lambda mu: abs(mu[0] - mu[1]))
    assert_logs(belief.log_ratio(at), posterior.logpdf(at) - stats.halfnorm.logpdf(at, 0, 2**0.5))


def test_a_quantity_that_cannot_be_sliced_is_refused():
    with pytest.raises(rb.AccuracyError, match="not monotone"):
        rb.infer(known.means(2), [0.0, 1.0], lambda mu: jnp.sin(3 * mu).sum())
