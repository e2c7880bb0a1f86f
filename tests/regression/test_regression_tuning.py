"""The choice of κ, against scikit-learn and direct optimisation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize, stats
from sklearn import linear_model, model_selection, pipeline, preprocessing

import rbjax as rb
from rbjax import regression as rg

RNG = np.random.default_rng(0)
WIDE = (RNG.normal(size=(14, 20)) + RNG.normal(size=(14, 1))) * RNG.uniform(0.5, 2, 20) + 1
X = WIDE[:, :4]
Y = X @ [1.0, -1.0, 0.0, 0.5] + RNG.normal(size=14)
AROUND = np.array([0.999, 1.001])


def test_folds_match_scikit_learn():
    kappas, labels = np.array([0.1, 3, 30]), np.arange(14) % 7
    reference_models = {
        rg.Ridge: linear_model.Ridge,
        rg.Lasso: lambda k: linear_model.Lasso(k / 24, tol=1e-12),
    }
    for family, reference_model in reference_models.items():
        scores = [
            -model_selection.cross_val_score(
                pipeline.make_pipeline(preprocessing.StandardScaler(), reference_model(kappa)),
                *(X, Y),
                cv=model_selection.PredefinedSplit(labels),
                scoring="neg_mean_squared_error",
            ).mean()
            for kappa in kappas
        ]
        for folds in (7, [f"site {label}" for label in labels]):
            result = rg.cross_validate(family(kappas, intercept=True, scale=True), X, Y, folds)
            assert_allclose(result.scores, scores)
            assert result.value == result.estimator.kappa == kappas[np.argmin(scores)]


@pytest.mark.parametrize("X", [X, WIDE, X[:, [0, 1, 1]]])
@pytest.mark.parametrize("intercept", [False, True])
def test_leave_one_out_matches_refitting(X, intercept):
    result = rg.kappa_by_leave_one_out(X, Y, intercept=intercept)
    kappas = np.r_[result.value, result.value * AROUND, np.geomspace(1e-3, 1e3, 13)]
    refitted = rg.cross_validate(rg.Ridge(kappas, intercept=intercept), X, Y, folds=14)
    assert_allclose([refitted.score, refitted.scores[0]], result.score, rtol=1e-12)


@pytest.mark.parametrize("X", [X, WIDE])
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("sigma", [None, 1.2])
def test_marginal_likelihood(X, intercept, sigma):
    contrasts = linalg.null_space(np.ones((1, 14))).T if intercept else np.eye(14)
    Z, y = contrasts @ X, contrasts @ Y

    def log_likelihood(kappa):
        shape = np.eye(len(y)) + Z @ Z.T / kappa
        variance = sigma**2 if sigma else y @ np.linalg.solve(shape, y) / len(y)
        return stats.multivariate_normal(cov=variance * shape).logpdf(y)

    result = rg.kappa_by_marginal_likelihood(X, Y, sigma, intercept=intercept)
    kappa = max(result.value, 1e-7)
    assert_allclose(result.score, log_likelihood(kappa), rtol=1e-6)
    assert result.score > max(map(log_likelihood, np.r_[kappa * AROUND, np.geomspace(1e-3, 1e3)]))


def test_noise_alone_gives_an_infinite_kappa():
    noise = Y - X @ np.linalg.lstsq(X, Y)[0]
    for choose in (rg.kappa_by_marginal_likelihood, rg.kappa_by_leave_one_out):
        result = choose(X, noise)
        assert result.value == np.inf and not rg.fit(result.estimator, X, noise).coefficients.any()


@pytest.mark.parametrize(("family", "power"), [(rg.Ridge, 2), (rg.Lasso, 1)])
def test_penalty_is_a_constraint(family, power):
    def compute_residual_sum(parts):
        return ((Y - X @ (parts[:4] - parts[4:])) ** 2).mean()

    bound = {"type": "ineq", "fun": lambda parts: 0.7 - (parts**power).sum()}
    parts = optimize.minimize(
        compute_residual_sum, np.zeros(8), bounds=8 * [(0, 9)], constraints=bound, tol=1e-12
    ).x
    kappa = rg.kappa_for_constraint(family, 0.7, X, Y)
    assert_allclose(rg.fit(family(kappa), X, Y).coefficients, parts[:4] - parts[4:], atol=1e-5)
    for design, kappa in ((X, 0.01), (WIDE, 5.0)):
        options = {"intercept": True, "scale": True}
        t = rg.constraint(family(kappa, **options), design, Y)
        assert_allclose(rg.kappa_for_constraint(family, t, design, Y, **options), kappa)
        assert rg.kappa_for_constraint(family, 100, design, Y) == 0
    empty = np.inf if family is rg.Ridge else 2 * abs(Y @ X).max()
    assert_allclose(rg.kappa_for_constraint(family, 0, X, Y), empty)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rg.cross_validate(rg.Ridge(1), X, Y), "list of settings"),
        (lambda: rg.cross_validate(rg.Ridge([1, 2]), X, Y, 15), "folds must be"),
        (lambda: rg.cross_validate(rg.Ridge([1, 2]), X, Y, 14 * [0]), "folds must be"),
        (lambda: rg.kappa_by_leave_one_out(X[:1], Y[:1]), "at least 2 rows"),
        (lambda: rg.kappa_by_marginal_likelihood(X, 0 * Y), "does not vary"),
        (lambda: rg.kappa_for_constraint(rg.Ridge, -1, X, Y), "t must not be negative"),
        (lambda: rg.kappa_for_constraint(rg.GPrior, 1, X, Y), "Ridge or Lasso"),
        (lambda: rg.constraint(rg.GPrior(1), X, Y), "Ridge or a Lasso"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(rb.InputError, match=message):
        call()
