"""The belief about a continuous ψ, from a smooth fit of the ratio to its draws."""

import numpy as np

from rbjax.belief.axis import AxisTransform
from rbjax.belief.density_table import (
    POSTERIOR,
    PRIOR,
    DensityTable,
    build_density_table,
    evaluate_quadratics,
)
from rbjax.draws.density_ratio import DensityRatioFit, fit_density_ratio
from rbjax.draws.empirical import WeightedEcdf
from rbjax.draws.fitted_belief import FittedBelief
from rbjax.draws.poisson import LogDensity
from rbjax.draws.readers.distributions import Distribution
from rbjax.errors import AccuracyError
from rbjax.model.inputs import check_input
from rbjax.model.support import Range
from rbjax.numerics import chebyshev as poly
from rbjax.numerics.backend import Array
from rbjax.numerics.logspace import logsumexp
from rbjax.status import Status

_TAIL_EDGE_OFFSETS = np.cumsum(np.minimum(0.2 * 1.7 ** np.arange(36), 4.0))
_CENTRAL_LEVELS = np.linspace(0.025, 0.975, 39)
_MIN_LOG_DENSITY = -1e12
_MIN_INTERIOR_FRACTION = 0.95  # of the draws
_NORMALIZATION_TOLERANCE = 0.02  # of a prior distribution's total mass
# Interpolation errors of a panel's log density: to count as smooth, and to need no split.
_SMOOTH_TOLERANCE = 0.02
_REFINEMENT_TOLERANCE = 3e-3
_MAX_REFINEMENT_COUNT = 12
_MAX_PANEL_COUNT = 400
_MIN_LOG_PANEL_MASS = -40
# The prior mass between the draws and a bound, over that beyond the posterior's quartile.
_MAX_LIMIT_MASS_FRACTION = 0.15
_FIT_FAILURE_MESSAGE = (
    "No smooth ratio fits the draws of {}. Check that they suit the prior, or draw more."
)


def build_fitted_belief(
    posterior: WeightedEcdf,
    prior: WeightedEcdf | Distribution,
    support: Range,
    name: str,
    method: str,
) -> FittedBelief:
    posterior_ecdf = _unconstrain_ecdf(posterior, support, name)
    prior_fit = None
    prior_range: Array = np.array([-np.inf, np.inf])
    try:
        if isinstance(prior, Distribution):
            log_prior = _wrap_prior_distribution(prior)
        else:
            prior_ecdf = _unconstrain_ecdf(prior, support, name)
            prior_fit = fit_density_ratio(prior_ecdf, support, _get_uniform_log_density(support))
            prior_range = prior_ecdf.get_reliable_range()
            log_prior = _wrap_prior_fit(prior_fit, support)
        ratio_fit = fit_density_ratio(posterior_ecdf, support, log_prior)
    except np.linalg.LinAlgError:
        raise AccuracyError(_FIT_FAILURE_MESSAGE.format(name)) from None
    axis, table = ratio_fit.axis, _tabulate_curves(ratio_fit, prior_fit, log_prior, name)

    y = np.sort(np.append(ratio_fit.bins.y, prior_fit.bins.y if prior_fit else []))
    # The fit has mass 1 on its bins, so any other total is error between the midpoints.
    normalization_error = abs(table.totals[POSTERIOR] - table.totals[PRIOR])
    prior_errors = prior_fit.get_error(y) if prior_fit else 0 * y
    errors = np.stack([prior_errors, ratio_fit.get_error(y) + normalization_error])
    grid = axis.y_to_t(y)
    reliable_ranges = axis.y_to_t(np.stack([prior_range, posterior_ecdf.get_reliable_range()]))
    ratio_errors = np.hypot(*errors)
    central = axis.y_to_t(posterior_ecdf.get_quantile(_CENTRAL_LEVELS))
    is_covered = (central >= reliable_ranges[PRIOR, 0]) & (central <= reliable_ranges[PRIOR, 1])
    return FittedBelief(
        error=np.where(is_covered, np.interp(central, grid, ratio_errors), np.inf).max(),
        status=Status.OK,
        method=method,
        name=name,
        double=True,
        table=table,
        source=None,  # type: ignore[arg-type]
        posterior_draws=posterior,
        prior_draws=prior if isinstance(prior, WeightedEcdf) else None,
        grid=grid,
        errors=errors,
        reliable_ranges=reliable_ranges,
        limit_errors=_estimate_limit_errors(
            table, ratio_fit, posterior_ecdf, reliable_ranges, ratio_errors, grid
        ),
    )


