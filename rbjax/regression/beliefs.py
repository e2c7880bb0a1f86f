"""Closed-form beliefs about β, w′β and a new response, for a normal prior and a known σ."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np

from rbjax.belief.belief import Belief
from rbjax.belief.normal import NormalBelief
from rbjax.belief.region import mask_invalid
from rbjax.errors import AccuracyError, InputError
from rbjax.model.inputs import as_scalar, check_input
from rbjax.numerics.autodiff import attach_implicit_derivative, copy_derivative, stop_gradients
from rbjax.numerics.backend import (
    Array,
    ArrayInput,
    ArrayLike,
    get_epsilon,
    get_float_dtype,
    get_namespace,
    is_tracing,
    pytree_dataclass,
    static_field,
    use_precision,
)
from rbjax.numerics.logspace import exp
from rbjax.numerics.root_finding import find_root_by_differences
from rbjax.regression.conjugate import WhitenedRegression
from rbjax.regression.design import Design, check_positive
from rbjax.regression.estimators import (
    Estimator,
    LeastSquares,
    compute_coefficients,
    prepare_inputs,
)
from rbjax.regression.quadratic import compute_log_survival
from rbjax.status import Status, get_status, merge_statuses

F = TypeVar("F", bound=Callable[..., Any])

_MAX_ERROR = 0.05  # of a log ratio


class _Factorization(NamedTuple):
    design: Design
    whitened: WhitenedRegression
    y: Array  # centred if there is an intercept, and divided by σ
    theta: Array  # the posterior mean of the whitened coefficients, divided by σ


def _query(method: F) -> F:
    """Make a method work eagerly, under transforms, and on a batch of posteriors."""

    @functools.wraps(method)
    def wrapper(self: "Posterior", *args: Any, **kwargs: Any) -> Any:
        if np.ndim(self.error):
            return jax.vmap(lambda single: wrapper(single, *args, **kwargs))(self)
        if not is_tracing() and not self.error <= _MAX_ERROR:
            return jax.jit(lambda single: wrapper(single, *args, **kwargs))(self)
        with use_precision():
            result = method(self, *args, **kwargs)
            is_belief = isinstance(result, Belief)
            return result if is_belief else mask_invalid(self.error <= _MAX_ERROR, result)

    return cast(F, wrapper)


@pytree_dataclass
class Posterior:
    """The evidence about the vector β, which also gives a `Belief` about any linear quantity.

    Attributes:
        error: A bound on the rounding error of a log ratio. Under a transform it is NaN for bad
            input, and all results are NaN if it is above 0.05.
    """

    prior: Estimator
    X: Array
    y: Array
    sigma: Array
    error: Array
    names: tuple[str, ...] | None = static_field()

    @property
    @_query
    def mean(self) -> Array:
        """The posterior mean of β, which is also its MAP."""
        factors = self._get_factorization()
        return self.sigma * factors.whitened.to_beta(factors.theta)

    @property
    @_query
    def covariance(self) -> Array:
        """The posterior covariance of β."""
        whitened = self._get_factorization().whitened
        equations = whitened.equations
        inverse = equations.solve(get_namespace().eye(len(whitened.basis)))
        root = self.sigma * whitened.to_beta(
            get_namespace().concatenate([equations.get_gain_matrix(), inverse])
        )
        return root.T @ root

    @property
    @_query
    def lrse(self) -> Array:
        """The LRSE of β: least squares. A singular design has a whole plane of them, and raises."""
        factors = self._get_factorization()
        return self.sigma * compute_coefficients(LeastSquares(), factors.design, factors.y)

    @_query
    def log_ratio(self, beta: ArrayInput) -> Array:
        """Return log RB at a value of β, or at each row of a stack of them."""
        factors = self._get_factorization()
        fitted, is_valid = self._compute_fitted_means(factors, beta)
        return mask_invalid(is_valid, _compute_log_ratio(factors, fitted))

    def ratio(self, beta: ArrayInput) -> Array:
        return exp(self.log_ratio(beta))

    @_query
    def log_strength(self, beta: ArrayInput) -> Array:
        """Return the log posterior probability of a ratio at most that of `beta`."""
        factors = self._get_factorization()
        fitted, is_valid = self._compute_fitted_means(factors, beta)
        distance = (((factors.y - fitted) @ factors.whitened.design.svd.left) ** 2).sum(-1)
        return mask_invalid(is_valid, _compute_log_tail(factors, distance, posterior=True)[()])

    def strength(self, beta: ArrayInput) -> Array:
        return exp(self.log_strength(beta))

    def plausible_region(self) -> "Ellipsoid":
        """Return the values of β whose ratio is above 1."""
        return Ellipsoid(self, *self._find_plausible_level())

    def credible_region(self, gamma: ArrayLike = 0.95) -> "Ellipsoid":
        """Return the values of β with the greatest ratios and the posterior probability γ."""
        return Ellipsoid(self, *self._find_credible_level(gamma))

    def coefficient(self, which: int | str) -> Belief:
        """Return the belief about one element of β, by its position or by its column's name."""
        p = self.X.shape[-1]
        index = self.names.index(which) if self.names and which in self.names else which
        if not isinstance(index, int | np.integer) or not -p <= index < p:
            suffix = f", or one of {list(self.names)}" if self.names else ""
            raise InputError(f"{which!r} is not a column of X: give 0 to {p - 1}{suffix}.")
        name = self.names[index] if self.names else f"β[{index % p}]"
        return self._build_scalar_belief(1.0 * (np.arange(p) == index % p), False, name)

    def combination(self, w: ArrayInput) -> Belief:
        """Return the belief about w′β."""
        return self._build_scalar_belief(w, False, "w′β")

    def response(self, w: ArrayInput) -> Belief:
        """Return the belief about a new response whose predictors are w."""
        return self._build_scalar_belief(w, True, "a new response")

    @_query
    def _build_scalar_belief(self, w: ArrayInput, response: bool, name: str) -> Belief:
        xp, factors = get_namespace(), self._get_factorization()
        functional = factors.whitened.build_functional(w, response)
        mean = self.sigma * (functional.weights @ factors.y)
        sd = self.sigma * xp.sqrt(functional.variance)
        prior = xp.zeros_like(mean), self.sigma * xp.sqrt(functional.prior_variance)
        reliable = functional.is_valid & (self.error <= _MAX_ERROR)
        error, *moments = mask_invalid(
            reliable, (self.error, *prior, mean, sd, functional.explained)
        )
        error, *moments = (xp.asarray(x, float)[()] for x in (error, *moments))
        double = get_float_dtype() is np.float64
        status = merge_statuses(
            get_status(functional.is_valid, Status.INVALID_INPUT),
            get_status(reliable, Status.ROUNDING),
        )
        return NormalBelief(error, status, "closed form", name, double, *moments)

    @_query
    def _find_plausible_level(self) -> tuple[Array, ...]:
        factors = self._get_factorization()
        return get_namespace().zeros(())[()], *_compute_contents(
            factors, 2 * _compute_max_log_ratio(factors)
        )

    @_query
    def _find_credible_level(self, gamma: ArrayLike) -> tuple[Array, ...]:
        xp, factors, gamma = get_namespace(), self._get_factorization(), as_scalar(gamma, "gamma")
        message = f"gamma is a probability and must lie strictly between 0 and 1, not {gamma}."
        is_valid = check_input((gamma > 0) & (gamma < 1), message)

        def compute_residual(log_distance: Array) -> Array:
            return xp.log1p(-gamma) - _compute_log_tail(
                factors, xp.exp(log_distance), posterior=True
            )

        means, variances = _get_distance_moments(factors, posterior=True)
        is_valid &= check_input(
            (variances > 0).any(), "X is all zeros, so every β has the same ratio."
        )
        centre = xp.log((means**2 + variances).sum())
        root = find_root_by_differences(
            compute_residual, centre + np.log(get_epsilon()), centre + 5
        )
        distance = xp.exp(attach_implicit_derivative(compute_residual, root))
        log_level = _compute_max_log_ratio(factors) - distance / 2
        return mask_invalid(is_valid, (log_level, *_compute_contents(factors, distance)))

    def _compute_fitted_means(
        self, factors: _Factorization, beta: ArrayInput
    ) -> tuple[Array, Array]:
        beta, is_valid = factors.design.check_coefficients(beta, "beta")
        return (beta * factors.design.scales / self.sigma) @ factors.design.Z.T, is_valid

    def _get_factorization(self) -> _Factorization:
        # Caching tracers would leak them.
        if is_tracing():
            return _factorize(self.prior, self.X, self.y, self.sigma)
        return self._factorization

    @functools.cached_property
    def _factorization(self) -> _Factorization:
        return _factorize(self.prior, self.X, self.y, self.sigma)

    def __repr__(self) -> str:
        rows, columns = np.shape(self.X)[-2:]
        return f"Posterior of {columns} coefficients from {rows} rows, under {self.prior}"


