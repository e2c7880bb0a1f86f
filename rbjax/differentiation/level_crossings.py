"""Implicit differentiation of the end points of a superlevel set."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from rbjax.belief.density_table import POSTERIOR, PRIOR
from rbjax.belief.superlevel_sets import SuperlevelSet
from rbjax.differentiation.perturbations import (
    Segments,
    compute_total_perturbations,
    interpolate_nodes,
)
from rbjax.numerics.autodiff import (
    attach_implicit_derivative,
    copy_derivative,
    scale_by_nan_unless,
    stop_gradients,
)
from rbjax.numerics.backend import Array

if TYPE_CHECKING:
    from rbjax.differentiation.queries import DifferentiableBelief

_MAX_SLOPE_MISMATCH = 0.1  # empirical, relative


class LevelCrossings:
    """The points where the log ratio or log posterior crosses a level, with their derivatives."""

    def __init__(self, belief: "DifferentiableBelief", by_ratio: bool, level: Array) -> None:
        table, derivatives = belief._constant_belief.table, belief.derivatives
        self.belief, self.by_ratio = belief, by_ratio
        self.totals = compute_total_perturbations(table, derivatives.perturbations)
        self.profile = belief._constant_belief._profile(by_ratio)
        self.superlevel_set: SuperlevelSet = self.profile.above(stop_gradients(level))
        self.is_active = self.superlevel_set.inside[1:] != self.superlevel_set.inside[:-1]
        self.fixed_t = jnp.where(self.is_active, table.t(self.superlevel_set.cuts), jnp.inf)
        self.segments = Segments.from_cuts(
            table, derivatives.nodes, derivatives.perturbations, self.fixed_t
        )
        self.start = jnp.where(self.is_active, self.fixed_t, 0.0)
        slope = stop_gradients(
            jax.jvp(self.compute_log_value, (self.start,), (jnp.ones_like(self.start),))[1]
        )
        # The slopes of the cells and the polynomials disagree at a discontinuity or a tangency.
        cell, x = self.superlevel_set.cuts
        _, a1, a2 = self.profile.heights[cell].T
        cell_slope = (a1 + 2 * a2 * x) / jnp.diff(table.edges)[cell]
        self.is_valid = ~self.is_active | (
            abs(slope - cell_slope) < _MAX_SLOPE_MISMATCH * abs(cell_slope)
        )
        self.inverse_slope = jnp.where(self.is_active, 1 / slope, 0.0)

    def compute_log_value(self, t: Array) -> Array:
        belief, pair = self.belief, jnp.stack([t, t], -1)
        log_densities = (
            interpolate_nodes(self.segments.table, self.segments.log_densities, pair) - self.totals
        )
        return log_densities[:, POSTERIOR] - (
            log_densities[:, PRIOR] if self.by_ratio else belief._axis.log_dpsi(t)
        )

    def find_positions(self, level: Array) -> Array:
        t = attach_implicit_derivative(
            lambda t: self.compute_log_value(t) - level,
            self.start,
            lambda r: r * self.inverse_slope,
        )
        return self.fixed_t + copy_derivative(0 * self.start, scale_by_nan_unless(self.is_valid, t))

    def compute_log_masses(self, t: Array) -> Array:
        return self.segments.log_masses + self.segments.compute_log_mass_perturbations(
            jnp.where(self.is_active, t, jnp.inf)
        )
