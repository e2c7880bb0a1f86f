"""The ratio of a density of y to a reference density, by umbrella sampling to a tolerance."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rbjax.errors import AccuracyError
from rbjax.numerics.batching import take_rows
from rbjax.numerics.logspace import logsumexp
from rbjax.sampling.control_variates import WindowHistograms, build_control_basis
from rbjax.sampling.hmc import CHAIN_COUNT, ROUND_LENGTH, Sampler, Windows
from rbjax.sampling.reference import Reference
from rbjax.sampling.spline_fit import SplineFit, build_knots, evaluate_basis, fit_splines, subdivide

# Three, and more because the weights, the spline and the run length are chosen from the same draws.
_STANDARD_ERRORS = 3.3
_BIAS_STANDARD_ERRORS = 2  # a smaller change under a finer spline is attributed to noise
_POINTS_PER_KNOT = 8
_INITIAL_ROUNDS = 6
_MIN_GROWTH, _MAX_GROWTH = 1.3, 5.0  # of the number of rounds between two fits
# An error is attributed to bias if it keeps this fraction while the draws grow by this factor.
_STALL_FRACTION, _STALL_GROWTH = 0.8, 3
_MARGIN = 1.1  # on a predicted number of rounds
_MIN_TRIAL_WORK = 0.05  # the fraction of the budget before a tolerance is judged out of reach
_CHUNK_SIZE = 1 << 18  # coordinates of the draws that are held at one time
_MAX_CHUNK_ROUNDS = 4
_MAX_STARTS = 2  # the first draws are discarded if a window has not reached equilibrium
# Of a window's mean, in its standard deviations: to keep the first draws, and to use the window.
_MAX_INITIAL_DRIFT, _MAX_DRIFT = 1.3, 2.0
_MAX_VARIATION = 1e3  # the sum of the absolute weights of a chain, above which its controls failed
_MIN_WINDOWS, _MAX_GAP = 6, 2
_MIN_ROUGHNESS = 0.02  # of a log reference density about its spline, to be worth removing


class RatioEstimate(NamedTuple):
    """The log of a density over its reference, which is known between `limits`."""

    fit: SplineFit
    limits: np.ndarray
    reference: Reference
    # The spline is the log density, less the residual of the reference from these coefficients.
    smooth_reference: np.ndarray | None

    def evaluate(self, y: np.ndarray, origin: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
        """Return the log ratio and its error, or those of its change from `origin`."""
        fit, (basis, offset) = self.fit, self._expand(y)
        if origin is not None:
            origin_basis, origin_offset = self._expand(origin)
            basis, offset = basis - origin_basis, offset - origin_offset
        noise, bias_noise = (
            np.linalg.norm(basis @ deviations, axis=-1)
            for deviations in (fit.deviations, fit.bias_deviations)
        )
        bias = np.maximum(abs(basis @ fit.bias) - _BIAS_STANDARD_ERRORS * bias_noise, 0)
        return basis @ fit.coefficients + offset, _STANDARD_ERRORS * noise + bias

    def _expand(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        basis = evaluate_basis(self.fit.knots, y)
        if self.smooth_reference is None:
            return basis, -self.reference.compute_log_density(y)
        return basis, -basis @ self.smooth_reference

    @property
    def points(self) -> np.ndarray:
        """Increasing values of y that resolve the spline within `limits`."""
        return np.unique(np.clip(subdivide(self.fit.knots, _POINTS_PER_KNOT), *self.limits))

    def normalize(self) -> "RatioEstimate":
        """Return the estimate with unit mass within `limits`. B-splines sum to 1."""
        (knots, coefficients, *changes), edges = self.fit, self.points
        basis, offset = self._expand((edges[1:] + edges[:-1]) / 2)
        terms = self.reference.compute_log_masses(edges) + basis @ coefficients + offset
        mean_basis = np.exp(terms - logsumexp(terms)) @ basis
        centered = (change - mean_basis @ change for change in changes)
        return self._replace(fit=SplineFit(knots, coefficients - logsumexp(terms), *centered))


class StoppingRule(NamedTuple):
    """Aim at `target_error` within `target_work`, and at `max_error` within `max_work`."""

    target_error: float
    target_work: float
    max_error: float
    max_work: float

    def select_growth(self, errors: np.ndarray, work: float, sampling_work: float) -> float:
        """Return the factor by which to increase the draws, or 1 to stop.

        Args:
            errors: The greatest error over a wide range, and over the part that must be accurate.
        """
        cheap, affordable = 1 + (np.array([self.target_work, self.max_work]) - work) / sampling_work
        required = (errors[-1] / self.max_error) ** 2
        growth = min(max(_MARGIN * required, _MIN_GROWTH), affordable) if required > 1 else 1.0
        # The first errors are too noisy to justify giving up.
        if required > 2 * affordable and sampling_work > _MIN_TRIAL_WORK * self.max_work:
            return 1.0
        goals = np.array([self.target_error, self.max_error / 2, self.max_error])
        desired = _MARGIN * (errors[0] / goals) ** 2
        if (reachable := desired[desired < cheap]).size and reachable[0] > _MARGIN:
            growth = max(growth, reachable[0], _MIN_GROWTH)
        return min(growth, _MAX_GROWTH) if growth > _MARGIN else 1.0


def estimate_ratio(
    sampler: Sampler,
    windows: Windows,
    site_index: np.ndarray,
    reference: Reference,
    rule: StoppingRule,
    measure_errors: Callable[[RatioEstimate], np.ndarray],
) -> RatioEstimate:
    """Run the adapted chains until `rule` accepts the result of `measure_errors`."""
    chunk_size = CHAIN_COUNT * ROUND_LENGTH * len(site_index)
    chunk_rounds = np.clip(_CHUNK_SIZE // chunk_size, 1, _MAX_CHUNK_ROUNDS)

    def add_rounds(count: int) -> None:
        for start in range(0, count, chunk_rounds):
            draws = sampler.run_rounds(min(count - start, chunk_rounds))
            sampler.add_work(histograms.add_draws(draws))

    for _ in range(_MAX_STARTS):
        basis = build_control_basis(sampler, sampler.run_round(), len(windows.center), site_index)
        histograms, initial_work = WindowHistograms(basis), sampler.work
        add_rounds(_INITIAL_ROUNDS)
        if histograms.is_stationary(_MAX_INITIAL_DRIFT).all():
            break
    round_count, history = _INITIAL_ROUNDS, {}
    while True:
        try:
            candidates = _fit_candidates(histograms, windows, reference)
        except np.linalg.LinAlgError as cause:
            raise AccuracyError("The draws of some windows are degenerate.") from cause
        errors = np.nan_to_num([*map(measure_errors, candidates)], nan=np.inf)
        best = errors.sum(1).argmin()
        growth = rule.select_growth(errors[best], sampler.work, sampler.work - initial_work)
        count = int(np.ceil(round_count * (growth - 1)))
        history[round_count] = error = errors[best, -1]
        # More draws do not reduce the bias of the spline.
        earlier = [
            past for rounds, past in history.items() if _STALL_GROWTH * rounds <= round_count
        ]
        if not count or (len(earlier) > 1 and error > _STALL_FRACTION * earlier[-1]):
            return candidates[best]
        add_rounds(count)
        round_count += count


def _fit_candidates(
    histograms: WindowHistograms, windows: Windows, reference: Reference
) -> list[RatioEstimate]:
    """Fit the windows that are at equilibrium, in each way that can be the most accurate."""
    weights = histograms.estimate_weights()
    has_valid_controls = abs(weights).sum(2).max(1) < _MAX_VARIATION
    is_unstable = ~(histograms.is_stationary(_MAX_DRIFT) & has_valid_controls)
    # The spline can bridge a short gap. Beyond a longer one, no window is used.
    left, right = np.split(np.convolve(is_unstable, np.ones(_MAX_GAP + 1), "same") > _MAX_GAP, 2)
    is_kept = ~is_unstable & (np.r_[np.cumsum(left[::-1])[::-1], np.cumsum(right)] == 0)
    if is_kept.sum() < _MIN_WINDOWS:
        raise AccuracyError("The chains did not reach equilibrium.")
    windows, points, weights = take_rows((windows, histograms.points, weights), is_kept)
    means = np.sort((weights.mean(1) * points).sum(1))
    centers = np.r_[means[0], (means[:-2] + 2 * means[1:-1] + means[2:]) / 4, means[-1]]
    knots = build_knots(centers, histograms.basis.y_scale[is_kept, 0])
    variants = [(weights, None)]

    # A pole or a kink of the reference usually remains in the density, and can be divided out.
    edges = subdivide(knots, _POINTS_PER_KNOT)
    nodes, averages = (edges[1:] + edges[:-1]) / 2, _compute_log_averages(reference, edges)
    if np.isfinite(averages).all():
        basis = evaluate_basis(knots, nodes)
        smooth = np.linalg.lstsq(basis, averages)[0]
        is_inside = (nodes > means[1]) & (nodes < means[-2])
        if abs(basis @ smooth - averages)[is_inside].max() > _MIN_ROUGHNESS:
            factors = np.exp(np.interp(points, nodes, basis @ smooth - averages, 0, 0))
            variants.append((weights * factors[:, None], smooth))
    return [
        RatioEstimate(fit, means[[0, -1]], reference, smooth).normalize()
        for weights, smooth in variants
        for fit in fit_splines(knots, windows, points, weights)
    ]


def _compute_log_averages(reference: Reference, edges: np.ndarray) -> np.ndarray:
    return reference.compute_log_masses(edges) - np.log(np.diff(edges))
