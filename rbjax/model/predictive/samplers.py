"""Draws from NumPyro distributions, with all random bits from `jax.random`.

A family uses NumPyro's sampler unless that is inexact, unavailable, or many times slower than the
analysis of the data. JAX and NumPyro lose the acceptance tests of their gamma, Poisson and binomial
samplers to cancellation at large parameters, and the Poisson one is always computed in float32.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy import special

from rbjax.numerics.backend import (
    Array,
    any_across_batch,
    get_epsilon,
    get_float_dtype,
    get_int_dtype,
    select_lazily,
)

Shape = tuple[int, ...]

# Inversion starts from the mass at 0, which is at least 4**-mean and must not underflow in float32.
_MAX_INVERSION_MEAN = 50
_INVERSION_UNROLL = 8
_MAX_ATTEMPTS = 64  # each is accepted with probability above 0.7, so this only stops invalid input
_STIRLING_SERIES_START = 16
_INVALID_COUNT = -1  # outside every count's support, so that the replicate fails
_BISECTION_STEPS = 56
_MAX_ASINH = 40.0  # of a standardised draw, whose square must be finite in float32


def sample_distribution(fn: Any, key: Array, shape: Shape) -> Array:
    """Return independent draws of the full `shape`, to which `fn.shape()` broadcasts."""

    def broadcast(parameter: Array) -> Array:
        return jnp.broadcast_to(parameter, shape).astype(get_float_dtype())

    def has_sampler_of(*families: type) -> bool:
        """Return a subclass that overrides `sample` keeps its own."""
        return any(type(fn).sample is family.sample for family in families)  # type: ignore[attr-defined]

    limits = jnp.finfo(get_float_dtype())
    if has_sampler_of(dist.Gamma):
        draws = jnp.exp(_sample_log_gamma(key, broadcast(fn.concentration)) - jnp.log(fn.rate))
        return jnp.maximum(draws, limits.tiny)
    if has_sampler_of(dist.Beta):
        concentrations = jnp.stack([broadcast(fn.concentration1), broadcast(fn.concentration0)])
        draws = jax.nn.sigmoid(jnp.subtract(*_sample_log_gamma(key, concentrations)))
        return jnp.clip(draws, limits.tiny, 1 - limits.epsneg)
    if has_sampler_of(dist.Dirichlet):
        draws = jax.nn.softmax(_sample_log_gamma(key, broadcast(fn.concentration)))
        return jnp.clip(draws, limits.tiny, 1 - limits.epsneg)
    if has_sampler_of(dist.StudentT):
        return fn.loc + fn.scale * _sample_student_t(key, broadcast(fn.df))
    if has_sampler_of(dist.Poisson):
        return _sample_poisson(key, broadcast(fn.rate))
    if has_sampler_of(dist.BinomialProbs, dist.BinomialLogits):
        return _sample_binomial(key, jnp.broadcast_to(fn.total_count, shape), broadcast(fn.probs))
    if has_sampler_of(dist.GammaPoisson):
        rate_key, key = jax.random.split(key)
        return _sample_poisson(key, sample_distribution(fn._gamma, rate_key, shape))
    if has_sampler_of(dist.BetaBinomial):
        probability_key, key = jax.random.split(key)
        probability = sample_distribution(fn._beta, probability_key, shape)
        return _sample_binomial(key, jnp.broadcast_to(fn.total_count, shape), probability)
    if has_sampler_of(dist.discrete.ZeroInflatedProbs):
        gate_key, key = jax.random.split(key)
        is_zero = jax.random.bernoulli(gate_key, broadcast(fn.gate))
        return jnp.where(is_zero, 0, sample_distribution(fn.base_dist, key, shape))
    if has_sampler_of(dist.ExpandedDistribution):
        return sample_distribution(fn.base_dist, key, shape)
    if (
        has_sampler_of(dist.TransformedDistribution)
        and not fn.event_shape + fn.base_dist.event_shape
    ):
        transform = dist.transforms.ComposeTransform(fn.transforms)
        return transform(sample_distribution(fn.base_dist, key, shape))
    if has_sampler_of(*_TRUNCATED) and isinstance(fn.base_dist, dist.StudentT):
        return _sample_truncated_student_t(key, fn, shape)
    draws = fn.expand(shape[: len(shape) - fn.event_dim]).sample(key)
    if has_sampler_of(dist.LeftCensoredDistribution, dist.RightCensoredDistribution):
        # NumPyro draws an uncensored value. The model does not say how a censored one arises.
        return jnp.where(fn.censored, np.nan, draws)
    return draws


_TRUNCATED = (
    dist.LeftTruncatedDistribution,
    dist.RightTruncatedDistribution,
    dist.TwoSidedTruncatedDistribution,
)


def _sample_uniform(key: Array, shape: Shape) -> Array:
    """Return draws in the open interval (0, 1): the midpoints of the generator's cells."""
    return jax.random.uniform(key, shape) + get_epsilon() / 2


