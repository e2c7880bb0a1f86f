"""Every `MarginalEstimator` against closed forms: eagerly, and under `jit`, `vmap` and `grad`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import known
import numpy as np
import pytest
from scipy import special, stats

from rbjax.differentiation.reweighting import WeightedNodes, evaluate_log_integrand
from rbjax.inference.infer import build_options
from rbjax.inference.planning import plan_estimators
from rbjax.inference.preparation import prepare_problem
from rbjax.marginals.change_of_variables import ChangeOfVariables
from rbjax.marginals.line_sampling import LineSampling
from rbjax.marginals.scalar_slices import find_modes_per_configuration
from rbjax.marginals.slice_quadrature import SliceQuadrature
from rbjax.model.structure import build_problem
from rbjax.numerics.backend import use_precision
from rbjax.numerics.rules import Rule, compute_monte_carlo_error

DATA = np.array([1.2, -0.5, 0.8])
SD = 0.5**0.5  # of each posterior mean of `known.means`; their expectations are half the data
Y = np.array([-1.0, 0.2, 0.9, 1.4])
TARGET_ERROR = 1e-3


def compute_log_sum_density(y, means):
    return stats.norm.logpdf(y, means.sum(), SD * len(means) ** 0.5)


def compute_log_square_density(y, means):
    """Of y = log |μ|², where |μ|² has a scaled noncentral χ² distribution."""
    return stats.ncx2.logpdf(np.exp(y), len(means), means @ means / SD**2, scale=SD**2) + y


def compute_log_maximum_density(y, means):
    log_cdfs = stats.norm.logcdf(y[:, None], means, SD)
    log_hazards = stats.norm.logpdf(y[:, None], means, SD) - log_cdfs
    return log_cdfs.sum(1) + special.logsumexp(log_hazards, 1)


class Case(NamedTuple):
    estimator_class: type
    size: int
    psi: Callable
    compute_log_density: Callable  # of y, the unconstrained ψ
    max_error: float
    traced_rule: Rule | None = None


CASES = {
    "linear slices": Case(SliceQuadrature, 3, jnp.sum, compute_log_sum_density, 0.01),
    "curved slices": Case(
        SliceQuadrature, 2, lambda mu: jnp.exp(mu).prod(), compute_log_sum_density, 1e-3
    ),
    "change of variables": Case(
        ChangeOfVariables,
        2,
        lambda mu: mu[0] ** 2,
        lambda y, means: compute_log_square_density(y, means[:1]),
        1e-3,
    ),
    "parallel lines": Case(LineSampling, 3, jnp.max, compute_log_maximum_density, 0.05),
    # Rays share the adaptation stages of parallel lines, which are slow to compile.
    "rays": Case(
        LineSampling, 3, lambda mu: mu @ mu, compute_log_square_density, 0.01, Rule("coarse")
    ),
}


@pytest.fixture(scope="module", params=CASES)
def planned(request):
    """The case, its estimator of the posterior, and the log integral of that posterior."""
    case = CASES[request.param]
    with use_precision():
        problem = build_problem(known.means(case.size), DATA[: case.size], case.psi)
        problem, options, states, _ = prepare_problem(problem, build_options(problem, None, None))
        modes = [find_modes_per_configuration(problem, state, options.method) for state in states]
        estimator = plan_estimators(problem, modes, options, "psi").marginals[1]
        log_maximum = states[1].mode_search.best.value
    assert type(estimator) is case.estimator_class
    return case, estimator, log_maximum + case.size * np.log(2 * np.pi * SD**2) / 2


def test_the_error_covers_the_closed_form_for_the_first_rules(planned):
    case, estimator, log_total = planned
    expected = case.compute_log_density(Y, DATA[: case.size] / 2) + log_total
    for rule in estimator.rules[:3]:
        with use_precision():
            value, error, deviations = estimator.integrate(Y, rule, TARGET_ERROR)
        error = error + compute_monte_carlo_error(deviations)
        assert (abs(value - expected) <= error + 1e-6).all() and error.max() <= case.max_error


def test_jit_and_vmap_repeat_the_eager_estimate(planned):
    case, estimator, _ = planned
    rule = case.traced_rule or estimator.rules[0]

    def integrate(estimator, y):
        return estimator.integrate(y, rule, TARGET_ERROR)

    with use_precision():
        eager = integrate(estimator, Y)
        traced = jax.jit(jax.vmap(integrate, (None, 0)))(estimator, Y.reshape(2, 2))
    for actual, expected in zip(traced, eager, strict=True):
        np.testing.assert_allclose(np.reshape(actual, expected.shape), expected, atol=1e-6)


@pytest.mark.parametrize(
    "planned", [n for n in CASES if CASES[n].estimator_class is not LineSampling], indirect=True
)
def test_reweighted_nodes_give_the_derivative_in_the_data(planned):
    case, estimator, _ = planned
    model, data = known.means(case.size), DATA[: case.size]
    contrast = np.array([1.0, -2, 3, -2])  # cancels the normalising constant

    def compute_contrast(data, estimator):
        density = build_problem(model, data, case.psi).posterior.function
        nodes = WeightedNodes.from_log_terms(*estimator.points(jnp.asarray(Y), True))
        log_terms = evaluate_log_integrand(density, None, nodes.x)
        return contrast @ nodes.compute_log_integral_perturbation(log_terms)

    with use_precision():
        gradient = jax.jit(jax.grad(compute_contrast))(data, estimator)
    steps = 1e-5 * np.eye(case.size)
    forward, backward = (
        np.array([contrast @ case.compute_log_density(Y, x / 2) for x in data + sign * steps])
        for sign in (1, -1)
    )
    np.testing.assert_allclose(gradient, (forward - backward) / 2e-5, atol=1e-4)
