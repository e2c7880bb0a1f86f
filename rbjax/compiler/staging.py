"""Tracing of a Python function to a `Program`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Var

from rbjax.compiler.callbacks import adapt_callbacks
from rbjax.compiler.closures import map_arrays
from rbjax.compiler.interning import intern_program
from rbjax.compiler.program import Program, build_jaxpr
from rbjax.numerics.backend import Array, T, is_double

# Absolute values of the literals that rewrites match.
_STRUCTURAL_LITERALS = {0, 0.5, 1, 2, math.inf}

Trace = tuple[Program, list[Array], Any]


def trace_program(function: Callable[..., Any], *examples: Any) -> Trace:
    """Return the program of `function`, the arrays it closes over, and the shapes of its result.

    The program takes those arrays and then the leaves of the arguments.
    """
    return trace_with_inputs(lambda _, *args: function(*args), examples)


def trace_with_inputs(
    function: Callable[..., Any], examples: Sequence[Any], lift_literals: bool = False
) -> Trace:
    """Like `trace_program`, for a `function(create_input, *args)` that declares further inputs.

    Each call of `create_input(shape, dtype)` appends an input to the program. With `lift_literals`,
    scalars that may have been computed from data become constants, so that they do not recompile.
    """
    code, constants, shapes = _trace_in_working_precision(function, examples)
    if lift_literals:
        code, literals = _lift_literals(code)
        constants = [*literals, *constants]
    # Copies, so that the caller's arrays are not tied to our precision. See `make_constant`.
    constants = [np.array(x) if isinstance(x, np.ndarray) else x for x in constants]
    return intern_program(code), constants, shapes


def _trace_in_working_precision(function: Callable[..., Any], examples: Sequence) -> Trace:
    """Trace `function`, and again with new views of its arrays if they have the other precision.

    JAX caches the converted value of a NumPy array by identity, for as long as compiled code of the
    caller holds it, and reuses it in the other precision.
    """
    try:
        result = _trace(function, examples)
    except TypeError as error:
        if (
            isinstance(error, jax.errors.JAXTypeError)
            or (renewed := renew_arrays(function)) is function
        ):
            raise
        return _trace(renewed, examples)
    code, constants, _ = result
    calls = [eqn.params.get("jaxpr") for eqn in code.list_equations()]
    arrays = [*constants, *(x for call in calls for x in getattr(call, "consts", ()))]
    other_types = (np.float32, np.int32) if is_double() else (np.float64, np.int64)
    if not any(isinstance(x, np.ndarray) and x.dtype in other_types for x in arrays):
        return result
    renewed = renew_arrays(function)
    return result if renewed is function else _trace(renewed, examples)


def renew_arrays(root: T) -> T:
    """Return `root` with a new view of each 64-bit NumPy array, of which JAX has no cached copy."""
    return map_arrays(lambda x: x.view() if type(x) is np.ndarray and x.itemsize == 8 else x, root)


def _trace(function: Callable[..., Any], examples: Sequence) -> Trace:
    # A new function defeats JAX's cache, which would hide a change in the closure.
    def run(*args: Any) -> tuple[Any, list[Array]]:
        created: list[Array] = []

        def create_input(shape: tuple[int, ...], dtype: Any) -> Array:
            created.append(jax.lax.optimization_barrier(jax.lax.full(shape, 0, dtype)))
            return created[-1]

        return function(create_input, *args), created

    closed, (shapes, created) = jax.make_jaxpr(run, return_shape=True)(*examples)
    jaxpr, output_count = closed.jaxpr, len(closed.jaxpr.outvars) - len(created)
    inputs = [*jaxpr.invars, *jaxpr.outvars[output_count:]]
    code = Program(jaxpr).extract([*jaxpr.constvars, *inputs], jaxpr.outvars[:output_count])
    used = code.list_used_inputs(len(jaxpr.constvars))
    code = code.extract([*(jaxpr.constvars[i] for i in used), *inputs], code.jaxpr.outvars)
    code = Program(adapt_callbacks(code.jaxpr)) if code.has_callback else code
    return code, [closed.consts[i] for i in used], shapes


def _lift_literals(code: Program) -> tuple[Program, list[Array]]:
    """Return a program whose literals, other than the structural ones, are leading inputs."""
    lifted: dict[Var, Array] = {}

    def lift(atom: Any) -> Any:
        if not isinstance(atom, Literal) or np.ndim(atom.val) or np.isnan(atom.val):
            return atom
        if abs(np.asarray(atom.val).item()) in _STRUCTURAL_LITERALS:
            return atom
        var = Var(atom.aval)
        lifted[var] = np.asarray(atom.val, atom.aval.dtype)  # type: ignore[attr-defined]
        return var

    jaxpr = code.jaxpr
    eqns = [eqn.replace(invars=[*map(lift, eqn.invars)]) for eqn in jaxpr.eqns]
    outputs = [*map(lift, jaxpr.outvars)]
    return Program(build_jaxpr(jaxpr, [*lifted, *jaxpr.invars], outputs, eqns)), list(
        lifted.values()
    )
