"""A vector ψ, against normal and Dirichlet closed forms."""

import jax
import jax.numpy as jnp
import known
import numpy as np
import numpyro.distributions as dist
import pytest
from known import assert_logs
from numpyro import sample
from scipy import linalg, stats

import rbjax as rb

MEANS = np.array([0.07325, 1.37275, 2.7995])
CONTRASTS = np.array([[-1.0, 1, 0], [-1, 0, 1]])


@pytest.fixture(scope="module")
def contrasts():
    return rb.infer(known.means(3, sd=2, se=0.5), MEANS, lambda mu: CONTRASTS @ mu)


def contrast_laws():
    mean, sd = known.normal_update(MEANS, sd=2, se=0.5)
    gram = CONTRASTS @ CONTRASTS.T
    prior = stats.multivariate_normal([0, 0], 4 * gram)
    return prior, stats.multivariate_normal(CONTRASTS @ mean, sd**2 * gram)


def test_the_map_of_a_skewed_pair():
    counts = np.array([1.0, 4, 2])
    model = rb.Model(
        lambda rates: jnp.log(rates) - rates,
        lambda rates, counts: counts * jnp.log(rates) - rates,
        np.ones(3),
        support=dist.constraints.positive,
    )
    belief = rb.infer(model, counts, lambda rates: rates[:2])
    np.testing.assert_allclose(belief.map, (counts[:2] + 1) / 2, atol=1e-3)


def test_a_joint_null_is_not_the_product_of_its_parts(contrasts):
    prior, posterior = contrast_laws()
    assert contrasts.ratio([0, 0]) == pytest.approx(0.0154971, rel=1e-3)
    at = np.array([[1.0, 2], [-9, 30]])
    assert_logs(contrasts.log_ratio(at), posterior.logpdf(at) - prior.logpdf(at), contrasts.error)
    np.testing.assert_allclose(contrasts.lrse, CONTRASTS @ MEANS, atol=1e-3)
    np.testing.assert_allclose(contrasts.map, posterior.mean, atol=1e-3)
    assert "against" in str(contrasts.assess([0, 0]))
    assert "95% credible  ratio above" in str(contrasts)


def test_strength_and_regions(contrasts):
    # The log ratio falls by half a squared distance from the LRSE, a noncentral χ² in law.
    _, posterior = contrast_laws()
    lrse, inverse = CONTRASTS @ MEANS, np.linalg.inv(posterior.cov)
    law = stats.ncx2(2, (lrse - posterior.mean) @ inverse @ (lrse - posterior.mean))
    at = np.array([[1.0, 2], [0, 0], [-2, -2]])
    want = law.sf(np.einsum("ni,ij,nj->n", at - lrse, inverse, at - lrse))
    np.testing.assert_allclose(contrasts.strength(at), want, rtol=0.05)
    ray = np.array([1.0, 0]) * (law.ppf(0.9) / inverse[0, 0]) ** 0.5
    region = contrasts.credible_region(0.9)
    assert list(region.contains(lrse + np.outer([0.98, -0.98, 1.02], ray))) == [True, True, False]
    assert region.posterior_content == pytest.approx(0.9, abs=2e-3)
    level = 2 * contrasts.log_ratio(lrse) * 17 / 16
    assert contrasts.plausible_region().posterior_content == pytest.approx(law.cdf(level), abs=2e-3)
    assert contrasts.hpd_tail(posterior.mean + ray) == pytest.approx(
        stats.chi2.sf(ray @ inverse @ ray, 2), abs=2e-3
    )


def test_bayes_rules_in_two_dimensions(contrasts):
    prior, posterior = contrast_laws()
    cells = contrasts.cells(0.5)
    for index in (np.argmax(cells.log_posterior), np.argsort(cells.log_posterior)[-60]):
        lower, upper = cells.points[index] - 0.25, cells.points[index] + 0.25
        for law, logs in ((prior, cells.log_prior), (posterior, cells.log_posterior)):
            assert_logs(logs[index], np.log(law.cdf(upper, lower_limit=lower)), 0.01)
    widths = [1.0, 0.25, 0.02]
    distances = abs(rb.bayes_rules(contrasts, widths).actions - CONTRASTS @ MEANS).max(1)
    assert (distances <= widths).all()
    fixed = rb.bayes_rules(contrasts, widths, eta=0.5).actions[-1]
    np.testing.assert_allclose(fixed, posterior.mean, atol=0.02)
    ball = rb.bayes_rule(contrasts.cells(0.1), rb.BallLoss(0.3))
    np.testing.assert_allclose(ball.action, posterior.mean, atol=0.1)
    assert contrasts.plot().get_xlabel() == "ψ[0]"


