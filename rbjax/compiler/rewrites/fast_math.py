"""Peephole rewrites of float64 special functions, for evaluation without derivatives.

On a CPU, XLA vectorises the logs and exponentials under a sum only if plain arithmetic connects
them. Each `where` inside a special function costs a factor of three.

Values are preserved to rounding, except that an intermediate overflow or underflow may be avoided,
and that a sum with both NaN and masked -inf terms is -inf.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.compiler.interpreter import (
    bind_equation,
    get_called_jaxpr,
    get_operation_name,
    interpret_jaxpr,
    is_call,
)
from rbjax.compiler.program import Program
from rbjax.compiler.rewrites.options import MIN_REWRITTEN_SIZE, REWRITES_ENABLED
from rbjax.numerics.backend import Array, select_lazily

_MAX_FLOAT = float(np.finfo(float).max)
_STIRLING_SHIFT = 10  # Stirling's series is exact to rounding from this argument on
_STIRLING_COEFFICIENTS = 1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360
_MAX_STIRLING_ARGUMENT = 1e20  # the product of the shifted arguments does not overflow
_NORMAL_TAIL_START = -36.0  # erfc has not yet underflowed
_NORMAL_TAIL_END = -1e15  # Mills' ratio has not yet underflowed
# (comparison, producer of its left operand, right operand) that hold for all but NaN.
_TAUTOLOGIES = {("ge", "exp", 0), ("ge", "logistic", 0), ("le", "logistic", 1)}


class _Value(NamedTuple):
    array: Array
    is_varying: bool = False  # with the parameters
    producer: str = ""  # the name of the primitive that computed it
    operands: Sequence["_Value"] = ()  # of that primitive
    fill_value: float | None = None  # of every element, if it is a literal


def evaluate_fast(code: Program, *inputs: Array) -> list[Array]:
    """Evaluate a program whose last input is the parameter vector."""
    if not REWRITES_ENABLED:
        return code(*inputs)
    values = [*map(_Value, inputs[:-1]), _Value(inputs[-1], True)]
    return [
        value.array for value in interpret_jaxpr(code.jaxpr, values, _wrap_literal, _apply_equation)
    ]


def _wrap_literal(literal: Array) -> _Value:
    is_real_scalar = np.ndim(literal) == 0 and np.isrealobj(literal)
    return _Value(literal, fill_value=float(literal) if is_real_scalar else None)


def _apply_equation(eqn: Any, operands: Sequence[_Value]) -> list[_Value]:
    name, output = eqn.primitive.name, eqn.outvars[0].aval
    is_varying = any(value.is_varying for value in operands)
    avals = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    is_large = max(getattr(aval, "size", 0) for aval in avals) >= MIN_REWRITTEN_SIZE
    # The constants of the rewrites suit no other precision.
    is_double = is_large and all(aval.dtype in (bool, np.int64, np.float64) for aval in avals)
    if is_varying and is_double and (result := _rewrite_equation(eqn, operands)) is not None:
        return [_Value(jnp.broadcast_to(result, output.shape).astype(output.dtype), True)]
    if is_call(eqn):
        inner, constants = get_called_jaxpr(eqn)
        inputs = [*map(_Value, constants), *operands]
        return interpret_jaxpr(inner, inputs, _wrap_literal, _apply_equation)
    results = bind_equation(eqn, [value.array for value in operands])
    if name == "convert_element_type" and output.dtype == eqn.invars[0].aval.dtype:
        return [operands[0]._replace(array=results[0])]
    fill_value = operands[0].fill_value if name == "broadcast_in_dim" else None
    return [_Value(x, is_varying, name, operands, fill_value) for x in results]


def _rewrite_equation(eqn: Any, operands: Sequence[_Value]) -> Array | None:
    """Return the result of a faster form of `eqn`, or None if it has none."""
    name, first, last = get_operation_name(eqn), operands[0], operands[-1]
    a, b = first.array, last.array
    if (name, first.producer, last.fill_value) in _TAUTOLOGIES:
        return ~jnp.isnan(first.operands[0].array)
    if name == "reduce_sum" and first.producer == "select_n" and len(eqn.params["axes"]) == a.ndim:
        # NumPyro's test of the support, which would stand between each log and the sum.
        mask, otherwise, terms = (first.operands[i] for i in (0, 1, -1))
        if otherwise.fill_value == -math.inf and jnp.result_type(mask.array) == np.bool_:
            return jnp.where(jnp.all(mask.array), jnp.sum(terms.array), -math.inf)
    if name == "xlogy" and last.producer == "exp":
        log_b = last.operands[0].array
        return jnp.where((a == 0) & ~jnp.isnan(log_b), 0.0, a * log_b)
    if name == "xlogy" and not first.is_varying:
        return a * jnp.log(_replace_where(a == 0, 1.0, b))
    if name == "xlog1py" and not first.is_varying:
        return a * jnp.log1p(_replace_where(a == 0, 0.0, b))
    if name == "logaddexp":
        low, high = jnp.minimum(a, b), jnp.maximum(a, b)
        return high + jnp.log1p(jnp.exp(low - _clip_to_finite(high)))
    if name == "pow" and last.is_varying and jnp.result_type(b) == np.float64:
        return _compute_power(a, b)
    if (name, first.fill_value, last.producer) == ("add", 1, "erf"):
        # The normal distribution function has already computed this erfc.
        x = last.operands[0].array
        tail = jax.lax.erfc(jnp.abs(x))
        return jnp.where(x > 0, 2 - tail, tail)
    if name == "lgamma":
        return _compute_log_gamma(a)
    return _compute_log_ndtr(a) if name == "log_ndtr" else None


def _replace_where(mask: Array, value: float, x: Array) -> Array:
    """Return `where(mask, value, x)`, except that NaN propagates, with no branch on `x`."""
    lower, upper = jnp.where(mask, value, -np.inf), jnp.where(mask, value, np.inf)
    return jnp.minimum(jnp.maximum(x, lower), upper)


def _clip_to_finite(x: Array) -> Array:
    return jnp.minimum(jnp.maximum(x, -_MAX_FLOAT), _MAX_FLOAT)


def _compute_power(base: Array, exponent: Array) -> Array:
    """Return exp(exponent · log |base|), with the special cases of IEEE 754's pow."""
    exponent = _clip_to_finite(exponent)
    log_base = jnp.log(jnp.where(exponent == 0, 1.0, jnp.abs(base)))
    magnitude = jnp.exp(jnp.where(base == 1, 0.0, exponent) * _clip_to_finite(log_base))
    parity = abs(jax.lax.rem(exponent, jnp.asarray(2.0)))
    is_negative = (base < 0) & ((parity == 1) | (base > -np.inf))
    sign = jnp.where(parity == 0, 1.0, jnp.where(parity == 1, -1.0, np.nan))
    return magnitude * jnp.where(is_negative, sign, 1.0)


