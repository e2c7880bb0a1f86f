"""The range and linearity of a derived ψ, by multiscale sampling and local optimisation."""

import dataclasses

import numpy as np

from rbjax.compiler.function import Function
from rbjax.density.laplace import find_conditional_modes
from rbjax.density.level_sets import LevelSetMap, evaluate_with_gradient
from rbjax.density.mode_search import draw_multiscale_offsets, draw_normals
from rbjax.model.problem import LogDensity, Problem
from rbjax.model.support import Range
from rbjax.numerics.backend import (
    Array,
    cond,
    get_epsilon,
    get_namespace,
    pytree_dataclass,
)

# All thresholds are empirical.
_UNBOUNDED_DISTANCE = 1e5  # in median absolute deviations; a value beyond it implies no bound
_MAX_BOUND_DISTANCE = 1e4  # the same, for the result of optimisation
MIN_BOUND_REPEATS = 3  # a sampled extremum that occurs this often is a bound


@pytree_dataclass
class _ScaledQuantity:
    psi: Function
    factor: Array

    def __call__(self, x: Array) -> Array:
        return self.factor * self.psi(x)

    @property
    def cost(self) -> int:
        return self.psi.cost


def find_quantity_range(psi: Function, free: np.ndarray, modes: Array, prior_scale: Array) -> Range:
    """Return the range of ψ. An uncertain bound is infinite, which is conservative.

    Args:
        free: The continuous coordinates that it depends on.
        modes: [mode, size]; those of the prior.
        prior_scale: The prior's scale along each continuous coordinate.
    """
    xp, size = get_namespace(), len(prior_scale)
    prior_scale = xp.where(prior_scale > 0, prior_scale, 1.0) * free
    centres = modes[np.arange(128) % len(modes)]
    typical_values, gradients = evaluate_with_gradient(
        psi, centres[:32] + prior_scale * draw_normals(32, size, 0)
    )
    median = xp.nanmedian(typical_values)
    scale = xp.nanmedian(abs(typical_values - median))
    directions = xp.sign(xp.nan_to_num(gradients[:8])) * np.resize([1.0, -1.0], 8)[:, None]
    max_exponent = 12.0 if get_epsilon() < 1e-10 else 7.0
    exponents = 1, 2, max_exponent / 2, max_exponent
    x = xp.concatenate([
        centres + prior_scale * draw_multiscale_offsets(128, size, 0, 0.0, 2.0),
        centres + prior_scale * draw_multiscale_offsets(128, size, 1, 0.0, max_exponent),
        centres * ~free + prior_scale * draw_multiscale_offsets(128, size, 2, -max_exponent, 0.0),
        *(centres[:8] + prior_scale * directions * 10**power for power in exponents),
    ])  # fmt: skip
    values = evaluate_with_gradient(psi, x)[0]

    def find_bound(sign: float) -> Array:
        objective = xp.where(values == values, sign * (values - median) / scale, -np.inf)
        maximum = objective.max()

        def optimize_bound() -> Array:
            scaled_quantity = _ScaledQuantity(psi, sign / scale)
            density = LogDensity(scaled_quantity, tuple(np.flatnonzero(free).tolist()), ())
            starts = x[xp.argsort(-objective)[np.array([0, 1, 8, 64])]]
            identity_map, radii = LevelSetMap.build_identity(size), prior_scale + 0 * starts
            optima = find_conditional_modes(
                density, identity_map, starts, np.zeros(4), radii, 1e-14
            )
            best = optima.value.argmax()
            value = optima.value[best] * scale * sign
            is_near = abs(value - median) < _MAX_BOUND_DISTANCE * scale
            return xp.where(optima.converged[best] & is_near, value, sign * np.inf)

        # A bound is attained repeatedly where ψ saturates or has a zero.
        repeat_count = (objective >= maximum - max(1e-9, 10 * get_epsilon())).sum()
        is_unbounded = maximum > _UNBOUNDED_DISTANCE
        sampled = xp.where(is_unbounded, sign * np.inf, values[objective.argmax()])
        is_known = is_unbounded | (repeat_count >= MIN_BOUND_REPEATS)
        return round_to_short_decimal(cond(is_known, lambda: sampled, optimize_bound), scale)

    return Range(find_bound(-1.0), find_bound(1.0))


def detect_linearity(problem: Problem) -> Problem:
    """Mark ψ as linear if its nonlinear terms cancel, as they do in a log odds ratio."""
    structure = problem.structure
    is_candidate = structure.in_log_domain and structure.kind == "curved"
    if not is_candidate or structure.discrete.any():
        return problem
    x = draw_multiscale_offsets(128, structure.size, 0, -1.0, 2.0)
    values, gradients = evaluate_with_gradient(problem.psi, x)
    residuals = values - values[0] - (x - x[0]) @ gradients[0]
    if not (abs(residuals) <= 100 * get_epsilon() * (1 + abs(x)) @ abs(gradients[0])).all():
        return problem
    return dataclasses.replace(problem, structure=structure.replace_kind("linear"))


def round_to_short_decimal(bound: Array, scale: Array) -> Array:
    """Round `bound` to about 1% of `scale`, if that changes it only negligibly."""
    xp = get_namespace()
    unit = 10.0 ** xp.ceil(2 - xp.log10(scale))
    rounded = xp.round(bound * unit) / unit + 0.0
    is_negligible = abs(rounded - bound) < max(1e-7, 10 * get_epsilon()) * scale
    return xp.where(is_negligible, rounded, bound)[()]
