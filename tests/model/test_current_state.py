"""An eager call sees the current value of everything that the user's code reads."""

import dataclasses
import functools
import os
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from known import evaluate_log_likelihood
from numpyro import sample
from scipy import stats

import rbjax as rb
from rbjax.model import tracing

pytestmark = pytest.mark.usefixtures("float64")

offset = 1.0


def get_offset():
    return offset


@dataclasses.dataclass
class Settings:
    value: float = 1.0

    @property
    def current(self):
        return self.value


class Slotted:
    __slots__ = ("value",)


def make_states(monkeypatch, tmp_path):
    """Return, by name, a function that reads a number and one that sets it."""
    array, mapping, settings, slotted = np.ones(3, np.float32), {}, Settings(), Slotted()
    frame, module, path = pd.DataFrame({"a": [1.0]}), types.ModuleType("config"), tmp_path / "a"
    cls, cell = type("Defaults", (), {}), 1.0

    def set_cell(value):
        nonlocal cell
        cell = value

    def set_attribute(owner):
        return functools.partial(setattr, owner, "value")

    return {
        "global": (get_offset, lambda v: monkeypatch.setattr(sys.modules[__name__], "offset", v)),
        "cell": (lambda: cell, set_cell),
        "array": (lambda: jnp.asarray(array)[1], array.fill),
        "dict": (functools.partial(mapping.get, "a"), lambda v: mapping.update(a=v)),
        "property": (lambda: settings.current, set_attribute(settings)),
        "slot": (lambda: slotted.value, set_attribute(slotted)),
        "class": (lambda: cls.value, set_attribute(cls)),
        "module": (lambda: module.value, set_attribute(module)),
        "frame": (lambda: frame.a.sum(), lambda v: frame.__setitem__("a", v)),
        "file": (lambda: float(path.read_text()), lambda v: path.write_text(str(v))),
        "environment": (lambda: float(os.environ["A"]), lambda v: monkeypatch.setenv("A", str(v))),
    }


def test_changes_reach_the_model(monkeypatch, tmp_path):
    for name, (read, write) in make_states(monkeypatch, tmp_path).items():

        def define_model(y, read=read):
            sample("y", dist.Normal(sample("mu", dist.Normal()) + read()), obs=y)

        write(1.0)
        plain = rb.Model(lambda mu: -(mu**2), lambda mu, y, read=read: mu + y * read(), 0.0)
        model, data = rb.from_numpyro(define_model, 2.0)
        for value in 1.0, 4.0:
            write(value)
            assert evaluate_log_likelihood(plain, 2.0, 0.0) == 2 * value, name
            expected = stats.norm.logpdf(2, value)
            assert evaluate_log_likelihood(model, data, 0.0) == pytest.approx(expected), name


def test_arguments_mutated_in_place():
    def define_model(x, y):
        sample("y", dist.Normal(sample("slope", dist.Normal()) * x), obs=y)

    x, y = np.ones(2, np.int32), np.ones(2, np.float32)
    model, data = rb.from_numpyro(define_model, x, y)
    x[:], y[:] = 3, 5
    assert evaluate_log_likelihood(model, data, 1.0) == pytest.approx(2 * stats.norm.logpdf(2))


def test_a_mutated_array_that_compiled_code_holds_in_float32():
    weights = np.ones(3)

    def log_likelihood(mu, x):
        return mu * jnp.asarray(weights)

    compiled, model = jax.jit(log_likelihood), rb.Model(lambda mu: -(mu**2), log_likelihood, 0.0)
    with jax.enable_x64(False):
        compiled(1.0, 1.0)
        weights[:] = 2
        assert evaluate_log_likelihood(model, 1.0, 1.0) == 6


def test_results_for_the_prior_and_psi_are_not_stale():
    scales, x = np.ones(2), np.array([2.0])
    model = rb.Model(lambda m: -((m / scales[:1]) ** 2) / 2, lambda m, x: -((x - m) ** 2) / 2, 0.0)

    def compute_psi(m):
        return (m * scales[1:]).sum()

    first = rb.infer(model, x, compute_psi)
    scales[:] = 30, 2
    second = rb.infer(model, x, compute_psi)
    x[:] = -9  # a finished belief keeps its own data
    for belief, sd, factor in (first, 1, 1), (second, 30, 2):
        m = np.array([0.0, 300.0])
        expected = stats.norm.logpdf(2, m) - stats.norm.logpdf(2, 0, np.hypot(1, sd))
        np.testing.assert_allclose(belief.log_ratio(factor * m), expected, rtol=1e-3)


def test_an_unchanged_model_is_not_traced_again(monkeypatch):
    settings, frame, helper = Settings(), pd.DataFrame({"x": [1.0, 2]}), jax.jit(lambda x: 2 * x)

    def define_model(y):
        mean = helper(sample("mu", dist.Normal(0.0, settings.current))) * frame.x.values
        sample("y", dist.Normal(jnp.exp(mean)), obs=y)

    model, data = rb.from_numpyro(define_model, np.ones(2))
    tracing.trace_model(model, data)
    monkeypatch.setattr(tracing, "trace_definition", None)
    actual = evaluate_log_likelihood(model, {"y": np.zeros(2)}, 0.0)
    assert actual == pytest.approx(2 * stats.norm.logpdf(1))


def test_a_kept_simulation_sees_a_changed_closure():
    settings = {"scale": 1.0}

    def define_model(y):
        mu = sample("mu", dist.Normal(0, settings["scale"]))
        sample("y", dist.Normal(mu, 1), obs=y)

    model, _ = rb.from_numpyro(define_model, 0.0)
    simulation = rb.Simulation(model, "mu", lambda belief, mu: belief.log_ratio(mu))
    settings["scale"] = 3.0
    result = simulation.run(2000, 0)
    # The mean is the mutual information between mu and y.
    assert result.mean == pytest.approx(np.log(10) / 2, abs=4 * result.stderr)
