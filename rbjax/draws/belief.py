"""The interval estimates that a belief from draws adds to `Belief`."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from rbjax.belief.belief import Belief, _at_each, query
from rbjax.belief.region import Region, mask_invalid
from rbjax.belief.results import Assessment, Peak
from rbjax.draws.empirical import WeightedEcdf
from rbjax.errors import AccuracyError
from rbjax.model.inputs import as_array
from rbjax.numerics.backend import (
    TRUE,
    Array,
    ArrayInput,
    get_namespace,
    is_tracing,
    pytree_dataclass,
    use_precision,
)
from rbjax.numerics.logspace import exp
from rbjax.report import evidence, text

MAX_LOG_ERROR = 1.5  # the greatest error in a log ratio that still counts as settled


class IntervalEstimate(NamedTuple):
    """A log estimate, valid only where `settled`, with bounds that are valid everywhere."""

    estimate: Array
    bounds: Array  # [..., 2]
    settled: Array

    @property
    def error(self) -> Array:
        half_width = get_namespace().abs(self.bounds - self.estimate[..., None]).max(-1)
        return get_namespace().where(self.settled, half_width, np.inf)[()]


@pytree_dataclass
class BoundedAssessment(Assessment):
    """An assessment from draws. A value that they cannot settle is NaN.

    Attributes:
        settled: Whether the draws settle the ratio.
        log_ratio_bounds: (lower, upper). Either may be infinite.
        log_bayes_factor_bounds: The same for the Bayes factor.
        log_prior_probability_bounds: The same for the prior probability.
        log_posterior_probability_bounds: The same for the posterior probability.
    """

    settled: Array | None = None
    log_ratio_bounds: Array | None = None
    log_bayes_factor_bounds: Array | None = None
    log_prior_probability_bounds: Array | None = None
    log_posterior_probability_bounds: Array | None = None

    def _describe(self, hypothesis: str) -> str:
        if self.settled:
            return Assessment._describe(self, hypothesis)
        _, ratio, prior, posterior = self._get_log_estimates()
        if prior.value != -np.inf:
            hypothesis += f" ({evidence.describe_probabilities(prior, posterior)})"
        return evidence.describe_bounds(hypothesis, ratio)

    def _get_log_bounds(self) -> tuple[Array, ...]:
        names = "bayes_factor", "ratio", "prior_probability", "posterior_probability"
        return tuple(getattr(self, f"log_{name}_bounds") for name in names)


@pytree_dataclass
class BoundedRegion(Region):
    """A region from draws.

    Attributes:
        settled: False if an end lies beyond the draws, so that it is extrapolated.
    """

    settled: Array

    def described(self, error: float) -> str:
        suffix = "" if self.settled else "; the draws do not settle every end"
        return Region.described(self, error) + suffix


class DrawsBelief(Belief):
    """A belief estimated from draws.

    Its `error` holds over the central 95% of the posterior. Each assessment has its own.
    """

    posterior_draws: WeightedEcdf
    prior_draws: WeightedEcdf | None

    @query
    def log_ratio_bounds(self, value: ArrayInput) -> Array:
        """Return (lower, upper) for log RB at each of `value`, along a last axis."""
        return _estimate_at_values(self, value).bounds

    @query
    def settles(self, value: ArrayInput) -> Array:
        """Return whether the draws give an estimate, and not only bounds, at each of `value`."""
        return _estimate_at_values(self, value).settled

    @property
    def lrse(self) -> Array:
        """The value with the greatest ratio. It raises an error if that lies beyond the draws."""
        return self.peak.value

    @property
    def peak(self) -> Peak:
        """The LRSE, with whether it is tied or on a boundary."""
        peak, settled = _find_peak(self)
        if not isinstance(settled, jax.Array) and not settled:
            location = self._describe_peak_location(peak.value)
            raise AccuracyError(
                f"The draws cannot settle the LRSE of {self.name}: {location}. Use rb.infer on the "
                "model, which reaches any value."
            )
        return mask_invalid(settled, peak)

    def assess(
        self,
        value: ArrayInput | None = None,
        between: ArrayInput | None = None,
        among: ArrayInput | None = None,
    ) -> BoundedAssessment:
        """Assess a hypothesis. If the draws cannot settle it, the result holds only bounds."""
        if value is not None and between is None and among is None:
            return _assess_point(self, value)
        assessment = Belief.assess(self, value, between, among)
        with use_precision():
            hypothesis = as_array(between if among is None else among, "The hypothesis")
            intervals = hypothesis if among is None else get_namespace().stack([hypothesis] * 2, -1)
            return _assess_set(self, assessment, intervals)

    def _lines(self) -> dict[str, str]:
        peak, settled = _find_peak(self)
        lines = self._format_lines_at(peak)
        if not settled:
            lines["LRSE"] = f"not settled: {self._describe_peak_location(peak.value)}"
        if self.error == np.inf:
            lines["method"] = f"{self.method}; too few to settle the ratio throughout"
        else:
            lines["method"] += " in the central 95% of the posterior"
        return lines

    def _describe_peak_location(self, value: Array) -> str:
        lower, upper = self.posterior_draws.get_quantile(np.array([0.0, 1.0]))
        quantiles = self.posterior_draws.get_quantile(np.linspace(0, 1, 2001))
        with use_precision():
            settled = quantiles[self._estimate_log_ratio(quantiles).settled]
        if len(settled) and not settled[0] <= value <= settled[-1]:
            side, end = ("above", settled[-1]) if value > settled[-1] else ("below", settled[0])
            return f"it may lie {side} {end:.4g}, where they become too sparse"
        return f"they are too sparse near {np.clip(value, lower, upper):.4g}"

    def _log_ratio(self, values: Array) -> Array:
        estimate, bounds, settled = self._estimate_log_ratio(values)
        if not is_tracing() and not settled.all():
            first = settled.argmin()
            ratio = evidence.LogEstimate(np.nan, *map(float, bounds[first]))
            raise AccuracyError(
                evidence.describe_bounds(f"{self.name} = {values[first]:g}", ratio)
                + " `assess` and `log_ratio_bounds` give the bounds, and rb.infer on the model "
                "gives the value."
            )
        return get_namespace().where(settled, estimate, np.nan)

    def _estimate_set_masses(
        self, estimate: Array, ecdf: WeightedEcdf | None, intervals: Array
    ) -> IntervalEstimate:
        """Return log masses [inside or outside] of sorted, disjoint `intervals`."""
        xp = get_namespace()
        if ecdf is None:
            return IntervalEstimate(estimate, xp.stack([estimate] * 2, -1), np.ones(2, bool))
        weight, variance = (part.sum() for part in ecdf.sum_weights(*intervals.T))
        weight = xp.stack([weight, xp.maximum(1 - weight, 0)])
        variance = xp.stack([variance, ecdf.cumulative_variances[-1] - variance])
        settled = ecdf.has_enough_draws(weight, variance)
        return IntervalEstimate(estimate, ecdf.bound_log_probability(weight, variance), settled)

    def _estimate_log_ratio(self, values: Array) -> IntervalEstimate:
        """Return the log ratio at each of `values`, [value], with its bounds."""
        raise NotImplementedError

    def _estimate_point_masses(self, values: Array) -> list[IntervalEstimate]:
        """Return the log prior and the log posterior probability of each of `values`."""
        raise NotImplementedError

    def _is_peak_settled(self, peak: Peak) -> Array:
        raise NotImplementedError


def add_settled_flag(region: Region, settled: Array) -> Region:
    contents = region.posterior_content, region.prior_content
    return BoundedRegion(region.intervals, *contents, region.values, settled)


def divide_estimates(
    numerator: IntervalEstimate, denominator: IntervalEstimate
) -> IntervalEstimate:
    """Return the log quotient, with bounds by interval arithmetic."""
    bounds = numerator.bounds - denominator.bounds[..., ::-1]
    bounds = get_namespace().where(bounds == bounds, bounds, np.array([-np.inf, np.inf]))
    return IntervalEstimate(
        numerator.estimate - denominator.estimate, bounds, numerator.settled & denominator.settled
    )


def _estimate_at_values(belief: DrawsBelief, value: ArrayInput) -> IntervalEstimate:
    values = _at_each(lambda values: values, value)
    return _reshape(belief._estimate_log_ratio(values.ravel()), values.shape)


def _reshape(estimates: IntervalEstimate, shape: tuple[int, ...]) -> IntervalEstimate:
    return IntervalEstimate(*(part.reshape(shape + part.shape[1:])[()] for part in estimates))


@query
def _find_peak(belief: DrawsBelief) -> tuple[Peak, Array]:
    peak = belief._peak()
    return peak, belief._is_peak_settled(peak)


@query
def _assess_point(belief: DrawsBelief, value: ArrayInput) -> BoundedAssessment:
    xp, ratio = get_namespace(), _estimate_at_values(belief, value)
    values, shape = _at_each(lambda values: values, value).ravel(), ratio.settled.shape
    levels = xp.where(ratio.settled, ratio.estimate, 0.0).ravel()
    strength = exp(belief._log_strength(levels)).reshape(shape)
    masses = belief._log_point_masses(values).reshape(*shape, 2, 2)
    complement_log_ratio = masses[..., 1, 1] - masses[..., 1, 0]
    log_odds = masses[..., 0, 1] - masses[..., 1, 1]
    complements = []
    for density_index, ecdf in enumerate((belief.prior_draws, belief.posterior_draws)):
        log_mass = masses[..., 1, density_index]
        complements.append(IntervalEstimate(log_mass, xp.stack([log_mass] * 2, -1), TRUE))
        if ecdf is not None:
            weight, variance = (part.reshape(shape) for part in ecdf.sum_weights(values, values))
            weight, variance = xp.maximum(1 - weight, 0), ecdf.cumulative_variances[-1] - variance
            is_settled = ecdf.has_enough_draws(weight, variance)
            complements[-1] = IntervalEstimate(
                log_mass, ecdf.bound_log_probability(weight, variance), is_settled
            )
    bayes_factor = divide_estimates(ratio, divide_estimates(complements[1], complements[0]))
    label = "" if is_tracing() else text.format_hypothesis(belief.name, value, None, None)
    log_values = ratio.estimate, strength, ratio.estimate - complement_log_ratio, log_odds
    probabilities = [_reshape(side, shape) for side in belief._estimate_point_masses(values)]
    return _build_assessment(log_values, ratio, bayes_factor, probabilities, label)


def _assess_set(belief: DrawsBelief, assessment: Assessment, intervals: Array) -> BoundedAssessment:
    xp = get_namespace()
    belief = jax.tree.map(xp.asarray, belief) if is_tracing() else belief
    lower, upper = xp.asarray(intervals, float).reshape(-1, 2).T
    order = xp.argsort(lower)
    upper = xp.maximum.accumulate(upper[order])
    # A draw where two intervals touch must count once.
    min_lower = xp.nextafter(xp.concatenate([np.full(1, -np.inf), upper[:-1]]), np.inf)
    intervals = xp.stack([xp.maximum(lower[order], min_lower), upper], 1)
    masses = belief._log_set_masses(xp.stack([xp.minimum(intervals[:, 0], upper), upper], 1))
    prior = belief._estimate_set_masses(masses[:, 0], belief.prior_draws, intervals)
    posterior = belief._estimate_set_masses(masses[:, 1], belief.posterior_draws, intervals)
    inside, outside = (
        IntervalEstimate(*(part[i] for part in divide_estimates(posterior, prior))) for i in (0, 1)
    )
    log_values = (
        assessment.log_ratio,
        assessment.strength,
        assessment.log_bayes_factor,
        assessment.log_posterior_odds,
    )
    probabilities = (
        IntervalEstimate(assessment.log_prior_probability, prior.bounds[0], prior.settled[0]),
        IntervalEstimate(
            assessment.log_posterior_probability, posterior.bounds[0], posterior.settled[0]
        ),
    )
    return _build_assessment(
        log_values, inside, divide_estimates(inside, outside), probabilities, assessment.hypothesis
    )


def _build_assessment(
    log_values: tuple,
    ratio: IntervalEstimate,
    bayes_factor: IntervalEstimate,
    probabilities: Sequence[IntervalEstimate],
    label: str,
) -> BoundedAssessment:
    prior, posterior = probabilities
    sources = ratio, ratio, bayes_factor, bayes_factor, prior, posterior
    values = *log_values, prior.estimate, posterior.estimate
    log_ratio, strength, factor, odds, log_prior, log_posterior = (
        get_namespace().where(source.settled, value, np.nan)[()]
        for value, source in zip(values, sources, strict=True)
    )
    bounds = ratio.bounds, bayes_factor.bounds, prior.bounds, posterior.bounds
    estimates = log_ratio, strength, factor, odds, log_prior, log_posterior
    return BoundedAssessment(*estimates, ratio.error, label, ratio.settled, *bounds)
