"""Small models with known answers, shared by the tests."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlog1py, xlogy
from numpyro.distributions import constraints
from scipy import special

import rbjax as rb
from rbjax.model.tracing import trace_model


def example(name):
    """Run a script of the examples, and return its variables."""
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


def coin(a=2.0, b=5.0):
    """Beta prior; the data are (successes, trials)."""
    return rb.Model(
        lambda p, a, b: xlogy(a - 1, p) + xlog1py(b - 1, -p),
        lambda p, data: xlogy(data[0], p) + xlog1py(data[1] - data[0], -p),
        0.5,
        constraints.unit_interval,
        hyper={"a": float(a), "b": float(b)},
    )


def means(size=(), mean=0.0, sd=1.0, se=1.0):
    """Normal prior; the data are one estimate of each mean."""
    return rb.Model(
        lambda mu, mean, sd: -0.5 * jnp.sum(((mu - mean) / sd) ** 2),
        lambda mu, x, se: -0.5 * ((x - mu) / se) ** 2,
        np.zeros(size),
        hyper={"mean": mean * 1.0, "sd": sd * 1.0},
        design={"se": se * 1.0},
    )


def normal_update(x, mean=0.0, sd=1.0, se=1.0):
    variance = 1 / (sd**-2.0 + se**-2.0)
    return variance * (mean / sd**2 + np.asarray(x) / se**2), variance**0.5


def counts(shape=2.0, rate=1.0):
    """Gamma prior; the data are Poisson counts."""
    return rb.Model(
        lambda mean: (shape - 1) * jnp.log(mean) - rate * mean,
        lambda mean, y: y * jnp.log(mean) - mean,
        1.0,
        constraints.positive,
    )


def normal_sample():
    """σ² ~ InverseGamma(3, 2) and μ | σ² ~ N(0, σ²), so each marginal is known."""
    return rb.Model(
        lambda t: -4.5 * jnp.log(t["variance"]) - (2 + t["mu"] ** 2 / 2) / t["variance"],
        lambda t, x: -0.5 * jnp.log(t["variance"]) - (x - t["mu"]) ** 2 / (2 * t["variance"]),
        {"mu": 0.0, "variance": 1.0},
        {"variance": constraints.positive},
    )


def normal_sample_update(x):
    """Return the posterior's mean, count, shape and scale."""
    x = np.asarray(x, float)
    n = len(x)
    return x.sum() / (n + 1), n + 1, 3 + n / 2, 2 + ((x**2).sum() - x.sum() ** 2 / (n + 1)) / 2


def log_cell_masses(distribution, edges):
    """Return the log masses between `edges`, from the tail that avoids cancellation."""
    with np.errstate(all="ignore"):
        below, above = distribution.logcdf(edges), distribution.logsf(edges)
        left = below[1:] + np.log(-special.expm1(below[:-1] - below[1:]))
        right = above[:-1] + np.log(-special.expm1(above[1:] - above[:-1]))
    return np.where(below[1:] < np.log(0.5), left, right)


def assert_logs(actual, expected, tolerance=1e-3):
    """Assert the documented accuracy: `tolerance` is scaled by |expected| / 10 beyond 10."""
    actual, expected = np.broadcast_arrays(np.asarray(actual, float), np.asarray(expected, float))
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    errors = abs(actual[is_finite] - expected[is_finite]) / np.maximum(
        abs(expected[is_finite]) / 10, 1
    )
    assert (errors <= tolerance).all(), f"error {errors.max():.2g}: {actual} != {expected}"


def evaluate_log_likelihood(model, data, *coordinates):
    """Return the log likelihood that inference would use, or NaN if a check of the data fails."""
    traced, inputs = trace_model(model, data)
    outputs, _ = traced.output_tree.unflatten(jax.jit(traced.code)(*inputs, *coordinates))
    return jnp.where(jnp.stack([*outputs.checks.values()]).all(), outputs.log_likelihood, np.nan)
