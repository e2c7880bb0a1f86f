"""Truncation and enumeration of the values of discrete coordinates."""

import functools
import math
from typing import NamedTuple

import numpy as np

from rbjax.density.laplace import find_conditional_modes
from rbjax.density.level_sets import LevelSetMap
from rbjax.density.mode_search import ModeSearchResult
from rbjax.errors import AccuracyError
from rbjax.marginals.method import Method
from rbjax.marginals.slice_quadrature import ModePredictors
from rbjax.model.problem import LogDensity, Problem
from rbjax.numerics.axis_scan import move_along_axes
from rbjax.numerics.backend import Array, clip, get_namespace, make_constant, while_loop

_LOG_MASS_CUTOFF = 30.0  # values with a log mass this far below the maximum are truncated
_MAX_UNTRUNCATED_SIZE = 64  # a support of at most this size is enumerated in full
_STEPS = np.unique(np.round(1.35 ** np.arange(86)))  # of a scan; they reach 1e11
_OFFSETS = make_constant(np.concatenate([-_STEPS[::-1], [0], _STEPS]))
_LOG_SPACINGS = make_constant(np.log(np.gradient(_OFFSETS())))
_MAX_SCANS = 20  # for each coordinate
_MIN_LOG_MASS_GAIN = 0.5  # for which the grid is recentred; empirical
_MAX_STATIC_COMBINATIONS = 1 << 16  # limits the size of traced arrays


class TruncationBounds(NamedTuple):
    """The inclusive lower and upper bound of each coordinate."""

    low: Array
    high: Array

    def joined(self, other: "TruncationBounds") -> "TruncationBounds":
        xp = get_namespace()
        return TruncationBounds(xp.minimum(self.low, other.low), xp.maximum(self.high, other.high))


def _get_small_support_size(problem: Problem, coordinate: int) -> int | None:
    size = problem.structure.sites[problem.structure.site_index[coordinate]].levels
    return size if size is not None and size <= _MAX_UNTRUNCATED_SIZE else None


def find_truncation_bounds(
    problem: Problem, density: LogDensity, level_set: LevelSetMap, mode_search: ModeSearchResult
) -> TruncationBounds:
    """Return bounds that contain all but a negligible mass.

    Each discrete coordinate is scanned on a geometric grid, with the continuous coordinates at
    their conditional mode. The grid is recentred while that increases the maximum mass.
    """
    xp, best = get_namespace(), mode_search.best
    if not density.discrete:
        return TruncationBounds(problem.start + np.inf, problem.start - np.inf)
    low, high, x = problem.lower, problem.upper, best.x
    scale = xp.where(best.scale > 0, best.scale, 1.0)

    def scan_coordinate(coordinate: int, state: tuple) -> tuple:
        x, _, _, count = state
        unclipped = x[coordinate] + _OFFSETS()
        grid = clip(unclipped, problem.lower[coordinate], problem.upper[coordinate])
        starts = move_along_axes(x, np.asarray(coordinate), grid)
        levels, radii = np.zeros(len(grid)), scale + 0 * starts
        laplace = find_conditional_modes(density, level_set, starts, levels, radii)
        log_mass = laplace.log_mass
        is_significant = log_mass + _LOG_SPACINGS() > log_mass.max() - _LOG_MASS_CUTOFF
        is_significant &= grid == unclipped
        first, last = is_significant.argmax(), len(grid) - 1 - is_significant[::-1].argmax()
        interval = grid[clip(xp.stack([first - 1, last + 1]), 0, len(grid) - 1)]
        has_improved = log_mass.max() > log_mass[len(_STEPS)] + _MIN_LOG_MASS_GAIN
        return laplace.x[log_mass.argmax()], interval, has_improved, count + 1

    for coordinate in density.discrete:
        if _get_small_support_size(problem, coordinate) is None:
            scan, start = (
                functools.partial(scan_coordinate, coordinate),
                (x, xp.zeros(2), np.True_, 0),
            )
            x, interval, _, _ = while_loop(lambda s: s[2] & (s[3] < _MAX_SCANS), scan, start)
            axis = np.arange(len(x)) == coordinate
            low, high = xp.where(axis, interval[0], low), xp.where(axis, interval[1], high)
    is_discrete = np.isin(np.arange(len(x)), density.discrete)
    return TruncationBounds(
        xp.where(is_discrete, low, np.inf), xp.where(is_discrete, high, -np.inf)
    )


def enumerate_combinations(
    problem: Problem,
    density: LogDensity,
    mode_search: ModeSearchResult,
    bounds: TruncationBounds,
    capacities: Method | None,
    max_count: int,
) -> tuple[ModePredictors, Array]:
    """Return a predictor for each mode and combination in `bounds`, and whether none is omitted.

    With `capacities`, a large support is truncated to a static number of values. Without, the
    bounds set the size, and more than `max_count` combinations raise `AccuracyError`.
    """
    xp, index, modes = get_namespace(), np.array(density.discrete, int), mode_search.modes
    low, high = bounds.low[index], bounds.high[index]
    if capacities is None:
        counts = [int(count) for count in np.minimum(high - low + 1, 1e18)]
    else:
        counts = [
            _get_small_support_size(problem, i) or capacities.values for i in density.discrete
        ]
        max_count = _MAX_STATIC_COMBINATIONS
    total = math.prod(counts)
    if total > max_count:
        raise AccuracyError(
            f"{problem.structure.format_site_names(index)} can take more than {max_count:,} "
            "combinations of values. Marginalise some in the model, or give them a prior with a "
            "lighter tail."
        )
    values = low + np.indices(counts).reshape(len(counts), total).T
    last = low + np.array(counts) - 1
    is_truncated = (values == low) & (low > problem.lower[index])
    is_truncated |= (values == last) & (last < problem.upper[index])
    axes = np.eye(modes.x.shape[1])[index]
    x = modes.x * (1 - axes.sum(0)) + (values @ axes)[:, None]
    predictors = ModePredictors.build_constant(
        x.reshape(-1, x.shape[-1]),
        xp.tile(modes.scale, (total, 1)),
        xp.tile(modes.value > -np.inf, total),
        xp.repeat(is_truncated.any(1), len(modes.x)),
    )
    return predictors, (high <= last).all()
