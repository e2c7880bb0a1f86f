"""Traversal of the state that a Python function can read: closures, globals and attributes."""

import copy
import dis
import functools
import hashlib
import math
import pickle
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

# Functions of these packages are assumed to depend on their arguments alone.
_LIBRARIES = frozenset({
    "abc", "builtins", "collections", "dataclasses", "functools", "itertools", "jax", "jaxlib",
    "math", "numpy", "numpyro", "operator", "pandas", "rbjax", "scipy", "typing",
})  # fmt: skip
# The exceptions, which read files or interpreter state. Names that start with "read" do too.
_IMPURE_NAMES = frozenset({
    "__import__", "eval", "exec", "fromfile", "genfromtxt", "globals", "input", "load", "loadmat",
    "loadtxt", "memmap", "now", "open", "query", "today", "__globals__",
})  # fmt: skip
_IMMUTABLE = (
    type(None), bool, int, float, complex, str, bytes, range, slice, types.EllipsisType,
    np.generic, np.dtype, np.ufunc, jax.ShapeDtypeStruct, jax.tree_util.PyTreeDef,
)  # fmt: skip
# Past these sizes, tracing again is faster than a fingerprint.
_MAX_FINGERPRINT_BYTES = 1 << 25
_MAX_FINGERPRINT_OBJECTS = 5000
_MAX_DEPTH = 64


class _Node(NamedTuple):
    """An object, as its type-like identity and the objects that it refers to."""

    identity: Any
    children: Sequence[Any] = ()
    rebuild: Callable[[list[Any]], Any] | None = None  # a copy with other children
    is_complete: bool = True  # whether `identity` and `children` determine its behaviour


def is_labeled(value: Any) -> bool:
    """Return whether `value` is a series, a data frame or a similar array with labels."""
    return hasattr(type(value), "to_numpy")


def is_array(value: Any) -> bool:
    """Return whether `value` is a concrete array, a labelled array or a list of numbers."""
    if type(value) is list:
        return bool(value) and set(map(type, value)) <= {int, float, np.int64, np.float64}
    if isinstance(value, jax.Array):
        return not isinstance(value, jax.core.Tracer) and isinstance(value.dtype, np.dtype)
    return isinstance(value, np.ndarray) or is_labeled(value)


def compute_fingerprint(root: Any) -> list[Hashable] | None:
    """Return a value that changes with any state reachable from `root`.

    Returns None if some of that state cannot be inspected, or if there is too much of it.
    """
    tokens: list[Any] = []
    visited: dict[int, tuple[int, Any]] = {}  # holds each object, so that its id is not reused
    stack, byte_count = [root], 0
    while stack:
        value = stack.pop()
        if isinstance(value, _IMMUTABLE):
            tokens.append((type(value), value))
        elif id(value) in visited:
            tokens.append(visited[id(value)][0])
        elif is_array(value):
            visited[id(value)] = len(visited), value
            byte_count += 8 * math.prod(getattr(value, "shape", ()))
            digest = None if byte_count > _MAX_FINGERPRINT_BYTES else _hash_array(value)
            if digest is None:
                return None
            tokens.append(digest)
        else:
            visited[id(value)] = len(visited), value
            node = _split_object(value)
            if not node.is_complete or len(tokens) + len(stack) > _MAX_FINGERPRINT_OBJECTS:
                return None
            tokens.append((node.identity, len(node.children)))
            stack.extend(node.children)
    return tokens


def map_arrays(function: Callable[[Any], Any], root: Any) -> Any:
    """Return a copy of `root` with `function` applied once to each array reachable from it.

    The original objects are not modified, and those that reach no replaced array are shared.
    """
    visited: dict[int, tuple[Any, Any]] = {}

    def visit(value: Any, depth: int) -> Any:
        if isinstance(value, _IMMUTABLE) or depth > _MAX_DEPTH:
            return value
        if id(value) not in visited:
            visited[id(value)] = value, value  # a cycle refers to the original
            if is_array(value):
                visited[id(value)] = function(value), value
            elif (node := _split_object(value)).rebuild is not None:
                children = [visit(child, depth + 1) for child in node.children]
                if any(new is not old for new, old in zip(children, node.children, strict=True)):
                    visited[id(value)] = node.rebuild(children), value
        return visited[id(value)][0]

    return visit(root, 0)


def list_arrays(root: Any) -> list[Any]:
    """Return the arrays that `map_arrays` visits."""
    arrays: list[Any] = []

    def record_array(array: Any) -> Any:
        arrays.append(array)
        return array

    map_arrays(record_array, root)
    return arrays


def _hash_array(array: Any) -> bytes | None:
    try:
        content = pickle.dumps(np.asarray(array) if isinstance(array, jax.Array) else array, 5)
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    return hashlib.sha256(content).digest()


