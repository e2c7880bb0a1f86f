"""The marginal density or mass of ψ, as the integral of a density over a slice {ψ = c}.

Each slice is standardised by the Laplace approximation at each of its modes, and integrated by a
quadrature or importance sampling rule in those coordinates.
"""

import dataclasses
import functools
from typing import NamedTuple, Protocol

import jax
import numpy as np

from rbjax.density.laplace import LaplaceApproximation, find_conditional_modes
from rbjax.density.level_sets import LevelSetMap, evaluate_log_density
from rbjax.density.mode_search import draw_multiscale_offsets
from rbjax.density.nested_quadrature import NestedQuadrature
from rbjax.marginals.interpolated_correction import interpolate_correction
from rbjax.marginals.multimodal import (
    LOG_MASS_CUTOFF,
    compute_log_partition,
    integrate_lines,
    remove_duplicates,
)
from rbjax.model.problem import LogDensity
from rbjax.numerics.backend import (
    Array,
    clip,
    get_epsilon,
    get_namespace,
    jit_when_tracing,
    make_constant,
    pytree_dataclass,
    static_field,
)
from rbjax.numerics.batching import find_indices, map_in_chunks, take_rows, update_where
from rbjax.numerics.importance_sampling import Proposal, fit_proposal, integrate_importance_sampling
from rbjax.numerics.logspace import logsumexp
from rbjax.numerics.quadrature import apply_rule, build_fixed_rule
from rbjax.numerics.rules import Estimate, Integrand, Rule, get_rule_sequence

_MAX_CHUNK_SIZE = 1 << 21  # array elements
_MIN_SHARED_PROPOSAL_DIMENSION = 8  # from here on, a separate fit on each slice is too costly
_MAX_DISTANT_MODES = 8  # the modes that are tracked on a slice far from their predictors
_EXTRAPOLATION_LIMITS = make_constant(np.array([1e30, 1, 1e-30])[:, None])
_PROFILE_OFFSETS = make_constant(np.outer([-1, 1], 2 ** np.r_[-30:-4:1.3, -4:6:0.7]).ravel())
# Operations for one slice, above which the correction is interpolated.
# The following constants are empirical.
_MIN_INTERPOLATION_COST = 1e6
_DEVIATION_TO_SCALE = 1.25  # about √(π/2), a normal's ratio of standard to mean absolute deviation
_TRUNCATION_ERROR = 10.0  # assigned to the outermost enumerated values
_UNCONVERGED_ERROR = 1.0  # assigned where the mode search did not converge
_FAILURE_ERROR = 20.0  # assigned where the rule failed


class MarginalEstimator(Protocol):
    """An unnormalised density of y, the unconstrained ψ."""

    @property
    def rules(self) -> tuple[Rule, ...]:
        """The applicable rules, in order of increasing cost and accuracy."""

    @property
    def cost(self) -> int:
        """The operation count for each node of a rule, at one y."""

    @property
    def modes(self) -> int:
        """The number of modes that are tracked."""

    def translate(self, offset: Array, y_offset: Array) -> "MarginalEstimator":
        """Move the fixed coordinates by `offset`, which changes a linear y by `y_offset`."""

    def integrate(self, y: Array, rule: Rule, target_error: float) -> Estimate: ...


class ModePredictors(NamedTuple):
    """Linear predictors of a slice's modes, one for each mode and discrete configuration."""

    x: Array  # [predictor, size]
    y: Array
    mode_slope: Array  # the slope dx/dy of the mode
    width: Array  # the change in y over which the slope is trusted
    scale: Array
    log_volume: Array  # approximate, of the slice through x
    is_active: Array  # False for padding
    is_outermost: Array  # whether discrete values beyond this one were truncated

    @classmethod
    def build_constant(
        cls, x: Array, scale: Array, is_active: Array, is_outermost: Array
    ) -> "ModePredictors":
        """Return predictors that are constant in y."""
        zeros = np.zeros(len(x))
        return cls(x, zeros, np.zeros(x.shape), zeros + 1e8, scale, zeros, is_active, is_outermost)


