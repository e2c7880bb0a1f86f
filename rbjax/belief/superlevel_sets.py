"""Superlevel sets and maxima of a piecewise quadratic function."""

from typing import NamedTuple

import numpy as np

from rbjax.belief.density_table import POSTERIOR, CellCoordinate, DensityTable, evaluate_quadratics
from rbjax.belief.region import Region
from rbjax.model.support import Range
from rbjax.numerics import chebyshev as poly
from rbjax.numerics.backend import Array, clip, cond, get_epsilon, get_namespace, pytree_dataclass
from rbjax.numerics.batching import find_indices, map_in_chunks
from rbjax.numerics.logspace import logsumexp, segment_logsumexp
from rbjax.numerics.root_finding import RootSearchState, find_root

MAX_TRACED_INTERVALS = 8  # capacity of a superlevel set under a transform
_LEVEL_CHUNK_SIZE = 64  # bounds the memory of [level, cell] arrays
_DOUBLE_ROUNDING_ULPS, _SINGLE_ROUNDING_ULPS = 4e4, 8  # of a tabulated value; empirical
_LEVEL_BRACKET_WIDTH = 1e12  # of the root search, below the maximum
_MAX_REFINEMENT_STEP = 0.2  # a longer Newton step is rejected; in half cells, empirical


class SuperlevelSet(NamedTuple):
    cuts: CellCoordinate  # where the function crosses the level
    inside: Array  # for each segment between cuts, whether the function is above the level
    is_within_capacity: Array

    def region(self, values: Array, log_masses: Array, span: Range) -> Region:
        """Build the region from the value of ψ at each cut and the log mass of each segment."""
        xp = get_namespace()
        ends = xp.concatenate([span.lower[None], values, span.upper[None]])
        index, is_active = find_indices(self.inside, MAX_TRACED_INTERVALS + 1)
        intervals = xp.where(
            is_active[:, None], xp.stack([ends[index], ends[index + 1]], 1), np.nan
        )
        contents = xp.exp(log_masses).T @ (1.0 * self.inside)
        prior, posterior = xp.where(contents > 1, 1.0, contents)
        return Region(intervals, posterior, prior, None).mask_invalid(self.is_within_capacity)


