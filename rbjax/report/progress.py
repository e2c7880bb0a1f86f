"""The count of work done: a limit on it, and a progress bar for long computations."""

import contextlib
import contextvars
import math
import sys
from collections.abc import Iterator
from typing import Any

from rbjax.numerics.backend import is_tracing

_STATE: contextvars.ContextVar[Any] = contextvars.ContextVar("bar", default=None)
_REMAINING: contextvars.ContextVar[float] = contextvars.ContextVar("work", default=math.inf)
_FORMAT = "{desc}: {percentage:3.0f}% of the budget |{bar}| {elapsed}"
_MIN_WORK_FRACTION = 1e-5  # of the budget
_DELAY_SECONDS = 5


@contextlib.contextmanager
def show_progress(label: str, budget: float) -> Iterator[None]:
    """Show how much of a budget is spent, in a terminal or a notebook, after a few seconds."""
    token = _STATE.set([label, budget, None])
    try:
        yield
    finally:
        bar = _STATE.get()[2]
        _STATE.reset(token)
        if bar is not None:
            bar.close()


class WorkLimitError(Exception):
    """The limit of `limit_work` would be exceeded. Its caller handles this."""


@contextlib.contextmanager
def limit_work(max_work: float) -> Iterator[None]:
    """Limit the work in this context. It also counts toward an enclosing limit."""
    outer = _REMAINING.get()
    _REMAINING.set(limit := min(max_work, outer))
    try:
        yield
    finally:
        _REMAINING.set(outer if outer == math.inf else outer - limit + _REMAINING.get())


def advance_progress(work: float) -> None:
    """Count `work` operations that are about to be done."""
    if (remaining := _REMAINING.get()) < math.inf:
        if work > remaining:
            raise WorkLimitError
        _REMAINING.set(remaining - work)
    state = _STATE.get()
    # Most calls never do enough work at once to need a bar.
    if state is None or work < _MIN_WORK_FRACTION * state[1] or is_tracing():
        return
    label, budget, bar = state
    if bar is None:
        from tqdm import tqdm

        is_disabled = False if "ipykernel" in sys.modules else None
        bar = state[2] = tqdm(
            desc=label,
            total=budget,
            delay=_DELAY_SECONDS,
            leave=False,
            disable=is_disabled,
            bar_format=_FORMAT,
        )
    bar.update(min(work, budget - bar.n))
