"""The density table of refined panels, and its error estimate. All factors are empirical."""

from typing import NamedTuple

import numpy as np

from rbjax.belief.axis import AxisTransform
from rbjax.belief.continuous import LOG_DENSITY_CUTOFF
from rbjax.belief.density_table import DensityTable, build_density_table
from rbjax.numerics.backend import Array, get_epsilon, get_namespace, is_tracing
from rbjax.numerics.logspace import LOG_ZERO, logsumexp
from rbjax.tabulation.panels import POSTERIOR, PRIOR, RATIO, Panels

NEGLIGIBLE_MASS_FACTOR = 1e-3  # a panel's mass below this times `target_error` is negligible
_MAJOR_PANEL_MASS = 0.01  # a panel with less posterior mass may contain an unresolved mode
_MIN_PROPER_DECAY = 1e-4  # a tail with a smaller decay rate counts as not integrable
_MIN_BULK_WIDTH = 1e-3  # in posterior scales
_MIN_MAXIMUM_WIDTH = 0.1  # the same, for the panel that contains the LRSE
_MEAN_ERROR_FACTOR = 0.2  # a panel's mean interpolation error, relative to its maximum
_LINEAR_TAIL_FACTOR = 0.05  # the error of linear extrapolation, relative to `target_error`
_MIN_TAIL_DECAY = 1e-6  # keeps the extrapolated mass finite
_TAIL_SLOPE_FACTOR = 2  # the error for each unit of slope that is set to zero
_AXIS_ROUNDING_FACTOR = 3
_EVIDENCE_ROUNDING_FACTOR = 8  # in machine epsilons


class Solution(NamedTuple):
    table: DensityTable
    error: Array
    is_proper: Array  # [prior or posterior]: whether both tails decay
    levels: Array  # [prior or posterior]: the highest rule level in the bulk


class TableError(NamedTuple):
    total: Array
    panel_errors: Array  # [panel]; infinite where the posterior has only a coarse estimate
    is_bulk: Array  # [panel]: whether its error counts in full, however large
    is_constant_tail: Array  # [left or right]: whether the log ratio is extrapolated as a constant


def build_solution(
    panels: Panels,
    axis: AxisTransform,
    scale: Array,
    target_error: float,
    depth: float,
    is_significant: Array,
    is_coarse: Array,
    has_minor_modes: Array,
) -> Solution:
    """Build the density table and its error, with the arguments of `estimate_table_error`."""
    xp = get_namespace()
    errors, tails, is_active = panels.errors, panels.tails, panels.widths > 0
    estimate = estimate_table_error(
        panels, axis, scale, target_error, depth, is_significant, is_coarse
    )
    error, is_coarse_end = estimate.total, is_coarse[np.array([0, -1])]
    is_trusted = estimate.panel_errors <= error
    is_trusted &= ~has_minor_modes | (errors.masses[:, POSTERIOR] > _MAJOR_PANEL_MASS)

    # If the data are uninformative about ψ, numerical error must not appear as evidence.
    ratio, is_nonzero = errors.log_values[:, RATIO], errors.raw_values > LOG_ZERO / 2
    is_neutral = ((abs(ratio) <= error) | ~is_trusted[:, None]) & (ratio > -depth)
    is_uninformative = (is_neutral | ~is_nonzero[:, PRIOR] | ~is_active[:, None]).all()
    is_ratio = np.arange(2) > PRIOR
    values = xp.where(
        is_uninformative & is_nonzero & is_ratio[:, None],
        errors.log_evidence,
        errors.raw_values,
    )
    if is_tracing():
        values = xp.where(is_active[:, None, None], values, values[is_active.sum() - 1, :, -1:])

    # Slopes [left or right, prior or ratio] for extrapolation beyond the table.
    is_constant = estimate.is_constant_tail | is_uninformative
    slopes = xp.where(is_constant[:, None] & is_ratio, 0.0, tails.slope[:, ::2])
    slopes = xp.where(tails.value[:, ::2] < LOG_ZERO / 4, -1.0, slopes)
    slopes = xp.where(is_coarse_end[:, None], xp.minimum(slopes, np.array([np.inf, -1])), slopes)
    is_linear = tails.is_linear(target_error)
    tail_error = xp.where(is_linear.all(1) & ~is_coarse_end, 0.0, np.inf)
    accuracy = estimate.panel_errors, is_trusted, tail_error
    table = build_density_table(axis, panels.bounds, values, errors.is_smooth, slopes, *accuracy)
    error = xp.maximum(error, estimate_overshoot_error(table, errors.log_evidence))
    is_decaying = tails.slope[:, :2] < -_MIN_PROPER_DECAY
    is_proper = (is_decaying | (tails.value[:, :2] < -LOG_DENSITY_CUTOFF)).all(0)
    return Solution(table, error, is_proper, (panels.levels * estimate.is_bulk[:, None]).max(0))


