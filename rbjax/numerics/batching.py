"""Selection, padding and fixed-size batches of rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.numerics.backend import Array, T, any_across_batch, get_namespace, is_tracing

_MAX_FLOAT32_INTEGER = 1 << 24


def find_indices(mask: Array, capacity: int | None) -> tuple[Array, Array]:
    """Return the indices where `mask` is true, and which are not padding.

    A traced call returns exactly `capacity` indices, or `len(mask)` for None, padded with the last.
    """
    if not is_tracing():
        indices = mask.nonzero()[0]
        return indices, np.ones(len(indices), bool)
    size = len(mask)
    capacity = size if capacity is None else capacity
    # One `top_k` of float32 compiles faster than the ten kernels of a cumulative sum and a search.
    dtype = np.float32 if size < _MAX_FLOAT32_INTEGER else np.int32
    scores = jax.lax.select(mask, size - jax.lax.iota(dtype, size), jnp.zeros(size, dtype))
    scores = jax.lax.top_k(jnp.pad(scores, (0, max(capacity - size, 0))), capacity)[0]
    return jnp.minimum(size - scores.astype(int), size - 1), scores > 0


def resolve_size(size: Array, capacity: int | None) -> int | None:
    """Return the end of a slice: `size` if its value is known, and otherwise `capacity`."""
    return capacity if isinstance(size, jax.core.Tracer) else int(size)


def take_rows(tree: T, rows: Array | int | slice) -> T:
    xp = get_namespace()
    return jax.tree.map(lambda x: xp.asarray(x)[rows], tree)


def set_elements(array: Array, index: Any, values: Array) -> Array:
    """Return a copy of `array` with `values` at `index`. A traced call skips invalid indices."""
    if is_tracing():
        return jnp.asarray(array).at[index].set(values, mode="drop")
    array = array.copy()
    array[index] = values
    return array


def update_where(mask: Array, update: Callable[[T], T], tree: T) -> T:
    """Apply `update` to the rows of `tree` in `mask`. An eager call computes no other rows."""
    if is_tracing():
        return jax.lax.cond(
            any_across_batch(mask),
            lambda: jax.tree.map(
                lambda new, old: jnp.where(mask, new.T, old.T).T, update(tree), tree
            ),
            lambda: tree,
        )
    if not mask.any():
        return tree
    if mask.all():
        return update(tree)
    return jax.tree.map(
        lambda new, old: set_elements(old, mask, new), update(take_rows(tree, mask)), tree
    )


def map_in_batches(
    kernel: Callable[..., T], shared_args: tuple, row_args: tuple, batch_size: int
) -> T:
    """Map `kernel(*shared_args, *row_args)` in batches of `batch_size`, so it compiles once."""
    row_count = len(row_args[0])
    if is_tracing():
        if row_count < 1.5 * batch_size:  # a loop for a small excess is not worth compiling
            return kernel(*shared_args, *row_args)
        chunk_count = -(-row_count // batch_size)
        rows = np.minimum(
            np.arange(chunk_count * -(-row_count // chunk_count)), row_count - 1
        ).reshape(chunk_count, -1)
        stacked = jax.lax.map(
            lambda chunk: kernel(*shared_args, *chunk),
            [jnp.asarray(array)[rows] for array in row_args],
        )
        return jax.tree.map(lambda x: x.reshape(rows.size, *x.shape[2:])[:row_count], stacked)
    parts = [
        kernel(
            *shared_args,
            *[_pad_rows(array[start : start + batch_size], batch_size) for array in row_args],
        )
        for start in range(0, row_count, batch_size)
    ]
    if len(parts) == 1:
        return jax.tree.map(lambda x: _convert_to_numpy(x)[:row_count], parts[0])
    return jax.tree.map(
        lambda *xs: np.concatenate([_convert_to_numpy(x) for x in xs])[:row_count], *parts
    )


def map_in_chunks(function: Callable[[Array], T], rows: Array, batch_size: int) -> T:
    """Apply uncompiled array code to `batch_size` rows at a time, to bound its memory."""
    if is_tracing() or len(rows) <= batch_size:
        return map_in_batches(function, (), (rows,), batch_size) if is_tracing() else function(rows)
    parts = [
        function(rows[start : start + batch_size]) for start in range(0, len(rows), batch_size)
    ]
    return jax.tree.map(lambda *xs: np.concatenate(xs), *parts)


def _pad_rows(rows: Array, count: int) -> Array:
    if len(rows) == count:
        return rows
    padded = np.empty((count, *rows.shape[1:]), rows.dtype)
    padded[: len(rows)], padded[len(rows) :] = rows, rows[-1]
    return padded


def to_host(tree: T) -> T:
    """Convert a kernel's outputs to NumPy, with float32 promoted to float64, unless tracing."""
    return tree if is_tracing() else jax.tree.map(_convert_to_numpy, tree)


def _convert_to_numpy(x: Array) -> Array:
    x = np.asarray(x)
    return x.astype(np.float64) if x.dtype == np.float32 else x
