"""Multi-start search for the modes of a density."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from rbjax.density.distinct_modes import MAX_MODES, select_distinct_modes
from rbjax.density.laplace import LaplaceApproximation, find_conditional_modes
from rbjax.density.level_sets import LevelSetMap, evaluate_log_density
from rbjax.density.starting_points import (
    INITIAL_SCAN_COST,
    REPEAT_SCAN_COST,
    TRACED_SCAN_COST,
    propose_heavy_tail_starts,
    propose_starts_from_constants,
    propose_starts_from_scan,
)
from rbjax.model.problem import LogDensity, Problem
from rbjax.numerics.backend import (
    Array,
    cache_arrays,
    clip,
    get_namespace,
    jit_when_tracing,
    while_loop,
)

_MAX_STARTS = 2048
_MIN_PROPOSALS = 4  # under a capacity; or one more than it, so that an overflow is detected
_MAX_CHEAP_COST = 15_625  # empirical; cheaper densities get more starts
_MODE_TOLERANCE = 1e-6  # gain in log density at which Newton's method stops
_FALLBACK_POINT_COUNT = 4096  # points to screen if no start has a finite density

# (count, seed) -> points [count, size]
StartSampler = Callable[[int, int], Array]


class ModeSearchResult(NamedTuple):
    modes: LaplaceApproximation  # by decreasing mass; traced padding has a value of -inf
    is_within_capacity: Array  # false if there are more modes than are kept
    is_unbounded: Array  # whether the density grew without bound from some start
    has_minor_modes: Array  # whether distinct modes of low mass were dropped
    prior: LaplaceApproximation | None = None  # for a posterior, the best mode of the prior

    @property
    def best(self) -> LaplaceApproximation:
        return LaplaceApproximation(*(field[0] for field in self.modes))

    def draw(self, count: int, seed: int, scale: Array = 1.0) -> Array:
        """Draw `count` points from the modes' normal approximations, in round-robin order."""
        xp, modes = get_namespace(), self.modes
        mode_index = np.arange(count) % len(modes.x)
        offsets = draw_normals(count, modes.factor.shape[-1], seed) * scale
        if len(modes.x) == 1:
            return modes.x + offsets @ modes.factor[0].T
        return modes.x[mode_index] + xp.einsum("nij,nj->ni", modes.factor[mode_index], offsets)


@cache_arrays
def draw_normals(count: int, size: int, seed: int) -> np.ndarray:
    return np.random.default_rng([count, size, seed]).standard_normal((count, size))


@cache_arrays
def draw_multiscale_offsets(
    count: int, size: int, seed: int, min_exponent: float, max_exponent: float
) -> np.ndarray:
    """Return normal offsets [count, size] scaled by powers of ten between the two exponents.

    Even rows use one scale for all coordinates. Odd rows use a random scale for each.
    """
    exponents = np.random.default_rng([count, size, seed, 1]).uniform(
        min_exponent, max_exponent, (count, size)
    )
    exponents[::2] = np.linspace(min_exponent, max_exponent, len(exponents[::2]))[:, None]
    return draw_normals(count, size, seed) * 10**exponents


def find_prior_modes(
    problem: Problem, density: LogDensity, level_set: LevelSetMap, capacity: int | None
) -> ModeSearchResult:
    """Find the modes of `density`, from starts at many scales around `problem.start`."""
    size, is_free = problem.structure.size, _build_free_mask(density, problem.structure.size)

    def draw_starts(count: int, seed: int) -> Array:
        offsets = (
            draw_multiscale_offsets(count, size, seed, -1.0, 2.0) * (np.arange(count) > 0)[:, None]
        )
        # Large offsets would overflow on a log or logit scale.
        is_unbounded = (problem.lower == -np.inf) & (problem.upper == np.inf)
        return problem.start + is_free * get_namespace().where(
            is_unbounded, offsets, np.arcsinh(offsets)
        )

    return _find_modes(problem, density, level_set, draw_starts, np.ones(size), capacity)


