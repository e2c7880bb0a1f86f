"""A continuous parameter, against conjugate formulas and SciPy's quadrature."""

import jax
import jax.numpy as jnp
import known
import numpy as np
import pytest
from known import assert_logs
from numpyro.distributions import constraints
from scipy import integrate, optimize, stats

import rbjax as rb


@pytest.mark.parametrize("seed", range(12))
def test_normal_mean_at_random_scales(seed):
    rng = np.random.default_rng(seed)
    sd = 10 ** rng.uniform(-9, 9)
    se, mean = sd * 10 ** rng.uniform(-4, 1), sd * rng.normal() * 10
    x = mean + np.hypot(sd, se) * rng.normal() * 3
    belief = rb.infer(known.means((), mean, sd, se), x)
    centre, spread = known.normal_update(x, mean, sd, se)
    at = centre + spread * np.array([-300, -8, -1, 0.3, 2, 50])
    want = stats.norm.logpdf(at, centre, spread) - stats.norm.logpdf(at, mean, sd)
    assert belief.error < 1e-3
    assert_logs(belief.log_ratio(at), want, belief.error)
    assert belief.lrse == pytest.approx(x, abs=2e-3 * se)
    assert belief.map == pytest.approx(centre, abs=2e-3 * spread)
    hpd = stats.norm.interval(0.9, centre, spread)
    np.testing.assert_allclose(belief.hpd_region(0.9).intervals, [hpd], atol=2e-3 * spread)


@pytest.mark.parametrize("seed", range(12))
def test_proportion_with_random_priors_and_counts(seed):
    rng = np.random.default_rng(seed)
    (a, b), n = 10 ** rng.uniform(-0.7, 2, 2), int(10 ** rng.uniform(0, 7))
    k = rng.binomial(n, rng.uniform())
    belief = rb.infer(known.coin(a, b), np.array([k, n]))
    posterior = stats.beta(a + k, b + n - k)
    at = np.r_[1e-9, posterior.ppf([1e-6, 0.3, 0.99]), 0.5, 0.999]
    at = at[(at > 0) & (at < 1 - 1e-9)]
    assert_logs(
        belief.log_ratio(at), posterior.logpdf(at) - stats.beta(a, b).logpdf(at), belief.error
    )
    assert belief.lrse == pytest.approx(k / n, abs=1e-3 / n**0.5)


def test_regions_and_strength_of_a_proportion():
    belief = rb.infer(known.coin(), np.array([13, 20]))
    prior, posterior = stats.beta(2, 5), stats.beta(15, 12)

    def ends(level):
        def gap(p):
            return posterior.logpdf(p) - prior.logpdf(p) - level

        return np.array([optimize.brentq(gap, *side) for side in [(1e-9, 0.65), (0.65, 1 - 1e-9)]])

    for k, region in [(1, belief.plausible_region()), (3, belief.support_region(3))]:
        want = ends(np.log(k))
        np.testing.assert_allclose(region.intervals, [want], atol=1e-5)
        assert region.posterior_content == pytest.approx(np.ptp(posterior.cdf(want)), abs=1e-5)
        assert region.prior_content == pytest.approx(np.ptp(prior.cdf(want)), abs=1e-5)
    level = optimize.brentq(lambda c: np.ptp(posterior.cdf(ends(c))) - 0.95, -5, 2)
    np.testing.assert_allclose(belief.credible_region(0.95).intervals, [ends(level)], atol=1e-5)
    low, high = ends(posterior.logpdf(0.1) - prior.logpdf(0.1))
    assert belief.strength(0.1) == pytest.approx(posterior.cdf(low) + posterior.sf(high), rel=1e-3)


def test_null_far_in_a_tail():
    assessment = rb.infer(known.means(se=0.1), 0.6).assess(0)
    assert assessment.ratio == pytest.approx(1.82919e-7, rel=1e-4)
    assert assessment.strength == pytest.approx(1.75e-9, rel=5e-3)


def test_ratios_too_small_for_a_float():
    belief = rb.infer(known.means(se=0.1), 5.0)
    assert belief.log_ratio(0) == pytest.approx(-1235.316, abs=2e-3)
    assert belief.assess(between=(-1, 1)).log_ratio == pytest.approx(-792.343, abs=0.01)


