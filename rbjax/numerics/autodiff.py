"""Attaches derivatives to values computed without them, and marks invalid derivatives as NaN.

`jax.custom_jvp` is not used: inside a `scan`, JAX drops its rule after the first reverse pass, and
a Hessian is then silently wrong. A custom primitive keeps its rule.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from rbjax.numerics.backend import Array, T, is_tracing, use_precision

MAX_DERIVATIVE_ORDER = 2
Function = Callable[[Array], Array]
Check = Callable[[Any, int], Array]


def stop_gradients(tree: T) -> T:
    """Apply `stop_gradient` to each traced leaf of `tree`."""
    if not is_tracing():
        return tree
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if _is_traced(x) else x, tree)


def get_perturbation(x: Array) -> Array:
    """Return zeros that carry the derivatives of `x`."""
    return x - stop_gradients(x)


def attach_surrogate_derivative(surrogate: Callable[..., T], value: T, *args: Any) -> T:
    """Return `value` with the derivatives of `surrogate(value, *args)`.

    `surrogate` is traced only under differentiation. Its result need not equal `value`, and it must
    not close over a traced array.
    """
    return attach_jvp_rule(functools.partial(_compute_surrogate_jvp, surrogate), value, *args)


def copy_derivative(value: T, source: T) -> T:
    """Return `value` with the derivatives of `source`."""
    return attach_surrogate_derivative(lambda _, source: source, value, source)


def invalidate_derivative(value: T, *dependencies: Any) -> T:
    """Return `value` with a NaN derivative if any of `dependencies` is differentiated."""
    return attach_surrogate_derivative(_add_nan_dependence, value, *dependencies)


def scale_by_nan_unless(is_valid: Array, x: Array) -> Array:
    """Multiply `x` by NaN where `is_valid` is false, to invalidate a surrogate's derivatives."""
    return x * jnp.where(is_valid, 1.0, np.nan)


def invalidate_derivative_unless(is_valid: Array, value: Array) -> Array:
    """Return `value` with NaN derivatives where `is_valid` is false."""
    return attach_surrogate_derivative(
        lambda _, *args: scale_by_nan_unless(*args), value, is_valid, value
    )


def attach_derivative_check(check: Check, context: Any, x: Array) -> Array:
    """Return `x`, whose derivatives of each order are NaN unless `check(context, order)`.

    An order is checked only when it is requested. Orders above `MAX_DERIVATIVE_ORDER` are NaN.
    """
    return attach_jvp_rule(
        functools.partial(_compute_checked_jvp, check, 1), x, stop_gradients(context), x
    )


def attach_implicit_derivative(
    residual: Function, root: Array, solve: Function | None = None
) -> Array:
    """Return `root` with the derivatives that the implicit function theorem gives it.

    Args:
        residual: A function that is zero at `root`.
        solve: Applies the inverse Jacobian of `residual`. If None, `residual` must be elementwise.
    """
    if not is_tracing():
        return root
    x = root = stop_gradients(jnp.asarray(root))
    if solve is None:
        slope = stop_gradients(jax.jvp(residual, (x,), (jnp.ones_like(x),))[1])
    # Each Newton step with the Jacobian held constant makes one more derivative order exact.
    for _ in range(MAX_DERIVATIVE_ORDER):
        x = x - (
            get_perturbation(residual(x)) / slope
            if solve is None
            else solve(get_perturbation(residual(x)))
        )
    return copy_derivative(root, attach_derivative_check(lambda *_: True, (), x))


