"""The belief about a finite or countable ψ."""

from typing import Any, Protocol

import numpy as np

from rbjax.belief.belief import Belief
from rbjax.belief.cells import Cells, build_partitions
from rbjax.belief.region import Region, is_same_value, mask_invalid
from rbjax.belief.results import Peak
from rbjax.belief.superlevel_sets import MAX_TRACED_INTERVALS, find_level_of_masses
from rbjax.errors import AccuracyError, InputError
from rbjax.model.inputs import as_array, check_input
from rbjax.model.support import Range
from rbjax.numerics.autodiff import invalidate_derivative
from rbjax.numerics.backend import (
    Array,
    ArrayInput,
    cond,
    get_epsilon,
    get_namespace,
    is_double,
    is_tracing,
    pytree_dataclass,
    static_field,
    use_precision,
)
from rbjax.numerics.batching import find_indices
from rbjax.numerics.logspace import log, logsumexp, restore_log_zero, segment_logsumexp
from rbjax.report import plots
from rbjax.status import Status, get_status

# The constants are empirical.
_TIE_ERROR_FRACTION = 0.1  # of `error`, within which two scores are tied
_ENUMERATION_MARGIN = 15  # enumerate this far below the smallest requested log mass
_CONVERGENCE_MARGIN = 10  # a tail sum must exceed its boundary term by this much, in logs
_MAX_ENUMERATED = 1 << 16  # values, beyond which the enumeration stops growing


class MassEvaluator(Protocol):
    """The estimator that computed the masses, and can evaluate values that are not listed."""

    def log_masses(self, values: Array) -> Array:
        """Return log masses [value, prior or posterior], normalised like the listed ones."""


