"""Binned draws, Poisson regression on their counts, and a lack-of-fit test."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from rbjax.belief.axis import AxisTransform
from rbjax.draws.diagnostics import measure_edge_spacing
from rbjax.draws.empirical import WeightedEcdf
from rbjax.numerics.backend import Array

LogDensity = Callable[[Array], Array]  # of y, and with respect to y

_WINDOW_HALF_WIDTHS = 0, 1, 3  # in bins, for the lack-of-fit test
_MAX_COUNT_SCALE = 30  # relative to the effective sample size
MAX_LOG_MEAN = 40  # prevents overflow
_MAX_NEWTON_STEPS = 60
_MAX_STEP_HALVINGS = 30
_NEWTON_TOLERANCE = 0.2  # on the squared Newton decrement, which is in units of deviance


class Bins(NamedTuple):
    edges: np.ndarray  # in t
    y: Array
    log_exposure: Array  # log mass under the reference density
    weights: np.ndarray
    count_scale: np.ndarray  # effective draws for each unit of weight


def bin_draws(
    axis: AxisTransform, t: Array, ecdf: WeightedEcdf, edges: np.ndarray, log_reference: LogDensity
) -> Bins:
    # Empty bins beyond the draws are informative too, unless the density jumps to zero there.
    margin, decile_index = np.arange(1, 7) ** 1.5 / 25, len(t) // 10
    lower_spacing, upper_spacing = measure_edge_spacing(t), measure_edge_spacing(-t[::-1])
    edges[[0, -1]] += [-lower_spacing, upper_spacing + 1e-9 * t[-1]]
    first = t[0] - (t[decile_index] - t[0]) * margin[::-1]
    last = t[-1] + (t[-1] - t[-decile_index]) * margin
    edges = np.concatenate(
        [first[: 0 if lower_spacing else None], edges, last[: 0 if upper_spacing else None]]
    )
    indices = np.searchsorted(t, edges)
    first, last = indices[_get_windows(len(edges) - 1)[:, -1]]
    weight, variance = (
        sums[last] - sums[first] for sums in (ecdf.cumulative_weights, ecdf.cumulative_variances)
    )
    # Draws of negligible weight must not dominate the likelihood.
    sample_size = ecdf.effective_sample_size
    count_scale = np.minimum(weight / variance, _MAX_COUNT_SCALE * sample_size)
    count_scale = np.where(variance > 0, count_scale, sample_size)
    midpoints = (edges[1:] + edges[:-1]) / 2
    y = axis.y(midpoints)
    log_exposure = log_reference(y) + axis.log_dy(midpoints) + np.log(np.diff(edges))
    return Bins(edges, y, log_exposure, np.diff(ecdf.cumulative_weights[indices]), count_scale)


def fit_poisson(design: np.ndarray, penalty: np.ndarray, bins: Bins) -> np.ndarray:
    """Return the coefficients of a ridge-penalised Poisson regression, by damped Newton steps."""
    counts = bins.weights * bins.count_scale
    offset = bins.log_exposure + np.log(bins.count_scale)
    ridge = np.diag(penalty)
    means = counts + 0.1
    target = np.log(means) - offset
    beta = np.linalg.solve((design.T * means) @ design + ridge, (means * target) @ design)

    def evaluate_objective(beta: np.ndarray) -> tuple[float, np.ndarray]:
        log_means = design @ beta + offset
        means = np.exp(np.minimum(log_means, MAX_LOG_MEAN))
        return means.sum() - counts @ log_means + penalty @ beta**2 / 2, means

    value, means = evaluate_objective(beta)
    for _ in range(_MAX_NEWTON_STEPS):
        gradient = (counts - means) @ design - penalty * beta
        hessian = (design.T * means) @ design + ridge
        step = np.linalg.solve(hessian + 1e-12 * np.diag(hessian.diagonal()), gradient)
        if gradient @ step < _NEWTON_TOLERANCE:
            return beta + step * (gradient @ step > 0)
        for _ in range(_MAX_STEP_HALVINGS):
            trial = evaluate_objective(beta + step)
            if trial[0] < value:
                break
            step /= 2
        else:
            break
        beta, (value, means) = beta + step, trial
    return beta


def measure_lack_of_fit(bins: Bins, fitted: np.ndarray, z_threshold: float) -> np.ndarray:
    """Return [bin]: |log(observed / expected)| of nearby windows where it is significant."""
    sums = np.zeros((2, len(fitted) + 1))
    sums[:, 1:] = (
        np.stack([bins.weights, np.exp(fitted + bins.log_exposure)]) * bins.count_scale
    ).cumsum(1)
    first, last = _get_windows(len(fitted))
    observed, expected = sums[:, last] - sums[:, first] + 0.5
    is_significant = abs(np.sqrt(observed) - np.sqrt(expected)) > z_threshold / 2
    if not is_significant.any():
        return 0 * fitted
    log_errors = np.where(is_significant, abs(np.log(observed / expected)), 0)
    sizes = [2 * half_width + 3 for half_width in _WINDOW_HALF_WIDTHS]
    return np.max([*map(scipy.ndimage.maximum_filter1d, log_errors, sizes)], 0)


@functools.cache
def _get_windows(bin_count: int) -> np.ndarray:
    """Return [start or end, width, bin]: the window of bins centred on each bin."""
    half_widths = np.array(_WINDOW_HALF_WIDTHS)[:, None]
    return np.clip(np.arange(bin_count) + np.array([-half_widths, half_widths + 1]), 0, bin_count)
