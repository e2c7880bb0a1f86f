"""The strength of a penalty, from the data or from a constraint."""

from typing import Any

import jax
import numpy as np

from rbjax.belief.region import mask_invalid
from rbjax.errors import InputError
from rbjax.model.inputs import as_scalar, check_input
from rbjax.numerics.autodiff import Function, attach_implicit_derivative, stop_gradients
from rbjax.numerics.backend import (
    Array,
    ArrayInput,
    ArrayLike,
    get_epsilon,
    get_namespace,
    pytree_dataclass,
    use_precision,
)
from rbjax.numerics.batching import map_in_chunks
from rbjax.numerics.root_finding import find_root_by_differences
from rbjax.regression.design import Design, ThinSvd, check_positive
from rbjax.regression.estimators import (
    Estimator,
    Lasso,
    Ridge,
    compute_coefficients,
    fit,
    prepare_inputs,
)
from rbjax.regression.oracle import build_log_kappa_grid, minimize_over_kappa


@pytree_dataclass
class Choice:
    """A setting chosen from the data.

    Attributes:
        value: The setting. A κ is 0 or inf where the criterion is best in that limit.
        estimator: The estimator with that setting, ready for `fit`.
        score: The criterion there: a mean squared error of prediction, or a log likelihood.
        candidates: The settings that were compared. A search refines the best of them.
        scores: The criterion at each.
    """

    value: Array
    estimator: Estimator
    score: Array
    candidates: Array
    scores: Array

    def __repr__(self) -> str:
        return f"Choice(value={self.value}, score={self.score})"


def cross_validate(estimator: Estimator, X: ArrayInput, y: ArrayInput, folds: Any = 10) -> Choice:
    """Return the best of an estimator's list of settings, by its squared error on rows held out.

    Centring and scaling are redone without the rows that are held out.

    Args:
        folds: A number k, which puts row i in fold i mod k, or a label for each row.
    """
    with use_precision():
        xp = get_namespace()
        estimator, design = prepare_inputs(estimator, X)
        y, is_valid = design.check_responses(y, single=True)
        if estimator._settings is None:
            raise InputError("cross_validate needs a list of settings, as in Lasso([1, 10, 100]).")
        labels = _get_fold_labels(folds, len(y))
        scores: Array = np.zeros(())
        for label in range(labels.max() + 1):
            is_held_out = labels == label
            predicted = fit(estimator, design.X[~is_held_out], y[~is_held_out]).predict(
                design.X[is_held_out]
            )
            scores = scores + ((predicted - y[is_held_out]) ** 2).sum(-1) / len(y)
        scores = xp.asarray(scores)
        value = estimator._settings[scores.argmin()]
        choice = Choice(
            value, estimator._with_setting(value), scores.min(), estimator._settings, scores
        )
        return mask_invalid(is_valid & (scores == scores).all(), choice)


def _get_fold_labels(folds: Any, n: int) -> np.ndarray:
    if isinstance(folds, jax.core.Tracer):
        raise InputError("folds decides shapes, so it cannot be traced.")
    if isinstance(folds, int | np.integer) and 2 <= folds <= n:
        return np.arange(n) % folds
    if np.shape(folds) == (n,):
        labels = np.unique(np.asarray(folds).astype(str), return_inverse=True)[1]
        if labels.any():
            return labels
    raise InputError(
        f"folds must be an integer from 2 to {n}, or a label for each row, not all the same."
    )


