"""Piecewise Chebyshev interpolation of the log prior and log posterior of ψ along t.

Arrays of curves are indexed by PRIOR, POSTERIOR and RATIO. On that axis, `[:2]` selects the two
densities, and `[::2]` the prior and the ratio, which are the curves that a table stores.
"""

import functools
from typing import NamedTuple

import numpy as np

from rbjax.numerics import chebyshev as poly
from rbjax.numerics.backend import (
    Array,
    clip,
    get_epsilon,
    get_namespace,
    jit_when_tracing,
    make_constant,
    may_hold,
    pytree_dataclass,
)
from rbjax.numerics.batching import find_indices, take_rows
from rbjax.numerics.logspace import LOG_ZERO, logsumexp, replace_nan_errors
from rbjax.numerics.rules import compute_monte_carlo_error
from rbjax.tabulation.options import get_tolerance_scale

PRIOR, POSTERIOR, RATIO = 0, 1, 2
# The end nodes are moved slightly inward, as a mode can be at a discontinuity or a pole.
NODES = make_constant(np.clip(poly.NODES(), 1e-11, 1 - 1e-11))
OUTWARD = make_constant(np.array([-1.0, 1.0]))
# For |x - c|, the error is at most this many times the sum of the last four coefficients, and for
# 95% of c the last two are at least this fraction of the two before.
_KINK_ERROR_FACTOR, _KINK_DECAY = 3.0, 0.15
_WEIGHTS = make_constant(poly.weights(poly.DEGREE))
# Three nodes of the first and last panel, going outward.
_TAIL_NODE_INDICES = make_constant([[4, 2, 0], [4, 6, 8]])
# The following constants are empirical.
_CURVATURE_TOLERANCE = 0.02  # of a linear tail, relative to `target_error`
_CURVATURE_NOISE_FACTOR = 0.3  # its increase for each unit of `slope_error`
_SLOW_DECAY_RATE, _MIN_TOLERANCE_FACTOR = 0.2, 5e-3  # both shrink for a slower decay
_OVERSHOOT_DIVISOR = 10  # of the quadratic coefficient, for the excess between nodes
_MAX_END_WEIGHT = 0.15  # the fraction of a panel's mass above which an end node dominates
_MAX_SMOOTH_ERROR = 0.3  # the interpolation error below which a curve counts as smooth
_MIN_GROWTH = 0.2  # of the step by which an end is extended, relative to |t|
_ROUNDING_EXPONENT = 0.68  # of machine epsilon, for the relative error of a very small log prior
_ROUNDING_MARGIN = 3  # by which that error may exceed |log ratio|
_MIN_TRIMMED_DEPTH = 200  # limits are trimmed only where the log posterior is below minus this


@pytree_dataclass
class Panels:
    """Intervals of t in increasing order. Under a transform, zero-width panels pad the end."""

    bounds: Array  # [panel, 2]
    samples: Array  # [panel, prior or posterior, node, field]: the columns of an `Estimate`
    levels: Array  # [panel, prior or posterior]: the index in the rule sequence
    stale: Array  # [panel, prior or posterior]: still to be computed
    limits: Array  # [2]: the lower and upper limit of t

    @property
    def values(self) -> Array:
        return self.samples[..., 0]

    @functools.cached_property
    def widths(self) -> Array:
        return self.bounds[:, 1] - self.bounds[:, 0]

    @functools.cached_property
    def nodes(self) -> Array:
        return self.bounds[:, :1] + self.widths[:, None] * NODES()

    @functools.cached_property
    def errors(self) -> "PanelErrors":
        return _estimate_panel_errors(self)

    @functools.cached_property
    def tails(self) -> "Tails":
        return _estimate_tails(self)


class PanelErrors(NamedTuple):
    """Curves are indexed as prior, posterior, ratio. Errors are scaled down far in a tail."""

    log_values: Array  # [panel, curve, node], approximately normalised
    raw_values: Array  # [panel, prior or ratio, node], unnormalised
    masses: Array  # [panel, prior or posterior]; sum to 1 over panels
    upper_bound: Array  # [panel, curve]: estimated, of `log_values` between nodes
    interpolation_error: Array  # [panel, prior or ratio]
    is_smooth: Array  # [panel, prior or ratio]
    quadrature_error: Array  # [panel, prior or posterior], of the integrals over slices
    total_monte_carlo_error: Array  # [prior or posterior], of the normalising constant
    log_evidence: Array  # subtracted from the raw log ratio to normalise it


