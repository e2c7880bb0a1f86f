"""Analysis of the program of ψ: its outer function, its corners, and the margin of a hypothesis."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from rbjax.compiler.analysis.sparsity import MOVES, compute_sparsity
from rbjax.compiler.interning import intern_program
from rbjax.compiler.program import Program, filter_variables, get_shape
from rbjax.compiler.staging import trace_program
from rbjax.numerics.backend import Array

_NON_MONOTONE = {"abs", "square", "integer_pow", "pow", "cos", "sin", "tan", "cosh"}
_NONDIFFERENTIABLE = {"abs", "max", "min", "reduce_max", "reduce_min", "sort", "clamp"}
_COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}


class Decomposition(NamedTuple):
    """ψ(x) = outer(inner(x)), for a scalar inner function."""

    inner: Program
    outer: Program  # takes the same constants, and the inner value as a vector of one
    linear: bool  # whether the inner function is linear


@functools.lru_cache(maxsize=64)
def decompose_quantity(code: Program) -> Decomposition | None:
    """Split off an outer scalar function, if it may not be monotone, as in |a - b|."""
    jaxpr = code.jaxpr
    varying = code.find_dependents([len(jaxpr.invars) - 1])
    needed, is_non_monotone, variable = set(filter_variables(jaxpr.outvars)), False, None
    for eqn in reversed(jaxpr.eqns):
        if needed.isdisjoint(eqn.outvars):
            continue
        operands = [var for var in filter_variables(eqn.invars) if var in varying]
        is_non_monotone |= eqn.primitive.name in _NON_MONOTONE or len(operands) > 1
        needed = (needed - set(eqn.outvars)) | set(operands)
        if any(get_shape(var).size > 1 for var in needed):
            break
        if len(needed) == 1 and is_non_monotone:
            variable, is_non_monotone = next(iter(needed)), False
    return None if variable is None else split_at_variable(code, variable)


def split_at_variable(code: Program, variable: Any) -> Decomposition | None:
    """Split `code` at a variable of one element, or return None unless that is a float."""
    jaxpr = code.jaxpr
    first = code.extract(jaxpr.invars, [variable])
    last = code.extract([*jaxpr.invars[:-1], variable], jaxpr.outvars)
    *constants, x = code.input_shapes
    if getattr(variable.aval, "dtype", None) != x.dtype:
        return None
    shape = getattr(variable.aval, "shape", ())

    def evaluate_outer(*inputs: Array) -> Array:
        return last(*inputs[:-1], inputs[-1].reshape(shape))[0]

    inner = intern_program(
        trace_program(lambda *inputs: first(*inputs)[0].reshape(()), *constants, x)[0]
    )
    one = jax.ShapeDtypeStruct((1,), x.dtype)
    outer = trace_program(evaluate_outer, *constants, one)[0]
    return Decomposition(inner, outer, compute_sparsity(inner, -1).is_linear)


@functools.lru_cache(maxsize=64)
def has_corners(code: Program) -> bool:
    """Return whether ψ takes a maximum or an absolute value, other than under `stop_gradient`."""
    varying = code.find_dependents([len(code.jaxpr.invars) - 1])
    needed = set(filter_variables(code.jaxpr.outvars))
    for eqn in reversed(code.jaxpr.eqns):
        if needed.isdisjoint(eqn.outvars) or eqn.primitive.name == "stop_gradient":
            continue
        if eqn.primitive.name in _NONDIFFERENTIABLE:
            return True
        needed.update(varying.intersection(filter_variables(eqn.invars)))
    return False


def find_selected_input(code: Program) -> int | None:
    """Return the index of the input from which `code` only selects elements, if there is one."""
    only_moves = all(eqn.primitive.name in MOVES for eqn in code.jaxpr.eqns)
    used = [i for i in range(len(code.jaxpr.invars)) if code.find_dependent_outputs([i])[0]]
    return used[0] if only_moves and len(used) == 1 else None


def build_margin(code: Program) -> Callable[..., Array] | None:
    """For a hypothesis made of inequalities, return a function that is positive where it holds.

    The hypothesis then has the probability of a half-line, which slices give far into a tail.
    """
    producers = {var: eqn for eqn in code.jaxpr.eqns for var in eqn.outvars}

    def build_function(var: Var) -> Callable[..., Array]:
        eqn = producers[var]
        name = eqn.primitive.name
        if name in _COMPARISONS and jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.floating):
            sides = code.extract(code.jaxpr.invars, eqn.invars)
            return lambda *inputs: _COMPARISONS[name] * jnp.subtract(*sides(*inputs))
        rules: dict[str, Callable[..., Array]] = {
            "and": jnp.minimum,
            "or": jnp.maximum,
            "not": jnp.negative,
            "reduce_and": lambda x: x.min(eqn.params["axes"]),
            "reduce_or": lambda x: x.max(eqn.params["axes"]),
            "convert_element_type": lambda x: x,
            **dict.fromkeys(MOVES, functools.partial(eqn.primitive.bind, **eqn.params)),
        }
        combine = rules[name]
        if len(filter_variables(eqn.invars)) < len(eqn.invars) or len(eqn.outvars) > 1:
            raise KeyError(name)
        parts = [build_function(operand) for operand in eqn.invars]
        return lambda *inputs: combine(*(part(*inputs) for part in parts))

    try:
        return build_function(filter_variables(code.jaxpr.outvars)[0])
    except (KeyError, IndexError):
        return None
