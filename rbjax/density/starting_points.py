"""Starting points for modes whose basins random starts would miss.

Each function evaluates a density along coordinate axes, and only proposes points [start, size].
"""

import functools

import numpy as np

from rbjax.compiler.analysis.primitives import applies_primitive, list_additive_literals
from rbjax.compiler.function import Function
from rbjax.density.laplace import LaplaceApproximation
from rbjax.density.level_sets import evaluate_log_density
from rbjax.model.problem import LogDensity, Problem
from rbjax.model.structure import Structure
from rbjax.model.support import Range
from rbjax.numerics.axis_scan import (
    find_local_maxima,
    merge_positions,
    move_along_axes,
    select_highest_points,
)
from rbjax.numerics.backend import Array, get_epsilon, get_namespace, make_constant

# Operation budgets of the scan in every call, and of its repeat after a second mode is found.
INITIAL_SCAN_COST = 3e6
REPEAT_SCAN_COST = 3e9
TRACED_SCAN_COST = 3e4  # incurred by every replicate of a batch
# Limits on the cost of a scan, and of the probes at constants and in heavy tails.
_MAX_SCAN_AXES, _MIN_SCAN_POINTS, _MAX_SCAN_POINTS = 16, 96, 3072
_MAX_PROBE_AXES, _MAX_CONSTANTS, _CONSTANT_START_CAPACITY = 8, 64, 4
# Half-widths of the grids, as asinh of standard deviations: 12 of the prior, 150 of the posterior.
PRIOR_EXTENT, _POSTERIOR_EXTENT = 2.5, 5.0
_FLAT_PRIOR_SCALE = 30.0  # assumed for a flat prior, in posterior standard deviations
_ROUNDING_EPSILONS = 64  # a smaller relative rise of the log density is rounding error
# A maximum is the origin's own unless it is this many posterior standard deviations away, or this
# much higher in the log density. Both are empirical.
_MIN_PEAK_DISTANCE, _MIN_PEAK_RISE = 0.05, 0.01
_MIN_PROMINENCE = 0.02  # empirical excess of log density over both neighbouring probes
# Distances of the probes, in standard deviations.
_PROBE_STEPS = make_constant(np.array([1e-4, 1e-2, 0.3]))
_TAIL_OFFSETS = make_constant(np.outer([-1, 1], np.geomspace(4, 1e9, 32)).ravel())


