"""Batched quadrature of integrands that are close to a standard normal density."""

from typing import NamedTuple

import numpy as np
from scipy import special

from rbjax.numerics import chebyshev as poly
from rbjax.numerics.backend import (
    Array,
    ArrayLike,
    cache_arrays,
    get_epsilon,
    get_namespace,
    make_constant,
    while_loop,
)
from rbjax.numerics.batching import update_where
from rbjax.numerics.importance_sampling import (
    build_standard_proposal,
    build_student_nodes,
    estimate_from_weights,
    integrate_importance_sampling,
)
from rbjax.numerics.logspace import LOG_ZERO, logsumexp
from rbjax.numerics.rules import Estimate, Integrand, Rule, normalize_log_terms

_INITIAL_EDGES = np.array([0, 1.2, 2.2, 3.4, 5.5, 10, 20])  # empirical, in asinh ε
_CLENSHAW_CURTIS_WEIGHTS = make_constant(poly.weights(poly.DEGREE))
_SINH_WIDTH = 3.0  # nodes are almost evenly spaced within this many standard deviations
_STEP_FACTOR = 2.7  # empirical; a step ∝ 1/√nodes balances aliasing and truncation
# Empirical weights of the three terms of the trapezoid rule's error estimate.
_INTEGRAL_CHANGE_FACTOR = 0.3
_FIRST_MOMENT_CHANGE_FACTOR = 0.05
_TRUNCATION_FACTOR = 4
_TARGET_ERROR_DIVISOR = 30  # empirical margin of a slice's error below the final target
_MIN_PEAK_CURVATURE = 8  # empirical second difference of the log integrand
_TAIL_ERROR_FACTOR = 0.01  # empirical fraction of the end intervals' mass that counts as error
_MAX_REFINEMENTS = 40  # trisections; enough to locate a discontinuity to rounding error


def apply_rule(
    integrand: Integrand, batch_indices: Array, dimension: int, rule: Rule, target_error: float
) -> Estimate:
    """Estimate each log integral by `rule`. `target_error` is that of the final result."""
    if rule.kind == "adaptive":
        return integrate_adaptive(integrand, batch_indices, rule.size, target_error)
    if rule.kind == "trapezoid":
        return _integrate_trapezoid(integrand, batch_indices, rule.size)
    if rule.kind == "fitted":
        proposal = build_standard_proposal(len(batch_indices), dimension)
        return integrate_importance_sampling(integrand, batch_indices, proposal, rule.size, False)
    nodes, log_weights = build_student_nodes(dimension, rule.size, 10 + 2 * dimension, 0)
    return estimate_from_weights(integrand(batch_indices, nodes[None]) + log_weights)


@cache_arrays
def build_fixed_rule(dimension: int, is_low_order: bool) -> tuple[Array, Array]:
    """Return the nodes and log weights of a non-adaptive rule, for differentiation.

    `is_low_order` selects fewer nodes, for an integrand on which the cheapest rule is accurate.
    """
    if dimension == 0:
        return np.zeros((1, 0)), np.zeros(1)
    if dimension == 1:
        # The second sinh transform makes a polynomial tail decay double-exponentially.
        extent, node_count = (2.2, 33) if is_low_order else (3.2, 65)
        t, log_weights = build_sinh_rule(np.linspace(-extent, extent, node_count), 1.0)
        return _SINH_WIDTH * np.sinh(t)[:, None], log_weights + np.log(_SINH_WIDTH * np.cosh(t))
    nodes_per_dimension = 32 if is_low_order else 128
    min_count = max(nodes_per_dimension * min(max(dimension, 4), 31), 8 * dimension)
    node_count = 1 << min_count.bit_length()
    nodes, log_weights = build_student_nodes(dimension, node_count, 4 + 2 * dimension, 0)
    # Whiten the nodes, so that the rule gives the exact covariance of a standard normal.
    log_normal_weights = log_weights - (nodes**2).sum(1) / 2
    covariance = (nodes.T * special.softmax(log_normal_weights)) @ nodes
    variances, eigenvectors = np.linalg.eigh(covariance)
    nodes = nodes @ (eigenvectors / variances**0.5 @ eigenvectors.T)
    return nodes, log_normal_weights + (nodes**2).sum(1) / 2


