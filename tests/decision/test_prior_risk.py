"""Exact prior risks: worked examples, and properties against brute force."""

import itertools

import jax
import known
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import rbjax as rb

LRSE, MAP = rb.PriorLoss(), rb.ZeroOneLoss()
TEST = np.array([[0.95, 0.05], [0.2, 0.8]])  # [healthy or ill, negative or positive]


def build_random_problem(seed):
    rng = np.random.default_rng(seed)
    values, outcomes = rng.integers(2, 5), rng.integers(2, 6)
    return rng.dirichlet(np.full(values, 0.5)), rng.dirichlet(np.ones(outcomes), values)


def compute_brute_force_risks(prior, table, matrix, rules):
    """The prior risk of each rule [rule, outcome], for a loss matrix [truth, action]."""
    return np.einsum("v,vx,vrx->r", prior, table, matrix[:, rules])


@pytest.mark.parametrize("prevalence", [1e-12, 0.01, 0.0566, 1 / 17 - 1e-9, 1 / 17 + 1e-9, 0.3])
def test_diagnostic_test(prevalence):
    experiment = rb.Experiment.from_table([1 - prevalence, prevalence], TEST)
    lrse_risk, map_risk = (rb.prior_risk(experiment, LRSE, rule) for rule in (LRSE, MAP))
    assert_allclose(lrse_risk.error_rates, [0.05, 0.2])
    assert lrse_risk.risk == pytest.approx(0.25)
    assert_array_equal(map_risk.actions, [0, prevalence > 1 / 17])
    assert map_risk.risk == pytest.approx(0.25 if prevalence > 1 / 17 else 1)
    assert rb.prior_risk(experiment, MAP).uniformly_unbiased == (prevalence > 1 / 17)


def test_diagnostic_test_under_jit_and_vmap():
    def experiment(prevalence):
        return rb.Experiment.from_table([1 - prevalence, prevalence], TEST)

    prevalences = np.array([0.058, 0.059, -0.1])
    result = jax.jit(jax.vmap(lambda p: rb.prior_risk(experiment(p), LRSE, MAP)))(prevalences)
    assert_allclose(result.risk, [1, 0.25, np.nan], 1e-5)
    assert_array_equal(result.reliable, [True, True, False])


@pytest.mark.parametrize("seed", range(25))
def test_properties_of_random_finite_problems(seed):
    prior, table = build_random_problem(seed)
    experiment, (values, outcomes) = rb.Experiment.from_table(prior, table), table.shape
    rules = np.array(list(itertools.product(range(values), repeat=outcomes)))
    zero_one_costs = 1 - np.eye(values)
    prior_loss_risks, zero_one_risks = (
        compute_brute_force_risks(prior, table, m, rules)
        for m in (zero_one_costs / prior[:, None], zero_one_costs)
    )
    lrse, mode = rb.prior_risk(experiment, LRSE), rb.prior_risk(experiment, MAP)
    assert_array_equal(lrse.actions, table.argmax(0))
    assert (lrse.risk, mode.risk) == pytest.approx((prior_loss_risks.min(), zero_one_risks.min()))
    assert lrse.risk == pytest.approx(lrse.error_rates.sum())
    assert lrse.uniformly_unbiased and (lrse.margins >= 0).all() and mode.unbiased
    assert rb.prior_risk(experiment, MAP, LRSE).uniformly_unbiased
    for i in np.random.default_rng(seed).choice(len(rules), 4):
        upper, lower = (rb.prior_risk(experiment, loss, rules[i]).risk for loss in (LRSE, MAP))
        assert (upper, lower) == pytest.approx(
            (prior_loss_risks[i], zero_one_risks[i])
        ) and upper >= lower

    posterior = prior * table[:, 0] / (prior @ table[:, 0])
    risks, gamma = posterior @ (zero_one_costs / prior[:, None]), (seed + 0.5) / 25
    level = min(level for level in risks if posterior[risks <= level].sum() >= gamma)
    credible = rb.from_masses(prior, posterior).credible_region(gamma)
    assert_array_equal(credible.contains(np.arange(values)), risks <= level)
    assert_array_equal(rb.loss_region(experiment.cells(0), LRSE, gamma).members, risks <= level)


