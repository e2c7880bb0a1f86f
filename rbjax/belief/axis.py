"""The transformed coordinate t in which log densities are tabulated."""

import numpy as np

from rbjax.model.support import Range
from rbjax.numerics.backend import Array, cond, get_epsilon, get_namespace, pytree_dataclass


@pytree_dataclass
class AxisTransform:
    """A bijection from the support of ψ to ℝ that makes power-law tails log-linear.

    With y the unconstrained value of ψ, t = y - centre if ψ has a bound, and t = asinh((y - centre)
    / width) otherwise.
    """

    range: Range
    centre: Array
    width: Array

    def y_to_t(self, y: Array) -> Array:
        shifted = y - self.centre
        return cond(
            self.range.unbounded,
            lambda: get_namespace().arcsinh(shifted / self.width),
            lambda: shifted,
        )

    def y(self, t: Array) -> Array:
        offset = cond(self.range.unbounded, lambda: self.width * get_namespace().sinh(t), lambda: t)
        return self.centre + offset

    def of_psi(self, psi: Array) -> Array:
        return self.y_to_t(self.range.unconstrain(psi))

    def psi(self, t: Array) -> Array:
        return self.range.constrain(self.y(t))

    def log_dy(self, t: Array) -> Array:
        """Return log(dy/dt)."""
        xp = get_namespace()
        return cond(
            self.range.unbounded,
            lambda: xp.logaddexp(t, -t) + xp.log(self.width / 2),
            lambda: 0 * t,
        )

    def log_dpsi(self, t: Array) -> Array:
        """Return log(dψ/dt)."""
        return cond(
            self.range.unbounded,
            lambda: self.log_dy(t),
            lambda: self.range.log_slope(self.centre + t),
        )

    def rounding(self, unit: Array) -> Array:
        """Return the rounding error of t near the centre, relative to the scale `unit`."""
        magnitude = abs(self.centre)
        return get_epsilon() * (
            1
            + get_namespace().where(
                self.range.unbounded, magnitude / self.width, (magnitude + 1) / unit
            )
        )

    def limits(self) -> Array:
        """Return the range of t in which ψ neither overflows nor rounds to a bound."""
        xp, eps = get_namespace(), get_epsilon()
        max_extent = -3.0 * np.log(eps)
        ends = xp.stack([self.range.lower, self.range.upper])
        span = ends[1] - ends[0]
        log_min_distance = xp.log(abs(ends) * eps**0.7 / xp.where(span < np.inf, span, 1.0))
        extent = xp.where(xp.isfinite(ends), xp.minimum(-log_min_distance, max_extent), max_extent)
        bounded_limits = extent * np.array([-1.0, 1.0]) - self.centre
        return xp.where(
            self.range.unbounded, 0.7 * np.array([-max_extent, max_extent]), bounded_limits
        )
