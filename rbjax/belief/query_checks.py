"""Observes the queries that a user's score makes of a belief.

Under a transform, each query's validity flag is marked in the jaxpr and collected, since the score
may swallow a NaN, as a comparison does. In an eager call, the requested values of ψ are recorded.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

from rbjax.compiler.interpreter import bind_equation, get_called_jaxpr, is_call
from rbjax.errors import InputError
from rbjax.numerics.backend import Array, T, is_tracing

_FLAG_NAME = "rbjax_query_is_valid"


@dataclasses.dataclass
class Requests:
    """What eager queries have requested of a belief about a continuous ψ."""

    values: Array = dataclasses.field(default_factory=lambda: np.zeros(0))
    has_cells: bool = False


_IS_CHECKING = contextvars.ContextVar("is_checking_queries", default=False)
_REQUESTS = contextvars.ContextVar[Requests | None]("requests", default=None)


@contextlib.contextmanager
def _set_variable(variable: contextvars.ContextVar, value: T) -> Iterator[T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def record_requests() -> contextlib.AbstractContextManager[Requests]:
    return _set_variable(_REQUESTS, Requests())


def add_request(values: Array = (), has_cells: bool = False) -> None:
    """Adds to the record of an enclosing `record_requests`, if there is one."""
    if (requests := _REQUESTS.get()) is not None and not is_tracing():
        requests.values = np.append(requests.values, values)
        requests.has_cells |= has_cells


def run_with_query_checks(function: Callable[[], T]) -> tuple[T, Array]:
    """A traced function's result, and whether every query in it had a valid answer."""
    with _set_variable(_IS_CHECKING, True):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    flags = [jnp.asarray(True)]
    results = _evaluate_jaxpr(closed.jaxpr, closed.consts, flags)
    return jax.tree.unflatten(jax.tree.structure(shapes), results), jnp.stack(flags).all()


def check_answer(answer: T) -> T:
    """Returns a query's answer, and marks its validity for `run_with_query_checks`."""
    if _IS_CHECKING.get():
        checkpoint_name(jnp.asarray(_is_valid(answer)), _FLAG_NAME)
    return answer


def _contains_flag(eqn: Any) -> bool:
    inner = (each for jaxpr in jaxprs_in_params(eqn.params) for each in jaxpr.eqns)
    return eqn.params.get("name") == _FLAG_NAME or any(map(_contains_flag, inner))


def _evaluate_jaxpr(jaxpr: Jaxpr, inputs: Sequence[Array], flags: list[Array]) -> list[Array]:
    """Evaluates `jaxpr`, and appends the flags in it to `flags`."""
    environment = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read_atom(atom: Any) -> Array:
        is_literal = isinstance(atom, Literal)
        return jnp.asarray(atom.val, atom.aval.dtype) if is_literal else environment[atom]

    for eqn in jaxpr.eqns:
        operands = [read_atom(atom) for atom in eqn.invars]
        if not _contains_flag(eqn):
            results = bind_equation(eqn, operands)
        elif is_call(eqn):
            inner, constants = get_called_jaxpr(eqn)
            results = _evaluate_jaxpr(inner, [*constants, *operands], flags)
        elif eqn.params.get("name") == _FLAG_NAME:
            results = operands
            flags.append(operands[0].all())
        else:
            raise InputError(
                f"The belief is queried inside a `{eqn.primitive.name}`, where a failure cannot be "
                "detected. Query it outside, for an array of values at once, or under `vmap`."
            )
        environment.update(zip(eqn.outvars, results, strict=True))
    return [read_atom(atom) for atom in jaxpr.outvars]


def _is_valid(answer: Any) -> Array:
    if hasattr(answer, "reliable"):
        return answer.reliable
    # A record's arrays may be padded with NaN, but its scalars are not.
    is_padded = not isinstance(answer, tuple | jax.Array)
    leaves = [x for x in jax.tree.leaves(answer) if not (is_padded and x.ndim)]
    return ~jnp.stack([False, *(jnp.isnan(x).any() for x in leaves)]).any()
