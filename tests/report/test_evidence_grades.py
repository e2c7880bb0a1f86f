"""The printed grade and the probabilities of an assessment, against closed forms."""

import jax
import known
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import rbjax as rb
from rbjax import regression as rg


def build_normal_belief(estimate, standard_error):
    """Return the belief about a mean with a N(0, 1) prior, and its posterior distribution."""
    posterior = rg.posterior(rg.Ridge(standard_error**2), [1.0], [estimate], standard_error)
    mean, scale = known.normal_update(estimate, se=standard_error)
    return posterior.coefficient(0), stats.norm(mean, scale)


@pytest.mark.parametrize(
    ("prior", "bayes_factor", "expected"),
    [
        (0.5, 1.3, "weak evidence for"),
        (0.99, 2, "weak evidence for"),
        (0.99, 4, "moderate evidence for"),
        (0.5, 12, "moderate evidence for"),
        (0.5, 40, "strong evidence for"),
        (1e-4, 500, "weak evidence for"),
        (1 - 1e-7, 100, "strong evidence for"),
        (0.3, 1, "evidence neither for nor against"),
    ],
)
def test_discrete_grade_is_symmetric_in_the_complement(prior, bayes_factor, expected):
    belief = rb.from_masses([1 - prior, prior], [1 - prior, prior * bayes_factor])
    for assessment in belief.assess(1), belief.assess(among=[1]), belief.assess(between=(0.5, 2)):
        assert str(assessment).startswith(f"The data are {expected} ψ")
        assert_allclose(assessment.prior_probability, prior)
        assert_allclose(assessment.posterior_probability, 1 / (1 + (1 / prior - 1) / bayes_factor))
    assert expected.replace("evidence for", "evidence against") in str(belief.assess(0))


def test_interval_sentence_has_probabilities_and_strength_is_unchanged():
    belief, posterior = build_normal_belief(0.4, 2.0)
    assessment = belief.assess(between=(0, np.inf))
    assert "weak evidence for" in str(assessment) and assessment.strength == pytest.approx(1)
    assert f"prior probability 0.5, posterior probability {posterior.sf(0):.3g})" in str(assessment)
    assert "neither" in str(belief.assess(between=(-np.inf, np.inf)))


@pytest.mark.parametrize(
    ("estimate", "standard_error", "value", "expected"),
    [
        (0.1, 5.0, 0.1, "weak evidence for"),
        (0.1, 5.0, 2.5, "weak evidence against"),
        (0.1, 0.25, 0.1, "moderate evidence for"),
        (0.1, 0.05, 0.1, "strong evidence for"),
        (0.1, 0.05, 0.2, "weak evidence for"),
        (1.0, 0.25, 0.0, "strong evidence against"),
    ],
)
def test_point_grade_needs_both_ratio_and_strength(estimate, standard_error, value, expected):
    assessment = build_normal_belief(estimate, standard_error)[0].assess(value)
    assert expected in str(assessment)
    assert assessment.prior_probability == assessment.posterior_probability == 0


def test_probabilities_under_jit_vmap_and_grad():
    def assess_positive(estimate):
        belief = rg.posterior(rg.Ridge(1.0), [1.0], [estimate], 1.0).coefficient(0)
        assessment = belief.assess(between=(0, np.inf))
        return assessment.posterior_probability, assessment.prior_probability

    estimates = np.array([-1.0, 0.6])
    batched = jax.jit(jax.vmap(jax.value_and_grad(assess_positive, has_aux=True)))
    (posterior, prior), gradient = batched(estimates)
    assert_allclose(prior, 0.5, rtol=1e-5)
    assert_allclose(posterior, stats.norm.cdf(estimates / 2**0.5), rtol=1e-5)
    assert_allclose(gradient, stats.norm.pdf(estimates / 2**0.5) / 2**0.5, rtol=1e-4)


def test_invalid_traced_result_claims_no_evidence():
    assess = jax.jit(rb.from_masses([1, 2, 1], [1, 1, 6]).assess)
    assert "moderate evidence for the hypothesis" in str(assess(2))
    assert "evidence" not in str(assess(7))


@pytest.mark.parametrize("has_prior_draws", [False, True])
def test_sets_from_draws(has_prior_draws):
    rng, posterior = np.random.default_rng(0), stats.norm(0.6, 0.1)
    prior = rng.normal(size=4000) if has_prior_draws else stats.norm()
    belief = rb.from_draws(posterior.rvs(4000, rng), prior)
    for assess in belief.assess, jax.jit(belief.assess):
        assessment = assess(between=(0.5, np.inf))
        assert_allclose(assessment.prior_probability, stats.norm.sf(0.5), atol=0.02)
        assert_allclose(assessment.posterior_probability, posterior.sf(0.5), atol=0.02)
        assert "moderate evidence for" in str(assessment)
    assert belief.assess(0).prior_probability == belief.assess(0).posterior_probability == 0
    assert "too large to tell" in str(belief.assess(0.38))
    positive = str(belief.assess(between=(0, np.inf)))
    assert "strong evidence for" in positive and "Bayes factor above" in positive
    unvisited = belief.assess(between=(-0.1, 0.1))
    assert_allclose(unvisited.prior_probability, 0.0797, atol=0.01)
    assert np.isnan(unvisited.posterior_probability) and "strong" not in str(unvisited)
    assert "posterior probability below 0.00" in str(unvisited)


def test_error_of_few_draws_lowers_the_grade():
    def assess_counts(repeat_count):
        draws = np.random.default_rng(0).permutation(np.repeat(np.arange(100) < 96, repeat_count))
        return rb.from_draws(draws, stats.bernoulli(0.5)).assess(True)

    assert_allclose(assess_counts(1).posterior_probability, 0.96)
    assert "moderate evidence for" in str(assess_counts(1))
    assert "strong evidence for" in str(assess_counts(400))


def test_prior_mass_far_from_the_draws_is_counted():
    draws, prior = np.random.default_rng(0).poisson(5, 4000), stats.geom(1e-6, loc=-1)
    belief = rb.from_draws(draws, prior)
    tail = belief.assess(between=(8, np.inf))
    assert_allclose(tail.prior_probability, prior.sf(7))
    assert_allclose(belief.assess(between=(0, 7)).bayes_factor, 1 / tail.bayes_factor)
    point = belief.assess(5)
    assert_allclose(point.bayes_factor, point.posterior_odds * (1 / prior.pmf(5) - 1))
    lower, upper = belief.assess(between=(8, 1e6)).log_prior_probability_bounds
    assert lower < prior.logcdf(1e6) < upper + 1e-9


def test_summary_has_probabilities_and_omits_extrapolated_endpoints():
    draws = np.random.default_rng(0).normal(6, 0.5**0.5, 4000)
    beliefs = {"k": rb.from_masses([1, 2, 1], [1, 1, 6]), "x": rb.from_draws(draws, stats.norm())}
    table = rb.summary(beliefs, at={"k": 2})
    columns = ["bayes_factor", "prior_probability", "posterior_probability"]
    assert_allclose(table.loc["k", columns], [9, 0.25, 0.75])
    assert np.isnan(table.loc["x", "upper"]) and np.isfinite(table.loc["x", "lower"])
