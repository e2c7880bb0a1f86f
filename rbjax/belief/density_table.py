"""The log prior, log posterior and log ratio of a continuous ψ, and their integrals."""

import dataclasses
from typing import NamedTuple

import numpy as np

from rbjax.belief.axis import AxisTransform
from rbjax.numerics import chebyshev as poly
from rbjax.numerics.backend import (
    Array,
    clip,
    get_epsilon,
    get_namespace,
    is_tracing,
    pytree_dataclass,
)
from rbjax.numerics.logspace import LOG_ZERO, logsumexp, segment_logsumexp

PRIOR, POSTERIOR = 0, 1
# Maximum prior or posterior mass of a cell whose ratio a singular value may overwrite.
_MAX_SINGULAR_CELL_MASS = 1e-5
_FLAT_TAIL_SLOPE = 0.02  # a smaller slope of a log density in t counts as zero; empirical
_MAX_LINEAR_DROP = 1e4  # of a log density below its panel's maximum, in linear interpolation
_MIN_TAIL_DECAY = 1e-6  # keeps the tail cells finite
_TAIL_LOG_DROP = 60  # decrease of the slower log density across a tail cell
# A traced call knows only that an atom's mass is negligible beside a log mass above this.
_MIN_LOG_MASS_BESIDE_UNKNOWN = -8.0


class Singularities(NamedTuple):
    """Atoms and poles of ψ, which the cells do not represent."""

    values: Array  # [value]; NaN is padding
    log_ratios: Array  # [value]; NaN where unknown
    log_masses: Array  # [value, prior or posterior]: -inf at a pole, and NaN where unknown

    def match_values(self, values: Array) -> Array:
        """Return whether each of `values` equals each singular value, as [value, singular]."""
        return abs(values[:, None] - self.values) <= 4 * get_epsilon() * abs(self.values)

    def add_atoms(self, log_masses: Array, is_member: Array) -> Array:
        """Add to `log_masses` [set, prior or posterior] the atoms in each set [set, singular]."""
        xp = get_namespace()
        atoms = xp.where(is_member[..., None], self.log_masses, -np.inf)
        is_negligible = xp.isnan(atoms) & (log_masses > _MIN_LOG_MASS_BESIDE_UNKNOWN)[:, None]
        return xp.logaddexp(log_masses, logsumexp(xp.where(is_negligible, -np.inf, atoms), 1))


class CellCoordinate(NamedTuple):
    """Points on the t axis, as a cell index and a fraction `x` in [0, 1] of that cell."""

    cell: Array
    x: Array


