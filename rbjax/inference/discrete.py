"""Inference for a finite or countable ψ, by enumeration within adaptive truncation bounds."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from rbjax.belief.discrete import DiscreteBelief, sort_support
from rbjax.density.level_sets import evaluate_log_density, evaluate_with_gradient
from rbjax.differentiation.sums import attach_mass_derivatives, get_differentiable_densities
from rbjax.inference.discrete_tails import (
    LOG_RATIO_CUTOFF,
    TailMassEvaluator,
    attach_tails,
    compute_far_log_ratios,
    needs_wider_bounds,
)
from rbjax.inference.preparation import PreparedProblem, prepare_problem
from rbjax.marginals.density_state import DensityState
from rbjax.marginals.enumeration import TruncationBounds, enumerate_combinations
from rbjax.marginals.method import Method
from rbjax.marginals.slice_quadrature import SliceQuadrature
from rbjax.model.problem import Problem
from rbjax.model.support import Range
from rbjax.numerics.autodiff import invalidate_derivative, stop_gradients
from rbjax.numerics.backend import TRUE, Array, clip, get_namespace, is_double, is_tracing
from rbjax.numerics.logspace import segment_logsumexp
from rbjax.numerics.rules import Estimate, Rule
from rbjax.status import Status, check_condition, get_status, merge_statuses
from rbjax.tabulation.integrals import MassTable, tabulate_masses
from rbjax.tabulation.options import SolverOptions, check_error
from rbjax.tabulation.rounding import estimate_rounding_error

MAX_VALUES = 1 << 18  # enumerated combinations in an eager call; bounds memory
# The remaining constants are empirical.
_MAX_WIDENINGS = 7  # of the truncation bounds
_TRUNCATION_FRACTION = 1e-3  # of the target error, allowed as a value's boundary mass
_SMALL_SUPPORT_SIZE = 16  # up to this many values, none may be dropped as negligible
_LOG_MASS_CUTOFF = -20  # a truncated value below this log mass is dropped
# Combination counts above which the bounds stop growing: for a truncated mass, for a ratio not
# known to decrease again, and when each combination needs an integral.
_MAX_SIZE_FOR_MASS, _MAX_SIZE_FOR_RATIO, _MAX_INTEGRATED_SIZE = 1 << 15, 1024, 1 << 13
_TAIL_RULE_SIZE = 1024  # preferred node count for values outside the bounds
_CAPACITY_MARGIN = 1.5  # of the recorded `Method.values`, for other data sets


class _Enumeration(NamedTuple):
    """The masses of the values of ψ within `truncation`."""

    truncation: TruncationBounds
    is_truncated: Array  # [lower or upper end, coordinate]
    quadratures: Sequence[SliceQuadrature]
    options: SolverOptions  # with the rules for `quadratures`
    values: Array
    table: MassTable
    is_within_capacity: Array
    has_missing_mass: Array


def build_discrete_belief(
    problem: Problem,
    values: Array,
    log_masses: Array,
    error: Array,
    status: Array,
    method: Method,
    name: str,
) -> DiscreteBelief:
    support = Range(*get_end_rows(values, log_masses))
    base_fields = error, status, method, name, is_double()
    tail_log_ratios, dtype = np.full(2, -np.inf), problem.structure.psi_dtype
    return DiscreteBelief(*base_fields, values, log_masses, support, tail_log_ratios, None, dtype)


def get_end_rows(rows: Array, log_masses: Array) -> Array:
    """Return the first and last of `rows` with prior mass, in the order of `sort_support`."""
    return rows[get_namespace().stack([0, (log_masses[:, 0] > -np.inf).sum() - 1])]


def find_distinct(values: Array, capacity: int) -> Array:
    """Return the sorted distinct `values`. A traced call pads them to `capacity` with inf."""
    return (
        jnp.unique(values, size=capacity, fill_value=np.inf) if is_tracing() else np.unique(values)
    )


def sort_table(values: Array, table: MassTable) -> tuple[Array, MassTable]:
    values, errors, log_masses = sort_support(values, table.errors, masses=table.log_masses)
    return values, table._replace(log_masses=log_masses, errors=errors)


def check_table_error(
    prepared: PreparedProblem, table: MassTable, statuses: Sequence[Array], name: str
) -> tuple[Array, Array]:
    """Apply `check_error` to the greatest error of a value that has prior mass."""
    problem, options, states, status = prepared
    error = get_namespace().where(table.log_masses[:, 0] != -np.inf, table.errors, 0.0).max()
    rounding_error = estimate_rounding_error(problem, states)
    return check_error(error, merge_statuses(status, *statuses), options, name, rounding_error)


def infer_enumerated(problem: Problem, options: SolverOptions, name: str) -> DiscreteBelief:
    """Return the belief about a ψ that depends only on discrete parameters."""
    prepared = prepare_problem(problem, options)
    xp, (problem, options, states, _) = get_namespace(), prepared
    result, structure = _enumerate_values(prepared, states[1].truncation), problem.structure
    for _ in range(0 if is_tracing() else _MAX_WIDENINGS):
        if (wider := _widen_truncation(prepared, result)) is None:
            break
        result = _enumerate_values(prepared, wider)
    message = f"The sums for {name} do not converge."
    statuses = [
        get_status(result.is_within_capacity, Status.VALUE_CAPACITY),
        check_condition(~result.has_missing_mass, Status.VALUE_CAPACITY, message),
    ]
    error, status = check_table_error(prepared, result.table, statuses, name)
    widths = (result.truncation.high - result.truncation.low)[structure.discrete]
    values, (log_masses, log_totals, _, levels) = result.values, result.table
    method = result.options.build_method(
        levels,
        modes=max(quadrature.modes for quadrature in result.quadratures),
        values=max(
            options.method.values, 0 if is_tracing() else int(_CAPACITY_MARGIN * widths.max())
        ),
    )
    if problem.live is not None:
        log_masses, total_perturbation = attach_mass_derivatives(
            problem, states, result.quadratures, values, log_masses
        )
        values = invalidate_derivative(values, problem.live.psi)
        log_totals = log_totals + total_perturbation
    belief = build_discrete_belief(problem, values, log_masses, error, status, method, name)
    if not structure.is_element:
        return belief
    reference = stop_gradients(xp.stack([values[log_masses.argmax(0)], log_masses.max(0)], 1))
    evaluator = _build_tail_evaluator(prepared, result, log_totals, reference)
    is_truncated = result.is_truncated[:, structure.quantity_mask.argmax()]
    return attach_tails(problem, belief, evaluator, is_truncated)


def _enumerate_values(prepared: PreparedProblem, truncation: TruncationBounds) -> _Enumeration:
    """Sum the masses of the combinations within `truncation` that map to each value of ψ."""
    xp, (problem, options, states, _) = get_namespace(), prepared
    quadratures, is_within_capacity = _build_quadratures(prepared, states, truncation)
    options = options.select_rules(quadratures, 3)
    psi_values = [evaluate_with_gradient(problem.psi, q.predictors.x)[0] for q in quadratures]
    values, boundary_masses = find_distinct(psi_values[0], len(psi_values[0])), {}

    def estimate_masses(density_index: int, rule: Rule) -> Estimate:
        quadrature, order = quadratures[density_index], xp.argsort(psi_values[density_index])
        value, error, deviations = quadrature.parts(xp.zeros(1), rule, options.target_error)
        # Each column is averaged over the combinations of one value, weighted by their masses.
        columns = [xp.ones(len(value)), quadrature.predictors.is_outermost, error, 1 + deviations]
        log_terms = value[:, None] + xp.log(xp.maximum(xp.column_stack(columns), 0))
        segments = xp.searchsorted(values, psi_values[density_index][order])
        log_sums = segment_logsumexp(log_terms[order], segments, len(values))
        defaults = np.arange(log_sums.shape[1]) > 2
        means = xp.where(log_sums[:, :1] > -np.inf, xp.exp(log_sums - log_sums[:, :1]), defaults)
        boundary_masses[density_index] = means[:, 1]
        return Estimate(log_sums[:, 0], means[:, 2], means[:, 3:] - 1)

    table = tabulate_masses(estimate_masses, options)
    # Drop values whose mass depends on combinations outside the bounds, if all are negligible.
    max_boundary_mass = _TRUNCATION_FRACTION * options.target_error
    is_incomplete = xp.maximum(boundary_masses[0], boundary_masses[1]) > max_boundary_mass
    is_small_support = (table.log_masses[:, 0] > -np.inf).sum() <= _SMALL_SUPPORT_SIZE
    is_needed = (table.log_masses.max(1) > _LOG_MASS_CUTOFF) | is_small_support
    has_missing_mass = (is_incomplete & is_needed).any()
    if not problem.structure.is_element:
        has_missing_mass |= is_small_support & _has_other_values(problem, quadratures[0], values)
    log_masses = xp.where((is_incomplete & ~has_missing_mass)[:, None], -np.inf, table.log_masses)
    values, table = sort_table(values, table._replace(log_masses=log_masses))
    is_truncated = xp.stack([truncation.low > problem.lower, truncation.high < problem.upper])
    bounds = truncation, is_truncated & problem.structure.discrete
    return _Enumeration(
        *bounds, quadratures, options, values, table, is_within_capacity, has_missing_mass
    )


def _widen_truncation(prepared: PreparedProblem, result: _Enumeration) -> TruncationBounds | None:
    """Return wider bounds, or None if they are not needed or would be too costly."""
    problem, structure = prepared.problem, prepared.problem.structure
    log_ratios = result.table.log_masses[:, 1] - result.table.log_masses[:, 0]
    # The LRSE or a region's endpoint can lie where both densities have negligible mass.
    is_open_end = (log_ratios[[0, -1]] > LOG_RATIO_CUTOFF) & structure.is_element
    has_open_tail = result.is_truncated & structure.quantity_mask & is_open_end[:, None]
    should_grow = has_open_tail | (result.is_truncated & result.has_missing_mass)
    count = max(len(quadrature.predictors.x) for quadrature in result.quadratures)
    if not should_grow.any() or (result.has_missing_mass and count > _MAX_SIZE_FOR_MASS):
        return None
    if not result.has_missing_mass and count > _MAX_SIZE_FOR_RATIO:
        # Extend wide bounds only if the ratio is known to decrease beyond them.
        if 3 * count > (_MAX_INTEGRATED_SIZE if problem.posterior.continuous else MAX_VALUES):
            return None
        evaluator = _build_tail_evaluator(prepared, result, result.table.log_totals)
        limits = compute_far_log_ratios(problem, evaluator, result.values[[0, -1]])
        needs_growth = needs_wider_bounds(log_ratios.max(), log_ratios[[0, -1]], limits, 0.0)
        if not needs_growth[has_open_tail.any(1)].any():
            return None
    low, high = result.truncation
    increments = np.where(should_grow, 2 * (high - low + 1) // should_grow.any(0).sum() ** 2, 0)
    return TruncationBounds(
        np.maximum(low - increments[0], problem.lower),
        np.minimum(high + increments[1], problem.upper),
    )


def _build_quadratures(
    prepared: PreparedProblem, states: Sequence[DensityState], truncation: TruncationBounds
) -> tuple[list[SliceQuadrature], Array]:
    """Return each density's integrals for all combinations, and whether none is omitted."""
    problem, capacities = prepared.problem, prepared.options.capacities
    quadratures, is_within_capacity = [], TRUE
    for state in states:
        predictors, is_complete = enumerate_combinations(
            problem, state.density, state.mode_search, truncation, capacities, MAX_VALUES
        )
        mode_count = len(state.mode_search.modes.x)
        quadratures.append(
            SliceQuadrature(state.density, state.identity_map, predictors, mode_count)
        )
        is_within_capacity &= is_complete
    return quadratures, is_within_capacity


