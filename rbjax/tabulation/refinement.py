"""Adaptive refinement of the piecewise Chebyshev interpolant of the densities of a continuous ψ.

Each iteration integrates the stale panels, trisects those with a large interpolation error, extends
the ends, and selects higher-order rules where the quadrature error is large.
"""

import dataclasses
from typing import TypeGuard

import jax.numpy as jnp
import numpy as np

from rbjax.belief.axis import AxisTransform
from rbjax.belief.continuous import LOG_DENSITY_CUTOFF
from rbjax.belief.density_table import DensityTable
from rbjax.marginals.slice_quadrature import MarginalEstimator, SliceQuadrature
from rbjax.numerics.backend import (
    Array,
    any_across_batch,
    get_epsilon,
    get_namespace,
    is_tracing,
    make_constant,
    may_hold,
    pytree_dataclass,
    static_field,
    while_loop,
)
from rbjax.numerics.batching import find_indices, set_elements
from rbjax.numerics.logspace import LOG_ZERO
from rbjax.numerics.rules import REPLICATE_COUNT, Rule
from rbjax.tabulation.escalation import select_panels_to_integrate, select_rule_levels
from rbjax.tabulation.options import SolverOptions
from rbjax.tabulation.panels import (
    NODES,
    OUTWARD,
    POSTERIOR,
    PRIOR,
    Panels,
    compute_segment_maxima,
    get_min_log_density,
    subdivide_panels,
    trim_limits_for_rounding,
)
from rbjax.tabulation.pointwise import compute_log_ratio, integrate_slices, select_panel_batch_size
from rbjax.tabulation.solution import (
    NEGLIGIBLE_MASS_FACTOR,
    Solution,
    build_solution,
)

MAX_PANELS = 400
PANELS_PER_MODE = 20  # in addition
_MAX_ITERATIONS = 48
TRACED_PANEL_COUNT = 12  # the most that one traced iteration integrates
_TRACED_DEPTH = 200.0  # a traced table cannot be extended later, so it covers more
_END_INDICES = make_constant(np.array([0, -1]))
# The following constants are empirical.
_MIN_EDGE_GAP = 1e4  # between initial edges, in machine epsilons times the posterior scale
_MODE_SEARCH_COST = 270  # of one panel, in density evaluations
_CUT_MARGIN = 25  # in log density, below the lowest requested point
_DOMINANT_MARGIN = _CUT_MARGIN - 10  # above the resulting cutoff
_SPLIT_ERROR_DIVISOR = 4  # a panel is split above `target_error` divided by this
_MIN_WIDTH_EPSILONS = 300  # a narrower panel is not split, as rounding would merge its nodes
_MIN_RELATIVE_WIDTH = 1e-6  # in posterior scales; a narrower panel is split only for its mass
_MASS_ERROR_DIVISOR = 50  # as `_SPLIT_ERROR_DIVISOR`, for error times mass
_ACCEPTABLE_ERROR_FRACTION = 0.7  # of the tolerance, below which the cost budget is reduced


