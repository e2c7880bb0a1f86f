"""The quantity of interest, as a program over a model's sites."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from rbjax.compiler.closures import list_arrays
from rbjax.compiler.program import Program
from rbjax.compiler.staging import renew_arrays, trace_program
from rbjax.errors import Error, InputError
from rbjax.model.inputs import check_integer_overflow
from rbjax.model.tracing import TracedModel
from rbjax.numerics.backend import Array, is_double

Psi = str | Callable[[Any], Array] | None

ELEMENT_PATTERN = re.compile(r"(.+?)\[(-?\d+(?:, ?-?\d+)*)\]")


def trace_quantity(traced: TracedModel, psi: Psi) -> tuple[Program, list[Array]]:
    """Return the program from the leaves of θ to ψ, and the arrays that it closes over."""
    if psi is None or isinstance(psi, str):
        return _trace_named(traced, psi), []
    if not callable(psi):
        raise InputError(f"psi must be a site's name, a function of θ or None, not {psi!r}.")
    return _trace_function(traced, psi if is_double() else renew_arrays(psi))


@functools.lru_cache(maxsize=256)
def _trace_named(traced: TracedModel, name: str | None) -> Program:
    def get_sites(theta: Any) -> dict[str, Array]:
        return {
            jax.tree_util.keystr(path, simple=True, separator=".") or "theta": leaf
            for path, leaf in jax.tree.leaves_with_path(theta)
        }

    def flatten_sites(theta: Any) -> Array:
        values = [get_sites(theta)[site.name] for site in traced.sites]
        return values[0] if len(values) == 1 else jnp.concatenate([v.ravel() for v in values])

    if name is None:
        return _trace_function(traced, flatten_sites)[0]
    shapes, element = get_sites(traced.theta), ELEMENT_PATTERN.fullmatch(name)
    site = name
    index: tuple[int, ...] = ()
    if name not in shapes and element:
        site, index = element[1], tuple(map(int, element[2].split(",")))
    if site not in shapes:
        raise InputError(f"The model has no site '{site}'. Its sites are {sorted(shapes)}.")
    shape = shapes[site].shape
    if len(index) > len(shape) or any(not -n <= i < n for i, n in zip(index, shape, strict=False)):
        raise InputError(f"'{name}' is out of range: '{site}' has shape {shape}.")
    return _trace_function(traced, lambda theta: get_sites(theta)[site][index])[0]


def _trace_function(
    traced: TracedModel, psi: Callable[[Any], Array]
) -> tuple[Program, list[Array]]:
    try:
        code, constants, _ = trace_program(lambda theta: jnp.asarray(psi(theta)), traced.theta)
        check_integer_overflow(list_arrays(psi), constants)
        return code, constants
    except Error:
        raise
    except Exception as error:
        if isinstance(error, KeyError) and isinstance(traced.theta, Mapping):
            message = f"The model has no site {error}. Its sites are {sorted(traced.theta)}."
            raise InputError(message) from None
        raise InputError(f"psi must be a JAX function of θ, but it failed: {error!r}") from error
