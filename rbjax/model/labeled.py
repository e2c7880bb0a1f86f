"""pandas objects as arguments of user code.

They are passed unchanged if the code accepts them. Code that also combines them with JAX values,
as in `slope * frame["x"]`, gets adapters, which JAX reads as arrays and which forward every other
operation to pandas.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.compiler.closures import is_labeled
from rbjax.errors import InputError
from rbjax.model.inputs import as_array, is_number_list
from rbjax.numerics.backend import Array, T

Conversion = Callable[[Any], Any]

_ARRAY_ATTRIBUTES = frozenset({"dtype", "flags", "ndim", "shape", "size"})
_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"
_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"
_UNARY = "neg", "pos", "abs", "invert"


def list_labeled(tree: Any) -> list[Any]:
    """Return the leaves of `tree` that are pandas objects, or their adapters."""
    leaves = jax.tree.leaves(tree, is_number_list)
    return [leaf for leaf in leaves if is_labeled(leaf) or isinstance(leaf, _Adapter)]


def keep_labeled(tree: T) -> T:
    """Return `tree` with its pandas objects unchanged."""
    return tree


def adapt_labeled(tree: T) -> T:
    """Replace each pandas object in `tree` by its adapter."""
    return _map_labeled(_adapt, tree)


def list_conversions(tree: Any) -> list[Conversion]:
    """Return the ways to pass the pandas objects in `tree` to user code, most faithful first."""
    labeled = list_labeled(tree)
    if any(hasattr(leaf, "columns") for leaf in labeled):
        return [keep_labeled, adapt_labeled, _split_frames]
    return [keep_labeled, adapt_labeled] if labeled else [keep_labeled]


def try_conversions(function: Callable[[Conversion], T], tree: Any) -> T:
    """Return `function(conversion)` for the first conversion of `tree` that the code accepts."""
    errors = {}
    for conversion in list_conversions(tree):
        try:
            return function(conversion)
        except InputError as error:
            errors[conversion] = error
    # The adapters accept the most code, so their error is the relevant one.
    raise errors.get(adapt_labeled, errors[keep_labeled])


def call_with_labeled(
    function: Callable[..., T], labeled: dict[str, Any], /, *args: Any, **kwargs: Any
) -> T:
    """Call a pure `function` with the further keyword arguments `labeled`, adapted if needed."""
    if labeled:
        with contextlib.suppress(Exception):
            return function(*args, **kwargs, **labeled)
    return function(*args, **kwargs, **adapt_labeled(labeled))


def have_equal_shapes(data: Any, arrays: Any) -> bool:
    """Return whether `data`, with a data frame as a matrix or as columns, is shaped as `arrays`."""

    def list_shapes(tree: Any) -> list[tuple[int, ...]]:
        return [np.shape(leaf) for leaf in jax.tree.leaves(tree, is_number_list)]

    return list_shapes(arrays) in (list_shapes(data), list_shapes(_split_frames(data)))


def has_missing_numbers(labeled: Any) -> bool:
    """Return whether a series, or a numeric column of a data frame, holds a missing value."""
    if hasattr(labeled, "columns"):
        columns = labeled.items() if hasattr(labeled, "items") else enumerate(labeled)
        return any(has_missing_numbers(column) for _, column in columns)
    with contextlib.suppress(InputError):
        return bool(np.isnan(as_array(labeled, "data")).any())
    return False


def _map_labeled(function: Callable[[Any], Any], tree: T) -> T:
    return jax.tree.map(
        lambda leaf: function(leaf) if is_labeled(leaf) else leaf, tree, is_leaf=is_number_list
    )


def _adapt(value: Any) -> Any:
    """Return an adapter for a pandas object, accessor or method, and other values unchanged."""
    if type(value) is tuple:
        return tuple(map(_adapt, value))
    if is_labeled(value):
        with contextlib.suppress(InputError):
            adapter = np.asarray(as_array(value, "data")).view(_ArrayAdapter)
            adapter._source = value
            return adapter
    owner = getattr(value, "__self__", value)
    is_accessor = type(owner).__module__.startswith(("pandas.core", "pandas.api"))
    return _ObjectAdapter(value) if is_labeled(owner) or is_accessor else value


def _unwrap(tree: Any) -> Any:
    """Replace each adapter in `tree` by its pandas object."""

    def unwrap_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, _Adapter):
            return leaf
        return np.asarray(leaf) if leaf._source is None else leaf._source

    return jax.tree.map(unwrap_leaf, tree)


def _has_tracer(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _apply(function: Callable[..., Any], *operands: Any) -> Any:
    """Apply `function` in pandas, or in JAX if an operand is traced."""
    operands = _unwrap(operands)
    if _has_tracer(operands):
        return function(*_map_labeled(lambda leaf: jnp.asarray(as_array(leaf, "data")), operands))
    return _adapt(function(*operands))


class _Adapter:
    """Forwards operators to the pandas object `_source`."""

    _source: Any = None

    def __getitem__(self, key: Any) -> Any:
        # pandas has no index such as [:, 0] or [:, None], so that one addresses the array.
        is_positional = type(key) is tuple and any(
            part is None or part is ... or isinstance(part, slice) for part in key
        )
        if is_positional and isinstance(self, np.ndarray):
            return _apply(operator.getitem, np.asarray(self), key)
        return _apply(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        _unwrap(self)[_unwrap(key)] = _unwrap(value)

    def __iter__(self) -> Iterator[Any]:
        return map(_adapt, _unwrap(self))

    def __len__(self) -> int:
        return len(_unwrap(self))

    def __contains__(self, key: Any) -> bool:
        return key in _unwrap(self)

    def __repr__(self) -> str:
        return repr(_unwrap(self))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return _adapt(getattr(ufunc, method)(*_unwrap(inputs), **_unwrap(kwargs)))


def _define_operators() -> None:
    def apply_reflected(function: Callable[..., Any], right: Any, left: Any) -> Any:
        return _apply(function, left, right)

    def define_method(name: str, apply: Callable[..., Any], function: Callable[..., Any]) -> None:
        setattr(_Adapter, f"__{name}__", lambda *operands: apply(function, *operands))

    for name in (*_ARITHMETIC, *_COMPARISONS, *_UNARY):
        function = getattr(operator, f"__{name}__")
        define_method(name, _apply, function)
        if name in _ARITHMETIC:
            define_method(f"i{name}", _apply, function)
            define_method(f"r{name}", apply_reflected, function)


_define_operators()


class _ArrayAdapter(_Adapter, np.ndarray):  # type: ignore[misc]
    """A numeric series or data frame. It is an `ndarray` so that all of JAX accepts it."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or name in _ARRAY_ATTRIBUTES:
            return super().__getattribute__(name)
        if self._source is not None and hasattr(self._source, name):
            return _adapt(getattr(self._source, name))
        return getattr(np.asarray(self), name)


