"""Linear maps on a polynomial that is given by its values at Chebyshev points of [0, 1]."""

import numpy as np
from numpy.polynomial import chebyshev

from rbjax.numerics.backend import make_constant

# The position in a cell at which quadratic interpolation of a cubic has its largest error.
_ERROR_OFFSET = 0.21
_TRUNCATION_FACTOR = 3.0  # empirical weight of the two highest coefficients in the error

DEGREE = 8
CELLS = 24  # quadratic pieces that approximate one polynomial


def nodes(degree: int) -> np.ndarray:
    """Return the `degree + 1` Chebyshev-Lobatto points of [0, 1], in increasing order."""
    return (1 - np.cos(np.pi * np.arange(degree + 1) / degree)) / 2


def to_chebyshev(degree: int) -> np.ndarray:
    """Return the matrix M for which `values @ M` are the Chebyshev coefficients."""
    return np.linalg.inv(chebyshev.chebvander(2 * nodes(degree) - 1, degree)).T


def weights(degree: int) -> np.ndarray:
    """Return the Clenshaw-Curtis weights w, for which `values @ w` is the integral over [0, 1]."""
    return (
        to_chebyshev(degree)
        @ chebyshev.chebval(1, chebyshev.chebint(np.eye(degree + 1), lbnd=-1))
        / 2
    )


NODES = make_constant(nodes(DEGREE))
TO_CHEBYSHEV = make_constant(to_chebyshev(DEGREE))
CELL_STARTS = make_constant(np.arange(CELLS) / CELLS)

# Maps the values at 0, 1/2 and 1 to the coefficients of a0 + a1 x + a2 x².
TO_QUADRATIC = make_constant(np.array([[1.0, -3, 2], [0, 4, -4], [0, -1, 2]]))
_CELL_POINTS = CELL_STARTS()[:, None] + np.array([0, 0.5, 1]) / CELLS

# Map node values to the three coefficients of each cell, for polynomial and for piecewise linear
# interpolation.
TO_CELLS = make_constant(
    (chebyshev.chebval(2 * _CELL_POINTS - 1, TO_CHEBYSHEV().T) @ TO_QUADRATIC()).reshape(
        DEGREE + 1, -1
    )
)
TO_STRAIGHT_CELLS = make_constant(
    (
        np.array([np.interp(_CELL_POINTS, NODES(), unit) for unit in np.eye(DEGREE + 1)])
        @ np.array([[1.0, -1, 0], [0, 0, 0], [0, 1, 0]])
    ).reshape(DEGREE + 1, -1)
)

# Maps node values to monomial coefficients in u = 2x - 1.
TO_POWERS = make_constant(np.linalg.inv(np.vander(2 * NODES() - 1, increasing=True)).T)

# Maps node values to the monomial coefficients of the first and second derivatives in u.
TO_DERIVATIVES = make_constant(np.array([
    [np.pad(chebyshev.cheb2poly(chebyshev.chebder(row, order)), (0, DEGREE))[:DEGREE]
     for row in TO_CHEBYSHEV()]
    for order in (1, 2)
]))  # fmt: skip

# `abs(chebyshev_coefficients) @ ERROR_WEIGHTS()` bounds the interpolation error of the polynomial
# and of its quadratic pieces.
_ERROR_POINTS = CELL_STARTS()[:, None] + _ERROR_OFFSET / CELLS
_BASIS_QUADRATICS = (chebyshev.chebvander(2 * NODES() - 1, DEGREE).T @ TO_CELLS()).reshape(
    DEGREE + 1, CELLS, 3
)
_BASIS_VALUES = chebyshev.chebval(2 * _ERROR_POINTS[:, 0] - 1, np.eye(DEGREE + 1))
ERROR_WEIGHTS = make_constant(
    abs(_BASIS_QUADRATICS @ _ERROR_OFFSET ** np.arange(3) - _BASIS_VALUES).max(1)
    + _TRUNCATION_FACTOR * (np.arange(DEGREE + 1) > 6)
)
