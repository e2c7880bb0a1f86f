"""Density ratio estimation by penalised Poisson regression on binned draws (Lindsey's method).

The count in bin i has the mean n exp(log_exposure[i] + f(y[i])), where f is the log ratio to a
reference density. The likelihood is linearised at a pilot fit. That gives a fit for each family of
terms and each spline penalty, and these are averaged by their marginal likelihoods.
"""

from typing import NamedTuple

import numpy as np
import scipy

from rbjax.belief.axis import AxisTransform
from rbjax.draws.basis import (
    ParametricBasis,
    TermFamilies,
    build_families,
    build_spline_basis,
    select_knots,
    thin_points,
)
from rbjax.draws.diagnostics import find_gaps
from rbjax.draws.empirical import STANDARD_ERROR_FACTOR, WeightedEcdf
from rbjax.draws.poisson import (
    MAX_LOG_MEAN,
    Bins,
    LogDensity,
    bin_draws,
    fit_poisson,
    measure_lack_of_fit,
)
from rbjax.model.support import Range
from rbjax.numerics.backend import Array

_BINS_PER_KNOT = 8
_PENALTIES = np.concatenate([[1e12], 10.0 ** np.arange(3.5, -3.8, -0.65)])
_PILOT_PENALTY = 0.003  # of the spline in the pilot fit
_MAX_ERROR_PENALTY = 3.0  # of the spline in the fit that gives the errors
_SPLINE_COST = 6.0  # in deviance
_MAX_REFINEMENT_COUNT = 5
_GAP_ERROR = 10.0  # between modes; above `MAX_LOG_ERROR`, so never settled
_AVERAGED_FIT_COUNT = 24
# Thresholds of the lack-of-fit test, in standard errors: to add knots, and to increase the error.
_REFINEMENT_Z = 3.1
_ERROR_Z = 3.3
_KNOT_COUNT_FACTOR = 2.8  # times the fifth root of the effective sample size
_MAX_INITIAL_KNOT_COUNT = 40
_MAX_KNOT_COUNT = 60
_MIN_DRAWS_PER_KNOT = 12
_PARAMETRIC_PENALTY = 1e-6  # only keeps collinear terms solvable
_KNOT_DENSITY_STEP = 1.5  # the relative increase near a lack of fit
_MAX_PRIOR_DECAY = 40  # of a prior's log density, when t doubles beyond the draws


class DensityRatioFit(NamedTuple):
    axis: AxisTransform
    basis: ParametricBasis
    singular: np.ndarray  # whether it is infinite at each bound
    coefficients: np.ndarray  # of 1 and the terms
    spline: "scipy.interpolate.BSpline"
    bins: Bins
    errors: np.ndarray  # [bin]
    span: Array  # of the draws, in t
    decay_rates: np.ndarray  # the minimum rate, in t, at which the density decays beyond the bins
    edge_log_densities: np.ndarray  # at the two outer bin edges
    span_log_densities: np.ndarray  # at the two extreme draws

    def evaluate_log_ratio(self, y: Array) -> np.ndarray:
        terms = self.basis.evaluate_terms(y)
        parametric = self.coefficients @ [1 + 0 * y, *terms.values()]
        return parametric + self.spline(terms["s"])

    def extrapolate_log_ratio(self, y: Array, log_reference: Array, is_prior: bool) -> np.ndarray:
        """Return the log ratio at increasing `y`, with the density decaying beyond the draws.

        There a posterior's ratio also cannot increase, and a prior's decay rate is limited, since
        posterior draws may lie there. `log_reference` is the reference log density at `y`.
        """
        t, ratio = self.axis.y_to_t(y), self.evaluate_log_ratio(y)
        log_reference_in_t = log_reference + self.axis.log_dy(t)
        for side, outward in enumerate((slice(None, None, -1), slice(None))):
            sign, edge = 2 * side - 1, self.bins.edges[-side]
            distance = (sign * (t - edge))[outward]
            last, start = np.searchsorted(distance, [sign * (self.span[side] - edge), 0])
            tail, tail_reference = ratio[outward][last:], log_reference_in_t[outward][last:]
            decrease = self.decay_rates[side] * np.maximum(distance[last:], 0)
            cap = np.where(decrease > 0, self.edge_log_densities[side], np.inf)
            uncapped = tail + tail_reference + decrease
            capped = np.minimum.accumulate(np.fmin(uncapped, cap))
            tail[:] = np.where(capped == uncapped, tail, capped - decrease - tail_reference)
            if is_prior:
                span_distance = distance[last:] - sign * (self.span[side] - edge)
                max_decay_rate = max(
                    _MAX_PRIOR_DECAY / abs(self.span[side]), self.decay_rates[side]
                )
                floor = self.span_log_densities[side] - 1 - max_decay_rate * span_distance
                tail[:] = np.fmax(tail, floor - tail_reference)
            else:
                tail = ratio[outward][max(start - 1, 0) :]
                tail[:] = np.fmin.accumulate(tail)
        return ratio

    def get_error(self, y: Array) -> np.ndarray:
        return np.interp(y, self.bins.y, self.errors)


