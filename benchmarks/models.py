"""Models as a NumPyro user writes them, each with a quantity and a null value."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import deterministic, sample


class Case(NamedTuple):
    model: Callable
    arguments: dict
    psi: str
    null: float


def proportion(n, k):
    sample("k", dist.Binomial(n, sample("p", dist.Beta(2.0, 2.0))), obs=k)


def normal(x):
    mu, sigma = sample("mu", dist.Normal(0.0, 5.0)), sample("sigma", dist.HalfNormal(3.0))
    sample("x", dist.Normal(mu, sigma), obs=x)


def t_test(x):
    delta = sample("delta", dist.Cauchy(0.0, 0.7))
    sigma = jnp.exp(sample("log_sigma", dist.Normal(0.0, 3.0)))
    sample("x", dist.Normal(delta * sigma, sigma), obs=x)


def two_rates(n, k):
    p = sample("p", dist.Uniform(0.0, 1.0).expand([2]))
    deterministic("difference", p[0] - p[1])
    sample("k", dist.Binomial(n, p), obs=k)


def robust(x):
    mu, sigma = sample("mu", dist.Normal(0.0, 5.0)), sample("sigma", dist.LogNormal(0.0, 1.0))
    sample("x", dist.StudentT(3.0, mu, sigma), obs=x)


def survival(t):
    shape, scale = sample("shape", dist.Gamma(2.0, 1.0)), sample("scale", dist.LogNormal(1.0, 1.0))
    deterministic("median", scale * jnp.log(2.0) ** (1 / shape))
    sample("t", dist.Weibull(scale, shape), obs=t)


def _coefficients(X):
    first = sample("first", dist.Normal(0.0, 2.0))
    rest = sample("rest", dist.Normal(0.0, 2.0).expand([X.shape[1] - 1]))
    return X @ jnp.concatenate([first[None], rest])


def poisson(X, y):
    sample("y", dist.Poisson(jnp.exp(_coefficients(X))), obs=y)


def logistic(X, y):
    sample("y", dist.Bernoulli(logits=_coefficients(X)), obs=y)


def linear(X, y):
    sample("y", dist.Normal(_coefficients(X), sample("sigma", dist.HalfNormal(3.0))), obs=y)


def _cases():
    rng = np.random.default_rng(2027)

    def design(rows, columns):
        X = rng.normal(size=(rows, columns)) + 0.4 * rng.normal(size=(rows, 1))
        X[:, -1] = 1
        return X, X @ np.r_[2.0 / rows**0.5, rng.normal(size=columns - 1) * 0.4]

    (X1, eta1), (X2, eta2), (X3, eta3) = design(200, 3), design(500, 6), design(300, 10)
    chance = 1 / (1 + np.exp(-eta2))
    rates = {"n": np.array([120, 130]), "k": np.array([48, 37])}
    cases = {
        "proportion": Case(proportion, {"n": 60, "k": 38}, "p", 0.5),
        "normal mean": Case(normal, {"x": rng.normal(0.3, 1.5, 100)}, "mu", 0.0),
        "t-test": Case(t_test, {"x": rng.normal(0.4, 1.0, 25)}, "delta", 0.0),
        "two rates": Case(two_rates, rates, "difference", 0.0),
        "robust mean": Case(robust, {"x": 0.3 + rng.standard_t(3, 60)}, "mu", 0.0),
        "Weibull shape": Case(survival, {"t": 3 * rng.weibull(1.2, 80)}, "shape", 1.0),
        "Poisson, 3": Case(poisson, {"X": X1, "y": rng.poisson(np.exp(eta1))}, "first", 0.0),
        "logistic, 6": Case(logistic, {"X": X2, "y": rng.binomial(1, chance)}, "first", 0.0),
        "linear, 11": Case(linear, {"X": X3, "y": eta3 + rng.normal(size=300)}, "first", 0.0),
        "normal, 20,000 rows": Case(normal, {"x": rng.normal(0.015, 1.0, 20_000)}, "mu", 0.0),
    }
    return cases | {"Weibull median": cases["Weibull shape"]._replace(psi="median", null=2.0)}


CASES = _cases()
