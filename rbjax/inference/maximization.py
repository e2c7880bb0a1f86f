"""Maximisation of the relative belief ratio, or the posterior density, of a vector ψ.

L-BFGS maximises the ratio: that of the likelihood for an invertible ψ, and otherwise a quotient of
two sums over fixed nodes. Finite differences serve the posterior density, and nested quadrature.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.belief.region import mask_invalid
from rbjax.compiler.function import Function
from rbjax.density.level_sets import LevelSetMap, evaluate_with_gradient
from rbjax.density.mode_search import draw_normals
from rbjax.differentiation.vector import compute_maximum_surrogate, compute_mle_surrogate
from rbjax.errors import AccuracyError, InputError
from rbjax.marginals.density_state import DensityState
from rbjax.marginals.slice_quadrature import SliceQuadrature
from rbjax.marginals.vector_slices import VectorSlices
from rbjax.model.problem import LogDensity, Problem
from rbjax.numerics.ascent import Ascent, maximize_by_differences, maximize_lbfgs
from rbjax.numerics.autodiff import attach_surrogate_derivative
from rbjax.numerics.backend import (
    Array,
    get_epsilon,
    get_namespace,
    is_tracing,
    pytree_dataclass,
)
from rbjax.status import Status, check_condition

_MAX_FINITE_DIFFERENCE_SIZE = 64  # the stencil grows quadratically with the component count
# The remaining constants are empirical. Lengths are in whitened coordinates.
_EXACT_TIE_TOLERANCE, _QUADRATURE_TIE_TOLERANCE = 1e-6, 1e-3  # errors of the objective
_NEGLIGIBLE_LOG_WEIGHT = 40  # nodes this far below the largest term are dropped
_MAX_RECENTERINGS = 30  # of the fixed nodes
_DIVERGENCE_DISTANCE = 1e7  # a more distant iterate has diverged
_MIN_TIE_DISTANCE = 0.5  # closer end points are the same maximum


@pytree_dataclass
class Optimum:
    """Where the relative belief ratio is greatest.

    Attributes:
        value: The LRSE, in the shape of ψ. Components that grow without bound are ±inf.
        converged: Whether a finite maximum was reached. Where not, and not `at_infinity`, an eager
            call raises and a traced one gives NaN.
        tied: Whether other values reach the same ratio.
        on_boundary: Whether it lies at a finite end of the support.
        at_infinity: Whether the ratio only approaches its supremum as ψ grows without bound.
    """

    value: Array
    converged: Array
    tied: Array
    on_boundary: Array
    at_infinity: Array


def check_vector(problem: Problem) -> None:
    structure = problem.structure
    if structure.kind == "steps" or (structure.quantity_mask & structure.discrete).any():
        raise InputError("The components of a vector psi must all be continuous.")
    if (structure.quantity_mask & structure.flat).any():
        flat_names = structure.format_site_names(structure.quantity_mask & structure.flat)
        raise InputError(
            f"The prior of {flat_names} is flat. Give it a proper prior, or leave it out of psi."
        )


def is_invertible(problem: Problem, state: DensityState) -> bool:
    """Return whether ψ is an invertible function of θ, so that its ratio is the likelihood's."""
    structure = problem.structure
    has_all_coordinates = (
        structure.quantity_mask.all() and np.prod(structure.psi_shape) >= structure.size
    )
    if not has_all_coordinates or is_tracing():
        return bool(has_all_coordinates)
    jacobian = (
        evaluate_with_gradient(problem.psi, state.mode_search.draw(1, 0))[1][0]
        * state.mode_search.best.scale
    )
    jacobian = np.nan_to_num(jacobian / abs(jacobian).max(1)[:, None])
    return np.linalg.matrix_rank(jacobian) == structure.size


def find_vector_lrse(
    problem: Problem, state: DensityState, slices: VectorSlices | None, starts: int, name: str
) -> Optimum:
    """Find the LRSE by L-BFGS. `slices` may be None only for an invertible ψ."""
    if slices is None or is_invertible(problem, state):
        return _maximize_likelihood(problem, state, starts, name)

    def build_objective(u: Array, radius: Array) -> _LocalRatioObjective:
        y = slices.unwhiten(u)
        prior, posterior = (_SliceNodes.from_slices(each, y) for each in slices.slices)
        return _LocalRatioObjective(prior, posterior, y, slices.root, radius)

    centres, size = slices.whiten(slices.compute_y(state.mode_search.modes.x)), len(slices.centre)
    offsets = draw_normals(starts, size, 0) * (np.arange(starts) > 0)[:, None] / size**0.5
    points = (centres[:, None] + 2 * offsets).reshape(-1, size)
    ascent = maximize_lbfgs(build_objective, points, _MAX_RECENTERINGS)
    return _build_marginal_optimum(problem, slices, ascent, True, name)


