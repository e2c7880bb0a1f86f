"""pandas objects keep their meaning in user code."""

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

SLOPE = 0.7


def make_frame(seed):
    generator = np.random.default_rng(seed)
    columns = {
        "x": generator.normal(3, 2, 9),
        "z": generator.uniform(1, 2, 9),
        "y": generator.normal(1, 1, 9),
        "group": np.arange(9) % 3,
        "arm": pd.Categorical(list("bab") * 3, categories=["b", "a"]),
    }
    return pd.DataFrame(columns, index=generator.permutation(9))


FRAME = make_frame(0)

# Each is evaluated with a Python float for the expected value, which is plain pandas.
MEANS = {
    "variance": lambda d, b: b * d["x"].var(),
    "column means": lambda d, b: (d[["x", "z"]] - d[["x", "z"]].mean()).dot(b * np.ones(2)),
    "label": lambda d, b: b * d["x"][0],
    "alignment": lambda d, b: b * (d.x + d.z.sort_index()).reindex(d.index),
    "groupby": lambda d, b: b * d.groupby("arm", observed=True)["x"].transform("std"),
    "categories": lambda d, b: b * d["arm"].cat.codes.to_numpy(),
    "ufunc": lambda d, b: np.log(d.z) * b / np.log(d.z).std(),
    "filter": lambda d, b: d.z * b + d[d.arm == "a"].loc[:, "x"].std(),
    "dummies": lambda d, b: b * pd.get_dummies(d["arm"]).to_numpy(float)[:, 1],
}


@pytest.mark.parametrize("name", MEANS)
def test_operations_match_pandas(name):
    def define_model(frame):
        mean = MEANS[name](frame, sample("slope", dist.Normal()))
        sample("y", dist.Normal(mean, frame.y.std()), obs=frame.y)

    def log_likelihood(slope, frame):
        return jax.scipy.stats.norm.logpdf(frame.y.values, MEANS[name](frame, slope), frame.y.std())

    expected = stats.norm.logpdf(FRAME.y, np.asarray(MEANS[name](FRAME, SLOPE)), FRAME.y.std())
    plain = rb.Model(lambda slope: -(slope**2), log_likelihood, 0.0)
    by_design = rb.Model(
        lambda slope: -(slope**2),
        lambda slope, _, frame: log_likelihood(slope, frame),
        0.0,
        design={"frame": FRAME},
    )
    for model_and_data in rb.from_numpyro(define_model, FRAME), (plain, FRAME), (by_design, 0.0):
        assert evaluate_log_likelihood(*model_and_data, SLOPE) == pytest.approx(expected.sum())


def test_columns_are_accepted_wherever_jax_takes_arrays():
    def define_model(frame, X):
        effects = sample("effects", dist.Normal().expand([3]))
        logits = effects[frame.group] + jax.nn.sigmoid(frame.x) + X[:, 0] * (X @ effects[:2])
        with plate("rows", len(frame)):
            sample("y", dist.Bernoulli(logits=logits / frame.z.std()), obs=frame.y > 1)

    X, effects = FRAME[["x", "z"]], np.array([0.1, -0.2, 0.3])
    logits = effects[FRAME.group] + stats.logistic.cdf(FRAME.x) + FRAME.x * (X @ effects[:2])
    expected = stats.bernoulli.logpmf(FRAME.y > 1, stats.logistic.cdf(logits / FRAME.z.std())).sum()
    actual = evaluate_log_likelihood(*rb.from_numpyro(define_model, FRAME, X), effects)
    assert actual == pytest.approx(expected)


def test_a_scalar_argument_does_not_turn_a_series_into_an_array():
    def define_model(y, factor, prior_sd):
        sample("y", dist.Normal(sample("mu", dist.Normal(0, prior_sd)), (factor * y).std()), obs=y)

    model, data = rb.from_numpyro(define_model, FRAME.y, 2.0, 3.0)
    expected = stats.norm.logpdf(FRAME.y, SLOPE, 2 * FRAME.y.std()).sum()
    assert evaluate_log_likelihood(model, data, SLOPE) == pytest.approx(expected)
    assert list(model.leaves) == ["prior_sd"]


@pytest.mark.parametrize(
    ("get_scale", "is_leaf"), [(jnp.asarray, True), (lambda s: s.std(), False)]
)
def test_a_hyperparameter_is_a_leaf_if_it_means_the_same_as_an_array(get_scale, is_leaf):
    def define_model(scales):
        mu = sample("mu", dist.Normal(jnp.zeros(2), get_scale(scales)))
        sample("y", dist.Normal(mu.sum()), obs=1.0)

    def log_prior(mu, scales):
        return -((mu / get_scale(scales)) ** 2)

    scales = pd.Series([1.0, 3.0], index=["a", "b"])
    assert ("scales" in rb.from_numpyro(define_model, scales)[0].leaves) == is_leaf
    model = rb.Model(log_prior, lambda mu, y: -(mu - y), np.zeros(2), hyper={"scales": scales})
    assert ("scales" in model.leaves["hyper"]) == is_leaf


def test_new_frames_compile_nothing(compilations):
    def define_model(frame):
        mean = sample("slope", dist.Normal()) * (frame.x - frame.x.mean())
        sample("y", dist.Normal(mean, frame.z.std()), obs=frame["y"].values)

    rb.infer(*rb.from_numpyro(define_model, FRAME), "slope")
    compilations.clear()
    frame = make_frame(1)
    actual = rb.infer(*rb.from_numpyro(define_model, frame), "slope").lrse
    assert not compilations
    assert actual == pytest.approx(np.polyfit(frame.x, frame.y, 1)[0], abs=1e-4)


def test_only_missing_values_that_are_used_raise():
    model = rb.Model(lambda m: -(m**2), lambda m, d: -((d["y"] - m) ** 2), 0.0)
    actual = evaluate_log_likelihood(model, FRAME.assign(x=np.nan), 0.0)
    assert actual == pytest.approx(-(FRAME.y**2).sum())
    with pytest.raises(rb.InputError, match="holds NaN"):
        rb.infer(model, FRAME.assign(y=FRAME.y.shift()))
