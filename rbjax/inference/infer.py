"""The `infer` entry point, and dispatch on the kind of ψ."""

import contextlib
import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any, overload

import jax

from rbjax.belief.belief import Belief
from rbjax.errors import AccuracyError, InputError
from rbjax.inference.discrete import infer_enumerated
from rbjax.inference.level_volumes import infer_by_volume
from rbjax.inference.selection import infer_scalar
from rbjax.inference.step_functions import StepCountError, infer_hypothesis, infer_step_function
from rbjax.inference.vector import infer_vector
from rbjax.marginals.method import Method
from rbjax.model.live import separate_derivatives
from rbjax.model.model import Model
from rbjax.model.problem import Problem
from rbjax.model.quantity import Psi
from rbjax.model.structure import build_problem
from rbjax.numerics.backend import is_tracing, use_precision
from rbjax.report.progress import show_progress
from rbjax.tabulation.options import COST_BUDGET, SolverOptions

DEFAULT_MAX_ERROR = 0.05
# Default target errors of the log ratio, for models of up to two parameters and for larger ones.
_SMALL_MODEL_TARGET_ERROR, _TARGET_ERROR = 1e-3, 1e-2


@overload
def infer(model: Model, data: Any, psi: Psi = None, **kwargs: Any) -> Belief: ...


@overload
def infer(
    model: Model, data: Any, psi: list[str] | Mapping[str, Psi], **kwargs: Any
) -> dict[str, Belief]: ...


def infer(  # type: ignore[misc]
    model: Model,
    data: Any,
    psi: Any = None,
    *,
    tolerance: float | None = None,
    method: Any = None,
    double: bool | None = None,
) -> Belief | dict[str, Belief]:
    """How the data changed belief in each value of ψ, with all else integrated out.

    Args:
        model: A `Model`, or the first result of `from_numpyro`.
        data: What the log likelihood takes.
        psi: A site's name, an element such as "beta[0]", a JAX function of θ, or None for θ.
            A list of names, or a dict of any of these, gives a dict of beliefs.
        tolerance: The most error to accept in the log ratio. By default the aim is 0.001 with one
            or two parameters and 0.01 with more, and up to 0.05 is accepted if the budget ends.
        method: Under `jit` or `vmap`, the one method to run: pass an eager result's `method`, or
            for several quantities a dict of them.
        double: False makes an eager call compute in float32.

    Raises:
        InputError: The model, the data or an argument is at fault.
        AccuracyError: The tolerance cannot be met.
    """
    if isinstance(psi, list | tuple):
        if not all(isinstance(name, str) for name in psi):
            raise InputError(
                "A list given as psi must contain only names. Pass functions in a dict."
            )
        psi = {name: name for name in psi}
    with use_precision(double):
        if not isinstance(psi, Mapping):
            return _infer_quantity(model, data, psi, None, tolerance, method, None)
        methods = method if isinstance(method, Mapping) else dict.fromkeys(psi, method)
        mode_cache: dict = {}
        return {
            name: _infer_quantity(
                model, data, quantity, str(name), tolerance, methods.get(name), mode_cache
            )
            for name, quantity in psi.items()
        }


def _infer_quantity(
    model: Model,
    data: Any,
    psi: Psi,
    name: str | None,
    tolerance: float | None,
    method: Method | None,
    mode_cache: dict | None,
) -> Belief:
    problem = build_problem(model, data, psi)
    # Under `vmap` or `grad` alone, the operations would otherwise be compiled one by one.
    solve = _solve_problem_jit if is_tracing() and mode_cache is None else solve_problem
    return solve(
        problem,
        build_options(problem, tolerance, method),
        name or get_quantity_name(problem, psi),
        mode_cache,
    )


def solve_problem(
    problem: Problem, options: SolverOptions, name: str, mode_cache: dict | None = None
) -> Belief:
    """Dispatch on the kind of ψ. `mode_cache` shares mode searches between quantities."""
    structure, mode_cache = problem.structure, {} if mode_cache is None else mode_cache

    def prepare_inputs(subproblem: Problem) -> Problem:
        return dataclasses.replace(separate_derivatives(subproblem), surveys=mode_cache)

    with show_progress(name, COST_BUDGET):
        if structure.is_vector:
            return infer_vector(prepare_inputs(problem), options, name)
        if structure.kind != "steps":
            return infer_scalar(prepare_inputs(problem), options, name)
        if not (structure.quantity_mask & ~structure.discrete).any():
            return infer_enumerated(prepare_inputs(problem), options, name)
        margin = None if options.method.by_volume else structure.margin
        with contextlib.suppress(*() if is_tracing() else (AccuracyError,)):
            if margin is not None and margin.kind != "steps":
                return infer_hypothesis(
                    prepare_inputs(margin.bind_inputs(problem.inputs)), options, name
                )
        try:
            can_try_steps = structure.margin is None and not is_tracing()
            if can_try_steps and (
                belief := infer_step_function(prepare_inputs(problem), options, name)
            ):
                return belief
        except StepCountError:
            raise
        except AccuracyError:
            pass  # ψ can have masses even if the inner quantity has no density
        return infer_by_volume(prepare_inputs(problem), options, name)


_solve_problem_jit = jax.jit(solve_problem, static_argnums=(1, 2))


def build_options(
    problem: Problem, tolerance: float | None, method: Method | None
) -> SolverOptions:
    """Validate the prior of ψ, `tolerance` and `method`, and return the solver options."""
    structure = problem.structure
    if not (structure.quantity_mask & ~structure.flat).any():
        raise InputError(
            f"The prior of {structure.format_site_names(structure.quantity_mask)} is flat, so "
            "there is no prior belief to compare with. Give it a proper prior."
        )
    if not isinstance(method, Method | None):
        raise InputError(f"method must be an rb.Method, such as `belief.method`, not {method!r}.")
    if method is not None and method.sampling and is_tracing():
        if method.plan_quadrature is None:
            raise InputError("Method(sampling=True) applies only to an eager call.")
        method = method.plan_quadrature()
    if tolerance is None:
        errors = (
            _SMALL_MODEL_TARGET_ERROR if structure.size <= 2 else _TARGET_ERROR,
            DEFAULT_MAX_ERROR,
        )
    elif isinstance(tolerance, numbers.Real) and 0 < tolerance < float("inf"):
        errors = float(tolerance), float(tolerance)
    else:
        raise InputError(f"tolerance must be a positive number, not {tolerance!r}.")
    return SolverOptions(*errors, method or Method(), is_automatic=method is None)


def get_quantity_name(problem: Problem, psi: Psi) -> str:
    structure = problem.structure
    if isinstance(psi, str):
        return psi
    site = structure.sites[structure.site_index[structure.quantity_mask.argmax()]]
    return site.name if structure.is_element and site.size == 1 else "ψ"