def find_maximum_by_differences(
    problem: Problem,
    state: DensityState,
    slices: VectorSlices,
    objective: Callable[[Array], Array],
    of_ratio: bool,
    name: str,
) -> Optimum:
    """Maximise `objective`, which maps rows of y to the log ratio or the log posterior density."""
    if len(slices.centre) > _MAX_FINITE_DIFFERENCE_SIZE:
        raise AccuracyError(
            f"Finite-difference maximisation supports at most {_MAX_FINITE_DIFFERENCE_SIZE} "
            f"components, but psi has {len(slices.centre)}."
        )
    starts = slices.whiten(slices.compute_y(state.mode_search.modes.x))
    ascent = maximize_by_differences(lambda u: objective(slices.unwhiten(u)), starts)
    return _build_marginal_optimum(problem, slices, ascent, of_ratio, name)


def _build_marginal_optimum(
    problem: Problem, slices: VectorSlices, ascent: Ascent, of_ratio: bool, name: str
) -> Optimum:
    def compute_psi(u: Array) -> Array:
        return slices.complete_components(slices.unwhiten(u))

    optimum = _classify_optimum(ascent, compute_psi, _QUADRATURE_TIE_TOLERANCE)
    surrogate = functools.partial(compute_maximum_surrogate, of_ratio)
    optimum = _check_convergence(optimum, problem, name)
    return _attach_derivative(optimum, problem, surrogate, slices, problem.live)


def _maximize_likelihood(problem: Problem, state: DensityState, starts: int, name: str) -> Optimum:
    """Maximise the likelihood over the prior's support."""
    best, mode_count = state.mode_search.best, len(state.mode_search.modes.x)

    def build_objective(u: Array, radius: Array) -> _LikelihoodObjective:
        centre = best.x + best.factor @ u
        return _LikelihoodObjective(problem.likelihood, problem.prior, centre, best.factor)

    def compute_psi(u: Array) -> Array:
        return evaluate_with_gradient(problem.psi, best.x + u @ best.factor.T)[0]

    scales = np.where(np.arange(starts * mode_count) < mode_count, 0.0, 2.0)[:, None]
    points = (state.mode_search.draw(len(scales), 0, scales) - best.x) @ best.inverse.T
    ascent = maximize_lbfgs(build_objective, points, 1)
    optimum = _classify_optimum(ascent, compute_psi, _EXACT_TIE_TOLERANCE)
    x = best.x + best.factor @ (ascent.point + ascent.step)
    arguments = problem.live, x, best.factor, ascent.covariance
    optimum = _attach_derivative(optimum, problem, compute_mle_surrogate, *arguments)
    return _check_convergence(optimum, problem, name)


def _attach_derivative(
    optimum: Optimum, problem: Problem, surrogate: Callable[..., Array], *arguments: object
) -> Optimum:
    """Attach the implicit derivative of the maximiser, which exists only at a regular maximum."""
    if problem.live is None:
        return optimum
    is_regular = optimum.converged & ~optimum.tied & ~optimum.on_boundary
    value = attach_surrogate_derivative(surrogate, optimum.value, is_regular, *arguments)
    return dataclasses.replace(optimum, value=value)


def _check_convergence(optimum: Optimum, problem: Problem, name: str) -> Optimum:
    status = check_condition(
        optimum.converged | optimum.at_infinity,
        Status.TOLERANCE,
        f"The ascent for {name} did not converge. There may be a nondifferentiable point or "
        "a discontinuity at the maximum. Increase `starts`, or infer one component at a time.",
    )
    value = optimum.value.reshape(problem.structure.psi_shape)
    return mask_invalid(status == Status.OK, dataclasses.replace(optimum, value=value))


@pytree_dataclass
class _LikelihoodObjective:
    """The log ratio of θ up to a constant, in whitened coordinates u."""

    likelihood: Function
    prior: LogDensity
    centre: Array
    factor: Array

    def __call__(self, u: Array) -> Array:
        x = self.centre + self.factor @ u
        return jnp.where(self.prior(x) > -jnp.inf, self.likelihood(x), -jnp.inf)


