"""A model, data and a quantity, as functions of one flat vector.

The vector holds the unconstrained coordinates of continuous parameters and the values of discrete
ones. A `Structure` is what depends on shapes alone; a `Problem` adds the values.
"""

import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.compiler.function import Function
from rbjax.numerics.backend import (
    Array,
    T,
    is_tracing,
    pytree_dataclass,
    static_field,
)

if TYPE_CHECKING:
    from rbjax.model.structure import Structure

_MAX_KEY_SIZE = 100_000  # of the arrays by which results for a prior are cached


@pytree_dataclass
class LogDensity:
    """An unnormalised log density over some coordinates of the vector; the rest stay fixed."""

    function: Any  # a `Function`, or another pytree that is called like one and has a cost
    continuous: tuple[int, ...] = static_field()
    discrete: tuple[int, ...] = static_field()
    family: Any = None  # the functions with which it can share a kernel, and its index among them

    def __call__(self, x: Array) -> Array:
        value = self.function(x)
        return jnp.where(jnp.isfinite(value), value, -jnp.inf)

    def mask(self, size: int) -> np.ndarray:
        """Return which coordinates are continuous and free."""
        mask = np.zeros(size, bool)
        mask[list(self.continuous)] = True
        return mask

    @property
    def cost(self) -> int:
        return self.function.cost


@pytree_dataclass
class Problem:
    prior: LogDensity  # of all parameters but the flat ones
    marginal_prior: LogDensity  # of only those that affect the prior of ψ
    posterior: LogDensity
    likelihood: Function
    psi: Function
    start: Array
    lower: Array  # the bounds of the value behind each coordinate
    upper: Array
    valid: Array  # false where bad input could not raise
    inputs: list[Array]  # of the structure's programs
    structure: "Structure" = static_field()
    surveys: dict | None = None  # of the posterior, shared by several quantities
    live: Any = None  # under a transform, the `DifferentiableProblem`

    def cache_prior_result(self, label: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()`, which depends on the prior and ψ alone, cached across data sets."""
        if is_tracing() or self.structure.plain.has_callback or self._prior_key is None:
            return compute()
        cache = _get_prior_cache(self.structure, self._prior_key)
        if label not in cache:
            cache[label] = compute()
        return cache[label]

    @functools.cached_property
    def _prior_key(self) -> bytes | None:
        functions = self.prior.function, self.marginal_prior.function, self.psi
        arrays = [
            *{id(x): x for x in jax.tree.leaves(functions)}.values(),
            self.start,
            self.lower,
            self.upper,
        ]
        return (
            b"".join(np.asarray(x).tobytes() for x in arrays)
            if sum(x.size for x in arrays) < _MAX_KEY_SIZE
            else None
        )


@functools.lru_cache(maxsize=16)
def _get_prior_cache(structure: "Structure", key: bytes) -> dict[Hashable, Any]:
    return {}
