"""Mode search, preceded by block elimination where that makes the posterior closer to normal."""

import dataclasses
from typing import NamedTuple

import numpy as np

from rbjax.density.level_sets import evaluate_log_density
from rbjax.density.mode_search import draw_normals
from rbjax.differentiation.jumps import guard_thresholds
from rbjax.errors import AccuracyError
from rbjax.inference.block_elimination import (
    find_changed_terms,
    find_single_block,
    find_small_blocks,
    marginalize_blocks,
)
from rbjax.marginals.density_state import MAX_PARAMETERS, DensityState, build_density_states
from rbjax.marginals.method import Blocks
from rbjax.marginals.slice_quadrature import estimate_nested_error
from rbjax.model.problem import Problem
from rbjax.model.terms import build_term_functions
from rbjax.numerics.backend import Array, is_tracing
from rbjax.status import merge_statuses
from rbjax.tabulation.options import SolverOptions

MAX_LATENTS = 20_000  # bounds the cost of the search for blocks
_MAX_DIRECT_SIZE = 40  # a larger model is searched for blocks before any mode search
_GROUP_COUNT = 127
_MAX_COUPLED = 51  # 48 parameters outside the blocks, and one block of 3
_MAX_ENUMERATED = 4  # more discrete nuisance parameters are summed block by block
_MAX_LEVELS = 1 << 16  # of each of those
# The remaining constants are empirical.
_MAX_DIRECT_DISCRETE = 4  # discrete nuisance coordinates that are enumerated jointly
_DIRECT_THRESHOLD = 0.6  # nonnormality below which blocks are not searched for
_SMALL_BLOCK_DISCOUNT = 1.5  # divides the nonnormality, to prefer small blocks
_SINGLE_BLOCK_THRESHOLD = 1.5  # nonnormality above which a single block is tried
_MAX_BLOCK_RULE = 4  # highest initial rule level of the nested quadrature
_DRAW_COUNT = 64  # for measuring nonnormality


class PreparedProblem(NamedTuple):
    problem: Problem
    options: SolverOptions
    sides: tuple[DensityState, DensityState]  # the marginal prior and the posterior
    status: Array


def prepare_problem(problem: Problem, options: SolverOptions) -> PreparedProblem:
    """Find the modes of both densities, choosing among no blocks, small blocks and one block."""
    structure = problem.structure
    if options.method.blocks:
        return _prepare_with_blocks(problem, options, options.method.blocks)
    if (
        is_tracing()
        or structure.is_restricted
        or not 2 <= (~structure.quantity_mask).sum() <= MAX_LATENTS
    ):
        return _prepare_directly(problem, options)
    _check_limits(problem)
    best, nonnormality = None, np.inf
    if (
        structure.size <= _MAX_DIRECT_SIZE
        and (structure.discrete & ~structure.quantity_mask).sum() <= _MAX_DIRECT_DISCRETE
    ):
        best = _prepare_directly(problem, options)
        if structure.size <= 3 or (nonnormality := _measure_nonnormality(best)) < _DIRECT_THRESHOLD:
            return best
    small_blocks, single_block = find_small_blocks(problem), find_single_block(problem)
    if small_blocks and not (single_block and _splits_quantity_site(problem, small_blocks)):
        best = _prepare_with_blocks(problem, options, small_blocks)
        nonnormality = _measure_nonnormality(best) / _SMALL_BLOCK_DISCOUNT
    if single_block and nonnormality > _SINGLE_BLOCK_THRESHOLD:
        candidate = _prepare_with_blocks(problem, options, single_block)
        best = (
            candidate if best is None or _measure_nonnormality(candidate) < nonnormality else best
        )
    return best or _prepare_directly(problem, options)


def _check_limits(problem: Problem) -> None:
    """Raise `AccuracyError` before a search for blocks that would take quadratic time or memory."""
    structure = problem.structure
    latents = structure.discrete & ~structure.quantity_mask
    for index in (
        np.unique(structure.site_index[latents]) if latents.sum() > _MAX_ENUMERATED else ()
    ):
        site = structure.sites[index]
        if (site.levels or 0) > _MAX_LEVELS:
            raise AccuracyError(
                f"Each element of '{site.name}' takes {site.levels:,} values, which are too many "
                "to sum. Sum it out in the model, or make it continuous."
            )
    if structure.size <= MAX_PARAMETERS:
        return
    # A term that changes with many groups of coordinates couples at least that many coordinates.
    groups = np.arange(_GROUP_COUNT)[:, None] == np.arange(structure.size) % _GROUP_COUNT
    changes = find_changed_terms(build_term_functions(problem)[0], problem, groups)
    if changes.sum(0).max() > _MAX_COUPLED:
        raise AccuracyError(
            f"The model has {structure.size:,} parameters that do not form independent blocks, and "
            f"the most that can be integrated is {MAX_PARAMETERS:,}. Use `from_draws`."
        )


def _splits_quantity_site(problem: Problem, blocks: Blocks) -> bool:
    """Return whether ψ shares a site with the blocks, which leaves a funnel outside them."""
    site_index, quantity_mask = problem.structure.site_index, problem.structure.quantity_mask
    shares_site = np.isin(site_index[quantity_mask], site_index[np.array(blocks.members)]).any()
    return bool(
        shares_site and len(problem.structure.sites) > 1 and problem.structure.linked.sum() > 1
    )


def _prepare_directly(problem: Problem, options: SolverOptions) -> PreparedProblem:
    prior, posterior, status = build_density_states(
        problem, options.capacities, options.method.blocks
    )
    if problem.live is not None and not options.method.blocks:
        problem = dataclasses.replace(
            problem, live=guard_thresholds(problem.live, (prior, posterior))
        )
    return PreparedProblem(problem, options, (prior, posterior), status)


def _prepare_with_blocks(
    problem: Problem, options: SolverOptions, blocks: Blocks
) -> PreparedProblem:
    reduced, block_status = marginalize_blocks(problem, blocks, options.target_error)
    method = dataclasses.replace(options.method, blocks=blocks)
    result = _prepare_directly(reduced, dataclasses.replace(options, method=method))
    posterior = result.sides[1]
    if not is_tracing() and blocks.rule < _MAX_BLOCK_RULE:
        # Coarse rules can agree with each other and still miss a block's second mode.
        error = estimate_nested_error(posterior.density, posterior.mode_search.modes.x).max()
        if error > options.target_error / 4:
            return _prepare_with_blocks(problem, options, blocks._replace(rule=blocks.rule + 1))
    return result._replace(status=merge_statuses(result.status, block_status))


def _measure_nonnormality(prepared: PreparedProblem) -> float:
    """Return the spread of the log posterior's deviation from its Laplace approximation.

    The spread is the interdecile range over normal draws, scaled to about a standard deviation.
    """
    state = prepared.sides[1]
    best = state.mode_search.best
    if state.mode_search.is_unbounded:
        return np.inf
    offsets = draw_normals(_DRAW_COUNT, best.factor.shape[1], 0)
    values = evaluate_log_density(state.density, best.x + offsets @ best.factor.T)
    low, high = np.quantile(np.maximum(values + (offsets**2).sum(1) / 2, -1e100), [0.1, 0.9])
    return float(high - low) / 2.5
