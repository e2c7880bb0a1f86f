"""Regression under jit, vmap and derivatives, against eager calls and finite differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rbjax import regression as rg

RNG = np.random.default_rng(0)
X, DX = RNG.normal(size=(2, 9, 3))
BETA, W = np.array([0.2, 1, -0.5]), np.array([1, -2, 0.5])
Y, DY = X @ BETA + 0.6 * RNG.normal(size=9), RNG.normal(size=9)
# Its singular values are tied, so its SVD has no derivative.
ORTHOGONAL = 2 * np.linalg.qr(X)[0]

# These programs run once, so optimising them would be most of their cost.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def sum_belief_queries(X, y, kappa):
    belief = rg.posterior(rg.Ridge(kappa), X, y, 0.8).combination(W)
    return belief.lrse + belief.log_ratio(0.1) + belief.credible_region(0.9).intervals[0, 0]


CASES = {
    "risk": (ORTHOGONAL, lambda X, y, k: rg.risk(rg.Ridge(k), X, y[:3], 0.8).mse),
    "lasso": (X, lambda X, y, k: rg.fit(rg.Lasso(2 * k), X, y).coefficients @ W),
    "pareto": (X, lambda X, y, k: rg.fit(rg.DoublePareto(1, k / 3, 0.6), X, y).coefficients @ W),
    "belief": (ORTHOGONAL, sum_belief_queries),
    "kappa": (X, lambda X, y, k: rg.kappa_by_marginal_likelihood(X, y, k / 2).value),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_in_float32(name):
    design, function = CASES[name]

    def evaluate_along_direction(t):
        return function(design + t * DX, Y + t * DY, 1.3 + t)

    value, derivative = jit(jax.value_and_grad(evaluate_along_direction))(0.0)
    assert value.dtype == jnp.float32
    assert_allclose(value, evaluate_along_direction(0.0), rtol=2e-3 if name == "kappa" else 1e-5)
    assert_allclose(
        derivative,
        (evaluate_along_direction(1e-4) - evaluate_along_direction(-1e-4)) / 2e-4,
        rtol=2e-3,
    )


def test_ridge_risk_derivatives_at_zero(float64):
    def compute_mse(kappa):
        return rg.risk(rg.Ridge(kappa), X, BETA, 0.8).mse

    values, Q = np.linalg.eigh(X.T @ X)
    derivative, curvature = jit(lambda k: jax.jvp(jax.grad(compute_mse), (k,), (1.0,)))(0.0)
    assert_allclose(derivative, -2 * 0.64 * (values**-2).sum())
    assert_allclose(curvature, (6 * 0.64 / values**3 + 2 * (BETA @ Q / values) ** 2).sum())


def test_only_an_invalid_replicate_is_nan():
    def run_analysis(X, y, kappa):
        least_squares = rg.fit(rg.LeastSquares(), X, y).coefficients
        belief = rg.posterior(rg.Ridge(kappa), X, y, 0.8).coefficient(0)
        return least_squares, rg.risk(rg.Ridge([0, kappa]), X, BETA, 0.8), belief

    designs, ys = np.array([X, X[:, [0, 1, 1]], X, X]), np.array([Y, Y, np.nan * Y, Y])
    least_squares, risk, belief = jit(jax.vmap(run_analysis))(
        designs, ys, np.array([1.0, 1, 1, -1])
    )
    eager = run_analysis(X, Y, 1.0)
    assert_allclose(least_squares[0], eager[0], rtol=1e-4)
    assert_allclose(np.asarray(risk.covariance)[0], eager[1].covariance, rtol=1e-4)
    assert_allclose(belief.lrse[0], eager[2].lrse, rtol=1e-4)
    assert np.isnan(least_squares).any(1).tolist() == [False, True, True, False]
    assert np.asarray(risk.mse)[1, 0] == np.inf and np.isnan(risk.mse)[3].all()
    assert belief.reliable.tolist() == [True, True, False, False]
    assert np.isnan(belief.lrse)[2:].all()


def test_eager_calls_compile_nothing(compilations):
    rg.fit(rg.Lasso(1), X, Y)
    assert rg.risk(rg.Ridge([1, 2]), X, BETA, 1).bias.dtype == np.float64
    str(rg.posterior(rg.Ridge(1), X, Y, 1).response(W))
    rg.best_kappa(X, BETA, 1)
    assert not compilations


def test_svd_lowers_to_qr_iteration_on_cuda():
    def fit_ridge(X):
        return rg.fit(rg.Ridge(1.0), X, Y).coefficients

    program = jax.jit(fit_ridge).trace(X).lower(lowering_platforms=("cuda",)).as_text()
    assert "gesvd_ffi" in program and "gesvdj" not in program