@pytree_dataclass
class Ellipsoid:
    """The values of β whose log ratio is above a level. It is a cylinder if X is singular."""

    posterior: Posterior
    log_level: Array
    posterior_content: Array
    prior_content: Array

    def contains(self, beta: ArrayInput) -> Array:
        return (self.posterior.log_ratio(beta).T > self.log_level.T).T

    def __contains__(self, beta: Array) -> bool:
        return bool(self.contains(beta))


def posterior(prior: Estimator, X: ArrayInput, y: ArrayInput, sigma: ArrayLike) -> Posterior:
    """Return the posterior of β, for errors of sd `sigma` and a normal prior of mean zero.

    Args:
        prior: The estimator that is the posterior mean: `Ridge(sigma**2 / tau**2)` for
            β ~ N(0, τ²I), a `GeneralizedRidge` or a `GPrior`. Its intercept has a flat prior.

    Raises:
        InputError: An argument is invalid.
        AccuracyError: The rounding error of a log ratio could exceed 0.05.
    """
    with use_precision():
        xp, columns = get_namespace(), getattr(X, "columns", None)
        prior, design = prepare_inputs(prior, X, single=True)
        y, is_y_valid = design.check_responses(y, single=True)
        sigma, is_valid = check_positive(sigma, "sigma")
        factors = _factorize(prior, design.X, y, sigma, design)
        size = 4 + xp.linalg.norm(y / sigma)
        # The constant allows for JAX's series for a normal tail.
        error = stop_gradients(1e-8 + 8 * get_epsilon() * _bound_condition_number(factors) * size)
        if not is_tracing() and not error <= _MAX_ERROR:
            raise AccuracyError(
                f"Rounding could move the log ratio by {error:.1g}, as sigma is tiny relative to y "
                "or the columns of X are nearly dependent. Centre y, or drop columns."
            )
        error = mask_invalid(is_valid & is_y_valid & factors.whitened.design.is_valid, error)
        names = None if columns is None else tuple(map(str, columns))
        result = Posterior(prior, design.X, y, sigma, error, names)
        if not is_tracing():
            vars(result)["_factorization"] = factors
        return result


