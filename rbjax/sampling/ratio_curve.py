"""A sampled log ratio over the whole support, and its density table."""

from typing import NamedTuple

import numpy as np

from rbjax.belief.density_table import DensityTable, build_density_table
from rbjax.numerics import chebyshev
from rbjax.numerics.logspace import LOG_ZERO
from rbjax.sampling.reference import Reference
from rbjax.sampling.umbrella import RatioEstimate
from rbjax.tabulation.options import RELATIVE_ERROR_THRESHOLD

UNDERFLOW_DEPTH = 750.0  # a probability whose log is below minus this is 0
MAX_COORDINATE = 14.0  # of s, about two million standard deviations
# The following constants are empirical.
_MIN_FLAT_FRACTION = 1 / 16  # of the points, over which a ratio must not change to count as flat
_MIN_FLAT_ERROR = 0.003  # a smaller change counts as none
_MIN_FLAT_LENGTH = 2.0  # in the log distance from a bound, for a flat ratio to be the limit there
_MIN_POWER = 0.1  # next to a bound, a ratio that changes as a smaller power of ψ is constant
_MIN_SLOPE = 1e-6
_END_OFFSETS = np.array([-0.1, 0.1])  # in s, so that the end panels hold only the continuation
_SLOPE_POINTS = 8  # over which the slope at an end is measured
_MIN_DECAY_RATE = 1e-3  # keeps the extrapolated mass finite
_MAX_POLE_EXCESS = 0.3  # of the log reference density over its mean between two knots
_NODES = np.clip(chebyshev.NODES(), 1e-9, 1 - 1e-9)  # an edge can be at a discontinuity


