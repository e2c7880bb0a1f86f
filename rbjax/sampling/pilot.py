"""The pilot run: from dispersed starts to chains in the typical set, with no search for a mode."""

import dataclasses

import numpy as np

from rbjax.errors import AccuracyError, InputError
from rbjax.numerics.batching import take_rows
from rbjax.sampling.hmc import CHAIN_COUNT, Chains, Draws, Sampler, Target, Windows
from rbjax.sampling.preconditioner import Preconditioner, fit_preconditioner, fit_scale

ADAPTATION_RATE = 0.4  # of log step sizes, once a preconditioner is in use
# The following constants are empirical.
_MAX_STEP_COUNT = 48
_START_RADII = 0.1, 3.0  # the least and greatest scale of the offsets from the model's start
_MAX_START_ATTEMPTS = 6
_INITIAL_STEP_SIZE, _INITIAL_STEP_COUNT, _INITIAL_ADAPTATION_RATE = 0.02, 8, 2.5
_INDEPENDENT_ROUNDS = 3  # before chains are compared, so that a slow one can reach a better mode
_MIN_POOLED_ROUNDS, _MAX_POOLED_ROUNDS = 4, 40
_OUTLIER_MARGIN = 12  # in log density, beside 4 standard deviations of that of a normal
_MAX_DRIFT = 0.3  # of the median log density in a round, in those standard deviations
_MAX_SCALE_CHANGE = 0.3  # of the log scales in a round; relaxed later, as heavy tails never settle
_MAX_MIXING_ROUNDS = 12
_MAX_VARIANCE_RATIO = 0.6  # of y between chains to that within them
_TRAJECTORY_LENGTH = 1.5  # about a quarter period of a standard normal
_SLOW_QUANTILE = 0.25  # of the step sizes, for which trajectories have that length