@pytest.mark.parametrize("seed", range(6))
def test_any_loss_and_rule_against_the_definitions(seed):
    (prior, table), rng = build_random_problem(seed), np.random.default_rng(seed)
    experiment, (values, outcomes) = rb.Experiment.from_table(prior, table), table.shape
    h, own = rng.random(values), rng.random((values, values))
    differences = np.arange(values)[:, None] - np.arange(values)
    rules = np.array(list(itertools.product(range(values), repeat=outcomes)))
    for loss, matrix in [
        (rb.WeightedLoss(h), h[:, None] * (differences != 0)),
        (rb.BallLoss(1), 1.0 * (abs(differences) > 1)),
        (rb.CustomLoss(own), own),
    ]:
        minimum = compute_brute_force_risks(prior, table, matrix, rules).min()
        assert rb.prior_risk(experiment, loss).risk == pytest.approx(minimum)
        rule = rng.integers(values, size=outcomes)
        result, costs = rb.prior_risk(experiment, loss, rule), matrix[:, rule]
        assert_allclose(result.risks, (table * costs).sum(1))
        assert_allclose(result.error_rates, (table * (differences[:, rule] != 0)).sum(1))
        margin = prior @ costs @ (prior @ table) - prior @ result.risks
        assert result.margin == pytest.approx(margin) and result.unbiased == (margin > -1e-12)


def build_binomial_model(k=None):
    numpyro.sample("k", dist.Binomial(6, numpyro.sample("p", dist.Beta(2, 5))), obs=k)


def test_continuous_quantity_from_a_model():
    model, k = rb.from_numpyro(build_binomial_model, 0)[0], np.arange(7)
    experiment = rb.Experiment.from_model(model, {"k": k}, "p", width=0.002)
    assert_allclose(np.exp(experiment.log_predictive), stats.betabinom(6, 2, 5).pmf(k), 1e-3)
    variance = stats.beta(2, 5).var()
    mean = rb.prior_risk(experiment, rb.QuadraticLoss())
    assert_allclose(mean.actions, (k + 2) / 13, 1e-3)
    assert (mean.risk, mean.margin) == pytest.approx((variance * 7 / 13, variance * 12 / 13), 1e-3)
    proportion, p = rb.prior_risk(experiment, rb.QuadraticLoss(), k / 6), experiment.prior.points
    # Given a cell, p has the prior truncated to that cell.
    nodes, weights = np.polynomial.legendre.leggauss(5)
    within = p[:, None] + 0.001 * nodes
    risks = within * (1 - within) / 6 + (within - p[:, None]) ** 2
    assert_allclose(
        proportion.risks, np.average(risks, 1, weights * stats.beta(2, 5).pdf(within)), 1e-3
    )
    assert_allclose(rb.prior_risk(experiment, LRSE).actions, k / 6, atol=0.002)
    with pytest.raises(rb.InputError, match="List every outcome"):
        rb.Experiment.from_model(model, [{"k": i} for i in (0, 1, 2, 3, 4, 5, 5)], "p", 0.1)


def test_hypothesis_from_a_model():
    model, k = rb.from_numpyro(build_binomial_model, 0)[0], np.arange(7)
    experiment = rb.Experiment.from_model(model, {"k": k}, lambda theta: theta["p"] > 0.5)
    above = stats.beta(2 + k, 11 - k).sf(0.5)
    table = np.stack([1 - above, above]) * stats.betabinom(6, 2, 5).pmf(k)
    table /= table.sum(1, keepdims=True)
    assert_allclose(np.exp(experiment.log_likelihood.T), table, 1e-3)
    assert rb.prior_risk(experiment, LRSE).risk == pytest.approx(table.min(0).sum(), 1e-3)


def test_ordinary_tables():
    prior = pd.Series({"ill": 1, "gone": 0, "healthy": 99})
    table = pd.DataFrame(np.float32([*TEST, [1, 0]]), ["healthy", "ill", "gone"])
    result = rb.prior_risk(rb.Experiment.from_table(prior, table, [7, 5, 2]), LRSE)
    assert_array_equal(result.actions, [2, 7])
    assert_allclose(result.error_rates, [0.05, 0.2], 1e-6)
    impossible = rb.Experiment.from_table([1, 9], np.c_[TEST, [0, 0]].tolist())
    result = rb.prior_risk(impossible, LRSE)
    assert result.risk == pytest.approx(0.25) and result.uniformly_unbiased
    with pytest.raises(rb.InputError, match="impossible"):
        impossible.cells(2)


INVALID_CALLS = {
    "must sum to 1": lambda e: rb.Experiment.from_table([1, 1], TEST.T),
    "a row for each of 3": lambda e: rb.Experiment.from_table([1, 1, 1], TEST),
    "not be negative": lambda e: rb.Experiment.from_table([1, 1], [[2, -1], [0, 1]]),
    "each of 2 outcomes": lambda e: rb.prior_risk(e, MAP, [0, 1, 1]),
    "takes an rb.Experiment": lambda e: rb.prior_risk(TEST, MAP),
    "must be 0 to 1": lambda e: e.cells(2),
    "of one shape": lambda e: rb.Experiment.from_model(known.coin(), [[1, 2], [1]]),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_input_raises(message):
    with pytest.raises(rb.InputError, match=message):
        INVALID_CALLS[message](rb.Experiment.from_table([1, 1], TEST))