def _has_other_values(problem: Problem, quadrature: SliceQuadrature, values: Array) -> Array:
    """Return whether ψ takes a value outside the truncation bounds that is not in `values`."""
    xp, structure, origin = get_namespace(), problem.structure, quadrature.predictors.x[0]
    axes = np.eye(structure.size)[structure.quantity_mask]
    steps = np.outer([-1, 1], 2.0 ** np.arange(24)).reshape(-1, 1, 1)
    x = clip(origin + steps * axes, problem.lower, problem.upper)
    x = xp.where(structure.quantity_mask, x, origin)
    has_mass = evaluate_log_density(quadrature.density, x) > -np.inf
    return (has_mass & ~xp.isin(evaluate_with_gradient(problem.psi, x)[0], values)).any()


def _build_tail_evaluator(
    prepared: PreparedProblem,
    result: _Enumeration,
    log_totals: Array,
    reference: Array | None = None,
) -> TailMassEvaluator:
    problem, options, states, _ = prepared
    axis = problem.structure.quantity_mask

    def fix_quantity(state: DensityState) -> DensityState:
        discrete = tuple(index for index in state.density.discrete if not axis[index])
        return state._replace(density=dataclasses.replace(state.density, discrete=discrete))

    slices = _build_quadratures(prepared, [*map(fix_quantity, states)], result.truncation)[0]
    rules = tuple(
        min(sequence, key=lambda rule: (rule.kind == "trapezoid", abs(rule.size - _TAIL_RULE_SIZE)))
        for sequence in result.options.rule_sequences
    )
    live = get_differentiable_densities(problem, states)
    return TailMassEvaluator(slices, axis, log_totals, rules, options.target_error, live, reference)
