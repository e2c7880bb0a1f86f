"""Hamiltonian Monte Carlo for many chains, each under its own harmonic window on ψ.

One kernel, with one copy of the model, serves the pilot run, the warm-up and the sampling. It
needs only values and reverse-mode gradients. Random numbers and adaptation stay on the host.
"""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.numerics.backend import (
    Array,
    is_cpu_backend,
    is_double,
    jit_kernel,
    pytree_dataclass,
    static_field,
    use_precision,
)
from rbjax.numerics.batching import take_rows, to_host
from rbjax.report.progress import advance_progress
from rbjax.sampling.centering import Centering
from rbjax.sampling.preconditioner import Preconditioner

CHAIN_COUNT = 128
ROUND_LENGTH = 8  # transitions in one call of the kernel
_TARGET_ACCEPTANCE = 0.8
_BOUNDARY_PENALTY = 0.1  # on the step size; it is small, as short steps cross a boundary too
_CPU_BATCH_COUNT = 2  # run in threads, since XLA keeps small operations on one core
_STEP_JITTER = 0.6, 1.2  # the range of random factors on the step size
_MAX_KINETIC_ENERGY = 4  # for each coordinate, of a trajectory that has not diverged
# Operation counts beside the model's, which are empirical: of a leapfrog step, for each chain and
# for each of its coordinates, and of a call of the kernel.
_STEP_COST, _COORDINATE_COST, _CALL_COST = 600, 60, 5e6


@pytree_dataclass
class Target:
    density: Any  # a `LogDensity`, or a pytree that is called like one and has a cost
    quantity: Any  # a pytree that maps the model's coordinates to y, the unconstrained ψ
    centering: Centering
    allows_threads: bool = static_field()

    @property
    def cost(self) -> int:
        """The operation count of one leapfrog step of one chain."""
        size = len(self.centering.parameters.effect)
        model_cost = self.density.cost + self.quantity.cost + self.centering.cost
        return model_cost + _STEP_COST + _COORDINATE_COST * size


class Windows(NamedTuple):
    """Terms -slope (y - center) - precision (y - center)² / 2 that are added to the log density."""

    center: Array
    slope: Array
    precision: Array

    def compute_bias(self, y: Array) -> Array:
        offset = y - self.center
        return -offset * (self.slope + self.precision * offset / 2)

    def compute_slope(self, y: Array) -> Array:
        return -self.slope - self.precision * (y - self.center)


class Chains(NamedTuple):
    position: Array  # [chain, coordinate]
    step_size: Array  # [chain]
    scale: Array  # [chain, coordinate]; applied before the shared preconditioner
    windows: Windows  # [chain]


class Point(NamedTuple):
    position: Array
    log_density: Array  # with the window's bias, as is the gradient
    gradient: Array
    y: Array


class Draws(NamedTuple):
    """Arrays [chain, transition, ...]."""

    point: Point
    y_gradient: Array
    acceptance: Array
    moments: Array  # of the centred sites' priors
    has_hit_boundary: Array  # whether the proposal had zero density, without having diverged


@dataclasses.dataclass
class Sampler:
    """The state of all chains, and the operation count that they have used."""

    target: Target
    preconditioner: Preconditioner
    chains: Chains
    step_count: float  # the mean number of leapfrog steps in a transition
    generator: np.random.Generator
    work: float = 0.0

    def fork(self, seed: int) -> "Sampler":
        """Return an independent sampler with the same state."""
        return dataclasses.replace(self, generator=np.random.default_rng([1, seed]))

    def run_round(self, adaptation_rate: float = 0.0) -> Draws:
        """Advance each chain by `ROUND_LENGTH` transitions.

        With a positive `adaptation_rate`, each chain's log step size follows its acceptance.
        """
        count, size = self.chains.position.shape
        shape = count, ROUND_LENGTH + 1
        lengths = self.generator.permutation(np.linspace(0.5, 1.5, ROUND_LENGTH)) * self.step_count
        # The first transition has no length: it evaluates the density at the start.
        step_counts = np.r_[1, np.ceil(lengths)].astype(np.int32)
        jitter = self.generator.uniform(*_STEP_JITTER, shape) * (np.arange(shape[1]) > 0)
        noise = (
            self.generator.standard_normal((*shape, size)),
            jitter,
            self.generator.uniform(size=shape),
        )
        shared = self.target, self.preconditioner, step_counts, adaptation_rate
        step_size, draws = _run_batches(shared, (self.chains, noise))
        self.chains = self.chains._replace(
            position=draws.point.position[:, -1], step_size=step_size
        )
        self.add_work(float(step_counts.sum()) * count * self.target.cost + _CALL_COST)
        return draws

    def add_work(self, work: float) -> None:
        self.work += work
        advance_progress(work)

    def run_rounds(self, count: int) -> Draws:
        rounds = [self.run_round() for _ in range(count)]
        return jax.tree.map(lambda *parts: np.concatenate(parts, 1), *rounds)


