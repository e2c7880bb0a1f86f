"""Beliefs from draws, against the exact densities that the draws came from."""

import jax
import matplotlib
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import signal, stats

import rbjax as rb

N = stats.norm
DRAW_COUNT = 4000
QUANTILES = np.array([0.025, 0.1, 0.3, 0.5, 0.7, 0.9, 0.975])
PAIRS = {
    "normal": (N(), N(0.5, 0.3)),
    "heavy prior": (stats.cauchy(), stats.t(6, 0.8, 0.3)),
    "skewed": (N(0, 2), stats.skewnorm(4, 0, 0.7)),
    "proportion": (stats.beta(0.5, 0.5), stats.beta(3.5, 7.5)),
    "positive": (stats.halfcauchy(), stats.invgamma(9, scale=6)),
    "negative": (stats.weibull_max(1), stats.weibull_max(4)),
    "cliff": (stats.expon(0, 5), stats.pareto(8, scale=2)),
    "tiny": (N(0, 1e-9), N(5e-10, 2e-10)),
    "offset": (N(1e9, 10), N(1e9 + 3, 2)),
    "narrow": (stats.beta(2, 2), stats.beta(6e6, 4e6)),
}


def sample_draws(distribution, seed, count=DRAW_COUNT):
    return distribution.rvs(count, random_state=np.random.default_rng(seed))


def build_belief(prior, posterior, is_prior_exact=False, seed=0):
    return rb.from_draws(
        sample_draws(posterior, seed), prior if is_prior_exact else sample_draws(prior, seed + 1000)
    )


def sample_ar1_chains(rho, seed):
    noise = np.random.default_rng(seed).normal(size=(4, 1500)) * np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], noise)[:, 500:]


def is_within_bounds(bounds, truth):
    return (bounds[..., 0] <= truth) & (truth <= bounds[..., 1])


@pytest.mark.parametrize("is_prior_exact", [False, True])
@pytest.mark.parametrize("name", PAIRS)
def test_ratio_is_close_and_its_bounds_hold_everywhere(name, is_prior_exact):
    prior, posterior = PAIRS[name]
    values, tail_values = (
        posterior.ppf(QUANTILES),
        posterior.ppf([1e-9, 1e-5, 0.003, 0.997, 1 - 1e-6]),
    )
    errors = []
    for seed in range(4):
        belief = build_belief(prior, posterior, is_prior_exact, seed)
        errors.append(belief.log_ratio(values) - posterior.logpdf(values) + prior.logpdf(values))
        assert abs(errors[-1]).max() < belief.error < 1
        assert is_within_bounds(
            belief.log_ratio_bounds(tail_values),
            posterior.logpdf(tail_values) - prior.logpdf(tail_values),
        ).all()
    assert np.median(np.abs(errors)) < 0.04


def test_half_the_error_of_two_kernel_estimates():
    prior, posterior = N(), N(0.5, 0.3)
    values = posterior.ppf(QUANTILES)
    truth, errors = posterior.logpdf(values) - prior.logpdf(values), []
    for seed in range(40):
        posterior_draws, prior_draws = (
            sample_draws(posterior, seed),
            sample_draws(prior, seed + 1000),
        )
        kernels = stats.gaussian_kde(posterior_draws).logpdf(values) - stats.gaussian_kde(
            prior_draws
        ).logpdf(values)
        errors.append(
            [rb.from_draws(posterior_draws, prior_draws).log_ratio(values), kernels] - truth
        )
    actual, reference = np.median(np.abs(errors), (0, 2))
    assert actual < 0.5 * reference


