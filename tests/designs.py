"""Models for the tests of studies, with their closed forms."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import rbjax as rb


def define_normal_model(n, mean=None):
    mu = numpyro.sample("mu", dist.Normal(0, 1))
    numpyro.sample("mean", dist.Normal(mu, n**-0.5), obs=mean)


def build_normal_model(n):
    return rb.from_numpyro(define_normal_model, float(n), 0.0)[0]


def compute_normal_log_ratio(mean, n, at):
    posterior = stats.norm(n * mean / (n + 1), (n + 1) ** -0.5)
    return posterior.logpdf(at) - stats.norm.logpdf(at)


def define_binomial_model(a, b, n, k=None):
    p = numpyro.sample("p", dist.Beta(a, b))
    numpyro.sample("k", dist.Binomial(n, p), obs=k)


def assert_mean_is_close(result, expected, tolerance=0.0):
    """Assert that every mean is within four standard errors, plus `tolerance`, of `expected`."""
    assert not result.failed
    excesses = jax.tree.map(
        lambda m, s, e: abs(m - e) - 4 * s, result.mean, result.stderr, expected
    )
    assert np.max(jax.tree.leaves(excesses)) <= tolerance, f"{result}\nexpected {expected}"
