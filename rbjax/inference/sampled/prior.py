"""The table of the prior of ψ, against which its posterior is sampled."""

import contextlib
import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.belief.axis import AxisTransform
from rbjax.belief.continuous import LOG_DENSITY_CUTOFF, DensityEvaluator
from rbjax.belief.density_table import DensityTable
from rbjax.errors import AccuracyError
from rbjax.inference.continuous import infer_continuous
from rbjax.inference.sampled.prior_problem import build_prior_problem, tabulate_simple_prior
from rbjax.inference.sampled.runs import build_coordinate, build_stopping_rule
from rbjax.inference.singular_values import describe_atom
from rbjax.marginals.method import Method
from rbjax.marginals.quantity_range import find_quantity_range
from rbjax.model.problem import LogDensity, Problem
from rbjax.model.support import Range
from rbjax.numerics.backend import (
    Array,
    jit_kernel,
    pytree_dataclass,
    skip_optimization,
)
from rbjax.numerics.batching import to_host
from rbjax.report.progress import WorkLimitError, limit_work
from rbjax.sampling.centering import Centering, build_centering
from rbjax.sampling.hmc import Target
from rbjax.sampling.marginal import SampledMarginal
from rbjax.sampling.pilot import run_pilot
from rbjax.sampling.reference import Reference, build_secant_table
from rbjax.status import Status
from rbjax.tabulation.options import COST_BUDGET, SolverOptions, check_error

_PRIOR_WORK = 0.05 * COST_BUDGET
_SIMPLE_PRIOR_WORK = 0.3 * COST_BUDGET  # a third of it, once the tolerance is met
_PRIOR_ERROR_FRACTION, _SAMPLED_PRIOR_ERROR_FRACTION = 0.4, 0.5  # of the tolerance
_MAX_PRIOR_QUADRATURE_SIZE = 64  # coordinates
_MAX_UNOPTIMIZED_SIZE = 2  # coordinates of a prior whose quadrature is faster than its compilation


@pytree_dataclass
class _PaddedPrior:
    """The marginal prior, times a standard normal density of the coordinates that it omits."""

    density: LogDensity
    start: Array

    def __call__(self, x: Array) -> Array:
        is_free = self.density.mask(len(x))
        offsets = jnp.where(is_free, 0.0, x - self.start)
        return self.density(jnp.where(is_free, x, self.start)) - offsets @ offsets / 2

    @property
    def cost(self) -> int:
        return self.density.cost


class _UnoptimizedEvaluator(NamedTuple):
    """A `DensityEvaluator` that reuses the kernels compiled under `skip_optimization`."""

    source: DensityEvaluator

    def log_ratio(self, table: DensityTable, y: Array) -> Array:
        with skip_optimization():
            return self.source.log_ratio(table, y)

    def extend_table(self, depth: float, cuts: Array) -> DensityTable:
        with skip_optimization():
            return self.source.extend_table(depth, cuts)


class PriorTable(NamedTuple):
    table: DensityTable  # whose second density is the prior of ψ
    evaluator: DensityEvaluator
    error: float


def tabulate_prior(
    problem: Problem, centering: Centering, options: SolverOptions, name: str
) -> PriorTable:
    """Return the prior of ψ and its error: by quadrature if that is cheap, else by sampling."""
    prior_problem = build_prior_problem(problem, centering)
    max_error = _PRIOR_ERROR_FRACTION * options.max_error
    target_error = _PRIOR_ERROR_FRACTION * options.target_error
    prior_options = SolverOptions(target_error, max_error, Method(), budget=_PRIOR_WORK)
    is_flat = (problem.structure.flat & problem.structure.linked).any()
    with contextlib.suppress(WorkLimitError), limit_work(2 * _SIMPLE_PRIOR_WORK):
        simple_options = dataclasses.replace(prior_options, budget=_SIMPLE_PRIOR_WORK)
        if (tabulation := tabulate_simple_prior(prior_problem, simple_options)) is not None:
            table, error, is_proper, _ = tabulation.build_solution()
            if error <= max_error and is_proper.all():
                return PriorTable(table, tabulation, float(error))
    if prior_problem.structure.size <= _MAX_PRIOR_QUADRATURE_SIZE or is_flat:
        with contextlib.suppress(*() if is_flat else (AccuracyError, WorkLimitError)):
            is_small = prior_problem.structure.size <= _MAX_UNOPTIMIZED_SIZE
            with limit_work(np.inf if is_flat else 2 * _PRIOR_WORK), skip_optimization(is_small):
                prior = infer_continuous(prior_problem, prior_options, name)
            singular = prior.table.singular
            if singular is None or not (singular.log_masses > -np.inf).any():
                source = _UnoptimizedEvaluator(prior.source) if is_small else prior.source
                return PriorTable(prior.table, source, float(prior.error))
    return _sample_prior(problem, options, name)


def _sample_prior(problem: Problem, options: SolverOptions, name: str) -> PriorTable:
    structure, density = problem.structure, dataclasses.replace(problem.marginal_prior, family=None)
    centering = build_centering(problem, density.mask(structure.size))
    support = Range(np.float64(-np.inf), np.float64(np.inf))
    prior, coordinate = _PaddedPrior(density, problem.start), build_coordinate(problem, support)
    target = Target(prior, coordinate, centering, structure.plain.allows_concurrent_calls)
    pilot = run_pilot(target, problem.start, _PRIOR_WORK)
    draws = pilot.run_round()
    if not draws.y_gradient.any(-1).all():
        raise AccuracyError(describe_atom(name))
    y = target.quantity.to_y(draws.point.y)
    if structure.kind == "coordinate":
        index = structure.quantity_mask.argmax()
        support = Range(problem.lower[index], problem.upper[index])
    elif structure.kind != "linear":
        x = to_host(_apply_centering(pilot.target.centering, draws.point.position[:, -1]))
        scale = np.median(abs(x - np.median(x, 0)), 0)
        support = find_quantity_range(problem.psi, structure.quantity_mask, x, scale)
        y = support.unconstrain(y)
    lower, center, upper = np.quantile(y, [0.25, 0.5, 0.75])
    axis = AxisTransform(support, center, upper - lower if support.unbounded else np.float64(1))
    rule = build_stopping_rule(pilot, options, _SAMPLED_PRIOR_ERROR_FRACTION * options.max_error)
    secant = build_secant_table(axis, 1.0 if support.unbounded else upper - lower)
    reference = Reference(secant, None, build_coordinate(problem, support))
    rule = rule._replace(max_work=COST_BUDGET / 3)
    marginal = SampledMarginal(pilot, structure.site_index, reference, rule)
    check_error(marginal.error, Status.OK, options, f"the prior of {name}")
    table = marginal.extend_table(LOG_DENSITY_CUTOFF, np.zeros(0))
    return PriorTable(table, marginal, marginal.error)


@jit_kernel
def _apply_centering(centering: Centering, positions: Array) -> Array:
    return jax.vmap(centering)(positions)[0]