@pytest.mark.parametrize(
    "prior", [N(), dist.Normal(), stats.Normal(), sample_draws(N(), 1, 40_000)]
)
def test_whole_analysis(prior):
    posterior = N(0.4, 0.2**0.5)  # one observation 0.5 with sd 0.5
    belief = rb.from_draws(sample_draws(posterior, 0, 40_000), prior)
    assert isinstance(belief, rb.Belief)
    np.testing.assert_allclose([belief.lrse, belief.map], [0.5, 0.4], atol=0.02)
    half_width = 0.5 * np.sqrt(2 * (posterior.logpdf(0.5) - N.logpdf(0.5)))
    endpoints, region = 0.5 + np.array([-half_width, half_width]), belief.plausible_region()
    np.testing.assert_allclose(region.intervals, [endpoints], atol=0.02)
    contents = [np.diff(distribution.cdf(endpoints))[0] for distribution in (posterior, N)]
    np.testing.assert_allclose(
        [region.posterior_content, region.prior_content], contents, atol=0.01
    )
    assert region.settled and 0.5 in region
    np.testing.assert_allclose(
        belief.hpd_region(0.9).intervals, [posterior.interval(0.9)], atol=0.02
    )
    np.testing.assert_allclose(belief.credible_region(0.8).posterior_content, 0.8, atol=1e-4)
    np.testing.assert_allclose(belief.strength(0), posterior.cdf(0) + posterior.sf(1), atol=0.01)

    result = belief.assess(between=[(0, 0.6), (0.4, np.inf)])
    odds = posterior.sf(0) / posterior.cdf(0)
    np.testing.assert_allclose(
        [result.ratio, result.bayes_factor], [2 * posterior.sf(0), odds], 0.04
    )
    assert is_within_bounds(result.log_bayes_factor_bounds, np.log(odds))
    cells = belief.cells(0.25, span=(-0.5, 1.5))
    for masses, distribution in ((cells.log_prior, N), (cells.log_posterior, posterior)):
        np.testing.assert_allclose(
            np.exp(masses), np.diff(distribution.cdf(cells.edges)), atol=0.005
        )
    np.testing.assert_allclose(rb.bayes_rules(belief, [0.1, 0.01]).actions[-1], 0.5, atol=0.03)
    assert "40,000 posterior draws" in str(belief)


def test_null_beyond_the_draws_gets_a_bound():
    belief = build_belief(N(), N(0.6 / 1.01, 0.1 / 1.01**0.5))
    for query in (belief.log_ratio, belief.ratio, belief.strength):
        with pytest.raises(rb.AccuracyError, match="cannot settle ψ = 0: its ratio is below"):
            query(0)
    assert list(belief.settles([0, 0.5])) == [False, True]
    result = belief.assess(0)
    assert not result.settled and np.isnan([result.log_ratio, result.strength]).all()
    assert np.log(1.82919e-7) < result.log_ratio_bounds[1] < np.log(0.1)
    assert str(result).endswith("evidence against it.")
    assert not belief.assess(between=(-0.1, 0.1)).settled
    positive = belief.assess(between=(0, np.inf))
    assert abs(positive.log_ratio - np.log(2)) < positive.error < 0.1
    assert np.isnan(positive.bayes_factor) and positive.log_bayes_factor_bounds[0] > np.log(100)


def test_estimate_beyond_the_draws_raises():
    belief = build_belief(N(), N(6, 0.5**0.5), is_prior_exact=True)  # the LRSE is 12
    with pytest.raises(rb.AccuracyError, match="may lie above 8"):
        _ = belief.lrse
    assert abs(belief.map - 6) < 0.05
    assert not belief.credible_region().settled and belief.cells(0.1).error == np.inf
    assert "LRSE          not settled" in str(belief)


def test_posterior_beyond_the_prior_draws_gets_a_lower_bound():
    prior, posterior = N(), N(7, 0.3)
    belief = build_belief(prior, posterior)
    assert belief.error == np.inf and not belief.settles(7)
    assert 0 < belief.log_ratio_bounds(7)[0] < posterior.logpdf(7) - prior.logpdf(7)


