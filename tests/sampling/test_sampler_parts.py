"""The parts of the sampler, each against an independent calculation."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import interpolate, stats

import rbjax as rb
from rbjax.model.structure import build_problem
from rbjax.sampling.centering import CenteringParameters, build_centering
from rbjax.sampling.control_variates import ControlBasis, WindowHistograms
from rbjax.sampling.hmc import Draws, Point, Windows
from rbjax.sampling.preconditioner import fit_preconditioner
from rbjax.sampling.spline_fit import build_knots, evaluate_basis, fit_splines
from rbjax.sampling.umbrella import StoppingRule


def test_the_preconditioner_recovers_a_normal_covariance_from_points_that_are_not_draws():
    generator = np.random.default_rng(0)
    root = generator.normal(size=(6, 6)) * np.logspace(-3, 3, 6)[:, None]
    covariance = root @ root.T
    offsets = generator.uniform(-1, 1, (40, 6)) @ root.T * generator.uniform(1, 2, 6)
    gradients = -np.linalg.solve(covariance, offsets.T).T
    preconditioner = fit_preconditioner(offsets, gradients, np.ones(6))
    whitened = preconditioner.whiten(root.T)
    np.testing.assert_allclose(whitened.T @ whitened, np.eye(6), atol=1e-3)
    np.testing.assert_allclose(preconditioner.apply(whitened), root.T)


@pytest.mark.parametrize("is_derivative", [False, True])
def test_the_spline_basis_matches_scipy(is_derivative):
    knots, points = np.array([-1.0, 0, 0.3, 1, 4]), np.linspace(-2, 5, 29)
    expected = interpolate.BSpline(np.pad(knots, 3, "edge"), np.eye(7), 3)(points, is_derivative)
    np.testing.assert_allclose(evaluate_basis(knots, points, is_derivative), expected, atol=1e-10)


def test_score_matching_recovers_a_log_density_from_exact_window_distributions():
    density, centers = stats.loggamma(2.0), np.linspace(-4, 2, 16)
    windows = Windows(centers, 2 - np.exp(centers), np.full(16, 9.0))
    points = centers[:, None] + np.linspace(-2, 2, 60)
    weights = density.pdf(points) * np.exp(windows.compute_bias(points.T).T)
    weights = np.repeat((weights / weights.sum(1, keepdims=True))[:, None], 2, 1)
    knots = build_knots(centers, np.full(16, 0.3))
    for fit in fit_splines(knots, windows, points, weights):
        actual = evaluate_basis(knots, centers) @ fit.coefficients
        assert np.ptp(actual - density.logpdf(centers)) < 2e-3


@pytest.mark.parametrize("lower_bound", [-np.inf, 0.0])
def test_control_variates_remove_variance_and_are_dropped_at_a_boundary(lower_bound):
    density = stats.truncnorm(lower_bound, np.inf)
    x = density.rvs((8, 2000, 1), random_state=0)
    zeros, ones = np.zeros((1, 1)), np.ones((1, 1))
    basis = ControlBasis(
        zeros[None], zeros, ones, ones[None], ones[None], zeros[:, :0], np.arange(0)
    )
    histograms, y = WindowHistograms(basis), x[..., 0]
    histograms.add_draws(Draws(Point(x, y, -x, y), 1 + 0 * x, 1 + 0 * y, None, y > np.inf))
    means = histograms.estimate_weights()[0] @ histograms.points[0]
    assert means == pytest.approx(density.mean(), abs=0.05 if lower_bound == 0 else 1e-3)


def sample_nested_effects(y, is_centered):
    mean, scales = sample("mean", dist.Normal()), sample("scales", dist.HalfNormal().expand([2]))
    schools = sample("schools", dist.Normal(mean, scales[0]).expand([2]))
    if is_centered:
        pupils = sample("pupils", dist.Normal(schools.repeat(2), scales[1]))
    else:
        pupils = schools.repeat(2) + scales[1] * sample("pupils", dist.Normal().expand([4]))
    sample("y", dist.Normal(pupils[:, None], 1), obs=y)


@pytest.mark.parametrize("is_centered", [False, True])
def test_centering_is_a_bijection_that_can_remove_the_prior_funnels(float64, is_centered):
    model, data = rb.from_numpyro(sample_nested_effects, np.ones((4, 3)), is_centered)
    problem, generator = build_problem(model, data, "mean"), np.random.default_rng(1)
    centering = build_centering(problem, np.ones(9, bool))
    assert centering.spans == ((3, 5), (5, 9))

    @jax.jit
    def evaluate(parameters, position):
        transform = type(centering)(centering.moments, centering.spans, parameters)
        x, log_jacobian, _ = transform(position)
        jacobian = jax.jacfwd(lambda position: transform(position)[0])(position)
        return problem.prior(x), log_jacobian, jacobian

    position = generator.normal(size=9)
    _, log_jacobian, jacobian = evaluate(CenteringParameters(*generator.random((4, 9))), position)
    np.testing.assert_allclose(log_jacobian, np.linalg.slogdet(jacobian)[1])
    # With the whole precision from the prior, the latents are standard normal at any scales.
    parameters = CenteringParameters(*np.ones((4, 9)))
    log_prior = sum(evaluate(parameters, position)[:2])
    scales = np.exp(position[1:3])
    expected = stats.norm.logpdf(np.delete(position, [1, 2])).sum()
    np.testing.assert_allclose(
        log_prior, expected + np.log(stats.halfnorm.pdf(scales) * scales).sum()
    )


def test_an_effect_that_is_indexed_before_it_is_scaled_is_centered(float64):
    def sample_groups(group, y):
        tau, z = sample("tau", dist.HalfNormal()), sample("z", dist.Normal().expand([3]))
        sample("y", dist.Normal(1 + tau * z[group]), obs=y)

    model, data = rb.from_numpyro(sample_groups, np.array([0, 0, 1, 2, 2]), np.ones(5))
    (moments,) = build_centering(build_problem(model, data, "tau"), np.ones(4, bool)).moments
    expected = np.outer([0, 1, 0, np.exp(0.5)], np.ones(3))
    np.testing.assert_allclose(moments(np.array([0.5, 1, 2, 3])), expected)


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ([0.008, 0.004], 1),  # at the target
        ([0.02, 0.01], 4.4),  # the target is affordable
        ([0.1, 0.02], 4.4),  # only the tolerance is
        ([9.0, 0.1], 4.4),  # and only in the narrower range
        ([9.0, 0.04], 1),  # which meets it
        ([9.0, 9.0], 1),  # not at all
    ],
)
def test_the_stopping_rule_spends_only_on_errors_within_reach(errors, expected):
    rule = StoppingRule(target_error=0.01, target_work=60, max_error=0.05, max_work=100)
    assert rule.select_growth(np.array(errors), 10, 10) == pytest.approx(expected)
