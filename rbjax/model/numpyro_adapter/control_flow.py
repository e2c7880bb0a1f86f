"""Sites inside NumPyro's `scan` and `cond`, which outer handlers see only after they have run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from rbjax.errors import InputError
from rbjax.model import support as supports
from rbjax.numerics.backend import Array, get_float_dtype, get_int_dtype


class Latent(NamedTuple):
    support: Any
    shape: tuple[int, ...]
    flat: bool


def check_no_subsampling(msg: Any) -> None:
    if msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0]):
        raise InputError(
            f"The plate '{msg['name']}' is subsampled, which makes the density random. "
            "Remove subsample_size."
        )


class _RejectSubsampling(Messenger):
    def process_message(self, msg: Any) -> None:
        check_no_subsampling(msg)


def substitute_in_control_flow(
    msg: Any,
    describe_latent: Callable[[Any], Latent],
    declare_latent: Callable[[str, Latent], Array],
) -> None:
    """Find the latent sites of a loop or a branch by a dry run, and substitute their values."""
    steps: tuple[int, ...] = ()
    if "history" in msg["kwargs"]:
        body, init, xs, length, reverse = msg["args"]
        msg["args"] = _RejectSubsampling(body), init, xs, length, reverse
        steps = (len(jax.tree.leaves(xs)[0]) if length is None else length,)
    else:
        condition, *branches, operand = msg["args"]
        msg["args"], reverse = (condition, *map(_RejectSubsampling, branches), operand), False
    latents: dict[str, Latent] = {}

    def create_placeholder(site: Any) -> Array | None:
        if site["type"] != "sample" or site["value"] is not None:
            return None
        name, latent = site["name"], describe_latent(site)
        if not _is_same_static_support(latent.support, latents.setdefault(name, latent).support):
            raise InputError(
                f"The support of '{name}' may change inside scan or cond. Give it plain numbers as "
                "bounds and rescale it, or sample it outside."
            )
        return jnp.zeros(
            latent.shape, get_int_dtype() if latent.support.is_discrete else get_float_dtype()
        )

    def add_substitution(source: Any) -> dict[str, Any]:
        stack = [*msg["kwargs"]["substitute_stack"], ("substitute", source)]
        return {**msg["kwargs"], "substitute_stack": stack}

    jax.eval_shape(lambda: msg["fn"](*msg["args"], **add_substitution(create_placeholder)) and None)
    if reverse and latents:
        raise InputError(
            f"{sorted(latents)} is sampled in a reversed scan, whose order depends on NumPyro's "
            "version. Reverse the inputs and scan forward."
        )
    values = {
        name: declare_latent(name, latent._replace(shape=steps + latent.shape))
        for name, latent in latents.items()
    }
    msg["kwargs"] = add_substitution(values)


def reshape_scanned_value(msg: Any, supplied: Array) -> Array:
    """Return `supplied` shaped as the scan's output, which appears to depend on every input."""
    if jnp.size(msg["value"]) != supplied.size:
        raise InputError(f"'{msg['name']}' is sampled in nested scans. Sample it outside them.")
    return supplied.reshape(jnp.shape(msg["value"]))


def _is_same_static_support(first: Any, second: Any) -> bool:
    bounds = [jax.tree.leaves(supports.get_base_constraint(support)) for support in (first, second)]
    if any(isinstance(x, jax.core.Tracer) for x in bounds[0]):
        return False
    return len(bounds[0]) == len(bounds[1]) and all(map(np.array_equal, *bounds))