def test_values_between_separate_modes_are_not_settled():
    sides = np.random.default_rng(5).choice([-3, 3], DRAW_COUNT)
    belief = rb.from_draws(sides + sample_draws(N(0, 0.1), 0), N(0, 3))
    expected = np.log(0.5) + N.logpdf(0, 0, 0.1) - N.logpdf(3, 0, 3)
    np.testing.assert_allclose(belief.log_ratio([-3, 3]), expected, atol=0.1)
    assert not belief.settles([-2.4, 0, 2.4]).any()
    assert len(belief.plausible_region().intervals) == 2


@pytest.mark.parametrize("is_prior_exact", [False, True])
def test_ratio_at_a_bound_is_its_limit(is_prior_exact):
    belief = build_belief(stats.beta(0.5, 0.5), stats.beta(0.5, 10.5), is_prior_exact)
    assert abs(belief.log_ratio(0) - np.log(5.67546)) < 0.1
    assert belief.lrse == 0 and belief.peak.on_boundary
    assert belief.plausible_region().intervals[0, 0] == 0
    with pytest.raises(rb.InputError, match=r"outside the support of ψ, \[0, 1\]"):
        belief.ratio(-0.1)
    # One success takes the limit to zero, which no draws can show.
    assert not build_belief(stats.beta(0.5, 0.5), stats.beta(1.5, 10.5), is_prior_exact).settles(0)


def test_bounds_are_read_from_the_prior_draws_or_given():
    posterior = stats.truncnorm(-0.25, 4.75, 2.25)
    posterior_draws, prior_draws = sample_draws(posterior, 0), sample_draws(stats.uniform(2, 5), 1)
    for belief in (
        rb.from_draws(posterior_draws, prior_draws),
        rb.from_draws(posterior_draws, prior_draws, bounds=(2, 7)),
    ):
        assert abs(belief.log_ratio(2) - np.log(5) - posterior.logpdf(2)) < 0.1
        assert list(belief.cells(1).edges[[0, -1]]) == [2, 7]


def test_error_allows_for_autocorrelation():
    values, covered, sample_sizes = N.ppf(QUANTILES), [], []
    for seed in range(20):
        belief = rb.from_draws(sample_ar1_chains(0.9, seed), N(0, 3))
        covered += list(
            is_within_bounds(
                belief.log_ratio_bounds(values), N.logpdf(values) - N.logpdf(values, 0, 3)
            )
        )
        sample_sizes.append(belief.posterior_draws.effective_sample_size)
    # The lag-k correlation of a normal's sign is arcsin(ρ^k) / (π/2).
    autocorrelation_time = 1 + 2 * (np.arcsin(0.9 ** np.arange(1, 200)) / (np.pi / 2)).sum()
    np.testing.assert_allclose(np.median(sample_sizes), DRAW_COUNT / autocorrelation_time, rtol=0.2)
    assert np.mean(covered) > 0.99
    assert belief.error > 2 * rb.from_draws(sample_ar1_chains(0.0, 0), N(0, 3)).error


def test_chains_that_disagree_raise():
    with pytest.raises(rb.AccuracyError, match="check that the chains agree"):
        rb.from_draws(sample_ar1_chains(0.0, 0) + np.array([[0], [0], [4], [4]]), N(0, 3))


def test_resampled_copies_count_once():
    copies = np.random.default_rng(1).choice(sample_draws(N(), 0, 200), DRAW_COUNT)
    assert 150 < rb.from_draws(copies, N(0, 3)).posterior_draws.effective_sample_size < 210


def test_weighted_draws():
    posterior, proposal = N(0.4, 0.2**0.5), N(0, 2)
    posterior_draws, prior_draws, values = (
        sample_draws(proposal, 0),
        sample_draws(proposal, 1),
        posterior.ppf(QUANTILES),
    )
    log_values = posterior.logpdf(posterior_draws) - proposal.logpdf(posterior_draws)
    prior_weights = N.pdf(prior_draws) / proposal.pdf(prior_draws)
    belief = rb.from_draws(
        posterior_draws, prior_draws, log_weights=log_values - 5000, prior_weights=prior_weights
    )
    expected = posterior.logpdf(values) - N.logpdf(values)
    np.testing.assert_allclose(belief.log_ratio(values), expected, atol=0.1)
    same = rb.from_draws(
        posterior_draws, prior_draws, weights=7 * np.exp(log_values), prior_weights=prior_weights
    )
    np.testing.assert_allclose(same.log_ratio(values), belief.log_ratio(values), atol=1e-6)
    with pytest.raises(rb.AccuracyError, match="heavy tail|effective sample size of only"):
        rb.from_draws(posterior_draws, N(0, 30), log_weights=0.12 * posterior_draws**2)


