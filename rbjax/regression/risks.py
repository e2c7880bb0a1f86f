"""Frequentist bias, covariance and risk under quadratic loss."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rbjax.belief.region import mask_invalid
from rbjax.compiler.tracing_state import evaluate_eagerly
from rbjax.errors import InputError
from rbjax.model.inputs import check_input
from rbjax.numerics.autodiff import attach_jvp_rule, stop_gradients
from rbjax.numerics.backend import (
    Array,
    ArrayInput,
    ArrayLike,
    get_epsilon,
    get_namespace,
    is_tracing,
    use_precision,
)
from rbjax.numerics.batching import map_in_batches
from rbjax.regression.conjugate import LRSE, WhitenedRegression
from rbjax.regression.design import Design, check_finite, check_positive
from rbjax.regression.estimators import (
    Estimator,
    LinearEstimator,
    Ridge,
    compute_coefficients,
    prepare_inputs,
)
from rbjax.regression.linear import compute_shrinkage_factors, invert_positive
from rbjax.replicates import as_count, as_key, derive_keys

_MAX_DRAW_COUNT = 1 << 21  # normal draws in memory at once


@jax.tree_util.register_pytree_node_class
class Risk:
    """The error of an estimator of β over repeated responses.

    A list of settings adds a first axis to every result, and a stack of β adds its own after that.
    An exact covariance is the same for every β, and has no axes for them.

    Attributes:
        mse: The risk: the mean of ‖estimate - β‖², or of the weighted loss.
        stderr: The Monte Carlo standard error of `mse`: one zero if it is exact.
    """

    def __init__(self, mse: Array, stderr: Array, moments: Callable[[], tuple]) -> None:
        # For many settings and β the moments cost far more than the risk, so they are lazy.
        self.mse, self.stderr, self._moments = mse, stderr, functools.cache(moments)

    @property
    def bias(self) -> Array:
        """The mean of the estimate minus β."""
        return self._moments()[0]

    @property
    def covariance(self) -> Array:
        """The estimate's covariance: ±inf for coefficients that the design does not identify."""
        return self._moments()[1]

    def tree_flatten(self) -> tuple[tuple, None]:
        return (self.mse, self.stderr, *self._moments()), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: tuple) -> "Risk":
        return cls(leaves[0], leaves[1], lambda: tuple(leaves[2:]))

    def __reduce__(self) -> tuple:
        return self.tree_unflatten, self.tree_flatten()[::-1]

    def __repr__(self) -> str:
        return f"Risk(mse={self.mse}, stderr={self.stderr})"


def risk(
    estimator: Estimator | LRSE,
    X: ArrayInput,
    beta: ArrayInput,
    sigma: ArrayLike,
    *,
    weight: ArrayInput | None = None,
) -> Risk:
    """Return the risk when y = Xβ + e and e ~ N(0, σ²I): exact if the estimator is linear in y.

    For the others it is `simulated_risk` with its defaults. An intercept is no part of the loss.

    Args:
        beta: The true coefficients, or a stack of them.
        weight: A matrix A, for the loss (estimate - β)′A(estimate - β). X′X gives the error of the
            fitted means, and ww′ that of the plug-in estimate of w′β.
    """
    if not isinstance(estimator, LinearEstimator | LRSE):
        return simulated_risk(estimator, X, beta, sigma, weight=weight)
    with use_precision():
        rule = estimator.prior if isinstance(estimator, LRSE) else estimator
        rule, design, beta, sigma, weight, is_valid = _prepare_risk_inputs(
            rule, X, beta, sigma, weight
        )

        def compute_moments(single: Any) -> tuple:
            if isinstance(estimator, LRSE):
                return _compute_lrse_risk(estimator, single, design, beta, sigma, weight)
            return _compute_linear_risk(single, design, beta, sigma, weight)

        def get_moments() -> tuple:
            with evaluate_eagerly(), use_precision():
                return rule._map_settings(compute_moments)[1:]

        zero_stderr = get_namespace().zeros(())[()]
        is_spectral = isinstance(estimator, Ridge) and weight is None and not rule.scale
        if is_spectral and not is_tracing():
            return Risk(
                _compute_ridge_risks(design, rule.kappa, beta, sigma), zero_stderr, get_moments
            )
        mse, *other_moments = rule._map_settings(compute_moments)
        if is_spectral:
            ridge_risks = _compute_ridge_risks(design, rule.kappa, beta, sigma)
            mse = attach_jvp_rule(_select_tangent, ridge_risks, design.Z, ridge_risks, mse)
        return Risk.tree_unflatten(None, mask_invalid(is_valid, (mse, zero_stderr, *other_moments)))


def _select_tangent(value: Array, args: tuple, tangents: list) -> Array:
    """Use the spectral tangent unless the design has a tangent, where its SVD may have none."""
    design_tangent, spectral_tangent, implicit_tangent = tangents
    return spectral_tangent if design_tangent is None else implicit_tangent


