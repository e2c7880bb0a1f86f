"""Why a result is unreliable, in a form that a traced call can return."""

import enum

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.errors import AccuracyError, InputError
from rbjax.numerics.backend import Array


class Status(enum.IntEnum):
    """The value of `belief.status`. `Status(int(code)).message` gives the cause and the remedy.

    Where several checks fail, the status is the greatest code, which is the most basic cause.
    """

    OK = 0
    TOLERANCE = 1
    UNSUPPORTED_QUANTITY = 2
    IMPROPER_DENSITY = 3
    PANEL_CAPACITY = 4
    ROUNDING = 5
    BRANCH_CAPACITY = 6
    VALUE_CAPACITY = 7
    MODE_CAPACITY = 8
    DEPENDENT_BLOCKS = 9
    INVALID_INPUT = 10

    @property
    def message(self) -> str:
        """The cause, and the option that addresses it."""
        return _MESSAGES[self]


_FROM_EAGER = "pass the `method` of an eager call on these data"
_MESSAGES = {
    Status.OK: "The result is reliable.",
    Status.TOLERANCE: f"The error exceeds the tolerance. Increase `tolerance`, or {_FROM_EAGER}.",
    Status.UNSUPPORTED_QUANTITY: (
        "The method cannot parameterise the level sets of psi, or psi has an atom. For a norm or a "
        f"step function, {_FROM_EAGER}."
    ),
    Status.IMPROPER_DENSITY: "The prior or the posterior of psi is improper. Use a proper prior.",
    Status.PANEL_CAPACITY: "The table of the densities is full. Increase `Method.panels`.",
    Status.ROUNDING: "Rounding exceeds the tolerance. Rescale the data, or enable float64.",
    Status.BRANCH_CAPACITY: "psi has too many monotone pieces. Increase `Method.branches`.",
    Status.VALUE_CAPACITY: "A discrete variable has too many values. Increase `Method.values`.",
    Status.MODE_CAPACITY: "A density has too many modes. Increase `Method.modes`.",
    Status.DEPENDENT_BLOCKS: f"`Method.blocks` are not independent here: {_FROM_EAGER}.",
    Status.INVALID_INPUT: "The data, the model or psi is invalid. An eager call names the cause.",
}


def get_status(condition: Array, failure: Status) -> Array:
    """Return `Status.OK` where `condition` holds, and otherwise `failure`."""
    if isinstance(condition, jax.Array):
        return jnp.where(condition, np.int32(Status.OK), np.int32(failure))
    return Status.OK if condition else failure


def check_condition(condition: Array, failure: Status, message: str) -> Array:
    """Return the status of a traced `condition`, or raise with `message` if a known one is false.

    Raises:
        InputError: `failure` is `INVALID_INPUT` or `IMPROPER_DENSITY`.
        AccuracyError: For any other `failure`.
    """
    if not isinstance(condition, jax.core.Tracer) and not condition:
        is_input_error = failure in (Status.INVALID_INPUT, Status.IMPROPER_DENSITY)
        raise (InputError if is_input_error else AccuracyError)(message)
    return get_status(condition, failure)


def check_accuracy(condition: Array, message: str) -> Array:
    """Raise `AccuracyError` if `condition` is false. Return it, to invalidate a traced result."""
    check_condition(condition, Status.TOLERANCE, message)
    return condition if isinstance(condition, jax.Array) else np.True_


def merge_statuses(*statuses: Array) -> Array:
    """Return the most basic failure among `statuses`, or `Status.OK`."""
    if any(isinstance(status, jax.Array) for status in statuses):
        return jnp.stack([jnp.asarray(status, np.int32) for status in statuses]).max(0)
    return Status(max(statuses))
