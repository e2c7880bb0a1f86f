"""Derivatives of the tabulated log densities of a continuous ψ."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.belief.axis import AxisTransform
from rbjax.belief.continuous import ContinuousBelief
from rbjax.belief.density_table import POSTERIOR, PRIOR, DensityTable
from rbjax.compiler.function import Function
from rbjax.differentiation.perturbations import compute_means, compute_total_perturbations
from rbjax.differentiation.queries import DifferentiableBelief
from rbjax.differentiation.reweighting import (
    AffineInvarianceCheck,
    LevelSetProjection,
    WeightedNodes,
    compute_score_moments,
    evaluate_log_integrand,
    get_slice_quadrature,
    is_derivative_zero,
)
from rbjax.marginals.density_state import DensityState
from rbjax.model.live import DifferentiableProblem
from rbjax.model.structure import Structure
from rbjax.model.support import Range
from rbjax.numerics import chebyshev as poly
from rbjax.numerics.autodiff import (
    attach_derivative_check,
    attach_surrogate_derivative,
    get_perturbation,
    stop_gradients,
)
from rbjax.numerics.backend import Array, get_epsilon, is_double, pytree_dataclass, static_field
from rbjax.tabulation.refinement import Tabulation

_MIN_PANEL_MASS = 1e-9  # lighter panels are left out of the totals
_MIN_RELATIVE_LOG_DENSITY = -1e4  # keeps the interpolation of node values finite
_MAX_LOW_ORDER_NODES = 64
# Empirical finite-difference steps, in panel widths. The coarse one is for float32 and for Sobol
# points.
_FINE_STEP = 1 / 200
_COARSE_STEP = 1 / 8


@pytree_dataclass
class _DerivedQuantity:
    """A derived ψ, whose range depends on the inputs."""

    psi: Function
    fixed_range: Range
    extremes: Array  # [lower or upper, size]; points far in the tails
    is_saturated: Array  # whether ψ equals its bound at each of them

    @property
    def range(self) -> Range:
        lower, upper = jnp.where(
            self.is_saturated, get_perturbation(jax.vmap(self.psi)(self.extremes)), 0.0
        )
        return Range(self.fixed_range.lower + lower, self.fixed_range.upper + upper)


@pytree_dataclass
class _UnconstrainedPsi:
    psi: Function
    range: Range

    def __call__(self, x: Array) -> Array:
        return self.range.unconstrain(self.psi(x))


@pytree_dataclass
class ReweightedTable:
    """How the log densities along t depend on the inputs, by reweighting each slice's nodes."""

    marginals: tuple[Any, Any]
    densities: tuple[Function, Function]
    quantity: _DerivedQuantity | Range  # only a range, where ψ is a coordinate
    nodes: Array  # constant log densities [panel, density, node], less each panel's maximum
    perturbations: Array
    totals: Array  # the perturbations of the two log integrals
    difference_check: Array  # zero, with NaN derivatives if differences along t are invalid
    is_low_order: tuple[bool, ...] = static_field()  # whether each density uses its cheapest rule

    @property
    def range(self) -> Range:
        return self.quantity if isinstance(self.quantity, Range) else self.quantity.range

    @property
    def is_random(self) -> bool:
        return any(get_slice_quadrature(marginal).dimension > 1 for marginal in self.marginals)

    @property
    def relative_step(self) -> float:
        """The finite-difference step along t, as a fraction of the panel width."""
        return _FINE_STEP if is_double() and not self.is_random else _COARSE_STEP

    def evaluate_log_terms(self, density_index: int, x: Array) -> Array:
        projection = None
        if isinstance(self.quantity, _DerivedQuantity):
            direction = get_slice_quadrature(self.marginals[density_index]).level_set.direction
            y = _UnconstrainedPsi(self.quantity.psi, self.range)
            projection = LevelSetProjection(y, direction[None])
        return evaluate_log_integrand(self.densities[density_index], projection, x)

    def build_weighted_nodes(self, density_index: int, y: Array) -> WeightedNodes:
        marginal = stop_gradients(self.marginals[density_index])
        get_slice_quadrature(marginal)  # raises for an estimator that has no fixed nodes
        return WeightedNodes.from_log_terms(*marginal.points(y, self.is_low_order[density_index]))

    def compute_perturbations(self, density_index: int, nodes: WeightedNodes) -> Array:
        log_terms = self.evaluate_log_terms(density_index, nodes.x)
        return nodes.compute_log_integral_perturbation(log_terms)

    def replace_psi(self, function: Callable[[Array], Array]) -> "ReweightedTable":
        """Return a copy with `function` applied to each constant of a derived ψ."""
        assert isinstance(self.quantity, _DerivedQuantity)
        quantity = dataclasses.replace(self.quantity, psi=jax.tree.map(function, self.quantity.psi))
        return dataclasses.replace(self, quantity=quantity)

    def compute_log_densities(self, axis: AxisTransform, t: Array) -> Array:
        """Integrate the slices at `t`: unnormalised log densities [t, prior or posterior]."""
        columns = []
        for density_index in (PRIOR, POSTERIOR):
            nodes = self.build_weighted_nodes(density_index, axis.y(t))
            columns.append(nodes.log_integrals + self.compute_perturbations(density_index, nodes))
        return jnp.stack(columns, 1) + axis.log_dy(t)[:, None]


