"""Values of a continuous ψ at which the ratio is not a quotient of two finite densities.

At an atom, such as c in min(m, c), it is a quotient of two probabilities. At a saddle point, such
as 0 in a·b, both densities diverge like log(1 / |v|), and it is the quotient of the coefficients.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rbjax.belief.density_table import Singularities
from rbjax.compiler.analysis.discontinuities import is_piecewise
from rbjax.compiler.function import Function
from rbjax.density.level_sets import LevelSetMap, evaluate_log_density, evaluate_with_gradient
from rbjax.density.mode_search import draw_normals
from rbjax.inference.planning import ComposedQuantity, split_outer_function
from rbjax.inference.preparation import prepare_problem
from rbjax.inference.vector import compute_log_totals
from rbjax.marginals.quantity_range import round_to_short_decimal
from rbjax.marginals.scalar_slices import (
    ConditionalModes,
    build_constant_regions,
    build_slices,
    find_modes_per_configuration,
)
from rbjax.model.problem import Problem
from rbjax.numerics.backend import (
    TRUE,
    Array,
    ArrayLike,
    get_epsilon,
    get_namespace,
    is_tracing,
    while_loop,
)
from rbjax.numerics.batching import take_rows
from rbjax.numerics.logspace import logsumexp
from rbjax.status import Status, check_condition
from rbjax.tabulation.integrals import integrate_densities
from rbjax.tabulation.options import SolverOptions

# The search for atoms bisects along rays. Radii are in prior standard deviations.
_RAY_COUNT, _RAY_RADII, _BISECTION_STEPS = 32, np.geomspace(0.05, 1e4, 80), 8
_MAX_ATOMS = 8  # each costs one integral of each density
# An atom with more prior or posterior probability is refused. One with less counts as error.
_MAX_ATOM_MASS = 1e-3
# Under a transform an atom is not integrated, so the log density there must have fallen this far.
_NEGLIGIBLE_LOG_DENSITY = 15.0
# Limits on the cost of the search for saddles, which forms dense Hessians.
_SADDLE_START_COUNT, _SADDLE_STEPS, _MAX_SADDLE_COORDINATES = 12, 30, 64
_DIFFERENCE_STEP = 1e-3  # in prior standard deviations


class SingularValues(NamedTuple):
    points: Singularities
    error: ArrayLike  # of the log ratio, here and elsewhere
    is_valid: Array


def find_singular_values(
    problem: Problem,
    outer: Function | None,
    modes: Sequence[ConditionalModes],
    log_totals: Array,
    options: SolverOptions,
    name: str,
) -> SingularValues | None:
    """Return the atoms and saddle values of ψ = outer(problem.psi), or None if it can have none.

    Args:
        modes: Those of the prior and the posterior.
        log_totals: The log integrals of the two densities, atoms aside.
    """
    kind = problem.structure.kind
    if outer is None and kind in ("coordinate", "linear"):
        return None
    psi: Array = problem.psi if outer is None else ComposedQuantity(outer, problem.psi)
    has_discrete = (problem.structure.quantity_mask & problem.structure.discrete).any()
    parts = []
    if has_discrete or any(is_piecewise(f.code) for f in (problem.psi, outer) if f is not None):
        parts.append(_evaluate_atoms(problem, psi, modes, log_totals, options, name))
    if kind == "curved" and not has_discrete and not is_tracing():
        saddles = problem.cache_prior_result("saddles", lambda: _find_saddles(problem, modes[0]))
        if saddles:
            parts.append(_evaluate_saddle(problem, psi, saddles, modes, log_totals, options))
    parts = [part for part in parts if part is not None]
    if not parts:
        return None
    xp, (points, errors, flags) = get_namespace(), zip(*parts, strict=True)
    joined = Singularities(*(xp.concatenate(field) for field in zip(*points, strict=True)))
    return SingularValues(joined, sum(errors), xp.stack(flags).all())


def integrate_poles(problem: Problem, options: SolverOptions, name: str) -> SingularValues | None:
    """Run `find_singular_values` without a table from quadrature, for a sampled belief."""
    problem, outer = split_outer_function(problem)
    problem, options, states, _ = prepared = prepare_problem(problem, options)
    modes = [find_modes_per_configuration(problem, state, None) for state in states]
    log_totals, error = compute_log_totals(prepared)
    singular = find_singular_values(problem, outer, modes, log_totals, options, name)
    return singular and singular._replace(error=singular.error + error)


def describe_atom(name: str) -> str:
    return (
        f"{name} is constant over a part of the parameters, or saturates in rounding, so it has "
        "no density. Ask about that part as a true or false hypothesis, or use an unbounded scale."
    )


def _evaluate_atoms(
    problem: Problem,
    psi: Function,
    modes: Sequence[ConditionalModes],
    log_totals: Array,
    options: SolverOptions,
    name: str,
) -> SingularValues | None:
    xp = get_namespace()
    points, values = _find_constant_regions(problem, psi, modes[0])
    if is_tracing():
        is_valid = TRUE
        for state in (each.state for each in modes):
            best, dimension = state.mode_search.best, len(state.density.continuous)
            x = xp.where(problem.structure.linked, points, best.x)
            decrease = best.value - evaluate_log_density(state.density, x)
            is_notable = decrease < _NEGLIGIBLE_LOG_DENSITY + 2 * dimension
            is_valid &= ~((values == values) & is_notable).any()
        unknown = np.full((len(values), 2), np.nan)
        return SingularValues(Singularities(values, unknown[:, 0], unknown), 0.0, is_valid)
    points, values = take_rows((points, values), values == values)
    values = np.unique(values)
    check_condition(len(values) <= _MAX_ATOMS, Status.UNSUPPORTED_QUANTITY, describe_atom(name))
    if not len(values):
        return None
    regions = [build_constant_regions(each, psi, points) for each in modes]
    options = options.select_rules(regions, 3 * len(values))

    rough_log_masses = [
        region.integrate(values, rules[0], options.target_error).value - log_total
        for region, rules, log_total in zip(
            regions, options.rule_sequences, log_totals, strict=True
        )
    ]
    is_small = logsumexp(np.stack(rough_log_masses)).max() < np.log(_MAX_ATOM_MASS)
    check_condition(is_small, Status.UNSUPPORTED_QUANTITY, describe_atom(name))
    log_masses, errors = integrate_densities(regions, values, options, log_totals)
    # An atom far in a tail must not stop the rest of the analysis, so only its own query fails.
    is_accurate = errors <= options.target_error
    error = np.exp(log_masses).sum() + errors.max(where=is_accurate, initial=0.0)
    log_ratios = np.where(is_accurate, log_masses[:, 1] - log_masses[:, 0], np.nan)
    return SingularValues(Singularities(values, log_ratios, log_masses), error, TRUE)


def _find_constant_regions(
    problem: Problem, psi: Function, prior: ConditionalModes
) -> tuple[Array, Array]:
    """Return where ψ first becomes constant along each ray, and its value there, or else NaN.

    Saturation in rounding, as of a sigmoid, does not count: ψ must still vary just before it.
    """
    xp, structure = get_namespace(), problem.structure
    spread = prior.state.mode_search.best.scale * structure.quantity_mask
    origins = prior.laplace.x[np.linspace(0, len(prior.laplace.x) - 1, _RAY_COUNT).astype(int)]
    directions = draw_normals(_RAY_COUNT, structure.size, 0) * spread
    # One ray passes through zero, round which thresholds are usually set.
    to_zero = -origins[0] * (spread > 0) / _RAY_RADII[len(_RAY_RADII) // 4]
    directions = xp.concatenate([xp.where(to_zero.any(), to_zero, spread)[None], directions[1:]])

    def evaluate(radii: Array) -> tuple[Array, Array]:
        values, gradients = evaluate_with_gradient(
            psi, origins[:, None] + radii[..., None] * directions[:, None]
        )
        return values, ~gradients.any(-1) & xp.isfinite(values)

    values, is_constant = evaluate(_RAY_RADII[None])
    first, radii = is_constant.argmax(1), xp.asarray(_RAY_RADII)
    scale = xp.nanmedian(abs(values - values[:, :1])[:, len(_RAY_RADII) // 4])

    def bisect(state: tuple) -> tuple:
        lower, upper, step = state
        middle = (lower + upper) / 2
        is_inside = evaluate(middle[:, None])[1][:, 0]
        return xp.where(is_inside, lower, middle), xp.where(is_inside, middle, upper), step + 1

    start = radii[xp.maximum(first - 1, 0)], radii[first], 0
    lower, upper, _ = while_loop(
        lambda s: is_constant.any() & (s[2] < _BISECTION_STEPS), bisect, start
    )
    before, value = evaluate(xp.stack([2 * lower - upper, upper], 1))[0].T
    varies = abs(before - value) > 100 * get_epsilon() * (abs(value) + scale)
    is_atom = is_constant.any(1) & (varies | (first == 0))
    return origins + upper[:, None] * directions, xp.where(is_atom, value, np.nan)


class _Saddle(NamedTuple):
    """An affine set of codimension 2 on which ψ is stationary."""

    point: Array
    directions: Array  # [2, size]: along which ψ curves down and up
    normals: Array  # [2, size]: dual to `directions`


def _compute_curvatures(psi: Function, x: Array, directions: Array) -> Array:
    """Return the Hessians [point, direction, direction] of ψ, by differences of gradients."""
    steps = _DIFFERENCE_STEP * np.stack([directions, -directions])
    gradients = evaluate_with_gradient(psi, x[:, None, None] + steps)[1] @ directions.T
    return np.nan_to_num((gradients[:, 0] - gradients[:, 1]) / (2 * _DIFFERENCE_STEP))


def _find_saddles(problem: Problem, prior: ConditionalModes) -> list[_Saddle]:
    """Search by Newton's method in the plane of the Hessian's two extreme eigenvalues."""
    psi, mode_search = problem.psi, prior.state.mode_search
    is_free = problem.structure.quantity_mask & (mode_search.best.scale > 0)
    if not 2 <= is_free.sum() <= _MAX_SADDLE_COORDINATES:
        return []
    axes = np.diag(mode_search.best.scale)[is_free]
    x = mode_search.draw(_SADDLE_START_COUNT, 0)
    typical = np.nanmedian(abs(evaluate_with_gradient(psi, x)[1] @ axes.T).max(1))
    x = np.concatenate([mode_search.best.x * ~is_free[None], x * np.where(is_free, 0.1, 1), x])
    for _ in range(_SADDLE_STEPS):
        eigenvalues, eigenvectors = np.linalg.eigh(_compute_curvatures(psi, x, axes))
        extremes, plane = eigenvalues[:, [0, -1]], eigenvectors[..., [0, -1]].swapaxes(1, 2)
        is_indefinite = (extremes * [-1, 1] > 1e-3 * typical).all(1)
        x, extremes, plane = take_rows((x, extremes, plane), is_indefinite)
        if not len(x):
            return []
        gradients = evaluate_with_gradient(psi, x)[1] @ axes.T
        is_stationary = abs(gradients).max(1) < 1e3 * get_epsilon() * typical
        if is_stationary.all():
            break
        steps = (plane @ gradients[..., None])[..., 0] / extremes
        x = x - (steps[:, None] @ plane)[:, 0] @ axes * ~is_stationary[:, None]

    saddles: list[_Saddle] = []
    for point, rows in zip(x[is_stationary], plane[is_stationary], strict=True):
        saddle = _Saddle(point, rows @ axes, rows @ np.linalg.pinv(axes).T)
        offsets = draw_normals(8, len(axes), 0) @ axes
        within = point + offsets - offsets @ saddle.normals.T @ saddle.directions
        is_affine = (
            abs(evaluate_with_gradient(psi, within)[1] @ axes.T).max()
            < get_epsilon() ** 0.3 * typical
        )
        is_new = all(abs(s.normals @ (point - s.point)).max() > 1e-3 for s in saddles)
        saddles += [saddle] if is_affine and is_new else []
    return saddles


def _evaluate_saddle(
    problem: Problem,
    psi: Function,
    saddles: list[_Saddle],
    modes: Sequence[ConditionalModes],
    log_totals: Array,
    options: SolverOptions,
) -> SingularValues:
    """Integrate each density over the stationary sets, with the weight |det H|^(-1/2)."""
    scale = abs(
        _compute_curvatures(problem.psi, saddles[0].point[None], saddles[0].directions)
    ).max()
    values = evaluate_with_gradient(psi, np.stack([saddle.point for saddle in saddles]))[0]
    values = round_to_short_decimal(values, scale)
    log_coefficients, errors = zip(
        *(_integrate_saddle(problem, saddle, modes, options) for saddle in saddles), strict=True
    )
    distinct = np.unique(values)
    is_member = (values == distinct[:, None])[..., None]
    sums = logsumexp(np.where(is_member, np.stack(log_coefficients), -np.inf), 1) - log_totals
    is_accurate = max(errors) <= options.max_error
    log_ratios = np.where(is_accurate, sums[:, 1] - sums[:, 0], np.nan)
    poles = Singularities(distinct, log_ratios, np.full(sums.shape, -np.inf))
    return SingularValues(poles, max(errors) if is_accurate else 0.0, TRUE)


def _integrate_saddle(
    problem: Problem, saddle: _Saddle, modes: Sequence[ConditionalModes], options: SolverOptions
) -> tuple[Array, Array]:
    level_set = LevelSetMap(saddle.directions, saddle.normals, codimension=2)
    level = (saddle.normals @ saddle.point)[None]
    slices = [
        build_slices(each, level_set, each.laplace.x @ saddle.normals.T, saddle.normals[None])
        for each in modes
    ]
    method = dataclasses.replace(options.method, prior=None, posterior=None)
    options = dataclasses.replace(options, method=method).select_rules(slices, 4)
    (log_integrals,), (error,) = integrate_densities(slices, level, options)
    for density_index, each in enumerate(slices):
        x, log_weights = each.nodes(level)
        terms = (log_weights + evaluate_log_density(each.density, x)).ravel()
        x = x.reshape(len(terms), -1)
        x, terms = take_rows((x, terms), terms >= terms.max() - 2 * _NEGLIGIBLE_LOG_DENSITY)
        curvatures = _compute_curvatures(problem.psi, x, saddle.directions)
        log_weight = logsumexp(terms - np.linalg.slogdet(curvatures)[1] / 2) - logsumexp(terms)
        log_integrals[density_index] += log_weight
    return log_integrals, error
