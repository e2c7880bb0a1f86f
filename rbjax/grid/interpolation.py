"""A belief from log densities at shared knots, by seven-point Lagrange interpolation."""

import math

import jax.numpy as jnp
import numpy as np

from rbjax.belief.axis import AxisTransform
from rbjax.belief.cells import Cells, build_partitions
from rbjax.belief.continuous import ContinuousBelief
from rbjax.belief.density_table import (
    POSTERIOR,
    PRIOR,
    DensityTable,
    _log_integral,
    build_density_table,
    evaluate_quadratics,
)
from rbjax.belief.region import Region, mask_invalid
from rbjax.belief.results import Peak
from rbjax.numerics import chebyshev as poly
from rbjax.numerics.backend import Array, clip, get_namespace, pytree_dataclass, static_field
from rbjax.numerics.logspace import logsumexp, restore_log_zero, segment_logsumexp
from rbjax.numerics.quadrature import build_sinh_rule
from rbjax.tabulation.options import RELATIVE_ERROR_THRESHOLD

STENCIL = 7
MARGIN = 2  # knots at each end that only serve to interpolate the others
_STEPS_PER_PANEL = 5
_SIXTH_DIFFERENCE_FACTOR = 0.01  # twice the error constant of the stencil at a midpoint
_MAX_TAIL_LOG_SLOPE = 20
_MAX_SMOOTH_ERROR = 0.3  # beyond it a panel's polynomial can overshoot, and chords replace it
_SIXTH_DIFFERENCE = [(-1) ** i * math.comb(6, i) for i in range(STENCIL)]


