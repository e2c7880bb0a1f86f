"""Runs a compiled function in chunks on the devices of this process."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from rbjax.compiler.program import Program
from rbjax.compiler.staging import trace_program
from rbjax.numerics.backend import Array, is_cpu_backend, is_double, jit_kernel, use_precision
from rbjax.numerics.batching import take_rows

_CHUNKS_PER_CALL = 8
_PROBE_ROW_COUNT = 2 * 1009  # unlikely to divide the size of any other axis


class ChunkedExecutor:
    """`function(*shared, rows)` for a chunk of rows, compiled once and run on any number of them.

    It returns the scores, and whether each row's score is valid.
    """

    def __init__(
        self, function: Callable[..., Any], shared: Any, row: Any, chunk: int | None
    ) -> None:
        self.function, self.shared, self.row, self._chunk = function, shared, row, chunk

    @functools.cached_property
    def chunk(self) -> int:
        """The given chunk size, or the row count that fits a CPU's cache or saturates a GPU."""
        if self._chunk is not None:
            return self._chunk
        max_elements, max_rows = (1 << 17, 1 << 14) if is_cpu_backend() else (1 << 26, 1 << 16)
        row_count = max_elements / _count_elements_per_row(self._trace(_PROBE_ROW_COUNT)[0])
        return min(1 << int(max(np.log2(row_count), 3)), max_rows)

    def _trace(self, chunk: int) -> tuple[Program, list[Array], Any]:
        rows = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((chunk, *x.shape[1:]), x.dtype), self.row
        )
        return trace_program(self.function, *self.shared, rows)

    @functools.cached_property
    def _code(self) -> tuple[Program, list[Array], Any]:
        return self._trace(self.chunk)

    @property
    def scores(self) -> Any:
        """The shapes of a chunk's scores."""
        return self._code[2][0]

    def __call__(self, first: Any, rows: Any, is_long_run: bool) -> list[Array]:
        """Return the leaves of the results, with `first` as the first shared argument."""
        code, constants, _ = self._code
        devices, count = jax.local_devices(), len(jax.tree.leaves(rows)[0])
        mesh = Mesh(np.array(devices), ("rows",), axis_types=(AxisType.Auto,))
        compute_shared, compute_rows = _compile(code, len(jax.tree.leaves(rows)), mesh)
        double = is_double()
        inputs = [*constants, *jax.tree.leaves((first, *self.shared[1:]))]
        inputs = jax.device_put(compute_shared(*inputs), NamedSharding(mesh, PartitionSpec()))
        shape = len(devices) * (_CHUNKS_PER_CALL if is_long_run else 1), self.chunk
        size = shape[0] * shape[1]
        results = [
            np.empty((count, *leaf.shape[1:]), leaf.dtype)
            for leaf in jax.tree.leaves(self._code[2])
        ]

        def run_call(start: int) -> None:
            index = np.minimum(np.arange(start, start + size), count - 1).reshape(shape)
            with use_precision(double):
                outputs = compute_rows(inputs, jax.tree.leaves(take_rows(rows, index)))
            for result, output in zip(results, outputs, strict=True):
                output = np.asarray(output).reshape(size, *result.shape[1:])
                result[start : start + size] = output[: count - start]

        run_call(0)  # compiles before any thread needs it
        starts = range(size, count, size)
        # XLA does not split small operations among a CPU's cores, so calls run concurrently.
        with ThreadPoolExecutor(
            _count_cores() if is_cpu_backend() and len(devices) == 1 else 1
        ) as pool:
            list(pool.map(run_call, starts))
        return list(results)


def _count_elements_per_row(code: Program) -> int:
    """Return the largest number of elements per row in any intermediate array."""
    sizes = [size for size in code.list_sizes() if not size % (_PROBE_ROW_COUNT // 2)]
    return max(max(sizes, default=0) // _PROBE_ROW_COUNT, 1)


def _count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.lru_cache(maxsize=32)
def _compile(code: Program, varying_count: int, mesh: Mesh) -> tuple[Callable, Callable]:
    """Compile the part of `code` that does not depend on the rows, and the rest."""
    invariant, body = code.hoist(varying_count)

    def run_on_device(shared: list[Array], chunks: list[Array]) -> list[Array]:
        return jax.lax.map(lambda rows: body(*shared, *rows), chunks)

    split = PartitionSpec("rows")
    specs = PartitionSpec(), split
    return jax.jit(invariant), jax.jit(
        jax.shard_map(run_on_device, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)
    )


def compile_for_host(function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """Return `function` compiled, with NumPy results. Equal computations share one executable."""
    code, constants, shapes = trace_program(function, *examples)

    def call(*args: Any) -> Any:
        leaves = _run_code(code, *constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), [np.asarray(x) for x in leaves])

    return call


@functools.partial(jit_kernel, static_argnums=0)
def _run_code(code: Program, *inputs: Array) -> list[Array]:
    return code(*inputs)