def _compute_log_gamma(x: Array) -> Array:
    """Return log Γ(x) by Stirling's series at x + 10, and the recurrence Γ(x + 1) = x Γ(x)."""
    z, clipped = x + _STIRLING_SHIFT, jnp.minimum(x, _MAX_STIRLING_ARGUMENT)
    inverse_square = 1 / (z * z)
    series: Array | float = 0.0
    for coefficient in reversed(_STIRLING_COEFFICIENTS):
        series = series * inverse_square + coefficient
    rising_factorial = math.prod(clipped + k for k in range(_STIRLING_SHIFT))
    shifted = (z - 0.5) * jnp.log(z) - z + series / z + math.log(2 * math.pi) / 2
    is_in_range = (x > 0) & (x < _MAX_STIRLING_ARGUMENT)
    return select_lazily(
        ~is_in_range, lambda: jax.lax.lgamma(x), shifted - jnp.log(rising_factorial)
    )


def _compute_log_ndtr(x: Array) -> Array:
    """Return log Φ(x) from erfc, continued into the lower tail by the series of Mills' ratio."""

    def compute_mills_ratio(x: Array | float) -> Array | float:
        u = 1 / (x * x)
        return (1 + u * (-1 + u * (3 + u * (-15 + 105 * u)))) / x

    tail = jnp.minimum(x, _NORMAL_TAIL_START)
    probability = jax.lax.erfc(jnp.maximum(x, _NORMAL_TAIL_START) * -(0.5**0.5)) / 2
    ratio = compute_mills_ratio(jnp.maximum(tail, _NORMAL_TAIL_END))
    ratio /= compute_mills_ratio(_NORMAL_TAIL_START)
    return jnp.log(probability * ratio) - (tail * tail - _NORMAL_TAIL_START**2) / 2
