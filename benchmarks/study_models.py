"""The designs of the study benchmark: NumPyro models, and a specialised NumPy solver for each.

Every study draws data at one true value of ψ, with the other parameters from their prior, and
computes log RB at the null. The solver simulates with NumPy's generator, reduces the data to
statistics where there are any, and integrates by a trapezoid rule on a grid that all replicates
share, as one matrix product. `resolution` scales the grid, and the benchmark finds the least that
meets the tolerance.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats

DOSES = np.linspace(-1, 1, 100)
PREDICTORS = np.random.default_rng(0).normal(size=(100, 9))
_AT_ZERO = stats.norm.logpdf(0)


class Design(NamedTuple):
    model: Callable
    arguments: dict
    psi: str
    truth: float
    simulate: Callable  # (generator, count) -> data by site
    build_solver: Callable  # resolution -> (data -> log RB at 0)


def define_normal_mean(y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()), 1), obs=y)


def define_t_test(y=None):
    sigma = numpyro.sample("sigma", dist.LogNormal(0, 0.5))
    delta = numpyro.sample("delta", dist.Cauchy(0, 0.5**0.5))
    numpyro.sample("y", dist.Normal(delta * sigma, sigma), obs=y)


def define_two_binomials(k=None):
    p = numpyro.sample("p", dist.Beta(4, 4).expand([2]))
    numpyro.deterministic("difference", p[1] - p[0])
    numpyro.sample("k", dist.Binomial(50, p), obs=k)


def define_logistic(x, y=None):
    a, b = numpyro.sample("a", dist.Normal()), numpyro.sample("b", dist.Normal())
    numpyro.sample("y", dist.Bernoulli(logits=a + b * x), obs=y)


def define_poisson(x, y=None):
    a, b = numpyro.sample("a", dist.Normal(0.5, 0.5)), numpyro.sample("b", dist.Normal())
    numpyro.sample("y", dist.Poisson(jnp.exp(a + b * x)), obs=y)


def define_regression(X, y=None):
    beta = numpyro.sample("beta", dist.Normal().expand([X.shape[1]]))
    sigma = numpyro.sample("sigma", dist.LogNormal(0, 0.5))
    numpyro.deterministic("first", beta[0])
    numpyro.sample("y", dist.Normal(X @ beta, sigma), obs=y)


def define_robust(y=None):
    numpyro.sample("y", dist.StudentT(4, numpyro.sample("mu", dist.Normal()), 1), obs=y)


def _build_grid(lower, upper, step):
    """Return a grid that contains 0, if its range does."""
    return step * np.arange(np.floor(lower / step), np.ceil(upper / step) + 1)


def _logsumexp(terms):
    maxima = terms.max(1, keepdims=True)
    terms -= maxima
    return np.log(np.exp(terms, out=terms).sum(1)) + maxima[:, 0]


def _build_product_solver(compute_statistics, natural, psi, log_prior_at_null):
    """Build it from `natural` [statistic, psi, other], whose last row needs no statistic."""
    null = np.ascontiguousarray(natural[:, np.abs(psi).argmin()])
    full, offset = natural.reshape(len(natural), -1), np.log(psi[1] - psi[0]) + log_prior_at_null

    def compute_log_ratio(data):
        columns = compute_statistics(data)
        columns = np.column_stack([columns, np.ones(len(columns))])
        return _logsumexp(columns @ null) - _logsumexp(columns @ full) - offset

    return compute_log_ratio


def _stack_rows(*rows):
    return np.stack(np.broadcast_arrays(*rows))


def _build_normal_mean_solver(resolution):
    mu = _build_grid(-1.4, 2.4, 0.6 / resolution)[:, None]
    natural = _stack_rows(mu, -21 * mu**2 / 2)
    return _build_product_solver(lambda data: data["y"].sum(1), natural, mu[:, 0], _AT_ZERO)


def _build_t_test_solver(resolution):
    delta, s = (
        _build_grid(-1.2, 2.8, 0.6 / resolution)[:, None],
        _build_grid(-2.8, 2.8, 0.35 / resolution),
    )
    offsets = -20 * (s + delta**2 / 2) - 2 * s**2 - np.log1p(2 * delta**2)
    natural = _stack_rows(delta * np.exp(-s), -np.exp(-2 * s) / 2, offsets)

    def compute_statistics(data):
        return np.stack([data["y"].sum(1), np.einsum("ij,ij->i", data["y"], data["y"])], 1)

    return _build_product_solver(
        compute_statistics, natural, delta[:, 0], -np.log(np.pi * 0.5**0.5)
    )


def _build_two_binomials_solver(resolution):
    # The slice p1 = p0 has the same nodes as each arm's own integral.
    p = special.expit(_build_grid(-6, 6, 0.8 / resolution))
    logs, weights = np.stack([np.log(p), np.log1p(-p)]), np.log(p * (1 - p) * 0.8 / resolution)
    prior = _logsumexp((6 * logs.sum(0) + weights)[None]) - 2 * _logsumexp(
        (3 * logs.sum(0) + weights)[None]
    )

    def compute_log_integral(successes, trials, power):
        return _logsumexp(
            np.stack([successes + power, trials - successes + power], 1) @ logs + weights
        )

    def compute_log_ratio(data):
        a, b = data["k"].T
        return (
            compute_log_integral(a + b, 100, 6)
            - compute_log_integral(a, 50, 3)
            - compute_log_integral(b, 50, 3)
            - prior
        )

    return compute_log_ratio


def _build_glm_solver(cumulant, a_range, b_range, steps, a_prior):
    def build_solver(resolution):
        b, a = (
            _build_grid(*b_range, steps[1] / resolution)[:, None],
            _build_grid(*a_range, steps[0] / resolution),
        )
        offsets = a_prior.logpdf(a) - b**2 / 2 - cumulant(a[:, None] + b[..., None] * DOSES).sum(-1)
        columns = np.stack([np.ones(len(DOSES)), DOSES], 1)
        return _build_product_solver(
            lambda d: d["y"] @ columns, _stack_rows(a, b, offsets), b[:, 0], _AT_ZERO
        )

    return build_solver


def _build_regression_solver(resolution):
    # No grid spans nine coefficients. They are normal given sigma, which gets the grid.
    variances = np.exp(2 * _build_grid(-2.8, 2.8, 0.2 / resolution))

    def build_log_evidence(X):
        basis, roots, _ = np.linalg.svd(X, full_matrices=False)
        total = variances + roots[:, None] ** 2
        offsets = np.log(total).sum(0) + (len(X) - len(roots)) * np.log(variances)
        natural = np.vstack(
            [1 / total - 1 / variances, 1 / variances, offsets + np.log(variances) ** 2]
        )
        return lambda y, squares: _logsumexp(
            np.column_stack([(y @ basis) ** 2, squares, np.ones(len(y))]) @ (-natural / 2)
        )

    null, full = build_log_evidence(PREDICTORS[:, 1:]), build_log_evidence(PREDICTORS)

    def compute_log_ratio(data):
        squares = np.einsum("ij,ij->i", data["y"], data["y"])
        return null(data["y"], squares) - full(data["y"], squares)

    return compute_log_ratio


def _build_robust_solver(resolution):
    mu = _build_grid(-1.8, 2.8, 0.6 / resolution)
    null, offset = np.abs(mu).argmin(), np.log(mu[1] - mu[0]) + _AT_ZERO

    def compute_log_ratio(data):
        terms = data["y"].T[:, :, None] - mu
        terms *= terms
        terms += 4
        logs = -2.5 * np.log(terms.prod(0)) - mu**2 / 2
        return logs[:, null].copy() - _logsumexp(logs) - offset

    return compute_log_ratio


def _draw_binomials(rng, count):
    """Draw from the prior given the difference, by inverting a table of its CDF."""
    p = np.interp(rng.random(count), _SLICE_CDF, _SLICE)
    return {"k": rng.binomial(50, np.stack([p, p + 0.2], 1))}


_SLICE = np.linspace(0, 0.8, 513)
_SLICE_CDF = np.cumsum(stats.beta(4, 4).pdf(_SLICE) * stats.beta(4, 4).pdf(_SLICE + 0.2))
_SLICE_CDF /= _SLICE_CDF[-1]


def _draw_regression(rng, count):
    beta = rng.standard_normal((count, 9))
    beta[:, 0] = 0.3
    noise = rng.standard_normal((count, 100)) * rng.lognormal(0, 0.5, (count, 1))
    return {"y": beta @ PREDICTORS.T + noise}


def _draw_logistic(rng, count):
    odds = np.exp(-rng.standard_normal((count, 1))) * np.exp(-DOSES)
    return {"y": 1.0 * (rng.random((count, 100)) * (1 + odds) < 1)}


def _draw_poisson(rng, count):
    return {"y": rng.poisson(rng.lognormal(0.5, 0.5, (count, 1)) * np.exp(0.3 * DOSES))}


def _draw_t_test(rng, count):
    return {"y": rng.normal(0.5, 1, (count, 20)) * rng.lognormal(0, 0.5, (count, 1))}


_Y, _COUNTS = np.zeros(20), np.zeros(100, int)
DESIGNS = {
    "normal mean": Design(
        define_normal_mean,
        {"y": _Y},
        "mu",
        0.5,
        lambda g, n: {"y": g.normal(0.5, 1, (n, 20))},
        _build_normal_mean_solver,
    ),
    "t-test": Design(define_t_test, {"y": _Y}, "delta", 0.5, _draw_t_test, _build_t_test_solver),
    "two binomials": Design(
        define_two_binomials,
        {"k": np.zeros(2, int)},
        "difference",
        0.2,
        _draw_binomials,
        _build_two_binomials_solver,
    ),
    "logistic": Design(
        define_logistic,
        {"x": DOSES, "y": _COUNTS},
        "b",
        1.0,
        _draw_logistic,
        _build_glm_solver(
            lambda z: np.logaddexp(0, z), (-5, 5), (-2.5, 4), (0.6, 1.0), stats.norm()
        ),
    ),
    "Poisson": Design(
        define_poisson,
        {"x": DOSES, "y": _COUNTS},
        "b",
        0.3,
        _draw_poisson,
        _build_glm_solver(np.exp, (-2.6, 2.8), (-1.6, 2.2), (0.12, 0.2), stats.norm(0.5, 0.5)),
    ),
    "regression, 10 parameters": Design(
        define_regression,
        {"X": PREDICTORS, "y": np.zeros(100)},
        "first",
        0.3,
        _draw_regression,
        _build_regression_solver,
    ),
    "t location": Design(
        define_robust,
        {"y": _Y},
        "mu",
        0.5,
        lambda g, n: {"y": 0.5 + g.standard_t(4, (n, 20))},
        _build_robust_solver,
    ),
}
