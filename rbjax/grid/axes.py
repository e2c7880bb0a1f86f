"""Chooses the extent and the spacing of each axis by adaptive refinement on the pilot sample."""

import math
from typing import NamedTuple

import numpy as np

from rbjax.grid.density import evaluate_table
from rbjax.grid.interpolation import MARGIN, STENCIL, SinhGrid, estimate_knot_errors
from rbjax.grid.mode_search import Modes
from rbjax.grid.pilot import NODES_PER_CALL, LocationScale, Nodes, Pilot
from rbjax.grid.quadrature import (
    TRUNCATION_FACTOR,
    SliceProbes,
    build_slice_probes,
    estimate_aliasing_error,
    find_support_boundary,
    integrate_psi,
)
from rbjax.numerics.backend import Array
from rbjax.numerics.batching import map_in_batches, take_rows
from rbjax.numerics.logspace import LOG_ZERO
from rbjax.tabulation.options import RELATIVE_ERROR_THRESHOLD

MAX_NODES = 16_000
PRIOR_ERROR_FRACTION = 0.25  # of the tolerance; the rest is the grid's
_MAX_KNOTS = 900
_MAX_ITERATIONS = 14
_TARGET_REJECTED_FRACTION = 0.008  # of the data sets, which a later stage then evaluates
_TRIMMED_FRACTIONS = 0.01, 0.1  # of the modes on each side; the second excludes outlier rows
_EXTENT_IN_SCALES = 4
_STEP_IN_SCALES = 1.2
_MAX_STEP = 0.3  # in the asinh of a coordinate
_WIDTHS_IN_SCALES = 2.0 ** np.arange(2, 12)
_STEP_REDUCTION = 0.85
_EXTENSION = 0.1  # of the length of an axis
_NEGLIGIBLE_LOG_RATIO = 50  # between a node's density and the data set's highest
_STENCIL_ERROR_FACTOR = 1.5  # the error of an interpolated value, relative to its nearest knot's

_SPACING, _LOWER_END, _UPPER_END = range(3)


class GridTrial(NamedTuple):
    """A grid, and the pilot's log densities at all of its nodes."""

    axes: list[SinhGrid]
    nodes: Nodes
    log_weights: Array  # [knot, node]; -inf where a node is unused
    node_log_densities: Array  # [knot * node, data set]
    probes: SliceProbes | None
    knot_log_densities: Array  # [knot, data set]
    log_totals: Array  # [data set]
    errors: Array  # [axis, spacing or lower end or upper end, data set]

    def meets_tolerance(self, tolerance: float) -> Array:
        return self.errors.sum((0, 1)) < (1 - PRIOR_ERROR_FRACTION) * tolerance


def select_axes(pilot: Pilot, requested: Array, tolerance: float) -> GridTrial | None:
    """The best grid within the size limits. `requested` holds unconstrained values of ψ."""
    _, secondary, is_significant = pilot.search_result
    secondary = take_rows(secondary, is_significant & (secondary.prior_power == 1))
    modes = Modes(*map(np.concatenate, zip(pilot.modes, secondary, strict=True)))
    located = pilot.to_grid(modes.x, modes.precision)
    posteriors = LocationScale(*(x[:, np.isfinite(located).all((0, 1))] for x in located))
    prior_modes = pilot.locate_prior_modes()
    for trimmed_fraction in _TRIMMED_FRACTIONS:
        axes = [
            _fit_axis(
                LocationScale(*(field[axis] for field in posteriors)),
                LocationScale(*(field[axis] for field in prior_modes)),
                None if axis else requested,
                trimmed_fraction,
            )
            for axis in range(len(pilot.axis_indices))
        ]
        if trial := _refine_axes(pilot, axes, requested, tolerance):
            return trial
    return None


