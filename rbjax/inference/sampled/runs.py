"""The window coordinate and the stopping rule of a run, for a prior or a posterior."""

import numpy as np

from rbjax.density.level_sets import UnconstrainedQuantity, evaluate_with_gradient
from rbjax.model.problem import Problem
from rbjax.model.support import Range
from rbjax.numerics.backend import (
    Array,
    pytree_dataclass,
)
from rbjax.sampling.hmc import Sampler
from rbjax.sampling.reference import WindowCoordinate
from rbjax.sampling.umbrella import StoppingRule
from rbjax.tabulation.options import COST_BUDGET, SolverOptions

_TARGET_WORK = 0.05 * COST_BUDGET  # spent on the target error, once the tolerance is met


@pytree_dataclass
class LinearQuantity:
    """y = normal · x + offset. All such quantities of a model share one compiled kernel."""

    normal: Array
    offset: Array

    def __call__(self, x: Array) -> Array:
        return self.normal @ x + self.offset

    @property
    def cost(self) -> int:
        return len(self.normal)


def build_stopping_rule(pilot: Sampler, options: SolverOptions, max_error: float) -> StoppingRule:
    target_work = pilot.work + _TARGET_WORK
    return StoppingRule(min(options.target_error, max_error), target_work, max_error, COST_BUDGET)


def build_coordinate(problem: Problem, support: Range) -> WindowCoordinate:
    structure = problem.structure
    quantity: object = UnconstrainedQuantity(problem.psi, support, np.float64(1))
    if structure.kind == "coordinate":
        quantity = LinearQuantity(1.0 * structure.quantity_mask, np.float64(0))
    elif structure.kind == "linear":
        values, gradients = evaluate_with_gradient(problem.psi, np.zeros((1, structure.size)))
        quantity = LinearQuantity(gradients[0], values[0])
    return WindowCoordinate(quantity, np.float64(0), np.float64(1))
