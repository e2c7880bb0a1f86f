"""Partitions of the range of ψ into cells of one width."""

import math
from collections.abc import Callable

import jax
import numpy as np

from rbjax.belief.region import mask_invalid
from rbjax.errors import InputError
from rbjax.model.inputs import as_array, as_scalar, check_input
from rbjax.model.support import Range
from rbjax.numerics.backend import (
    Array,
    clip,
    get_namespace,
    is_tracing,
    pytree_dataclass,
    static_field,
)
from rbjax.numerics.logspace import logsumexp

MAX_CELLS = 4_000_000  # bounds memory
_EAGER_CAPACITY = 1 << 16  # the prior's range is covered only if it needs no more cells
_TRACED_CAPACITY = 4096  # default padded size under a transform
_MAX_MERGE_FACTOR = 512  # of fine cells per block; limits the padding to whole blocks
_ROUNDING_TOLERANCE = 1e-6  # in cell widths


@pytree_dataclass
class Cells:
    """A partition of the range of ψ, with each cell's probabilities in logs.

    Attributes:
        points: One value in each cell: its middle, or for a tail the point half a width into it.
        edges: The cells' ends, from one bound of the support to the other.
        log_prior: Log prior masses. They sum to one, as the tails are cells too.
        log_posterior: Log posterior masses.
        candidate: Whether the cell can be an action. A tail stands for many cells, so it can only
            if it holds the LRSE.
        error: A bound on the error of the log masses. Below -10 it grows in proportion.
        tail: Whether the cell is a tail, whose values can lie far from its point.
        atoms: Whether each cell is one value of a discrete ψ, and not all between its edges.

    Under a transform, padding has NaN points, no width and log masses of -inf.
    """

    points: Array
    edges: Array
    log_prior: Array
    log_posterior: Array
    candidate: Array
    error: Array
    tail: Array = np.False_
    atoms: bool = static_field(default=False)

    @property
    def reliable(self) -> Array:
        """False where a traced call had bad input, or needed more cells than its capacity."""
        return self.error == self.error


