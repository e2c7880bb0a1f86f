"""The effective sample size, rounding and support of a sample."""

import math

import numpy as np

from rbjax.draws.empirical import WeightedEcdf
from rbjax.draws.readers.samples import Draws
from rbjax.errors import AccuracyError
from rbjax.model.support import Range
from rbjax.numerics.backend import Array

_MAX_PARETO_SHAPE = 0.7  # above it, the error of importance sampling cannot be estimated
_MIN_TAIL_COUNT = 8  # of the weights in a Hill estimate
_NEGLIGIBLE_TAIL_FRACTION = 0.01  # of the weight of one effective draw
_QUANTILE_LEVELS = 0.05, 0.25, 0.5, 0.75, 0.95
# Order statistics k, 4k and 16k above the minimum have offsets in the proportions 1 : 4 : 16 at a
# discontinuity of the density. In a tail, the first is a larger fraction of the others than these.
_MAX_EDGE_FRACTIONS = 0.42, 0.11
_MAX_BOUND_SPACINGS = 8  # between a bound and the nearest draw


def build_ecdf(draws: Draws, is_discrete: bool) -> WeightedEcdf:
    """Return the ECDF of `draws`, with variances inflated by the autocorrelation time."""
    flat = draws.values.ravel()
    if draws.weights is None:
        values, weights = np.sort(flat), np.full(flat.size, 1 / flat.size)
    else:
        order = np.argsort(flat)
        weights = draws.weights.ravel()[order]
        # Extreme draws of negligible total weight would only widen the range of the fit.
        tail_weights = np.minimum(weights.cumsum(), weights[::-1].cumsum()[::-1])
        is_kept = (weights > 0) & (tail_weights > _NEGLIGIBLE_TAIL_FRACTION * weights @ weights)
        values, weights = flat[order][is_kept], weights[is_kept] / weights[is_kept].sum()
        _check_weights(weights, draws.name)
    cumulative_weights = np.concatenate([[0], weights.cumsum()])
    cumulative_weights /= cumulative_weights[-1]
    quantiles = values[np.searchsorted(cumulative_weights[1:-1], _QUANTILE_LEVELS)]
    inflation = _estimate_autocorrelation_time(draws, quantiles)
    is_distinct = np.append(True, values[1:] > values[:-1])
    if not is_discrete and not is_distinct.all() and not find_rounding_step(values):
        # Duplicates from resampling count once, adjacent or not.
        value_weights = np.add.reduceat(weights, np.flatnonzero(is_distinct))
        inflation = max(inflation, (value_weights @ value_weights) / (weights @ weights))
    return WeightedEcdf(
        values, cumulative_weights, inflation * np.concatenate([[0], (weights * weights).cumsum()])
    )


def _check_weights(weights: np.ndarray, name: str) -> None:
    """Raise if the Hill estimate of the weights' Pareto shape exceeds `_MAX_PARETO_SHAPE`."""
    tail_count = int(min(3 * len(weights) ** 0.5, 0.3 / (weights @ weights)))
    log_tail_weights = np.log(np.sort(weights)[-tail_count - 1 :])
    if (
        tail_count >= _MIN_TAIL_COUNT
        and (pareto_shape := (log_tail_weights[1:] - log_tail_weights[0]).mean())
        > _MAX_PARETO_SHAPE
    ):
        raise AccuracyError(
            f"The weights of {name} have a heavy tail (Pareto shape {pareto_shape:.2f}), so the "
            "draws miss a part of the distribution. Draw from a wider proposal."
        )