def find_posterior_modes(
    problem: Problem, level_set: LevelSetMap, prior: ModeSearchResult, capacity: int | None
) -> ModeSearchResult:
    """Find the modes of the posterior, from starts drawn around the modes of the prior."""
    xp, size = get_namespace(), problem.structure.size
    prior_scale = prior.best.scale
    has_no_scale = prior_scale == 0

    def draw_starts(count: int, seed: int) -> Array:
        scales = np.resize([1.0, 1.0, 0.5, 2.5], count)[:, None]
        fallback_scales = xp.where(problem.structure.discrete, 3.0, 1.0) * scales
        offsets = xp.where(
            problem.structure.discrete,
            draw_multiscale_offsets(count, size, seed, -1.0, 2.0),
            draw_normals(count, size, seed + 1),
        )
        x = prior.draw(count, seed, scales) + has_no_scale * fallback_scales * offsets
        # Under a vague prior, the user's start and the prior mode are better starts than draws.
        return xp.concatenate([problem.start[None], prior.best.x[None], x[2:]])

    default_scale = xp.where(has_no_scale, 1.0, prior_scale)
    mode_search = _find_modes(
        problem, problem.posterior, level_set, draw_starts, default_scale, capacity, prior.best
    )
    return mode_search._replace(prior=prior.best)


def _build_free_mask(density: LogDensity, size: int) -> np.ndarray:
    return np.isin(np.arange(size), density.continuous + density.discrete)


def _find_modes(
    problem: Problem,
    density: LogDensity,
    level_set: LevelSetMap,
    draw_starts: StartSampler,
    default_scale: Array,
    capacity: int | None,
    prior: LaplaceApproximation | None = None,
) -> ModeSearchResult:
    """Run Newton's method from many starts, and again from those that its result suggests.

    Args:
        capacity: The number of modes to return. With None, starts are added while they find modes.
        prior: For a posterior, the prior mode. Drawn starts are then screened by their density.
    """
    xp, size = get_namespace(), problem.structure.size
    is_cheap = (density.cost + 1) * size <= _MAX_CHEAP_COST and capacity is None
    start_count = 16 if is_cheap else 8 if size < 100 else 4
    proposal_count = MAX_MODES if capacity is None else max(_MIN_PROPOSALS, capacity + 1)
    search = functools.partial(_search_from_starts, density, level_set, default_scale, capacity)

    def round_discrete(x: Array, best_point: Array | None = None) -> Array:
        if not density.discrete:
            return x
        rounded = clip(xp.round(x), problem.lower, problem.upper)
        return xp.where(
            problem.structure.discrete, rounded if best_point is None else best_point, x
        )

    def generate_starts(count: int, seed: int, best_point: Array | None = None) -> Array:
        if prior is None and not density.discrete:
            return draw_starts(count, seed)
        points = round_discrete(draw_starts(4 * count, seed), best_point)
        return _screen_starts(density, points, count)

    def propose_starts(modes: LaplaceApproximation, cost: float) -> Array:
        if prior is None:
            return propose_starts_from_constants(problem, density, modes)
        x, scale = modes.x[0], modes.scale[0]
        return propose_starts_from_scan(problem, prior, x, scale, cost, proposal_count)

    def fix_discrete(starts: Array) -> Array:
        """The modes at the best discrete values are the starts for all other discrete values."""
        if not density.discrete:
            return starts
        candidates = _run_newton(density, level_set, default_scale, starts)
        best_point = candidates.x[xp.argmax(candidates.value)]
        return xp.concatenate([best_point[None], round_discrete(starts[1:], best_point)])

    starts = generate_starts(start_count, 0)
    if prior is not None:
        starts = xp.concatenate([starts, round_discrete(propose_heavy_tail_starts(problem, prior))])
    if capacity is not None:
        cost = TRACED_SCAN_COST if capacity < _MIN_PROPOSALS else INITIAL_SCAN_COST
        rows = np.arange(max(len(starts), capacity + proposal_count)) % len(starts)
        return _search_twice(search, lambda m: propose_starts(m, cost), fix_discrete(starts)[rows])

    result = search(fix_discrete(starts))
    if result.modes.value[0] == -np.inf:
        offsets = draw_multiscale_offsets(_FALLBACK_POINT_COUNT, size, 0, -9.0, 12.0)
        offsets = offsets * _build_free_mask(density, size)
        is_compressed = np.arange(len(offsets))[:, None] % 2 == 0
        points = starts[0] + np.where(is_compressed, np.arcsinh(offsets), offsets)[::-1]
        starts = _screen_starts(density, round_discrete(points), start_count)
        more_starts = _screen_starts(density, round_discrete(starts[0] + offsets), start_count)
        result = search(fix_discrete(np.concatenate([starts, more_starts])))
    for cost in (INITIAL_SCAN_COST, REPEAT_SCAN_COST)[: 1 if prior is None else 2]:
        if not len(starts := propose_starts(result.modes, cost)):
            break
        result = search(np.concatenate([result.modes.x, starts]), result)
    mode_count = 1
    while len(x := result.modes.x) > mode_count and start_count < _MAX_STARTS:
        mode_count, start_count = len(x), 4 * start_count
        interior_starts = x.mean(0) + 1.5 * x.std(0) * draw_normals(start_count, size, 0)
        starts = generate_starts(start_count, start_count, x[0])
        result = search(np.concatenate([x, starts, interior_starts]), result)
    return result