@pytree_dataclass
class DiscreteBelief(Belief):
    values: Array  # increasing. Padding has no prior mass
    masses: Array  # [value, prior or posterior], in logs
    support: Range  # wider than `values` if the enumeration is truncated
    outer: Array  # the log ratio far below and far above a truncated enumeration; else -inf
    source: MassEvaluator | None
    dtype: Any = static_field()

    @property
    def _real(self) -> Array:
        return self.masses[:, 0] > -np.inf

    @property
    def _ratios(self) -> Array:
        return _compute_log_ratios(self.masses)

    def _slack(self, scores: Array) -> Array:
        """Return the tolerance within which two of `scores` are tied."""
        return _TIE_ERROR_FRACTION * self.error + 16 * get_epsilon() * (1 + abs(scores.max()))

    def _masses_at(self, values: Array) -> Array:
        xp = get_namespace()
        listed_values = xp.where(self._real, self.values, np.nan)
        is_equal = is_same_value(listed_values, values[:, None])
        listed_masses = xp.where(is_equal.any(1)[:, None], self.masses[is_equal.argmax(1)], -np.inf)
        is_possible = (values % 1 == 0) | (np.dtype(self.dtype).kind == "f")
        source, needs_evaluation = self.source, ~is_equal.any(1) & is_possible
        if source is None or self.double != is_double():
            return listed_masses
        return cond(
            needs_evaluation.any(),
            lambda: xp.where(needs_evaluation[:, None], source.log_masses(values), listed_masses),
            lambda: listed_masses,
        )

    def _log_ratio(self, values: Array) -> Array:
        masses = self._masses_at(values)
        is_in_support = masses[:, 0] > -np.inf
        if not is_tracing() and not is_in_support.all():
            value = values[~is_in_support][0]
            check_input(
                is_in_support,
                f"{value:g} is outside the support of {self.name}: its prior is zero.",
            )
        return get_namespace().where(is_in_support, _compute_log_ratios(masses), np.nan)

    def _log_strength(self, levels: Array) -> Array:
        xp, ratios = get_namespace(), self._ratios
        is_below = ratios <= levels[:, None] + self._slack(ratios)
        strength = logsumexp(xp.where(is_below, self.masses[:, 1], -np.inf))
        return xp.minimum(strength, xp.minimum(levels, 0))

    def _log_hpd_tail(self, values: Array) -> Array:
        xp, value_masses = get_namespace(), self._masses_at(values)[:, 1]
        is_in_support = ~xp.isnan(self._log_ratio(values))
        masses, boundary_mass = self._enumerate_down_to(
            xp.where(value_masses > -np.inf, value_masses, 0.0).min() - _ENUMERATION_MARGIN
        )
        tail = logsumexp(
            xp.where(masses <= value_masses[:, None] + self._slack(masses), masses, -np.inf)
        )
        has_converged = (boundary_mass < tail - _CONVERGENCE_MARGIN) | (value_masses == -np.inf)
        if not is_tracing() and not has_converged.all():
            raise AccuracyError(f"The sum for the hpd tail of {self.name} does not converge.")
        return xp.where(is_in_support & has_converged, xp.minimum(tail, 0), np.nan)

    def _enumerate_down_to(self, level: Array) -> tuple[Array, Array]:
        """Return the log posterior masses, and the largest of them at a truncated end.

        An eager call extends the enumeration until that boundary mass is below `level`.
        """
        xp, masses, last = get_namespace(), self.masses[:, 1], self._real.sum() - 1
        low, high, end_masses = self.values[0], self.values[last], masses[xp.stack([0, last])]
        source = None if is_tracing() or self.double != is_double() else self.source
        while True:
            is_truncated = xp.stack([low > self.support.lower, high < self.support.upper])
            boundary_mass = xp.where(is_truncated, end_masses, -np.inf).max()
            if source is None or boundary_mass < level or len(masses) > _MAX_ENUMERATED:
                return masses, boundary_mass
            below = np.arange(max(low - len(masses), self.support.lower), low)
            above = np.arange(high, min(high + len(masses), self.support.upper)) + 1
            new_masses = source.log_masses(np.r_[below, above])[:, 1]
            masses = np.r_[new_masses[: len(below)], masses, new_masses[len(below) :]]
            low, high, end_masses = low - len(below), high + len(above), masses[[0, -1]]

    def _log_point_masses(self, values: Array) -> Array:
        xp = get_namespace()
        is_other = ~is_same_value(self.values, values[:, None])
        complement_masses = logsumexp(xp.where(is_other[..., None], self.masses, -np.inf), 1)
        return xp.stack([self._masses_at(values), complement_masses], 1)

    def _log_set_masses(self, intervals: Array) -> Array:
        xp, values = get_namespace(), self.values[:, None]
        is_in_interval = (values >= intervals[:, 0]) & (values <= intervals[:, 1])
        is_member = is_in_interval.any(1) | is_same_value(values, intervals.ravel()).any(1)
        return logsumexp(
            xp.where(xp.stack([is_member, ~is_member])[..., None], self.masses, -np.inf), 1
        )

    def _mode(self, of_ratio: bool) -> Array:
        xp = get_namespace()
        scores = self._ratios if of_ratio else self.masses[:, 1]
        level = scores.max() - self._slack(scores)
        value = self.values[(scores >= level).argmax()]
        if of_ratio:
            is_constant = (~self._real | (scores >= level)).all()
            end = xp.where(self.outer[0] > self.outer[1], self.support.lower, self.support.upper)
            value = xp.where((self.outer.max() >= level) & ~is_constant, end, value)[()]
        if is_tracing():
            return invalidate_derivative(value, self.masses)
        return value if np.isinf(value) else np.dtype(self.dtype).type(value)

    def _peak(self) -> Peak:
        xp, ratios = get_namespace(), self._ratios
        value, maximum = self._mode(of_ratio=True), xp.maximum(ratios.max(), self.outer.max())
        level = maximum - self.error - self._slack(ratios)
        is_finite = xp.isfinite(value)
        is_at_bound = (value == self.support.lower) | (value == self.support.upper)
        tied = ((ratios >= level).sum() > 1) & is_finite
        return Peak(
            value,
            maximum,
            tied,
            is_at_bound & is_finite,
            ~is_finite,
            self._region(ratios, level, True),
        )

    def _region(self, scores: Array, level: Array, by_ratio: bool) -> Region:
        xp, is_active = get_namespace(), self._real
        is_member = is_active & (scores > level)
        padded = xp.concatenate([np.zeros(1, bool), is_member, np.zeros(1, bool)])
        is_run_start = is_member & ~padded[:-2]
        first, is_interval = find_indices(is_run_start, MAX_TRACED_INTERVALS)
        last, _ = find_indices(is_member & ~padded[2:], MAX_TRACED_INTERVALS)
        includes_tail = (self.outer > level) & by_ratio
        lower = xp.where(includes_tail[0] & (first == 0), self.support.lower, self.values[first])
        reaches_upper_bound = includes_tail[1] & (last == is_active.sum() - 1)
        upper = xp.where(reaches_upper_bound, self.support.upper, self.values[last])
        intervals = xp.where(is_interval[:, None], xp.stack([lower, upper], 1), np.nan)
        prior, posterior = xp.minimum((1.0 * is_member) @ xp.exp(self.masses), 1.0)
        members = (
            xp.where(is_member, self.values, np.nan) if is_tracing() else self.values[is_member]
        )
        intervals, members = invalidate_derivative((intervals, members), self.masses)
        return Region(intervals, posterior, prior, members).mask_invalid(
            is_run_start.sum() <= len(first)
        )

    def _region_above(self, level: Array) -> Region:
        return self._region(self._ratios, level + self._slack(self._ratios), True)

    def _region_of_content(self, gamma: Array, by_ratio: bool) -> Region:
        scores = self._ratios if by_ratio else self.masses[:, 1]
        level = find_level_of_masses(scores, self.masses[:, 1], gamma)
        return self._region(scores, level - self._slack(scores), by_ratio)

    def _cells(
        self, widths: list[Array], span: ArrayInput | None, capacity: int | None
    ) -> list[Cells]:
        xp, is_active, values = get_namespace(), self._real, self.values
        last = values[is_active.sum() - 1]
        if any(width is not None for width in widths):

            def log_masses(cuts: Array) -> tuple[Array, Array]:
                segments = xp.searchsorted(cuts, values, side="right")
                return segment_logsumexp(self.masses, segments, len(cuts) + 1), self.error

            # Cells are closed below, so the last value needs one that starts at or before it.
            covered_range = Range(values[0], last + xp.asarray(widths, float).min() * (1 - 1e-3))
            spans = xp.stack([covered_range.lower, covered_range.upper])[None]
            lrse = self._mode(of_ratio=True)
            return build_partitions(
                widths, span, capacity, covered_range, lambda: spans, log_masses, lrse
            )
        midpoints = xp.where(is_active[1:], (values[1:] + values[:-1]) / 2, np.inf)
        edges = xp.concatenate([np.full(1, -np.inf), midpoints, np.full(1, np.inf)])
        points = xp.where(is_active, values, np.nan)
        prior, posterior = self.masses.T
        return [Cells(points, edges, prior, posterior, is_active, self.error, atoms=True)] * len(
            widths
        )

    def _build_plot_data(self) -> plots.PlotData:
        lrse = self._mode(of_ratio=True)
        is_visible = (self.masses - self.masses.max(0) > [-3, -8]).any(1) | (self.values == lrse)
        visible_range = slice(is_visible.argmax(), len(is_visible) - is_visible[::-1].argmax())
        prior, posterior = self.masses[visible_range].T
        return plots.PlotData(self.values[visible_range], prior, posterior, lrse, discrete=True)


