"""Quantities that are functions of the parameters."""

import jax
import jax.numpy as jnp
import known
import numpy as np
import pytest
from known import assert_logs
from scipy import integrate, special, stats

import rbjax as rb


@pytest.mark.parametrize(
    ("forward", "back"),
    [
        (jnp.log, np.exp),
        (lambda m: 1 / m, lambda v: 1 / v),
        (lambda m: m / (1 + m), lambda v: v / (1 - v)),
    ],
)
def test_evidence_is_invariant_and_map_is_not(forward, back):
    model, y = known.counts(), np.array([3, 0, 2])
    plain, mapped = rb.infer(model, y), rb.infer(model, y, forward)
    assert back(mapped.lrse) == pytest.approx(plain.lrse, rel=1e-4)
    assert mapped.strength(float(forward(0.5))) == pytest.approx(plain.strength(0.5), rel=1e-3)
    for region in (rb.Belief.plausible_region, rb.Belief.credible_region):
        ends = np.sort(back(region(mapped).intervals))
        np.testing.assert_allclose(ends, region(plain).intervals, rtol=1e-4)
    assert plain.map == pytest.approx(6 / 4, rel=1e-3)
    assert abs(back(mapped.map) - plain.map) > 0.2


@pytest.mark.parametrize(("psi", "roots"), [(jnp.square, np.sqrt), (jnp.abs, np.abs)])
def test_two_roots(psi, roots):
    belief = rb.infer(known.means(mean=0.5, sd=2), -1.8, psi)
    at = np.array([0, 1e-6, 0.5, 3, 40])
    both = np.stack([roots(at), -roots(at)])
    posterior = special.logsumexp(stats.norm.logpdf(both, *known.normal_update(-1.8, 0.5, 2)), 0)
    assert_logs(
        belief.log_ratio(at), posterior - special.logsumexp(stats.norm.logpdf(both, 0.5, 2), 0)
    )


def test_a_pole():
    belief = rb.infer(known.means(), 0.7, lambda mu: 1 / mu)
    at = np.array([-50, -0.5, 0.2, 3])
    want = stats.norm.logpdf(1 / at, *known.normal_update(0.7)) - stats.norm.logpdf(1 / at)
    assert_logs(belief.log_ratio(at), want)
    assert belief.lrse == pytest.approx(1 / 0.7, rel=1e-3)


def test_a_linear_predictor():
    x = np.arange(3.0)
    model = rb.Model(
        lambda b: -jnp.sum(b**2) / 2, lambda b, y: -((y - b[0] - b[1] * x) ** 2) / 2, np.zeros(2)
    )
    belief = rb.infer(model, [1, 2, 4], lambda b: b[0] + 3 * b[1])
    assert (belief.lrse, belief.ratio(0)) == pytest.approx((5.47619, 0.00335867), rel=1e-4)


def test_the_verdict_on_a_product_depends_on_resolution():
    belief = rb.infer(known.means(2, se=0.1), [0.3, 0.2], lambda mu: mu[0] * mu[1])
    assert belief.ratio([0.01, 1e-6]) == pytest.approx([3.526, 0.636], abs=2e-3)
    assert belief.assess(between=(-0.01, 0.01)).ratio == pytest.approx(1.4716, rel=1e-3)


def test_a_ratio_with_an_unbounded_region():
    belief = rb.infer(known.means(2, sd=3), [3.5, 0.8], lambda mu: mu[0] / mu[1])
    (top, bottom), sd = known.normal_update([3.5, 0.8], sd=3)

    def posterior(r):
        def along(b):
            return abs(b) * stats.norm.pdf(r * b, top, sd) * stats.norm.pdf(b, bottom, sd)

        return integrate.quad(along, -9, 9, points=[0, top / r])[0]

    at = np.array([-20, -0.3, 1, 4])
    assert_logs(belief.log_ratio(at), np.log([posterior(r) for r in at]) - stats.cauchy.logpdf(at))
    intervals = belief.plausible_region().intervals
    assert (intervals[0, 0], intervals[1, 1]) == (-np.inf, np.inf)


def test_a_difference_of_proportions():
    model = rb.Model(
        lambda p: 0.0,
        lambda p, k: k * jnp.log(p) + (np.array([777, 9072]) - k) * jnp.log1p(-p),
        np.full(2, 0.5),
        known.constraints.unit_interval,
    )
    belief = rb.infer(model, [424, 5416], lambda p: p[0] - p[1])
    assert 1 / belief.ratio(0) == pytest.approx(2.223484, rel=1e-4)
    with pytest.raises(rb.InputError, match=r"outside the support.*\[-1, 1\]"):
        belief.ratio(1.5)


def test_a_curved_function_of_many_parameters():
    x = np.linspace(-1, 2, 6)
    belief = rb.infer(known.means(6), x, lambda mu: jax.nn.sigmoid(mu.sum() / 3))
    mean, sd = known.normal_update(x)
    at = np.array([-4.0, 0, 1, 3])
    want = stats.norm.logpdf(at, mean.sum() / 3, sd * 6**0.5 / 3) - stats.norm.logpdf(
        at, 0, 6**0.5 / 3
    )
    assert_logs(belief.log_ratio(special.expit(at)), want, 0.01)


def test_an_atom_is_refused():
    with pytest.raises(rb.AccuracyError, match="constant over a part"):
        rb.infer(known.means(), 1.0, lambda mu: jnp.maximum(mu, 0))


def test_a_minimum_with_means_that_are_rarely_the_least():
    observed, values = np.array([-0.6, -0.2, 0.3]), np.linspace(-3, 0, 7)
    belief = rb.infer(known.means(3, sd=3, se=0.45), observed, jnp.min, tolerance=0.03)

    def compute_log_density(mean, sd):
        law, v = stats.norm(mean, sd), values[:, None]
        return special.logsumexp(law.logpdf(v) - law.logsf(v), 1) + law.logsf(v).sum(1)

    expected = compute_log_density(*known.normal_update(observed, sd=3, se=0.45))
    assert_logs(belief.log_ratio(values), expected - compute_log_density(np.zeros(3), 3), 0.03)
