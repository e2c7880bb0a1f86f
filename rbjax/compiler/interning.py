"""Structural interning of programs.

Two functions with the same equations share one `Program`, and so share compiled kernels, whatever
their identity and whatever arrays they close over.
"""

import functools
import types
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.extend.linear_util import WrappedFun

from rbjax.compiler.interpreter import bind_equation, has_library_rule
from rbjax.compiler.program import Program, get_shape
from rbjax.numerics.backend import Array


def intern_program(code: Program) -> Program:
    """Return the one `Program` that represents all with the structure of `code`."""
    return _get_entry(_compute_key(code.jaxpr)).setdefault("program", code)


@functools.lru_cache(maxsize=256)
def _get_entry(key: Hashable) -> dict[str, Program]:
    return {}


def _is_closure(parameter: Any) -> bool:
    return isinstance(parameter, WrappedFun | types.FunctionType)


def _compute_key(item: Any, with_rules: bool = True) -> Hashable:
    """Return a value that is equal for two jaxprs, or two parameters, of the same structure."""
    if isinstance(item, Jaxpr | ClosedJaxpr):
        jaxpr = getattr(item, "jaxpr", item)
        indices = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def get_key(atom: Any) -> Hashable:
            return (
                (atom.aval, _compute_key(atom.val)) if isinstance(atom, Literal) else indices[atom]
            )

        parts: list[Hashable] = [var.aval for var in indices]
        for eqn in jaxpr.eqns:
            # A custom derivative rule is a new closure in each trace, so it is compared by effect.
            is_custom = eqn.primitive.name.startswith("custom_")
            parameters = [v for v in eqn.params.values() if not (is_custom and _is_closure(v))]
            if is_custom and with_rules and not has_library_rule(eqn):
                parameters.append(_describe_derivatives(eqn))
            parts.append(
                (eqn.primitive, _compute_key(parameters, with_rules), *map(get_key, eqn.invars))
            )
            indices.update({var: (len(parts), i) for i, var in enumerate(eqn.outvars)})  # type: ignore[misc]
        return (*parts, *map(get_key, jaxpr.outvars), _compute_key(getattr(item, "consts", ())))
    if isinstance(item, tuple | list):
        return tuple(_compute_key(element, with_rules) for element in item)
    if isinstance(item, jax.core.Tracer):
        return object()
    if hasattr(item, "__array__") or isinstance(item, float):
        values = np.asarray(item)
        return values.dtype, values.shape, values.tobytes()
    return item if isinstance(item, Hashable) else object()


def _describe_derivatives(eqn: Any) -> Hashable:
    """Return the structure of the first two derivatives of a call with a custom rule."""
    examples = [*map(get_shape, eqn.invars)]
    first = eqn.params.get("num_consts", 0)
    float_indices = [i for i, x in enumerate(examples) if i >= first and x.dtype.kind == "f"]

    def differentiate(*inputs: Array) -> Any:
        def call(primals: dict[int, Array]) -> list[Array]:
            outputs = bind_equation(eqn, [primals.get(i, x) for i, x in enumerate(inputs)])
            return [x for x in outputs if x.dtype.kind == "f"]

        def compute_first_derivative(primals: dict[int, Array]) -> Any:
            if "vjp" not in eqn.primitive.name:
                return jax.jvp(call, (primals,), (primals,))
            outputs, pull_back = jax.vjp(call, primals)
            return pull_back(outputs)

        primals = {i: inputs[i] for i in float_indices}
        if "vjp" in eqn.primitive.name:
            return compute_first_derivative(primals)
        return jax.jvp(compute_first_derivative, (primals,), (primals,))

    try:
        return _compute_key(jax.make_jaxpr(differentiate)(*examples), with_rules=False)
    except Exception:  # the rule may be invalid and never needed
        return object()