class _ObjectAdapter(_Adapter):
    """Any other pandas object: a frame with text columns, a groupby, an indexer or a method."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _adapt(getattr(self._source, name))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._source, dtype, copy=copy)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = self._source
        if not _has_tracer((args, kwargs)):
            return _adapt(method(*_unwrap(args), **_unwrap(kwargs)))
        array = jnp.asarray(as_array(method.__self__, "data"))
        return getattr(array, method.__name__)(*args, **kwargs)


def _split_frames(tree: T) -> T:
    def split_frame(labeled: Any) -> Any:
        if not hasattr(labeled, "columns"):
            return _adapt(labeled)
        columns = {name: _adapt(labeled[name]) for name in labeled.columns}
        return _Columns({name: x for name, x in columns.items() if isinstance(x, np.ndarray)})

    return _map_labeled(split_frame, tree)


@jax.tree_util.register_pytree_with_keys_class
class _Columns:
    """The numeric columns of a data frame as a pytree, for code that passes it to a transform."""

    def __init__(self, columns: dict[Any, Any]) -> None:
        self._columns = columns

    def __getitem__(self, key: Any) -> Array:
        return self._columns[key]

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_") or name not in self._columns:
            raise AttributeError(f"The data frame has no numeric column '{name}'.")
        return self._columns[name]

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def tree_flatten_with_keys(self) -> tuple[list, tuple]:
        keyed = [(jax.tree_util.DictKey(key), column) for key, column in self._columns.items()]
        return keyed, tuple(self._columns)

    @classmethod
    def tree_unflatten(cls, keys: tuple, columns: list) -> "_Columns":
        return cls(dict(zip(keys, columns, strict=True)))