def _sample_by_rejection(
    key: Array, shape: Shape, propose: Callable[[Array], tuple[Array, Array]]
) -> Array:
    """Return each element's first accepted proposal, or NaN.

    `propose(key)` gives proposals, and whether each is accepted. A batch loops until all of its
    elements are accepted, and an element's draw does not depend on the others.
    """

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        draws, count = state
        proposals, is_accepted = propose(jax.random.fold_in(key, count))
        return jnp.where(jnp.isnan(draws) & is_accepted, proposals, draws), count + 1

    def is_unfinished(state: tuple[Array, Array]) -> Array:
        return any_across_batch(jnp.isnan(state[0])) & (state[1] < _MAX_ATTEMPTS)

    initial: tuple[Array, Array] = jnp.full(shape, np.nan, get_float_dtype()), jnp.uint32(1)
    return jax.lax.while_loop(is_unfinished, attempt, initial)[0]


def _sample_log_gamma(key: Array, concentration: Array) -> Array:
    """Return the logs of Gamma(a) draws, as Gamma(a + 1) U^(1/a) by Marsaglia and Tsang (2000)."""
    shape, d = concentration.shape, concentration + 2 / 3

    def propose(key: Array) -> tuple[Array, Array]:
        u, v = _sample_uniform(key, (2, *shape))
        t = special.erfinv(2 * u - 1) * jnp.sqrt(2 / (9 * d))
        # This is z²/2 + d (1 - w + log w) for w = (1 + t)³, without its terms of order d.
        log_acceptance = 3 * d * (jnp.log1p(t) - t + t * t / 2 - t**3 / 3)
        return 3 * jnp.log1p(t), jnp.log(v) < log_acceptance

    log_boost = jnp.log(_sample_uniform(jax.random.fold_in(key, 0), shape)) / concentration
    return jnp.log(d) + _sample_by_rejection(key, shape, propose) + log_boost


def _sample_student_t(key: Array, df: Array) -> Array:
    """Bailey's (1994) polar method, in the form that needs no rejection loop."""
    u, v = _sample_uniform(key, (2, *df.shape))
    return jnp.sqrt(df * jnp.expm1(-2 / df * jnp.log(u))) * jnp.cos(np.pi * v)


def _sample_truncated_student_t(key: Array, fn: Any, shape: Shape) -> Array:
    """Invert the distribution function by bisection. NumPyro needs TensorFlow Probability here."""
    base = fn.base_dist
    bounds = getattr(fn, "low", -np.inf), getattr(fn, "high", np.inf)
    low, high = (jnp.broadcast_to((bound - base.loc) / base.scale, shape) for bound in bounds)
    # The distribution function is accurate in the lower tail, so an upper tail is reflected.
    sign = jnp.where(low > 0, -1, 1)
    ends = jnp.where(low > 0, jnp.stack([-high, -low]), jnp.stack([low, high]))
    ends = jnp.clip(jnp.arcsinh(ends), -_MAX_ASINH, _MAX_ASINH)

    def compute_cdf(s: Array) -> Array:
        tail = special.betainc(base.df / 2, 0.5, base.df / (base.df + jnp.sinh(s) ** 2)) / 2
        return jnp.where(s < 0, tail, 1 - tail)

    first, last = compute_cdf(ends)
    target = first + (last - first) * _sample_uniform(key, shape)

    def bisect(_: Array, ends: Array) -> Array:
        middle = ends.mean(0)
        is_below = compute_cdf(middle) < target
        return jnp.where(is_below, jnp.stack([middle, ends[1]]), jnp.stack([ends[0], middle]))

    draws = sign * jnp.sinh(jax.lax.fori_loop(0, _BISECTION_STEPS, bisect, ends).mean(0))
    return jnp.clip(base.loc + base.scale * draws, *bounds)


def _sample_poisson(key: Array, rate: Array) -> Array:
    return _sample_count(key, rate, 0.0, -rate, lambda *_: 0.0)


def _sample_binomial(key: Array, total_count: Array, probability: Array) -> Array:
    n, p = total_count.astype(get_float_dtype()), jnp.minimum(probability, 1 - probability)

    def compute_failure_log_mass(center: Array, offset: Array, excess: Array) -> Array:
        return _compute_poisson_log_mass(n - center - offset, n * (1 - p), -excess)

    counts = _sample_count(key, n * p, p, n * jnp.log1p(-p), compute_failure_log_mass)
    is_reflected = (probability > 0.5) & (counts != _INVALID_COUNT)
    return jnp.where(is_reflected, total_count.astype(get_int_dtype()) - counts, counts)