def _run_batches(shared: tuple, rows: tuple) -> tuple[Array, Draws]:
    batch_count, double = _CPU_BATCH_COUNT if is_cpu_backend() else 1, is_double()
    size = len(rows[0].position) // batch_count
    batches = [take_rows(rows, slice(i * size, (i + 1) * size)) for i in range(batch_count)]

    def run_batch(batch: tuple) -> tuple[Array, Draws]:
        with use_precision(double):  # which is local to a thread
            return to_host(_run_chains(*shared, *batch))

    with ThreadPoolExecutor(batch_count if shared[0].allows_threads else 1) as pool:
        results = list(pool.map(run_batch, batches))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *results)


@jit_kernel
@functools.partial(jax.vmap, in_axes=(None, None, None, None, 0, 0))
def _run_chains(
    target: Target,
    preconditioner: Preconditioner,
    step_counts: Array,
    adaptation_rate: Array,
    chain: Chains,
    noise: tuple[Array, Array, Array],
) -> tuple[Array, Draws]:
    """Return the final step size and the draws of one chain."""

    def compute_log_density(position: Array) -> tuple[Array, Array]:
        x, log_jacobian, _ = target.centering(position)
        y = target.quantity(x)
        bias = chain.windows.compute_bias(y)
        return target.density(x) + log_jacobian + bias, y

    def run_transition(state: tuple, inputs: tuple) -> tuple[tuple, tuple]:
        (current, force, step_size), (step_count, momentum, jitter, uniform) = state, inputs
        step = step_size * jitter

        def leapfrog(_: Array, state: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
            point, force, momentum = state
            momentum += step / 2 * force
            position = point.position + preconditioner.apply(step * chain.scale * momentum)
            (value, y), gradient = jax.value_and_grad(compute_log_density, has_aux=True)(position)
            force = chain.scale * preconditioner.whiten_gradient(gradient)
            point = Point(position, value, gradient, y)
            return point, force, momentum + step / 2 * force

        proposal, new_force, new_momentum = jax.lax.fori_loop(
            0, step_count, leapfrog, (current, force, momentum)
        )
        kinetic = new_momentum @ new_momentum / 2
        gain = proposal.log_density - current.log_density + momentum @ momentum / 2 - kinetic
        acceptance = jnp.where(gain == gain, jnp.exp(jnp.minimum(gain, 0)), 0.0)
        is_stable = kinetic < _MAX_KINETIC_ENERGY * (len(momentum) + 4)
        has_hit_boundary = is_stable & ~(proposal.log_density > -jnp.inf)
        current, force = jax.tree.map(
            lambda new, old: jnp.where(uniform < acceptance, new, old),
            (proposal, new_force),
            (current, force),
        )
        surplus = jnp.where(has_hit_boundary, -_BOUNDARY_PENALTY, acceptance - _TARGET_ACCEPTANCE)
        step_size *= jnp.exp(adaptation_rate * (jitter > 0) * surplus)
        return (current, force, step_size), (current, acceptance, has_hit_boundary)

    zeros = jnp.zeros_like(chain.position)
    start = Point(chain.position, zeros[0] - jnp.inf, zeros, zeros[0])
    (*_, step_size), outputs = jax.lax.scan(
        run_transition, (start, zeros, chain.step_size), (step_counts, *noise)
    )
    points, acceptance, has_hit_boundary = jax.tree.map(lambda x: x[1:], outputs)

    def compute_y(position: Array) -> tuple[Array, Array]:
        x, _, moments = target.centering(position)
        return target.quantity(x), moments

    y_gradients, moments = jax.vmap(jax.grad(compute_y, has_aux=True))(points.position)
    return step_size, Draws(points, y_gradients, acceptance, moments[-1:], has_hit_boundary)