def build_partitions(
    widths: list[Array],
    span: Array,
    capacity: int | None,
    support: Range,
    spans: Callable[[], Array],
    log_masses: Callable[[Array], tuple[Array, Array]],
    lrse: Array,
) -> list[Cells]:
    """Return the cells for each width. Multiples of a finer width are summed from its cells.

    Args:
        spans: Returns candidate ranges to cover, from the widest to the narrowest acceptable.
        log_masses: Returns log masses [segment, 2] for sorted cuts, and their error. The two
            columns may be a tuple, so that a batch of beliefs can share the prior's.
    """
    if any(width is None for width in widths):
        raise InputError("The cells of a continuous quantity need a width.")
    widths = [as_scalar(width, "The width") for width in widths]
    is_valid = np.True_
    for width in widths:
        message = f"The width must be positive and finite, not {width}."
        is_valid &= check_input((width > 0) & (width < np.inf), message)
    if span is not None:
        span = as_array(span, "span")
        if span.shape != (2,):
            raise InputError("span must be (lower, upper).")
        is_ordered = (span[0] < span[1]) & (abs(span) < np.inf).all()
        is_valid &= check_input(
            is_ordered, "span must be (lower, upper), finite and in that order."
        )
    candidate_spans = spans() if span is None else span[None]
    partitions = {}
    for group in _group_widths(widths):
        finest, block_size = widths[next(iter(group))], math.lcm(*group.values())
        cuts, is_within_capacity = build_cell_edges(
            candidate_spans, finest, block_size, capacity, support
        )
        masses, error = log_masses(cuts)
        masses_by_multiple = {1: masses if isinstance(masses, tuple) else tuple(masses.T)}
        for index, multiple in group.items():
            finer = max(known for known in masses_by_multiple if multiple % known == 0)
            masses_by_multiple[multiple] = tuple(
                _merge_cells(column, multiple // finer) for column in masses_by_multiple[finer]
            )
            cells = _build_cells(
                cuts[::multiple], masses_by_multiple[multiple], widths[index], support, lrse, error
            )
            partitions[index] = mask_invalid(is_valid & is_within_capacity, cells)
    return [partitions[index] for index in range(len(widths))]


def _group_widths(widths: list[Array]) -> list[dict[int, int]]:
    """Group the widths as {index: integer multiple of the group's first, finest width}."""
    if any(isinstance(width, jax.core.Tracer) for width in widths):
        return [{index: 1} for index in range(len(widths))]
    groups: list[dict[int, int]] = []
    for index in map(int, np.argsort(widths)):
        for group in groups:
            multiple = widths[index] / widths[next(iter(group))]
            rounded = round(min(multiple, 1e9))
            if (
                abs(multiple - rounded) < _ROUNDING_TOLERANCE
                and math.lcm(rounded, *group.values()) <= _MAX_MERGE_FACTOR
            ):
                group[index] = rounded
                break
        else:
            groups.append({index: 1})
    return groups


def build_cell_edges(
    spans: Array, width: Array, block_size: int, capacity: int | None, support: Range
) -> tuple[Array, Array]:
    """Return edges `width` apart over the widest span that fits, and whether one fits.

    The cell count is a multiple of `block_size`.
    """
    xp = get_namespace()
    lower, upper = support.lower, support.upper
    origin = xp.where(lower > -np.inf, lower, xp.where(upper < np.inf, upper, 0.0))
    steps = (clip(spans, lower, upper) - origin) / (width * block_size)
    first = xp.floor(steps[:, 0] + _ROUNDING_TOLERANCE)
    counts = block_size * xp.maximum(xp.ceil(steps[:, 1] - _ROUNDING_TOLERANCE) - first, 1)
    if is_tracing():
        if capacity is None and not any(isinstance(x, jax.core.Tracer) for x in (spans, width)):
            block_count = np.ceil(
                (spans[0, 1] - spans[0, 0]) / (width * block_size) - _ROUNDING_TOLERANCE
            )
            capacity = (
                int(block_size * (block_count + 1))
                if block_count * block_size < MAX_CELLS
                else 2 * MAX_CELLS
            )
        size = block_size * -(-(capacity or _TRACED_CAPACITY) // block_size)
    else:
        size = capacity or _EAGER_CAPACITY
    choice = xp.where((counts <= size).any(), (counts <= size).argmax(), len(counts) - 1)
    count, is_within_capacity = counts[choice], counts[choice] <= size
    max_count = min(capacity or MAX_CELLS, MAX_CELLS)
    if not is_tracing() and not count <= max_count:
        raise InputError(
            f"A width of {width:g} needs {count:.3g} cells, and the most allowed is {max_count:,}. "
            "Use a larger width, or a narrower span."
        )
    if size > MAX_CELLS:
        raise InputError(f"The grid is too large: the most allowed is {MAX_CELLS:,} cells.")
    edge_indices = xp.minimum(xp.arange(size + 1), count) if is_tracing() else np.arange(count + 1)
    cuts = origin + (first[choice] * block_size + edge_indices) * width
    cuts = xp.where(cuts > upper - _ROUNDING_TOLERANCE * width, upper, xp.maximum(cuts, lower))
    return cuts, is_within_capacity | (not is_tracing())


def _merge_cells(log_masses: Array, multiple: int) -> Array:
    if multiple == 1:
        return log_masses
    xp, rows = get_namespace(), log_masses[1:-1].reshape(-1, multiple)
    inner = xp.logaddexp(rows[:, 0], rows[:, 1]) if multiple == 2 else logsumexp(rows)
    return xp.concatenate([log_masses[:1], inner, log_masses[-1:]])


def _build_cells(
    cuts: Array, log_masses: tuple, width: Array, support: Range, lrse: Array, error: Array
) -> Cells:
    xp = get_namespace()
    edges = xp.concatenate([support.lower[None], cuts, support.upper[None]])
    start, end = edges[:-1], edges[1:]
    is_active, is_regular = end > start, end - start < 1.5 * width
    tail_points = xp.where(np.arange(len(start)) == 0, end - width / 2, start + width / 2)
    points = xp.where(is_active, xp.where(is_regular, (start + end) / 2, tail_points), np.nan)
    prior, posterior = (xp.where(is_active, column, -np.inf) for column in log_masses)
    candidate = is_active & (is_regular | ((start <= lrse) & (lrse <= end)))
    if not is_tracing():
        edges = np.append(start[is_active], support.upper)
        points, prior, posterior = points[is_active], prior[is_active], posterior[is_active]
        candidate, is_regular = candidate[is_active], is_regular[is_active]
    return Cells(points, edges, prior, posterior, candidate, error, ~is_regular)
