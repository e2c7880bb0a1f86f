"""A user's function, traced on each call and compiled once for each distinct jaxpr."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rbjax.compiler.program import Program
from rbjax.compiler.staging import trace_program
from rbjax.errors import Error, InputError
from rbjax.numerics.backend import (
    Array,
    get_float_dtype,
    jit_kernel,
    pytree_dataclass,
    static_field,
)
from rbjax.numerics.batching import to_host


@pytree_dataclass
class TracedFunction:
    constants: tuple[Array, ...]
    code: Program = static_field()
    shape: tuple[int, ...] = static_field()  # of its result

    def __call__(self, *args: Array) -> Array:
        return self.code(*self.constants, *args)[0]


def trace_function(
    name: str, function: Callable[..., Any], *shapes: tuple[int, ...]
) -> TracedFunction:
    """Trace `function` on float arrays of `shapes`, raising `InputError` if that fails."""
    examples = [jax.ShapeDtypeStruct(shape, get_float_dtype()) for shape in shapes]
    try:
        code, constants, result = trace_program(
            lambda *args: jnp.asarray(function(*args), get_float_dtype()), *examples
        )
    except Error:
        raise
    except Exception as error:
        raise InputError(f"{name} must be a JAX function, but it failed: {error!r}") from error
    return TracedFunction(tuple(constants), code, result.shape)


def tabulate_function(name: str, function: Callable[..., Any], *values: Array) -> Array:
    """Evaluate a scalar `function` on the Cartesian product of `values`, with an axis for each."""
    scalar = trace_function(name, function, *(array.shape[1:] for array in values))
    if scalar.shape:
        raise InputError(f"{name} must give one number, not shape {scalar.shape}.")
    return to_host(_evaluate_on_grid(scalar, *values))


@jit_kernel
def _evaluate_on_grid(function: Callable[..., Array], *values: Array) -> Array:
    for axis in reversed(range(len(values))):
        function = jax.vmap(function, [0 if i == axis else None for i in range(len(values))])
    return function(*values)


def wrap_function_field(owner: Any, field: str) -> None:
    """Wrap a callable `field` in `Partial`, which makes `owner` a valid argument of `jit`."""
    value = getattr(owner, field)
    if callable(value) and not isinstance(value, jax.tree_util.Partial):
        object.__setattr__(owner, field, jax.tree_util.Partial(value))
