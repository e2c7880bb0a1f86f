"""Conversion of inputs to 32 bits never wraps, and its rounding counts in the error."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from known import evaluate_log_likelihood
from scipy import stats

import rbjax as rb

SCALED = rb.Model(lambda m: -(m**2), lambda m, x: m * (x / 1e9), 0.0)


@pytest.mark.parametrize(
    "value",
    [
        2**31,
        -(2**40),
        10**30,
        [2**63],
        np.uint64([2**64 - 1]),
        np.uint32([2**31]),
        pd.Series([2**33]),
    ],
)
@pytest.mark.parametrize("double", [False, True])
def test_large_integers_keep_their_value(value, double):
    expected = float(np.sum(np.asarray(value, float))) / 1e9
    with jax.enable_x64(double):
        actual = jax.jit(lambda: evaluate_log_likelihood(SCALED, value, 1.0))()
        assert float(actual) == pytest.approx(expected, rel=1e-6)


def test_traced_unsigned_integers_keep_their_value():
    evaluate = jax.jit(lambda x: evaluate_log_likelihood(SCALED, x, 1.0))
    assert evaluate(np.uint32([4_000_000_000])) == pytest.approx(4)


def test_large_integers_in_a_closure_raise():
    times = np.array([7_000_000_000, 9])
    model = rb.Model(lambda m: -(m**2), lambda m, x: -((x - m * times) ** 2), 0.0)
    with pytest.raises(rb.InputError, match="7000000000, which overflow"):
        rb.infer(model, 1.0, double=False)


def compute_log_likelihood(mean, x, origin):
    return -(((x * 1.0 - origin - mean) / 40) ** 2) / 2


@pytest.mark.parametrize("dtype", [float, int])
def test_the_error_covers_the_rounding_of_the_data(dtype):
    offsets = np.array([1, 21, -11, 5, 13, 29])
    at = offsets.mean() + np.array([-60.0, 0, 60])
    expected = stats.norm.logpdf(offsets.mean(), at, 40 / 6**0.5)
    expected -= stats.norm.logpdf(offsets.mean(), 0, (100**2 + 40**2 / 6) ** 0.5)
    model = rb.Model(
        lambda mean: -((mean / 100) ** 2) / 2, compute_log_likelihood, 0.0, design={"origin": 0.0}
    )

    def infer_from(origin, tolerance=None):
        shifted = jax.tree.map(lambda x: x, model)
        shifted.leaves["design"]["origin"] = jnp.float32(origin)
        return rb.infer(
            shifted, (origin + offsets).astype(dtype), tolerance=tolerance, double=False
        )

    assert infer_from(2**10).error < 0.002
    coarse = infer_from(2**25, tolerance=10)
    assert 0.02 < abs(coarse.log_ratio(at) - expected).max() < coarse.error
    with pytest.raises(rb.AccuracyError, match="float64"):
        infer_from(2**29)
