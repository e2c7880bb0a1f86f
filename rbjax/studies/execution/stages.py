"""The batched stages that evaluate replicates. Each passes on those that fail its checks."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.belief.belief import Belief
from rbjax.grid.density import Data, count_rows
from rbjax.grid.design import GridPlan
from rbjax.grid.guards import Envelope
from rbjax.grid.integration import Grid
from rbjax.grid.mode_search import ModeSearch
from rbjax.inference.infer import infer
from rbjax.marginals.method import Method
from rbjax.model.model import Model
from rbjax.model.problem import Problem
from rbjax.model.quantity import Psi
from rbjax.numerics.backend import Array, PyTree, is_cpu_backend
from rbjax.numerics.batching import take_rows
from rbjax.studies.execution.executor import ChunkedExecutor

PILOT_COUNT = 256  # the size of the pilot sample, and of the batches that are loaded on the host
_DATA_ENVELOPE_WIDTH = 10.0  # a heavy-tailed sample seldom leaves it
_MIN_CHUNKS_FOR_GROUPED_CALLS = 16
_ENGINE_SLICE_COUNT = 100  # the slices of a typical analysis
_CPU_CHUNK_LIMITS = 1e8, 32  # the operations and the rows in a chunk of the compiled engine
_ACCELERATOR_CHUNK_LIMITS = 1e10, 1024
_REJECTED, _ACCEPTED, _SUSPECT = range(3)


class Replicate(NamedTuple):
    """One replicate. The fields after `data` are arrays, or empty pytrees for observed data."""

    data: PyTree
    psi: PyTree = None  # the true value
    group: PyTree = None  # the index of the given value of ψ at which it was drawn
    key: PyTree = None  # for a score that needs more draws


class Source(Protocol):
    model: Model
    psi: Psi
    is_observed: bool  # whether the data are the user's, so that invalid ones are an input error

    def build_replicates(self, key: Array, rows: Any) -> Replicate:
        """Return a batch of replicates, under a transform."""

    def load_replicates(self, key: Array, rows: Any) -> Replicate:
        """Return the same as NumPy arrays, for `PILOT_COUNT` rows."""


def load_batches(source: Source, key: Array, rows: Any, indices: Array) -> Iterator[Replicate]:
    """Yield batches of at most `PILOT_COUNT` replicates on the host, for `rows[indices]`."""
    for start in range(0, len(indices), PILOT_COUNT):
        batch = indices[start : start + PILOT_COUNT]
        padded_rows = take_rows(rows, np.resize(batch, PILOT_COUNT))
        yield take_rows(source.load_replicates(key, padded_rows), slice(len(batch)))


class Stage(Protocol):
    min_replicate_count: int  # with fewer in a run, it is not worth compiling

    def get_score_shapes(self) -> Any:
        """Return the score's pytree of shapes and dtypes, with any length on a first axis."""

    def evaluate(self, key: Array, rows: Any, replicate_count: int) -> tuple[list[Array], Array]:
        """Return the leaves of the scores [row, ...], and whether each row's are those of `infer`.

        `replicate_count` is about the number of rows that the stage gets in the whole run.
        """


class StageContext(NamedTuple):
    """What all stages share."""

    source: Source
    check_score: Callable[[Belief, Replicate], tuple[PyTree, Array]]  # (score, is_valid)
    example_row: Any
    data_envelope: Envelope  # of `compute_data_ranges`

    def screen_rows(
        self, key: Array, rows: Any, indices: Array, check_modes: Callable[[Data], Array]
    ) -> Array:
        """Return [index]: whether the data lie in the pilot's range and pass `check_modes`.

        Far outliers can create modes that only the eager engine's search finds.
        """
        results: list[Array] = [np.zeros(0, bool)]
        for replicates in load_batches(self.source, key, rows, indices):
            is_accepted = self.data_envelope.contains(compute_data_ranges(replicates.data))
            if is_accepted.any():
                is_accepted[is_accepted] = check_modes(take_rows(replicates.data, is_accepted))
            results.append(is_accepted)
        return np.concatenate(results)


def compute_data_ranges(data: Data) -> Array:
    """Return [feature, data set]: each array's finite minimum and negated maximum."""
    leaves = [leaf.reshape(len(leaf), -1).astype(float) for leaf in jax.tree.leaves(data)]
    signed = [
        sign * np.where(np.isfinite(leaf), leaf, np.nan) for leaf in leaves for sign in (1, -1)
    ]
    return np.array([np.fmin.reduce(x, 1, initial=np.finfo(np.float32).max) for x in signed])


