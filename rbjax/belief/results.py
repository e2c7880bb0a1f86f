"""Result types for the maximum of the ratio and for the assessment of a hypothesis."""

from typing import Any

import jax
import numpy as np

from rbjax.belief.region import Region
from rbjax.numerics.backend import Array, pytree_dataclass, static_field
from rbjax.numerics.logspace import exp
from rbjax.report import evidence


@pytree_dataclass
class Peak:
    """Where the ratio is greatest.

    Attributes:
        value: The LRSE: one of the values if there is a tie, and ±inf for a maximum at infinity.
        log_ratio: The log ratio there, or its limit.
        tied: Whether separate values, or a whole interval, reach the maximum within the error.
        on_boundary: Whether it lies at a finite end of the prior's or the posterior's support.
        at_infinity: Whether the ratio only approaches its supremum as ψ grows without bound.
        ties: The values that the error cannot tell from the maximum.
    """

    value: Array
    log_ratio: Array
    tied: Array
    on_boundary: Array
    at_infinity: Array
    ties: Region


@pytree_dataclass
class Assessment:
    """The evidence about a hypothesis.

    The Bayes factor is the ratio of the hypothesis over that of its complement, and the posterior
    odds are the Bayes factor times the prior odds. A point of a continuous ψ has odds of zero, and
    its Bayes factor is its ratio.

    It prints as a sentence. The grade of a set or a discrete value depends on its Bayes factor and
    its posterior probability, and that of any other point on its ratio and its strength.
    """

    log_ratio: Array
    strength: Array
    log_bayes_factor: Array
    log_posterior_odds: Array
    log_prior_probability: Array
    log_posterior_probability: Array
    error: Array
    hypothesis: str = static_field(default="the hypothesis")

    @property
    def ratio(self) -> Array:
        return exp(self.log_ratio)

    @property
    def bayes_factor(self) -> Array:
        return exp(self.log_bayes_factor)

    @property
    def posterior_odds(self) -> Array:
        return exp(self.log_posterior_odds)

    @property
    def prior_probability(self) -> Array:
        """The prior probability of the hypothesis: 0 for a point of a continuous ψ."""
        return exp(self.log_prior_probability)

    @property
    def posterior_probability(self) -> Array:
        """The posterior probability of the hypothesis: 0 for a point of a continuous ψ."""
        return exp(self.log_posterior_probability)

    def __str__(self) -> str:
        if isinstance(self.log_ratio, jax.core.Tracer) or np.ndim(self.log_ratio):
            return repr(self)
        return self._describe(self.hypothesis or "the hypothesis")

    def _describe(self, hypothesis: str) -> str:
        if np.isnan(self.log_ratio):
            return f"There is no reliable result for {hypothesis}: call eagerly for the cause."
        bayes_factor, ratio, prior, posterior = self._get_log_estimates()
        if prior.value == -np.inf:
            return evidence.describe_point(hypothesis, ratio, float(self.strength))
        return evidence.describe_set(hypothesis, bayes_factor, ratio, prior, posterior)

    def _get_log_estimates(self) -> list[evidence.LogEstimate]:
        """Return the Bayes factor, the ratio, and the prior and posterior probabilities."""
        values = map(float, self._log_values)
        return [
            evidence.LogEstimate(value, *map(float, bounds))
            for value, bounds in zip(values, self._get_log_bounds(), strict=True)
        ]

    @property
    def _log_values(self) -> tuple[Array, ...]:
        probabilities = self.log_prior_probability, self.log_posterior_probability
        return self.log_bayes_factor, self.log_ratio, *probabilities

    def _get_log_bounds(self) -> tuple[Array, ...]:
        """Return (lower, upper) for each of `_log_values`."""
        offsets = float(self.error) * np.array([-1.0, 1.0])
        bayes_factor, ratio, prior, posterior = map(float, self._log_values)
        # The hypothesis and its complement each add an error to the Bayes factor and the odds.
        odds = float(self.log_posterior_odds) + 2 * offsets
        prior_bounds = prior + offsets * -np.expm1(prior)
        return bayes_factor + 2 * offsets, ratio + offsets, prior_bounds, -np.logaddexp(0, -odds)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
