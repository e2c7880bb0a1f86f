"""Jacobian and Hessian sparsity, read from the operations so that it holds for all data.

It is conservative: every result of an unknown primitive depends nonlinearly on every operand.
"""

from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from rbjax.compiler.interpreter import interpret_jaxpr
from rbjax.compiler.program import Program

CALLS = {"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
MOVES = {"slice", "squeeze", "reshape", "broadcast_in_dim", "transpose", "rev", "concatenate",
         "stack", "unstack", "split", "copy", "copy_p"}  # fmt: skip
_SUMS = {"add", "add_any", "sub", "neg"}
_ELEMENTWISE = _SUMS | {
    "abs", "acos", "acosh", "acospi", "and", "asin", "asinh", "asinpi", "atan", "atan2", "atan2pi",
    "atanh", "atanpi", "bessel_i0e", "bessel_i1e", "bitcast_convert_type", "cbrt", "ceil", "clamp",
    "convert_element_type", "cos", "cosh", "cospi", "digamma", "div", "eq", "erf", "erf_inv",
    "erfc", "exp", "exp2", "exp2m1", "expm1", "floor", "fma", "ge", "gt", "igamma", "igammac",
    "integer_pow", "is_finite", "le", "lgamma", "log", "log1p", "log2", "log2p1", "logistic", "lt",
    "max", "min", "mul", "ne", "nextafter", "not", "one_minus_square", "or", "polygamma",
    "polynomial", "pow", "regularized_incomplete_beta", "rem", "round", "rsqrt", "select_n",
    "shift_left", "shift_right_arithmetic", "shift_right_logical", "sign", "sin", "sinh", "sinpi",
    "sqrt", "square", "stop_gradient", "tan", "tanh", "tanpi", "xor", "zeta", "fmuladd",
}  # fmt: skip
# A variable with more dependencies than this gets one row, their union, for all its elements.
_MAX_NONZEROS = 1 << 21


class Pattern(NamedTuple):
    depends: np.ndarray  # [coordinate]
    groups: Any  # sparse [group, coordinate]: coordinates that enter one nonlinear operation

    @property
    def is_linear(self) -> bool:
        return not self.groups.nnz

    @property
    def interacts(self) -> Any:
        """Sparse [coordinate, coordinate]: where a second derivative may be nonzero."""
        return (self.groups.T @ self.groups).astype(bool).tocsr()

    def label_components(self) -> np.ndarray:
        """Label the connected components of `interacts`, without its quadratic memory."""
        graph = sparse.block_array([[None, self.groups.T], [self.groups, None]])
        return connected_components(graph, directed=False)[1][: len(self.depends)]


def is_elementwise(eqn: Any) -> bool:
    """Return whether each element of the result needs only that element of each operand."""
    rank = getattr(eqn.outvars[0].aval, "ndim", None)
    is_bitcast = eqn.primitive.name == "bitcast_convert_type"
    return eqn.primitive.name in _ELEMENTWISE and all(
        var.aval.ndim == rank or not (var.aval.ndim or is_bitcast) for var in eqn.invars
    )


def compute_sparsity(code: Program, position: int) -> Pattern:
    """Return the pattern of the sum of the outputs, in the vector input at `position`."""
    invars = code.jaxpr.invars
    size = int(invars[position].aval.shape[0])
    inputs: list[Any] = [None] * len(invars)
    inputs[position] = sparse.identity(size, np.float32, format="csr")
    groups = [sparse.csr_matrix(np.zeros((1, size), np.float32))]
    depends = np.zeros(size, bool)
    for rows in _propagate(code.jaxpr, inputs, groups):
        if rows is not None:
            depends[rows.indices] = True
    return Pattern(depends, sparse.vstack(groups, format="csr"))


def _propagate(jaxpr: Jaxpr, inputs: list[Any], groups: list[Any]) -> list[Any]:
    """Propagate a matrix [element, coordinate] for each variable, or None for a constant."""

    def apply_equation(eqn: Any, operands: list[Any]) -> list[Any]:
        if all(rows is None for rows in operands):
            return [None] * len(eqn.outvars)
        if eqn.primitive.name in CALLS:
            return _propagate(next(jaxprs_in_params(eqn.params)), operands, groups)
        results = _compute_dependencies(eqn, operands)
        if not _is_linear(eqn, operands):
            groups.extend(results)
        return results

    constants = [None] * len(jaxpr.constvars)
    return interpret_jaxpr(jaxpr, constants + inputs, lambda _: None, apply_equation)


def _compute_dependencies(eqn: Any, operands: list[Any]) -> list[Any]:
    name, output = eqn.primitive.name, eqn.outvars[0].aval
    varying = [(a.aval, r) for a, r in zip(eqn.invars, operands, strict=True) if r is not None]
    is_exact = all(
        rows.shape[0] == aval.size and rows.nnz * output.size <= _MAX_NONZEROS * aval.size
        for aval, rows in varying
    )
    if is_exact and name in MOVES:
        return _move_rows(eqn, operands, varying[0][1].shape[1])
    if is_exact and is_elementwise(eqn):
        rows: Any = sum(r[np.broadcast_to(_enumerate(a), output.shape).ravel()] for a, r in varying)
    elif is_exact and name == "reduce_sum":
        ((aval, rows),) = varying
        targets = np.broadcast_to(
            np.expand_dims(_enumerate(output), eqn.params["axes"]), aval.shape
        )
        entries = np.ones(aval.size, np.float32), (targets.ravel(), np.arange(aval.size))
        rows = sparse.csr_matrix(entries, shape=(output.size, aval.size)) @ rows
    else:
        union = sparse.csr_matrix(
            np.asarray(sum(r.sum(0) for _, r in varying)) > 0, dtype=np.float32
        )
        sizes = [getattr(var.aval, "size", 1) for var in eqn.outvars]
        return [union if n * union.nnz > _MAX_NONZEROS else union[np.zeros(n, int)] for n in sizes]
    rows.data[:] = 1
    return [rows]


def _is_linear(eqn: Any, operands: list[Any]) -> bool:
    name, is_constant = eqn.primitive.name, [rows is None for rows in operands]
    if name in ("mul", "dot_general"):
        return any(is_constant)
    if name in ("div", "gather", "dynamic_slice"):
        return all(is_constant[1:])
    if name == "convert_element_type":
        return np.issubdtype(eqn.outvars[0].aval.dtype, np.floating)
    if name == "select_n":
        return is_constant[0]
    return name in (*_SUMS, *MOVES, "reduce_sum", "cumsum")


def _enumerate(aval: Any) -> np.ndarray:
    return np.arange(aval.size).reshape(aval.shape)


def _move_rows(eqn: Any, operands: list[Any], size: int) -> list[Any]:
    """Apply a primitive that only moves elements to their row indices."""
    avals: list[Any] = [atom.aval for atom in eqn.invars]
    offsets = np.cumsum([0, *(aval.size for aval in avals)])
    xs = [_enumerate(aval) + offset for aval, offset in zip(avals, offsets, strict=False)]
    blocks = [
        sparse.csr_matrix((aval.size, size)) if rows is None else rows
        for aval, rows in zip(avals, operands, strict=True)
    ]
    x, p, shape = xs[0], eqn.params, eqn.outvars[0].aval.shape
    match eqn.primitive.name:
        case "slice":
            strides = p["strides"] or [1] * x.ndim
            moved = [x[tuple(map(slice, p["start_indices"], p["limit_indices"], strides))]]
        case "broadcast_in_dim":
            added = [i for i in range(len(shape)) if i not in p["broadcast_dimensions"]]
            x = np.transpose(x, np.argsort(p["broadcast_dimensions"]))
            moved = [np.broadcast_to(np.expand_dims(x, added), shape)]
        case "transpose":
            moved = [x.transpose(p["permutation"])]
        case "rev":
            moved = [np.flip(x, p["dimensions"])]
        case "concatenate":
            moved = [np.concatenate(xs, p["dimension"])]
        case "stack":
            moved = [np.stack(xs, p["axis"])]
        case "unstack":
            moved = list(np.moveaxis(x, p["axis"], 0))
        case "split":
            moved = np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"])
        case "reshape":
            moved = [x.transpose(p["dimensions"] or range(x.ndim))]
        case _:
            moved = [x]
    stacked = sparse.vstack(blocks, format="csr")
    return [stacked[np.ravel(indices)] for indices in moved]
