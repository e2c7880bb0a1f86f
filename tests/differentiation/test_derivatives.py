"""Derivatives under each transformation, compared with closed forms and finite differences."""

import jax
import jax.numpy as jnp
import known
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.special import ndtr, ndtri
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from numpyro import sample
from numpyro.distributions import constraints
from scipy import special, stats

import rbjax as rb

RNG = np.random.default_rng(0)
EDGES = np.linspace(-1, 2, 7)


def differentiate_twice(function):
    """Return a function that gives the forward-over-reverse Hessian, Jacobian and value."""
    jacobian_and_value = jax.jacrev(lambda x: (function(x),) * 2, has_aux=True)

    def compute_jacobian(x):
        jacobian, value = jacobian_and_value(x)
        return jacobian, (jacobian, value)

    return jax.jacfwd(compute_jacobian, has_aux=True)


def compute_outputs(inputs):
    x, sd = inputs
    belief = rb.infer(known.means(sd=sd, se=0.5), x)
    region, cells = belief.credible_region(0.9), belief.cells(0.5, (-1, 2))
    risks = rb.posterior_risks(cells, rb.PriorLoss(0.05))
    return jnp.r_[
        *(belief.log_ratio(0.2), belief.lrse, belief.map, belief.strength(0.2)),
        *(region.intervals[0], region.prior_content, cells.log_posterior[1:7], risks[1:7]),
    ]


def compute_closed_forms(inputs):
    x, sd = inputs
    mean, scale = x * sd**2 / (sd**2 + 0.25), 0.5 * sd / (sd**2 + 0.25) ** 0.5

    def compute_content(half_width, mean=mean, scale=scale):
        return ndtr((x + half_width - mean) / scale) - ndtr((x - half_width - mean) / scale)

    half_width = scale * ndtri(0.95)
    for _ in range(6):
        half_width -= (compute_content(half_width) - 0.9) / jax.grad(compute_content)(half_width)
    prior, posterior = (
        jnp.diff(jnp.r_[0, ndtr((EDGES - m) / s), 1]) for m, s in ((0, sd), (mean, scale))
    )
    weighted_posterior = posterior / jnp.maximum(prior, 0.05)
    log_ratio = norm.logpdf(0.2, mean, scale) - norm.logpdf(0.2, 0, sd)
    return jnp.r_[
        *(
            log_ratio,
            x,
            mean,
            1 - compute_content(abs(x - 0.2)),
            x - half_width,
            x + half_width,
            compute_content(half_width, 0, sd),
        ),
        *(jnp.log(posterior[1:7]), weighted_posterior.sum() - weighted_posterior[1:7]),
    ]


def test_each_output_to_second_order(float64):
    compiled = [jax.jit(differentiate_twice(f)) for f in (compute_outputs, compute_closed_forms)]
    for inputs in jnp.array([[1.1, 1.3], [-0.4, 0.7]]):
        for actual, expected in zip(*(jax.tree.leaves(f(inputs)) for f in compiled), strict=True):
            assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_a_hessian_through_a_loop_and_mapped_gradients_without_jit_in_float32():
    def compute_ratio(sd, x):
        return rb.infer(known.means(sd=sd), x).ratio(0.0)

    def compute_exact(sd, x):
        return (1 + sd**2) ** 0.5 * jnp.exp(-((x * sd) ** 2) / (2 + 2 * sd**2))

    def sum_in_loop(function):
        return lambda sd: jax.lax.map(lambda x: function(sd, x), jnp.array([1.0, 2.0])).sum()

    assert_allclose(
        *(jax.jit(jax.hessian(sum_in_loop(f)))(1.5) for f in (compute_ratio, compute_exact)),
        rtol=1e-3,
    )
    mapped = [jax.vmap(jax.grad(f, (0, 1)), (None, 0)) for f in (compute_ratio, compute_exact)]
    assert_allclose(*(f(1.5, jnp.array([0.5, 2.0])) for f in mapped), rtol=1e-3)


