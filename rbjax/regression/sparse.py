"""Minimisers of ½‖y - Zβ‖² plus a sparsity penalty, for a batch of responses.

Coordinate descent finds the support, and active-set Newton steps converge on it to rounding error.
The columns of Z are scaled to unit norm. Arrays have the shape [response, predictor].
"""

from typing import NamedTuple

import jax
import numpy as np

from rbjax.numerics.autodiff import attach_implicit_derivative, stop_gradients
from rbjax.numerics.backend import Array, get_epsilon, get_namespace, is_tracing, while_loop
from rbjax.numerics.batching import map_in_chunks, set_elements, update_where
from rbjax.regression.design import compute_column_norms

_MAX_ITERATION_COUNT = 500
_MAX_CHUNK_ENTRIES = 1 << 17  # of the arrays of one chunk, which then fit in the cache
_CONTINUATION_FACTOR = 3  # between successive penalties
_MIN_PATH_FRACTION = 1e-4  # the last start's penalty over the first's
# Sweeps of coordinate descent in each iteration: by default, and for a large batch.
_SWEEP_COUNT = 3
_BATCHED_SWEEP_COUNT = 18
_MAX_SMALL_BATCH_SIZE = 100


class SolverState(NamedTuple):
    x: Array
    target: Array  # Z′y
    weight: Array  # the penalty's slope at zero
    is_done: Array


class Objective(NamedTuple):
    """The penalty is weight · scale · log(1 + |x| / scale), or weight · |x| if `scale` is None."""

    gram: Array
    scale: Array | None

    def get_relative_slope(self, x: Array) -> Array | float:
        return 1.0 if self.scale is None else 1 / (1 + get_namespace().abs(x) / self.scale)

    def compute_gradient(self, state: SolverState) -> Array:
        x = state.x
        penalty_gradient = state.weight * get_namespace().sign(x) * self.get_relative_slope(x)
        return x @ self.gram - state.target + penalty_gradient

    def get_curvature(self, state: SolverState) -> Array | float:
        """Return the penalty's second derivative."""
        if self.scale is None:
            return 0.0
        return -state.weight * self.get_relative_slope(state.x) ** 2 / self.scale

    def compute_change(self, state: SolverState, x: Array) -> Array:
        """Return the objective at `x` minus that at `state.x`, without cancellation."""
        xp = get_namespace()
        step, growth = x - state.x, xp.abs(x) - xp.abs(state.x)
        if self.scale is not None:
            growth = self.scale * xp.log1p(growth / (self.scale + xp.abs(state.x)))
        fit = step * ((x + state.x) / 2 @ self.gram - state.target)
        return (fit + state.weight * growth).sum(-1)


def solve_lasso(Z: Array, y: Array, weight: Array) -> tuple[Array, Array]:
    """Return the minimisers [weight × response, predictor], and whether each converged."""
    return _find_modes(Z, y, weight, None, 0)


def solve_double_pareto(
    Z: Array, y: Array, weight: Array, scale: Array, starts: int
) -> tuple[Array, Array]:
    """As `solve_lasso`, with the best local minimum from `starts` points on the lasso path."""
    return _find_modes(Z, y, weight, scale, starts)


