"""Goodness of fit of the samplers against SciPy, at extreme parameters, in both precisions."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from rbjax.model.predictive.samplers import sample_distribution

DRAW_COUNT = 20_000
MAX_SCALED_DISTANCE = 2.4  # Kolmogorov's statistic exceeds it with probability 2e-5


class TruncatedStudentT:
    def __init__(self, df, low, high):
        self.base, self.low, self.high = stats.t(df), low, high

    def cdf(self, x):
        lower, upper = self.base.sf([self.low, self.high])
        return (lower - self.base.sf(x)) / (lower - upper)


class ZeroInflatedPoisson:
    def __init__(self, gate, rate):
        self.gate, self.base = gate, stats.poisson(rate)

    def cdf(self, x):
        return self.gate + (1 - self.gate) * self.base.cdf(x)


FAMILIES = {
    "poisson": (
        dist.Poisson,
        stats.poisson,
        [(0,), (1e-3,), (2.5,), (50,), (50.5,), (700,), (9e3,), (3e6,), (1.5e9,)],
    ),
    "binomial": (
        dist.Binomial,
        stats.binom,
        [(0, 0.3), (1, 0.5), (7, 1), (7, 0), (10, 0.3), (100, 0.5), (101, 0.5), (160, 0.55)]
        + [(400, 0.875), (6e3, 0.25), (1e8, 1e-7), (1e8, 1e-6), (1e7, 0.999), (1e9, 0.5)],
    ),
    "gamma": (
        dist.Gamma,
        lambda a, rate: stats.gamma(a, 0, 1 / rate),
        [(0.002, 1), (0.1, 2), (1, 1), (40, 1e-6), (1e5, 1), (1e7, 1e7)],
    ),
    "beta": (dist.Beta, stats.beta, [(0.01, 0.02), (0.2, 3), (0.5, 0.5), (50, 1), (1e6, 3e6)]),
    "student_t": (dist.StudentT, stats.t, [(0.3, 0, 1), (1, 0, 1), (30, 2, 3), (1e8, 0, 1)]),
    "gamma_poisson": (
        dist.GammaPoisson,
        lambda a, rate: stats.nbinom(a, rate / (1 + rate)),
        [(0.3, 0.1), (1e6, 0.25)],
    ),
    "beta_binomial": (
        lambda n, a, b: dist.BetaBinomial(a, b, n),
        stats.betabinom,
        [(5, 0.5, 2), (300, 40, 40)],
    ),
    "zero_inflated": (dist.ZeroInflatedPoisson, ZeroInflatedPoisson, [(0.3, 2), (0.2, 4e6)]),
    "inverse_gamma": (dist.InverseGamma, lambda a, b: stats.invgamma(a, 0, b), [(2, 3), (1e7, 1)]),
    "truncated_student_t": (
        lambda df, low, high: dist.TruncatedDistribution(dist.StudentT(df), low, high),
        TruncatedStudentT,
        [(3, -1, 0.5), (1, 0, np.inf), (5, 40, np.inf), (30, -np.inf, -2)],
    ),
}


def compute_scaled_distance(draws, expected):
    """Kolmogorov's statistic at quantiles of the draws that floating point can resolve."""
    points = np.quantile(draws, np.linspace(0.001, 0.999, 99), method="lower")
    if draws.dtype.kind == "f":
        limits = np.finfo(draws.dtype)
        points = points[(abs(points) > limits.tiny) & (abs(points - 1) > 100 * limits.eps)]
    actual = np.searchsorted(np.sort(draws), points, "right") / len(draws)
    return abs(actual - expected.cdf(points.astype(float))).max() * len(draws) ** 0.5


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_draws_follow_the_distribution(name, double):
    family, build_expected, cases = FAMILIES[name]
    parameters = np.array(cases, np.float64 if double else np.float32)
    shape = (DRAW_COUNT // 10 if "truncated" in name else DRAW_COUNT), len(cases)
    with jax.enable_x64(double):
        sample = jax.jit(lambda key, p: sample_distribution(family(*p.T), key, shape))
        draws = np.asarray(sample(jax.random.key(0), parameters))
    for column, case in zip(draws.T, parameters.astype(float), strict=True):
        expected = build_expected(*case)
        assert compute_scaled_distance(column, expected) < MAX_SCALED_DISTANCE, case
        if draws.dtype.kind == "i":
            assert column.min() >= 0 and expected.cdf(column.max() - 1) < 1 - 1e-9, case


def test_a_count_is_independent_of_its_batch_and_flagged_if_it_overflows():
    sample = jax.jit(jax.vmap(lambda key, rate: sample_distribution(dist.Poisson(rate), key, ())))
    keys = jax.random.split(jax.random.key(1), 4)
    first = sample(keys, np.array([3.0, 80.0, 1.0, 1.0]))
    second = sample(keys, np.array([3.0, 80.0, 1e10, np.nan]))
    np.testing.assert_array_equal(second, [*first[:2], -1, -1])
