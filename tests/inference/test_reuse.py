"""Warm calls compile nothing and keep nothing."""

import gc
import tracemalloc

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import rbjax as rb


def waits(x):
    numpyro.sample("x", dist.Exponential(numpyro.sample("rate", dist.Gamma(3.0, 2.0))), obs=x)


def posed(seed):
    return rb.from_numpyro(waits, np.random.default_rng(seed).exponential(size=12))


def test_a_loop_over_data_sets_and_lambdas(compilations):
    def analyse(seed):
        belief = rb.infer(*posed(seed), lambda theta: 1 / theta["rate"])
        values = np.linspace(0.5, 2, seed + 1)
        belief.assess(1.0), belief.strength(values), belief.credible_region(0.5 + seed / 100)
        rb.bayes_rule(belief.cells(0.1), rb.PriorLoss(0.01))

    def held_after(seeds):
        for seed in seeds:
            analyse(seed)
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(jax.live_arrays())

    held_after(range(3))
    compilations.clear()
    tracemalloc.start()
    try:
        before, after = held_after(range(3, 6)), held_after(range(6, 18))
    finally:
        tracemalloc.stop()
    assert not compilations
    assert after[0] - before[0] < 100_000 and after[1] <= before[1]


def test_sensitivity_to_other_data_at_another_value(compilations):
    rb.sensitivity(*posed(0), "rate", 1.0)
    compilations.clear()
    model, data = posed(1)
    found = rb.sensitivity(model, data, "rate", 1.5).observations["x"]["log_ratio"]
    assert not compilations
    shape, rate = 15, 2 + data["x"].sum()
    mean_log = stats.loggamma(shape).mean() - np.log(rate)
    np.testing.assert_allclose(
        found, np.log(1.5) - mean_log + data["x"] * (shape / rate - 1.5), atol=2e-3
    )