def estimate_table_error(
    panels: Panels,
    axis: AxisTransform,
    scale: Array,
    target_error: float,
    depth: float,
    is_significant: Array,
    is_coarse: Array,
) -> TableError:
    """Sum the pointwise, normalisation, truncation, tail slope and rounding errors.

    Args:
        scale: The posterior's scale along t.
        depth: A tail whose log ratio is below -`depth` adds no slope error.
        is_significant: [panel, prior or ratio], whether the curve's error counts.
        is_coarse: [panel], whether the posterior has only a coarse estimate.
    """
    xp, errors, tails, widths = get_namespace(), panels.errors, panels.tails, panels.widths
    is_active, is_linear = widths > 0, tails.is_linear(target_error)
    curve_errors = errors.interpolation_error + errors.quadrature_error
    is_nonzero = errors.upper_bound[:, ::2] > LOG_ZERO / 4
    panel_errors = xp.where(is_coarse, np.inf, xp.where(is_nonzero, curve_errors, 0.0).sum(1))
    significant_errors = xp.where(is_significant, curve_errors, 0.0).sum(1)

    # A narrow panel at a discontinuity or a pole counts only by its mass: values in it are
    # recomputed on request.
    masses = errors.masses.sum(1)
    is_bulk = (masses > NEGLIGIBLE_MASS_FACTOR * target_error) & (widths > _MIN_BULK_WIDTH * scale)
    # The LRSE must not depend on a failed interpolation, however far in a tail it is.
    max_ratios = xp.where(is_active & ~is_coarse, errors.log_values[:, RATIO].max(1), -np.inf)
    # A periodic ratio reaches the same maximum in resolved panels, and then the rest do not matter.
    is_resolved = is_active & ~is_coarse & (panel_errors <= target_error)
    resolved_maximum = errors.upper_bound[:, RATIO].max(where=is_resolved, initial=-np.inf)
    has_maximum = (max_ratios == max_ratios.max()) & (max_ratios > resolved_maximum + target_error)
    is_bulk |= has_maximum & (significant_errors > 1) & (widths > _MIN_MAXIMUM_WIDTH * scale)
    is_counted = is_bulk | (significant_errors <= target_error)
    pointwise_error = significant_errors.max(where=is_counted, initial=0.0)

    mean_errors = _MEAN_ERROR_FACTOR * errors.interpolation_error * is_significant
    normalization_error = masses @ xp.minimum(mean_errors, 1).max(1)

    # The mass [left or right, prior or posterior] of an exponential tail is density / decay rate.
    tail_masses = xp.exp(tails.value[:, :2]) / xp.maximum(-tails.slope[:, :2], _MIN_TAIL_DECAY)
    extrapolation_errors = _LINEAR_TAIL_FACTOR * target_error * xp.minimum(tail_masses, 1)
    truncation_error = xp.where(is_linear[:, :2], extrapolation_errors, tail_masses).sum()

    ratio_slopes = abs(tails.slope[:, RATIO])
    is_flat = ratio_slopes < _LINEAR_TAIL_FACTOR * target_error + tails.slope_error
    is_constant_tail = is_flat & is_linear[:, RATIO] & ~is_coarse[np.array([0, -1])]
    has_slope_error = is_constant_tail & (tails.value[:, RATIO] > -depth)
    tail_slope_error = _TAIL_SLOPE_FACTOR * ratio_slopes.max(where=has_slope_error, initial=0.0)

    log_peak = errors.log_values[:, POSTERIOR].max(where=is_active[:, None], initial=-np.inf)
    rounding_error = _AXIS_ROUNDING_FACTOR * axis.rounding(xp.minimum(scale, xp.exp(-log_peak)))

    total = (
        pointwise_error + normalization_error + truncation_error + tail_slope_error + rounding_error
    )
    return TableError(total, panel_errors, is_bulk, is_constant_tail)


def estimate_overshoot_error(table: DensityTable, log_evidence: Array) -> Array:
    """Return the difference between the table's log evidence and the nodes', less rounding.

    A polynomial that overshoots between its nodes changes the table's integral. The nodes omit the
    tails, which hold most of a vague prior.
    """
    totals = table.totals + logsumexp(table.mass[1:-1].T)
    difference = abs(totals[POSTERIOR] - totals[PRIOR] - log_evidence)
    return difference - _EVIDENCE_ROUNDING_FACTOR * get_epsilon() * abs(log_evidence)
