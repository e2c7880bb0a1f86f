"""Makes a derivative NaN if its input may move a discontinuity of a density.

Reweighting fixed nodes omits the boundary term of a moving discontinuity, however small it is.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.compiler.analysis.discontinuities import find_threshold_inputs
from rbjax.compiler.function import Function
from rbjax.density.laplace import LaplaceApproximation
from rbjax.density.mode_search import draw_normals
from rbjax.marginals.density_state import DensityState
from rbjax.model.live import DifferentiableProblem
from rbjax.numerics.autodiff import attach_derivative_check, stop_gradients
from rbjax.numerics.backend import Array, get_epsilon

_MAX_AXES = 16
_RANDOM_DIRECTION_COUNT = 8
_RADII = np.sinh(np.linspace(0, 7, 29))  # in standard deviations
_SEGMENTS_PER_RAY = 3  # those that are bisected
_BISECTION_STEPS = 16
_MIN_JUMP = 1e-3
# A jump is ignored where the log density is this far, plus 2 for each dimension, below the mode's.
_LOG_DENSITY_CUTOFF = 30.0


def guard_thresholds(
    problem: DifferentiableProblem, states: Sequence[DensityState]
) -> DifferentiableProblem:
    """Return `problem` with a check on each input that is compared with the parameters."""

    def attach_checks(function: Function, density: Function, state: DensityState) -> Function:
        is_threshold = find_threshold_inputs(function.code)
        if not any(is_threshold) or not state.density.continuous:
            return function
        # The inputs share one check, which is traced only if one of them is differentiated.
        context = function, density, state.mode_search.best
        constants = (
            attach_derivative_check(_is_continuous, context, x)
            if is_read and x.dtype.kind == "f"
            else x
            for x, is_read in zip(function.constants, is_threshold, strict=True)
        )
        return dataclasses.replace(function, constants=tuple(constants))

    prior, posterior = (
        attach_checks(f, f, state) for f, state in zip(problem.densities, states, strict=True)
    )
    psi = problem.psi
    if psi.code.jaxpr.outvars[0].aval.shape == ():
        for density, state in zip(problem.densities, states, strict=True):
            psi = attach_checks(psi, density, state)
    return dataclasses.replace(problem, densities=(prior, posterior), psi=psi)


def _is_continuous(context: tuple[Function, Function, LaplaceApproximation], order: int) -> Array:
    return ~_has_jump(*stop_gradients(context))


@jax.jit
def _has_jump(function: Function, density: Function, mode: LaplaceApproximation) -> Array:
    """Search rays from the mode, bisecting the segments whose change the slopes do not explain."""
    rows = mode.factor[jnp.argsort(-mode.scale)[:_MAX_AXES]]
    rows /= jnp.maximum(jnp.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
    offsets = jnp.concatenate([rows, draw_normals(_RANDOM_DIRECTION_COUNT, rows.shape[1], 0)])
    directions = jnp.concatenate([offsets, -offsets]) @ mode.factor.T
    cutoff = density(mode.x) - _LOG_DENSITY_CUTOFF - 2 * rows.shape[1]

    def evaluate(direction: Array, radius: Array) -> Array:
        """Return the radius, the value, its slope, and whether the density exceeds `cutoff`."""
        x = mode.x + radius * direction
        value, slope = jax.jvp(function, (x,), (direction,))
        return jnp.stack([radius, value, slope, density(x) > cutoff])

    def compute_defect(start: Array, end: Array) -> Array:
        """Return the error of the trapezoid rule for the slope, which is the size of any jump."""
        width, change = (end - start)[..., 0], (end - start)[..., 1]
        defect = abs(change - width * (start + end)[..., 2] / 2)
        defect -= 16 * get_epsilon() * jnp.fmin(abs(start[..., 1]), abs(end[..., 1]))
        leaves_support = jnp.isfinite(start[..., 1]) != jnp.isfinite(end[..., 1])
        defect = jnp.where(leaves_support, np.inf, jnp.nan_to_num(defect))
        return jnp.where((start + end)[..., 3] > 0, defect, 0.0)

    def search_ray(direction: Array) -> Array:
        evaluate_all = jax.vmap(functools.partial(evaluate, direction))
        points = evaluate_all(jnp.asarray(_RADII))
        indices = jax.lax.top_k(compute_defect(points[:-1], points[1:]), _SEGMENTS_PER_RAY)[1]

        def bisect(_: int, segments: tuple[Array, Array]) -> tuple[Array, Array]:
            start, end = segments
            middle = evaluate_all((start + end)[:, 0] / 2)
            is_left = (compute_defect(start, middle) > compute_defect(middle, end))[:, None]
            return jnp.where(is_left, start, middle), jnp.where(is_left, middle, end)

        segments = points[indices], points[indices + 1]
        return compute_defect(*jax.lax.fori_loop(0, _BISECTION_STEPS, bisect, segments)).max()

    # A log density has no units. Those of ψ are its change over one standard deviation.
    values = jax.vmap(function)(mode.x + directions) if function.code is not density.code else None
    scale = 1.0 if values is None else jnp.nanstd(values)
    return (jax.lax.map(search_ray, directions, batch_size=2) > _MIN_JUMP * scale).any()
