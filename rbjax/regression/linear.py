"""The normal equations (Z′Z + K) x = b, solved through an SVD without forming Z′Z.

Derivatives come from the equations, not from the SVD, so they hold for orthogonal and singular
designs too. Vectors are rows, and may be stacked.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from rbjax.numerics.autodiff import attach_implicit_derivative, copy_derivative, stop_gradients
from rbjax.numerics.backend import Array, get_epsilon, get_namespace, is_tracing
from rbjax.regression.design import Design, ThinSvd


@dataclasses.dataclass(frozen=True, eq=False)
class NormalEquations:
    """Factored normal equations. Where they are singular, results hold for what is estimable."""

    Z: Array
    kappa: Array | float
    left: Array  # [observation, direction]
    right: Array  # [predictor, direction], scaled so that left @ right.T = Z (Z′Z + K)⁻¹
    apply_inverse: Callable[[Array], Array]
    apply_shrinkage: Callable[[Array], Array]  # β to (Z′Z + K)⁻¹Kβ
    is_singular: Array
    equilibrated_svd: Callable[[], tuple[ThinSvd, Array]]

    def fit(self, y: Array) -> Array:
        """Return (Z′Z + K)⁻¹Z′y."""
        return self._attach_derivative(y @ self.left @ self.right.T, lambda: y @ self.Z)

    def get_gain_matrix(self) -> Array:
        """Return Z (Z′Z + K)⁻¹, [observation, predictor]."""
        return self._attach_derivative(self.left @ self.right.T, lambda: self.Z)

    def solve(self, b: Array) -> Array:
        return self._attach_derivative(self.apply_inverse(b), lambda: b)

    def get_response_weights(self, w: Array) -> Array:
        """Return Z (Z′Z + K)⁻¹w, [observation], whose product with y is w′ times the fit."""
        weights = w @ self.right @ self.left.T
        return copy_derivative(weights, self.solve(w) @ self.Z.T) if is_tracing() else weights

    def get_shrinkage_bias(self, beta: Array) -> Array:
        """Return (Z′Z + K)⁻¹Kβ, which is β minus the fit to Zβ."""
        return self._attach_derivative(self.apply_shrinkage(beta), lambda: self.kappa * beta)

    def get_null_space_matrix(self) -> Array:
        """Return [predictor, predictor]: a matrix that spans the null space of Z′Z + K."""
        xp = get_namespace()
        svd, norms = self.equilibrated_svd()
        null = svd.project_to_null_space(xp.eye(len(norms)))
        return xp.where(self.is_singular & (xp.abs(null) > 1e3 * get_epsilon()), null, 0.0) / (
            norms[:, None] * norms
        )

    def _attach_derivative(self, x: Array, get_right_side: Callable[[], Array]) -> Array:
        def compute_residual(x: Array) -> Array:
            Z = self.Z
            fitted = x @ (Z.T @ Z) if len(Z) > Z.shape[1] else x @ Z.T @ Z
            return fitted + self.kappa * x - get_right_side()

        return attach_implicit_derivative(compute_residual, x, self.apply_inverse)


def compute_shrinkage_factors(squares: Array | float, kappa: Array | float) -> Array:
    """Return κ / (λ + κ), with its limits at κ = 0 and κ = ∞."""
    xp = get_namespace()
    bounded = xp.where(kappa < np.inf, kappa, 1.0)
    return xp.where(kappa < np.inf, bounded * invert_positive(squares + bounded), 1.0)


def invert_positive(x: Array | float) -> Array:
    """Return 1 / x, and 0 for 0."""
    xp = get_namespace()
    return xp.where(x > 0, 1 / xp.where(x > 0, x, 1.0), 0.0)


def build_ridge_equations(design: Design, kappa: Array | float) -> NormalEquations:
    """Factor the equations for K = κI, from one SVD for all κ and with no p by p matrix."""
    svd, k = stop_gradients((design.svd, kappa))
    left, values, right = svd
    inverses = invert_positive(values**2 + k)

    def apply_inverse(b: Array) -> Array:
        return (b @ right * inverses) @ right.T + svd.project_to_null_space(b) * invert_positive(k)

    def apply_shrinkage(beta: Array) -> Array:
        row_space_part = (beta @ right * compute_shrinkage_factors(values**2, k)) @ right.T
        return row_space_part + svd.project_to_null_space(beta) * (k > 0)

    is_singular = svd.is_rank_deficient & (k == 0)
    scaled = right * (values * inverses)
    operators = left, scaled, apply_inverse, apply_shrinkage
    return NormalEquations(
        design.Z, kappa, *operators, is_singular, lambda: design.equilibrated_svd
    )


def build_diagonal_equations(design: Design, kappa: Array | None = None) -> NormalEquations:
    """Factor the equations for K = diag(κ), or for least squares if `kappa` is None."""
    svd, norms = (
        design.equilibrated_svd if kappa is None else design.compute_equilibrated_svd(kappa)
    )
    penalty = 0.0 if kappa is None else kappa
    root = svd.right * invert_positive(svd.values) / norms[:, None]

    def apply_inverse(b: Array) -> Array:
        return b @ root @ root.T

    def apply_shrinkage(beta: Array) -> Array:
        return apply_inverse(penalty * beta)

    is_singular = svd.is_rank_deficient
    operators = svd.left, root, apply_inverse, apply_shrinkage
    return NormalEquations(design.Z, penalty, *operators, is_singular, lambda: (svd, norms))