@pytree_dataclass
class Tabulation:
    """Builds the density table of a belief, and extends it on request."""

    prior: MarginalEstimator
    posterior: MarginalEstimator
    axis: AxisTransform
    unit: Array  # the posterior's scale along t
    panels: Panels | None
    options: SolverOptions = static_field()
    can_diverge: bool = static_field()  # whether an integral over a slice can be infinite
    mode_count: Array  # of the posterior
    has_minor_modes: Array  # whether low-mass panels may contain unresolved modes
    refines_masses_only: bool = static_field(default=False)  # between the cuts of an extension

    def initialize(self, edges: Array, bulk: Array, limits: Array) -> "Tabulation":
        """Return the refined tabulation, starting from the panels between the sorted `edges`.

        Args:
            bulk: The range of t outside which the posterior starts with a coarse estimate.
            limits: The lower and upper limit of t.
        """
        xp = get_namespace()
        is_distinct = edges[1:] - edges[:-1] > _MIN_EDGE_GAP * get_epsilon() * self.unit
        rows, is_active = find_indices(is_distinct, self.options.method.panels)
        upper = edges[rows + 1]
        upper = xp.where(is_active, upper, upper.max(where=is_active, initial=-np.inf))
        bounds = xp.stack([xp.concatenate([edges[:1], upper[:-1]]), upper], 1)
        is_random = any(rules[-1].random for rules in self.options.rule_sequences)
        empty = np.r_[LOG_ZERO, np.zeros(1 + REPLICATE_COUNT * is_random)]
        samples = xp.broadcast_to(empty, (len(bounds), 2, len(NODES()), len(empty)))
        levels, stale = np.zeros((len(bounds), 2), int), xp.stack([is_active, is_active], 1)
        if self.has_coarse_rule:
            levels[:, POSTERIOR] = (bounds[:, 1] > bulk[0]) & (bounds[:, 0] < bulk[1])
        panels = Panels(bounds, samples, levels, stale, limits)
        return self._refine(panels, LOG_DENSITY_CUTOFF, np.zeros(0))

    @property
    def is_full(self) -> Array:
        """Whether a traced table lacks the capacity to split a panel."""
        assert self.panels is not None
        return (self.panels.widths == 0).sum() < 2

    @property
    def has_coarse_rule(self) -> bool:
        return self.options.rule_sequences[POSTERIOR][0].kind == "coarse"

    def _refine(self, panels: Panels, depth: float, cuts: Array) -> "Tabulation":
        def iterate(state: tuple) -> tuple:
            panels, iteration, total_cost = state
            total_cost += 0 if is_tracing() else self._estimate_cost(panels)
            panels, can_refine = self._integrate_stale_panels(panels), iteration < _MAX_ITERATIONS
            planned = self._plan_refinement(panels, depth, cuts, can_refine, total_cost)
            return planned, iteration + 1, total_cost

        panels, *_ = while_loop(lambda s: s[0].stale.any() | (s[1] == 0), iterate, (panels, 0, 0))
        return dataclasses.replace(self, panels=panels)

    def _estimate_cost(self, panels: Panels) -> float:
        """Return the operation count of integrating the stale panels."""
        total = 0.0
        for density_index, marginal in enumerate((self.prior, self.posterior)):
            for level in panels.levels[panels.stale[:, density_index], density_index].tolist():
                rule = self.options.rule_sequences[density_index][level]
                slice_count = 6 if _can_interpolate(marginal, rule) else 12
                total += marginal.cost * (_MODE_SEARCH_COST + slice_count * rule.nodes)
        return total

    def sample_density(self, density_index: int, level: int, t: Array) -> Array:
        """Return the log density of `t` [panel, node], and its errors, as [panel, node, field]."""
        xp, y, options = get_namespace(), self.axis.y(t), self.options
        marginals, rule = (self.prior, self.posterior), options.rule_sequences[density_index][level]
        if _can_interpolate(marginal := marginals[density_index], rule):
            value, *errors = marginal.integrate_panels(y, rule, options.target_error)
        else:
            value, *errors = integrate_slices(marginals, options, density_index, level, y.ravel())
        value = value + self.axis.log_dy(t.ravel())
        value = xp.where(value > 1e-5 * LOG_ZERO, value, LOG_ZERO)
        return xp.column_stack([value, *errors]).reshape(*t.shape, -1)

    def _integrate_stale_panels(self, panels: Panels) -> Panels:
        nodes, field_count = panels.nodes, panels.samples.shape[-1]

        def integrate_batch(state: tuple[Array, Array]) -> tuple[Array, Array]:
            """A traced table has one rule for each density, and both are stale together."""
            stale, samples = state
            batch_size = select_panel_batch_size((self.prior, self.posterior), self.options)
            rows, is_active = find_indices(stale, batch_size)
            new = jnp.stack([self.sample_density(i, 0, nodes[rows]) for i in (PRIOR, POSTERIOR)], 1)
            samples = set_elements(
                samples, jnp.where(is_active, rows, len(stale)), new[..., :field_count]
            )
            return stale & (np.arange(len(stale)) > rows[-1]), samples

        if is_tracing():
            state = panels.stale[:, PRIOR], panels.samples
            samples = while_loop(lambda state: any_across_batch(state[0]), integrate_batch, state)[
                1
            ]
        else:
            samples = panels.samples.copy()
            for density_index in (PRIOR, POSTERIOR):
                stale, levels = panels.stale[:, density_index], panels.levels[:, density_index]
                for level in set(levels[stale].tolist()):
                    rows = stale & (levels == level)
                    new = self.sample_density(density_index, level, nodes[rows])
                    samples[rows, density_index] = new[..., :field_count]
        return Panels(panels.bounds, samples, panels.levels, panels.stale & False, panels.limits)

    def _is_significant(self, panels: Panels, depth: Array) -> Array:
        """Return whether each curve [panel, prior or ratio] is large enough to be refined."""
        upper_bound = panels.errors.upper_bound
        is_above_cutoff = upper_bound > -depth
        is_nonzero = (panels.widths > 0)[:, None] & (upper_bound[:, ::2] > LOG_ZERO / 4)
        return (is_above_cutoff[:, :2] | is_above_cutoff[:, 1:]) & is_nonzero

    def _plan_refinement(
        self, panels: Panels, depth: Array, cuts: Array, can_refine: Array, total_cost: float
    ) -> Panels:
        """Split inaccurate panels, extend the ends, and mark panels that need a higher rule."""
        xp, target_error = get_namespace(), self.options.target_error
        errors, widths = panels.errors, panels.widths
        if len(cuts) and self.refines_masses_only:
            depth = np.maximum(depth, _CUT_MARGIN - compute_segment_maxima(panels, cuts))[:, None]
        elif len(cuts):
            depth = max(depth, _CUT_MARGIN - get_min_log_density(panels, cuts))
        is_significant = self._is_significant(panels, _TRACED_DEPTH if is_tracing() else depth)
        can_start_panels = self.has_coarse_rule and can_refine
        if can_start_panels and (rows := select_panels_to_integrate(panels, depth)).any():
            levels = set_elements(panels.levels, (rows, POSTERIOR), 1)
            return dataclasses.replace(panels, levels=levels, stale=levels != panels.levels)
        interpolation_error = xp.where(is_significant, errors.interpolation_error, 0.0).max(1)
        quadrature_error = xp.where(is_significant, errors.quadrature_error, 0.0)
        if len(cuts) and self.refines_masses_only:
            # The cost of higher rules is justified only where a segment has most of its mass.
            is_dominant = errors.log_values[:, :2].max(-1) > _DOMINANT_MARGIN - depth
            quadrature_error = np.where(is_dominant, quadrature_error, 0.0)
            interpolation_error *= is_dominant[:, POSTERIOR] | (panels.widths > self.unit)
        threshold = xp.maximum(target_error / _SPLIT_ERROR_DIVISOR, 2 * quadrature_error.sum(1))
        should_split = (interpolation_error > threshold) & can_refine
        if may_hold(should_split.any()):
            magnitude = abs(panels.bounds).max(1) + abs(self.axis.centre) / self.axis.width
            weighted_error = errors.masses.sum(1) * xp.minimum(interpolation_error, 1)
            should_split &= (widths > _MIN_WIDTH_EPSILONS * get_epsilon() * magnitude) & (
                (widths > _MIN_RELATIVE_WIDTH * self.unit)
                | (weighted_error > target_error / _MASS_ERROR_DIVISOR)
            )
        limits = trim_limits_for_rounding(panels)
        should_extend = self._select_ends_to_extend(panels, depth, cuts, limits) & can_refine
        if is_tracing():
            # The largest errors have priority, as the batch and the table have fixed capacities.
            free_count = (widths == 0).sum() - 2 * should_extend.sum()
            max_splits = xp.minimum(
                free_count // 2, (TRACED_PANEL_COUNT - 2 - 2 * should_extend.sum()) // 3
            )
            should_extend = should_extend & (free_count >= 0)
            priority = xp.where(
                should_split, xp.minimum(interpolation_error, 1) + errors.masses.sum(1), -1.0
            )
            is_earlier = np.tri(len(widths), k=-1, dtype=bool)
            precedes = xp.where(
                is_earlier, priority >= priority[:, None], priority > priority[:, None]
            )
            should_split &= precedes.sum(1) < max_splits
            return subdivide_panels(panels, should_split, should_extend, limits)
        remaining_errors = quadrature_error * can_refine, interpolation_error * ~should_split
        levels = select_rule_levels(self.options, panels, *remaining_errors, depth)
        max_count = MAX_PANELS + PANELS_PER_MODE * self.mode_count
        should_split &= len(widths) + 2 * should_split.sum() <= max_count
        has_mass = errors.masses.sum(1) > NEGLIGIBLE_MASS_FACTOR * target_error
        max_error = (quadrature_error.sum(1) + interpolation_error)[has_mass].max(initial=0)
        is_acceptable = max_error < _ACCEPTABLE_ERROR_FRACTION * self.options.max_error
        budget = self.options.budget / (3 if is_acceptable else 1)
        while True:
            is_escalated = levels != panels.levels
            planned = dataclasses.replace(panels, levels=levels, stale=is_escalated)
            if should_split.any() or should_extend.any() or (limits != panels.limits).any():
                planned = subdivide_panels(planned, should_split, should_extend, limits)
            if not planned.stale.any():
                return panels
            if total_cost + self._estimate_cost(planned) <= budget:
                return planned
            if not is_escalated.any():
                return panels
            levels = levels - (is_escalated & (levels == levels[is_escalated].max()))

    def _select_ends_to_extend(
        self, panels: Panels, depth: Array, cuts: Array, limits: Array
    ) -> Array:
        """Return whether each end [left or right] of the table must be extended."""
        tails, depth = panels.tails, depth[_END_INDICES()] if np.ndim(depth) else depth
        if is_tracing():
            depth = np.array([_TRACED_DEPTH, _TRACED_DEPTH, LOG_DENSITY_CUTOFF])
        is_linear = tails.is_linear(self.options.target_error)
        is_decaying = (tails.slope < 0) | (
            self._is_coarse(panels)[_END_INDICES()][:, None] & (np.arange(3) > PRIOR)
        )
        is_complete = (is_linear | ((tails.value < -depth) & is_decaying)).all(1)
        extent = OUTWARD() * panels.bounds[_END_INDICES(), _END_INDICES()]
        if len(cuts):
            is_complete &= is_linear.all(1) | (extent > [-cuts.min(), cuts.max()])
        return ~is_complete & (extent < OUTWARD() * limits - _MIN_RELATIVE_WIDTH * self.unit)

    def _is_coarse(self, panels: Panels) -> Array:
        return panels.levels[:, POSTERIOR] < self.has_coarse_rule

    def build_solution(self, depth: float = LOG_DENSITY_CUTOFF) -> Solution:
        """Build the density table, with the error of the curves above the log density -`depth`."""
        assert self.panels is not None
        masks = self._is_significant(self.panels, depth), self._is_coarse(self.panels)
        target_error = self.options.target_error
        return build_solution(
            self.panels, self.axis, self.unit, target_error, depth, *masks, self.has_minor_modes
        )

    def extend_table(self, depth: float, cuts: Array) -> DensityTable:
        assert self.panels is not None
        refined = self._refine(self.panels, max(depth, LOG_DENSITY_CUTOFF), cuts)
        return refined.build_solution(depth).table

    def extend_masses(self, cuts: Array) -> DensityTable:
        restricted = dataclasses.replace(self, refines_masses_only=True)
        return restricted.extend_table(LOG_DENSITY_CUTOFF, cuts)

    def log_ratio(self, table: DensityTable, y: Array) -> Array:
        scale = self.axis.width * self.unit if self.can_diverge else None
        return compute_log_ratio((self.prior, self.posterior), self.options, table, y, scale)


def _can_interpolate(marginal: MarginalEstimator, rule: Rule) -> TypeGuard[SliceQuadrature]:
    return (
        isinstance(marginal, SliceQuadrature)
        and not is_tracing()
        and marginal.can_interpolate_correction(rule)
    )
