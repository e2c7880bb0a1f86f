"""A log density as the vector of terms whose sum it is."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from rbjax.compiler.interpreter import bind_equation, get_called_jaxpr, interpret_jaxpr, is_call
from rbjax.compiler.program import Program
from rbjax.numerics.backend import Array, get_float_dtype

_MAX_MERGED_SIZE = 64
_PRESERVES_SUM = {"reduce_sum", "reshape", "squeeze", "convert_element_type", "broadcast_in_dim"}


class _Value(NamedTuple):
    array: Array
    terms: tuple[Array, ...] | None = None  # arrays whose elements have the same sum

    def get_terms(self) -> tuple[Array, ...]:
        return self.terms or (jnp.asarray(self.array),)


def evaluate_terms(code: Program, *inputs: Array) -> list[Array]:
    """Return, for each scalar output of `code`, a vector of terms whose sum it is."""
    totals = interpret_jaxpr(code.jaxpr, [*map(_Value, inputs)], _Value, _apply_equation)
    flat = [
        [term.ravel().astype(get_float_dtype()) for term in total.get_terms()] for total in totals
    ]
    return [jnp.concatenate(parts) for parts in flat]


def _apply_equation(eqn: JaxprEqn, operands: list[_Value]) -> list[_Value]:
    if is_call(eqn):
        inner, constants = get_called_jaxpr(eqn)
        return interpret_jaxpr(inner, [*map(_Value, constants), *operands], _Value, _apply_equation)
    first, *others = bind_equation(eqn, [value.array for value in operands])
    return [_Value(first, _compute_terms(eqn, operands)), *map(_Value, others)]


def _merge_small_terms(terms: tuple[Array, ...]) -> list[Array]:
    """Concatenate the small arrays, since each array adds compilation time."""
    small = [
        term.ravel().astype(get_float_dtype()) for term in terms if term.size < _MAX_MERGED_SIZE
    ]
    return [term for term in terms if term.size >= _MAX_MERGED_SIZE] + (
        small and [jnp.concatenate(small)]
    )


def _compute_terms(eqn: JaxprEqn, operands: list[_Value]) -> tuple[Array, ...] | None:
    name = eqn.primitive.name
    size, *sizes = (getattr(v.aval, "size", 0) for v in (eqn.outvars[0], *eqn.invars))
    dtype = getattr(eqn.outvars[0].aval, "dtype", bool)
    if not jnp.issubdtype(dtype, jnp.floating):
        return None  # integer arithmetic is not linear
    if name == "reduce_sum":
        return operands[0].get_terms()
    if name == "dot_general" and size == 1:
        axes = eqn.params["dimension_numbers"][0]
        left, right = (
            jnp.moveaxis(value.array, contracted, range(len(contracted))).ravel().astype(dtype)
            for value, contracted in zip(operands, axes, strict=True)
        )
        return (left * right,)
    if size > 1 and not any(operand.terms for operand in operands):
        return None
    parts = [
        value.get_terms() if operand_size == size else (size * jnp.asarray(value.array),)
        for value, operand_size in zip(operands, sizes, strict=True)
        if operand_size in (size, 1)
    ]
    if len(parts) < len(operands):
        return None
    if name in _PRESERVES_SUM and sizes[0] == size:
        return operands[0].terms
    if name in ("add", "add_any"):
        return parts[0] + parts[1]
    if name in ("sub", "neg"):
        return sum(parts[:-1], ()) + tuple(-term for term in parts[-1])
    if name == "select_n" and sizes[0] == 1:
        predicate = jnp.reshape(operands[0].array, ())
        cases = enumerate(map(_merge_small_terms, parts[1:]))
        return tuple(jnp.where(predicate == i, term, 0) for i, case in cases for term in case)
    for summed, other in [(0, 1), (1, 0)][: {"mul": 2, "div": 1}.get(name, 0)]:
        if sizes[other] == 1 and (terms := operands[summed].terms) and sizes[summed] == size:
            factor = jnp.reshape(operands[other].array, ())
            return tuple(term * factor if name == "mul" else term / factor for term in terms)
    return None