class Tails(NamedTuple):
    """Values and outward finite differences [left or right, curve] at the ends of the table."""

    value: Array
    slope: Array
    curvature: Array
    slope_error: Array  # [left or right], due to quadrature error

    def is_linear(self, target_error: float) -> Array:
        noise = _CURVATURE_NOISE_FACTOR * self.slope_error[:, None]
        # The mass of a tail is inversely proportional to its slope, small under a vague prior.
        factor = clip(abs(self.slope) / _SLOW_DECAY_RATE, _MIN_TOLERANCE_FACTOR, 1.0)
        factor = get_namespace().where(np.arange(3) == RATIO, 1.0, factor)
        tolerance = factor * (_CURVATURE_TOLERANCE * target_error + noise)
        return (abs(self.curvature) < tolerance) | (self.value < LOG_ZERO / 4)


@jit_when_tracing()
def _estimate_panel_errors(panels: Panels) -> PanelErrors:
    """Normalise the curves, and estimate their interpolation and quadrature errors.

    The interpolation error comes from the last Chebyshev coefficients. Both errors are divided by
    `get_tolerance_scale` of the depth, the magnitude of a log value.
    """
    xp, values, widths = get_namespace(), panels.values, panels.widths
    deterministic_error, deviations = panels.samples[..., 1], panels.samples[..., 2:]
    max_values = values.max(-1)
    weights = xp.exp(values - max_values[..., None]) * _WEIGHTS()
    log_masses = max_values + xp.log(weights.sum(-1) * widths[:, None])
    log_totals = xp.maximum(logsumexp(log_masses, 0), LOG_ZERO / 4)
    masses = xp.exp(log_masses - log_totals)
    is_zero = values < LOG_ZERO / 2
    ratio = xp.where(is_zero.any(1), LOG_ZERO, values[:, POSTERIOR] - values[:, PRIOR])
    log_evidence = log_totals[POSTERIOR] - log_totals[PRIOR]
    log_values = xp.concatenate([values - log_totals[:, None], (ratio - log_evidence)[:, None]], 1)

    # The error common to all slices of a replicate cancels when the density is normalised.
    node_masses = weights * (masses / weights.sum(-1))[..., None]
    common_deviations = xp.einsum("pkn,pknr->kr", node_masses, deviations)
    monte_carlo_error = compute_monte_carlo_error(deviations - common_deviations[:, None])
    node_error = (2 * get_epsilon() * abs(values) + monte_carlo_error).max((1, 2))

    maxima = log_values.max(-1)
    # Clipping keeps the error at a discontinuity finite, and far above any tolerance.
    coefficients = abs(
        xp.maximum(log_values - maxima[..., None], 1e-4 * LOG_ZERO) @ poly.TO_CHEBYSHEV()
    )
    interpolation_error = xp.maximum(
        coefficients @ poly.ERROR_WEIGHTS(), _estimate_kink_error(coefficients, node_error)
    )
    differences = log_values[..., 1:] - log_values[..., :-1]
    is_monotone = (differences.min(-1) >= 0) | (differences.max(-1) <= 0)
    overshoot = interpolation_error + coefficients[..., 2] / _OVERSHOOT_DIVISOR
    upper_bound = xp.where(is_monotone, maxima, maxima + overshoot)
    # A cell's integral is exact to first order in the curvature of its log density.
    slope = is_monotone[:, :2] * coefficients[:, :2, 1] / poly.CELLS
    cell_error = (8 * coefficients[:, :2, 2] / poly.CELLS**2 / (6 + slope)) ** 2 / 4

    depths, log_ratios = xp.maximum(-maxima, 0), log_values[:, RATIO]
    ratio_depth = xp.maximum(depths[:, RATIO], xp.minimum(log_ratios.min(-1), depths[:, POSTERIOR]))
    tolerance_scale = get_tolerance_scale(xp.stack([depths[:, :2].min(1), ratio_depth], 1))
    # If one end node dominates a panel, its mass and the normalising constants are unreliable.
    is_steep = xp.maximum(weights[..., 0], weights[..., -1]) > _MAX_END_WEIGHT * weights.sum(-1)
    scaled_interpolation_error = replace_nan_errors(
        (interpolation_error[:, ::2] + cell_error) / tolerance_scale + is_steep * masses
    )

    quadrature_error = replace_nan_errors(
        xp.where(is_zero, 0.0, monte_carlo_error + deterministic_error)
        + (node_masses * deterministic_error).sum((0, 2))[:, None]
    )
    node_depths = xp.maximum(xp.minimum(abs(log_ratios), -log_values[:, POSTERIOR]), -log_ratios)
    ratio_errors = (quadrature_error / get_tolerance_scale(node_depths)[:, None]).max(-1)
    prior_error = quadrature_error[:, PRIOR].max(-1) / get_tolerance_scale(depths[:, PRIOR])
    scaled_error = xp.maximum(
        ratio_errors, xp.where(np.arange(2) == PRIOR, prior_error[:, None], 0)
    )
    is_smooth = interpolation_error[:, ::2] < _MAX_SMOOTH_ERROR * tolerance_scale
    raw_values = xp.stack([values[:, PRIOR], ratio], 1)
    return PanelErrors(
        log_values,
        raw_values,
        masses,
        upper_bound,
        scaled_interpolation_error,
        is_smooth,
        scaled_error,
        compute_monte_carlo_error(common_deviations),
        log_evidence,
    )


