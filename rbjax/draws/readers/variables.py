"""Named variables of a sampler, and selection of their elements by label or by index."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rbjax.errors import InputError

_INTEGER = re.compile(r"-?\d+")
_MAX_LISTED_NAMES = 20  # in an error message


class Variable(NamedTuple):
    """The draws of one scalar or array.

    Attributes:
        values: [chain, draw, *element].
        labels: The coordinates of each element axis. None, as a whole or for an axis, where the
            source has none.
        dims: The name of each element axis, if the source has names.
        rows: [chain, draw]: the table row of each draw, or -1 if it has none.
    """

    values: np.ndarray
    labels: Sequence[np.ndarray | None] | None = None
    dims: tuple = ()
    rows: np.ndarray | None = None

    def get_labels(self, axis: int) -> np.ndarray:
        """Return the coordinates of an element axis, which are its indices by default."""
        labels = None if self.labels is None else self.labels[axis]
        return np.arange(self.values.shape[2 + axis]) if labels is None else labels


class Variables(NamedTuple):
    """A function that reads each variable. `readers` also has the aliases of `names`."""

    names: list[Any]
    readers: dict[Any, Callable[[], Variable]]

    def find_name(self, name: str) -> Any:
        """Return the key of `readers` that equals `name` up to spaces after commas, or None."""
        if name in self.readers:
            return name
        name = name.replace(", ", ",")
        return next((key for key in self.readers if str(key).replace(", ", ",") == name), None)

    def split_element(self, name: str) -> tuple[str, str] | None:
        """Split "b[1, a]" into ("b", "1, a"), if "b" is a variable."""
        starts = [match.start() for match in re.finditer(r"\[", name) if name.endswith("]")]
        start = next((index for index in reversed(starts) if name[:index] in self.readers), None)
        return None if start is None else (name[:start], name[start + 1 : -1])


def format_names(names: Sequence[Any]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    listed = [str(name) for name in names[:_MAX_LISTED_NAMES]]
    return f"{listed} and {omitted_count:,} more" if omitted_count > 0 else str(listed)


def find_element(variable: Variable, name: str, subscript: str) -> tuple[str, tuple[int, ...]]:
    """Return the full label and the index of the element `name[subscript]`.

    An integer is an index only on an axis where it cannot be taken for another element's label.
    """
    axes = [variable.get_labels(axis) for axis in range(variable.values.ndim - 2)]
    indices = list(_match_subscript(subscript, axes))
    if len(indices) > 1:
        raise InputError(f"'{name}[{subscript}]' matches {len(indices)} elements of '{name}'.")
    if not indices:
        coordinates = " by ".join(format_names(labels.tolist()) for labels in axes)
        raise InputError(
            f"'{name}[{subscript}]' is out of range: '{name}' has shape {variable.values.shape[2:]}"
            + ("." if variable.labels is None or not axes else f" and the labels {coordinates}.")
        )
    if variable.labels is not None:
        subscript = ", ".join(f"{axes[axis][index]}" for axis, index in enumerate(indices[0]))
    return f"{name}[{subscript}]", indices[0]


def _match_subscript(subscript: str, axes: list[np.ndarray]) -> Iterator[tuple[int, ...]]:
    """Yield each way to read `subscript` as one label for each leading axis, commas and all."""
    if not axes:
        return
    ends = [match.start() for match in re.finditer(",", subscript)]
    for end in [*ends, len(subscript)]:
        for index in _find_label(subscript[:end], axes[0]):
            if end == len(subscript):
                yield (index,)
            else:
                yield from ((index, *x) for x in _match_subscript(subscript[end + 1 :], axes[1:]))


def _find_label(text: str, labels: np.ndarray) -> list[int]:
    text = text.strip()
    indices = [index for index, label in enumerate(labels) if text in _get_spellings(label)]
    if indices or not _INTEGER.fullmatch(text) or not -len(labels) <= int(text) < len(labels):
        return indices
    return [int(text) % len(labels)] if _is_range(labels) or not _has_numbers(labels) else []


def _get_spellings(label: Any) -> set[str]:
    """Return the label as `arviz.summary` prints it, and in its shorter exact forms."""
    spellings = {f"{label}".strip(), str(label)}
    if isinstance(label, np.datetime64):
        spellings |= {str(np.datetime_as_string(label, unit="auto"))}
        spellings |= {str(label).rstrip("0").rstrip(".")} if "." in str(label) else set()
        spellings |= {spelling.replace("T", " ") for spelling in spellings}
    elif isinstance(label, float | np.floating) and label % 1 == 0:
        spellings.add(str(int(label)))
    return spellings


def _is_range(labels: np.ndarray) -> bool:
    return labels.dtype.kind in "iu" and np.array_equal(labels, np.arange(len(labels)))


def _has_numbers(labels: np.ndarray) -> bool:
    return labels.dtype.kind in "iuf" or any(_INTEGER.fullmatch(f"{label}") for label in labels)


def align_variable(prior: Variable, posterior: Variable, name: str) -> np.ndarray:
    """Return the values of `prior` with the elements in the order of `posterior`.

    Axes match by name, and elements by label, where both variables have them, and otherwise by
    position. An element that `prior` lacks is NaN.
    """
    values, axis_count = prior.values, posterior.values.ndim - 2
    if values.ndim != posterior.values.ndim or (prior.labels is None and posterior.labels is None):
        return values
    order = list(range(axis_count))
    if prior.dims and set(prior.dims) == set(posterior.dims):
        order = [prior.dims.index(dim) for dim in posterior.dims]
        values = values.transpose(0, 1, *(2 + axis for axis in order))
    for axis, prior_axis in enumerate(order):
        labels = prior.get_labels(prior_axis), posterior.get_labels(axis)
        is_labelled = [
            variable.labels is not None and variable.labels[index] is not None
            for variable, index in ((prior, prior_axis), (posterior, axis))
        ]
        indices = _match_labels(*labels, all(is_labelled), name)
        values = np.take(values, indices, 2 + axis)
        if (indices < 0).any():
            is_present = (indices >= 0).reshape(-1, *[1] * (axis_count - axis - 1))
            values = np.where(is_present, values, np.nan)
    return values


def _match_labels(
    prior: np.ndarray, posterior: np.ndarray, is_labelled: bool, name: str
) -> np.ndarray:
    """Return the index in `prior` of each label of `posterior`, or -1."""
    is_same_size = len(prior) == len(posterior)
    if is_same_size and (not is_labelled or prior.tolist() == posterior.tolist()):
        return np.arange(len(prior))
    lookup = {text: index for index, label in enumerate(prior) for text in _get_spellings(label)}
    indices = np.array(
        [max(lookup.get(text, -1) for text in _get_spellings(label)) for label in posterior]
    )
    # ArviZ gives the labels 0, 1, ... to an axis that has none, and Stan gives 1, 2, ...
    if is_same_size and (indices < 0).any() and (_is_range(prior) or _is_range(posterior)):
        if (indices < 0).all():
            return np.arange(len(prior))
    elif is_labelled or (_is_range(prior) and _is_range(posterior)):
        return indices
    raise InputError(
        f"The elements of '{name}' have the labels {format_names(posterior.tolist())} in the "
        f"posterior, but {format_names(prior.tolist())} in the prior. Give both the same labels, "
        "or give the prior draws of the one element."
    )
