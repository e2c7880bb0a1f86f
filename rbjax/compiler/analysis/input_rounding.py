"""The first-order effect on a program of rounding its inputs to float32."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.compiler.interpreter import bind_equation, get_called_jaxpr, interpret_jaxpr, is_call
from rbjax.compiler.program import Program
from rbjax.numerics.backend import Array

_UNIT_ROUNDOFF = 2.0**-24
_MAX_EXACT_INTEGER = 2.0**24
_MAX_ASSUMED_INTEGER = 2.0**12  # a larger integer may be the rounded value of a fraction
_DIFFERENCE_STEP = 64  # in rounding errors, so that those of the evaluation are negligible
_ARRAY_STRIDE = 10_007  # gives each array its own hash function


def compute_rounding_effect(code: Program, inputs: Sequence[Array], x: Array, salt: Array) -> tuple:
    """Return the first output of `code(*inputs, x)`, and its change if `inputs` are rounded.

    Each float moves by half a unit in the last place, as does each large integer that the code
    converts to a float. The sign is a hash of the value and of the odd uint32 `salt`, so that equal
    values of one array move together.
    """

    def evaluate(step: Array) -> Array:
        offsets = itertools.count(step=_ARRAY_STRIDE)

        def perturb(value: Array, max_exact: float) -> Array:
            if jnp.result_type(value) != np.float32:
                return value
            fixed = jax.lax.stop_gradient(jnp.asarray(value))
            bits = (jax.lax.bitcast_convert_type(fixed, np.uint32) + next(offsets)) * salt
            sign = jnp.where((bits ^ bits >> 15) * salt >> 31, 1.0, -1.0)
            is_exact = ~jnp.isfinite(fixed) | ((fixed % 1 == 0) & (abs(fixed) <= max_exact))
            return value + step * jnp.where(is_exact, 0.0, sign * _UNIT_ROUNDOFF * fixed)

        def perturb_literal(value: Array) -> Array:
            is_large = np.ndim(value) or _MAX_ASSUMED_INTEGER < np.abs(value) < np.inf
            return perturb(value, _MAX_ASSUMED_INTEGER) if is_large else value

        def apply_equation(eqn: Any, operands: list[Array]) -> list[Array]:
            if is_call(eqn):
                inner, constants = get_called_jaxpr(eqn)
                return interpret_jaxpr(
                    inner, [*constants, *operands], perturb_literal, apply_equation
                )
            results = bind_equation(eqn, operands)
            if (
                eqn.primitive.name == "convert_element_type"
                and eqn.invars[0].aval.dtype.kind in "iu"
            ):
                return [perturb(results[0], _MAX_EXACT_INTEGER)]
            return results

        perturbed = [perturb(value, _MAX_ASSUMED_INTEGER) for value in inputs]
        return interpret_jaxpr(code.jaxpr, [*perturbed, x], perturb_literal, apply_equation)[0]

    if code.may_lack_derivatives:
        below, value, above = jax.vmap(evaluate)(jnp.array([-1.0, 0.0, 1.0]) * _DIFFERENCE_STEP)
        return value, (above - below) / (2 * _DIFFERENCE_STEP)
    return jax.jvp(evaluate, (jnp.zeros(()),), (jnp.ones(()),))
