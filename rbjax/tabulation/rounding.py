"""Floating-point errors of a log density that its computed values do not reveal."""

import functools

import jax
import numpy as np

from rbjax.compiler.analysis.input_rounding import compute_rounding_effect
from rbjax.compiler.function import Function
from rbjax.compiler.program import Program
from rbjax.density.level_sets import evaluate_log_density
from rbjax.density.nested_quadrature import NestedQuadrature
from rbjax.marginals.density_state import DensityState
from rbjax.model.problem import Problem
from rbjax.model.terms import build_term_functions
from rbjax.numerics.backend import (
    Array,
    get_epsilon,
    get_namespace,
    is_double,
    jit_kernel,
    make_constant,
)
from rbjax.numerics.batching import to_host
from rbjax.numerics.logspace import LOG_ZERO, logsumexp

_OVERFLOW_STEPS = make_constant(np.outer([-1, 1], np.geomspace(0.1, 200, 32)))
_MAX_SAFE_LOG = 29.0  # a log beyond which a cube leaves the range of float32
_MAX_OVERFLOW_AXES = 16
_MAX_ROUNDING_AXES = 4
_TAIL_DISTANCE = 5.0  # in posterior standard deviations, where |log RB| is about 10
_ROUNDING_FACTOR = 2.0  # three standard deviations of a uniform error, in units of its bound
_SALTS = make_constant(np.random.default_rng(0).integers(1 << 32, size=8, dtype=np.uint32) | 1)

_evaluate_function = jit_kernel(Function.__call__)
_SPECIAL_FUNCTION_FACTOR = 8  # the error of float64 special functions, in epsilons; empirical
_OVERFLOW_FACTOR = 4  # the lost mass, relative to that of the last finite step; empirical


def estimate_rounding_error(
    problem: Problem, states: tuple[DensityState, DensityState], unseen: float = 1.0
) -> Array:
    """Return a bound on the error of the log ratio from cancellation, overflow and rounded inputs.

    `unseen` is the fraction of the noise from cancellation that the caller's own checks would miss.
    """
    if isinstance(problem.posterior.function, NestedQuadrature):
        return 0.0
    float32_error = 0.0
    if not is_double():
        float32_error = sum(_estimate_overflow(problem, state) for state in states)
        float32_error += _estimate_input_rounding(problem, states[1])
    return unseen * _estimate_cancellation(problem, states[1].mode_search.best.x) + float32_error


def _estimate_cancellation(problem: Problem, x: Array) -> Array:
    """Return the rounding error of the terms, which can be far larger than their sum."""
    terms = to_host(_evaluate_function(build_term_functions(problem)[0], x))
    error = (((get_epsilon() * terms) ** 2).sum()) ** 0.5
    # In float64 the special functions, not the sums, set the error.
    return get_namespace().where(
        error < np.inf, error * (_SPECIAL_FUNCTION_FACTOR if is_double() else 1), 0.0
    )


def _estimate_input_rounding(problem: Problem, posterior: DensityState) -> Array:
    """Return how much rounding the inputs changes the log posterior, from its mode to ψ's tails."""
    xp, structure, mode = get_namespace(), problem.structure, posterior.mode_search.best
    index = np.flatnonzero(structure.quantity_mask)[:_MAX_ROUNDING_AXES]
    # A continuous coordinate moves with the others at their conditional means.
    directions = mode.factor[index] @ mode.factor.T / xp.maximum(mode.scale[index], 1e-30)[:, None]
    unit_steps = index[:, None] == np.arange(structure.size)
    steps = xp.where(structure.discrete[index, None], unit_steps, _TAIL_DISTANCE * directions)
    points = mode.x + xp.concatenate([0 * steps[:1], steps, -steps])
    try:
        values, effects = to_host(_evaluate_rounding(structure.densities, problem.inputs, points))
    except (NotImplementedError, TypeError, ValueError):
        return 0.0  # the density has no derivative in some input
    deviations = (((effects[1:] - effects[0]) ** 2).mean(1)) ** 0.5
    # Beyond `_TAIL_DISTANCE` the tolerance grows with the log ratio.
    errors = deviations / xp.maximum(abs(values[1:, 0] - values[0, 0]) / _TAIL_DISTANCE**2 * 2, 1)
    return _ROUNDING_FACTOR * xp.where(errors < np.inf, errors, 0.0).max()


@functools.partial(jit_kernel, static_argnums=0)
def _evaluate_rounding(program: Program, inputs: list[Array], points: Array) -> tuple[Array, Array]:
    """[point, salt]: the log posterior, and its change with each pattern of rounding errors."""
    evaluate = jax.vmap(functools.partial(compute_rounding_effect, program, inputs), (None, 0))
    return jax.lax.map(lambda x: evaluate(x, _SALTS()), points)


def _estimate_overflow(problem: Problem, state: DensityState) -> Array:
    """Return the fraction of the mass next to where an extreme scale overflows the density."""
    xp, mode = get_namespace(), state.mode_search.best
    if not state.density.continuous:
        return 0.0
    is_log_scale = (xp.isfinite(problem.lower) | xp.isfinite(problem.upper)) & (mode.scale > 0)
    index = xp.argsort(-xp.where(is_log_scale, abs(mode.x), -1.0))[:_MAX_OVERFLOW_AXES]
    # Each coordinate moves with the others at their conditional means.
    scale = xp.maximum(mode.scale[index], 1e-30)[:, None]
    # An overflow in the Hessian can make `scale` far too large.
    directions = mode.factor[index] @ mode.factor.T / scale / xp.maximum(scale, 1)
    x = mode.x + _OVERFLOW_STEPS()[..., None] * directions[:, None, None]
    log_masses = evaluate_log_density(state.density, x) + np.log(abs(_OVERFLOW_STEPS()))
    is_extreme = ((abs(x) > _MAX_SAFE_LOG) & is_log_scale).any(-1)
    precedes_overflow = (
        (log_masses[..., 1:] == -np.inf) & is_extreme[..., 1:] & is_log_scale[index][:, None, None]
    )
    log_total = xp.maximum(logsumexp(log_masses.reshape(len(index), -1)), LOG_ZERO)[:, None, None]
    return (
        _OVERFLOW_FACTOR
        * xp.where(precedes_overflow, xp.exp(log_masses[..., :-1] - log_total), 0.0).sum()
    )
