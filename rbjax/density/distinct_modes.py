"""Selection of the distinct modes among the results of Newton's method."""

import jax
import numpy as np

from rbjax.density.laplace import LaplaceApproximation
from rbjax.density.level_sets import evaluate_log_density
from rbjax.model.problem import LogDensity
from rbjax.numerics.backend import (
    Array,
    any_across_batch,
    cond,
    get_epsilon,
    get_namespace,
    may_hold,
)
from rbjax.numerics.batching import resolve_size, take_rows
from rbjax.numerics.logspace import LOG_ZERO

MAX_MODES = 128
_LOG_MASS_CUTOFF = 30.0  # a mode this far below the largest log mass is dropped
# Empirical distances in standard deviations: of a duplicate in the metric of the higher mode, and
# of a distinct mode in its own.
_DUPLICATE_DISTANCE, _DISTINCT_DISTANCE = 0.5, 4.0
# In one dimension, panels resolve a mode whose scale is this fraction of its distance from an edge.
_RESOLVED_SCALE = 0.03
_FALLBACK_PENALTY = 1e20  # ranks a diverged run below every mode
_MAX_DROPPED_MASS = 1e-6  # fraction of the mass that modes beyond the capacity may hold
_MIN_DIP = 0.01  # empirical decrease in log density that separates two modes
_CONNECTION_CAPACITY = 4  # the highest candidates that a traced call tests for a dip


def select_distinct_modes(
    density: LogDensity,
    candidates: LaplaceApproximation,
    starts: Array,
    default_scale: Array,
    capacity: int | None,
) -> tuple[LaplaceApproximation, Array, Array, Array]:
    """Keep each distinct mode of non-negligible mass. Return the fields of `ModeSearchResult`."""
    xp, indices = get_namespace(), np.arange(len(starts))
    # In the neck of a funnel, a conditional standard deviation falls below rounding error.
    inverse_scale = (candidates.inverse**2).sum(1) ** 0.5
    is_degenerate = (inverse_scale * (30 * get_epsilon() * abs(candidates.x) + 1e-30) > 1).any(1)
    has_diverged = (is_degenerate | ~candidates.converged) & (candidates.value > -np.inf)
    if may_hold(is_unbounded := has_diverged.any()):
        # A diverged run is replaced by its start and `default_scale`, in case all runs diverge.
        axes = np.eye(len(default_scale))[:, list(density.continuous)]
        factor, inverse = default_scale[:, None] * axes, axes.T / default_scale
        fallback = LaplaceApproximation(starts, -_FALLBACK_PENALTY, factor, inverse, 0.0, False)
        candidates = jax.tree.map(
            lambda new, old: xp.where(has_diverged.reshape(-1, *[1] * (old.ndim - 1)), new, old),
            fallback,
            candidates,
        )
    value, best = candidates.value, candidates.value.argmax()
    is_mode = value > -_FALLBACK_PENALTY
    if capacity is None:
        offsets = (candidates.x - candidates.x[best]) @ candidates.inverse[best].T
        if not ((offsets**2).sum(1) > _DUPLICATE_DISTANCE**2).any(where=is_mode):
            modes = LaplaceApproximation(*(field[best : best + 1] for field in candidates))
            return modes, np.True_, is_unbounded, np.False_
    is_higher = (value[:, None] > value) | (
        (value[:, None] == value) & (indices[:, None] < indices)
    )
    log_masses = xp.where(is_mode, candidates.log_mass, -np.inf)
    is_duplicate = find_duplicate_modes(candidates, _DUPLICATE_DISTANCE, is_higher)
    is_distinct = (log_masses > -np.inf) & ~is_duplicate
    log_fractions = log_masses - log_masses.max()
    is_major = is_distinct & (log_fractions > -_LOG_MASS_CUTOFF)
    is_kept = cond(
        any_across_batch(is_major.sum() > 1),
        lambda: is_major & ~_is_connected_to_higher_mode(density, candidates, is_major),
        lambda: is_major,
    )
    is_kept |= indices == best
    scores = xp.where(is_kept, xp.fmax(log_masses, LOG_ZERO), -np.inf)
    order = xp.argsort(-scores, stable=True)[: capacity or min(is_kept.sum(), MAX_MODES)]
    is_active = is_kept[order]
    modes = take_rows(candidates, xp.where(is_active, order, order[0]))
    modes = modes._replace(value=xp.where(is_active, modes.value, -np.inf))
    is_dropped = (indices[:, None] != order).all(1)
    is_minor = is_distinct & is_dropped & (is_kept | ~is_major)
    if len(default_scale) == 1:
        distance = abs(candidates.x - modes.x.T).min(1)
        is_dropped &= candidates.scale[:, 0] < _RESOLVED_SCALE * distance
    masses = xp.where(is_kept, xp.exp(log_fractions), 0.0)
    has_overflowed = (masses * (is_dropped - _MAX_DROPPED_MASS)).sum() > 0
    return modes, ~has_overflowed, is_unbounded, is_minor.any()


def find_duplicate_modes(
    modes: LaplaceApproximation, radius: float, precedes: Array | None = None
) -> Array:
    """Return whether each mode is within `radius` of a preceding one, in the latter's metric.

    `precedes` [mode, mode] is the order of the modes, by default that of their indices.
    """
    indices = np.arange(modes.value.shape[-1])
    offsets = modes.x[..., None, :, :] - modes.x[..., :, None, :]
    squared_distance = ((offsets @ modes.inverse.swapaxes(-1, -2)) ** 2).sum(-1)
    is_near = (squared_distance < radius**2) & (modes.value > -np.inf)[..., None]
    # A narrow mode near the centre of a wide one is distinct if it is far in its own metric.
    is_near &= squared_distance.swapaxes(-1, -2) < _DISTINCT_DISTANCE**2
    return (is_near & (indices[:, None] < indices if precedes is None else precedes)).any(-2)


def _is_connected_to_higher_mode(
    density: LogDensity, candidates: LaplaceApproximation, is_tested: Array
) -> Array:
    """Return whether the density stays above each candidate's on the segment to a higher one.

    Such a candidate is not a mode: Newton's method stopped early, as at a nondifferentiable point.
    """
    xp = get_namespace()
    order = xp.argsort(-xp.where(is_tested, candidates.value, -np.inf), stable=True)
    rows = order[: resolve_size(is_tested.sum(), _CONNECTION_CAPACITY)][: 2 * MAX_MODES]
    x, values = candidates.x[rows], candidates.value[rows]
    fractions = np.array([0.1, 0.3, 0.5, 0.8])[:, None]
    segment_points = x[:, None, None] + fractions * (x[:8, None] - x[:, None, None])
    has_no_dip = evaluate_log_density(density, segment_points) >= values[:, None, None] - _MIN_DIP
    is_connected = (has_no_dip.all(-1) & np.tri(len(x), len(x[:8]), -1, bool)).any(1)
    return ((np.arange(len(is_tested))[:, None] == rows) & is_connected).any(1)
