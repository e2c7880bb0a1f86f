"""Draws from the prior given a continuous ψ that is not itself an independent parameter.

A one-dimensional level set is sampled by inverting a table of its distribution function. On a
larger one, a pool of Metropolis chains is run to convergence once. Each replicate then starts from
one of them, and takes as many steps as the pool needed to mix.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.errors import AccuracyError, InputError
from rbjax.grid.pivots import Pivot, project_onto_slices, select_pivot
from rbjax.model.inputs import check_input
from rbjax.model.problem import LogDensity, Problem
from rbjax.numerics.backend import Array, jit_kernel, pytree_dataclass, static_field
from rbjax.numerics.batching import to_host

POOL_SIZE = 4096
_INITIAL_STEP_COUNT = 12
_MAX_STEP_COUNT = 2048
_MAX_DRIFT_Z_SCORE = 4.5
_MAX_AUTOCORRELATION = 0.1
_OUTSIDE_MESSAGE = "{} = {:g} is outside its prior, or too far into a tail."
_REMEDY = "Draw the parameters yourself, with `fixed=` a function of a key."


@pytree_dataclass
class DifferentialEvolutionMetropolis:
    prior: LogDensity
    pivot: Pivot
    pools: Array  # [given value, chain, coordinate]
    values: Array
    free_indices: tuple[int, ...] = static_field()

    def draw_point(
        self, key: Array, group: Array, step_count: Array | int, start: Array | None = None
    ) -> Array:
        """Return a point on the level set of `values[group]`."""
        pools, value = jnp.asarray(self.pools), jnp.asarray(self.values)[group]
        free = np.isin(np.arange(pools.shape[-1]), self.free_indices)

        def project(x: Array) -> tuple[Array, Array]:
            x, log_jacobian = self.pivot.project(x, value)
            return x, self.prior(x) + log_jacobian

        def take_step(count: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            a, b, size, u = jax.random.uniform(jax.random.fold_in(key, count), (4,))
            # The difference of two chains is a symmetric proposal with the level set's shape.
            first, second = (pools[group, (v * POOL_SIZE).astype(int)] for v in (a, b))
            difference = first - second
            new = project(
                state[0] + free * difference * (0.1 + 2.5 * size) / len(self.free_indices) ** 0.5
            )
            return jax.tree.map(
                functools.partial(jnp.where, jnp.log(u) < new[1] - state[1]), new, state
            )

        if start is None:
            fraction = jax.random.uniform(jax.random.fold_in(key, step_count))
            start = pools[group, (fraction * POOL_SIZE).astype(int)]
        if not self.free_indices:
            return start
        return jax.lax.fori_loop(0, step_count, take_step, project(start))[0]


@jit_kernel
def _advance_pools(chains: DifferentialEvolutionMetropolis, key: Array, step_count: Array) -> Array:
    def advance_pool(key: Array, group: Array, starts: Array) -> Array:
        return jax.vmap(chains.draw_point, (0, None, None, 0))(
            jax.random.split(key, POOL_SIZE), group, step_count, starts
        )

    count = len(chains.pools)
    return jax.vmap(advance_pool)(jax.random.split(key, count), jnp.arange(count), chains.pools)


def build_conditional_sampler(
    problem: Problem, x: Array, free: np.ndarray, values: Array, name: str
) -> Callable[[Array, Array], Array]:
    """Return a map from a key and an index of `values` to a point. `x` are prior draws."""
    structure, prior = problem.structure, problem.marginal_prior
    pivot = select_pivot(problem, x, free)
    if pivot is None or (free & structure.discrete).any():
        raise InputError(
            f"The prior given {name} can be drawn only if {name} is monotone in a parameter that "
            f"is not fixed, and depends on no discrete parameter. {_REMEDY}"
        )
    free_indices, pools = [i for i in np.flatnonzero(free).tolist() if i != pivot.index], []
    if len(free_indices) == 1:
        lines = [_tabulate_line(prior, pivot, x, free_indices[0], value, name) for value in values]
        points, cdf = (np.stack(part) for part in zip(*lines, strict=True))
        return functools.partial(_draw_on_line, pivot, points, cdf, values)
    for value in values:
        projected, log_jacobians = to_host(project_onto_slices(pivot, x, np.full(POOL_SIZE, value)))
        rows = np.flatnonzero(
            log_jacobians + to_host(_compute_log_densities(prior, projected)) > -np.inf
        )
        check_input(len(rows) > free.sum(), _OUTSIDE_MESSAGE.format(name, value))
        pools.append(projected[np.resize(rows, POOL_SIZE)])
    chains = DifferentialEvolutionMetropolis(
        prior, pivot, np.stack(pools), values, tuple(free_indices)
    )
    step_count = _INITIAL_STEP_COUNT
    while free_indices:
        before = chains.pools[..., free_indices]
        after = to_host(_advance_pools(chains, jax.random.key(step_count), step_count))
        chains = DifferentialEvolutionMetropolis(prior, pivot, after, values, chains.free_indices)
        if _has_mixed(before, after[..., free_indices]):
            break
        if (step_count := 2 * step_count) > _MAX_STEP_COUNT:
            raise AccuracyError(f"Draws from the prior given {name} do not converge. {_REMEDY}")
    return lambda key, group: chains.draw_point(key, group, step_count)


def _tabulate_line(
    prior: LogDensity, pivot: Pivot, x: Array, axis: int, value: Array, name: str
) -> tuple[Array, Array]:
    """Return points on a level set, adapted to its density, and the cumulative probabilities."""
    center = np.median(x, 0)
    scale = np.median(abs(x - center)[:, axis])
    points = np.tile(center, (POOL_SIZE, 1))
    positions = center[axis] + scale * np.sinh(np.linspace(-25, 25, POOL_SIZE))
    for is_last in (False, False, True):
        points[:, axis] = positions
        projected, log_jacobians = to_host(
            project_onto_slices(pivot, points, np.full(POOL_SIZE, value))
        )
        log_densities = log_jacobians + to_host(_compute_log_densities(prior, projected))
        density, is_finite = np.exp(log_densities - log_densities.max()), log_densities > -np.inf
        masses = np.diff(positions) * (density[1:] + density[:-1])
        masses *= (is_finite[1:] & is_finite[:-1]) | (not is_last)
        check_input(masses.sum() > 0, _OUTSIDE_MESSAGE.format(name, value))
        cdf, spacing = (np.r_[0, w.cumsum() / w.sum()] for w in (masses, masses ** (1 / 3)))
        positions = np.interp(np.linspace(1e-9, 1 - 1e-9, POOL_SIZE), spacing, positions)
    return projected, cdf


def _draw_on_line(
    pivot: Pivot, points: Array, cdf: Array, values: Array, key: Array, group: Array
) -> Array:
    points, cdf, values = map(jnp.asarray, (points, cdf, values))
    u, cell = jax.random.uniform(key), jnp.zeros((), int)
    for power in reversed(range(POOL_SIZE.bit_length() - 1)):
        cell += (cdf[group, cell + 2**power] <= u) * 2**power
    fraction = (u - cdf[group, cell]) / (cdf[group, cell + 1] - cdf[group, cell])
    x = points[group, cell] * (1 - fraction) + points[group, cell + 1] * fraction
    return pivot.project(x, values[group])[0]


@jit_kernel
def _compute_log_densities(prior: LogDensity, x: Array) -> Array:
    return jax.vmap(prior)(x)


def _has_mixed(before: Array, after: Array) -> bool:
    """Return whether the pool's moments are stationary and its autocorrelation is small."""
    center = np.median(after, 1, keepdims=True)
    scale = np.median(abs(after - center), 1, keepdims=True)
    bounded = [np.tanh((x - center) / (2 * scale)) for x in (before, after)]
    a, b = (np.concatenate([x, x * x], -1) for x in bounded)
    drift = abs((a - b).mean(1)) / (a - b).std(1) * POOL_SIZE**0.5
    autocorrelation = ((a * b).mean(1) - a.mean(1) * b.mean(1)) / (a.std(1) * b.std(1))
    return bool(drift.max() < _MAX_DRIFT_Z_SCORE and autocorrelation.max() < _MAX_AUTOCORRELATION)
