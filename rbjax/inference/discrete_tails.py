"""The masses of a countable parameter beyond the bounds within which it is enumerated."""

import dataclasses

import numpy as np

from rbjax.belief.discrete import DiscreteBelief, MassEvaluator
from rbjax.compiler.function import Function
from rbjax.differentiation.reweighting import AffineInvarianceCheck
from rbjax.differentiation.sums import attach_sum_derivatives
from rbjax.marginals.slice_quadrature import SliceQuadrature
from rbjax.model.problem import Problem
from rbjax.model.support import Range
from rbjax.numerics.autodiff import stop_gradients
from rbjax.numerics.backend import (
    Array,
    clip,
    get_namespace,
    is_tracing,
    pytree_dataclass,
    static_field,
)
from rbjax.numerics.batching import take_rows
from rbjax.numerics.rules import Rule
from rbjax.status import Status, check_condition, merge_statuses

LOG_RATIO_CUTOFF = -5.0  # the tail beyond an end value below this log ratio is ignored; empirical
_FAR_DISTANCE = 100  # where the limit of the ratio is evaluated, in widths of the bounds


@pytree_dataclass
class TailMassEvaluator:
    """Evaluates the log masses of one parameter's values outside its truncation bounds."""

    slices: list[SliceQuadrature]  # of each density, for one value of the parameter
    axis: Array
    log_totals: Array
    rules: tuple[Rule, ...] = static_field()
    target_error: float = static_field()
    live: list[tuple[Function, AffineInvarianceCheck]]  # empty in an eager call
    reference: Array | None = None  # [density, (value, log mass)] of each density's mode

    def log_masses(self, values: Array) -> Array:
        if self.reference is None or not any(rule.random for rule in self.rules):
            return self._integrate(values)
        # A randomised rule's common error cancels only against a reference from the same rule.
        masses = self._integrate(get_namespace().append(values, self.reference[:, 0]))
        return masses[:-2] - stop_gradients(masses[-2:].diagonal() - self.reference[:, 1])

    def _integrate(self, values: Array) -> Array:
        xp, columns, values = get_namespace(), [], stop_gradients(values)
        for index, (slices, rule) in enumerate(zip(self.slices, self.rules, strict=True)):
            count = len(slices.predictors.x)
            groups, rows = np.divmod(np.arange(count * len(values)), count)
            predictors = take_rows(slices.predictors, rows)
            x = xp.where(self.axis, values[groups, None], predictors.x)
            slices = dataclasses.replace(slices, predictors=predictors._replace(x=x))
            log_sums = slices.parts(xp.zeros(1), rule, self.target_error).sum_groups(count).value
            if self.live:
                log_sums = attach_sum_derivatives(log_sums, slices, *self.live[index], groups)
            columns.append(log_sums)
        return xp.stack(columns, 1) - self.log_totals


def compute_far_log_ratios(problem: Problem, evaluator: MassEvaluator, ends: Array) -> Array:
    """Return the log ratio far below and far above the enumerated range `ends`."""
    index = problem.structure.quantity_mask.argmax()
    far_values = ends + _FAR_DISTANCE * np.array([-1, 1]) * (ends[1] - ends[0] + 1)
    log_masses = evaluator.log_masses(clip(far_values, problem.lower[index], problem.upper[index]))
    return get_namespace().nan_to_num(log_masses[:, 1] - log_masses[:, 0], nan=-np.inf)


def needs_wider_bounds(
    max_log_ratio: Array, end_log_ratios: Array, far_log_ratios: Array, error: Array | float
) -> Array:
    """Return, for each end, whether the ratio's maximum or its crossing of 1 lies beyond it."""
    is_candidate = (end_log_ratios >= max_log_ratio) | ((end_log_ratios > 0) & (far_log_ratios < 0))
    return is_candidate & (far_log_ratios < end_log_ratios - 2 * error - 1e-6)


def attach_tails(
    problem: Problem, belief: DiscreteBelief, evaluator: MassEvaluator, is_truncated: Array
) -> DiscreteBelief:
    """Extend `belief` to the parameter's support, beyond the ends where `is_truncated` [end]."""
    xp, index = get_namespace(), problem.structure.quantity_mask.argmax()
    ends = xp.stack([belief.support.lower, belief.support.upper])
    end_log_ratios = belief._ratios[xp.stack([0, belief._real.sum() - 1])]
    needs_tail = is_truncated & (end_log_ratios > LOG_RATIO_CUTOFF)
    limits = np.full(2, -np.inf)
    if is_tracing() or needs_tail.any():
        limits = xp.where(needs_tail, compute_far_log_ratios(problem, evaluator, ends), limits)
    is_unresolved = needs_wider_bounds(belief._ratios.max(), end_log_ratios, limits, belief.error)
    status = check_condition(
        ~(needs_tail & is_unresolved).any(),
        Status.VALUE_CAPACITY,
        f"The plausible values of {belief.name} lie too far beyond its prior and posterior.",
    )
    bounds = xp.stack([problem.lower[index], problem.upper[index]])
    return dataclasses.replace(
        belief,
        error=xp.where(status == Status.OK, belief.error, np.nan)[()],
        status=merge_statuses(belief.status, status),
        support=Range(*xp.where(is_truncated, bounds, ends)),
        outer=limits,
        source=evaluator,
    )
