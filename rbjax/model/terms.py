"""The log densities of a problem as vectors of terms."""

import functools

from rbjax.compiler.analysis.additive_terms import evaluate_terms
from rbjax.compiler.function import Function, PartiallyEvaluatedProgram
from rbjax.model.problem import Problem
from rbjax.model.structure import Structure


def build_term_functions(problem: Problem) -> list[Function]:
    """Return the terms of the posterior, and of the whole prior."""
    return _get_program(problem.structure).bind_inputs(problem.inputs)


@functools.lru_cache(maxsize=32)
def _get_program(structure: Structure) -> PartiallyEvaluatedProgram:
    evaluate = functools.partial(evaluate_terms, structure.densities)
    return PartiallyEvaluatedProgram(evaluate, structure.examples)