def run_pilot(target: Target, start: np.ndarray, max_work: float) -> Sampler:
    """Return a sampler that is adapted to the density without windows.

    Each chain first adapts its own scales. Then chains of negligible density are replaced, and one
    preconditioner is fitted to all, until the log density and the scales stop changing.
    """
    sampler = _start_chains(target, start)
    for _ in range(_INDEPENDENT_ROUNDS):
        draws = sampler.run_round(_INITIAL_ADAPTATION_RATE)
        _adapt_independently(sampler, draws)
    normal_deviation = (len(start) / 2) ** 0.5
    for index in range(_MAX_POOLED_ROUNDS):
        log_densities = draws.point.log_density[:, -1]
        margin = _OUTLIER_MARGIN + 4 * normal_deviation
        threshold = max(np.quantile(log_densities, 0.9), log_densities.max() - margin) - margin
        survivors = np.flatnonzero(log_densities >= threshold)
        previous_scale = sampler.preconditioner.scale
        _adapt_jointly(sampler, take_rows(draws, survivors), is_first=index == 0)
        draws = sampler.run_round(_INITIAL_ADAPTATION_RATE if index == 0 else 2 * ADAPTATION_RATE)
        # The centring changes the log density between rounds, so it is compared within one.
        level = np.median(draws.point.log_density, 0)
        drift = (level[-1] - level[0]) / normal_deviation
        change = abs(np.log(sampler.preconditioner.scale / previous_scale))
        has_stable_scales = np.quantile(change, 0.95) < _MAX_SCALE_CHANGE * (1 + index // 6)
        has_converged = drift < _MAX_DRIFT and has_stable_scales
        has_converged &= len(survivors) > 0.9 * CHAIN_COUNT
        if index + 1 >= _MIN_POOLED_ROUNDS and (has_converged or sampler.work > max_work):
            break
    return sampler


def draw_mixed_values(sampler: Sampler) -> np.ndarray:
    """Return draws of y [chain, transition], once the chains agree on its distribution.

    Raises:
        AccuracyError: They do not, so the relative masses of separate modes are unknown.
    """
    y = np.zeros((CHAIN_COUNT, 0))
    for _ in range(_MAX_MIXING_ROUNDS):
        y = np.hstack([y, sampler.run_round().point.y])
        lower, upper = np.quantile(y, [0.02, 0.98])
        clipped = np.clip(y, lower, upper)
        if not upper > lower:
            raise AccuracyError("The quantity is constant over most of the draws.")
        if clipped.mean(1).var() <= _MAX_VARIANCE_RATIO * clipped.var(1).mean():
            return y
    raise AccuracyError(
        "The sampler's chains stay in separate modes. Remove the model's symmetries, with an "
        "ordered constraint for instance."
    )


def _start_chains(target: Target, start: np.ndarray) -> Sampler:
    """Start every chain at a point of finite density, at a range of distances from `start`."""
    generator, size = np.random.default_rng(0), len(start)
    radii = np.geomspace(*_START_RADII, CHAIN_COUNT)[:, None]
    zeros, ones = np.zeros(CHAIN_COUNT), np.ones((CHAIN_COUNT, size))
    chains = Chains(ones, zeros + _INITIAL_STEP_SIZE, ones, Windows(zeros, zeros, zeros))
    sampler = Sampler(target, Preconditioner.from_scale(np.ones(size)), chains, 1, generator)
    for attempt in range(_MAX_START_ATTEMPTS):
        offsets = generator.uniform(-1, 1, ones.shape) * radii * (-4.0) ** attempt
        sampler.chains = chains._replace(position=start + offsets, step_size=zeros)
        point = take_rows(sampler.run_round().point, (slice(None), -1))
        if (rows := np.flatnonzero(point.log_density > -np.inf)).size:
            break
    else:
        raise InputError(
            "The log density or its gradient is not finite at any starting point. "
            "Check that the model can produce these data."
        )
    point = take_rows(point, np.resize(rows, CHAIN_COUNT))
    # A coordinate with a large gradient has a small scale, or is far from its mode.
    scale = np.maximum(abs(point.gradient), 1) ** -0.5
    sampler.chains = chains._replace(position=point.position, scale=scale, step_size=zeros + 0.3)
    sampler.step_count = _INITIAL_STEP_COUNT
    return sampler


def center_draws(draws: Draws, group_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return positions and gradients [group, draw, coordinate], less the means of their groups."""
    point = draws.point
    grouped = (a.reshape(group_count, -1, a.shape[-1]) for a in (point.position, point.gradient))
    offsets, gradients = (a - a.mean(1, keepdims=True) for a in grouped)
    return offsets, gradients


def _adapt_independently(sampler: Sampler, draws: Draws) -> None:
    chains = sampler.chains
    scale = fit_scale(*center_draws(draws, CHAIN_COUNT))
    scale = np.where(np.isnan(scale), chains.scale, scale)
    # The step stays the same along the coordinate that limits it.
    step_size = np.maximum(chains.step_size * (chains.scale / scale).min(1), _INITIAL_STEP_SIZE)
    is_moving = draws.acceptance.sum(1) > 1
    sampler.chains = chains._replace(
        scale=np.where(is_moving[:, None], scale, chains.scale),
        step_size=np.where(is_moving, np.minimum(step_size, 1), chains.step_size),
    )


def _adapt_jointly(sampler: Sampler, draws: Draws, is_first: bool) -> None:
    """Fit the centring and the preconditioner to `draws`, and restart all chains from them."""
    (offsets,), (gradients,) = center_draws(draws, 1)
    preconditioner = fit_preconditioner(offsets, gradients, np.median(sampler.chains.scale, 0))
    rows = np.resize(np.arange(len(draws.acceptance)), CHAIN_COUNT)
    centering, positions, scale = sampler.target.centering.adapt(
        draws.point.position[rows, -1], draws.moments[rows, -1], preconditioner.scale
    )
    step_size = _INITIAL_STEP_SIZE * 10 if is_first else np.median(sampler.chains.step_size)
    sampler.target = dataclasses.replace(sampler.target, centering=centering)
    sampler.preconditioner = preconditioner._replace(scale=scale)
    sampler.chains = sampler.chains._replace(
        position=positions, step_size=np.full(CHAIN_COUNT, step_size), scale=np.ones_like(positions)
    )
    sampler.step_count = select_step_count(sampler, preconditioner.whiten(offsets))


def select_step_count(sampler: Sampler, whitened_offsets: np.ndarray) -> float:
    """Return the steps in which a trajectory crosses the widest coordinate [draw, coordinate]."""
    length = _TRAJECTORY_LENGTH * np.clip(whitened_offsets.std(0).max(), 1, 3)
    return min(length / np.quantile(sampler.chains.step_size, _SLOW_QUANTILE), _MAX_STEP_COUNT)
