"""The Bayesian model behind each penalised estimator, for the general engine."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist
from numpyro.distributions import constraints

from rbjax.belief.region import mask_invalid
from rbjax.errors import InputError
from rbjax.model.inputs import check_input
from rbjax.model.model import Model
from rbjax.model.numpyro_adapter.from_numpyro import from_numpyro
from rbjax.numerics.backend import Array, ArrayInput, get_namespace, use_precision
from rbjax.regression.conjugate import WhitenedRegression
from rbjax.regression.design import check_positive
from rbjax.regression.estimators import DoublePareto, Estimator, Lasso, LeastSquares, prepare_inputs


class DoubleParetoPrior(dist.Distribution):
    """The density (1 + |x|/(aξ))^-(a+1) / (2ξ)."""

    arg_constraints = {"a": constraints.positive, "xi": constraints.positive}
    support = constraints.real
    reparametrized_params = ["a", "xi"]

    def __init__(self, a: Array, xi: Array, *, validate_args: bool | None = None) -> None:
        self.a, self.xi = jnp.broadcast_arrays(a, xi)
        super().__init__(self.a.shape, validate_args=validate_args)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        draws = dist.Laplace().sample(key, sample_shape + self.batch_shape)
        return jnp.sign(draws) * self.a * self.xi * jnp.expm1(abs(draws) / self.a)

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        return -(self.a + 1) * jnp.log1p(jnp.abs(value) / (self.a * self.xi)) - jnp.log(2 * self.xi)


def model(
    prior: Estimator, X: ArrayInput, y: ArrayInput, sigma: Any, *, hierarchical: bool = False
) -> tuple[Model, dict]:
    """Return the model whose posterior mode of β is the fit of `prior`, and its data.

    Its sites are "beta", in the units of X, and "y". An intercept adds "level", the mean response
    at the mean of the predictors, whose prior is flat, and the deterministic "intercept".

    Args:
        sigma: The sd of the errors, or a NumPyro distribution for a site "sigma". The prior of β
            is then the estimator's given σ.
        hierarchical: For `Lasso` and `DoublePareto`, keep the layers that make up the prior:
            βⱼ ~ N(0, σ²/κⱼ), where the site "variance" is σ²/κⱼ and is exponential of rate rⱼ²/2.
            The double Pareto adds "rate", rⱼ ~ Gamma(a, aξ), and for the lasso rⱼ = κ/(2σ²).
            "kappa" holds the κⱼ. Beliefs about β are the same either way.
    """
    with use_precision():
        prior, design = prepare_inputs(prior, X, single=True)
        y, is_valid = design.check_responses(y, single=True)
        if isinstance(prior, LeastSquares):
            raise InputError("LeastSquares has a flat prior. Use an estimator with a penalty.")
        if isinstance(prior, Lasso):
            is_valid &= check_input(
                prior._value > 0, "kappa must be positive for the prior to be proper."
            )
            hyper = {"kappa": prior.kappa, "scales": design.scales}
        elif isinstance(prior, DoublePareto):
            hyper = {"a": prior.a, "xi": prior.xi, "scales": design.scales}
        elif hierarchical:
            raise InputError("Only Lasso and DoublePareto have a hierarchical prior.")
        else:
            whitened = WhitenedRegression.from_prior(prior, design)
            basis, is_valid = whitened.basis, is_valid & whitened.design.is_valid
            hyper = {"root": _compute_cholesky_factor(basis) if basis.ndim == 2 else basis}
        sigma_prior = sigma if isinstance(sigma, dist.Distribution) else None
        if sigma_prior is None:
            hyper["sigma"], is_sigma_valid = check_positive(sigma, "sigma")
            is_valid &= is_sigma_valid
        elif (
            sigma_prior.shape()
            or sigma_prior.is_discrete
            or not getattr(sigma_prior.support, "lower_bound", -1) >= 0
        ):
            raise InputError("The prior of sigma must be that of one continuous, positive number.")

        def define_regression(X: Array, hyper: dict[str, Array], y: Array) -> None:
            sd = hyper["sigma"] if sigma_prior is None else numpyro.sample("sigma", sigma_prior)
            beta = _sample_coefficients(hyper, sd, hierarchical)
            mean = X @ beta
            if prior.intercept:
                level = numpyro.sample("level", dist.ImproperUniform(constraints.real, (), ()))
                mean += numpyro.deterministic("intercept", level - X.mean(0) @ beta)
            numpyro.sample("y", dist.Normal(mean, sd).to_event(1), obs=y)

        return from_numpyro(define_regression, design.X, hyper, mask_invalid(is_valid, y))


def _compute_cholesky_factor(basis: Array) -> Array:
    """Return the Cholesky factor of basis basis′, without forming that product."""
    xp = get_namespace()
    lower = xp.linalg.qr(basis.T)[1].T
    return xp.tril(lower * xp.sign(xp.diag(lower)))


def _sample_coefficients(hyper: dict[str, Array], sigma: Array, hierarchical: bool) -> Array:
    def sample(name: str, distribution: dist.Distribution) -> Array:
        return numpyro.sample(name, distribution.to_event(len(distribution.batch_shape)))

    if "root" in hyper:
        root = sigma * hyper["root"]
        if root.ndim == 1:
            return sample("beta", dist.Normal(0.0, root))
        return sample("beta", dist.MultivariateNormal(np.zeros(len(root)), scale_tril=root))
    scales = hyper["scales"]
    if "kappa" in hyper:
        rate = hyper["kappa"] / (2 * sigma**2) * jnp.ones_like(scales)
        if not hierarchical:
            return sample("beta", dist.Laplace(0.0, 1 / (rate * scales)))
    else:
        a, xi = hyper["a"], hyper["xi"]
        if not hierarchical:
            return sample("beta", DoubleParetoPrior(a, xi / scales))
        rate = sample("rate", dist.Gamma(a, a * xi * jnp.ones_like(scales)))
    variance = sample("variance", dist.Exponential(rate**2 / 2))
    numpyro.deterministic("kappa", sigma**2 / variance)
    return sample("beta", dist.Normal(0.0, jnp.sqrt(variance) / scales))
