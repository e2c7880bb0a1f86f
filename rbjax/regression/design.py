"""The predictors: checked, centred, scaled and factored."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import lapack

from rbjax.compiler.tracing_state import get_trace_state
from rbjax.errors import AccuracyError, InputError
from rbjax.model.inputs import as_array, as_scalar, check_input
from rbjax.numerics.autodiff import copy_derivative, stop_gradients
from rbjax.numerics.backend import Array, get_epsilon, get_float_dtype, get_namespace, is_tracing

# The least ratio of the smallest to the largest value at which each faster algorithm is accurate.
_MIN_EIGENVALUE_RATIO = 1e-3
_MIN_SINGULAR_VALUE_RATIO = 1e-4


class ThinSvd(NamedTuple):
    """left @ diag(values) @ right.T, with zeros for the components below the rank tolerance."""

    left: Array
    values: Array
    right: Array

    @property
    def is_rank_deficient(self) -> Array:
        """Whether the columns are dependent."""
        return (self.values > 0).sum() < len(self.right)

    def mask_components(self, is_kept: Array) -> "ThinSvd":
        return ThinSvd(*(get_namespace().where(is_kept, part, 0.0) for part in self))

    def project_to_null_space(self, rows: Array) -> Array:
        """Return the projection of `rows` [..., column] onto the null space."""
        return get_namespace().where(
            self.is_rank_deficient, rows - rows @ self.right @ self.right.T, 0.0
        )


def _cache_outside_transforms(compute: Callable[["Design"], Any]) -> Any:
    """Return a cached property that omits tracers of an inner transform, which would leak."""

    def get_value(design: "Design") -> Any:
        if compute in design.cache:
            return design.cache[compute]
        value = compute(design)
        if get_trace_state() == design.trace:
            design.cache[compute] = value
        return value

    return property(get_value, doc=compute.__doc__)


@dataclasses.dataclass(frozen=True, eq=False)
class Design:
    """X, and the matrix Z = (X - centres) / scales on which estimators work."""

    X: Array
    Z: Array
    centres: Array
    scales: Array
    intercept: bool
    is_valid: Array
    trace: Any = dataclasses.field(default_factory=get_trace_state)
    cache: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_matrix(cls, X: Any, intercept: bool = False, scale: bool = False) -> "Design":
        xp = get_namespace()
        X, is_valid = check_finite(X, "X")
        X = X[:, None] if X.ndim == 1 else X
        if X.ndim != 2 or not X.size:
            raise InputError(
                f"X must have a row for each observation and a column for each predictor, but its "
                f"shape is {X.shape}."
            )
        X = Z = xp.asarray(X)
        centres, scales = xp.zeros(X.shape[1]), xp.ones(X.shape[1])
        if intercept:
            Z, centres = center_rows(X.T).T, X.mean(0)
            # Scaling would amplify the rounding error of a constant column into a predictor.
            Z = xp.where(
                xp.abs(Z).max(0) <= 4 * get_epsilon() * abs(centres), Z - stop_gradients(Z), Z
            )
        if scale:
            scales = compute_column_norms(Z / len(Z) ** 0.5)
            Z = Z / scales
        return cls(X, Z, centres, scales, intercept, is_valid)

    def check_responses(self, y: Any, single: bool = False) -> tuple[Array, Array]:
        """Return `y` as [..., observation], and whether it and the design are finite."""
        y, is_valid = check_finite(y, "y")
        n = len(self.Z)
        y = y[:, 0] if y.shape == (n, 1) else y
        if y.shape[-1:] != (n,) or not y.size or (single and y.ndim > 1):
            suffix = "" if single else ", or be a stack of such rows"
            raise InputError(
                f"y must have one value for each of the {n} rows of X{suffix}, but its shape is "
                f"{y.shape}."
            )
        return get_namespace().asarray(y), is_valid & self.is_valid

    def check_coefficients(
        self, value: Any, name: str, single: bool = False
    ) -> tuple[Array, Array]:
        """Return `value` as [..., predictor], and whether it is finite."""
        return check_predictor_vector(value, name, self.Z.shape[1], single)

    def center_responses(self, y: Array) -> Array:
        """Return `y` minus its mean if there is an intercept, and otherwise `y`."""
        return center_rows(y) if self.intercept else y

    def compute_equilibrated_svd(self, kappa: Array | None) -> tuple[ThinSvd, Array]:
        """Return the SVD of [Z; diag √κ] scaled to unit columns, and the column norms.

        The numerical rank is then independent of the columns' units. It has no derivative.
        """
        xp, matrix = get_namespace(), stop_gradients(self.Z)
        if kappa is not None:
            matrix = xp.concatenate([matrix, xp.diag(xp.sqrt(stop_gradients(kappa)))])
        norms = compute_column_norms(matrix)
        numpy_svd = functools.partial(np.linalg.svd, full_matrices=False)
        left, values, right = (_compute_svd if is_tracing() else numpy_svd)(matrix / norms)
        offsets = xp.abs(right) @ stop_gradients(self._offsets / norms)
        is_kept = values > self._rank_tolerance * values[0] + 4 * get_epsilon() * offsets
        return ThinSvd(left[: len(self.Z)], values, right.T).mask_components(is_kept), norms

    @_cache_outside_transforms
    def equilibrated_svd(self) -> tuple[ThinSvd, Array]:
        return self.compute_equilibrated_svd(None)

    @_cache_outside_transforms
    def svd(self) -> ThinSvd:
        """The SVD of Z. Its derivative is NaN where the values are tied or zero."""
        xp = get_namespace()
        if not is_tracing():
            if (result := _compute_gram_svd(self.Z, float(self._offsets.max()))) is not None:
                return result
            left, values, right = np.linalg.svd(self.Z, full_matrices=False)
            if (
                values[-1]
                > _MIN_SINGULAR_VALUE_RATIO * values[0] + get_epsilon() ** 0.5 * self._offsets.max()
            ):
                return ThinSvd(left, values, right.T)
        result = _compute_sorted_svd(self.Z) if is_tracing() else _compute_jacobi_svd(self.Z)
        all_values, rank = result.values, (self.equilibrated_svd[0].values > 0).sum()
        result = result.mask_components(np.arange(len(all_values)) < rank)
        if not is_tracing():
            return result
        is_separated = (
            result.values - xp.append(result.values[1:], 0.0) > get_epsilon() ** 0.5 * all_values
        )
        tangent_scale = xp.where(is_separated.all(), 1.0, np.nan)
        return jax.tree.map(lambda part: copy_derivative(part, tangent_scale * part), result)

    @property
    def _offsets(self) -> Array:
        """The norms that centring subtracted from the columns, whose rounding error remains."""
        return abs(self.centres / self.scales) * len(self.Z) ** 0.5

    @property
    def _rank_tolerance(self) -> float:
        return 2 * get_epsilon() * sum(self.Z.shape) ** 0.5


def _compute_gram_svd(matrix: Array, offset: float) -> ThinSvd | None:
    """Return the SVD from the eigenvalues of the Gram matrix, or None if ill-conditioned."""
    if len(matrix) <= matrix.shape[1] or not np.isfinite(gram := matrix.T @ matrix).all():
        return None
    squares, right = np.linalg.eigh(gram)
    if not squares[0] > _MIN_EIGENVALUE_RATIO * squares[-1] + get_epsilon() * offset**2 + 1e-200:
        return None
    values, right = np.sqrt(squares[::-1]), right[:, ::-1].copy()
    return ThinSvd(matrix @ (right / values), values, right)


def _compute_jacobi_svd(matrix: Array) -> ThinSvd:
    """Return the SVD by preconditioned Jacobi, which is accurate for badly scaled columns."""
    is_wide = len(matrix) < matrix.shape[1]
    values, left, right, work, _, status = lapack.dgejsv(matrix.T if is_wide else matrix, joba=2)
    if status:
        raise AccuracyError("The SVD of X did not converge. Try scale=True.")
    values = values * (work[0] / work[1])
    return ThinSvd(right, values, left) if is_wide else ThinSvd(left, values, right)


def _compute_sorted_svd(matrix: Array) -> ThinSvd:
    """Return the SVD by QR iteration on columns sorted by size, which is nearly as accurate."""
    order = jnp.argsort(-jnp.abs(matrix).max(0))
    left, values, right = _compute_svd(matrix[:, order], ("cpu", "cuda", "rocm"))
    return ThinSvd(left, values, right.T[jnp.argsort(order)])


def _compute_svd(
    matrix: Array, qr_platforms: tuple[str, ...] = ("cuda", "rocm")
) -> tuple[Array, Array, Array]:
    """Return the thin SVD (U, s, V′), by QR iteration on `qr_platforms`, else by JAX's default.

    The default on GPUs is a Jacobi method that stops at a tolerance relative to the norm of
    `matrix`, so its small singular values can have no correct digits.
    """
    svd = functools.partial(jax.lax.linalg.svd, full_matrices=False)
    qr_svd = functools.partial(svd, algorithm=jax.lax.linalg.SvdAlgorithm.QR)
    return jax.lax.platform_dependent(matrix, default=svd, **dict.fromkeys(qr_platforms, qr_svd))


def center_rows(rows: Array) -> Array:
    # The second pass removes the rounding of a large mean.
    rows = rows - rows.mean(-1, keepdims=True)
    return rows - rows.mean(-1, keepdims=True)


def compute_column_norms(matrix: Array) -> Array:
    """Return Euclidean norms [column] without overflow, and 1 for a column of zeros."""
    xp = get_namespace()
    max_magnitudes = stop_gradients(xp.abs(matrix).max(0))
    scales = xp.where(max_magnitudes > 0, max_magnitudes, 1.0)
    return scales * xp.sqrt(xp.where(max_magnitudes > 0, ((matrix / scales) ** 2).sum(0), 1.0))


def as_floats(value: Any, name: str) -> Array:
    """Return a float copy, so that a result never shares memory with an argument."""
    array = as_array(value, name)
    return array.astype(get_float_dtype() if is_tracing() else float)


def check_finite(value: Any, name: str) -> tuple[Array, Array]:
    array = as_floats(value, name)
    message = f"{name} holds NaN or infinite values. Drop or fill in the missing ones."
    return array, check_input((array > -np.inf) & (array < np.inf), message)


def check_positive(value: Any, name: str) -> tuple[Array, Array]:
    value = as_scalar(value, name)
    is_positive = (value > 0) & (value < np.inf)
    return value, check_input(is_positive, f"{name} must be positive and finite, not {value}.")


def check_predictor_vector(
    value: Any, name: str, p: int, single: bool = False
) -> tuple[Array, Array]:
    value, is_valid = check_finite(value, name)
    value = value.reshape(p) if value.shape == (p, 1) or (p == 1 and not value.ndim) else value
    if value.shape[-1:] != (p,) or not value.size or (single and value.ndim > 1):
        raise InputError(
            f"{name} must have one value for each of the {p} columns of X, but its shape is "
            f"{value.shape}."
        )
    return get_namespace().asarray(value), is_valid
