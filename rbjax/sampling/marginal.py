"""The sampled marginal density of ψ: which runs are made, how far they reach, and their error."""

import contextlib
import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np

from rbjax.belief.continuous import LOG_DENSITY_CUTOFF
from rbjax.belief.density_table import POSTERIOR, PRIOR, DensityTable
from rbjax.errors import AccuracyError
from rbjax.numerics.backend import Array, get_epsilon, is_tracing
from rbjax.sampling.hmc import Sampler
from rbjax.sampling.pilot import draw_mixed_values
from rbjax.sampling.ratio_curve import MAX_COORDINATE, UNDERFLOW_DEPTH, RatioCurve, scale_errors
from rbjax.sampling.reference import Reference
from rbjax.sampling.umbrella import RatioEstimate, StoppingRule, estimate_ratio
from rbjax.sampling.windows import OUTWARD, place_windows

# A depth is minus a log density of s, whose maximum is near 0.
_DEPTH = 36.0  # of the first run
_FAR_DEPTH = 150.0  # to which the greatest ratio is sought, if it rises little
_ERROR_DEPTH, _CORE_DEPTH = 20.0, 7.0  # within which the error should, and must, meet the tolerance
_WINDOW_COUNTS = 16, 32  # the second for an extension, or where the first leaves too much bias
_LINEAR_WIDTHS = 3  # the window coordinate is logarithmic beyond this many standard deviations
_MAX_LOG_DISTANCE = 0.55  # toward a bound of ψ, times -log ε; further on, rounding dominates
# The following constants are empirical.
_MAXIMUM_MARGIN = 4.0  # windows reach this far below the greatest log ratio
_DEPTH_PER_LOG_RATIO = 20  # but no deeper than this many times its rise, or `_FAR_DEPTH`
_MAX_TAIL_ERROR = 0.5  # beyond which extrapolation is the better estimate
_LIMIT_FRACTION = 0.8  # of the limit of s, beyond which a window counts as there
_MAX_RETRY_EXCESS = 3  # of the error over the tolerance, for more windows to be worth a try
_SPAN_STEP = 0.2  # in s; requested values are rounded outward, so that runs are reused
_SPAN_MARGIN = 1.25  # by which windows reach beyond those, as their extent is approximate
_TAIL_WORK, _SPAN_WORK = 0.04, 0.8  # of the budget: for both far tails, and to reach given values

Span = tuple[float, float]


class _Profile(NamedTuple):
    s: np.ndarray
    errors: np.ndarray  # scaled
    depths: np.ndarray
    is_core: np.ndarray  # whether the error counts, however large