def _fit_axis(
    posteriors: LocationScale,
    prior: LocationScale,
    requested: Array | None,
    trimmed_fraction: float,
) -> SinhGrid:
    """The sinh transform that covers and resolves the modes with the fewest nodes.

    That includes the prior's modes, since no pilot data set need come from a rare component.
    `requested` is None for a nuisance axis.
    """
    location, scale, conditional_scale = posteriors
    ends = np.r_[
        np.quantile(location - _EXTENT_IN_SCALES * scale, trimmed_fraction),
        np.quantile(location + _EXTENT_IN_SCALES * scale, 1 - trimmed_fraction),
        [] if requested is None else requested,
    ]
    prior_scale = prior.conditional_scale
    if len(prior.location) > 1 and np.ptp(prior.location) > 0.1 * prior.scale.min():
        # A posterior in one component is no wider than the component or than a typical posterior.
        prior_scale = np.minimum(prior_scale, np.median(conditional_scale))
        radii = _EXTENT_IN_SCALES * np.minimum(prior.scale, np.ptp(ends))
        ends = np.r_[ends, prior.location - radii, prior.location + radii]
    is_inside = (ends.min() < prior.location) & (prior.location < ends.max())
    center = np.median(location[conditional_scale <= np.median(conditional_scale)])
    margin, candidates = 0 if requested is None else MARGIN + 0.5, []
    for width in np.median(scale) * _WIDTHS_IN_SCALES:
        steps = conditional_scale / np.hypot(width, location - center)
        prior_steps = (prior_scale / np.hypot(width, prior.location - center))[is_inside]
        step = prior_steps.min(initial=np.quantile(steps, 2 * trimmed_fraction))
        step = min(_STEP_IN_SCALES * step, _MAX_STEP)
        transformed = np.arcsinh((ends - center) / width)
        step_count = math.ceil(min(np.ptp(transformed) / step + 2 * margin, MAX_NODES))
        start = transformed.min() - margin * step
        candidates.append(SinhGrid(center, width, start, step, max(step_count + 1, STENCIL + 2)))
    return min(candidates, key=lambda axis: axis.count)


def _refine_axes(
    pilot: Pilot, axes: list[SinhGrid], requested: Array, tolerance: float
) -> GridTrial | None:
    trials: list[GridTrial] = []
    for _ in range(_MAX_ITERATIONS):
        if axes[0].count > _MAX_KNOTS or math.prod(axis.count for axis in axes) > MAX_NODES:
            break
        if (trial := evaluate_trial(pilot, axes, requested)) is None:
            break
        trials = [max([*trials, trial], key=lambda each: each.meets_tolerance(tolerance).sum())]
        is_rejected = ~trial.meets_tolerance(tolerance)
        if is_rejected.mean() <= _TARGET_REJECTED_FRACTION:
            break
        errors = np.nan_to_num(trial.errors[..., is_rejected], nan=1.0)
        # A truncated posterior shows aliasing too, but only a longer axis helps it.
        errors[:, _SPACING] *= errors[:, [_LOWER_END, _UPPER_END]].max((0, 1)) < tolerance
        row_counts = (errors >= np.minimum(errors.max((0, 1)), tolerance / 2)).sum(-1)
        needs_change = row_counts >= max(row_counts.max() / 4, 1)
        axes = [
            axis.resize(_STEP_REDUCTION if finer else 1.0, _EXTENSION * lower, _EXTENSION * upper)
            for axis, (finer, lower, upper) in zip(axes, needs_change, strict=True)
        ]
    return trials[0] if trials else None


def evaluate_nodes(pilot: Pilot, nodes: Nodes) -> Array:
    """The pilot's log densities [node, data set]."""
    arguments = nodes.x, nodes.covariance_root
    return map_in_batches(evaluate_table, (pilot.density, pilot.data), arguments, NODES_PER_CALL)


