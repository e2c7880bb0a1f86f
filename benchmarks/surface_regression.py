"""`surface.py`: linear regression, on predictors that share three heavy-tailed factors."""

import numpy as np
from scipy import linalg, optimize
from surface_entries import Trial, register_entry

import rbjax as rb
from rbjax import regression as rg

KAPPAS = np.geomspace(1e-2, 1e4, 100)


def draw_data(setting):
    rng, rows, columns = np.random.default_rng(13), 400 * setting.rows, 20 * setting.parameters
    X = rng.standard_t(5, (rows, 3)) @ rng.normal(size=(3, columns)) + rng.normal(
        size=(rows, columns)
    )
    beta = rng.normal(size=columns) * (np.arange(columns) % 4 == 0)
    return X, beta, X @ beta + 3 * rng.normal(size=rows)


def build_exact_trial(x, run_rbjax, label, peer):
    return Trial(x, run_rbjax, {label: peer}, lambda: peer(x))


@register_entry("regression.fit of linear estimators", "eager jit vmap grad", "rows parameters")
def build_linear_fits(setting):
    X, _, y = draw_data(setting)
    column_kappas = np.resize(KAPPAS, X.shape[1])

    def run_rbjax(y):
        estimators = (
            rg.Ridge(5.0),
            rg.LeastSquares(),
            rg.GPrior(9.0),
            rg.GeneralizedRidge(column_kappas),
        )
        return [rg.fit(estimator, X, y).coefficients for estimator in estimators]

    def solve_normal_equations(kappa, y):
        return linalg.solve(X.T @ X + kappa * np.eye(X.shape[1]), y @ X, assume_a="pos")

    def run_scipy(y):
        return [solve_normal_equations(kappa, y) for kappa in (5.0, 0.0, 0.0, column_kappas)]

    return Trial(y, run_rbjax, {"SciPy": run_scipy}, lambda: run_scipy(y)[0])


@register_entry(
    "regression.fit of the lasso to many responses", "eager jit", "replicates parameters"
)
def build_lasso_fits(setting):
    from regression import build_scikit_learn_solvers

    X, beta, _ = draw_data(setting)
    ys = X @ beta + 3 * np.random.default_rng(0).normal(size=(500 * setting.replicates, len(X)))
    solvers = build_scikit_learn_solvers(X, 100.0 / len(X))
    peers = {
        f"scikit-learn's {name}": lambda ys, solver=solver: solver(ys, 1e-8)
        for name, solver in solvers.items()
    }
    run_rbjax = lambda ys: rg.fit(rg.Lasso(200.0), X, ys).coefficients
    return Trial(ys, run_rbjax, peers, lambda: solvers["Lasso"](ys, 1e-13))


@register_entry("regression.simulated_risk of the double Pareto", "eager", "replicates")
def build_simulated_risk(setting):
    X, beta, _ = draw_data(setting)
    estimator = rg.DoublePareto(1.0, 1.0, 3.0)
    return Trial(
        1000 * setting.replicates,
        lambda n: rg.simulated_risk(estimator, X, beta, 3.0, replicates=n).mse,
    )


@register_entry("regression.risk of ridge", "eager jit grad", "cells parameters")
def build_ridge_surface(setting):
    from regression import compute_numpy_surface

    X, beta, _ = draw_data(setting)
    kappas = np.geomspace(1e-2, 1e4, 1000 * setting.cells)
    betas = np.random.default_rng(0).normal(size=(1000, len(beta)))
    run_rbjax = lambda kappas: rg.risk(rg.Ridge(kappas), X, betas, 3.0).mse
    return build_exact_trial(
        kappas, run_rbjax, "NumPy", lambda kappas: compute_numpy_surface(X, kappas, betas, 3.0)
    )


def minimize_criterion(criterion):
    """Return the κ that is best on a grid, refined by Brent's method."""
    logs = np.log(np.geomspace(1e-4, 1e6, 100))
    best = logs[criterion(np.exp(logs)[:, None]).argmin()]
    options = {"bounds": (best - 0.3, best + 0.3), "options": {"xatol": 1e-8}}
    return np.exp(optimize.minimize_scalar(lambda u: criterion(np.exp(u)), **options).x)


@register_entry("regression.best_kappa and best_g", "eager jit", "parameters")
def build_best_settings(setting):
    X, beta, _ = draw_data(setting)

    def run_numpy(beta):
        values, axes = np.linalg.eigh(X.T @ X)
        squares = (beta @ axes) ** 2
        return minimize_criterion(
            lambda k: ((9 * values + k**2 * squares) / (values + k) ** 2).sum(-1)
        )

    return build_exact_trial(
        beta,
        lambda b: (rg.best_kappa(X, b, 3.0).value, rg.best_g(X, b, 3.0).value),
        "SciPy",
        run_numpy,
    )