@pytest.mark.parametrize(
    ("sd", "ratio", "strength"),
    [(1, 0.25265, 0.01117), (10, 2.2000, 0.01240), (1000, 219.68, 0.01242)],
)
def test_vague_prior(sd, ratio, strength):
    belief = rb.infer(known.means(sd=sd, se=0.2), 0.5)
    assert belief.ratio(0) == pytest.approx(ratio, rel=1e-4)
    assert belief.strength(0) == pytest.approx(strength, abs=1e-5)


def test_ratio_bayes_factor_and_odds_differ():
    found = rb.infer(known.coin(2, 2), np.array([13, 16])).assess(between=(0.6, 1))
    figures = found.ratio, found.bayes_factor, found.posterior_odds
    assert figures == pytest.approx((2.6431, 24.604, 13.365), rel=1e-4)


def test_both_densities_infinite_at_a_bound():
    belief = rb.infer(known.coin(0.5, 0.5), np.array([0, 10]))
    assert belief.ratio(0) == pytest.approx(5.67546, rel=1e-4)
    assert belief.log_ratio(1) == -np.inf
    assert (belief.lrse, belief.peak.on_boundary, belief.peak.tied) == (0, True, False)
    assert belief.credible_region().intervals[0, 0] == 0


def test_lrse_far_from_the_posterior():
    belief = rb.infer(known.means(), 12.0)
    assert (belief.lrse, belief.map) == pytest.approx((12, 6), abs=1e-3)


def test_maximum_at_infinity():
    model = rb.Model(lambda b: -(b**2) / 2, lambda b, x: -jnp.logaddexp(0, -b * x), 0.0)
    belief = rb.infer(model, np.array([0.5, 1.0, 2.0]))
    assert (belief.lrse, belief.peak.at_infinity) == (np.inf, True)
    assert belief.plausible_region().intervals[0, 1] == np.inf


def test_two_equal_maxima_are_a_tie():
    model = rb.Model(lambda m: -((m - 1) ** 2) / 50, lambda m, x: -jnp.log1p((x - m) ** 2), 0.0)
    belief = rb.infer(model, np.array([-6.0, 6.0]))
    assert belief.peak.tied
    np.testing.assert_allclose(belief.peak.ties.intervals.mean(1), [-(35**0.5), 35**0.5], atol=0.01)
    assert len(belief.credible_region(0.5).intervals) == 2


def test_a_plateau_is_a_tie():
    model = rb.Model(
        lambda m: -(m**2) / 2, lambda m, x: jnp.where(abs(x - m) < 1, 0, -jnp.inf), 0.0
    )
    belief = rb.infer(model, np.array([0.2, 0.9]))
    assert belief.peak.tied
    np.testing.assert_allclose(belief.plausible_region().intervals, [[-0.1, 1.2]], atol=1e-5)
    assert_logs(
        belief.log_ratio([-0.2, 0.5]), [-np.inf, -np.log(np.ptp(stats.norm.cdf([-0.1, 1.2])))]
    )


def test_a_likelihood_with_a_cliff():
    model = rb.Model(
        lambda top: -3 * jnp.log(top) - 1 / top,
        lambda top, x: jnp.where(x <= top, -jnp.log(top), -jnp.inf),
        1.0,
        constraints.positive,
    )
    belief = rb.infer(model, np.array([1.0, 4.0, 2.5]))
    evidence = integrate.quad(lambda t: stats.invgamma.pdf(t, 2) / t**3, 4, np.inf)[0]
    assert_logs(belief.log_ratio([3.99, 4.01]), [-np.inf, -np.log(evidence * 4.01**3)])
    assert belief.lrse == pytest.approx(4, abs=1e-5)
    assert belief.peak.on_boundary


def test_a_narrow_spike_in_the_prior():
    def log_prior(m):
        return jnp.logaddexp(-((m / 1e-4) ** 2) / 2 - jnp.log(1e-4), -(m**2) / 2)

    belief = rb.infer(rb.Model(log_prior, lambda m, x: -((x - m) ** 2) / 2, 1.0), 2.0)
    evidence = (stats.norm.pdf(2) + stats.norm.pdf(2, 0, 2**0.5)) / 2
    assert_logs(belief.log_ratio([0, 1]), stats.norm.logpdf(2, [0, 1]) - np.log(evidence))


def test_data_that_say_nothing():
    model = rb.Model(lambda t: -jnp.sum(t**2) / 2, lambda t, x: -((x - t[1]) ** 2), np.zeros(2))
    belief = rb.infer(model, 1.0, lambda t: t[0])
    assert belief.log_ratio(0.7) == pytest.approx(0, abs=1e-9)
    assert len(belief.plausible_region().intervals) == 0
    assert belief.peak.tied


