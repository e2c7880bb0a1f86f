"""Queries on a discrete belief from draws."""

import dataclasses

import numpy as np

from rbjax.belief.cells import Cells
from rbjax.belief.density_table import POSTERIOR, PRIOR
from rbjax.belief.discrete import DiscreteBelief
from rbjax.belief.region import Region, is_same_value
from rbjax.belief.results import Peak
from rbjax.draws.belief import (
    MAX_LOG_ERROR,
    DrawsBelief,
    IntervalEstimate,
    add_settled_flag,
    divide_estimates,
)
from rbjax.draws.empirical import MIN_EFFECTIVE_COUNT, WeightedEcdf
from rbjax.model.inputs import check_input
from rbjax.numerics.backend import (
    FALSE,
    Array,
    ArrayInput,
    clip,
    get_epsilon,
    get_namespace,
    is_tracing,
    pytree_dataclass,
)


@pytree_dataclass
class CountedBelief(DrawsBelief, DiscreteBelief):
    """A discrete belief whose masses are weighted counts of draws."""

    posterior_draws: WeightedEcdf
    prior_draws: WeightedEcdf | None
    errors: Array  # [value, prior or posterior], of smoothed log masses; infinite for counted ones
    log_unlisted_prior: Array  # the mass of a prior distribution beyond `values`; else -inf

    def _log_point_masses(self, values: Array) -> Array:
        xp, masses = get_namespace(), DiscreteBelief._log_point_masses(self, values)
        is_prior_complement = np.array([[False, False], [True, False]])
        return xp.logaddexp(masses, xp.where(is_prior_complement, self.log_unlisted_prior, -np.inf))

    def _log_set_masses(self, intervals: Array) -> Array:
        xp, masses = get_namespace(), DiscreteBelief._log_set_masses(self, intervals)
        fraction = self._bound_unlisted_fraction(intervals).mean(1)
        prior = xp.logaddexp(masses[:, 0], self.log_unlisted_prior + xp.log(fraction))
        return xp.stack([prior, masses[:, 1]], 1)

    def _bound_unlisted_fraction(self, intervals: Array) -> Array:
        """Return [inside or outside, lower or upper]: the fraction of the unlisted prior mass."""
        xp, support = get_namespace(), self.support
        starts = xp.stack([support.lower, self.values[-1] + 1])[:, None]
        ends = xp.stack([self.values[0] - 1, support.upper])[:, None]
        lower, upper = intervals.T
        is_empty = starts > ends
        covers = (is_empty | (lower <= starts) & (upper >= ends)).any(1).all()
        overlaps = (~is_empty & (lower <= ends) & (upper >= starts)).any()
        inside = 1.0 * xp.stack([covers & overlaps, overlaps])
        return xp.stack([inside, 1 - inside[::-1]])

    def _estimate_set_masses(
        self, estimate: Array, ecdf: WeightedEcdf | None, intervals: Array
    ) -> IntervalEstimate:
        if ecdf is not None:
            return DrawsBelief._estimate_set_masses(self, estimate, ecdf, intervals)
        xp, listed = get_namespace(), DiscreteBelief._log_set_masses(self, intervals)[:, :1]
        unlisted = self.log_unlisted_prior + xp.log(self._bound_unlisted_fraction(intervals))
        bounds = xp.logaddexp(listed, unlisted)
        return IntervalEstimate(estimate, bounds, bounds[:, 1] <= bounds[:, 0] + MAX_LOG_ERROR)

    def _slack(self, scores: Array) -> Array:
        return 16 * get_epsilon() * (1 + abs(scores.max()))

    def _estimate_log_ratio(self, values: Array) -> IntervalEstimate:
        prior, posterior = self._estimate_point_masses(values)
        estimates = divide_estimates(posterior, prior)
        return estimates._replace(settled=estimates.error <= MAX_LOG_ERROR)

    def _estimate_point_masses(self, values: Array) -> list[IntervalEstimate]:
        xp = get_namespace()
        index = clip(xp.searchsorted(self.values, values), 1, len(self.values) - 1)
        is_previous_nearer = abs(self.values[index - 1] - values) < abs(self.values[index] - values)
        index = index - is_previous_nearer
        is_listed = is_same_value(self.values[index], values)
        values = xp.where(is_listed, self.values[index], values)
        is_on_lattice = (values % 1 == 0) | (self.values % 1 != 0).any()
        is_possible = is_listed | is_on_lattice & (values >= self.support.lower) & (
            values <= self.support.upper
        )
        if not is_tracing() and not is_possible.all():
            value = values[~is_possible][0]
            check_input(
                is_possible, f"{value:g} is outside the support of {self.name}: its prior is zero."
            )
        densities = []
        for density_index, ecdf in ((PRIOR, self.prior_draws), (POSTERIOR, self.posterior_draws)):
            mass = xp.where(is_listed, self.masses[index, density_index], -np.inf)
            if ecdf is None:
                bounds = xp.stack([mass, xp.where(is_listed, mass, 0)], 1)
                densities.append(IntervalEstimate(mass, bounds, is_listed))
                continue
            weight_and_variance = ecdf.sum_weights(values, values)
            error = xp.where(is_listed, self.errors[index, density_index], np.inf)
            is_smoothed = error <= MAX_LOG_ERROR
            fit_bounds = mass[:, None] + error[:, None] * np.array([-1, 1])
            bounds = xp.where(
                is_smoothed[:, None], fit_bounds, ecdf.bound_log_probability(*weight_and_variance)
            )
            is_settled = is_smoothed | ecdf.has_enough_draws(*weight_and_variance)
            densities.append(IntervalEstimate(mass, bounds, is_settled))
        return densities

    def _mode(self, of_ratio: bool) -> Array:
        if not of_ratio:
            return DiscreteBelief._mode(self, of_ratio)
        xp, estimates = get_namespace(), self._estimate_log_ratio(self.values)
        # One draw can give a rare value the greatest ratio, so use its lower bound.
        settled_scores = xp.where(estimates.settled, estimates.estimate, -np.inf)
        lower_bounds = xp.where(estimates.settled, -np.inf, estimates.bounds[:, 0])
        scores = xp.maximum(settled_scores, lower_bounds)
        index = xp.where(scores.max() > -np.inf, scores.argmax(), self.masses[:, 1].argmax())
        value = self.values[index]
        return value if is_tracing() else np.dtype(self.dtype).type(value)

    def _peak(self) -> Peak:
        xp, value = get_namespace(), self._mode(of_ratio=True)
        estimates = self._estimate_log_ratio(self.values)
        index = xp.searchsorted(self.values, value)
        scores = xp.where(estimates.settled, estimates.bounds[:, 1], self._ratios)
        ties = self._region(
            scores, xp.minimum(estimates.bounds[index, 0], scores[index] - 1e-9), True
        )
        tied = (estimates.settled & (scores >= estimates.bounds[index, 0])).sum() > 1
        is_at_bound = (value == self.support.lower) | (value == self.support.upper)
        return Peak(value, estimates.estimate[index], tied, is_at_bound, FALSE, ties)

    def _is_peak_settled(self, peak: Peak) -> Array:
        maximum = self._estimate_log_ratio(1.0 * peak.value[None])
        return maximum.settled[0] & self._is_set_settled(
            self.values == peak.value, maximum.estimate[0]
        )

    def _is_set_settled(self, is_member: Array, threshold: Array | float) -> Array:
        """Return whether all members are settled, and no neighbour can exceed `threshold`."""
        xp, estimates = get_namespace(), self._estimate_log_ratio(self.values)
        padded = xp.concatenate([np.zeros(1, bool), is_member, np.zeros(1, bool)])
        is_adjacent = padded[:-2] | padded[2:]
        is_unsettled = ~estimates.settled & (
            is_member | is_adjacent & (estimates.bounds[:, 1] > threshold)
        )
        return ~is_unsettled.any()

    def _flag_region(self, region: Region, scores: Array, by_ratio: bool) -> Region:
        xp = get_namespace()
        is_member = xp.isin(self.values, region.values)
        threshold = xp.where(is_member, scores, np.inf).min() if by_ratio else np.inf
        return add_settled_flag(region, self._is_set_settled(is_member, threshold))

    def _region_above(self, threshold: Array) -> Region:
        region = DiscreteBelief._region_above(self, threshold)
        return self._flag_region(region, threshold + 0 * self.values, True)

    def _region_of_content(self, gamma: Array, by_ratio: bool) -> Region:
        region = DiscreteBelief._region_of_content(self, gamma, by_ratio)
        return self._flag_region(region, self._ratios, by_ratio)

    def _cells(
        self, widths: list[Array], span: ArrayInput | None, capacity: int | None
    ) -> list[Cells]:
        partitions = DiscreteBelief._cells(self, widths, span, capacity)
        return [_restrict_candidates(cells, self) for cells in partitions]


def _restrict_candidates(cells: Cells, belief: DrawsBelief) -> Cells:
    """Exclude cells with so few draws that they could have the greatest ratio by chance."""
    has_enough_draws = cells.log_posterior >= get_namespace().minimum(
        get_namespace().log(2 * MIN_EFFECTIVE_COUNT / belief.posterior_draws.effective_sample_size),
        cells.log_posterior.max(),
    )
    return dataclasses.replace(cells, candidate=cells.candidate & has_enough_draws)
