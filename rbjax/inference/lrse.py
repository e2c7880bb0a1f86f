"""The least relative surprise estimate (LRSE), without constructing a belief for a vector ψ."""

from typing import Any

import jax

from rbjax.belief.region import mask_invalid
from rbjax.errors import InputError
from rbjax.inference.infer import build_options, get_quantity_name, infer
from rbjax.inference.maximization import Optimum, check_vector, find_vector_lrse, is_invertible
from rbjax.inference.preparation import prepare_problem
from rbjax.marginals.method import Method
from rbjax.marginals.vector_slices import build_vector_slices
from rbjax.model.live import separate_derivatives
from rbjax.model.model import Model
from rbjax.model.problem import Problem
from rbjax.model.quantity import Psi
from rbjax.model.structure import build_problem
from rbjax.numerics.backend import is_tracing, use_precision
from rbjax.status import Status, merge_statuses
from rbjax.tabulation.options import SolverOptions


def lrse(
    model: Model,
    data: Any,
    psi: Psi = None,
    *,
    starts: int = 4,
    method: Method | None = None,
    double: bool | None = None,
) -> Optimum:
    """The least relative surprise estimate of a scalar or vector ψ, with diagnostics.

    For a vector, optax's L-BFGS maximises the log ratio from `starts` points per posterior mode.
    For a scalar, the global maximum is taken from the tabulated ratio.
    The other arguments are those of `infer`.
    """
    if not isinstance(starts, int) or starts < 1:
        raise InputError(f"starts must be a positive integer, not {starts!r}.")
    with use_precision(double):
        problem = build_problem(model, data, psi)
        if problem.structure.is_vector:
            check_vector(problem)
            maximize = _maximize_ratio_jit if is_tracing() else _maximize_ratio
            options, name = build_options(problem, None, method), get_quantity_name(problem, psi)
            optimum = maximize(problem, options, starts, name)
            if optimum is not None:
                return optimum
    belief = infer(model, data, psi, method=method, double=double)
    peak = belief.peak
    converged = belief.reliable & ~peak.at_infinity
    return Optimum(peak.value, converged, peak.tied, peak.on_boundary, peak.at_infinity)


def _maximize_ratio(
    problem: Problem, options: SolverOptions, starts: int, name: str
) -> Optimum | None:
    """Maximise the ratio of a vector ψ by gradient ascent; return None if it has no gradient."""
    problem, options, states, status = prepare_problem(separate_derivatives(problem), options)
    if options.method.blocks:
        return None  # nested quadrature has no gradient
    slices = None
    if not is_invertible(problem, states[1]):
        slices = build_vector_slices(problem, states, options.capacities, name)
        status = merge_statuses(status, slices.status)
    optimum = find_vector_lrse(problem, states[1], slices, starts, name)
    return mask_invalid(status == Status.OK, optimum)


_maximize_ratio_jit = jax.jit(_maximize_ratio, static_argnums=(1, 2, 3))
