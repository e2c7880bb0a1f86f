"""Families of paths that each intersect a slice once: parallel lines, or rays from a centre.

All are in the whitened coordinates u of a mode, with x = origin + factor @ u.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.compiler.function import Function
from rbjax.density.laplace import LaplaceApproximation
from rbjax.density.level_sets import (
    UnconstrainedQuantity,
    evaluate_with_gradient,
    find_line_intersection,
)
from rbjax.density.mode_search import draw_normals
from rbjax.model.problem import LogDensity
from rbjax.model.support import Range
from rbjax.numerics.backend import Array, get_namespace, jit_kernel, pytree_dataclass, static_field
from rbjax.numerics.batching import map_in_batches

# All constants are empirical. Distances from the centre of the rays are in standard deviations.
_CENTRE_STEPS = 4000  # Newton's method converges only linearly to the extremum of ψ
_RANK_TOLERANCE = 3e-4  # relative, for the singular values of the gradients at the centre
_MIN_RADIUS, _MAX_RADIUS_PER_COORDINATE = 1e-5, 30  # of the 32 radii that test monotonicity
_RESOLVED_INDEX, _BULK_INDEX = 5, 20  # among them: the least that is resolved, and a typical one
_MAX_CENTRE_FRACTION = 1e-2  # ψ's distance from its bound at the centre, relative to the bulk


@pytree_dataclass
class Paths:
    """The line u + s·direction, or the ray on which s is the log of the distance from `centre`."""

    origin: Array
    factor: Array
    direction: Array
    centre: Array
    projector: Array  # onto the subspace in which the rays lie
    slope_sign: Array  # of y along a path
    is_radial: bool = static_field()

    def unwhiten(self, u: Array) -> Array:
        return self.origin + u @ self.factor.T

    def get_tangent(self, u: Array) -> Array:
        return (u - self.centre) @ self.projector if self.is_radial else self.direction + 0 * u

    def move(self, u: Array, s: Array) -> Array:
        tangent = self.get_tangent(u)
        return u - tangent + get_namespace().exp(s) * tangent if self.is_radial else u + s * tangent


@jit_kernel
def intersect_slices(
    function: Function, quantity: UnconstrainedQuantity, paths: Paths, u: Array, y: Array
) -> tuple[Array, Array]:
    """Return, for the path through each row of `u`, s at its slice and log(density · |ds/dy|)."""

    def intersect(u: Array, y: Array) -> tuple[Array, Array]:
        def compute_psi(s: Array) -> Array:
            return quantity.psi(paths.unwhiten(paths.move(u, s)))

        psi: Any = compute_psi
        along_path, zero = dataclasses.replace(quantity, psi=psi), jnp.zeros(())
        s, log_jacobian = find_line_intersection(
            along_path, zero, zero + 1, y, paths.slope_sign, -jnp.inf, jnp.inf
        )
        return s, LogDensity(function, (), ())(paths.unwhiten(paths.move(u, s))) + log_jacobian

    return jax.vmap(intersect)(u, y)


@jit_kernel
def approach_slices(
    quantity: UnconstrainedQuantity, paths: Paths, step_count: int, u: Array, y: Array
) -> tuple[Array, Array]:
    """Take minimum-norm Newton steps toward each slice. Return the points and last gradients."""

    def step(u: Array, y: Array) -> tuple[Array, Array]:
        residual, gradient = jax.value_and_grad(lambda u: quantity(paths.unwhiten(u)) - y)(u)
        update = -residual * gradient / (gradient @ gradient)
        if paths.is_radial:
            # Going inward, a full step on the log of a distance would pass the centre.
            is_inward = paths.slope_sign * residual > 0
            update *= jnp.where(is_inward, jnp.minimum(0.5 / abs(residual), 1), 1)
        update *= jnp.minimum(1, (3 + jnp.linalg.norm(u)) / jnp.linalg.norm(update))
        return jnp.where(jnp.isfinite(update).all(), u + update, u), gradient

    return jax.lax.fori_loop(0, step_count, lambda _, state: jax.vmap(step)(state[0], y), (u, u))


def compute_unit_gradients(psi: Function, x: Array, factor: Array) -> Array:
    xp, gradients = get_namespace(), evaluate_with_gradient(psi, x)[1] @ factor
    return xp.nan_to_num(gradients / xp.linalg.norm(gradients, axis=1, keepdims=True))


def build_parallel_paths(mode: LaplaceApproximation, direction: Array, slope_sign: Array) -> Paths:
    zeros, tangent = np.zeros(len(mode.inverse)), mode.inverse @ direction
    return Paths(mode.x, mode.factor, tangent, zeros, np.diag(zeros), slope_sign, is_radial=False)


def find_radial_paths(
    mode: LaplaceApproximation, quantity: UnconstrainedQuantity
) -> tuple[Paths, Array, Array]:
    """Return rays from where ψ attains its bound, and whether ψ is monotone along them.

    Also return the limits of y within which the error in their centre is negligible.
    """
    xp, psi, support = get_namespace(), quantity.psi, quantity.range
    sign = xp.where(support.lower > -np.inf, 1.0, -1.0)
    bound = xp.where(sign > 0, support.lower, support.upper)
    paths = build_parallel_paths(mode, 0 * mode.x, sign)
    real_line = Range(np.float64(-np.inf), np.float64(np.inf))
    offsets = draw_normals(512, len(paths.centre), 0)
    shared = dataclasses.replace(quantity, range=real_line), paths, _CENTRE_STEPS
    centre = map_in_batches(approach_slices, shared, (0.1 * offsets[:1], bound[None]), 1)[0][0]
    # The bound may be attained on a subspace, as that of a variance is. Gradients are normal to it.
    near_centre = paths.unwhiten(centre + _MIN_RADIUS * offsets)
    gradients = compute_unit_gradients(psi, near_centre, mode.factor)
    _, singular_values, axes = xp.linalg.svd(gradients, full_matrices=False)
    projector = (axes.T * (singular_values > _RANK_TOLERANCE * singular_values[0])) @ axes
    paths = dataclasses.replace(paths, centre=centre, projector=projector, is_radial=True)

    u = 2 * offsets[:64, None]
    radii = np.geomspace(_MIN_RADIUS, _MAX_RADIUS_PER_COORDINATE * len(centre), 32)[:, None]
    s = xp.log(radii / xp.linalg.norm(paths.get_tangent(u), axis=-1, keepdims=True))
    values = evaluate_with_gradient(psi, paths.unwhiten(paths.move(u, s)))[0]
    distances = sign * (values - bound)
    is_monotone = (distances[:, 1:] >= distances[:, :-1] * (1 - 1e-6)).all()
    is_monotone &= distances[:, 0].max() < _MAX_CENTRE_FRACTION * distances[:, _BULK_INDEX].min()
    nearest = (sign * support.unconstrain(values[:, _RESOLVED_INDEX])).max()
    limits = xp.where(sign > 0, xp.stack([nearest, np.inf]), xp.stack([-np.inf, -nearest]))
    return paths, is_monotone, limits
