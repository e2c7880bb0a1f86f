"""Fits against scikit-learn, NIST's certified values, exact arithmetic and brute force."""

import itertools
from fractions import Fraction

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from sklearn import datasets, linear_model

import rbjax as rb
from rbjax import regression as rg

# Efron, Hastie, Johnstone and Tibshirani (2004), as shipped by scikit-learn.
X, Y = datasets.load_diabetes(return_X_y=True, scaled=False)

# Longley (1967), with the certified values of NIST's Statistical Reference Datasets.
LONGLEY = np.array([
    [60323, 83.0, 234289, 2356, 1590, 107608, 1947],
    [61122, 88.5, 259426, 2325, 1456, 108632, 1948],
    [60171, 88.2, 258054, 3682, 1616, 109773, 1949],
    [61187, 89.5, 284599, 3351, 1650, 110929, 1950],
    [63221, 96.2, 328975, 2099, 3099, 112075, 1951],
    [63639, 98.1, 346999, 1932, 3594, 113270, 1952],
    [64989, 99.0, 365385, 1870, 3547, 115094, 1953],
    [63761, 100.0, 363112, 3578, 3350, 116219, 1954],
    [66019, 101.2, 397469, 2904, 3048, 117388, 1955],
    [67857, 104.6, 419180, 2822, 2857, 118734, 1956],
    [68169, 108.4, 442769, 2936, 2798, 120445, 1957],
    [66513, 110.8, 444546, 4681, 2637, 121950, 1958],
    [68655, 112.6, 482704, 3813, 2552, 123366, 1959],
    [69564, 114.2, 502601, 3931, 2514, 125368, 1960],
    [69331, 115.7, 518173, 4806, 2572, 127852, 1961],
    [70551, 116.9, 554894, 4007, 2827, 130081, 1962],
])  # fmt: skip
CERTIFIED, CERTIFIED_SD = np.array([
    [-3482258.63459582, 890420.383607373],
    [15.0618722713733, 84.9149257747669],
    [-0.358191792925910e-01, 0.334910077722432e-01],
    [-2.02022980381683, 0.488399681651699],
    [-1.03322686717359, 0.214274163161675],
    [-0.511041056535807e-01, 0.226073200069370],
    [1829.15146461355, 455.478499142212],
]).T  # fmt: skip


def solve_ridge_exactly(X, y, kappa):
    """Gauss-Jordan elimination in fractions."""
    X, y = (np.vectorize(Fraction, otypes=[object])(a) for a in (X, y))
    rows = np.column_stack([X.T @ X, X.T @ y])
    for j, k in enumerate(np.broadcast_to(kappa, len(rows))):
        rows[j, j] += Fraction(float(k))
    for j in range(len(rows)):
        pivot = rows[j] / rows[j, j]
        rows -= np.outer(rows[:, j], pivot)
        rows[j] = pivot
    return rows[:, -1].astype(float)


@pytest.mark.parametrize("estimator", [rg.LeastSquares, lambda **o: rg.Ridge(0, **o)])
def test_longley_coefficients(estimator):
    y, X = LONGLEY[:, 0], LONGLEY[:, 1:]
    for scale in (False, True):
        result = rg.fit(estimator(intercept=True, scale=scale), X, y)
        assert_allclose(np.r_[result.intercept, result.coefficients], CERTIFIED, rtol=1e-9)
    with_ones = np.column_stack([np.ones(16), X])
    assert_allclose(rg.fit(estimator(), with_ones, y).coefficients, CERTIFIED, rtol=1e-9)
    covariance = rg.risk(estimator(), with_ones, CERTIFIED, 304.854073561965).covariance
    assert_allclose(np.sqrt(np.diag(covariance)), CERTIFIED_SD, rtol=1e-9)


@pytest.mark.parametrize(("intercept", "scale"), [(False, False), (True, False), (True, True)])
def test_ridge_and_lasso_match_scikit_learn(intercept, scale):
    kappas, options = [0.1, 30.0, 2e3, 2e4], {"intercept": intercept, "scale": scale}
    sds = X.std(0) if scale else 1.0
    reference_models = {
        rg.Ridge: lambda k: linear_model.Ridge(k, fit_intercept=intercept),
        rg.Lasso: lambda k: linear_model.Lasso(
            k / (2 * len(Y)), fit_intercept=intercept, tol=1e-12, max_iter=10**6
        ),
    }
    for family, reference_model in reference_models.items():
        result = rg.fit(family(kappas, **options), X, Y)
        for i, kappa in enumerate(kappas):
            reference = reference_model(kappa).fit(X / sds, Y)
            assert_allclose(result.coefficients[i], reference.coef_ / sds, rtol=0, atol=1e-7)
            assert_allclose(result.intercept[i], reference.intercept_, rtol=0, atol=1e-6)
            assert_allclose(result.predict(X)[i], reference.predict(X / sds), rtol=1e-8)
            assert ((result.coefficients[i] == 0) == (reference.coef_ == 0)).all()


