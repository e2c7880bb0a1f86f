"""Integration rules, and estimates of log integrals with their errors."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from rbjax.numerics.backend import Array, get_namespace
from rbjax.numerics.logspace import LOG_ZERO, logsumexp

REPLICATE_COUNT = 8  # independent randomisations, whose variance gives the Monte Carlo error
_NODES_PER_ADAPTIVE_INTERVAL = 25  # empirical, including refinement

# (batch indices, nodes [batch or 1, node, dimension]) -> log values [batch, node]
Integrand = Callable[[Array, Array], Array]


class Rule(NamedTuple):
    """The integration method for one slice, and its size."""

    kind: Literal["exact", "coarse", "trapezoid", "adaptive", "sobol", "fitted"]
    size: int = 1  # the node count; for an adaptive rule, the number of active intervals

    @property
    def random(self) -> bool:
        return self.kind in ("sobol", "fitted")

    @property
    def nodes(self) -> int:
        """The approximate number of integrand evaluations."""
        return self.size * (_NODES_PER_ADAPTIVE_INTERVAL if self.kind == "adaptive" else 1)

    def __str__(self) -> str:
        return {
            "exact": "exact",
            "coarse": "a coarse estimate",
            "trapezoid": f"{self.size} trapezoid nodes",
            "adaptive": "adaptive quadrature",
            "sobol": f"{self.size} Sobol points",
            "fitted": f"{self.size} Sobol points, fitted to the moments",
        }[self.kind]


class Estimate(NamedTuple):
    value: Array  # the log integral
    deterministic_error: Array  # a bound on the error that replicates do not show
    deviations: Array  # [..., replicate]; relative deviations of the independent replicates

    @classmethod
    def from_deterministic(
        cls, value: Array, deterministic_error: Array | float = 0.0
    ) -> "Estimate":
        return cls(
            value,
            deterministic_error + get_namespace().zeros(value.shape),
            np.zeros((*value.shape, REPLICATE_COUNT)),
        )

    def add_log_factor(self, log_factor: Array) -> "Estimate":
        return self._replace(value=self.value + log_factor)

    def sum_groups(self, group_size: int) -> "Estimate":
        """Sum each group of `group_size` consecutive integrals, and propagate their errors."""
        if group_size == 1:
            return self
        xp, value = get_namespace(), self.value.reshape(-1, group_size)
        total = logsumexp(value)
        weights = xp.exp(value - xp.maximum(total, LOG_ZERO)[:, None])
        deviations = self.deviations.reshape(-1, group_size, REPLICATE_COUNT) * weights[..., None]
        return Estimate(
            total,
            (self.deterministic_error.reshape(-1, group_size) * weights).sum(1),
            deviations.sum(1),
        )


def compute_monte_carlo_error(deviations: Array) -> Array:
    """Return three standard errors of the mean, from `deviations` [..., replicate]."""
    return 3 * get_namespace().sqrt(
        (deviations**2).sum(-1) / (REPLICATE_COUNT * (REPLICATE_COUNT - 1))
    )


@functools.cache
def get_rule_sequence(dimension: int) -> tuple[Rule, ...]:
    """Return the rules for a slice of `dimension`, in order of increasing cost and accuracy."""
    if dimension == 0:
        return (Rule("exact"),)
    if dimension == 1:
        return Rule("trapezoid", 29), Rule("adaptive", 12), Rule("adaptive", 48)
    sobol_rules = [
        Rule("sobol", size) for size in (64, 256, 1024) if size >= min(4 * dimension, 1024)
    ]
    return *sobol_rules, *(Rule("fitted", 2**power) for power in (10, 12, 14, 15, 16, 17, 18))


def normalize_log_terms(log_terms: Array) -> tuple[Array, Array]:
    """Return the logsumexp and the softmax of `log_terms` along the last axis."""
    xp = get_namespace()
    maximum = xp.maximum(log_terms.max(-1, keepdims=True), LOG_ZERO)
    weights = xp.exp(log_terms - maximum)
    total = weights.sum(-1, keepdims=True)
    return (xp.log(total) + maximum)[..., 0], weights / xp.maximum(total, 1e-30)