@jax.tree_util.register_static
class SampledMarginal:
    """A `DensityEvaluator` whose first density is a reference, and whose second is sampled.

    An extension is a run of its own with a fixed seed, so no answer depends on earlier queries.
    """

    def __init__(
        self, pilot: Sampler, site_index: np.ndarray, reference: Reference, rule: StoppingRule
    ) -> None:
        """Make the first run. The centre and width of the reference's coordinate are replaced."""
        self._site_index, self._rule, self._pilot = site_index, rule, pilot.fork(0)
        self._pilot.target = dataclasses.replace(pilot.target, quantity=reference.coordinate)
        y = reference.coordinate.to_y(draw_mixed_values(self._pilot))
        lower, center, upper = np.quantile(y, [0.16, 0.5, 0.84])
        width = _LINEAR_WIDTHS * (upper - lower) / 2
        coordinate = dataclasses.replace(reference.coordinate, center=center, width=width)
        self._pilot.target = dataclasses.replace(pilot.target, quantity=coordinate)
        self._pilot_s = coordinate.from_y(y)
        self._reference = dataclasses.replace(reference, coordinate=coordinate)
        is_unbounded = reference.table.axis.range.unbounded
        max_distance = np.inf if is_unbounded else -_MAX_LOG_DISTANCE * np.log(get_epsilon())
        self._limits = OUTWARD * min(np.arcsinh(max_distance / width), MAX_COORDINATE)
        for window_count in _WINDOW_COUNTS:
            self._curve = self._sample(window_count, _DEPTH, (0, 0), None)
            self.error = self._estimate_error()
            if not rule.max_error < self.error < _MAX_RETRY_EXCESS * rule.max_error:
                break
        self._extend = functools.cache(self._sample_extension)

    def _sample_extension(self, depth: float, span: Span) -> RatioCurve | None:
        """Return None if the run fails. The values that it was to give then stay unknown."""
        with contextlib.suppress(AccuracyError):
            return self._sample(_WINDOW_COUNTS[-1], depth, span, None if any(span) else self._curve)
        return None

    def _sample(
        self, window_count: int, depth: float, span: Span, inner: RatioCurve | None
    ) -> RatioCurve:
        """Sample down to `depth` and over `span`. Only errors beyond `inner` count."""
        sampler, rule = self._pilot.fork(1), self._rule

        def must_cover(s: np.ndarray, log_density: np.ndarray, log_ratio: np.ndarray) -> np.ndarray:
            maximum = log_ratio.max(where=log_density > -UNDERFLOW_DEPTH, initial=-np.inf)
            max_depth = _DEPTH_PER_LOG_RATIO * (maximum - log_ratio[log_density.argmax()])
            is_near_maximum = log_ratio > maximum - _MAXIMUM_MARGIN
            is_near_maximum &= log_density > -max(_FAR_DEPTH, max_depth)
            is_requested = (s >= _SPAN_MARGIN * span[0]) & (s <= _SPAN_MARGIN * span[1])
            return (log_density > -depth) | is_near_maximum | is_requested

        def measure_errors(estimate: RatioEstimate) -> np.ndarray:
            s, errors, depths, is_core = self._profile_estimate(estimate, inner)
            masks = [(depths < _ERROR_DEPTH) | is_core, is_core]
            if any(span):
                masks = [(s >= span[0]) & (s <= span[1])]
            elif inner is not None:
                masks = [depths < _FAR_DEPTH]
            return np.array([errors.max(where=mask, initial=0.0) for mask in masks])

        windows, reference = place_windows(
            sampler, self._pilot_s, self._reference, window_count, must_cover, self._limits
        )
        if inner is not None or any(span):
            max_work = sampler.work + (_SPAN_WORK if any(span) else _TAIL_WORK) * rule.max_work
            rule = rule._replace(target_work=0.0, max_work=max_work)
        estimate = estimate_ratio(
            sampler, windows, self._site_index, reference, rule, measure_errors
        )
        self._pilot.work = sampler.work if inner is None and not any(span) else self._pilot.work
        # Each tail ends where it first fails, and is left to an extension or to extrapolation.
        s, errors, _, is_core = self._profile_estimate(estimate, inner)
        failed = s[errors > _MAX_TAIL_ERROR]
        lower = failed.max(where=failed < s[is_core][0], initial=-np.inf)
        upper = failed.min(where=failed > s[is_core][-1], initial=np.inf)
        estimate = estimate._replace(limits=s[(s > lower) & (s < upper)][[0, -1]])
        return self._build_curve(estimate)

    def _build_curve(self, estimate: RatioEstimate) -> RatioCurve:
        is_at_limit = estimate.limits / self._limits > _LIMIT_FRACTION
        return RatioCurve.from_estimate(estimate, is_at_limit, self._rule.max_error)

    def _profile_estimate(self, estimate: RatioEstimate, inner: RatioCurve | None) -> _Profile:
        """Evaluate `estimate` at its points. With `inner`, use only its changes beyond that."""
        s = estimate.points
        origin = s if inner is None else np.clip(s, *inner.estimate.limits)
        log_ratios, errors = self._build_curve(estimate).evaluate(s, inner and origin)
        log_ratios += 0 if inner is None else inner.evaluate(origin)[0]
        depths = -estimate.reference.compute_log_density(s) - log_ratios
        is_maximum = log_ratios == np.nanmax(log_ratios)
        is_core = (depths < np.nanmin(depths) + _CORE_DEPTH) | is_maximum
        is_core = is_core if inner is None else s == origin
        return _Profile(s, scale_errors(errors, log_ratios), depths, is_core)

    def _estimate_error(self) -> float:
        """Return the greatest error in the bulk, or further out where it meets the tolerance."""
        _, errors, depths, is_core = self._profile_estimate(self._curve.estimate, None)
        is_counted = is_core | ((depths < _ERROR_DEPTH) & (errors < self._rule.max_error))
        return float(errors[is_counted].max()) + self._curve.estimate_truncation_error()

    def _select_extension(self, s: np.ndarray) -> RatioCurve | None:
        """Return a run over both far tails, if the first omits any `s` whose density is not 0."""
        values, errors = self._curve.evaluate(s)
        # The extrapolated density is an upper bound, if the tail is concave in s.
        log_density = values + self._curve.estimate.reference.compute_log_density(s)
        is_needed = (log_density > -UNDERFLOW_DEPTH) & (errors == np.inf)
        return self._extend(UNDERFLOW_DEPTH, (0, 0)) if is_needed.any() else None

    def extend_table(self, depth: float, cuts: Array) -> DensityTable:
        s = self._reference.to_s(np.asarray(cuts))
        is_deeper = LOG_DENSITY_CUTOFF < depth < UNDERFLOW_DEPTH + LOG_DENSITY_CUTOFF
        outer = self._extend(UNDERFLOW_DEPTH, (0, 0)) if is_deeper else self._select_extension(s)
        reference = (outer or self._curve).estimate.reference.extend(s)
        return self._curve.build_table(outer, reference, self.error)

    def log_ratio(self, table: DensityTable, y: Array) -> Array:
        """Return NaN where the ratio cannot be sampled to the tolerance."""
        if is_tracing():
            return np.nan * y
        is_near_pole = self._curve.is_near_pole(self._reference.coordinate.from_y(np.asarray(y)))
        return np.where(is_near_pole, np.nan, self.compute_spline_ratio(table, y))

    def compute_spline_ratio(self, table: DensityTable, y: Array) -> np.ndarray:
        """As `log_ratio`, but smoothed over any pole of the reference.

        Raises:
            AccuracyError: The ratio still changes where rounding ends the windows, before `y`.
        """
        s, max_error = self._reference.coordinate.from_y(np.asarray(y)), self._rule.max_error
        values, errors = self._curve.evaluate_joined(s, self._select_extension(s))
        if (is_far := errors > max_error).any():
            ends = np.array([s[is_far].min(initial=0), s[is_far].max(initial=0)])
            span = np.clip(
                np.sign(ends) * np.ceil(abs(ends) / _SPAN_STEP) * _SPAN_STEP, *self._limits
            )
            if curve := self._extend(_DEPTH, tuple(span)):
                values[is_far], errors[is_far] = curve.evaluate_joined(s[is_far], None)
                is_at_limit = curve.estimate.limits / self._limits > _LIMIT_FRACTION
                is_at_limit &= curve.evaluate_joined(curve.estimate.limits, None)[1] <= max_error
                if (is_at_limit & ~curve.is_complete & (span == self._limits)).any():
                    raise AccuracyError("The value is too far in a tail to be sampled.")
        log_evidence = table.totals[POSTERIOR] - table.totals[PRIOR]
        return np.where(errors <= max_error, values - log_evidence, np.nan)
