"""Detection of a non-centred effect: an input z that a program uses only as offset + scale * z."""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp

from rbjax.compiler.interpreter import bind_equation
from rbjax.compiler.program import Program, filter_variables, get_shape
from rbjax.numerics.backend import Array

_PRODUCTS = {"mul", "div"}
_SUMS = {"add", "sub"}
_COPIES = {"neg", "reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "copy"}


def find_scaled_effect(
    code: Program, index: int, parameters: Iterable[int], excluded: Iterable[int]
) -> Callable[..., tuple[Array, Array]] | None:
    """Return a function from the inputs to the flat `(offset, scale)` of the input at `index`.

    Where z is next multiplied by a matrix, the scales include the norms of its columns. Where it
    is indexed before it is scaled, as in `tau * z[group]`, all have the root mean square scale.

    Args:
        parameters: The indices of other inputs. Unless a scale depends on one, return None.
        excluded: The indices of inputs on which the offset must not depend.
    """
    own, varying = code.find_dependents([index]), code.find_dependents(parameters)
    forbidden = code.find_dependents(excluded)
    effect, product, is_scaled, has_offset = code.inputs[index], None, False, False
    is_expanded = False
    for eqn in code.jaxpr.eqns:
        if effect not in filter_variables(eqn.invars) or eqn.outvars[0].aval.dtype == bool:
            continue
        name, others = (
            eqn.primitive.name,
            [v for v in filter_variables(eqn.invars) if v is not effect],
        )
        is_affine = sum(v is effect for v in eqn.invars) == 1 and own.isdisjoint(others)
        is_plain = not (has_offset or is_expanded)
        if name == "dot_general" and is_affine and is_plain and not varying.isdisjoint(others):
            product = eqn
        is_sum = name in _SUMS and forbidden.isdisjoint(others) and not is_expanded
        is_affine &= is_sum or name in _PRODUCTS | _COPIES | {"gather"}
        is_affine &= name not in ("div", "gather") or eqn.invars[0] is effect
        expands = name == "gather" or get_shape(eqn.outvars[0]).size != get_shape(effect).size
        if not is_affine or (expands and (is_scaled or has_offset or is_sum)):
            break
        is_expanded |= expands
        is_scaled |= name in _PRODUCTS and not varying.isdisjoint(others)
        has_offset |= name in _SUMS
        effect = eqn.outvars[0]
    if not is_scaled and product is None:
        return None
    part = code.extract(code.inputs, [effect, *(product.invars if product else ())])

    def evaluate(*inputs: Array) -> tuple[Array, Array]:
        zeros = jnp.zeros_like(inputs[index])
        (offset, *operands), (scale, *_) = jax.jvp(
            lambda z: part(*inputs[:index], z, *inputs[index + 1 :]), (zeros,), (zeros + 1,)
        )
        if is_expanded:
            return zeros.ravel(), zeros.ravel() + jnp.sqrt((scale**2).mean())
        if product is not None:

            def sum_squares(z: Array) -> Array:
                pairs = zip(product.invars, operands, strict=True)
                return bind_equation(product, [z if v is effect else x**2 for v, x in pairs])[
                    0
                ].sum()

            scale *= jnp.sqrt(jax.grad(sum_squares)(offset))
        return offset.ravel(), scale.ravel()

    return evaluate
