"""Risks against their formulas and simulation, and the optimal settings."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

import rbjax as rb
from rbjax import regression as rg

RNG = np.random.default_rng(0)
X = (RNG.normal(size=(15, 4)) + RNG.normal(size=(15, 1)) + 1) * [1, 3, 0.5, 2]
BETA, SIGMA, W = np.array([1.0, -0.5, 0.0, 2.0]), 1.5, np.array([1.0, 2.0, -1.0, 0.5])
T, B = SIGMA**2 * np.trace(np.linalg.inv(X.T @ X)), BETA @ BETA
REPEATED = X[:, [0, 1, 2, 2]]


def compute_ridge_risk(kappa, X=X, beta=BETA, sigma=SIGMA):
    values, Q = np.linalg.eigh(X.T @ X)
    return ((sigma**2 * values + kappa**2 * (beta @ Q) ** 2) / (values + kappa) ** 2).sum()


def test_least_squares_and_g_prior_formulas():
    result = rg.risk(rg.LeastSquares(), X, BETA, SIGMA)
    assert_allclose(result.mse, T)
    assert not result.bias.any() and result.stderr == 0
    g = np.array([0, 0.5, 40])
    assert_allclose(rg.risk(rg.GPrior(g), X, BETA, SIGMA).mse, (g**2 * T + B) / (1 + g) ** 2)
    assert_allclose(rg.risk(rg.GPrior(np.inf), X, BETA, SIGMA).mse, T)


@pytest.mark.parametrize("design", [X, REPEATED, X[:3]])
def test_ridge_moments(design):
    for estimator in (rg.Ridge(2.5), rg.GeneralizedRidge([0, 1, 2, 3])):
        gain = np.linalg.solve(design.T @ design + np.eye(4) * estimator.kappa, design.T)
        bias, covariance = gain @ design @ BETA - BETA, SIGMA**2 * gain @ gain.T
        result = rg.risk(estimator, design, BETA, SIGMA)
        assert_allclose(result.bias, bias)
        assert_allclose(result.covariance, covariance)
        assert_allclose(result.mse, np.trace(covariance) + bias @ bias)
        weighted = rg.risk(estimator, design, BETA, SIGMA, weight=X.T @ X).mse
        assert_allclose(weighted, np.trace(X @ covariance @ X.T) + ((X @ bias) ** 2).sum())


@pytest.mark.parametrize("design", [X, REPEATED, X[:3]])
def test_ridge_surface(design):
    kappas, betas = [0.01, 1, 50], np.array([BETA, W])
    result = rg.risk(rg.Ridge(kappas), design, betas, SIGMA)
    assert_allclose(
        result.mse, [[compute_ridge_risk(k, design, beta) for beta in betas] for k in kappas]
    )
    betas[:] = 0
    result = pickle.loads(pickle.dumps(result))
    variances = np.trace(result.covariance, axis1=1, axis2=2)
    assert_allclose(result.mse, variances[:, None] + (result.bias**2).sum(-1))
    assert_allclose(rg.risk(rg.Ridge([0, np.inf]), X, BETA, SIGMA).mse, [T, B])


@pytest.mark.parametrize("estimator", [rg.LeastSquares(), rg.GPrior(np.inf), rg.Ridge(0)])
def test_singular_designs_have_infinite_risk(estimator):
    assert rg.risk(estimator, X[:3], BETA, SIGMA).mse == np.inf
    result = rg.risk(estimator, REPEATED * [1e-9, 1, 1e9, 1e9], BETA, SIGMA)
    assert result.mse == np.inf
    result = rg.risk(estimator, REPEATED, BETA, SIGMA)
    reduced = SIGMA**2 * np.linalg.inv(X[:, :3].T @ X[:, :3])
    assert_allclose(result.covariance[:2, :2], reduced[:2, :2])
    assert_allclose(result.covariance[2:, 2:], np.array([[1, -1], [-1, 1]]) * np.inf)
    estimable, other = (np.outer(w, w) for w in ([0, 0, 1, 1], [0, 0, 1, 0.99]))
    assert_allclose(rg.risk(estimator, REPEATED, BETA, SIGMA, weight=estimable).mse, reduced[2, 2])
    assert rg.risk(estimator, REPEATED, BETA, SIGMA, weight=other).mse == np.inf


@pytest.mark.parametrize(
    "estimator",
    [
        rg.LeastSquares(intercept=True),
        rg.GPrior(4.0),
        rg.Ridge(5.0),
        rg.Ridge(5.0, intercept=True, scale=True),
        rg.GeneralizedRidge([0, 9, 1, 30], scale=True),
    ],
)
def test_simulation_agrees_with_each_exact_risk(estimator):
    exact, result = (f(estimator, X, BETA, SIGMA) for f in (rg.risk, rg.simulated_risk))
    sds = np.sqrt(np.diag(exact.covariance))
    assert abs(result.mse - exact.mse) < 4 * result.stderr < 0.06 * exact.mse
    assert (abs(result.bias - exact.bias) < 0.04 * sds).all()
    assert (abs(result.covariance - exact.covariance) < 0.06 * np.outer(sds, sds)).all()


@pytest.mark.parametrize("response", [False, True])
def test_risk_of_the_lrse(response):
    tau = 0.4
    posterior = np.linalg.inv(np.eye(4) / tau**2 + X.T @ X / SIGMA**2)
    v0, v1 = np.array([tau**2 * W @ W, W @ posterior @ W]) + response * SIGMA**2
    ys = X @ BETA + SIGMA * np.random.default_rng(1).normal(size=(40_000, 15))
    errors = ys @ X @ posterior @ W / SIGMA**2 / (1 - v1 / v0) - W @ BETA
    result = rg.risk(rg.LRSE(rg.Ridge(SIGMA**2 / tau**2), W, response=response), X, BETA, SIGMA)
    assert abs(result.mse - (errors**2).mean()) < 4 * (errors**2).std() / 200
    assert abs(result.bias - errors.mean()) < 4 * errors.std() / 200
    assert_allclose(result.covariance, errors.var(), rtol=0.03)


def test_lrse_is_least_squares_under_a_vague_prior_or_a_g_prior():
    plug_in = rg.risk(rg.LeastSquares(), X, BETA, SIGMA, weight=np.outer(W, W)).mse
    for prior in (rg.Ridge(1e-12), rg.GPrior([0.1, 7])):
        assert_allclose(rg.risk(rg.LRSE(prior, W), X, BETA, SIGMA).mse, plug_in)


def test_sparse_risks_on_an_orthonormal_design():
    Q, betas = np.linalg.qr(X)[0], np.array([BETA, 0 * BETA])
    z = np.linspace(-12, 12, 1201)
    x = np.linspace(-12, 12, 2401)[:, None]
    modes = x[((x - z) ** 2 + 4 * np.log1p(abs(x))).argmin(0), 0]
    soft = np.sign(z) * np.maximum(abs(z) - 1, 0)
    for estimator, rule in ((rg.Lasso(2), soft), (rg.DoublePareto(1, 1, 1, starts=2), modes)):
        losses = (rule - betas[..., None]) ** 2 * stats.norm.pdf(z - betas[..., None])
        result = rg.risk(estimator, Q, betas, 1)
        assert (abs(result.mse - integrate.trapezoid(losses, z).sum(1)) < 4 * result.stderr).all()
        assert result.covariance.shape == (2, 4, 4)


def test_key_determines_the_simulation():
    keys = None, 0, jax.random.key(0), jax.random.key(1)
    result = [rg.simulated_risk(rg.Ridge(1), X, BETA, SIGMA, key=key).mse for key in keys]
    assert result[0] == result[1] == result[2] != result[3]


def test_best_g():
    best = rg.best_g(X, BETA, SIGMA)
    assert_allclose([best.value, best.mse, best.least_squares], [B / T, T * B / (T + B), T])
    ((lower, upper),) = best.beats
    assert lower > 0 and upper == np.inf
    assert_allclose(rg.risk(rg.GPrior(lower), X, BETA, SIGMA).mse, T)
    singular = rg.best_g(REPEATED, BETA, SIGMA)
    assert (singular.value, singular.mse, singular.least_squares) == (0, B, np.inf)


@pytest.mark.parametrize("design", [X, REPEATED, X[:3]])
@pytest.mark.parametrize("options", [{}, {"intercept": True, "scale": True}])
def test_best_kappa(design, options):
    def compute_risk_at(kappa):
        return rg.risk(rg.Ridge(kappa, **options), design, BETA, SIGMA).mse

    best, kappas = rg.best_kappa(design, BETA, SIGMA, **options), np.geomspace(1e-4, 1e4, 81)
    assert best.mse <= compute_risk_at(np.r_[kappas, best.value * np.array([0.9999, 1.0001])]).min()
    assert ((compute_risk_at(kappas) < best.least_squares) == (kappas < best.beats[0, 1])).all()
    if design is X:
        assert_allclose(compute_risk_at(best.beats[0]), best.least_squares)


def test_best_kappa_on_an_orthonormal_design():
    Q = np.linalg.qr(X)[0]
    assert_allclose(rg.best_kappa(Q, BETA, SIGMA).value, 4 * SIGMA**2 / B, rtol=1e-6)
    empty = rg.best_kappa(Q, 0 * BETA, SIGMA)
    assert (empty.value, empty.mse, empty.beats.tolist()) == (np.inf, 0, [[0, np.inf]])


def test_ridge_can_beat_least_squares_on_two_intervals():
    X, beta = np.diag([1.0] + 40 * [10.0]), np.r_[1.18, np.zeros(40)]

    def compute_excess_risk(kappa):
        return compute_ridge_risk(kappa, X, beta, 1.0) - 1.4

    kappas = np.geomspace(1, 1e7, 500)
    signs = np.array([compute_excess_risk(kappa) for kappa in kappas]) < 0
    crossings = [
        optimize.brentq(compute_excess_risk, *kappas[i : i + 2])
        for i in np.diff(signs).nonzero()[0]
    ]
    assert len(crossings) == 2
    assert_allclose(rg.best_kappa(X, beta, 1).beats, [[0, crossings[0]], [crossings[1], np.inf]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rg.risk(rg.Ridge(1), X, BETA[1:], 1), "beta must have one value"),
        (lambda: rg.risk(rg.Ridge(1), X, BETA, 0), "sigma must be positive"),
        (lambda: rg.risk(rg.Ridge(1), X, BETA, 1, weight=-np.eye(4)), "semidefinite"),
        (lambda: rg.risk(rg.Ridge(1), X, BETA, 1, weight=W), "4 by 4"),
        (lambda: rg.risk("ridge", X, BETA, 1), "must be an estimator"),
        (lambda: rg.risk(rg.LRSE(rg.Lasso(1), W), X, BETA, 1), "no proper normal prior"),
        (lambda: rg.risk(rg.LRSE(rg.Ridge(1), [0, 0, 1, -1]), REPEATED, BETA, 1), "orthogonal"),
        (lambda: rg.simulated_risk(rg.Ridge(1), X, BETA, 1, replicates=1), "replicates"),
        (lambda: rg.simulated_risk(rg.Ridge(1), X, BETA, 1, key="a"), "key must be"),
        (lambda: rg.best_kappa(X, [BETA, W], 1), "beta must have one value"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(rb.InputError, match=message):
        call()
