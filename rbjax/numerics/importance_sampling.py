"""Batched adaptive importance sampling from Student t proposals on scrambled Sobol points.

∫ f ≈ Σ f(x) / (n·q(x)) over n points from the proposal q, whose mean and covariance are matched to
the weighted points of earlier rounds. Independent scramblings give the Monte Carlo error.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from rbjax.numerics.backend import Array, cache_arrays, get_namespace, while_loop
from rbjax.numerics.rules import REPLICATE_COUNT, Estimate, Integrand, normalize_log_terms

_MAX_PRODUCT_DIMENSION = 5  # empirical; higher dimensions use a spherical Student t
_PRODUCT_NODE_SCALE = 0.9  # empirical
# A weight above this multiple of the mean counts as error, with that factor. Both are empirical.
_USUAL_WEIGHT_RATIO, _MAX_WEIGHT_ERROR_FACTOR = 4, 1.5
_TEMPERING_FACTOR = 0.7  # empirical ratio of successive exponents of the weights
_MIN_TEMPERING_POWER = 0.01  # ends the tempering where almost all weights are zero
_MIN_PILOT_COUNT, _MAX_PILOT_COUNT = 256, 16384  # nodes in one round of adaptation; empirical


class Proposal(NamedTuple):
    """The location and scale of the proposal distribution for each batch element."""

    mean: Array
    root: Array  # [batch, dimension, dimension]; the Cholesky factor of the covariance


def _draw_sobol_uniforms(dimension: int, count: int, seed: int) -> np.ndarray:
    """Return scrambled Sobol points [replicate, point, dimension] in the open unit cube."""
    from scipy.stats import qmc  # slow to import, and not needed for two parameters

    rng = np.random.default_rng([dimension, count, seed])
    points = [qmc.Sobol(dimension, rng=rng).random(count) for _ in range(REPLICATE_COUNT)]
    return np.array(points) + 2.0**-31


def compute_log_student(squared_radii: Array, dimension: int, df: int) -> Array:
    """Return the log density of a standard Student t, const - (df + d) / 2 · log(1 + |x|² / df)."""
    power = (df + dimension) / 2
    constant = math.lgamma(power) - math.lgamma(df / 2) - dimension / 2 * math.log(df * math.pi)
    return constant - power * squared_radii.__array_namespace__().log1p(squared_radii / df)


@cache_arrays
def build_student_nodes(
    dimension: int, node_count: int, df: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return antithetic Student t nodes [node, dimension], by replicate, and their log weights.

    The weights of each replicate are scaled to integrate a standard normal density exactly.
    """
    uniforms = _draw_sobol_uniforms(dimension + 1, node_count // (2 * REPLICATE_COUNT), seed)
    # The radius is stratified by the first coordinate: |x|² / dimension has an F distribution.
    squared_radii = dimension * special.fdtri(dimension, df, uniforms[..., 0])
    directions = special.ndtri(uniforms[..., 1:])
    nodes = directions * np.sqrt(squared_radii / (directions**2).sum(-1))[..., None]
    log_weights = -compute_log_student(squared_radii, dimension, df)
    log_weights -= special.logsumexp(log_weights - squared_radii / 2, 1, keepdims=True)
    log_weights += dimension / 2 * np.log(2 * np.pi) - np.log(2 * REPLICATE_COUNT)
    return np.hstack([nodes, -nodes]).reshape(node_count, -1), np.hstack([log_weights] * 2).ravel()


@cache_arrays
def build_mixture_nodes(
    dimension: int, node_count: int, df: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return Student t nodes [node, dimension], and uniforms that select a mixture's component."""
    uniforms = _draw_sobol_uniforms(dimension + 2, node_count // REPLICATE_COUNT, seed)
    uniforms = uniforms.reshape(node_count, -1)
    scale = np.sqrt(df / special.chdtri(df, uniforms[:, 1:2]))
    return scale * special.ndtri(uniforms[:, 2:]), uniforms[:, 0]


@cache_arrays
def _build_product_student_nodes(
    dimension: int, node_count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return nodes with independent heavy-tailed coordinates, and their log weights.

    They suit a scale parameter that may be near zero.
    """
    uniform = _draw_sobol_uniforms(dimension, node_count // REPLICATE_COUNT, seed)
    uniform = uniform.reshape(node_count, dimension)
    # A Student t with 2 degrees of freedom.
    nodes = (2 * uniform - 1) / np.sqrt(2 * uniform * (1 - uniform))
    log_weights = (1.5 * np.log(2 + nodes**2) + np.log(_PRODUCT_NODE_SCALE)).sum(1)
    return _PRODUCT_NODE_SCALE * nodes, log_weights - np.log(node_count)


def estimate_from_weights(log_terms: Array) -> Estimate:
    """Return the estimate from `log_terms` [batch, node], whose nodes are ordered by replicate."""
    xp = get_namespace()
    value, weights = normalize_log_terms(log_terms)
    replicate_sums = weights.reshape(len(log_terms), REPLICATE_COUNT, -1).sum(-1)
    # A dominant weight suggests that larger weights exist in regions that were not sampled.
    excess_weight = weights.max(-1) - _USUAL_WEIGHT_RATIO / log_terms.shape[-1]
    deterministic_error = _MAX_WEIGHT_ERROR_FACTOR * xp.maximum(excess_weight, 0)
    deviations = REPLICATE_COUNT * replicate_sums - replicate_sums.sum(-1, keepdims=True)
    return Estimate(value, deterministic_error, deviations)


def _compute_effective_sample_size(weights: Array) -> Array:
    """Return Kish's 1 / Σ w² [batch, 1] of normalised `weights`, or 0 if all are zero."""
    return (weights.sum(1) / get_namespace().maximum((weights**2).sum(1), 1e-30))[:, None]


def update_proposal(
    points: Array, log_terms: Array, proposal: Proposal, prior_weight: float = 0.0
) -> Proposal:
    """Shrink `proposal` toward the weighted moments of `points` [batch, node, dimension].

    `prior_weight` is the number of pseudo-observations given to the current `proposal`.
    """
    xp, (mean, root), dimension = get_namespace(), proposal, points.shape[-1]
    # Tempering degenerate weights gives a smaller update with much less variance.
    min_sample_size = min(0.15 * log_terms.shape[-1], 2 * dimension**2 + 10)

    def is_degenerate(weights: Array) -> Array:
        return _compute_effective_sample_size(weights) < min_sample_size

    def temper_weights(state: tuple[Array, float]) -> tuple[Array, float]:
        weights, power = state
        tempered = normalize_log_terms(log_terms * power)[1]
        return xp.where(is_degenerate(weights), tempered, weights), _TEMPERING_FACTOR * power

    initial = normalize_log_terms(log_terms)[1], _TEMPERING_FACTOR
    weights, _ = while_loop(
        lambda s: is_degenerate(s[0]).any() & (s[1] > _MIN_TEMPERING_POWER), temper_weights, initial
    )
    sample_size = _compute_effective_sample_size(weights)
    offsets = points - mean[:, None]
    shift = (weights[:, None] @ offsets)[:, 0]
    offsets = offsets - shift[:, None]
    covariance = (offsets * weights[..., None]).swapaxes(1, 2) @ offsets
    sample_fraction = (sample_size / (sample_size + 2 * dimension + prior_weight))[..., None]
    blended = sample_fraction * covariance + (1 - sample_fraction) * (root @ root.swapaxes(1, 2))
    return Proposal(
        mean + sample_size / (sample_size + 1 + prior_weight / dimension / 4) * shift,
        xp.linalg.cholesky(blended),
    )


def draw_from_proposal(
    proposal: Proposal, node_count: int, seed: int, df: int | None = None
) -> tuple[Array, Array]:
    """Return points [batch, node, dimension] and their log weights -log(n·q) [batch, node].

    `df` selects a spherical Student t. By default the family depends on the dimension, and has
    heavier tails for adaptation than for the final estimate, whose `seed` is 0.
    """
    xp, dimension = get_namespace(), proposal.mean.shape[-1]
    if df is None and dimension <= _MAX_PRODUCT_DIMENSION:
        nodes, log_weights = _build_product_student_nodes(dimension, node_count, seed)
    else:
        df = df or 3 + (seed == 0) + dimension // 2
        nodes, log_weights = build_student_nodes(dimension, node_count, df, seed)
    log_volume = xp.log(xp.diagonal(proposal.root, axis1=1, axis2=2)).sum(1, keepdims=True)
    return proposal.mean[:, None] + nodes @ proposal.root.swapaxes(1, 2), log_weights + log_volume


def adapt_proposal(
    log_density: Callable[[Array], Array],
    proposal: Proposal,
    node_count: int,
    prior_weights: Sequence[float],
    df: int | None = None,
) -> Proposal:
    """Run one round of `update_proposal` on new points for each of `prior_weights`."""
    for seed, prior_weight in enumerate(prior_weights, 1):
        points, log_weights = draw_from_proposal(proposal, node_count, seed, df)
        log_terms = log_density(points) + log_weights
        proposal = update_proposal(points, log_terms, proposal, prior_weight)
    return proposal


def clip_pilot_count(node_count: int) -> int:
    return min(max(node_count, _MIN_PILOT_COUNT), _MAX_PILOT_COUNT)


def build_standard_proposal(count: int, dimension: int) -> Proposal:
    mean = get_namespace().zeros((count, dimension))
    return Proposal(mean, np.eye(dimension) + mean[..., None])


def fit_proposal(integrand: Integrand, batch_indices: Array, dimension: int) -> Proposal:
    """Fit a proposal to each integrand, in five free rounds and three that average out noise."""
    node_count = min(1 << (12 * dimension**2).bit_length(), 2 * _MAX_PILOT_COUNT)
    proposal = build_standard_proposal(len(batch_indices), dimension)
    log_density = functools.partial(integrand, batch_indices)
    return adapt_proposal(log_density, proposal, node_count, [0] * 5 + [dimension**2] * 3)


def integrate_importance_sampling(
    integrand: Integrand,
    batch_indices: Array,
    proposal: Proposal,
    node_count: int,
    is_prefitted: bool,
) -> Estimate:
    """Estimate the log integrals, after adapting `proposal` to each integrand on pilot samples.

    If `is_prefitted`, the adaptation is shorter and gives more weight to `proposal`.
    """
    log_density = functools.partial(integrand, batch_indices)
    if is_prefitted:
        pilot_count, prior_weights = node_count // 8, [8 * proposal.mean.shape[-1] ** 2] * 2
    else:
        pilot_count = node_count // 4
        prior_weights = [0] * (2 + (node_count > 1024) + (node_count > 4096))
    proposal = adapt_proposal(log_density, proposal, clip_pilot_count(pilot_count), prior_weights)
    points, log_weights = draw_from_proposal(proposal, node_count, 0)
    return estimate_from_weights(log_density(points) + log_weights)
