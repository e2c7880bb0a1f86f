"""Each loss against its matrix, and against closed forms."""

import functools
import itertools

import jax
import jax.numpy as jnp
import known
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import constraints
from scipy import integrate, optimize, special, stats

import rbjax as rb

RNG = np.random.default_rng(5)
VALUES = np.array([0.1, 0.5, 0.7, 1.0, 1.9, 2.2, 3.0, 4.5])
PRIOR, POSTERIOR = RNG.dirichlet(np.ones(8), 2)
H, TABLE = RNG.random(8), RNG.normal(size=(8, 8))
ZERO_ONE_COSTS, GAP = 1 - np.eye(8), VALUES[:, None] - VALUES
POISSON = special.kl_div(VALUES[:, None], VALUES)

# Each loss, and its matrix [truth, action].
LOSSES = {
    "0-1": (rb.ZeroOneLoss(), ZERO_ONE_COSTS),
    "prior-based": (rb.PriorLoss(), ZERO_ONE_COSTS / PRIOR[:, None]),
    "weights": (rb.WeightedLoss(H), ZERO_ONE_COSTS * H[:, None]),
    "weight function": (rb.WeightedLoss(lambda psi: psi**2), ZERO_ONE_COSTS * VALUES[:, None] ** 2),
    "ball": (rb.BallLoss(0.3), 1.0 * (abs(GAP) > 0.31)),
    "quadratic": (rb.QuadraticLoss(), GAP**2),
    "function": (rb.CustomLoss(lambda psi, a: jnp.maximum(psi - a, 0) + a), GAP.clip(0) + VALUES),
    "matrix": (rb.CustomLoss(TABLE), TABLE),
    "intrinsic": (rb.IntrinsicLoss(dist.Poisson), np.minimum(POISSON, POISSON.T)),
}


def get_lowest_loss_members(risks, masses, gamma):
    level = min(level for level in risks if masses[risks <= level + 1e-12].sum() >= gamma)
    return risks <= level + 1e-12


@functools.cache
def normal_belief():
    """The posterior is N(2.4, 0.2)."""
    return rb.infer(known.means(se=0.5), 3.0)


@pytest.mark.parametrize("name", LOSSES)
def test_risks_rules_and_regions_against_the_matrix(name):
    (loss, matrix), belief = LOSSES[name], rb.from_masses(PRIOR, POSTERIOR, VALUES)
    risks = POSTERIOR @ matrix
    assert_allclose(rb.posterior_risks(belief, loss), risks)
    assert_allclose(rb.posterior_risks(belief, loss, VALUES[::-1].tolist()), risks[::-1])
    rule = rb.bayes_rule(belief, loss, VALUES if name == "quadratic" else None)
    assert (rule.action, rule.risk) == pytest.approx((VALUES[risks.argmin()], risks.min()))
    for gamma in (0.2, 0.6, 0.9):
        region, members = (
            rb.loss_region(belief, loss, gamma),
            get_lowest_loss_members(risks, POSTERIOR, gamma),
        )
        assert_array_equal(region.contains(VALUES), members)
        assert 0.6 not in region
        assert (region.posterior_content, region.prior_content, region.level) == pytest.approx(
            (POSTERIOR @ members, PRIOR @ members, risks[members].max())
        )


def test_each_loss_under_jit_and_vmap_with_padding_and_an_invalid_row():
    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, None))
    def run_analysis(posterior, losses):
        cells = rb.from_masses(np.r_[PRIOR, 0], posterior, np.r_[VALUES, 9]).cells()
        risks = [rb.posterior_risks(cells, loss) for loss in losses]
        return risks, rb.bayes_rule(cells, losses[2]).action, rb.loss_region(cells, losses[0], 0.6)

    losses, matrices = zip(
        *(LOSSES[name] for name in ("weight function", "ball", "quadratic", "intrinsic")),
        strict=True,
    )
    result, mean, region = run_analysis(np.stack([np.r_[POSTERIOR, 0], -np.ones(9)]), losses)
    for risks, matrix in zip(result, matrices, strict=True):
        assert risks.dtype == np.float32 and np.isnan(risks[1]).all()
        assert_allclose(risks[0], np.r_[POSTERIOR @ matrix, np.nan], 1e-5)
    assert_allclose(mean, [POSTERIOR @ VALUES, np.nan], 1e-5)
    assert_array_equal(
        region.members[0, :8], get_lowest_loss_members(POSTERIOR @ matrices[0], POSTERIOR, 0.6)
    )
    assert not region.members[1].any()
    intervals = rb.loss_region(rb.from_masses(PRIOR, POSTERIOR, VALUES), losses[0], 0.6).intervals
    assert_allclose(region.intervals[0, : len(intervals)], intervals, 1e-6)


