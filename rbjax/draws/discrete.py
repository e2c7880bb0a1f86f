"""The belief about a discrete ψ, from the counts of its draws."""

import dataclasses
from typing import Any

import numpy as np

from rbjax.draws.counted_belief import CountedBelief
from rbjax.draws.density_ratio import fit_density_ratio
from rbjax.draws.diagnostics import dequantize
from rbjax.draws.empirical import WeightedEcdf
from rbjax.draws.readers.distributions import Distribution
from rbjax.errors import InputError
from rbjax.model.inputs import check_input
from rbjax.model.support import Range
from rbjax.numerics.logspace import logsumexp
from rbjax.status import Status

MAX_VALUE_COUNT = 1 << 17
_MAX_NEGLECTED_MASS = 1e-6  # of a prior distribution; above the rounding of float32 parameters
_MIN_SMOOTHED_VALUE_COUNT = 16
_MIN_SMOOTHED_SAMPLE_SIZE = 100  # effective draws
_MIN_EXPECTED_COUNT = 0.2  # of a value in the chi-squared test
_MAX_ROOT_RESIDUAL = 2.2  # √observed - √expected, whose standard deviation is 1/2
_MIN_BOUND_COUNT = 20  # effective draws at an extreme value that make it a bound
_LOG_MASS_CUTOFF = 40  # below the prior's maximum


def build_counted_belief(
    posterior: WeightedEcdf,
    prior: WeightedEcdf | Distribution,
    support: Range | None,
    dtype: Any,
    name: str,
    method: str,
) -> CountedBelief:
    posterior_values = np.unique(posterior.values)
    prior_ecdf = prior if isinstance(prior, WeightedEcdf) else None
    if isinstance(prior, Distribution):
        values, log_prior = _enumerate_prior(prior, posterior_values, name)
        support, prior_errors = prior.support, 0 * values
    else:
        observed_values = values = np.union1d(posterior_values, prior.values)
        if _is_integer_run(observed_values):
            values = np.arange(observed_values[0], observed_values[-1] + 1)
        log_prior, prior_errors = _estimate_log_masses(prior, values)
        # A value without prior draws gets a pseudocount of 1/2. Only its bounds are reported.
        is_spanned = (values >= posterior_values[0]) & (values <= posterior_values[-1])
        is_unobserved = (log_prior == -np.inf) & is_spanned
        log_prior[is_unobserved] = np.log(0.5 / len(prior.values))
        support = support or _infer_support(observed_values, prior, posterior)
    check_input(len(values) > 1, f"{name} takes only one value, {values[0]:g}.")
    log_posterior, errors = _estimate_log_masses(posterior, values)
    masses, errors = np.stack([log_prior, log_posterior], 1), np.stack([prior_errors, errors], 1)
    if prior_ecdf is not None:
        # Intermediate values that neither sample contains may be outside the support.
        is_supported = (
            (prior_errors < np.inf) | (log_posterior > -np.inf) | np.isin(values, observed_values)
        )
        values, masses, errors = values[is_supported], masses[is_supported], errors[is_supported]
        masses -= logsumexp(masses, 0)
    fields = method, name, True, values, masses, support, np.full(2, -np.inf), None, dtype
    unlisted = -np.expm1(logsumexp(masses[:, 0]))
    log_unlisted = np.log(unlisted if unlisted > _MAX_NEGLECTED_MASS else 0.0)
    belief = CountedBelief(
        np.zeros(()), Status.OK, *fields, posterior, prior_ecdf, errors, log_unlisted
    )
    order = np.argsort(-masses[:, 1], kind="stable")
    central = order[: np.searchsorted(np.exp(masses[order, 1]).cumsum(), 0.95) + 1]
    return dataclasses.replace(
        belief, error=belief._estimate_log_ratio(values[central]).error.max()
    )


def _is_integer_run(distinct: np.ndarray) -> bool:
    is_integer = (distinct % 1 == 0).all() and distinct[-1] - distinct[0] <= MAX_VALUE_COUNT
    return (
        is_integer and len(distinct) >= _MIN_SMOOTHED_VALUE_COUNT and np.diff(distinct).min() == 1
    )


