"""The panels from which refinement starts: narrow at the posterior's modes, and wider outward."""

import numpy as np

from rbjax.belief.continuous import LOG_DENSITY_CUTOFF
from rbjax.marginals.scalar_slices import LocationScale
from rbjax.numerics.backend import Array, clip, get_namespace, is_double, is_tracing
from rbjax.tabulation.panels import OUTWARD, POSTERIOR, PRIOR
from rbjax.tabulation.refinement import TRACED_PANEL_COUNT, Tabulation

# Edges on a scale that is logarithmic beyond three standard deviations: sparse, or dense.
_INITIAL_EDGES = np.r_[0, 1.05, 2:45:0.9], np.r_[0:2:0.4, 2:45:0.65]
_TRACED_EDGES = np.arange(1, 5) / 4  # as fractions of each end on that scale
_NARROW_SCALE_RATIO = 3.0  # the ratio of scales at which a mode needs panels of its own
_NARROW_EDGE_OFFSETS = np.array([-8, -3, 3, 8])  # their edges, in its standard deviations
# The following constants are empirical.
_BULK_WIDTHS, _EXTENT_WIDTHS = 10, 9.5  # around the modes of the posterior, and of both densities
_MIN_LIMIT = 10  # of |t|, in posterior scales
_FLOAT32_MARGIN = 9  # in t, beyond the initial range
_MAX_TAIL_EXTENT = 11  # of a heavy tail beyond the initial range, on the scale of `_INITIAL_EDGES`
_BULK_EXPANSION = 2.5  # of the range that is integrated immediately, where that is cheap
_MAX_CHEAP_COST = 30_000  # operations for a slice, below which a panel costs less than an iteration
# The same for a deterministic rule: for dense edges if the prior is exact, and for the expansion.
_MAX_LINE_COSTS = 100_000, 300_000
_NEGLIGIBLE_PRIOR_DEPTH = LOG_DENSITY_CUTOFF + 10
_PRIOR_SCAN_RATIO = 1.15  # of successive offsets, which are in posterior scales
_PRIOR_SCAN_OFFSETS = _PRIOR_SCAN_RATIO ** np.arange(99)


def tabulate_densities(
    tabulation: Tabulation, prior: LocationScale, posterior: LocationScale, limits: Array
) -> Tabulation:
    """Return `tabulation` with refined panels, between the lower and upper `limits` of t."""
    xp, axis, unit = get_namespace(), tabulation.axis, tabulation.unit
    modes = LocationScale(*(xp.concatenate(pair) for pair in zip(posterior, prior, strict=True)))
    scale = xp.where(axis.range.unbounded, axis.width, 3 * unit)
    ends = xp.maximum(OUTWARD() * xp.arcsinh((modes.span(_EXTENT_WIDTHS) - axis.centre) / scale), 2)
    limits = xp.maximum(OUTWARD() * limits, _MIN_LIMIT * unit)
    if not is_double():
        # Much further out, the Hessian along a scale parameter that grows with ψ overflows.
        limits = xp.where(axis.range.unbounded, xp.minimum(limits, ends + _FLOAT32_MARGIN), limits)
    limits = OUTWARD() * limits
    first_rule = tabulation.options.rule_sequences[POSTERIOR][tabulation.has_coarse_rule]
    has_exact_prior = tabulation.options.rule_sequences[PRIOR][0].kind == "exact"
    cost = tabulation.posterior.cost * first_rule.size
    max_dense_cost, max_expansion_cost = _MAX_LINE_COSTS if not first_rule.random else (0, 0)
    is_dense = cost < max(_MAX_CHEAP_COST, max_dense_cost * has_exact_prior)
    expansion = _BULK_EXPANSION if cost < max(_MAX_CHEAP_COST, max_expansion_cost) else 1

    def map_to_axis(s: Array) -> Array:
        return clip(axis.y_to_t(axis.centre + scale * xp.sinh(s)), *limits)

    if is_tracing():
        edges = map_to_axis(xp.append((OUTWARD() * ends)[:, None] * _TRACED_EDGES.view(), 0.0))
        breaks = modes.centres[1 : 1 + TRACED_PANEL_COUNT - 2 * len(_TRACED_EDGES)]
    else:
        s = _INITIAL_EDGES[is_dense]
        t, inner_count = map_to_axis(OUTWARD()[:, None] * s), (s < ends[:, None]).sum(1)[:, None]
        edges = t[np.arange(len(s)) <= inner_count + 1]
        if has_exact_prior:
            edges = _cover_prior_tails(
                tabulation, t, inner_count, s < ends[:, None] + _MAX_TAIL_EXTENT
            )
        breaks = _find_mode_edges(modes)
    breaks = clip(xp.nan_to_num(axis.y_to_t(breaks)), *limits)
    bulk = (posterior.span(_BULK_WIDTHS) - axis.centre) * expansion
    edges = xp.sort(xp.concatenate([edges, breaks]))
    return tabulation.initialize(edges, axis.y_to_t(axis.centre + bulk), limits)


def exclude_negligible_prior(
    tabulation: Tabulation, posterior: LocationScale, limits: Array
) -> Array:
    """Narrow the `limits` of t to where the prior, or the posterior's bulk, is not negligible."""
    axis, xp = tabulation.axis, get_namespace()
    t = clip(OUTWARD()[:, None] * tabulation.unit * _PRIOR_SCAN_OFFSETS.view(), *limits)
    log_prior = tabulation.sample_density(PRIOR, 0, t)[..., 0]
    is_kept = log_prior > log_prior.max() - _NEGLIGIBLE_PRIOR_DEPTH
    extents = xp.where(is_kept, abs(t), 0.0).max(1) * _PRIOR_SCAN_RATIO
    extents = xp.maximum(extents, abs(axis.y_to_t(posterior.span(_BULK_WIDTHS))))
    return clip(OUTWARD() * extents, *limits)


def _cover_prior_tails(
    tabulation: Tabulation, t: Array, inner_count: Array, is_allowed: Array
) -> Array:
    """Select edges from `t` [left or right, edge]: `inner_count`, then a third of a heavy tail."""
    log_prior, indices = tabulation.sample_density(PRIOR, 0, t)[..., 0], np.arange(t.shape[1])
    is_significant = is_allowed & (log_prior > log_prior.max() - LOG_DENSITY_CUTOFF - 3)
    outer_count = np.maximum((is_significant * (indices + 1)).max(1, keepdims=True), inner_count)
    is_kept = (indices <= inner_count + 2) | ((outer_count - indices) % 3 == 0)
    return t[is_kept & (indices <= outer_count)]


def _find_mode_edges(modes: LocationScale) -> Array:
    """Return the values of y, other than the first centre, at which panels should meet."""
    centres, widths = modes
    gaps = abs(centres[:, None] - centres)
    is_similar = (gaps < widths) & (widths < _NARROW_SCALE_RATIO * widths[:, None])
    is_kept = ~np.tril(is_similar, -1).any(1)
    # Refinement alone would use dozens of panels to locate each narrow mode.
    is_narrow = is_kept & (_NARROW_SCALE_RATIO * _NARROW_EDGE_OFFSETS[-1] * widths < gaps[0])
    edges = centres[is_narrow, None] + widths[is_narrow, None] * _NARROW_EDGE_OFFSETS
    return np.append(centres[is_kept][1:], edges)
