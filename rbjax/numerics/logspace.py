"""Arithmetic on logarithms, in NumPy or JAX."""

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.numerics.backend import Array, get_namespace, is_tracing

# Represents log 0 in values that pass through linear maps, which would turn -inf into NaN.
LOG_ZERO = -1e30


def replace_nan_errors(errors: Array) -> Array:
    """Replace NaN in `errors` by a large number, because XLA's `max` can drop a NaN."""
    return get_namespace().where(errors == errors, errors, -LOG_ZERO)


def exp(x: Array) -> Array:
    """Return exp(x), in NumPy for a NumPy value so that its precision is kept."""
    with np.errstate(over="ignore"):
        return jnp.exp(x) if isinstance(x, jax.Array) else np.exp(x)


def logsumexp(x: Array, axis: int = -1) -> Array:
    xp = get_namespace()
    maximum = xp.maximum(x.max(axis, keepdims=True), LOG_ZERO)
    maximum = maximum if xp is np else jax.lax.stop_gradient(maximum)
    return log(xp.exp(x - maximum).sum(axis)) + maximum.squeeze(axis)


def log(x: Array) -> Array:
    """Return log(x), with a derivative of zero instead of NaN at zero."""
    if not is_tracing():
        return np.log(x)
    return jnp.where(x == 0, -np.inf, jnp.log(jnp.where(x == 0, 1.0, x)))


def segment_logsumexp(x: Array, segments: Array, segment_count: int) -> Array:
    """Return the logsumexp of the rows of `x` by sorted `segments`, or -inf for an empty one."""
    if is_tracing():
        maximum: Array = jax.ops.segment_max(x, segments, segment_count, indices_are_sorted=True)
        maximum = jax.lax.stop_gradient(jnp.maximum(maximum, LOG_ZERO))
        terms = jnp.exp(x - maximum[segments])
        return (
            log(jax.ops.segment_sum(terms, segments, segment_count, indices_are_sorted=True))
            + maximum
        )
    sums: Array = np.full((segment_count, *x.shape[1:]), -np.inf)
    starts = np.concatenate([[0], (segments[1:] != segments[:-1]).nonzero()[0] + 1])
    maximum = np.maximum(np.maximum.reduceat(x, starts), LOG_ZERO)
    sums[segments[starts]] = maximum
    sums[segments[starts]] = maximum + np.log(np.add.reduceat(np.exp(x - sums[segments]), starts))
    return sums


def restore_log_zero(x: Array) -> Array:
    """Replace values of the order of `LOG_ZERO` by -inf."""
    return get_namespace().where(x < 1e-5 * LOG_ZERO, -np.inf, x)
