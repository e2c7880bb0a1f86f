"""Slices on which every component of a vector ψ is fixed."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rbjax.density.level_sets import (
    LevelSetMap,
    UnconstrainedQuantity,
    evaluate_with_gradient,
    project_points,
)
from rbjax.density.mode_search import draw_multiscale_offsets
from rbjax.marginals.density_state import DensityState
from rbjax.marginals.method import Method
from rbjax.marginals.quantity_range import MIN_BOUND_REPEATS
from rbjax.marginals.scalar_slices import build_slices, find_modes_per_configuration
from rbjax.marginals.slice_quadrature import SliceQuadrature
from rbjax.model.problem import Problem
from rbjax.model.support import Range
from rbjax.numerics.backend import Array, get_namespace
from rbjax.numerics.batching import resolve_size
from rbjax.status import Status, check_condition, merge_statuses

_PIVOT_TOLERANCE = 1e-9  # relative to the largest element of a row
_RECOVERY_TOLERANCE = 1e-2  # in standard deviations; empirical
_MIN_RECOVERED_FRACTION = 0.9  # of the draws; empirical


class VectorSlices(NamedTuple):
    """y is the free components of ψ (all but one of a simplex, say), unconstrained."""

    slices: list[SliceQuadrature]  # of the prior and the posterior
    quantity: UnconstrainedQuantity  # gives y
    centre: Array  # of y under the posterior
    root: Array  # the Cholesky factor of its covariance, up to signs
    status: Array

    def compute_y(self, x: Array) -> Array:
        return evaluate_with_gradient(self.quantity, x)[0]

    def whiten(self, y: Array) -> Array:
        return get_namespace().linalg.solve(self.root, (y - self.centre).T).T

    def unwhiten(self, u: Array) -> Array:
        return self.centre + u @ self.root.T

    def complete_components(self, y: Array) -> Array:
        """Return all components of ψ for each row of `y`, or NaN where ψ has no such value."""
        slices, psi = self.slices[1], self.quantity.psi
        x = slices.fit_laplace(y).x[:: len(slices.predictors.x)]
        if slices.level_set.quantity is None:
            return evaluate_with_gradient(psi, x)[0]
        x, log_jacobian = project_points(slices.level_set, x, y)
        is_on_slice = log_jacobian[:, None] > -np.inf
        return get_namespace().where(is_on_slice, evaluate_with_gradient(psi, x)[0], np.nan)


def build_vector_slices(
    problem: Problem, states: Sequence[DensityState], capacities: Method | None, name: str
) -> VectorSlices:
    xp, structure = get_namespace(), problem.structure
    density_modes = [find_modes_per_configuration(problem, state, capacities) for state in states]
    mode = density_modes[1].select_highest(1)
    free = problem.marginal_prior.mask(structure.size)
    (jacobian,) = evaluate_with_gradient(problem.psi, states[1].mode_search.draw(1, 0, 0.3))[1]
    max_rank = min(len(jacobian), int((structure.quantity_mask & free).sum()))
    components, columns = _select_pivots(jacobian * mode.scale * free, max_rank)
    support = _find_component_ranges(problem, states[0], components)
    quantity = UnconstrainedQuantity(problem.psi, support, np.ones(len(components)), components)
    (centre,), (normals,) = evaluate_with_gradient(quantity, mode.x)
    loadings = normals @ mode.factor[0]
    quantity = dataclasses.replace(quantity, width=(loadings**2).sum(1) ** 0.5)
    axes = 1.0 * (np.arange(structure.size) == columns[:, None])
    if structure.kind == "linear":
        directions = xp.linalg.inv(normals @ axes.T).T @ axes
        level_set = LevelSetMap(directions, normals, codimension=len(axes))
    else:
        level_set = LevelSetMap(axes * mode.scale, 0 * axes, quantity, codimension=len(axes))
    slices = [
        build_slices(modes, level_set, *evaluate_with_gradient(quantity, modes.laplace.x))
        for modes in density_modes
    ]
    status = merge_statuses(density_modes[0].status, density_modes[1].status)
    if level_set.quantity is not None:
        is_unique = xp.stack([_has_unique_root(s, level_set, quantity) for s in states]).all()
        message = (
            f"{name} takes the same value at distinct values of its parameters, which is "
            "not supported for a vector. Infer its components one at a time."
        )
        status = merge_statuses(
            status, check_condition(is_unique, Status.UNSUPPORTED_QUANTITY, message)
        )
    return VectorSlices(slices, quantity, centre, xp.linalg.qr(loadings.T, mode="r").T, status)


def _find_component_ranges(problem: Problem, prior: DensityState, components: Array) -> Range:
    """Return the bounds at which each component saturates. An uncertain bound is infinite."""
    xp, mode = get_namespace(), prior.mode_search.best
    x = mode.x + mode.scale * draw_multiscale_offsets(256, len(mode.x), 0, -1.0, 4.0)
    psi = evaluate_with_gradient(problem.psi, x)[0][:, components]
    scale = xp.nanmedian(abs(psi[:32] - xp.nanmedian(psi[:32], 0)), 0)
    extrema = xp.stack([xp.nanmin(psi, 0), xp.nanmax(psi, 0)])
    is_attained = (abs(psi[:, None] - extrema) <= 1e-12 * scale).sum(0) >= MIN_BOUND_REPEATS
    is_bound = is_attained & xp.isfinite(extrema)
    return Range(*xp.where(is_bound, extrema, np.array([[-np.inf], [np.inf]])))


def _select_pivots(matrix: Array, max_rank: int) -> tuple[Array, Array]:
    """Return independent rows and columns, by Gaussian elimination with full pivoting."""
    xp, pivots = get_namespace(), []
    matrix = xp.nan_to_num(matrix / abs(matrix).max(1, keepdims=True))
    for _ in range(max_rank):
        row, column = xp.divmod(abs(matrix).argmax(), matrix.shape[1])
        pivots.append((row, column, abs(matrix[row, column]) >= _PIVOT_TOLERANCE))
        matrix = matrix - xp.outer(matrix[:, column], matrix[row]) / matrix[row, column]
    rows, columns, is_nonzero = map(xp.stack, zip(*pivots, strict=True))
    order = xp.argsort(rows[: resolve_size(is_nonzero.cumprod().sum(), max_rank)])
    return rows[order], columns[order]


def _has_unique_root(
    state: DensityState, level_set: LevelSetMap, quantity: UnconstrainedQuantity
) -> Array:
    """Return whether projection from the mode recovers draws from their values of ψ."""
    xp, x, mode = get_namespace(), state.mode_search.draw(64, 0), state.mode_search.best
    y = evaluate_with_gradient(quantity, x)[0]
    starts = xp.where(level_set.direction.any(0), mode.x, x)
    recovered, log_jacobian = project_points(level_set, starts, y)
    is_recovered = (abs(recovered - x) <= _RECOVERY_TOLERANCE * mode.scale).all(1)
    has_no_other_root = (is_recovered | (log_jacobian == -np.inf)).all()
    return has_no_other_root & (is_recovered.mean() > _MIN_RECOVERED_FRACTION)