@pytree_dataclass
class SinhGrid:
    """Points that are evenly spaced in the asinh of a coordinate."""

    center: Array
    width: Array
    start: Array
    step: Array | float
    count: int = static_field()

    def at(self, index: Array) -> Array:
        """The coordinate at an index, which may be fractional."""
        return self.center + self.width * get_namespace().sinh(self.start + self.step * index)

    def to_index(self, y: Array) -> Array:
        return (get_namespace().arcsinh((y - self.center) / self.width) - self.start) / self.step

    @property
    def points(self) -> Array:
        return self.at(np.arange(self.count))

    @property
    def log_weights(self) -> Array:
        return build_sinh_rule(self.start + self.step * np.arange(self.count), self.width)[1]

    def resize(self, step_factor: float, below: float, above: float) -> "SinhGrid":
        """With its step multiplied, and each end moved out by a fraction of its length."""
        length, step = self.step * (self.count - 1), self.step * step_factor
        count = math.ceil(length * (1 + below + above) / step - 1e-9) + 1
        return SinhGrid(self.center, self.width, self.start - below * length, step, count)

    def compute_stencil(self, y: Array) -> tuple[Array, Array]:
        """[value, knot]: the nearest knots, and their weights in Lagrange's polynomial."""
        xp, index, offsets = get_namespace(), self.to_index(y), range(STENCIL)
        first = clip(xp.round(xp.nan_to_num(index)) - STENCIL // 2, 0, self.count - STENCIL)
        x = index - first
        weights = [math.prod((x - j) / (i - j) for j in offsets if j != i) for i in offsets]
        return first.astype(int)[..., None] + np.arange(STENCIL), xp.stack(weights, -1)


def estimate_interpolation_error(stencil_values: Array | list[Array]) -> Array:
    """From the sixth difference of the values on a stencil, along the first axis."""
    terms = (weight * stencil_values[i] for i, weight in enumerate(_SIXTH_DIFFERENCE))
    return _SIXTH_DIFFERENCE_FACTOR * abs(sum(terms))


def estimate_knot_errors(log_densities: Array) -> Array:
    """The interpolation error around each knot, along the first axis."""
    window_count = len(log_densities) - STENCIL + 1
    windows = [log_densities[i : window_count + i] for i in range(STENCIL)]
    padding = [(STENCIL // 2,) * 2] + [(0, 0)] * (log_densities.ndim - 1)
    return get_namespace().pad(estimate_interpolation_error(windows), padding, "edge")


@pytree_dataclass
class Layout:
    """All that follows from the knots and the prior alone."""

    knots: SinhGrid  # along the unconstrained ψ
    prior: DensityTable  # of the first data set; only the prior is read, which no data affect
    axis: AxisTransform
    bounds: Array  # [panel, 2]
    to_nodes: Array  # [knot, panel * node]
    log_dy: Array  # [panel, node]
    prior_nodes: Array  # [panel, node], with respect to t
    prior_slopes: Array  # [left or right]: of the straight tails that have the true tails' masses
    spans: Array  # [panel, knot]: the knots that each panel lies between

    @property
    def edges(self) -> Array:
        """Of the cells that are not tails."""
        starts = self.bounds[:, :1] + jnp.diff(self.bounds) * poly.CELL_STARTS()
        return jnp.append(starts, self.bounds[-1, 1])

    @classmethod
    def from_prior(cls, knots: SinhGrid, prior: DensityTable) -> "Layout":
        axis = AxisTransform(prior.axis.range, knots.center, knots.width)
        step_count = knots.count - 1 - 2 * MARGIN
        edge_indices = MARGIN + np.linspace(0, step_count, -(-step_count // _STEPS_PER_PANEL) + 1)
        edges = axis.y_to_t(knots.at(edge_indices))
        t = edges[:-1, None] + np.diff(edges)[:, None] * poly.NODES()
        y, log_dy = axis.y(t), axis.log_dy(t)
        index, weights = knots.compute_stencil(y.ravel())
        to_nodes = np.zeros((y.size, knots.count))
        np.put_along_axis(to_nodes, index, weights, 1)
        nodes = evaluate_log_prior(prior, y) + log_dy
        tails = prior.log_masses(prior.locate(prior.axis.y_to_t(y[[0, -1], [0, -1]])))[::2, PRIOR]
        log_slopes = nodes[[0, -1], [0, -1]] - tails
        slopes = -np.exp(clip(log_slopes, -_MAX_TAIL_LOG_SLOPE, _MAX_TAIL_LOG_SLOPE))
        spans = np.floor(edge_indices[:-1, None] + np.arange(_STEPS_PER_PANEL + 2))
        spans = np.minimum(spans, np.ceil(edge_indices[1:, None])).astype(int)
        bounds = np.stack([edges[:-1], edges[1:]], 1)
        return cls(knots, prior, axis, bounds, to_nodes.T, log_dy, nodes, slopes, spans)


def evaluate_log_prior(table: DensityTable, y: Array) -> Array:
    """The normalised log prior density of the unconstrained ψ."""
    t = table.axis.y_to_t(y)
    return evaluate_quadratics(table.density[:, PRIOR], table.locate(t)) - table.axis.log_dy(t)


@pytree_dataclass
class GridValues:
    """One data set's posterior at the knots."""

    layout: Layout
    log_densities: Array  # [knot]: of the unconstrained ψ, not normalised
    errors: Array  # [knot]
    log_total: Array
    total_error: Array

    def interpolate_log_ratio(self, y: Array) -> tuple[Array, Array]:
        """The log ratio, and its error as `Belief.error` scales it."""
        knots = self.layout.knots
        index, weights = knots.compute_stencil(y)
        log_posterior = self.log_densities[index] - self.log_total
        ratio = (weights * log_posterior).sum(-1) - evaluate_log_prior(self.layout.prior, y)
        error = (abs(weights) * self.errors[index]).sum(-1)
        error += estimate_interpolation_error(log_posterior.T)
        inside = abs(knots.to_index(y) - (knots.count - 1) / 2) <= (knots.count - 1) / 2 - MARGIN
        error = (error + self.total_error) / jnp.maximum(abs(ratio) / RELATIVE_ERROR_THRESHOLD, 1)
        return ratio, jnp.where(inside, error, jnp.inf)

    def build_curves(self, tolerance: Array) -> DensityTable:
        layout = self.layout
        posterior = (self.log_densities @ layout.to_nodes).reshape(
            layout.log_dy.shape
        ) + layout.log_dy
        ratio = posterior - layout.prior_nodes
        values = jnp.stack([layout.prior_nodes, ratio - layout.prior.totals[PRIOR]], 1)
        interpolation_error = (
            abs((values - values[..., :1]) @ poly.TO_CHEBYSHEV()) @ poly.ERROR_WEIGHTS()
        )
        local = (self.errors + estimate_knot_errors(self.log_densities))[layout.spans].max(1)
        tolerance_scale = jnp.maximum((self.log_total - ratio.max(1)) / RELATIVE_ERROR_THRESHOLD, 1)
        errors = (local + interpolation_error.sum(1) + self.total_error) / tolerance_scale
        ends = jnp.stack([posterior[0, 0] - posterior[0, 1], posterior[-1, -1] - posterior[-1, -2]])
        widths = jnp.diff(layout.bounds[jnp.array([0, -1])])[:, 0] * poly.NODES()[1]
        slopes = jnp.stack([layout.prior_slopes, ends / widths - layout.prior_slopes], 1)
        smooth = interpolation_error < _MAX_SMOOTH_ERROR * tolerance_scale[:, None]
        tail_errors = jnp.full(2, jnp.inf)
        trusted = errors <= tolerance
        return build_density_table(
            layout.axis, layout.bounds, values, smooth, slopes, errors, trusted, tail_errors
        )


@pytree_dataclass
class GridBelief(ContinuousBelief):
    """Exists only under a transform, which eliminates the curves if no query reads them.

    Its `error` is the tolerance. Each answer is checked against that, and is NaN if it depends on
    values of ψ that the knots do not reach or do not resolve.
    """

    values: GridValues

    def _log_ratio(self, values: Array) -> Array:
        y = self.values.layout.axis.range.unconstrain(values)
        ratio, error = self.values.interpolate_log_ratio(y)
        return jnp.where(error <= self.error, ratio, jnp.nan)

    @property
    def _is_inaccurate(self) -> Array:
        """[cell]: whether the curves miss the tolerance there."""
        return jnp.pad(jnp.repeat(~self.table.trusted, poly.CELLS), 1, constant_values=True)

    def _exceeds_inaccurate_mass(self, log_mass: Array | float) -> Array:
        """Whether a mass is large enough that the inaccurate cells cannot change it."""
        inaccurate = logsumexp(
            jnp.where(self._is_inaccurate, self.table.mass[:, POSTERIOR], -jnp.inf)
        )
        return inaccurate < log_mass + jnp.log(self.error / 4)

    def _exceeds_inaccurate_ratio(self, level: Array) -> Array:
        """Whether the ratio is well below a level in every inaccurate cell."""
        coefficients = self.table.ratio
        ends = jnp.maximum(coefficients[:, 0], coefficients.sum(1))
        return (jnp.where(self._is_inaccurate, ends, -jnp.inf).max() < level - 1) & self.resolved

    @property
    def resolved(self) -> Array:
        """Whether the curves hold over all but a negligible part of the posterior."""
        return self._exceeds_inaccurate_mass(0.0)

    def _log_strength(self, levels: Array) -> Array:
        result = ContinuousBelief._log_strength(self, levels)
        return jnp.where(self._exceeds_inaccurate_mass(result), result, jnp.nan)

    def _log_hpd_tail(self, values: Array) -> Array:
        result = ContinuousBelief._log_hpd_tail(self, values)
        return jnp.where(self._exceeds_inaccurate_mass(result), result, jnp.nan)

    def _log_masses(self, cuts: Array) -> tuple[Array, Array]:
        masses, error = self._compute_log_masses(cuts)
        return mask_invalid(error == error, jnp.stack(masses, 1)), error

    def _compute_log_masses(self, cuts: Array) -> tuple[tuple[Array, Array], Array]:
        """Log masses between cuts. The prior's are separate, so that a batch shares them."""
        layout, table = self.values.layout, self.table
        y = layout.axis.range.unconstrain(
            clip(cuts, layout.axis.range.lower, layout.axis.range.upper)
        )
        prior = layout.prior.log_masses(layout.prior.locate(layout.prior.axis.y_to_t(y)))[:, PRIOR]
        t, edges = layout.axis.y_to_t(y), layout.edges
        # The cuts and the cells' edges split the axis into pieces of one segment and one cell.
        # A batch shares these indices, and runs twice as fast as with `DensityTable.log_masses`.
        ends = jnp.sort(jnp.concatenate([clip(t, edges[0], edges[-1]), edges]))
        cell = clip(jnp.searchsorted(edges, ends[:-1], side="right") - 1, 0, len(edges) - 2)
        width = edges[cell + 1] - edges[cell]
        start, end = ((x - edges[cell]) / width for x in (ends[:-1], ends[1:]))
        inner = _log_integral(table.density[1:-1, POSTERIOR][cell], start, end, width)
        pieces = jnp.concatenate([table.mass[:1, POSTERIOR], inner, table.mass[-1:, POSTERIOR]])
        segments = jnp.concatenate(
            [
                (t == -jnp.inf).sum()[None],
                jnp.searchsorted(t, ends[:-1], side="right"),
                (t < jnp.inf).sum()[None],
            ]
        )
        posterior = segment_logsumexp(pieces, segments, len(t) + 1)

        touched = ((t >= layout.bounds[:, :1]) & (t <= layout.bounds[:, 1:])).any(1)
        covered = (jnp.isinf(t) | ((t > edges[0]) & (t < edges[-1]))).all()
        # A tail is taken as straight, which is wrong by its curvature over its slope squared.
        _, slope, curvature = table.density[jnp.array([1, -2]), POSTERIOR].T
        end_masses = posterior[segments[jnp.array([0, -1])]]
        tails = abs(2 * curvature / slope**2) * jnp.exp(pieces[jnp.array([0, -1])] - end_masses)
        error = jnp.where(touched, table.panel_error, 0.0).max()
        error += (tails / jnp.maximum(-end_masses / RELATIVE_ERROR_THRESHOLD, 1)).max()
        is_valid = covered & (error <= self.error) & self.resolved
        return (restore_log_zero(prior), restore_log_zero(posterior)), jnp.where(
            is_valid, self.error, jnp.nan
        )

    def _find_maximum(self, of_ratio: bool) -> tuple[Array, Array]:
        value, top = ContinuousBelief._find_maximum(self, of_ratio)
        ends = self.table.axis.psi(self.table.edges[jnp.array([1, -2])])
        inside = (ends[0] < value) & (value < ends[1]) & self.resolved
        return mask_invalid(
            inside & self._exceeds_inaccurate_ratio(top) if of_ratio else inside, (value, top)
        )

    def _peak(self) -> Peak:
        peak = ContinuousBelief._peak(self)
        return mask_invalid(peak.value == peak.value, peak)

    def _region_above(self, level: Array) -> Region:
        return self._ratio.region(level).mask_invalid(self._exceeds_inaccurate_ratio(level))

    def _region_of_content(self, gamma: Array, by_ratio: bool) -> Region:
        profile = self._profile(by_ratio)
        level = profile.find_level_of_content(gamma)
        region = profile.region(level)
        is_valid = self._exceeds_inaccurate_mass(jnp.log1p(-gamma) + 2)
        if by_ratio:
            return region.mask_invalid(is_valid & self._exceeds_inaccurate_ratio(level))
        # A density in ψ can rise again near a bound, where the knots have ended.
        boundary_maximum = jnp.where(
            self._is_inaccurate[:, None], profile.points.reshape(-1, 2), -jnp.inf
        ).max()
        return region.mask_invalid(is_valid & (boundary_maximum < level))

    def _cells(self, widths: list[Array], span: Array, capacity: int | None) -> list[Cells]:
        lrse = self._mode(of_ratio=True)
        # Without a span, cells reach as far into the prior as they can, which is beyond the knots.
        support, spans = (
            self.values.layout.axis.range,
            lambda: self._compute_spans(np.zeros((1, 2))),
        )
        result = build_partitions(
            widths, span, capacity, support, spans, self._compute_log_masses, lrse
        )
        return mask_invalid(
            (lrse == lrse) & jnp.stack([each.reliable for each in result]).all(), result
        )