def _estimate_autocorrelation_time(draws: Draws, quantiles: np.ndarray) -> float:
    """Return the greatest integrated autocorrelation time of four quantile indicators.

    All chains are centred on the pooled mean, so disagreement between chains increases it.
    """
    is_below = draws.values <= quantiles[:, None, None]
    # The upper quantiles of a discrete ψ may all equal its maximum.
    indicators = np.concatenate(
        [is_below[[0, 2]], [is_below[3] ^ is_below[1], draws.values < quantiles[4]]]
    )
    weights = np.ones(1) / draws.values.size if draws.weights is None else draws.weights
    indicators = (indicators - (indicators * weights).sum((1, 2), keepdims=True)) * weights
    block_size = max(min(draws.values.size // 800, indicators.shape[2] // 8, 16), 1)
    block_count = indicators.shape[2] // block_size
    indicators = indicators[..., : block_count * block_size]
    variance = np.einsum("ijk,ijk->i", indicators, indicators)
    block_sums = indicators.reshape(*indicators.shape[:2], block_count, block_size) @ np.ones(
        block_size
    )
    spectrum = np.fft.rfft(block_sums, 2 << (block_count - 1).bit_length())
    power = (spectrum.real**2 + spectrum.imag**2).sum(1)
    covariances = np.fft.irfft(power)[:, : block_count + block_count % 2]
    # Geyer's initial monotone sequence, truncated at its Monte Carlo error.
    pair_sums = np.minimum.accumulate(covariances[:, ::2] + covariances[:, 1::2], 1)
    pair_sums *= pair_sums > covariances[:, :1] * min(2 / block_sums[0].size ** 0.5, 0.1)
    has_variance = variance > 1e-20 / draws.values.size
    times = (2 * pair_sums.sum(1) - covariances[:, 0])[has_variance] / variance[has_variance]
    return float(times.max(initial=1.0))


def find_rounding_step(values: Array) -> float:
    """Return the step to which sorted `values` were rounded, or 0 if they were not."""
    gaps = np.diff(values)
    gaps = gaps[gaps > 0]
    if not 0 < len(gaps) < 0.9 * len(values):
        return 0.0
    return float(gaps.min()) if (gaps < 1.5 * gaps.min()).mean() > 0.25 else 0.0


def dequantize(ecdf: WeightedEcdf, step: float, support: Range) -> WeightedEcdf:
    """Space equal rounded values evenly over the interval that rounds to them."""
    values = ecdf.values
    first, last = (np.searchsorted(values, values, side) for side in ("left", "right"))
    lower = np.maximum(values - step / 2, support.lower)
    upper = np.minimum(values + step / 2, support.upper)
    dequantized = lower + (upper - lower) * (np.arange(len(values)) - first + 0.5) / (last - first)
    return WeightedEcdf(dequantized, ecdf.cumulative_weights, ecdf.cumulative_variances)


def measure_edge_spacing(values: Array) -> float:
    """Return the spacing of the lowest sorted `values` if the density jumps there; else 0."""
    lowest = values[:2048]
    lowest = lowest[np.append(True, lowest[1:] > lowest[:-1])]
    rank = min(len(values) // 64, len(lowest) // 17, 16)
    if rank < 4:
        return 0.0
    near_offset, middle_offset, far_offset = lowest[[rank, 4 * rank, 16 * rank]] - lowest[0]
    max_offset = min(_MAX_EDGE_FRACTIONS[0] * middle_offset, _MAX_EDGE_FRACTIONS[1] * far_offset)
    return float(middle_offset) / (4 * rank) if near_offset < max_offset else 0.0


def find_gaps(values: Array, effective_sample_size: Array) -> np.ndarray:
    """Return [start or end, gap]: the sparse intervals between modes of sorted `values`."""
    points = values[:: max(round(len(values) / float(effective_sample_size)), 1)]
    if len(points) < 40:
        return np.zeros((2, 0))
    start, end = points[16:-21], points[21:-16]
    is_wide = end - start > 4 * np.minimum(start - points[:-37], points[37:] - end)
    return np.stack([start[is_wide], end[is_wide]])


def infer_support(prior: WeightedEcdf, posterior: WeightedEcdf) -> Range:
    """Infer bounds where the prior density jumps to 0, or draws approach 0 or ±1 on one side."""
    median = prior.get_quantile(0.5)
    minimum = float(min(prior.values[0], posterior.values[0]))
    maximum = float(max(prior.values[-1], posterior.values[-1]))
    lower = _infer_lower_bound(minimum, prior.values, measure_edge_spacing(prior.values))
    upper = 0.0 - _infer_lower_bound(
        -maximum, -prior.values[::-1], measure_edge_spacing(-prior.values[::-1])
    )
    if lower == -np.inf and 0 <= minimum < median / 2:
        lower = 0.0
    if upper == np.inf and median / 2 < maximum <= 0:
        upper = 0.0
    if (
        lower == -np.inf
        and upper in (1, np.inf)
        and max(-minimum, maximum) <= 1
        and minimum < -0.95
    ):
        lower = -1.0 if maximum > 0.95 else lower
    if upper == np.inf and lower in (0, -1) and 0 <= 1 - maximum < (1 - median) / 4:
        upper = 1.0
    return Range(*np.array([lower, upper]))


def _infer_lower_bound(minimum: float, values: Array, spacing: float) -> float:
    """Return the number with the fewest digits that could be the lower bound, or -inf."""
    min_bound = values[0] - _MAX_BOUND_SPACINGS * spacing
    if not spacing or minimum < min_bound:
        return -np.inf
    if min_bound <= 0 <= minimum:
        return 0.0
    for power in range(math.ceil(math.log10(abs(minimum) + spacing)), -300, -1):
        candidate = round(math.floor(minimum / 10.0**power) * 10.0**power, max(-power, 0))
        if min_bound <= candidate <= minimum:
            return float(candidate)
    return minimum