def evaluate_trial(pilot: Pilot, axes: list[SinhGrid], requested: Array) -> GridTrial | None:
    """None if the support moves with the data, since fixed nodes cannot follow its boundary."""
    shape = tuple(axis.count for axis in axes)
    locations = np.stack(np.meshgrid(*(axis.points for axis in axes), indexing="ij"), -1)
    nodes = pilot.build_nodes(*pilot.from_grid(locations.reshape(-1, len(axes))))
    slice_weights = np.ix_(np.zeros(shape[0]), *(axis.log_weights for axis in axes[1:]))
    log_weights = nodes.log_volume + sum(slice_weights, np.zeros(shape)).ravel()
    values = evaluate_nodes(pilot, nodes)
    is_finite = np.isfinite(values)
    maxima = values.max(0, where=is_finite, initial=-np.inf)
    is_significant = (values > maxima - _NEGLIGIBLE_LOG_RATIO).any(1)
    if (is_significant & is_finite.any(1) & ~is_finite.all(1)).any():
        return None
    is_used = is_finite.all(1) & (log_weights > -np.inf)
    values = np.where(is_used[:, None], values, 0.0)
    log_weights = np.where(is_used, log_weights, -np.inf).reshape(shape[0], -1)
    log_terms = values.reshape(*log_weights.shape, -1) + log_weights[..., None]
    slice_maxima = np.maximum(log_terms.max(1), LOG_ZERO)
    terms = np.exp((log_terms - slice_maxima[:, None]).astype(np.float32))
    sums = np.maximum(terms.sum(1), 1e-30)
    log_densities, probes = slice_maxima + np.log(sums), build_slice_probes(is_used.reshape(shape))

    knot_errors = np.zeros((len(axes), 3, *log_densities.shape))
    knot_errors[0, _SPACING] = estimate_knot_errors(log_densities)
    if probes is not None:
        weights = terms / sums[:, None]
        knot_errors[1:] = _attribute_slice_errors(weights, is_used.reshape(shape), probes)
    integral = integrate_psi(log_densities, axes[0].log_weights)
    errors = (knot_errors * integral.weights).sum(2)
    errors[0, _SPACING] += integral.aliasing_error
    errors[0, _LOWER_END] += integral.lower_truncation_error
    errors[0, _UPPER_END] += integral.upper_truncation_error
    if len(requested):
        nearest = np.unique(axes[0].to_index(requested).round().clip(0, shape[0] - 1).astype(int))
        log_shares = log_densities[nearest] + axes[0].log_weights[nearest, None]
        log_distances = integral.log_value - log_shares
        tolerance_scales = np.maximum(log_distances / RELATIVE_ERROR_THRESHOLD - 0.5, 1)
        errors += _STENCIL_ERROR_FACTOR * (knot_errors[:, :, nearest] / tolerance_scales).max(2)
    return GridTrial(
        axes, nodes, log_weights, values, probes, log_densities, integral.log_value, errors
    )


def _attribute_slice_errors(weights: Array, is_used: Array, probes: SliceProbes) -> Array:
    """[nuisance axis, cause, knot, data set], from normalised weights [knot, node, data set]."""
    shape = is_used.shape[1:]
    cosines, sines = (probes.fourier[:, part].astype(np.float32) @ weights for part in (0, 1))
    aliasing = estimate_aliasing_error(cosines, sines).swapaxes(0, 1)
    # A diagonal direction or a boundary of the support is the fault of every axis's spacing.
    shared = aliasing[len(shape) :].sum(0) / len(shape)
    shared += TRUNCATION_FACTOR * (find_support_boundary(is_used)[:, None] @ weights)[:, 0]
    errors = np.zeros((len(shape), 3, len(weights), weights.shape[-1]))
    for axis, index in enumerate(np.indices(shape).reshape(len(shape), -1)):
        errors[axis, _SPACING] = aliasing[axis] + shared
        errors[axis, _LOWER_END] = TRUNCATION_FACTOR * weights[:, index == 0].sum(1)
        errors[axis, _UPPER_END] = TRUNCATION_FACTOR * weights[:, index == shape[axis] - 1].sum(1)
    return errors
