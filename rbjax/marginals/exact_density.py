"""The density of a ψ that is the only coordinate, located without derivatives. Eager calls only."""

import dataclasses
from collections.abc import Callable

import numpy as np

from rbjax.density.laplace import LaplaceApproximation
from rbjax.density.level_sets import evaluate_log_density
from rbjax.density.starting_points import propose_starts_from_constants
from rbjax.marginals.scalar_slices import LocationScale
from rbjax.model.problem import LogDensity, Problem
from rbjax.numerics.backend import Array
from rbjax.numerics.rules import Estimate, Rule

_HALF_OFFSETS = np.geomspace(1e-9, 1e9, 511)
_SCAN_OFFSETS = np.r_[-_HALF_OFFSETS[::-1], 0, _HALF_OFFSETS]
_SCAN_COUNT = 8  # each scan brings the centre 20 times closer to the mode
_NEGLIGIBLE_DEPTH = 200.0  # below the mode; a lower local maximum is ignored
_MIN_RELATIVE_WIDTH = 1e-3  # of the shorter half-width, relative to the full width
_MIN_DIP = 1e-6  # in the log density, between two modes; a smaller one is rounding error


@dataclasses.dataclass(frozen=True)
class ExactDensity:
    """A `MarginalEstimator` for a density of y that needs no integration."""

    evaluate: Callable[[Array], Array]
    cost: int
    rules = (Rule("exact"),)
    modes = 1

    def translate(self, offset: Array, y_offset: Array) -> "ExactDensity":
        return ExactDensity(lambda y: self.evaluate(y - y_offset), self.cost)

    def integrate(self, y: Array, rule: Rule, target_error: float) -> Estimate:
        return Estimate.from_deterministic(self.evaluate(y))


def evaluate_coordinate(density: LogDensity, y: Array) -> Array:
    return evaluate_log_density(density, y[:, None])


def locate_single_mode(problem: Problem) -> LocationScale | None:
    """Return the mode and scale of a prior of one coordinate, or None unless it is unimodal."""
    density, centre = problem.marginal_prior, problem.start[0]
    for _ in range(_SCAN_COUNT):
        y = centre + _SCAN_OFFSETS
        values = evaluate_coordinate(density, y)
        best = values.argmax()
        depths = np.minimum(values[best] - values, _NEGLIGIBLE_DEPTH)
        for side in (depths[best::-1], depths[best:]):
            if not (side > np.maximum.accumulate(side) - _MIN_DIP).all() or side[-1] < 1:
                return None
        centre = y[best]
    # The shorter half-width keeps the panels narrow at the steep side of a skewed density.
    distances = abs(y[depths > 0.5] - centre)
    centres, widths = np.array([centre]), distances.min(keepdims=True)
    if not widths[0] > np.ptp(y[depths <= 0.5]) * _MIN_RELATIVE_WIDTH:
        return None  # the mode is at a discontinuity
    factor, zeros = widths[:, None, None], np.zeros(1)
    mode = LaplaceApproximation(centres[:, None], zeros, factor, 1 / factor, zeros, zeros == 0)
    has_other_peaks = len(propose_starts_from_constants(problem, density, mode))
    return None if has_other_peaks else LocationScale(centres, widths)
