"""The sentence that an assessment prints, and the scale that grades its evidence."""

import math
from typing import NamedTuple

from rbjax.report import text


class LogEstimate(NamedTuple):
    """The log of a positive quantity, with bounds. `value` is NaN if only the bounds are known."""

    value: float
    lower: float
    upper: float

    @property
    def error(self) -> float:
        """The greatest distance from `value` to a bound; 0 if `value` is not finite."""
        is_finite = math.isfinite(self.value)
        return max(self.upper - self.value, self.value - self.lower) if is_finite else 0.0


class Grade(NamedTuple):
    """The thresholds that evidence must meet, both of them, to be described by `label`."""

    label: str
    min_factor: float  # of the Bayes factor, or of its reciprocal for evidence against
    min_probability: float  # of the posterior probability that agrees with the evidence


# 3 and 10 are Jeffreys' thresholds. A large factor alone can leave a hypothesis improbable.
SET_GRADES = Grade("strong", 10.0, 0.95), Grade("moderate", 3.0, 0.5)
# The strength calibrates the ratio at a point, but it is 1 at the LRSE however flat the ratio is.
POINT_GRADES = Grade("strong", 5.0, 0.95), Grade("moderate", 3.0, 0.75)
# With a larger error in the log ratio, bounds that contain 1 do not imply a ratio near 1.
MAX_NEUTRAL_ERROR = 0.1
# Probabilities closer to 1 than 10 to the minus this print as a bound.
MAX_PROBABILITY_DIGITS = 6


def describe_point(hypothesis: str, ratio: LogEstimate, strength: float) -> str:
    """Describe the evidence about a point of a continuous ψ, by its ratio and its strength."""
    details = (
        f"ratio {_format_ratio(ratio)}, strength {text.format_significant(strength, ratio.error)}"
    )
    probability = strength if ratio.value > 0 else 1 - strength
    return _describe_evidence(hypothesis, ratio, probability, POINT_GRADES, details)


def describe_set(
    hypothesis: str,
    bayes_factor: LogEstimate,
    ratio: LogEstimate,
    prior: LogEstimate,
    posterior: LogEstimate,
) -> str:
    """Describe the evidence about a hypothesis with positive prior probability."""
    is_undefined = math.isnan(bayes_factor.value) and not bayes_factor.upper < 0
    if is_undefined and prior.lower > -text.MIN_LOG_RATIO:
        return f"The data are evidence neither for nor against {hypothesis} (prior probability 1)."
    details = (
        f"Bayes factor {_format_ratio(bayes_factor)}, ratio {_format_ratio(ratio)}, "
        + describe_probabilities(prior, posterior)
    )
    is_favored = bayes_factor.lower > 0
    probability = math.exp(posterior.lower) if is_favored else -math.expm1(posterior.upper)
    return _describe_evidence(hypothesis, bayes_factor, probability, SET_GRADES, details)


def describe_bounds(hypothesis: str, ratio: LogEstimate) -> str:
    """Describe a ratio for which draws give only bounds. It has a direction at most, no grade."""
    if not (ratio.lower > -math.inf or ratio.upper < math.inf):
        return f"The draws cannot settle {hypothesis}, or bound its ratio."
    direction = "for" if ratio.lower > 0 else "against" if ratio.upper < 0 else ""
    conclusion = f", which is evidence {direction} it" if direction else ""
    bounds = _format_ratio(ratio._replace(value=math.nan))
    return f"The draws cannot settle {hypothesis}: its ratio is {bounds}{conclusion}."


def describe_probabilities(prior: LogEstimate, posterior: LogEstimate) -> str:
    return (
        f"prior probability {_format_probability(prior)}, "
        f"posterior probability {_format_probability(posterior)}"
    )


def _describe_evidence(
    hypothesis: str,
    factor: LogEstimate,
    probability: float,
    grades: tuple[Grade, ...],
    details: str,
) -> str:
    """Grade by the bound of `factor` that is nearest to 1, so that error never raises a grade."""
    min_log_factor = max(factor.lower, -factor.upper)
    if min_log_factor > text.MIN_LOG_RATIO:
        labels = (
            grade.label
            for grade in grades
            if min_log_factor >= math.log(grade.min_factor) - text.MIN_LOG_RATIO
            and probability >= grade.min_probability - text.MIN_LOG_RATIO
        )
        label, direction = next(labels, "weak"), "for" if factor.lower > 0 else "against"
        return f"The data are {label} evidence {direction} {hypothesis} ({details})."
    if factor.upper - factor.lower <= 2 * MAX_NEUTRAL_ERROR:
        return f"The data are evidence neither for nor against {hypothesis} ({details})."
    return f"The error is too large to tell whether the data favour {hypothesis} ({details})."


def _format_ratio(ratio: LogEstimate) -> str:
    if not math.isnan(ratio.value):
        return text.format_ratio(ratio.value, ratio.error)
    bounds = [f"above {text.format_ratio(ratio.lower)}"] * (ratio.lower > -math.inf)
    bounds += [f"below {text.format_ratio(ratio.upper)}"] * (ratio.upper < math.inf)
    return " and ".join(bounds) or "unknown"


def _format_probability(probability: LogEstimate) -> str:
    """Format a probability without rounding it to 1."""
    if math.isnan(probability.value):
        upper = probability.upper if probability.upper < 0 else math.inf
        return _format_ratio(probability._replace(upper=upper))
    complement = -math.expm1(probability.value)
    if complement > 0.01:
        return text.format_ratio(probability.value, probability.error)
    # A bound from draws can be far from an estimate that extrapolates beyond them.
    max_complement = max(-math.expm1(probability.lower), 10.0**-MAX_PROBABILITY_DIGITS)
    digit_count = math.ceil(-math.log10(max_complement)) + 1
    if complement < max_complement / 10 or complement < 10.0**-MAX_PROBABILITY_DIGITS:
        return f"above {1 - max_complement:.{min(digit_count, MAX_PROBABILITY_DIGITS)}f}"
    return f"{1 - complement:.{max(digit_count, math.ceil(-math.log10(complement)))}f}"
