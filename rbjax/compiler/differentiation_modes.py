"""Forward-mode and reverse-mode derivatives of a program for which JAX has only one, or neither.

The Jacobian is computed in the mode that the program supports, or else by central differences. Its
product with a tangent is linear, so JAX can evaluate it in both modes. The rule applies to the
Jacobian's program in turn, which gives the higher orders.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from rbjax.compiler.program import Program
from rbjax.compiler.staging import trace_program
from rbjax.numerics.backend import Array


def evaluate_in_both_modes(code: Program, *inputs: Array) -> list[Array]:
    """Evaluate a program with float outputs, such that both modes can differentiate it."""
    # A callback in a custom rule is adapted only when the derivative is traced to a program.
    if not code.may_lack_derivatives or (not code.has_callback and code.is_twice_differentiable):
        return code(*inputs)
    evaluate = jax.custom_jvp(lambda *inputs: code(*inputs))
    evaluate.defjvp(functools.partial(_compute_jvp, code), symbolic_zeros=True)
    return evaluate(*inputs)


def _compute_jvp(code: Program, primals: tuple, tangents: tuple) -> tuple[list, list]:
    active = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
    derivative, constants, tree = _trace_jacobians(code, tuple(active))
    jacobians, values = tree.unflatten(evaluate_in_both_modes(derivative, *constants, *primals))
    return values, [
        jnp.astype(sum(jnp.tensordot(row[i], t, jnp.ndim(t)) for i, t in active.items()), y.dtype)
        for row, y in zip(jacobians, values, strict=True)
    ]


@functools.lru_cache(maxsize=64)
def _trace_jacobians(code: Program, indices: tuple[int, ...]) -> tuple[Program, list[Array], Any]:
    """Trace `(jacobians, outputs)`, where `jacobians[k][i]` is that of output k in input i."""
    last_index = len(code.inputs) - 1
    differentiate: Callable[..., Any] = jax.jacrev if code.supports_reverse_mode else jax.jacfwd
    has_derivative = code.supports_reverse_mode or code.supports_forward_mode

    def compute_jacobians(*inputs: Array) -> tuple[list[dict[int, Array]], list[Array]]:
        if not has_derivative and indices == (last_index,):
            return [{last_index: x} for x in _difference_centrally(code, *inputs)], code(*inputs)

        def evaluate(active: dict[int, Array]) -> tuple[list[Array], ...]:
            return (code(*(active.get(i, x) for i, x in enumerate(inputs))),) * 2

        return differentiate(evaluate, has_aux=True)({i: inputs[i] for i in indices})

    derivative, constants, shapes = trace_program(compute_jacobians, *code.input_shapes)
    return derivative, constants, jax.tree.structure(shapes)


def _difference_centrally(code: Program, *inputs: Array) -> list[Array]:
    """Return the Jacobian of each output in the last input, which is a vector."""
    *constants, x = inputs
    # The cube root balances truncation against rounding. A callback may compute in float32.
    steps = code.epsilon ** (1 / 3) * jnp.maximum(jnp.abs(x), 1)
    shifts = jnp.diag(steps)
    evaluate = jax.vmap(lambda shift: code(*constants, x + shift), out_axes=-1)
    outputs = evaluate(jnp.concatenate([shifts, -shifts]))
    return [(y[..., : len(x)] - y[..., len(x) :]) / (2 * steps) for y in outputs]