def test_traced_parameter_out_of_range_gives_nan():
    cells = rb.from_masses(PRIOR, POSTERIOR).cells()

    @jax.jit
    def risks(invalid):
        losses = rb.PriorLoss(invalid), rb.BallLoss(invalid), rb.WeightedLoss(invalid * H)
        return [rb.bayes_rule(cells, loss).action for loss in losses]

    assert np.isnan(risks(-1.0)).all() and np.isfinite(risks(1.0)).all()


def test_quadratic_absolute_and_ball_losses_on_a_normal_posterior():
    cells, distribution = normal_belief().cells(0.004, span=(-0.4, 5.2)), stats.norm(2.4, 0.2**0.5)
    rule = rb.bayes_rule(cells, rb.QuadraticLoss())
    assert (rule.action, rule.risk) == pytest.approx((2.4, 0.2), abs=1e-4)
    region = rb.loss_region(cells, rb.QuadraticLoss(), 0.9)
    assert_allclose(region.intervals, [distribution.interval(0.9)], atol=0.004)
    pinball = rb.CustomLoss(lambda psi, a: (psi - a) * (0.8 - (psi < a)))
    assert rb.bayes_rule(cells, pinball).action == pytest.approx(distribution.ppf(0.8), abs=0.004)
    rule = rb.bayes_rule(cells, rb.BallLoss(0.502))
    assert rule.action == pytest.approx(2.4, abs=0.004)
    assert rule.risk == pytest.approx(2 * distribution.sf(2.902), abs=1e-4)
    risk = rb.posterior_risks(cells, rb.ZeroOneLoss(), 2.401)
    assert 1 - risk == pytest.approx(distribution.cdf(2.404) - 0.5, rel=1e-3)


def test_mean_that_depends_on_the_tails_raises():
    with pytest.raises(rb.AccuracyError, match="wider span"):
        rb.bayes_rule(normal_belief().cells(0.1, span=(-2, 2)), rb.QuadraticLoss())
    cauchy = rb.Model(lambda m: -jnp.log1p(m**2), lambda m, x: 0 * m * x, 0.0)
    with pytest.raises(rb.AccuracyError, match="too heavy"):
        rb.bayes_rule(rb.infer(cauchy, 1.0).cells(1.0), rb.QuadraticLoss())


@pytest.mark.parametrize("shape", [(6, 9), (4, 3, 5)])
def test_losses_on_a_grid_of_vectors(shape):
    edges = tuple(np.arange(n + 1) * width for n, width in zip(shape, (0.5, 0.25, 1), strict=False))
    points = np.array(list(itertools.product(*[(e[1:] + e[:-1]) / 2 for e in edges])))
    prior, posterior = np.random.default_rng(1).dirichlet(np.ones(len(points)), 2)
    log_values, every = np.log([prior, posterior]), np.ones(len(points), bool)
    cells = rb.Cells(points, edges, *log_values, every, np.float64(0))
    distances = np.linalg.norm(points[:, None] - points, axis=-1)
    for loss, matrix in [
        (rb.BallLoss(1.0), distances > 1 + 1e-9),
        (rb.QuadraticLoss(), distances**2),
        (rb.CustomLoss(lambda psi, a: jnp.linalg.norm(psi - a)), distances),
        (rb.PriorLoss(), (distances > 0) / prior[:, None]),
    ]:
        risks = posterior @ matrix
        assert_allclose(rb.posterior_risks(cells, loss), risks)
        assert_allclose(rb.posterior_risks(cells, loss, points), risks)
        expected = (
            posterior @ points if isinstance(loss, rb.QuadraticLoss) else points[risks.argmin()]
        )
        assert_allclose(rb.bayes_rule(cells, loss).action, expected)
        region = rb.loss_region(cells, loss, 0.5)
        assert_array_equal(
            region.contains(points + 0.01), get_lowest_loss_members(risks, posterior, 0.5)
        )
        assert -points[0] not in region


