"""The batching of a study, for a stack of observed data sets."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rbjax.belief.belief import Belief
from rbjax.errors import InputError
from rbjax.marginals.method import Method
from rbjax.model.inputs import as_arrays
from rbjax.model.model import Model
from rbjax.model.quantity import Psi
from rbjax.numerics.backend import Array
from rbjax.numerics.batching import take_rows
from rbjax.studies.execution.evaluator import ReplicateEvaluator, Settings
from rbjax.studies.execution.identity import attach_fingerprint
from rbjax.studies.execution.job import Job
from rbjax.studies.execution.runner import RunOptions, run_job
from rbjax.studies.execution.stages import PILOT_COUNT, Replicate
from rbjax.studies.results import Scores, build_scores, report_failures
from rbjax.studies.simulation import use_eager_precision


@dataclasses.dataclass
class _ObservedSource:
    model: Model
    psi: Psi
    is_observed: bool = True

    def build_replicates(self, key: Array, rows: Any) -> Replicate:
        return Replicate(rows)

    load_replicates = build_replicates


class Batch:
    """`score(belief)` for each of a stack of data sets.

    It plans and compiles on the first stack, as `jit` does, and keeps that for later stacks of data
    sets of the same shape, unless the model or ψ changes. The options are those of `Simulation`.
    """

    def __init__(
        self,
        model: Model,
        psi: Psi,
        score: Callable[[Belief], Any],
        *,
        tolerance: float = 0.01,
        method: Method | None = None,
        chunk: int | None = None,
        double: bool | None = None,
    ) -> None:
        if not callable(score):
            raise InputError(f"score must be a function of a belief, not {score!r}.")
        self._source = _ObservedSource(model, psi)
        self._score = attach_fingerprint(lambda belief, replicate: score(belief))
        self._settings, self._double = Settings(tolerance, method, chunk), double
        self._evaluators: dict[Any, ReplicateEvaluator] = {}

    def __call__(
        self,
        stack: Any,
        *,
        checkpoint: str | os.PathLike | None = None,
        save_every: float = 10.0,
        progress: bool | None = None,
    ) -> Scores:
        """Score `stack`: the data of `infer`, with a first axis of data sets on every array."""
        with use_eager_precision(self._double):
            stack = as_arrays(stack, "data")
            leaves, structure = jax.tree.flatten(stack)
            lengths = {leaf.shape[:1] for leaf in leaves}
            if len(lengths) != 1 or lengths & {(), (0,)}:
                shapes = [leaf.shape for leaf in leaves]
                raise InputError(f"Every array needs the same first axis, of data sets: {shapes}.")
            row_count, get_rows = len(leaves[0]), functools.partial(take_rows, stack)
            signature = (structure, *((x.shape[1:], x.dtype) for x in leaves))
            evaluator = self._evaluators.get(signature)
            if evaluator is None or evaluator.has_model_changed():
                pilot = get_rows(np.arange(PILOT_COUNT) * row_count // PILOT_COUNT)
                evaluator = ReplicateEvaluator(self._source, self._score, pilot, self._settings)
                self._evaluators[signature] = evaluator
            job = Job(evaluator, jax.random.key(0), row_count, get_rows, True, stack=stack)
            blocks = run_job(job, RunOptions(checkpoint, save_every, progress))
            scores = build_scores(blocks, job.unflatten_score)
        report_failures(scores)
        return scores