def _factorize(
    prior: Any, X: Array, y: Array, sigma: Array, design: Design | None = None
) -> _Factorization:
    if design is None:
        prior, design = prepare_inputs(prior, X)
    whitened = WhitenedRegression.from_prior(prior, design)
    y = design.center_responses(design.check_responses(y)[0]) / as_scalar(sigma, "sigma")
    return _Factorization(design, whitened, y, whitened.equations.fit(y))


def _bound_condition_number(factors: _Factorization) -> Array:
    """Return the smaller condition number of the design and of the penalised equations."""
    xp = get_namespace()
    design_values = factors.design.equilibrated_svd[0].values
    penalized_values = factors.whitened.design.svd.values
    smallest = xp.where(design_values > 0, design_values, 1.0).min()
    return xp.minimum(
        xp.maximum(design_values[0], 1) / smallest,
        xp.hypot(penalized_values[0], 1) / xp.hypot(penalized_values[-1], 1),
    )


def _compute_log_ratio(factors: _Factorization, fitted: Array) -> Array:
    """Return log(likelihood / marginal likelihood), without subtracting two residual sums."""
    xp, design = get_namespace(), factors.whitened.design
    W, log_determinant = design.Z, xp.log1p(design.svd.values**2).sum()
    if is_tracing():
        gram = W.T @ W if len(W) > W.shape[1] else W @ W.T
        log_determinant = copy_derivative(
            stop_gradients(log_determinant), xp.linalg.slogdet(gram + xp.eye(len(gram)))[1]
        )
    centre = W @ factors.theta
    reduction = ((fitted - centre) * (2 * factors.y - centre - fitted)).sum(-1)
    return (reduction + factors.theta @ factors.theta + log_determinant) / 2


def _compute_max_log_ratio(factors: _Factorization) -> Array:
    left = factors.whitened.design.svd.left
    return _compute_log_ratio(factors, left @ (factors.y @ left))


def _get_distance_moments(factors: _Factorization, posterior: bool) -> tuple[Array, Array]:
    """Return the means and variances of the normals whose squares sum to ‖X(β - b)‖² / σ²."""
    left, values, _ = factors.whitened.design.svd
    shrinkage = 1 / (1 + values**2) if posterior else 1.0
    return factors.y @ left * shrinkage, values**2 * shrinkage


def _compute_log_tail(factors: _Factorization, distance: Array, posterior: bool) -> Array:
    return compute_log_survival(*_get_distance_moments(factors, posterior), distance)


def _compute_contents(factors: _Factorization, distance: Array) -> list[Array]:
    return [
        -get_namespace().expm1(_compute_log_tail(factors, distance, is_posterior))
        for is_posterior in (True, False)
    ]
