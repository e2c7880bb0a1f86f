"""Detection of observed data that also reach the density outside their site, as lags do.

NumPy and pandas operations on concrete arrays leave no record in a trace. So the columns that the
model can reach are perturbed, and the model is traced again: a column is a source of a site if it
changes the observed value, and it is reused if it changes the density while the data stay fixed.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from rbjax.compiler.closures import is_labeled, map_arrays
from rbjax.compiler.tracing_state import evaluate_eagerly
from rbjax.errors import InputError
from rbjax.numerics.backend import Array, is_double

_MAX_MATRIX_COLUMNS = 64  # a wider array is perturbed as a whole
_MIN_SHUFFLED_ROWS = 8  # a shuffle of fewer could undo the exchange of values
_MIN_SHARED_VALUES = 3  # fewer could be a coincidence

Transform = Callable[[np.ndarray], np.ndarray]


class Probe(NamedTuple):
    """One trace of a model, with fixed data at its observed sites."""

    observed: Mapping[str, np.ndarray]  # the values that the model itself gives those sites
    density: Hashable  # the program of everything else
    constants: list[Array]  # of that program


class Reuse(NamedTuple):
    is_reused: bool
    copy_index: int | None  # of the column that the site observes unchanged, if there is one


def map_columns(function: Callable[[int, np.ndarray], np.ndarray], root: Any) -> Any:
    """Return a copy of `root` with each reachable column replaced by `function(index, column)`.

    Columns that occupy the same memory have the same index.
    """
    indices: dict[Hashable, tuple[int, np.ndarray]] = {}

    def map_column(column: np.ndarray) -> np.ndarray:
        index, _ = indices.setdefault(_get_memory_key(column), (len(indices), column))
        return function(index, column)

    return map_arrays(functools.partial(_map_container, map_column), root)


def list_columns(root: Any) -> list[np.ndarray]:
    """Return the columns that `map_columns` visits, by index."""
    columns: dict[int, np.ndarray] = {}

    def record_column(index: int, column: np.ndarray) -> np.ndarray:
        columns.setdefault(index, column)
        return column

    map_columns(record_column, root)
    return list(columns.values())


class ReuseDetector:
    """Detects whether a site's data are reused, given `trace_probe(root) -> Probe`."""

    def __init__(self, trace_probe: Callable[[Any], Probe], root: Any) -> None:
        self._trace_probe, self._root = trace_probe, root
        self._columns = list_columns(root)

    @functools.cached_property
    def _baseline(self) -> Probe:
        return self._trace_probe(self._root)

    def check_aliases(self, arguments: list[Array]) -> Reuse:
        """Check a site computed from traced `arguments`, which a closure may hold as well."""
        keys = {_get_memory_key(column) for column in list_columns(arguments)}
        aliases = [i for i, column in enumerate(self._columns) if _get_memory_key(column) in keys]
        return Reuse(self._changes_density(aliases, None), None)

    def check_site(self, site: str) -> Reuse:
        """Check a site computed from concrete arrays."""
        observed, indices = self._baseline.observed[site], range(len(self._columns))

        for i in indices:
            if _are_equal(self._columns[i], observed):
                probe = self._perturb([i], _shift)
                if probe and _are_equal(probe.observed[site], _shift(self._columns[i])):
                    return Reuse(self._changes_density([i], None), i)
        # Columns that only select or order the rows are not sources, if others give the values.
        sources = [
            i
            for i, probe in self._find_columns(site, list(indices), _shift).items()
            if probe and self._gives_values(i, observed, probe.observed[site])
        ] or list(self._find_columns(site, list(indices), _resample))
        if not sources:
            return Reuse(_shares_values(observed, self._baseline.constants), None)
        return Reuse(self._changes_density(sources, observed), None)

    def _gives_values(self, index: int, before: np.ndarray, after: np.ndarray) -> bool:
        """Return whether a shift of the column changed the observed values, not their selection."""
        if self._columns[index].dtype.kind == "f":
            return before.shape == after.shape
        return _are_equal(after, _shift(before.astype(self._columns[index].dtype)))

    def _find_columns(
        self, site: str, indices: list[int], transform: Transform
    ) -> dict[int, Probe | None]:
        """Bisect for the columns whose perturbation changes the site's value or fails."""
        probe = self._perturb(indices, transform) if indices else self._baseline
        if probe is not None and _are_equal(probe.observed[site], self._baseline.observed[site]):
            return {}
        if len(indices) == 1:
            return {indices[0]: probe}
        middle = len(indices) // 2
        halves = indices[:middle], indices[middle:]
        first, second = (self._find_columns(site, half, transform) for half in halves)
        return first | second

    def _changes_density(self, sources: list[int], observed: np.ndarray | None) -> bool:
        """Perturb `sources`, in the elements that are `observed` if those can be identified."""

        def restrict(transform: Transform, column: np.ndarray) -> np.ndarray:
            if observed is None or column.dtype.kind != "f" or not np.isin(observed, column).all():
                return transform(column)
            return np.where(np.isin(column, observed), transform(column), column)

        for transform in (_resample, _shift) if sources else ():
            probe = self._perturb(sources, functools.partial(restrict, transform))
            if probe is None:
                # Shifted values can be invalid for the model, but resampled ones cannot.
                return transform is _resample
            constants = zip(probe.constants, self._baseline.constants, strict=True)
            if probe.density != self._baseline.density or not all(
                _are_equal(*c) for c in constants
            ):
                return True
        return False

    def _perturb(self, indices: Collection[int], transform: Transform) -> Probe | None:
        """Return the trace with some columns transformed, or None if the model then fails."""
        with warnings.catch_warnings(), contextlib.suppress(InputError):
            warnings.simplefilter("ignore")
            root = map_columns(lambda i, x: transform(x) if i in indices else x, self._root)
            probe = self._trace_probe(root)
            return probe if probe.observed.keys() == self._baseline.observed.keys() else None
        return None


