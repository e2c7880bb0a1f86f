"""The models of `surface.py`, each in NumPyro and again as plain densities.

The plain form takes unconstrained coordinates [..., coordinate], of which the first is ψ. With
JAX it makes an `rb.Model`, and with NumPy the reference.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy import special as jax_special
from numpyro import deterministic, sample
from scipy import special

import rbjax as rb

RETURN_PERIOD = -np.log(-np.log(0.9))  # of the level that one year in ten exceeds, in scales


class Problem(NamedTuple):
    model: Callable  # NumPyro's, of x and the other arguments
    x: np.ndarray
    others: dict[str, Any]
    null: float
    prior_sds: np.ndarray  # of the coordinates' normal priors, about 0
    log_likelihood: Callable  # (array module, special functions, coordinates, x, **others)

    def from_numpyro(self, x):
        return rb.from_numpyro(self.model, x, **self.others)

    def build_density_model(self):
        return rb.Model(
            lambda v: -((v / self.prior_sds) ** 2) / 2,
            lambda v, x: self.log_likelihood(jnp, jax_special, v, x, **self.others),
            np.zeros(len(self.prior_sds)),
        )

    def compute_log_ratio(self):
        from oracles import compute_log_integral

        def compute_log_conditional(v):
            terms = self.log_likelihood(np, special, v.T, self.x, **self.others)
            return terms.sum(1) - ((v[1:].T / self.prior_sds[1:]) ** 2).sum(1) / 2

        def compute_log_joint(v):
            return compute_log_conditional(v) - (v[0] / self.prior_sds[0]) ** 2 / 2

        start = np.zeros(len(self.prior_sds))
        on_slice = compute_log_integral(
            lambda v: compute_log_conditional(np.insert(v, 0, self.null, 0)), start[1:]
        )
        return (
            on_slice
            - compute_log_integral(compute_log_joint, start)
            + np.log(2 * np.pi * self.prior_sds[0] ** 2) / 2
        )


def _sample_normal(name, sd, *shape):
    return sample(name, dist.Normal(0.0, sd).expand(shape))


def build_gamma_waits(rows=1, parameters=1):
    """ψ is the log of the shape, which is 0 if the waits are exponential."""

    def model(x):
        sample(
            "x",
            dist.Gamma(jnp.exp(_sample_normal("psi", 1.0)), sample("rate", dist.LogNormal())),
            obs=x,
        )

    def log_likelihood(xp, special, v, x):
        shape, log_rate = xp.exp(v[..., :1]), v[..., 1:]
        return (
            shape * log_rate
            + (shape - 1) * xp.log(x)
            - xp.exp(log_rate) * x
            - special.gammaln(shape)
        )

    x = np.random.default_rng(1).gamma(1 + 0.3 / rows**0.5, 1.5, 60 * rows)
    return Problem(model, x, {}, 0.0, np.ones(2), log_likelihood)


def build_gumbel_floods(rows=1, parameters=1):
    """ψ is the level that one year in ten exceeds: a curved function of the two parameters."""

    def model(x):
        scale = sample("scale", dist.LogNormal())
        location = sample("middle", dist.Normal(-RETURN_PERIOD * scale, 5.0))
        deterministic("psi", location + RETURN_PERIOD * scale)
        sample("x", dist.Gumbel(location, scale), obs=x)

    def log_likelihood(xp, special, v, x):
        z = (x - v[..., :1]) * xp.exp(-v[..., 1:]) + RETURN_PERIOD
        return -z - xp.exp(-z) - v[..., 1:]

    x = np.random.default_rng(2).gumbel(1.0, 0.8, 50 * rows)
    return Problem(model, x, {}, 2.8 + 0.4 / rows**0.5, np.array([5.0, 1.0]), log_likelihood)


def _draw_design(seed, rows, columns):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns)) + 0.4 * rng.normal(size=(rows, 1))
    return rng, X, X @ np.r_[2 / rows**0.5, rng.normal(size=columns - 1) * 0.6 / columns**0.5]


def _sample_linear_predictor(X):
    return X @ jnp.append(_sample_normal("psi", 1.0), _sample_normal("rest", 1.0, X.shape[1] - 1))


def build_probit(rows=1, parameters=1):
    def model(x, y):
        sample("y", dist.Bernoulli(jax_special.ndtr(_sample_linear_predictor(x))), obs=y)

    def log_likelihood(xp, special, v, x, y):
        return special.log_ndtr((2 * y - 1) * (v @ x.T))

    rng, X, mean = _draw_design(3, 300 * rows, 3 * parameters)
    y = 1 * (mean > rng.normal(size=len(X)))
    return Problem(model, X, {"y": y}, 0.0, np.ones(X.shape[1]), log_likelihood)


def build_overdispersed_counts(rows=1, parameters=1):
    """A negative binomial regression."""

    def model(x, y):
        size = sample("size", dist.LogNormal())
        sample("y", dist.NegativeBinomial2(jnp.exp(_sample_linear_predictor(x)), size), obs=y)

    def log_likelihood(xp, special, v, x, y):
        size, eta = xp.exp(v[..., -1:]), v[..., :-1] @ x.T
        log_coefficient = special.gammaln(y + size) - special.gammaln(size)
        return (
            log_coefficient + y * eta + size * v[..., -1:] - (y + size) * xp.log(size + xp.exp(eta))
        )

    rng, X, mean = _draw_design(4, 150 * rows, 4 * parameters)
    y = rng.poisson(np.exp(mean) * rng.gamma(2, 0.5, len(X)))
    return Problem(model, X, {"y": y}, 0.0, np.ones(X.shape[1] + 1), log_likelihood)


def build_meta_analysis(rows=1, parameters=1):
    """Each trial has its own effect, which the plain form integrates out."""

    def model(x, errors):
        effects = _sample_normal("psi", 1.0) + sample("spread", dist.LogNormal()) * _sample_normal(
            "z", 1.0, len(x)
        )
        sample("x", dist.Normal(effects, errors), obs=x)

    def log_likelihood(xp, special, v, x, errors):
        variance = errors**2 + xp.exp(2 * v[..., 1:])
        return -((x - v[..., :1]) ** 2 / variance + xp.log(variance)) / 2

    rng = np.random.default_rng(5)
    errors = rng.uniform(0.2, 0.6, 12 * parameters)
    x = rng.normal(0.3 / parameters**0.5, np.hypot(errors, 0.4))
    return Problem(model, x, {"errors": errors}, 0.0, np.ones(2), log_likelihood)


def define_logistic_errors(x):
    """One parameter, and no sufficient statistic."""
    sample("x", dist.Logistic(_sample_normal("psi", 1.0), 1.0), obs=x)


def define_lifetimes(x):
    """Conjugate, so that a peer can use the closed form."""
    sample("x", dist.Exponential(sample("psi", dist.Gamma(3.0, 2.0))), obs=x)