def test_bounded_cells_in_three_dimensions():
    hits = np.array([3, 9, 0])

    def rates():
        sample("k", dist.Binomial(10, sample("p", dist.Beta(2.0, 2.0).expand([3]))), obs=hits)

    belief = rb.infer(*rb.from_numpyro(rates), "p")
    cells = belief.cells(0.125, [[0, 1]] * 3)
    edges = np.linspace(0, 1, 9)
    a, b, c = (known.log_cell_masses(stats.beta(2 + k, 12 - k), edges) for k in hits)
    assert_logs(cells.log_posterior[:-1], (a[:, None, None] + b[:, None] + c).ravel(), 0.01)
    np.testing.assert_allclose(belief.lrse, hits / 10, atol=1e-3)
    assert belief.peak.on_boundary
    assert [0.3, 0.9, 1.5] not in belief.plausible_region()
    with pytest.raises(rb.InputError, match="not inside the support"):
        belief.log_ratio([0.3, 0.9, 1.5])
    with pytest.raises(rb.InputError, match=r"has shape \(3,\)"):
        belief.log_ratio([0.3, 0.9])


def test_the_joint_null_of_centred_means():
    belief = rb.infer(known.means(3, sd=2, se=0.5), MEANS, lambda mu: mu - mu.mean())
    mean, sd = known.normal_update(linalg.helmert(3) @ MEANS, sd=2, se=0.5)
    expected = (stats.norm.logpdf(0, mean, sd) - stats.norm.logpdf(0, 0, 2)).sum()
    assert belief.log_ratio(np.zeros(3)) == pytest.approx(expected, abs=1e-2)


def test_a_simplex():
    counts = np.array([2, 7, 4])

    def table():
        sample("k", dist.Multinomial(13, sample("p", dist.Dirichlet(np.ones(3)))), obs=counts)

    belief, even = rb.infer(*rb.from_numpyro(table), "p"), np.ones(3) / 3
    want = stats.dirichlet.logpdf(even, 1 + counts) - np.log(2)
    assert_logs(belief.log_ratio(even), want, belief.error)
    with pytest.raises(rb.InputError, match="not inside the support"):
        belief.log_ratio([0.3, 0.3, 0.3])


def test_heavy_tailed_priors():
    model = rb.Model(
        lambda mu: -jnp.log1p(mu**2).sum(), lambda mu, x: -2 * (x - mu) ** 2, np.zeros(2)
    )
    x = np.array([0.4, 3.0])
    evidence = [stats.cauchy.expect(lambda m, v=v: stats.norm.pdf(v, m, 0.5)) for v in x]
    want = stats.norm.logpdf(x, 0, 0.5).sum() - np.log(evidence).sum()
    assert_logs(rb.infer(model, x).log_ratio([0, 0]), want)


def test_two_modes_and_no_nuisance_parameter():
    centres, weights = np.array([[2.0, 1.5], [-2, -1]]), np.array([0.7, 0.3])

    def log_likelihood(mu, _):
        return jax.nn.logsumexp(-2 * ((mu - centres) ** 2).sum(1), b=weights)

    model = rb.Model(lambda mu: -(mu**2).sum() / 8, log_likelihood, np.zeros(2))
    evidence = weights @ stats.norm.pdf(centres, 0, 4.25**0.5).prod(1)
    values = np.array([[2.0, 1], [-2, -1], [0, 0]])
    expected = np.log(stats.norm.pdf(values[:, None], centres, 0.5).prod(2) @ weights / evidence)
    belief = rb.infer(model, None)
    assert_logs(belief.log_ratio(values), expected, belief.error)
    # The ratio of a product at 0 is that of the pair at the origin.
    assert_logs(rb.infer(model, None, jnp.prod, tolerance=0.05).log_ratio(0), expected[2], 0.01)


def test_under_jit_and_vmap(float64):
    model, x = known.means(2), np.array([[0.5, 1.0], [np.nan, 0], [-2, 0]])
    found = jax.jit(jax.vmap(lambda x: rb.infer(model, x).log_ratio(jnp.zeros(2))))(x)
    want = (stats.norm.logpdf(0, *known.normal_update(x)) - stats.norm.logpdf(0)).sum(1)
    assert_logs(found, want, 0.01)


def test_several_quantities():
    model = known.means(2)
    beliefs = rb.infer(model, [1.0, 3.0], {"first": "theta[0]", "gap": lambda mu: mu[1] - mu[0]})
    assert [(b.name, round(b.lrse, 3)) for b in beliefs.values()] == [("first", 1), ("gap", 2)]
    assert list(rb.infer(model, [1.0, 3.0], ["theta[1]"])) == ["theta[1]"]


def test_the_error_covers_strengths_and_contents():
    x = np.array([0.9, -0.4])
    belief, (mean, sd) = rb.infer(known.means(2, se=0.5), x), known.normal_update(x, se=0.5)
    values = mean + sd * np.random.default_rng(0).normal(size=(20, 2))
    distances = stats.ncx2(2, (((mean - x) / sd) ** 2).sum(), scale=sd**2)
    expected = distances.sf(((values - x) ** 2).sum(1))
    assert abs(belief.strength(values) - expected).max() <= belief.error <= 1e-3
    region, radius = belief.credible_region(0.6), distances.ppf(0.6)
    assert abs(region.prior_content - stats.ncx2.cdf(radius, 2, x @ x)) <= belief.error
