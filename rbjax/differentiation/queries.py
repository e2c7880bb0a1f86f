"""A traced belief about a continuous ψ, with differentiable queries.

Each query's value comes from the density table, without derivatives. A surrogate function, traced
only under differentiation, supplies them from the perturbations of the table, with implicit
differentiation of optima and roots.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.belief.axis import AxisTransform
from rbjax.belief.continuous import ContinuousBelief
from rbjax.belief.density_table import POSTERIOR, PRIOR, evaluate_quadratics
from rbjax.belief.region import Region
from rbjax.belief.results import Peak
from rbjax.differentiation.level_crossings import LevelCrossings
from rbjax.differentiation.perturbations import (
    Segments,
    compute_total_perturbations,
    interpolate_nodes,
    locate_panel,
)
from rbjax.numerics.autodiff import (
    attach_implicit_derivative,
    attach_surrogate_derivative,
    get_perturbation,
    invalidate_derivative,
    scale_by_nan_unless,
    stop_gradients,
)
from rbjax.numerics.backend import Array, clip, get_epsilon, pytree_dataclass
from rbjax.numerics.logspace import logsumexp

if TYPE_CHECKING:
    from rbjax.differentiation.table import ReweightedTable

_STENCIL = np.linspace(-1, 1, 5)
# Empirical tolerances between a tabulated and a recomputed log ratio.
_LOG_RATIO_ATOL = 0.1
_LOG_RATIO_RTOL = 0.01


@pytree_dataclass
class DifferentiableBelief(ContinuousBelief):
    derivatives: "ReweightedTable"

    @property
    def _constant_belief(self) -> ContinuousBelief:
        fields = dataclasses.fields(ContinuousBelief)
        return stop_gradients(ContinuousBelief(*(getattr(self, field.name) for field in fields)))

    @property
    def _axis(self) -> AxisTransform:
        return dataclasses.replace(self.table.axis, range=self.derivatives.range)

    def _get_perturbations(self, t: Array) -> Array:
        nodes = self.derivatives.perturbations
        perturbations = interpolate_nodes(self.table, nodes, jnp.stack([t, t], -1))
        return perturbations - compute_total_perturbations(self.table, nodes)

    def _get_total_perturbations(self) -> Array:
        return self.derivatives.totals

    # Each query is jitted, so that differentiation outside `jit` does not recompile at each call.
    @jax.jit
    def _log_ratio(self, values: Array) -> Array:
        primal = self._constant_belief._log_ratio(stop_gradients(values))
        return attach_surrogate_derivative(_compute_log_ratio_surrogate, primal, self, values)

    @jax.jit
    def _log_strength(self, levels: Array) -> Array:
        primal = self._constant_belief._log_strength(stop_gradients(levels))
        return attach_surrogate_derivative(_compute_log_strength_surrogate, primal, self, levels)

    @jax.jit
    def _log_hpd_tail(self, values: Array) -> Array:
        primal = self._constant_belief._log_hpd_tail(stop_gradients(values))
        return attach_surrogate_derivative(_compute_log_hpd_tail_surrogate, primal, self, values)

    @jax.jit
    def _log_masses(self, cuts: Array) -> tuple[Array, Array]:
        masses, error = self._constant_belief._log_masses(stop_gradients(cuts))
        return attach_surrogate_derivative(_compute_log_masses_surrogate, masses, self, cuts), error

    @functools.partial(jax.jit, static_argnames="of_ratio")
    def _mode(self, of_ratio: bool) -> Array:
        surrogate = functools.partial(_compute_mode_surrogate, of_ratio)
        return attach_surrogate_derivative(surrogate, self._constant_belief._mode(of_ratio), self)

    @jax.jit
    def _peak(self) -> Peak:
        peak, value = self._constant_belief._peak(), self._mode(of_ratio=True)
        log_ratio = attach_surrogate_derivative(
            _compute_peak_surrogate, peak.log_ratio, self, value
        )
        ties = invalidate_derivative(peak.ties, self.derivatives.totals)
        return dataclasses.replace(peak, value=value, log_ratio=log_ratio, ties=ties)

    @jax.jit
    def _region_above(self, level: Array) -> Region:
        return self._region(level + self._constant_belief._ratio.rounding(), True)

    @functools.partial(jax.jit, static_argnames="by_ratio")
    def _region_of_content(self, gamma: Array, by_ratio: bool) -> Region:
        profile = self._constant_belief._profile(by_ratio)
        level = profile.find_level_of_content(stop_gradients(gamma))
        surrogate = functools.partial(_compute_level_surrogate, by_ratio)
        return self._region(attach_surrogate_derivative(surrogate, level, self, gamma), by_ratio)

    def _region(self, level: Array, by_ratio: bool) -> Region:
        region = self._constant_belief._profile(by_ratio).region(stop_gradients(level))
        surrogate = functools.partial(_compute_region_surrogate, by_ratio)
        return attach_surrogate_derivative(surrogate, region, self, level)

    def _convert_to_t(self, values: Array) -> Array:
        """Map `values` of ψ to t, with a zero derivative at or beyond a bound."""
        axis = self._constant_belief.table.axis
        fixed_t = axis.of_psi(clip(stop_gradients(values), axis.range.lower, axis.range.upper))
        is_interior = jnp.isfinite(fixed_t)
        t = self._axis.of_psi(jnp.where(is_interior, values, axis.psi(0.0)))
        return fixed_t + is_interior * get_perturbation(t)

    def _fit_local_polynomials(self, t: Array) -> tuple[Array, Array]:
        """Return quartics [t, prior or posterior, power] in (t' - t) / step, and the steps."""
        table = self._constant_belief.table
        step = self.derivatives.relative_step * locate_panel(table, t)[2]
        points = t[:, None] + step[:, None] * _STENCIL.copy()
        log_densities = self.derivatives.compute_log_densities(table.axis, points.ravel())
        log_densities = log_densities.reshape(len(t), -1, 2).swapaxes(1, 2)
        centre = stop_gradients(log_densities[..., 2:3])
        to_coefficients = np.linalg.inv(np.vander(_STENCIL, increasing=True)).T
        coefficients = (log_densities - centre) @ to_coefficients
        return coefficients.at[..., :1].add(centre), step


def _mask_nonfinite(value: Array, surrogate: Array) -> Array:
    """Return `surrogate`, with derivative zero where `value` is infinite and NaN where NaN."""
    return scale_by_nan_unless(value == value, jnp.where(jnp.isfinite(value), surrogate, 0.0))


def _compute_log_ratio_surrogate(
    primal: Array, belief: DifferentiableBelief, values: Array
) -> Array:
    # At a bound the ratio is a limit, whose derivative with respect to ψ is unknown.
    boundary_term = jnp.where(jnp.isinf(belief._convert_to_t(values)), np.nan, 0.0) * values
    return _compute_local_log_ratio(primal, belief, values) + boundary_term


def _compute_peak_surrogate(primal: Array, belief: DifferentiableBelief, value: Array) -> Array:
    return _compute_local_log_ratio(primal[None], belief, value[None])[0]


def _compute_local_log_ratio(primal: Array, belief: DifferentiableBelief, values: Array) -> Array:
    """Recompute the log ratio at `values`. Derivatives are NaN if it disagrees with `primal`."""
    table, t = belief._constant_belief.table, belief._convert_to_t(values)
    at_bound = jnp.isinf(t)
    start = jnp.where(at_bound, clip(stop_gradients(t), *table.axis.limits()), stop_gradients(t))
    start = jnp.where(jnp.isfinite(primal), start, 0.0)
    coefficients, step = belief._fit_local_polynomials(start)
    offset = get_perturbation(jnp.where(at_bound, 0.0, t)) / step
    totals = table.totals + belief._get_total_perturbations()
    log_densities = _evaluate_polynomial(coefficients, offset[:, None]) - totals
    ratio = log_densities[:, POSTERIOR] - log_densities[:, PRIOR]
    tolerance = _LOG_RATIO_ATOL + _LOG_RATIO_RTOL * abs(primal)
    is_consistent = ~jnp.isfinite(primal) | (abs(ratio - primal) < tolerance)
    return _mask_nonfinite(primal, scale_by_nan_unless(is_consistent, ratio))


def _evaluate_polynomial(coefficients: Array, x: Array) -> Array:
    return functools.reduce(lambda total, a: total * x + a, jnp.moveaxis(coefficients, -1, 0)[::-1])


def _compute_log_mass_below(belief: DifferentiableBelief, by_ratio: bool, levels: Array) -> Array:
    def compute_for_level(level: Array) -> Array:
        cuts = LevelCrossings(belief, by_ratio, level + belief._constant_belief._ratio.rounding())
        masses = cuts.compute_log_masses(cuts.find_positions(level))[:, POSTERIOR]
        return logsumexp(jnp.where(cuts.superlevel_set.inside, -jnp.inf, masses))

    return jax.vmap(compute_for_level)(levels)


def _compute_log_strength_surrogate(
    primal: Array, belief: DifferentiableBelief, levels: Array
) -> Array:
    levels = jnp.where(jnp.isfinite(primal), levels, 0.0)
    return _mask_nonfinite(primal, _compute_log_mass_below(belief, True, levels))


def _compute_log_hpd_tail_surrogate(
    primal: Array, belief: DifferentiableBelief, values: Array
) -> Array:
    t, table = belief._convert_to_t(values), belief._constant_belief.table
    is_interior = jnp.isfinite(t) & jnp.isfinite(primal)
    coordinate = table.locate(stop_gradients(t))
    levels = evaluate_quadratics(table.compute_log_posterior_in_psi(), coordinate)
    crossings = LevelCrossings(belief, False, 0.0)
    levels += get_perturbation(crossings.compute_log_value(jnp.where(is_interior, t, 0.0)))
    log_mass = _compute_log_mass_below(belief, False, jnp.where(is_interior, levels, 0.0))
    return _mask_nonfinite(primal, scale_by_nan_unless(is_interior | jnp.isinf(primal), log_mass))


def _compute_log_masses_surrogate(
    primal: Array, belief: DifferentiableBelief, cuts: Array
) -> Array:
    derivatives, table = belief.derivatives, belief._constant_belief.table
    t = belief._convert_to_t(cuts)
    segments = Segments.from_cuts(table, derivatives.nodes, derivatives.perturbations, t)
    return _mask_nonfinite(primal, segments.compute_log_mass_perturbations(t))


def _compute_mode_surrogate(of_ratio: bool, primal: Array, belief: DifferentiableBelief) -> Array:
    """Differentiate the maximiser implicitly. It must be unique, and quadratic or at a bound."""
    constant_belief, axis = belief._constant_belief, belief._axis
    t = stop_gradients(belief._convert_to_t(primal))
    is_interior, start = jnp.isfinite(t), jnp.where(jnp.isfinite(t), t, 0.0)
    (pair,), (step,) = belief._fit_local_polynomials(start[None])
    coefficients = pair[POSTERIOR] - pair[PRIOR] * of_ratio

    def compute_objective(u: Array) -> Array:
        log_jacobian = 0.0 if of_ratio else axis.log_dpsi(start + step * u)
        return _evaluate_polynomial(coefficients, u) - log_jacobian

    def compute_slope(u: Array) -> Array:
        return jnp.where(is_interior, jax.grad(compute_objective)(u), -u)

    initial_slope, curvature = stop_gradients(jax.jvp(compute_slope, (0.0,), (1.0,)))
    u = attach_implicit_derivative(compute_slope, -initial_slope / curvature)
    rounding_error = 100 * get_epsilon() * (1 + abs(pair[:, 0]).sum())
    is_quadratic = (-curvature > 8 * abs(coefficients[4]) + rounding_error) & (abs(u) < 1)
    profile = constant_belief._profile(of_ratio)
    tie_level = profile.points.max() - constant_belief.error - profile.rounding()
    is_unique = profile.above(tie_level).inside.sum() == 1
    bound = jnp.where(t < 0, axis.range.lower, axis.range.upper)
    value = jnp.where(is_interior, axis.psi(start + step * u), bound)
    is_valid = is_unique & jnp.isfinite(primal) & (is_quadratic | ~is_interior)
    return scale_by_nan_unless(is_valid, value + belief.derivatives.difference_check)


def _compute_level_surrogate(
    by_ratio: bool, primal: Array, belief: DifferentiableBelief, gamma: Array
) -> Array:
    cuts = LevelCrossings(belief, by_ratio, primal)

    def compute_excess_content(level: Array) -> Array:
        masses = jnp.exp(cuts.compute_log_masses(cuts.find_positions(level))[:, POSTERIOR])
        return masses @ (1.0 * cuts.superlevel_set.inside) - gamma

    return attach_implicit_derivative(compute_excess_content, primal)


def _compute_region_surrogate(
    by_ratio: bool, primal: Region, belief: DifferentiableBelief, level: Array
) -> Any:
    cuts, axis = LevelCrossings(belief, by_ratio, level), belief._axis
    t = cuts.find_positions(level)
    is_in_range = cuts.is_active & (t == clip(t, *stop_gradients(axis).limits()))
    values = jnp.where(is_in_range, axis.psi(jnp.where(is_in_range, t, 0.0)), axis.range.upper)
    return cuts.superlevel_set.region(values, cuts.compute_log_masses(t), axis.range)
