"""The registry of the calls that `surface.py` times."""

from collections.abc import Callable
from typing import Any, NamedTuple

TRACED = "jit", "vmap", "grad"


class Setting(NamedTuple):
    """An interface, and the multiple of the usual size along each axis."""

    interface: str
    rows: int = 1
    parameters: int = 1
    cells: int = 1
    replicates: int = 1

    @property
    def is_traced(self):
        return self.interface in TRACED


class Trial(NamedTuple):
    """`run_rbjax` and each peer take x. Their first leaves are compared with the reference."""

    x: Any
    run_rbjax: Callable
    peers: dict[str, Callable] = {}
    compute_reference: Callable | None = None


class Entry(NamedTuple):
    build: Callable[[Setting], Trial]
    interfaces: list[str]
    axes: list[str]


ENTRIES: dict[str, Entry] = {}


def register_entry(name, interfaces="eager", axes=""):
    def register(build):
        ENTRIES[name] = Entry(build, interfaces.split(), axes.split())
        return build

    return register
