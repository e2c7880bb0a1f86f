"""Inference for a continuous scalar ψ by sampling, which needs no mode and no Hessian."""

import contextlib
import dataclasses

import numpy as np

from rbjax.belief.continuous import LOG_DENSITY_CUTOFF, ContinuousBelief
from rbjax.belief.density_table import POSTERIOR, evaluate_quadratics
from rbjax.errors import AccuracyError
from rbjax.inference.sampled.prior import tabulate_prior
from rbjax.inference.sampled.runs import build_coordinate, build_stopping_rule
from rbjax.inference.singular_values import integrate_poles
from rbjax.marginals.method import Method
from rbjax.model.inputs import check_input
from rbjax.model.problem import Problem
from rbjax.numerics.backend import (
    Array,
    is_double,
    is_tracing,
    pytree_dataclass,
)
from rbjax.report.progress import WorkLimitError, limit_work
from rbjax.sampling.centering import build_centering
from rbjax.sampling.hmc import Target
from rbjax.sampling.marginal import SampledMarginal
from rbjax.sampling.pilot import run_pilot
from rbjax.sampling.reference import Reference
from rbjax.status import Status, check_accuracy
from rbjax.tabulation.options import COST_BUDGET, SolverOptions, check_error

_MAX_TAIL_LOG_MASS = -7.0  # a set with more posterior mass reaches the accurate part of the table
_PILOT_WORK = 0.3 * COST_BUDGET
_POLE_WORK = 0.05 * COST_BUDGET
_MAX_POLE_SIZE = 40  # parameters of a model whose ratio at a pole is integrated


@pytree_dataclass
class SampledBelief(ContinuousBelief):
    source: SampledMarginal

    def _log_set_masses(self, intervals: Array) -> Array:
        """Rescale the mass of a set in a tail by the ratio at its nearest end, sampled afresh."""
        masses = super()._log_set_masses(intervals)
        if is_tracing() or not -np.inf < masses[0, POSTERIOR] < _MAX_TAIL_LOG_MASS:
            return masses
        axis = self.table.axis
        t = axis.of_psi(np.clip(intervals.ravel(), axis.range.lower, axis.range.upper))
        table, t = self._extend_table(LOG_DENSITY_CUTOFF, t), t[np.isfinite(t)]
        end = t[[evaluate_quadratics(table.density[:, POSTERIOR], table.locate(t)).argmax()]]
        shift = self.source.compute_spline_ratio(table, axis.y(end))
        (shift,) = shift - evaluate_quadratics(table.ratio, table.locate(end))
        check_accuracy(
            shift == shift, f"The set is too far in a tail of {self.name} to be sampled."
        )
        masses[0, POSTERIOR] += shift
        return masses


def infer_sampled(problem: Problem, options: SolverOptions, name: str) -> ContinuousBelief:
    """Tabulate the prior of ψ, and sample the ratio of the posterior to it."""
    structure = problem.structure
    check_accuracy(is_double(), "Sampling needs float64, since it does not count rounding errors.")
    check_input(problem.valid, Status.INVALID_INPUT.message)
    centering = build_centering(problem, np.ones(structure.size, bool))
    prior_table, prior_evaluator, prior_error = tabulate_prior(problem, centering, options, name)
    coordinate = build_coordinate(problem, prior_table.axis.range)
    reference = Reference(prior_table, prior_evaluator, coordinate)
    # The pilot run does not depend on ψ, so the quantities of one call share it.
    cache = {} if problem.surveys is None else problem.surveys
    if "pilot" not in cache:
        density = dataclasses.replace(problem.posterior, family=None)
        target = Target(density, coordinate, centering, structure.plain.allows_concurrent_calls)
        cache["pilot"] = run_pilot(target, problem.start, _PILOT_WORK)
    rule = build_stopping_rule(cache["pilot"], options, options.max_error - prior_error)
    marginal = SampledMarginal(cache["pilot"], structure.site_index, reference, rule)
    table = marginal.extend_table(LOG_DENSITY_CUTOFF, np.zeros(0))
    error = prior_error + marginal.error
    if prior_table.singular is not None and structure.size <= _MAX_POLE_SIZE:
        # At a pole of both densities, as at a·b = 0, only quadrature gives the limit of the ratio.
        with contextlib.suppress(AccuracyError, WorkLimitError), limit_work(2 * _POLE_WORK):
            pole_options = dataclasses.replace(options, method=Method(), budget=_POLE_WORK)
            poles = integrate_poles(problem, pole_options, name)
            if poles is not None and poles.error <= options.max_error:
                table = table.attach_singularities(poles.points)
                error = max(error, float(poles.error))
    error, status = check_error(error, Status.OK, options, name)
    return SampledBelief(error, status, options.method, name, is_double(), table, marginal)