def test_columns_of_very_different_sizes():
    rng = np.random.default_rng(0)
    sizes = 10.0 ** np.array([-9, 4, 9, 0, -4])
    X, y = (rng.normal(size=(12, 5)) + 1) * sizes, rng.normal(size=12)
    for estimator, kappa in [
        (rg.LeastSquares(), 0.0),
        (rg.Lasso(0), 0.0),
        (rg.Ridge(1e-18), 1e-18),
        (rg.Ridge(1.0), 1.0),
        (rg.GeneralizedRidge(sizes**2 * [0, 1, 2, 0, 3]), sizes**2 * [0, 1, 2, 0, 3]),
    ]:
        assert_allclose(
            rg.fit(estimator, X, y).coefficients, solve_ridge_exactly(X, y, kappa), rtol=1e-9
        )
    assert_allclose(rg.fit(rg.GPrior(3), X, y).coefficients, 0.75 * solve_ridge_exactly(X, y, 0.0))


@pytest.mark.parametrize(("rows", "traced"), [(100, False), (40, False), (100, True)])
def test_many_columns_of_very_different_sizes(rows, traced, float64):
    rng = np.random.default_rng(5)
    X, y = rng.normal(size=(rows, 60)) * 10 ** rng.uniform(-9, 9, 60), rng.normal(size=rows)
    balanced = rg.fit(rg.GeneralizedRidge(np.ones(60)), X, y).coefficients
    fit = (
        jax.jit(rg.fit, compiler_options={"xla_backend_optimization_level": 0})
        if traced
        else rg.fit
    )
    assert_allclose(fit(rg.Ridge(1.0), X, y).coefficients, balanced, rtol=1e-5)


def test_list_of_lasso_settings_on_an_orthogonal_design():
    rng, kappas = np.random.default_rng(2), np.array([3.0, 0.0, 0.4, 50.0])
    X, ys = np.linalg.qr(rng.normal(size=(9, 4)))[0], rng.normal(size=(5, 9))
    soft = np.sign(ys @ X) * np.maximum(abs(ys @ X) - kappas[:, None, None] / 2, 0)
    assert_allclose(rg.fit(rg.Lasso(kappas), X, ys).coefficients, soft, atol=1e-10)


@pytest.mark.parametrize("shape", [(30, 8), (12, 12), (15, 80)])
@pytest.mark.parametrize("correlation", [0, 3])
def test_lasso_meets_its_optimality_conditions(shape, correlation):
    rng = np.random.default_rng(1)
    X = rng.normal(size=shape) + correlation * rng.normal(size=(shape[0], 1))
    X[:, 1], X[:, 2], X[:, 3] = X[:, 0], 0, X[:, 4] - X[:, 5]
    ys = rng.normal(size=(6, shape[0])) + X[:, 0]
    for kappa in (1e-4, 0.5, 20.0, 1e6):
        beta = rg.fit(rg.Lasso(kappa), X, ys).coefficients
        correlations = 2 * (ys - beta @ X.T) @ X / kappa
        assert (abs(correlations) < 1 + 1e-6).all()
        assert_allclose(correlations[beta != 0], np.sign(beta[beta != 0]), rtol=1e-6)


def test_wide_ridge_matches_exact_arithmetic():
    rng = np.random.default_rng(2)
    X, y = rng.normal(size=(4, 9)), rng.normal(size=4)
    for kappa in (1e-14, 2.0):
        assert_allclose(
            rg.fit(rg.Ridge(kappa), X, y).coefficients, solve_ridge_exactly(X, y, kappa)
        )
    assert not rg.fit(rg.Ridge(np.inf), X, y).coefficients.any()


def test_double_pareto_finds_the_global_mode():
    rng, (a, xi, sigma) = np.random.default_rng(3), (1.0, 0.05, 1.0)
    X = rng.normal(size=(12, 3)) + 1.5 * rng.normal(size=(12, 1))
    ys = X @ [1.5, -1.0, 0.0] + rng.normal(size=(12, 12))

    def compute_objective(beta, y):
        return ((y - X @ beta) ** 2).sum() + 4 * sigma**2 * np.log1p(abs(beta) / (a * xi)).sum()

    def solve_on_support(support, y):
        basis = np.eye(3)[list(support)]
        start = np.linalg.lstsq(X @ basis.T, y)[0]
        return optimize.minimize(
            lambda v: compute_objective(v @ basis, y), start, method="SLSQP"
        ).fun

    supports = [s for size in (1, 2, 3) for s in itertools.combinations(range(3), size)]
    minimum = np.array([min(y @ y, *(solve_on_support(s, y) for s in supports)) for y in ys])
    batched_fit, single_fit = (
        np.array([*map(compute_objective, rg.fit(estimator, X, ys).coefficients, ys)])
        for estimator in (rg.DoublePareto(a, xi, sigma), rg.DoublePareto(a, xi, sigma, starts=1))
    )
    assert_allclose(batched_fit, minimum, atol=1e-5)
    assert (single_fit > minimum + 0.01).any()