def _search_twice(
    search: Callable[..., ModeSearchResult],
    propose_starts: Callable[[LaplaceApproximation], Array],
    starts: Array,
) -> ModeSearchResult:
    """Search from `starts`, and again if points other than the best mode are then proposed.

    The loop keeps a single copy of Newton's method in a traced program.
    """
    xp = get_namespace()

    def step(state: tuple) -> tuple:
        previous, starts, iteration = state
        result = search(starts, previous)
        proposals = propose_starts(result.modes)
        points = xp.concatenate([result.modes.x, proposals])
        has_proposals = (proposals != points[0]).any()
        return result, points[np.arange(len(starts)) % len(points)], iteration + 2 - has_proposals

    empty = jax.tree.map(xp.zeros_like, jax.eval_shape(search, starts, None))
    initial = empty._replace(is_within_capacity=np.True_), starts, 0
    return while_loop(lambda state: state[2] < 2, step, initial)[0]


def _screen_starts(density: LogDensity, x: Array, count: int) -> Array:
    """Return the `count // 2` highest points, and as many others of finite density."""
    xp, values = get_namespace(), evaluate_log_density(density, x)
    order = xp.argsort(-values)[: count // 2]
    feasible = xp.where(values[: count // 2] > -np.inf, np.arange(count // 2), order)
    return x[xp.concatenate([order, feasible])]


def _run_newton(
    density: LogDensity, level_set: LevelSetMap, default_scale: Array, starts: Array
) -> LaplaceApproximation:
    scale = get_namespace().broadcast_to(default_scale, starts.shape)
    y = np.zeros(len(starts))
    return find_conditional_modes(density, level_set, starts, y, scale, _MODE_TOLERANCE)


def _search_from_starts(
    density: LogDensity,
    level_set: LevelSetMap,
    default_scale: Array,
    capacity: int | None,
    starts: Array,
    previous: ModeSearchResult | None = None,
) -> ModeSearchResult:
    """Return the distinct modes reached from `starts`, with the flags of `previous` included."""
    result = _find_distinct_modes(density, level_set, default_scale, capacity, starts)
    if previous is None:
        return result
    return result._replace(
        is_within_capacity=result.is_within_capacity & previous.is_within_capacity,
        is_unbounded=result.is_unbounded | previous.is_unbounded,
        has_minor_modes=result.has_minor_modes | previous.has_minor_modes,
    )


@jit_when_tracing(3)
def _find_distinct_modes(
    density: LogDensity,
    level_set: LevelSetMap,
    default_scale: Array,
    capacity: int | None,
    starts: Array,
) -> ModeSearchResult:
    candidates = _run_newton(density, level_set, default_scale, starts)
    return ModeSearchResult(
        *select_distinct_modes(density, candidates, starts, default_scale, capacity)
    )
