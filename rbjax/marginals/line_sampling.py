"""Line and directional sampling, for slices that have no single mode, such as spheres and corners.

A point drawn from the proposal q selects a path, which meets the slice at x. Then
p(y) = E[p(x) · |ds/dy| / q(path)], where q(path) is the integral of q along the path. The proposal
is a Student t mixture, fitted to each slice by adaptive importance sampling.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from rbjax.density.level_sets import UnconstrainedQuantity, select_batch_size
from rbjax.density.mode_search import ModeSearchResult
from rbjax.marginals.paths import (
    Paths,
    approach_slices,
    build_parallel_paths,
    compute_unit_gradients,
    find_radial_paths,
    intersect_slices,
)
from rbjax.model.problem import LogDensity
from rbjax.numerics.backend import Array, get_namespace, jit_kernel, pytree_dataclass
from rbjax.numerics.batching import find_indices, map_in_batches, map_in_chunks
from rbjax.numerics.importance_sampling import (
    Proposal,
    build_mixture_nodes,
    compute_log_student,
    estimate_from_weights,
    update_proposal,
)
from rbjax.numerics.logspace import logsumexp
from rbjax.numerics.quadrature import build_sinh_rule
from rbjax.numerics.rules import Estimate, Rule, get_rule_sequence, normalize_log_terms
from rbjax.report.progress import advance_progress

_MAX_FACES = 24  # mixture components without a capacity; the cost of a draw is proportional to it
_MAX_CHUNK_SIZE = 1 << 20  # array elements
# The following constants are empirical.
_DEGREES_OF_FREEDOM = 7
_MIN_PILOT_SIZE = 512  # draws in each adaptation stage
_COARSE_SIZE = 128  # draws for a coarse estimate
_UNIFORM_WEIGHT = 0.3  # spread over the components; one with too few draws drifts to another face
_PROJECTION_STEPS = 50  # to move a draw onto a slice
_MIN_FACE_COSINE = 0.7  # between gradients on the same face
_MIN_UNASSIGNED_DRAWS = 3  # fewer draws do not justify a further face


class _Mixture(NamedTuple):
    """A Student t mixture for each slice."""

    mean: Array  # [slice, component, dimension]
    root: Array  # [slice, component, dimension, dimension]
    weights: Array  # [slice, component]; not normalised

    def update(self, points: Array, log_terms: Array) -> "_Mixture":
        """Fit to `points` [slice, draw, dimension], with `log_terms` [slice, component, draw]."""
        components = Proposal(*(field.reshape(-1, *field.shape[2:]) for field in self[:2]))
        points = get_namespace().repeat(points, log_terms.shape[1], 0)
        mean, root = update_proposal(points, log_terms.reshape(len(points), -1), components)
        weights = (
            normalize_log_terms(logsumexp(log_terms))[1] + _UNIFORM_WEIGHT / log_terms.shape[1]
        )
        return _Mixture(mean.reshape(self.mean.shape), root.reshape(self.root.shape), weights)


@pytree_dataclass
class LineSampling:
    density: LogDensity
    quantity: UnconstrainedQuantity
    paths: Paths
    draws: Array  # [draw, dimension], from near the modes
    faces: Array  # [face, dimension]: unit normals, one for each mixture component
    log_volume: Array  # of the map from u

    @property
    def modes(self) -> int:
        return len(self.faces)

    @property
    def rules(self) -> tuple[Rule, ...]:
        return tuple(rule for rule in get_rule_sequence(2) if rule.kind == "fitted")

    @property
    def cost(self) -> int:
        return self.density.cost + 20 * self.quantity.cost + 60 * self.faces.size + 800

    def translate(self, offset: Array, y_offset: Array) -> "LineSampling":
        paths = dataclasses.replace(self.paths, origin=self.paths.origin + offset)
        return dataclasses.replace(self, paths=paths)

    def integrate(self, y: Array, rule: Rule, target_error: float) -> Estimate:
        moment_count = self.faces.size * self.faces.shape[1]
        pilot_size = max(_MIN_PILOT_SIZE, 1 << (2 * moment_count).bit_length())
        pilot_sizes = [pilot_size] * (2 + (rule.size > 4096)) + [max(pilot_size, rule.size // 4)]
        pilot_sizes, size = (
            ([], _COARSE_SIZE) if rule.kind == "coarse" else (pilot_sizes, rule.size)
        )

        def integrate_chunk(y: Array) -> Estimate:
            proposal = self._fit_initial_proposal(y)
            for seed, count in enumerate(pilot_sizes, 1):
                log_terms, log_shares, points = self._sample_paths(y, proposal, count, seed)
                proposal = proposal.update(points, log_terms[:, None] + log_shares)
            log_terms = self._sample_paths(y, proposal, size, len(pilot_sizes) + 1)[0]
            return estimate_from_weights(log_terms - np.log(size)).add_log_factor(self.log_volume)

        element_count = max(*pilot_sizes, size, len(self.draws)) * self.faces.size
        return map_in_chunks(integrate_chunk, y, max(_MAX_CHUNK_SIZE // element_count, 1))

    def _fit_initial_proposal(self, y: Array) -> _Mixture:
        """Fit a mixture to `draws` after projecting them onto each slice."""
        xp, paths, (count, size) = get_namespace(), self.paths, self.draws.shape
        shared = self.quantity, paths, _PROJECTION_STEPS
        arguments = xp.tile(self.draws, (len(y), 1)), xp.repeat(y, count)
        projected = map_in_batches(approach_slices, shared, arguments, 512)
        points, gradients = (xp.nan_to_num(a).reshape(len(y), count, size) for a in projected)
        nearest_faces = (gradients @ self.faces.T).argmax(-1)
        is_nearest = nearest_faces[:, None] == np.arange(self.modes)[:, None]
        memberships = is_nearest + 1e-3
        mean = memberships @ points / memberships.sum(-1, keepdims=True)
        offsets = points - is_nearest.swapaxes(1, 2) @ mean
        covariance = offsets.swapaxes(1, 2) @ offsets / count
        if paths.is_radial:
            # Draws cluster on the near side of a small sphere, where the density is almost uniform.
            radius = (_dot(*[paths.get_tangent(points)] * 2).mean(1) ** 0.5)[:, None, None]
            concentration = radius * xp.linalg.norm(paths.centre @ paths.projector)
            variance = 0.5 * radius**2 / (xp.trace(paths.projector) + concentration)
            covariance += variance * paths.projector
            min_variance = 1e-4 * xp.diagonal(covariance, axis1=1, axis2=2)[:, None] + 1e-30
        else:
            # Draws cluster at a corner, around which the density's gradient sets the scale.
            min_variance = 0.5 / (1 + (points**2).mean((1, 2)))[:, None, None]
        root = xp.linalg.cholesky(covariance + min_variance * np.eye(size))
        return _Mixture(mean, xp.repeat(root[:, None], self.modes, 1), memberships.mean(-1) + 0.01)

    def _sample_paths(
        self, y: Array, proposal: _Mixture, count: int, seed: int
    ) -> tuple[Array, Array, Array]:
        """Return each path's log weight, each component's log share of it, and a point on it."""
        xp, paths, size = get_namespace(), self.paths, self.faces.shape[1]
        nodes, uniforms = build_mixture_nodes(size, count, _DEGREES_OF_FREEDOM, seed)
        weights = proposal.weights / proposal.weights.sum(1, keepdims=True)
        component = (uniforms > weights.cumsum(1)[:, :-1, None]).sum(1)
        candidates = proposal.mean[:, :, None] + nodes @ proposal.root.swapaxes(2, 3)
        u = candidates[np.arange(len(y))[:, None], component, np.arange(count)]
        shared = self.density.function, self.quantity, paths
        arguments = u.reshape(-1, size), xp.repeat(y, count)
        batch_size = select_batch_size(self.density.cost, len(paths.origin))
        advance_progress(self.cost * len(y) * count)
        intersections = map_in_batches(intersect_slices, shared, arguments, batch_size)
        s, values = (part.reshape(-1, count) for part in intersections)

        # In each component's standard coordinates, the integral of q along each path.
        inverse = xp.linalg.inv(proposal.root).swapaxes(2, 3)
        tangent = paths.get_tangent(u if paths.is_radial else u[:, :1])
        whitened = tangent[:, None] @ inverse
        standardized = (u[:, None] - proposal.mean[:, :, None]) @ inverse
        length = _dot(whitened, whitened) ** 0.5
        along = _dot(whitened, standardized) / length
        across = xp.maximum(_dot(standardized, standardized) - along**2, 0)
        if paths.is_radial:
            rank = xp.round(xp.trace(paths.projector))
            arguments = across.ravel(), (length - along).ravel()
            log_proposals = map_in_batches(_integrate_rays, (rank, size), arguments, 4096)
            log_proposals = log_proposals.reshape(along.shape) - rank * (
                s[:, None] + xp.log(length)
            )
            log_proposals += compute_log_student(np.zeros(()), size, _DEGREES_OF_FREEDOM)
        else:
            log_proposals = compute_log_student(across, size - 1, _DEGREES_OF_FREEDOM)
            log_proposals -= xp.log(length)
        diagonals = xp.diagonal(proposal.root, axis1=2, axis2=3)
        log_proposals += (xp.log(weights) - xp.log(diagonals).sum(-1))[..., None]
        log_mixture = logsumexp(log_proposals, 1)
        log_terms = xp.fmax(values - log_mixture, -np.inf)
        log_shares = xp.fmax(log_proposals - log_mixture[:, None], -np.inf)
        # Points on a slice have a singular covariance, so they are moved along their paths.
        jitter = 0.5 * np.resize([1.0, -1.0], (count, 1)) * tangent / length.max(1)[..., None]
        return log_terms, log_shares, xp.nan_to_num(paths.move(u, s[..., None]) + jitter)


def _dot(a: Array, b: Array) -> Array:
    return get_namespace().einsum("...i,...i->...", a, b)


@jit_kernel
def _integrate_rays(rank: Array, size: int, across: Array, middle: Array) -> Array:
    """Return log ∫ t^(rank-1) (1 + (across + (t - middle)²) / ν)^(-(ν + size) / 2) dt, t > 0."""
    power, base = _DEGREES_OF_FREEDOM + size, (_DEGREES_OF_FREEDOM + across)[:, None]
    m, rest = middle[:, None], power - rank
    # The mode and width of the integrand as a function of log t.
    b, c = m * (power - 2 * rank), rank * (base + m**2)
    mode = (b + jnp.sqrt(b**2 + 4 * rest * c)) / (2 * rest)
    width = jnp.sqrt((base + (mode - m) ** 2) / (mode * (2 * rest * mode - b)))
    nodes, log_weights = build_sinh_rule(np.linspace(-3.5, 3.0, 27), 1.5)
    log_t = jnp.log(mode) + width * nodes
    log_kernels = -power / 2 * jnp.log((base + (jnp.exp(log_t) - m) ** 2) / _DEGREES_OF_FREEDOM)
    return logsumexp(rank * log_t + log_kernels + log_weights) + jnp.log(width[:, 0])


def _build_sampler(
    density: LogDensity,
    mode_search: ModeSearchResult,
    quantity: UnconstrainedQuantity,
    paths: Paths,
    faces: Array,
) -> LineSampling:
    mode, count = mode_search.best, max(128, 4 * faces.size + 4 * faces.shape[1])
    scales = np.resize([1.0] * 7 + [1.0 + 2 * (len(faces) > 1)], count)[:, None]
    draws = (mode_search.draw(count, 0, scales) - mode.x) @ mode.inverse.T
    return LineSampling(density, quantity, paths, draws, faces, mode.log_volume)


def build_parallel_sampler(
    density: LogDensity,
    mode_search: ModeSearchResult,
    quantity: UnconstrainedQuantity,
    direction: Array,
    slope_sign: Array,
    capacity: int | None,
) -> LineSampling:
    """Build a line sampler, with up to `capacity` faces, for a ψ monotone along `direction`."""
    xp, mode = get_namespace(), mode_search.best
    gradients = compute_unit_gradients(quantity.psi, mode_search.draw(512, 0, 3.0), mode.factor)
    # Greedy clustering: select the face that contains the most unassigned draws.
    is_similar = gradients @ gradients.T > _MIN_FACE_COSINE
    is_unassigned, faces, is_needed = xp.ones(len(gradients), bool), [], []
    for _ in range(capacity or _MAX_FACES):
        is_needed.append(is_unassigned.sum() >= _MIN_UNASSIGNED_DRAWS)
        index = (is_similar & is_unassigned).sum(1).argmax()
        faces.append(gradients[index])
        is_unassigned &= ~is_similar[index]
    rows = find_indices(xp.stack(is_needed), capacity)[0]
    paths = build_parallel_paths(mode, direction, slope_sign)
    return _build_sampler(density, mode_search, quantity, paths, xp.stack(faces)[rows])


def build_radial_sampler(
    density: LogDensity, mode_search: ModeSearchResult, quantity: UnconstrainedQuantity
) -> tuple[LineSampling, Array, Array]:
    """Build a directional sampler, as for a norm. The other results are `find_radial_paths`'s."""
    paths, is_monotone, limits = find_radial_paths(mode_search.best, quantity)
    single_face = np.zeros((1, len(paths.centre)))
    return _build_sampler(density, mode_search, quantity, paths, single_face), is_monotone, limits
