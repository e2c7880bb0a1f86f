"""The prior of ψ that the sampler uses as its reference, against one-dimensional integrals."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, sample
from scipy import special, stats

import rbjax as rb
from rbjax.belief.density_table import POSTERIOR, evaluate_quadratics
from rbjax.inference.sampled.prior_problem import build_prior_problem, tabulate_simple_prior
from rbjax.model.structure import build_problem
from rbjax.numerics.backend import use_precision
from rbjax.sampling.centering import build_centering
from rbjax.tabulation.options import SolverOptions

VALUES = np.array([1e-3, 0.4, 3.0, 200.0])


def tabulate_prior(sample_quantity):
    def define_model(y):
        sample("y", dist.Normal(deterministic("psi", sample_quantity())), obs=y)

    problem = build_problem(*rb.from_numpyro(define_model, 1.0), "psi")
    centering = build_centering(problem, np.ones(problem.structure.size, bool))
    options = SolverOptions(0.004, 0.02, rb.Method(), budget=3e10)
    return tabulate_simple_prior(build_prior_problem(problem, centering), options)


def integrate_mixture(compute_log_weight, compute_scale):
    u, step = np.linspace(-60, 60, 6000, retstep=True)
    terms = compute_log_weight(u) + stats.norm.logpdf(VALUES[:, None], 0, compute_scale(u))
    return special.logsumexp(terms, 1) + np.log(step)


def sample_horseshoe():
    scales = sample("local", dist.HalfCauchy().expand([6])) * sample("global", dist.HalfCauchy())
    return (scales * sample("z", dist.Normal().expand([6])))[4]


def sample_group_effect():
    scale = sample("precision", dist.Gamma(0.002, 0.002)) ** -0.5
    return sample("effect", dist.Normal(sample("mean", dist.Normal(0, 3)), scale))


@pytest.mark.parametrize(
    ("sample_quantity", "expected"),
    [
        (
            sample_horseshoe,
            integrate_mixture(lambda u: np.log(2 / np.pi**2 * u / np.sinh(u)), np.exp),
        ),
        (
            sample_group_effect,
            integrate_mixture(
                lambda u: stats.gamma.logpdf(np.exp(u), 0.002, scale=500) + u,
                lambda u: np.hypot(3, np.exp(-u / 2)),
            ),
        ),
        (
            lambda: sample("x", dist.LogNormal(4, 1.5)),
            stats.lognorm.logpdf(VALUES, 1.5, 0, np.e**4),
        ),
    ],
)
def test_a_simple_prior_is_within_its_error(sample_quantity, expected):
    with use_precision():
        table, error, *_ = tabulate_prior(sample_quantity).build_solution()
        t = table.axis.of_psi(VALUES)
        log_density = evaluate_quadratics(table.density[:, POSTERIOR], table.locate(t))
        actual = log_density - table.axis.log_dpsi(t)
    assert error < 0.02
    assert (abs(actual - expected) <= error * np.maximum(abs(expected) / 10, 1)).all()


def sample_narrow_mixture():
    components = dist.Normal(np.array([0.0, 7.3]), np.array([1.0, 1e-4]))
    return sample("x", dist.MixtureSameFamily(dist.Categorical(np.full(2, 0.5)), components))


@pytest.mark.parametrize(
    "sample_quantity",
    [
        sample_narrow_mixture,
        lambda: sample("scale", dist.HalfNormal()) * sample("z", dist.StudentT(1000)),
        lambda: sample("scale", dist.HalfNormal()) * sample("z", dist.Normal(1)),
    ],
)
def test_other_priors_are_left_to_quadrature(sample_quantity):
    with use_precision():
        assert tabulate_prior(sample_quantity) is None


def test_a_while_loop_does_not_run_where_the_prior_is_negligible():
    def compute_log_likelihood(rate, y):
        # As for a stiff ODE, the step count grows with the rate, and the likelihood has a plateau.
        steps = jax.lax.while_loop(lambda count: count < abs(rate), lambda count: count + 1, 0.0)
        return -((y - 1 / (1 + rate**2)) ** 2) + 1e-30 * steps + 1e-3 * jnp.sin(rate)

    belief = rb.infer(rb.Model(lambda rate: -(rate**2) / 2, compute_log_likelihood, 0.1), 0.9)
    grid = np.linspace(-10, 10, 2001)
    log_likelihood = -((0.9 - 1 / (1 + grid**2)) ** 2) + 1e-3 * np.sin(grid)
    evidence = np.trapezoid(np.exp(log_likelihood) * stats.norm.pdf(grid), grid)
    assert belief.log_ratio(0.0) == pytest.approx(log_likelihood[1000] - np.log(evidence), abs=1e-3)
    assert abs(belief.table.axis.psi(belief.table.edges[[1, -2]])).max() < 100
