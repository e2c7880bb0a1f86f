"""Placement of umbrella windows along y, and adaptation of the chains to them.

The windows move outward from the centre of the density, round by round. At equilibrium the mean
slope of a window's bias cancels that of the log density, which gives a coarse profile of it
(umbrella integration; Kästner and Thiel, 2005).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rbjax.numerics.batching import take_rows
from rbjax.numerics.logspace import LOG_ZERO
from rbjax.sampling.hmc import CHAIN_COUNT, Draws, Sampler, Windows
from rbjax.sampling.pilot import ADAPTATION_RATE, center_draws, select_step_count
from rbjax.sampling.preconditioner import fit_scale
from rbjax.sampling.reference import Reference

OUTWARD = np.array([-1.0, 1.0])
# The following constants are empirical. Distances are in standard deviations of y.
_INITIAL_EXTENT, _MIN_EXTENT = 3.2, 2.5
_INNER_SPACING = 0.8  # between the central windows, unless even spacing is finer
_MAX_GROWTH = 1.8  # of the extent in a round
_EXTENT_TOLERANCE = 0.15  # relative; a smaller change is not made
_MAX_ROUNDS, _FINAL_ROUNDS = 14, 1.5  # the second counts rounds in which the windows stay put
# Offsets of a window's mean from its centre, in spacings, at which a round counts in full, and
# only as `_MIN_PROGRESS`.
_MAX_OFFSETS, _MIN_PROGRESS = (0.8, 1.5), 0.25
_STIFFENING = 2.5  # of a window that stays further off, as on a convex stretch
# Of a window's bias: in spacings, and in all, since the model's scales change across a wide one.
_WIDTH, _MAX_WIDTH = 1.3, 0.35
_CONVEXITY_FACTOR = 2.0  # by which its curvature exceeds that of a convex log density
_PROFILE_POINTS = 96  # at which the extent is sought
_MAX_SCALE_FACTOR = 3.0  # by which a window's scale changes in a round
_TRANSIT_LENGTH = 2  # the transitions in which chains reach their new windows


class Profile(NamedTuple):
    """The slope of the log ratio to a reference: piecewise linear, and concave beyond `y`."""

    y: np.ndarray
    slopes: np.ndarray

    def compute_slopes(self, y: np.ndarray) -> np.ndarray:
        inner, outer = np.array([2, -3]), np.array([0, -1])
        curvatures = (self.slopes[outer] - self.slopes[inner]) / (self.y[outer] - self.y[inner])
        beyond = y - np.clip(y, self.y[0], self.y[-1])
        extrapolation = beyond * np.minimum(curvatures, 0)[1 * (beyond > 0)]
        return np.interp(y, self.y, self.slopes) + extrapolation

    def integrate(self, y: np.ndarray) -> np.ndarray:
        """Return the log ratio at the increasing points `y`, up to a constant."""
        slopes = self.compute_slopes(y)
        return np.r_[0, np.cumsum(np.diff(y) * (slopes[1:] + slopes[:-1]) / 2)]


# (increasing y, log density less its maximum, log ratio) -> whether the windows must reach each y
CoverageRule = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def place_windows(
    sampler: Sampler,
    pilot_y: np.ndarray,
    reference: Reference,
    window_count: int,
    must_cover: CoverageRule,
    limits: np.ndarray,
) -> tuple[Windows, Reference]:
    """Spread the chains over windows, and adapt them. Return `reference` extended over those.

    Args:
        pilot_y: [chain, transition], the last draws of y without windows.
        limits: The least and greatest y of a window.
    """
    lower, center, upper = np.quantile(pilot_y, [0.16, 0.5, 0.84])
    scales = np.maximum([center - lower, upper - center], (upper - lower) / 6)
    max_extents = np.maximum(OUTWARD * (limits - center), _MIN_EXTENT * scales)
    extents = np.minimum(_INITIAL_EXTENT * scales, max_extents)
    sampler.chains = take_rows(sampler.chains, np.argsort(pilot_y[:, -1]))
    rows = np.arange(CHAIN_COUNT) // (CHAIN_COUNT // window_count)
    profile, stable_rounds, stiffness = None, 0.0, np.ones(window_count)
    for _ in range(_MAX_ROUNDS):
        centers = _space_points(center, scales, extents, window_count)
        spacings = np.gradient(centers)
        reference = reference.extend(centers + spacings * np.sign(centers - center))
        slopes = (center - centers) / scales.repeat(window_count // 2) ** 2
        if profile is not None:
            slopes = profile.compute_slopes(centers) + _differentiate(
                reference, centers, spacings / 4
            )
        convexity = _CONVEXITY_FACTOR * np.gradient(slopes, centers)
        precisions = stiffness * np.maximum(
            np.minimum(_WIDTH * spacings, _MAX_WIDTH) ** -2, convexity
        )
        windows = Windows(centers, slopes, precisions)
        sampler.chains = sampler.chains._replace(windows=take_rows(windows, rows))
        draws = take_rows(sampler.run_round(ADAPTATION_RATE), np.s_[:, _TRANSIT_LENGTH:])
        _adapt_to_windows(sampler, draws, window_count)
        means, deviations, slopes = _measure_slopes(sampler, windows, draws)
        # Over this step, a difference matches the mean slope in a normal window to third order.
        slopes -= _differentiate(reference, means, 3**0.5 * deviations)
        profile = take_rows(Profile(means, np.nan_to_num(slopes)), np.argsort(means))

        reach = np.minimum(_MAX_GROWTH * extents, max_extents)
        points = _space_points(center, scales, reach, _PROFILE_POINTS)
        log_ratio = profile.integrate(points)
        log_density = log_ratio + reference.compute_log_density(points)
        is_covered = must_cover(points, log_density - log_density.max(), log_ratio)
        required = (abs(points - center) * is_covered).reshape(2, -1).max(1)
        required = np.maximum(required, _MIN_EXTENT * scales)
        is_stable = abs(np.log(required / extents)) < _EXTENT_TOLERANCE * (1 + (required < extents))
        offsets = abs(means - centers) / spacings
        stiffness[(offsets > _MAX_OFFSETS[1]) & (stable_rounds > 0)] *= _STIFFENING
        progress = np.interp(offsets.max(), _MAX_OFFSETS, [1, _MIN_PROGRESS])
        stable_rounds = (stable_rounds + progress) * is_stable.all()
        if stable_rounds > _FINAL_ROUNDS:
            break
        extents = np.where(is_stable, extents, np.maximum(required, extents / _MAX_GROWTH))
    return windows, reference.extend(np.r_[means - 4 * deviations, means + 4 * deviations])


def _differentiate(reference: Reference, y: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Return central differences of the log density, or 0 at the edge of its support."""
    lower, upper = reference.compute_log_density(np.stack([y - step, y + step]))
    return np.where(np.minimum(lower, upper) > 1e-6 * LOG_ZERO, (upper - lower) / (2 * step), 0.0)


