"""Inference for a continuous scalar ψ, by tabulating its marginal prior and posterior."""

import numpy as np
from scipy import special

from rbjax.belief.axis import AxisTransform
from rbjax.belief.continuous import ContinuousBelief
from rbjax.compiler.function import Function
from rbjax.density.level_sets import evaluate_log_density, evaluate_with_gradient
from rbjax.density.mode_search import draw_normals
from rbjax.differentiation.table import attach_table_derivatives
from rbjax.inference.planning import (
    ComposedQuantity,
    apply_outer_function,
    plan_estimators,
    split_outer_function,
)
from rbjax.inference.preparation import prepare_problem
from rbjax.inference.singular_values import describe_atom, find_singular_values
from rbjax.marginals.scalar_slices import (
    ConditionalModes,
    LocationScale,
    find_modes_per_configuration,
)
from rbjax.marginals.slice_quadrature import MarginalEstimator
from rbjax.model.problem import Problem
from rbjax.numerics.backend import Array, clip, get_namespace, is_double, is_tracing
from rbjax.numerics.importance_sampling import compute_log_student
from rbjax.numerics.logspace import logsumexp
from rbjax.status import Status, check_condition, get_status, merge_statuses
from rbjax.tabulation.initial_panels import exclude_negligible_prior, tabulate_densities
from rbjax.tabulation.options import SolverOptions, check_error
from rbjax.tabulation.refinement import Tabulation
from rbjax.tabulation.rounding import estimate_rounding_error

_FLAT_SHIFT = 0.7  # arbitrary translation of the flat parameters
_FLAT_TOLERANCE = 1e-3  # on the resulting change in the shape of the log prior; empirical
_DEGREES_OF_FREEDOM = 5  # of the Student t proposal; heavy tails limit the importance weights
# Normalised importance weight allowed where ψ is NaN, and where its gradient is 0; empirical.
_MAX_NAN_WEIGHT, _MAX_CONSTANT_WEIGHT = 1e-4, 1e-3
_MAX_LOG_WEIGHT = 30  # prevents overflow