def fit_data_envelope(pilot_data: Data) -> Envelope:
    return Envelope.fit(compute_data_ranges(pilot_data), _DATA_ENVELOPE_WIDTH)


class GridStage:
    """Integrates on a shared grid, and searches the modes of the rows that its guards suspect."""

    min_replicate_count = 1

    def __init__(self, context: StageContext, plan: GridPlan, chunk: int | None) -> None:
        self.context, self.plan = context, plan
        shared = jax.random.key(0), plan.grid
        self.executor = ChunkedExecutor(self._score_rows, shared, context.example_row, chunk)
        self.chunk = self.executor.chunk

    def get_score_shapes(self) -> Any:
        return self.executor.scores

    def _score_rows(self, key: Array, grid: Grid, rows: Any) -> tuple[Any, Array]:
        replicates = self.context.source.build_replicates(key, rows)
        values, is_suspect = grid.integrate(replicates.data)
        scores, is_valid = grid.map_beliefs(self.context.check_score, values, replicates)
        structure, density = self.plan.pilot.search.problem.structure, grid.compression.density
        check_data = jax.vmap(lambda data: structure.are_inputs_valid(density.get_inputs(data)))
        is_valid &= check_data(replicates.data)
        status = jnp.where(is_suspect | self.plan.suspects_every_row, _SUSPECT, _ACCEPTED)
        return scores, jnp.where(is_valid, status, _REJECTED).astype(np.int8)

    def evaluate(self, key: Array, rows: Any, replicate_count: int) -> tuple[list[Array], Array]:
        is_long = replicate_count > _MIN_CHUNKS_FOR_GROUPED_CALLS * self.chunk
        *scores, status = self.executor(key, rows, is_long)
        is_accepted, suspects = status == _ACCEPTED, np.flatnonzero(status == _SUSPECT)
        check_modes = self.plan.covers_all_modes
        is_accepted[suspects] = self.context.screen_rows(key, rows, suspects, check_modes)
        return scores, is_accepted


class CompiledEngineStage:
    """Runs `infer` under `jit` and `vmap` with one method, on the rows that have a single mode.

    A traced search has few starts and cannot add more when it meets a second mode.
    """

    def __init__(
        self,
        context: StageContext,
        reference: Problem,
        reference_data: Data,
        method: Method,
        tolerance: float,
        chunk: int | None,
        min_replicate_count: int,
    ) -> None:
        self.min_replicate_count = min_replicate_count
        self.context, self.method, self.tolerance = context, method, tolerance
        self._reference = reference, reference_data
        if chunk is None:
            node_count = max(method.posterior.size if method.posterior else 1, 1)
            row_cost = _ENGINE_SLICE_COUNT * node_count * reference.posterior.cost
            max_cost, max_rows = (
                _CPU_CHUNK_LIMITS if is_cpu_backend() else _ACCELERATOR_CHUNK_LIMITS
            )
            chunk = 1 << int(np.log2(np.clip(max_cost / row_cost, 1, max_rows)))
        self.executor = ChunkedExecutor(
            self._score_rows, (jax.random.key(0),), context.example_row, chunk
        )

    def get_score_shapes(self) -> Any:
        return self.executor.scores

    @functools.cached_property
    def _search(self) -> ModeSearch | None:
        return ModeSearch.from_problem(*self._reference)

    def _has_single_mode(self, data: Data) -> Array:
        is_unimodal = np.ones(count_rows(data), bool)
        if self._search is not None:
            result = self._search.find_modes(data)
            is_unimodal[result.secondary.row_index[result.is_significant]] = False
        return is_unimodal

    def _score_rows(self, key: Array, rows: Any) -> tuple[Any, Array]:
        source, options = self.context.source, {"tolerance": self.tolerance, "method": self.method}

        def score_replicate(replicate: Replicate) -> tuple[Any, Array]:
            belief = infer(source.model, replicate.data, source.psi, **options)
            return self.context.check_score(belief, replicate)

        return jax.vmap(score_replicate)(source.build_replicates(key, rows))

    def evaluate(self, key: Array, rows: Any, replicate_count: int) -> tuple[list[Array], Array]:
        *scores, is_accepted = self.executor(key, rows, False)
        indices = np.flatnonzero(is_accepted)
        is_accepted[indices] = self.context.screen_rows(key, rows, indices, self._has_single_mode)
        return scores, is_accepted
