"""Ratios at atoms, poles and kinks, and far in a tail."""

import jax
import jax.numpy as jnp
import known
import numpy as np
import numpyro.distributions as dist
import pytest
from known import assert_logs
from numpyro import deterministic, sample
from numpyro.distributions import constraints
from scipy import special, stats

import rbjax as rb


def compute_log_ratio(mean, x, se):
    return stats.norm.logpdf(x, mean, se) - stats.norm.logpdf(x, 0, np.hypot(1, se))


def multiply_shifted(mu):
    return (mu[0] - 0.5) * mu[1] + 2


def test_the_limit_of_a_product_where_both_densities_diverge():
    model, x = known.means(2, se=0.2), np.array([1.0, 0.4])
    belief = rb.infer(model, x, multiply_shifted)
    expected = compute_log_ratio(np.array([0.5, 0]), x, 0.2).sum()
    assert_logs(belief.log_ratio(2.0), expected, belief.error)
    assert expected < 0 < belief.log_ratio(2.05)
    assert belief.support_region(np.exp(expected + 0.01)).contains([2, 2.05]).tolist() == [0, 1]
    with pytest.raises(rb.AccuracyError, match="between="):
        belief.log_ratio(2 + 1e-13)
    peak = rb.infer(model, np.array([0.5, 0.0]), multiply_shifted).peak
    assert peak.value == pytest.approx(2, abs=1e-5)
    assert_logs(peak.log_ratio, compute_log_ratio(*2 * [np.array([0.5, 0])], 0.2).sum())


def test_the_limit_of_a_product_of_proportions_at_its_bound():
    model = rb.Model(
        lambda p: 0.0, lambda p, n: n * jnp.log1p(-p), np.full(2, 0.5), constraints.unit_interval
    )
    belief = rb.infer(model, np.array([2.0, 6.0]), jnp.prod)
    assert_logs(belief.log_ratio(0.0), np.log(3 * 7), belief.error)


def test_stationary_points_of_a_function_of_one_parameter():
    model = known.means(se=0.4)
    values = np.array([0, 1e-15, -1e-7, 0.3])
    expected = compute_log_ratio(np.cbrt(values), 0.7, 0.4)
    assert_logs(rb.infer(model, 0.7, lambda m: m**3).log_ratio(values), expected)
    # Values just past a turning point must not count the turning point as a root.
    roots = np.roots([1, 0, -3, -1])
    weights = stats.norm.pdf(roots) / abs(roots**2 - 1)
    expected = special.logsumexp(compute_log_ratio(roots, 0.7, 0.4), b=weights / weights.sum())
    assert_logs(rb.infer(model, 0.7, lambda m: m**3 - 3 * m).log_ratio(1.0), expected)


def test_small_atoms_have_the_ratio_of_their_masses():
    def clip(mu):
        return jnp.clip(mu, -4.5, 7.0)

    model, posterior = known.means(se=0.8), stats.norm(*known.normal_update(-1.0, se=0.8))
    belief = rb.infer(model, -1.0, clip)
    expected = (
        posterior.logcdf(-4.5) - stats.norm.logcdf(-4.5),
        posterior.logsf(7) - stats.norm.logsf(7),
    )
    assert_logs(belief.log_ratio([-4.5, 7]), expected, belief.error)
    assert_logs(belief.assess(between=(-np.inf, -4.5)).log_ratio, expected[0], belief.error)
    assert_logs(
        belief.assess(between=(6.9, 7)).log_ratio, posterior.logsf(6.9) - stats.norm.logsf(6.9)
    )
    assert belief.assess(-4.5).prior_probability == pytest.approx(stats.norm.cdf(-4.5), rel=1e-3)
    hypothesis = rb.infer(model, -1.0, lambda mu: clip(mu) <= -4.5)
    assert_logs(hypothesis.log_ratio(1), expected[0])


def test_an_atom_from_a_discrete_parameter_is_refused():
    def define_model(x):
        effect = sample("is_present", dist.Bernoulli(0.95)) * sample("size", dist.Normal())
        sample("x", dist.Normal(deterministic("effect", effect), 0.3), obs=x)

    with pytest.raises(rb.AccuracyError, match="constant over a part"):
        rb.infer(*rb.from_numpyro(define_model, 1.5), "effect")


def test_the_error_covers_kinks_of_the_likelihood():
    model = rb.Model(lambda m: -m * m / 2, lambda m, x: -3 * abs(x - m), 0.0)
    grid = np.linspace(-6, 6, 120_001)
    for x in np.random.default_rng(1).normal(size=(5, 4)):
        evidence = np.exp(-3 * abs(x - grid[:, None]).sum(1)) @ stats.norm.pdf(grid) * 1e-4
        belief = rb.infer(model, x)
        expected = -3 * abs(x - x[:, None]).sum(1) - np.log(evidence)
        assert_logs(belief.log_ratio(x), expected, belief.error)


def test_a_prediction_far_in_a_tail():
    x = [0.3, -1.0, 2.2]
    mean, count, shape, scale = known.normal_sample_update(x)
    belief = rb.predict(
        known.normal_sample(),
        x,
        lambda t: dist.Normal(t["mu"], t["variance"] ** 0.5),
        tolerance=0.04,
    )
    values = np.array([-1e7, 1, 400, 1e9])
    posterior = stats.t(2 * shape, mean, (scale / shape * (1 + 1 / count)) ** 0.5)
    expected = posterior.logpdf(values) - stats.t.logpdf(values, 6, 0, (4 / 3) ** 0.5)
    assert_logs(belief.log_ratio(values), expected, belief.error)


def test_the_derivative_is_nan_only_where_its_input_moves_a_jump(float64):
    model = rb.Model(
        lambda m: -m * m / 2,
        lambda m, data: jnp.where(m > data[0], data @ jnp.ones(2) - m, 0.0),
        0.0,
    )
    slope = jax.jit(jax.grad(lambda edge, drop: rb.infer(model, jnp.r_[edge, drop]).log_ratio(0.0)))
    assert np.isnan(slope(3.2, -0.3))
    # With no drop the density is continuous, and the evidence has a derivative.
    tail = np.exp(3.2 + 0.5) * stats.norm.sf(4.2)
    assert slope(3.2, 0.0) == pytest.approx(-tail / (stats.norm.cdf(3.2) + tail), rel=0.02)