@pytree_dataclass
class PiecewiseQuadratic:
    """A quadratic on each cell of a table, with the points between which it is monotone."""

    table: DensityTable
    heights: Array  # [cell, coefficient]
    vertices: Array  # [cell]: the x of the quadratic's vertex, clipped to the cell
    points: Array  # [2 * cell]: the value at the start of each cell, and at its vertex

    @classmethod
    def of(cls, table: DensityTable, coefficients: Array) -> "PiecewiseQuadratic":
        xp = get_namespace()
        a0, a1, a2 = coefficients.T
        vertices = xp.where(a2 == 0, 1.0, clip(-0.5 * a1 / xp.where(a2 == 0, 1.0, a2), 0.0, 1.0))
        points = xp.stack([a0, a0 + vertices * (a1 + vertices * a2)], 1).ravel()
        return cls(table, coefficients, vertices, points)

    def rounding(self) -> Array:
        """Return the rounding tolerance within which two values are equal."""
        return (
            get_epsilon()
            * (_DOUBLE_ROUNDING_ULPS if get_epsilon() < 1e-10 else _SINGLE_ROUNDING_ULPS)
            * (4 + abs(self.table.totals).sum())
        )

    def _find_crossings(self, index: Array, level: Array, is_falling: Array) -> CellCoordinate:
        """Solve for the crossing of `level` in the monotone piece after each point `index`."""
        xp, cell = get_namespace(), index >> 1
        a0, a1, a2 = self.heights[cell].T
        offset, sign = level - a0, 1.0 - 2.0 * is_falling
        radical = sign * xp.sqrt(xp.maximum(a1 * a1 + 4 * a2 * offset, 0))
        # Use the form of the quadratic formula that avoids cancellation.
        x = xp.where(a1 * sign > 0, 2 * offset / (a1 + radical), (radical - a1) / (2 * a2))
        vertex, is_after_vertex = self.vertices[cell], index & 1
        return CellCoordinate(
            cell, xp.fmin(xp.fmax(x, vertex * is_after_vertex), xp.maximum(vertex, is_after_vertex))
        )

    def above(self, level: Array) -> SuperlevelSet:
        xp = get_namespace()
        is_above = self.points > level
        is_crossing = is_above[1:] != is_above[:-1]
        index, is_active = find_indices(is_crossing, 2 * MAX_TRACED_INTERVALS)
        cell, x = self._find_crossings(index, level, is_above[index])
        cuts = CellCoordinate(
            xp.where(is_active, cell, len(self.vertices) - 1), xp.where(is_active, x, 1.0)
        )
        segments = np.arange(len(cell) + 1)
        inside = ((segments % 2 == 0) == is_above[0]) & (segments <= is_active.sum())
        return SuperlevelSet(cuts, inside, is_crossing.sum() <= len(cell))

    def region(self, level: Array) -> Region:
        """Return the values of ψ where the function exceeds `level`."""
        xp, table = get_namespace(), self.table
        superlevel_set, span = self.above(level), table.axis.range
        is_at_end = (superlevel_set.cuts.cell == len(self.vertices) - 1) & (
            superlevel_set.cuts.x == 1
        )
        values = xp.where(is_at_end, span.upper, table.axis.psi(table.t(superlevel_set.cuts)))
        return superlevel_set.region(values, table.log_masses(superlevel_set.cuts), span)

    def log_posterior_below(self, levels: Array) -> Array:
        """Return the log posterior probability that the function is at most each level."""
        return map_in_chunks(
            self._compute_log_mass_below, levels + self.rounding(), _LEVEL_CHUNK_SIZE
        )

    def _compute_log_mass_below(self, levels: Array) -> Array:
        xp, piece_count = get_namespace(), len(self.points) - 1
        is_above = self.points > levels[:, None]
        is_crossing = is_above[:, 1:] != is_above[:, :-1]
        flat_index, is_active = find_indices(
            is_crossing.ravel(), 2 * MAX_TRACED_INTERVALS * len(levels)
        )
        row, index = xp.divmod(flat_index, piece_count)
        is_falling = is_above[row, index]
        cell, x = self._find_crossings(index, levels[row], is_falling)
        # A crossed cell counts from its start to an upward crossing, and from a downward crossing
        # to its end.
        is_paired = is_active[1:] & (row[1:] == row[:-1]) & (cell[1:] == cell[:-1])
        is_second, is_first = (
            xp.concatenate(p)[: len(x)]
            for p in ([is_active[:1] & False, is_paired], [is_paired, is_active[:1] & False])
        )
        start = xp.where(is_falling, x, is_second * xp.roll(x, 1))
        end = xp.where(is_falling & ~is_first, 1.0, x)
        partial_masses = xp.where(
            is_active, self.table.integrate_pieces(cell, start, end)[:, POSTERIOR], -np.inf
        )
        is_end_above = xp.concatenate([is_above[:, 2::2], is_above[:, -1:]], 1)
        is_any_above = is_above[:, ::2] | is_above[:, 1::2] | is_end_above
        total = logsumexp(xp.where(is_any_above, -np.inf, self.table.mass[:, POSTERIOR]))
        if len(partial_masses):
            total = xp.logaddexp(total, segment_logsumexp(partial_masses, row, len(levels)))
        return xp.where(is_crossing.sum() <= len(flat_index), xp.minimum(total, 0), np.nan)

    def find_level_of_content(self, content: Array) -> Array:
        """Return the highest level whose superlevel set has posterior probability ≥ `content`.

        Uses Newton's method, safeguarded by bisection.
        """
        xp, table = get_namespace(), self.table
        mass = xp.exp(table.mass[:, POSTERIOR])
        mass_before = mass.cumsum() - mass
        rounding, tolerance = self.rounding(), max(1e-7, 20 * get_epsilon())
        target_content = content + tolerance * (1 - content)

        def compute_residual(level: Array) -> tuple[Array, Array]:
            cuts, inside, _ = self.above(level)
            cell, x = cuts
            cumulative_mass = mass_before[cell] + xp.exp(
                table.integrate_pieces(cell, 0 * x, x)[:, POSTERIOR]
            )
            crossing_signs = 1.0 * inside[:-1] - inside[1:]
            slope = abs(self.heights[cell, 1] + 2 * x * self.heights[cell, 2])
            mass_per_level = xp.exp(evaluate_quadratics(table.density[:, POSTERIOR], cuts)) / slope
            rate = xp.where(
                crossing_signs != 0, mass_per_level * (table.edges[cell + 1] - table.edges[cell]), 0
            )
            return target_content - cumulative_mass @ crossing_signs - inside[-1], rate.sum()

        def has_converged(search: RootSearchState) -> Array:
            # Newton's method converges quadratically, so a step from here needs no check.
            return search.smooth & (
                abs(search.residual)
                < 0.1 * tolerance**0.5 * xp.minimum(target_content, 1 - target_content)
            )

        maximum = self.points.max()
        start = _estimate_level(
            self.heights @ np.array([1, 0.5, 0.25]), mass, target_content, maximum
        )
        result = find_root(
            compute_residual,
            start,
            maximum - _LEVEL_BRACKET_WIDTH,
            maximum,
            lambda s: has_converged(s) | (s.high - s.low <= rounding),
        )
        # Otherwise the content is discontinuous at a plateau, which must be included.
        return xp.where(has_converged(result), result.x, result.low - rounding)

    def find_maximum(self, tolerance: Array, nodes: Array | None = None) -> tuple[Array, Array]:
        """Return the maximiser ψ and the maximum.

        An end of the support is preferred if it is within `tolerance` of the maximum. `nodes` are
        the values of the panels' interpolants, which locate the maximiser more accurately.
        """
        xp, table, points = get_namespace(), self.table, self.points
        best = points.argmax()
        maximum, cell = points[best], best >> 1
        t = table.t(CellCoordinate(cell, self.vertices[cell] * (best & 1)))
        if nodes is not None:
            t = cond(
                table.is_trusted_at(CellCoordinate(cell, 0)),
                lambda: _refine_maximum(table, nodes, cell, t),
                lambda: t,
            )
        is_end_maximal = xp.stack([points[0], points[-1]]) >= maximum - tolerance
        is_constant = points.min() >= maximum - tolerance
        span = table.axis.range
        end = xp.where(points[0] >= points[-1], span.lower, span.upper)
        value = xp.where(
            is_end_maximal.any() & ~is_constant, end, table.axis.psi(xp.where(is_constant, 0.0, t))
        )
        return value[()], maximum