def _measure_slopes(sampler: Sampler, windows: Windows, draws: Draws) -> tuple[np.ndarray, ...]:
    """Return the mean and standard deviation of y in each window, and the log density's slope.

    The mean force along y is added to the slope of the bias, so chains that lag do not mislead.
    """
    shape = len(windows.center), -1, draws.y_gradient.shape[-1]
    scale = sampler.chains.scale.reshape(shape)[:, 0]
    normal, force = (
        sampler.preconditioner.whiten_gradient(gradient.reshape(shape).mean(1)) * scale
        for gradient in (draws.y_gradient, draws.point.gradient)
    )
    y = draws.point.y.reshape(shape[:2])
    means, deviations = y.mean(1), y.std(1)
    mean_force = np.nan_to_num((normal * force).sum(1) / (normal**2).sum(1))
    # Where y is far from linear the force is noisy, so it may move a window by one deviation.
    correction = np.clip(mean_force, -1 / deviations, 1 / deviations)
    return means, deviations, correction - windows.compute_slope(means)


def _space_points(center: float, scales: np.ndarray, extents: np.ndarray, count: int) -> np.ndarray:
    """Return increasing points from `center - extents[0]` to `center + extents[1]`.

    On each side they are evenly spaced in asinh, with a curvature that keeps the centre resolved.
    """
    fractions = (np.arange(count // 2) + 0.5) / (count // 2 - 0.5)
    rates = np.geomspace(0.01, 50, 200)
    even_extents = _INNER_SPACING * scales * (count // 2 - 0.5)
    rate = np.interp(np.log(extents / even_extents), np.log(np.sinh(rates) / rates), rates)
    left, right = extents[:, None] * np.sinh(rate[:, None] * fractions) / np.sinh(rate[:, None])
    return center + np.r_[-left[::-1], right]


def _adapt_to_windows(sampler: Sampler, draws: Draws, window_count: int) -> None:
    """Fit each window's scales and step size."""
    chains, chain_count = sampler.chains, CHAIN_COUNT // window_count
    offsets, gradients = center_draws(draws, window_count)
    whitened, previous = sampler.preconditioner.whiten(offsets), chains.scale[::chain_count]
    scale = fit_scale(whitened, sampler.preconditioner.whiten_gradient(gradients))
    scale = np.where(np.isnan(scale), previous, scale)
    scale = np.clip(scale, previous / _MAX_SCALE_FACTOR, previous * _MAX_SCALE_FACTOR)
    step_sizes = np.median(chains.step_size.reshape(window_count, -1), 1)
    sampler.chains = chains._replace(
        scale=scale.repeat(chain_count, 0), step_size=step_sizes.repeat(chain_count)
    )
    sampler.step_count = select_step_count(sampler, np.concatenate(whitened / scale[:, None]))
