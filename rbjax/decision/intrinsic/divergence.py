"""Kullback-Leibler divergences between NumPyro distributions."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import xlogy

from rbjax.errors import InputError
from rbjax.numerics.backend import Array

_BINOMIAL_TYPES = dist.BernoulliProbs, dist.BernoulliLogits, dist.BinomialProbs, dist.BinomialLogits


def compute_kl_divergence(p: Any, q: Any) -> Array:
    """Return KL(p ‖ q), summed over independent observations."""
    if not isinstance(p, dist.Distribution):
        raise InputError(f"law must return a NumPyro distribution, not {type(p).__name__}.")
    if isinstance(p, dist.Independent):
        return compute_kl_divergence(p.base_dist, q.base_dist)
    if isinstance(p, dist.ExpandedDistribution):
        copy_count = math.prod(p.batch_shape) // math.prod(p.base_dist.batch_shape)
        return copy_count * compute_kl_divergence(p.base_dist, q.base_dist)
    return jnp.sum(_compute_elementwise_kl(p, q))


def _compute_elementwise_kl(p: Any, q: Any) -> Array:
    # NumPyro has no rule for the first four.
    if isinstance(p, _BINOMIAL_TYPES):
        log_p, log_q = _get_log_probabilities(p), _get_log_probabilities(q)
        terms = [*map(_compute_relative_entropy, log_p, log_q)]
        return getattr(p, "total_count", 1) * (terms[0] + terms[1])
    if isinstance(p, dist.CategoricalLogits):
        return _compute_relative_entropy(jax.nn.log_softmax(p.logits), jax.nn.log_softmax(q.logits))
    if isinstance(p, dist.Poisson):
        return xlogy(p.rate, p.rate) - xlogy(p.rate, q.rate) + q.rate - p.rate
    if isinstance(p, dist.Exponential):
        return q.rate / p.rate - 1 - jnp.log(q.rate / p.rate)
    try:
        return dist.kl_divergence(p, q)
    except NotImplementedError:
        raise InputError(
            f"NumPyro has no KL divergence for {type(p).__name__}. Pass kl= in place of law."
        ) from None


def _get_log_probabilities(distribution: Any) -> tuple[Array, Array]:
    if isinstance(distribution, dist.BernoulliLogits | dist.BinomialLogits):
        return jax.nn.log_sigmoid(distribution.logits), jax.nn.log_sigmoid(-distribution.logits)
    return jnp.log(distribution.probs), jnp.log1p(-distribution.probs)


def _compute_relative_entropy(log_p: Array, log_q: Array) -> Array:
    return jnp.where(log_p == -jnp.inf, 0.0, jnp.exp(log_p) * (log_p - log_q))
