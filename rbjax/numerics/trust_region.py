"""Batched maximisation by damped Newton steps, with a trust radius for each coordinate."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rbjax.numerics.backend import Array, get_epsilon, get_namespace, jit_kernel, while_loop
from rbjax.numerics.batching import to_host
from rbjax.numerics.linalg import factorize_precision, multiply_matrices, sum_rows

_MAX_ITERATIONS = 150
_RADIUS_FACTOR = 4.0  # empirical ratio by which a radius grows or shrinks
_CONSTANT_STEP_TOLERANCE = 0.2  # empirical relative change below which steps count as equal


class QuadraticModel(NamedTuple):
    x: Array
    value: Array
    gradient: (
        Array  # with respect to the step's coordinates, as is `precision` (the negative Hessian)
    )
    precision: Array
    tangents: Array = None  # [coordinate, size]; the step's basis, if it depends on `x`


class _TrustRegionState(NamedTuple):
    best: QuadraticModel
    newton_step: Array
    step_multiplier: Array
    radius: Array
    is_done: Array


def maximize_trust_region(
    evaluate: Callable[[QuadraticModel, Array], QuadraticModel],
    start: Array,
    default_scale: Array,
    radius: Array,
    tolerance: Array,
    tangents: Array = None,
) -> tuple[QuadraticModel, Array]:
    """Return the local maximum reached from each row of `start`, and whether it converged.

    Args:
        evaluate: Maps the best points and the steps from them to the models at the new points.
        default_scale: [batch, coordinate]; the scale to assume where the curvature is zero.
        radius: [batch, coordinate]; the initial trust radius.
        tolerance: The predicted gain below which the iteration stops.
    """
    xp = get_namespace()

    def step(state: tuple[_TrustRegionState, Array]) -> tuple[_TrustRegionState, Array]:
        search, iteration = state
        trial = evaluate(search.best, search.newton_step * search.step_multiplier)
        return to_host(
            _update_states(search, trial, default_scale, tolerance, iteration)
        ), iteration + 1

    zeros = xp.zeros(default_scale.shape)
    zero_precision, initial_value = (
        xp.zeros((*default_scale.shape, default_scale.shape[1])),
        xp.full(len(start), -xp.inf),
    )
    initial = _TrustRegionState(
        QuadraticModel(start, initial_value, zeros, zero_precision, tangents),
        zeros,
        zeros,
        radius,
        initial_value > 0,
    )
    final = while_loop(
        lambda s: ~s[0].is_done.all() & (s[1] < _MAX_ITERATIONS), step, (initial, 0)
    )[0]
    return final.best, final.is_done


def _update_state(
    search: _TrustRegionState,
    trial: QuadraticModel,
    default_scale: Array,
    tolerance: Array,
    iteration: Array,
) -> _TrustRegionState:
    """Accept or reject `trial`, update the radii, and compute the next damped Newton step."""
    best, previous_step, step_multiplier, radius, was_done = search
    step = previous_step * step_multiplier
    gradient, precision = (jnp.where(jnp.isfinite(a), a, 0.0) for a in trial[2:4])
    trial = trial._replace(gradient=gradient, precision=precision)
    rounding_error = 4 * get_epsilon() * jnp.fmin(abs(trial.value), abs(best.value))
    is_finite = jnp.isfinite(trial.value)
    is_accepted = is_finite & (trial.value >= best.value - rounding_error) & ~was_done
    # Only coordinates that overshot shrink, so one nondifferentiable coordinate does not stall the
    # others.
    has_overshot = (gradient * step < 0) & is_finite
    has_overshot |= ~is_accepted & ((sum_rows(1.0 * has_overshot) == 0) | (iteration % 3 == 0))
    # After a rejected step of unbounded radius, a larger reduction finds the scale sooner.
    shrink_factor = jnp.where(
        radius < jnp.inf,
        _RADIUS_FACTOR,
        jnp.maximum(jnp.sqrt(abs(step) / default_scale), _RADIUS_FACTOR),
    )
    reduced_radius = jnp.where(
        has_overshot & (step != 0), jnp.minimum(radius, abs(step)) / shrink_factor, radius
    )
    radius = jnp.where(
        is_accepted, jnp.where(has_overshot, radius, _RADIUS_FACTOR * radius), reduced_radius
    )
    best = jax.tree.map(lambda new, old: jnp.where(is_accepted, new, old), trial, best)
    damping = abs(best.gradient) / radius
    root = factorize_precision(best.precision, damping, default_scale)[0]
    step = multiply_matrices(multiply_matrices(best.gradient, root.T), root)
    # Newton steps of constant size indicate an exponential term, so they are extrapolated.
    step_multiplier = jnp.where(
        is_accepted & (abs(step - previous_step) < _CONSTANT_STEP_TOLERANCE * abs(previous_step)),
        2 * step_multiplier,
        1.0,
    )
    gain = sum_rows(best.gradient * step)
    is_radius_limited = (
        is_accepted
        & (sum_rows(damping * step**2) > 0.5 * gain)
        & (iteration < _MAX_ITERATIONS // 2)
    )
    is_done = was_done | (~(gain > tolerance + rounding_error) & ~is_radius_limited)
    return _TrustRegionState(best, jnp.where(is_done, 0.0, step), step_multiplier, radius, is_done)


_update_states = jit_kernel(jax.vmap(_update_state, (0, 0, 0, None, None)))
