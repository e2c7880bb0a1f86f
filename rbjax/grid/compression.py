"""Low-rank compression: the log density at all nodes from its values at a few.

The relation is exact for an exponential family, and nearly so for a smooth likelihood. It is
estimated from the pilot sample, so each data set tests it at further nodes.
"""

from typing import NamedTuple

import numpy as np
import scipy

from rbjax.density.mode_search import draw_normals
from rbjax.grid.density import Data, LogJointDensity, evaluate_table
from rbjax.grid.guards import GUARD_ACCURACY
from rbjax.grid.pilot import Nodes, Pilot
from rbjax.numerics.backend import Array, get_epsilon, pytree_dataclass, static_field
from rbjax.numerics.batching import take_rows

_CHECK_COUNT = 3  # grid nodes at which the interpolated density is tested
_MIN_ROWS_PER_RANK = 3
_EXACT_RANK_GAP = 1e-5  # between consecutive pivots; an approximate relation has no such gap
_RELATIVE_RESIDUAL = 1e-3  # of the pilot's log densities, as a fraction of the tolerance
_RESIDUAL_FACTOR = 4  # the largest residual of any node, relative to those of the check nodes
_MAX_GUARD_RESIDUAL = 0.02  # as a fraction of the guard's median distance below the total
_ROUNDING_ULPS = 8
_FULL_ACCURACY_RANGE = 10.0  # further below the total, the allowed error grows in proportion
_GAUSSIAN_CHECK_DISTANCE = 10.0  # in posterior standard deviations


class Decomposition(NamedTuple):
    basis_indices: Array  # [rank]
    coefficients: Array  # [node, rank]
    squared_residuals: Array  # [node]; -1 for the basis
    is_exact: bool


class NodeSample(NamedTuple):
    """The pilot's log densities at the grid's nodes and then at its guards."""

    nodes: Nodes
    is_used: Array  # [node]: false where the density or the weight is zero
    log_densities: Array  # [node, data set]; 0 at an unused node
    log_shares: Array  # [node, data set]: the log mass, relative to the total
    grid_node_count: int
    ray_end_indices: Array  # the farthest guards


@pytree_dataclass
class Compression:
    """Evaluates the density directly at a basis of nodes, at check nodes and at Gaussian checks."""

    density: LogJointDensity
    direct_nodes: Nodes
    direct_medians: Array  # [direct node]
    coefficients: Array | None  # [node, rank]; None where every node is evaluated directly
    error_checks: Array  # [check, direct node]: combinations that are zero if the relation holds
    guard_checks: Array  # the same at the guards, where magnitudes under 1 are accepted
    node_count: int = static_field()
    is_exact: bool = static_field()

    def evaluate(self, data: Data) -> tuple[Array, Array, Array]:
        """Log densities less their medians [node, data set], their error, and guard validity."""
        direct = evaluate_table(self.density, data, *self.direct_nodes[:2])
        error = _ROUNDING_ULPS * get_epsilon() * abs(direct).min(0)
        direct -= self.direct_medians[:, None]
        checked = direct[len(direct) - self.error_checks.shape[1] :]
        error += abs(self.error_checks @ checked).max(0, initial=0.0)
        has_valid_guards = (abs(self.guard_checks @ checked) < 1).all(0)
        if self.coefficients is None:
            return direct[: self.node_count], error, has_valid_guards
        return self.coefficients @ direct[: self.coefficients.shape[1]], error, has_valid_guards


