"""Vague priors and odds, whose intermediate values saturate in floating point."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import special, stats

import rbjax as rb
from rbjax.compiler.rewrites.log_domain import evaluate_in_log_domain
from rbjax.compiler.staging import trace_program


@pytest.mark.parametrize(
    ("function", "compute_expected"),
    [
        (lambda u: jnp.log(3 * jnp.exp(u)[::-1] ** -0.5), lambda u: np.log(3) - u[::-1] / 2),
        (lambda u: jax.scipy.special.logit(jax.nn.sigmoid(u)), lambda u: u),
        (lambda u: jnp.log1p(-jax.nn.sigmoid(u)), lambda u: special.log_expit(-u)),
        (lambda u: jnp.exp(u) / jnp.exp(u - 1), lambda u: np.e + 0 * u),
        (lambda u: (jnp.exp(u) > 0) & (jax.nn.sigmoid(u) < 1), lambda u: u == u),
        (lambda u: jnp.log(-jnp.exp(u)), lambda u: np.nan * u),
        (lambda u: jax.scipy.special.xlogy(0, 0 * jnp.exp(u)), lambda u: 0 * u),
    ],
)
def test_saturated_values_have_exact_logs_and_signs(function, compute_expected):
    u = np.array([-2000.0, -40, 0.3, 50, 1500])
    with jax.enable_x64():
        code, constants, _ = trace_program(function, u)
        (actual,) = jax.jit(lambda u: evaluate_in_log_domain(code, *constants, u))(u)
    np.testing.assert_allclose(actual, compute_expected(u), rtol=1e-12)


def test_a_ratio_of_rates_with_vague_gamma_priors():
    def define_model(y):
        rates = numpyro.sample("rates", dist.Gamma(0.002, 0.005).expand([2]))
        numpyro.sample("y", dist.Poisson(rates), obs=y)

    model, _ = rb.from_numpyro(define_model, np.array([1, 1]))
    values = np.array([0.01, 1.0, 20.0])
    for counts in np.array([[7, 2], [0, 4]]):
        belief = rb.infer(model, {"y": counts}, lambda theta: theta["rates"][0] / theta["rates"][1])
        expected = stats.betaprime.logpdf(values, *(counts + 0.002))
        expected -= stats.betaprime.logpdf(values, 0.002, 0.002)
        np.testing.assert_allclose(belief.log_ratio(values), expected, atol=1e-3)
        assert belief.error < 1e-3


def test_a_vague_beta_prior_with_no_failures():
    model = rb.Model(
        lambda p: -0.98 * jnp.log(p) - 0.99 * jnp.log(1 - p),
        lambda p, successes: successes * jnp.log(p),
        0.5,
        constraints.unit_interval,
    )
    belief, values = rb.infer(model, 6), np.array([0.2, 0.999])
    expected = stats.beta.logpdf(values, 6.02, 0.01) - stats.beta.logpdf(values, 0.02, 0.01)
    np.testing.assert_allclose(belief.log_ratio(values), expected, atol=1e-3)


def test_a_log_odds_ratio_with_a_zero_count():
    model = rb.Model(
        lambda p: 0.0,
        lambda p, y: y * jnp.log(p) + (12 - y) * jnp.log1p(-p),
        np.full(2, 0.5),
        constraints.unit_interval,
    )
    belief = rb.infer(model, np.array([3, 0]), lambda p: jnp.diff(jnp.log(p / (1 - p)))[0])
    # The difference of two logits has the density B(a + c, b + d) / (B(a, b) B(c, d)) at 0.
    expected = special.betaln(5, 23) - special.betaln(4, 10) - special.betaln(1, 13) + np.log(6)
    assert belief.log_ratio(0.0) == pytest.approx(expected, abs=1e-3)