def infer_continuous(problem: Problem, options: SolverOptions, name: str) -> ContinuousBelief:
    """Plan the marginal estimators, tabulate both log densities and validate the table."""
    full_structure = problem.structure
    problem, outer = split_outer_function(problem)
    problem, options, states, status = prepare_problem(problem, options)
    xp, structure = get_namespace(), problem.structure
    density_modes = [
        find_modes_per_configuration(problem, state, options.capacities) for state in states
    ]
    plan = plan_estimators(problem, density_modes, options, name)
    status = merge_statuses(
        status, _check_flat_invariance(problem, plan.marginals[0], plan.location_scales[0], name)
    )
    plan = plan if outer is None else apply_outer_function(plan, outer, options, name)
    status = merge_statuses(status, plan.status, density_modes[0].status, density_modes[1].status)

    centre, width = plan.location_scales[1].centres[0], plan.location_scales[1].widths[0]
    is_unbounded = plan.support.unbounded
    axis = AxisTransform(plan.support, centre, xp.where(is_unbounded, 3 * width, 1.0)[()])
    unit = xp.where(is_unbounded, 1 / 3, width)[()]
    options = options.select_rules(plan.marginals, 20, start_coarse=True)
    can_diverge = structure.kind == "curved"
    mode_count = np.asarray(len(plan.location_scales[1].centres))
    mode_summary = mode_count, states[1].mode_search.has_minor_modes
    (prior, posterior), (prior_scale, posterior_scale) = plan.marginals, plan.location_scales
    tabulation = Tabulation(prior, posterior, axis, unit, None, options, can_diverge, *mode_summary)
    limits = axis.limits()
    limits = limits if plan.limits is None else clip(axis.y_to_t(plan.limits), *limits)
    if structure.plain.has_while_loop:
        # Its iteration count can grow without bound, as for a stiff ODE at an extreme rate.
        limits = exclude_negligible_prior(tabulation, posterior_scale, limits)
    tabulation = tabulate_densities(tabulation, prior_scale, posterior_scale, limits)
    table, error, is_proper, levels = tabulation.build_solution()

    sites = structure.format_site_names(structure.quantity_mask)
    messages = (
        f"The prior of {name} does not integrate to one. Give {sites} a proper prior.",
        f"The posterior of {name} does not integrate to one.",
    )
    for condition, message in zip(is_proper, messages, strict=True):
        status = merge_statuses(
            status, check_condition(condition, Status.IMPROPER_DENSITY, message)
        )
    if outer is not None or structure.kind not in ("coordinate", "linear"):
        psi: Array = problem.psi if outer is None else ComposedQuantity(outer, problem.psi)
        for modes, log_total in zip(density_modes, table.totals, strict=True):
            status = merge_statuses(status, _check_total_mass(psi, modes, log_total, error, name))
    if singular := find_singular_values(problem, outer, density_modes, table.totals, options, name):
        table = table.attach_singularities(singular.points)
        error += singular.error
        status = merge_statuses(status, get_status(singular.is_valid, Status.UNSUPPORTED_QUANTITY))
    max_modes = max(prior.modes, posterior.modes, *(len(s.mode_search.modes.x) for s in states))
    panel_capacity = 8 * ((len(table.trusted) + 11) // 8)
    method = options.build_method(levels, modes=max_modes, panels=panel_capacity, **plan.choices)
    # Rounding error appears as interpolation error; in float64 that covers all that matters.
    rounding_error = 0.0 if is_double() else estimate_rounding_error(problem, states, unseen=0.3)
    if is_tracing():
        is_accurate = (error + rounding_error <= options.max_error) & is_proper.all()
        status = merge_statuses(
            status, get_status(is_accurate | ~tabulation.is_full, Status.PANEL_CAPACITY)
        )
    error, status = check_error(error, status, options, name, rounding_error)
    belief = ContinuousBelief(error, status, method, name, is_double(), table, tabulation)
    if problem.live is None:
        return belief
    return attach_table_derivatives(belief, full_structure, states, problem.live)


def _check_flat_invariance(
    problem: Problem, prior: MarginalEstimator, location_scale: LocationScale, name: str
) -> Array:
    """Check that translating the flat parameters changes the log prior only by a constant.

    The marginal prior holds those parameters fixed, which is valid only under this invariance.
    """
    flat_mask = problem.structure.flat & problem.structure.linked
    if not flat_mask.any():
        return Status.OK
    psi_shift = (problem.structure.quantity_mask @ flat_mask) * (problem.structure.kind == "linear")
    translated = prior.translate(_FLAT_SHIFT * flat_mask, _FLAT_SHIFT * psi_shift)
    y = location_scale.centres[0] + location_scale.widths[0] * np.array([-1.0, 0.3, 1.5])
    before, after = (
        marginal.integrate(y, prior.rules[0], 3e-2) for marginal in (prior, translated)
    )
    differences = after.value - before.value
    return check_condition(
        differences.max() - differences.min()
        < _FLAT_TOLERANCE + (before.deterministic_error + after.deterministic_error).max(),
        Status.IMPROPER_DENSITY,
        f"The prior of {name} is improper, as it changes with "
        f"{problem.structure.format_site_names(flat_mask)}, whose prior is flat. Give it a "
        "proper prior.",
    )


def _check_total_mass(
    psi: Function, conditional_modes: ConditionalModes, log_total: Array, error: Array, name: str
) -> Array:
    """Check by importance sampling that the slices cover all mass, and ψ has no atom or NaN.

    The proposal is a Student t at the highest mode. The check fails if the sampled mass exceeds
    exp(`log_total`) by more than five standard errors plus the error of the table.
    """
    xp, density = get_namespace(), conditional_modes.state.density
    laplace = conditional_modes.select_highest(1)
    draw_count, size = 128 if is_tracing() else 512, len(density.continuous)
    df = _DEGREES_OF_FREEDOM
    radial_scales = np.sqrt(df / special.chdtri(df, (np.arange(draw_count) + 0.5) / draw_count))
    nodes = draw_normals(draw_count, size, 1) * radial_scales[:, None]
    log_proposal = compute_log_student((nodes**2).sum(1), size, df)
    x = laplace.x[0] + nodes @ laplace.factor[0].T
    log_weights = evaluate_log_density(density, x) - log_proposal + laplace.log_volume[0]
    values, gradients = evaluate_with_gradient(psi, x)
    normalized_weights = xp.exp(log_weights - logsumexp(log_weights))
    has_no_nan = normalized_weights @ (1.0 * xp.isnan(values)) < _MAX_NAN_WEIGHT
    has_no_atom = normalized_weights @ (1.0 * ~gradients.any(1)) < _MAX_CONSTANT_WEIGHT
    weights = xp.exp(xp.minimum(log_weights - log_total, _MAX_LOG_WEIGHT))
    is_covered = ~(weights.mean() - 5 * weights.std() / draw_count**0.5 > 1.001 + 2 * error)
    nan_message = f"{name} is NaN for some values of the parameters."
    mass_message = f"The level sets of {name} miss some probability mass. Simplify the function."
    return merge_statuses(
        check_condition(has_no_nan, Status.INVALID_INPUT, nan_message),
        check_condition(has_no_atom, Status.UNSUPPORTED_QUANTITY, describe_atom(name)),
        check_condition(is_covered, Status.UNSUPPORTED_QUANTITY, mass_message),
    )