class RatioCurve(NamedTuple):
    """The log ratio of one run, continued linearly in s beyond its `ends`."""

    estimate: RatioEstimate
    ends: np.ndarray  # [left or right]
    slopes: np.ndarray  # [left or right], outward; exactly 0 where the ratio has converged
    is_complete: np.ndarray  # [left or right]: whether the continuation is accurate

    @classmethod
    def from_estimate(
        cls, estimate: RatioEstimate, is_at_limit: np.ndarray, max_error: float
    ) -> "RatioCurve":
        """Continue the ratio as a constant from where it stops changing, or else linearly.

        Args:
            is_at_limit: [left or right], whether no window can be further out.
        """
        ends, slopes, is_complete = estimate.limits.copy(), np.zeros(2), np.zeros(2, bool)
        support, coordinate = estimate.reference.table.axis.range, estimate.reference.coordinate
        for side, s in enumerate((estimate.points, estimate.points[::-1])):
            is_bounded = np.isfinite(support.upper if side else support.lower)
            changes, errors = estimate.evaluate(s, s[:1])
            is_flat = (abs(changes) <= np.maximum(errors, _MIN_FLAT_ERROR)) & (errors < max_error)
            last = np.argmin(np.r_[is_flat, False]) - 1
            if last < _MIN_FLAT_FRACTION * len(s):
                change, distance = (
                    -changes[_SLOPE_POINTS],
                    np.ptp(coordinate.to_y(s[: _SLOPE_POINTS + 1])),
                )
                is_complete[side] = (
                    is_at_limit[side] and is_bounded and abs(change) < _MIN_POWER * distance
                )
                slopes[side] = 0 if is_complete[side] else change / abs(s[_SLOPE_POINTS] - s[0])
                continue
            ends[side] = s[last // 2]  # halfway in, the true change is far below the error
            is_long = np.ptp(coordinate.to_y(s[np.array([0, last])])) > _MIN_FLAT_LENGTH
            is_complete[side] = is_at_limit[side] or (is_long and is_bounded)
        values, errors = estimate.evaluate(ends)
        is_complete &= scale_errors(errors, values) <= max_error
        # A query takes a slope of 0 to mean that the limit is known.
        slopes[(slopes == 0) & ~is_complete] = -_MIN_SLOPE
        return cls(estimate, ends, slopes, is_complete)

    def evaluate(self, s: np.ndarray, origin: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
        """Return the log ratio and its error, which is infinite where it is extrapolated."""
        inside = np.clip(s, *self.ends)
        origin = None if origin is None else np.clip(origin, *self.ends)
        values, errors = self.estimate.evaluate(inside, origin)
        side, limits = 1 * (s > inside), self.estimate.limits
        is_known = ((s >= limits[0]) & (s <= limits[1])) | self.is_complete[side]
        return values + abs(s - inside) * self.slopes[side], np.where(is_known, errors, np.inf)

    def evaluate_joined(self, s: np.ndarray, outer: "RatioCurve | None") -> tuple[np.ndarray, ...]:
        """Return the log ratio and its scaled error, with `outer` in place of extrapolation."""
        values, errors = self.evaluate(s)
        if outer is not None and (is_far := errors == np.inf).any():
            origin = np.clip(s[is_far], *self.estimate.limits)
            start, start_errors = self.evaluate(origin)
            changes, change_errors = outer.evaluate(s[is_far], origin)
            values[is_far], errors[is_far] = start + changes, np.hypot(start_errors, change_errors)
        return values, scale_errors(errors, values)

    def estimate_truncation_error(self) -> float:
        """Return the mass beyond the incomplete ends: the density over its rate of decay."""
        s = self.estimate.points[np.array([[0, _SLOPE_POINTS], [-1, -1 - _SLOPE_POINTS]])]
        outer, inner = (self.evaluate(s)[0] + self.estimate.reference.compute_log_density(s)).T
        decay_rates = np.maximum((inner - outer) / np.ptp(s, axis=1), _MIN_DECAY_RATE)
        return float(np.exp(outer) / decay_rates @ ~self.is_complete)

    def is_near_pole(self, s: np.ndarray) -> np.ndarray:
        """Return where the reference has a peak that is too narrow for the spline to resolve."""
        reference, knots = self.estimate.reference, self.estimate.fit.knots[::2]
        log_means = reference.compute_log_masses(knots) - np.log(np.diff(knots))
        local_maxima = np.maximum.reduce([log_means[:-2], log_means[1:-1], log_means[2:]])
        index = np.searchsorted(knots, s) - 2
        is_inside = (index >= 0) & (index < len(local_maxima))
        excess = reference.compute_log_density(s) - local_maxima[index * is_inside]
        return is_inside & (excess > _MAX_POLE_EXCESS)

    def build_table(
        self, outer: "RatioCurve | None", reference: Reference, error: float
    ) -> DensityTable:
        """Tabulate `reference` and the ratio. A panel whose error exceeds `error` is untrusted."""
        edges = [reference.panel_edges]
        for curve in filter(None, (self, outer)):
            knots = np.clip(curve.estimate.fit.knots[::2], *curve.estimate.limits)
            edges.append(
                reference.to_t(np.r_[knots, curve.ends, curve.estimate.limits + _END_OFFSETS])
            )
        steps = reference.to_t(np.arange(-2 * MAX_COORDINATE, 2 * MAX_COORDINATE))
        t = np.unique(np.concatenate([*edges, np.clip(steps, edges[0][0], edges[0][-1])]))
        bounds = np.stack([t[:-1], t[1:]], 1)
        t = bounds[:, :1] + np.diff(bounds) * _NODES
        s, log_prior = reference.to_s(t), np.maximum(reference.interpolate(t), LOG_ZERO)
        log_ratio, errors = (a.reshape(t.shape) for a in self.evaluate_joined(s.ravel(), outer))
        is_known = errors < np.inf
        if (abs(log_ratio) <= error)[is_known].all():
            log_ratio *= 0  # numerical error must not appear as evidence
        has_underflowed = (~is_known & (log_prior + log_ratio < -UNDERFLOW_DEPTH)).all(1)
        log_ratio[has_underflowed | (log_prior < LOG_ZERO / 2).all(1)] = LOG_ZERO

        ends, middles = ([0, -1], [0, -1]), ([0, -1], [len(_NODES) // 2] * 2)
        slopes = (log_ratio[ends] - log_ratio[middles]) / abs(t[ends] - t[middles])
        slopes = np.where(log_ratio[ends] == LOG_ZERO, -1.0, slopes)
        panel_errors = np.where(self.is_near_pole(s).any(1), np.inf, errors.max(1))
        return build_density_table(
            reference.table.axis,
            bounds,
            np.stack([log_prior, log_ratio], 1),
            np.stack([log_prior.min(1) > LOG_ZERO / 2, np.ones(len(t), bool)], 1),
            np.stack([reference.tail_slopes, slopes], 1),
            np.where(has_underflowed, 0.0, panel_errors),
            panel_errors <= error,
            np.where(is_known[ends], reference.table.tail_error, np.inf),
        )


def scale_errors(errors: np.ndarray, log_ratios: np.ndarray) -> np.ndarray:
    """Return `errors` relative to a tolerance that grows with the log ratio. NaN is infinite."""
    scaled = errors / np.maximum(abs(log_ratios) / RELATIVE_ERROR_THRESHOLD, 1)
    return np.where(np.isnan(scaled), np.inf, scaled)
