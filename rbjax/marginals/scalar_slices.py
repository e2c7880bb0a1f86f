"""Construction of the slices of a density for a linear or monotone scalar ψ."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from rbjax.compiler.function import Function
from rbjax.density.distinct_modes import MAX_MODES, find_duplicate_modes
from rbjax.density.laplace import LaplaceApproximation
from rbjax.density.level_sets import LevelSetMap, UnconstrainedQuantity, evaluate_with_gradient
from rbjax.density.mode_search import draw_normals
from rbjax.marginals.density_state import DensityState
from rbjax.marginals.enumeration import enumerate_combinations
from rbjax.marginals.method import Method
from rbjax.marginals.multimodal import LOG_MASS_CUTOFF
from rbjax.marginals.slice_quadrature import ModePredictors, SliceQuadrature
from rbjax.model.problem import Problem
from rbjax.model.support import Range
from rbjax.numerics.backend import Array, get_namespace, make_constant, may_hold, while_loop
from rbjax.numerics.batching import find_indices, resolve_size, take_rows
from rbjax.status import Status, get_status

MAX_COMBINATIONS = 4096
_MONOTONICITY_OFFSETS = np.array(
    [-1e6, -1e3, -40, -10, -4, -2, -1, -0.3, 0, 0.3, 1, 2, 4, 10, 40, 1e3, 1e6]
)
# The following constants are empirical.
_TAIL_OFFSET = 3.0  # of an extra starting point, in standard deviations
_TRIAL_OFFSETS = make_constant([-14.0, -6, 0.5, 6, 14])  # of the trial slices, in the same unit
_MAX_TAIL_AXES = 16  # limits the cost of the trial searches
_TAIL_LOG_MASS_CUTOFF = 10  # below the greatest mode of a trial slice
_DUPLICATE_DISTANCE = 1.5  # in standard deviations
_MAX_DIRECTION_AXES = 6  # single coordinates that are tested for monotonicity
_MIN_LINEAR_FRACTION = 0.03  # of ψ's sensitivity, above which only linear terms are moved
_PREDICTOR_RANGE = 6  # of y, in standard deviations, in which a predictor's slope is trusted


class ConditionalModes(NamedTuple):
    """The modes of a density, for each combination of discrete values."""

    state: DensityState
    laplace: LaplaceApproximation
    predictors: ModePredictors
    status: Array
    scales: Array  # the coordinates of positive parameters

    def select_highest(self, count: int) -> LaplaceApproximation:
        xp, log_mass = get_namespace(), self.laplace.log_mass
        if len(log_mass) == 1:
            return self.laplace
        order = xp.argsort(-log_mass)[:count]
        is_significant = log_mass[order] > log_mass.max() - LOG_MASS_CUTOFF
        rows = xp.where(is_significant, order, order[0])
        return take_rows(self.laplace, rows[: resolve_size(is_significant.sum(), count)])


class LocationScale(NamedTuple):
    """The centre and scale of y at each of the modes with the most mass."""

    centres: Array
    widths: Array

    def span(self, deviations: float) -> Array:
        radius = deviations * self.widths
        return get_namespace().stack([(self.centres - radius).min(), (self.centres + radius).max()])


def find_modes_per_configuration(
    problem: Problem, state: DensityState, capacities: Method | None
) -> ConditionalModes:
    laplace, mode_count = state.mode_search.modes, len(state.mode_search.modes.x)
    is_scale = (problem.lower > -np.inf) & (problem.upper == np.inf)
    if not state.density.discrete:
        is_active = laplace.value > -np.inf
        is_outermost = np.zeros(mode_count, bool)
        predictors = ModePredictors.build_constant(
            laplace.x, laplace.scale, is_active, is_outermost
        )
        return ConditionalModes(state, laplace, predictors, Status.OK, is_scale)
    predictors, is_within_capacity = enumerate_combinations(
        problem, state.density, state.mode_search, state.truncation, capacities, MAX_COMBINATIONS
    )
    quadrature = SliceQuadrature(state.density, state.identity_map, predictors, mode_count)
    laplace = quadrature.fit_laplace(np.zeros(1))
    is_active = laplace.value > -np.inf
    predictors = predictors._replace(x=laplace.x, scale=laplace.scale, is_active=is_active)
    if capacities is None:
        has_mode = is_active.reshape(-1, mode_count).any(1).repeat(mode_count)
        laplace, predictors = take_rows((laplace, predictors), has_mode)
    status = get_status(is_within_capacity, Status.VALUE_CAPACITY)
    return ConditionalModes(state, laplace, predictors, status, is_scale)


def compute_linear_location_scale(
    conditional_modes: ConditionalModes, normal: Array, offset: Array
) -> LocationScale:
    laplace = conditional_modes.select_highest(MAX_MODES)
    return LocationScale(
        laplace.x @ normal + offset, (((normal @ laplace.factor) ** 2).sum(-1)) ** 0.5
    )


def estimate_location_scale(
    psi: Function, modes: Array, factor: Array, support: Range
) -> LocationScale:
    """Return the median and interquartile scale of y under the normal at each mode."""
    xp, offsets = get_namespace(), draw_normals(16, factor.shape[-1], 0)
    x = modes[:, None] + np.concatenate([offsets, -offsets]) @ factor.swapaxes(1, 2)
    y = xp.sort(support.unconstrain(evaluate_with_gradient(psi, x)[0]), 1)
    centres, widths = (y[:, 15] + y[:, 16]) / 2, (y[:, 24] - y[:, 7]) / 1.35
    is_valid = xp.isfinite(centres) & (widths > 0) & (widths < np.inf)
    return LocationScale(xp.where(is_valid, centres, 0.0), xp.where(is_valid, widths, 1.0))


def build_slices(
    conditional_modes: ConditionalModes, level_set: LevelSetMap, y: Array, jacobians: Array
) -> SliceQuadrature:
    """Return the slices of a scalar or vector y, given y and J = dy/dx at each mode.

    Each predictor has the slope Σ Jᵀ (J Σ Jᵀ)⁻¹ of a normal's conditional mean, where Σ is the
    covariance of the Laplace approximation.
    """
    xp, (state, laplace, predictors, _, is_scale) = get_namespace(), conditional_modes
    size, dimension = laplace.factor.shape[1:]
    loadings = jacobians.reshape(-1, level_set.codimension, size) @ laplace.factor
    sd = (loadings**2).sum(-1) ** 0.5
    is_valid = (sd > 0) & (sd < np.inf) & xp.isfinite(y).reshape(sd.shape)
    sd = xp.where(is_valid, sd, 1e8)
    rows = xp.where(is_valid[..., None], loadings / sd[..., None], 0.0)
    # The pseudo-inverse of one unit row is its transpose.
    inverse = rows.swapaxes(1, 2) if y.ndim == 1 else xp.linalg.pinv(rows, rtol=1e-13)
    mode_slope = (laplace.factor @ inverse).swapaxes(1, 2) / sd[..., None]
    log_volume = laplace.log_volume - (xp.log(sd) * is_valid).sum(1)
    predictors = predictors._replace(
        y=xp.where(xp.isfinite(y), y, 0.0),
        mode_slope=mode_slope.reshape(*y.shape, size),
        width=_PREDICTOR_RANGE * sd.reshape(y.shape),
        log_volume=log_volume + (dimension - level_set.codimension) * np.log(2 * np.pi) / 2,
    )
    mode_count = len(state.mode_search.modes.x)
    if len(state.density.continuous) == level_set.codimension and mode_count > 1:
        # The slice is one point, which must not be counted once for each mode.
        predictors, mode_count = take_rows(predictors, np.arange(0, len(y), mode_count)), 1
    is_scale = is_scale & state.density.mask(size) & (level_set.normal == 0)
    scales = is_scale if y.ndim == 1 else None
    return SliceQuadrature(state.density, level_set, predictors, mode_count, scales)


def build_constant_regions(
    modes: ConditionalModes, psi: Function, starts: Array
) -> SliceQuadrature:
    """Return the integrals over sets on which ψ is constant. `starts` are points of them."""
    level_set = LevelSetMap.build_identity(starts.shape[1], steps=psi)
    mode_count = len(modes.state.mode_search.modes.x)
    return SliceQuadrature(
        modes.state.density, level_set, modes.predictors, mode_count, None, starts
    )


def build_linear_slices(
    conditional_modes: ConditionalModes, normal: Array, offset: Array
) -> SliceQuadrature:
    """Return the slices of y = normal · x + offset."""
    laplace, free = conditional_modes.laplace, conditional_modes.state.density.mask(len(normal))
    sensitivities = abs(normal) * free
    # For a known coordinate, a constant direction spares a traced call the choice of a basis.
    if may_hold((sensitivities > 0).sum() > 1):
        sensitivities = sensitivities * conditional_modes.state.mode_search.best.scale
    pivot = np.arange(len(normal)) == sensitivities.argmax()
    level_set = LevelSetMap(pivot / (normal @ pivot), normal * free)
    return build_slices(conditional_modes, level_set, laplace.x @ normal + offset, level_set.normal)


def build_nonlinear_slices(
    problem: Problem, conditional_modes: ConditionalModes, quantity: UnconstrainedQuantity
) -> tuple[SliceQuadrature, Array]:
    """Return slices along a direction in which ψ is monotone, and whether one exists."""
    xp, laplace = get_namespace(), conditional_modes.laplace
    level_set, is_monotone = _find_monotone_direction(problem, conditional_modes, quantity)
    values, gradients = evaluate_with_gradient(problem.psi, laplace.x)
    y = quantity.range.unconstrain(values)
    gradients = xp.nan_to_num(gradients * xp.exp(-quantity.range.log_slope(y))[:, None])
    return build_slices(conditional_modes, level_set, y, gradients), is_monotone


def _find_monotone_direction(
    problem: Problem, conditional_modes: ConditionalModes, quantity: UnconstrainedQuantity
) -> tuple[LevelSetMap, Array]:
    """Test the joint direction of all monotone coordinates of ψ, then single coordinates."""
    xp, mode_search, size = (
        get_namespace(),
        conditional_modes.state.mode_search,
        problem.structure.size,
    )
    scale = mode_search.best.scale
    x = mode_search.draw(96, 0, np.resize([1.0, 1.0, 3.0, 8.0], 96)[:, None])
    if conditional_modes.state.density.discrete:
        rows = np.linspace(0, len(conditional_modes.laplace.x) - 1, 96).astype(int)
        x = xp.where(problem.structure.discrete, conditional_modes.laplace.x[rows], x)
    gradients = xp.nan_to_num(evaluate_with_gradient(problem.psi, x)[1] * scale, posinf=0, neginf=0)
    noise = 1e-6 * abs(gradients).max(1, keepdims=True)
    signs = 1.0 * (gradients >= -noise).all(0) - 1.0 * (gradients <= noise).all(0)
    typical_gradients = gradients[np.arange(96) % 4 < 2]
    influence = xp.median(abs(typical_gradients), 0) * (1 + 1e3 * abs(signs))
    count = min(int(problem.structure.quantity_mask.sum()), _MAX_DIRECTION_AXES)
    axes = np.arange(size) == xp.argsort(-influence)[:count, None]
    # Linear terms alone reach any value, and leave scale parameters where their density is not
    # negligible.
    sensitivities = xp.median(abs(typical_gradients), 0) * abs(signs)
    is_linear = abs(gradients - gradients[0]).max(0) <= 1e-5 * sensitivities
    joint_direction = signs * (
        is_linear
        | ((sensitivities * is_linear).sum() <= _MIN_LINEAR_FRACTION * sensitivities.sum())
    )
    directions = (
        xp.concatenate([joint_direction[None], axes * xp.where(signs == 0, 1.0, signs)]) * scale
    )

    def score_direction(direction: Array) -> Array:
        """Return 2 if ψ is monotone throughout, 1 if only near the mass, and otherwise 0."""
        points = x[:32, None] + _MONOTONICITY_OFFSETS[:, None] * direction
        values = evaluate_with_gradient(problem.psi, points)[0]
        changes = xp.nan_to_num(values[:, 1:] - values[:, :-1])
        changes = xp.where(abs(changes) > 1e-6 * abs(values[:, 1:]), changes, 0.0)
        is_monotone, is_globally_monotone = (
            ((part >= 0).all(1) | (part <= 0).all(1)).all() for part in (changes[:, 2:-2], changes)
        )
        # Lines tangent to a slice would miss that part of it.
        slopes = typical_gradients @ xp.where(scale > 0, direction / scale, 0.0)
        is_transversal = ((slopes != 0) | ~typical_gradients.any(1)).all() & direction.any()
        return (is_monotone & is_transversal) * (1 + is_globally_monotone)

    def try_direction(state: tuple) -> tuple:
        index, best_index, best_score = state
        score = score_direction(directions[index])
        best_index = xp.where(score > best_score, index, best_index)
        return index + 1, best_index, xp.maximum(score, best_score)

    _, index, score = while_loop(
        lambda state: (state[0] < len(directions)) & (state[2] < 2), try_direction, (0, 0, 0)
    )
    direction, is_monotone = directions[index], score > 0
    slope_sign = 1.0 * ((direction * signs > 0) | (direction == 0)).all()
    return LevelSetMap(direction, np.zeros(size), quantity, slope_sign), is_monotone


def add_tail_predictors(
    problem: Problem,
    slices: SliceQuadrature,
    location_scale: LocationScale,
    capacity: int | None,
    along_psi: bool = True,
) -> tuple[SliceQuadrature, Array]:
    """Add predictors for modes that exist only on slices in the tails of ψ.

    For example, any one term can make a sum large. Also return whether `capacity` is sufficient.
    """
    xp, predictors, structure = get_namespace(), slices.predictors, problem.structure
    if slices.density.discrete or not slices.dimension:
        return slices, np.True_
    coordinates = np.arange(predictors.x.shape[1])
    indices = np.flatnonzero(structure.quantity_mask & ~structure.flat & along_psi)
    axes = 1.0 * (coordinates == indices[:_MAX_TAIL_AXES, None])
    offsets = np.concatenate([axes, -axes]) * _TAIL_OFFSET * predictors.scale[0]
    if capacity != 1:
        # Any one of several scale parameters may be the one that grows.
        indices, is_active = find_indices(slices.scales, 4)
        axes = (coordinates == indices[:8, None]) * is_active[:8, None]
        offsets = xp.concatenate([offsets, 3.0 * axes]) if len(indices) > 1 else offsets
    if not len(offsets):
        return slices, np.True_
    # A level curve with a pole, as of a product, has a branch on each side, at any distance.
    is_curve = slices.level_set.quantity is not None and slices.dimension == 1
    may_have_pole = is_curve & (slices.level_set.slope_sign == 0)
    pole_distance = 10 + abs(predictors.x[0]) / xp.maximum(predictors.scale[0], 1e-30)
    offsets = offsets * xp.where(may_have_pole, pole_distance, 1.0)
    extra = take_rows(predictors, np.zeros(len(offsets), int))
    shift = offsets @ slices.level_set.normal
    # Each start is projected onto a slice along its own axis, where that axis changes y.
    mode_slope = extra.mode_slope * ~may_have_pole
    mode_slope = xp.where(shift[:, None] != 0, offsets / shift[:, None], mode_slope)
    extra = extra._replace(x=extra.x + offsets, y=extra.y + shift, mode_slope=mode_slope)
    combined = jax.tree.map(lambda *pair: xp.concatenate(pair), predictors, extra)
    y = location_scale.centres[0] + location_scale.widths[0] * _TRIAL_OFFSETS()
    trial = dataclasses.replace(slices, predictors=combined, modes=len(combined.x))
    laplace = jax.tree.map(lambda x: x.reshape(len(y), -1, *x.shape[1:]), trial.fit_laplace(y))
    cutoff = laplace.log_mass.max(1, keepdims=True) - _TAIL_LOG_MASS_CUTOFF
    is_significant = laplace.log_mass > cutoff
    is_significant |= may_have_pole & laplace.converged & (laplace.value > -np.inf)
    is_needed = (is_significant & ~find_duplicate_modes(laplace, _DUPLICATE_DISTANCE)).any(0)
    is_needed |= xp.pad(predictors.is_active, (0, len(offsets)))
    rows, is_active = find_indices(is_needed, capacity)
    selected = take_rows(combined, rows)
    # A nonzero slope would move a starting point across the pole.
    mode_slope = selected.mode_slope * ~(may_have_pole & (is_active.sum() > 1))
    selected = selected._replace(is_active=selected.is_active & is_active, mode_slope=mode_slope)
    is_within_capacity = is_needed.sum() <= len(rows)
    return dataclasses.replace(slices, predictors=selected, modes=len(rows)), is_within_capacity
