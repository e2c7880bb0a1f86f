"""A weighted empirical CDF, and confidence bounds on the probabilities that it gives."""

import numpy as np

from rbjax.model.support import Range
from rbjax.numerics.backend import Array, get_namespace, pytree_dataclass

STANDARD_ERROR_FACTOR = 3.0
MIN_EFFECTIVE_COUNT = 3.0  # the effective draws that an estimate needs
_WINDOW_SIZES = 1, 4, 16, 64  # in draws, for a bound on the density


@pytree_dataclass
class WeightedEcdf:
    values: Array  # increasing
    cumulative_weights: Array  # [draw + 1]: the total weight before each draw
    cumulative_variances: Array  # [draw + 1]: its variance, autocorrelation included

    @property
    def effective_sample_size(self) -> Array:
        """The number of independent draws with the same variance: 1 / (τ Σ w²)."""
        return 1 / self.cumulative_variances[-1]

    def get_quantile(self, weight: Array | float) -> Array:
        index = get_namespace().searchsorted(self.cumulative_weights[1:-1], weight)
        return self.values[index]

    def sum_weights(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Return the total weight of the draws in each closed interval, and its variance."""
        xp = get_namespace()
        first = xp.searchsorted(self.values, lower, side="left")
        last = xp.maximum(xp.searchsorted(self.values, upper, side="right"), first)
        return self.cumulative_weights[last] - self.cumulative_weights[
            first
        ], self.cumulative_variances[last] - self.cumulative_variances[first]

    def get_effective_count(self, weight: Array, variance: Array) -> Array:
        """Return the effective number of draws in a set: weight² / variance."""
        return weight * weight / get_namespace().maximum(variance, 1e-30)

    def has_enough_draws(self, weight: Array, variance: Array) -> Array:
        """Return whether a set has at least `MIN_EFFECTIVE_COUNT` effective draws."""
        return (self.get_effective_count(weight, variance) >= 0.999 * MIN_EFFECTIVE_COUNT) & (
            weight > 1e-12
        )

    def get_reliable_range(self) -> Array:
        """Return (lower, upper), beyond each of which lie `MIN_EFFECTIVE_COUNT` effective draws."""
        has_enough_below = self.has_enough_draws(
            self.cumulative_weights[1:], self.cumulative_variances[1:]
        )
        has_enough_above = self.has_enough_draws(
            1 - self.cumulative_weights[:-1],
            self.cumulative_variances[-1] - self.cumulative_variances[:-1],
        )
        return self.values[[has_enough_below.argmax(), -1 - has_enough_above[::-1].argmax()]]

    def bound_log_probability(self, weight: Array, variance: Array) -> Array:
        """Return [..., 2]: bounds on a set's log probability, from it and from its complement."""
        xp = get_namespace()
        lower, upper = self._bound_poisson_mean(weight, variance)
        complement_lower, complement_upper = self._bound_poisson_mean(
            xp.maximum(1 - weight, 0), self.cumulative_variances[-1] - variance
        )
        bounds = xp.maximum(lower, 1 - complement_upper), xp.minimum(upper, 1 - complement_lower)
        return xp.log(xp.stack(bounds, -1))

    def _bound_poisson_mean(self, weight: Array, variance: Array) -> tuple[Array, Array]:
        """Return confidence limits on `weight` as a scaled Poisson count (Wilson-Hilferty)."""
        xp = get_namespace()
        # A few draws of small weight do not bound the weight of the next draw.
        mean_weight = self.cumulative_variances[-1]
        draw_weight = xp.where(
            weight > 1e-12, xp.maximum(variance, 0) / xp.maximum(weight, 1e-12), mean_weight
        )
        draw_weight = xp.maximum(
            draw_weight, mean_weight / (1 + weight / xp.maximum(draw_weight, 1e-30))
        )
        lower_count, upper_count = xp.maximum(weight / draw_weight, 1e-9), weight / draw_weight + 1
        root = 1 - 1 / (9 * lower_count) - STANDARD_ERROR_FACTOR / (3 * xp.sqrt(lower_count))
        lower = lower_count * xp.maximum(root, 0) ** 3
        return draw_weight * lower, draw_weight * upper_count * (
            1 - 1 / (9 * upper_count) + STANDARD_ERROR_FACTOR / (3 * xp.sqrt(upper_count))
        ) ** 3

    def bound_log_density(self, points: Array, support: Range) -> Array:
        """Return an upper bound [point] on a log density that decreases away from the draws.

        Such a density is at most its mean over any interval from the point to the nearest draws.
        This is applied on the unconstrained scale, since a density can increase towards a bound.
        """
        xp, draw_count, y = get_namespace(), len(self.values), support.unconstrain(points)
        positions = xp.searchsorted(self.values, points)[:, None]
        window_sizes = np.minimum(_WINDOW_SIZES, max(draw_count // 50, 1))
        log_bounds = []
        for index, has_neighbor in (
            (positions - window_sizes, positions > 0),
            (positions + window_sizes - 1, positions < draw_count),
        ):
            neighbors = self.values[xp.clip(index, 0, draw_count - 1)]
            lower = xp.minimum(neighbors, points[:, None])
            upper = xp.maximum(neighbors, points[:, None])
            lengths = xp.abs(support.unconstrain(neighbors) - y[:, None])
            means = self.bound_log_probability(*self.sum_weights(lower, upper))[..., 1] - xp.log(
                lengths
            )
            means = xp.where(lengths < np.inf, means, np.inf)
            log_bounds.append(xp.where(has_neighbor[:, 0], means.min(1), -np.inf))
        log_jacobian = xp.where(support.unbounded, 0, support.log_slope(y))
        return xp.where(xp.isinf(y), np.inf, xp.maximum(*log_bounds) - log_jacobian)
