"""Estimators of β in y = Xβ + e, and their fits."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import jax
import numpy as np

from rbjax.belief.region import mask_invalid
from rbjax.errors import AccuracyError, InputError
from rbjax.model.inputs import check_input
from rbjax.numerics.backend import (
    TRUE,
    Array,
    ArrayInput,
    ArrayLike,
    get_namespace,
    is_tracing,
    pytree_dataclass,
    static_field,
    use_precision,
)
from rbjax.regression import sparse
from rbjax.regression.design import Design, as_floats, check_positive, check_predictor_vector
from rbjax.regression.linear import (
    NormalEquations,
    build_diagonal_equations,
    build_ridge_equations,
    compute_shrinkage_factors,
)

T = TypeVar("T")

_SINGULAR_MESSAGE = (
    "The columns of X are linearly dependent (more columns than rows, a repeated column, or a "
    "constant one beside the intercept), so this estimate is not unique. Drop columns, or "
    "penalise them all with a positive kappa."
)


@pytree_dataclass
class Estimator:
    """A rule from y to an estimate of β. Estimates are always in the units of X as given.

    Attributes:
        intercept: Centre X and y first, and fit an intercept with no penalty.
        scale: Give each column a mean square of 1 (after any centring) before the penalty applies.
    """

    intercept: bool = static_field(default=False, kw_only=True)
    scale: bool = static_field(default=False, kw_only=True)

    # The field that may hold a list of settings, and the dimensions of one setting.
    _hyperparameter: ClassVar[str | None] = None
    _hyperparameter_ndim: ClassVar[int] = 0

    def __repr__(self) -> str:
        fields = sorted(dataclasses.fields(self), key=lambda field: field.kw_only is True)
        items = [(field, getattr(self, field.name)) for field in fields]
        arguments = [
            f"{field.name}={value}" for field, value in items if value is not field.default
        ]
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _validate(self, design: Design) -> tuple[Self, Array]:
        """Return a copy with its hyperparameters as arrays, and whether they are valid."""
        if self._hyperparameter is None:
            return self, TRUE
        value = as_floats(getattr(self, self._hyperparameter), self._hyperparameter)
        if value.ndim > self._hyperparameter_ndim + 1 or not value.size:
            raise InputError(
                f"{self._hyperparameter} must be one setting or a list of them, but its shape is "
                f"{value.shape}."
            )
        is_valid = check_input(value >= 0, f"{self._hyperparameter} must not be negative or NaN.")
        return self._with_setting(get_namespace().asarray(value)), is_valid

    def _with_setting(self, value: Array) -> Self:
        changes: dict[str, Any] = {str(self._hyperparameter): value}
        return dataclasses.replace(self, **changes)

    @property
    def _value(self) -> Array:
        """The hyperparameter, which `_validate` has converted to an array."""
        return getattr(self, str(self._hyperparameter))

    @property
    def _settings(self) -> Array | None:
        """The list of settings, if it holds one."""
        value = self._value if self._hyperparameter else None
        return value if value is not None and value.ndim > self._hyperparameter_ndim else None

    def _map_settings(self, function: Callable[[Self], T]) -> T:
        """Apply `function` to the estimator at each setting, and stack the results."""
        if self._settings is None:
            return function(self)
        if is_tracing():
            return jax.vmap(lambda value: function(self._with_setting(value)))(self._settings)
        results = [function(self._with_setting(value)) for value in self._settings]
        return jax.tree.map(lambda *parts: np.stack(parts), *results)

    def _solve(self, design: Design, y: Array) -> Array:
        """Return [response, predictor]: the coefficients of Z."""
        raise NotImplementedError

    def _solve_all_settings(self, design: Design, y: Array) -> Array:
        """As `_solve`, with a leading axis if there is a list of settings."""
        return self._map_settings(lambda single: single._solve(design, y))


@pytree_dataclass
class LinearEstimator(Estimator):
    """A fixed fraction of the solution of some normal equations."""

    def _build_equations(self, design: Design) -> NormalEquations:
        raise NotImplementedError

    def _get_shrinkage(self) -> tuple[Array | float, Array | float]:
        """Return the fraction and its complement."""
        return 1.0, 0.0

    def _solve(self, design: Design, y: Array) -> Array:
        equations, fraction = self._build_equations(design), self._get_shrinkage()[0]
        is_valid = check_input(~equations.is_singular | (fraction == 0), _SINGULAR_MESSAGE)
        return mask_invalid(is_valid, fraction * equations.fit(y))


@pytree_dataclass
class LeastSquares(LinearEstimator):
    """b = (X′X)⁻¹X′y, which is also the LRSE of β under any prior."""

    def _build_equations(self, design: Design) -> NormalEquations:
        return build_diagonal_equations(design)


@pytree_dataclass
class GPrior(LinearEstimator):
    """g b / (1 + g): the posterior mean under β ~ N(0, gσ²(X′X)⁻¹)."""

    g: ArrayInput
    _hyperparameter: ClassVar[str] = "g"

    def _build_equations(self, design: Design) -> NormalEquations:
        return build_diagonal_equations(design)

    def _get_shrinkage(self) -> tuple[Array | float, Array | float]:
        return compute_shrinkage_factors(1.0, self._value), 1 / (1 + self._value)


@pytree_dataclass
class Ridge(LinearEstimator):
    """Minimises ‖y - Xβ‖² + κ‖β‖²: the posterior mean under β ~ N(0, τ²I), with κ = σ²/τ²."""

    kappa: ArrayInput
    _hyperparameter: ClassVar[str] = "kappa"

    def _build_equations(self, design: Design) -> NormalEquations:
        return build_ridge_equations(design, self._value)


@pytree_dataclass
class GeneralizedRidge(LinearEstimator):
    """Minimises ‖y - Xβ‖² + Σ κⱼβⱼ²: the posterior mean under βⱼ ~ N(0, σ²/κⱼ)."""

    kappa: ArrayInput
    _hyperparameter: ClassVar[str] = "kappa"
    _hyperparameter_ndim: ClassVar[int] = 1

    def _validate(self, design: Design) -> tuple[Self, Array]:
        kappa, is_finite = design.check_coefficients(self.kappa, "kappa")
        checked, is_valid = Estimator._validate(self._with_setting(kappa), design)
        return checked, is_valid & is_finite

    def _build_equations(self, design: Design) -> NormalEquations:
        return build_diagonal_equations(design, self._value)


@pytree_dataclass
class Lasso(Estimator):
    """Minimises ‖y - Xβ‖² + κ‖β‖₁: the posterior mode under a Laplace prior of scale 2σ²/κ."""

    kappa: ArrayInput
    _hyperparameter: ClassVar[str] = "kappa"

    def _validate(self, design: Design) -> tuple[Self, Array]:
        checked, is_valid = super()._validate(design)
        return checked, is_valid & check_input(checked._value < np.inf, "kappa must be finite.")

    def _solve(self, design: Design, y: Array) -> Array:
        xp = get_namespace()
        is_valid: Array = TRUE
        if is_tracing() or not self._value.all():
            is_valid = check_input(
                (self._value > 0) | ~design.equilibrated_svd[0].is_rank_deficient, _SINGULAR_MESSAGE
            )
        coefficients = _require_convergence(*sparse.solve_lasso(design.Z, y, self._value / 2))
        return mask_invalid(is_valid, coefficients).reshape(*xp.shape(self._value), len(y), -1)

    def _solve_all_settings(self, design: Design, y: Array) -> Array:
        # Batching the settings with the responses saves an eager call most of its iterations.
        if is_tracing():
            return Estimator._solve_all_settings(self, design, y)
        return self._solve(design, y)


@pytree_dataclass
class DoublePareto(Estimator):
    """The posterior mode under the density (1 + |βⱼ|/(aξ))^-(a+1) / (2ξ), for errors of sd σ.

    It minimises ‖y - Xβ‖² + 2σ²(a + 1) Σ log(1 + |βⱼ|/(aξ)). That is not convex, so the result is
    the best of the modes reached from `starts` points on the lasso's path, from 0 to nearly b.
    """

    a: ArrayLike
    xi: ArrayInput
    sigma: ArrayLike
    starts: int = static_field(default=8, kw_only=True)
    _hyperparameter: ClassVar[str] = "xi"

    def _validate(self, design: Design) -> tuple[Self, Array]:
        if not isinstance(self.starts, int | np.integer) or self.starts < 1:
            raise InputError(f"starts must be a positive integer, not {self.starts!r}.")
        checked, is_valid = super()._validate(design)
        is_valid &= check_input(
            (checked._value > 0) & (checked._value < np.inf), "xi must be positive and finite."
        )
        a, is_a_valid = check_positive(self.a, "a")
        sigma, is_sigma_valid = check_positive(self.sigma, "sigma")
        return dataclasses.replace(
            checked, a=a, sigma=sigma
        ), is_valid & is_a_valid & is_sigma_valid

    def _solve(self, design: Design, y: Array) -> Array:
        a, sigma = as_floats(self.a, "a"), as_floats(self.sigma, "sigma")
        penalty_scale = a * self._value
        weight = sigma**2 * (a + 1) / penalty_scale
        return _require_convergence(
            *sparse.solve_double_pareto(design.Z, y, weight, penalty_scale, self.starts)
        )


def _require_convergence(coefficients: Array, is_converged: Array) -> Array:
    if not is_tracing() and not is_converged.all():
        raise AccuracyError(
            "The search for the mode did not converge, as the columns of X are too nearly "
            "dependent. Use intercept=True, drop columns or strengthen the penalty."
        )
    return get_namespace().where(is_converged[:, None], coefficients, np.nan)


@pytree_dataclass
class Fit:
    """An estimate, in the units of X as given.

    Attributes:
        coefficients: [setting, response, predictor], without the axes that were not asked for.
        intercept: Zero unless the estimator has one.
    """

    coefficients: Array
    intercept: Array

    def predict(self, X: ArrayInput) -> Array:
        """Return the fitted mean at each row of X, along the last axis, or at a single row."""
        with use_precision():
            xp, p = get_namespace(), self.coefficients.shape[-1]
            X = as_floats(X, "X")
            X = X[:, None] if p == 1 and X.ndim == 1 else X
            rows, is_valid = check_predictor_vector(X, "Each new row", p)
            means = xp.tensordot(xp.asarray(self.coefficients), rows, (-1, -1))
            intercept = xp.asarray(self.intercept)[(..., *[None] * (rows.ndim - 1))]
            return mask_invalid(is_valid, means + intercept)


def prepare_inputs(estimator: Any, X: Any, single: bool = False) -> tuple[Any, Design]:
    """Return the validated estimator, and the design that it fits."""
    if not isinstance(estimator, Estimator):
        raise InputError(
            f"The first argument must be an estimator, such as Ridge(1.0), not {estimator!r}."
        )
    design = Design.from_matrix(X, estimator.intercept, estimator.scale)
    estimator, is_valid = estimator._validate(design)
    if single and estimator._settings is not None:
        raise InputError(
            f"Give one setting of {estimator._hyperparameter} here, not a list of them."
        )
    return estimator, dataclasses.replace(design, is_valid=design.is_valid & is_valid)


def compute_coefficients(estimator: Estimator, design: Design, y: Array) -> Array:
    """Return the coefficients of X, for any list of settings and any stack of responses."""
    rows = design.center_responses(y).reshape(-1, y.shape[-1])
    coefficients = estimator._solve_all_settings(design, rows)
    return coefficients.reshape(*coefficients.shape[:-2], *y.shape[:-1], -1) / design.scales


def fit(estimator: Estimator, X: ArrayInput, y: ArrayInput) -> Fit:
    """Return the estimate from a response, or from each row of a stack of responses.

    Raises:
        InputError: An argument is invalid, or X is singular and nothing is penalised.
    """
    with use_precision():
        estimator, design = prepare_inputs(estimator, X)
        y, is_valid = design.check_responses(y)
        coefficients = compute_coefficients(estimator, design, y)
        intercept = design.intercept * y.mean(-1) - coefficients @ design.centres
        return mask_invalid(is_valid, Fit(coefficients, intercept))
