"""Extraction of sufficient statistics from the sums of a log density.

An array of terms is tracked as a sum of components, each a scalar times an array. Summing the
components separately turns those that are linear or quadratic in the data into sufficient
statistics, which are computed once, and lets XLA fuse the rest into its reductions.

A rewritten sum equals the original if that is finite, and is otherwise not finite, though it may be
NaN in place of -inf. So it is used only on a linear path to an output, where both mean zero.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from rbjax.compiler.analysis.sparsity import MOVES
from rbjax.compiler.interpreter import (
    bind_equation,
    get_called_jaxpr,
    get_operation_name,
    interpret_jaxpr,
    is_call,
)
from rbjax.compiler.program import Program
from rbjax.compiler.rewrites.options import MIN_REWRITTEN_SIZE, REWRITES_ENABLED
from rbjax.numerics.autodiff import get_perturbation, stop_gradients
from rbjax.numerics.backend import Array

_MAX_COMPONENTS = 24
_SUMS = {"add", "add_any", "sub", "neg"}
_COPIES = {"broadcast_in_dim", "convert_element_type", "reshape", "copy", "copy_p"}
# By primitive, the operands through which a value that is not finite stays so.
_LINEAR_OPERANDS = {
    **dict.fromkeys([*_SUMS, *MOVES, "convert_element_type", "mul", "reduce_sum"], slice(None)),
    "div": slice(1),
    "select_n": slice(1, None),
}


# In each component, `mask` holds the elements that no `where` has replaced.
class _Linear(NamedTuple):
    columns: Array | None  # [..., column], of data alone; None for one column of ones
    weights: Array  # [column]
    mask: Array | bool = True


class _Square(NamedTuple):
    scale: Array | float
    components: tuple[_Linear, ...]
    mask: Array | bool = True


class _Opaque(NamedTuple):
    scale: Array | float
    array: Array
    mask: Array | bool = True


_Component = _Linear | _Square | _Opaque
_Components = tuple[_Component, ...]


@dataclasses.dataclass
class _Value:
    array: Array
    is_varying: bool  # with the parameters
    components: _Components | None = None
    rewritten: Array | None = None  # `array`, computed from rewritten sums
    is_finite: bool = False  # except for overflow
    is_true: bool = False  # in every element
    is_log_zero: bool = False  # in every element

    def get_components(self) -> _Components:
        if self.components is not None:
            return self.components
        array = jnp.asarray(self.array)
        if array.size == 1:
            return (_Linear(None, array.reshape(1)),)
        return (_Opaque(1.0, array) if self.is_varying else _Linear(array[..., None], jnp.ones(1)),)

    def get_fastest(self) -> Array:
        return self.array if self.rewritten is None else self.rewritten


def evaluate_with_sufficient_statistics(
    code: Program, *inputs: Array, differentiable: bool = False, assume_finite_data: bool = False
) -> list[Array]:
    """Evaluate a program whose last input is the parameter vector.

    Args:
        differentiable: Whether to give derivatives in the other inputs too, at a little more cost.
        assume_finite_data: Whether to drop tests that a linear predictor is finite. The caller must
            then compare the result with that of the original.
    """
    values = [_Value(x, False) for x in inputs[:-1]] + [_Value(inputs[-1], True, is_finite=True)]
    outputs = _Interpreter(differentiable, assume_finite_data).evaluate(code.jaxpr, values)
    return [value.get_fastest() for value in outputs]


class _Interpreter(NamedTuple):
    differentiable: bool
    assume_finite_data: bool

    def evaluate(self, jaxpr: Jaxpr, inputs: Sequence[_Value]) -> list[_Value]:
        def wrap_literal(literal: Array) -> _Value:
            return _Value(literal, False, is_log_zero=bool(np.all(literal == -math.inf)))

        return interpret_jaxpr(jaxpr, inputs, wrap_literal, self._apply_equation)

    def _apply_equation(self, eqn: Any, operands: list[_Value]) -> list[_Value]:
        name, output = eqn.primitive.name, eqn.outvars[0].aval
        # JAX's derivative rule for these gives 0 / 0 where a probability rounds to 0 or 1.
        if is_call(eqn) or (
            self.differentiable and get_operation_name(eqn) in ("xlogy", "xlog1py")
        ):
            inner, constants = get_called_jaxpr(eqn)
            return self.evaluate(inner, [_Value(x, False) for x in constants] + operands)
        if name == "select_n" and operands[0].is_true:
            return [operands[2]]
        is_varying = any(operand.is_varying for operand in operands)
        if self.differentiable and is_varying and name in ("max", "log", "log1p"):
            return [_Value(_apply_with_safe_derivative(eqn, operands), True)]
        if _is_design_product(eqn, operands):
            # In this order the rows are the last axis under vmap and jvp, and XLA vectorises them.
            results = [_Value(jnp.dot(operands[1].array, operands[0].array.T), is_varying)]
        else:
            results = [
                _Value(x, is_varying) for x in bind_equation(eqn, [o.array for o in operands])
            ]
        if not REWRITES_ENABLED:
            return results
        result = results[0]
        result.is_log_zero = name in _COPIES and operands[0].is_log_zero
        result.is_true = name == "is_finite" and operands[0].is_finite
        # Components can be far larger than their sum, which float32 would lose.
        if not is_varying or getattr(output, "dtype", None) != np.float64 or len(results) > 1:
            return results
        result.is_finite = self._is_finite(name, operands)
        if name == "reduce_sum" and not output.shape and operands[0].components:
            shape = operands[0].array.shape
            sums = [_sum_component(c, shape, self.differentiable) for c in operands[0].components]
            result.rewritten = sum(sums[1:], sums[0])
        elif any(o.rewritten is not None for o in operands[_LINEAR_OPERANDS.get(name, slice(0))]):
            arrays = [operand.array for operand in operands]
            linear = _LINEAR_OPERANDS[name]
            arrays[linear] = [operand.get_fastest() for operand in operands[linear]]
            (result.rewritten,) = bind_equation(eqn, arrays)
        if output.size >= MIN_REWRITTEN_SIZE:
            components = _decompose(eqn, operands)
            result.components = components if len(components or ()) <= _MAX_COMPONENTS else None
        return results

    def _is_finite(self, name: str, operands: list[_Value]) -> bool:
        if name in ("mul", "dot_general", "gather") and self.assume_finite_data:
            return all(operand.is_finite for operand in operands if operand.is_varying)
        is_finite = all(operand.is_finite for operand in operands)
        return is_finite and name in (*_SUMS, *_COPIES, *MOVES, "mul", "dot_general")


def _is_design_product(eqn: Any, operands: list[_Value]) -> bool:
    """Return whether `eqn` is X @ β, for a tall matrix X of data."""
    if eqn.params.get("dimension_numbers") != (((1,), (0,)), ((), ())) or not REWRITES_ENABLED:
        return False
    X, beta, output = (var.aval for var in (*eqn.invars, *eqn.outvars))
    is_tall = (X.ndim, beta.ndim) == (2, 1) and 2 * X.shape[1] < X.shape[0]
    return is_tall and beta.dtype == output.dtype >= X.dtype and not operands[0].is_varying


def _apply_with_safe_derivative(eqn: Any, operands: list[_Value]) -> Array:
    if eqn.primitive.name == "max":
        # At a tie JAX takes half of this derivative but all of that of abs, which breaks softplus.
        fixed, free = (operand.array for operand in sorted(operands, key=lambda o: o.is_varying))
        return jnp.where((free < fixed) | (fixed != fixed), fixed, free)
    # An infinite derivative would become NaN even where the log is masked out.
    x = operands[0].array
    is_pole = x == (0 if eqn.primitive.name == "log" else -1)
    return jnp.where(is_pole, -jnp.inf, bind_equation(eqn, [jnp.where(is_pole, 1.0, x)])[0])


def _decompose(eqn: Any, operands: list[_Value]) -> _Components | None:
    """Return the components of the result of `eqn`, or None if it is opaque."""
    name, (a, *others) = eqn.primitive.name, operands
    b = others[0] if others else a
    if _is_design_product(eqn, operands):
        return (_Linear(a.array, b.array),)
    if name == "select_n" and not a.is_varying and eqn.invars[0].aval.dtype == bool:
        return _mask_components(jnp.asarray(a.array), *others)
    if any(var.aval.dtype != np.float64 for var in eqn.invars):
        return None
    if name in ("add", "add_any", "sub"):
        return a.get_components() + _scale(b.get_components(), -1.0 if name == "sub" else 1.0)
    if name == "neg":
        return _scale(a.get_components(), -1.0)
    if name == "broadcast_in_dim" and (scalar := _get_fill_value(a)) is not None:
        return (_Linear(None, scalar.reshape(1)),)
    if name in _COPIES:
        axes = eqn.params.get("dimensions") or eqn.params.get("broadcast_dimensions") or ()
        is_identity = a.array.shape == eqn.outvars[0].aval.shape and list(axes) == sorted(axes)
        return a.components if is_identity else None
    if name == "square" or eqn.params.get("y") == 2 or (name == "mul" and a is b):
        linear = tuple(c for c in a.get_components() if isinstance(c, _Linear))
        return (_Square(1.0, linear),) if len(linear) == len(a.get_components()) else None
    for value, factor in [(a, b), (b, a)][: {"mul": 2, "div": 1}.get(name, 0)]:
        scalar = _get_fill_value(factor)
        if scalar is not None:
            return _scale(value.get_components(), scalar if name == "mul" else 1 / scalar)
        if not factor.is_varying:
            weights = jnp.asarray(factor.array if name == "mul" else 1 / factor.array)
            return _weight_rows(value.get_components(), weights)
    return None


def _get_fill_value(value: _Value) -> Array | None:
    """Return the scalar that every element equals, if there is one."""
    components = value.get_components()
    linear = [c for c in components if isinstance(c, _Linear)]
    scalars = [c.weights[0] for c in linear if c.columns is None]
    return sum(scalars[1:], scalars[0]) if len(scalars) == len(components) else None


def _scale(components: _Components, factor: Array | float) -> _Components:
    return tuple(
        c._replace(weights=c.weights * factor)
        if isinstance(c, _Linear)
        else c._replace(scale=c.scale * factor)
        for c in components
    )


def _map_columns(function: Callable[..., Array], linear: _Linear) -> _Linear:
    return linear._replace(columns=function(1.0 if linear.columns is None else linear.columns))


def _weight_rows(components: _Components, weights: Array) -> _Components | None:
    linear = [c for c in components if isinstance(c, _Linear)]
    if len(linear) < len(components):
        return None
    return tuple(_map_columns(lambda columns: columns * weights[..., None], c) for c in linear)


def _mask_components(mask: Array, otherwise: _Value, kept: _Value) -> _Components | None:
    """Return the components of `where(mask, kept, otherwise)`, if only `kept` is varying."""
    if otherwise.is_varying:
        return None

    def apply_mask(c: Any) -> Any:
        c = c._replace(mask=mask & c.mask)
        if isinstance(c, _Linear):
            return _map_columns(lambda columns: jnp.where(mask[..., None], columns, 0.0), c)
        if isinstance(c, _Square):
            return c._replace(components=tuple(map(apply_mask, c.components)))
        return c._replace(array=jnp.where(mask, c.array, 0.0))

    filling = _Value(jnp.where(mask, 0.0, otherwise.array), False).get_components()
    # Where the filling is log 0 the sum is not finite, and the components need no mask.
    if otherwise.is_log_zero:
        return kept.get_components() + filling
    return tuple(map(apply_mask, kept.get_components())) + filling


def _sum_component(component: _Component, shape: tuple[int, ...], differentiable: bool) -> Array:
    """Return the sum of `component` broadcast to `shape`."""
    size = math.prod(shape)

    def build_matrix(linear: _Linear) -> Array:
        columns = 1.0 if linear.columns is None else linear.columns
        return jnp.broadcast_to(columns, (*shape, len(linear.weights))).reshape(size, -1)

    def get_coefficients(c: _Component) -> Array:
        # If every element is masked, an infinite coefficient must not multiply the sum of zeros.
        coefficients = c.weights if isinstance(c, _Linear) else c.scale
        if c.mask is not True:
            coefficients = jnp.where(jnp.any(c.mask), coefficients, 0.0)
        return jnp.asarray(coefficients)

    coefficients = get_coefficients(component)
    if isinstance(component, _Opaque):
        return coefficients * component.array.sum() * (size // component.array.size)
    if isinstance(component, _Linear):
        sums = build_matrix(component).sum(0)
        return (sums * coefficients).sum() if len(sums) > 1 else sums[0] * coefficients[0]
    # A triangular factor gives the sum of squares without the cancellation of X'X.
    matrix = jnp.concatenate([*map(build_matrix, component.components)], 1)
    weights = jnp.concatenate([*map(get_coefficients, component.components)])
    total = ((jnp.linalg.qr(stop_gradients(matrix), mode="r") @ weights) ** 2).sum()
    if differentiable:  # the factor of dependent columns has no derivative, but X'X has
        total += weights @ get_perturbation(matrix.T @ matrix) @ weights
    return coefficients * total
