"""Maps between supports and unconstrained coordinates.

Intervals and the simplex have their own maps because NumPyro's clip their results. A clipped
probability would give its logit a false bound near 36.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints

from rbjax.errors import InputError
from rbjax.numerics.backend import Array, cond, get_namespace, pytree_dataclass

Bound = Array | float | None

_INTERVAL_CONSTRAINTS = (
    constraints.greater_than,
    constraints.less_than,
    constraints.interval,
    constraints.integer_greater_than,
    constraints.integer_interval,
)


@pytree_dataclass
class Range:
    """An interval, and an increasing map of it onto the line: identity, log or logit."""

    lower: Array
    upper: Array

    @property
    def unbounded(self) -> Array:
        return (self.lower == -np.inf) & (self.upper == np.inf)

    def _get_distances(self, value: Array) -> tuple[Array, Array]:
        xp = get_namespace()
        below = xp.where(self.lower > -np.inf, value - self.lower, 1.0)
        return below, xp.where(self.upper < np.inf, self.upper - value, 1.0)

    def unconstrain(self, value: Array) -> Array:
        def map_bounded() -> Array:
            xp = get_namespace()
            below, above = self._get_distances(value)
            return xp.log(xp.maximum(below, 0) / xp.maximum(above, 0))

        return cond(self.unbounded, lambda: value, map_bounded)

    def constrain(self, y: Array) -> Array:
        def map_bounded() -> Array:
            xp = get_namespace()
            lower, upper = self.lower, self.upper
            is_bounded = upper - lower < np.inf
            distance = xp.where(is_bounded, upper - lower, 1.0) / (1 + xp.exp(abs(y)))
            between = xp.where(y < 0, lower + distance, upper - distance)
            one_sided = xp.where(upper < np.inf, upper - xp.exp(-y), lower + xp.exp(y))
            return xp.where(is_bounded, between, one_sided)

        return cond(self.unbounded, lambda: y, map_bounded)

    def log_slope(self, y: Array) -> Array:
        """Return the log of the derivative of `constrain`."""
        xp = get_namespace()
        width = self.upper - self.lower
        between = xp.log(width) - xp.abs(y) - 2 * xp.log1p(xp.exp(-xp.abs(y)))
        sign = 1.0 * (self.lower > -np.inf) - 1.0 * (self.upper < np.inf)
        return xp.where(width < np.inf, between, sign * y)


def get_base_constraint(support: Any) -> Any:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def get_bounds(support: Any) -> tuple[Bound, Bound] | None:
    """Return the bounds, None where infinite, of a support that is an interval for each element."""
    base = get_base_constraint(support)
    if base == constraints.boolean:
        return 0, 1
    if base is constraints.real or isinstance(base, _INTERVAL_CONSTRAINTS):
        bounds = getattr(base, "lower_bound", None), getattr(base, "upper_bound", None)
        lower, upper = (None if _is_infinite(bound) else bound for bound in bounds)
        return lower, upper
    return None


def _is_infinite(bound: Any) -> bool:
    return bound is None or (not isinstance(bound, jax.core.Tracer) and bool(np.isinf(bound).all()))


def get_unconstrained_shape(name: str, support: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of the unconstrained coordinates of a value of shape `shape`."""
    if get_bounds(support) is not None:
        return shape
    try:
        return tuple(biject_to(support).inverse_shape(shape))
    except NotImplementedError:
        raise InputError(f"'{name}' has the support {support}, which is not handled.") from None


def constrain(support: Any, u: Array) -> tuple[Array, Array | float]:
    """Return the value at the unconstrained coordinates `u`, and the log Jacobian of that map."""
    if get_base_constraint(support) is constraints.simplex:
        logs = jax.nn.log_softmax(jnp.concatenate([u, jnp.zeros((*u.shape[:-1], 1))], -1))
        return jnp.exp(logs), logs.sum()
    if (bounds := get_bounds(support)) is None:
        transform = biject_to(support)
        value = transform(u)
        return value, jnp.sum(transform.log_abs_det_jacobian(u, value))
    lower, upper = bounds
    if lower is None:
        return (u, 0.0) if upper is None else (upper - jnp.exp(-u), -u.sum())
    if upper is None:
        return lower + jnp.exp(u), u.sum()
    # A traced bound can be infinite at run time, as in a normal truncated on one side.
    is_traced = any(isinstance(bound, jax.core.Tracer) for bound in bounds)
    return (_constrain_traced if is_traced else _constrain_between)(lower, upper, u)


def _constrain_between(lower: Array | float, upper: Array | float, u: Array) -> tuple[Array, Array]:
    fraction, width = jax.nn.sigmoid(u), upper - lower
    return lower + width * fraction, jnp.sum(
        jnp.log(width) + jnp.log(fraction * jax.nn.sigmoid(-u))
    )


def _constrain_traced(lower: Array | float, upper: Array | float, u: Array) -> tuple[Array, Array]:
    has_lower, has_upper = jnp.isfinite(lower), jnp.isfinite(upper)
    start = jnp.where(has_lower, lower, jnp.where(has_upper, upper, 0.0))
    is_bounded = has_lower & has_upper
    sign = jnp.where(has_lower & ~has_upper, 1.0, jnp.where(has_upper & ~has_lower, -1.0, 0.0))
    fraction, width = jax.nn.sigmoid(u), jnp.where(is_bounded, upper - start, 1.0)
    value = start + jnp.where(
        is_bounded, width * fraction, jnp.where(has_lower | has_upper, sign * jnp.exp(sign * u), u)
    )
    slope = jnp.where(is_bounded, width * fraction * jax.nn.sigmoid(-u), 1.0)
    return value, jnp.sum(jnp.log(slope) + sign * u)


def unconstrain(support: Any, value: Array) -> Array:
    bounds = get_bounds(support)
    if bounds is not None:
        lower, upper = bounds
        if lower is None and upper is None:
            return value
        return jnp.log(
            (1 if lower is None else value - lower) / (1 if upper is None else upper - value)
        )
    if get_base_constraint(support) is constraints.simplex:
        return jnp.log(value[..., :-1] / value[..., -1:])
    return biject_to(support).inv(value)
