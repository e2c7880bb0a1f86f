"""The base class of losses on cells: costs, posterior risks and the Bayes rule."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rbjax.belief.cells import Cells
from rbjax.belief.region import is_same_value
from rbjax.errors import InputError
from rbjax.model.inputs import as_array, check_input
from rbjax.numerics.autodiff import invalidate_derivative, invalidate_derivative_unless
from rbjax.numerics.backend import (
    TRUE,
    Array,
    get_epsilon,
    get_namespace,
    is_tracing,
    pytree_dataclass,
)
from rbjax.numerics.batching import map_in_chunks
from rbjax.status import check_accuracy

_MAX_PAIR_COUNT = 1 << 20  # of an action and a cell, in one chunk
TIE_EPSILONS = 64  # scores within this many relative rounding errors are tied
_NEGLIGIBLE_TAIL_MASS = 1e-8
_MAX_TAIL_FRACTION = 0.01  # of the posterior mass, and of the risk
_TAIL_MESSAGE = (
    "This risk depends on the posterior's tails beyond the cells. Give `belief.cells` a wider "
    "span. If no span is enough, the posterior's tails are too heavy for the loss."
)


@pytree_dataclass
class BayesRule:
    """The action of least posterior risk.

    Attributes:
        action: The point of the best cell, the best of the given actions, or the posterior mean.
        risk: Its posterior risk.
        log_risk: The log of that, which a weighted 0-1 loss gives where the risk would overflow.
        index: Its index among the cells, or among the given actions.
        tied: Whether another action's risk is equal to within rounding.
    """

    action: Array
    risk: Array
    log_risk: Array
    index: Array
    tied: Array


class Loss:
    """L(ψ, a), with ψ represented by each cell's point.

    A subclass implements `costs`, and overrides any method that it can compute faster. The
    posterior masses may have a leading axis. Bad input that cannot raise gives NaN.
    """

    def costs(self, cells: Cells, actions: Array) -> Array:
        """Return [action, cell]: the loss of each action when ψ is in each cell."""
        raise NotImplementedError

    def terms(self, cells: Cells, actions: Array, log_masses: Array) -> Array:
        """Return [action, cell]: the costs times the masses, and 0 where a mass is 0."""
        xp = get_namespace()
        return xp.where(log_masses > -np.inf, self.costs(cells, actions) * xp.exp(log_masses), 0.0)

    def stakes(self, cells: Cells, actions: Array, log_masses: Array) -> Array:
        """Return [action]: the part of each action's mean loss that depends on the action."""
        return self.terms(cells, actions, log_masses).sum(-1)

    def risks_at(self, cells: Cells, actions: Array) -> Array:
        """Return the posterior risk of any actions."""
        xp = get_namespace()
        masses, active_mask = xp.exp(cells.log_posterior).T, is_active(cells.points)

        def compute_chunk(chunk: Array) -> Array:
            costs = xp.where(active_mask, self.costs(cells, chunk), 0.0)
            # An infinite cost counts only where it has mass.
            is_infinite = costs == np.inf
            risks = xp.where(is_infinite, 0.0, costs) @ masses
            return xp.where((1.0 * is_infinite) @ masses > 0, np.inf, risks)

        return map_over_actions(compute_chunk, actions, cells.points.size).T

    def risks(self, cells: Cells) -> Array:
        """Return the posterior risk of each cell's point."""
        return self.risks_at(cells, fill_padding(cells.points))

    def merits(self, cells: Cells) -> Array:
        """Return [cell]: a score for each cell's point that increases as its risk decreases."""
        return -self.risks(cells)

    def risk_of(self, cells: Cells, merits: Array, index: Array) -> tuple[Array, Array]:
        """Return the risk of the cell at `index`, and its log."""
        risk = -take_last_axis(merits, index)
        return risk, get_namespace().log(risk)

    def slack(self, merit: Array) -> Array:
        """Return the tolerance within which a score is tied with `merit`."""
        return TIE_EPSILONS * get_epsilon() * get_namespace().abs(merit)

    def find_bayes_rule(self, cells: Cells) -> BayesRule:
        scores = self.merits(cells)
        index, tied = find_best_index(scores, cells.candidate, self.slack)
        risk, log_risk = (
            invalidate_derivative_unless(~tied, x) for x in self.risk_of(cells, scores, index)
        )
        return BayesRule(
            invalidate_derivative(cells.points[index], scores), risk, log_risk, index, tied
        )

    def covers_tails(self, cells: Cells, action: Array, risk: Array) -> Array:
        """Check that `risk` hardly depends on the tail cells. An eager failure raises."""
        xp, log_tail_masses = get_namespace(), _get_log_tail_masses(cells)
        is_negligible = xp.exp(log_tail_masses).sum(-1) <= _NEGLIGIBLE_TAIL_MASS
        if not is_tracing() and is_negligible.all():
            return TRUE
        actions = action.reshape(-1, *cells.points.shape[1:])
        tail_risk = xp.abs(self.terms(cells, actions, log_tail_masses)).sum(-1)
        is_minor = is_negligible | ~(tail_risk > _MAX_TAIL_FRACTION * xp.abs(risk))
        return check_tail_mass(cells) & check_accuracy(is_minor.all(), _TAIL_MESSAGE)


