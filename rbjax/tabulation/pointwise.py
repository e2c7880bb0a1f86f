"""Direct evaluation of the log ratio of a continuous ψ where its table is not accurate."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.belief.density_table import POSTERIOR, PRIOR, DensityTable
from rbjax.density.level_sets import select_batch_size
from rbjax.errors import AccuracyError
from rbjax.marginals.slice_quadrature import MarginalEstimator
from rbjax.numerics.backend import (
    Array,
    clip,
    get_epsilon,
    get_namespace,
    is_tracing,
    jit_when_tracing,
)
from rbjax.numerics.batching import map_in_chunks
from rbjax.numerics.logspace import LOG_ZERO, restore_log_zero
from rbjax.numerics.rules import Estimate, Rule
from rbjax.tabulation.options import SolverOptions, get_tolerance_scale
from rbjax.tabulation.panels import NODES

_CHEAP_BATCH_SIZE, _COSTLY_BATCH_SIZE = 4, 2  # in panels; empirical
_OFFSET_EXPONENT = 0.7  # of machine epsilon, for the step of the continuity check; empirical
_MAX_TARGET_REDUCTION = 5  # of `target_error`, to limit the cost of matching the table's error


def integrate_slices(
    marginals: Sequence[MarginalEstimator],
    options: SolverOptions,
    density_index: int,
    level: int,
    y: Array,
) -> Estimate:
    """Integrate one density at `y`. A traced call pads it, so all calls share their kernels."""
    arguments = marginals[density_index], options.rule_sequences[density_index][level]
    integrate = functools.partial(_integrate, *arguments, options.target_error)
    if not is_tracing():
        return integrate(y)
    batch_size = select_panel_batch_size(marginals, options) * len(NODES())
    padded = jnp.pad(y, (0, -len(y) % batch_size), "edge")
    return jax.tree.map(lambda x: x[: len(y)], map_in_chunks(integrate, padded, batch_size))


def select_panel_batch_size(marginals: Sequence[MarginalEstimator], options: SolverOptions) -> int:
    """Return the panels that a traced call integrates at once: few if costly, to limit padding."""
    cost = max(
        marginal.cost * rules[0].nodes
        for marginal, rules in zip(marginals, options.rule_sequences, strict=True)
    )
    return _CHEAP_BATCH_SIZE if select_batch_size(cost, 0) >= 128 else _COSTLY_BATCH_SIZE


@jit_when_tracing(1, 2)
def _integrate(marginal: MarginalEstimator, rule: Rule, target_error: float, y: Array) -> Estimate:
    return marginal.integrate(y, rule, target_error)


def compute_log_ratio(
    marginals: Sequence[MarginalEstimator],
    options: SolverOptions,
    table: DensityTable,
    y: Array,
    scale: Array | None,
) -> Array:
    """Integrate the slices at `y`. Under a transform the result is NaN where that fails.

    Args:
        scale: For a ψ whose density can diverge, the posterior's scale along y. Quadrature
            at a pole returns a finite but invalid value, so the ratio must also be continuous
            from one side.
    """
    xp, count = get_namespace(), len(y)
    if scale is not None:
        offset = get_epsilon() ** _OFFSET_EXPONENT * (scale + abs(y))
        y = xp.concatenate([y, y - offset, y + offset])
    if not is_tracing():
        # The belief reports the table's error, which can be far below `target_error`.
        target_error = 2 * table.panel_error.max(where=table.trusted, initial=0.0)
        lowest = options.target_error / _MAX_TARGET_REDUCTION
        target_error = float(clip(target_error, lowest, options.target_error))
        options = dataclasses.replace(options, target_error=target_error)
    estimate_density = functools.partial(_estimate_log_density, marginals, options, table, y)
    levels = [int(rule_sequence[0].kind == "coarse") for rule_sequence in options.rule_sequences]
    values, errors = options.integrate_to_tolerance(estimate_density, levels)
    ratios = xp.where(
        values.min(1) < LOG_ZERO / 2, LOG_ZERO, values[:, POSTERIOR] - values[:, PRIOR]
    )
    ratio, is_accurate = ratios[:count], errors[:count] <= options.max_error
    if scale is not None:
        jump = abs(ratios[count:].reshape(2, count) - ratio).min(0)
        tolerance = xp.maximum(options.target_error, errors[:count])
        is_accurate &= jump <= tolerance * get_tolerance_scale(abs(ratio))
    if not is_tracing() and not is_accurate.all():
        value = table.axis.range.constrain(y[is_accurate.argmin()])
        raise AccuracyError(
            f"The ratio at {value:g} cannot be computed to the tolerance. Assess an interval round "
            "that value, with `between=`."
        )
    return xp.where(is_accurate, ratio, np.nan)


def _estimate_log_density(
    marginals: Sequence[MarginalEstimator],
    options: SolverOptions,
    table: DensityTable,
    y: Array,
    density_index: int,
    level: int,
) -> Estimate:
    """Return the normalised log density of y."""
    xp, rule = get_namespace(), options.rule_sequences[density_index][level]
    integrate = functools.partial(integrate_slices, marginals, options, density_index, level)
    if not rule.random:
        estimate = integrate(y).add_log_factor(-table.totals[density_index])
        return estimate._replace(value=xp.maximum(restore_log_zero(estimate.value), LOG_ZERO))
    # Slices share their nodes, so most of a rule's error cancels in the table and remains in its
    # normalising constant. Another rule can supply only differences from a table point.
    cell = 1 + table.mass[1:-1, density_index].argmax()
    t = table.edges[cell]
    reference = table.density[cell, density_index, 0] - table.axis.log_dy(t)
    value, deterministic_error, deviations = integrate(xp.append(y, table.axis.y(t)))
    value = xp.maximum(restore_log_zero(value[:-1] - value[-1] + reference), LOG_ZERO)
    return Estimate(
        value, deterministic_error[:-1] + deterministic_error[-1], deviations[:-1] - deviations[-1]
    )