def test_weighted_losses_need_no_matrix_and_do_not_overflow():
    count = 300_000  # a matrix would take 720 GB
    rule = rb.bayes_rule(rb.from_masses(np.ones(count), np.arange(count)), rb.ZeroOneLoss())
    assert (rule.action, rule.risk) == pytest.approx((count - 1, 1 - 2 / count), abs=1e-9)
    log_values = np.array([[0, -2000, -3000], np.log([0.5, 0.25, 0.25])])
    cells = rb.Cells(
        np.arange(3.0), np.arange(4) - 0.5, *log_values, np.ones(3, bool), np.float64(0)
    )
    rule = rb.bayes_rule(cells, rb.PriorLoss())
    assert (rule.action, rule.log_risk) == pytest.approx((2, 2000 + np.log(0.25)))
    assert_array_equal(rb.loss_region(cells, rb.PriorLoss(), 0.4).members, [False, True, True])


def test_ties_are_reported_and_enter_a_region_together():
    belief = rb.from_masses([1, 1, 1], [2, 1, 2])
    assert rb.bayes_rule(belief, rb.ZeroOneLoss()).tied
    assert not rb.bayes_rule(belief, rb.BallLoss(1)).tied
    assert str(rb.loss_region(belief, rb.ZeroOneLoss(), 0.1)).startswith("{0, 2}")


def test_loss_reads_its_current_closure_in_either_precision(compilations):
    belief, cost_factors = rb.from_masses([1, 1], [1, 3]), np.array([1.0, 2.0])
    loss = rb.CustomLoss(lambda psi, a: (cost_factors * abs(psi - a)).sum())
    assert_allclose(rb.posterior_risks(belief, loss), [2.25, 0.75])
    cost_factors, before = 2 * cost_factors, len(compilations)
    assert_allclose(rb.posterior_risks(belief, loss), [4.5, 1.5])
    assert len(compilations) == before
    assert_allclose(jax.jit(rb.posterior_risks)(belief, loss), [4.5, 1.5], 1e-6)


def test_weights_in_any_container():
    belief, h = rb.from_masses([1, 1, 1], [5, 3, 2]), [1, 2, 4]
    for given in (h, tuple(h), pd.Series(h), np.float32(h), jnp.array(h)):
        assert_allclose(rb.posterior_risks(belief, rb.WeightedLoss(given)), [1.4, 1.3, 1.1])


@pytest.mark.parametrize(
    "distribution, reference",
    [
        (lambda p: dist.Binomial(7, p), lambda p: stats.binom(7, p)),
        (lambda p: dist.Bernoulli(logits=p), lambda p: stats.bernoulli(special.expit(p))),
        (
            lambda p: dist.Categorical(logits=p * jnp.arange(2)),
            lambda p: stats.bernoulli(special.expit(p)),
        ),
        (lambda p: dist.Poisson(p).expand([3]).to_event(1), lambda p: stats.poisson(3 * p)),
        (lambda p: dist.Exponential(p), lambda p: stats.expon(scale=1 / p)),
    ],
)
def test_divergences(distribution, reference):
    def kl(p, q):
        log = "logpmf" if hasattr(p, "pmf") else "logpdf"
        return p.expect(lambda x: getattr(p, log)(x) - getattr(q, log)(x))

    risks = rb.posterior_risks(
        rb.from_masses([1, 1], [1, 0], [0.2, 0.7]), rb.IntrinsicLoss(distribution)
    )
    p, q = reference(0.2), reference(0.7)
    assert_allclose(risks, [0, min(kl(p, q), kl(q, p))], 1e-6, 1e-12)


def test_intrinsic_rule_is_invariant():
    def kl(p, q):
        return 20 * (p * jnp.log(p / q) + (1 - p) * jnp.log((1 - p) / (1 - q)))

    def risk(a):
        def loss(p):
            return min(special.rel_entr([[p, 1 - p], [a, 1 - a]], [[a, 1 - a], [p, 1 - p]]).sum(1))

        return 20 * integrate.quad(lambda p: loss(p) * p**4 * (1 - p) ** 21, 0, 1, points=[a])[0]

    model, data = known.coin(), np.array([3, 20])
    best = optimize.minimize_scalar(lambda a: risk(a) / special.beta(5, 22), bounds=(0.05, 0.5))
    plain = rb.bayes_rule(rb.infer(model, data).cells(0.002), rb.IntrinsicLoss(kl=kl))
    edges = np.linspace(-6, 2, 801)
    masses = [np.diff(stats.beta(*ab).cdf(special.expit(edges))) for ab in [(2, 5), (5, 22)]]
    cells = rb.from_masses(*masses, edges[1:] - 0.005)
    logit = rb.bayes_rule(cells, rb.IntrinsicLoss(lambda z: dist.Binomial(20, logits=z)))
    assert_allclose([plain.action, special.expit(logit.action)], best.x, atol=0.002)
    assert_allclose([plain.risk, logit.risk], best.fun, 1e-3)