def check_tail_mass(cells: Cells) -> Array:
    """Check that the span holds enough of the posterior to contain the Bayes rule."""
    tail_mass = get_namespace().exp(_get_log_tail_masses(cells)).sum(-1)
    return check_accuracy(~(tail_mass > _MAX_TAIL_FRACTION).any(), _TAIL_MESSAGE)


def _get_log_tail_masses(cells: Cells) -> Array:
    return get_namespace().where(cells.tail | ~cells.candidate, cells.log_posterior, -np.inf)


def find_best_index(
    scores: Array, is_candidate: Array, get_tolerance: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """Return the argmax of `scores` among candidates, and whether it is tied. NaN is greatest."""
    xp = get_namespace()
    scores = xp.where(is_candidate, xp.maximum(scores, xp.finfo(scores.dtype).min), -np.inf)
    index = scores.argmax(-1)
    max_score = take_last_axis(scores, index)[..., None]
    return index, (is_candidate & (scores >= max_score - get_tolerance(max_score))).sum(-1) > 1


def map_over_actions(
    function: Callable[[Array], Array], actions: Array, pairs_per_action: int
) -> Array:
    """Apply `function` to chunks of `actions` with at most `_MAX_PAIR_COUNT` pairs each."""
    return map_in_chunks(function, actions, max(_MAX_PAIR_COUNT // pairs_per_action, 1))


def take_last_axis(rows: Array, index: Array) -> Array:
    return get_namespace().take_along_axis(rows, index[..., None], -1)[..., 0][()]


def as_rows(points: Array) -> Array:
    """Reshape `points` to [point, coordinate], for a scalar ψ too."""
    return points.reshape(len(points), -1)


def is_active(points: Array) -> Array:
    """Return [point]: True for points that are not NaN padding."""
    return as_rows(points != points).sum(1) == 0


def fill_padding(points: Array) -> Array:
    """Replace padding with an active point, so that a user's function never receives NaN."""
    active_mask = is_active(points)
    return get_namespace().where(active_mask, points.T, points[active_mask.argmax()][..., None]).T


def find_containing_cells(cells: Cells, values: Array) -> Array:
    """Return [value, cell]: whether the value is in the cell, whose lower edge is inclusive."""
    xp, points, values = get_namespace(), as_rows(cells.points), as_rows(values)
    if cells.atoms:
        return xp.all(is_same_value(points, values[:, None]), -1)
    is_inside = is_active(points)
    for axis, edges in enumerate(get_axis_edges(cells)):
        value = values[:, axis, None]
        last = xp.searchsorted(edges, edges[-1], side="left")
        point_bins, value_bins = (
            xp.minimum(xp.searchsorted(edges, x, side="right"), last)
            for x in (points[:, axis], value)
        )
        is_inside = is_inside & (point_bins == value_bins) & (value <= edges[-1])
    if len(points) > math.prod(len(edges) - 1 for edges in get_axis_edges(cells)):
        # The last cell is all that lies outside the grid.
        return xp.concatenate([is_inside[:, :-1], ~is_inside[:, :-1].any(1, keepdims=True)], 1)
    return is_inside


def get_axis_edges(cells: Cells) -> tuple[Array, ...]:
    """Return the cell edges along each coordinate."""
    return cells.edges if isinstance(cells.edges, tuple) else (cells.edges,)


def as_values(values: Any, cells: Cells, name: str) -> tuple[Array, tuple[int, ...]]:
    """Return `values` as [value, *shape of ψ], and their original batch shape."""
    xp, shape = get_namespace(), cells.points.shape[1:]
    values = xp.asarray(as_array(values, name), float)
    batch_shape = values.shape[: values.ndim - len(shape)]
    if values.shape != batch_shape + shape or not values.size:
        raise InputError(f"{name} must hold values of ψ of shape {shape}, not {values.shape}.")
    check_input(~xp.isnan(values), f"{name} must not hold NaN.")
    return values.reshape(-1, *shape), batch_shape