def attach_jvp_rule(rule: Callable[[T, tuple, list], T], value: T, *args: Any) -> T:
    """Return `value` with the tangent `rule(value, args, tangents)`.

    `tangents` has one entry for each leaf of `args`, which is None for a symbolic zero.
    """
    if not is_tracing():
        return value
    values, arg_leaves = jax.tree.leaves(stop_gradients(value)), jax.tree.leaves(args)
    flat_rule = _FlatRule(rule, jax.tree.structure(value), jax.tree.structure(args))
    outputs = _identity_primitive.bind(
        *map(jnp.asarray, values), *arg_leaves, count=len(values), rule=flat_rule
    )
    return jax.tree.unflatten(flat_rule.value, outputs)


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def _compute_surrogate_jvp(surrogate: Callable[..., T], value: T, args: tuple, tangents: list) -> T:
    leaves, structure = jax.tree.flatten(args)
    # Constant leaves are excluded from the JVP: their terms would cost time and could be NaN.
    active_tangents = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}

    def evaluate_surrogate(active_leaves: dict[int, Array]) -> T:
        return surrogate(
            value,
            *jax.tree.unflatten(structure, [active_leaves.get(*x) for x in enumerate(leaves)]),
        )

    return jax.jvp(
        evaluate_surrogate, ({i: leaves[i] for i in active_tangents},), (active_tangents,)
    )[1]


def _add_nan_dependence(value: T, *dependencies: Any) -> T:
    total = sum(jnp.sum(x) for x in jax.tree.leaves(dependencies) if jnp.result_type(x).kind == "f")
    return jax.tree.map(lambda x: x + np.nan * total, value)


def _compute_checked_jvp(
    check: Check, order: int, value: Array, args: tuple, tangents: list
) -> Array:
    """JVP rule for the derivative of order `order - 1` of the identity function."""
    context, x = args
    is_valid = order <= MAX_DERIVATIVE_ORDER and check(context, order)
    slope = jnp.full_like(x, jnp.where(is_valid, 1.0 * (order == 1), np.nan))
    return (
        attach_jvp_rule(
            functools.partial(_compute_checked_jvp, check, order + 1), slope, context, x
        )
        * tangents[-1]
    )


@dataclasses.dataclass(frozen=True)
class _FlatRule:
    """Adapts a JVP rule on pytrees to lists of leaves. `value` and `args` are tree structures."""

    rule: Callable[..., Any]
    value: Any
    args: Any

    def __call__(
        self, values: Sequence[Array], arg_leaves: Sequence[Array], tangents: list
    ) -> list[Array]:
        with use_precision():
            output_tangents = self.rule(
                self.value.unflatten(values), self.args.unflatten(arg_leaves), tangents
            )
        return jax.tree.leaves(output_tangents)

    def __repr__(self) -> str:
        return "rule"


def _apply_jvp_rule(
    primals: Sequence, input_tangents: Sequence, count: int, rule: Callable
) -> tuple:
    tangents = [
        None if isinstance(tangent, ad.Zero) else tangent for tangent in input_tangents[count:]
    ]
    output_tangents = rule(list(primals[:count]), list(primals[count:]), tangents)
    return _identity_primitive.bind(*primals, count=count, rule=rule), output_tangents


@dataclasses.dataclass(frozen=True)
class _BatchedRule:
    rule: Callable
    axes: tuple

    def __call__(self, values: list[Array], arg_leaves: list[Array], tangents: list) -> list[Array]:
        axes = list(self.axes)
        return jax.vmap(self.rule, (0, axes, axes))(values, arg_leaves, tangents)


def _apply_batching_rule(operands: Sequence, axes: Sequence, count: int, rule: Callable) -> tuple:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    values = [batching.bdim_at_front(operands[i], axes[i], size) for i in range(count)]
    rule = _BatchedRule(rule, tuple(axes[count:]))
    return _identity_primitive.bind(*values, *operands[count:], count=count, rule=rule), [0] * count


_identity_primitive = Primitive("rbjax_carry")
_identity_primitive.multiple_results = True
_identity_primitive.def_impl(lambda *operands, count, rule: operands[:count])
_identity_primitive.def_abstract_eval(lambda *operands, count, rule: operands[:count])
mlir.register_lowering(_identity_primitive, lambda _, *operands, count, rule: operands[:count])
ad.primitive_jvps[_identity_primitive] = _apply_jvp_rule
batching.primitive_batchers[_identity_primitive] = _apply_batching_rule
