"""A set of values of ψ."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.model.inputs import as_array
from rbjax.numerics.backend import (
    Array,
    T,
    get_namespace,
    is_tracing,
    pytree_dataclass,
    use_precision,
)
from rbjax.report import text

_RELATIVE_TOLERANCE = 1e-6  # covers float32 rounding of a support point


@pytree_dataclass
class Region:
    """A union of closed intervals, or of the support points within them.

    Attributes:
        intervals: [interval, 2], in order. Under a transform, rows of NaN pad it.
        posterior_content: Its posterior probability.
        prior_content: Its prior probability.
        values: For a discrete ψ, the members that were enumerated, padded with NaN; else None.
    """

    intervals: Array
    posterior_content: Array
    prior_content: Array
    values: Array | None

    def contains(self, value: Array) -> Array:
        xp = get_namespace()
        with use_precision():
            v = as_array(value, "The value")[..., None]
            intervals = xp.asarray(self.intervals)
            is_inside = ((intervals[..., 0] <= v) & (v <= intervals[..., 1])).any(-1)
            if self.values is None:
                return is_inside
            values = xp.asarray(self.values)
            is_beyond_listed = ~(values <= v).any(-1) | ~(values >= v).any(-1)
            is_listed = is_same_value(values, v).any(-1)
            return is_listed | (is_inside & is_beyond_listed & (v[..., 0] % 1 == 0))

    def __contains__(self, value: Array) -> bool:
        return bool(self.contains(value))

    def mask_invalid(self, is_valid: Array) -> "Region":
        return mask_invalid(is_valid, self)

    def __str__(self) -> str:
        if isinstance(self.intervals, jax.core.Tracer) or self.intervals.ndim > 2:
            return repr(self)
        return self.described(0.0)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def described(self, error: float) -> str:
        """Format the region with as many digits as the log ratio's `error` justifies."""
        contents = self.posterior_content, self.prior_content
        return text.format_region(
            np.asarray(self.intervals), *contents, self.values is not None, error
        )


def is_same_value(values: Array, value: Array) -> Array:
    """Compare support points: exactly for integers, with a relative tolerance otherwise."""
    return abs(values - value) <= _RELATIVE_TOLERANCE * abs(value) * (values % 1 != 0)


def mask_invalid(is_valid: Array, tree: T) -> T:
    """Set numeric leaves to NaN and Boolean leaves to False unless `is_valid`."""
    if not is_tracing() and is_valid:
        return tree

    def mask_leaf(leaf: Array) -> Array:
        # Multiply instead of selecting, so that the derivatives are NaN too.
        return leaf & is_valid if leaf.dtype == bool else leaf * jnp.where(is_valid, 1.0, np.nan)

    return jax.tree.map(lambda leaf: mask_leaf(jnp.asarray(leaf)), tree)
