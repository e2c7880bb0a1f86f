"""Evaluation of a jaxpr on abstract values, and classification of its equations."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpyro
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.extend.linear_util import WrappedFun

from rbjax.numerics.backend import Array, T

_LIBRARY_PATHS = tuple(f"{package.__path__[0]}{os.sep}" for package in (jax, numpyro))


def interpret_jaxpr(
    jaxpr: Jaxpr,
    inputs: Sequence[T],
    wrap_literal: Callable[[Array], T],
    apply_equation: Callable[[JaxprEqn, list[T]], Sequence[T]],
) -> list[T]:
    """Evaluate `jaxpr` on values of type `T`. `inputs` start with those for its constants."""
    environment = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read_atom(atom: Any) -> T:
        return wrap_literal(atom.val) if isinstance(atom, Literal) else environment[atom]

    for eqn in filter(lambda eqn: eqn.outvars, jaxpr.eqns):  # the others only have effects
        environment.update(
            zip(eqn.outvars, apply_equation(eqn, [*map(read_atom, eqn.invars)]), strict=True)
        )
    return [*map(read_atom, jaxpr.outvars)]


def bind_equation(eqn: JaxprEqn, operands: Sequence[Array]) -> list[Array]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def is_call(eqn: JaxprEqn) -> bool:
    """Return whether `eqn` is a call that an interpreter should inline."""
    name = eqn.primitive.name
    # JAX's own derivative rules, such as that of xlogy, fail on integer operands.
    if name == "custom_jvp_call" and has_library_rule(eqn):
        return any(a.aval.dtype.kind in "biu" for a in eqn.invars)  # type: ignore[attr-defined]
    return name in ("jit", "pjit")


def evaluate_inlined(
    jaxpr: Jaxpr, inputs: Sequence[Array], is_inlined: Callable[[JaxprEqn], bool] = is_call
) -> list[Array]:
    """Evaluate `jaxpr` with some calls inlined: by default, those needed to differentiate it."""

    def apply_equation(eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
        if not is_inlined(eqn):
            return bind_equation(eqn, operands)
        inner, constants = get_called_jaxpr(eqn)
        return evaluate_inlined(inner, [*constants, *operands], is_inlined)

    return interpret_jaxpr(jaxpr, inputs, lambda value: value, apply_equation)


def has_library_rule(eqn: JaxprEqn) -> bool:
    """Return whether the custom derivative of `eqn` is defined by JAX or NumPyro."""
    rules = [value for value in eqn.params.values() if isinstance(value, WrappedFun)]
    paths = [rule.debug_info.func_filename or "" for rule in rules]
    # `defjvps` hides the origin of a rule behind a wrapper in this module.
    is_wrapped = any(path.endswith("custom_derivatives.py") for path in paths)
    return bool(paths) and not is_wrapped and all(path.startswith(_LIBRARY_PATHS) for path in paths)


def get_called_jaxpr(eqn: JaxprEqn) -> tuple[Jaxpr, Sequence[Array]]:
    """Return the jaxpr of a call, and the arrays that it closes over."""
    closed = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
    return next(jaxprs_in_params(eqn.params)), getattr(closed, "consts", ())


def get_operation_name(eqn: JaxprEqn) -> str:
    """Return the name of the primitive, or of the JAX function that it calls, such as "xlogy"."""
    if eqn.primitive.name != "custom_jvp_call":
        return eqn.primitive.name
    info = get_called_jaxpr(eqn)[0].debug_info
    return info.func_name if (info.func_filename or "").startswith(jax.__path__[0]) else ""
