"""Bounds on what a traced analysis gives the compiler, whose time grows with the equation count."""

import collections
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.scipy import stats

import rbjax as rb

DATA = np.linspace(-1.0, 2.0, 12)


def iterate_equations(jaxpr):
    """Yield the equations of a called function once for each call site."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from iterate_equations(inner)


def build_model(calls):
    def log_prior(theta):
        return stats.norm.logpdf(theta["mean"], 0, 3) + stats.norm.logpdf(theta["log_sd"])

    def log_likelihood(theta, x):
        calls.append(1)
        return stats.logistic.logpdf(x, theta["mean"], jnp.exp(theta["log_sd"])).sum()

    return rb.Model(log_prior, log_likelihood, {"mean": 0.0, "log_sd": 0.0})


def analyze(model, x):
    belief = rb.infer(model, x, "mean", method=rb.Method())
    return belief.assess(0.0), belief.lrse, belief.credible_region()


def test_an_analysis_traces_the_model_once_and_gives_a_small_program(float64):
    calls = []
    model = build_model(calls)
    equations = iterate_equations(jax.make_jaxpr(lambda x: analyze(model, x))(DATA).jaxpr)
    counts = collections.Counter(e.params.get("name", e.primitive.name) for e in equations)
    assert len(calls) == 1
    # For the modes of the prior and of the posterior, the table, and a ratio beyond the table.
    assert counts["_find_modes_kernel"] == 4
    assert counts["_log_density_kernel"] <= 16
    assert counts.total() < 12_000


def test_the_table_and_its_queries_share_one_trace_of_the_slice_integrals(float64):
    def assess_twice(x):
        belief = rb.infer(build_model([]), x, "mean", method=rb.Method())
        return belief.log_ratio(9.0), belief.strength(np.array([-9.0, 1.0]))

    equations = iterate_equations(jax.make_jaxpr(assess_twice)(DATA).jaxpr)
    jaxprs = [e.params["jaxpr"] for e in equations if e.params.get("name") == "_integrate"]
    assert (len(jaxprs), len(set(map(id, jaxprs)))) == (6, 2)


@pytest.mark.parametrize("package", ["density", "marginals"])
def test_no_estimator_asks_whether_it_is_traced(package):
    paths = list((Path(rb.__file__).parent / package).glob("*.py"))
    assert paths and not [path.name for path in paths if "is_tracing" in path.read_text()]