def _is_library(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _is_library_member(value: Any) -> bool:
    """Return whether `value` is a top-level function or class of a library."""
    if not callable(value):
        return False
    module_name, name = getattr(value, "__module__", ""), getattr(value, "__name__", None)
    if not (isinstance(name, str) and _is_library(module_name)):
        return False
    return isinstance(value, type) or getattr(sys.modules.get(module_name), name, None) is value


def _is_pure_name(name: str) -> bool:
    return name not in _IMPURE_NAMES and not name.startswith("read_")


def _split_object(value: Any) -> _Node:
    cls = type(value)
    if isinstance(value, types.ModuleType):
        return _Node(value) if _is_library(value.__name__) else _split_module(value)
    if isinstance(value, dict):
        return _split_dict(value)
    if cls in (list, tuple, set, frozenset):
        return _Node(cls, list(value), cls)
    if isinstance(value, tuple) and hasattr(cls, "_make"):
        return _Node(cls, [cls, *value], lambda children: cls._make(children[1:]))
    if _is_library_member(value):
        return _Node(value, is_complete=_is_pure_name(value.__name__))
    if cls is types.FunctionType:
        return _split_function(value)
    if cls is types.MethodType:
        return _Node(cls, [value.__func__, value.__self__], lambda children: cls(*children))
    if isinstance(value, functools.partial):
        parts = [value.func, value.args, value.keywords]
        return _Node(cls, parts, lambda new: functools.partial(new[0], *new[1], **new[2]))
    if cls is property:
        return _Node(cls, [value.fget])
    if isinstance(value, type):
        members = {k: v for k, v in vars(value).items() if callable(v) or not k.startswith("__")}
        return _Node(value, [value.__bases__, members])
    if cls is types.SimpleNamespace or _has_only_dict(cls):
        return _Node(cls, [cls, vars(value)], lambda children: _copy_object(value, children[1]))
    if hasattr(cls, "lower") and hasattr(value, "__wrapped__"):  # the result of `jax.jit`
        return _Node(value, [value.__wrapped__], lambda children: children[0])
    return _Node(cls, is_complete=False)


def _has_only_dict(cls: type) -> bool:
    """Return whether instances of `cls` keep all their state in `__dict__`."""
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    return cls.__new__ is object.__new__ and cls.__dictoffset__ != 0 and not has_slots


def _copy_object(original: Any, attributes: dict[str, Any]) -> Any:
    cls: Any = type(original)
    duplicate = cls.__new__(cls)
    vars(duplicate).update(attributes)
    return duplicate


def _split_module(module: types.ModuleType) -> _Node:
    """Follow only the arrays of a module, whose other members could lead anywhere."""

    def rebuild(children: list[Any]) -> types.ModuleType:
        duplicate = types.ModuleType(module.__name__)
        vars(duplicate).update(vars(module), **children[0])
        return duplicate

    arrays = {name: value for name, value in vars(module).items() if is_array(value)}
    return _Node(module, [arrays], rebuild, is_complete=False)


def _split_dict(mapping: dict) -> _Node:
    def rebuild(children: list[Any]) -> dict:
        duplicate = copy.copy(mapping)
        duplicate.update(zip(mapping, children, strict=False))
        return duplicate

    cls = type(mapping)
    return _Node(cls, [*mapping.values(), *mapping], rebuild, _is_library(cls.__module__))


@functools.lru_cache(maxsize=512)
def _read_code(code: types.CodeType) -> tuple[tuple[str, ...], bool]:
    """Return the global names that `code` loads, and whether it has no hidden input."""
    names, is_pure = [], all(map(_is_pure_name, code.co_names))
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.append(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            is_pure &= _is_library(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner_names, inner_is_pure = _read_code(constant)
            names, is_pure = [*names, *inner_names], is_pure and inner_is_pure
    return tuple(dict.fromkeys(names)), is_pure


def _split_function(function: Any) -> _Node:
    code, namespace = function.__code__, function.__globals__
    names, is_pure = ((), True) if _is_library(namespace.get("__name__")) else _read_code(code)
    try:
        cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
    except ValueError:  # an unbound variable
        return _Node(code, is_complete=False)

    def rebuild(children: list[Any]) -> Any:
        new_globals, new_cells, defaults, keyword_defaults, attributes = children
        closure = tuple(map(types.CellType, new_cells))
        duplicate = types.FunctionType(code, namespace | new_globals, None, defaults, closure)
        duplicate.__kwdefaults__ = keyword_defaults
        vars(duplicate).update(attributes)
        return duplicate

    used_globals = {name: namespace[name] for name in names if name in namespace}
    children = [used_globals, cells, function.__defaults__, function.__kwdefaults__, vars(function)]
    return _Node(code, children, rebuild, is_pure)
