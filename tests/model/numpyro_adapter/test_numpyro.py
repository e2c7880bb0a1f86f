"""Unchanged NumPyro models, and those that raise `InputError`."""

import jax.numpy as jnp
import known
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from known import assert_logs
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.distributions import constraints
from scipy import integrate, stats

import rbjax as rb


def compute_normal_log_ratio(at, x, se=1.0):
    return stats.norm.logpdf(at, *known.normal_update(x, se=se)) - stats.norm.logpdf(at)


def build_mean_model(prior=None, x=1.0, wrap=lambda distribution: distribution, **options):
    def model():
        mu = sample("mu", prior or dist.Normal(0.0, 1.0))
        sample("x", wrap(dist.Normal(mu, 1.0)), obs=x, **options)

    return model


def test_arguments_data_and_a_deterministic_site():
    def define_linear_model(frame, sd=1.0):
        slope = sample("slope", dist.Normal(0, 1))
        deterministic("twice", 2 * slope)
        with plate("rows", len(frame)):
            sample("y", dist.Normal(slope * frame["x"], sd), obs=frame["y"])

    model, data = rb.from_numpyro(define_linear_model, pd.DataFrame({"x": [1, 2], "y": [1.0, 2.0]}))
    assert list(data) == ["y"]
    assert rb.infer(model, data, "twice").lrse == pytest.approx(2, abs=1e-4)
    assert rb.infer(model, {"y": [3, 6]}, "slope").lrse == pytest.approx(3, abs=1e-4)


def test_a_factor_must_be_assigned():
    def model():
        mu = sample("mu", dist.Normal(0.0, 1.0))
        factor("shrink", -1.5 * mu**2)
        sample("y", dist.Normal(mu, 0.5), obs=1.0)

    model, data = rb.from_numpyro(model)
    with pytest.raises(rb.InputError, match="factor 'shrink'"):
        rb.infer(model, data, "mu")
    as_prior = rb.infer(model.with_factors(prior="shrink"), data, "mu")
    assert as_prior.ratio(0) == pytest.approx(0.52026, rel=1e-4)
    as_data = rb.infer(model.with_factors(likelihood="shrink"), data, "mu")
    assert as_data.ratio(0) == pytest.approx(1.04052, rel=1e-4)


@pytest.mark.parametrize(
    "prior", [dist.ImproperUniform(constraints.real, (), ()), dist.Normal().mask(False)]
)
def test_a_flat_prior_on_psi_is_named(prior):
    with pytest.raises(rb.InputError, match="'mu' is flat"):
        rb.infer(*rb.from_numpyro(build_mean_model(prior)), "mu")


def test_a_scaled_likelihood():
    def model():
        mu = sample("mu", dist.Normal(0.0, 1.0))
        with handlers.scale(scale=4.0):
            sample("x", dist.Normal(mu, 1.0), obs=1.0)

    assert_logs(
        rb.infer(*rb.from_numpyro(model), "mu").log_ratio(0), compute_normal_log_ratio(0, 1.0, 0.5)
    )


def test_masked_observations_may_be_missing():
    x = np.array([1.0, np.nan, 2.0])
    model = build_mean_model(
        x=x, wrap=lambda distribution: distribution.expand([3]).mask(~np.isnan(x))
    )
    assert_logs(
        rb.infer(*rb.from_numpyro(model), "mu").log_ratio(0),
        compute_normal_log_ratio(0, 1.5, 0.5**0.5),
    )


def test_imputed_observations():
    x, is_observed = np.array([1.0, 0.0, 2.0]), np.array([True, False, True])
    model = build_mean_model(
        x=x, wrap=lambda distribution: distribution.expand([3]), obs_mask=is_observed
    )
    belief = rb.infer(*rb.from_numpyro(model), "mu")
    assert_logs(belief.log_ratio(0), compute_normal_log_ratio(0, 1.5, 0.5**0.5), 0.01)


def test_a_half_normal_at_zero():
    belief = rb.infer(*rb.from_numpyro(build_mean_model(dist.HalfNormal(1.0))), "mu")
    kept = stats.norm.sf(0, *known.normal_update(1.0))
    assert_logs(belief.log_ratio(0), compute_normal_log_ratio(0, 1.0) - np.log(2 * kept))


def test_a_support_that_depends_on_another_parameter():
    def model():
        upper_bound = sample("top", dist.Gamma(2.0, 1.0))
        sample("x", dist.Normal(sample("mu", dist.Uniform(0.0, upper_bound)), 1.0), obs=2.0)

    # The prior of mu is a unit exponential.
    evidence = integrate.quad(lambda m: np.exp(-m) * stats.norm.pdf(2, m), 0, np.inf)[0]
    at = np.array([0.01, 2, 7])
    belief = rb.infer(*rb.from_numpyro(model), "mu")
    assert_logs(belief.log_ratio(at), stats.norm.logpdf(2, at) - np.log(evidence))


def test_lags_follow_new_data():
    def define_autoregression(y):
        sample("next", dist.Normal(sample("rho", dist.Normal(0.0, 1.0)) * y[:-1], 1.0), obs=y[1:])

    model, data = rb.from_numpyro(define_autoregression, np.array([1.0, 2, 4]))
    assert rb.infer(model, data, "rho").lrse == pytest.approx(2, abs=1e-4)
    with pytest.raises(rb.InputError, match="Call from_numpyro with the new data"):
        rb.infer(model, {"next": [3.0, 9]}, "rho")


def define_subsampled_model():
    mu = sample("mu", dist.Normal())
    with plate("rows", 4, subsample_size=2):
        sample("x", dist.Normal(mu), obs=numpyro.subsample(jnp.ones(4), 0))


def define_waiting_model(x):
    sample("x", dist.Exponential(sample("mu", dist.Gamma(2.0, 1.0))), obs=x)


INVALID_MODELS = {
    "plate 'rows' is subsampled": (define_subsampled_model,),
    "'x' lie outside the support of Exponential": (define_waiting_model, np.array([1.0, -1.0])),
    "NaN": (define_waiting_model, np.array([1.0, np.nan])),
    "no observed site": (define_waiting_model, None),
    "'x' have shape": (
        build_mean_model(x=np.ones((3, 1)), wrap=lambda distribution: distribution.expand([3])),
    ),
    "arguments do not fit": (define_waiting_model,),
}


@pytest.mark.parametrize("message", INVALID_MODELS)
def test_errors_name_the_site(message):
    with pytest.raises(rb.InputError, match=message):
        rb.infer(*rb.from_numpyro(*INVALID_MODELS[message]), "mu")
