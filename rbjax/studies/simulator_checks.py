"""Tests that a model's samplers agree with its densities.

Both tests form pairs of points that differ in one coordinate, such that either member could have
been the true one. If the sampler follows the density, the probability that it was the upper member
is the logistic function of their log density ratio. The residuals of that prediction are bounded,
independent, and have mean zero, so Bernstein's inequality bounds the false alarm rate for any
model: discrete parameters, supports that depend on them, heavy tails, and densities without their
constant. For a small step, the weighted sums of residuals test that the mean score is zero and that
the information identity holds.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

from rbjax.errors import InputError
from rbjax.model.model import Model
from rbjax.model.predictive.simulation import (
    CENSORING_REMEDY,
    FixedValue,
    evaluate_at_coordinates,
    simulate_replicate,
)
from rbjax.model.structure import Structure
from rbjax.numerics.backend import Array, get_float_dtype, is_double
from rbjax.studies.execution.executor import compile_for_host

_FALSE_ALARM_RATE = 1e-7
_RESIDUAL_TOLERANCE = 0.003  # for each pair; covers rounding in the draws and the densities
_MAX_INVALID_FRACTION = 0.05  # of simulated data sets without a finite likelihood
_TARGET_LOG_RATIO = 2.0  # between the members of a pair, near which the test has most power
_LOG2_DATA_STEPS = -30.0, 2.0  # the search interval, relative to a coordinate's scale
_BISECTION_STEPS = 7
_LOG2_PRIOR_STEPS = -1.5, 1.5
_BATCHES_PER_COORDINATE = 16
_BATCH_COUNT_RANGE = 64, 128
_MAX_SIMULATED_SIZE = 3e7  # numbers in all batches; large data sets get fewer batches
_SIMULATIONS_PER_PAIR = 4  # selecting a step costs more than using it


class PriorDraws(NamedTuple):
    """A batch of prior predictive draws, along the first axis."""

    data: Any
    coordinates: Array
    log_likelihood: Array
    is_in_support: dict[str, Array]


class _Pairs(NamedTuple):
    coordinate_indices: Array
    log_odds: Array  # that the upper member is the true one; NaN excludes the pair
    is_upper: Array
    midpoints: Array


def check_likelihood_is_finite(pilot: PriorDraws) -> None:
    if (invalid_fraction := (~np.isfinite(pilot.log_likelihood)).mean()) > _MAX_INVALID_FRACTION:
        raise InputError(
            f"{invalid_fraction:.0%} of the simulated data sets have no finite likelihood at the "
            "parameters that generated them. Check that the simulator matches the likelihood, and "
            f"that the prior's draws do not overflow. {CENSORING_REMEDY}"
        )


def check_simulator(
    model: Model, draw_batch: Callable[[int], PriorDraws], structure: Structure, is_fixed: Array
) -> None:
    """Raise `InputError` if the prior draws or the simulated data contradict the densities.

    Args:
        draw_batch: Gives independent batches of one size, for each integer.
        is_fixed: The coordinates that are not drawn from the prior.
    """
    pilot = draw_batch(0)
    builder = _PairBuilder(model, structure, pilot)
    data_size = sum(leaf.size for leaf in jax.tree.leaves(pilot.data))
    batch_count = np.clip(_BATCHES_PER_COORDINATE * structure.size, *_BATCH_COUNT_RANGE)
    batch_count = max(min(batch_count, int(_MAX_SIMULATED_SIZE / data_size)), _SIMULATIONS_PER_PAIR)
    free_indices, prior_pairs = np.flatnonzero(~is_fixed), []
    data_pairs: list[_Pairs] = []
    for index in range(1, batch_count + 1):
        batch = draw_batch(index)
        if index % _SIMULATIONS_PER_PAIR == 0:
            data_pairs.extend(builder.build_data_pairs(batch))
        if len(free_indices):
            prior_pairs.append(builder.build_prior_pairs(batch, free_indices))
    precision_remedy = "" if is_double() else " If float32 rounding is the cause, use double=True."
    if prior_pairs and (names := _find_miscalibrated_sites(prior_pairs, structure)):
        raise InputError(
            f"The draws of {names} do not follow the prior density. Make `sample_prior`, or the "
            "distribution's `sample`, match the log prior. To draw from another distribution on "
            f"purpose, pass `fixed=` a function of a key.{precision_remedy}"
        )
    if names := _find_miscalibrated_sites(data_pairs, structure):
        raise InputError(
            f"The simulated data do not follow the likelihood as a function of {names}. Make "
            "`simulate`, or the distribution's `sample`, match the log likelihood, which must keep "
            "every term that depends on a parameter. To study a misspecified model on purpose, "
            f"simulate the data yourself and use rb.Batch.{precision_remedy}"
        )


class _PairBuilder:
    def __init__(self, model: Model, structure: Structure, pilot: PriorDraws) -> None:
        self._structure, self._generator = structure, np.random.default_rng(0)
        x = pilot.coordinates
        self._rows, median = np.arange(len(x)), np.median(x, 0)
        deviation = 1.5 * np.median(abs(x - median), 0)
        self._scales = np.where(deviation > 0, deviation, 1 + abs(median))

        def evaluate(x: Array, data: Any) -> Any:
            return evaluate_at_coordinates(model, lambda indices: x[indices], data)

        def simulate(key: Array, x: Array, data: Any) -> Any:
            values = [FixedValue(*item) for item in evaluate(x, data).values.items()]
            return simulate_replicate(model, key, values)[1]

        def simulate_batch(seed: Array, x: Array, data: Any) -> Any:
            return jax.vmap(simulate)(jax.random.split(jax.random.key(seed), len(x)), x, data)

        self._evaluate = compile_for_host(jax.vmap(evaluate), x, pilot.data)
        self._simulate = compile_for_host(simulate_batch, np.uint32(0), x, pilot.data)

    def _shift(self, x: Array, indices: Array, signs: Array, log2_steps: Array) -> Array:
        """Return `x` with the coordinate `indices[i]` of each row i moved."""
        steps = self._scales[indices] * 2.0**log2_steps
        steps = np.where(self._structure.discrete[indices], np.maximum(steps.round(), 1), steps)
        shifted = np.array(x, get_float_dtype())
        shifted[self._rows, indices] += signs * steps
        return shifted

    def _draw_signs(self) -> Array:
        return self._generator.choice([-1, 1], len(self._rows))

    def build_prior_pairs(self, batch: PriorDraws, free_indices: Array) -> _Pairs:
        """Pair each prior draw with a symmetric proposal, as in Barker's acceptance rule."""
        x, rows, signs = batch.coordinates, self._rows, self._draw_signs()
        indices = self._generator.choice(free_indices, len(rows))
        other = self._shift(
            x, indices, signs, self._generator.uniform(*_LOG2_PRIOR_STEPS, len(rows))
        )
        sites = rows, self._structure.site_index[indices]
        drawn_log_prior, other_log_prior = (
            np.where(point.is_saturated[sites], np.nan, point.log_priors[sites])
            for point in (self._evaluate(x, batch.data), self._evaluate(other, batch.data))
        )
        log_odds = signs * (other_log_prior - drawn_log_prior)
        return _Pairs(indices, log_odds, signs < 0, (x + other)[rows, indices] / 2)

    def build_data_pairs(self, batch: PriorDraws) -> Iterator[_Pairs]:
        """Simulate at a random member of each pair. The batch's own data only select the step."""
        x, rows, signs = batch.coordinates, self._rows, self._draw_signs()
        indices = self._generator.integers(self._structure.size, size=len(rows))
        lower, upper = (np.full(len(rows), end) for end in _LOG2_DATA_STEPS)
        for _ in range(_BISECTION_STEPS):
            middle = (lower + upper) / 2
            point = self._evaluate(self._shift(x, indices, signs, middle), batch.data)
            is_near = batch.log_likelihood - point.log_likelihood < _TARGET_LOG_RATIO
            is_near &= np.isfinite(point.log_priors).all(1)
            lower, upper = np.where(is_near, middle, lower), np.where(is_near, upper, middle)
        other = self._shift(x, indices, signs, lower)
        is_valid = np.isfinite(self._evaluate(other, batch.data).log_priors).all(1)
        midpoints = (x + other)[rows, indices] / 2
        for _ in range(_SIMULATIONS_PER_PAIR):
            is_other_true = is_valid & (self._draw_signs() > 0)
            seed = self._generator.integers(2**32, dtype=np.uint32)
            data = self._simulate(seed, np.where(is_other_true[:, None], other, x), batch.data)
            first, second = (self._evaluate(point, data).log_likelihood for point in (x, other))
            log_odds = np.where(is_valid, signs * (second - first), np.nan)
            yield _Pairs(indices, log_odds, is_other_true == (signs > 0), midpoints)


