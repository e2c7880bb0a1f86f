"""Detection of conditionally independent latent blocks, and their marginalisation."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from rbjax.compiler.function import Function
from rbjax.compiler.program import Program
from rbjax.compiler.staging import trace_program
from rbjax.density.level_sets import select_batch_size
from rbjax.density.mode_search import draw_normals
from rbjax.density.nested_quadrature import NestedQuadrature, build_rule_sequence
from rbjax.marginals.method import Blocks
from rbjax.model.problem import LogDensity, Problem
from rbjax.model.terms import build_term_functions
from rbjax.numerics.backend import Array, clip, get_float_dtype, get_namespace, jit_kernel
from rbjax.numerics.batching import map_in_batches
from rbjax.status import Status, check_condition, merge_statuses

_MAX_OUTER_SIZE = 48  # coordinates outside the blocks; empirical
_MAX_BLOCK_SIZE = 128  # coordinates of a single block; empirical
_PROBE_SCALE = 0.3  # of the probe points around the starting point; empirical
_ROUNDING_ULPS = 16  # a smaller relative change of a term counts as rounding error
_CHUNK_SIZE = 256  # rows of the incidence matrix that are dense at one time


def find_small_blocks(problem: Problem) -> Blocks | None:
    """Return the blocks of 1 to 3 coordinates that leave the fewest outside, or None.

    Blocks are the connected components of the graph that joins coordinates with a common term,
    after the vertices of highest degree are removed.
    """
    structure, terms = problem.structure, build_term_functions(problem)[0]
    incidence = _build_incidence_matrix(terms, problem)
    graph = (incidence @ incidence.T).astype(bool).tocsr()
    degree = np.diff(graph.indptr)
    site_mean_degree = (
        np.bincount(structure.site_index, degree) / np.bincount(structure.site_index)
    )[structure.site_index]
    # Discrete latents take priority: block elimination is the only method for many of them.
    use_discrete = (structure.discrete & ~structure.quantity_mask).sum() > 2
    is_candidate = ~structure.quantity_mask & ~structure.flat & (structure.discrete == use_discrete)
    best, best_cost = None, float(structure.size - 1)
    for degrees in (degree, site_mean_degree):
        for max_degree in np.unique(degrees[is_candidate])[::-1]:
            candidates = np.flatnonzero(is_candidate & (degrees <= max_degree))
            if structure.size - len(candidates) > min(best_cost, _MAX_OUTER_SIZE):
                break
            _, labels = connected_components(graph[candidates][:, candidates], directed=False)
            sizes = np.bincount(labels)[labels]
            for size in (1,) if use_discrete else (1, 2, 3):
                members = candidates[sizes == size][np.argsort(labels[sizes == size], stable=True)]
                outer_size = structure.size - len(members)
                if (
                    len(members) > size
                    and outer_size <= _MAX_OUTER_SIZE
                    and outer_size + 3 * size - 3 < best_cost
                ):
                    best, best_cost = members.reshape(-1, size), outer_size + 3 * size - 3
    return None if best is None else Blocks(tuple(map(tuple, best.tolist())))


def find_single_block(problem: Problem) -> Blocks | None:
    """Return one block of all coordinates except the scale parameters and ψ, or None.

    Conditional on the scale parameters, the posterior is often approximately normal.
    """
    structure = problem.structure
    is_scale = np.isfinite(problem.lower) | np.isfinite(problem.upper)
    if not (is_scale & ~structure.discrete).any():
        is_scale |= np.bincount(structure.site_index)[structure.site_index] == 1
    inner = np.flatnonzero(
        ~(is_scale | structure.quantity_mask | structure.discrete | structure.flat)
    )
    if not (is_scale.any() and 2 <= len(inner) <= _MAX_BLOCK_SIZE):
        return None
    if structure.size - len(inner) > _MAX_OUTER_SIZE:
        return None
    return Blocks((tuple(inner.tolist()),), int(len(inner) <= 3))


def _build_probe_points(problem: Problem, seed: int) -> tuple[Array, Array]:
    """Return two points in the support that differ in every coordinate."""
    xp, structure = get_namespace(), problem.structure
    x = problem.start + _PROBE_SCALE * draw_normals(2, structure.size, seed)
    offset_point = problem.start + np.where(np.arange(structure.size) % 3 == seed, 0, 1000 * seed)
    first = clip(offset_point, problem.lower, problem.upper)
    second = xp.where(first < problem.upper, first + 1, first - 1)
    return xp.where(structure.discrete, first, x[0]), xp.where(structure.discrete, second, x[1])


def find_changed_terms(terms: Function, problem: Problem, perturbed_mask: Array) -> Array:
    """Return a [row, term] mask: whether perturbing a row's coordinates changes the term."""
    batch_size = min(select_batch_size(terms.cost, problem.structure.size), 64)
    changes = [
        map_in_batches(
            _detect_changes,
            (terms, *_build_probe_points(problem, seed)),
            (perturbed_mask,),
            batch_size,
        )
        for seed in (0, 1)
    ]
    return changes[0] | changes[1]


@jit_kernel
def _detect_changes(terms: Function, x: Array, perturbed_x: Array, perturbed_mask: Array) -> Array:
    # Evaluate in one batch, because separate calls can round differently.
    values = jax.vmap(terms)(jnp.where(jnp.pad(perturbed_mask, ((1, 0), (0, 0))), perturbed_x, x))
    before, after = values[0], values[1:]
    is_unchanged = (
        abs(after - before) <= _ROUNDING_ULPS * jnp.finfo(x.dtype).eps * abs(before)
    ) | (after == before)
    return ~(is_unchanged | (jnp.isnan(before) & jnp.isnan(after)))


