"""The limits of Bayes rules and loss regions, and the hpd tail probability."""

import functools

import jax
import known
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import rbjax as rb

POSTERIOR = stats.beta(15, 12)
N = np.arange(200)
COUNT_PRIOR = stats.poisson(2).pmf(N)
COUNT_RATIO = stats.binom(N, 0.35).pmf(4) / (COUNT_PRIOR @ stats.binom(N, 0.35).pmf(4))


@functools.cache
def coin():
    return rb.infer(known.coin(), np.array([13, 20]))


@functools.cache
def count(observed=4):
    def model():
        n = numpyro.sample("n", dist.Poisson(2.0))
        distribution = dist.Binomial(n, 0.35) if observed else dist.Bernoulli(1 / (n + 2))
        numpyro.sample("seen", distribution, obs=observed)

    return rb.infer(*rb.from_numpyro(model), "n")


def test_rules_on_a_countable_space_converge_to_the_lrse():
    etas = 10.0 ** -np.arange(10)
    rules = rb.bayes_rules(count(), eta=etas)
    scores = COUNT_RATIO * COUNT_PRIOR / np.maximum(etas[:, None], COUNT_PRIOR)
    assert_array_equal(rules.actions, scores.argmax(1))
    assert_allclose(rules.risks, scores.sum(1) - scores.max(1), 1e-6)
    assert rules.actions[0] == count().map == 5
    assert_array_equal(rules.actions == 11, etas <= COUNT_PRIOR[11])


def test_rules_diverge_with_an_lrse_at_infinity():
    assert (np.diff(rb.bayes_rules(count(0), eta=[1e-2, 1e-9, 1e-30]).actions) > 0).all()
    with pytest.raises(rb.AccuracyError, match="larger eta"):
        rb.bayes_rules(count(0), eta=[0.1, 0])


def test_regions_on_a_countable_space_reach_the_credible_region():
    result = rb.loss_regions(count(), eta=[1, 1e-30], gamma=0.5)
    hpd, credible = count().hpd_region(0.5), count().credible_region(0.5)
    assert_array_equal(result.regions[0].intervals, hpd.intervals)
    assert_array_equal(result.regions[1].intervals, credible.intervals)
    in_difference = hpd.contains(N) != credible.contains(N)
    assert_allclose(result.differences, [COUNT_PRIOR * COUNT_RATIO @ in_difference, 0], 1e-6)


def test_ball_rules_tend_to_map():
    radii = np.array([0.3, 0.1, 0.03, 0.001])
    rules = rb.ball_rules(coin(), radii)
    for radius, action, risk in zip(radii, rules.actions, rules.risks, strict=True):
        # The best interval has the same density at both ends.
        def compute_derivative(a, radius=radius):
            return POSTERIOR.pdf(a + radius) - POSTERIOR.pdf(a - radius)

        assert action == pytest.approx(
            optimize.brentq(compute_derivative, 0.4, 0.65), abs=radius / 7.5
        )
        expected = POSTERIOR.cdf(action - radius) + POSTERIOR.sf(action + radius)
        assert risk == pytest.approx(expected, rel=1e-3)
    assert rules.actions[-1] == pytest.approx(14 / 25, abs=2e-4)
    belief = rb.from_masses(np.ones(5), [4, 0, 3, 2, 3])
    assert_array_equal(rb.ball_rules(belief, [2, 1, 0.5]).actions, [2, 3, 0])


def test_regions_tend_to_the_credible_region_as_eta_and_the_cells_shrink():
    widths = 0.1 / 4 ** np.arange(5)
    result = rb.loss_regions(coin(), widths, lambda width: width**3, gamma=0.9)
    for region, difference in zip(result.regions, result.differences, strict=True):
        region_cdf, limit = POSTERIOR.cdf(region.intervals), POSTERIOR.cdf(result.limit.intervals)
        assert difference == pytest.approx(abs(region_cdf - limit).sum(), rel=1e-3)
    assert (result.differences < 3 * widths).all()
    fixed = rb.loss_regions(coin(), widths, eta=0.01, gamma=0.9)
    assert_allclose(fixed.regions[-1].intervals, coin().hpd_region(0.9).intervals, atol=widths[-1])
    assert fixed.differences[-1] > 0.05


def test_limits_under_jit():
    @jax.jit
    def compute_limits(belief):
        regions = rb.loss_regions(belief, [0.02], span=(0, 1))
        ball = rb.bayes_rule(regions.regions[0].cells, rb.BallLoss(0.15))
        return regions.differences, ball.action, ball.risk, belief.hpd_tail(0.4)

    for actual, expected in zip(
        compute_limits(coin()), compute_limits.__wrapped__(coin()), strict=True
    ):
        assert_allclose(actual, expected, 1e-3)


def test_hpd_tail_probability():
    values = np.array([-20, 0, 2, 2.4, 3, 9])
    expected = np.log(2) + stats.norm.logsf(abs(values - 2.4) / 0.2**0.5)
    normal = rb.infer(known.means(se=0.5), 3.0)
    known.assert_logs([normal.log_hpd_tail(value) for value in values], expected)
    other = optimize.brentq(lambda p: POSTERIOR.pdf(p) - POSTERIOR.pdf(0.3), 0.56, 1)
    expected = POSTERIOR.cdf(0.3) + POSTERIOR.sf(other)
    assert coin().hpd_tail(0.3) == pytest.approx(expected, rel=1e-3)
    assert_allclose(coin().hpd_tail([0, 1]), 0, atol=1e-30)
    belief = rb.from_masses([1, 2, 3, 4], [1, 3, 3, 0])
    assert_allclose(belief.hpd_tail([0, 1, 2, 3]), [1 / 7, 1, 1, 0])
    masses = COUNT_PRIOR * COUNT_RATIO
    for n in (2, 9, 150):
        assert_allclose(count().hpd_tail(n), masses[masses <= masses[n]].sum(), 1e-6)


INVALID_CALLS = {
    "list of widths": lambda: rb.bayes_rules(coin()),
    "need a width": lambda: rb.loss_regions(coin(), eta=[0.1]),
    "radii must be positive": lambda: rb.ball_rules(coin(), [0.1, 0]),
    "on a belief": lambda: rb.ball_rules(coin().cells(0.1), [0.1]),
    "gamma is a probability": lambda: rb.loss_regions(coin(), [0.1], gamma=0),
    "outside the support": lambda: coin().hpd_tail(2),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_input_raises(message):
    with pytest.raises(rb.InputError, match=message):
        INVALID_CALLS[message]()