def find_level_of_masses(scores: Array, log_masses: Array, content: Array) -> Array:
    """Return the highest score at or above which the masses sum to at least `content`."""
    xp = get_namespace()
    order = xp.argsort(-scores)
    cumulative_masses = xp.exp(log_masses[order]).cumsum()
    return scores[
        order[
            (
                cumulative_masses >= xp.minimum(content - 8 * get_epsilon(), cumulative_masses[-1])
            ).argmax()
        ]
    ]


def _estimate_level(midpoint_values: Array, mass: Array, content: Array, maximum: Array) -> Array:
    """Return an initial estimate of the level, from the masses of whole cells."""
    xp = get_namespace()
    if xp is np:
        order = np.argsort(-midpoint_values)
        return np.interp(content, mass[order].cumsum() - mass[order] / 2, midpoint_values[order])
    # Sorting is slow in XLA. For a normal posterior this is accurate to a few tenths.
    return maximum + (maximum - mass @ xp.maximum(midpoint_values, maximum - 1e3)) * 1.3 * xp.log1p(
        -content
    )


def _refine_maximum(table: DensityTable, nodes: Array, cell: Array, t: Array) -> Array:
    """Refine the maximiser `t` by one Newton step on the panel's Chebyshev interpolant."""
    xp, panel = get_namespace(), table.panel(cell)
    start, end = (table.edges[1 + poly.CELLS * index] for index in (panel, panel + 1))
    powers = (2 * (t - start) / (end - start) - 1) ** np.arange(poly.DEGREE)
    slope, curvature = (nodes[panel] - nodes[panel].max()) @ poly.TO_DERIVATIVES() @ powers
    step = -slope / curvature
    return xp.where(
        (curvature < 0) & (abs(step) < _MAX_REFINEMENT_STEP / poly.CELLS),
        t + step * (end - start) / 2,
        t,
    )
