"""Selection of the marginal density estimators from the dependence of ψ on the coordinates."""

import dataclasses
from collections.abc import Callable

import numpy as np

from rbjax.compiler.analysis.quantity_analysis import decompose_quantity, has_corners
from rbjax.compiler.function import Function
from rbjax.density.distinct_modes import MAX_MODES
from rbjax.density.level_sets import UnconstrainedQuantity, evaluate_with_gradient
from rbjax.marginals.change_of_variables import (
    ChangeOfVariables,
    find_monotone_branches,
    find_resolvable_range,
)
from rbjax.marginals.heavy_tails import add_heavy_tail_predictors
from rbjax.marginals.line_sampling import LineSampling, build_parallel_sampler, build_radial_sampler
from rbjax.marginals.quantity_range import detect_linearity, find_quantity_range
from rbjax.marginals.scalar_slices import (
    ConditionalModes,
    LocationScale,
    add_tail_predictors,
    build_linear_slices,
    build_nonlinear_slices,
    compute_linear_location_scale,
    estimate_location_scale,
)
from rbjax.marginals.slice_quadrature import MarginalEstimator, SliceQuadrature
from rbjax.model.problem import Problem
from rbjax.model.support import Range
from rbjax.numerics.backend import (
    Array,
    clip,
    get_namespace,
    is_tracing,
    may_hold,
    pytree_dataclass,
)
from rbjax.status import Status, check_condition, get_status, merge_statuses
from rbjax.tabulation.options import SolverOptions
from rbjax.tabulation.panels import OUTWARD

_MAX_BRANCHES = 64  # monotone branches of ψ in an eager call; empirical


@dataclasses.dataclass
class Plan:
    """The support of ψ, with an estimator and a location and scale for each density."""

    support: Range
    marginals: list[MarginalEstimator]
    location_scales: list[LocationScale]
    status: Array = Status.OK
    limits: Array = None  # of y, if narrower than its range
    choices: dict = dataclasses.field(default_factory=dict)  # fields to record in the `Method`

    def add_status(self, status: Array) -> None:
        self.status = merge_statuses(self.status, status)


def split_outer_function(problem: Problem) -> tuple[Problem, Function | None]:
    """Factor ψ = g(h(θ)) with scalar h, as in |a - b|; return the problem for h, and g.

    Returns `(problem, None)` if there is no such factorisation.
    """
    structure, psi = problem.structure, problem.psi
    decomposition = decompose_quantity(psi.code) if structure.kind == "curved" else None
    if decomposition is None or (structure.quantity_mask & structure.discrete).any():
        return (problem if is_tracing() else detect_linearity(problem)), None
    inner = dataclasses.replace(
        problem,
        psi=Function(psi.constants, decomposition.inner),
        structure=structure.replace_kind("linear" if decomposition.linear else "curved"),
    )
    inner = inner if is_tracing() else detect_linearity(inner)
    return inner, Function(psi.constants, decomposition.outer)


def plan_estimators(
    problem: Problem, density_modes: list[ConditionalModes], options: SolverOptions, name: str
) -> Plan:
    is_linear = problem.structure.kind in ("coordinate", "linear")
    return (_plan_linear if is_linear else _plan_nonlinear)(problem, density_modes, options, name)


def _plan_linear(
    problem: Problem, density_modes: list[ConditionalModes], options: SolverOptions, name: str
) -> Plan:
    """Plan hyperplane slices for ψ = normal · x + offset."""
    quantity_mask = problem.structure.quantity_mask
    if problem.structure.kind == "coordinate":
        index = quantity_mask.argmax()
        support = Range(problem.lower[index], problem.upper[index])
        normal = 1.0 * quantity_mask
        offset = 0.0
    else:
        xp, size = get_namespace(), len(quantity_mask)
        values, gradients = evaluate_with_gradient(problem.psi, np.zeros((1, size)))
        normal, offset = gradients[0], values[0]
        for index in np.flatnonzero(quantity_mask & problem.structure.discrete):
            axis = 1.0 * (np.arange(size) == index)
            slope = evaluate_with_gradient(problem.psi, axis[None])[0][0] - offset
            normal = normal + axis * slope
        support = Range(*xp.asarray([-np.inf, np.inf]))
    (prior, posterior), scales = _build_hyperplanes(density_modes, normal, offset)
    message = f"{name} does not vary with any proper parameter."
    status = check_condition(scales[0].widths[0] > 0, Status.INVALID_INPUT, message)
    capacity, is_sum = options.mode_capacity, quantity_mask.sum() > 1
    prior, prior_fits = _cache_prior_slices(
        problem, "tails", lambda: add_tail_predictors(problem, prior, scales[0], capacity, is_sum)
    )
    posterior, posterior_fits = add_tail_predictors(problem, posterior, scales[1], capacity, False)
    posterior, tails_fit = add_heavy_tail_predictors(problem, posterior, density_modes[1], capacity)
    capacity_status = get_status(prior_fits & posterior_fits & tails_fit, Status.MODE_CAPACITY)
    return Plan(support, [prior, posterior], scales, merge_statuses(status, capacity_status))


