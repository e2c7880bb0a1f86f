"""A sampler that contradicts its density is rejected, and a correct one is accepted."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import rbjax as rb
from rbjax.numerics.backend import use_precision
from rbjax.studies.sampling import ReplicateSampler


def build_sampler(model, psi, double=True, **options):
    with use_precision(double):
        return ReplicateSampler(model, psi, **options)


def build_normal_model(prior_scale=1.0, shift=0.0, slope=1.0, noise_scale=1.0):
    """The densities lack their constants. The defaults make the samplers correct."""
    return rb.Model(
        lambda mu, scale: -(mu**2) / 2,
        lambda mu, y, errors: mu * y - mu**2 / 2,
        0.0,
        sample_prior=lambda key, scale: scale * jax.random.normal(key),
        simulate=lambda key, mu, errors: (
            errors[0] + errors[1] * mu + errors[2] * jax.random.normal(key, (10,))
        ),
        hyper={"scale": prior_scale},
        design={"errors": np.array([shift, slope, noise_scale])},
    )


@pytest.mark.parametrize(
    "errors, message",
    [
        ({"shift": 0.1}, "data do not follow.*rb.Batch"),
        ({"slope": 1.1}, "data do not follow"),
        ({"noise_scale": 1.2}, "data do not follow"),
        ({"noise_scale": 0.8}, "data do not follow"),
        ({"prior_scale": 1.25}, "do not follow the prior.*fixed="),
    ],
)
def test_a_wrong_sampler_is_rejected(errors, message):
    with pytest.raises(rb.InputError, match=message):
        rb.bias_against(build_normal_model(**errors), None)


def test_an_unused_prior_sampler_is_not_checked():
    build_sampler(build_normal_model(prior_scale=3.0), None, fixed={"theta": 0.5})


def test_a_wrong_simulator_of_a_discrete_parameter_is_rejected():
    model = rb.Model(
        lambda label: 0.0 * label,
        lambda label, y: -((y - label) ** 2) / 2,
        0,
        dist.constraints.boolean,
        lambda key: jax.random.bernoulli(key).astype(int),
        lambda key, label: label + 1.5 * jax.random.normal(key, (3,)),
    )
    with pytest.raises(rb.InputError, match="data do not follow"):
        build_sampler(model, None)


class ExponentialWithWrongSampler(dist.Exponential):
    def sample(self, key, sample_shape=()):
        return jnp.minimum(super().sample(key, sample_shape), 1.5)


@pytest.mark.parametrize(
    "build_distribution, message",
    [
        (ExponentialWithWrongSampler, "data do not follow"),
        (
            lambda rate: dist.LeftCensoredDistribution(dist.Exponential(rate), np.arange(8) == 3),
            "Censored.*simulate",
        ),
    ],
)
def test_a_numpyro_site_with_a_wrong_sampler_is_rejected(build_distribution, message):
    def define_model(y):
        numpyro.sample("y", build_distribution(numpyro.sample("rate", dist.LogNormal())), obs=y)

    with pytest.raises(rb.InputError, match=message):
        build_sampler(rb.from_numpyro(define_model, np.ones(8))[0], "rate")


def test_dependent_supports_heavy_tails_and_underflow_are_accepted():
    def define_model(y, z):
        upper = numpyro.sample("upper", dist.HalfCauchy(3.0))
        lower = numpyro.sample("lower", dist.Uniform(0, upper))
        scale = numpyro.sample("precision", dist.Gamma(0.02, 0.02)) ** -0.5
        numpyro.sample("y", dist.Uniform(lower, upper), obs=y)
        numpyro.sample("z", dist.Cauchy(0, jnp.minimum(scale, 1e6)), obs=z)

    build_sampler(rb.from_numpyro(define_model, np.ones(5), np.ones(5))[0], "upper", double=False)
