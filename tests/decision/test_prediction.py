"""Beliefs about a future value, against closed forms and enumeration."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import factor, plate, sample
from numpyro.distributions import constraints
from scipy import special, stats

import rbjax as rb

X, Y = np.array([[1.0, 0], [1, 1], [1, 2]]), np.array([1.0, 2, 4])
SERIES = np.array([0.3, 1.1, 2.4, 1.9])


def define_trials(y):
    p = sample("p", dist.Beta(1, 19))
    with plate("trials", len(y)):
        sample("y", dist.Bernoulli(p), obs=y)


def define_regression(X, y):
    beta = sample("beta", dist.Normal().expand([2]))
    with plate("rows", len(y)):
        sample("y", dist.Normal(X @ beta, 1), obs=y)


def build_count_model():
    return rb.Model(
        lambda rate: dist.Gamma(2, 1).log_prob(rate),
        lambda rate, y: dist.Poisson(rate).log_prob(y),
        1.0,
        constraints.positive,
    )


def build_autoregression():
    def log_likelihood(mu, y):
        return dist.Normal(mu + 0.6 * jnp.append(0, y[:-1]), 1).log_prob(y)

    return rb.Model(lambda mu: dist.Normal(0, 2).log_prob(mu), log_likelihood, 0.0)


def get_next_distribution(mu, y):
    return dist.Normal(mu + 0.6 * y[-1], 1)


def test_next_trial_is_not_the_data():
    belief = rb.predict(*rb.from_numpyro(define_trials, [1, 1] + [0] * 8), "y")
    np.testing.assert_allclose(belief.ratio([0, 1]), [0.9 / 0.95, 2], rtol=1e-3)
    assert (belief.lrse, belief.map) == (1, 0)
    assert "about new y" in str(belief)


def test_response_at_new_predictors():
    model, data = rb.from_numpyro(define_regression, X, Y)
    belief = rb.predict(model, data, "y[1]", {"X": pd.DataFrame([[1, 9], [1, 3]]), "y": [0, 0]})
    row, covariance = np.array([1, 3]), np.linalg.inv(np.eye(2) + X.T @ X)
    prior = stats.norm(0, np.sqrt(1 + row @ row))
    posterior = stats.norm(row @ covariance @ X.T @ Y, np.sqrt(1 + row @ covariance @ row))
    values = np.array([-30.0, 0, 5, 12])
    expected = posterior.logpdf(values) - prior.logpdf(values)
    np.testing.assert_allclose(belief.log_ratio(values), expected, atol=1e-3, rtol=1e-4)
    np.testing.assert_allclose(belief.map, posterior.mean(), atol=1e-3)
    np.testing.assert_allclose(belief.lrse, 5.47619 * (1 + 1 / 10), atol=1e-3)


def test_batch_of_data_sets_and_new_arguments_with_one_invalid():
    rates, prior = np.array([0.5, 2, 4]), np.array([0.5, 0.3, 0.2])
    model = rb.Model(
        lambda k: jnp.log(jnp.asarray(prior)[k]),
        lambda k, y: dist.Poisson(jnp.asarray(rates)[k]).log_prob(y),
        0,
        constraints.integer_interval(0, 2),
    )

    def get_event_distribution(k, exposure):
        return dist.Bernoulli(-jnp.expm1(-exposure * jnp.asarray(rates)[k]))

    def ratio(y, exposure):
        belief = rb.predict(model, y, get_event_distribution, {"exposure": exposure})
        return belief.ratio(0), belief.reliable

    y, exposure = np.array([[3, 5], [1, 0], [0, 0]]), np.array([0.5, np.nan, 2])
    ratios, reliable = jax.jit(jax.vmap(ratio))(y, exposure)
    assert list(reliable) == [True, False, True]
    joint = prior * stats.poisson.pmf(y[..., None], rates).prod(1)
    none = np.exp(-exposure[:, None] * rates)
    np.testing.assert_allclose(ratios, (joint * none).sum(1) / joint.sum(1) / (none @ prior), 1e-4)


def test_count_with_an_exposure():
    def future(rate, exposure):
        return dist.Poisson(exposure * rate)

    belief = rb.predict(build_count_model(), [3, 5, 4], future, {"exposure": 2.0})
    values = np.array([0, 4, 11, 40])
    expected = stats.nbinom.logpmf(values, 14, 4 / 6) - stats.nbinom.logpmf(values, 2, 1 / 3)
    np.testing.assert_allclose(belief.log_ratio(values), expected, atol=1e-3)


def test_two_steps_ahead_in_a_markov_chain():
    def define_chain(y, step_count=0):
        stay_probability, last = sample("stay", dist.Beta(2, 1)), 0
        for t in range(len(y) + step_count):
            distribution = dist.Bernoulli(
                jnp.where(last == 1, stay_probability, 1 - stay_probability)
            )
            last = sample(f"y{t}", distribution, obs=y[t] if t < len(y) else None)

    def probability(path):
        stays = np.sum(np.diff(path, prepend=0) == 0)
        return special.beta(2 + stays, 1 + len(path) - stays) / special.beta(2, 1)

    observed = (0, 1, 1)
    belief = rb.predict(*rb.from_numpyro(define_chain, np.array(observed)), "y4", {"step_count": 2})
    prior = sum(probability((*path, 1)) for path in itertools.product((0, 1), repeat=4))
    posterior = sum(probability((*observed, y, 1)) for y in (0, 1)) / probability(observed)
    expected = [(1 - posterior) / (1 - prior), posterior / prior]
    np.testing.assert_allclose(belief.ratio([0, 1]), expected, rtol=1e-3)


@pytest.mark.parametrize("method", ["past", "marginal"])
def test_prior_predictive_averages_over_the_past(method):
    powers = 0.6 ** np.arange(len(SERIES) + 1)
    gain, noise = powers.sum(), np.sqrt(powers @ powers)
    given = {"past": constraints.real, "marginal": lambda mu: dist.Normal(gain * mu, noise)}
    belief = rb.predict(
        build_autoregression(), SERIES, get_next_distribution, **{method: given[method]}
    )
    variance = 1 / (1 / 4 + len(SERIES))
    mean = variance * (SERIES.sum() - 0.6 * SERIES[:-1].sum()) + 0.6 * SERIES[-1]
    values = np.array([-6.0, 0, 2, 7])
    expected = stats.norm.logpdf(values, mean, np.sqrt(1 + variance))
    expected -= stats.norm.logpdf(values, 0, np.hypot(2 * gain, noise))
    np.testing.assert_allclose(belief.log_ratio(values), expected, atol=1e-2)


def define_lagged_model(y):
    derivative = sample("slope", dist.Normal())
    sample("y", dist.Normal(derivative * y[:-1], 1), obs=y[1:])


def define_flat_model(y):
    mu = sample("mu", dist.ImproperUniform(constraints.real, (), ()))
    sample("y", dist.Bernoulli(logits=mu), obs=y)


def define_factor_model(y):
    mu = sample("mu", dist.Normal())
    factor("extra", -(mu**2))
    sample("y", dist.Normal(mu, 1), obs=y)


def define_effects_model(x, y):
    effects = sample("effects", dist.Normal().expand([len(x)]))
    sample("y", dist.Normal(x + effects, 1), obs=y)


def get_last_value_distribution(theta, data):
    return dist.Normal(data["y"][-1], 1)


@pytest.mark.parametrize(
    ("fn", "arguments", "future", "new", "message"),
    [
        (define_regression, (X, Y), "z", None, "no site 'z'"),
        (define_regression, (X, Y), "beta", None, "is a parameter"),
        (define_regression, (X, Y), "y", None, "must be one number"),
        (define_regression, (X, Y), "y[3]", None, "no element"),
        (define_regression, (X, Y), "y", {"Z": X[:1]}, "do not fit the model"),
        (define_regression, (X, Y), "y", {"X": [[1, np.nan]]}, "X holds NaN"),
        (define_regression, (X, Y), "y[0]", {"X": X[:2]}, "replace that one too"),
        (define_regression, (X, Y), "y", X[:1], "must be a dict"),
        (define_regression, (X, Y), dist.Normal(), None, "must be a function"),
        (define_regression, (X, Y), lambda theta: theta["beta"][0], None, "NumPyro distribution"),
        (define_regression, (X, Y), lambda theta: theta["b"], None, r"sites are \['beta'\]"),
        (define_lagged_model, (SERIES,), get_last_value_distribution, None, "lags"),
        (define_flat_model, ([0, 1],), "y", None, r"\['mu'\], whose prior is flat"),
        (define_effects_model, (Y, Y), "y", {"x": [1.0]}, "'effects' has shape"),
    ],
)
def test_invalid_input_raises(fn, arguments, future, new, message):
    with pytest.raises(rb.InputError, match=message):
        rb.predict(*rb.from_numpyro(fn, *arguments), future, new)


def test_past_that_cannot_be_averaged_over_raises():
    with pytest.raises(rb.InputError, match="past=constraints.real"):
        rb.predict(build_autoregression(), SERIES, get_next_distribution)
    with pytest.raises(rb.InputError, match="support of the future value moves"):
        rb.predict(build_autoregression(), SERIES, lambda mu, y: dist.Uniform(y[-1], y[-1] + 1))
    model, data = rb.from_numpyro(define_factor_model, SERIES)
    with pytest.raises(rb.InputError, match="'extra' is scaled, or is a factor"):
        rb.predict(model.with_factors(likelihood="extra"), data, get_last_value_distribution)
    with pytest.raises(rb.InputError, match="Only a NumPyro model"):
        rb.predict(build_count_model(), [3], "y")