def test_rounded_draws_stay_continuous():
    belief = rb.from_draws(sample_draws(N(0.5, 0.2), 0).round(1), sample_draws(N(), 1).round(1))
    assert abs(belief.log_ratio(0.45) - N.logpdf(0.45, 0.5, 0.2) + N.logpdf(0.45)) < 0.06


@pytest.mark.parametrize(
    "prior", [stats.poisson(5), dist.Poisson(5), sample_draws(stats.poisson(5), 1)]
)
def test_integers_are_not_smoothed(prior):
    belief = rb.from_draws(3 + sample_draws(stats.poisson(2.5), 0), prior)
    result = belief.assess(3)
    assert abs(result.log_ratio - np.log(0.58476)) < result.error < 0.4
    assert belief.lrse in (5, 6) and belief.peak.tied
    # The ratio at 8 is 1.02, which so few draws cannot tell from 1.
    assert set(belief.plausible_region().values) - {8} == {4, 5, 6, 7}
    assert not belief.settles(2) and belief.log_ratio_bounds(2)[1] < np.log(0.05)
    expected = np.log(stats.poisson.pmf([2, 3], 2.5).sum() / stats.poisson.pmf([5, 6], 5).sum())
    assert abs(belief.assess(among=[5, 6]).log_ratio - expected) < 0.06
    assert rb.bayes_rule(belief, rb.PriorLoss(1e-9)).action == belief.lrse
    with pytest.raises(rb.InputError, match="outside the support"):
        belief.ratio(3.5)


def test_integer_masses_are_smoothed_unless_one_is_an_outlier():
    posterior, prior_draws = stats.poisson(300), sample_draws(stats.randint(0, 1000), 1)
    belief, values = rb.from_draws(sample_draws(posterior, 0), prior_draws), np.arange(275, 326)
    np.testing.assert_allclose(belief.ratio(values), 1000 * posterior.pmf(values), rtol=0.1)
    assert belief.credible_region().values is not None
    masses = np.where(np.arange(40) == 20, 5, 1) / 44
    spiked = rb.from_draws(
        np.random.default_rng(2).choice(40, DRAW_COUNT, p=masses), stats.randint(0, 40)
    )
    np.testing.assert_allclose(spiked.ratio([19, 20]), 40 * masses[[19, 20]], rtol=0.25)


def test_hypothesis_that_every_draw_meets():
    belief = rb.from_draws(np.ones(DRAW_COUNT, bool), sample_draws(N(), 0) > 0)
    assert belief.lrse is np.True_
    np.testing.assert_allclose(belief.ratio(True), 2, rtol=0.05)
    assert not belief.settles(False) and np.isnan(belief.assess(True).bayes_factor)


def test_queries_under_jit():
    belief = build_belief(N(), N(0.6, 0.1))
    ratios, lrse = jax.jit(lambda b: (b.log_ratio(np.array([0, 0.5])), b.lrse))(belief)
    np.testing.assert_allclose([*ratios, lrse], [np.nan, belief.log_ratio(0.5), belief.lrse], 1e-3)


def test_plot_contains_the_ratio():
    matplotlib.use("agg")
    belief = build_belief(N(), N(0.5, 0.3))
    values, ratios = belief.plot().figure.axes[1].lines[0].get_data()
    is_settled = belief.settles(values)
    np.testing.assert_allclose(ratios[is_settled], belief.ratio(values[is_settled]), rtol=1e-6)
