"""Builds grids from a pilot sample of the data sets that they are to serve."""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from rbjax.belief.belief import Belief
from rbjax.belief.continuous import LOG_DENSITY_CUTOFF, ContinuousBelief
from rbjax.belief.density_table import DensityTable
from rbjax.errors import AccuracyError
from rbjax.grid.axes import (
    MAX_NODES,
    PRIOR_ERROR_FRACTION,
    GridTrial,
    evaluate_nodes,
    evaluate_trial,
    select_axes,
)
from rbjax.grid.compression import NodeSample, compress_nodes
from rbjax.grid.density import Data, count_rows, has_data_dependent_prior
from rbjax.grid.guards import Envelope, build_guard_lines, evaluate_guard_prior
from rbjax.grid.integration import Grid, compute_fit_features
from rbjax.grid.interpolation import MARGIN, Layout, SinhGrid, evaluate_log_prior
from rbjax.grid.mode_search import Modes, ModeSearch, SearchResult
from rbjax.grid.pilot import Nodes, Pilot, run_pilot
from rbjax.model.problem import Problem
from rbjax.numerics.backend import Array
from rbjax.numerics.batching import take_rows
from rbjax.numerics.logspace import LOG_ZERO
from rbjax.tabulation.options import RELATIVE_ERROR_THRESHOLD

_MIN_ACCEPTED_FRACTION = 0.6  # of the pilot; with less, a grid is not worth compiling
_FINE_NODE_FACTOR = 4  # the fine grid's limit on nodes, relative to the coarse one's
_MAX_AXIS_GROWTH = 2.2  # of the node count on each axis
_SPACING_EXPONENT = 0.55  # the part of that growth which refines; the rest extends
_BULK_LOG_RATIO = 3  # the reference belief is compared where the density is this near its maximum
_ENVELOPE_WIDTH = 2.0  # about five standard deviations from the median, for a normal feature
_MIN_ENVELOPE_MARGIN = 5.0
_MIN_LOG_DENSITY = 1e-5 * LOG_ZERO
_MAX_MULTIMODAL_FRACTION = 0.01  # of the pilot; with more, every data set has its modes searched
_MAX_STEP_IN_SCALES = 2.0  # of a mode that the grid resolves


class GridPlan(NamedTuple):
    """A grid, and the means to settle the data sets that its guards mark as suspect."""

    grid: Grid
    pilot: Pilot
    axes: list[SinhGrid]
    suspects_every_row: bool  # the pilot has modes that the grid misses, and the guards may too

    def covers_all_modes(self, data: Data) -> Array:
        """For each data set, whether the grid covers and resolves all its significant modes."""
        uncovered = _find_uncovered_rows(self.pilot, self.axes, self.pilot.search.find_modes(data))
        return ~np.isin(np.arange(count_rows(data)), uncovered)


def _find_uncovered_rows(pilot: Pilot, axes: list[SinhGrid], result: SearchResult) -> Array:
    """The indices of the data sets with a significant mode that the grid misses."""
    groups = result.primary, take_rows(result.secondary, result.is_significant)
    return np.union1d(*(modes.row_index[~_covers_modes(pilot, axes, modes)] for modes in groups))


def _covers_modes(pilot: Pilot, axes: list[SinhGrid], modes: Modes) -> Array:
    if not len(modes.x):
        return np.zeros(0, bool)
    located = pilot.to_grid(modes.x, modes.precision)
    is_covered = modes.has_converged.copy()
    for axis, location, scale in zip(
        axes, located.location, located.conditional_scale, strict=True
    ):
        index = axis.to_index(location)
        is_covered &= (index >= MARGIN) & (index <= axis.count - 1 - MARGIN)
        is_covered &= axis.at(index + 0.5) - axis.at(index - 0.5) < _MAX_STEP_IN_SCALES * scale
    # A curved ψ can have the same value on a branch that the grid does not follow.
    index = pilot.axis_indices[0]
    distance = abs(pilot.from_grid(np.nan_to_num(located.location.T))[0] - modes.x)[:, index]
    return is_covered & (distance**2 * modes.precision[:, index, index] < 1)


def plan_grids(
    problem: Problem,
    data: Data,
    infer_reference: Callable[[float], Belief],
    requested: Array,
    tolerance: float,
    is_pointwise: bool = False,
) -> list[GridPlan]:
    """A coarse grid and a wider, finer one; or none, where a shared grid does not suit the model.

    Args:
        problem: For the first data set.
        data: The pilot sample, along the first axis.
        infer_reference: The engine's belief for the first data set, to a given tolerance. It
            supplies the prior of ψ, and a reference for the grid's result.
        requested: Values of ψ at which the ratio will be read.
        is_pointwise: Whether the score reads nothing but the ratio at some values.
    """
    if problem.structure.discrete.any() or has_data_dependent_prior(problem, data):
        return []
    reference = infer_reference(tolerance)
    if not isinstance(reference, ContinuousBelief):
        return []
    support = reference.table.axis.range
    search = ModeSearch.from_problem(problem, data, not is_pointwise)
    pilot = search and run_pilot(search, data, support)
    requested = support.unconstrain(requested)
    trials = pilot and _select_trials(pilot, requested[np.isfinite(requested)], tolerance)
    if not pilot or not trials:
        return []
    prior_tolerance = PRIOR_ERROR_FRACTION * tolerance
    if reference.error > prior_tolerance and reference.method.prior.kind != "exact":
        try:
            reference = cast(ContinuousBelief, infer_reference(prior_tolerance))
        except AccuracyError:
            return []
    coarse, fine = trials
    prior = reference._extend_table(
        LOG_DENSITY_CUTOFF, reference.table.axis.y_to_t(fine.axes[0].points)
    )
    if coarse.meets_tolerance(tolerance)[0] and not _matches(fine, prior, reference, tolerance):
        return []
    return [_build_plan(pilot, trial, prior, reference, tolerance) for trial in trials]


