"""The log ratio of a continuous ψ where its table is not trusted, and at the bounds."""

import contextlib
import functools
from collections.abc import Callable

import numpy as np

from rbjax.belief.density_table import DensityTable
from rbjax.errors import AccuracyError
from rbjax.numerics.backend import Array, get_namespace, is_tracing, make_constant
from rbjax.numerics.logspace import restore_log_zero

# Equally spaced fractions of the greatest t, from which the ratio at a bound is extrapolated.
_EXTRAPOLATION_FRACTIONS = make_constant(np.array([0.55, 0.7, 0.85, 1.0]))
# Under a power law successive changes of the log ratio are equal, and there is no finite limit.
_MAX_DIFFERENCE_RATIO = 0.98
_MIN_LIMIT = 1e-3  # a limit below this fraction of the last ratio cannot be told from zero


def evaluate_beyond_table(
    table: DensityTable,
    evaluate: Callable[[Array], Array] | None,
    error: Array,
    values: Array,
    tabulated: Array,
    is_trusted: Array,
) -> Array:
    """Return the log ratios at `values`: `tabulated` if trusted, else evaluated, else NaN.

    `evaluate` integrates the slices at unconstrained values, and `error` is that of the table.
    """
    xp, y = get_namespace(), table.axis.range.unconstrain(values)
    t = table.axis.y_to_t(y)
    bound_index = 1 * (t > 0)
    outward_slope = xp.where(t > 0, table.ratio[-1, 1], -table.ratio[0, 1])
    is_sloping_end = xp.isinf(t) & ~is_trusted & (outward_slope != 0)
    is_infinite = is_sloping_end & (restore_log_zero(tabulated) != -np.inf)
    estimates = xp.where(is_infinite, outward_slope * np.inf, tabulated)
    needs_evaluation = ~is_trusted & xp.isfinite(t)
    if evaluate is None:
        return xp.where(needs_evaluation, np.nan, estimates)
    needs_limit = is_sloping_end & xp.isfinite(values) & xp.isinf(estimates)
    far_y = table.axis.y(table.axis.limits()[:, None] * _EXTRAPOLATION_FRACTIONS())
    extrapolate = functools.partial(_extrapolate_to_bounds, table, error)
    if is_tracing():
        is_needed = xp.append(xp.repeat(needs_limit.any(), far_y.size), needs_evaluation)
        evaluated = evaluate(xp.where(is_needed, xp.append(far_y, y), table.axis.centre))
        far_ratios = evaluated[: far_y.size].reshape(far_y.shape)[bound_index]
        estimates = xp.where(
            needs_limit, extrapolate(far_ratios, estimates, bound_index), estimates
        )
        return xp.where(needs_evaluation, evaluated[far_y.size :], estimates)
    if needs_evaluation.any():
        estimates[needs_evaluation] = evaluate(y[needs_evaluation])
    for end in set(bound_index[needs_limit].tolist()):
        rows = needs_limit & (bound_index == end)
        with contextlib.suppress(AccuracyError):
            estimates[rows] = extrapolate(evaluate(far_y[end])[None], estimates[rows], end)
    return estimates


def _extrapolate_to_bounds(
    table: DensityTable, error: Array, log_ratios: Array, extrapolated: Array, bound_index: Array
) -> Array:
    """Return the log ratio at the bounds, from values [bound, 4] that approach each.

    The table ends where the densities are negligible, but a falling ratio may still converge.
    Where both densities diverge like log(1 / distance), as for a product of two proportions,
    the ratio is a Möbius function of t, whose limit follows from any three values.
    """
    xp, nearest = get_namespace(), log_ratios[:, -1]
    tolerance, differences = error * xp.maximum(abs(nearest) / 10, 1), xp.diff(log_ratios)
    has_converged = abs(differences[:, -1]) <= tolerance
    is_unknown = xp.isnan(differences[:, -1]) & (table.tail_error[bound_index] > 0)
    ratios = xp.exp(log_ratios - nearest[:, None])
    previous_limit, limit = (ratios[:, 1:-1] + 2 / xp.diff(1 / xp.diff(ratios))).T
    is_contracting = abs(differences[:, -1]) < _MAX_DIFFERENCE_RATIO * abs(differences[:, -2])
    is_finite = is_contracting & ((limit - 1) * differences[:, -1] > 0) & (limit > _MIN_LIMIT)
    limit = xp.where(abs(previous_limit / limit - 1) <= tolerance, nearest + xp.log(limit), np.nan)
    return xp.where(has_converged | is_unknown, nearest, xp.where(is_finite, limit, extrapolated))