def _build_hyperplanes(
    density_modes: list[ConditionalModes], normal: Array, offset: Array
) -> tuple[list[SliceQuadrature], list[LocationScale]]:
    slices = [build_linear_slices(modes, normal, offset) for modes in density_modes]
    return slices, [compute_linear_location_scale(modes, normal, offset) for modes in density_modes]


def _cache_prior_slices(
    problem: Problem, key: str, compute: Callable[[], tuple[SliceQuadrature, Array]]
) -> tuple[SliceQuadrature, Array]:
    """Cache the prior's slices without their density, which would keep the data alive."""

    def compute_without_density() -> tuple[SliceQuadrature, Array]:
        slices, is_valid = compute()
        return dataclasses.replace(slices, density=None), is_valid  # type: ignore[arg-type]

    slices, is_valid = problem.cache_prior_result(key, compute_without_density)
    return dataclasses.replace(slices, density=problem.marginal_prior), is_valid


def _plan_nonlinear(
    problem: Problem, density_modes: list[ConditionalModes], options: SolverOptions, name: str
) -> Plan:
    """Plan a change of variables for a ψ of one coordinate, and level sets otherwise."""
    xp, prior, structure = get_namespace(), density_modes[0], problem.structure
    continuous_mask = structure.quantity_mask & ~structure.discrete
    scale = prior.state.mode_search.best.scale
    support = problem.cache_prior_result(
        "range", lambda: find_quantity_range(problem.psi, continuous_mask, prior.laplace.x, scale)
    )

    def fit_location_scale(conditional_modes: ConditionalModes) -> LocationScale:
        laplace = conditional_modes.select_highest(MAX_MODES)
        return estimate_location_scale(problem.psi, laplace.x, laplace.factor, support)

    location_scales = [
        problem.cache_prior_result("location", lambda: fit_location_scale(prior)),
        fit_location_scale(density_modes[1]),
    ]
    plan = Plan(support, [], location_scales, _check_nonconstant(support, name))
    if structure.kind == "single":
        axis = structure.quantity_mask
        slices, scales = _build_hyperplanes(density_modes, 1.0 * axis, 0.0)
        plan.marginals, x = list(slices), prior.laplace.x[0]
        return _apply_change_of_variables(plan, problem.psi, x, axis, scales, options, name)
    plan.limits = np.array([-np.inf, np.inf])
    message = (
        f"{name} is not monotone in any of its parameters, nor along rays from its least or "
        "greatest value. Write it as a simpler function, or pass draws to `from_draws`."
    )
    for density_index, modes in enumerate(density_modes):
        marginal, is_valid, limits = _select_level_set_estimator(
            problem, plan, modes, options, density_index
        )
        plan.marginals.append(marginal)
        plan.add_status(check_condition(is_valid, Status.UNSUPPORTED_QUANTITY, message))
        plan.limits = xp.sort(clip(limits, *plan.limits))
        if isinstance(marginal, LineSampling) and marginal.paths.is_radial:
            plan.choices["rays"] = True
    return plan


def _check_nonconstant(support: Range, name: str) -> Array:
    message = f"{name} is constant, or NaN, under the prior."
    return check_condition(support.lower < support.upper, Status.INVALID_INPUT, message)