def simulated_risk(
    estimator: Estimator,
    X: ArrayInput,
    beta: ArrayInput,
    sigma: ArrayLike,
    *,
    weight: ArrayInput | None = None,
    replicates: int = 10_000,
    key: Any = None,
) -> Risk:
    """Estimate the risk of any estimator of β by simulation. The arguments are those of `risk`.

    All settings and all β share the same errors, which depend only on the key and their index.
    """
    replicates = as_count(replicates, "replicates")
    with use_precision():
        xp, key = get_namespace(), as_key(key)
        estimator, design, beta, sigma, weight, is_valid = _prepare_risk_inputs(
            estimator, X, beta, sigma, weight
        )
        means = beta @ design.X.T

        def compute_moments(single: Estimator) -> tuple:
            def simulate_errors(indices: Array) -> Array:
                noise = xp.asarray(_sample_normals(key, indices, len(design.X)))
                noise = noise.reshape(len(noise), *[1] * (beta.ndim - 1), -1)
                return compute_coefficients(single, design, means + sigma * noise) - beta

            chunk_count = -(-replicates * means.size // _MAX_DRAW_COUNT)
            errors = map_in_batches(
                simulate_errors, (), (np.arange(replicates),), -(-replicates // chunk_count)
            )
            losses = _compute_loss(errors, weight)
            deviations = xp.moveaxis(errors - errors.mean(0), 0, -1)
            covariance = deviations @ deviations.swapaxes(-1, -2) / (replicates - 1)
            stderr = losses.std(0, ddof=1) / replicates**0.5
            return losses.mean(0), stderr, errors.mean(0), covariance

        return Risk.tree_unflatten(
            None, mask_invalid(is_valid, estimator._map_settings(compute_moments))
        )


@functools.partial(jax.jit, static_argnums=2)
def _sample_normals(key: Array, indices: Array, row_count: int) -> Array:
    return jax.vmap(lambda row_key: jax.random.normal(row_key, (row_count,)))(
        derive_keys(key, indices)
    )


def _prepare_risk_inputs(
    estimator: Any, X: Any, beta: Any, sigma: ArrayLike, weight: Any
) -> tuple[Any, Design, Array, Array, Array | None, Array]:
    xp = get_namespace()
    estimator, design = prepare_inputs(estimator, X)
    beta, is_valid = design.check_coefficients(beta, "beta")
    sigma, is_sigma_valid = check_positive(sigma, "sigma")
    if weight is not None:
        (weight, is_weight_valid), p = check_finite(weight, "weight"), beta.shape[-1]
        if weight.shape != (p, p):
            raise InputError(f"weight must be a {p} by {p} matrix, not of shape {weight.shape}.")
        weight = xp.asarray(weight + weight.T) / 2
        values = xp.linalg.eigvalsh(stop_gradients(weight))
        message = "weight must be positive semidefinite, or some losses would be negative."
        is_valid &= is_weight_valid & check_input(values[0] >= -1e-5 * values[-1], message)
    return estimator, design, beta, sigma, weight, is_valid & is_sigma_valid & design.is_valid


def _compute_loss(errors: Array, weight: Array | None) -> Array:
    return (errors * (errors if weight is None else errors @ weight)).sum(-1)


def _compute_linear_risk(
    estimator: LinearEstimator, design: Design, beta: Array, sigma: Array, weight: Array | None
) -> tuple:
    xp, scales = get_namespace(), design.scales
    equations = estimator._build_equations(design)
    fraction, complement = estimator._get_shrinkage()
    bias = -complement * beta - fraction * equations.get_shrinkage_bias(beta * scales) / scales
    root = equations.get_gain_matrix() * (sigma * fraction / scales)
    mse, covariance = _compute_loss(root, weight).sum() + _compute_loss(bias, weight), root.T @ root
    if is_tracing() or equations.is_singular:
        null_matrix = (
            equations.get_null_space_matrix() * (fraction > 0) / (scales[:, None] * scales)
        )
        terms = xp.diag(null_matrix) if weight is None else null_matrix * weight
        mse = mse + xp.where(terms.sum() > 1e3 * get_epsilon() * abs(terms).sum(), np.inf, 0.0)
        covariance = xp.where(null_matrix == 0, covariance, xp.sign(null_matrix) * np.inf)
    return mse, bias, covariance


def _compute_lrse_risk(
    estimator: LRSE,
    prior: Estimator,
    design: Design,
    beta: Array,
    sigma: Array,
    weight: Array | None,
) -> tuple:
    if weight is not None:
        raise InputError("The LRSE of w′β is one number, so it takes no weight.")
    functional = WhitenedRegression.from_prior(prior, design).build_functional(
        estimator.w, estimator.response
    )
    message = "X says nothing about w′β: w is orthogonal to its rows, so the LRSE is not unique."
    is_valid = functional.is_valid & check_input(functional.explained > 0, message)
    weights = functional.weights / functional.explained
    bias = beta @ (
        weights @ design.Z * design.scales - design.check_coefficients(estimator.w, "w")[0]
    )
    variance = sigma**2 * (weights @ weights)
    return mask_invalid(is_valid, (variance + bias**2, bias, variance))


def _compute_ridge_risks(design: Design, kappa: Array, beta: Array, sigma: Array) -> Array:
    """Return Σ (σ²λⱼ + κ²αⱼ²) / (λⱼ + κ)² for every κ and β, as one matrix product."""
    xp, svd = get_namespace(), design.svd
    k, rows = kappa.reshape(-1, 1), beta.reshape(-1, beta.shape[-1])
    squares = svd.values**2
    variances = ((sigma * svd.values * invert_positive(squares + k)) ** 2).sum(1, keepdims=True)
    variances = xp.where(svd.is_rank_deficient & (k == 0), np.inf, variances)
    kappa_factors = [compute_shrinkage_factors(squares, k) ** 2, variances]
    beta_factors = [(svd.right.T @ rows.T) ** 2, xp.ones((1, len(rows)))]
    if is_tracing() or svd.is_rank_deficient:
        kappa_factors.append(xp.ones_like(k))
        beta_factors.append((svd.project_to_null_space(rows) ** 2).sum(1)[None])
    risks = xp.concatenate(kappa_factors, 1) @ xp.concatenate(beta_factors)
    return risks.reshape(kappa.shape + beta.shape[:-1])[()]
