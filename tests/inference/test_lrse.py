"""Gradient ascent on the log ratio."""

import jax
import jax.numpy as jnp
import known
import numpy as np
import pytest
from numpyro.distributions import constraints

import rbjax as rb


def regression(X, known_sd=True):
    def log_likelihood(t, y):
        sd = t.get("sd", 1.0)
        return -jnp.log(sd) - ((y - X @ t["b"]) / sd) ** 2 / 2

    extra = {} if known_sd else {"sd": 1.0}
    return rb.Model(
        lambda t: -jnp.sum(t["b"] ** 2) / 2 - t.get("sd", 0.0),
        log_likelihood,
        {"b": np.zeros(X.shape[1]), **extra},
        dict.fromkeys(extra, constraints.positive),
    )


def sample(rows, columns):
    rng = np.random.default_rng(columns)
    X = rng.normal(size=(rows, columns))
    return X, X @ rng.normal(size=columns) + rng.normal(size=rows)


def test_the_lrse_of_theta_is_the_mle_with_hundreds_of_parameters():
    X, y = sample(400, 200)
    found, least_squares = rb.lrse(regression(X, known_sd=False), y), np.linalg.lstsq(X, y)[0]
    assert found.converged and not found.tied
    sd = np.mean((y - X @ least_squares) ** 2) ** 0.5
    np.testing.assert_allclose(found.value, np.r_[least_squares, sd], atol=1e-6)


def test_a_scalar():
    found = rb.lrse(known.counts(), np.array([3, 0, 7]))
    assert found.converged
    assert found.value == pytest.approx(10 / 3, rel=1e-5)


def test_contrasts_with_a_nuisance_parameter():
    X, y = sample(8, 4)
    W = np.array([[1.0, 1, 0, 0], [0, 1, -1, 2]])
    covariance = np.linalg.inv(np.eye(4) + X.T @ X)
    after = np.linalg.inv(W @ covariance @ W.T)
    want = np.linalg.solve(after - np.linalg.inv(W @ W.T), after @ W @ covariance @ X.T @ y)
    np.testing.assert_allclose(
        rb.lrse(regression(X), y, lambda t: W @ t["b"]).value, want, atol=1e-4
    )


def test_the_lrse_follows_a_change_of_scale():
    X, y = sample(20, 2)
    found = rb.lrse(regression(X, known_sd=False), y, lambda t: jnp.exp(t["b"]))
    np.testing.assert_allclose(np.log(found.value), np.linalg.lstsq(X, y)[0], atol=1e-5)


def test_a_ridge_is_a_tie():
    X, y = sample(20, 2)
    assert rb.lrse(regression(np.c_[X, X[:, 0]]), y).tied


def test_separation_puts_the_maximum_at_infinity():
    X = np.array([[1.0, 0], [2, 0], [0, 1], [0, -1], [0, 2]])
    model = rb.Model(
        lambda b: -jnp.sum(b**2) / 2, lambda b, X: -jnp.logaddexp(0, -X @ b), np.zeros(2)
    )
    found = rb.lrse(model, X)
    assert found.at_infinity and not found.converged
    assert found.value[0] == np.inf and np.isfinite(found.value[1])


def test_an_empty_category_puts_it_on_the_boundary():
    model = rb.Model(
        lambda p: 0.0, lambda p, n: n * jnp.log(p), np.ones(3) / 3, constraints.simplex
    )
    found = rb.lrse(model, [0, 3, 7])
    assert found.converged and found.on_boundary
    np.testing.assert_allclose(found.value, [0, 0.3, 0.7], atol=1e-5)


def test_the_higher_of_two_maxima():
    model = rb.Model(
        lambda m: -jnp.sum((m - 3) ** 2) / 32,
        lambda m, _: jnp.logaddexp(-jnp.sum((m - 3) ** 2), 0.5 - jnp.sum((m + 3) ** 2)),
        np.zeros(2),
    )
    np.testing.assert_allclose(rb.lrse(model, None).value, [-3, -3], atol=1e-5)


def test_under_jit_and_vmap():
    x = np.array([[0.3, -2, 5], [1, np.nan, 0], [40, 0, -1]], np.float32)
    found = jax.jit(jax.vmap(lambda x: rb.lrse(known.means(3), x)))(x)
    assert list(found.converged) == [True, False, True]
    np.testing.assert_allclose(found.value[::2], x[::2], atol=1e-3)
    assert np.isnan(found.value[1]).all()
