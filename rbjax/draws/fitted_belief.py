"""Queries on a continuous belief from draws."""

import numpy as np

from rbjax.belief.continuous import ContinuousBelief
from rbjax.belief.density_table import POSTERIOR, PRIOR, DensityTable, evaluate_quadratics
from rbjax.belief.region import Region
from rbjax.belief.results import Peak
from rbjax.draws.belief import (
    MAX_LOG_ERROR,
    DrawsBelief,
    IntervalEstimate,
    add_settled_flag,
    divide_estimates,
)
from rbjax.draws.empirical import WeightedEcdf
from rbjax.model.inputs import check_input
from rbjax.numerics.backend import Array, clip, get_namespace, is_tracing, pytree_dataclass
from rbjax.report import plots

_FLAT_TOLERANCE = 1e-3  # log ratios that differ by less are tied
_MIN_TIED_CONTENT = 0.95  # the posterior mass of near-maximal values that counts as a tie
_NEAR_BOUND_FRACTION = 0.05  # an extreme draw's distance from a bound, over the median's


@pytree_dataclass
class FittedBelief(DrawsBelief, ContinuousBelief):
    """A continuous belief whose log densities are smooth fits to draws."""

    posterior_draws: WeightedEcdf
    prior_draws: WeightedEcdf | None
    grid: Array  # values of t
    errors: Array  # [prior or posterior, grid], of the log densities
    reliable_ranges: Array  # [prior or posterior, 2], in t: see `get_reliable_range`
    limit_errors: Array  # [bound]: of the log ratio's limit; infinite if it is unknown

    def _extend_table(self, depth: float, cuts: Array, for_masses: bool = False) -> DensityTable:
        return self.table

    def _estimate_log_ratio(self, values: Array) -> IntervalEstimate:
        xp, table = get_namespace(), self.table
        axis, support = table.axis, table.axis.range
        is_in_support = (values >= support.lower) & (values <= support.upper)
        if not is_tracing() and not is_in_support.all():
            hint = "" if self.prior_draws is None else " If that is not its support, give bounds=."
            check_input(
                is_in_support,
                f"{values[~is_in_support][0]:g} is outside the support of {self.name}, "
                f"[{support.lower:g}, {support.upper:g}].{hint}",
            )
        t = axis.of_psi(values)
        cell = table.locate(clip(t, table.edges[1], table.edges[-2]))
        estimate = evaluate_quadratics(table.ratio, cell)
        densities = []
        for density_index, ecdf in ((PRIOR, self.prior_draws), (POSTERIOR, self.posterior_draws)):
            density = evaluate_quadratics(table.density[:, density_index], cell) - axis.log_dpsi(
                table.t(cell)
            )
            error = xp.interp(t, self.grid, self.errors[density_index])
            is_among_draws = (t >= self.reliable_ranges[density_index, 0]) & (
                t <= self.reliable_ranges[density_index, 1]
            )
            is_estimable = is_among_draws & (error <= MAX_LOG_ERROR)
            bounds = density[:, None] + error[:, None] * np.array([-1, 1])
            if ecdf is None:
                # The curves end where the prior is negligible.
                is_estimable &= (t >= table.edges[1]) & (t <= table.edges[-2])
                bounds = xp.where(is_estimable[:, None], bounds, np.array([-np.inf, np.inf]))
            elif is_tracing() or not is_estimable.all():
                upper_bound = ecdf.bound_log_density(values, support)
                # Within the range of the draws, the point may be a minor mode that breaks the
                # bound.
                upper_bound = xp.where(
                    is_among_draws, xp.maximum(upper_bound, density + MAX_LOG_ERROR), upper_bound
                )
                bounds = xp.where(
                    is_estimable[:, None], bounds, xp.stack([0 * error - np.inf, upper_bound], 1)
                )
            densities.append(IntervalEstimate(density, bounds, is_estimable))
        _, bounds, settled = divide_estimates(densities[POSTERIOR], densities[PRIOR])
        error = xp.hypot(*(side.bounds[:, 1] - side.estimate for side in densities))
        range_lower = self.reliable_ranges[:, 0].max()
        range_upper = self.reliable_ranges[:, 1].min()
        limit_error = xp.where(t > range_upper, self.limit_errors[1], np.inf)
        limit_error = xp.where(t < range_lower, self.limit_errors[0], limit_error)
        error = xp.where(settled, error, limit_error)
        settled = is_in_support & (error <= MAX_LOG_ERROR)
        fit_bounds = estimate[:, None] + error[:, None] * np.array([-1, 1])
        if not is_tracing() and settled.all():
            return IntervalEstimate(estimate, fit_bounds, settled)
        bounds = xp.where(settled[:, None], fit_bounds, self._tighten_tail_bounds(t, bounds))
        return IntervalEstimate(estimate, xp.where(is_in_support[:, None], bounds, np.nan), settled)

    def _estimate_point_masses(self, values: Array) -> list[IntervalEstimate]:
        log_zeros = get_namespace().full((len(values), 2), -np.inf)
        return [IntervalEstimate(log_zeros[:, 0], log_zeros, np.ones(len(values), bool))] * 2

    def _tighten_tail_bounds(self, t: Array, bounds: Array) -> Array:
        """Return `bounds` [value, 2], if a significant trend continues past the draws."""
        xp, table = get_namespace(), self.table
        endpoints = xp.stack([self.reliable_ranges[:, 0].max(), self.reliable_ranges[:, 1].min()])
        median = clip(table.axis.of_psi(self.posterior_draws.get_quantile(0.5)), *endpoints)
        # [side, from the end inward]
        points = endpoints[:, None] + (median - endpoints[:, None]) * np.linspace(0, 1, 9)
        ratio = evaluate_quadratics(table.ratio, table.locate(points))
        error = xp.hypot(*(xp.interp(points, self.grid, errors) for errors in self.errors))
        error = xp.where((endpoints[0] < endpoints[1]) & (error <= MAX_LOG_ERROR), error, np.inf)
        lower_bounds, upper_bounds = ratio - error, ratio + error
        nearest = np.arange(2), (error <= MAX_LOG_ERROR).argmax(1)
        max_log_ratio = xp.where(
            upper_bounds[nearest] < lower_bounds.max(1), upper_bounds[nearest], np.inf
        )
        min_log_ratio = xp.where(
            lower_bounds[nearest] > upper_bounds.min(1), lower_bounds[nearest], -np.inf
        )
        side, is_beyond = 1 * (t > median), (t < points[nearest][0]) | (t > points[nearest][1])
        # A ratio can increase up to a finite bound, but must decrease in an infinite tail.
        support_bounds = xp.stack([table.axis.range.lower, table.axis.range.upper])
        distances = abs(
            self.posterior_draws.get_quantile(np.array([[0.0, 1.0], [0.5, 0.5]])) - support_bounds
        )
        is_near_bound = distances[0] < _NEAR_BOUND_FRACTION * distances[1]
        tightened = xp.maximum(bounds[:, 0], min_log_ratio[side])
        lower = xp.where(is_beyond & is_near_bound[side], tightened, bounds[:, 0])
        upper = xp.where(is_beyond, xp.minimum(bounds[:, 1], max_log_ratio[side]), bounds[:, 1])
        return xp.stack([lower, upper], 1)

    def _log_masses(self, cuts: Array) -> tuple[Array, Array]:
        # The cells that a Bayes rule would choose among must be settled too.
        error = get_namespace().where(self._is_peak_settled(self._peak()), self.error, np.inf)
        return ContinuousBelief._log_masses(self, cuts)[0], error[()]

    def _find_maximum(self, of_ratio: bool) -> tuple[Array, Array]:
        xp, profile = get_namespace(), self._profile(of_ratio)
        value, maximum = profile.find_maximum(_FLAT_TOLERANCE + profile.rounding())
        if not of_ratio:
            return value, maximum
        support, t = self.table.axis.range, self.table.axis.of_psi(value)
        has_limit = self.limit_errors <= MAX_LOG_ERROR
        is_below = t < self.reliable_ranges[:, 0].max()
        value = xp.where(is_below & has_limit[0], support.lower, value)
        is_above = t > self.reliable_ranges[:, 1].min()
        value = xp.where(is_above & has_limit[1], support.upper, value)
        return xp.where(self._is_flat(), self.posterior_draws.get_quantile(0.5), value)[()], maximum

    def _is_flat(self) -> Array:
        """Return whether the log ratio is constant over the central 98% of the posterior."""
        values = self.posterior_draws.get_quantile(np.linspace(0.01, 0.99, 25))
        ratio = evaluate_quadratics(
            self.table.ratio, self.table.locate(self.table.axis.of_psi(values))
        )
        return ratio.max() - ratio.min() < _FLAT_TOLERANCE

    def _peak(self) -> Peak:
        xp, support = get_namespace(), self.table.axis.range
        value = self._mode(of_ratio=True)
        maximum, bounds, settled = (part[0] for part in self._estimate_log_ratio(value[None]))
        ties = self._ratio.region(xp.where(settled, bounds[0], maximum - MAX_LOG_ERROR))
        is_disconnected = (ties.intervals[:, 0] == ties.intervals[:, 0]).sum() > 1
        is_at_bound = (value == support.lower) | (value == support.upper)
        tied = is_disconnected | self._is_flat() | (ties.posterior_content > _MIN_TIED_CONTENT)
        return Peak(value, maximum, tied, is_at_bound & xp.isfinite(value), xp.isinf(value), ties)

    def _is_peak_settled(self, peak: Peak) -> Array:
        return self._estimate_log_ratio(peak.value[None]).settled[0]

    def _flag_region(self, region: Region) -> Region:
        xp, endpoints = get_namespace(), region.intervals.ravel()
        is_active = endpoints == endpoints
        estimates = self._estimate_log_ratio(
            xp.where(is_active, endpoints, self.posterior_draws.get_quantile(0.5))
        )
        return add_settled_flag(region, xp.all(estimates.settled | ~is_active))

    def _region_above(self, threshold: Array) -> Region:
        return self._flag_region(ContinuousBelief._region_above(self, threshold))

    def _region_of_content(self, gamma: Array, by_ratio: bool) -> Region:
        return self._flag_region(ContinuousBelief._region_of_content(self, gamma, by_ratio))

    def _build_plot_data(self) -> plots.PlotData:
        plot_data = ContinuousBelief._build_plot_data(self)
        if self._is_peak_settled(self._peak()):
            return plot_data
        lower, upper = self.posterior_draws.values[[0, -1]]
        is_shown = (plot_data.values >= lower) & (plot_data.values <= upper)
        values, prior, posterior = (curve[is_shown] for curve in plot_data[:3])
        return plots.PlotData(values, prior, posterior, np.nan, discrete=False)
