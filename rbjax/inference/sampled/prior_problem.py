"""The prior of ψ as a problem of its own, over only the coordinates that affect it."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np

from rbjax.belief.axis import AxisTransform
from rbjax.compiler.function import Function
from rbjax.compiler.program import Program
from rbjax.compiler.staging import trace_program
from rbjax.inference.block_elimination import restrict_problem
from rbjax.marginals.exact_density import ExactDensity, evaluate_coordinate, locate_single_mode
from rbjax.marginals.scalar_slices import LocationScale
from rbjax.marginals.scale_mixture import build_scale_mixture
from rbjax.marginals.slice_quadrature import MarginalEstimator
from rbjax.model.problem import Problem
from rbjax.model.support import Range
from rbjax.numerics.backend import Array, is_double
from rbjax.sampling.centering import Centering
from rbjax.tabulation.options import SolverOptions
from rbjax.tabulation.refinement import Tabulation

_INITIAL_EDGES = np.arange(-3.0, 4.0)  # of the panels, in units of three scales
_POLE_EDGES = 4.0 ** -np.arange(1, 9)  # toward the centre of a mixture, where it can diverge
_MIXTURE_TARGET = 0.8  # of the tolerance, where the mixture is over several coordinates
_REFERENCE_POWER = 0.55


def build_prior_problem(problem: Problem, centering: Centering) -> Problem:
    """Return a problem whose prior and posterior are both the marginal prior of `problem`.

    If ψ depends on some elements of a hierarchical normal site, the others are integrated out.
    """
    structure, density = problem.structure, problem.marginal_prior
    is_kept = structure.linked.copy()
    for moments, (start, end) in zip(centering.moments, centering.spans, strict=True):
        is_sibling = ~structure.quantity_mask[start:end] & is_kept[start:end]
        # A later site could depend on the siblings through its own conditional density.
        has_children = is_kept[end:].any() and bool(structure.traced.output_indices[0].conditionals)
        if is_sibling.any() and not has_children:
            function = density.function
            code, constants = _integrate_normals(
                function.code, moments.code, (start, end), tuple(is_sibling.tolist())
            )
            function = Function((*constants, *function.constants, *moments.constants), code)
            density = dataclasses.replace(density, function=function)
            is_kept[start:end] &= ~is_sibling
            break
    problem = dataclasses.replace(problem, marginal_prior=density, surveys=None, live=None)
    reduced = restrict_problem(problem, tuple(np.flatnonzero(is_kept).tolist()))
    prior = reduced.marginal_prior
    prior = dataclasses.replace(prior, family=((prior.function,), 0))
    return dataclasses.replace(reduced, prior=prior, marginal_prior=prior, posterior=prior)


def tabulate_simple_prior(problem: Problem, options: SolverOptions) -> Tabulation | None:
    """Tabulate a scale mixture of normals, or a unimodal prior of one coordinate, else None.

    Neither compiles Newton's method. The prior of ψ is the second density of the result.
    """
    structure = problem.structure
    if structure.flat.any() or structure.discrete.any() or not is_double():
        return None
    density: MarginalEstimator
    edges = _INITIAL_EDGES
    if structure.size == 1 and structure.kind == "coordinate":
        if (location_scale := locate_single_mode(problem)) is None:
            return None
        prior, support = problem.marginal_prior, Range(problem.lower[0], problem.upper[0])
        density = reference = ExactDensity(
            functools.partial(evaluate_coordinate, prior), prior.cost
        )
    elif (mixture := build_scale_mixture(problem)) is not None:
        density, support = mixture, Range(np.float64(-np.inf), np.float64(np.inf))
        location_scale = LocationScale(np.array([mixture.centre]), np.array([mixture.scale]))
        edges = np.r_[edges, _POLE_EDGES, -_POLE_EDGES]
        if mixture.dimension > 1:
            target_error = max(options.target_error, _MIXTURE_TARGET * options.max_error)
            options = dataclasses.replace(options, target_error=target_error)
        # An exact first density, so that the error of the mixture counts once.
        reference = ExactDensity(functools.partial(_evaluate_reference, location_scale), 1)
    else:
        return None
    (centre,), (width,) = location_scale
    axis_width, unit = np.array([3 * width, 1 / 3] if support.unbounded else [1.0, width])
    axis, options = (
        AxisTransform(support, centre, axis_width),
        options.select_rules([reference, density], 20),
    )
    tabulation = Tabulation(reference, density, axis, unit, None, options, False, 1, np.False_)
    edges = np.unique(np.clip(3 * unit * edges, *axis.limits()))
    return tabulation.initialize(edges, edges[[0, -1]], axis.limits())


def _evaluate_reference(location_scale: LocationScale, y: Array) -> Array:
    """Return a log density that is almost flat in t, so that no tail has a large ratio to it."""
    return -_REFERENCE_POWER * np.log1p(((y - location_scale.centres) / location_scale.widths) ** 2)


@functools.lru_cache(maxsize=32)
def _integrate_normals(
    density: Program, moments: Program, span: tuple[int, int], mask: tuple[bool, ...]
) -> tuple[Program, list[Array]]:
    """Return the program of `density` with the elements `mask` of a normal site integrated out."""
    (start, end), constant_count = span, len(density.inputs) - 1

    def evaluate(*inputs: Array) -> Array:
        *constants, x = inputs
        location, precision = moments(*constants[constant_count:], x)[0][:2]
        x = x.at[start:end].set(jnp.where(np.array(mask), location, x[start:end]))
        return density(*constants[:constant_count], x)[0] - np.array(mask) @ jnp.log(precision) / 2

    return trace_program(evaluate, *density.input_shapes[:-1], *moments.input_shapes)[:2]
