"""Guard nodes: lines that leave the grid and span the prior, to detect mass outside the grid.

A unimodal density never rises again along a line once it has fallen. The basin of a second mode is
about as wide as its distance unless the likelihood is flat around it, so geometric spacing finds
such a rise at any distance. `Envelope` covers the flat case.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from rbjax.grid.interpolation import SinhGrid
from rbjax.grid.pilot import Nodes, Pilot
from rbjax.numerics.backend import Array

KNOTS_PER_LINE = 3  # the knots that share one line along each nuisance axis
# The log density at a guard must be right to this fraction of its distance below the total.
GUARD_ACCURACY = 1e-4
_PRIOR_CUTOFF = 60.0  # the prior's range ends where its log density has fallen by this much
_MIN_RISE = 0.01
_RELATIVE_MIN_RISE = 10 * GUARD_ACCURACY
_DISTANCES = 2 ** (np.arange(25) / 2)  # from the centre, relative to the end of the grid
_MIN_GUARDS_PER_RAY = 2
_ENVELOPE_QUANTILE = 0.05  # so many pilot rows can be outliers themselves


class Envelope(NamedTuple):
    """Lower bounds on features of a data set, from their quantiles over the pilot sample."""

    lower_bounds: Array  # [feature]

    @classmethod
    def fit(cls, features: Array, width: float, min_margin: float = 0.0) -> "Envelope":
        """Extends a low quantile of features [feature, row] by `width` times its median gap."""
        low, median = np.nanquantile(features, [_ENVELOPE_QUANTILE, 0.5], 1)
        return cls(low - np.maximum(width * (median - low), min_margin))

    def contains(self, features: Array) -> Array:
        return (features >= self.lower_bounds[:, None]).all(0)


class GuardLines(NamedTuple):
    """Parallel lines. Each has its centre, then two rays that start at the ends of the grid."""

    log_weights: Array  # [line, ray, point]: the volume that a point stands for; -inf at the grid

    @property
    def shape(self) -> tuple[int, int]:
        """(line, node)."""
        line_count, ray_count, point_count = self.log_weights.shape
        return line_count, 1 + ray_count * point_count

    def get_rays(self, values: Array) -> Array:
        """[line, ray, point, data set], from values [line, node, data set]."""
        return values[:, 1:].reshape(*self.log_weights.shape, -1)

    def estimate_log_mass(self, values: Array) -> Array:
        """[line, data set]: the largest log mass at a node outside the grid."""
        return (self.get_rays(values) + self.log_weights[..., None]).max((1, 2))

    def has_second_mode(self, values: Array) -> Array:
        """[line, data set]: whether the values rise outside the grid after having fallen."""
        rays = self.get_rays(values)
        inner_maximum = jnp.maximum(values[:, 0], rays[:, :, 0].max(1))[:, None, None]
        previous = rays[:, :, :-1]
        fall, rise = inner_maximum - previous, rays[:, :, 1:] - previous
        return (jnp.minimum(fall, rise) > _MIN_RISE + _RELATIVE_MIN_RISE * fall).any((1, 2))


def build_guard_lines(
    pilot: Pilot, axes: list[SinhGrid], grid_x: Array
) -> list[tuple[GuardLines, Nodes]]:
    """For each axis, its lines and their nodes. `grid_x` holds the grid's own flat vectors.

    The one line for ψ follows a coordinate, so it also crosses any other branch of a curved ψ. The
    lines for a nuisance axis lie within slices, where a second mode changes the ratio in a tail.
    """
    center, indices = pilot.center, pilot.axis_indices
    scales = np.median(pilot.to_grid(pilot.modes.x, pilot.modes.precision).conditional_scale, 1)
    log_widths = np.log(np.sqrt(2 * np.pi) * scales) * (np.arange(len(axes)) > 0)
    line_knots = axes[0].at(np.arange(KNOTS_PER_LINE // 2, axes[0].count, KNOTS_PER_LINE))
    guards = []
    for axis, index in enumerate(indices):
        ends = np.array([grid_x[:, index].min(), grid_x[:, index].max()])
        rays = _build_rays(pilot, index, ends)
        positions = np.append(center[index], rays)
        log_weights = np.log(abs(np.diff(rays, prepend=rays[:, :1])))
        log_weights += log_widths.sum() - log_widths[axis]
        if axis == 0:
            x = np.where(np.arange(len(center)) == index, positions[:, None], center)
            guards.append((GuardLines(log_weights[None]), pilot.build_nodes(x)))
            continue
        locations = np.tile(center[indices], (len(line_knots), len(positions), 1))
        locations[..., 0], locations[..., axis] = line_knots[:, None], positions
        nodes = pilot.build_nodes(*pilot.from_grid(locations.reshape(-1, len(axes))))
        guards.append((GuardLines(np.tile(log_weights, (len(line_knots), 1, 1))), nodes))
    return guards


def _build_rays(pilot: Pilot, index: int, ends: Array) -> Array:
    """[ray, point]: values of one coordinate from the grid's ends to those of the prior."""
    center = pilot.center
    rays = center[index] + (ends - center[index])[:, None] * _DISTANCES
    positions = np.append(center[index], rays)
    x = np.where(np.arange(len(center)) == index, positions[:, None], center)
    log_prior = evaluate_guard_prior(pilot, x)
    in_range = (log_prior[1:] > log_prior.max() - _PRIOR_CUTOFF).reshape(rays.shape)
    # Each ray ends at its first point beyond the prior's range. The shorter one repeats that.
    last = np.maximum((in_range * np.arange(1, len(_DISTANCES) + 1)).max(1), _MIN_GUARDS_PER_RAY)
    indices = np.minimum(np.arange(last.max() + 1)[: len(_DISTANCES)], last[:, None])
    return np.take_along_axis(rays, indices, 1)


def evaluate_guard_prior(pilot: Pilot, x: Array) -> Array:
    """The log prior at points, bounded below so that subtracting it loses no digits."""
    log_prior = pilot.search.evaluate(pilot.data, np.zeros(1, int), x[None])[1][0]
    return np.maximum(log_prior, log_prior.max() - 2 * _PRIOR_CUTOFF)