def build_normal(theta):
    return dist.Normal(theta["mu"], theta["sigma"]).expand([10])


def test_intrinsic_loss_minimises_over_nuisance_parameters():
    rng = np.random.default_rng(2)
    mu, sigma, weights = rng.normal(2.4, 0.4, 40), rng.gamma(8, 0.2, 40), rng.random(40)
    draws, support = pd.DataFrame({"mu": mu, "sigma": sigma}), {"sigma": constraints.positive}
    loss = rb.IntrinsicLoss(build_normal, psi="mu", draws=draws, weights=weights, support=support)
    cells = normal_belief().cells(0.5, span=(-30, 30))
    # The nearest normal with mean a has variance σ² + (μ − a)².
    expected = 5 * np.log1p(((mu - cells.points[:, None]) / sigma) ** 2) @ weights / weights.sum()
    assert_allclose(rb.posterior_risks(cells, loss), expected, 1e-6)
    assert rb.bayes_rule(cells, loss).action == cells.points[expected.argmin()]
    members = get_lowest_loss_members(expected, np.exp(cells.log_posterior), 0.9)
    assert_array_equal(rb.loss_region(cells, loss, 0.9).members, members)
    with pytest.raises(rb.AccuracyError, match="No nearest"):
        rb.posterior_risks(cells, loss, np.inf)


def test_intrinsic_loss_of_a_derived_quantity_under_jit():
    proportions, odds = np.random.default_rng(4).dirichlet([5, 3, 6], 8), np.array([0.01, 0.5, 30])

    @jax.jit
    def risks(draws):
        loss = rb.IntrinsicLoss(
            dist.Categorical,
            psi=lambda p: p[0] / (1 - p[0]),
            draws=draws,
            support=constraints.simplex,
        )
        return rb.posterior_risks(rb.from_masses(np.ones(3), np.ones(3), odds), loss)

    # The nearest distribution keeps the other classes in proportion: the KL is a Bernoulli one.
    p, a = proportions[:, 0], (odds / (1 + odds))[:, None]
    both = [special.rel_entr(x, y) + special.rel_entr(1 - x, 1 - y) for x, y in [(p, a), (a, p)]]
    assert_allclose(risks(proportions), np.minimum(*both).mean(1), 1e-4)


THREE = {"mu": [0.0, 1, 2], "sigma": [1.0, 1, -1]}
INVALID_CALLS = {
    "takes `belief.cells": lambda b: rb.bayes_rule(b, "quadratic"),
    "radius must be": lambda b: rb.bayes_rule(b, rb.BallLoss(-1)),
    "each of 3 cells": lambda b: rb.bayes_rule(b, rb.WeightedLoss([1, 2])),
    "h must be finite": lambda b: rb.bayes_rule(b, rb.WeightedLoss(lambda psi: psi - 1)),
    "must be a JAX function": lambda b: rb.bayes_rule(b, rb.CustomLoss(np.hypot)),
    "loss is NaN": lambda b: rb.bayes_rule(b, rb.CustomLoss(lambda psi, a: psi / a)),
    "one number": lambda b: rb.bayes_rule(b, rb.CustomLoss(lambda *pair: jnp.stack(pair))),
    "3 by 3": lambda b: rb.bayes_rule(b, rb.CustomLoss(np.eye(2))),
    "one of the cells": lambda b: rb.bayes_rule(b, rb.CustomLoss(np.eye(3)), [0.5]),
    "must not hold NaN": lambda b: rb.posterior_risks(b, rb.QuadraticLoss(), np.nan),
    "gamma is a probability": lambda b: rb.loss_region(b, rb.ZeroOneLoss(), 95),
    "one function": lambda b: rb.IntrinsicLoss(),
    "no KL divergence for Cauchy": lambda b: rb.bayes_rule(b, rb.IntrinsicLoss(dist.Cauchy)),
    "both psi and draws": lambda b: rb.bayes_rule(b, rb.IntrinsicLoss(build_normal, psi="mu")),
    "no entry 'm'": lambda b: rb.bayes_rule(
        b, rb.IntrinsicLoss(build_normal, psi="m", draws=THREE)
    ),
    "draw of 'sigma'": lambda b: rb.bayes_rule(
        b, rb.IntrinsicLoss(build_normal, None, "mu", THREE, None, {"sigma": constraints.positive})
    ),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_input_raises(message):
    with pytest.raises(rb.InputError, match=message):
        INVALID_CALLS[message](rb.from_masses([1, 1, 1], [1, 2, 3]))