@register_entry(
    "regression.kappa_by_leave_one_out and by likelihood", "eager jit", "rows parameters"
)
def build_tuning(setting):
    X, _, y = draw_data(setting)

    def run_rbjax(y):
        return rg.kappa_by_leave_one_out(X, y).value, rg.kappa_by_marginal_likelihood(
            X, y, 3.0
        ).value

    def select_by_leave_one_out(y):
        U, singular_values, _ = np.linalg.svd(X, full_matrices=False)
        coordinates, squares = y @ U, U**2

        def criterion(k):
            fractions = singular_values**2 / (singular_values**2 + k)
            return (
                ((y - (fractions * coordinates) @ U.T) / (1 - fractions @ squares.T)) ** 2
            ).mean(-1)

        return minimize_criterion(criterion)

    def select_by_likelihood(y):
        U, singular_values, _ = np.linalg.svd(X, full_matrices=False)
        coordinates = y @ U
        return minimize_criterion(
            lambda k: (
                np.log1p(singular_values**2 / k) + coordinates**2 / (9 + 9 * singular_values**2 / k)
            ).sum(-1)
        )

    return Trial(
        y,
        run_rbjax,
        {"SciPy": lambda y: (select_by_leave_one_out(y), select_by_likelihood(y))},
        lambda: select_by_leave_one_out(y),
    )


@register_entry("regression.cross_validate the lasso", "eager", "rows parameters")
def build_cross_validation(setting):
    from sklearn.linear_model import LassoCV
    from sklearn.model_selection import PredefinedSplit

    X, _, y = draw_data(setting)
    kappas, folds = KAPPAS[50::2][::-1], PredefinedSplit(np.arange(len(y)) % 10)

    def run_scikit_learn(y, tol=1e-7):
        alphas = kappas / (2 * 0.9 * len(y))
        search = LassoCV(alphas=alphas, fit_intercept=False, cv=folds, tol=tol, max_iter=10**5)
        return search.fit(X, y).mse_path_.mean(1)

    run_rbjax = lambda y: rg.cross_validate(rg.Lasso(kappas), X, y).scores
    return Trial(
        y, run_rbjax, {"scikit-learn": run_scikit_learn}, lambda: run_scikit_learn(y, 1e-12)
    )


@register_entry("regression.constraint and kappa_for_constraint", "eager", "parameters")
def build_constraints(setting):
    from sklearn.linear_model import lars_path

    X, _, y = draw_data(setting)

    def run_rbjax(y):
        return rg.kappa_for_constraint(rg.Lasso, 2.0, X, y), rg.constraint(rg.Ridge(5.0), X, y)

    def run_lars(y):
        alphas, _, path = lars_path(X, y, Gram=X.T @ X, method="lasso")
        return 2 * len(y) * np.interp(2.0, abs(path).sum(0), alphas)

    return build_exact_trial(y, run_rbjax, "scikit-learn's LARS", run_lars)


def compute_first_log_ratio(X, y):
    covariance = np.linalg.inv(X.T @ X / 9 + np.eye(X.shape[1]))
    return (
        -((covariance[0] @ (y @ X) / 9 - 1) ** 2 / covariance[0, 0] + np.log(covariance[0, 0]) - 1)
        / 2
    )


@register_entry("regression.posterior", "eager jit grad", "rows parameters")
def build_posterior(setting):
    X, _, y = draw_data(setting)
    run_rbjax = lambda y: rg.posterior(rg.Ridge(9.0), X, y, 3.0).coefficient(0).log_ratio(1.0)
    return build_exact_trial(y, run_rbjax, "NumPy", lambda y: compute_first_log_ratio(X, y))


@register_entry("regression.model, then infer", "NumPyro", "rows")
def build_regression_model(setting):
    X, _, y = draw_data(setting)
    run_rbjax = lambda y: rb.infer(*rg.model(rg.Ridge(9.0), X, y, 3.0), "beta[0]").log_ratio(1.0)
    return Trial(y, run_rbjax, {}, lambda: compute_first_log_ratio(X, y))


@register_entry("regression.plot_risks and plot_constraints")
def build_plots(setting):
    from matplotlib.figure import Figure

    X, beta, y = draw_data(setting)

    def run_rbjax(y):
        rg.plot_risks(X, beta, 3.0, ax=Figure().subplots())
        rg.plot_constraints(X[:, :2], y, ax=Figure().subplots())
        return 0

    return Trial(y, run_rbjax)
