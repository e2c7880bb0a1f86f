"""Small dense linear algebra for one batch element of a kernel.

Short sums are unrolled so that XLA fuses them: each unfused product or reduction is one more
function to compile and to call.
"""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.numerics.backend import Array, get_epsilon, get_namespace
from rbjax.numerics.batching import set_elements

_MAX_UNROLLED_SIZE = 3
_MAX_LDL_SIZE = 32  # empirical; larger matrices use an eigendecomposition
_MIN_PIVOT_EPSILONS = 16  # keeps a singular matrix invertible


def sum_rows(x: Array) -> Array:
    """Return the sum of `x` over its first axis."""
    if not 0 < len(x) <= _MAX_UNROLLED_SIZE:
        return x.sum(0)
    return functools.reduce(
        operator.add, [jax.lax.index_in_dim(x, i, 0, False) for i in range(len(x))]
    )


def multiply_matrices(a: Array, b: Array) -> Array:
    """Return `a @ b` for a matrix `b` and a vector or matrix `a`."""
    if len(b) > _MAX_UNROLLED_SIZE:
        return a @ b
    return sum_rows(a[:, None] * b if a.ndim == 1 else a.T[:, :, None] * b[:, None])


def build_difference_stencil(size: int) -> np.ndarray:
    """Return the offsets [point, size], in steps, that `compute_central_differences` needs."""
    identity, (rows, columns) = np.eye(size), np.triu_indices(size, 1)
    offsets = np.concatenate([identity, identity[rows] + identity[columns]])
    return np.concatenate([0 * identity[:1], offsets, -offsets])


def compute_central_differences(values: Array, steps: Array) -> tuple[Array, Array, Array]:
    """Return the value, gradient and Hessian from `values` on `build_difference_stencil`."""
    size, (forward, backward) = len(steps), values[1:].reshape(2, -1) - values[0]
    diagonal, pair_differences, (rows, columns) = (
        (forward + backward)[:size],
        (forward + backward)[size:],
        np.triu_indices(size, 1),
    )
    upper_triangle = (
        set_elements(
            get_namespace().diag(diagonal),
            (rows, columns),
            pair_differences - diagonal[rows] - diagonal[columns],
        )
        / 2
    )
    gradient = (forward - backward)[:size] / (2 * steps)
    return values[0], gradient, (upper_triangle + upper_triangle.T) / steps / steps[:, None]


def factorize_precision(
    precision: Array, damping: Array, default_scale: Array
) -> tuple[Array, Array, Array]:
    """Return R, R⁻ᵀ and log det R, where RᵀR is the inverse of `precision + diag(damping)`.

    The matrix is first made positive definite, and R is a smooth function of it. `default_scale` is
    the scale of a coordinate whose diagonal entry is zero or not finite.
    """
    identity = np.eye(len(precision), dtype=bool)
    diagonal = abs(sum_rows(jnp.where(identity, precision, 0.0))) + damping
    scale = jnp.where((diagonal > 0) & (diagonal < jnp.inf), jax.lax.rsqrt(diagonal), default_scale)
    scaled = jnp.where(identity, 1.0, precision * scale * scale[:, None])
    factorize = _factorize_ldl if len(scale) <= _MAX_LDL_SIZE else _factorize_spectral
    root, inverse, pivots = factorize(scaled)
    pivot_roots = jnp.sqrt(pivots)[:, None]
    log_determinant = sum_rows(jnp.log(scale) - jnp.log(pivots) / 2)
    return root * scale / pivot_roots, inverse * pivot_roots / scale, log_determinant


def _factorize_ldl(matrix: Array) -> tuple[Array, Array, Array]:
    """Gill and Murray's modified LDLᵀ, which increases pivots only if `matrix` is not definite."""
    size = len(matrix)
    index = np.arange(size)

    def eliminate_column(j: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        reduced, root, pivots = state
        row, is_below = reduced[j], index > j
        column = jnp.where(is_below, row, 0.0)
        max_square = sum_rows(column**2) if size == 2 else (column**2).max()
        pivot = jnp.maximum(
            jnp.maximum(abs(row[j]), max_square), _MIN_PIVOT_EPSILONS * get_epsilon()
        )
        multipliers = (column / pivot)[:, None]
        upper_row = jnp.where(index == j, 1.0, column / pivot)
        reduced = jnp.where((index == j)[:, None], upper_row, reduced - multipliers * row)
        return reduced, root - multipliers * root[j], jnp.where(index == j, pivot, pivots)

    state = matrix, jnp.eye(size), jnp.ones(size)
    if size <= _MAX_UNROLLED_SIZE:
        upper, root, pivots = functools.reduce(
            lambda s, j: eliminate_column(j, s), range(size), state
        )
    else:
        upper, root, pivots = jax.lax.fori_loop(0, size, eliminate_column, state)
    return root, upper, pivots


def _factorize_spectral(matrix: Array) -> tuple[Array, Array, Array]:
    """Return symmetric square roots of unit determinant, in the format of `_factorize_ldl`."""
    eigenvalues, eigenvectors = jnp.linalg.eigh(matrix)
    eigenvalues = jnp.maximum(abs(eigenvalues), _MIN_PIVOT_EPSILONS * get_epsilon())
    geometric_mean, roots = jnp.exp(jnp.log(eigenvalues).mean()), jnp.sqrt(eigenvalues)
    roots = roots / jnp.sqrt(geometric_mean)
    return (
        (eigenvectors / roots) @ eigenvectors.T,
        (eigenvectors * roots) @ eigenvectors.T,
        jnp.full(len(roots), geometric_mean),
    )
