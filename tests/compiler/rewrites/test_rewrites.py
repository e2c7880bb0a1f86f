"""Every rewrite of a jaxpr agrees with direct evaluation."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from random_programs import (
    PARAMETER_COUNT,
    POINTS,
    SEEDS,
    assert_equivalent,
    generate_data,
    make_program,
)
from scipy import special, stats

import rbjax as rb
from rbjax.compiler.analysis.additive_terms import evaluate_terms
from rbjax.compiler.analysis.quantity_analysis import decompose_quantity
from rbjax.compiler.analysis.sparsity import compute_sparsity
from rbjax.compiler.function import PartiallyEvaluatedProgram
from rbjax.compiler.rewrites import loop_tiling
from rbjax.compiler.rewrites.fast_math import evaluate_fast
from rbjax.compiler.rewrites.sum_decomposition import evaluate_with_sufficient_statistics
from rbjax.compiler.staging import trace_program, trace_with_inputs
from rbjax.model.structure import build_problem

pytestmark = pytest.mark.usefixtures("float64")

DATA = list(generate_data())


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs_keep_their_values(seed):
    density = make_program(seed)
    code, constants, _ = trace_program(density, DATA[0], POINTS[0])
    lifted, literals, _ = trace_with_inputs(lambda _, *a: density(*a), (DATA[0], POINTS[0]), True)
    examples = [*constants, *jax.tree.leaves(DATA[0]), POINTS[0]]
    hoisted, factors = (
        PartiallyEvaluatedProgram(
            functools.partial(evaluate_with_sufficient_statistics, code), examples
        ),
        decompose_quantity(code),
    )

    def evaluate(data, x):
        fixed = [*constants, *jax.tree.leaves(data)]
        (function,) = hoisted.bind_inputs(fixed)
        results = {
            "expected": density(data, x),
            "interning and lifting": lifted(*literals, *jax.tree.leaves(data), x)[0],
            "sums and hoisting": function(x),
            "sums with derivatives": evaluate_with_sufficient_statistics(
                code, *fixed, x, differentiable=True
            )[0],
            "fast math": evaluate_fast(code, *fixed, x)[0],
            "all": function.evaluate_fast(x),
            "terms": evaluate_terms(code, *fixed, x)[0].sum(),
        }
        if factors is not None:
            results["outer"] = factors.outer(*fixed, factors.inner(*fixed, x)[0][None])[0]
        return results

    compiled = jax.jit(evaluate)
    for data in DATA:
        for x in POINTS:
            results = compiled(data, x)
            for name, actual in results.items():
                assert_equivalent(actual, results["expected"], name)


@pytest.mark.parametrize("seed", SEEDS)
def test_sparsity_covers_the_finite_differences(seed):
    density = make_program(seed)
    actual = compute_sparsity(trace_program(density, DATA[1], POINTS[0])[0], -1)
    steps = np.vstack([np.zeros(PARAMETER_COUNT), 0.3 * np.eye(PARAMETER_COUNT)])
    evaluate = jax.jit(jax.vmap(jax.vmap(functools.partial(density, DATA[1]))))
    with np.errstate(invalid="ignore"):
        values = np.asarray(evaluate(POINTS[0] + steps[:, None] + steps))
        first = values[0, 1:] - values[0, 0]
        second = values[1:, 1:] - values[1:, :1] - first
        threshold = 1e-5 * (1 + abs(values).max())
        assert not (abs(first) > threshold)[~actual.depends].any()
        assert not (abs(second) > threshold)[~actual.interacts.toarray()].any()


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_tiled_sums_keep_their_values(seed, monkeypatch):
    row_count = 140_001
    monkeypatch.setattr(loop_tiling, "_MIN_ROW_COUNT", row_count)
    density = make_program(seed)
    compiled = jax.jit(
        lambda d, x: (loop_tiling.evaluate_tiled(lambda: density(d, x), d), density(d, x))
    )
    for data in list(generate_data(row_count))[1::2]:
        assert_equivalent(*compiled(data, POINTS[0]))


def test_an_unknown_primitive_is_opaque(monkeypatch):
    reverse = Primitive("reverse")
    reverse.def_abstract_eval(lambda x: x)
    jax.interpreters.mlir.register_lowering(
        reverse, jax.interpreters.mlir.lower_fun(lambda x: x[::-1], multiple_results=False)
    )

    def compute_density(y, x):
        return (reverse.bind(x * y) * y).sum()

    y = np.linspace(0, 1, 140_001)
    assert compute_sparsity(trace_program(compute_density, y[:4], y[:4])[0], -1).interacts.nnz == 16
    monkeypatch.setattr(loop_tiling, "_MIN_ROW_COUNT", len(y))
    code = trace_program(compute_density, y, 2.0)[0]

    def evaluate(y, x):
        results = [
            rewrite(code, y, x)[0].sum()
            for rewrite in (evaluate_with_sufficient_statistics, evaluate_fast, evaluate_terms)
        ]
        return jnp.stack([*results, loop_tiling.evaluate_tiled(lambda: compute_density(y, x), y)])

    np.testing.assert_allclose(jax.jit(evaluate)(y, 2.0), 2 * y @ y[::-1])


@pytest.mark.parametrize("function", [jax.scipy.special.ndtr, jax.checkpoint(jax.nn.softplus)])
def test_elementwise_functions_have_a_diagonal_pattern(function):
    code = trace_program(lambda x: function(x).sum(), np.ones(7))[0]
    np.testing.assert_array_equal(compute_sparsity(code, -1).interacts.toarray(), np.eye(7))


@pytest.mark.parametrize("mode", ["jvp", "vjp"])
def test_interning_distinguishes_custom_derivatives(mode):
    def make_code(slope):
        if mode == "jvp":
            function = jax.custom_jvp(jnp.tanh)
            function.defjvps(lambda tangent, value, x: slope * tangent)
        else:
            function = jax.custom_vjp(jnp.tanh)
            function.defvjp(lambda x: (jnp.tanh(x), None), lambda _, tangent: (slope * tangent,))
        return trace_program(function, 0.0)[0]

    codes = [make_code(slope) for slope in (3.0, 5.0, 3.0)]
    assert [jax.grad(lambda x, code=code: code(x)[0])(0.0) for code in codes] == [3, 5, 3]
    assert codes[0] is codes[2]


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("use", ["multiply", "index", "jit"])
def test_tracing_survives_arrays_held_in_the_other_precision(double, use, compilations):
    weights, index = np.array([1 / 3, 0.75]), np.array([1, 1])
    function = {
        "multiply": lambda x: (x * weights).sum(),
        "index": lambda x: (x * jnp.arange(2))[index].sum(),
        "jit": jax.jit(lambda x: (x * weights).sum()),
    }[use]
    compiled = jax.jit(function)
    with jax.enable_x64(not double):
        compiled(1.0)
    with jax.enable_x64(double):
        code, constants, _ = trace_program(function, 1.0)
        actual = float(jax.jit(code)(*constants, 1.0)[0])
    assert actual == pytest.approx(2 if use == "index" else 13 / 12, rel=1e-14 if double else 1e-6)
    compilations.clear()
    with jax.enable_x64(not double):
        compiled(1.0)
    assert not compilations  # the caller's caches are intact


def compute_guarded_likelihood(mu, x):
    integer_term = jax.scipy.special.xlogy(0, jnp.exp(mu))  # JAX cannot differentiate it as is
    return integer_term - jnp.where(jnp.isfinite(mu * x), (mu * x - 1) ** 2, 0.0) / 2


def test_a_rewrite_that_changes_the_density_is_dropped():
    model = rb.Model(lambda mu: -(mu**2) / 2, compute_guarded_likelihood, 0.0)
    x = np.r_[np.ones(16), np.inf]
    expected = stats.norm.logpdf(0.5, 16 / 17, 17**-0.5) - stats.norm.logpdf(0.5)
    assert rb.infer(model, x).log_ratio(0.5) == pytest.approx(expected, abs=1e-3)
    is_valid = jax.vmap(lambda x: build_problem(model, x, None).valid)
    np.testing.assert_array_equal(is_valid(np.stack([np.ones(17), x])), [True, False])


def test_a_component_with_zero_likelihood_in_a_mixture():
    def log_likelihood(p, y):
        impossible = jnp.where(y > 0, -((jnp.log(y) - p) ** 2), -jnp.inf).sum()
        return jnp.logaddexp(impossible, -((y - p) ** 2).sum() / 2)

    y = special.ndtri(np.linspace(0.1, 0.95, 30))
    model_and_data = build_problem(rb.Model(lambda p: -(p**2), log_likelihood, 0.0), y, None)
    assert model_and_data.likelihood.allows_fast_math
    assert jax.jit(model_and_data.likelihood.evaluate_fast)(np.ones(1)) == pytest.approx(
        -((y - 1) ** 2).sum() / 2
    )


def test_the_switch_disables_every_optional_rewrite():
    script = """
import jax, numpy as np
from rbjax.compiler import staging
from rbjax.compiler.rewrites import fast_math, loop_tiling, sum_decomposition
jax.config.update("jax_enable_x64", True)
y = np.ones(1 << 19)
density = lambda y, x: (jax.lax.lgamma(y * x) + (y - x) ** 2).sum()
code = staging.trace_program(density, y, 1.0)[0]
for function in (
    lambda *inputs: fast_math.evaluate_fast(code, *inputs)[0],
    lambda *inputs: sum_decomposition.evaluate_with_sufficient_statistics(code, *inputs)[0],
    lambda y, x: loop_tiling.evaluate_tiled(lambda: density(y, x), y),
):
    assert staging.trace_program(function, y, 1.0)[0] is code
"""
    environment = {**os.environ, "RBJAX_DISABLE_REWRITES": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
