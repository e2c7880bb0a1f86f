"""The belief about a piecewise constant ψ, such as an argmax, from the volume of each level set."""

import numpy as np

from rbjax.belief.discrete import DiscreteBelief
from rbjax.density.level_sets import evaluate_with_gradient
from rbjax.differentiation.reweighting import raise_no_derivative
from rbjax.inference.discrete import (
    build_discrete_belief,
    check_table_error,
    find_distinct,
    get_end_rows,
    sort_table,
)
from rbjax.inference.discrete_tails import LOG_RATIO_CUTOFF
from rbjax.inference.preparation import prepare_problem
from rbjax.marginals.scalar_slices import (
    ConditionalModes,
    build_constant_regions,
    find_modes_per_configuration,
)
from rbjax.model.problem import Problem
from rbjax.numerics.autodiff import attach_surrogate_derivative
from rbjax.numerics.backend import Array, get_namespace, is_tracing
from rbjax.numerics.rules import Estimate, Rule
from rbjax.status import Status, check_condition
from rbjax.tabulation.integrals import tabulate_masses
from rbjax.tabulation.options import SolverOptions

_MAX_VALUES, _MAX_TRACED_VALUES = 512, 32  # each value costs one integral of each density
_DRAW_COUNT = 2048
# Multiples of each mode's scale: for the values that have mass, and for all that ψ can take.
_NEAR_SCALES = np.resize([1.0, 2.0, 1.0, 3.0], _DRAW_COUNT)
_FAR_SCALES = np.geomspace(3, 1e3, _DRAW_COUNT)
_LOG_MASS_CUTOFF = -12.0  # values beyond an end value of greater log mass must be listed


def infer_by_volume(problem: Problem, options: SolverOptions, name: str) -> DiscreteBelief:
    """Integrate the prior and the posterior over the set on which ψ has each of its values."""
    prepared = prepare_problem(problem, options)
    xp, (problem, options, states, _) = get_namespace(), prepared
    modes = [find_modes_per_configuration(problem, state, options.capacities) for state in states]
    scales = _NEAR_SCALES, _FAR_SCALES
    x = xp.concatenate([_draw_around_modes(problem, each, s) for s in scales for each in modes])
    sampled = evaluate_with_gradient(problem.psi, x)[0]
    near, far = xp.split(sampled, 2)
    if problem.structure.psi_dtype.kind == "b":
        values = xp.asarray([0.0, 1.0])
    else:
        capacity = min(options.method.values, _MAX_TRACED_VALUES)
        values = find_distinct(xp.where(sampled == sampled, sampled, near[0]), capacity)
        if is_tracing():
            values = xp.where(xp.isin(sampled, values).all(), values, find_distinct(near, capacity))
        elif len(values) > _MAX_TRACED_VALUES:
            values = find_distinct(near, capacity)
    capacity_status = check_condition(
        xp.isin(near, values).all() & (len(values) <= _MAX_VALUES),
        Status.VALUE_CAPACITY,
        f"{name} is NaN, or takes more than {_MAX_VALUES} values. For bins of a continuous "
        "quantity, infer the quantity and use `belief.cells(width)`.",
    )
    starts = x[(sampled == values[:, None]).argmax(1)]
    quadratures = [build_constant_regions(each, problem.psi, starts) for each in modes]
    options = options.select_rules(quadratures, 3 * len(values))

    def estimate_masses(density_index: int, rule: Rule) -> Estimate:
        is_padding = values == np.inf
        levels = xp.where(is_padding, values[0], values)
        masses = quadratures[density_index].integrate(levels, rule, options.target_error)
        return masses.add_log_factor(xp.where(is_padding, -np.inf, 0.0))

    is_complete = (xp.isin(far, values) | (far != far)).all()
    values, table = sort_table(values, tabulate_masses(estimate_masses, options))
    (lowest, highest), ends = (
        get_end_rows(a, table.log_masses) for a in (values, table.log_masses)
    )
    is_open = xp.stack([xp.nanmin(far) < lowest, xp.nanmax(far) > highest])
    is_notable = (ends.max(1) > _LOG_MASS_CUTOFF) | (ends[:, 1] - ends[:, 0] > LOG_RATIO_CUTOFF)
    range_status = check_condition(
        is_complete | ~(is_open & is_notable).any(),
        Status.UNSUPPORTED_QUANTITY,
        f"The plausible values of {name} go beyond those that could be listed. Write it as "
        "a step function of one continuous quantity, or clip it.",
    )
    statuses = modes[0].status, modes[1].status, capacity_status, range_status
    error, status = check_table_error(prepared, table, statuses, name)
    mode_count = max(quadrature.modes for quadrature in quadratures)
    method = options.build_method(table.levels, modes=mode_count, by_volume=True)
    masses = attach_surrogate_derivative(raise_no_derivative, table.log_masses, problem.live)
    return build_discrete_belief(problem, values, masses, error, status, method, name)


def _draw_around_modes(problem: Problem, modes: ConditionalModes, scales: Array) -> Array:
    """Return normal draws round the modes, with each combination of discrete values in turn."""
    x = modes.state.mode_search.draw(len(scales), 0, scales[:, None])
    predictors = modes.predictors.x[np.arange(len(scales)) % len(modes.predictors.x)]
    return get_namespace().where(problem.structure.discrete, predictors, x)
