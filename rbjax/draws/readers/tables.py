"""Variables from a data frame in wide or long format.

A wide table has a column for each variable. A long table has a column of variable names and a
column of values. In either, a draw can span several rows, which index columns tell apart.
"""

import collections
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rbjax.draws.readers.variables import Variable, Variables
from rbjax.errors import InputError
from rbjax.model.inputs import as_array

# Column names, in lower case and without dots or underscores at either end, by precedence.
_CHAIN_NAMES = "chain", "chains"
_DRAW_NAMES = "draw", "iteration", "iterations", "iter"
_VARIABLE_NAMES = "variable", "parameter", "parameters", "param", "var", "name", "key", "term"
_VALUE_NAMES = "value", "values", "estimate"
# Without draw numbers, a column with fewer rows for each of its values is not an index column.
_MIN_ROWS_PER_LABEL = 25
_INTEGER_ELEMENT = re.compile(r"(.+)\[(-?\d+(?:, ?-?\d+)*)\]")


class _Factor(NamedTuple):
    """A column as `levels[codes]`. A missing value has the level None."""

    codes: np.ndarray
    levels: list[str | None]


class _Element(NamedTuple):
    """The draws of one scalar. Its first name is the main one, and the others are aliases."""

    names: list[str]
    column: np.ndarray
    rows: np.ndarray
    draw_ids: np.ndarray  # for each of `rows`; ordered by chain and then by draw


def read_table(frame: Any) -> Variables:
    """Return a variable for each scalar, and an alias for each array with integer subscripts."""
    columns = {str(key).strip(): _read_column(frame[key]) for key in frame.columns}
    value_names = [name for name, column in columns.items() if column.dtype.kind in "biuf"]
    index: Any = getattr(frame, "index", None)
    for level, name in enumerate(getattr(index, "names", ())):
        if name is not None or index.nlevels > 1:
            columns.setdefault(
                str(name or f"level_{level}"), _read_column(index.get_level_values(level))
            )
    row_count = len(frame)
    if not row_count:
        raise InputError("The table of draws has no rows.")
    chain_columns = [columns.pop(name) for name in _find_columns(columns, _CHAIN_NAMES)]
    draw_columns = [columns.pop(name) for name in _find_columns(columns, _DRAW_NAMES)]
    chains = _combine_codes([_factorize(column).codes for column in chain_columns], row_count)
    draw_codes = [np.unique_inverse(x).inverse_indices for x in draw_columns if _is_whole(x)]
    draw_ids = _combine_codes([chains, *draw_codes], row_count) if draw_codes else None

    name_keys = [x for x in _find_columns(columns, _VARIABLE_NAMES) if columns[x].dtype.kind != "f"]
    value_keys = _find_columns(columns, _VALUE_NAMES)
    if name_keys and value_keys:
        names, values = _factorize(columns.pop(name_keys[0])), columns.pop(value_keys[0])
        elements = list(_split_long_table(names, values, columns, chains, draw_ids))
    else:
        value_names = [name for name in value_names if name in columns]
        elements = list(_split_wide_table(value_names, columns, chains, draw_ids))
    return _build_variables(elements, chains)


def _read_column(column: Any) -> np.ndarray:
    values = np.asarray(column)
    is_nullable = values.dtype == object and getattr(column.dtype, "kind", "O") in "biuf"
    return np.asarray(as_array(column, "A column")) if is_nullable else values


def _find_columns(columns: dict[str, np.ndarray], names: tuple[str, ...]) -> list[str]:
    ranks = {key: names.index(x) for key in columns if (x := key.strip("._").lower()) in names}
    return sorted(ranks, key=ranks.__getitem__)


def _is_whole(column: np.ndarray) -> bool:
    return column.dtype.kind in "iuf" and bool((column % 1 == 0).all())


def _factorize(column: np.ndarray) -> _Factor:
    if column.dtype != object:
        levels, codes = np.unique(column, return_inverse=True)
        return _Factor(codes, [_format_level(level) for level in levels])
    # Hashing is far faster than sorting Python objects, and takes mixed types.
    formatted = {level: _format_level(level) for level in set(column)}
    texts = sorted(set(formatted.values()), key=str)
    positions = {text: code for code, text in enumerate(texts)}
    lookup = {level: positions[text] for level, text in formatted.items()}
    return _Factor(np.fromiter(map(lookup.__getitem__, column), int, len(column)), texts)


