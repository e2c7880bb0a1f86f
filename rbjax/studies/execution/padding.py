"""An eager belief in a form that compiled scores can share.

Intervals and cells are padded only under a transform. A replicate that was analysed eagerly is
scored under one, so that its arrays have the shapes of those of the others.
"""

import dataclasses

import numpy as np

from rbjax.belief.belief import Belief
from rbjax.belief.continuous import LOG_DENSITY_CUTOFF, ContinuousBelief
from rbjax.belief.density_table import DensityTable
from rbjax.numerics import chebyshev as poly
from rbjax.numerics.backend import Array, pytree_dataclass

_MIN_PANEL_COUNT = 64  # counts are powers of two from here, so few sizes are compiled


@pytree_dataclass
class _NoSource:
    """Gives NaN beyond the table, so that the engine is not compiled."""

    def log_ratio(self, table: DensityTable, y: Array) -> Array:
        return y * np.nan

    def extend_table(self, depth: float, cuts: Array) -> DensityTable:
        raise AssertionError("A traced table cannot be extended.")


def pad_belief(belief: Belief, requested: Array) -> Belief:
    """Return `belief` with a table that covers `requested`, padded to a power of two."""
    if not isinstance(belief, ContinuousBelief):
        return dataclasses.replace(belief, method=None)
    table = belief._extend_table(LOG_DENSITY_CUTOFF, belief.table.axis.of_psi(requested))
    padding_count = max(1 << (len(table.trusted) - 1).bit_length(), _MIN_PANEL_COUNT) - len(
        table.trusted
    )

    def pad_cells(array: Array, row: Array | float) -> Array:
        """Insert cells of zero width before the last, which is a tail."""
        rows = np.broadcast_to(row, (padding_count * poly.CELLS, *array.shape[1:]))
        return np.concatenate([array[:-1], rows, array[-1:]])

    def pad_panels(array: Array) -> Array:
        return np.concatenate([array, np.repeat(array[-1:], padding_count, 0)])

    constant = np.array([1.0, 0, 0])
    padded = dataclasses.replace(
        table,
        edges=pad_cells(table.edges, table.edges[-2]),
        density=pad_cells(table.density, table.density[-1] * constant),
        ratio=pad_cells(table.ratio, table.ratio[-1] * constant),
        mass=pad_cells(table.mass, -np.inf),
        ratio_nodes=pad_panels(table.ratio_nodes),
        panel_error=pad_panels(table.panel_error),
        trusted=pad_panels(table.trusted),
    )
    return dataclasses.replace(belief, method=None, table=padded, source=_NoSource())
