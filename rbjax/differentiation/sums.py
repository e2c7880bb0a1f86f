"""Derivatives of integrals over the full space, for each configuration of discrete values."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.compiler.function import Function
from rbjax.density.level_sets import evaluate_with_gradient
from rbjax.differentiation.reweighting import (
    AffineInvarianceCheck,
    WeightedNodes,
    evaluate_log_integrand,
    get_slice_quadrature,
    is_smooth,
)
from rbjax.marginals.density_state import DensityState
from rbjax.marginals.slice_quadrature import SliceQuadrature
from rbjax.model.problem import Problem
from rbjax.numerics.autodiff import (
    attach_derivative_check,
    attach_surrogate_derivative,
    get_perturbation,
)
from rbjax.numerics.backend import Array
from rbjax.numerics.logspace import LOG_ZERO, logsumexp


def attach_sum_derivatives(
    sums: Array,
    slices: SliceQuadrature,
    density: Function,
    invariance_check: AffineInvarianceCheck,
    groups: Array,
) -> Array:
    """Attach derivatives to `sums`, the log sums of the integrals around each mode predictor.

    Args:
        groups: [predictor]; the index of its sum. An out-of-range index excludes it.
    """
    return attach_surrogate_derivative(
        _compute_sum_perturbations, sums, slices, density, invariance_check, groups
    )


def _compute_sum_perturbations(
    sums: Array,
    slices: SliceQuadrature,
    density: Function,
    invariance_check: AffineInvarianceCheck,
    groups: Array,
) -> Array:
    x, log_terms = get_slice_quadrature(slices).points(jnp.zeros(1))
    weighted_nodes = WeightedNodes.from_log_terms(
        x.reshape(len(groups), -1, x.shape[-1]), log_terms.reshape(len(groups), -1)
    )
    relative_changes = jnp.expm1(
        weighted_nodes.compute_log_integral_perturbation(
            evaluate_log_integrand(density, None, weighted_nodes.x)
        )
    )
    log_integrals = jnp.where(groups < len(sums), weighted_nodes.log_integrals, LOG_ZERO)
    if slices.dimension:
        relative_changes = attach_derivative_check(
            is_smooth,
            (weighted_nodes, jax.nn.softmax(log_integrals), density, invariance_check),
            relative_changes,
        )
    maximum = jax.ops.segment_max(log_integrals, groups, len(sums))
    weights = jnp.where(log_integrals > LOG_ZERO, jnp.exp(log_integrals - maximum[groups]), 0.0)
    total, total_change = (
        jax.ops.segment_sum(x, groups, len(sums)) for x in (weights, weights * relative_changes)
    )
    return jnp.where(sums > -np.inf, jnp.log1p(total_change / jnp.maximum(total, 1.0)), 0.0)


def get_differentiable_densities(
    problem: Problem, states: Sequence[DensityState]
) -> list[tuple[Function, AffineInvarianceCheck]]:
    differentiable = problem.live
    return (
        []
        if differentiable is None
        else list(
            zip(
                differentiable.densities, map(AffineInvarianceCheck.from_state, states), strict=True
            )
        )
    )


def attach_mass_derivatives(
    problem: Problem,
    states: Sequence[DensityState],
    quadratures: Sequence[SliceQuadrature],
    values: Array,
    log_masses: Array,
) -> tuple[Array, Array]:
    """Return a discrete ψ's `log_masses` with derivatives, and their totals' perturbations."""
    support, columns = jnp.where(log_masses[:, 0] > -np.inf, values, np.inf), []
    for slices, density_and_check, sums in zip(
        quadratures, get_differentiable_densities(problem, states), log_masses.T, strict=True
    ):
        psi_values = evaluate_with_gradient(problem.psi, slices.predictors.x)[0]
        groups = jnp.searchsorted(support, psi_values)
        groups = jnp.where(support[groups] == psi_values, groups, len(support))
        columns.append(attach_sum_derivatives(sums, slices, *density_and_check, groups))
    total_perturbations = get_perturbation(logsumexp(jnp.stack(columns)))
    return jnp.stack(columns, 1) - total_perturbations, total_perturbations