def _sample_count(
    key: Array,
    mean: Array,
    p: Array | float,
    log_mass_at_zero: Array,
    other_log_mass: Callable[..., Array | float],
) -> Array:
    """Draw binomial counts with probability `p` ≤ 1/2, or Poisson counts as the limit `p` = 0.

    The binomial mass is proportional to the product of Poisson masses of the successes and the
    failures. `other_log_mass(center, offset, count - mean)` is the log of the second factor, at
    the count `center + offset`.
    """
    is_valid = (mean >= 0) & (mean < 0.99 * np.iinfo(get_int_dtype()).max)
    is_large = is_valid & (mean > _MAX_INVERSION_MEAN)
    mass_at_zero = jnp.where(is_valid & ~is_large, jnp.exp(log_mass_at_zero), 0)
    counts = _sample_count_by_inversion(jax.random.fold_in(key, 0), mean, p, mass_at_zero)
    counts = select_lazily(
        is_large, lambda: _sample_large_count(key, mean, p, other_log_mass), counts
    )
    return jnp.where(is_valid, counts, _INVALID_COUNT)


def _sample_count_by_inversion(
    key: Array, mean: Array, p: Array | float, mass_at_zero: Array
) -> Array:
    """Sequential search, with the recurrence f(k + 1) = f(k) (mean - p k) / ((1 - p) (k + 1))."""
    intercept, slope = mean / (1 - p), p / (1 - p)

    def is_searching(k: Array, mass: Array, remainder: Array) -> Array:
        # Rounding can leave a remainder that the rest of the upper tail cannot fill.
        return (remainder > 0) & (mass > jnp.where(k > mean, get_epsilon() / 8, 0))

    def search(state: tuple) -> tuple:
        k, mass, remainder, counts = state
        for _ in range(_INVERSION_UNROLL):
            remainder, mass = remainder - mass, mass * (intercept - slope * k) * (1 / (k + 1))
            # At k = n the recurrence gives 0 only to rounding.
            k, mass = k + 1, jnp.where(p * (k + 0.5) > mean, 0, mass)
            counts += is_searching(k, mass, remainder)
        return k, mass, remainder, counts

    zero, uniforms = jnp.zeros((), get_float_dtype()), _sample_uniform(key, mean.shape)
    initial = zero, mass_at_zero, uniforms, jnp.zeros_like(mean)
    state = jax.lax.while_loop(
        lambda state: any_across_batch(is_searching(*state[:3])), search, initial
    )
    return state[3].astype(get_int_dtype())


def _sample_large_count(
    key: Array, mean: Array, p: Array | float, other_log_mass: Callable[..., Array | float]
) -> Array:
    """Hörmann's (1993) transformed rejection, BTRS, for elements with a large `mean`.

    It draws the offset from floor(mean), which float32 resolves even where the count is too large.
    """
    center, sd = jnp.floor(mean), jnp.sqrt(mean * (1 - p))
    fraction, b = mean - center, 1.15 + 2.53 * sd
    a, alpha = -0.0873 + 0.0248 * b + 0.01 * p, (2.83 + 5.1 / b) * sd

    def compute_log_mass(offset: Array) -> Array:
        excess = offset - fraction
        success_log_mass = _compute_poisson_log_mass(center + offset, mean, excess)
        return success_log_mass + other_log_mass(center, offset, excess)

    log_mass_at_mode = compute_log_mass(jnp.floor(fraction + p))
    is_unused = ~((mean > _MAX_INVERSION_MEAN) & jnp.isfinite(mean))

    def propose(key: Array) -> tuple[Array, Array]:
        u, v = _sample_uniform(key, (2, *mean.shape))
        distance = 0.5 - abs(u - 0.5)
        offset = jnp.floor((2 * a / distance + b) * (u - 0.5) + fraction + 0.5)
        log_threshold = jnp.log(v * alpha / (a / distance**2 + b))
        is_accepted = log_threshold <= compute_log_mass(offset) - log_mass_at_mode
        return jnp.where(is_unused, 0, offset), is_accepted | is_unused

    offsets = _sample_by_rejection(key, mean.shape, propose)
    return center.astype(get_int_dtype()) + offsets.astype(get_int_dtype())


def _compute_poisson_log_mass(count: Array, mean: Array, excess: Array) -> Array:
    """Loader's (2000) saddle-point form, accurate for large counts. `excess` is `count - mean`."""
    deviance = count * jnp.log1p(excess / mean) - excess
    stirling_error = (1 / 12 - (1 / 360 - 1 / (1260 * count**2)) / count**2) / count
    large = -deviance - stirling_error - jnp.log(2 * np.pi * count) / 2
    log_factorials = np.cumsum(np.log(np.arange(_STIRLING_SERIES_START).clip(1)))
    index = jnp.clip(count, 0, _STIRLING_SERIES_START - 1).astype(np.int32)
    small = count * jnp.log(mean) - mean - jnp.asarray(log_factorials, get_float_dtype())[index]
    return jnp.where(count < 0, -np.inf, jnp.where(count < _STIRLING_SERIES_START, small, large))
