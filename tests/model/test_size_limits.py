"""A model past a documented limit raises before any large allocation."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import constraints

import rbjax as rb


def make_model(size, log_prior=lambda m: -(m**2), couple=jnp.mean, support=None):
    init = np.zeros(size, float if support is None else int)
    return rb.Model(log_prior, lambda m, x: -((x - couple(m)) ** 2), init, support)


MODELS = {
    "independent": lambda: make_model(300_000, couple=lambda m: m),
    "coupled likelihood": lambda: make_model(15_000),
    "coupled prior": lambda: make_model(15_000, lambda m: -((m - m.mean() / 2) ** 2), lambda m: m),
    "coupled discrete": lambda: make_model(5000, support=constraints.boolean),
    "levels": lambda: make_model(9, couple=abs, support=constraints.integer_interval(0, 10**9)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_past_a_size_limit_raises(name):
    model = MODELS[name]()
    tracemalloc.start()
    try:
        with pytest.raises(rb.AccuracyError, match="most that can be integrated|too many to sum"):
            rb.infer(model, 1.0, "theta[0]")
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