def test_covariates_hyperparameters_and_a_closure_in_a_numpyro_regression(float64):
    def regression(X, scale, y):
        beta = sample("beta", dist.Normal(0, scale).expand([3]))
        sample("y", dist.Normal(X @ beta, 1.0), obs=y)

    def compute_actual(X, scale, y, w):
        belief = rb.infer(*rb.from_numpyro(regression, X, scale, y), lambda t: w @ t["beta"])
        return belief.log_ratio(0.0)

    def compute_exact(X, scale, y, w):
        covariance = jnp.linalg.inv(X.T @ X + jnp.eye(3) / scale**2)
        mean, posterior_variance, prior_variance = (
            w @ covariance @ X.T @ y,
            w @ covariance @ w,
            scale**2 * w @ w,
        )
        return norm.logpdf(0, mean, posterior_variance**0.5) - norm.logpdf(
            0, 0, prior_variance**0.5
        )

    inputs = RNG.normal(size=(20, 3)), 0.8, RNG.normal(0.5, 1, 20), np.array([1, -2, 0.5])
    actual, expected_gradients = (
        jax.jit(jax.grad(f, range(4)))(*inputs) for f in (compute_actual, compute_exact)
    )
    for gradient, expected in zip(actual, expected_gradients, strict=True):
        assert_allclose(gradient, expected, atol=1e-3 * abs(expected).max())


def test_input_dependent_bound_and_empty_cells(float64):
    def compute_actual(upper):
        model = rb.Model(lambda p: 0.0, lambda p, k: k * jnp.log(p), 0.5, constraints.unit_interval)
        cells = rb.infer(model, 2.0, lambda p: upper * p).cells(0.5, (0, 4))
        assert cells.log_posterior.shape[0] > 8
        return cells.log_posterior[2], rb.bayes_rule(cells, rb.PriorLoss(0.01), temperature=1).risk

    mass, risk = jax.jit(jax.jacrev(compute_actual))(2.2)
    assert mass == pytest.approx(-3 / 2.2, rel=1e-4) and np.isfinite(risk)


def test_discrete_masses_have_derivatives_and_argmax_has_none(float64):
    def thinning_model(rate, seen):
        sample("seen", dist.Binomial(sample("N", dist.Poisson(rate)), 0.4), obs=seen)

    def compute_actual(rate):
        belief = rb.infer(
            *rb.from_numpyro(thinning_model, rate, 3), "N", method=rb.Method(values=64)
        )
        hard, soft = (rb.bayes_rule(belief, rb.ZeroOneLoss(), temperature=t) for t in (None, 1))
        return belief.log_ratio([4, 90]), hard.risk, soft.action, belief.lrse, hard.action

    _, (ratios, risk, action, *argmax_tangents) = jax.jit(
        lambda r: jax.jvp(compute_actual, (r,), (1.0,))
    )(4.0)
    assert_allclose(ratios, 0.4 - 3 / 4)
    # N - 3 is Poisson(2.4), with its mode at 2. At temperature 1 the action is the posterior mean.
    assert risk == pytest.approx(-0.6 * stats.poisson.pmf(2, 2.4) * (2 / 2.4 - 1))
    assert action == pytest.approx(0.6) and np.isnan(argmax_tangents).all()


def test_moving_discontinuity_and_nan_data_have_nan_derivatives(float64):
    model = rb.Model(
        lambda upper: -upper,
        lambda upper, x: jnp.where(x < upper, -jnp.log(upper), -jnp.inf),
        5.0,
        constraints.positive,
    )
    compute_actual = jax.jit(jax.value_and_grad(lambda x: rb.infer(model, x).log_ratio(3.0)))
    value, slope = compute_actual(2.0)
    assert value == pytest.approx(-np.log(3 * special.exp1(2)), abs=1e-3) and np.isnan(slope)
    assert np.isnan(compute_actual(np.nan)).all()


def test_the_lrse_of_a_vector(float64):
    x = RNG.normal(size=6)
    slopes = jax.jit(jax.jacrev(lambda x: rb.lrse(known.normal_sample(), x).value))(x)
    assert_allclose(slopes, [np.full(6, 1 / 6), (x - x.mean()) / 3], rtol=1e-5)


