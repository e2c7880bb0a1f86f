"""The examples run, and give the results that they state."""

import numpy as np
import pytest
from known import example
from scipy import integrate, stats


def test_the_bayes_rules_converge_to_the_lrse():
    variables = example("darwin_maize")
    assert (abs(variables["rules"].actions - variables["belief"].lrse) <= variables["widths"]).all()


def test_eight_schools():
    variables = example("eight_schools")

    def compute_likelihood(tau):
        covariance = np.diag(variables["ERRORS"] ** 2 + tau**2) + 25
        return stats.multivariate_normal.pdf(variables["EFFECTS"], cov=covariance) * 1e14

    evidence = integrate.quad(
        lambda s: compute_likelihood(s) * stats.halfcauchy.pdf(s, 0, 5), 0, 500
    )[0]
    assert variables["belief"].ratio(0) == pytest.approx(compute_likelihood(0) / evidence, rel=0.01)


def test_the_risk_difference_is_near_the_stratified_one():
    stratified = (357 * (81 / 87 - 234 / 270) + 343 * (192 / 263 - 55 / 80)) / 700
    lrse = example("kidney_stones")["beliefs"]["risk difference"].lrse
    assert lrse == pytest.approx(stratified, abs=0.01)


def test_the_nile_changed_in_1899():
    assert example("nile")["belief"].lrse == 1899


def test_the_prior_based_loss_lowers_the_sum_of_the_error_rates():
    plain, wrapped, network, trained = map(sum, example("rare_classes")["errors"].values())
    assert wrapped < plain and trained < network


def test_draws_of_another_sampler():
    variables = example("another_sampler")
    draws, belief = variables["posterior"]["quotient"], variables["beliefs"]["quotient"]
    expected = (draws > 1).mean() / 0.5
    assert belief.assess(between=(1, np.inf)).ratio == pytest.approx(expected, rel=0.03)


def test_descent_lowers_the_bias():
    biases = example("dose_design")["biases"]
    assert biases[-1] < biases[0] / 2
