"""Cells, the η-regularized loss and Bayes rules."""

import known
import numpy as np
import pytest
from known import assert_logs, log_cell_masses
from scipy import stats

import rbjax as rb

CONJUGATE = {
    "beta": (
        known.coin(0.5, 5),
        np.array([13, 20]),
        0.01,
        stats.beta(0.5, 5),
        stats.beta(13.5, 12),
    ),
    "gamma": (
        known.counts(),
        np.array([3, 0, 7]),
        0.1,
        stats.gamma(2),
        stats.gamma(12, scale=0.25),
    ),
    "normal": (known.means(se=0.5), 3.0, 0.05, stats.norm(), stats.norm(2.4, 0.2**0.5)),
}


@pytest.mark.parametrize("family", CONJUGATE)
def test_cell_masses_with_their_tails(family):
    model, data, width, prior, posterior = CONJUGATE[family]
    cells = rb.infer(model, data).cells(width)
    assert (cells.edges[0], cells.edges[-1]) == prior.support()
    assert_logs(cells.log_prior, log_cell_masses(prior, cells.edges))
    assert_logs(cells.log_posterior, log_cell_masses(posterior, cells.edges))


def test_cells_far_beyond_both_densities():
    cells = rb.infer(known.means(), 1.0).cells(1.0, span=(-60, 45))
    assert_logs(cells.log_prior, log_cell_masses(stats.norm(), cells.edges))
    assert_logs(cells.log_posterior, log_cell_masses(stats.norm(0.5, 0.5**0.5), cells.edges))


@pytest.mark.parametrize("eta", [0, 0.05, 0.2, 1])
def test_risks_against_the_loss_matrix(eta):
    prior, posterior = np.random.default_rng(3).dirichlet(np.ones(7), 2)
    risks = posterior @ ((1 - np.eye(7)) / np.maximum(eta, prior)[:, None])
    belief, loss = rb.from_masses(prior, posterior), rb.PriorLoss(eta=eta)
    np.testing.assert_allclose(rb.posterior_risks(belief.cells(), loss), risks)
    rule = rb.bayes_rule(belief.cells(), loss)
    assert (rule.action, rule.risk) == pytest.approx((risks.argmin(), risks.min()))


WIDTHS = 0.1 / 2 ** np.arange(10)


@pytest.mark.parametrize("eta", [None, lambda width: width**3 / 10])
def test_rules_tend_to_the_lrse_as_eta_shrinks(eta):
    rules = rb.bayes_rules(rb.infer(known.coin(), np.array([13, 20])), WIDTHS, eta)
    assert (abs(rules.actions - 0.65) <= WIDTHS).all()
    assert (np.diff(rules.etas) < 0).all()


def test_rules_tend_to_map_with_eta_fixed():
    rules = rb.bayes_rules(rb.infer(known.coin(), np.array([13, 20])), WIDTHS, eta=0.01)
    assert (abs(rules.actions - 14 / 25)[-4:] <= WIDTHS[-4:]).all()


def test_rules_reach_an_lrse_where_the_posterior_has_no_mass():
    rules = rb.bayes_rules(rb.infer(known.means(), 12.0), [1, 0.3, 0.1, 0.01])
    assert rules.actions[-1] == pytest.approx(12, abs=0.01)


def test_rules_can_keep_their_cells():
    model, data, width, _, posterior = CONJUGATE["beta"]
    rules = rb.bayes_rules(rb.infer(model, data), [4 * width, width], keep_cells=True)
    assert [len(cells.points) for cells in rules.cells] == [25, 100]
    for cells in rules.cells:
        assert_logs(cells.log_posterior, log_cell_masses(posterior, cells.edges))


def test_one_pass_equals_each_width_alone():
    belief = rb.infer(known.counts(), np.array([3, 0, 7]))
    rules = rb.bayes_rules(belief, [0.4, 0.25, 0.1], eta=1e-3, span=(0, 20))
    for width, action, risk in zip(rules.widths, rules.actions, rules.risks, strict=True):
        rule = rb.bayes_rule(belief.cells(width, span=(0, 20)), rb.PriorLoss(1e-3))
        assert (rule.action, rule.risk) == pytest.approx((action, risk), rel=1e-6)