def _estimate_kink_error(coefficients: Array, node_error: Array) -> Array:
    """Return the interpolation error [panel, curve] of a curve whose coefficients decay slowly.

    At a nondifferentiable point the last two Chebyshev coefficients can understate the error 36
    times. Noise decays slowly too, so `node_error` [panel] is discounted.
    """
    xp = get_namespace()
    earlier = coefficients[..., -4:-2].sum(-1)
    last = xp.maximum(coefficients[..., -2:].sum(-1) - node_error[:, None], 0)
    slowness = xp.minimum(last / (_KINK_DECAY * earlier + 1e-30), 1)
    return _KINK_ERROR_FACTOR * (earlier + last) * slowness**2


def _estimate_tails(panels: Panels) -> Tails:
    xp, widths = get_namespace(), panels.widths
    end_indices = ((widths > 0).sum() - 1) * np.arange(2)
    width = widths[end_indices][:, None]
    values = panels.errors.log_values[end_indices[:, None], :, _TAIL_NODE_INDICES()]
    inner, middle, outer = values.swapaxes(0, 1)
    slope = (outer - middle) / (width * (1 - poly.NODES()[6]))
    curvature = (slope - (middle - inner) / (width * (poly.NODES()[6] - 0.5))) / (width / 4)
    slope_error = panels.errors.quadrature_error[end_indices].sum(1) / xp.maximum(width[:, 0], 1)
    return Tails(outer, slope, curvature, slope_error)


def get_min_log_density(panels: Panels, cuts: Array) -> float:
    """Return the minimum log prior or log posterior at t = `cuts`, ignoring zero densities."""
    t, log_values = panels.nodes.ravel(), panels.errors.log_values
    log_densities = np.array([np.interp(cuts, t, log_values[:, i].ravel()) for i in (0, 1)])
    return log_densities.min(initial=0, where=log_densities > -1e15)


def compute_segment_maxima(panels: Panels, cuts: Array) -> Array:
    """Return, for each panel, the lowest maximum of a log density on a segment that it overlaps.

    The segments lie before, between and after the sorted values t = `cuts`. Zero densities are
    ignored. The mass of a segment depends only on the panels that are near its maximum.
    """
    t, log_values = panels.nodes.ravel(), panels.errors.log_values
    maxima = np.full((2, len(cuts) + 1), -np.inf)
    for density_index, row in enumerate(maxima):
        values = log_values[:, density_index].ravel()
        at_cuts = np.interp(cuts, t, values)
        np.maximum.at(row, np.searchsorted(cuts, t), values)
        row[:] = np.maximum.reduce([row, np.r_[at_cuts, -np.inf], np.r_[-np.inf, at_cuts]])
    lowest = maxima.min(0, initial=0, where=maxima > -1e15)
    bounds = np.r_[-np.inf, panels.bounds[1:, 0], np.inf][:, None]
    overlaps = (bounds[:-1] <= np.r_[cuts, np.inf]) & (bounds[1:] >= np.r_[-np.inf, cuts])
    return np.where(overlaps, lowest, np.inf).min(1)


