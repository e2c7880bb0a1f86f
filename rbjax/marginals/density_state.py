"""The mode searches and truncation bounds that every estimator starts from."""

from typing import NamedTuple

import numpy as np

from rbjax.density.distinct_modes import MAX_MODES
from rbjax.density.level_sets import LevelSetMap, UnconstrainedQuantity
from rbjax.density.mode_search import ModeSearchResult, find_posterior_modes, find_prior_modes
from rbjax.errors import AccuracyError
from rbjax.marginals.enumeration import TruncationBounds, find_truncation_bounds
from rbjax.marginals.method import Blocks, Method
from rbjax.model.inputs import check_input
from rbjax.model.problem import LogDensity, Problem
from rbjax.model.support import Range
from rbjax.numerics.backend import Array, get_namespace
from rbjax.status import Status, check_condition, get_status, merge_statuses

MAX_PARAMETERS = 2000


class DensityState(NamedTuple):
    """The prior or the posterior, with its modes and the bounds of its discrete coordinates."""

    density: LogDensity
    identity_map: LevelSetMap
    mode_search: ModeSearchResult
    truncation: TruncationBounds


def build_density_states(
    problem: Problem, capacities: Method | None, blocks: Blocks | None
) -> tuple[DensityState, DensityState, Array]:
    """Return the states of the marginal prior and the posterior, and their status."""
    xp, structure, marginal = get_namespace(), problem.structure, problem.marginal_prior
    if len(problem.posterior.continuous) > MAX_PARAMETERS:
        raise AccuracyError(
            f"The model has {structure.size:,} parameters, and the most that can be integrated "
            f"is {MAX_PARAMETERS:,}."
        )
    identity_map = search_map = LevelSetMap.build_identity(structure.size)
    if structure.kind == "curved" and not structure.is_vector:
        # The mode search and the slices then share one compiled kernel.
        real_line = Range(np.float64(-np.inf), np.float64(np.inf))
        search_map = LevelSetMap.build_identity(
            structure.size, UnconstrainedQuantity(problem.psi, real_line, np.float64(1))
        )
    min_capacity = 3 if structure.size == 1 else 1
    mode_capacity = None if capacities is None else max(capacities.modes, min_capacity)
    initial_search, prior_search = problem.cache_prior_result(
        ("guides", mode_capacity), lambda: _search_prior(problem, search_map, mode_capacity)
    )
    message = "The prior density is zero, or not finite, at every starting point."
    is_valid = problem.valid & check_input(prior_search.best.value > -np.inf, message)
    search_cache, key = (
        {} if problem.surveys is None else problem.surveys,
        str((blocks and blocks.members, mode_capacity)),
    )
    if key not in search_cache:
        search_cache[key] = find_posterior_modes(problem, search_map, initial_search, mode_capacity)
    posterior = search_cache[key]
    is_valid &= check_input(
        posterior.best.value > -np.inf,
        "The likelihood is zero, or not finite, at every starting point. "
        "Check that the model can produce these data.",
    )
    mode_status = check_condition(
        prior_search.is_within_capacity & posterior.is_within_capacity,
        Status.MODE_CAPACITY,
        f"The model has more than {MAX_MODES} modes, or is not identified. "
        "Remove its symmetries, with an ordered constraint for instance.",
    )
    prior_bounds = find_truncation_bounds(problem, marginal, search_map, prior_search)
    bounds = find_truncation_bounds(problem, problem.posterior, search_map, posterior).joined(
        prior_bounds
    )
    if len(problem.prior.discrete) > len(marginal.discrete):
        # Far in a tail of ψ, a discrete parameter can take any value of its prior.
        x = xp.where(initial_search.best.scale > 0, initial_search.best.x, posterior.best.x)
        start = posterior._replace(modes=posterior.modes._replace(x=x[None]))
        bounds = bounds.joined(
            find_truncation_bounds(
                problem,
                LogDensity(problem.prior.function, (), problem.prior.discrete),
                identity_map,
                start,
            )
        )
    states = (
        DensityState(marginal, search_map, prior_search, prior_bounds),
        DensityState(problem.posterior, search_map, posterior, bounds),
    )
    return *states, merge_statuses(get_status(is_valid, Status.INVALID_INPUT), mode_status)


def _search_prior(
    problem: Problem, search_map: LevelSetMap, mode_capacity: int | None
) -> tuple[ModeSearchResult, ModeSearchResult]:
    """Return the search that initialises the posterior's, and that of the marginal prior."""
    structure, marginal = problem.structure, problem.marginal_prior
    is_whole_prior = (
        marginal.continuous + marginal.discrete == problem.prior.continuous + problem.prior.discrete
    )
    if is_whole_prior or not structure.prior_separates:
        initial_search = marginal_search = find_prior_modes(
            problem, marginal, search_map, mode_capacity
        )
    else:
        initial_search = find_prior_modes(problem, problem.prior, search_map, mode_capacity)
        is_unbounded = mode_capacity is None and initial_search.is_unbounded
        if structure.kind in ("coordinate", "linear") and not (is_unbounded or structure.is_vector):
            marginal_search = _restrict_modes(initial_search, marginal)
        else:
            marginal_search = find_prior_modes(problem, marginal, search_map, mode_capacity)
    return initial_search, marginal_search


def _restrict_modes(mode_search: ModeSearchResult, density: LogDensity) -> ModeSearchResult:
    """Restrict `mode_search` to `density`, a factor of the prior independent of the rest."""
    xp, modes = get_namespace(), mode_search.modes
    is_kept = np.isin(np.arange(modes.x.shape[1]), density.continuous + density.discrete)
    x = xp.where(is_kept, modes.x, modes.x[0])
    return mode_search._replace(modes=modes._replace(x=x, factor=modes.factor * is_kept[:, None]))