def test_double_pareto_tends_to_the_lasso():
    options = {"intercept": True, "scale": True}
    result = rg.fit(rg.DoublePareto(1e11, 2.0, 50.0, **options), X, Y).coefficients
    assert_allclose(result, rg.fit(rg.Lasso(2 * 50**2 / 2.0, **options), X, Y).coefficients, 1e-7)


def test_double_pareto_on_a_wide_design():
    rng = np.random.default_rng(4)
    X, beta = rng.normal(size=(30, 60)), np.r_[5.0, -4, 3, np.zeros(57)]
    y = X @ beta + 0.3 * rng.normal(size=30)
    result = rg.fit(rg.DoublePareto(1, 0.005, 0.3), X, y).coefficients
    assert result.nonzero()[0].tolist() == [0, 1, 2]
    assert_allclose(
        (y - X @ result) @ X[:, :3], 0.18 * np.sign(beta[:3]) / (0.005 + abs(result[:3]))
    )


@pytest.mark.parametrize(
    "estimator",
    [rg.GPrior(2), rg.Ridge(2), rg.GeneralizedRidge([1, 2]), rg.Lasso(2), rg.DoublePareto(1, 1, 1)],
)
def test_containers_and_types_do_not_matter(estimator):
    X, y = np.array([[1, 2], [3, 5], [-1, 4], [2, 2]]), np.array([3, 1, 4, 9])
    clean = rg.fit(estimator, 1.0 * X, 1.0 * y).coefficients
    assert type(clean) is np.ndarray and clean.dtype == np.float64
    for given in [
        (X, y),
        (X.tolist(), tuple(y)),
        (X.astype(np.float32), y.astype(np.uint8)),
        (pd.DataFrame(X).astype({0: "Int64"}), pd.Series(y)),
        (pd.DataFrame(X), pd.DataFrame(y)),
    ]:
        assert_allclose(rg.fit(estimator, *given).coefficients, clean, rtol=1e-13)


def test_constant_column_beside_the_intercept():
    padded = np.column_stack([X, np.full(len(X), 0.1)])
    for family in (rg.Ridge, rg.Lasso):
        estimator = family(3.0, intercept=True, scale=True)
        result = rg.fit(estimator, padded, Y).coefficients
        assert_allclose(result, np.r_[rg.fit(estimator, X, Y).coefficients, 0], atol=1e-10)


SHIFTED = 1e6 + X[:, 2:4] / 7


@pytest.mark.parametrize(
    ("estimator", "X", "y", "message"),
    [
        (rg.LeastSquares(), X[:5], Y[:5], "linearly dependent"),
        (rg.Ridge(0), X[:, [0, 1, 0]], Y, "linearly dependent"),
        (rg.Lasso(0), X[:5], Y[:5], "linearly dependent"),
        (rg.GPrior(1, intercept=True), np.c_[SHIFTED, SHIFTED.sum(1)], Y, "linearly dependent"),
        (rg.GeneralizedRidge([0, 1, 0]), X[:, [0, 1, 0]], Y, "linearly dependent"),
        (rg.Ridge(-1), X, Y, "kappa must not be negative"),
        (rg.GPrior(np.nan), X, Y, "g must not be negative or NaN"),
        (rg.Ridge([[1.0]]), X, Y, "one setting or a list"),
        (rg.Ridge("big"), X, Y, "kappa must hold only numbers"),
        (rg.GeneralizedRidge([1, 2]), X, Y, "each of the 10 columns"),
        (rg.DoublePareto(0, 1, 1), X, Y, "a must be positive"),
        (rg.DoublePareto(1, 0, 1), X, Y, "xi must be positive"),
        (rg.DoublePareto(1, 1, 1, starts=0), X, Y, "starts"),
        (rg.Ridge, X, Y, "must be an estimator"),
        (rg.Ridge(1), X, Y[1:], "each of the 442 rows"),
        (rg.Ridge(1), X[:0], Y[:0], "a row for each observation"),
        (rg.Ridge(1), [[1, None], [2, 3]], [1, 2], "X holds NaN"),
        (rg.Lasso(1), [[1], [2]], [1, np.inf], "y holds NaN or infinite"),
    ],
)
def test_invalid_input_raises(estimator, X, y, message):
    with pytest.raises(rb.InputError, match=message):
        rg.fit(estimator, X, y)