def _select_trials(pilot: Pilot, requested: Array, tolerance: float) -> list[GridTrial]:
    coarse = select_axes(pilot, requested, tolerance)
    if coarse is None or coarse.meets_tolerance(tolerance).mean() < _MIN_ACCEPTED_FRACTION:
        return []
    node_factor = _FINE_NODE_FACTOR * MAX_NODES / len(coarse.nodes.x)
    growth = min(_MAX_AXIS_GROWTH, node_factor ** (1 / len(coarse.axes)))
    extension = (growth ** (1 - _SPACING_EXPONENT) - 1) / 2
    axes = [axis.resize(growth**-_SPACING_EXPONENT, extension, extension) for axis in coarse.axes]
    fine = evaluate_trial(pilot, axes, requested)
    if fine is None:
        return []
    # At a discontinuity or a kink the rules converge more slowly than their errors assume.
    is_compared = coarse.meets_tolerance(tolerance)
    is_compared &= ~np.isin(
        pilot.modes.row_index, _find_uncovered_rows(pilot, coarse.axes, pilot.search_result)
    )
    changes = abs(fine.log_totals - coarse.log_totals)[is_compared]
    return [] if not len(changes) or changes.max() > tolerance / 2 else [coarse, fine]


def _matches(
    trial: GridTrial, prior: DensityTable, reference: ContinuousBelief, tolerance: float
) -> bool:
    """Whether the grid gives the reference's log ratios in the bulk of the first posterior."""
    log_posterior = trial.knot_log_densities[:, 0] - trial.log_totals[0]
    in_bulk = log_posterior > log_posterior.max() - _BULK_LOG_RATIO
    y = trial.axes[0].points[in_bulk]
    log_ratios = log_posterior[in_bulk] - evaluate_log_prior(prior, y)
    differences = abs(log_ratios - reference.log_ratio(prior.axis.range.constrain(y)))
    tolerance_scales = np.maximum(abs(log_ratios) / RELATIVE_ERROR_THRESHOLD, 1)
    return bool((differences / tolerance_scales).max() < tolerance + reference.error)


def _build_plan(
    pilot: Pilot, trial: GridTrial, prior: DensityTable, reference: Belief, tolerance: float
) -> GridPlan:
    grid_weights = trial.log_weights.ravel()
    guards, guard_nodes = zip(
        *build_guard_lines(pilot, trial.axes, trial.nodes.x[grid_weights > -np.inf]), strict=True
    )
    nodes = Nodes(*map(np.concatenate, zip(trial.nodes, *guard_nodes, strict=True)))
    values = np.concatenate(
        [trial.node_log_densities, *(evaluate_nodes(pilot, each) for each in guard_nodes)]
    )
    log_weights = np.concatenate([grid_weights, *(each.log_volume for each in guard_nodes)])
    is_used = np.isfinite(values).all(1) & (log_weights > -np.inf)
    # An unused node has the value LOG_ZERO, which must not be a rise from the guard before it.
    is_used &= np.median(values, 1) > _MIN_LOG_DENSITY
    values, log_weights = (
        np.where(is_used[:, None], values, 0),
        np.where(is_used, log_weights, -np.inf),
    )
    log_terms = values + log_weights[:, None]

    psi_line = len(grid_weights) + np.arange(len(guard_nodes[0].x))
    ray_ends = [ray[is_used[ray]][-1] for ray in psi_line[1:].reshape(2, -1) if is_used[ray].any()]
    sample = NodeSample(
        nodes,
        is_used,
        values,
        log_terms - trial.log_totals,
        len(grid_weights),
        np.array(ray_ends, int),
    )
    compression, envelope = compress_nodes(pilot, sample, tolerance), None
    if not compression.is_exact:
        line = np.maximum(log_terms[psi_line], LOG_ZERO)[None]
        features = np.asarray(compute_fit_features(trial.log_totals, line, guards[0]))
        envelope = Envelope.fit(features, _ENVELOPE_WIDTH, _MIN_ENVELOPE_MARGIN)
    grid = Grid(
        Layout.from_prior(trial.axes[0], prior),
        compression,
        trial.nodes,
        np.median(values, 1),
        log_weights,
        trial.probes,
        list(guards),
        evaluate_guard_prior(pilot, guard_nodes[0].x),
        envelope,
        min(reference.error, PRIOR_ERROR_FRACTION * tolerance),
        tuple(axis.count for axis in trial.axes),
        tolerance,
        reference.method,
        reference.name,
    )
    _, secondary, is_significant = pilot.search_result
    # A mode that is negligible in the pilot shows that other data sets can have significant ones.
    secondary = take_rows(secondary, is_significant | (secondary.prior_power == 1))
    uncovered_rows = np.unique(secondary.row_index[~_covers_modes(pilot, trial.axes, secondary)])
    suspects_every_row = len(uncovered_rows) > _MAX_MULTIMODAL_FRACTION * count_rows(pilot.data)
    return GridPlan(grid, pilot, trial.axes, suspects_every_row)