def _select_level_set_estimator(
    problem: Problem,
    plan: Plan,
    modes: ConditionalModes,
    options: SolverOptions,
    density_index: int,
) -> tuple[MarginalEstimator, Array, Array]:
    """Return the estimator for a ψ of several coordinates, its validity and the limits of y."""
    method, capacity, infinite_limits = options.method, options.mode_capacity, np.inf * OUTWARD()
    location_scale = plan.location_scales[density_index]
    quantity = UnconstrainedQuantity(problem.psi, plan.support, location_scale.widths[0])
    sampler_args = modes.state.density, modes.state.mode_search, quantity
    can_sample_lines = not modes.state.density.discrete

    def cache_if_prior(
        key: str, compute: Callable[[], tuple[SliceQuadrature, Array]]
    ) -> tuple[SliceQuadrature, Array]:
        return compute() if density_index else _cache_prior_slices(problem, key, compute)

    if not method.rays:
        slices, is_monotone = cache_if_prior(
            "slices", lambda: build_nonlinear_slices(problem, modes, quantity)
        )
    if method.rays or (can_sample_lines and not is_tracing() and not is_monotone):
        return build_radial_sampler(*sampler_args)
    if can_sample_lines and slices.dimension > 1 and has_corners(problem.psi.code):
        path = slices.level_set.direction, slices.level_set.slope_sign, capacity
        return build_parallel_sampler(*sampler_args, *path), is_monotone, infinite_limits
    # On a one-dimensional slice, the quadrature rule itself detects a second mode.
    is_single_line = density_index and slices.dimension == 1 and method.modes == 1
    if (is_single_line and may_hold(slices.level_set.slope_sign)) or not may_hold(is_monotone):
        return slices, is_monotone, infinite_limits
    extended_slices, is_within_capacity = cache_if_prior(
        "tails", lambda: add_tail_predictors(problem, slices, location_scale, capacity)
    )
    plan.add_status(get_status(is_within_capacity | ~is_monotone, Status.MODE_CAPACITY))
    return extended_slices, is_monotone, infinite_limits


def _apply_change_of_variables(
    plan: Plan,
    psi: Function,
    x: Array,
    axis: np.ndarray,
    coordinate_scales: list[LocationScale],
    options: SolverOptions,
    name: str,
) -> Plan:
    """Convert one coordinate's marginals to those of ψ, by summing over monotone branches."""
    xp = get_namespace()
    centres, scales = (xp.concatenate(pair) for pair in zip(*coordinate_scales, strict=True))
    capacity = options.method.branches if is_tracing() else _MAX_BRANCHES
    branches = find_monotone_branches(psi, x, axis, centres, scales, capacity)
    width = xp.minimum(*(location_scale.widths[0] for location_scale in plan.location_scales))
    unconstrained_psi = UnconstrainedQuantity(psi, plan.support, width)
    message = f"{name} has more than {capacity} monotone branches."
    plan.add_status(check_condition(branches.is_within_capacity, Status.BRANCH_CAPACITY, message))
    plan.limits = find_resolvable_range(unconstrained_psi, branches)
    plan.choices["branches"] = max(len(branches.is_active), 3)
    plan.marginals = [
        ChangeOfVariables(marginal, unconstrained_psi, branches, location_scale.centres[0])
        for marginal, location_scale in zip(plan.marginals, coordinate_scales, strict=True)
    ]
    return plan


@pytree_dataclass
class ComposedQuantity:
    """The composition ψ(x) = function(inner(x)), with a scalar inner function."""

    function: Function
    inner: Function | Range  # a `Range` stands for its constraining transform

    def __call__(self, x: Array) -> Array:
        inner = self.inner
        return self.function(inner.constrain(x) if isinstance(inner, Range) else inner(x)[None])

    @property
    def cost(self) -> int:
        return self.function.cost + getattr(self.inner, "cost", 10)


def apply_outer_function(
    inner: Plan, function: Function, options: SolverOptions, name: str
) -> Plan:
    """Return the plan for `function(h)`, given the plan `inner` for the scalar h."""
    psi: Array = ComposedQuantity(function, inner.support)
    axis, prior_scale = np.ones(1, bool), inner.location_scales[0]
    support = find_quantity_range(psi, axis, prior_scale.centres[:, None], prior_scale.widths[:1])
    location_scales = [
        estimate_location_scale(
            psi, location_scale.centres[:, None], location_scale.widths[:, None, None], support
        )
        for location_scale in inner.location_scales
    ]
    status = merge_statuses(inner.status, _check_nonconstant(support, name))
    plan = Plan(support, inner.marginals, location_scales, status, choices=inner.choices)
    plan = _apply_change_of_variables(
        plan, psi, np.zeros(1), axis, inner.location_scales, options, name
    )
    if inner.limits is not None:
        xp = get_namespace()
        ends = support.unconstrain(evaluate_with_gradient(psi, inner.limits[:, None])[0])
        is_finite = xp.isfinite(inner.limits) & (ends == ends)
        is_below = ends < location_scales[1].centres[0]
        lower = ends.max(where=is_finite & is_below, initial=-np.inf)
        upper = ends.min(where=is_finite & ~is_below, initial=np.inf)
        plan.limits = clip(plan.limits, lower, upper)
    return plan