def _build_incidence_matrix(terms: Function, problem: Problem) -> sparse.csr_matrix:
    """Return the [coordinate, term] dependence matrix.

    It is computed by perturbation, because it depends on data such as group labels.
    """
    index = np.arange(problem.structure.size)
    masks = [index[start : start + _CHUNK_SIZE, None] == index for start in index[::_CHUNK_SIZE]]
    chunks = [
        sparse.csr_matrix(find_changed_terms(terms, problem, perturbed_mask), dtype=np.float32)
        for perturbed_mask in masks
    ]
    return sparse.vstack(chunks, format="csr")


def _assign_terms_to_blocks(
    terms: Function, problem: Problem, blocks: np.ndarray
) -> tuple[Array, Array]:
    """Return each term's block index, and whether every term depends on at most one block.

    The index is decoded bit by bit, by perturbing all blocks that have the bit set or clear. A term
    that depends on no block gets the index `len(blocks)`.
    """
    xp, block_count = get_namespace(), len(blocks)
    block_index = np.full(problem.structure.size, -1)
    block_index[blocks] = np.arange(block_count)[:, None]
    powers = 2 ** np.arange(max((block_count - 1).bit_length(), 1))
    bits = (block_index & powers[:, None]) > 0
    perturbed_mask = np.concatenate([bits, ~bits]) & (block_index >= 0)
    changed_by_set, changed_by_clear = find_changed_terms(terms, problem, perturbed_mask).reshape(
        2, len(powers), -1
    )
    is_in_block = (changed_by_set | changed_by_clear).any(0)
    return xp.where(is_in_block, powers @ (1 * changed_by_set), block_count), (
        (changed_by_set != changed_by_clear) | ~is_in_block
    ).all()


def marginalize_blocks(
    problem: Problem, blocks: Blocks, target_error: float
) -> tuple[Problem, Array]:
    """Return the problem over the coordinates outside `blocks`, and the independence status."""
    xp, structure, index = get_namespace(), problem.structure, np.array(blocks.members)
    outer = tuple(np.setdiff1d(np.arange(structure.size), index).tolist())
    levels, start = None, problem.start
    if structure.discrete[index].any():
        level_counts = [
            structure.sites[site].levels for site in np.unique(structure.site_index[index])
        ]
        levels = max(count or 0 for count in level_counts) * all(level_counts)
        start = xp.where(structure.discrete, problem.lower, start)
    rule_sequence, status = build_rule_sequence(index.shape[1]), Status.OK

    def marginalize_density(density: LogDensity, terms: Function) -> LogDensity:
        nonlocal status
        term_blocks, is_independent = _assign_terms_to_blocks(terms, problem, index)
        status = merge_statuses(
            status,
            check_condition(
                is_independent,
                Status.DEPENDENT_BLOCKS,
                f"The elements of {structure.format_site_names(index)} are not independent.",
            ),
        )
        rule_and_tolerance = xp.asarray(blocks.rule), xp.asarray(target_error / 2, float)
        function = NestedQuadrature(
            terms,
            term_blocks,
            start,
            rule_sequence,
            *rule_and_tolerance,
            outer,
            blocks.members,
            levels,
        )
        return dataclasses.replace(density, function=function, family=((function,), 0))

    posterior_terms, prior_terms = build_term_functions(problem)
    reduced, marginal = restrict_problem(problem, outer), problem.marginal_prior
    if np.isin(index, marginal.continuous + marginal.discrete).any():
        prior = marginalize_density(reduced.prior, prior_terms)
        reduced = dataclasses.replace(reduced, prior=prior, marginal_prior=prior)
    posterior = marginalize_density(reduced.posterior, posterior_terms)
    return dataclasses.replace(reduced, posterior=posterior), status


def restrict_problem(problem: Problem, kept: tuple[int, ...]) -> Problem:
    """Return the problem over the coordinates `kept`, with the others fixed at their start."""
    index = np.array(kept)

    def restrict_function(function: Function) -> Function:
        code, closure_constants = _embed_outer_coordinates(function.code, kept)
        return Function((*closure_constants, *function.constants, problem.start), code)

    def restrict_density(density: LogDensity) -> LogDensity:
        continuous, discrete = (
            tuple(np.flatnonzero(np.isin(index, free)).tolist())
            for free in (density.continuous, density.discrete)
        )
        return LogDensity(restrict_function(density.function), continuous, discrete)

    return dataclasses.replace(
        problem,
        prior=restrict_density(problem.prior),
        marginal_prior=restrict_density(problem.marginal_prior),
        posterior=restrict_density(problem.posterior),
        psi=restrict_function(problem.psi),
        start=problem.start[index],
        lower=problem.lower[index],
        upper=problem.upper[index],
        structure=problem.structure.restrict(kept),
    )


@functools.lru_cache(maxsize=64)
def _embed_outer_coordinates(
    program: Program, outer: tuple[int, ...]
) -> tuple[Program, list[Array]]:
    """Return a program that takes the full vector, then new values of its `outer` coordinates."""

    def evaluate(*inputs: Array) -> Array:
        *constants, full_x, x = inputs
        return program(*constants, full_x.at[np.array(outer)].set(x))[0]

    shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in program.jaxpr.invars]
    outer_shape = jax.ShapeDtypeStruct((len(outer),), get_float_dtype())
    return trace_program(evaluate, *shapes, outer_shape)[:2]