def subdivide_panels(
    panels: Panels, should_split: Array, should_extend: Array, limits: Array
) -> Panels:
    """Trisect panels, add two at each extended end, and clip all of them to `limits`.

    `should_split` has shape [panel], and `should_extend` has shape [left or right].
    """
    xp, bounds, widths = get_namespace(), panels.bounds, panels.widths
    is_active = widths > 0
    # A discontinuity is bracketed by the two adjacent nodes.
    is_zero = (panels.values < LOG_ZERO / 2).any(1)
    is_discontinuous = is_zero[:, 1:] != is_zero[:, :-1]
    bracket = xp.asarray(NODES())[is_discontinuous.argmax(1)[:, None] + np.arange(2)]
    bracket = clip(bracket, np.array([0.002, 0.003]), np.array([0.997, 0.998]))
    inner_edges = bounds[:, :1] + widths[:, None] * xp.where(
        is_discontinuous.any(1)[:, None], bracket, np.array([1, 2]) / 3
    )
    ends = xp.stack([bounds[0, 0], bounds[-1, 1]])
    step = xp.maximum(xp.stack([widths[0], widths[is_active.sum() - 1]]), _MIN_GROWTH * abs(ends))
    extensions = xp.minimum(3 * step, abs(limits - ends)) * OUTWARD()
    left, right = ends[:, None] + extensions[:, None] * np.array([[1, 0.4], [0.4, 1]])
    # All candidate panels [candidate, 2] in order: two, then three for each panel, then two.
    starts, (first, second) = bounds[:, 0], inner_edges.T
    thirds = [starts, first, first, second, xp.where(should_split, second, starts), bounds[:, 1]]
    candidates = xp.concatenate(
        [left, left[1:], ends[:1], xp.stack(thirds, 1).ravel(), ends[1:], right[:1], right]
    ).reshape(-1, 2)
    extends = should_extend.repeat(2)
    is_used = xp.stack([should_split, should_split, is_active], 1).ravel()
    is_used = xp.concatenate([extends[:2], is_used, extends[2:]])
    is_new = xp.concatenate([np.ones(2, bool), should_split.repeat(3), np.ones(2, bool)])
    clipped = clip(candidates, limits[0], limits[1])
    is_new |= (clipped != candidates).any(1)
    is_used &= clipped[:, 1] > clipped[:, 0]
    rows, is_kept = find_indices(is_used, len(widths))
    bounds = clipped[rows]
    last_edge = bounds[:, 1].max(where=is_kept, initial=-np.inf)
    bounds = xp.where(is_kept[:, None], bounds, last_edge)
    parents = clip((np.arange(len(is_used)) - 2) // 3, 0, is_active.sum() - 1)
    samples, levels, stale = take_rows((panels.samples, panels.levels, panels.stale), parents[rows])
    stale = (stale | is_new[rows][:, None]) & is_kept[:, None]
    return Panels(bounds, samples, levels, stale, limits)


def trim_limits_for_rounding(panels: Panels) -> Array:
    """Return limits of t that exclude tails where the log prior's rounding dominates the ratio."""
    xp, log_values = get_namespace(), panels.errors.log_values
    rounding_error = -log_values[:, PRIOR] * get_epsilon() ** _ROUNDING_EXPONENT
    is_inaccurate = rounding_error > _ROUNDING_MARGIN + abs(log_values[:, RATIO])
    is_inaccurate &= log_values[:, POSTERIOR] < -_MIN_TRIMMED_DEPTH
    is_inaccurate &= log_values[:, PRIOR] > LOG_ZERO / 2
    if not may_hold(is_inaccurate.any()):
        return panels.limits
    t, is_active = OUTWARD()[:, None, None] * panels.nodes, (panels.widths > 0)[:, None]
    is_accurate = is_active & ~is_inaccurate & (log_values[:, RATIO] > LOG_ZERO / 4)
    accurate_extent = t.max((1, 2), where=is_accurate, initial=-np.inf)
    should_trim = t.max((1, 2), where=is_active & is_inaccurate, initial=-np.inf) > accurate_extent
    return xp.where(should_trim, OUTWARD() * accurate_extent, panels.limits)
