"""Solver options: tolerances, sequences of quadrature rules, and the cost budget."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rbjax.marginals.method import Method
from rbjax.numerics.backend import Array, get_namespace, is_double, is_tracing
from rbjax.numerics.logspace import LOG_ZERO
from rbjax.numerics.rules import Estimate, Rule, compute_monte_carlo_error
from rbjax.status import Status, check_condition, get_status, merge_statuses

# The operation count at which an eager call stops refining: tens of seconds on two cores.
COST_BUDGET = 1e11
# Beyond this magnitude of a log value, the tolerance grows in proportion to it.
RELATIVE_ERROR_THRESHOLD = 10
# A failure is attributed to rounding if that alone is this fraction of the tolerance.
_ROUNDING_FRACTION = 0.1
_SIZE_EXPONENT = 1.3  # a rule's size must grow as this power of the excess error; empirical
_MAX_EXCESS = 1e3  # limits that growth
_DENSITY_ERROR_FRACTION = 0.2  # of `target_error`, allotted to each density; empirical
_MIN_TRACED_RULE_SIZE = 1024  # a traced call cannot escalate, so its default rule is large


@dataclasses.dataclass(frozen=True)
class SolverOptions:
    target_error: float  # at which refinement stops
    max_error: float  # the maximum error of a valid result
    method: Method
    rule_sequences: tuple[tuple[Rule, ...], ...] = ()  # for the prior and the posterior
    budget: float = COST_BUDGET
    is_automatic: bool = False  # whether the caller left the choice of the estimator open

    @property
    def capacities(self) -> Method | None:
        """The static sizes of an estimator's arrays, or None in an eager call, where they grow."""
        return self.method if is_tracing() else None

    @property
    def mode_capacity(self) -> int | None:
        return self.method.modes if is_tracing() else None

    def select_rules(
        self, marginals: Sequence[Any], slice_count: int, start_coarse: bool = False
    ) -> "SolverOptions":
        """Return options with the rules that `budget` allows for `slice_count` slices.

        With `start_coarse`, the posterior's first rule is a coarse estimate, which only identifies
        where it is negligible.
        """
        requested = self.method.prior, self.method.posterior
        rule_sequences = [
            _select_rule_sequence(*pair, self.budget / slice_count)
            for pair in zip(marginals, requested, strict=True)
        ]
        if start_coarse and not is_tracing() and rule_sequences[1][0].kind != "exact":
            rule_sequences[1] = Rule("coarse"), *rule_sequences[1]
        return dataclasses.replace(self, rule_sequences=tuple(rule_sequences))

    def select_next_level(self, density_index: int, level: int, excess: float) -> int:
        """Return the next rule's index, given the ratio `excess` of the error to its target."""
        rules = self.rule_sequences[density_index]
        min_size = rules[level].size * min(excess, _MAX_EXCESS) ** _SIZE_EXPONENT
        for index, rule in enumerate(rules[level + 1 :], level + 1):
            if rule.size >= min_size or rule.kind != rules[level].kind or index == level + 2:
                return index
        return len(rules) - 1

    def integrate_to_tolerance(
        self,
        estimate: Callable[[int, int], Estimate],
        levels: list[int],
        scaled: bool = True,
        accepted_error: float = 0.0,
    ) -> tuple[Array, Array]:
        """Return log densities [row, prior or posterior] and errors [row], escalating the rules.

        Args:
            estimate: Takes the index of a density, and the index of a rule in its sequence.
            scaled: Whether the densities are normalised, so that the tolerance grows in a tail.
            accepted_error: A sum of the two densities' errors at which to stop early.
        """
        xp = get_namespace()
        estimates = [estimate(density_index, levels[density_index]) for density_index in (0, 1)]
        while True:
            values = xp.stack([part.value for part in estimates], 1)
            errors = xp.stack(
                [e.deterministic_error + compute_monte_carlo_error(e.deviations) for e in estimates]
            )
            is_nonzero = (values > LOG_ZERO / 2).all(1)
            errors = xp.where(is_nonzero, xp.nan_to_num(errors, nan=np.inf), 0.0)
            errors /= get_tolerance_scale(abs(values[:, 1] - values[:, 0]) * scaled)
            if is_tracing() or errors.sum(0).max() <= accepted_error:
                return values, errors.sum(0)
            previous_levels = list(levels)
            for i, excess in enumerate(errors.max(1) / _DENSITY_ERROR_FRACTION / self.target_error):
                if (
                    excess > 1
                    and (level := self.select_next_level(i, levels[i], excess)) > levels[i]
                ):
                    levels[i], estimates[i] = level, estimate(i, level)
            if levels == previous_levels:
                return values, errors.sum(0)

    def build_method(self, levels: Sequence[int], **capacities: Any) -> Method:
        """Return the `Method` that reproduces the rules at `levels` under a transform."""
        if is_tracing():
            levels, capacities = (0, 0), {}
        prior, posterior = (self.rule_sequences[i][levels[i]] for i in (0, 1))
        return dataclasses.replace(self.method, prior=prior, posterior=posterior, **capacities)


def get_tolerance_scale(magnitude: Array) -> Array:
    """Return the factor by which the tolerance grows for a log value of `magnitude`."""
    return get_namespace().maximum(magnitude / RELATIVE_ERROR_THRESHOLD, 1)


def check_error(
    error: Array, status: Array, options: SolverOptions, name: str, rounding: Array = 0.0
) -> tuple[Array, Array]:
    """Return `(error, status)` after the test of the tolerance. `error` is NaN unless all is OK.

    Args:
        rounding: A further term of the error, which only more precision or rescaling can reduce.

    Raises:
        AccuracyError: The call is eager, and `error` is NaN or exceeds the tolerance.
    """
    error = error + rounding
    is_accurate, message = error <= options.max_error, ""
    if not is_tracing():
        message = (
            f"The log ratio of {name} could be computed only to within {error:.2g}, not "
            f"{options.max_error:g}. Try a larger `tolerance=`, or a non-centred or better "
            f"identified form of the model{'' if is_double() else ', or float64'}."
        )
    is_precise = is_accurate | (rounding < _ROUNDING_FRACTION * options.max_error)
    tolerance_status = check_condition(is_accurate, Status.TOLERANCE, message)
    status = merge_statuses(status, tolerance_status, get_status(is_precise, Status.ROUNDING))
    return get_namespace().where(status == Status.OK, error, np.nan)[()], status


def _select_rule_sequence(
    marginal: Any, requested: Rule | None, slice_budget: float
) -> tuple[Rule, ...]:
    """Return the rules from `requested` on within the budget, or one rule under a transform."""
    rules = marginal.rules
    if is_tracing():
        robust_rules = [
            rule for rule in rules if rule.kind == "adaptive" or rule.size >= _MIN_TRACED_RULE_SIZE
        ]
        return (requested if requested and requested in rules else (*robust_rules, *rules)[0],)
    rules = rules[rules.index(requested) :] if requested in rules else rules
    return rules[:1] + tuple(
        rule for rule in rules[1:] if rule.nodes * marginal.cost <= slice_budget
    )
