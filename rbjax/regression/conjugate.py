"""The normal priors behind the linear estimators, and the LRSE of w′β under them."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from rbjax.errors import InputError
from rbjax.model.inputs import check_input
from rbjax.numerics.backend import (
    Array,
    ArrayInput,
    get_epsilon,
    get_namespace,
    pytree_dataclass,
    static_field,
)
from rbjax.regression.design import Design
from rbjax.regression.estimators import Estimator, GeneralizedRidge, GPrior, Ridge
from rbjax.regression.linear import NormalEquations, build_ridge_equations


@pytree_dataclass
class LRSE:
    """The LRSE of ψ = w′β as an estimator, for `risk`. It is linear in y.

    Attributes:
        prior: The `Ridge`, `GeneralizedRidge` or `GPrior` whose prior it is taken under.
        response: Take the LRSE of a new response at w instead. Its target is still w′β.
    """

    prior: Estimator
    w: ArrayInput
    response: bool = static_field(default=False, kw_only=True)


class LinearFunctional(NamedTuple):
    """A linear quantity with the posterior mean weights · y, and variances in units of σ²."""

    weights: Array
    prior_variance: Array
    variance: Array
    explained: Array  # 1 - variance / prior_variance
    is_valid: Array


@dataclasses.dataclass(frozen=True, eq=False)
class WhitenedRegression:
    """The regression on θ ~ N(0, σ²I), where β = basis θ."""

    design: Design  # whose Z multiplies θ
    basis: Array  # a matrix, or its diagonal
    equations: NormalEquations

    @classmethod
    def from_prior(cls, estimator: Any, design: Design) -> "WhitenedRegression":
        xp = get_namespace()
        if not isinstance(estimator, Ridge | GeneralizedRidge | GPrior):
            raise InputError(
                f"{type(estimator).__name__} has no proper normal prior. Closed forms need Ridge, "
                "GeneralizedRidge or GPrior. For other priors, pass regression.model to infer."
            )
        setting = estimator._value
        message = (
            f"{estimator._hyperparameter} must be positive and finite for the prior to be proper."
        )
        is_valid = design.is_valid & check_input((setting > 0) & (setting < np.inf), message)
        if isinstance(estimator, GPrior):
            message = "The g-prior does not exist: the columns of X are linearly dependent."
            is_valid &= check_input(~design.equilibrated_svd[0].is_rank_deficient, message)
            if len(design.Z) < len(design.scales):
                raise InputError(message)
            Q, R = xp.linalg.qr(design.Z)
            W, centres = Q * xp.sqrt(setting), 0 * design.centres
            basis = xp.linalg.inv(R) * xp.sqrt(setting) / design.scales[:, None]
        else:
            W, basis = design.Z / xp.sqrt(setting), 1 / (xp.sqrt(setting) * design.scales)
            centres = design.centres * basis
        whitened = Design(W, W, centres, xp.ones_like(centres), design.intercept, is_valid)
        return cls(whitened, basis, build_ridge_equations(whitened, 1.0))

    def to_beta(self, theta: Array) -> Array:
        return theta @ self.basis.T if self.basis.ndim == 2 else theta * self.basis

    def build_functional(self, w: Any, response: bool) -> LinearFunctional:
        """Return the posterior of w′β, or if `response` of a new response at `w` [predictor]."""
        xp, W = get_namespace(), self.design.Z
        w, is_valid = self.design.check_coefficients(w, "w", single=True)
        if response and self.design.intercept:
            raise InputError(
                "The intercept's prior is flat, so a new response has no prior to compare with. "
                "Put a column of ones in X instead, and give it a prior with GeneralizedRidge."
            )
        if not response:
            is_valid &= check_input((w != 0).any(), "w is all zeros, so w′β is not unknown.")
        v = w @ self.basis if self.basis.ndim == 2 else w * self.basis
        weights = self.equations.get_response_weights(v)
        u = self.equations.solve(v)
        projection = W @ v
        is_informed = (
            abs(projection) > 4 * get_epsilon() * len(v) ** 0.5 * (abs(W) @ abs(v))
        ).any()
        # These sums of squares avoid cancellation, for any prior variance.
        prior_variance, variance = v @ v + response, weights @ weights + u @ u + response
        weights = xp.where(is_informed, weights, 0.0)
        explained = xp.minimum(weights @ projection / prior_variance, 1.0)
        return LinearFunctional(
            weights, prior_variance, variance, explained, is_valid & self.design.is_valid
        )
