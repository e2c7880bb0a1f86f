"""Conversion of inputs to arrays of the working precision."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rbjax.errors import InputError
from rbjax.numerics.backend import (
    TRUE,
    Array,
    ArrayLike,
    PyTree,
    get_float_dtype,
    get_int_dtype,
    is_double,
)


def as_array(value: Any, name: str) -> Array:
    """Convert `value` to an array of the working precision, with NaN for missing entries.

    Integers stay integers, since they may be indices, unless they would overflow.
    """
    if isinstance(value, list | tuple) and any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)
    ):
        value = jax.numpy.asarray(value)
    if not isinstance(value, jax.core.Tracer):
        try:
            value = _convert_to_numpy(value)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{name} must hold only numbers, in a regular shape: {error}"
            ) from None
    kind = value.dtype.kind
    is_integer = kind in "iu" and fits_integer_type(value)
    dtype = bool if kind == "b" else get_int_dtype() if is_integer else get_float_dtype()
    return value if value.dtype == dtype else value.astype(dtype)


def fits_integer_type(integers: Array) -> bool:
    """Return whether the working integer type is known to hold every element of `integers`."""
    if np.can_cast(integers.dtype, get_int_dtype()) or not integers.size:
        return True
    limits = np.iinfo(get_int_dtype())
    is_concrete = not isinstance(integers, jax.core.Tracer)
    return is_concrete and limits.min <= int(integers.min()) and int(integers.max()) <= limits.max


def check_integer_overflow(arrays: list[Any], constants: list[Array]) -> None:
    """Raise if JAX has wrapped an element of `arrays` into one of the traced `constants`."""
    narrow = [x for x in constants if isinstance(x, np.ndarray) and x.dtype.kind in "iu"]
    narrow = [x for x in narrow if x.itemsize == 4]
    for array in arrays if narrow and not is_double() else ():
        is_frame = hasattr(array, "columns") and hasattr(array, "items")
        for column in (x for _, x in array.items()) if is_frame else [array]:
            values = np.asarray(column)
            if values.dtype.kind not in "iu" or values.itemsize < 8:
                continue
            wrapped = values.astype(f"{values.dtype.kind}4")
            if any(np.isin(x, wrapped[wrapped != values]).any() for x in narrow):
                raise InputError(
                    f"The code closes over integers such as {values[wrapped != values][0]}, which "
                    "overflow in 32 bits. Convert them with `.astype(float)`, or use float64."
                )


def as_live_array(value: Any, name: str) -> Array:
    """Like `as_array`, but return a view of a NumPy array, so that later changes are visible."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value.view()
    return as_array(value, name)


def _convert_to_numpy(value: Any) -> np.ndarray:
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        return np.ma.filled(value.astype(float), np.nan)
    array = np.asarray(value).view()  # see `make_constant`
    if array.dtype == object and hasattr(value, "to_numpy"):
        array = value.to_numpy(dtype=object, na_value=np.nan)
    if array.dtype == object and not any(isinstance(item, str) for item in array.flat):
        array = np.array(array.tolist())
        array = array.astype(float) if array.dtype == object else array
    if array.dtype.kind in "OUScmM":
        raise TypeError(f"found entries of type {array.dtype}")
    return array


def as_arrays(tree: PyTree, name: str, convert: Callable[[Any, str], Any] = as_array) -> PyTree:
    """Convert each leaf of `tree`. A list of numbers, or a data frame, is one leaf."""
    return jax.tree.map_with_path(
        lambda path, leaf: convert(leaf, name + jax.tree_util.keystr(path)),
        tree,
        is_leaf=is_number_list,
    )


def is_number_list(node: Any) -> bool:
    while type(node) is list and node:
        node = node[0]
        if type(node) is not list:
            return node is None or np.isscalar(node)
    return type(node) is list


def check_input(condition: ArrayLike, message: str) -> Array:
    """Raise `InputError` if `condition` is false. Return a traced one, to invalidate the result."""
    if isinstance(condition, jax.core.Tracer):
        return condition.all()
    if condition is not TRUE and not np.all(condition):
        raise InputError(message)
    return TRUE


def as_scalar(value: Any, name: str) -> Array:
    array = as_array(value, name)
    if array.shape:
        raise InputError(f"{name} must be one number, but it has shape {array.shape}.")
    return array.astype(get_float_dtype() if isinstance(array, jax.core.Tracer) else float)[()]