def _estimate_log_masses(ecdf: WeightedEcdf, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return log masses and errors [value], smoothed if a chi-squared test accepts the fit."""
    weights = ecdf.sum_weights(values, values)[0]
    counted = np.log(weights), np.full(len(values), np.inf)
    if ecdf.effective_sample_size < _MIN_SMOOTHED_SAMPLE_SIZE or not _is_integer_run(
        np.unique(ecdf.values)
    ):
        return counted
    real_line = Range(*np.array([-np.inf, np.inf]))
    curve = fit_density_ratio(dequantize(ecdf, 1.0, real_line), real_line, np.zeros_like)
    first, last = ecdf.get_reliable_range()
    is_reliable = (values >= first) & (values <= last)
    is_spanned = (values >= ecdf.values[0]) & (values <= ecdf.values[-1])
    log_masses = np.where(is_spanned, curve.evaluate_log_ratio(values), -np.inf)
    # One value can be an outlier among its neighbours, as a change point is.
    expected = np.exp(log_masses) * ecdf.effective_sample_size
    is_tested = is_reliable & (expected > _MIN_EXPECTED_COUNT)
    chi_squared = ((weights * ecdf.effective_sample_size - expected) ** 2 / expected)[is_tested]
    chi_squared_sd = np.sqrt((2 + 1 / expected[is_tested]).sum())
    has_outlier = (np.sqrt(weights * ecdf.effective_sample_size) - np.sqrt(expected))[
        is_reliable
    ].max() > _MAX_ROOT_RESIDUAL
    if (
        has_outlier
        or chi_squared.sum() > is_tested.sum() + 3 * chi_squared_sd
        or np.abs(logsumexp(log_masses)) > 0.01
    ):
        return counted
    return log_masses - logsumexp(log_masses), np.where(
        is_reliable, curve.get_error(values), np.inf
    )


def _infer_support(values: np.ndarray, prior: WeightedEcdf, posterior: WeightedEcdf) -> Range:
    """Take an extreme value as a bound only if it is frequent."""
    extremes = values[[0, -1]]
    is_frequent = (
        prior.get_effective_count(*prior.sum_weights(extremes, extremes)) >= _MIN_BOUND_COUNT
    )
    posterior_counts = posterior.get_effective_count(*posterior.sum_weights(extremes, extremes))
    is_frequent |= posterior_counts >= _MIN_BOUND_COUNT
    is_frequent |= len(values) == 2
    lower = extremes[0] if is_frequent[0] else 0.0 if extremes[0] >= 0 else -np.inf
    return Range(*np.array([lower, extremes[1] if is_frequent[1] else np.inf]))


def _enumerate_prior(
    prior: Distribution, posterior_values: np.ndarray, name: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the values around the draws that hold the prior's mass, and their log masses."""
    if posterior_values[-1] - posterior_values[0] > MAX_VALUE_COUNT:
        raise InputError(
            f"The draws of {name} span more than {MAX_VALUE_COUNT:,} values, too many to count. "
            "Give the prior as draws, with discrete=False."
        )
    if (posterior_values % 1 != 0).any():
        raise InputError(f"The prior is discrete, but the draws of {name} are not integers.")
    margin = 64
    while True:
        lower = max(posterior_values[0] - margin, float(prior.support.lower))
        values = np.arange(
            lower, min(posterior_values[-1] + margin, float(prior.support.upper)) + 1
        )
        log_masses = np.asarray(prior.log_density(values), float)
        if logsumexp(log_masses) > -_MAX_NEGLECTED_MASS or margin >= MAX_VALUE_COUNT // 4:
            break
        margin *= 4
    is_kept = log_masses > -np.inf
    impossible = np.setdiff1d(posterior_values, values[is_kept])
    if len(impossible):
        raise InputError(f"A posterior draw of {name}, {impossible[0]:g}, has prior probability 0.")
    is_near_draws = (values >= posterior_values[0] - 1) & (values <= posterior_values[-1] + 1)
    is_kept &= is_near_draws | (log_masses > log_masses.max() - _LOG_MASS_CUTOFF)
    return values[is_kept], log_masses[is_kept]