def test_a_sensitivity_report_and_that_the_lrse_ignores_its_own_prior():
    def linear_model(x, own, other, y):
        slope, level = sample("slope", dist.Normal(0, own)), sample("level", dist.Normal(0, other))
        sample("y", dist.Normal(level + slope * x, 1), obs=y)

    def compute_exact(own=2, other=1.0, weights=1.0):
        X = np.c_[x, np.ones(4)]
        covariance = np.linalg.inv(X.T * weights @ X + np.diag([own**-2.0, other**-2.0]))
        mean, variance = (covariance @ (X.T * weights) @ y)[0], covariance[0, 0]
        log_ratio = stats.norm.logpdf(0, mean, variance**0.5) - stats.norm.logpdf(0, 0, own)
        return np.array([log_ratio, mean / (1 - variance / own**2)])

    x, y = np.array([0.0, 1, 2, 3]), np.array([0.5, 0.2, 1.9, 4.0])
    report = rb.sensitivity(*rb.from_numpyro(linear_model, x, 2, 1.0, y), "slope", 0)
    slopes = {**report.hyperparameters, "y": jax.tree.map(lambda a: a[3], report.observations["y"])}
    steps = {"own": {"own": 2 + 1e-6}, "other": {"other": 1 + 1e-6}}
    for name, step in {**steps, "y": {"weights": 1 + 1e-6 * (x == 3)}}.items():
        actual = slopes[name]["log_ratio"], slopes[name]["lrse"]
        assert_allclose(
            actual, (compute_exact(**step) - compute_exact()) / 1e-6, rtol=1e-4, atol=1e-7
        )
    assert abs(slopes["own"]["lrse"]) < 1e-9
    assert list(report.table().index[:3]) == ["other", "own", "y[3]"] and "y[3]" in str(report)


def test_training_loss_is_minimal_at_the_log_ratios():
    priors, posterior = np.array([0.9, 0.08, 0.02]), np.array([0.6, 0.3, 0.1])

    def compute_mean_loss(logits):
        return posterior @ rb.prior_cross_entropy(jnp.tile(logits, (3, 1)), range(3), priors, 0.05)

    optimal_logits = np.log(posterior / np.maximum(priors, 0.05))
    assert_allclose(jax.grad(compute_mean_loss)(optimal_logits), 0, atol=1e-6)
    assert priors @ rb.prior_cross_entropy(np.zeros((3, 3)), [0, 1, 2], priors) == pytest.approx(
        np.log(3)
    )
    with pytest.raises(rb.InputError, match="label"):
        rb.prior_cross_entropy(np.zeros((1, 3)), [3], priors)


def test_the_gradient_of_a_mean_over_discrete_data(float64):
    def exposure_model(dose, k=None):
        harmful = sample("harmful", dist.Bernoulli(0.5))
        sample("k", dist.Binomial(3, jax.nn.sigmoid(harmful * dose - 1)), obs=k)

    def compute_mean(dose, score=lambda belief, truth: belief.ratio(truth)):
        model, _ = rb.from_numpyro(exposure_model, dose, 0)
        return rb.studies.expectation(model, "harmful", score, replicates=20_000)

    def compute_exact(dose):
        masses = stats.binom.pmf(np.arange(4)[:, None], 3, special.expit([-1, dose - 1]))
        return (masses**2 / masses.sum(1, keepdims=True)).sum()

    expected = compute_exact(1.5), (compute_exact(1.5 + 1e-6) - compute_exact(1.5)) / 1e-6
    assert_allclose(jax.jit(jax.value_and_grad(compute_mean))(1.5), expected, atol=0.012)
    with pytest.raises(rb.InputError, match="sigmoid"):
        jax.eval_shape(jax.grad(lambda dose: compute_mean(dose, lambda b, _: b.ratio(0) > 1)), 1.5)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_kernels_lower_for_accelerators(platform):
    def run_analysis(x):
        belief = rb.infer(known.normal_sample(), x, "mu")
        rules = rb.bayes_rules(belief, [0.2, 0.1], span=(-4, 4))
        return belief.log_ratio(0.0), (belief.lrse, belief.credible_region(), rules.actions)

    with jax.enable_x64(platform == "cuda"):
        function = jax.jit(jax.grad(run_analysis, has_aux=True))
        exported = jax.export.export(function, platforms=[platform])(jnp.zeros(20))
    assert exported.platforms == (platform,) and "callback" not in exported.mlir_module()
    assert ("f64" in exported.mlir_module()) == (platform == "cuda")
