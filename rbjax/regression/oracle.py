"""The best g and κ for a known β, and the settings that beat least squares."""

import jax
import numpy as np

from rbjax.belief.region import mask_invalid
from rbjax.numerics.autodiff import Function, attach_implicit_derivative, stop_gradients
from rbjax.numerics.backend import (
    Array,
    ArrayInput,
    ArrayLike,
    clip,
    get_epsilon,
    get_namespace,
    is_tracing,
    pytree_dataclass,
    use_precision,
    while_loop,
)
from rbjax.numerics.batching import find_indices
from rbjax.numerics.root_finding import find_root_by_differences
from rbjax.regression.design import Design
from rbjax.regression.estimators import GPrior, LeastSquares, Ridge
from rbjax.regression.linear import invert_positive
from rbjax.regression.risks import risk

_MAX_INTERVAL_COUNT = 4  # in a traced result
_GRID_SIZE = 768


@pytree_dataclass
class Best:
    """The setting of least risk.

    Attributes:
        value: g or κ. It is 0 or inf where the risk is least in that limit.
        mse: The risk there.
        least_squares: The risk of least squares.
        beats: [interval, 2]: the settings with less risk than least squares lie between these ends.
            Under a transform, rows of NaN pad it.
    """

    value: Array
    mse: Array
    least_squares: Array
    beats: Array


def best_g(X: ArrayInput, beta: ArrayInput, sigma: ArrayLike, *, intercept: bool = False) -> Best:
    """Return g = B/T, for B = ‖β‖² and the least-squares risk T. g has less risk if B < (1 + 2g)T.

    On a singular design only g = 0 has a finite risk.
    """
    with use_precision():
        xp = get_namespace()
        beta = Design.from_matrix(X).check_coefficients(beta, "beta", single=True)[0]
        least_squares_risk = risk(LeastSquares(intercept=intercept), X, beta, sigma).mse
        g = beta @ beta / least_squares_risk
        beats = xp.stack(
            [xp.maximum((g - 1) / 2, 0), xp.where(least_squares_risk < np.inf, np.inf, 0.0)]
        )
        mse = risk(GPrior(g, intercept=intercept), X, beta, sigma).mse
        return mask_invalid(g == g, Best(g, mse, least_squares_risk, beats[None]))


def best_kappa(
    X: ArrayInput,
    beta: ArrayInput,
    sigma: ArrayLike,
    *,
    intercept: bool = False,
    scale: bool = False,
) -> Best:
    """Find the κ of least ridge risk. The search is global, as there can be several minima."""
    with use_precision():
        xp, design = get_namespace(), Design.from_matrix(X, intercept, scale)
        beta = design.check_coefficients(beta, "beta", single=True)[0]
        least_squares_risk = risk(LeastSquares(intercept=intercept), X, beta, sigma).mse
        svd, scales = design.svd, design.scales
        squares, alpha = svd.values**2, beta * scales @ svd.right
        directions = svd.right.T / scales
        variances = (
            xp.asarray(sigma, float) ** 2 * (directions**2).sum(1) * invert_positive(squares)
        )
        null_part = svd.project_to_null_space(beta * scales) / scales

        def compute_risk_change(log_kappa: Array) -> Array:
            """Return the risk minus its limit at κ = 0, without cancellation."""
            kappa = xp.exp(log_kappa)[:, None]
            shrinkage = kappa / (squares + kappa)
            bias = shrinkage * alpha @ directions
            return (bias * (bias + 2 * null_part)).sum(1) - shrinkage * (2 - shrinkage) @ variances

        grid = build_log_kappa_grid(design)
        changes = compute_risk_change(grid)
        kappa = minimize_over_kappa(compute_risk_change, grid, changes, design)
        # Least squares has an infinite risk on a singular design, and every κ beats it.
        is_better = (changes < 0) | (least_squares_risk == np.inf) | (np.arange(len(grid)) == 0)
        index, is_active = find_indices(
            is_better[1:] != is_better[:-1], 2 * _MAX_INTERVAL_COUNT - 1
        )
        roots = find_root_by_differences(compute_risk_change, grid[index], grid[index + 1])
        crossings = xp.exp(attach_implicit_derivative(compute_risk_change, roots))
        endpoints = xp.concatenate(
            [xp.zeros(1), xp.where(is_active, crossings, np.inf), xp.full(1, np.inf)]
        )
        beats = endpoints[: len(endpoints) // 2 * 2].reshape(-1, 2)
        is_within_capacity = (is_better[1:] != is_better[:-1]).sum() <= len(index)
        if is_tracing():
            beats = xp.where((beats[:, :1] < np.inf) & is_within_capacity, beats, np.nan)
        mse = risk(Ridge(kappa, intercept=intercept, scale=scale), X, beta, sigma).mse
        return mask_invalid(
            least_squares_risk == least_squares_risk, Best(kappa, mse, least_squares_risk, beats)
        )


def minimize_over_kappa(criterion: Function, grid: Array, values: Array, design: Design) -> Array:
    """Return the κ that minimises `criterion`, a function of log κ with `values` on `grid`."""
    xp, best = get_namespace(), _minimize_on_grid(criterion, grid, values)
    # On a singular design Ridge(0) is undefined, and a negligible κ approximates the limit.
    return xp.exp(xp.where((best == -np.inf) & design.svd.is_rank_deficient, grid[0], best))


def build_log_kappa_grid(design: Design) -> Array:
    """Return a grid of log κ beyond whose ends the ridge fit is constant to rounding."""
    xp, values = get_namespace(), stop_gradients(design.svd.values)
    largest = xp.where(values[0] > 0, values[0], 1.0)
    smallest, margin = xp.where(values > 0, values, largest).min(), -float(np.log(get_epsilon()))
    return xp.linspace(2 * xp.log(smallest) - margin, 2 * xp.log(largest) + margin, _GRID_SIZE)


def _minimize_on_grid(function: Function, grid: Array, values: Array) -> Array:
    """Return the minimiser by successive grid refinement, or ±inf if it is at an end."""
    xp = get_namespace()
    grid, values = stop_gradients((grid, values))
    minimum = values.min()
    is_end_optimal = xp.stack([values[0], values[-1]]) <= minimum + 64 * get_epsilon() * abs(
        minimum
    )

    def refine(state: tuple) -> tuple:
        points = clip(state[0] + state[1] * np.linspace(-1, 1, 17), grid[0], grid[-1])
        return points[stop_gradients(function(points)).argmin()], state[1] / 8

    start = grid[values.argmin()], grid[1] - grid[0]
    best = while_loop(lambda state: state[1] > get_epsilon() ** 0.5, refine, start)[0]
    best = attach_implicit_derivative(jax.grad(lambda x: function(x[None])[0]), best)
    return xp.where(is_end_optimal[1], np.inf, xp.where(is_end_optimal[0], -np.inf, best))[()]
