"""The static and the per-row tests of what a shared grid assumes."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, sample
from scipy import optimize

import rbjax as rb
from rbjax.grid.density import has_data_dependent_prior
from rbjax.grid.guards import GuardLines
from rbjax.grid.mode_search import ModeSearch
from rbjax.model.structure import build_problem
from rbjax.numerics.backend import use_precision


@pytest.mark.parametrize(
    ("reader", "expected"),
    [(None, False), ("noise", False), ("prior", True), ("parent", True), ("support", True),
     ("psi", True)],
)  # fmt: skip
def test_only_data_that_reach_psi_or_its_prior_rule_out_a_grid(reader, expected):
    def define_model(y):
        def get_unit(name):
            return jnp.abs(y).max() if name == reader else 1.0

        noise = sample("noise", dist.Exponential(get_unit("noise")))
        parent = sample("parent", dist.Normal(0, get_unit("parent")))
        law = dist.TruncatedNormal(parent, get_unit("prior"), low=-get_unit("support"))
        mu = sample("mu", law)
        deterministic("psi", mu * get_unit("psi"))
        sample("y", dist.Normal(mu, noise), obs=y)

    model, data = rb.from_numpyro(define_model, np.array([1.0, 2.0, 4.0]))
    with use_precision():
        assert has_data_dependent_prior(build_problem(model, data, "psi"), data) == expected


def test_guard_lines_detect_a_rise_only_after_a_fall():
    distances = 2 ** (np.arange(12) / 2)
    x = np.r_[0, -distances, distances]
    profiles = [
        -(x**2),
        -((x - 9) ** 2),  # rises throughout, which the boundary mass shows
        -np.minimum(x**2, 30),
        -5 * np.log1p(x**2) - 5 * np.log1p((x + 30) ** 2),
    ]
    guards = GuardLines(np.zeros((1, 2, 12)))
    assert guards.has_second_mode(np.transpose(profiles)[None]).tolist() == [[0, 0, 0, 1]]


def test_the_mode_search_finds_a_second_mode_of_a_nuisance_parameter():
    def compute_log_likelihood(theta, y, xp=jnp):
        return -xp.log1p((y - theta[1]) ** 2).sum() - (theta[0] - theta[1] / 50) ** 2

    model = rb.Model(
        lambda t: -(t[0] ** 2) / 2 - (t[1] / 100) ** 2 / 2, compute_log_likelihood, np.zeros(2)
    )
    y = np.random.default_rng(2).normal(size=(3, 15))
    y[1, :8] += 70
    with use_precision():
        search = ModeSearch.from_problem(build_problem(model, y[0], lambda t: t[0]), y[0])
        _, secondary, is_significant = search.find_modes(y)
    assert set(secondary.row_index[is_significant]) == {1}
    expected = optimize.minimize(
        lambda t: t[0] ** 2 / 2 + (t[1] / 100) ** 2 / 2 - compute_log_likelihood(t, y[1], np),
        [1, 70],
    ).x
    posterior_modes = secondary.x[is_significant & (secondary.prior_power == 1)]
    np.testing.assert_allclose(posterior_modes[0], expected, atol=0.02)
