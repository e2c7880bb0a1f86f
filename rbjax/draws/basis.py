"""Basis functions for a log density or a log ratio.

Small families of parametric terms give common distributions exactly. A cubic spline fits the
residual.
"""

import functools
from typing import NamedTuple

import numpy as np
import scipy

from rbjax.draws.empirical import WeightedEcdf
from rbjax.model.support import Range
from rbjax.numerics.backend import Array

_SPACING_EXPONENT = 0.6  # 0 gives knots at quantiles, and 1 evenly spaced knots
_MAX_THINNED_COUNT = 500

# The deviance penalty of each family of terms: -2 log of its unnormalised prior probability.
_COMMON_COSTS = {(): 0, ("x",): 5, ("x", "x²"): 7, ("s", "s²"): 12}
_UNBOUNDED_COSTS = {
    ("Cauchy",): 7,
    ("t",): 7,
    ("|x|",): 7,
    ("x", "x²", "t"): 14,
    ("s", "s²", "Cauchy"): 16,
}
_ONE_BOUND_COSTS = {
    ("d²",): 5,
    ("half Cauchy",): 7,
    ("log",): 7,
    ("log", "x"): 8,
    ("log", "y²"): 8,
    ("log", "1/d"): 9,
    ("log", "1/d²"): 9,
    ("log", "x", "x²"): 14,
    ("log", "s", "s²"): 16,
}
_TWO_BOUND_COSTS = {
    ("log",): 6,
    ("log above",): 6,
    ("log", "log above"): 8,
    ("log", "log above", "y²"): 14,
    ("log", "log above", "s", "s²"): 20,
}


class TermFamilies(NamedTuple):
    """The term indices of each family, padded to one length. `is_active` is False for padding."""

    terms: np.ndarray  # [family, term]
    is_active: np.ndarray
    costs: np.ndarray
    singular: np.ndarray  # [family, bound]: whether a term is infinite there


@functools.cache
def build_families(names: tuple[str, ...], bounded: tuple[bool, ...]) -> TermFamilies:
    costs = _COMMON_COSTS | [_UNBOUNDED_COSTS, _ONE_BOUND_COSTS, _TWO_BOUND_COSTS][sum(bounded)]
    max_term_count = max(map(len, costs))
    term_indices = [
        [*map(names.index, family), *[0] * (max_term_count - len(family))] for family in costs
    ]
    is_active = [np.arange(max_term_count) < len(family) for family in costs]
    has_log_term = np.array([["log" in family, "log above" in family] for family in costs])
    singular = has_log_term if all(bounded) else has_log_term[:, :1] & bounded
    return TermFamilies(
        np.array(term_indices), np.array(is_active), np.array([*costs.values()]), singular
    )


