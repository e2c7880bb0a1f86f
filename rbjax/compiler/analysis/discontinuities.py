"""Static analysis of where a function of the flat vector can jump or be constant."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from rbjax.compiler.analysis.quantity_analysis import Decomposition, split_at_variable
from rbjax.compiler.program import Program, filter_variables
from rbjax.compiler.staging import trace_program

# Tests of equality are left out, as they hold on sets of measure zero.
_DISCONTINUOUS = {
    "lt",
    "le",
    "gt",
    "ge",
    "floor",
    "ceil",
    "round",
    "sign",
    "rem",
    "argmax",
    "argmin",
}
_PIECEWISE = _DISCONTINUOUS | {"max", "min", "clamp", "abs", "reduce_max", "reduce_min", "sort"}


@functools.lru_cache(maxsize=128)
def find_threshold_inputs(code: Program) -> tuple[bool, ...]:
    """Return, for each constant, whether it may decide at which x the function jumps."""
    operands = _find_operands(code, _DISCONTINUOUS)
    indices = range(len(code.jaxpr.invars) - 1)
    return tuple(
        bool(operands) and not operands.isdisjoint(code.find_dependents([i])) for i in indices
    )


@functools.lru_cache(maxsize=128)
def is_piecewise(code: Program) -> bool:
    """Return whether the function has branches, without which it is nowhere locally constant."""
    return bool(_find_operands(code, _PIECEWISE))


@functools.lru_cache(maxsize=64)
def split_step_function(code: Program) -> Decomposition | None:
    """Factor a piecewise constant ψ as g(h(x)), with the last scalar h that has a derivative."""
    varying = code.find_dependents([len(code.jaxpr.invars) - 1])
    frontier = set(filter_variables(code.jaxpr.outvars))
    for eqn in reversed(code.jaxpr.eqns):
        if frontier.isdisjoint(eqn.outvars):
            continue
        frontier = (frontier - set(eqn.outvars)) | varying.intersection(
            filter_variables(eqn.invars)
        )
        if len(frontier) == 1 and (variable := next(iter(frontier))).aval.size == 1:  # type: ignore[attr-defined]
            layers = split_at_variable(code, variable)
            if layers is not None and _has_derivative(layers.inner):
                return layers
    return None


def _has_derivative(code: Program) -> bool:
    if not code.supports_forward_mode:
        return True

    def compute_tangent(*inputs: Any) -> Any:
        *constants, x, tangent = inputs
        return jax.jvp(lambda x: code(*constants, x)[0], (x,), (tangent,))[1]

    shapes = code.input_shapes
    return trace_program(compute_tangent, *shapes, shapes[-1])[0].find_dependent_outputs([-1])[0]


def _find_operands(code: Program, names: set[str]) -> set[Any]:
    """Return the operands of the equations that depend on x and contain one of the primitives."""
    varying = code.find_dependents([len(code.jaxpr.invars) - 1])
    operands = [filter_variables(eqn.invars) for eqn in code.jaxpr.eqns if _contains(eqn, names)]
    return {variable for group in operands if not varying.isdisjoint(group) for variable in group}


def _contains(eqn: Any, names: set[str]) -> bool:
    if eqn.primitive.name == "convert_element_type":
        is_float = [jnp.issubdtype(v.aval.dtype, jnp.floating) for v in (*eqn.invars, *eqn.outvars)]
        return is_float == [True, False]
    nested = (inner for jaxpr in jaxprs_in_params(eqn.params) for inner in jaxpr.eqns)
    return eqn.primitive.name in names or any(_contains(inner, names) for inner in nested)
