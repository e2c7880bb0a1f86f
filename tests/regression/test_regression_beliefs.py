"""Closed-form beliefs against SciPy's normal distribution, posterior draws and `infer`."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro import distributions as dist
from scipy import integrate, special, stats

import rbjax as rb
from rbjax import regression as rg
from rbjax.regression.priors import DoubleParetoPrior
from rbjax.regression.quadratic import compute_log_survival

RNG = np.random.default_rng(0)
X = RNG.normal(size=(9, 3)) + RNG.normal(size=(9, 1))
SIGMA, TAU, W = 0.8, 1.3, np.array([1.0, -2.0, 0.5])
Y = X @ [0.2, 1.0, -0.5] + SIGMA * RNG.normal(size=9)
RIDGE = rg.Ridge(SIGMA**2 / TAU**2)
PRIORS = [
    (RIDGE, TAU**2 * np.eye(3)),
    (rg.GeneralizedRidge([1, 4, 0.1]), SIGMA**2 / np.array([1, 4, 0.1]) * np.eye(3)),
    (rg.GPrior(5, scale=True), 5 * SIGMA**2 * np.linalg.inv(X.T @ X)),
    (rg.Ridge(2, scale=True), SIGMA**2 / 2 / (X**2).mean(0) * np.eye(3)),
]


@pytest.fixture(autouse=True, scope="module")
def quick_compilation():
    """These programs run once, so optimising them would be most of their cost."""
    previous_setting = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", previous_setting)


def compute_moments(prior, X=X, y=Y):
    covariance = np.linalg.inv(np.linalg.inv(prior) + X.T @ X / SIGMA**2)
    return covariance @ X.T @ y / SIGMA**2, covariance


def build_scalar_belief(estimate, error, prior_sd=1.0):
    return rg.posterior(rg.Ridge((error / prior_sd) ** 2), [1], [estimate], error).coefficient(0)


@pytest.mark.parametrize(("estimator", "prior"), PRIORS)
def test_linear_quantities(estimator, prior):
    result, (mean, covariance) = rg.posterior(estimator, X, Y, SIGMA), compute_moments(prior)
    assert_allclose(result.mean, mean)
    assert_allclose(result.covariance, covariance)
    assert_allclose(result.lrse, np.linalg.lstsq(X, Y)[0])
    values = np.array([-30, -1, 0, 2.5])
    for belief, w, noise in [
        (result.coefficient(-1), np.eye(3)[2], 0),
        (result.combination(W), W, 0),
        (result.response(W), W, SIGMA**2),
    ]:
        v0, v1 = w @ prior @ w + noise, w @ covariance @ w + noise
        prior_marginal, posterior_marginal = stats.norm(0, v0**0.5), stats.norm(w @ mean, v1**0.5)
        lrse = w @ mean / (1 - v1 / v0)
        assert isinstance(belief, rb.Belief) and belief.reliable
        assert_allclose([belief.lrse, belief.map], [lrse, w @ mean])
        assert_allclose(
            belief.log_ratio(values),
            posterior_marginal.logpdf(values) - prior_marginal.logpdf(values),
        )
        gap = abs(values - lrse)
        assert_allclose(
            belief.strength(values),
            posterior_marginal.cdf(lrse - gap) + posterior_marginal.sf(lrse + gap),
        )
        assert_allclose(belief.hpd_region(0.9).intervals, [posterior_marginal.interval(0.9)])
        assert_allclose(belief.ratio(belief.plausible_region().intervals), [[1, 1]])
        for gamma in (1e-6, 0.5, 1 - 1e-9):
            region = belief.credible_region(gamma)
            assert_allclose(region.intervals.mean(), lrse)
            assert_allclose(np.diff(posterior_marginal.cdf(region.intervals)), gamma)
            assert_allclose(np.diff(prior_marginal.cdf(region.intervals)), region.prior_content)


def test_lrse_of_a_response_and_of_a_vague_prior():
    result = rg.posterior(RIDGE, X, Y, SIGMA)
    factor = 1 + SIGMA**2 / (TAU**2 * W @ W)
    assert_allclose(result.response(W).lrse, factor * result.combination(W).lrse)
    vague = rg.posterior(rg.Ridge(1e-20), X, Y, SIGMA).combination(W)
    assert_allclose(vague.lrse, W @ result.lrse)


def test_far_tails_and_extreme_priors():
    assert_allclose(build_scalar_belief(0.6, 0.1).ratio(0), 1.82919e-7, rtol=1e-5)
    far = build_scalar_belief(5, 0.1)
    assert_allclose(far.log_ratio(0), -1235.316, atol=1e-3)
    assert_allclose(far.assess(between=(-1, 1)).log_ratio, -792.343, atol=1e-3)
    assert far.ratio(np.inf) == far.strength(-np.inf) == 0
    cells = build_scalar_belief(0.5, 0.2, 1e12).cells(0.01)
    assert_allclose(cells.log_prior[1:-1], np.log(0.01) + stats.norm.logpdf(0, scale=1e12))
    # The LRSE is 1e12 posterior standard deviations away, so the region is one-sided.
    sharp = build_scalar_belief(1, 1, 1e-12)
    assert_allclose(sharp.lrse, 1)
    assert_allclose(sharp.credible_region().intervals, [[1e-12 * stats.norm.ppf(0.05), 2]])
    assert_allclose(sharp.strength(1e-12), stats.norm.cdf(1))


@pytest.mark.parametrize("width", [1e-3, 0.03, 2.0])
def test_cells(width):
    cells = build_scalar_belief(1.0, 0.5).cells(width, span=(-9, 9))
    for log_values, distribution in [
        (cells.log_prior, stats.norm),
        (cells.log_posterior, stats.norm(0.8, 0.2**0.5)),
    ]:
        below, above = (
            np.diff(distribution.cdf(cells.edges)),
            -np.diff(distribution.sf(cells.edges)),
        )
        assert_allclose(log_values, np.log(np.where(cells.points < 0, below, above)), atol=1e-9)
        assert abs(special.logsumexp(log_values)) < 1e-9


def test_bayes_rules_text_and_plot():
    result = rg.posterior(RIDGE, pd.DataFrame(X, columns=["a", "b", "c"]), pd.Series(Y), SIGMA)
    belief, widths = result.coefficient("b"), np.array([0.1, 0.01, 0.001])
    assert (abs(rb.bayes_rules(belief, widths).actions - belief.lrse) <= widths).all()
    assert abs(rb.bayes_rule(belief.cells(1e-3), rb.PriorLoss(1.0)).action - belief.map) <= 1e-3
    assert "about b" in str(belief) and f"{belief.lrse:.3g}" in str(belief)
    assert "b = 0" in str(belief.assess(0)) and not belief.peak.tied
    from matplotlib.figure import Figure

    values, densities = belief.plot(Figure().subplots()).lines[1].get_data()
    assert_allclose(densities, stats.norm.pdf(values, belief.map, result.covariance[1, 1] ** 0.5))


def test_singular_designs():
    for design, y in ((X[:, [0, 1, 1]], Y), (X[:2], Y[:2])):
        result = rg.posterior(RIDGE, design, y, SIGMA)
        mean, covariance = compute_moments(TAU**2 * np.eye(3), design, y)
        assert_allclose(result.mean, mean)
        assert_allclose(result.covariance, covariance)
        with pytest.raises(rb.InputError, match="not unique"):
            _ = result.lrse
        observed = rg.posterior(rg.Ridge(1e-16), design, y, SIGMA).combination(design[0])
        assert_allclose(observed.lrse, design[0] @ np.linalg.lstsq(design, y)[0])
    unidentified = rg.posterior(RIDGE, X[:, [0, 1, 1]], Y, SIGMA).combination([0, 1, -1])
    assert unidentified.peak.tied and "tied" in str(unidentified)
    assert unidentified.ratio([-5, 3]).tolist() == unidentified.strength([-5, 3]).tolist() == [1, 1]
    assert unidentified.plausible_region().intervals.shape == (0, 2)
    assert unidentified.credible_region().intervals.tolist() == [[-np.inf, np.inf]]


@pytest.mark.parametrize("rows", [9, 2])
def test_whole_vector(rows):
    prior, count = TAU**2 * np.eye(3), 100_000
    result = rg.posterior(RIDGE, X[:rows], Y[:rows], SIGMA)
    distributions = [
        stats.multivariate_normal(*m)
        for m in (compute_moments(prior, X[:rows], Y[:rows]), (0 * W, prior))
    ]
    draws = [distribution.rvs(count, random_state=1) for distribution in distributions]
    log_ratios = [distributions[0].logpdf(d) - distributions[1].logpdf(d) for d in draws]
    assert_allclose(result.log_ratio(draws[1][:50]), log_ratios[1][:50])
    below = (log_ratios[0] <= log_ratios[0][:20, None]).mean(1)
    assert_allclose(result.strength(draws[0][:20]), below, atol=2 / count**0.5)
    plausible, credible = result.plausible_region(), result.credible_region(0.8)
    assert (plausible.contains(draws[0]) == (log_ratios[0] > 0)).all()
    assert_allclose(credible.posterior_content, 0.8)
    for region in (plausible, credible):
        proportions = [region.contains(d).mean() for d in draws]
        assert_allclose(
            [region.posterior_content, region.prior_content], proportions, atol=2 / count**0.5
        )


@pytest.mark.parametrize("terms", [1, 2, 7, 300])
@pytest.mark.parametrize("shift", [0.01, 1.0, 6.0])
def test_sums_of_squares_in_both_tails(terms, shift):
    distribution, tails = (
        stats.ncx2(terms, terms * shift**2, scale=1e-6),
        np.array([1e-12, 1e-3, 0.4, 0.6]),
    )
    means, variances = np.full(terms, 1e-3 * shift), np.full(terms, 1e-6)
    assert_allclose(
        compute_log_survival(means, variances, distribution.isf(tails)), np.log(tails), rtol=1e-7
    )
    lower = -np.expm1(compute_log_survival(means, variances, distribution.ppf(tails[1:])))
    assert_allclose(lower, tails[1:], rtol=1e-7)


def test_engine_agrees_on_a_combination_and_the_vector():
    model_and_data = RIDGE, X[:, :2], Y, SIGMA
    result, (model, data) = rg.posterior(*model_and_data), rg.model(*model_and_data)
    assert_beliefs_close(
        rb.infer(model, data, lambda theta: W[:2] @ theta["beta"]), result.combination(W[:2])
    )
    assert_allclose(rb.lrse(model, data, "beta").value, result.lrse, rtol=1e-5)


def test_engine_agrees_on_a_response():
    def log_prior(theta):
        new = dist.Normal(2 * theta["beta"], SIGMA).log_prob(theta["new"])
        return new + dist.Normal(0, TAU).log_prob(theta["beta"])

    def log_likelihood(theta, y):
        return dist.Normal(X[:, 0] * theta["beta"], SIGMA).log_prob(y)

    model = rb.Model(log_prior, log_likelihood, {"beta": 0.0, "new": 0.0})
    assert_beliefs_close(
        rb.infer(model, Y, "new"), rg.posterior(RIDGE, X[:, 0], Y, SIGMA).response(2)
    )


def test_engine_agrees_on_a_g_prior_with_an_intercept():
    model_and_data = rg.GPrior(2, intercept=True), X[:, 1] + 3, Y + 10, SIGMA
    assert_beliefs_close(
        rb.infer(*rg.model(*model_and_data), "beta[0]"),
        rg.posterior(*model_and_data).coefficient(0),
    )


def assert_beliefs_close(engine, exact):
    values = exact.map + np.array([-2, 0, 1])
    assert_allclose(engine.log_ratio(values), exact.log_ratio(values), atol=2e-3, rtol=1e-3)
    assert_allclose(engine.strength(values), exact.strength(values), atol=2e-3)
    assert_allclose(engine.lrse, exact.lrse, atol=2e-3)
    assert_allclose(*(b.credible_region().intervals for b in (engine, exact)), atol=5e-3)


SPARSE = [
    (rg.Lasso(3.0), stats.laplace(scale=2 * SIGMA**2 / 3).pdf),
    (rg.DoublePareto(3.0, 0.5, SIGMA), lambda b: (1 + abs(b) / 1.5) ** -4),
]


@pytest.mark.parametrize(
    ("estimator", "density"),
    SPARSE + [(estimator, stats.multivariate_normal(cov=c).pdf) for estimator, c in PRIORS[1:3]],
)
def test_model_has_its_estimators_prior(estimator, density):
    @jax.jit
    def log_prior(model, data, beta):
        return model.definition.run(model.leaves, data, lambda *site, **_: beta).conditionals[
            "beta"
        ]

    result = log_prior(*rg.model(estimator, X, Y, SIGMA), W)
    assert_allclose(result, np.log(density(W)).sum(), rtol=1e-5)


@pytest.mark.parametrize(("estimator", "density"), SPARSE)
def test_hierarchical_priors_in_the_engine(estimator, density):
    def likelihood(b):
        return stats.norm.pdf(Y, b * X[:, 1], SIGMA).prod()

    evidence = integrate.quad(lambda b: likelihood(b) * density(b), -5, 5, points=[0])[0]
    model_and_data = rg.model(estimator, X[:, 1], Y, SIGMA, hierarchical=True)
    belief, values = rb.infer(*model_and_data, "beta[0]"), [-0.3, 0.5, 1.5]
    expected = np.log([likelihood(b) / evidence for b in values])
    assert_allclose(belief.log_ratio(values), expected, atol=0.01)
    assert_allclose(belief.map, rg.fit(estimator, X[:, 1], Y).coefficients[0], atol=0.01)


def test_double_pareto_draws():
    draws = jax.jit(lambda key: DoubleParetoPrior(3.0, 0.5).sample(key, (5000,)))(jax.random.key(0))
    assert stats.kstest(abs(np.asarray(draws)), stats.lomax(3, scale=1.5).cdf).pvalue > 0.01
    assert abs(np.sign(draws).mean()) < 0.05


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rg.posterior(rg.LeastSquares(), X, Y, 1), "no proper normal prior"),
        (lambda: rg.posterior(rg.Ridge(0), X, Y, 1), "prior to be proper"),
        (lambda: rg.posterior(rg.Ridge([1, 2]), X, Y, 1), "one setting"),
        (lambda: rg.posterior(rg.GPrior(1), X[:2], Y[:2], 1), "g-prior does not exist"),
        (lambda: rg.posterior(RIDGE, X, Y, -1), "sigma must be positive"),
        (lambda: rg.posterior(RIDGE, X, Y, 1e-15), "Rounding"),
        (lambda: rg.posterior(RIDGE, X, Y, 1).coefficient(3), "not a column"),
        (lambda: rg.posterior(RIDGE, X, Y, 1).combination(0 * W), "all zeros"),
        (lambda: rg.posterior(RIDGE, X, Y, 1).credible_region(95), "gamma"),
        (lambda: rg.posterior(rg.Ridge(1, intercept=True), X, Y, 1).response(W), "flat"),
        (lambda: rg.model(rg.LeastSquares(), X, Y, 1), "flat prior"),
        (lambda: rg.model(rg.Lasso(0), X, Y, 1), "prior to be proper"),
        (lambda: rg.model(RIDGE, X, Y, 1, hierarchical=True), "hierarchical"),
        (lambda: rg.model(RIDGE, X, Y, dist.Normal()), "prior of sigma"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(rb.Error, match=message):
        call()