@pytree_dataclass
class SliceQuadrature:
    density: LogDensity
    level_set: LevelSetMap
    predictors: ModePredictors
    modes: int = static_field()  # consecutive predictors that share their discrete values
    scales: Array = None  # which coordinates are logs of scales
    extra_starts: Array = None  # [point, size]: known points of sets that a search could miss

    @property
    def dimension(self) -> int:
        return len(self.density.continuous) - self.level_set.codimension

    @property
    def _is_multimodal_line(self) -> bool:
        return self.dimension == 1 and self.modes > 1 and self.level_set.quantity is None

    @property
    def rules(self) -> tuple[Rule, ...]:
        rules = get_rule_sequence(self.dimension)
        if self.level_set.steps is None and not self._is_multimodal_line:
            return rules
        return tuple(rule for rule in rules if rule.kind not in ("trapezoid", "sobol"))

    @property
    def cost(self) -> int:
        count, size = self.predictors.x.shape
        if self._is_multimodal_line:
            tracked_count = min(self.modes, _MAX_DISTANT_MODES)
            return count // self.modes * (1 + tracked_count // 2) * (self.density.cost + 100)
        return count * (self.density.cost + self.level_set.cost + 20 * size * self.modes + 100)

    def translate(self, offset: Array, y_offset: Array) -> "SliceQuadrature":
        predictors = self.predictors._replace(
            x=self.predictors.x + offset, y=self.predictors.y + y_offset
        )
        return dataclasses.replace(self, predictors=predictors)

    def integrate(self, y: Array, rule: Rule, target_error: float) -> Estimate:
        xp, count = get_namespace(), len(self.predictors.x)
        parts = self.parts(y, rule, target_error)
        if count > self.modes:
            error = _TRUNCATION_ERROR * xp.tile(self.predictors.is_outermost, len(y))
            parts = parts._replace(deterministic_error=parts.deterministic_error + error)
        return parts.sum_groups(count)

    def fit_laplace(self, y: Array, tolerance: float = 1e-4) -> LaplaceApproximation:
        """Return the Laplace approximation [y × predictor] at each mode of each slice."""
        xp = get_namespace()
        value, *state = self._predict_modes(y)
        x, radius, levels = update_where(value == -np.inf, self._search_support, tuple(state))
        starts, is_active = (x, levels, radius), xp.tile(self.predictors.is_active, len(y))
        if skips_distant_modes := self.modes > _MAX_DISTANT_MODES and self.dimension:
            is_near = abs(y[:, None] - self.predictors.y) < 2 * self.predictors.width
            ranks = xp.argsort(xp.argsort(-value.reshape(-1, self.modes))).ravel()
            is_used = is_near.reshape(len(x), -1).all(1) | (ranks < _MAX_DISTANT_MODES)
            starts = take_rows(starts, find_indices(is_used, None)[0])
        laplace = find_conditional_modes(self.density, self.level_set, *starts, tolerance)
        if skips_distant_modes:
            laplace, is_active = take_rows(laplace, is_used.cumsum() - 1), is_active & is_used
        laplace = laplace._replace(value=xp.where(is_active, laplace.value, -np.inf))
        if self.modes == 1 or not self.dimension:
            return laplace
        return remove_duplicates(laplace, self.modes)

    def _predict_modes(self, y: Array) -> tuple[Array, Array, Array, Array]:
        """Return the log density, starting point, search radius and y, each [y × predictor]."""
        xp, predictors, level_set = get_namespace(), self.predictors, self.level_set
        count, size = predictors.x.shape
        gap = (y[:, None] - predictors.y).reshape(len(y), count, 1, -1)
        width, levels = predictors.width.reshape(count, 1, -1), y.repeat(count, 0)
        if not self.dimension:
            shift = 0 if level_set.quantity else gap @ level_set.direction.reshape(-1, size)
            x = xp.broadcast_to(predictors.x[:, None] + shift, (len(y), count, 1, size))
            return xp.zeros(len(levels)), x.reshape(-1, size), x.reshape(-1, size), levels
        # The slope is applied without limit, up to `width`, or not at all.
        extrapolated = clip(gap, -width * _EXTRAPOLATION_LIMITS(), width * _EXTRAPOLATION_LIMITS())
        x = predictors.x[:, None] + extrapolated @ predictors.mode_slope.reshape(count, -1, size)
        if not level_set.quantity:
            x = x + (gap - extrapolated) @ level_set.direction.reshape(-1, size)
        x, distance = x.reshape(len(levels), -1, size), (abs(gap) / width).max(-1)
        radius = (predictors.scale * (1 + distance)).reshape(-1, size)
        if self.scales is not None:
            # Far in a heavy tail, the mode moves along the scale parameters.
            rescaled = x[:, -1] + self.scales * xp.log1p(6 * distance).reshape(-1, 1)
            x = xp.concatenate([x, rescaled[:, None]], 1)
        return *self._select_best_start(x, levels)[::-1], radius, levels

    def _select_best_start(self, candidates: Array, levels: Array) -> tuple[Array, Array]:
        values = evaluate_log_density(self.density, candidates, self.level_set, levels)
        return candidates[np.arange(len(candidates)), values.argmax(1)], values.max(1)

    def _search_support(self, state: tuple) -> tuple:
        """Search at multiple scales for a point of the slice with nonzero density."""
        xp, (x, radius, levels), level_set = get_namespace(), state, self.level_set
        count, size = 512 if level_set.steps else 96, x.shape[1]
        offsets = draw_multiscale_offsets(count, size, 0, -1.0, 3.0) * radius[:, None]
        normals, directions = xp.atleast_2d(level_set.normal, level_set.direction)
        candidates = x[:, None] + (offsets - offsets @ normals.T @ directions)
        if self.extra_starts is not None:
            extra = xp.where(self.density.mask(size), self.extra_starts, x[:, None])
            candidates = xp.concatenate([candidates, extra], 1)
        return self._select_best_start(candidates, levels)[0], radius, levels

    def nodes(self, y: Array, easy: bool = False) -> tuple[Array, Array]:
        """Return points [y × predictor, node, size] on slices' tangent spaces, and log weights."""
        xp, laplace, dimension = get_namespace(), self.fit_laplace(y, 1e-8), self.dimension
        nodes, log_weights = build_fixed_rule(dimension, easy)
        x = laplace.x[:, None] + nodes @ laplace.factor.swapaxes(1, 2)
        log_weights = log_weights + laplace.log_volume[:, None]
        if self.modes > 1:
            log_weights += compute_log_partition(laplace, np.arange(len(x)), x, self.modes)
        return x, xp.where((laplace.value > -np.inf)[:, None], log_weights, -np.inf)

    def points(self, y: Array, easy: bool = False) -> tuple[Array, Array]:
        """Return traced points [y, node, size] projected onto the slices, and their log terms."""
        x, terms = self.nodes(y, easy)
        x, terms = x.reshape(-1, x.shape[-1]), terms.reshape(len(y), -1)
        if self.level_set.quantity is not None and self.level_set.codimension:
            levels = y.repeat(terms.shape[1], 0)
            x, log_jacobian = jax.vmap(self.level_set.project)(x, levels)
            terms += log_jacobian.reshape(terms.shape)
        x = x.reshape(*terms.shape, -1)
        return x, terms + evaluate_log_density(self.density, x)

    def _rescale_by_profile(
        self, laplace: LaplaceApproximation, levels: Array
    ) -> LaplaceApproximation:
        """Set the centre and scale along each principal axis from the density's profile on it.

        The Hessian is uninformative where the density is flat, nondifferentiable or discontinuous.
        """
        xp, reference = get_namespace(), self.predictors.scale[0][:, None]
        relative = xp.nan_to_num(xp.where(reference > 0, laplace.factor / reference, 0.0))
        axes = xp.linalg.svd(relative, full_matrices=False)[2]
        directions = axes @ laplace.factor.swapaxes(1, 2)
        x = laplace.x[:, None, None] + _PROFILE_OFFSETS()[:, None] * directions[:, :, None]
        terms = evaluate_log_density(self.density, x, self.level_set, levels)
        terms = terms + np.log(abs(_PROFILE_OFFSETS()))
        weights = xp.exp(terms - logsumexp(terms)[..., None])
        mean = weights @ _PROFILE_OFFSETS()
        scale = _DEVIATION_TO_SCALE * (weights * abs(_PROFILE_OFFSETS() - mean[..., None])).sum(-1)
        mean, scale = xp.where(scale > 0, mean, 0.0), xp.where(scale > 0, scale, 1.0)
        return laplace._replace(
            x=laplace.x + (mean[:, None] @ directions)[:, 0],
            factor=(directions * scale[..., None]).swapaxes(1, 2) @ axes,
            log_volume=laplace.log_volume + xp.log(scale).sum(1),
        )

    def _build_integrand(self, laplace: LaplaceApproximation, levels: Array) -> Integrand:
        factor, levels = laplace.factor.swapaxes(1, 2), get_namespace().asarray(levels)

        def integrand(batch_indices: Array, nodes: Array) -> Array:
            x = laplace.x[batch_indices][:, None] + nodes @ factor[batch_indices]
            values = evaluate_log_density(self.density, x, self.level_set, levels[batch_indices])
            if self.modes == 1:
                return values
            return values + compute_log_partition(laplace, batch_indices, x, self.modes)

        return integrand

    @functools.cached_property
    def _central_proposal(self) -> Proposal:
        """Fit a proposal on the first predictor's slice. Standardised, it suits all slices."""
        xp, count, y = get_namespace(), len(self.predictors.x), self.predictors.y[:1]
        levels = xp.repeat(y, count, 0)
        laplace = self._rescale_by_profile(self.fit_laplace(y), levels)
        return fit_proposal(
            self._build_integrand(laplace, levels), xp.arange(count), self.dimension
        )

    @jit_when_tracing(2, 3)
    def parts(self, y: Array, rule: Rule, target_error: float) -> Estimate:
        """Return each mode's contribution [y × predictor] to the integral over each slice."""
        if rule.kind == "coarse":
            values = self._predict_modes(y)[0].reshape(len(y), -1) + self.predictors.log_volume
            return Estimate.from_deterministic(values.ravel())
        levels = y.repeat(len(self.predictors.x), 0)
        return self._integrate_modes(self.fit_laplace(y), levels, rule, target_error)

    def can_interpolate_correction(self, rule: Rule) -> bool:
        """Whether `integrate_panels` is applicable and reduces the cost."""
        is_costly = rule.random and rule.size * self.cost > _MIN_INTERPOLATION_COST
        return is_costly and len(self.predictors.x) == 1

    def integrate_panels(self, y: Array, rule: Rule, target_error: float) -> Estimate:
        """As `integrate`, for the nodes [panel, node] of panels."""
        laplace = self.fit_laplace(y.ravel(), 1e-8)

        def compute_correction(rows: Array) -> Estimate:
            selected = take_rows(laplace, rows)
            estimate = self._integrate_modes(selected, y.ravel()[rows], rule, target_error)
            return estimate.add_log_factor(-selected.log_mass)

        if not (np.isfinite(laplace.log_mass) & laplace.converged).all():
            return self._integrate_modes(laplace, y.ravel(), rule, target_error)
        correction = interpolate_correction(compute_correction, y, target_error)
        return correction.add_log_factor(laplace.log_mass)

    def _integrate_modes(
        self, laplace: LaplaceApproximation, levels: Array, rule: Rule, target_error: float
    ) -> Estimate:
        xp, dimension = get_namespace(), self.dimension
        mode_count, count = self.modes, len(self.predictors.x)
        rounding = xp.where(laplace.value > -np.inf, 4 * get_epsilon() * abs(laplace.value), 0.0)
        if isinstance(self.density.function, NestedQuadrature):
            rounding += estimate_nested_error(self.density, laplace.x, self.level_set, levels)
        if not dimension:
            return Estimate.from_deterministic(laplace.log_mass, rounding)
        if self._is_multimodal_line:
            single = dataclasses.replace(self, modes=1)
            build = functools.partial(single._build_integrand, levels=levels[::mode_count])
            lines = integrate_lines(build, laplace, mode_count, rule, target_error)
            rounding = rounding.reshape(-1, mode_count).max(1).repeat(mode_count)
            return lines._replace(deterministic_error=lines.deterministic_error + rounding)
        batch_indices, central_proposal = xp.arange(len(levels)), None
        if rule.kind == "fitted":
            row_size = laplace.factor[0].size * len(_PROFILE_OFFSETS())
            laplace = map_in_chunks(
                lambda rows: self._rescale_by_profile(*take_rows((laplace, levels), rows)),
                batch_indices,
                max(_MAX_CHUNK_SIZE // row_size, 1),
            )
            if dimension >= _MIN_SHARED_PROPOSAL_DIMENSION and count <= 4:
                central_proposal = self._central_proposal
        integrand = self._build_integrand(laplace, levels)

        def estimate_rows(batch_indices: Array) -> Estimate:
            if central_proposal is None:
                return apply_rule(integrand, batch_indices, dimension, rule, target_error)
            proposal = take_rows(central_proposal, batch_indices % count)
            return integrate_importance_sampling(
                integrand, batch_indices, proposal, rule.size, True
            )

        def integrate(state: tuple[Array, Estimate]) -> tuple[Array, Estimate]:
            node_count = rule.size * (9 if rule.kind == "adaptive" else 1)
            chunk_size = max(_MAX_CHUNK_SIZE // (node_count * laplace.x.shape[1] * mode_count), 1)
            return state[0], map_in_chunks(estimate_rows, state[0], chunk_size)

        log_masses = laplace.log_mass.reshape(-1, mode_count)
        is_significant = (log_masses > log_masses.max(1, keepdims=True) - LOG_MASS_CUTOFF).ravel()
        state = batch_indices, Estimate.from_deterministic(xp.full(len(batch_indices), -np.inf))
        value, deterministic_error, deviations = update_where(is_significant, integrate, state)[1]
        is_unconverged = ~laplace.converged & is_significant & (rule.kind != "adaptive")
        # A slice with a mode is not empty, even if every node missed it.
        is_missed = is_significant & (value == -np.inf)
        value = xp.where(is_missed, laplace.value, value + laplace.log_volume)
        failure_error = _UNCONVERGED_ERROR * is_unconverged + _FAILURE_ERROR * is_missed
        return Estimate(value, deterministic_error + rounding + failure_error, deviations)


def estimate_nested_error(
    density: LogDensity, x: Array, level_set: LevelSetMap | None = None, y: Array = None
) -> Array:
    """Estimate the error of nested quadrature at each row, by comparison with other rules."""
    assert isinstance(density.function, NestedQuadrature)
    reference = dataclasses.replace(density, function=density.function.build_alternative())
    values, expected = (evaluate_log_density(d, x, level_set, y) for d in (density, reference))
    xp = get_namespace()
    return xp.where(values == expected, 0.0, xp.minimum(2 * abs(values - expected), _FAILURE_ERROR))
