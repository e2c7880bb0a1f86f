"""The density of a ψ that is a scale mixture of normals, as under a horseshoe prior.

If some coordinates z are jointly normal given the others w, and ψ is affine in z, then ψ given w is
normal. With a constant mean c, f(y) = ∫ p(w) N(y; c, σ(w)) dw. This integrand has no funnel, and
needs only gradients. Its nodes follow one fitted proposal for each band of log |y - c|, so the
relative error is small at the pole and in the tails too. Eager calls only.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rbjax.compiler.function import Function
from rbjax.density.level_sets import evaluate_with_gradient
from rbjax.density.mode_search import draw_normals
from rbjax.model.problem import Problem
from rbjax.numerics.backend import Array, get_epsilon
from rbjax.numerics.importance_sampling import (
    Proposal,
    adapt_proposal,
    build_standard_proposal,
    draw_from_proposal,
    estimate_from_weights,
)
from rbjax.numerics.quadrature import build_centered_rule
from rbjax.numerics.rules import Estimate, Rule, normalize_log_terms
from rbjax.report.progress import advance_progress

_PROBE_COUNT, _PROBE_LENGTHS = 8, np.geomspace(0.3, 1e5, 8)  # of the test for normality
_TOLERANCE_EXPONENT = 0.6  # of machine epsilon, for the relative tolerance of that test
# The following constants are empirical.
_MAX_MIXING_DIMENSION = 8
_PILOT_COUNT = 512  # nodes in one round of adaptation
_ROUND_COUNTS = 2, 8  # from a similar proposal, and from the standard one
# The centres of the bands, in log |y - c| relative to the scale at the mode. The integrand changes
# slowly toward the pole, and far in a tail the tolerance is larger.
_BAND_CENTRES = np.r_[-21:0:3, 0:12, 12:100:2]
_FIRST_BAND = int(abs(_BAND_CENTRES).argmin())
_RANDOM_RULES = tuple(Rule("fitted", 2**power) for power in (12, 13, 15))  # from two dimensions on
_LINE_RULES = Rule("trapezoid", 257), Rule("trapezoid", 4097)
_LINE_EXTENT = 18.0  # the step of a trapezoid rule times its nodes on each side
_MAX_LOCATION_SHIFT = 1e-3  # of a component's mean from c, in its standard deviations
# Pivots of the precision matrix, in machine epsilons times its diagonal. A node with a pivot below
# the first is dropped. The weight of those below the second counts as error, in place of theirs.
_MIN_PIVOT, _MIN_RELIABLE_PIVOT = 1e2, 1e5


class _Components(NamedTuple):
    """The normal distributions of ψ at values of w."""

    log_weight: np.ndarray
    location: np.ndarray
    log_scale: np.ndarray
    is_ill_conditioned: np.ndarray

    def compute_log_terms(self, log_distance: np.ndarray) -> np.ndarray:
        """Return the weighted log densities at `log_distance` from the location."""
        exponent = np.exp(2 * (log_distance - self.log_scale)) / 2
        return np.fmax(self.log_weight - self.log_scale - exponent, -np.inf)


@dataclasses.dataclass(frozen=True)
class _NormalBlock:
    density: Function
    psi: Function
    origin: np.ndarray
    is_normal: np.ndarray  # [coordinate]: z. The others are w.

    @property
    def cost(self) -> int:
        return 3 * (int(self.is_normal.sum()) + 1) * self.density.cost

    def condition(self, offsets: np.ndarray) -> _Components:
        """Integrate out z at `offsets` [..., mixing coordinate] of w from the origin."""
        axes, shape = np.eye(len(self.origin)), offsets.shape[:-1]
        x, size = self.origin + offsets @ axes[~self.is_normal], int(self.is_normal.sum())
        advance_progress(self.cost * x[..., 0].size)
        steps = np.vstack([0 * self.origin, axes[self.is_normal]])
        values, gradients = evaluate_with_gradient(self.density, x[..., None, :] + steps)
        psi, slopes = evaluate_with_gradient(self.psi, x)
        gradients = gradients[..., self.is_normal]
        # Elimination of the precision P from [[P, B], [Bᵀ, 0]] leaves -Bᵀ P⁻¹ B.
        matrix = np.zeros((*shape, size + 2, size + 2))
        matrix[..., :size, :size] = gradients[..., :1, :] - gradients[..., 1:, :]
        border = np.stack([gradients[..., 0, :], slopes[..., self.is_normal]], -2)
        matrix[..., size:, :size], matrix[..., :size, size:] = border, border.swapaxes(-1, -2)
        diagonal, pivots = matrix.diagonal(0, -2, -1)[..., :size], np.zeros((*shape, size))
        for index in range(size):
            pivots[..., index] = matrix[..., 0, 0]
            multipliers = matrix[..., 1:, :1] / matrix[..., :1, :1]
            matrix = matrix[..., 1:, 1:] - multipliers * matrix[..., :1, 1:]
        min_pivot = (pivots / abs(diagonal)).min(-1) / get_epsilon()
        log_weight = values[..., 0] - (matrix[..., 0, 0] + np.log(pivots).sum(-1)) / 2
        log_scale = np.log(-matrix[..., 1, 1]) / 2
        is_valid = (min_pivot > _MIN_PIVOT) & np.isfinite(log_weight + log_scale)
        return _Components(
            np.where(is_valid, log_weight, -np.inf),
            psi - matrix[..., 0, 1],
            np.where(is_valid, log_scale, 0.0),
            min_pivot < _MIN_RELIABLE_PIVOT,
        )

    def is_conditionally_normal(self) -> bool:
        """Test that the log density is quadratic in z, and ψ affine, along lines of all lengths."""
        size, tolerance = len(self.origin), get_epsilon() ** _TOLERANCE_EXPONENT
        steps = _PROBE_LENGTHS[:, None, None] * draw_normals(_PROBE_COUNT, size, 1) * self.is_normal
        x = self.origin + draw_normals(_PROBE_COUNT, size, 0) * ~self.is_normal
        x = x + np.multiply.outer([0.0, 1.0, -2.0], steps)
        values, gradients = evaluate_with_gradient(self.density, x)
        psi, psi_gradients = evaluate_with_gradient(self.psi, x)
        slopes, psi_slopes = (gradients * steps).sum(-1), (psi_gradients * steps).sum(-1)
        zero_sums = [
            [2 * slopes[1], slopes[2], -3 * slopes[0]],
            [values[0], -values[1], slopes[0] / 2, slopes[1] / 2],
            [values[0], -values[2], -slopes[0], -slopes[2]],
            [psi[0], -psi[1], psi_slopes[0]],
            [psi[0], -psi[2], -2 * psi_slopes[0]],
        ]
        return np.isfinite(values + psi).all() and all(
            (abs(sum(terms)) <= tolerance * np.abs(terms).sum(0)).all() for terms in zero_sums
        )


@dataclasses.dataclass(frozen=True, eq=False)
class ScaleMixture:
    """A `MarginalEstimator`. The origin of `block` is at the mode of w."""

    block: _NormalBlock
    centre: float
    scale: float  # of ψ, at the mode of w
    _proposals: dict[int, Proposal] = dataclasses.field(default_factory=dict)
    _nodes: dict[tuple[int, int], _Components] = dataclasses.field(default_factory=dict)
    modes = 1

    @property
    def dimension(self) -> int:
        return int((~self.block.is_normal).sum())

    @property
    def rules(self) -> tuple[Rule, ...]:
        if self.dimension < 2:
            return _LINE_RULES if self.dimension else (Rule("exact"),)
        return _RANDOM_RULES[self.dimension > 2 :]

    @property
    def cost(self) -> int:
        """The slices of about three panels share the evaluations of the density."""
        return 20 + self.block.cost // 36

    def translate(self, offset: Array, y_offset: Array) -> "ScaleMixture":
        block = dataclasses.replace(self.block, origin=self.block.origin + offset)
        return ScaleMixture(block, self.centre + y_offset, self.scale)

    def integrate(self, y: Array, rule: Rule, target_error: float) -> Estimate:
        if not self.dimension:
            return Estimate.from_deterministic(-(((y - self.centre) / self.scale) ** 2) / 2)
        log_distances = np.log(abs(y - self.centre))
        bands = abs(log_distances[:, None] - np.log(self.scale) - _BAND_CENTRES).argmin(1)
        result = Estimate.from_deterministic(np.zeros(len(y)))
        for band in np.unique(bands).tolist():
            nodes, rows = self._get_nodes(band, rule.size), bands == band
            log_terms = nodes.compute_log_terms(log_distances[rows, None])
            estimate = (estimate_from_weights if rule.random else _sum_trapezoid_terms)(log_terms)
            for field, values in zip(result, estimate, strict=True):
                field[rows] = values
            is_unreliable = nodes.is_ill_conditioned | ~_is_centred(nodes, self.centre)
            fractions = np.exp(log_terms[:, is_unreliable] - estimate.value[:, None])
            result.deterministic_error[rows] += np.nansum(fractions, 1)
        return result

    def _get_proposal(self, band: int) -> Proposal:
        """Adapt the proposal of the next band toward the first, as its integrand is similar."""
        log_distance = np.log(self.scale) + _BAND_CENTRES[band]

        def evaluate_integrand(offsets: Array) -> Array:
            return self.block.condition(offsets).compute_log_terms(log_distance)

        if band not in self._proposals:
            step = int(np.sign(_FIRST_BAND - band))
            start = self._get_proposal(band + step) if step else None
            self._proposals[band] = _fit_proposal(evaluate_integrand, self.dimension, start)
        return self._proposals[band]

    def _get_nodes(self, band: int, count: int) -> _Components:
        if (band, count) not in self._nodes:
            proposal = self._get_proposal(band)
            if self.dimension > 1:
                (offsets,), (log_weights,) = draw_from_proposal(proposal, count, 0)
            else:
                points, log_weights = build_centered_rule(_LINE_EXTENT / (count // 2), count // 2)
                offsets = proposal.mean + points[:, None] * proposal.root[0]
                log_weights = log_weights + np.log(proposal.root.item())
            nodes = self.block.condition(offsets)
            self._nodes[band, count] = nodes._replace(log_weight=nodes.log_weight + log_weights)
        return self._nodes[band, count]


def build_scale_mixture(problem: Problem) -> ScaleMixture | None:
    """Return the estimator for the marginal prior of ψ, or None if that is no such mixture.

    All coordinates of `problem` must be continuous, and have a proper prior.
    """
    size = len(problem.start)
    block = _NormalBlock(
        problem.marginal_prior.function, problem.psi, problem.start, np.zeros(size, bool)
    )
    is_real = (problem.lower == -np.inf) & (problem.upper == np.inf)
    for index in sorted(np.flatnonzero(is_real), key=lambda i: ~problem.structure.quantity_mask[i]):
        enlarged = dataclasses.replace(
            block, is_normal=block.is_normal | (np.arange(size) == index)
        )
        block = enlarged if enlarged.is_conditionally_normal() else block
    dimension = int((~block.is_normal).sum())
    if dimension == size or dimension > _MAX_MIXING_DIMENSION:
        return None
    offsets = np.zeros((1, 0))
    if dimension:
        proposal = _fit_proposal(lambda w: block.condition(w).log_weight, dimension)
        offsets = np.vstack(
            [draw_from_proposal(proposal, _PILOT_COUNT, 0)[0][0], np.zeros(dimension)]
        )
    nodes = block.condition(offsets)
    best = nodes.log_weight.argmax()
    is_typical = nodes.log_weight > nodes.log_weight[best] - dimension - 1
    is_typical &= ~nodes.is_ill_conditioned
    if not (is_typical[best] and _is_centred(nodes, nodes.location[best])[is_typical].all()):
        return None
    x = block.origin + offsets @ np.eye(size)[~block.is_normal]
    slopes = evaluate_with_gradient(block.psi, x[is_typical])[1][:, block.is_normal]
    if not (slopes @ slopes[0] > 0).all():
        return None  # σ has a zero, as in a product a·b, around which the integrand is singular
    block = dataclasses.replace(block, origin=x[best])
    return ScaleMixture(block, nodes.location[best], np.exp(nodes.log_scale[best]))


def _sum_trapezoid_terms(log_terms: np.ndarray) -> Estimate:
    """The error is the change when every second node is dropped, plus the weight of the ends."""
    value, weights = normalize_log_terms(log_terms)
    change = abs(weights[:, ::2].sum(1) - weights[:, 1::2].sum(1))
    return Estimate.from_deterministic(value, change + weights[:, [0, -1]].sum(1))


def _is_centred(nodes: _Components, centre: float) -> np.ndarray:
    return abs(nodes.location - centre) <= _MAX_LOCATION_SHIFT * np.exp(nodes.log_scale)


def _fit_proposal(
    log_density: Callable[[Array], Array], dimension: int, start: Proposal | None = None
) -> Proposal:
    proposal = start or build_standard_proposal(1, dimension)
    return adapt_proposal(log_density, proposal, _PILOT_COUNT, [0] * _ROUND_COUNTS[not start])