class ParametricBasis(NamedTuple):
    """Terms in y, the unconstrained ψ.

    x is ψ standardised and d its distance from a bound. s, the spline's coordinate, is finite at
    a bound and logarithmic in a tail.
    """

    support: Range
    bounded: tuple[bool, ...]
    median: Array  # y at the median
    scale: Array  # of ψ
    margins: np.ndarray  # [bound]: the distance to the 5% or the 95% quantile

    @classmethod
    def from_ecdf(cls, support: Range, ecdf: WeightedEcdf) -> "ParametricBasis":
        bounded = bool(support.lower > -np.inf), bool(support.upper < np.inf)
        quantiles = ecdf.get_quantile(np.array([0.05, 0.25, 0.5, 0.75, 0.95]))
        if not any(bounded):
            return cls(
                support, bounded, quantiles[2], (quantiles[3] - quantiles[1]) / 1.349, np.zeros(2)
            )
        distances = np.exp(_compute_log_distances(support, quantiles).clip(-600, 600))
        scale = abs(np.diff(distances[int(not bounded[0]), [1, 3]])[0]) / 1.349
        return cls(support, bounded, quantiles[2], scale, distances[[0, 1], [0, -1]])

    def evaluate_terms(self, y: Array) -> dict[str, np.ndarray]:
        if not any(self.bounded):
            x = (y - self.median) / self.scale
            s, square = np.arcsinh(x / 2), x * x
            terms = {"Cauchy": np.log1p(2.2 * square), "t": np.log1p(square / 3), "|x|": abs(x)}
            return {"s": s, "s²": s * s, "x": x, "x²": square, **terms}
        log_distances = _compute_log_distances(self.support, np.append(y, self.median))
        # Clipping prevents overflow in powers of a distance.
        distances = np.exp(
            np.clip(log_distances, log_distances[:, -1:] - 70, log_distances[:, -1:] + 70)
        )
        side = int(not self.bounded[0])
        x = (distances[side, :-1] - distances[side, -1]) / self.scale
        padded = distances + self.margins[:, None]
        s = (self.bounded * np.array([1, -1])) @ np.log(padded[:, :-1] / padded[:, -1:])
        s /= min(self.scale * (self.bounded @ (1 / padded[:, -1])), 1)
        terms = {"s": s, "s²": s * s, "x": x, "x²": x * x, "y²": (y - self.median) ** 2}
        terms["log"] = log_distances[side, :-1] - log_distances[side, -1]
        if all(self.bounded):
            return {**terms, "log above": log_distances[1, :-1] - log_distances[1, -1]}
        d = distances[side, :-1] / distances[side, -1]
        square = d * d
        terms |= {"d²": square, "half Cauchy": np.log1p(square)}
        return terms | {"1/d": 1 / d, "1/d²": 1 / square}


def _compute_log_distances(support: Range, y: Array) -> np.ndarray:
    """Return [bound, point]: log distances to the bounds, without rounding ψ near them."""
    width = support.upper - support.lower
    if width < np.inf:
        return np.log(width) - np.logaddexp(0, np.stack([-y, y]))
    return np.stack([y, 0 * y] if support.lower > -np.inf else [0 * y, -y])


def thin_points(points: Array) -> Array:
    """Return evenly spaced order statistics of sorted `points`, both extremes included."""
    interval_count = min(len(points) // 4, _MAX_THINNED_COUNT)
    return points[np.arange(interval_count + 1) * (len(points) - 1) // interval_count]


def select_knots(points: Array, interval_count: int, knot_density: np.ndarray) -> np.ndarray:
    """Return knots between quantile and uniform spacing, denser by `knot_density` [interval]."""
    steps = (points[1:] - points[:-1]) ** _SPACING_EXPONENT
    cumulative_steps = np.concatenate([[0], (steps * knot_density).cumsum()])
    interval_count = round(interval_count * cumulative_steps[-1] / steps.sum())
    levels = np.arange(interval_count + 1) * (cumulative_steps[-1] / interval_count)
    knots = np.asarray(np.interp(levels, cumulative_steps, points))
    knots[[0, -1]] = points[[0, -1]]
    return knots


def build_spline_basis(knots: np.ndarray) -> "scipy.interpolate.BSpline":
    """Return a cubic spline for each knot interval, whose third derivative is 0 elsewhere.

    Each is scaled by its interval's width, so that one ridge penalty suits features of any width.
    """
    widths = np.diff(knots)
    padded = np.concatenate([knots[0] - widths[0] * np.arange(3, 0, -1), knots])
    padded = np.concatenate([padded, knots[-1] + widths[-1] * np.arange(1, 4)])
    basis = scipy.interpolate.BSpline.construct_fast(padded, np.eye(len(knots) + 2), 3)
    third_derivatives = basis(knots[:-1] + widths / 2, 3) * widths[:, None] ** 3
    coefficients = np.linalg.solve(third_derivatives @ third_derivatives.T, third_derivatives)
    return scipy.interpolate.BSpline.construct_fast(padded, coefficients.T.copy(), 3)
