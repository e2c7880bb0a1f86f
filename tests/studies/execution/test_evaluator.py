"""Each replicate is accurate to the tolerance, run again, or counted as failed."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from designs import build_normal_model, compute_normal_log_ratio, define_binomial_model
from scipy import special, stats

import rbjax as rb
from rbjax.belief.query_checks import run_with_query_checks

RNG = np.random.default_rng(0)


def test_far_data_and_far_values_are_run_again_even_behind_a_comparison():
    def score(belief):
        return belief.log_ratio(0.0) < -3

    batch, means = rb.Batch(build_normal_model(20), "mu", score), RNG.normal(0, 0.2, 600)
    assert batch({"mean": means}).reruns < 10
    means[:3] = 2.5, -9, 30
    result = batch(pd.DataFrame({"mean": means}).to_dict("list"))
    assert result.reruns >= 3 and not result.failed and result.values[:3].all()
    np.testing.assert_array_equal(result.values, compute_normal_log_ratio(means, 20, 0) < -3)
    means[5] = np.nan
    with pytest.raises(rb.InputError, match="Data set 5.*NaN"):
        batch({"mean": means})
    with pytest.raises(rb.InputError, match="first axis"):
        batch({"mean": 1.0})


def test_a_grid_belief_equals_the_closed_form():
    def score(belief):
        rules = rb.bayes_rules(belief, [0.25, 0.125], span=(0, 1), keep_cells=True)
        estimates = belief.log_ratio(0.4), belief.lrse, belief.map
        return *estimates, rules.cells[1].log_posterior[1:9], belief.plausible_region().intervals[0]

    k = np.r_[RNG.binomial(30, RNG.beta(6, 6, 500)), 0]
    result = rb.Batch(rb.from_numpyro(define_binomial_model, 2.0, 3.0, 30, 1)[0], "p", score)(
        {"k": k}
    )
    log_ratio, lrse, mode, masses, ends = result.values
    prior, posterior = stats.beta(2, 3), stats.beta(2 + k[:, None], 33 - k[:, None])
    assert 0 < result.reruns < 50 and not result.failed
    np.testing.assert_allclose(
        log_ratio, posterior.logpdf(0.4)[:, 0] - prior.logpdf(0.4), atol=0.01
    )
    np.testing.assert_allclose([lrse, mode], [k / 30, (k + 1) / 33], atol=1e-3)
    edges = np.linspace(0, 1, 9)
    expected = np.log(np.maximum(np.diff(posterior.cdf(edges)), -np.diff(posterior.sf(edges))))
    np.testing.assert_allclose(masses, expected, atol=0.01, rtol=1e-3)
    is_interior = (k > 0) & (k < 30)
    assert abs(posterior.logpdf(ends)[is_interior] - prior.logpdf(ends[is_interior])).max() < 0.01


def test_normal_coefficients_are_integrated_out_exactly():
    X = RNG.normal(size=(30, 4))

    def define_regression(y=None):
        beta = numpyro.sample("beta", dist.Normal().expand([4]))
        sigma = numpyro.sample("sigma", dist.LogNormal(0, 0.3))
        numpyro.sample("y", dist.Normal(X @ beta, sigma), obs=y)

    def compute_log_marginal_likelihood(X, y):
        log_scales = np.linspace(-2, 2, 101)
        marginals = [
            stats.multivariate_normal(cov=X @ X.T + np.exp(2 * s) * np.eye(30)) for s in log_scales
        ]
        return special.logsumexp(
            np.array([family.logpdf(y) for family in marginals]).T - log_scales**2 / 0.18, 1
        )

    y = RNG.normal(0, 0.5, (400, 4)) @ X.T + RNG.normal(size=(400, 30))
    model, _ = rb.from_numpyro(define_regression, y[0])
    result = rb.Batch(model, "beta[0]", lambda belief: belief.log_ratio(0))({"y": y})
    assert result.reruns < 40
    expected = compute_log_marginal_likelihood(X[:, 1:], y) - compute_log_marginal_likelihood(X, y)
    np.testing.assert_allclose(result.values, expected, atol=0.01, rtol=1e-3)


@pytest.mark.parametrize("family", ["t", "laplace"])
def test_likelihoods_without_sufficient_statistics(family):
    build_distribution, expected = {
        "t": (lambda mu: dist.StudentT(3, mu), stats.t(3)),
        "laplace": (dist.Laplace, stats.laplace),
    }[family]
    model = rb.Model(lambda mu: -(mu**2) / 2, lambda mu, y: build_distribution(mu).log_prob(y), 0.0)
    y = RNG.normal(size=(60, 1)) + expected.rvs((60, 6), random_state=RNG)
    grid = np.linspace(-8, 8, 4001)
    likelihood = expected.logpdf(y[..., None] - grid).sum(1)
    evidence = special.logsumexp(likelihood + stats.norm.logpdf(grid), 1) + np.log(0.004)
    result = rb.Batch(model, None, lambda belief: belief.log_ratio(0))(y)
    np.testing.assert_allclose(result.values, likelihood[:, 2000] - evidence, atol=0.01)


def test_a_failed_query_is_detected_through_jit_and_vmap_and_rejected_in_a_loop():
    def is_query_valid(value, map_function):
        belief = rb.from_masses(jnp.ones(2), jnp.array([0.2, 0.8]))
        return run_with_query_checks(
            lambda: jax.jit(lambda v: map_function(belief.log_ratio, v) > 0)(value)
        )[1]

    by_vmap = jax.jit(lambda value: is_query_valid(value, lambda f, v: jax.vmap(f)(v)))
    assert by_vmap(jnp.array([0.0, 1.0])) and not by_vmap(jnp.array([0.0, 5.0]))
    with pytest.raises(rb.InputError, match="inside a `scan`"):
        jax.jit(lambda value: is_query_valid(value, jax.lax.map))(jnp.zeros(2))
