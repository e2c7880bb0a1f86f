"""Adaptation of `jax.pure_callback` to float64 and to `vmap`.

`jax.enable_x64` applies to one thread. XLA can run a callback on another, where JAX would truncate
its 64-bit arguments and reject its 64-bit results. So these are passed as pairs of 32-bit words.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from rbjax.compiler.program import get_shape
from rbjax.numerics.backend import Array


def adapt_callbacks(item: Any) -> Any:
    """Return a jaxpr, or a parameter of an equation, with each nested callback adapted."""
    if isinstance(item, Jaxpr):
        return item.replace(eqns=[*map(_adapt_equation, item.eqns)])
    if isinstance(item, ClosedJaxpr):
        return item.replace(jaxpr=adapt_callbacks(item.jaxpr))
    return tuple(map(adapt_callbacks, item)) if type(item) is tuple else item


def _adapt_equation(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive.name != "pure_callback":
        return eqn.replace(params={name: adapt_callbacks(x) for name, x in eqn.params.items()})
    inputs, outputs = [*map(get_shape, eqn.invars)], [*map(get_shape, eqn.outvars)]
    if eqn.params["vmap_method"] and not any(map(_is_wide, inputs + outputs)):
        return eqn

    @jax.custom_jvp
    def call(*operands: Array) -> list[Array]:
        words = jax.pure_callback(
            functools.partial(_call_on_host, eqn.params["callback"], inputs, outputs),
            [jax.eval_shape(_split_words, shape) for shape in outputs],
            *map(_split_words, operands),
            vmap_method=eqn.params["vmap_method"] or "sequential",
        )
        return [*map(jax.lax.bitcast_convert_type, words, (shape.dtype for shape in outputs))]

    # A bit cast has the derivative zero, so this restores JAX's error for a callback.
    call.defjvp(functools.partial(jax.jvp, functools.partial(eqn.primitive.bind, **eqn.params)))
    (adapted,) = jax.make_jaxpr(call)(*inputs).eqns
    return adapted.replace(invars=eqn.invars, outvars=eqn.outvars)


def _is_wide(x: Any) -> bool:
    return x.dtype in (np.float64, np.int64, np.uint64)


def _split_words(x: Array) -> Array:
    return jax.lax.bitcast_convert_type(x, np.uint32) if _is_wide(x) else x


def _call_on_host(callback: Callable, inputs: list, outputs: list, *words: Array) -> list[Array]:
    with jax.enable_x64(any(map(_is_wide, inputs + outputs))):
        arguments = [
            jax.device_put(np.array(x).view(shape.dtype)[..., 0]) if _is_wide(shape) else x
            for x, shape in zip(words, inputs, strict=True)
        ]
        pairs = zip(callback(*arguments), outputs, strict=True)
        results = [np.array(y, shape.dtype, order="C") for y, shape in pairs]
    return [y[..., None].view(np.uint32) if _is_wide(y) else y for y in results]