@pytree_dataclass
class _SliceNodes:
    """Quadrature nodes of one slice, translated linearly with y."""

    density: LogDensity
    level_set: LevelSetMap
    x: Array  # [predictor, node, coordinate]
    log_weights: Array
    mode_slope: Array

    @classmethod
    def from_slices(cls, slices: SliceQuadrature, y: Array) -> "_SliceNodes":
        level_set, mode_slope = slices.level_set.for_kernel(), slices.predictors.mode_slope
        return cls(slices.density, level_set, *slices.nodes(y[None]), mode_slope)

    def log_integral(self, y: Array, shift: Array) -> Array:
        x = (self.x + (shift @ self.mode_slope)[:, None]).reshape(-1, self.x.shape[-1])

        def compute_log_terms(x: Array) -> Array:
            points, log_jacobian = jax.vmap(self.level_set.project, (0, None))(x, y)
            return jax.vmap(self.density)(points) + log_jacobian + self.log_weights.ravel()

        # Replace negligible nodes by the largest one, so that they cannot make the gradient NaN.
        primal_terms = jax.lax.stop_gradient(compute_log_terms(jax.lax.stop_gradient(x)))
        is_active = primal_terms > primal_terms.max() - _NEGLIGIBLE_LOG_WEIGHT
        log_terms = compute_log_terms(jnp.where(is_active[:, None], x, x[primal_terms.argmax()]))
        return jax.nn.logsumexp(jnp.where(is_active, log_terms, -jnp.inf))


@pytree_dataclass
class _LocalRatioObjective:
    """The log ratio near y = `origin` up to a constant, with a penalty beyond `radius`."""

    prior: _SliceNodes
    posterior: _SliceNodes
    origin: Array
    root: Array
    radius: Array  # the nodes are accurate only within this distance of `origin`

    def __call__(self, u: Array) -> Array:
        shift = self.root @ u
        prior, posterior = (
            n.log_integral(self.origin + shift, shift) for n in (self.prior, self.posterior)
        )
        return posterior - prior - jnp.maximum(u @ u / self.radius**2 - 1, 0) ** 3 * self.radius**2


def _classify_optimum(
    ascent: Ascent, compute_psi: Callable[[Array], Array], tie_tolerance: float
) -> Optimum:
    """Classify the highest end point as converged, tied, on the boundary or at infinity.

    `tie_tolerance` is the error of the objective's values.
    """
    xp, resolution = get_namespace(), max(1e-3, 30 * get_epsilon() ** 0.5)
    points, values, point, value, step, covariance, min_curvature = ascent
    step_length, distance = xp.linalg.norm(step), xp.linalg.norm(point)
    is_short_step, is_flat = step_length < 10 * resolution, min_curvature < resolution**2
    newton_decrement = step @ xp.linalg.solve(covariance, step)
    # Near an unattained supremum, Newton steps stay long while the objective stops increasing.
    is_divergent = (step_length > 10 * resolution) & (newton_decrement < resolution**2)
    is_divergent |= abs(point).max() > _DIVERGENCE_DISTANCE
    is_divergent |= is_flat & (distance > 8 + 2 * len(point) ** 0.5)
    outward_step = covariance @ point
    outward_step = outward_step * (2 * distance / xp.maximum(xp.linalg.norm(outward_step), 1e-30))
    final = point + xp.where(is_short_step, step, 0.0)
    probes = xp.vstack([final, final + outward_step, 0 * final, draw_normals(4, len(point), 0)])
    psi_final, psi_outward, psi_centre, *psi_samples = compute_psi(probes)
    scale = abs(psi_final - psi_centre) + xp.nanmax(abs(xp.stack(psi_samples) - psi_centre), 0)
    is_unbounded = is_divergent & (abs(psi_outward - psi_final) > 0.1 * scale)
    estimate = xp.where(is_unbounded, xp.sign(psi_final - psi_centre) * np.inf, psi_final)
    is_distinct = xp.linalg.norm(points - point, axis=1) > _MIN_TIE_DISTANCE
    is_stationary = is_short_step & (min_curvature > -(resolution**2))
    at_infinity = is_unbounded.any()
    converged = (is_stationary | is_divergent) & ~at_infinity & (value > -np.inf)
    tied = ((is_distinct & (values > value - tie_tolerance)).any() | is_flat) & ~is_divergent
    return Optimum(estimate, converged, tied, is_divergent & ~at_infinity, at_infinity)