@pytest.mark.parametrize("seed", range(3))
def test_each_marginal_of_a_normal_sample(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(3 * rng.normal(), 10 ** rng.uniform(-1, 1), 6)
    mean, count, shape, scale = known.normal_sample_update(x)
    laws = {
        "mu": (
            stats.t(6, 0, (2 / 3) ** 0.5),
            stats.t(2 * shape, mean, (scale / shape / count) ** 0.5),
        ),
        "variance": (stats.invgamma(3, scale=2), stats.invgamma(shape, scale=scale)),
    }
    for name, (prior, posterior) in laws.items():
        belief = rb.infer(known.normal_sample(), x, name)
        at = posterior.ppf([1e-12, 0.01, 0.5, 0.9, 1 - 1e-12])
        assert_logs(belief.log_ratio(at), posterior.logpdf(at) - prior.logpdf(at))


def test_flat_prior_on_a_nuisance_parameter():
    """Student's sleep data, whose Bayes factor is published."""
    model = rb.Model(
        lambda t: -jnp.log1p(2 * t["effect"] ** 2),
        lambda t, x: -t["log_sd"] - (x * jnp.exp(-t["log_sd"]) - t["effect"]) ** 2 / 2,
        {"effect": 0.0, "log_sd": 0.0},
    )
    belief = rb.infer(model, [1.2, 2.4, 1.3, 1.3, 0, 1, 1.8, 0.8, 4.6, 1.4], "effect")
    assert 1 / belief.ratio(0) == pytest.approx(17.25888, rel=1e-4)


def test_badly_scaled_and_collinear_regression():
    rng = np.random.default_rng(0)
    scales = 10.0 ** np.arange(-4, 5)
    Z = rng.normal(size=(40, 1)) + 0.01 * rng.normal(size=(40, 9))
    y = Z @ rng.normal(size=9) + rng.normal(size=40)
    model = rb.Model(
        lambda b: -jnp.sum((b * scales) ** 2) / 200,
        lambda b, y: -((y - (Z * scales) @ b) ** 2) / 2,
        np.zeros(9),
    )
    covariance = np.linalg.inv(Z.T @ Z + np.eye(9) / 100)
    posterior = stats.norm((covariance @ Z.T @ y)[0] * 1e4, covariance[0, 0] ** 0.5 * 1e4)
    at = posterior.ppf([1e-30, 0.2, 0.999])
    want = posterior.logpdf(at) - stats.norm(0, 1e5).logpdf(at)
    assert_logs(rb.infer(model, y, "theta[0]").log_ratio(at), want)


def test_the_same_answer_twice():
    first, second = (rb.infer(known.normal_sample(), [1.0, 2.5, 0.3], "mu") for _ in range(2))
    assert (first.lrse, first.log_ratio(0), first.error) == (
        second.lrse,
        second.log_ratio(0),
        second.error,
    )


def test_a_tighter_tolerance_is_met():
    belief = rb.infer(known.counts(), np.array([3, 0, 7]), tolerance=1e-7)
    at = np.array([0.1, 2, 9])
    want = stats.gamma.logpdf(at, 12, scale=1 / 4) - stats.gamma.logpdf(at, 2)
    assert belief.error <= 1e-7
    assert_logs(belief.log_ratio(at), want, 1e-7)


def test_a_mass_in_one_far_tail_refines_only_that_tail():
    model = rb.Model(
        lambda x: -(x @ x) / 200, lambda x, y: -((y - x[0] - x[1] / 20) ** 2) / 2, np.zeros(2)
    )
    belief = rb.infer(model, 1.0, lambda x: x[0])
    variance = 1 / (1 / 100 + 1 / 1.25)
    expected = stats.norm.logsf(45, variance / 1.25, variance**0.5)
    actual = -belief.assess(between=(-np.inf, 45)).log_posterior_odds
    assert actual == pytest.approx(expected, abs=1e-3)
    with jax.enable_x64(), np.errstate(all="ignore"):
        table = belief.source.extend_masses(belief.table.axis.of_psi(np.array([45.0])))
        cells = table.locate(table.axis.of_psi(np.array([-45.0, 45.0]))).cell
    assert (table.panel_error[table.panel(cells)] < 1e-2).tolist() == [False, True]
