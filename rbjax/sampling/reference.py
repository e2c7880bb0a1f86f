"""A tabulated density of ψ, as the reference against which another one is sampled."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from rbjax.belief.axis import AxisTransform
from rbjax.belief.continuous import LOG_DENSITY_CUTOFF, DensityEvaluator
from rbjax.belief.density_table import (
    POSTERIOR,
    DensityTable,
    build_density_table,
    evaluate_quadratics,
)
from rbjax.numerics import chebyshev
from rbjax.numerics.backend import Array, pytree_dataclass

_SECANT_EDGES = np.arange(-16.0, 17.0, 2)  # in scales; beyond them the log density is linear


@pytree_dataclass
class WindowCoordinate:
    """s = asinh((y - center) / width), along which a tail that falls as a power is linear."""

    quantity: Any  # the model's coordinates -> y
    center: Array
    width: Array

    def __call__(self, x: Array) -> Array:
        return jnp.arcsinh((self.quantity(x) - self.center) / self.width)

    @property
    def cost(self) -> int:
        return self.quantity.cost

    def to_y(self, s: np.ndarray) -> np.ndarray:
        return self.center + self.width * np.sinh(s)

    def from_y(self, y: np.ndarray) -> np.ndarray:
        return np.arcsinh((y - self.center) / self.width)


@dataclasses.dataclass(frozen=True)
class Reference:
    """The second density of `table`, with linear tails along the table's coordinate t."""

    table: DensityTable
    evaluator: DensityEvaluator | None  # extends the table
    coordinate: WindowCoordinate

    @property
    def panel_edges(self) -> np.ndarray:
        return self.table.edges[1 : -1 : chebyshev.CELLS]

    @property
    def tail_slopes(self) -> np.ndarray:
        """[left or right], outward."""
        edges = self.table.edges
        return self.table.density[[0, -1], POSTERIOR, 1] / (edges[[0, -1]] - edges[[1, -2]])

    def to_t(self, s: np.ndarray) -> np.ndarray:
        return self.table.axis.y_to_t(self.coordinate.to_y(s))

    def to_s(self, t: np.ndarray) -> np.ndarray:
        return self.coordinate.from_y(self.table.axis.y(t))

    def extend(self, s: np.ndarray) -> "Reference":
        """Return a reference that is accurate over the range of `s`."""
        if self.evaluator is None or not s.size:
            return self
        ends = self.to_t(np.array([s.min(), s.max()]))
        if self.table.is_trusted_at(self.table.locate(ends)).all():
            return self
        table = self.evaluator.extend_table(LOG_DENSITY_CUTOFF, ends)
        return dataclasses.replace(self, table=table)

    def interpolate(self, t: np.ndarray) -> np.ndarray:
        """Return the log density of t."""
        inside = np.clip(t, self.panel_edges[0], self.panel_edges[-1])
        values = evaluate_quadratics(self.table.density[:, POSTERIOR], self.table.locate(inside))
        return values + abs(t - inside) * self.tail_slopes[1 * (t > inside)]

    def compute_log_density(self, s: np.ndarray) -> np.ndarray:
        t, log_slope = self.to_t(s), np.logaddexp(s, -s) + np.log(self.coordinate.width / 2)
        return self.interpolate(t) + log_slope - self.table.axis.log_dy(t)

    def compute_log_masses(self, s: np.ndarray) -> np.ndarray:
        """Return the log masses between the increasing values `s`."""
        t = self.to_t(s)
        masses = self.table.log_masses(self.table.locate(t))[1:-1, POSTERIOR]
        is_in_tail = (t[:-1] < self.panel_edges[0]) | (t[1:] > self.panel_edges[-1])
        midpoint_rule = self.interpolate((t[1:] + t[:-1]) / 2) + np.log(np.diff(t))
        return np.where(is_in_tail, midpoint_rule, masses)


def build_secant_table(axis: AxisTransform, scale: float) -> DensityTable:
    """Return the table of a hyperbolic secant density of t, a reference with heavy tails."""
    bounds = np.stack([_SECANT_EDGES[:-1], _SECANT_EDGES[1:]], 1)
    nodes, zeros = bounds[:, :1] + np.diff(bounds) * chebyshev.NODES(), np.zeros(len(bounds))
    values = np.stack([-np.logaddexp(nodes, -nodes), 0 * nodes], 1)
    is_smooth, slopes = np.ones((len(bounds), 2), bool), np.array([[-1 / scale, 0.0]] * 2)
    return build_density_table(
        axis, scale * bounds, values, is_smooth, slopes, zeros, zeros == 0, np.zeros(2)
    )