def _compute_log_ratios(masses: Array) -> Array:
    return get_namespace().where(masses[:, 1] > -np.inf, masses[:, 1] - masses[:, 0], -np.inf)


def sort_support(values: Array, *columns: Array, masses: Array) -> tuple[Array, ...]:
    """Sort by value, and drop values of zero prior mass (under a transform, move them last)."""
    xp = get_namespace()
    is_active = masses[:, 0] > -np.inf
    order = xp.argsort(xp.where(is_active, values, np.inf))
    order = order if is_tracing() else order[: is_active.sum()]
    return values[order], *(column[order] for column in columns), masses[order]


def from_masses(prior: Any, posterior: Any, values: Any = None) -> Belief:
    """The belief about a finite ψ, from its prior and posterior probabilities.

    Args:
        prior: The probability of each value, or weights in proportion to them.
        posterior: The same after the data.
        values: The numeric values of ψ. By default 0, 1, 2 and so on.
    """
    with use_precision():
        xp = get_namespace()
        if hasattr(prior, "reindex") and hasattr(posterior, "reindex"):
            if set(prior.index) != set(posterior.index):
                raise InputError("prior and posterior are indexed by different values.")
            posterior = posterior.reindex(prior.index)
        prior, posterior = as_array(prior, "prior"), as_array(posterior, "posterior")
        values = np.arange(prior.size) if values is None else as_array(values, "values")
        if prior.ndim != 1 or not prior.size or not prior.shape == posterior.shape == values.shape:
            shapes = f"{prior.shape}, {posterior.shape} and {values.shape}"
            raise InputError(
                f"prior, posterior and values must be vectors of one length: {shapes}."
            )
        weights = xp.stack([prior, posterior], 1).astype(float)
        is_valid = check_input(
            (weights >= 0) & (weights < np.inf), "Masses must be finite and not negative."
        )
        is_valid &= check_input(
            weights.sum(0) > 0, "The prior and the posterior must each have some mass."
        )
        is_unsupported = (weights[:, 0] == 0) & (weights[:, 1] > 0)
        is_valid &= check_input(~is_unsupported, "The posterior has mass where the prior has none.")
        is_valid &= check_input(
            xp.diff(xp.sort(values.astype(float))) > 0, "The values must be distinct."
        )
        sorted_values, masses = sort_support(
            xp.asarray(values, float), masses=restore_log_zero(log(weights / weights.sum(0)))
        )
        support = Range(sorted_values[0], sorted_values[(masses[:, 0] > -np.inf).sum() - 1])
        error = mask_invalid(is_valid, xp.asarray(4 * get_epsilon())[()])
        double, tail_log_ratios = is_double(), np.full(2, -np.inf)
        return DiscreteBelief(
            error,
            get_status(is_valid, Status.INVALID_INPUT),
            "given masses",
            "ψ",
            double,
            sorted_values,
            masses,
            support,
            tail_log_ratios,
            None,
            values.dtype,
        )
