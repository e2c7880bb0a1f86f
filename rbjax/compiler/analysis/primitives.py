"""The primitives and literals of a log density, which suggest where it can have further modes."""

from collections.abc import Collection

import numpy as np
from jax.extend.core import Literal

from rbjax.compiler.program import Program, build_jaxpr, filter_variables


def applies_primitive(
    code: Program, names: Collection[str], input_index: int | None = None
) -> bool:
    """Return whether `code` uses one of `names`, on a value that depends on that input if given."""
    if input_index is not None:
        dependents = code.find_dependents([input_index])
        eqns = [eqn for eqn in code.jaxpr.eqns if dependents & set(filter_variables(eqn.invars))]
        code = Program(build_jaxpr(code.jaxpr, code.inputs, [], eqns))
    return any(eqn.primitive.name in names for eqn in code.list_equations())


def list_additive_literals(code: Program) -> np.ndarray:
    """Return zero and the literals of additions and subtractions, with both signs."""
    sums = [eqn for eqn in code.list_equations() if eqn.primitive.name in ("add", "sub")]
    literals = [atom.val for eqn in sums for atom in eqn.invars if isinstance(atom, Literal)]
    values = np.hstack([0.0, *map(np.ravel, literals)])
    return np.union1d(values, -values)
