"""Evaluates and scores replicates by the fastest stage that meets the tolerance."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.belief.belief import Belief
from rbjax.belief.query_checks import record_requests, run_with_query_checks
from rbjax.errors import AccuracyError, Error, InputError
from rbjax.grid.density import count_rows
from rbjax.grid.design import GridPlan, plan_grids
from rbjax.inference.infer import infer
from rbjax.marginals.method import Method
from rbjax.model.problem import Problem
from rbjax.model.structure import build_problem
from rbjax.numerics.backend import TRUE, Array, is_cpu_backend, is_double
from rbjax.numerics.batching import take_rows
from rbjax.replicates import as_count
from rbjax.studies.execution.padding import pad_belief
from rbjax.studies.execution.stages import (
    CompiledEngineStage,
    GridStage,
    Replicate,
    Source,
    Stage,
    StageContext,
    compute_data_ranges,
    fit_data_envelope,
    load_batches,
)

_GRID_BLOCK_SIZE = 1 << 16
_ENGINE_BLOCK_SIZE = 1 << 10
# So many replicates take as long eagerly as the engine takes to compile.
_MIN_COMPILED_REPLICATES = 1000
_MAX_CACHED_BELIEFS = 256
_REFERENCE_QUANTILES = 0.0, 0.25, 0.5, 0.75  # of atypicality, at which reference rows are tried
_FINE_CHUNK_DIVISOR = 4  # few replicates reach the fine grid, so large chunks would be padding
_CPU_FINE_CHUNK_RANGE = 8, 32
_ACCELERATOR_FINE_CHUNK_RANGE = 8, 1024

Score = Callable[[Belief, Replicate], Any]


@dataclasses.dataclass(frozen=True)
class Settings:
    tolerance: float = 0.01
    method: Method | None = None
    chunk: int | None = None
    is_pointwise: bool = False  # the score reads nothing but the ratio at some values of ψ


class ReplicateEvaluator:
    """Runs a coarse grid, a fine grid, the compiled engine and the eager engine in turn.

    Each stage gets the replicates that the earlier ones did not accept.

    Attributes:
        shapes: The leaves of the score, with a first axis for a chunk of replicates.
        structure: The score's pytree structure.
        block_size: The number of replicates to evaluate at once.
    """

    def __init__(self, source: Source, score: Score, pilot_rows: Any, settings: Settings) -> None:
        self.source, self.score, self.settings = source, score, settings
        chunk = None if settings.chunk is None else as_count(settings.chunk, "chunk", 1)
        self._beliefs: dict[bytes, Belief] = {}
        self._compiled_score = jax.jit(self._compute_checked_score, inline=True)
        pilot = source.load_replicates(jax.random.key(0), pilot_rows)
        pilot, reference = self._select_reference(pilot)
        self._reference_data = take_rows(pilot.data, 0)
        self._problem = self._build_problem()

        example_row = take_rows(pilot_rows, np.zeros(1, int))
        envelope = fit_data_envelope(pilot.data)
        context = StageContext(source, self._compiled_score, example_row, envelope)
        self.stages: list[Stage] = []
        grid_chunk = chunk
        for plan in self._plan_grids(pilot, reference):
            self.stages.append(stage := GridStage(context, plan, grid_chunk))
            limits = _CPU_FINE_CHUNK_RANGE if is_cpu_backend() else _ACCELERATOR_FINE_CHUNK_RANGE
            grid_chunk = chunk or int(np.clip(stage.chunk // _FINE_CHUNK_DIVISOR, *limits))
        self.block_size = _GRID_BLOCK_SIZE if self.stages else _ENGINE_BLOCK_SIZE
        engine = self._problem, self._reference_data, reference.method, settings.tolerance, chunk
        min_count = _MIN_COMPILED_REPLICATES if settings.method is None else 1
        self.stages.append(CompiledEngineStage(context, *engine, min_count))
        self.structure: Any
        self.shapes, self.structure = jax.tree.flatten(self.stages[0].get_score_shapes())

    def has_model_changed(self) -> bool:
        """Return whether the program or inputs of the model or ψ changed, as through a closure."""
        current = self._build_problem()
        if current.structure is not self._problem.structure:
            return True
        pairs = zip(current.inputs, self._problem.inputs, strict=True)
        return not all(np.array_equal(*pair, equal_nan=True) for pair in pairs)

    def evaluate(
        self, key: Array, rows: Any, start: int, replicate_count: int
    ) -> tuple[list[Array], int, dict[int, str]]:
        """Return the leaves of the scores, the number of reruns, and the failures' causes by index.

        Args:
            start: The index of the first row among all `replicate_count` replicates of the run.
        """
        row_count = count_rows(rows)
        leaves = [np.zeros((row_count, *leaf.shape[1:]), leaf.dtype) for leaf in self.shapes]
        pending, rerun_count = np.arange(row_count), 0
        for stage in self.stages:
            expected_count = len(pending) * replicate_count // row_count
            if expected_count < stage.min_replicate_count:
                continue
            index = pending if len(pending) < row_count else slice(None)
            scores, is_accepted = stage.evaluate(key, take_rows(rows, index), expected_count)
            for leaf, values in zip(leaves, scores, strict=True):
                leaf[index] = values
            pending = pending[~is_accepted]
            rerun_count = max(rerun_count, len(pending))
        failures = {}
        batches = load_batches(self.source, key, rows, pending)
        replicates = (
            take_rows(batch, i) for batch in batches for i in range(count_rows(batch.data))
        )
        for row_index, replicate in zip(pending.tolist(), replicates, strict=True):
            try:
                for leaf, value in zip(leaves, self._evaluate_eagerly(replicate), strict=True):
                    leaf[row_index] = value
            except Error as error:
                if self.source.is_observed and isinstance(error, InputError):
                    raise InputError(f"Data set {start + row_index}: {error}") from error
                failures[start + row_index] = str(error)
        return list(leaves), rerun_count, failures

    def _build_problem(self) -> Problem:
        return build_problem(self.source.model, self._reference_data, self.source.psi)

    def _infer(self, data: Any, tolerance: float, method: Method | None = None) -> Belief:
        model, psi = self.source.model, self.source.psi
        method = method or Method()  # the stages build on quadrature
        return infer(model, data, psi, tolerance=tolerance, method=method, double=is_double())

    def _select_reference(self, pilot: Replicate) -> tuple[Replicate, Belief]:
        """Return `pilot`, rotated to start at a typical replicate, and that replicate's belief."""
        ranges = compute_data_ranges(pilot.data)
        centered_ranks = np.sign(ranges[..., None] - ranges[:, None]).sum(-1)
        order = np.argsort(abs(centered_ranks).sum(0), kind="stable")
        for quantile in _REFERENCE_QUANTILES:
            rotated = take_rows(
                pilot, np.roll(np.arange(len(order)), -order[int(quantile * len(order))])
            )
            try:
                data, settings = take_rows(rotated.data, 0), self.settings
                return rotated, self._infer(data, settings.tolerance, settings.method)
            except AccuracyError as error:
                last_error = error
        raise last_error

    def _plan_grids(self, pilot: Replicate, reference: Belief) -> list[GridPlan]:
        # Other replicates may meet the tolerance where this one does not.
        with record_requests() as requests, contextlib.suppress(AccuracyError):
            self._try_eager_score(reference, take_rows(pilot, 0))
        if self.settings.method is not None:
            return []
        requested = requests.values
        if not self.source.is_observed:
            # The true ψ moves with the data, and needs no knots of its own.
            requested = requested[requested != pilot.psi[0]]
        infer_reference = functools.partial(self._infer, self._reference_data)
        tolerance = self.settings.tolerance
        options = tolerance, self.settings.is_pointwise
        return plan_grids(self._problem, pilot.data, infer_reference, requested, *options)

    def _compute_checked_score(self, belief: Belief, replicate: Replicate) -> tuple[Any, Array]:
        """Return the traced score, and whether it and every query in it are valid."""

        def compute_score() -> Any:
            try:
                return jax.tree.map(jnp.asarray, self.score(belief, replicate))
            except Error:
                raise
            except Exception as error:
                message = f"score must be a JAX function, but it failed: {error!r}"
                raise InputError(message) from error

        scores, is_valid = run_with_query_checks(compute_score)
        return scores, is_valid & belief.reliable & self._is_complete(jax.tree.leaves(scores))

    def _try_eager_score(self, belief: Belief, replicate: Replicate) -> list[Array] | None:
        """Return the score's leaves, or None if its own code fails on an eager belief.

        A score is written for traced results, whose padding it may index. If it is invalid, the
        traced call reports that.
        """
        try:
            return [np.asarray(leaf) for leaf in jax.tree.leaves(self.score(belief, replicate))]
        except Error:
            raise
        except Exception:
            return None

    def _is_complete(self, leaves: list[Array]) -> Array:
        """Return whether no leaf has NaN, except as padding in arrays for observed data."""
        is_complete: Array = TRUE
        for leaf in leaves:
            is_complete &= (leaf == leaf).all() | (self.source.is_observed and leaf.ndim > 0)
        return is_complete

    def _evaluate_eagerly(self, replicate: Replicate) -> list[Array]:
        # With discrete data, the same few difficult data sets recur.
        cache_key = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(replicate.data))
        belief = self._beliefs.get(cache_key) or self._infer(
            replicate.data, self.settings.tolerance
        )
        if len(self._beliefs) < _MAX_CACHED_BELIEFS:
            self._beliefs[cache_key] = belief
        with record_requests() as requests:
            leaves = self._try_eager_score(belief, replicate)
        shapes = [leaf.shape[1:] for leaf in self.shapes]
        # Eager cells have another capacity, so their indices can differ even if the shapes agree.
        if leaves is None or requests.has_cells or [leaf.shape for leaf in leaves] != shapes:
            scores, is_valid = self._compiled_score(pad_belief(belief, requests.values), replicate)
            leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(scores)]
            if not is_valid or [leaf.shape for leaf in leaves] != shapes:
                raise AccuracyError("The score asks for more than its padded arrays can hold.")
        if not self._is_complete(leaves):
            raise AccuracyError("The score is NaN.")
        return leaves
