"""Laplace approximation: the mode and Hessian of a log density, on a slice or in the full space."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.compiler.rewrites.loop_tiling import evaluate_tiled
from rbjax.density.level_sets import LevelSetMap, evaluate_log_density, select_batch_size
from rbjax.density.nested_quadrature import NestedQuadrature
from rbjax.model.problem import LogDensity
from rbjax.numerics.backend import (
    Array,
    cache_arrays,
    get_namespace,
    is_cpu_backend,
    jit_kernel,
)
from rbjax.numerics.batching import map_in_batches
from rbjax.numerics.linalg import (
    build_difference_stencil,
    compute_central_differences,
    factorize_precision,
    multiply_matrices,
)
from rbjax.numerics.trust_region import QuadraticModel, maximize_trust_region
from rbjax.report.progress import advance_progress

_MAX_SHARED_KERNEL_SIZE = 16  # empirical, in coordinates
_SMALL_KERNEL_COST = 4000  # empirical; cheaper kernels use the largest batch
_TYPICAL_ITERATIONS = 15  # of Newton's method, for the count of work
_DIFFERENCE_STEP = 0.05  # empirical, in conditional standard deviations
_MAX_FORWARD_MODE_SIZE = 3  # empirical


class LaplaceApproximation(NamedTuple):
    """A mode and its whitening map: the density of ε is near normal at `x + factor @ ε`."""

    x: Array
    value: Array  # the log density at x
    factor: Array  # [size, dimension]
    inverse: Array  # [dimension, size]; maps an offset from x to ε, ignoring the slice directions
    log_volume: Array
    converged: Array

    @property
    def log_mass(self) -> Array:
        """The Laplace approximation of the log integral, up to an additive constant."""
        return self.value + self.log_volume

    @property
    def scale(self) -> Array:
        """The marginal standard deviation of each coordinate."""
        return (self.factor**2).sum(-1) ** 0.5


def find_conditional_modes(
    density: LogDensity,
    level_set: LevelSetMap,
    x: Array,
    y: Array,
    scale: Array,
    tolerance: float = 1e-4,
) -> LaplaceApproximation:
    """Run trust-region Newton from each start `x` [batch, size], on the level set at `y`.

    `scale` [batch, size] bounds the first step. `tolerance` is the gain in log density below which
    the iteration stops.
    """
    xp, (start_count, size) = get_namespace(), x.shape
    dimension = len(density.continuous) - level_set.codimension
    axes, basis, dual, log_volume = _build_slice_basis(density, level_set, size)
    if not dimension:
        value, zeros = evaluate_log_density(density, x, level_set, y), np.zeros(start_count)
        factor = np.zeros((start_count, size, 0))
        inverse = factor.swapaxes(1, 2)
        return LaplaceApproximation(x, value, factor, inverse, log_volume + zeros, zeros == 0)
    # Compilation dominates a first call, so the densities of a small model share one kernel.
    shares_kernel = density.family is not None and size <= _MAX_SHARED_KERNEL_SIZE
    functions, function_index = density.family if shares_kernel else ((density.function,), 0)
    direction_count = level_set.codimension if level_set.quantity else 0
    basis_size = size if shares_kernel else dimension + direction_count
    padding = np.zeros((basis_size - dimension - direction_count, size))
    basis = xp.concatenate(
        [basis, padding, level_set.direction.reshape(-1, size)[:direction_count]]
    )
    basis_scale = [scale @ axes.T, np.ones((start_count, basis_size - dimension))]
    cost = 2 * basis_size * (functions[-1].cost + basis_size**2)
    advance_progress(_TYPICAL_ITERATIONS * cost * start_count)
    batch_size = min(select_batch_size(4 * cost, size), 16 if is_cpu_backend() else 64)
    batch_size = 64 if cost < _SMALL_KERNEL_COST else batch_size
    kernel_level_set = level_set.for_kernel() if level_set.quantity or level_set.steps else None
    shared_inputs = (functions, function_index, kernel_level_set, basis), tolerance
    rows = xp.column_stack([x, *basis_scale, y])
    packed = map_in_batches(_find_modes_kernel, shared_inputs, (rows,), batch_size)
    matrices, remainder = packed[:, : 2 * basis_size**2], packed[:, 2 * basis_size**2 :]
    root, inverse = matrices.reshape(-1, 2, basis_size, basis_size).swapaxes(0, 1)
    x, (value, log_scale, converged) = remainder[:, :size], remainder[:, size : size + 3].T
    if level_set.quantity:
        basis = remainder[:, size + 3 :].reshape(start_count, basis_size, size)
    factor = (root[:, :dimension] @ basis).swapaxes(1, 2)
    inverse = inverse[:, :dimension, :dimension] @ dual
    return LaplaceApproximation(x, value, factor, inverse, log_volume + log_scale, converged > 0)


@cache_arrays
def _build_axes(indices: tuple[int, ...], size: int) -> np.ndarray:
    return np.eye(size)[list(indices)]


def _build_slice_basis(
    density: LogDensity, level_set: LevelSetMap, size: int
) -> tuple[Array, Array, Array, Array]:
    """Return the free axes, the slice's basis along them, its dual basis, and a log Jacobian.

    The coordinates with the largest components along the level set's directions are the pivots: on
    a slice they are determined by the free coordinates.
    """
    xp, codimension = get_namespace(), level_set.codimension
    axes = _build_axes(density.continuous, size)
    if not codimension:
        return axes, axes, axes, 0.0
    directions = level_set.direction.reshape(codimension, size)
    normals = level_set.normal.reshape(codimension, size)
    axes = xp.asarray(axes)[xp.argsort(abs(directions @ axes.T).max(0), stable=True)]
    axes, pivots = axes[:-codimension], axes[-codimension:]
    pivot_block, free_block = directions @ pivots.T, axes @ directions.T
    if codimension == 1:
        inverse, log_volume = 1 / pivot_block, xp.log(abs(pivot_block[0, 0]))
    else:
        inverse, log_volume = xp.linalg.inv(pivot_block), xp.linalg.slogdet(pivot_block)[1]
    basis = axes - axes @ normals.T @ directions
    return axes, basis, axes - free_block @ inverse.T @ pivots, log_volume


def _evaluate_quadratic_model(
    shared_args: tuple, y: Array, scale: Array, best: QuadraticModel, step: Array
) -> QuadraticModel:
    """Step from `best`, project onto the level set, and differentiate along the basis rows."""
    functions, function_index, level_set, basis = shared_args
    if best.tangents is None:
        x = best.x + multiply_matrices(step, basis)
    else:
        x = best.x + jax.vmap(multiply_matrices)(step, best.tangents)
    x, log_jacobian = (x, 0.0) if level_set is None else jax.vmap(level_set.project)(x, y)
    if isinstance(functions[0], NestedQuadrature):
        # Nested quadrature contains loops, so central differences are faster than autodiff.
        scales = jnp.minimum(jax.lax.rsqrt(abs(best.precision.diagonal(0, 1, 2))), scale)
        steps = _DIFFERENCE_STEP * jnp.where(best.value[:, None] > -jnp.inf, scales, scale / 50)
        points = x[:, None] + build_difference_stencil(len(basis)) * steps[:, None] @ basis
        values = jax.vmap(functions[0].fix_rule())(points.reshape(-1, x.shape[1]))
        differentiate = jax.vmap(compute_central_differences)
        value, gradient, hessian = differentiate(values.reshape(len(x), -1), steps)
    else:
        branches = [functools.partial(_compute_batch_derivatives, f, basis) for f in functions]
        value, gradient, hessian = jax.lax.switch(function_index, branches, x)
    value = jnp.where(jnp.isfinite(value + log_jacobian), value, -jnp.inf)
    point = QuadraticModel(x, value, gradient, -hessian)
    if level_set is None or level_set.quantity is None:
        return point
    return jax.vmap(functools.partial(_restrict_to_level_set, level_set, basis))(point)


def _restrict_to_level_set(level_set: Any, basis: Array, point: QuadraticModel) -> QuadraticModel:
    """Return the gradient and Hessian of the Lagrangian in the tangent space of a curved slice."""
    x, value, gradient, precision, _ = point
    is_slice = level_set.direction.any()
    _, normals, constraint_hessians = _compute_derivatives(
        lambda x: level_set.quantity(x).ravel(), basis, x
    )
    # The last basis rows are the directions, which cancel the change in y along the other rows.
    codimension = len(normals)
    jacobian = normals[:, -codimension:]
    inverse = 1 / jacobian if codimension == 1 else jnp.linalg.inv(jacobian)
    multipliers = multiply_matrices(gradient[-codimension:], inverse)
    curvature = multiply_matrices(multipliers, constraint_hessians.reshape(codimension, -1))
    precision += jnp.where(is_slice, curvature.reshape(precision.shape), 0.0)
    identity, free_count = np.eye(len(basis)), len(basis) - codimension
    correction = jnp.pad(multiply_matrices(inverse, normals).T, ((0, 0), (free_count, 0)))
    is_free = np.arange(len(basis)) < free_count
    projection = jnp.where(is_slice, (identity - correction) * is_free[:, None], identity)
    gradient = multiply_matrices(gradient, projection.T)
    precision = multiply_matrices(multiply_matrices(projection, precision), projection.T)
    return QuadraticModel(x, value, gradient, precision, multiply_matrices(projection, basis))


@jit_kernel
def _find_modes_kernel(shared_args: tuple, tolerance: Array, packed_rows: Array) -> Array:
    """Find a mode for each row (start, scale, y), and pack the outputs into one array."""
    *_, level_set, basis = shared_args
    basis_size, size = basis.shape
    start, scale, y = jnp.split(packed_rows, [size, size + basis_size], 1)
    y = y if level_set is not None and level_set.direction.ndim > 1 else y[:, 0]
    is_curved = level_set is not None and level_set.quantity is not None
    evaluate = functools.partial(_evaluate_quadratic_model, shared_args, y, scale)
    tangents = jnp.zeros((len(y), basis_size, size)) if is_curved else None
    best, has_converged = maximize_trust_region(
        evaluate, start, scale, 2 * scale, tolerance, tangents
    )
    # At a nondifferentiable point or a discontinuity, the gradient determines the scale.
    root, inverse, log_scale = jax.vmap(factorize_precision)(
        best.precision, best.gradient**2, scale
    )
    parts = jax.tree.leaves(
        [root, inverse, best.x, best.value, log_scale, has_converged, best.tangents]
    )
    return jnp.concatenate([part.reshape(len(y), -1).astype(start.dtype) for part in parts], 1)


def _compute_batch_derivatives(function: Callable[[Array], Array], basis: Array, x: Array) -> tuple:
    return evaluate_tiled(
        lambda: jax.vmap(functools.partial(_compute_derivatives, function, basis))(x), function
    )


def _compute_derivatives(
    function: Callable[[Array], Array], basis: Array, x: Array
) -> tuple[Array, Array, Array]:
    """Return the value, gradient and Hessian of `function` at `x` along the rows of `basis`."""
    # Forward mode is faster for few inputs, as it stores no residuals for each observation.
    jacobian = jax.jacfwd if len(basis) <= _MAX_FORWARD_MODE_SIZE else jax.jacrev

    def compute_gradient(u: Array) -> tuple[Array, tuple[Array, Array]]:
        gradient, value = jacobian(
            lambda u: (function(x + multiply_matrices(u, basis)),) * 2, has_aux=True
        )(u)
        return gradient, (value, gradient)

    hessian, (value, gradient) = jax.jacfwd(compute_gradient, has_aux=True)(jnp.zeros(len(basis)))
    return value, gradient, hessian
