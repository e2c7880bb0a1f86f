"""Rectangular cells of a vector ψ, integrated on a polynomial fit to its log densities."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import chebyshev, legendre

from rbjax.belief.cells import MAX_CELLS, Cells, build_cell_edges
from rbjax.errors import AccuracyError, InputError
from rbjax.model.inputs import as_array, check_input
from rbjax.model.support import Range
from rbjax.numerics import chebyshev as poly
from rbjax.numerics.backend import Array
from rbjax.numerics.logspace import logsumexp, segment_logsumexp

_MAX_FIT_POINTS = 40_000  # slices of each density
_MAX_NODES = 40_000_000  # quadrature nodes; bounds the run time
_MAX_ERROR = 0.05  # the default maximum error of `infer`
_INITIAL_DEGREE, _MAX_DEGREE = 8, 256  # of the interpolant along each axis; empirical
_BOUND_MARGIN = 16  # in z beyond the outermost cell's midpoint, where the mass is negligible
_MAX_SUBINTERVALS = 2000  # per cell and axis
_CHUNK_NODES = 1_000_000  # evaluated at one time


class _FitDomain(NamedTuple):
    """The range of each unconstrained component z, with the map w = asinh((z - centre) / scale).

    The map compresses the long range near a bound, where a log density is nearly linear.
    """

    ends: Array  # [lower or upper, component]
    centre: Array
    scale: Array

    def transform(self, z: Array, axis: Any = slice(None)) -> Array:
        return np.arcsinh((z - self.centre[axis]) / self.scale[axis])

    def invert(self, w: Array) -> Array:
        return self.centre + self.scale * np.sinh(w)

    def log_slope(self, w: Array) -> Array:
        return np.log(self.scale * np.cosh(w))


def build_tensor_cells(
    evaluator: Any,
    draws: Any,
    lrse: Array,
    widths: list[Array],
    span: Array,
    capacity: int | None,
    error: float,
) -> list[Cells]:
    """Return, for each width, a grid of cells over `span` and a last cell for its complement."""
    support, size = evaluator.support, draws.y.shape[1]
    weights = np.exp(draws.masses[:, 1])
    span = _compute_default_span(draws.y, weights, lrse) if span is None else as_array(span, "span")
    if span.shape != (size, 2):
        raise InputError(f"span must be (lower, upper) for each of the {size} components.")
    is_ordered = (span[:, 0] < span[:, 1]) & np.isfinite(span).all(1)
    check_input(is_ordered, "span must be (lower, upper), finite and in that order.")
    grids = [_build_grid_edges(span, width, capacity, support) for width in widths]

    z, weights = support.unconstrain(draws.y)[weights > 0], weights[weights > 0]
    domain = _build_domain(grids, support, weights @ z)
    covariance = np.cov(domain.transform(z).T, aweights=weights)
    steps = 0.5 / np.sqrt(np.diag(np.linalg.inv(covariance)))
    coefficients, interpolation_error = _fit_log_densities(evaluator, domain, max(error, 1e-3))
    partitions = [_build_cells(grid, coefficients, domain, steps, support, draws) for grid in grids]
    added_error = interpolation_error + max(cells.error for cells in partitions)
    if not error + added_error <= max(_MAX_ERROR, 2 * error):
        raise AccuracyError(
            f"The cells could be computed only to within {error + added_error:.2g}. Their span "
            "must lie where the prior is smooth and not zero: pass a narrower `span`."
        )
    return [
        dataclasses.replace(cells, error=error + interpolation_error + cells.error)
        for cells in partitions
    ]


def _build_domain(grids: list[list[Array]], support: Range, mean: Array) -> _FitDomain:
    def compute_outermost_z(edges: slice, extreme: Any) -> Array:
        midpoints = [[axis[edges].mean() for axis in grid] for grid in grids]
        return support.unconstrain(extreme(midpoints, 0))

    ends = np.stack(
        [compute_outermost_z(slice(1), np.min), compute_outermost_z(slice(-1, None), np.max)]
    )
    # A bound is at infinite z, so truncate the domain where the mass is negligible.
    finite_ends = np.stack(
        [
            compute_outermost_z(slice(2), np.min) - _BOUND_MARGIN,
            compute_outermost_z(slice(-2, None), np.max) + _BOUND_MARGIN,
        ]
    )
    ends = np.where(np.isfinite(ends), ends, finite_ends)
    centre = np.where(np.isfinite(support.upper - support.lower), 0.0, mean)
    return _FitDomain(ends, centre, np.where(support.unbounded, 1e4 * np.ptp(ends, 0), 2.0))


def _compute_default_span(y: Array, weights: Array, lrse: Array) -> Array:
    ends = np.quantile(y, [1e-6, 1 - 1e-6], 0, weights=weights, method="inverted_cdf")
    lrse = np.where(np.isfinite(lrse), lrse, ends[0])
    return np.stack([np.minimum(ends[0], lrse), np.maximum(ends[1], lrse)], 1)


def _build_grid_edges(span: Array, width: Any, capacity: int | None, support: Range) -> list[Array]:
    if width is None:
        raise InputError("The cells of a continuous quantity need a width.")
    width = as_array(width, "The width")
    if width.shape not in ((), (len(span),)):
        raise InputError("The width must be one number, or one for each component.")
    check_input(
        (width > 0) & (width < np.inf), f"The width must be positive and finite, not {width}."
    )
    count, max_count = np.prod(np.ptp(span, 1) / width + 1), min(capacity or MAX_CELLS, MAX_CELLS)
    if count > max_count:
        raise InputError(
            f"A width of {width} needs {count:.3g} cells, and the most allowed is {max_count:,}. "
            "Use a larger width, or a narrower span."
        )
    ranges = map(Range, support.lower, support.upper)
    axes = zip(span, width + np.zeros(len(span)), ranges, strict=True)
    return [
        build_cell_edges(ends[None], step, 1, MAX_CELLS, axis_range)[0]
        for ends, step, axis_range in axes
    ]


def _multiply_along_axes(matrices: list[Array], tensor: Array) -> Array:
    """Multiply each leading axis of `tensor` by the corresponding matrix."""
    for axis, matrix in enumerate(matrices):
        tensor = np.moveaxis(np.tensordot(matrix, tensor, (1, axis)), 0, axis)
    return tensor


def _fit_log_densities(
    evaluator: Any, domain: _FitDomain, target_error: float
) -> tuple[Array, float]:
    """Return Chebyshev coefficients [..., prior or posterior] of the log densities, and the error.

    The degree along an axis is doubled until its last two terms are within the target error.
    """
    size, support = len(domain.centre), evaluator.support
    degrees = np.full(size, _INITIAL_DEGREE)
    while True:
        axes = [
            low + (high - low) * poly.nodes(n)
            for low, high, n in zip(*domain.transform(domain.ends), degrees, strict=True)
        ]
        w = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, size)
        z = domain.invert(w)
        values, errors = evaluator.log_densities(z, enforce_tolerance=False)
        log_jacobian = (support.log_slope(z) + domain.log_slope(w)).sum(1, keepdims=True)
        values = (values + log_jacobian).reshape(*degrees + 1, 2)
        coefficients = _multiply_along_axes([poly.to_chebyshev(n).T for n in degrees], values)
        # Compare the last two terms along each axis with the tolerance at the nodes.
        tolerance_scale = np.maximum((values.max(tuple(range(size))) - values) / 10, 1)
        interpolation_errors = np.zeros(size)
        for axis, n in enumerate(degrees):
            last_terms = np.tensordot(poly.to_chebyshev(n).T[-2:], values, (1, axis))
            interpolation_errors[axis] = (abs(last_terms).sum(0) / tolerance_scale.min(axis)).max()
        evaluation_error = errors.max()
        next_degrees = np.where(
            interpolation_errors > max(target_error, evaluation_error), 2 * degrees, degrees
        )
        if (
            (next_degrees == degrees).all()
            or np.prod(next_degrees + 1) > _MAX_FIT_POINTS
            or next_degrees.max() > _MAX_DEGREE
        ):
            return coefficients, interpolation_errors.sum() + evaluation_error
        degrees = next_degrees


def _build_gauss_rule(edges: Array, step: float, order: int) -> tuple[Array, Array, Array]:
    """Return composite Gauss-Legendre nodes on one axis, their log weights and cell indices."""
    subinterval_counts = np.clip(np.ceil(np.diff(edges) / step), 1, _MAX_SUBINTERVALS).astype(int)
    cell = np.repeat(np.arange(len(subinterval_counts)), subinterval_counts)
    length = np.diff(edges)[cell] / subinterval_counts[cell]
    start = edges[cell] + length * (
        np.arange(len(cell)) - (subinterval_counts.cumsum() - subinterval_counts)[cell]
    )
    nodes, weights = legendre.leggauss(order)
    z = start[:, None] + length[:, None] * (nodes + 1) / 2
    return z.ravel(), np.log(length[:, None] * weights / 2).ravel(), cell.repeat(order)


def _integrate_cells(
    coefficients: Array, ends: Array, rules: list[tuple[Array, Array, Array]]
) -> Array:
    """Return log masses [cell, prior or posterior] by tensor-product quadrature."""
    bases = [
        chebyshev.chebvander(2 * (rule[0] - low) / (high - low) - 1, terms - 1)
        for rule, low, high, terms in zip(rules, *ends, coefficients.shape[:-1], strict=True)
    ]

    def sum_axis(values: Array, axis: int) -> Array:
        _, log_weights, cell = rules[axis]
        terms = (np.moveaxis(values, axis, -1) + log_weights).T
        return np.moveaxis(segment_logsumexp(terms, cell, cell[-1] + 1).T, -1, axis)

    # Process the first axis in chunks, to bound memory.
    chunk_count = min(1 + math.prod(map(len, bases)) // _CHUNK_NODES, len(bases[0]))
    chunks = (
        _multiply_along_axes([chunk, *bases[1:]], coefficients)
        for chunk in np.array_split(bases[0], chunk_count)
    )
    rows = [functools.reduce(sum_axis, range(1, len(rules)), chunk) for chunk in chunks]
    return sum_axis(np.concatenate(rows), 0).reshape(-1, 2)


def _build_cells(
    grid: list[Array],
    coefficients: Array,
    domain: _FitDomain,
    steps: Array,
    support: Range,
    draws: Any,
) -> Cells:
    """Integrate the interpolant over `grid`. The result's `error` is the quadrature error only."""
    cuts = [
        domain.transform(
            np.clip(
                Range(support.lower[i], support.upper[i]).unconstrain(edges), *domain.ends[:, i]
            ),
            i,
        )
        for i, edges in enumerate(grid)
    ]
    subcell_count = math.prod(
        len(_build_gauss_rule(*axis, 1)[0]) for axis in zip(cuts, steps, strict=True)
    )
    order = int(min((_MAX_NODES / 4 / subcell_count) ** (1 / len(grid)), 4))
    if subcell_count * 2 ** len(grid) > _MAX_NODES:
        raise InputError("The grid is too large to integrate. Use a larger width or narrower span.")
    masses, coarse_masses = (
        _integrate_cells(
            coefficients,
            domain.transform(domain.ends),
            [_build_gauss_rule(*axis, n) for axis in zip(cuts, steps, strict=True)],
        )
        for n in (max(order, 2), max(order, 2) - 1)
    )
    error = (abs(masses - coarse_masses) / np.maximum(-masses / 10, 1)).max() / 5

    first, last = (np.array([edges[i] for edges in grid]) for i in (0, -1))
    is_outside = ((draws.y < first) | (draws.y > last)).any(1)
    prior_remainder = np.log1p(-min(np.exp(logsumexp(masses[:, 0])), 1))
    sampled_remainder = logsumexp(np.where(is_outside[:, None], draws.masses, -np.inf), 0)
    # A small remainder is below the error of the total, so estimate it from the draws.
    remainder = np.where(
        np.exp(prior_remainder) > 0.1, [prior_remainder, sampled_remainder[1]], sampled_remainder
    )
    masses = np.vstack([masses, remainder])
    masses -= logsumexp(masses, 0)
    midpoints = [(edges[1:] + edges[:-1]) / 2 for edges in grid]
    points = np.stack(np.meshgrid(*midpoints, indexing="ij"), -1).reshape(-1, len(grid))
    points = np.vstack(
        [points, np.where(last < support.upper, 2 * last - points[-1], 2 * first - points[0])]
    )
    tail = np.arange(len(points)) == len(points) - 1
    return Cells(points, tuple(grid), masses[:, 0], masses[:, 1], ~tail, np.float64(error), tail)
