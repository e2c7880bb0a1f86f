"""Valid input gives the same result in any container, and invalid input raises its cause."""

import jax.numpy as jnp
import known
import numpy as np
import pandas as pd
import pytest
from numpyro.distributions import constraints

import rbjax as rb

Y = [3, 0, 7]


@pytest.mark.parametrize(
    "data",
    [
        Y,
        np.float32(Y),
        np.uint8(Y),
        jnp.array(Y),
        pd.Series(Y, index=[9, 4, 1]),
        pd.Series(Y, dtype="Int64"),
    ],
)
def test_containers(data):
    assert rb.infer(known.counts(), data).lrse == pytest.approx(10 / 3, rel=1e-6)


def test_a_data_frame_by_its_columns():
    model = rb.Model(lambda b: -(b**2) / 2, lambda b, d: -((d["y"] - b * d.x) ** 2) / 2, 0)
    frame = pd.DataFrame({"x": [1, 2], "y": [2.0, 4.0], "label": ["a", "b"]})
    assert rb.infer(model, frame).lrse == pytest.approx(2, abs=1e-5)


def compute_squared_errors(theta, data):
    return -((data - theta) ** 2)


INVALID_INPUTS = {
    "holds NaN": lambda: rb.infer(known.counts(), [1, np.nan]),
    "must hold only numbers": lambda: rb.infer(known.counts(), ["a", "b"]),
    "broadcast": lambda: rb.infer(known.means(3), np.ones((3, 1)), "theta[0]"),
    "no site 'nu'": lambda: rb.infer(known.normal_sample(), Y, "nu"),
    "no site 'sd'": lambda: rb.infer(known.normal_sample(), Y, lambda t: t["sd"]),
    "out of range": lambda: rb.infer(known.means(3), Y, "theta[3]"),
    "prior of 'theta' is flat": lambda: rb.infer(
        rb.Model(lambda t: 0.0, compute_squared_errors, 0.0), 1.0
    ),
    "does not integrate to one": lambda: rb.infer(
        rb.Model(lambda s: -jnp.log(s), compute_squared_errors, 1.0, constraints.positive), 1.0
    ),
    "changes with 'b'": lambda: rb.infer(
        rb.Model(
            lambda t: -(t["a"] ** 2),
            lambda t, x: compute_squared_errors(t["b"], x),
            {"a": 0.0, "b": 0.0},
        ),
        1.0,
        lambda t: t["a"] + t["b"],
    ),
    "likelihood is zero": lambda: rb.infer(
        rb.Model(lambda t: -(t**2), lambda t, x: jnp.log(0 * t), 0.0), 1
    ),
    "outside its support": lambda: rb.infer(
        rb.Model(lambda t: -t, compute_squared_errors, -1.0, constraints.positive), 1
    ),
    "does not depend on any parameter": lambda: rb.infer(known.means(), 1.0, lambda t: 2.0),
    "is NaN for some values": lambda: rb.infer(known.means(), 1.0, jnp.log),
    "tolerance must be": lambda: rb.infer(known.means(), 1.0, tolerance=0),
    "from_numpyro": lambda: rb.infer(compute_squared_errors, 1.0),
    "has mass where the prior has none": lambda: rb.from_masses([0, 1], [0.5, 0.5]),
}


@pytest.mark.parametrize("message", INVALID_INPUTS)
def test_invalid_models_and_data_raise(message):
    with pytest.raises(rb.InputError, match=message):
        INVALID_INPUTS[message]()


QUERIES = {
    "between 0 and 1, not 95": lambda b: b.credible_region(95),
    "between 0 and 1, not 0": lambda b: b.hpd_region(0),
    "k must be positive": lambda b: b.support_region(-1),
    "width must be positive": lambda b: b.cells(0),
    "positive and finite, not -1": lambda b: rb.bayes_rules(b, [1, -1]),
    "the most allowed": lambda b: b.cells(1e-12),
    "need a width": lambda b: b.cells(),
    "eta must be": lambda b: rb.bayes_rule(b.cells(1), rb.PriorLoss(-1)),
    "outside the support": lambda b: b.ratio(-1),
    "is NaN": lambda b: b.strength(np.nan),
    "in that order": lambda b: b.assess(between=(2, 1)),
    "prior probability zero": lambda b: b.assess(between=(-2, -1)),
}


@pytest.mark.parametrize("message", QUERIES)
def test_invalid_queries_raise(message):
    with pytest.raises(rb.InputError, match=message):
        QUERIES[message](rb.infer(known.counts(), Y))


def test_a_tolerance_that_cannot_be_met_raises():
    with pytest.raises(rb.AccuracyError, match="only to within"):
        rb.infer(known.counts(), Y, tolerance=1e-16)
