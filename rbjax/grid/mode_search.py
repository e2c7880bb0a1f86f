"""Multi-start mode search for many data sets at once, steered from the host."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from scipy import special

from rbjax.density.level_sets import LevelSetMap
from rbjax.density.mode_search import ModeSearchResult, draw_normals, find_prior_modes
from rbjax.density.starting_points import PRIOR_EXTENT, build_scan_offsets
from rbjax.grid.density import (
    Data,
    LogJointDensity,
    count_rows,
    evaluate_derivatives,
    evaluate_points,
)
from rbjax.model.problem import Problem
from rbjax.model.support import Range
from rbjax.numerics.axis_scan import find_local_maxima, merge_positions, move_along_axes
from rbjax.numerics.backend import Array, T, get_epsilon
from rbjax.numerics.batching import map_in_batches, take_rows
from rbjax.numerics.trust_region import QuadraticModel, maximize_trust_region

MAX_COORDINATES = 40  # the search forms dense Hessians
# A mode matters down to this log density below the primary mode, since it can dominate a tail.
_POSTERIOR_CUTOFF = 30.0
_LIKELIHOOD_CUTOFF = 15.0  # the same for a mode of the likelihood, which can enter a region
_TEMPERED_PRIOR_POWER = 0.01  # leaves nearly the likelihood, but keeps its modes finite
_POINTS_PER_CALL = 32
_MAX_BATCH_SIZE = 256
_OPERATIONS_PER_CALL = 1 << 23
# A scan along an axis has points around the primary mode and the prior's, in standard deviations
# of each, and at values of the data, where a narrow component of a likelihood has its modes.
_POSTERIOR_OFFSETS = np.sinh(np.arange(-63, 64) / 4)
_PRIOR_OFFSETS = build_scan_offsets(PRIOR_EXTENT, 128)
_MAX_DATA_POINTS = 64
_SEGMENT_FRACTIONS = np.r_[0, special.expit(np.linspace(-7, 7, _POINTS_PER_CALL - 2)), 1]
_MIN_DIP = 0.01  # of the log density between two distinct modes
_ROUNDING_ULPS = 100
_DUPLICATE_DISTANCE = 0.5  # in standard deviations of the primary mode
_NEWTON_TOLERANCE = 1e-3
_PEAK_STARTS = 4  # for each data set, of the posterior and of the likelihood
_BEST_DRAWN_STARTS = 4  # the prior draws with the highest joint density
_OTHER_DRAWN_STARTS = 16
_MAX_PRIOR_MODE_STARTS = 8


class Modes(NamedTuple):
    row_index: Array  # [mode]
    x: Array  # [mode, coordinate]
    log_density: Array  # [mode], of the joint density with a tempered prior
    precision: Array  # [mode, coordinate, coordinate]
    prior_power: Array  # [mode]
    has_converged: Array  # [mode]


class SearchResult(NamedTuple):
    primary: Modes  # for each row, the mode that is reached from the default start
    secondary: Modes  # any others; one mode can appear several times
    is_significant: Array  # [secondary mode]: whether it is high enough to change a result


def _compute_min_dip(log_density: Array) -> Array:
    """The least difference from `log_density` that separates two modes and is not rounding."""
    return _MIN_DIP + _ROUNDING_ULPS * get_epsilon() * abs(log_density)


def _sample_data_values(data: Data) -> Array:
    """[row, value]: evenly spaced elements of each row's data."""
    values = np.hstack([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(data)], dtype=float)
    return values[:, :: -(-values.shape[1] // _MAX_DATA_POINTS)]


@dataclasses.dataclass(frozen=True)
class ModeSearch:
    """Newton's method from the default start, from prior draws and from peaks along the axes.

    Discrete coordinates stay at their starting values.
    """

    density: LogJointDensity
    problem: Problem  # for one data set of the batch
    prior: ModeSearchResult
    finds_likelihood_modes: bool = True  # they affect regions and maxima, but no single ratio

    @classmethod
    def from_problem(
        cls, problem: Problem, data: Data, finds_likelihood_modes: bool = True
    ) -> "ModeSearch | None":
        """None without continuous coordinates, or with more than `MAX_COORDINATES`."""
        size = problem.structure.size
        if size > MAX_COORDINATES or problem.structure.discrete.all():
            return None
        prior = find_prior_modes(problem, problem.prior, LevelSetMap.build_identity(size), None)
        return cls(
            LogJointDensity.from_problem(problem, data), problem, prior, finds_likelihood_modes
        )

    def find_modes(self, data: Data) -> SearchResult:
        row_count, size = count_rows(data), self.problem.structure.size
        row_index = np.arange(row_count)
        # At exactly 0, NumPyro's Bernoulli has the derivatives of a nondifferentiable point.
        jitter = 1e-6 * draw_normals(1, size, 2) * ~self.problem.structure.discrete
        points = np.concatenate([self.problem.start + jitter, self._draw_prior_points()])
        log_joint = self.evaluate(data, row_index, np.tile(points, (row_count, 1, 1)))[0]
        first = points[(log_joint > -np.inf).argmax(1)]
        primary = self._maximize(data, row_index, first, np.ones(row_count))

        # With one coordinate, the scan covers the whole space.
        has_draws = size > 1
        best = np.argsort(-log_joint, 1)[:, : _BEST_DRAWN_STARTS * has_draws]
        fixed_count = min(len(self.prior.modes.x), _MAX_PRIOR_MODE_STARTS)
        fixed_count += _OTHER_DRAWN_STARTS * has_draws
        drawn = np.hstack([best, np.tile(1 + np.arange(fixed_count), (row_count, 1))])
        starts = [
            (row_index.repeat(drawn.shape[1]), points[drawn.ravel()], np.ones(drawn.size)),
            self._propose_scan_starts(data, primary),
        ]
        start_rows, x, powers = map(np.concatenate, zip(*starts, strict=True))
        x = np.where(self.problem.structure.discrete, primary.x[start_rows], x)
        candidates = self._maximize(data, start_rows, x, powers)
        return self._select_distinct(data, primary, candidates)

    def evaluate(self, data: Data, row_index: Array, x: Array) -> tuple[Array, Array]:
        """The log joint density and the log prior at x [row, point, coordinate]; NaN gives -inf."""
        row_count, point_count, size = x.shape
        call_count = -(-point_count // _POINTS_PER_CALL)
        padded = x[:, np.arange(call_count * _POINTS_PER_CALL) % point_count]
        results = self._map_batches(
            lambda batch, x: evaluate_points(self.density, batch, x),
            data,
            row_index.repeat(call_count),
            padded.reshape(-1, _POINTS_PER_CALL, size),
        )
        log_joint, log_prior = (
            np.where(np.isfinite(values), values, -np.inf).reshape(row_count, -1)[:, :point_count]
            for values in results
        )
        return log_joint, log_prior

    def evaluate_precisions(self, data: Data, row_index: Array, x: Array) -> Array:
        """The negative Hessian of the log joint density at one point for each index."""
        return self._map_batches(
            lambda batch, x: evaluate_derivatives(self.density, batch, x, np.ones(len(x)))[2],
            data,
            row_index,
            x,
        )

    def _map_batches(
        self, function: Callable[..., T], data: Data, row_index: Array, *arrays: Array
    ) -> T:
        """Applies `function(data, *arrays)` in batches of one size, so that it compiles once."""
        fitting = _OPERATIONS_PER_CALL / (self.density.code.cost * self.problem.structure.size)
        batch_size = min(1 << int(np.log2(max(fitting, 1))), _MAX_BATCH_SIZE)
        return map_in_batches(
            lambda rows, *parts: function(take_rows(data, rows), *parts),
            (),
            (row_index, *arrays),
            batch_size,
        )

    def _draw_prior_points(self) -> Array:
        """The prior's modes, then draws around them, half of which are overdispersed."""
        modes = self.prior.modes.x[:_MAX_PRIOR_MODE_STARTS]
        count, structure = _POINTS_PER_CALL - 1 - len(modes), self.problem.structure
        scales = np.resize([1.0, 2.5], count)[:, None]
        flat_offsets = draw_normals(count, structure.size, 1) * scales * structure.flat
        return np.concatenate([modes, self.prior.draw(count, 0, scales) + flat_offsets])

    def _maximize(self, data: Data, row_index: Array, x: Array, prior_powers: Array) -> Modes:
        def maximize_batch(batch: Data, x: Array, powers: Array) -> tuple[Array, ...]:
            def evaluate_step(best: QuadraticModel, step: Array) -> QuadraticModel:
                x = best.x + step
                return QuadraticModel(x, *evaluate_derivatives(self.density, batch, x, powers))

            scales, radii = np.ones(x.shape), np.full(x.shape, np.inf)
            best, is_done = maximize_trust_region(
                evaluate_step, x, scales, radii, _NEWTON_TOLERANCE
            )
            return best.x, best.value, best.precision, is_done

        *ends, is_done = self._map_batches(maximize_batch, data, row_index, x, prior_powers)
        x, log_density, precision = ends
        has_converged = is_done & np.isfinite(log_density)
        return Modes(row_index, x, log_density, precision, prior_powers, has_converged)

    def _propose_scan_starts(self, data: Data, primary: Modes) -> tuple[Array, Array, Array]:
        """Starts (row index, x, prior power) at the highest local maxima along the axes."""
        structure, prior = self.problem.structure, self.prior.best
        data_values, peaks = _sample_data_values(data), []
        for axis in np.flatnonzero(~structure.discrete):
            centre, curvature = primary.x[:, axis, None], primary.precision[:, axis, axis, None]
            grids = [
                centre + _POSTERIOR_OFFSETS * np.where(curvature > 0, curvature, 1.0) ** -0.5,
                prior.x[axis] + prior.scale[axis] * _PRIOR_OFFSETS,
                Range(self.problem.lower[axis], self.problem.upper[axis]).unconstrain(data_values),
            ]
            positions = merge_positions(grids, centre)
            x = move_along_axes(primary.x[:, None], np.asarray(axis), positions)
            log_joint, log_prior = self.evaluate(data, primary.row_index, x)
            min_dips = _compute_min_dip(abs(log_joint) + abs(log_prior))
            curves = {1.0: log_joint}
            if structure.quantity_mask[axis] and self.finds_likelihood_modes:
                curves[_TEMPERED_PRIOR_POWER] = log_joint - log_prior
            for power, values in curves.items():
                is_peak = find_local_maxima(positions, values, min_dips) & (positions != centre)
                rows = is_peak.nonzero()[0]
                peaks.append((rows, x[is_peak], np.full(len(rows), power), values[is_peak]))
        rows, x, powers, values = map(np.concatenate, zip(*peaks, strict=True))
        groups = 2 * rows + (powers == 1)
        order = np.lexsort((-values, groups))
        ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
        return take_rows((rows, x, powers), order[ranks < _PEAK_STARTS])

    def _select_distinct(self, data: Data, primary: Modes, candidates: Modes) -> SearchResult:
        """Keeps the candidates that a dip in the density separates from the primary mode."""
        origins = take_rows(primary, candidates.row_index)
        offsets = candidates.x - origins.x
        distances = np.einsum("ni,nij,nj->n", offsets, origins.precision, offsets)
        changes = abs(candidates.log_density - origins.log_density)
        is_near = np.maximum(distances, changes) < _DUPLICATE_DISTANCE**2
        candidates = take_rows(
            candidates, candidates.has_converged & origins.has_converged & ~is_near
        )
        if not len(candidates.x):
            return SearchResult(primary, candidates, np.zeros(0, bool))
        origin_x, powers = primary.x[candidates.row_index, None], candidates.prior_power
        x = origin_x + _SEGMENT_FRACTIONS[:, None] * (candidates.x[:, None] - origin_x)
        log_joint, log_prior = self.evaluate(data, candidates.row_index, x)
        values = np.nan_to_num(log_joint + (powers[:, None] - 1) * log_prior, nan=-np.inf)
        lower_end = np.minimum(values[:, 0], values[:, -1])
        is_distinct = values.min(1) < lower_end - _compute_min_dip(lower_end)
        cutoffs = np.where(powers == 1, _POSTERIOR_CUTOFF, _LIKELIHOOD_CUTOFF)
        is_significant = values[:, -1] > values[:, 0] - cutoffs
        return SearchResult(
            primary, take_rows(candidates, is_distinct), is_significant[is_distinct]
        )
