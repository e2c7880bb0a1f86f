"""Loop tiling: sums over very many rows run in tiles that fit the cache."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from rbjax.compiler.analysis.sparsity import CALLS, is_elementwise
from rbjax.compiler.interpreter import bind_equation, evaluate_inlined, interpret_jaxpr
from rbjax.compiler.program import Program, filter_variables
from rbjax.compiler.rewrites.options import REWRITES_ENABLED
from rbjax.compiler.staging import trace_program
from rbjax.numerics.backend import Array, T, is_cpu_backend

_MIN_ROW_COUNT = 1 << 18  # with fewer, the loop costs more than the cache saves
_MIN_TILE_SIZE = 256
# In the largest intermediate array of one tile.
_CPU_TILE_ELEMENTS, _ACCELERATOR_TILE_ELEMENTS = 1 << 16, 1 << 26
_PRESERVES_ROWS = {"transpose", "squeeze", "slice", "concatenate", "copy", "copy_p"}
_REDUCTIONS: dict[str, Callable] = {
    "reduce_sum": jnp.sum,
    "dot_general": jnp.sum,
    "reduce_and": jnp.all,
    "reduce_or": jnp.any,
}


def evaluate_tiled(function: Callable[[], T], data: Any) -> T:
    """Return `function()`, whose rows are the longest axis of `data`. It has no derivative."""
    row_count = max((size for leaf in jax.tree.leaves(data) for size in np.shape(leaf)), default=0)
    if row_count < _MIN_ROW_COUNT or not REWRITES_ENABLED:
        return function()
    nested, inputs, shapes = trace_program(function)
    code, inputs, _ = trace_program(
        lambda: evaluate_inlined(nested.jaxpr, inputs, lambda eqn: eqn.primitive.name in CALLS)
    )
    passes = _group_reductions(code, row_count)
    sizes = [
        v.aval.size for eqn in code.jaxpr.eqns for v in eqn.outvars if _count_row_axes(v, row_count)
    ]
    element_count = _CPU_TILE_ELEMENTS if is_cpu_backend() else _ACCELERATOR_TILE_ELEMENTS
    tile_size = max(element_count * row_count // max(sizes, default=1), _MIN_TILE_SIZE)
    values = dict(zip(code.jaxpr.invars, inputs, strict=True))
    for reductions in passes if 2 * tile_size <= row_count else ():
        results = [eqn.outvars[0] for eqn in reductions]
        parts = _evaluate_tiles(
            code.extract(list(values), results), list(values.values()), row_count, tile_size
        )
        for eqn, part in zip(reductions, parts, strict=True):
            values[eqn.outvars[0]] = _REDUCTIONS[eqn.primitive.name](part, 0).astype(part.dtype)
    remainder = code.extract(list(values), code.jaxpr.outvars)
    return jax.tree.unflatten(jax.tree.structure(shapes), remainder(*values.values()))


def _count_row_axes(atom: Any, row_count: int) -> int:
    return atom.aval.shape.count(row_count)


def _group_reductions(code: Program, row_count: int) -> list[list[JaxprEqn]]:
    """Group the reductions over rows into passes. Return none if any equation mixes rows."""
    depths: dict[Any, int] = {}
    passes: dict[int, list[JaxprEqn]] = {}
    for eqn in code.jaxpr.eqns:
        depth = max((depths.get(var, 0) for var in filter_variables(eqn.invars)), default=0)
        input_axes = max((_count_row_axes(var, row_count) for var in eqn.invars), default=0)
        output_axes = max((_count_row_axes(var, row_count) for var in eqn.outvars), default=0)
        if input_axes == 1 and not output_axes and eqn.primitive.name in _REDUCTIONS:
            passes.setdefault(depth, []).append(eqn)
            depth += 1
        elif (input_axes or output_axes) and not (
            input_axes <= 1 == output_axes and _is_rowwise(eqn, row_count)
        ):
            return []
        depths.update(dict.fromkeys(eqn.outvars, depth))
    return [passes[depth] for depth in sorted(passes)]


def _is_rowwise(eqn: Any, row_count: int) -> bool:
    """Return whether each row of the result needs only that row of the operands."""
    name, out = eqn.primitive.name, eqn.outvars[0]
    if name == "broadcast_in_dim":
        return True
    if name == "gather":
        return not _count_row_axes(eqn.invars[0], row_count) and bool(
            _count_row_axes(eqn.invars[1], row_count)
        )
    if name == "reshape":
        before, after = ([n for n in v.aval.shape if n > 1] for v in (eqn.invars[0], out))
        return before == after and eqn.params["dimensions"] is None
    keeps_rows = is_elementwise(eqn) or name in _PRESERVES_ROWS | _REDUCTIONS.keys()
    return keeps_rows and any(_count_row_axes(v, row_count) for v in eqn.invars)


def _evaluate_tiles(
    code: Program, inputs: list[Array], row_count: int, tile_size: int
) -> list[Array]:
    """Return the outputs for each tile, stacked along a first axis."""

    def evaluate_tile(size: int, start: Array) -> list[Array]:
        def apply_equation(eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
            resized = {
                name: tuple(size if n == row_count else n for n in eqn.params[name])
                for name in eqn.params.keys() & {"shape", "new_sizes", "limit_indices"}
            }
            return bind_equation(eqn.replace(params=eqn.params | resized), operands)

        tiles = [
            jax.lax.dynamic_slice_in_dim(x, start, size, x.shape.index(row_count))
            if row_count in np.shape(x)
            else x
            for x in inputs
        ]
        return interpret_jaxpr(code.jaxpr, tiles, lambda value: value, apply_equation)

    starts = np.arange(0, row_count, tile_size)
    full_tiles = jax.lax.map(functools.partial(evaluate_tile, tile_size), starts[:-1])
    last_tile = evaluate_tile(int(row_count - starts[-1]), starts[-1])
    return [
        jnp.concatenate([many, one[None]]) for many, one in zip(full_tiles, last_tile, strict=True)
    ]