def propose_starts_from_scan(
    problem: Problem,
    prior: LaplaceApproximation,
    origin: Array,
    scale: Array,
    cost: float,
    max_count: int,
) -> Array:
    """Return the highest local maxima of the log posterior, on a grid and at the data's values.

    A narrow component of a mixture likelihood has a mode where its location equals an observation.

    Args:
        prior: The prior's mode, which centres the wider of the two grids.
        origin: The point through which the axes pass. It is never proposed, except as padding.
        scale: The posterior's standard deviation in each coordinate.
        cost: The budget of arithmetic operations.
    """
    xp, structure = get_namespace(), problem.structure
    site_sizes = np.bincount(structure.site_index)[structure.site_index] * ~structure.quantity_mask
    axes = _select_axes(problem.posterior, site_sizes, _MAX_SCAN_AXES)
    if not len(axes):
        return origin[None][:0]
    points_in_budget = cost / len(axes) / (problem.posterior.cost + 20 * len(origin))
    count = int(np.clip(points_in_budget, _MIN_SCAN_POINTS, _MAX_SCAN_POINTS))
    centre, scale, prior_scale = origin[axes, None], scale[axes, None], prior.scale[axes, None]
    prior_centre = xp.where(prior_scale > 0, prior.x[axes, None], centre)
    prior_scale = xp.where(prior_scale > 0, prior_scale, _FLAT_PRIOR_SCALE * scale)
    support = Range(problem.lower[axes, None], problem.upper[axes, None])
    data_values = _sample_input_values(problem, count // 4)
    grids = [
        centre,
        centre + scale * build_scan_offsets(_POSTERIOR_EXTENT, count // 8),
        prior_centre + prior_scale * build_scan_offsets(PRIOR_EXTENT, count // 2),
        support.unconstrain(data_values),
        xp.where(support.unbounded, xp.log(data_values), np.nan),
    ]
    positions = merge_positions(grids, centre)
    points = move_along_axes(origin, axes[:, None], positions)
    values = evaluate_log_density(problem.posterior, points)
    is_peak = find_local_maxima(positions, values, _ROUNDING_EPSILONS * get_epsilon() * abs(values))
    is_distant = abs(positions - centre) > _MIN_PEAK_DISTANCE * scale
    origin_value = values.max(where=positions == centre, initial=-np.inf)
    is_peak &= is_distant | (values > origin_value + _MIN_PEAK_RISE)
    scores = xp.where(is_peak, values, -np.inf)
    return select_highest_points(origin, axes, positions, scores, max_count)[:max_count]


def propose_starts_from_constants(
    problem: Problem, density: LogDensity, modes: LaplaceApproximation
) -> Array:
    """Return the best mode, moved along one axis to each constant that is an unexplained peak.

    A component of a mixture prior is centred at a constant of its density.
    """
    xp, function, origin = get_namespace(), density.function, modes.x[0]
    is_mixture = isinstance(function, Function) and applies_primitive(function.code, ["exp"])
    if not (is_mixture and density.continuous):
        return modes.x[:0]
    axes = _select_axes(density, ~problem.structure.quantity_mask, _MAX_PROBE_AXES)
    support = Range(problem.lower[axes, None], problem.upper[axes, None])
    # A constant may be a value of the parameter or of its unconstrained transform.
    constants = _collect_constants(function) + np.zeros((len(axes), 1))
    transformed = xp.where(support.unbounded, np.nan, support.unconstrain(constants))
    positions = xp.hstack([transformed, constants])
    positions = xp.where(xp.isfinite(positions), positions, origin[axes, None])
    steps = modes.scale[0][axes, None, None] * _PROBE_STEPS()
    probes = positions[..., None, None] + steps[..., None] * np.array([-1, 0, 1])
    points = move_along_axes(origin, axes[:, None, None, None], probes)
    values = evaluate_log_density(density, points)
    prominence = values[..., 1] - values[..., ::2].max(-1)
    distance = abs(positions[..., None] - modes.x.T[axes][:, None]).min(-1)
    is_peak = (prominence > _MIN_PROMINENCE) & (distance[..., None] > steps)
    scores = xp.where(is_peak, prominence, -np.inf).max(-1)
    return select_highest_points(origin, axes, positions, scores, _CONSTANT_START_CAPACITY)


def propose_heavy_tail_starts(problem: Problem, prior: LaplaceApproximation) -> Array:
    """Return the prior's mode, with each heavy-tailed coordinate in turn at its best tail value."""
    axes = np.flatnonzero(find_heavy_tailed_axes(problem.structure))
    if problem.structure.size == 1 or not 0 < len(axes) <= _MAX_PROBE_AXES:
        return prior.x[None][:0]
    positions = prior.x[axes, None] + prior.scale[axes, None] * _TAIL_OFFSETS()
    points = move_along_axes(prior.x, axes[:, None], positions)
    return points[np.arange(len(axes)), evaluate_log_density(problem.posterior, points).argmax(1)]


@functools.lru_cache(maxsize=128)
def find_heavy_tailed_axes(structure: Structure) -> np.ndarray:
    """Return a mask of the unbounded coordinates whose log prior applies a log, as Student's t."""
    traced = structure.traced
    model_outputs, site_outputs = traced.output_indices

    def is_heavy_tailed(index: int) -> bool:
        input_index = traced.fixed_input_count + index
        if traced.code.outputs[site_outputs[index].value] is not traced.code.inputs[input_index]:
            return False
        conditional = model_outputs.conditionals.get(traced.sites[index].name)
        terms = model_outputs.factors.values() if conditional is None else [conditional]
        return applies_primitive(traced.code.select(terms), ["log", "log1p"], input_index)

    is_heavy_site = np.array([is_heavy_tailed(index) for index in range(len(traced.sites))])
    return is_heavy_site[structure.site_index] & ~structure.discrete & ~structure.flat


def build_scan_offsets(extent: float, count: int) -> np.ndarray:
    """Return `count` offsets that are evenly spaced near 0, and geometric further out."""
    return 2 * np.sinh(np.linspace(-extent, extent, count))


def _select_axes(density: LogDensity, ranks: np.ndarray, max_count: int) -> np.ndarray:
    """Return the continuous coordinates of `density` with the lowest `ranks`."""
    axes = np.array(density.continuous, int)
    return axes[np.argsort(ranks[axes], kind="stable")[:max_count]]


def _sample_input_values(problem: Problem, max_count: int) -> Array:
    """Return evenly spaced elements of the model's numeric inputs, with equal shares for each."""
    xp, samples = get_namespace(), []
    arrays = sorted((x for x in problem.inputs if x.dtype.kind in "fi" and x.size), key=np.size)
    for index, array in enumerate(arrays):
        count = min(array.size, -(-max_count // (len(arrays) - index)))
        samples.append(xp.asarray(array).ravel()[np.linspace(0, array.size - 1, count, dtype=int)])
        max_count -= count
    return xp.concatenate([np.zeros(0), *samples])


def _collect_constants(function: Function) -> Array:
    """Return the additive literals and the entries of small arrays, with NaN for a repeat."""
    xp = get_namespace()
    arrays = sorted((x for x in function.constants if x.dtype.kind == "f"), key=np.size)
    entries = [xp.asarray(x).ravel() for x in arrays if x.size <= _MAX_CONSTANTS]
    values = xp.concatenate([list_additive_literals(function.code), *entries])[: 2 * _MAX_CONSTANTS]
    return xp.where(xp.triu(values[:, None] == values, 1).any(0), np.nan, values)
