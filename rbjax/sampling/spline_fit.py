"""A spline for a log density f of y, from its distribution in each window, by score matching.

Integration by parts gives E[φ (f' + bias') + φ'] = 0 in each window, for any test function φ. With
f a cubic spline these equations are linear, and are solved by weighted least squares. Independent
chains give the variance of the solution, and a spline with twice the knots gives its bias.
"""

from typing import NamedTuple

import numpy as np

from rbjax.sampling.hmc import Windows

DEGREE = 3
# The test functions are 1, the standardised y, and sines and cosines of these multiples of it.
_FREQUENCIES = np.array([1.3, 2.6, 3.9])
_INITIAL_PRECISIONS = np.r_[1.0, 0.3, np.tile(0.1 / _FREQUENCIES**2, 2)]  # of their equations
_MIN_VARIANCE = 1e-12  # of an equation, which is 0 where the control variates are exact
_END_MARGIN = 1.5  # of the knots beyond the outermost windows, in their standard deviations
_FINE_BIAS_FRACTION = 0.25  # the bias of the finer spline, relative to that of the coarser


def evaluate_basis(knots: np.ndarray, y: np.ndarray, is_derivative: bool = False) -> np.ndarray:
    """Return the B-splines [..., function] at `y`, or their slopes, by de Boor's recursion.

    Beyond the first and the last knot, the polynomials of the end intervals continue.
    """
    points = y.reshape(-1, 1)
    interval = np.clip(np.searchsorted(knots, points) - 1, 0, len(knots) - 2)
    padded = np.pad(knots, DEGREE, mode="edge")
    values, zeros = np.ones_like(points), np.zeros_like(points)
    for degree in range(1, DEGREE + 1):
        indices = interval + DEGREE + 1 + np.arange(degree)
        starts, ends = padded[indices - degree], padded[indices]
        is_last = is_derivative and degree == DEGREE
        falling, rising = (-DEGREE, DEGREE) if is_last else (ends - points, points - starts)
        values = values / (ends - starts)
        values = np.hstack([falling * values, zeros]) + np.hstack([zeros, rising * values])
    basis = np.zeros((len(points), len(knots) + DEGREE - 1))
    np.put_along_axis(basis, interval + np.arange(DEGREE + 1), values, 1)
    return basis.reshape(*y.shape, basis.shape[1])


def subdivide(knots: np.ndarray, factor: int) -> np.ndarray:
    """Return `knots` with each interval divided into `factor` equal parts."""
    indices = np.arange(len(knots))
    return np.interp(np.arange(factor * indices[-1] + 1) / factor, indices, knots)


def build_knots(centers: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return the finer knots, for windows at increasing `centers`. The coarser lie between them."""
    lower, upper = centers[[0, -1]] + np.array([-1, 1]) * _END_MARGIN * scales[[0, -1]]
    return subdivide(np.r_[lower, (centers[1:] + centers[:-1]) / 2, upper], 2)


class SplineFit(NamedTuple):
    """Coefficients of the finer B-splines, up to a constant."""

    knots: np.ndarray
    coefficients: np.ndarray  # [function]
    deviations: np.ndarray  # [function, replicate]; their sum of squares is the covariance
    bias: np.ndarray  # [function]
    bias_deviations: np.ndarray  # [function, replicate]


def fit_splines(
    knots: np.ndarray, windows: Windows, points: np.ndarray, weights: np.ndarray
) -> tuple[SplineFit, SplineFit]:
    """Fit a spline on every second of `knots`, and one on all of them.

    Args:
        points: [window, point], values of y.
        weights: [window, chain, point], each chain's estimate of the distribution on `points`.
    """
    masses = abs(weights.mean(1)) / abs(weights.mean(1)).sum(1, keepdims=True)
    offsets = points - (masses * points).sum(1, keepdims=True)
    scales = np.sqrt((masses * offsets**2).sum(1, keepdims=True))
    z = (offsets / scales)[..., None]
    sines, cosines = np.sin(z * _FREQUENCIES), np.cos(z * _FREQUENCIES)
    tests = np.concatenate([1 + 0 * z, z, sines, cosines], 2)
    test_slopes = np.concatenate(
        [0 * z, 1 + 0 * z, _FREQUENCIES * cosines, -_FREQUENCIES * sines], 2
    )
    bias_slopes = Windows(*(field[:, None] for field in windows)).compute_slope(points) * scales
    # [window, chain, test, function]
    weighted_tests = (weights[..., None] * tests[:, None]).mT
    design = weighted_tests @ (evaluate_basis(knots, points, True) * scales[..., None])[:, None]
    targets = -weights @ (tests * bias_slopes[..., None] + test_slopes)

    nodes = subdivide(knots, 2)
    coarse_basis, fine_basis = (evaluate_basis(each, nodes) for each in (knots[::2], knots))
    embedding = np.linalg.lstsq(fine_basis, coarse_basis)[0]
    precisions = np.tile(_INITIAL_PRECISIONS, (len(points), 1))
    residuals = _solve_equations(design @ embedding, targets, precisions)[2]
    variances = residuals.var(1)
    precisions = 1 / (variances + np.median(variances, 0) + _MIN_VARIANCE)
    coarse = [embedding @ a for a in _solve_equations(design @ embedding, targets, precisions)[:2]]
    fine = _solve_equations(design, targets, precisions)[:2]
    changes = [a - b for a, b in zip(fine, coarse, strict=True)]
    fine_changes = [_FINE_BIAS_FRACTION * change for change in changes]
    return SplineFit(knots, *coarse, *changes), SplineFit(knots, *fine, *fine_changes)


def _solve_equations(
    design: np.ndarray, targets: np.ndarray, precisions: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the solution for the means over chains, its deviations, and each chain's residuals."""
    window_count, chain_count, test_count, size = design.shape
    roots = np.sqrt(precisions).ravel()
    matrix = design.mean(1).reshape(-1, size) * roots[:, None]
    # The slopes do not determine a constant, so the central coefficient is 0.
    matrix[:, size // 2] = 0
    norms = np.linalg.norm(matrix, axis=0)
    norms[norms == 0] = np.inf
    inverse = np.linalg.pinv(matrix / norms) / norms[:, None] * roots
    solution = inverse @ targets.mean(1).ravel()
    residuals = targets - design @ solution
    centered = (residuals - residuals.mean(1, keepdims=True)) / (
        chain_count**2 - chain_count
    ) ** 0.5
    deviations = np.einsum(
        "fwt,wct->fwc", inverse.reshape(size, window_count, test_count), centered
    )
    return solution, deviations.reshape(size, -1), residuals
