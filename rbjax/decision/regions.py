"""Lowest posterior loss regions."""

from typing import Any

import jax
import numpy as np

from rbjax.belief.belief import as_content
from rbjax.belief.cells import Cells
from rbjax.belief.region import mask_invalid
from rbjax.belief.superlevel_sets import MAX_TRACED_INTERVALS, find_level_of_masses
from rbjax.decision.loss import (
    Loss,
    as_values,
    find_best_index,
    find_containing_cells,
    is_active,
    map_in_chunks,
)
from rbjax.decision.rules import cast_to_working_precision, cells_query
from rbjax.numerics.autodiff import invalidate_derivative
from rbjax.numerics.backend import (
    Array,
    ArrayInput,
    ArrayLike,
    get_namespace,
    is_tracing,
    pytree_dataclass,
    use_precision,
)
from rbjax.numerics.batching import find_indices
from rbjax.report import text


@pytree_dataclass
class LossRegion:
    """The cells whose points have the least posterior risk.

    Attributes:
        members: Whether each cell is in it.
        level: The greatest posterior risk among them.
        intervals: [interval, 2], padded with NaN under a transform. None for a vector ψ.
        posterior_content: Its posterior probability: γ, or more, since cells are not split.
        prior_content: Its prior probability.
        cells: The partition.
    """

    members: Array
    level: Array
    intervals: Array | None
    posterior_content: Array
    prior_content: Array
    cells: Cells

    def contains(self, value: ArrayInput) -> Array:
        if self.members.ndim > 1:
            return jax.vmap(lambda region: region.contains(value))(self)
        with use_precision():
            members, cells = cast_to_working_precision((self.members, self.cells))
            values, shape = as_values(value, cells, "The value")
            is_inside = map_in_chunks(
                lambda v: get_namespace().any(find_containing_cells(cells, v) & members, 1),
                values,
                len(members),
            )
            return is_inside.reshape(shape)[()]

    def __contains__(self, value: ArrayInput) -> bool:
        return bool(self.contains(value))

    def __str__(self) -> str:
        if isinstance(self.members, jax.core.Tracer) or self.members.ndim > 1:
            return repr(self)
        contents = self.posterior_content, self.prior_content
        if self.intervals is None:
            return f"{self.members.sum()} cells  {text.format_contents(*contents)}"
        return text.format_region(np.asarray(self.intervals), *contents, self.cells.atoms)


@cells_query
def loss_region(cells: Any, loss: Loss, gamma: ArrayLike = 0.95) -> LossRegion:
    """Return the actions of least posterior risk that together have posterior probability γ.

    Tied cells enter together. A tail that cannot be an action enters last.

    Args:
        cells: `belief.cells(width)`, or a discrete belief.
        loss: Any loss. That of `rb.PriorLoss()` gives the credible region of the cells, and the 0-1
            loss their hpd region.
    """
    xp, active_mask = get_namespace(), is_active(cells.points)
    gamma, is_valid = as_content(gamma)
    scores = loss.merits(cells)
    is_valid &= ~(active_mask & xp.isnan(scores)).any()
    best_index, _ = find_best_index(scores, cells.candidate, loss.slack)
    is_valid &= loss.covers_tails(
        cells, cells.points[best_index], loss.risk_of(cells, scores, best_index)[0]
    )
    candidate_scores = xp.where(cells.candidate, scores, -np.inf)
    threshold = find_level_of_masses(candidate_scores, cells.log_posterior, gamma)
    members = active_mask & (candidate_scores >= threshold - loss.slack(threshold))
    level, _ = loss.risk_of(cells, scores, xp.where(members, scores, np.inf).argmin())
    posterior, prior = (
        xp.minimum(xp.where(members, xp.exp(masses), 0.0).sum(), 1.0)
        for masses in (cells.log_posterior, cells.log_prior)
    )
    intervals = None
    if cells.points.ndim == 1:
        intervals = invalidate_derivative(_find_member_intervals(cells, members), scores)
    return mask_invalid(is_valid, LossRegion(members, level, intervals, posterior, prior, cells))


def _find_member_intervals(cells: Cells, members: Array) -> Array:
    """Return [interval, 2]: the runs of consecutive members, padded with NaN when traced."""
    xp, active_mask = get_namespace(), is_active(cells.points)
    if is_tracing():
        # Padding can lie between active cells. It joins the preceding run.
        members = members[
            xp.maximum.accumulate(xp.where(active_mask, np.arange(len(active_mask)), 0))
        ]
    padded = xp.concatenate([np.zeros(1, bool), members, np.zeros(1, bool)])
    is_run_start = members & ~padded[:-2]
    first, is_valid = find_indices(is_run_start, MAX_TRACED_INTERVALS)
    last, _ = find_indices(members & ~padded[2:], MAX_TRACED_INTERVALS)
    lower, upper = cells.edges[:-1], cells.edges[1:]
    if cells.atoms:
        lower = upper = xp.maximum.accumulate(xp.where(active_mask, cells.points, -np.inf))
    is_valid &= is_run_start.sum() <= len(first)
    return xp.where(is_valid[:, None], xp.stack([lower[first], upper[last]], 1), np.nan)
