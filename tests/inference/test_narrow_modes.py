"""Posterior modes that the data create, and that no random start would reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from known import assert_logs
from numpyro.distributions import constraints
from scipy import special, stats

import rbjax as rb

X, WIDTH = np.array([0.04, -1.31, -1.3102, 2.2, 0.9]), 2e-4


def compute_odds(xp, location, x):
    """A narrow normal density at `location`, over the standard normal background."""
    return xp.exp(x**2 / 2 - ((x - location) / WIDTH) ** 2 / 2) / WIDTH


MIXTURE = rb.Model(
    lambda t: -(t["location"] ** 2) / 2,
    lambda t, x: jnp.log(t["weight"] * compute_odds(jnp, t["location"], x) + 1 - t["weight"]),
    {"location": 0.0, "weight": 0.5},
    {"weight": constraints.unit_interval},
)
GRID = np.unique(
    np.r_[np.linspace(-8, 8, 161), np.add.outer(X, WIDTH * np.arange(-9, 9, 0.05)).flat]
)
NODES, WEIGHTS = special.roots_sh_legendre(3)


def compute_likelihood(weight, location):
    return (weight * compute_odds(np, location[:, None], X) + 1 - weight).prod(1)


def integrate_location(weight):
    background = (1 - weight) ** len(X)
    excess = (compute_likelihood(weight, GRID) - background) * stats.norm.pdf(GRID)
    return background + np.trapezoid(excess, GRID)


EVIDENCE = WEIGHTS @ [integrate_location(weight) for weight in NODES]


def test_narrow_modes_in_a_nuisance_parameter():
    belief, values = rb.infer(MIXTURE, X, "weight"), [0.002, 0.03, 0.5]
    expected = np.log([integrate_location(weight) / EVIDENCE for weight in values])
    assert_logs(belief.log_ratio(values), expected, belief.error)


def test_narrow_modes_in_psi():
    belief, values = rb.infer(MIXTURE, X, "location"), np.r_[X + WIDTH, 0.5]
    expected = WEIGHTS @ [compute_likelihood(weight, values) for weight in NODES] / EVIDENCE
    assert_logs(belief.log_ratio(values), np.log(expected), belief.error)
    assert belief.lrse == pytest.approx(-1.3101, abs=WIDTH / 10)


def test_a_traced_call_flags_more_modes_than_its_method_allows(float64):
    model = rb.Model(lambda m: -m * m / 2, lambda m, x: jnp.log1p(compute_odds(jnp, m, x)), 0.0)
    assert jax.jit(lambda x: rb.infer(model, x).status)(X) == rb.Status.MODE_CAPACITY


def test_the_frequency_of_a_sinusoid():
    rng = np.random.default_rng(0)
    times = rng.uniform(0, 200, 30)
    y = np.sin(4.1 * times) + 0.7 * rng.normal(size=30)
    model = rb.Model(
        lambda f: 0.0,
        lambda f, y: -((y - jnp.sin(f * times)) ** 2),
        1.0,
        constraints.interval(0, 5),
    )
    grid = np.arange(50_000) / 10_000
    logs = -((y - np.sin(np.outer(grid, times))) ** 2).sum(1)
    expected = logs - special.logsumexp(logs, b=1 / len(grid))
    assert_logs(rb.infer(model, y).log_ratio(grid[1000::4000]), expected[1000::4000])


def test_a_narrow_mode_next_to_the_center_of_a_wide_one():
    model = rb.Model(
        lambda m: -m * m / 2, lambda m, x: jnp.log1p(compute_odds(jnp, m, x) / 1e3), 0.0
    )
    expected = np.log1p(compute_odds(np, 0.02, 0.02) / 1e3) - np.log1p(
        (2 * np.pi) ** 0.5 / 1e3 * stats.norm.pdf(0.02) * np.exp(0.02**2 / 2)
    )
    assert_logs(rb.infer(model, 0.02).log_ratio(0.02), expected)


def test_a_periodic_ratio():
    model = rb.Model(lambda m: -m * m / 8, lambda m, x: -20 * (x - jnp.sin(m)) ** 2, 0.0)
    grid = np.linspace(-20, 20, 8001)
    evidence = np.exp(-20 * (0.975 - np.sin(grid)) ** 2) @ stats.norm.pdf(grid, 0, 2) / 200
    peak = rb.infer(model, 0.975).peak
    assert np.sin(peak.value) == pytest.approx(0.975, abs=0.01) and peak.tied
    assert_logs(peak.log_ratio, -np.log(evidence))
