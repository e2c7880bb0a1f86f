"""The planner for a continuous scalar ψ: quadrature or sampling, under one budget."""

import dataclasses
import functools
import math
from collections.abc import Callable

from rbjax.belief.continuous import ContinuousBelief
from rbjax.errors import AccuracyError
from rbjax.inference.continuous import infer_continuous
from rbjax.inference.sampled.posterior import infer_sampled
from rbjax.marginals.method import Method
from rbjax.model.hierarchy import list_latent_sites
from rbjax.model.problem import Problem
from rbjax.model.structure import Structure
from rbjax.numerics.backend import is_double, is_tracing, leave_trace
from rbjax.report.progress import WorkLimitError, limit_work
from rbjax.tabulation.options import COST_BUDGET, SolverOptions

# The following constants are empirical.
_MAX_TOTAL_WORK = 1.3 * COST_BUDGET  # of all the attempts, the searches for modes included
_MAX_SMALL_SIZE = 3  # parameters, for which quadrature has the whole budget
_MAX_DIRECT_SIZE = 40  # parameters, beyond which Hessians cost more than sampling
_MAX_SAMPLED_SIZE = 4000  # parameters; bounds the memory of the draws
_MIN_SAMPLED_TOLERANCE = 0.02
_SAMPLING_EVALUATIONS = 2e5  # of the gradient, in the shortest run
_MIN_TRIAL_WORK = 0.06 * COST_BUDGET
_MIN_LATENT_COUNT = 4  # a smaller site counts among the outer parameters
# Nested quadrature is the faster for one latent site with few outer parameters (one more if the
# density is cheap), and for one site so large that sampling its scale is slow.
_MAX_OUTER_SIZE, _MAX_NESTED_COST = 2, 6000
_MIN_NESTED_SIZE, _MAX_LARGE_OUTER_SIZE = 300, 8
_NESTED_SLOWDOWN = 2  # the time of an operation in nested quadrature, relative to others

Estimator = Callable[[Problem, SolverOptions, str], ContinuousBelief]


def infer_scalar(problem: Problem, options: SolverOptions, name: str) -> ContinuousBelief:
    """Try the estimators that apply until one meets the tolerance, or raise the first error."""
    if options.method.sampling:
        return _infer_by_sampling(problem, options, name)
    if not options.is_automatic or is_tracing() or not _can_sample(problem):
        return infer_continuous(problem, options, name)
    errors = []
    with limit_work(math.inf if problem.structure.size <= _MAX_SMALL_SIZE else _MAX_TOTAL_WORK):
        for estimator in _select_estimators(problem, options):
            try:
                return estimator(problem, options, name)
            except WorkLimitError:
                pass
            except AccuracyError as error:
                errors.append(error)
    message = f"The budget ended before {name} met the tolerance. Try a larger `tolerance=`."
    raise errors[0] if errors else AccuracyError(message)


def _can_sample(problem: Problem) -> bool:
    structure, functions = problem.structure, (problem.posterior.function, problem.psi)
    return (
        is_double()
        and structure.size <= _MAX_SAMPLED_SIZE
        and _SAMPLING_EVALUATIONS * problem.posterior.cost < COST_BUDGET
        and not structure.discrete.any()
        and all(function.code.supports_reverse_mode for function in functions)
    )


def _select_estimators(problem: Problem, options: SolverOptions) -> list[Estimator]:
    """Order them from the size and the structure of the model, without evaluating it."""
    structure = problem.structure
    quadrature_first: list[Estimator] = [infer_continuous, _infer_by_sampling]
    sampling_first, trial_first = quadrature_first[::-1], [_try_quadrature, *quadrature_first[::-1]]
    if structure.size <= _MAX_SMALL_SIZE or options.max_error < _MIN_SAMPLED_TOLERANCE:
        return quadrature_first
    if problem.posterior.function.code.has_loop:
        return sampling_first  # its Hessian is slow to compile
    if not _is_hierarchical(structure):
        return sampling_first if structure.size > _MAX_DIRECT_SIZE else trial_first
    largest = max(site.size for site in structure.sites)
    outer_size = structure.size - largest
    if outer_size <= (_MAX_LARGE_OUTER_SIZE if largest >= _MIN_NESTED_SIZE else _MAX_OUTER_SIZE):
        return quadrature_first
    is_cheap = outer_size == _MAX_OUTER_SIZE + 1 and problem.posterior.cost <= _MAX_NESTED_COST
    return trial_first if is_cheap else sampling_first


def _is_hierarchical(structure: Structure) -> bool:
    # A prior that is one function depends on every site, so it shows no hierarchy.
    has_conditionals = bool(structure.traced.output_indices[0].conditionals)
    return any(
        (site.effect or has_conditionals) and site.span[1] - site.span[0] >= _MIN_LATENT_COUNT
        for site in list_latent_sites(structure)
    )


def _try_quadrature(problem: Problem, options: SolverOptions, name: str) -> ContinuousBelief:
    """Run quadrature with about as much work as sampling would need."""
    budget = max(_SAMPLING_EVALUATIONS * problem.posterior.cost, _MIN_TRIAL_WORK)
    budget /= _NESTED_SLOWDOWN if _is_hierarchical(problem.structure) else 1
    with limit_work(2 * budget):
        return infer_continuous(problem, dataclasses.replace(options, budget=budget), name)


def _infer_by_sampling(problem: Problem, options: SolverOptions, name: str) -> ContinuousBelief:
    double = is_double()

    @functools.cache
    def plan_quadrature() -> Method:
        with leave_trace(double):
            return infer_continuous(
                problem, dataclasses.replace(options, method=Method()), name
            ).method

    method = Method(sampling=True, plan_quadrature=plan_quadrature)
    return infer_sampled(problem, dataclasses.replace(options, method=method), name)
