"""Finite and countable quantities, against enumeration."""

import jax.numpy as jnp
import known
import numpy as np
import numpyro.distributions as dist
import pytest
from known import assert_logs
from numpyro import sample
from scipy import special, stats

import rbjax as rb


def thinned(mean, seen):
    sample("seen", dist.Binomial(sample("N", dist.Poisson(mean)), 0.5), obs=seen)


def herd(seen):
    size, p = sample("N", dist.Poisson(12.0)), sample("p", dist.Beta(2.0, 3.0))
    sample("seen", dist.Binomial(size, p), obs=seen)


def test_integers_and_their_ties():
    belief = rb.infer(*rb.from_numpyro(thinned, 5.0, 3), "N")
    assert belief.ratio(3) == pytest.approx(0.58476, rel=1e-5)
    assert belief.ratio(2) == 0
    assert belief.peak.tied
    assert list(belief.peak.ties.values) == [5, 6]
    assert list(belief.plausible_region().values) == [4, 5, 6, 7, 8]
    assert 4.5 not in belief.plausible_region()
    assert_logs(
        belief.log_ratio(900), stats.binom.logpmf(3, 900, 0.5) - stats.poisson.logpmf(3, 2.5)
    )


@pytest.mark.parametrize(("mean", "seen"), [(1e6, 501_000), (2.0, 40)])
def test_a_window_far_from_zero_and_an_lrse_beyond_it(mean, seen):
    belief = rb.infer(*rb.from_numpyro(thinned, mean, seen), "N")
    assert abs(belief.lrse - 2 * seen) <= 1 + 1e-5 * seen
    assert abs(belief.map - seen - mean / 2) <= 1 + 1e-5 * seen
    want = stats.binom.logpmf(seen, 2 * seen, 0.5) - stats.poisson.logpmf(seen, mean / 2)
    assert_logs(belief.log_ratio(2 * seen), want)


def test_a_count_and_a_proportion_as_each_other_s_nuisance():
    seen, sizes = np.array([4, 7, 5]), np.arange(7, 200)
    model, data = rb.from_numpyro(herd, seen)
    ways = np.log(special.comb(sizes[:, None], seen)).sum(1)
    given = ways + special.betaln(2 + 16, 3 + 3 * sizes - 16) - special.betaln(2, 3)
    prior = stats.poisson.logpmf(sizes, 12)
    evidence = special.logsumexp(prior + given)
    assert_logs(rb.infer(model, data, "N").log_ratio(sizes[:50]), given[:50] - evidence)
    at = np.array([0.01, 0.4, 0.95])
    terms = stats.binom.logpmf(seen[:, None, None], sizes, at[:, None]).sum(0) + prior
    assert_logs(rb.infer(model, data, "p").log_ratio(at), special.logsumexp(terms, 1) - evidence)
    large = special.logsumexp((prior + given)[sizes > 60]) - stats.poisson.logsf(60, 12)
    assert_logs(rb.infer(model, data, lambda t: t["N"] > 60).log_ratio(True), large - evidence)


def test_a_change_point():
    def model(y):
        when = sample("when", dist.DiscreteUniform(1, 11))
        level = sample("level", dist.Normal(0.0, 2.0).expand([2]))
        sample("y", dist.Normal(jnp.where(jnp.arange(12) < when, level[0], level[1])), obs=y)

    y = np.random.default_rng(1).normal(size=12) + 2 * (np.arange(12) >= 5)
    sides = np.arange(12) < np.arange(1, 12)[:, None]
    given = [
        stats.multivariate_normal.logpdf(y, cov=np.eye(12) + 4 * (s == s[:, None])) for s in sides
    ]
    belief = rb.infer(*rb.from_numpyro(model, y), "when")
    assert_logs(belief.log_ratio(range(1, 12)), given - special.logsumexp(given, b=1 / 11))
    assert belief.lrse == 1 + np.argmax(given)


@pytest.mark.parametrize("gap", [0.5, 30])
def test_an_order_restriction(gap):
    belief = rb.infer(known.means(2), [gap, 0], lambda mu: mu[0] > mu[1])
    assert_logs(belief.log_ratio([False, True]), stats.norm.logcdf([-gap / 2, gap / 2]) + np.log(2))
    assert belief.lrse is np.True_


def test_a_hypothesis_of_several_inequalities():
    x = np.array([1.0, -0.5])
    belief = rb.infer(known.means(2), x, lambda mu: (mu > 0).all())
    mean, sd = known.normal_update(x)
    assert_logs(belief.log_ratio(True), stats.norm.logcdf(mean / sd).sum() + np.log(4))


def test_which_mean_is_largest():
    x = np.array([1.0, -2.0, 2.0])
    belief = rb.infer(known.means(3), x, jnp.argmax)
    mean, sd = known.normal_update(x)
    chances = [
        stats.norm(mean[i], sd).expect(
            lambda v, i=i: stats.norm.cdf(v, np.delete(mean, i), sd).prod()
        )
        for i in range(3)
    ]
    assert_logs(belief.log_ratio([0, 1, 2]), np.log(chances) + np.log(3), 0.01)


def test_bins_of_a_continuous_parameter():
    belief = rb.infer(known.means(), 1.0, jnp.floor)
    edges = np.arange(-3.0, 5)
    posterior = known.log_cell_masses(stats.norm(*known.normal_update(1.0)), edges)
    assert_logs(
        belief.log_ratio(edges[:-1]), posterior - known.log_cell_masses(stats.norm(), edges)
    )


@pytest.mark.parametrize("seed", range(5))
def test_given_masses_against_brute_force(seed):
    prior, posterior = np.random.default_rng(seed).dirichlet(np.ones(9), 2)
    belief, ratios = rb.from_masses(prior, posterior), posterior / prior
    assert (belief.lrse, belief.map) == (ratios.argmax(), posterior.argmax())
    np.testing.assert_allclose(belief.strength(range(9)), (ratios <= ratios[:, None]) @ posterior)
    level = max(r for r in ratios if posterior[ratios >= r].sum() >= 0.8)
    assert list(belief.credible_region(0.8).values) == list(np.flatnonzero(ratios >= level))
    assert belief.assess(among=[1, 4]).ratio == pytest.approx(
        posterior[[1, 4]].sum() / prior[[1, 4]].sum()
    )
