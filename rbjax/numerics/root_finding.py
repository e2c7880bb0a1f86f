"""Safeguarded Newton iteration for the root of a monotone function."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rbjax.numerics.autodiff import Function, stop_gradients
from rbjax.numerics.backend import Array, get_epsilon, get_namespace, while_loop

_MAX_ITERATIONS = 150
# A Newton step must shrink by this factor, about the rate of bisection, to be accepted.
_MAX_STEP_RATIO = 0.6


class RootSearchState(NamedTuple):
    x: Array
    low: Array  # `low` and `high` bracket the root
    high: Array
    residual: Array  # the residual at the last evaluated point
    slope: Array
    smooth: Array  # whether the Newton step from that point was accepted


def find_root(
    residual: Callable[[Array], tuple[Array, Array]],
    start: Array,
    low: Array,
    high: Array,
    has_converged: Callable[[RootSearchState], Array],
    sign: Array = 1.0,
    max_nonfinite_iterations: int = _MAX_ITERATIONS,
) -> RootSearchState:
    """Find roots elementwise by Newton's method, bisecting if it leaves the bracket or stalls.

    Args:
        residual: Returns the function's value and slope. At a NaN value the search moves toward 0.
        low: The lower end of the bracket. It and `high` may be infinite.
        has_converged: The stopping criterion. An accepted Newton step is still applied, as it needs
            no evaluation.
        sign: The sign of the slope, or 0 to use its sign at `start`.
        max_nonfinite_iterations: The iteration at which a search ends if no value was finite.
    """
    xp = get_namespace()

    def step(state: tuple) -> tuple:
        (x, low, high, *_), sign, previous_step_size, was_done, was_finite, iteration = state
        value, slope = residual(x)
        sign = xp.where(sign == 0, xp.sign(slope), sign)
        is_below_root = xp.where(value == value, sign * value < 0, x < 0)
        low, high = xp.where(is_below_root, x, low), xp.where(is_below_root, high, x)
        newton_x = x - value / slope
        is_newton_accepted = (
            (newton_x >= low)
            & (newton_x <= high)
            & (abs(newton_x - x) < _MAX_STEP_RATIO * previous_step_size)
        )
        # Expand the bracket superlinearly, because an element with no root delays its whole batch.
        expanded_x = x + xp.where(is_below_root, 3.0, -3.0) * (1 + abs(x)) * (1 + abs(x) / 50)
        fallback = xp.where(high - low < np.inf, _compute_midpoint(low, high), expanded_x)
        next_x = xp.where(is_newton_accepted, newton_x, fallback)
        current = RootSearchState(x, low, high, value, slope, is_newton_accepted)
        is_stalled = ~((next_x > low) & (next_x < high) & (abs(x) < get_epsilon() ** -2))
        was_finite = was_finite | xp.isfinite(value)
        is_stalled |= ~was_finite & (iteration == max_nonfinite_iterations)
        is_done = has_converged(current) | is_stalled | (iteration == _MAX_ITERATIONS)
        updated = current._replace(x=xp.where(is_done & ~is_newton_accepted, x, next_x))
        if is_done.ndim:
            updated = RootSearchState(
                *(xp.where(was_done, *pair) for pair in zip(state[0], updated, strict=True))
            )
        return updated, sign, abs(next_x - x), is_done | was_done, was_finite, iteration + 1

    zero = xp.zeros_like(start)
    initial = RootSearchState(start, low + zero, high + zero, zero, zero, zero > 0)
    state = initial, sign + zero, np.inf + zero, zero > 0, zero > 0, 0
    return while_loop(lambda state: ~state[3].all(), step, state)[0]


def _compute_midpoint(low: Array, high: Array) -> Array:
    """Return the arithmetic midpoint of a narrow bracket, or a geometric one of a wide bracket."""
    xp = get_namespace()
    geometric_midpoint = (
        xp.sign(low + high)
        * (low * high >= 0)
        * (xp.sqrt(1 + abs(low)) * xp.sqrt(1 + abs(high)) - 1)
    )
    return xp.where(
        high - low < 2 + xp.minimum(abs(low), abs(high)), (low + high) / 2, geometric_midpoint
    )


def find_root_by_differences(function: Function, low: Array, high: Array) -> Array:
    """Find the sign change of an elementwise log-scale `function`, to rounding error.

    Slopes are forward differences. The result has no derivative.
    """
    xp, (low, high) = get_namespace(), stop_gradients((low, high))
    sign = xp.where(stop_gradients(function(low)) <= 0, 1.0, -1.0)

    def residual(x: Array) -> tuple[Array, Array]:
        step = get_epsilon() ** 0.5 * (1 + abs(x))
        value, forward_value = stop_gradients((function(x), function(x + step)))
        slope = (forward_value - value) / step
        is_usable = xp.isfinite(slope) & (slope != 0)
        return xp.where(value == value, value, np.inf), xp.where(is_usable, slope, np.nan)

    def has_converged(search: RootSearchState) -> Array:
        scale = 1 + abs(search.x)
        is_close = search.smooth & (
            abs(search.residual / search.slope) < get_epsilon() ** 0.6 * scale
        )
        return is_close | (search.high - search.low <= 4 * get_epsilon() * scale)

    return find_root(residual, (low + high) / 2, low, high, has_converged, sign).x