def _shift(column: np.ndarray) -> np.ndarray:
    """Change every number: floats too little to cross a threshold, and so to change a filter."""
    if column.dtype.kind == "f":
        step = 1e-6 if is_double() and column.itemsize == 8 else 1e-4
        factors = np.random.default_rng(0).uniform(0.5, 1, column.shape)
        return (column + step * factors * np.where(column == 0, 1, column)).astype(column.dtype)
    if column.dtype.kind == "b":
        return ~column
    return 2 * column + 1 if column.dtype.kind in "iu" else column


def _resample(column: np.ndarray) -> np.ndarray:
    """Exchange low and high values, which changes counts, and shuffle the rows."""
    is_present = np.asarray(column == column, bool)
    values, result = column[is_present], column.copy()
    _, first_rows, ranks = np.unique(
        values.astype(str) if values.dtype == object else values, True, True
    )
    if len(first_rows) > 1:
        ranks = (ranks + len(first_rows) // 2) % len(first_rows)
        if len(ranks) >= _MIN_SHUFFLED_ROWS:
            np.random.default_rng(0).shuffle(ranks)
        result[is_present] = values[first_rows][ranks]
    elif column.dtype.kind in "biuf":  # a placeholder
        result[is_present] = np.where(np.arange(len(values)) % 2, values, values == 0)
    return result


def _shares_values(observed: np.ndarray, constants: list[Array]) -> bool:
    """Return whether a constant holds most observed values. For data with no reachable source."""
    fractions = np.unique(observed[(observed * 1.0) % 1 > 0])
    threshold = max(_MIN_SHARED_VALUES, len(fractions) // 2)
    concrete = [x for x in constants if isinstance(x, np.ndarray)]
    return any(np.isin(fractions, x).sum() >= threshold for x in concrete)


def _are_equal(first: Array, second: Array) -> bool:
    if isinstance(first, jax.core.Tracer) or isinstance(second, jax.core.Tracer):
        return first is second
    first, second = np.asarray(first), np.asarray(second)
    if first.dtype.kind not in "biuf" or second.dtype.kind not in "biuf":
        return False
    if not is_double():
        first, second = first.astype(np.float32), second.astype(np.float32)
    return np.array_equal(first, second, equal_nan=True)


def _get_memory_key(column: np.ndarray) -> Hashable:
    return column.__array_interface__["data"][0], column.shape, column.strides


def _map_container(function: Transform, container: Any) -> Any:
    """Apply `function` to each column. Return `container` itself if none is replaced."""
    if hasattr(container, "isetitem"):
        frame = container
        for j, (_, series) in enumerate(container.items()):
            replacement = _map_container(function, series)
            if replacement is not series:
                frame = frame.copy(deep=False)
                frame.isetitem(j, replacement)
        return frame
    if hasattr(container, "iloc"):
        column = container.to_numpy(dtype=object if container.dtype.kind == "O" else None)
        if (new := function(column)) is column:
            return container
        index = container.index if len(new) == len(column) else None
        dtype = container.dtype if new.dtype == column.dtype else None
        return type(container)(new, index=index, name=container.name, dtype=dtype)
    if is_labeled(container):
        return container
    array = np.asarray(container)
    is_matrix = array.ndim == 2 and 1 < array.shape[1] <= _MAX_MATRIX_COLUMNS
    columns = list(array.T) if is_matrix else [array]
    replacements = [*map(function, columns)]
    if all(new is old for new, old in zip(replacements, columns, strict=True)):
        return container
    result = np.stack(replacements, 1) if is_matrix else np.asarray(replacements[0])
    if isinstance(container, jax.Array):
        with evaluate_eagerly():
            return jax.numpy.asarray(result)
    return result.tolist() if isinstance(container, list) else result