def build_sinh_rule(t: Array, width: ArrayLike) -> tuple[Array, Array]:
    """Return the nodes and log weights of the trapezoid rule in evenly spaced `t` [node].

    With x = width·sinh(t) and the step h, ∫ f(x) dx ≈ Σ f(x)·h·width·cosh(t).
    """
    xp = t.__array_namespace__()
    return width * xp.sinh(t), xp.log((t[-1] - t[0]) / (len(t) - 1) * width * xp.cosh(t))


@cache_arrays
def build_centered_rule(step: float, half_count: int) -> tuple[Array, Array]:
    """Return the sinh rule with the spacing `step` at 0, and `half_count` nodes on each side."""
    return build_sinh_rule(step / _SINH_WIDTH * np.arange(-half_count, half_count + 1), _SINH_WIDTH)


def _integrate_trapezoid(integrand: Integrand, batch_indices: Array, node_count: int) -> Estimate:
    """Integrate over the real line with a sinh-transformed trapezoid rule.

    The error estimate combines the changes in the integral and in its first moment when every
    second node is dropped with the weight of the two end nodes.
    """
    nodes, log_weights = build_centered_rule(_STEP_FACTOR / node_count**0.5, node_count // 2)
    log_terms = integrand(batch_indices, nodes[None, :, None]) + log_weights
    value, weights = normalize_log_terms(log_terms)
    alternating_signs = (-1.0) ** np.arange(len(nodes))
    # The changes overstate the error, unless the integrand is nondifferentiable or multimodal.
    integral_change = abs(weights @ alternating_signs)
    first_moment_change = abs(weights @ (alternating_signs * nodes))
    truncation_error = _TRUNCATION_FACTOR * (weights[:, 0] + weights[:, -1])
    error = _INTEGRAL_CHANGE_FACTOR * integral_change + truncation_error
    error += _FIRST_MOMENT_CHANGE_FACTOR * first_moment_change
    return Estimate.from_deterministic(value, error)


class _IntervalPool(NamedTuple):
    batch_indices: Array
    intervals: Array  # [batch, interval, (start, end, log integral, log error)]
    retired: Array  # [batch, (log integral, log error)]


def _integrate_intervals(integrand: Integrand, batch_indices: Array, edges: Array) -> Array:
    """Apply the Clenshaw-Curtis rule between `edges` [batch, ..., edge], given in asinh ε."""
    xp, count = get_namespace(), len(batch_indices)
    start, end = edges[..., :-1].reshape(count, -1), edges[..., 1:].reshape(count, -1)
    t = start[..., None] + (end - start)[..., None] * poly.NODES()
    log_values = integrand(batch_indices, xp.sinh(t).reshape(count, -1, 1)).reshape(t.shape)
    log_values = xp.maximum(log_values + xp.log(xp.cosh(t) * (end - start)[..., None]), LOG_ZERO)
    maximum = log_values.max(-1)
    values = xp.exp(log_values - maximum[..., None])
    error = maximum + xp.log(0.5 * abs(values @ poly.TO_CHEBYSHEV()[:, -2:]).sum(-1))
    # A node far above both neighbours may lie on the side of an unresolved peak.
    middle = log_values[..., 1:-1]
    left_rise, right_rise = middle - log_values[..., :-2], middle - log_values[..., 2:]
    log_peak_bound = middle + xp.minimum(xp.maximum(left_rise, right_rise) / 2, 1e8)
    is_peak = (left_rise > 0) & (right_rise > 0) & (left_rise + right_rise > _MIN_PEAK_CURVATURE)
    error = xp.maximum(error, xp.where(is_peak, log_peak_bound, -np.inf).max(-1))
    return xp.stack([start, end, maximum + xp.log(values @ _CLENSHAW_CURTIS_WEIGHTS()), error], -1)


def integrate_adaptive(
    integrand: Integrand,
    batch_indices: Array,
    interval_count: int,
    target_error: float,
    breakpoints: Array | None = None,
) -> Estimate:
    """Integrate over the real line by adaptive Clenshaw-Curtis quadrature in asinh ε.

    Each iteration trisects the intervals with the largest errors and retires those with the
    smallest into a running sum, so the number of active intervals is constant. `breakpoints`
    [batch, point] are additional initial edges, as values of ε.
    """
    xp, target_error = get_namespace(), target_error / _TARGET_ERROR_DIVISOR
    breakpoints = xp.zeros((len(batch_indices), 0)) if breakpoints is None else breakpoints
    split_count = (interval_count + breakpoints.shape[1]) // 6

    def sum_intervals(pool: _IntervalPool) -> tuple[Array, Array, Array]:
        value, error = logsumexp(pool.intervals[..., 2:], 1).T
        value = xp.logaddexp(value, pool.retired[:, 0])
        # Errors of the log integral are not capped: far in a tail, an error of 1 is accepted.
        return value, xp.logaddexp(error - value, 0), xp.logaddexp(pool.retired[:, 1] - value, 0)

    def needs_refinement(pool: _IntervalPool) -> Array:
        value, error, _ = sum_intervals(pool)
        # Far in a tail, rounding limits the absolute accuracy of the log integral.
        return (error > target_error + 100 * get_epsilon() * abs(value)) & (value > LOG_ZERO / 2)

    def refine_intervals(pool: _IntervalPool) -> _IntervalPool:
        order = xp.argsort(pool.intervals[..., 3], axis=1)
        intervals = xp.take_along_axis(pool.intervals, order[..., None], 1)
        start, end = intervals[:, -split_count:, :1], intervals[:, -split_count:, 1:2]
        edges = start + (end - start) * np.linspace(0, 1, 4)
        subintervals = _integrate_intervals(integrand, pool.batch_indices, edges)
        retired = xp.logaddexp(pool.retired, logsumexp(intervals[:, : 2 * split_count, 2:], 1))
        intervals = xp.concatenate([intervals[:, 2 * split_count : -split_count], subintervals], 1)
        return _IntervalPool(pool.batch_indices, intervals, retired)

    half = np.interp(np.linspace(0, 6, interval_count // 2 + 1), np.arange(7), _INITIAL_EDGES)
    edges = xp.zeros((len(batch_indices), 1)) + np.concatenate([-half[:0:-1], half])
    if breakpoints.size:
        edges = xp.sort(xp.concatenate([edges, xp.arcsinh(breakpoints)], 1), 1)
    intervals = _integrate_intervals(integrand, batch_indices, edges)
    pool = _IntervalPool(batch_indices, intervals, xp.full((len(batch_indices), 2), -np.inf))
    log_tail_mass = logsumexp(pool.intervals[:, np.array([0, -1]), 2])

    def step(state: tuple) -> tuple:
        pool = update_where(state[1], refine_intervals, state[0])
        return pool, needs_refinement(pool), state[2] + 1

    pool = while_loop(
        lambda s: s[1].any() & (s[2] < _MAX_REFINEMENTS), step, (pool, needs_refinement(pool), 0)
    )[0]
    value, error, retired_error = sum_intervals(pool)
    error += retired_error + _TAIL_ERROR_FACTOR * xp.exp(xp.minimum(log_tail_mass - value, 0))
    is_empty = value < LOG_ZERO / 2
    return Estimate.from_deterministic(
        xp.where(is_empty, -np.inf, value), xp.where(is_empty, 0.0, error)
    )