def _find_miscalibrated_sites(batches: list[_Pairs], structure: Structure) -> list[str]:
    """Return the sites at which a sum of residuals exceeds Bernstein's bound."""
    pairs = _Pairs(*map(np.concatenate, zip(*batches, strict=True)))
    indices, log_odds, is_upper, midpoints = (field[~np.isnan(pairs.log_odds)] for field in pairs)
    probabilities, sides = scipy.special.expit(log_odds.astype(float)), np.zeros(len(indices))
    for index in np.unique(indices):
        selected = midpoints[indices == index]
        sides[indices == index] = np.nan_to_num(np.sign(selected - np.median(selected)))
    # The weights detect a shift, a wrong dispersion, and a shift that changes sign with θ.
    weights = np.ones(len(indices)), np.clip(log_odds / _TARGET_LOG_RATIO, -1, 1), sides
    site_indices, is_rejected = structure.site_index[indices], np.zeros(len(indices), bool)
    log_level = np.log(2 * len(weights) * 2 * structure.size / _FALSE_ALARM_RATE)
    for labels in (indices, site_indices):
        for weight in weights:
            total = np.bincount(labels, weight * (is_upper - probabilities))
            variance = np.bincount(labels, weight**2 * probabilities * (1 - probabilities))
            bound = log_level / 3 + np.sqrt((log_level / 3) ** 2 + 2 * log_level * variance)
            is_rejected |= (abs(total) > bound + _RESIDUAL_TOLERANCE * np.bincount(labels))[labels]
    return [structure.sites[index].name for index in np.unique(site_indices[is_rejected])]
