"""Unconstrained maximisation, by L-BFGS or, without a gradient, by Newton's method on differences.

The argument u of an objective is whitened, so that the posterior is near a standard normal.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.numerics.backend import (
    Array,
    get_epsilon,
    get_namespace,
    is_tracing,
    jit_kernel,
    while_loop,
)
from rbjax.numerics.batching import to_host
from rbjax.numerics.linalg import build_difference_stencil, compute_central_differences
from rbjax.numerics.trust_region import QuadraticModel, maximize_trust_region

# All constants are empirical.
_MAX_ITERATIONS = 500
_MAX_COORDINATE = 1e9  # an iterate beyond this is treated as divergent
_GRADIENT_TOLERANCE = 1e-9
_STEP_TOLERANCE = 1e-4  # at which recentring stops
_FINAL_RADIUS = 10.0  # of the objective that is examined at the end; any positive one would do
_MIN_DIFFERENCE_STEP = 0.02  # large enough that quadrature error does not dominate
_GAIN_TOLERANCE = 1e-7  # at which Newton's method stops

Objective = Callable[[Array], Array]


class Ascent(NamedTuple):
    """The end points of all runs, and the derivatives at the highest."""

    points: Array  # [run, size]
    values: Array  # [run]
    point: Array
    value: Array
    step: Array  # the Newton step from `point`
    covariance: Array  # the inverse of the negative Hessian, made positive definite
    min_curvature: Array


def maximize_lbfgs(
    build_objective: Callable[[Array, Array], Objective], starts: Array, max_rounds: int
) -> Ascent:
    """Run L-BFGS from each row of `starts`, recentring the objective up to `max_rounds` times.

    `build_objective(u, radius)` returns a callable pytree: the objective as a function of the
    offset from u. One that is accurate only near u must penalise offsets beyond `radius`.
    """
    xp, origin = get_namespace(), np.zeros(starts.shape[1])

    def run_round(state: tuple) -> tuple:
        u, _, radius, _, iteration = state
        step, value = to_host(_run_lbfgs(build_objective(u, radius), origin))
        length = xp.linalg.norm(step)
        radius = xp.where(length > 0.9 * radius, 2 * radius, radius)
        return u + step, value, radius, length, iteration + 1

    def ascend(u: Array) -> tuple[Array, Array]:
        state = u, xp.zeros(()), xp.asarray(3.0 + len(u) ** 0.5), xp.asarray(np.inf), 0
        return while_loop(
            lambda s: (s[3] > _STEP_TOLERANCE) & (s[4] < max_rounds), run_round, state
        )[:2]

    ends = jax.lax.map(ascend, starts) if is_tracing() else zip(*map(ascend, starts), strict=True)
    points, values = map(xp.asarray, ends)
    values = xp.fmax(values, -np.inf)
    best = points[values.argmax()]
    derivatives = _differentiate(build_objective(best, xp.asarray(_FINAL_RADIUS)), origin)
    return _summarize_ascent(points, values, best, *to_host(derivatives))


@jit_kernel
def _run_lbfgs(objective: Objective, start: Array) -> tuple[Array, Array]:
    import optax  # slow to import, and not needed by `infer`

    def compute_loss(u: Array) -> Array:
        objective_value = objective(u)
        return jnp.where(jnp.isfinite(objective_value), -objective_value, jnp.inf)

    line_search = optax.scale_by_backtracking_linesearch(
        40, increase_factor=4.0, decrease_factor=0.4
    )
    optimizer = optax.lbfgs(memory_size=min(len(start) + 2, 20), linesearch=line_search)

    def step(state: tuple) -> tuple:
        u, previous_loss, optimizer_state, _, iteration = state
        value, gradient = jax.value_and_grad(compute_loss)(u)
        update, optimizer_state = optimizer.update(
            gradient, optimizer_state, u, value=value, grad=gradient, value_fn=compute_loss
        )
        # Optax's L-BFGS has no stopping criterion, and would not terminate on an unbounded ratio.
        is_stalled = ~(value < previous_loss - 2 * get_epsilon() * abs(value))
        is_done = (
            is_stalled
            | (abs(gradient).max() < _GRADIENT_TOLERANCE)
            | ~(abs(u + update).max() < _MAX_COORDINATE)
        )
        return jnp.where(is_done, u, u + update), value, optimizer_state, is_done, iteration + 1

    initial_state: tuple[Any, ...] = start, jnp.inf, optimizer.init(start), False, 0
    u, value, *_ = while_loop(lambda s: ~s[3] & (s[4] < _MAX_ITERATIONS), step, initial_state)
    return u, -value


@jit_kernel
def _differentiate(objective: Objective, point: Array) -> tuple[Array, Array, Array]:
    (value, gradient), apply_jvp = jax.linearize(jax.value_and_grad(objective), point)
    hessian = jax.lax.map(lambda axis: apply_jvp(axis)[1], jnp.eye(len(point)), batch_size=16)
    return value, gradient, hessian


def maximize_by_differences(objective: Objective, starts: Array) -> Ascent:
    """Run trust-region Newton on a batched `objective`, from the highest row of `starts`."""
    size, spacing = starts.shape[1], max(_MIN_DIFFERENCE_STEP, get_epsilon() ** 0.15)
    offsets, ones = build_difference_stencil(size) * spacing, get_namespace().ones((1, size))

    def evaluate(best: QuadraticModel, step: Array) -> QuadraticModel:
        u, steps = best.x + step, np.full(size, spacing)
        value, gradient, hessian = compute_central_differences(objective(u + offsets), steps)
        return QuadraticModel(u, value[None], gradient[None], -hessian[None])

    start = starts[objective(starts).argmax()][None]
    best, _ = maximize_trust_region(evaluate, start, ones, 2 * ones, _GAIN_TOLERANCE)
    return _summarize_ascent(
        best.x, best.value, best.x[0], best.value[0], best.gradient[0], -best.precision[0]
    )


def _summarize_ascent(
    points: Array, values: Array, point: Array, value: Array, gradient: Array, hessian: Array
) -> Ascent:
    xp = get_namespace()
    eigenvalues, eigenvectors = xp.linalg.eigh(-xp.nan_to_num(hessian))
    covariance = eigenvectors / xp.maximum(abs(eigenvalues), 1e3 * get_epsilon()) @ eigenvectors.T
    return Ascent(points, values, point, value, covariance @ gradient, covariance, eigenvalues[0])
