"""Plots that compare the estimators."""

from typing import Any

import numpy as np

from rbjax.errors import InputError
from rbjax.model.inputs import as_array
from rbjax.numerics.backend import ArrayInput, use_precision
from rbjax.regression.design import check_positive
from rbjax.regression.estimators import GPrior, Lasso, LeastSquares, Ridge, fit
from rbjax.regression.risks import risk, simulated_risk
from rbjax.regression.tuning import kappa_for_constraint
from rbjax.report import charts


def plot_risks(
    X: ArrayInput, beta: ArrayInput, sigma: float, kappas: ArrayInput | None = None, ax: Any = None
) -> Any:
    """Plot the risks of ridge, the lasso and the g-prior mean against κ, beside least squares.

    The g-prior has g = λ/κ, with λ the mean eigenvalue of X′X, so that it is ridge on an orthogonal
    design. The lasso's risk is simulated from 4,000 responses. Returns the matplotlib axes.
    """
    least_squares_risk = risk(LeastSquares(), X, beta, sigma).mse
    if np.ndim(least_squares_risk):
        raise InputError("plot_risks takes one beta, not a stack of them.")
    with use_precision():
        mean_eigenvalue = (as_array(X, "X") ** 2.0).sum(0).mean()
        default_kappas = mean_eigenvalue * np.geomspace(1e-3, 30, 40)
        kappas = default_kappas if kappas is None else as_array(kappas, "kappas")
    curves = {
        "ridge": risk(Ridge(kappas), X, beta, sigma).mse,
        "lasso": simulated_risk(Lasso(kappas), X, beta, sigma, replicates=4000).mse,
        "g-prior": risk(GPrior(mean_eigenvalue / kappas), X, beta, sigma).mse,
    }
    return charts.plot_risks(kappas, curves, least_squares_risk, ax)


def plot_constraints(
    X: ArrayInput, y: ArrayInput, radius: float | None = None, ax: Any = None
) -> Any:
    """Plot where the contours of squared error touch the ridge and lasso constraints.

    Args:
        X: Two columns, taken as given.
        radius: The bound on ‖β‖₂ for ridge and on ‖β‖₁ for the lasso. By default it is half the
            length of the least-squares estimate.
    """
    least_squares = fit(LeastSquares(), X, y).coefficients
    if least_squares.shape != (2,):
        raise InputError("plot_constraints takes two predictors and one response.")
    with use_precision():
        matrix = 1.0 * as_array(X, "X")
        default_bound = np.linalg.norm(least_squares) / 2
        bound = float(default_bound if radius is None else check_positive(radius, "radius")[0])
    fits = {
        label: fit(family(kappa_for_constraint(family, t, X, y)), X, y).coefficients
        for label, family, t in (("ridge", Ridge, bound**2), ("lasso", Lasso, bound))
    }
    return charts.plot_constraints(matrix.T @ matrix, least_squares, fits, bound, ax)