def kappa_by_leave_one_out(
    X: ArrayInput, y: ArrayInput, *, intercept: bool = False, scale: bool = False
) -> Choice:
    """Return the ridge κ that best predicts each row from the others, from one SVD.

    The intercept is refitted without each row. The scales are those of all the rows.
    """
    with use_precision():
        xp = get_namespace()
        design, y, is_valid = _prepare_data(X, y, intercept, scale, min_row_count=2)
        svd = design.svd
        coordinates, ls_residuals = _project_response(design, svd, y)
        leverages = svd.left.T**2
        leverage_complement = 1 - intercept / len(y) - leverages.sum(0)
        # A row that least squares fits exactly has only rounding in both of these.
        has_residual = leverage_complement > get_epsilon() ** 0.7
        leverage_complement = xp.where(has_residual, leverage_complement, 0.0)
        ls_residuals = xp.where(has_residual, ls_residuals, 0.0)

        def compute_errors(log_kappa: Array) -> Array:
            kappa = xp.exp(log_kappa)[:, None]
            shrinkage = kappa / (svd.values**2 + kappa)
            residuals = ls_residuals + shrinkage * coordinates @ svd.left.T
            return ((residuals / (leverage_complement + shrinkage @ leverages)) ** 2).mean(1)

        def compute_criterion(log_kappa: Array) -> Array:
            return map_in_chunks(compute_errors, log_kappa, max((1 << 22) // len(y), 1))

        return mask_invalid(is_valid, _search_kappa(compute_criterion, 1, design, scale))


def kappa_by_marginal_likelihood(
    X: ArrayInput,
    y: ArrayInput,
    sigma: ArrayLike | None = None,
    *,
    intercept: bool = False,
    scale: bool = False,
) -> Choice:
    """Find the κ, and σ unless given, of maximum marginal likelihood under β ~ N(0, σ²I/κ).

    With an intercept, the likelihood is that of the n - 1 contrasts that are free of it.
    """
    with use_precision():
        xp = get_namespace()
        design, y, is_valid = _prepare_data(X, y, intercept, scale, min_row_count=1 + intercept)
        svd, degrees_of_freedom = design.svd, len(y) - intercept
        coordinates, ls_residuals = _project_response(design, svd, y)
        if sigma is None:
            message = "y does not vary, so sigma cannot be estimated from it."
            is_valid &= check_input((design.center_responses(y) != 0).any(), message)
        else:
            sigma, is_sigma_valid = check_positive(sigma, "sigma")
            is_valid &= is_sigma_valid

        def compute_criterion(log_kappa: Array) -> Array:
            ratios = svd.values**2 / xp.exp(log_kappa)[:, None]
            squares = ls_residuals @ ls_residuals + 1 / (1 + ratios) @ coordinates**2
            variance = squares / degrees_of_freedom if sigma is None else sigma**2
            deviance = degrees_of_freedom * xp.log(2 * np.pi * variance) + squares / variance
            return (deviance + xp.log1p(ratios).sum(1)) / 2

        return mask_invalid(is_valid, _search_kappa(compute_criterion, -1, design, scale))


def _prepare_data(
    X: Any, y: Any, intercept: bool, scale: bool, min_row_count: int
) -> tuple[Design, Array, Array]:
    design = Design.from_matrix(X, intercept, scale)
    if len(design.X) < min_row_count:
        raise InputError(f"Choosing kappa needs at least {min_row_count} rows.")
    return design, *design.check_responses(y, single=True)


def _project_response(design: Design, svd: ThinSvd, y: Array) -> tuple[Array, Array]:
    """Return the coordinates of `y` along the left singular vectors, and the residuals."""
    y = design.center_responses(y)
    coordinates = y @ svd.left
    is_saturated = (svd.values > 0).sum() + design.intercept >= len(y)
    return coordinates, get_namespace().where(is_saturated, 0.0, y - svd.left @ coordinates)


def _search_kappa(criterion: Function, sign: int, design: Design, scale: bool) -> Choice:
    xp, grid = get_namespace(), build_log_kappa_grid(design)
    values = criterion(grid)
    kappa = minimize_over_kappa(criterion, grid, values, design)
    score = criterion(xp.clip(xp.log(kappa), grid[0], grid[-1])[None])[0]
    estimator = Ridge(kappa, intercept=design.intercept, scale=scale)
    return Choice(kappa, estimator, sign * score, xp.exp(grid), sign * values)


def constraint(estimator: Ridge | Lasso, X: ArrayInput, y: ArrayInput) -> Array:
    """Return t such that the fit is least squares under ‖β‖² ≤ t (ridge) or ‖β‖₁ ≤ t (lasso).

    With `scale=True` the bound is on the coefficients of the scaled columns.
    """
    if not isinstance(estimator, Ridge | Lasso):
        raise InputError(f"constraint takes a Ridge or a Lasso, not {estimator!r}.")
    with use_precision():
        estimator, design = prepare_inputs(estimator, X)
        y, is_valid = design.check_responses(y)
        return mask_invalid(is_valid, _compute_penalty_norm(estimator, design, y))


def kappa_for_constraint(
    family: type[Ridge] | type[Lasso],
    t: ArrayLike,
    X: ArrayInput,
    y: ArrayInput,
    *,
    intercept: bool = False,
    scale: bool = False,
) -> Array:
    """Return the smallest κ whose estimate meets the bound t: the inverse of `constraint`.

    Args:
        family: The class `Ridge` or `Lasso`.

    Returns:
        0 if the bound is inactive. For t = 0, inf for ridge and the least κ that zeroes the lasso.
    """
    if family is not Ridge and family is not Lasso:
        raise InputError(f"family must be the class Ridge or Lasso, not {family!r}.")
    with use_precision():
        xp, t = get_namespace(), as_scalar(t, "t")
        design, y, is_valid = _prepare_data(X, y, intercept, scale, min_row_count=1)
        is_valid &= check_input(t >= 0, f"t must not be negative or NaN, but it is {t}.")
        correlations = design.center_responses(y) @ design.Z

        def compute_slack(log_kappa: Array) -> Array:
            return t - _compute_penalty_norm(family(xp.exp(log_kappa)), design, y)

        # Both branches factor the design here, so that a traced search does it only once.
        if family is Ridge:
            # ‖estimate‖ is at most ‖Z′y‖ / κ.
            zero_fit_kappa, low = np.inf, build_log_kappa_grid(design)[0]
            high = xp.log(correlations @ correlations / xp.where(t > 0, t, 1.0)) / 2
        else:
            zero_fit_kappa, norms = 2 * xp.abs(correlations).max(), design.equilibrated_svd[1]
            high = xp.log(xp.where(zero_fit_kappa > 0, zero_fit_kappa, 1.0))
            low = high + xp.log(get_epsilon() ** 0.75 * norms.min() / norms.max())
        low, high = stop_gradients((low, xp.maximum(high, low)))
        is_inactive = compute_slack(low) >= 0
        root = find_root_by_differences(
            compute_slack, low, xp.where(is_inactive | (t == 0), low, high)
        )
        kappa = xp.where(
            t == 0, zero_fit_kappa, xp.exp(attach_implicit_derivative(compute_slack, root))
        )
        return mask_invalid(is_valid, xp.where(is_inactive, 0.0, kappa)[()])


def _compute_penalty_norm(estimator: Estimator, design: Design, y: Array) -> Array:
    coefficients = compute_coefficients(estimator, design, y) * design.scales
    return (
        coefficients**2 if isinstance(estimator, Ridge) else get_namespace().abs(coefficients)
    ).sum(-1)
