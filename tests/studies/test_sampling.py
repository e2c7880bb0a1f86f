"""Simulated parameters and data follow the model, or the model is rejected."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from designs import build_normal_model
from scipy import stats

import rbjax as rb
from rbjax.studies.sampling import ReplicateSampler, build_rows

pytestmark = pytest.mark.usefixtures("float64")


def draw_replicates(sampler, count=8000):
    return jax.jit(sampler.build_replicates)(
        jax.random.key(1), build_rows(slice(count), sampler.groups)
    )


def define_identity_model(size, y=None):
    """The data equal the parameters, to within 1e-6."""
    x = numpyro.sample("x", dist.Normal(0, np.arange(1.0, size + 1)))
    numpyro.sample("y", dist.Normal(x, 1e-6), obs=y)


@pytest.mark.parametrize("size", [2, 3])
def test_the_prior_given_a_sum(size):
    model, _ = rb.from_numpyro(define_identity_model, size, np.zeros(size))
    replicates = draw_replicates(
        ReplicateSampler(model, lambda theta: jnp.exp(theta["x"].sum() / 4), given=np.exp(2))
    )
    np.testing.assert_allclose(replicates.psi, np.exp(2))
    variance_fractions = np.arange(1, size + 1) ** 2 / (np.arange(1, size + 1) ** 2).sum()
    expected = stats.norm(8 * variance_fractions[0], (1 - variance_fractions[0]) ** 0.5)
    assert stats.kstest(replicates.data["y"][:, 0], expected.cdf).pvalue > 1e-3


def test_giving_a_child_informs_its_parent_and_fixing_it_does_not():
    def define_nested_model(y=None):
        parent = numpyro.sample("parent", dist.Normal())
        numpyro.sample("child", dist.Normal(parent))
        numpyro.sample("y", dist.Normal(parent, 1e-6), obs=y)

    model, _ = rb.from_numpyro(define_nested_model, 0)
    given, fixed = (
        ReplicateSampler(model, "child", given=6),
        ReplicateSampler(model, "child", {"child": 6}),
    )
    assert stats.kstest(draw_replicates(given).data["y"], stats.norm(3, 0.5**0.5).cdf).pvalue > 1e-3
    assert stats.kstest(draw_replicates(fixed).data["y"], stats.norm.cdf).pvalue > 1e-3


def test_an_element_can_be_fixed_by_a_function():
    model, _ = rb.from_numpyro(define_identity_model, 2, [0, 0])
    replicates = draw_replicates(
        ReplicateSampler(model, "x[0]", lambda key: {"x[0]": jax.random.uniform(key)})
    )
    assert stats.kstest(replicates.psi, stats.uniform.cdf).pvalue > 1e-3
    assert stats.kstest(replicates.data["y"][:, 1], stats.norm(0, 2).cdf).pvalue > 1e-3


def define_flat_model(y):
    scale = numpyro.sample("scale", dist.HalfNormal().mask(False))
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()), scale), obs=y)


def define_factor_model(y):
    numpyro.factor("penalty", -((numpyro.sample("mu", dist.Normal()) - y.sum()) ** 2))


def define_scaled_model(y):
    mu = numpyro.sample("mu", dist.Normal())
    with numpyro.handlers.scale(scale=0.5):
        numpyro.sample("y", dist.Normal(mu), obs=y)


def define_lagged_model(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()) * y[:-1]), obs=y[1:])


def define_rolled_model(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()) * jnp.roll(y, 1)), obs=y)


def define_residual_model(y):
    numpyro.sample("y", dist.Normal(), obs=y - numpyro.sample("mu", dist.Normal()))


@pytest.mark.parametrize(
    "model_function, remedy",
    [
        (define_flat_model, "'scale' is flat.*fixed="),
        (define_factor_model, "factor 'penalty'.*distribution"),
        (define_scaled_model, "scaled.*Remove"),
        (define_lagged_model, "lags.*returns"),
        (define_rolled_model, "lags.*returns"),
        (define_residual_model, "residual.*Observe the data"),
    ],
)
def test_a_model_that_cannot_be_simulated_is_rejected(model_function, remedy):
    with pytest.raises(rb.InputError, match=remedy):
        rb.bias_against(rb.from_numpyro(model_function, np.arange(4.0))[0], "mu", 0)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"replicates": 2.5}, "replicates"),
        ({"key": "a"}, "key must be"),
        ({"fixed": {"nu": 1}}, "parameters are"),
        ({"fixed": {"mu": [1, 2]}}, "shape"),
        ({"fixed": {"mu": np.nan}}, "outside its support"),
        ({"fixed": {"mu": 1}, "given": 1}, "both fixed and given"),
        ({"given": np.inf}, "finite"),
        ({"tolerance": 0}, "tolerance"),
        ({"chunk": 0}, "chunk"),
        ({"score": lambda belief, mu: belief.no_such_thing}, "score must be"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(rb.InputError, match=message):
        rb.study(build_normal_model(20), "mu", **{"score": lambda belief, mu: mu, **options})


def test_a_model_needs_samplers_that_respect_fixed_values():
    densities = lambda t: -((t["a"] - t["b"]) ** 2) - t["b"] ** 2, lambda t, y: -((y - t["a"]) ** 2)
    init = {"a": 0.0, "b": 0.0}
    with pytest.raises(rb.InputError, match="simulate"):
        rb.bias_against(rb.Model(*densities, init), "a")
    model = rb.Model(*densities, init, None, lambda key: init, lambda key, t: t["a"])
    with pytest.raises(rb.InputError, match="ties 'a'"):
        rb.bias_against(model, "a", fixed={"b": 1})
