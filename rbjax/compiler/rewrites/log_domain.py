"""Evaluation of a program without underflow or overflow in its exponentials and sigmoids.

Each result of `exp` or `logistic` is also carried as mantissa · exp(exponent) through products,
powers and indexing, so that its log and its sign are exact. A sigmoid p also carries 1 - p.
Half of the mass of Gamma(0.001, 0.001) is at values that underflow in float64.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy

from rbjax.compiler.analysis.sparsity import MOVES
from rbjax.compiler.interpreter import (
    bind_equation,
    get_called_jaxpr,
    get_operation_name,
    interpret_jaxpr,
    is_call,
)
from rbjax.compiler.program import Program
from rbjax.numerics.backend import Array

_SELECTIONS = {*MOVES, "select_n", "gather", "dynamic_slice"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0}
_IDENTITY_ELEMENTS = {"add": 0, "sub": 0, "mul": 1, "div": 1}


class _Scaled(NamedTuple):
    """mantissa · exp(exponent). Both parts broadcast to the shape of the value."""

    mantissa: Array | float
    exponent: Array | float


class _Value(NamedTuple):
    array: Array
    scaled: _Scaled | None = None
    complement: _Scaled | None = None  # 1 - array
    negation: "_Value | None" = None  # -array, if this is the result of `neg`
    fill_value: float | None = None  # of every element, if it is a literal

    def get_scaled(self) -> _Scaled:
        return self.scaled or _Scaled(self.array, 0.0)

    def get_complement(self) -> _Scaled:
        return self.complement or _Scaled(1 - self.array, 0.0)


def evaluate_in_log_domain(code: Program, *inputs: Array) -> list[Array]:
    """Return `code(*inputs)`, with the exact limit where an intermediate value saturates."""
    return [value.array for value in _interpret(code.jaxpr, [*map(_Value, inputs)])]


@functools.lru_cache(maxsize=128)
def computes_odds(code: Program) -> bool:
    """Return whether `code` may divide by 1 - p, or take its log, for a sigmoid p."""
    names = {eqn.primitive.name for eqn in code.list_equations()}
    has_complement = "log1p" in names or ("sub" in names and not names.isdisjoint(["div", "log"]))
    return has_complement and "logistic" in names


def _interpret(jaxpr: Any, inputs: Sequence[_Value]) -> list[_Value]:
    return interpret_jaxpr(jaxpr, inputs, _wrap_literal, _apply_equation)


def _wrap_literal(literal: Array) -> _Value:
    is_real_scalar = np.ndim(literal) == 0 and np.isrealobj(literal)
    return _Value(literal, fill_value=float(literal) if is_real_scalar else None)


def _apply_equation(eqn: Any, operands: Sequence[_Value]) -> list[_Value]:
    name, first = get_operation_name(eqn), operands[0] if operands else _Value(None)
    if any(value.scaled for value in operands):
        if name in _SELECTIONS:
            return _select_elements(eqn, operands)
        if (result := _rewrite_equation(eqn, name, operands)) is not None:
            output = eqn.outvars[0].aval
            array = jnp.broadcast_to(result.array, output.shape).astype(output.dtype)
            return [result._replace(array=array)]
    if is_call(eqn):
        inner, constants = get_called_jaxpr(eqn)
        if not constants:
            return _interpret(inner, operands)
    arrays = bind_equation(eqn, [value.array for value in operands])
    if name in ("exp", "logistic") and jnp.issubdtype(arrays[0].dtype, jnp.floating):
        if name == "exp":
            return [_Value(arrays[0], _Scaled(1.0, first.array))]
        parts = (_Scaled(1.0, jax.nn.log_sigmoid(u)) for u in (first.array, -first.array))
        return [_Value(arrays[0], next(parts), next(parts))]
    fill_values = [value.fill_value for value in operands]
    if name in ("broadcast_in_dim", "convert_element_type", "add") and {*fill_values} <= {0, 1}:
        return [_Value(arrays[0], fill_value=sum(filter(None, fill_values)))]
    return [*map(_Value, arrays)]


def _rewrite_equation(eqn: Any, name: str, operands: Sequence[_Value]) -> _Value | None:
    """Return the result of an elementwise `eqn` with a scaled operand, or None to run it as is."""
    first, last = operands[0], operands[-1]
    a, b = first.get_scaled(), last.get_scaled()
    if not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating):
        return _compare(eqn, first, last) if name in _COMPARISONS else None
    if name in _IDENTITY_ELEMENTS and last.fill_value == _IDENTITY_ELEMENTS[name]:
        return first
    if name in ("add", "mul") and first.fill_value == _IDENTITY_ELEMENTS[name]:
        return last
    match name:
        case "convert_element_type":
            return first
        case "neg":
            return _Value(-first.array, _Scaled(-a.mantissa, a.exponent), negation=first)
        case "abs":
            return _Value(abs(first.array), _Scaled(abs(a.mantissa), a.exponent))
        case "mul":
            return _expand_scaled(a.mantissa * b.mantissa, a.exponent + b.exponent)
        case "div":
            return _expand_scaled(jnp.divide(a.mantissa, b.mantissa), a.exponent - b.exponent)
        case "sqrt" | "rsqrt" | "square" | "integer_pow" | "pow" if first.scaled:
            power = _POWERS.get(name, eqn.params.get("y", last.array))
            return _expand_scaled(jnp.power(a.mantissa, power), a.exponent * power)
        case "sub" if first.fill_value == 1 and last.complement:
            return _expand_scaled(*last.complement)._replace(complement=b)
        case "max" | "min" if first.complement or last.complement:
            # NumPyro clips a probability before it takes the log of its complement.
            is_last = first.array < last.array if name == "max" else first.array > last.array
            return _select_where(is_last, last, first)
        case "log" | "xlogy" if last.scaled:
            return _compute_log(b, first.array if name == "xlogy" else None)
        case "logit" | "_logit" if first.complement:
            return _Value(_compute_log(a, None).array - _compute_log(first.complement, None).array)
        case "log1p" | "xlog1py" if last.negation and last.negation.complement:
            factor = first.array if name == "xlog1py" else None
            return _compute_log(last.negation.complement, factor)
    return None


def _expand_scaled(mantissa: Array | float, exponent: Array | float) -> _Value:
    return _Value(mantissa * jnp.exp(exponent), _Scaled(mantissa, exponent))


def _compute_log(x: _Scaled, factor: Array | None) -> _Value:
    """Return log(x), or `xlogy(factor, x)`."""
    if factor is None:
        return _Value(jnp.log(x.mantissa) + x.exponent)
    factor = 1.0 * factor
    return _Value(xlogy(factor, x.mantissa) + jnp.where(factor == 0, 0.0, factor * x.exponent))


def _compare(eqn: Any, first: _Value, last: _Value) -> _Value | None:
    """Compare a value with 0 by its mantissa, and with 1 by that of its complement."""
    if first.scaled and last.fill_value == 0:
        difference = first.scaled.mantissa
    elif first.complement and last.fill_value == 1:
        difference = -first.complement.mantissa
    else:
        return None
    difference = jnp.where(jnp.isnan(first.get_scaled().exponent), np.nan, difference)
    return _Value(bind_equation(eqn, [difference, jnp.zeros_like(difference)])[0])


def _select_where(mask: Array, if_true: _Value, if_false: _Value) -> _Value:
    parts = ((x.array, x.get_scaled(), x.get_complement()) for x in (if_true, if_false))
    return _Value(*jax.tree.map(lambda a, b: jnp.where(mask, a, b), *parts))


def _select_elements(eqn: Any, operands: Sequence[_Value]) -> list[_Value]:
    """Apply a primitive that only selects elements to each part of its float operands."""
    avals = [atom.aval for atom in eqn.invars]

    def apply_to_parts(parts: Sequence[_Scaled]) -> list[_Scaled]:
        fields = [
            [
                jnp.broadcast_to(part, aval.shape).astype(aval.dtype)
                if jnp.issubdtype(aval.dtype, jnp.floating)
                else value.array
                for part, aval, value in zip(field, avals, operands, strict=True)
            ]
            for field in zip(*parts, strict=True)
        ]
        return [*map(_Scaled, *(bind_equation(eqn, field) for field in fields))]

    arrays = bind_equation(eqn, [value.array for value in operands])
    scaled = apply_to_parts([value.get_scaled() for value in operands])
    if not any(value.complement for value in operands):
        return [*map(_Value, arrays, scaled)]
    return [*map(_Value, arrays, scaled, apply_to_parts([x.get_complement() for x in operands]))]
