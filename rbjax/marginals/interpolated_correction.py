"""Chebyshev interpolation of the correction to the Laplace approximation within each panel.

With common random numbers on all slices, the correction is a smooth function of y.
"""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev

from rbjax.numerics import chebyshev as poly
from rbjax.numerics.backend import Array
from rbjax.numerics.rules import REPLICATE_COUNT, Estimate, compute_monte_carlo_error


def interpolate_correction(
    correction: Callable[[Array], Estimate], y: Array, target_error: float
) -> Estimate:
    """Return the correction at y [panel, node], computed at 3, 5 or all 9 nodes of a panel."""
    size = y.shape[1]
    # Each row holds a node's value, deterministic error and deviations.
    table, is_computed = np.zeros((*y.shape, 2 + REPLICATE_COUNT)), np.zeros(y.shape, bool)
    source_indices = np.arange(y.size).reshape(y.shape)
    shares_endpoint = abs(y[1:, 0] - y[:-1, -1]) < 1e-6 * abs(y[1:, 1] - y[1:, 0])
    source_indices[1:, 0] -= shares_endpoint
    is_unconverged = np.ones(len(y), bool)
    for stride in (4, 2, 1):
        is_requested = is_unconverged[:, None] & (np.arange(size) % stride == 0) & ~is_computed
        if not is_requested.any():
            break
        rows, inverse_indices = np.unique(source_indices[is_requested], return_inverse=True)
        table[is_requested] = np.column_stack(correction(rows))[inverse_indices]
        is_computed |= is_requested
        if stride == 1:
            break
        samples = table[is_unconverged, ::stride]
        degree = samples.shape[1] - 1
        coefficients = poly.to_chebyshev(degree).T @ samples
        high_order_size = abs(coefficients[:, degree // 2 + 1 :, 0]).max(1)
        interpolated = chebyshev.chebvander(2 * poly.NODES() - 1, degree) @ coefficients
        interpolated[..., 1] = samples[..., 1].max(1, keepdims=True) + high_order_size[:, None] / 2
        table[is_unconverged] = np.where(
            is_computed[is_unconverged, :, None], table[is_unconverged], interpolated
        )
        is_unconverged[is_unconverged] = ~(
            high_order_size
            < np.maximum(target_error / 3, compute_monte_carlo_error(coefficients[:, -1, 2:]))
        )
    value, deterministic_error, *_ = table.reshape(y.size, -1).T
    return Estimate(value, deterministic_error, table.reshape(y.size, -1)[:, 2:])
