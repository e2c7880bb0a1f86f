"""Local maxima of a function along coordinate axes, as starting points for a search."""

from collections.abc import Sequence

import jax
import numpy as np

from rbjax.numerics.backend import Array, ArrayLike, get_namespace, is_tracing


def move_along_axes(origin: Array, axes: Array, positions: Array) -> Array:
    """Return `origin` [..., size] with the coordinates `axes` [...] set to `positions` [...]."""
    is_axis = np.arange(origin.shape[-1]) == axes[..., None]
    return get_namespace().where(is_axis, positions[..., None], origin)


def merge_positions(grids: Sequence[Array], centre: Array) -> Array:
    """Concatenate and sort `grids` [..., point], with `centre` for any non-finite position."""
    xp = get_namespace()
    shape = centre.shape[:-1]
    positions = xp.concatenate([xp.broadcast_to(g, (*shape, g.shape[-1])) for g in grids], -1)
    return xp.sort(xp.where(xp.isfinite(positions), positions, centre), -1)


def find_local_maxima(positions: Array, values: Array, min_rise: ArrayLike) -> Array:
    """Return a mask of the interior local maxima of `values` [line, point] at sorted `positions`.

    A maximum exceeds one neighbour by `min_rise`. Of equal positions, only the first can be one.
    """
    xp, count = get_namespace(), positions.shape[1]
    is_last = xp.diff(positions, axis=1, append=np.inf) > 0
    successors = xp.where(is_last, np.arange(1, count + 1), count)
    successors = xp.minimum.accumulate(successors[:, ::-1], axis=1)[:, ::-1]
    padded = xp.pad(values, [(0, 0), (1, 1)], constant_values=np.inf)
    left, right = padded[:, :-2], xp.take_along_axis(padded, successors + 1, 1)
    return (values > left) & (values >= right) & (values - xp.minimum(left, right) > min_rise)


def select_highest_points(
    origin: Array, axes: np.ndarray, positions: Array, scores: Array, capacity: int
) -> Array:
    """Return the points [start, size] whose `scores` [axis, point] are above -inf, highest first.

    A traced call returns a fixed number, at most `capacity`, with `origin` as padding.
    """
    xp, scores = get_namespace(), scores.ravel()
    indices: Array
    if is_tracing():
        indices = jax.lax.top_k(scores, min(capacity, len(scores)))[1]
    else:
        (indices,) = (scores > -np.inf).nonzero()
        indices = indices[np.argsort(-scores[indices])]
    selected_axes = xp.asarray(axes)[indices // positions.shape[1]]
    points = move_along_axes(origin, selected_axes, positions.ravel()[indices])
    return xp.where(scores[indices, None] > -np.inf, points, origin)