def attach_table_derivatives(
    belief: ContinuousBelief,
    structure: Structure,
    states: tuple[DensityState, DensityState],
    problem: DifferentiableProblem,
) -> DifferentiableBelief:
    """Return `belief`, which has no derivatives, as a `DifferentiableBelief`."""
    tabulation, table = belief.source, belief.table
    assert isinstance(tabulation, Tabulation) and tabulation.panels is not None
    values, index = tabulation.panels.values, structure.quantity_mask.argmax()
    quantity: Any = Range(problem.lower[index], problem.upper[index])
    if structure.kind != "coordinate":
        saturation = _find_saturation_points(problem, states[0], table.axis)
        quantity = _DerivedQuantity(problem.psi, table.axis.range, *saturation)
    nodes = jnp.maximum(values - values.max(-1, keepdims=True), _MIN_RELATIVE_LOG_DENSITY)
    rule_sequences = tabulation.options.rule_sequences
    is_low_order = tuple(rules[0].nodes <= _MAX_LOW_ORDER_NODES for rules in rule_sequences)
    zeros = jnp.zeros_like(nodes), jnp.zeros(2), jnp.zeros(())
    densities = (tabulation.prior, tabulation.posterior), problem.densities
    derivatives = ReweightedTable(*densities, quantity, nodes, *zeros, is_low_order)
    checks = [AffineInvarianceCheck.from_state(state) for state in states]
    surrogate_args = derivatives, table, tabulation.panels.nodes, checks
    # Most queries need only the totals, and therefore only the panels of non-negligible mass.
    totals, difference_check = attach_surrogate_derivative(
        _compute_total_surrogate, zeros[1:], *surrogate_args
    )
    perturbations = attach_surrogate_derivative(_compute_node_surrogate, zeros[0], *surrogate_args)
    derivatives = dataclasses.replace(
        derivatives, perturbations=perturbations, totals=totals, difference_check=difference_check
    )
    return DifferentiableBelief(**vars(belief), derivatives=derivatives)


def _find_saturation_points(
    problem: DifferentiableProblem, prior: DensityState, axis: AxisTransform
) -> tuple[Array, Array]:
    """Search outward from the prior mode for a point at which ψ saturates at each bound."""
    psi, best = stop_gradients(problem.psi), prior.mode_search.best
    ascent_signs = jnp.where(jax.grad(psi)(best.x) < 0, -1.0, 1.0)
    points = best.x + np.outer([-1, 1], 2.0 ** np.arange(2, 14))[..., None] * ascent_signs
    bounds = jnp.stack([axis.range.lower, axis.range.upper])[:, None]
    scale = abs(psi(best.x) - bounds)
    is_at_bound = abs(jax.vmap(jax.vmap(psi))(points) - bounds) < 100 * get_epsilon() * scale
    is_saturated = is_at_bound[:, :-1] & is_at_bound[:, 1:] & (scale < np.inf)
    first_points = points[np.arange(2), is_saturated.argmax(1)]
    return jnp.where(is_saturated.any(1)[:, None], first_points, best.x), is_saturated.any(1)


class _PanelNodes(NamedTuple):
    """The weighted nodes [panel, node, ...] of one density, at all or alternate panel nodes."""

    weighted_nodes: WeightedNodes
    is_active: Array

    def map_panels(self, function: Callable[[WeightedNodes], Array]) -> Array:
        """Apply `function` to each active panel, and interpolate to [panel, ..., node]."""
        values = _map_active_panels(function, self.weighted_nodes, self.is_active)
        degree = values.shape[-1] - 1
        basis = np.polynomial.chebyshev.chebvander(2 * poly.NODES() - 1, degree)
        return values @ (poly.to_chebyshev(degree) @ basis.T)


