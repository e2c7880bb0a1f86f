"""The parts of a problem that keep their derivatives, while a method runs without them."""

import dataclasses
import functools

from rbjax.compiler.function import Function, PartiallyEvaluatedProgram
from rbjax.compiler.rewrites.sum_decomposition import evaluate_with_sufficient_statistics
from rbjax.model.problem import Problem
from rbjax.model.structure import Structure
from rbjax.numerics.autodiff import stop_gradients
from rbjax.numerics.backend import Array, is_tracing, pytree_dataclass


@pytree_dataclass
class DifferentiableProblem:
    densities: tuple[Function, Function]  # the marginal prior and the posterior
    psi: Function
    likelihood: Function
    lower: Array
    upper: Array


def separate_derivatives(problem: Problem) -> Problem:
    """Return a traced problem whose only derivatives are those of its field `live`."""
    if not is_tracing():
        return problem
    prior, posterior, psi, likelihood = _get_program(problem.structure).bind_inputs(problem.inputs)
    live = DifferentiableProblem((prior, posterior), psi, likelihood, problem.lower, problem.upper)
    problem = problem.structure.bind_inputs(stop_gradients(problem.inputs))
    # A traced program compiles each call site, so one kernel for both densities would save nothing.
    densities = {
        name: dataclasses.replace(getattr(problem, name), family=None)
        for name in ("prior", "marginal_prior", "posterior")
    }
    return dataclasses.replace(problem, live=live, **densities)


@functools.lru_cache(maxsize=32)
def _get_program(structure: Structure) -> PartiallyEvaluatedProgram:
    code = structure.plain.select([0, 1, 3, 4])
    return PartiallyEvaluatedProgram(
        functools.partial(evaluate_with_sufficient_statistics, code, differentiable=True),
        structure.examples,
    )
