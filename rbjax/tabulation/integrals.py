"""Integrals of the prior and the posterior at given values of ψ, escalated to the tolerance."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rbjax.marginals.slice_quadrature import MarginalEstimator
from rbjax.numerics.backend import Array, get_epsilon, get_namespace
from rbjax.numerics.rules import Estimate, Rule, normalize_log_terms
from rbjax.tabulation.options import SolverOptions

# A mass table has no interpolation error, so its quadrature gets this multiple of the usual share.
_MASS_TARGET_FACTOR = 2
_ROUNDING_EPSILONS = 16  # of a log-sum-exp and a difference of logs


class MassTable(NamedTuple):
    log_masses: Array  # [value, prior or posterior]; normalised
    log_totals: Array  # [prior or posterior]
    errors: Array  # [value]; of the log ratio
    levels: list[int]  # of the two rules


def integrate_densities(
    estimators: Sequence[MarginalEstimator],
    y: Array,
    options: SolverOptions,
    log_totals: Array | None = None,
) -> tuple[Array, Array]:
    """Return the log integrals [y, prior or posterior] less any `log_totals`, and errors [y]."""

    def estimate(density_index: int, level: int) -> Estimate:
        rule = options.rule_sequences[density_index][level]
        result = estimators[density_index].integrate(y, rule, options.target_error)
        return result if log_totals is None else result.add_log_factor(-log_totals[density_index])

    return options.integrate_to_tolerance(estimate, [0, 0], scaled=log_totals is not None)


def tabulate_masses(
    estimate_masses: Callable[[int, Rule], Estimate], options: SolverOptions
) -> MassTable:
    """Normalise the log masses [value] that `estimate_masses(density_index, rule)` returns."""
    xp, levels, columns = get_namespace(), [0, 0], {}

    def estimate_normalized(density_index: int, level: int) -> Estimate:
        rule = options.rule_sequences[density_index][level]
        value, error, deviations = estimate_masses(density_index, rule)
        log_total, weights = normalize_log_terms(value)
        columns[density_index] = value - log_total, log_total
        # A zero mass enters as an exact 1, so that the other density's error is still tested.
        has_mass = value != -np.inf
        return Estimate(
            xp.where(xp.isfinite(value - log_total), value - log_total, 0.0),
            xp.where(has_mass, error + weights @ error, 0.0),
            xp.where(has_mass[:, None], deviations - weights @ deviations, 0.0),
        )

    target_error = _MASS_TARGET_FACTOR * options.target_error
    escalation = dataclasses.replace(options, target_error=target_error)
    errors = escalation.integrate_to_tolerance(
        estimate_normalized, levels, accepted_error=options.target_error
    )[1]
    log_masses, log_totals = (xp.stack(pair, -1) for pair in zip(*columns.values(), strict=True))
    return MassTable(log_masses, log_totals, errors + _ROUNDING_EPSILONS * get_epsilon(), levels)