def _format_level(level: Any) -> str | None:
    if isinstance(level, str):
        return level.strip() or None
    if str(level) in ("None", "nan", "NaT", "<NA>"):
        return None
    if isinstance(level, np.datetime64):
        return str(np.datetime_as_string(level, unit="auto"))
    # Missing values turn a column of integers into floats.
    return str(int(level)) if isinstance(level, float) and level.is_integer() else str(level)


def _combine_codes(codes: list[np.ndarray], row_count: int) -> np.ndarray:
    """Return the lexicographic rank of each row's tuple of codes."""
    combined = np.zeros(row_count, int)
    for code in codes:
        combined = np.unique(combined * (code.max() + 1) + code, return_inverse=True)[1]
    return combined


def _group_rows(codes: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(codes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)


def _is_function_of(values: np.ndarray, codes: np.ndarray) -> bool:
    """Return whether rows with equal `codes` have equal `values`."""
    representatives = np.empty(codes.max() + 1, values.dtype)
    representatives[codes] = values
    return np.array_equal(representatives[codes], values, equal_nan=values.dtype.kind == "f")


def _has_duplicates(codes: np.ndarray) -> bool:
    return len(np.unique(codes)) < len(codes)


def _is_index(codes: np.ndarray, draw_ids: np.ndarray | None) -> bool:
    """Return whether a column labels elements, and does not describe draws or number rows."""
    level_count = len(np.unique(codes))
    if draw_ids is None:
        return level_count > 1 and level_count * _MIN_ROWS_PER_LABEL <= len(codes)
    return 2 * level_count <= len(codes) and not _is_function_of(codes, draw_ids)


def _is_balanced(codes: np.ndarray, draw_ids: np.ndarray) -> bool:
    """Return whether every draw has the same values in a column, equally often."""
    row_counts = np.bincount(draw_ids)
    if np.ptp(row_counts):
        return False
    sorted_codes = codes[np.lexsort((codes, draw_ids))].reshape(len(row_counts), -1)
    return bool((sorted_codes == sorted_codes[0]).all())


def _split_long_table(
    names: _Factor,
    values: np.ndarray,
    columns: dict[str, np.ndarray],
    chains: np.ndarray,
    draw_ids: np.ndarray | None,
) -> Iterator[_Element]:
    # Stan's diagnostics end in "__", and never label an element.
    factors = [_factorize(column) for name, column in columns.items() if not name.endswith("__")]
    for rows in _group_rows(names.codes):
        name = names.levels[names.codes[rows[0]]]
        if name is None:
            continue
        variable_ids = None if draw_ids is None else draw_ids[rows]
        indices = [
            factor
            for factor in factors
            if not np.ptp(factor.codes[rows]) or _is_index(factor.codes[rows], variable_ids)
        ]
        yield from _split_elements(name, values, rows, indices, chains, draw_ids)


def _split_wide_table(
    value_names: list[str],
    columns: dict[str, np.ndarray],
    chains: np.ndarray,
    draw_ids: np.ndarray | None,
) -> Iterator[_Element]:
    indices = _find_wide_indices(value_names, columns, draw_ids)
    if not indices and draw_ids is not None and _has_duplicates(draw_ids):
        draw_ids = None  # resampled or concatenated runs, whose order is that of the rows
    value_names = [name for name in value_names if name not in indices]
    rows, factors = np.arange(len(chains)), list(indices.values())
    if not indices:
        ids = _number_draws(rows, chains, draw_ids)
        yield from (_Element([name], columns[name], rows, ids) for name in value_names)
        return
    for name in value_names:
        for element in _split_elements(name, columns[name], rows, factors, chains, draw_ids):
            # This is also a long table whose two columns have unusual names.
            if len(value_names) == len(indices) == 1:
                element.names.append(element.names[-1][len(name) + 1 : -1])
            yield element


def _find_wide_indices(
    value_names: list[str], columns: dict[str, np.ndarray], draw_ids: np.ndarray | None
) -> dict[str, _Factor]:
    if len(value_names) > 1 if draw_ids is None else not _has_duplicates(draw_ids):
        return {}
    factors = {
        name: _factorize(column)
        for name, column in columns.items()
        if [name] != value_names and 2 * len(set(column.tolist())) <= len(column)
    }
    indices = {name: x for name, x in factors.items() if _is_index(x.codes, draw_ids)}
    if draw_ids is None:
        return indices
    # A discrete variable also has few values, but they differ between draws.
    if balanced := {name: x for name, x in indices.items() if _is_balanced(x.codes, draw_ids)}:
        return balanced
    row_ids = _combine_codes([draw_ids, *(x.codes for x in indices.values())], len(draw_ids))
    return {} if _has_duplicates(row_ids) else indices


def _number_draws(rows: np.ndarray, chains: np.ndarray, draw_ids: np.ndarray | None) -> np.ndarray:
    """Return `draw_ids[rows]`, or without them number `rows` in order within each chain."""
    if draw_ids is not None:
        return draw_ids[rows]
    ids = chains[rows] * len(chains)
    for group in _group_rows(chains[rows]):
        ids[group] += np.arange(len(group))
    return ids


def _split_elements(
    name: str,
    column: np.ndarray,
    rows: np.ndarray,
    indices: list[_Factor],
    chains: np.ndarray,
    draw_ids: np.ndarray | None,
) -> Iterator[_Element]:
    """Split one variable's `rows` by the index columns, whose labels make its subscripts."""
    groups = _group_rows(_combine_codes([index.codes[rows] for index in indices], len(rows)))
    ids = np.empty(len(rows), int)
    for group in groups:
        ids[group] = _number_draws(rows[group], chains, draw_ids)
    # A scalar beside an array is repeated for each index, which is then no part of its name.
    needed = list(range(len(indices)))
    for candidate in reversed(range(len(indices))):
        others = [indices[i].codes[rows] for i in needed if i != candidate]
        if _is_function_of(column[rows], _combine_codes([ids, *others], len(rows))):
            needed.remove(candidate)
    for group in groups:
        labels = [index.levels[index.codes[rows[group[0]]]] for index in indices]
        names = [_format_element(name, x) for x in ([labels[i] for i in needed], labels)]
        yield _Element(names, column, rows[group], ids[group])


def _format_element(name: str, labels: list[str | None]) -> str:
    subscript = ",".join(label for label in labels if label is not None)
    return f"{name}[{subscript}]" if subscript else name


def _build_variables(elements: list[_Element], chains: np.ndarray) -> Variables:
    """Put all elements on one [chain, draw] grid, so that a function of several can pair them."""
    if not elements:
        raise InputError("The table of draws has no numeric column of values.")
    distinct = list({id(element.draw_ids): element for element in elements}.values())
    ids, first = np.unique(np.concatenate([x.draw_ids for x in distinct]), return_index=True)
    draw_rows = np.concatenate([element.rows for element in distinct])[first]
    chain_lengths = np.unique(chains[draw_rows], return_counts=True)[1]
    chain_count = 1 if np.ptp(chain_lengths) else len(chain_lengths)

    def read_element(element: _Element) -> Variable:
        name = element.names[0]
        if _has_duplicates(element.draw_ids):
            raise InputError(
                f"The table has several rows for one draw of '{name}', and no index column that "
                "tells them apart. Drop the duplicates, or give each draw its own number."
            )
        rows = np.full(len(ids), -1)
        rows[np.searchsorted(ids, element.draw_ids)] = element.rows
        values = as_array(
            element.column[np.where(rows < 0, rows.max(), rows)], f"The draws of '{name}'"
        )
        values = np.where(rows < 0, np.nan, values) if (rows < 0).any() else values
        return Variable(np.reshape(values, (chain_count, -1)), rows=rows.reshape(chain_count, -1))

    names = list(dict.fromkeys(element.names[0] for element in elements))
    readers: dict[str, Callable[[], Variable]] = {}
    for position in range(max(len(element.names) for element in elements)):
        for element in (x for x in elements if position < len(x.names)):
            readers.setdefault(element.names[position], functools.partial(read_element, element))
    return Variables(names, _find_arrays(names, readers) | readers)


def _find_arrays(names: list[str], readers: dict) -> dict:
    """Return a reader for each array whose elements, such as "b[1,2]", fill a grid."""
    arrays: dict[str, dict[tuple[int, ...], str]] = collections.defaultdict(dict)
    for match in filter(None, map(_INTEGER_ELEMENT.fullmatch, names)):
        arrays[match[1]][tuple(map(int, match[2].split(",")))] = match[0]

    def read_array(elements: dict, labels: list[np.ndarray]) -> Variable:
        scalars = [readers[elements[subscript]]() for subscript in sorted(elements)]
        values = np.stack([scalar.values for scalar in scalars], -1)
        shape = values.shape[:2] + tuple(map(len, labels))
        rows = np.min([scalar.rows for scalar in scalars], 0)
        return Variable(values.reshape(shape), labels, rows=rows)

    array_readers = {}
    for name, elements in arrays.items():
        labels = [np.unique(axis) for axis in zip(*elements, strict=False)]
        if len(set(map(len, elements))) == 1 and math.prod(map(len, labels)) == len(elements):
            array_readers[name] = functools.partial(read_array, elements, labels)
    return array_readers