def compute_interpolative_decomposition(matrix: Array, max_residual: float) -> Decomposition | None:
    """matrix ≈ coefficients @ matrix[basis_indices], by QR with column pivoting of the transpose.

    Args:
        matrix: [node, data set].
        max_residual: The largest root mean square residual of any node.

    Returns:
        None if the rank is too high to save work, or to be estimated from so few data sets.
    """
    node_count, row_count = matrix.shape
    upper, order = scipy.linalg.qr(matrix.T, mode="r", pivoting=True, check_finite=False)
    # A short stack repeats its rows in the pilot, which would pass for an exact relation.
    distinct_count = len(np.unique(matrix.sum(0)))
    max_rank = min(distinct_count // _MIN_ROWS_PER_RANK, node_count // 2 - _CHECK_COUNT)
    pivots = abs(upper.diagonal()[: max(max_rank + 1, 1)]) / row_count**0.5
    if not pivots[0] or not (pivots[1:] < max_residual).any():
        return None
    rank = 1 + int((pivots[1:] < max_residual).argmax())
    basis = order[:rank]
    squared_residuals = (upper[rank:] ** 2).sum(0)[np.argsort(order)]
    squared_residuals[basis] = -1
    coefficients = matrix @ np.linalg.pinv(matrix[basis], rcond=get_epsilon())
    is_exact = bool(pivots[rank] < _EXACT_RANK_GAP * pivots[rank - 1])
    return Decomposition(basis, coefficients, squared_residuals, is_exact)


def compress_nodes(pilot: Pilot, sample: NodeSample, tolerance: float) -> Compression:
    node_count, is_used = len(sample.is_used), sample.is_used
    medians = np.median(sample.log_densities, 1)
    is_guard = np.arange(node_count) >= sample.grid_node_count
    distances = np.where(is_used[:, None], -sample.log_shares, 0.0).clip(_FULL_ACCURACY_RANGE)
    max_residual = _RELATIVE_RESIDUAL * tolerance
    scales = distances.min(1) * np.where(
        is_guard, GUARD_ACCURACY / max_residual, 1 / _FULL_ACCURACY_RANGE
    )
    decomposition = compute_interpolative_decomposition(
        (sample.log_densities - medians[:, None]) / scales[:, None], max_residual
    )
    coefficients, error_checks, guard_checks = None, np.zeros((0, 0)), np.zeros((0, 0))
    indices = np.where(is_used, np.arange(node_count), is_used.argmax())
    if decomposition is not None:
        basis, ray_ends = decomposition.basis_indices, sample.ray_end_indices
        coefficients = decomposition.coefficients * scales[:, None] / scales[basis]
        checks = _select_check_nodes(decomposition, np.flatnonzero(is_used & ~is_guard))
        indices = np.concatenate([basis, checks, ray_ends])
        residuals = np.hstack([coefficients, np.zeros((node_count, len(indices) - len(basis)))])
        residuals = (residuals[indices] - np.eye(len(indices)))[len(basis) :]
        error_checks = _RESIDUAL_FACTOR * residuals[:_CHECK_COUNT] / scales[checks, None]
        limits = _MAX_GUARD_RESIDUAL * np.median(distances[ray_ends], 1)
        guard_checks = residuals[_CHECK_COUNT:] / limits[:, None]
    gaussian_nodes, gaussian_checks = _build_gaussian_checks(pilot)
    gaussian_count = len(gaussian_nodes.x)
    return Compression(
        pilot.density,
        Nodes(
            *map(np.concatenate, zip(take_rows(sample.nodes, indices), gaussian_nodes, strict=True))
        ),
        np.pad(medians[indices], (0, gaussian_count)),
        coefficients,
        scipy.linalg.block_diag(error_checks, gaussian_checks),
        np.pad(guard_checks, [(0, 0), (0, gaussian_count)]),
        node_count,
        decomposition is not None and decomposition.is_exact,
    )


def _select_check_nodes(decomposition: Decomposition, candidates: Array) -> Array:
    """The worst-fitting node in each part of the candidates; neighbours would be redundant."""
    parts = np.array_split(candidates, _CHECK_COUNT)
    return np.array([part[decomposition.squared_residuals[part].argmax()] for part in parts])


def _build_gaussian_checks(pilot: Pilot) -> tuple[Nodes, Array]:
    """Nodes that differ only in the Gaussian coordinates, and their differences from the first.

    The profile is the same at all of them only if a data set has the pilot's curvature. A relative
    change ε in the curvature shows as about 50 ε, and changes the integral by ε / 2.
    """
    block = list(pilot.density.gaussian_indices)
    # Away from the centre, where an interaction with a coordinate near 0 would vanish.
    reference = pilot.build_nodes((pilot.center + pilot.modes.x.std(0))[None])
    if not block:
        return take_rows(reference, np.zeros(0, int)), np.zeros((0, 0))
    first, second = _GAUSSIAN_CHECK_DISTANCE * draw_normals(2, len(block), 5)
    nodes = take_rows(reference, np.zeros(4, int))
    nodes.x[1:, block] += np.stack([first, -first, second]) @ reference.covariance_root[0]
    return nodes, np.eye(4)[1:] - np.eye(4)[0]
