"""Derivatives of the log densities of a vector ψ, and of their maximisers."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from rbjax.differentiation.reweighting import (
    LevelSetProjection,
    WeightedNodes,
    compute_score_moments,
    evaluate_log_integrand,
    get_slice_quadrature,
    is_derivative_zero,
)
from rbjax.marginals.vector_slices import VectorSlices
from rbjax.model.live import DifferentiableProblem
from rbjax.numerics.autodiff import (
    attach_derivative_check,
    attach_implicit_derivative,
    get_perturbation,
    scale_by_nan_unless,
    stop_gradients,
)
from rbjax.numerics.backend import Array


class _Slice:
    """One density's slice at a fixed `z`, differentiable with respect to `z` and the inputs."""

    def __init__(
        self,
        vector_slices: VectorSlices,
        problem: DifferentiableProblem,
        density_index: int,
        z: Array,
    ) -> None:
        self.slices = get_slice_quadrature(stop_gradients(vector_slices.slices[density_index]))
        self.density = problem.densities[density_index]
        self.weighted_nodes = WeightedNodes.from_log_terms(
            *self.slices.points(stop_gradients(z)[None])
        )
        quantity = dataclasses.replace(stop_gradients(vector_slices.quantity), psi=problem.psi)
        self.projection = LevelSetProjection(quantity, self.slices.level_set.direction)

    def _translate_nodes(self, x: Array, z: Array) -> tuple[LevelSetProjection, Array]:
        # Translating the nodes with the mode reduces the variance of the derivative in z.
        projection = self.projection._replace(shift=get_perturbation(z))
        return projection, x + get_perturbation(z) @ self.slices.predictors.mode_slope[0]

    def compute_perturbation(self, z: Array) -> Array:
        return self.weighted_nodes.compute_log_integral_perturbation(
            evaluate_log_integrand(self.density, *self._translate_nodes(self.weighted_nodes.x, z))
        )[0]

    def project_highest_node(self, z: Array) -> Array:
        projection, x = self._translate_nodes(
            self.weighted_nodes.x[0, self.weighted_nodes.weights[0].argmax()], z
        )
        return projection.project(x)[0]

    def attach_smoothness_check(self, x: Array, extra_order: int) -> Array:
        if not self.slices.dimension:
            return attach_derivative_check(lambda *_: True, (), x)
        is_free = self.slices.density.mask(self.weighted_nodes.x.shape[-1])
        check = functools.partial(_is_smooth, self.slices.dimension, extra_order)
        return attach_derivative_check(
            check, (self.weighted_nodes, self.density, self.projection, is_free), x
        )


def _is_smooth(dimension: int, extra_order: int, context: tuple, order: int) -> Array:
    """Apply the test of `AffineInvarianceCheck` within one slice."""
    weighted_nodes, density, projection, is_free = context
    offsets = (weighted_nodes.x - weighted_nodes.weights[0] @ weighted_nodes.x[0]) * is_free
    displacements = (
        offsets / 2 + (weighted_nodes.weights[0] @ offsets[0] ** 2) ** 0.5
    ) / dimension**0.5

    def evaluate_log_terms(amplitude: Array) -> Array:
        log_jacobian = dimension * jnp.log1p(amplitude / 2 / dimension**0.5)
        return (
            evaluate_log_integrand(
                density, projection, weighted_nodes.x + amplitude * displacements
            )
            + log_jacobian
        )

    order = min(order + extra_order, 2)
    return is_derivative_zero(
        compute_score_moments(weighted_nodes, evaluate_log_terms, order)[:, 0], order, dimension > 1
    )


def compute_density_surrogate(
    primal: Array,
    vector_slices: VectorSlices,
    problem: DifferentiableProblem,
    totals: Array,
    z: Array,
) -> Array:
    """Return the surrogate of the normalised log densities [row, prior or posterior]."""

    def compute_row(z: Array) -> Array:
        level_sets = [_Slice(vector_slices, problem, density_index, z) for density_index in (0, 1)]
        return jnp.stack(
            [
                level_set.attach_smoothness_check(level_set.compute_perturbation(z), 0)
                for level_set in level_sets
            ]
        )

    log_densities = (
        jax.vmap(compute_row)(z)
        - totals
        - vector_slices.quantity.range.log_slope(z).sum(1)[:, None]
    )
    return scale_by_nan_unless(primal == primal, log_densities)


def compute_maximum_surrogate(
    of_ratio: bool,
    primal: Array,
    is_valid: Array,
    vector_slices: VectorSlices,
    problem: DifferentiableProblem,
) -> Array:
    """Return the surrogate of the maximiser of the ratio, or of the posterior density."""
    support = vector_slices.quantity.range
    start = support.unconstrain(primal.ravel()[vector_slices.quantity.components])
    posterior, *prior = (
        _Slice(vector_slices, problem, density_index, start)
        for density_index in (1, 0)[: 1 + of_ratio]
    )

    def compute_objective(z: Array) -> Array:
        return posterior.compute_perturbation(z) - (
            prior[0].compute_perturbation(z) if of_ratio else support.log_slope(z).sum()
        )

    hessian = stop_gradients(jax.hessian(compute_objective)(start))
    z = attach_implicit_derivative(
        jax.grad(compute_objective), start, functools.partial(jnp.linalg.solve, hessian)
    )
    value = problem.psi(posterior.project_highest_node(z)).reshape(primal.shape)
    for level_set in posterior, *prior:
        value = level_set.attach_smoothness_check(value, 1)
    return scale_by_nan_unless(is_valid, value)


def compute_mle_surrogate(
    primal: Array,
    is_valid: Array,
    problem: DifferentiableProblem,
    x: Array,
    factor: Array,
    covariance: Array,
) -> Array:
    """Return the surrogate of ψ at the MLE `x`. `covariance` is the inverse information in u.

    The parameters are `x + factor @ u`.
    """
    compute_score = jax.grad(lambda u: problem.likelihood(x + factor @ u))
    u = attach_implicit_derivative(
        compute_score, jnp.zeros(len(covariance)), lambda r: -covariance @ r
    )
    return scale_by_nan_unless(is_valid, problem.psi(x + factor @ u))
