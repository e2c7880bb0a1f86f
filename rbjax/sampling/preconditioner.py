"""A linear whitening map, fitted to draws and their gradients.

It minimises the Fisher divergence from a standard normal: the covariance is the geometric mean of
that of the draws and the inverse of that of the gradients. This is exact for a normal density from
any `size + 1` points, even if the chains are not yet stationary.
"""

from typing import NamedTuple

import numpy as np

from rbjax.numerics.backend import Array

MAX_RANK = 64  # beyond which a dense map costs more than the gradient of a typical model
_MAX_DRAWS = 1024  # to which a map is fitted
_MAX_SUBSPACE_DRAWS = 192  # the same where they span less than the whole space
_RIDGE = 1e-10  # on covariances with a unit diagonal
_UNDERDETERMINED_RIDGE = 0.02  # times the coordinates for each draw; empirical


class Preconditioner(NamedTuple):
    """The map u -> scale * (I + directions diag(stretch - 1) directionsᵀ) u, on the last axis."""

    scale: Array  # [coordinate]
    directions: Array  # [coordinate, rank], orthonormal
    stretch: Array  # [rank]

    @classmethod
    def from_scale(cls, scale: np.ndarray) -> "Preconditioner":
        rank = min(len(scale), MAX_RANK)
        return cls(scale, np.zeros((len(scale), rank)), np.ones(rank))

    def apply(self, u: Array) -> Array:
        return self.scale * self._stretch(u, self.stretch)

    def whiten(self, offset: Array) -> Array:
        """Apply the inverse map."""
        return self._stretch(offset / self.scale, 1 / self.stretch)

    def whiten_gradient(self, gradient: Array) -> Array:
        """Apply the transposed map."""
        return self._stretch(gradient * self.scale, self.stretch)

    def whiten_covector(self, covector: Array) -> Array:
        """Apply the transposed inverse map."""
        return self._stretch(covector, 1 / self.stretch) / self.scale

    def _stretch(self, u: Array, factors: Array) -> Array:
        rows = u.reshape(-1, u.shape[-1])
        return u + ((rows @ self.directions * (factors - 1)) @ self.directions.T).reshape(u.shape)


def fit_scale(offsets: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Return the best diagonal map [..., coordinate] for centred draws [..., draw, coordinate].

    It is NaN where the draws or the gradients do not vary.
    """
    scale = ((offsets**2).sum(-2) / (gradients**2).sum(-2)) ** 0.25
    return np.where((scale > 0) & (scale < np.inf), scale, np.nan)


def fit_preconditioner(
    offsets: np.ndarray, gradients: np.ndarray, default_scale: np.ndarray
) -> Preconditioner:
    """Fit to centred draws and centred gradients [draw, coordinate]."""
    scale = fit_scale(offsets, gradients)
    scale = np.where(np.isnan(scale), default_scale, scale)
    size = len(scale)
    is_full_rank = size <= 2 * _MAX_SUBSPACE_DRAWS
    count = min(len(offsets), _MAX_DRAWS if is_full_rank else _MAX_SUBSPACE_DRAWS)
    rows = np.linspace(0, len(offsets) - 1, count).astype(int)
    x, g = offsets[rows] / scale / count**0.5, gradients[rows] * scale / count**0.5
    basis = np.eye(size) if is_full_rank else np.linalg.qr(np.concatenate([x, g]).T)[0]
    x, g = x @ basis, g @ basis
    typical_variance = np.median((x**2).sum(0))
    ridge = _RIDGE + _UNDERDETERMINED_RIDGE * size / count * (3 * size > count)
    regularizer = ridge * typical_variance * np.eye(basis.shape[1])
    root = _raise_to_power(g.T @ g + regularizer, 0.5)
    inverse_root = np.linalg.inv(root)
    covariance = inverse_root @ _raise_to_power(root @ (x.T @ x + regularizer) @ root, 0.5)
    variances, vectors = np.linalg.eigh(covariance @ inverse_root)
    stretch = np.sqrt(np.maximum(variances, _RIDGE))
    kept = np.argsort(-abs(np.log(stretch)))[:MAX_RANK]
    return Preconditioner(scale, basis @ vectors[:, kept], stretch[kept])


def _raise_to_power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, np.finfo(float).eps * values[-1]) ** exponent @ vectors.T