def _find_modes(
    Z: Array, y: Array, weight: Array, scale: Array | None, starts: int
) -> tuple[Array, Array]:
    xp, (n, p) = get_namespace(), Z.shape
    norms = stop_gradients(compute_column_norms(Z))
    unit_columns = Z / norms
    gram = unit_columns.T @ unit_columns + xp.diag(1.0 * (unit_columns == 0).all(0))
    objective = Objective(gram, None if scale is None else scale * norms)

    def solve_chunk(rows: Array) -> tuple[Array, Array]:
        weight, target = rows[:, :1], rows[:, 1:]
        zeros = xp.zeros_like(target)
        problem = SolverState(zeros, target, zeros + weight / norms, xp.zeros(len(target), bool))
        constant_objective, state = stop_gradients((objective, problem))
        if scale is not None:
            state = _solve_multistart(constant_objective, state, starts)
        else:
            solve = _solve_by_continuation if p >= n else _iterate_to_convergence
            state = solve(constant_objective, state)
        return _attach_derivatives(objective, problem._replace(x=state.x)) / norms, state.is_done

    rows = xp.column_stack(
        [xp.repeat(weight, len(y)), xp.tile(y @ unit_columns, (xp.size(weight), 1))]
    )
    return map_in_chunks(solve_chunk, rows, max(_MAX_CHUNK_ENTRIES // p ** (1 + is_tracing()), 16))


def _attach_derivatives(objective: Objective, state: SolverState) -> Array:
    xp, is_active = get_namespace(), state.x != 0
    constant_objective, solution = stop_gradients((objective, state))

    def compute_residual(x: Array) -> Array:
        return xp.where(is_active, objective.compute_gradient(state._replace(x=is_active * x)), x)

    def solve(b: Array) -> Array:
        curvature = constant_objective.get_curvature(solution)
        step = _solve_on_support(constant_objective.gram, curvature, is_active, b)
        return xp.where(is_active, step, b)

    return attach_implicit_derivative(compute_residual, state.x, solve)


def _get_max_penalty_factor(state: SolverState) -> Array:
    """Return [response, 1]: the factor on `weight` at which the lasso solution becomes zero."""
    xp = get_namespace()
    ratios = xp.abs(state.target) / xp.where(state.weight > 0, state.weight, np.inf)
    return ratios.max(-1, keepdims=True)


def _solve_by_continuation(objective: Objective, state: SolverState) -> SolverState:
    """Lower the penalty geometrically, since a cold start gives a wide design a dense support."""
    xp, weight = get_namespace(), state.weight

    def lower_penalty(carry: tuple) -> tuple:
        factor = xp.maximum(carry[1] / _CONTINUATION_FACTOR, 1)
        return _iterate_to_convergence(objective, carry[0]._replace(weight=weight * factor)), factor

    start = xp.clip(_get_max_penalty_factor(state), 2, get_epsilon() ** -2)
    return while_loop(lambda carry: (carry[1] > 1).any(), lower_penalty, (state, start))[0]


def _solve_multistart(objective: Objective, state: SolverState, starts: int) -> SolverState:
    xp, max_weight = get_namespace(), state.weight * _get_max_penalty_factor(state)

    def try_start(carry: tuple) -> tuple:
        path, best, start_index = carry
        weight = max_weight * _MIN_PATH_FRACTION ** (start_index / max(starts - 1, 1))
        path = _iterate_to_convergence(
            Objective(objective.gram, None), path._replace(weight=weight)
        )
        mode = _iterate_to_convergence(objective, state._replace(x=path.x))
        is_better = mode.is_done & (~best.is_done | (objective.compute_change(best, mode.x) < 0))
        x = xp.where(is_better[:, None], mode.x, best.x)
        return path, best._replace(x=x, is_done=best.is_done | is_better), start_index + 1

    return while_loop(lambda carry: carry[2] < starts, try_start, (state, state, 0))[1]


def _iterate_to_convergence(objective: Objective, state: SolverState) -> SolverState:
    def iterate(state: SolverState) -> SolverState:
        state = state._replace(
            x=_run_coordinate_descent(objective, state), is_done=state.is_done & False
        )
        if objective.scale is None:
            state = _run_active_set(objective, _prune_support(objective, state))
        else:
            state = _try_full_newton_step(objective, _run_active_set(objective, state))
        return state._replace(is_done=_has_converged(objective, state))

    def update_unconverged(carry: tuple) -> tuple:
        return update_where(~carry[0].is_done, iterate, carry[0]), carry[1] + 1

    start = state._replace(is_done=get_namespace().zeros_like(state.is_done)), 0
    return while_loop(
        lambda carry: ~carry[0].is_done.all() & (carry[1] < _MAX_ITERATION_COUNT),
        update_unconverged,
        start,
    )[0]


def _apply_proximal_operator(z: Array, weight: Array, scale: Array | None) -> Array:
    """Return the global minimiser of ½(x - z)² plus the penalty."""
    xp = get_namespace()
    if scale is None:
        return z - xp.minimum(xp.maximum(z, -weight), weight)
    magnitude = xp.abs(z)
    discriminant = (magnitude + scale) ** 2 - 4 * weight * scale
    root, gap = xp.sqrt(xp.maximum(discriminant, 0)), magnitude - scale
    # Of the two forms of the larger root, the one that does not cancel.
    x = xp.where(gap >= 0, (gap + root) / 2, 2 * scale * (magnitude - weight) / (root - gap))
    x = xp.maximum(x, 0)
    beats_zero = x * (magnitude - x / 2) > weight * scale * xp.log1p(x / scale)
    return xp.where(beats_zero, xp.sign(z) * x, 0.0)


def _minimize_each_coordinate(objective: Objective, state: SolverState) -> Array:
    z = state.x + state.target - state.x @ objective.gram
    return _apply_proximal_operator(z, state.weight, objective.scale)


def _run_coordinate_descent(objective: Objective, state: SolverState) -> Array:
    xp, (gram, scale) = get_namespace(), objective
    x, target, weight = (part.T.copy() for part in state[:3])
    is_free = ((state.x != 0) | (_minimize_each_coordinate(objective, state) != 0)).T
    # For many responses, sweeps are cheaper than Newton steps. With a nonconvex penalty the
    # iterates determine the result, which must not depend on the batch size.
    is_batched = scale is None and (is_tracing() or len(state.x) > _MAX_SMALL_BATCH_SIZE)
    sweep_count = _BATCHED_SWEEP_COUNT if is_batched else _SWEEP_COUNT

    def minimize_coordinate(j: Array, x: Array) -> Array:
        z = x[j] + target[j] - gram[j] @ x
        if scale is None:
            return _apply_proximal_operator(z, weight[j], None)
        return xp.where(is_free[j], _apply_proximal_operator(z, weight[j], scale[j]), 0.0)

    if is_tracing():
        p = len(x)
        return jax.lax.fori_loop(
            0,
            sweep_count * p,
            lambda i, x: set_elements(x, i % p, minimize_coordinate(i % p, x)),
            x,
        ).T
    for j in np.tile(is_free.any(1).nonzero()[0], sweep_count):
        x[j] = minimize_coordinate(j, x)
    return x.T


def _solve_on_support(gram: Array, diagonal: Array | float, is_active: Array, b: Array) -> Array:
    """Solve (gram + diag(diagonal)) x = b for each response, restricted to its support."""
    xp, p = get_namespace(), len(gram)
    if is_tracing():
        added = xp.where(is_active, diagonal, 1.0)[..., None] * xp.eye(p)
        matrices = xp.where(is_active[:, None] & is_active[..., None], gram, 0.0) + added
        return xp.linalg.solve(matrices, xp.where(is_active, b, 0.0)[..., None])[..., 0]
    steps, sizes, diagonal = np.zeros_like(b), is_active.sum(1), np.broadcast_to(diagonal, b.shape)
    for size in np.unique(sizes[sizes > 0]):
        group = (sizes == size).nonzero()[0]
        for batch_indices in np.array_split(
            group, min(1 + len(group) * size**2 // _MAX_CHUNK_ENTRIES, len(group))
        ):
            columns = is_active[batch_indices].nonzero()[1].reshape(-1, size)
            matrices = gram.take(p * columns[..., None] + columns[:, None])
            entries = (batch_indices[:, None], columns)
            matrices.reshape(len(batch_indices), -1)[:, :: size + 1] += diagonal[entries]
            steps[entries] = np.linalg.solve(matrices, b[entries][..., None])[..., 0]
    return steps


def _compute_newton_step(
    objective: Objective, state: SolverState, curvature: Array | float
) -> Array:
    # With damping, a linearly dependent support gives a long step that zeroes one coefficient.
    damping = 4 * get_epsilon() * len(objective.gram)
    return -_solve_on_support(
        objective.gram, curvature + damping, state.x != 0, objective.compute_gradient(state)
    )


def _run_active_set(
    objective: Objective, state: SolverState, use_full_steps: bool = False
) -> SolverState:
    """Minimise with the penalty linearised, dropping each coefficient that reaches zero.

    With `use_full_steps`, a step is not shortened, and drops every coefficient that changes sign.
    """
    xp = get_namespace()

    def take_step(state: SolverState) -> SolverState:
        x, step = state.x, _compute_newton_step(objective, state, 0.0)
        zero_crossings = xp.where(step * xp.sign(x) < 0, -x / step, np.inf)
        first_crossing = zero_crossings.min(-1, keepdims=True)
        length = 1.0 if use_full_steps else xp.minimum(first_crossing, 1.0)
        x = xp.where(zero_crossings <= length, 0.0, x + length * step)
        return state._replace(x=x, is_done=~(first_crossing[:, 0] < 1))

    def update_unconverged(state: SolverState) -> SolverState:
        return update_where(~state.is_done, take_step, state)

    return while_loop(lambda state: ~state.is_done.all(), update_unconverged, state)


def _prune_support(objective: Objective, state: SolverState) -> SolverState:
    """Try full steps, which need few solves, and keep them where the objective decreases."""
    x = _run_active_set(objective, state, use_full_steps=True).x
    is_descent = objective.compute_change(state, x) <= 0
    return state._replace(
        x=get_namespace().where(is_descent[:, None], x, state.x), is_done=is_descent
    )


def _try_full_newton_step(objective: Objective, state: SolverState) -> SolverState:
    """Take a Newton step with the penalty's curvature where it decreases the objective."""
    xp = get_namespace()
    x = state.x + _compute_newton_step(objective, state, objective.get_curvature(state))
    is_descent = (xp.sign(x) == xp.sign(state.x)).all(-1) & (
        objective.compute_change(state, x) <= 0
    )
    return state._replace(x=xp.where(is_descent[:, None], x, state.x))


def _has_converged(objective: Objective, state: SolverState) -> Array:
    """Return whether the optimality conditions hold to rounding error, for each response."""
    xp, x = get_namespace(), state.x
    magnitude = xp.abs(state.target) + xp.abs(x) @ xp.abs(objective.gram)
    tolerance = 16 * get_epsilon() * len(objective.gram) ** 0.5 * magnitude
    minima = _minimize_each_coordinate(objective, state)
    errors = xp.where((x != 0) & (minima != 0), objective.compute_gradient(state), minima - x)
    # A row of NaN counts as converged, and its result is NaN.
    return ~(xp.abs(errors) > tolerance).any(-1)
