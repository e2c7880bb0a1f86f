"""Equality-constrained minimisation."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rbjax.numerics.backend import Array, get_epsilon, while_loop
from rbjax.numerics.linalg import factorize_precision, multiply_matrices, sum_rows

_MAX_STEP_COUNT = 300
_INITIAL_RADIUS = 3.0
_RADIUS_FACTORS = 2.0, 0.25  # after an accepted and a rejected step
# Tolerances on the relative predicted decrease, as powers of the machine epsilon.
_CONVERGENCE_EXPONENT = 0.6
_ROUNDING_EXPONENT = 0.45
_AUGMENTATION_FACTOR = 10  # times the greatest entry of the Hessian

Function = Callable[[Array], Array]


class _SqpState(NamedTuple):
    u: Array
    multipliers: Array
    radius: Array
    is_converged: Array | bool
    step_count: Array | int


def minimize_constrained(objective: Function, constraints: Function, start: Array) -> Array:
    """Return the local minimum of `objective` subject to `constraints(u) == 0`, or NaN.

    The method is trust-region sequential quadratic programming with an ℓ₁ merit function. `start`,
    of shape [coordinate], is the unconstrained minimiser in coordinates of unit scale. The radius
    begins small and doubles, so the iterates do not jump to a region where `objective` is flat.
    """

    def take_step(state: _SqpState) -> _SqpState:
        u = state.u
        value, gradient = jax.value_and_grad(objective)(u)
        residual, direction, multipliers, penalties = _solve_quadratic_subproblem(
            objective, constraints, u, gradient
        )
        predicted_decrease = jnp.abs(sum_rows(gradient * direction)) + sum_rows(
            penalties * jnp.abs(residual)
        )
        is_converged = (
            predicted_decrease <= get_epsilon() ** _CONVERGENCE_EXPONENT * (1 + jnp.abs(value))
        ) & jnp.isfinite(value)
        length = jnp.abs(direction).max()
        trial = (
            u + jnp.where(is_converged, 1.0, jnp.minimum(state.radius / length, 1.0)) * direction
        )
        violation_change = jnp.abs(constraints(trial)) - jnp.abs(residual)
        change = objective(trial) - value + sum_rows(penalties * violation_change)
        # Near convergence the actual decrease is below the rounding error.
        is_accepted = (change < 0) | (
            predicted_decrease <= get_epsilon() ** _ROUNDING_EXPONENT * (1 + jnp.abs(value))
        )
        radius = jnp.where(is_accepted, *_RADIUS_FACTORS) * jnp.minimum(state.radius, length)
        radius = jnp.where(is_accepted, jnp.maximum(radius, state.radius), radius)
        next_u = jnp.where(is_accepted, trial, u)
        return _SqpState(next_u, multipliers, radius, is_converged, state.step_count + 1)

    def should_continue(state: _SqpState) -> Array:
        is_within_limits = (state.radius > 0) & (state.step_count < _MAX_STEP_COUNT)
        return ~jnp.asarray(state.is_converged) & is_within_limits

    initial_state = _SqpState(
        start, 0 * constraints(start), jnp.full((), _INITIAL_RADIUS), False, 0
    )
    final_state = jax.lax.stop_gradient(while_loop(should_continue, take_step, initial_state))
    # The Lagrangian is stationary there, so its derivative is that of the minimum.
    minimum = objective(final_state.u) + sum_rows(
        final_state.multipliers * constraints(final_state.u)
    )
    return jnp.where(final_state.is_converged, minimum, jnp.nan)


def _solve_quadratic_subproblem(
    objective: Function, constraints: Function, u: Array, gradient: Array
) -> tuple[Array, ...]:
    """Return the residual, the Newton step, its multipliers, and the ℓ₁ penalty weights."""
    residual, jacobian = constraints(u), jax.jacrev(constraints)(u)
    row_norms = jnp.sqrt(sum_rows(jacobian.T**2))
    unit_normals = jacobian / row_norms[:, None]
    gram = multiply_matrices(unit_normals, unit_normals.T)
    multiplier_estimate = _solve(gram, multiply_matrices(gradient, unit_normals.T)) / row_norms
    hessian = jax.hessian(lambda u: objective(u) - sum_rows(multiplier_estimate * constraints(u)))(
        u
    )
    # Augmenting along the normals keeps the step, and makes the Hessian positive definite.
    augmentation = _AUGMENTATION_FACTOR * jnp.abs(hessian).max()
    augmented = hessian + augmentation * multiply_matrices(unit_normals.T, unit_normals)
    inverse_factor = factorize_precision(augmented, jnp.zeros(()), jnp.ones(len(u)))[0]
    whitened_normals = multiply_matrices(unit_normals, inverse_factor.T)
    whitened_gradient = multiply_matrices(gradient, inverse_factor.T)
    distance = residual / row_norms
    augmented_multipliers = _solve(
        multiply_matrices(whitened_normals, whitened_normals.T),
        distance - multiply_matrices(whitened_gradient, whitened_normals.T),
    )
    multipliers = augmented_multipliers - augmentation * distance
    normal_part = multiply_matrices(augmented_multipliers, whitened_normals)
    direction = -multiply_matrices(whitened_gradient + normal_part, inverse_factor)
    penalties = 2 * jnp.maximum(jnp.abs(augmented_multipliers), jnp.abs(multipliers))
    return residual, direction, multipliers / row_norms, penalties / row_norms


def _solve(matrix: Array, vector: Array) -> Array:
    return vector / matrix[0] if len(matrix) == 1 else jnp.linalg.solve(matrix, vector)