def _unconstrain_ecdf(ecdf: WeightedEcdf, support: Range, name: str) -> WeightedEcdf:
    """Map draws to y. Those that were rounded onto a bound move to the nearest interior draw."""
    y = support.unconstrain(ecdf.values)
    interior = y[np.isfinite(y)]
    message = f"Over 5% of the draws of {name} lie on its bounds."
    check_input(len(interior) > _MIN_INTERIOR_FRACTION * len(y), message)
    return WeightedEcdf(
        np.clip(y, interior[0], interior[-1]), ecdf.cumulative_weights, ecdf.cumulative_variances
    )


def _get_uniform_log_density(support: Range) -> LogDensity:
    return np.zeros_like if support.unbounded else support.log_slope


def _wrap_prior_distribution(prior: Distribution) -> LogDensity:
    support, log_uniform = prior.support, _get_uniform_log_density(prior.support)
    y_limits = AxisTransform(support, *np.array([0.0, 1.0])).limits()
    y_limits = np.array([-np.inf, np.inf]) if support.unbounded else y_limits

    def log_density(y: Array) -> Array:
        # Within rounding of a bound, extrapolate the density as a power of the distance.
        extremes = np.clip(np.array([y.min(), y.max()]), *y_limits)
        clipped = np.concatenate([np.clip(y, *y_limits), extremes, extremes + np.array([1, -1])])
        log_densities = np.fmax(
            prior.log_density(support.constrain(clipped)) + log_uniform(clipped), _MIN_LOG_DENSITY
        )
        slopes = log_densities[-4:-2] - log_densities[-2:]
        return log_densities[:-4] + slopes[1 * (y > y_limits[1])] * abs(y - clipped[:-4])

    return log_density


def _wrap_prior_fit(prior: DensityRatioFit, support: Range) -> LogDensity:
    log_uniform = _get_uniform_log_density(support)

    def log_density(y: Array) -> Array:
        base = log_uniform(y)
        return base + prior.extrapolate_log_ratio(y, base, is_prior=True)

    return log_density


def _tabulate_curves(
    ratio: DensityRatioFit, prior: DensityRatioFit | None, log_prior: LogDensity, name: str
) -> DensityTable:
    axis, edges = ratio.axis, ratio.bins.edges
    lowest, highest = axis.limits()
    tail_edges = edges[0] - _TAIL_EDGE_OFFSETS, edges[-1] + _TAIL_EDGE_OFFSETS
    edge_groups = [edges[:-4:10], edges[-1:], ratio.span, *tail_edges]
    if prior is not None:
        prior_edges = prior.bins.edges
        edge_groups.append(
            axis.y_to_t(prior.axis.y(np.append(prior_edges[:-4:20], prior_edges[-1])))
        )
    panel_edges = np.unique(
        np.clip(np.concatenate(edge_groups), min(lowest, edges[0]), max(highest, edges[-1]))
    )
    t, log_densities, interpolation_error = _refine_panels(
        panel_edges, lambda t: log_prior(axis.y(t)) + axis.log_dy(t), edges
    )
    ratios = ratio.extrapolate_log_ratio(
        axis.y(t.ravel()), (log_densities - axis.log_dy(t)).ravel(), is_prior=False
    )
    values = np.stack([log_densities, np.maximum(ratios.reshape(t.shape), _MIN_LOG_DENSITY)], 1)
    ratio_error = _estimate_interpolation_error(values[:, 1])
    is_smooth = np.stack([interpolation_error, ratio_error], 1) < _SMOOTH_TOLERANCE
    slopes = np.stack([
        (values[0, :, 0] - values[0, :, 2]) / (t[0, 2] - t[0, 0]),
        (values[-1, :, -1] - values[-1, :, -3]) / (t[-1, -1] - t[-1, -3]),
    ])  # fmt: skip
    slopes = np.minimum(slopes, [-1e-3, 0])
    zeros = np.zeros(len(t))
    table = build_density_table(
        axis, t[:, [0, -1]], values, is_smooth, slopes, zeros, zeros == 0, np.zeros(2)
    )
    if prior is None:
        total = np.exp(table.totals[PRIOR])
        check_input(
            abs(total - 1) < _NORMALIZATION_TOLERANCE,
            f"The prior of {name} integrates to {total:.3g}, not one. Give a proper distribution.",
        )
    if not np.isfinite(table.totals).all():
        raise AccuracyError(_FIT_FAILURE_MESSAGE.format(name))
    return table


