"""First- and second-order perturbations of a density table that is held constant.

A perturbation is a change in a log density: its value is zero, and it carries derivatives.
Perturbations are tabulated at the nodes [panel, prior or posterior, node] of the table's panels.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.belief.density_table import CellCoordinate, DensityTable, evaluate_quadratics
from rbjax.numerics import chebyshev as poly
from rbjax.numerics.autodiff import get_perturbation, stop_gradients
from rbjax.numerics.backend import Array, clip
from rbjax.numerics.logspace import LOG_ZERO, segment_logsumexp

_SERIES_THRESHOLD = 0.2  # below this change in log density, the closed-form moments lose digits
_MAX_LOG_FLUX = 40  # prevents overflow for a segment of negligible mass


def locate_panel(table: DensityTable, t: Array) -> tuple[Array, Array, Array]:
    """Return the index, start and width of the nonempty panel nearest to `t`."""
    edges = jnp.asarray(table.edges)[1 : -1 : poly.CELLS]
    last_panel = (edges[1:] > edges[:-1]).sum() - 1
    panel = clip((stop_gradients(t)[..., None] >= edges).sum(-1) - 1, 0, last_panel)
    return panel, edges[panel], edges[panel + 1] - edges[panel]


def interpolate_nodes(table: DensityTable, node_values: Array, t: Array) -> Array:
    """Interpolate `node_values` at `t` [..., prior or posterior], and extrapolate linearly."""
    panel, start, width = locate_panel(table, t)
    u = 2 * (t - start) / width - 1
    clipped = jnp.where(abs(u) > 1, jnp.sign(u), u)
    coefficients = (node_values @ poly.TO_POWERS())[panel, np.arange(2)]
    value, slope = coefficients[..., -1], 0.0
    for degree in reversed(range(poly.DEGREE)):
        value, slope = value * clipped + coefficients[..., degree], slope * clipped + value
    return value + slope * (u - clipped)


def _build_two_point_rule(table: DensityTable, cell: Array, start: Array, end: Array) -> Array:
    """Return t [piece, 2, prior or posterior], matching the mean and variance of each piece.

    The density on a piece is approximated by a truncated exponential.
    """
    start, length, coefficients = start[:, None], (end - start)[:, None], table.density[cell]
    log_change = length * (coefficients[..., 1] + coefficients[..., 2] * (2 * start + length))
    magnitude = clip(abs(log_change), _SERIES_THRESHOLD, 1e6)
    use_series = abs(log_change) < magnitude
    mean_offset = jnp.sign(log_change) * (0.5 - 1 / magnitude + 1 / jnp.expm1(magnitude))
    mean_offset = jnp.where(use_series, log_change / 12, mean_offset)
    variance = magnitude**-2 - 0.25 / jnp.sinh(magnitude / 2) ** 2
    variance = jnp.where(use_series, 1 / 12 - log_change**2 / 240, variance)
    x = 0.5 + mean_offset[:, None] + np.array([[-1.0], [1.0]]) * variance[:, None] ** 0.5
    return table.t(CellCoordinate(cell[:, None, None], start[:, None] + length[:, None] * x))


def compute_means(table: DensityTable, node_values: Array, function: Array = lambda x: x) -> Array:
    """Return the prior and posterior means of `function` of the interpolated `node_values`."""
    cells = jnp.arange(len(table.mass))
    t = _build_two_point_rule(table, cells, jnp.zeros(len(cells)), jnp.ones(len(cells)))
    return (jnp.exp(table.mass) * function(interpolate_nodes(table, node_values, t)).mean(1)).sum(0)


def compute_total_perturbations(table: DensityTable, perturbations: Array) -> Array:
    """Return the perturbations of the log integrals of the prior and the posterior."""
    return jnp.log1p(compute_means(table, perturbations, jnp.expm1))


class Segments(NamedTuple):
    """The intervals into which sorted cut points divide the t axis."""

    table: DensityTable
    log_densities: Array  # at the nodes, with their perturbations
    log_masses: Array  # [segment, prior or posterior], without derivatives
    relative_changes: Array  # of the masses, with the cuts held constant

    @classmethod
    def from_cuts(
        cls, table: DensityTable, node_values: Array, perturbations: Array, cuts: Array
    ) -> "Segments":
        edges = table.edges
        cuts = clip(stop_gradients(cuts), edges[0], edges[-1])
        # The cuts and cell edges divide the axis into pieces, each in one cell and one segment.
        ends = jnp.sort(jnp.concatenate([cuts, edges]))
        cell = clip(jnp.searchsorted(edges, ends[:-1], side="right") - 1, 0, len(edges) - 2)
        width = jnp.maximum(edges[cell + 1] - edges[cell], 1e-30)
        start, end = (clip((x - edges[cell]) / width, 0.0, 1.0) for x in (ends[:-1], ends[1:]))
        segment_index = jnp.searchsorted(cuts, ends[:-1], side="right")
        segment_count = len(cuts) + 1
        log_piece_masses = table.integrate_pieces(cell, start, end)
        log_masses = segment_logsumexp(log_piece_masses, segment_index, segment_count)
        weights = jnp.exp(log_piece_masses - log_masses[segment_index])
        weights = jnp.where(log_piece_masses > 1e-5 * LOG_ZERO, weights, 0.0)
        t = _build_two_point_rule(table, cell, start, end)
        piece_changes = jnp.expm1(interpolate_nodes(table, perturbations, t)).mean(1)
        relative_changes = jax.ops.segment_sum(
            weights * piece_changes, segment_index, segment_count, indices_are_sorted=True
        )
        return cls(table, node_values + perturbations, log_masses, relative_changes)

    def compute_log_mass_perturbations(self, cuts: Array) -> Array:
        """Return the change in each segment's log probability, to second order in `cuts`."""
        table, fixed_cuts = self.table, stop_gradients(cuts)
        is_interior = (fixed_cuts > table.edges[0]) & (fixed_cuts < table.edges[-1])
        t = jnp.where(is_interior, fixed_cuts, 0.0)
        displacement = get_perturbation(jnp.where(is_interior, cuts, 0.0))
        midpoints = jnp.stack([t + displacement / 2] * 2, -1)
        midpoint_log_densities = interpolate_nodes(table, self.log_densities, midpoints)
        flux = displacement[:, None] * jnp.exp(get_perturbation(midpoint_log_densities))
        cell, x = table.locate(t)
        density = evaluate_quadratics(table.density, CellCoordinate(cell, x[:, None]))

        def compute_relative_flux(log_masses: Array) -> Array:
            is_active = is_interior[:, None] & (log_masses > 1e-5 * LOG_ZERO)
            return flux * jnp.where(
                is_active, jnp.exp(jnp.minimum(density - log_masses, _MAX_LOG_FLUX)), 0.0
            )

        inflow = jnp.pad(compute_relative_flux(self.log_masses[:-1]), ((0, 1), (0, 0)))
        outflow = jnp.pad(compute_relative_flux(self.log_masses[1:]), ((1, 0), (0, 0)))
        total_change = (jnp.exp(self.log_masses) * self.relative_changes).sum(0)
        return jnp.log1p(self.relative_changes + inflow - outflow) - jnp.log1p(total_change)
