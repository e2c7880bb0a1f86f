"""Ball-loss rules that tend to MAP, and loss regions that tend to the credible region."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rbjax.belief.belief import Belief, query
from rbjax.belief.continuous import ContinuousBelief
from rbjax.belief.discrete import DiscreteBelief
from rbjax.belief.region import Region, mask_invalid
from rbjax.decision.loss import fill_padding
from rbjax.decision.losses import BallLoss, PriorLoss
from rbjax.decision.regions import LossRegion, loss_region
from rbjax.decision.rules import (
    as_steps,
    bayes_rule,
    build_partitions,
    parse_schedule,
    stack_pytrees,
)
from rbjax.errors import InputError
from rbjax.model.inputs import check_input
from rbjax.numerics.backend import (
    Array,
    ArrayInput,
    ArrayLike,
    get_namespace,
    pytree_dataclass,
    use_precision,
)
from rbjax.report import charts

# Odd, so that a ball centred on a cell's point consists of whole cells, and its mass is exact.
_CELLS_PER_DIAMETER = 15


@pytree_dataclass
class BallRules:
    """The Bayes rule of the ball loss at each radius, and its posterior risk."""

    radii: Array
    actions: Array
    risks: Array

    @property
    def reliable(self) -> Array:
        """False where a traced call had bad input, or needed more cells than its capacity."""
        return (self.risks == self.risks).all(-1)


@pytree_dataclass
class LossRegions:
    """The lowest posterior loss region at each step of a limit.

    Attributes:
        widths: λ at each step, or 0 where each cell is one value of a discrete ψ.
        etas: η at each step.
        regions: The region at each step.
        differences: The posterior mass of its symmetric difference from the credible region.
        limit: The credible region.
    """

    widths: Array
    etas: Array
    regions: tuple[LossRegion, ...]
    differences: Array
    limit: Region

    @property
    def reliable(self) -> Array:
        """False where a traced call had bad input, or needed more cells than its capacity."""
        return (self.differences == self.differences).all(-1)

    def plot(self, ax: Any = None) -> Any:
        """Plot the regions as λ or η shrinks, over the credible region. Return the axes."""
        intervals = [np.asarray(region.intervals) for region in self.regions]
        return charts.plot_loss_regions(self.widths, self.etas, intervals, self.limit.intervals, ax)


def ball_rules(
    belief: Belief,
    radii: ArrayInput,
    *,
    span: ArrayInput | None = None,
    capacity: int | None = None,
) -> BallRules:
    """Return the Bayes rules of the ball loss, which tend to MAP as the radius shrinks.

    For a continuous ψ each is the best among points 2/15 of its radius apart.

    Args:
        radii: The radii. Those that are multiples of a smaller one cost little more.
        span: As for `Belief.cells`.
        capacity: As for `Belief.cells`, at the smallest radius.
    """
    if not isinstance(belief, Belief):
        raise InputError(f"A limit is taken on a belief, not on {type(belief).__name__}.")
    with use_precision():
        radii = as_steps(radii, "radii")
        check_input((radii > 0) & (radii < np.inf), "The radii must be positive and finite.")
    return _find_ball_rules(belief, radii, span, capacity=capacity)


@query
def _find_ball_rules(
    belief: Belief, radii: Array, span: ArrayInput | None, *, capacity: Any = None
) -> BallRules:
    widths = None if isinstance(belief, DiscreteBelief) else 2 * radii / _CELLS_PER_DIAMETER
    partitions = build_partitions(belief, widths, radii, span, capacity)
    rules = stack_pytrees(
        [bayes_rule(cells, BallLoss(radii[i])) for i, cells in enumerate(partitions)]
    )
    return BallRules(get_namespace().asarray(radii, float), rules.action, rules.risk)


def loss_regions(
    belief: Belief,
    widths: ArrayInput | None = None,
    eta: ArrayInput | Callable[[Array], ArrayLike] | None = None,
    *,
    gamma: ArrayLike = 0.95,
    span: ArrayInput | None = None,
    capacity: int | None = None,
) -> LossRegions:
    """Return the regions of the η-regularized loss, which tend to the credible region.

    Args:
        widths: The values of λ. Leave them out for a discrete ψ, to follow a list of values of η.
        eta: One η, one for each width, or a function of the width. By default it is 0, the limit
            that comes first. With η fixed the regions tend to the hpd region instead.
        gamma: The posterior probability that each region holds.
        span: As for `Belief.cells`.
        capacity: As for `Belief.cells`, at the finest width.
    """
    widths, eta = parse_schedule(belief, widths, eta)
    eta = np.zeros(get_namespace().size(widths)) if eta is None else eta
    return _find_loss_regions(belief, widths, eta, gamma, span, capacity=capacity)


@query
def _find_loss_regions(
    belief: Belief,
    widths: Array | None,
    eta: Array,
    gamma: ArrayLike,
    span: ArrayInput | None,
    *,
    capacity: Any = None,
) -> LossRegions:
    xp, limit = get_namespace(), belief.credible_region(gamma)
    partitions = build_partitions(belief, widths, eta, span, capacity)
    regions = tuple(loss_region(c, PriorLoss(eta[i]), gamma) for i, c in enumerate(partitions))
    differences = xp.stack(
        [_measure_symmetric_difference(belief, region, limit) for region in regions]
    )
    widths = np.zeros(len(eta)) if widths is None else widths
    return LossRegions(
        xp.asarray(widths, float), xp.asarray(eta, float), regions, differences, limit
    )


def _measure_symmetric_difference(belief: Belief, region: LossRegion, limit: Region) -> Array:
    xp = get_namespace()
    is_valid = ~xp.isnan(region.posterior_content + limit.posterior_content)
    if isinstance(belief, ContinuousBelief):
        assert region.intervals is not None
        # Each endpoint of either region enters or leaves the symmetric difference.
        endpoints = xp.concatenate([region.intervals.ravel(), limit.intervals.ravel()])
        endpoints = xp.sort(xp.where(xp.isnan(endpoints), np.inf, endpoints))
        mass = xp.exp(belief._log_set_masses(endpoints.reshape(-1, 2))[0, 1])
        return mask_invalid(is_valid & ~xp.isnan(region.intervals[0, 0]), mass)
    cells, is_member = region.cells, region.members
    if isinstance(belief, DiscreteBelief) and not cells.atoms:
        cells = belief.cells()
        is_member = region.contains(fill_padding(cells.points))
    is_in_difference = is_member != limit.contains(fill_padding(cells.points))
    return mask_invalid(
        is_valid, xp.where(is_in_difference, xp.exp(cells.log_posterior), 0.0).sum()
    )
