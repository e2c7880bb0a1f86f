"""Rows as plain text, as HTML and as data frames."""

import html
import importlib
from collections.abc import Sequence
from typing import Any

from rbjax.errors import MissingExtraError


def import_extra(module: str, name: str) -> Any:
    """Import `module`, or raise an error that names the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module.partition('.')[0]}: install rbjax with the extra '{name}', as in "
            f"`pip install 'rbjax[{name}]'`."
        ) from error


def align_columns(cells: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for first, *rest in cells
    ]


def format_html(caption: str, cells: Sequence[Sequence[str]]) -> str:
    """Return an HTML table in which each row's first cell is its heading."""
    style = 'style="text-align: left"'
    rows = "".join(
        f"<tr><th {style}>{html.escape(first)}</th>"
        + "".join(f"<td {style}>{html.escape(cell)}</td>" for cell in rest)
        + "</tr>"
        for first, *rest in cells
    )
    # The classes keep a notebook from reading dollar signs as mathematics.
    opening = '<table class="tex2jax_ignore mathjax_ignore">'
    return f"{opening}<caption {style}>{html.escape(caption)}</caption>{rows}</table>"


def build_frame(rows: Sequence[Sequence[Any]], columns: Sequence[str]) -> Any:
    """Return a pandas data frame whose index is the first column."""
    return import_extra("pandas", "tables").DataFrame(rows, columns=columns).set_index(columns[0])
