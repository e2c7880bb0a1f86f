"""The coordinates of a grid, and the posterior modes of a pilot sample of data sets in them."""

import dataclasses
from typing import NamedTuple

import numpy as np

from rbjax.density.level_sets import evaluate_with_gradient
from rbjax.density.mode_search import draw_normals
from rbjax.grid.density import Data, LogJointDensity
from rbjax.grid.mode_search import Modes, ModeSearch, SearchResult
from rbjax.grid.pivots import Pivot, project_onto_slices, select_pivot
from rbjax.model.support import Range
from rbjax.numerics.backend import Array, get_epsilon
from rbjax.numerics.batching import map_in_batches, take_rows

NODES_PER_CALL = 256
_MAX_AXES = 3
_MIN_CONVERGED_FRACTION = 0.8
_GAUSSIAN_TEST_DISTANCES = 10.0, 1e3  # in posterior standard deviations


class LocationScale(NamedTuple):
    """Laplace approximations in grid coordinates. Each field is [axis, mode]."""

    location: Array
    scale: Array  # the marginal standard deviation
    conditional_scale: Array  # given the other axes; for ψ it is the marginal one


class Nodes(NamedTuple):
    x: Array  # [node, coordinate]
    covariance_root: Array  # [node, Gaussian, Gaussian]: R with RᵀR the block's covariance
    log_volume: Array  # [node]: the Jacobian times the Gaussian integral; -inf off the slice


class Pilot(NamedTuple):
    """Axis 0 of the grid is the unconstrained ψ, and the others are nuisance coordinates."""

    search: ModeSearch
    density: LogJointDensity  # with its Gaussian block
    data: Data
    support: Range
    pivot: Pivot | None  # None where ψ is a coordinate
    axis_indices: list[int]  # the coordinate that ψ replaces, then the nuisance coordinates
    modes: Modes  # the highest of each data set
    search_result: SearchResult

    @property
    def center(self) -> Array:
        return np.median(self.modes.x, 0)

    def to_grid(self, x: Array, precision: Array) -> LocationScale:
        """The delta method. The result is NaN where a precision is not positive definite."""
        jacobian = np.tile(np.eye(x.shape[1])[self.axis_indices], (len(x), 1, 1))
        location = x[:, self.axis_indices]
        if self.pivot is not None:
            values, gradients = evaluate_with_gradient(self.pivot.psi, x)
            location[:, 0] = self.support.unconstrain(values)
            jacobian[:, 0] = gradients / np.exp(self.support.log_slope(location[:, :1]))
        covariance = jacobian @ _invert(precision) @ jacobian.swapaxes(1, 2)
        scale = np.sqrt(np.einsum("nii->in", covariance))
        conditional_scale = np.einsum("nii->in", _invert(covariance)) ** -0.5
        return LocationScale(location.T, scale, np.vstack([scale[:1], conditional_scale[1:]]))

    def from_grid(self, locations: Array) -> tuple[Array, Array]:
        """The flat vectors at locations [node, axis], and the log Jacobians of that map."""
        center, y = self.center, locations[:, 0]
        x = np.tile(center, (len(y), 1))
        x[:, self.axis_indices] = locations
        if self.pivot is None:
            return x, np.zeros(len(y))
        x[:, self.pivot.index] = center[self.pivot.index]
        arguments = x, self.support.constrain(y)
        x, log_jacobian = map_in_batches(
            project_onto_slices, (self.pivot,), arguments, NODES_PER_CALL
        )
        return x, log_jacobian + self.support.log_slope(y)

    def build_nodes(self, x: Array, log_jacobian: Array | float = 0.0) -> Nodes:
        """Factorises the Gaussian block at each point, once for all data sets."""
        block = list(self.density.gaussian_indices)
        if not block:
            return Nodes(x, np.zeros((len(x), 0, 0)), log_jacobian + np.zeros(len(x)))
        precision = self.search.evaluate_precisions(self.data, np.zeros(len(x), int), x)
        scale, correlation = _standardize(precision[:, block][..., block])
        eigenvalues, eigenvectors = np.linalg.eigh(correlation)
        roots = eigenvectors.swapaxes(1, 2) * scale[:, None] / np.sqrt(eigenvalues)[..., None]
        log_volume = (np.log(scale) + np.log(2 * np.pi / eigenvalues) / 2).sum(1) + log_jacobian
        roots = np.where(np.isfinite(roots), roots, 0.0)
        return Nodes(x, roots, np.where(np.isfinite(log_volume), log_volume, -np.inf))

    def locate_prior_modes(self) -> LocationScale:
        """The prior's modes. A flat coordinate takes its location and scale from the posteriors."""
        modes, is_flat = self.search.prior.modes, self.search.problem.structure.flat
        typical = np.median(np.einsum("nii->ni", self.modes.precision), 0)
        precision = modes.inverse.swapaxes(1, 2) @ modes.inverse + np.diag(typical * is_flat)
        located = self.to_grid(np.where(is_flat, self.center, modes.x), precision)
        is_known = modes.converged & np.isfinite(located).all((0, 1))
        return LocationScale(*(field[:, is_known] for field in located))


