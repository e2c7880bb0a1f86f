"""Observed data that reach the density by a second route are never stale."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from known import evaluate_log_likelihood
from numpyro import plate, sample
from scipy import stats

import rbjax as rb

pytestmark = pytest.mark.usefixtures("float64")

GENERATOR = np.random.default_rng(3)
Y, NEW_Y, X = GENERATOR.uniform(1, 3, (3, 10))
FRAME = pd.DataFrame({"x": X, "y": Y, "group": np.arange(10) % 2, "arm": list("aabbb") * 2})
COUNTS = pd.DataFrame({"y": [0, 1, 1, 0, 1, 1, 1, 0, 0, 1], "x": [1, 1, 0, 0, 1, 0, 1, 0, 1, 0]})


def observe(y, covariate=1.0, sd=1.0):
    sample("y", dist.Normal(sample("slope", dist.Normal()) * covariate, sd), obs=y)


class Series:
    def __init__(self, values):
        self.values = values

    def define_model(self):
        observe(self.values[1:], self.values[:-1])


def define_local_lags():
    y = np.array([0.3, 1.2, 0.7, 1.9, 2.4, 0.1])
    observe(y[1:], y[:-1])


def make_closure(y):
    return lambda: observe(y[1:], y[:-1])


REUSED = {
    "asarray": (lambda y: observe(np.asarray(y)[1:], np.asarray(y)[:-1]), Y),
    "shift": (lambda d: observe(d.y.to_numpy()[1:], d.y.shift().to_numpy()[1:]), FRAME),
    "closure": (make_closure(Y),),
    "closure of a JAX array": (make_closure(jnp.asarray(Y)),),
    "attribute": (Series(Y).define_model,),
    "local array": (define_local_lags,),
    "log lags": (lambda d: observe(np.log(d.y.values)[1:], np.log(d.y.values)[:-1]), FRAME),
    "threshold": (lambda d: observe(d.y.values[1:], d.y.values[:-1] > 2), FRAME),
    "binary lags": (lambda d: observe(d.y.values[1:], d.y.values[:-1]), COUNTS),
    "text": (lambda d: observe((d.arm == "a").values[1:], (d.arm == "a").values[:-1]), FRAME),
    "matrix": (lambda m: observe(m[1:, 0], m[:-1, 0]), np.c_[Y, X]),
}


@pytest.mark.parametrize("name", REUSED)
def test_new_data_and_studies_raise(name):
    model, data = rb.from_numpyro(*REUSED[name])
    assert np.isfinite(evaluate_log_likelihood(model, data, 0.5))
    with pytest.raises(rb.InputError, match="Call from_numpyro with the new data"):
        rb.infer(model, {"y": 1 - data["y"]}, "slope")
    with pytest.raises(rb.InputError, match="observed values of 'y' elsewhere"):
        rb.study(model, "slope", lambda belief, slope: belief.lrse, key=0)


# A model's function and arguments, and its covariate.
INDEPENDENT = {
    "values": ((lambda d: observe(d["y"].values, d["x"].values), FRAME), X),
    "log": ((lambda d: observe(np.log(d.y.values), d.x.values), FRAME), X),
    "closure": ((lambda: observe(Y, X),), X),
    "matrix": ((lambda m: observe(m[:, 0], m[:, 1]), np.c_[Y, X]), X),
    "filter": (
        (lambda d: observe(d.y[d.group == 1].values, d.x[d.group == 1].values), FRAME),
        X[1::2],
    ),
    "sorted": ((lambda d: observe(*d.sort_values("x")[["y", "x"]].values.T), FRAME), np.sort(X)),
    "binary": ((lambda d: observe(d.y.values, d.x.values), COUNTS), COUNTS.x),
    "other rows": ((lambda: observe(Y[:5], Y[5:]),), Y[5:]),
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_covariates_do_not_prevent_new_data(name):
    arguments, covariate = INDEPENDENT[name]
    model, _ = rb.from_numpyro(*arguments)
    y = NEW_Y[: len(covariate)]
    expected = stats.norm.logpdf(y, 0.5 * covariate).sum()
    assert not model.definition.reused
    assert evaluate_log_likelihood(model, {"y": y}, 0.5) == pytest.approx(expected)


def define_plugin_sd(frame):
    observe(frame["y"].values, frame["x"].values, 1 + frame["y"].std())


@pytest.mark.parametrize("y", [Y, np.zeros(10)])
def test_a_statistic_follows_new_data(y):
    frame = FRAME.assign(y=y)
    model, _ = rb.from_numpyro(define_plugin_sd, frame)
    expected = stats.norm.logpdf(NEW_Y, 0.5 * X, 1 + NEW_Y.std(ddof=1)).sum()
    assert evaluate_log_likelihood(model, {"y": NEW_Y}, 0.5) == pytest.approx(expected)
    np.testing.assert_array_equal(frame.y, y)
    assert np.isnan(jax.jit(lambda y: evaluate_log_likelihood(model, {"y": y}, 0.5))(NEW_Y))


def test_an_argument_that_is_also_a_global():
    model, _ = rb.from_numpyro(lambda y: observe(y, sd=Y.std()), Y)
    expected = stats.norm.logpdf(NEW_Y, 0.5, NEW_Y.std()).sum()
    assert evaluate_log_likelihood(model, {"y": NEW_Y}, 0.5) == pytest.approx(expected)


def test_a_batch_gives_each_row_its_own_statistic():
    model, _ = rb.from_numpyro(define_plugin_sd, FRAME)
    stack = np.stack([Y, 5 * NEW_Y])
    actual = rb.Batch(model, "slope", lambda belief: belief.log_ratio(0.0))({"y": stack}).values
    variance = (1 + stack.std(1, ddof=1)) ** 2 / (X @ X)
    estimate = stack @ X / (X @ X)
    expected = stats.norm.logpdf(estimate, 0, variance**0.5)
    expected -= stats.norm.logpdf(estimate, 0, (1 + variance) ** 0.5)
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_a_series_takes_new_data_of_another_length():
    def define_model(y):
        slope = sample("slope", dist.Normal())
        with plate("rows", len(y)):
            sample("y", dist.Normal(slope), obs=y)

    model, _ = rb.from_numpyro(define_model, FRAME.y)
    actual = evaluate_log_likelihood(model, {"y": NEW_Y[:4]}, 0.5)
    assert actual == pytest.approx(stats.norm.logpdf(NEW_Y[:4], 0.5).sum())