def _estimate_interpolation_error(values: Array) -> Array:
    return abs((values - values[:, :1]) @ poly.TO_CHEBYSHEV()) @ poly.ERROR_WEIGHTS()


def _refine_panels(
    panel_edges: np.ndarray, log_prior: LogDensity, bin_edges: np.ndarray
) -> tuple[Array, Array, Array]:
    """Split panels until they resolve the prior.

    Returns the nodes [panel, node], the log prior at them, and the interpolation errors [panel].
    """
    for attempt in range(_MAX_REFINEMENT_COUNT):
        widths = np.diff(panel_edges)
        t = panel_edges[:-1, None] + widths[:, None] * poly.NODES()
        log_densities = log_prior(t.ravel()).reshape(t.shape)
        masses = log_densities.max(1) + np.log(widths)
        masses -= logsumexp(masses)
        overlaps_bins = (panel_edges[1:] > bin_edges[0]) & (panel_edges[:-1] < bin_edges[-1])
        required = np.flatnonzero(overlaps_bins | (masses > _MIN_LOG_PANEL_MASS))
        kept = slice(max(required[0] - 1, 0), required[-1] + 2)
        t, log_densities = t[kept], log_densities[kept]
        interpolation_error = _estimate_interpolation_error(log_densities)
        weights = np.where(overlaps_bins, 1, np.exp(masses + 3))[kept]
        needs_split = np.minimum(interpolation_error, 1) * weights > _REFINEMENT_TOLERANCE
        if (
            not needs_split.any()
            or attempt == _MAX_REFINEMENT_COUNT - 1
            or len(t) > _MAX_PANEL_COUNT
        ):
            break
        quarters = t[needs_split, :1] + widths[kept][needs_split, None] * np.array(
            [0.25, 0.5, 0.75]
        )
        panel_edges = np.unique(np.concatenate([t[:, 0], t[-1:, -1], quarters.ravel()]))
    return t, log_densities, interpolation_error


def _estimate_limit_errors(
    table: DensityTable,
    ratio: DensityRatioFit,
    ecdf: WeightedEcdf,
    reliable_ranges: Array,
    errors: np.ndarray,
    grid: Array,
) -> np.ndarray:
    """Return [bound]: the error of the log ratio's limit, or inf if the draws are too far.

    They are close enough if the prior has little mass between them and the bound.
    """
    has_limit = ratio.basis.bounded & ~ratio.singular
    if not has_limit.any():
        return np.full(2, np.inf)
    outer_cuts = np.array([reliable_ranges[:, 0].max(), reliable_ranges[:, 1].min()])
    quartiles = table.axis.y_to_t(ecdf.get_quantile(np.array([0.25, 0.75])))
    log_tail_masses = []
    for cuts in (outer_cuts, quartiles):
        has_limit &= cuts[0] < cuts[1]
        log_tail_masses.append(table.log_masses(table.locate(np.sort(cuts)))[[0, 2], PRIOR])
    limit_values = evaluate_quadratics(table.ratio, table.locate(table.edges[[1, -2]]))
    change = abs(limit_values - evaluate_quadratics(table.ratio, table.locate(outer_cuts)))
    is_close = has_limit & (
        log_tail_masses[0] - log_tail_masses[1] < np.log(_MAX_LIMIT_MASS_FRACTION)
    )
    return np.where(is_close, np.interp(outer_cuts, grid, errors) + change, np.inf)