def _map_active_panels(function: Callable[[Any], Any], panels: Any, is_active: Array) -> Any:
    function = jax.jit(function)
    shapes = jax.eval_shape(function, jax.tree.map(lambda x: x[0], panels))

    def build_zeros(panel: Any) -> Any:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

    return jax.lax.map(
        lambda row: jax.lax.cond(row[0], function, build_zeros, row[1]), (is_active, panels)
    )


def _compute_node_surrogate(
    zeros: Array, derivatives: ReweightedTable, table: DensityTable, t: Array, checks: list
) -> Array:
    is_active = jnp.stack([t[:, -1] > t[:, 0]] * 2)
    return _tabulate_perturbations(derivatives, table, t, checks, is_active)[0]


def _compute_total_surrogate(
    zeros: Any, derivatives: ReweightedTable, table: DensityTable, t: Array, checks: list
) -> tuple:
    has_mass = jnp.exp(table.mass[1:-1]).reshape(len(t), poly.CELLS, 2).sum(1).T > _MIN_PANEL_MASS
    perturbations, check = _tabulate_perturbations(derivatives, table, t, checks, has_mass)
    return compute_total_perturbations(table, perturbations), check


def _tabulate_perturbations(
    derivatives: ReweightedTable,
    table: DensityTable,
    t: Array,
    invariance_checks: list[AffineInvarianceCheck],
    panel_mask: Array,
) -> tuple[Array, Array]:
    """Return the perturbations in `panel_mask` [density, panel], and `difference_check`."""
    columns, difference_check = [], jnp.zeros(())
    for density_index, marginal in enumerate(derivatives.marginals):
        dimension, is_active = get_slice_quadrature(marginal).dimension, panel_mask[density_index]
        # With Sobol points, sampling error exceeds the interpolation error of half the nodes.
        y = table.axis.y(t[:, :: 2 if dimension > 1 else 1])
        build_nodes = functools.partial(
            stop_gradients(derivatives).build_weighted_nodes, density_index
        )
        panel_nodes = _PanelNodes(_map_active_panels(build_nodes, y, is_active), is_active)
        context = panel_nodes, table, derivatives, invariance_checks[density_index]
        checked = derivatives
        if isinstance(derivatives.quantity, _DerivedQuantity):
            check = functools.partial(_is_mass_conserved, density_index)
            checked = checked.replace_psi(
                functools.partial(attach_derivative_check, check, context)
            )
        perturb = functools.partial(checked.compute_perturbations, density_index)
        perturbations = panel_nodes.map_panels(perturb)
        check = functools.partial(_is_smooth, density_index, 0)
        columns.append(attach_derivative_check(check, context, perturbations))
        # A finite difference along t requires one more order of smoothness of the slices.
        check = functools.partial(_is_smooth, density_index, dimension > 0)
        difference_check += attach_derivative_check(check, context, 0 * perturbations.sum())
    return jnp.stack(columns, 1), difference_check


def _is_integral_invariant(
    density_index: int, context: tuple, evaluate_log_terms: Callable, order: int
) -> Array:
    panel_nodes, table, derivatives, _ = context

    def compute_moments(nodes: WeightedNodes) -> Array:
        return compute_score_moments(nodes, functools.partial(evaluate_log_terms, nodes.x), order)

    def compute_mean(moments: Array) -> Array:
        return compute_means(table, jnp.stack([moments] * 2, 1))[density_index]

    means = jax.vmap(compute_mean, 1)(panel_nodes.map_panels(compute_moments))
    return is_derivative_zero(means, order, derivatives.is_random)


def _is_smooth(density_index: int, extra_order: int, context: tuple, order: int) -> Array:
    _, _, derivatives, invariance_check = context
    density, order = derivatives.densities[density_index], min(order + extra_order, 2)
    evaluate_log_terms = functools.partial(invariance_check.evaluate_log_terms, density)
    return _is_integral_invariant(density_index, context, evaluate_log_terms, order)


def _is_mass_conserved(density_index: int, context: tuple, order: int) -> Array:
    """Check that perturbing ψ alone conserves mass, which fails if a critical value moves."""

    def evaluate_log_terms(x: Array, amplitude: Array) -> Array:
        def perturb(leaf: Array) -> Array:
            return leaf + amplitude * (abs(leaf) + (leaf == 0)) if leaf.dtype.kind == "f" else leaf

        return context[2].replace_psi(perturb).evaluate_log_terms(density_index, x)

    return _is_integral_invariant(density_index, context, evaluate_log_terms, order)