def _standardize(matrices: Array) -> tuple[Array, Array]:
    """Scales s and matrices s M s with a unit diagonal. Undefined entries become zero."""
    scale = np.einsum("nii->ni", matrices) ** -0.5
    scaled = matrices * scale[:, None] * scale[..., None]
    return scale, np.where(np.isfinite(scaled), scaled, 0.0)


def _invert(matrices: Array) -> Array:
    """Inverses of symmetric matrices, or NaN for those that are not positive definite."""
    scale, scaled = _standardize(matrices)
    eigenvalues, eigenvectors = np.linalg.eigh(scaled)
    inverse_eigenvalues = np.where(eigenvalues > 1e-9, 1 / eigenvalues, np.nan)
    inverses = (eigenvectors * inverse_eigenvalues[:, None]) @ eigenvectors.swapaxes(1, 2)
    return inverses * scale[:, None] * scale[..., None]


def run_pilot(search: ModeSearch, data: Data, support: Range) -> Pilot | None:
    """None if the grid needs too many axes, or no coordinate parameterises the slices of ψ."""
    structure = search.problem.structure
    if structure.quantity_mask.sum() > _MAX_AXES:
        return None
    result = search.find_modes(data)
    modes = _select_highest_modes(result)
    scales = np.sqrt(np.einsum("nii->ni", _invert(modes.precision)))
    is_usable = modes.has_converged & np.isfinite(scales).all(1)
    if is_usable.mean() < _MIN_CONVERGED_FRACTION or not is_usable[0]:
        return None
    row_index = np.resize(np.flatnonzero(is_usable), len(is_usable))
    data, modes, scales = take_rows((data, modes, scales), row_index)
    gaussian_indices = _find_gaussian_block(search, data, modes, scales)
    pivot, psi_index = None, int(structure.quantity_mask.argmax())
    if structure.kind != "coordinate":
        perturbed = modes.x + draw_normals(len(modes.x), structure.size, 3) * (
            3 * scales + modes.x.std(0)
        )
        pivot = select_pivot(
            search.problem, np.concatenate([modes.x, perturbed]), ~structure.discrete
        )
        if pivot is None:
            return None
        psi_index = pivot.index
    nuisance = [i for i in range(structure.size) if i not in (psi_index, *gaussian_indices)]
    if len(nuisance) >= _MAX_AXES:
        return None
    density = dataclasses.replace(search.density, gaussian_indices=gaussian_indices)
    pilot = Pilot(search, density, data, support, pivot, [psi_index, *nuisance], modes, result)
    return pilot if np.isfinite(pilot.to_grid(modes.x, modes.precision)).all() else None


def _select_highest_modes(result: SearchResult) -> Modes:
    posterior_modes = take_rows(result.secondary, result.secondary.prior_power == 1)
    modes = Modes(*map(np.concatenate, zip(result.primary, posterior_modes, strict=True)))
    order = np.argsort(-modes.log_density)
    return take_rows(modes, order[np.unique(modes.row_index[order], return_index=True)[1]])


def _find_gaussian_block(
    search: ModeSearch, data: Data, modes: Modes, scales: Array
) -> tuple[int, ...]:
    """Coordinates whose curvature depends neither on themselves nor on the pilot's data.

    Their integral is then exact. `Grid` tests the same property on every data set.
    """
    structure, prior_modes = search.problem.structure, search.prior.modes
    other_rows = np.roll(np.arange(len(modes.x)), 1)
    is_multimodal = np.ptp(prior_modes.x, axis=0) > 0.1 * prior_modes.scale.min(0)
    is_eligible = ~structure.quantity_mask & ~(is_multimodal & ~structure.flat)
    directions = draw_normals(len(modes.x), structure.size, 4) * (scales + modes.x.std(0))
    diagonal_scale = _standardize(modes.precision)[0]

    def is_gaussian(block: Array, distance: float) -> bool:
        moved = modes.x + block * distance * directions
        change = abs(search.evaluate_precisions(data, other_rows, moved) - modes.precision)
        relative = change * diagonal_scale[:, None] * diagonal_scale[..., None]
        return bool((relative[:, block][..., block] < 1e3 * get_epsilon()).all())

    block = np.zeros(structure.size, bool)
    for site_index in np.argsort([-site.size for site in structure.sites], kind="stable"):
        wider = block | ((structure.site_index == site_index) & is_eligible)
        if (wider > block).any() and all(is_gaussian(wider, d) for d in _GAUSSIAN_TEST_DISTANCES):
            block = wider
    return tuple(np.flatnonzero(block).tolist())