@pytree_dataclass
class DensityTable:
    """Piecewise quadratic log densities in t, derived from Chebyshev interpolants on panels.

    On each cell a function is a0 + a1 x + a2 x², for x in [0, 1]. The first and last cells are
    linear tails that extend to the ends of the support.
    """

    axis: AxisTransform
    edges: Array  # [cell + 1]
    density: Array  # [cell, prior or posterior, coefficient], with respect to t
    ratio: Array  # [cell, coefficient]
    mass: Array  # [cell, prior or posterior], in logs
    ratio_nodes: Array  # [panel, node]
    panel_error: Array  # [panel]
    trusted: Array  # [panel]
    tail_error: Array  # [left or right]: infinite unless the tail is known to be linear
    totals: Array  # [prior or posterior]: log normalising constants, already subtracted
    singular: Singularities | None = None

    def attach_singularities(self, singular: Singularities) -> "DensityTable":
        """Return a copy with their ratios, also in the cells that regions and maxima read."""
        ratio = self.ratio
        if not is_tracing():
            cells = self.locate(self.axis.of_psi(singular.values)).cell
            is_small = self.mass[cells].max(1) < np.log(_MAX_SINGULAR_CELL_MASS)
            is_replaced = is_small & ~np.isnan(singular.log_ratios)
            ratio = ratio.copy()
            constants = np.maximum(singular.log_ratios[is_replaced, None], LOG_ZERO)
            ratio[cells[is_replaced]] = constants * [1, 0, 0]
        return dataclasses.replace(self, ratio=ratio, singular=singular)

    def locate(self, t: Array) -> CellCoordinate:
        xp, edges = get_namespace(), self.edges
        cell = clip(xp.searchsorted(edges, t, side="left") - 1, 0, len(edges) - 2)
        start = edges[cell]
        return CellCoordinate(
            cell, clip((t - start) / xp.maximum(edges[cell + 1] - start, 1e-30), 0.0, 1.0)
        )

    def t(self, coordinate: CellCoordinate) -> Array:
        return (
            self.edges[coordinate.cell] * (1 - coordinate.x)
            + self.edges[coordinate.cell + 1] * coordinate.x
        )

    def panel(self, cell: Array) -> Array:
        return clip((cell - 1) // poly.CELLS, 0, len(self.trusted) - 1)

    def is_trusted_at(self, coordinate: CellCoordinate) -> Array:
        return (
            self.trusted[self.panel(coordinate.cell)]
            & (coordinate.cell > 0)
            & (coordinate.cell < len(self.ratio) - 1)
        )

    def integrate_pieces(self, cell: Array, start: Array, end: Array) -> Array:
        """Return log masses [piece, prior or posterior] from `start` to `end` of each `cell`."""
        width = self.edges[cell + 1] - self.edges[cell]
        return _log_integral(self.density[cell], start[:, None], end[:, None], width[:, None])

    def log_masses(self, cuts: CellCoordinate) -> Array:
        """Return log masses [segment, prior or posterior] before, between and after sorted cuts.

        Each is a sum of positive terms, so small masses keep their relative accuracy.
        """
        xp, cell_count = get_namespace(), len(self.ratio)
        first = xp.concatenate([np.zeros(1, int), cuts.cell])
        last = xp.concatenate([cuts.cell, np.full(1, cell_count - 1)])
        start = xp.concatenate([np.zeros(1), cuts.x])
        end = xp.concatenate([cuts.x, np.ones(1)])
        is_same_cell = first == last
        partial_masses = self.integrate_pieces(
            xp.concatenate([first, last]),
            xp.concatenate([start, 0 * end]),
            xp.concatenate([xp.where(is_same_cell, end, 1.0), xp.where(is_same_cell, 0.0, end)]),
        )
        cells = xp.arange(cell_count)
        segment = xp.searchsorted(cuts.cell, cells)
        is_fully_covered = (cells > first[segment]) & (cells < last[segment])
        interior_masses = xp.where(is_fully_covered[:, None], self.mass, -np.inf)
        end_masses = xp.logaddexp(partial_masses[: len(first)], partial_masses[len(first) :])
        return xp.logaddexp(end_masses, segment_logsumexp(interior_masses, segment, len(first)))

    def compute_log_posterior_in_psi(self) -> Array:
        """Return quadratics [cell, coefficient] of the log posterior density with respect to ψ."""
        xp, edges = get_namespace(), self.edges
        widths = edges[1:] - edges[:-1]
        points = edges[:-1, None] + widths[:, None] * np.array([0, 0.5, 1])
        log_density = self.density[:, POSTERIOR] - self.axis.log_dpsi(points) @ poly.TO_QUADRATIC()
        # If the density is finite and positive at a bound, its tail's slope is only error.
        is_flat = abs(log_density[:, 1] + log_density[:, 2]) < _FLAT_TAIL_SLOPE * widths
        cells = np.arange(len(widths))
        inner_end = xp.where(cells == 0, log_density.sum(1), log_density[:, 0])
        is_tail = (cells == 0) | (cells == cells[-1])
        return xp.where(
            (is_tail & is_flat)[:, None], inner_end[:, None] * np.array([1.0, 0, 0]), log_density
        )


def evaluate_quadratics(coefficients: Array, coordinate: CellCoordinate) -> Array:
    a = coefficients[coordinate.cell]
    return a[..., 0] + coordinate.x * (a[..., 1] + coordinate.x * a[..., 2])


def build_density_table(
    axis: AxisTransform,
    bounds: Array,
    values: Array,
    smooth: Array,
    tail_slopes: Array,
    panel_error: Array,
    trusted: Array,
    tail_error: Array,
) -> DensityTable:
    """Build a normalised table from values at the nodes of panels.

    Args:
        bounds: [panel, 2], where each panel starts and ends.
        values: [panel, prior or ratio, node], in logs.
        smooth: [panel, prior or ratio], False to interpolate linearly and avoid overshoot.
        tail_slopes: [left or right, prior or ratio], in the outward direction.
    """
    xp = get_namespace()
    maxima = values.max(-1, keepdims=True)
    relative = values - maxima
    pieces = xp.where(
        smooth[..., None],
        relative @ poly.TO_CELLS(),
        xp.maximum(relative, -_MAX_LINEAR_DROP) @ poly.TO_STRAIGHT_CELLS(),
    ).reshape(*values.shape[:2], poly.CELLS, 3)
    pieces = (pieces + maxima[..., None] * np.array([1.0, 0, 0])).swapaxes(1, 2).reshape(-1, 2, 3)

    decay = xp.maximum(-xp.stack([tail_slopes[:, 0], tail_slopes.sum(1)], 1), _MIN_TAIL_DECAY)
    length = _TAIL_LOG_DROP / decay.min(1)
    # The cap keeps the inner end of a steep tail from being lost in rounding.
    drop = xp.minimum(decay * length[:, None], max(1e3, 1e-6 / get_epsilon()))
    tail_changes = xp.stack([-drop[:, 0], drop[:, 0] - drop[:, 1]], 1)
    left = xp.stack([pieces[0, :, 0] + tail_changes[0], -tail_changes[0], 0 * length], 1)
    right = xp.stack([pieces[-1].sum(1), tail_changes[1], 0 * length], 1)
    pieces = xp.concatenate([left[None], pieces, right[None]])
    starts = (bounds[:, :1] + (bounds[:, 1:] - bounds[:, :1]) * poly.CELL_STARTS()).ravel()
    end = bounds[-1, 1:]
    edges = xp.concatenate([starts[:1] - length[0], starts, end, end + length[1]])

    density = pieces.cumsum(1)
    mass = _log_integral(density, 0.0, 1.0, (edges[1:] - edges[:-1])[:, None])
    totals = logsumexp(mass.T)
    constant, log_evidence = np.array([1.0, 0, 0]), totals[POSTERIOR] - totals[PRIOR]
    density, ratio = density - totals[:, None] * constant, pieces[:, 1] - log_evidence * constant
    nodes = values[:, 1] - log_evidence
    errors = panel_error, trusted, tail_error
    return DensityTable(axis, edges, density, ratio, mass - totals, nodes, *errors, totals)


def _log_integral(a: Array, start: Array, end: Array, width: Array) -> Array:
    """Return log ∫ exp(a0 + a1 x + a2 x²) dx from `start` to `end`, plus log `width`.

    The result is exact for the linear interpolant, and first order in the quadratic remainder.
    """
    xp = get_namespace()
    a0, a1, a2 = a[..., 0], a[..., 1], a[..., 2]
    length = xp.maximum(end - start, 0)
    change = length * (a1 + a2 * (start + end))
    max_end_value = a0 + start * (a1 + a2 * start) + xp.maximum(change, 0)
    drop = clip(abs(change), 1e-12, 1e15)
    square = drop * drop
    # The mean of x(1 - x) under exp(-drop x), to within 1%.
    curvature_correction = a2 * length * length / (6 + square / (4 + xp.sqrt(36 + square)))
    return max_end_value - curvature_correction + xp.log(xp.expm1(-drop) / drop * (-length * width))