def fit_density_ratio(
    ecdf: WeightedEcdf, support: Range, log_reference: LogDensity
) -> DensityRatioFit:
    """Fit the log ratio for draws of y, adding knots wherever the lack of fit is significant."""
    basis = ParametricBasis.from_ecdf(support, ecdf)
    axis = AxisTransform(support, basis.median, 2 * basis.scale)
    t = axis.y_to_t(ecdf.values)
    points = thin_points(ecdf.values)
    s, knot_density = basis.evaluate_terms(points)["s"], np.ones(len(points) - 1)
    knot_count = int(
        min(_KNOT_COUNT_FACTOR * ecdf.effective_sample_size**0.2, _MAX_INITIAL_KNOT_COUNT)
    )
    max_knot_count = min(ecdf.effective_sample_size / _MIN_DRAWS_PER_KNOT, _MAX_KNOT_COUNT)
    for _ in range(_MAX_REFINEMENT_COUNT):
        edges = select_knots(thin_points(t), knot_count * _BINS_PER_KNOT, knot_density)
        bins = bin_draws(axis, t, ecdf, edges, log_reference)
        spline = build_spline_basis(select_knots(s, knot_count, knot_density))
        terms = basis.evaluate_terms(bins.y)
        splines = spline(terms["s"])
        parametric = [terms[name] for name in terms if name.startswith(("s", "log"))]
        design = np.column_stack([1 + 0 * bins.y, *parametric, splines])
        penalties = np.where(
            np.arange(design.shape[1]) > len(parametric), _PILOT_PENALTY, _PARAMETRIC_PENALTY
        )
        pilot = design @ fit_poisson(design, penalties, bins)
        has_lack_of_fit = measure_lack_of_fit(bins, pilot, _REFINEMENT_Z) > 0
        if not has_lack_of_fit.any() or splines.shape[1] > max_knot_count:
            break
        needs_knots = scipy.ndimage.maximum_filter1d(
            has_lack_of_fit * (bins.weights > 0), _BINS_PER_KNOT + 1
        )
        increases = np.interp((points[1:] + points[:-1]) / 2, bins.y, 1.0 * needs_knots)
        knot_density = knot_density * (1 + _KNOT_DENSITY_STEP * increases)

    problem = _LinearizedProblem.from_pilot(
        pilot, bins, np.column_stack([*terms.values()]), splines
    )
    families = build_families(tuple(terms), basis.bounded)
    intercept, beta, spline_beta, family, penalty = _average_fits(problem, bins, families)
    fitted = intercept + problem.term_columns @ beta + problem.splines @ spline_beta
    term_indices = families.terms[family, families.is_active[family]]
    errors = _estimate_errors(problem, fitted, term_indices, penalty)
    errors += measure_lack_of_fit(bins, fitted, _ERROR_Z)
    start, end = find_gaps(t, ecdf.effective_sample_size)
    is_in_gap = ((bins.edges[1:, None] > start) & (bins.edges[:-1, None] < end)).any(1)
    errors = np.where(is_in_gap, np.maximum(errors, _GAP_ERROR), errors)

    beta = beta / problem.scales
    coefficients = np.append(intercept - beta @ problem.centres, beta)
    coefficients[:3] -= problem.overlap @ spline_beta
    spline = scipy.interpolate.BSpline.construct_fast(spline.t, spline.c @ spline_beta, 3)
    density, span = fitted + bins.log_exposure - np.log(np.diff(bins.edges)), t[[0, -1]]
    edge_log_densities = density[[0, -1]]
    span_log_densities = np.interp(ecdf.values[[0, -1]], bins.y, density)
    decay_rates = np.maximum(
        1 / abs(bins.edges[[0, -1]]), 0.5 * ecdf.effective_sample_size * np.exp(edge_log_densities)
    )
    singular = families.singular[family]
    tails = span, decay_rates, edge_log_densities, span_log_densities
    return DensityRatioFit(axis, basis, singular, coefficients, spline, bins, errors, *tails)


