"""A study: draw θ, simulate data, infer, score."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rbjax.belief.belief import Belief
from rbjax.errors import InputError
from rbjax.marginals.method import Method
from rbjax.model.model import Model
from rbjax.model.quantity import Psi
from rbjax.numerics.backend import Array, ArrayInput, is_tracing, use_precision
from rbjax.replicates import as_count, as_key
from rbjax.studies.execution.evaluator import ReplicateEvaluator, Score, Settings
from rbjax.studies.execution.identity import attach_fingerprint
from rbjax.studies.execution.job import Job
from rbjax.studies.execution.runner import RunOptions, run_job
from rbjax.studies.execution.stages import PILOT_COUNT
from rbjax.studies.results import Study, build_study, can_failures_move_mean, report_failures
from rbjax.studies.sampling import Fixed, ReplicateSampler, build_rows

_RUN_OPTION_NAMES = "keep", *RunOptions._fields


class Simulation:
    """A study that is planned and compiled once, to be run with any keys.

    Args:
        model: A `Model` with its samplers, or the first result of `from_numpyro`.
        psi: As for `infer`.
        score: `score(belief, true_psi)`, a JAX function that gives numbers, in any pytree.
        fixed: Values for some or all parameters, by name or as "beta[0]"; or a JAX function from a
            key to those. The others are drawn as the model draws them. The analysis ignores it.
        given: A value of ψ, given which θ is drawn from the prior. With a list of values, each gets
            all the replicates, and means have a first axis for them.
        tolerance: The largest error to accept in any replicate's log ratio.
        method: Starts with this method of the general engine, and not with the shared grid.
        chunk: How many replicates a device takes at once. By default it suits their size.
        double: False computes in float32.
    """

    def __init__(
        self,
        model: Model,
        psi: Psi,
        score: Callable[[Belief, Array], Any],
        *,
        fixed: Fixed = None,
        given: ArrayInput | None = None,
        tolerance: float = 0.01,
        method: Method | None = None,
        chunk: int | None = None,
        double: bool | None = None,
    ) -> None:
        if not callable(score):
            raise InputError(f"score must be a function of a belief and the true ψ, not {score!r}.")

        def plan_study() -> tuple[ReplicateSampler, ReplicateEvaluator]:
            sampler = ReplicateSampler(model, psi, fixed, given)
            return sampler, build_evaluator(
                sampler,
                lambda belief, replicate: score(belief, replicate.psi),
                Settings(tolerance, method, chunk),
            )

        self._double, self._plan_study = double, plan_study
        with use_eager_precision(double):
            self._sampler, self._evaluator = plan_study()

    def run(
        self,
        replicates: int = 10_000,
        key: Any = None,
        *,
        keep: bool = False,
        checkpoint: str | os.PathLike | None = None,
        save_every: float = 10.0,
        progress: bool | None = None,
    ) -> Study:
        """Run the replicates on all devices of all processes.

        Args:
            key: A JAX key or a seed. A replicate's data depend only on it and on their index.
            keep: Whether to return each replicate's score, as `values`.
            checkpoint: A directory in which to save, and from which to resume.
            save_every: Seconds between saves.
            progress: Whether to show a bar. By default it shows on a terminal or in a notebook.

        Raises:
            FailedReplicatesError: Failed replicates could move a mean by its standard error.
        """
        with use_eager_precision(self._double):
            if self._evaluator.has_model_changed():
                self._sampler, self._evaluator = self._plan_study()
            job = build_job(self._evaluator, self._sampler.groups, replicates, key, keep)
            return _run_and_check(job, RunOptions(checkpoint, save_every, progress))


def study(
    model: Model,
    psi: Psi,
    score: Callable[[Belief, Array], Any],
    *,
    replicates: int = 10_000,
    key: Any = None,
    **options: Any,
) -> Study:
    """Return the mean of `score(belief, true_psi)` over data simulated from the model.

    The options are those of `Simulation` and of its `run`.
    """
    count, key = as_count(replicates, "replicates"), as_key(key)
    run_options = {name: options.pop(name) for name in _RUN_OPTION_NAMES if name in options}
    return Simulation(model, psi, score, **options).run(count, key, **run_options)


def run_study(
    sampler: ReplicateSampler, score: Score, label: str, replicates: int, key: Any, **options: Any
) -> Study:
    """Run a study whose `score` receives the whole replicate, and not only its true ψ."""
    settings, keep, run_options = split_options(options)
    job = build_job(
        build_evaluator(sampler, score, settings), sampler.groups, replicates, key, keep
    )
    return _run_and_check(dataclasses.replace(job, label=label), run_options)


def split_options(options: dict[str, Any]) -> tuple[Settings, bool, RunOptions]:
    """Split keyword options into the evaluator's settings, `keep`, and the runner's options."""
    settings = {name: value for name, value in options.items() if name not in _RUN_OPTION_NAMES}
    run_options = {name: options[name] for name in RunOptions._fields if name in options}
    return Settings(**settings), options.get("keep", False), RunOptions(**run_options)


def use_eager_precision(double: bool | None) -> Any:
    """Return the precision context of a study, or raise under a transform."""
    if is_tracing():
        raise InputError("A study compiles its own code. Call it outside jit, vmap and grad.")
    return use_precision(double)


def build_evaluator(
    sampler: ReplicateSampler, score: Score, settings: Settings, pilot_groups: Array | None = None
) -> ReplicateEvaluator:
    """Plan on pilot replicates that cycle through `pilot_groups`, by default all groups."""
    groups = sampler.groups if pilot_groups is None else pilot_groups
    return ReplicateEvaluator(
        sampler, attach_fingerprint(score), build_rows(slice(PILOT_COUNT), groups), settings
    )


def build_job(
    evaluator: ReplicateEvaluator,
    groups: Array,
    replicates: int,
    key: Any,
    keep: bool,
    share_keys: bool = False,
) -> Job:
    """Return a job with `replicates` replicates in each of `groups`, as in `build_rows`."""
    count = as_count(as_count(replicates, "replicates") * np.size(groups), "replicates in all")

    def get_rows(selection: slice | Array) -> Array:
        return build_rows(selection, groups, share_keys)

    return Job(evaluator, as_key(key), count, get_rows, keep, np.shape(groups))


def run_unchecked(job: Job, options: RunOptions) -> tuple[Study, bool]:
    """Return the study, and whether its failed replicates could move a mean significantly."""
    blocks, leaves = run_job(job, options), jax.tree.leaves(job.score_shapes)
    result = build_study(blocks, job.unflatten_score, bool(job.group_shape), job.label)
    return result, can_failures_move_mean(result, blocks, [leaf.dtype for leaf in leaves])


def _run_and_check(job: Job, options: RunOptions) -> Study:
    result, is_significant = run_unchecked(job, options)
    report_failures(result, is_significant)
    return result
