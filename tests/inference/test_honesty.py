"""Problems on which the stated error was once too small, or an easy answer was refused."""

import jax
import jax.numpy as jnp
import known
import numpy as np
import numpyro.distributions as dist
import pytest
from known import assert_logs
from numpyro import sample
from numpyro.distributions import constraints
from scipy import integrate, special, stats

import rbjax as rb
from rbjax.numerics.backend import use_precision
from rbjax.numerics.quadrature import apply_rule as integrate_slices
from rbjax.numerics.rules import Rule


def test_a_spike_far_from_the_rest_of_the_prior():
    def log_prior(m):
        return jnp.logaddexp(-(((m - 7.3) / 1e-4) ** 2) / 2 - jnp.log(1e-4), -(m**2) / 2)

    belief = rb.infer(rb.Model(log_prior, lambda m, x: -((x - m) ** 2) / 2, 0.0), 4.0)
    evidence = (stats.norm.pdf(4, 7.3) + stats.norm.pdf(4, 0, 2**0.5)) / 2
    assert_logs(belief.log_ratio([0, 7.3]), stats.norm.logpdf(4, [0, 7.3]) - np.log(evidence))


@pytest.mark.parametrize(("x", "unit", "se"), [(25, 1e-4, 0.01), (4, 2e-4, 0.2), (6, 1e-3, 0.05)])
def test_a_heavy_tailed_nuisance_absorbs_a_conflict(x, unit, se):
    model = rb.Model(
        lambda t, unit: -(t["mu"] ** 2) / 2 - jnp.log1p((t["bias"] / unit) ** 2),
        lambda t, x, se: -(((x - t["mu"] - t["bias"]) / se) ** 2) / 2,
        {"mu": 0.0, "bias": 0.0},
        hyper={"unit": unit},
        design={"se": se},
    )
    at = np.r_[0, x + se * np.array([-8, -5, -4, 0, 4.5])]
    want = special.voigt_profile(x - at, se, unit) / special.voigt_profile(x, np.hypot(1, se), unit)
    belief = rb.infer(model, float(x), "mu")
    assert_logs(belief.log_ratio(at), np.log(want))
    assert belief.lrse == pytest.approx(x, abs=se / 100)


def test_both_branches_of_a_product_far_in_a_tail():
    mean, se, x = np.array([3.5, 0.75]), np.array([0.1, 0.03]), np.array([3.0, -31.0])
    belief = rb.infer(known.means(2, mean, se=se), x, lambda mu: mu[0] * mu[1])
    a = np.linspace(-100, 100, 400_000)

    def log_density(v, centre, sd):
        terms = stats.norm.logpdf([a, v / a], centre[:, None], sd[:, None]).sum(0)
        return special.logsumexp(terms - np.log(abs(a)))

    at, after = [-166.0, -95, 300], known.normal_update(x, mean, se=se)
    want = [log_density(v, *after) - log_density(v, mean, np.ones(2)) for v in at]
    assert_logs(belief.log_ratio(at), want)


def test_a_cliff_and_ten_million_observations():
    def model(n):
        top = sample("top", dist.LogNormal(0.0, 0.35))
        scaled = dist.transforms.AffineTransform(0.0, top)
        sample("largest", dist.TransformedDistribution(dist.Beta(n, 1.0), scaled), obs=0.55)

    n = 1e7
    belief = rb.infer(*rb.from_numpyro(model, n), "top")
    evidence = stats.norm.logpdf(np.log(0.55), 0, 0.35) - np.log(n)
    assert_logs(belief.log_ratio(0.55 * np.exp(2 / n)), -2 - evidence)


def thinned(mean, seen):
    sample("seen", dist.Binomial(sample("N", dist.Poisson(mean)), 0.1), obs=seen)


def test_plausible_counts_far_beyond_a_long_window():
    belief = rb.infer(*rb.from_numpyro(thinned, 7500.0, 1050), "N")
    sizes = np.arange(7000, 20_000)
    ratios = stats.binom.logpmf(1050, sizes, 0.1) - stats.poisson.logpmf(1050, 750)
    assert abs(belief.lrse - 10_500) <= 1
    assert list(belief.plausible_region().intervals[0]) == list(sizes[ratios > 0][[0, -1]])
    assert_logs(belief.log_ratio(sizes[::999]), ratios[::999], belief.error)


def test_a_ratio_that_levels_off_at_a_distant_bound():
    model = rb.Model(lambda m: -m, lambda m, x: -((x - m) ** 2) * 1e4, 1.0, constraints.positive)
    found = jax.jit(lambda x: rb.infer(model, x).log_ratio(0.0))(2.0)
    evidence = integrate.quad(lambda m: np.exp(-m - (2 - m) ** 2 * 1e4), 1.9, 2.1)[0]
    assert_logs(found, -4e4 - np.log(evidence))


def test_a_slice_far_in_a_tail_is_still_refined():
    def integrand(lanes, nodes):
        return -1e14 - (nodes[..., 0] - 3000) ** 2 * 1e8

    with use_precision():
        found = integrate_slices(integrand, np.arange(1), 1, Rule("adaptive", 12), 1e-3)
    assert found.value[0] == pytest.approx(-1e14, abs=100)


def test_float32_owns_up_to_terms_that_cancel():
    def model(k):
        sample("k", dist.Poisson(3e6 + 2e3 * sample("z", dist.Bernoulli(0.5))), obs=k)

    model, data = rb.from_numpyro(model, 3_001_500)
    want = stats.poisson.logpmf(3_001_500, [3e6, 3e6 + 2e3])
    belief = rb.infer(model, data, "z")
    assert_logs(belief.log_ratio([0, 1]), want - special.logsumexp(want, b=0.5), belief.error)
    with pytest.raises(rb.AccuracyError, match="float64"):
        rb.infer(model, data, "z", double=False)


def test_float32_owns_up_to_a_prior_that_overflows():
    model = rb.Model(
        lambda v: 0.5 * jnp.log(v) - jnp.log(v * v + 1) - 1e18 / v,
        lambda v, x: -(jnp.log(v) + x * x / v) / 2,
        1e18,
        dist.constraints.positive,
    )
    want = stats.invgamma.logpdf(1e19, [1, 0.5], scale=[1.5e18, 1e18]) @ [1, -1]
    assert_logs(rb.infer(model, 1e9).log_ratio(1e19), want)
    with pytest.raises(rb.AccuracyError, match="float64"):
        rb.infer(model, 1e9, double=False)