class _LinearizedProblem(NamedTuple):
    """The weighted least-squares problem of one IRLS step, with centred columns."""

    means: np.ndarray  # the IRLS weights
    response: np.ndarray
    term_columns: np.ndarray  # [bin, term], standardised
    splines: np.ndarray  # [bin, spline], orthogonal to the quadratics in s
    centres: np.ndarray
    scales: np.ndarray
    overlap: np.ndarray  # [1 or s or s², spline]

    @classmethod
    def from_pilot(
        cls, pilot: np.ndarray, bins: Bins, term_columns: np.ndarray, splines: np.ndarray
    ) -> "_LinearizedProblem":
        means = np.maximum(np.exp(pilot + bins.log_exposure) * bins.count_scale, 1e-12)
        response = pilot + np.minimum(bins.weights * bins.count_scale / means - 1, 1e3)
        quadratic_columns = np.column_stack([1 + 0 * pilot, term_columns[:, :2]])
        weighted = quadratic_columns.T * means
        overlap = np.linalg.solve(weighted @ quadratic_columns, weighted @ splines)
        centres = means @ term_columns / means.sum()
        scales = np.sqrt(means @ (term_columns - centres) ** 2 / means.sum()) + 1e-300
        standardized = (term_columns - centres) / scales
        orthogonal = splines - quadratic_columns @ overlap
        return cls(means, response, standardized, orthogonal, centres, scales, overlap)


def _average_fits(problem: _LinearizedProblem, bins: Bins, families: TermFamilies) -> tuple:
    """Return the model-averaged coefficients, and the best family and spline penalty."""
    means = problem.means
    term_columns = problem.term_columns
    splines = problem.splines
    intercept = means @ problem.response / means.sum()
    columns = np.column_stack([term_columns, problem.response - intercept])
    eigenvalues, eigenvectors = np.linalg.eigh((splines.T * means) @ splines)
    eigenvalues = np.maximum(eigenvalues, 0)
    cross = eigenvectors.T @ ((splines.T * means) @ columns)
    # [penalty, column, column], with the spline integrated out.
    grams = (columns.T * means) @ columns - (
        cross.T / (eigenvalues + _PENALTIES[:, None, None])
    ) @ cross
    index, is_active = families.terms, families.is_active
    blocks = grams[:, index[:, :, None], index[:, None]] * (
        is_active[:, :, None] & is_active[:, None]
    )
    right_sides = grams[:, index, -1] * is_active
    blocks += 1e-7 * np.eye(is_active.shape[1])  # makes padding solvable
    solutions = np.linalg.solve(blocks, right_sides[..., None])[..., 0]
    costs = families.costs + np.log1p(eigenvalues / _PENALTIES[:, None]).sum(1)[:, None]
    costs[1:] += _SPLINE_COST
    scores = grams[:, -1:, -1] - (solutions * right_sides).sum(-1) + costs

    penalty_index, family = np.unravel_index(
        np.argsort(scores, None)[:_AVERAGED_FIT_COUNT], scores.shape
    )
    penalties = _PENALTIES[penalty_index]
    parametric = (
        solutions[penalty_index, family, :, None] * np.eye(term_columns.shape[1])[index[family]]
    ).sum(1)
    residual_cross = cross[:, -1] - parametric @ cross[:, :-1].T
    spline_beta = residual_cross / (eigenvalues + penalties[:, None]) @ eigenvectors.T
    # The exact likelihood penalises mass in empty bins, which the linearised one ignores.
    log_means = (
        intercept + parametric @ term_columns.T + spline_beta @ splines.T + bins.log_exposure
    )
    fitted_means = np.exp(np.minimum(log_means, MAX_LOG_MEAN))
    scores = 2 * (fitted_means - log_means * bins.weights) @ bins.count_scale
    scores += costs[penalty_index, family] + penalties * (spline_beta**2).sum(1)
    best, singular = scores.argmin(), families.singular[family]
    # Any weight on a singular term would determine the limit at a bound.
    weights = np.exp((scores[best] - scores) / 2) * (singular <= singular[best]).all(1)
    weights /= weights.sum()
    return (intercept, weights @ parametric, weights @ spline_beta, family[best], penalties[best])


def _estimate_errors(
    problem: _LinearizedProblem, fitted: np.ndarray, terms: np.ndarray, penalty: float
) -> np.ndarray:
    """Return [bin]: a less penalised fit's Monte Carlo error, plus its distance from `fitted`."""
    means = problem.means
    parametric = problem.term_columns[:, np.append([0, 1], terms)]
    design = np.column_stack([1 + 0 * means, parametric, problem.splines])
    is_spline = np.arange(design.shape[1]) > parametric.shape[1]
    penalties = np.where(is_spline, min(penalty / 4, _MAX_ERROR_PENALTY), _PARAMETRIC_PENALTY)
    solved_design = np.linalg.solve((design.T * means) @ design + np.diag(penalties), design.T)
    flexible_fit = (means * problem.response) @ design @ solved_design
    variance = np.einsum("ij,ji->i", design, solved_design) - 1 / means.sum()
    return STANDARD_ERROR_FACTOR * np.sqrt(np.maximum(variance, 0)) + abs(flexible_fit - fitted)
