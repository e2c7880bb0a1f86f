"""Run-time comparison of rewritten code with the original."""

import functools

import jax
import jax.numpy as jnp

from rbjax.compiler.program import Program
from rbjax.compiler.rewrites.options import MIN_REWRITTEN_SIZE, REWRITES_ENABLED
from rbjax.numerics.autodiff import stop_gradients
from rbjax.numerics.backend import Array, is_double, is_tracing

# Far above the rounding of a float64 sum, and far below any tolerance of a log ratio.
_RELATIVE_TOLERANCE = 1e-8
_ABSOLUTE_TOLERANCE = 1e-5
# A rewrite may give a log density below this where the original has underflowed to log 0.
_LOG_UNDERFLOW = -700.0
# Cheaper code is compiled without optimisation, which would take three times as long.
_MIN_OPTIMIZED_COST = 100_000


def may_be_rewritten(code: Program) -> bool:
    """Return whether a rewrite that needs checking can apply to `code`."""
    max_size = max(code.list_sizes(), default=0)
    return REWRITES_ENABLED and is_double() and max_size >= MIN_REWRITTEN_SIZE


def check_rewrites(original: Program, inputs: list[Array], functions: list, points: Array) -> Array:
    """Return whether each output of `original(*inputs, x)` equals its rewritten function of x.

    They are compared at `points` [point, coordinate]. All values that are not finite count as
    equal, since each means a density of zero.
    """
    is_cheap = original.cost < _MIN_OPTIMIZED_COST and not is_tracing()
    compare = _compare_unoptimized if is_cheap else _compare
    return compare(original, *stop_gradients((inputs, functions, points)))


def _compare_outputs(
    original: Program, inputs: list[Array], functions: list, points: Array
) -> Array:
    def compare_at(x: Array) -> Array:
        expected = jnp.hstack([y.ravel() for y in original(*inputs, x)])
        actual = jnp.hstack([function.evaluate_fast(x).ravel() for function in functions])
        is_close = jnp.isclose(actual, expected, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE)
        is_zero = ~jnp.isfinite(actual) | (actual < _LOG_UNDERFLOW)
        return jnp.where(jnp.isfinite(expected), is_close, is_zero).all()

    return jnp.all(jax.vmap(compare_at)(points))


_compile = functools.partial(jax.jit, _compare_outputs, static_argnums=0)
_compare = _compile()
_compare_unoptimized = _compile(compiler_options={"xla_backend_optimization_level": 0})
