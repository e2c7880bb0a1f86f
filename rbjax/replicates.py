"""The count and the random keys of replicates, shared by every simulation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.errors import InputError
from rbjax.numerics.backend import Array


def as_key(key: Any) -> Array:
    """Convert a typed key, a raw key, an integer seed or None to one typed key."""
    if key is None or isinstance(key, int | np.integer):
        return jax.random.key(key or 0)
    is_typed = hasattr(key, "dtype") and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not hasattr(key, "dtype") or (key.shape if is_typed else key.dtype != np.uint32):
        raise InputError(f"key must be one JAX random key, or an integer seed, not {key!r}.")
    if not is_typed and key.ndim != 1:
        raise InputError(f"key must be one JAX random key, not an array of shape {key.shape}.")
    return key if is_typed else jax.random.wrap_key_data(key)


def as_count(count: Any, name: str, minimum: int = 2) -> int:
    """Convert an integer-valued number, such as 1e6, to an `int`."""
    is_number = isinstance(count, int | float | np.integer | np.floating)
    if not (is_number and minimum <= count < 2**31 and count == int(count)):
        raise InputError(f"{name} must be an integer from {minimum} to 2**31 - 1, not {count!r}.")
    return int(count)


def derive_keys(key: Array, indices: Array) -> Array:
    """Return one key for each replicate index. It depends only on `key` and the index."""
    return jax.vmap(lambda index: jax.random.fold_in(key, index))(indices)
