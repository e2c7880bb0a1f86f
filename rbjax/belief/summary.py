"""Several beliefs as one table."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rbjax.belief.belief import Belief
from rbjax.errors import AccuracyError, InputError
from rbjax.report.tables import build_frame

_COLUMNS = "quantity", "lrse", "map", "lower", "upper", "intervals", "plausible_content", "error"
# Column name: attribute of `Assessment`.
_ASSESSMENT_COLUMNS = {
    "log_ratio": "log_ratio",
    "ratio": "ratio",
    "strength": "strength",
    "bayes_factor": "bayes_factor",
    "prior_probability": "prior_probability",
    "posterior_probability": "posterior_probability",
    "log_ratio_error": "error",
}


def summary(beliefs: Belief | Mapping[str, Belief], at: Any = None, gamma: float = 0.95) -> Any:
    """A pandas data frame with a row for each scalar quantity.

    `lower` and `upper` are the outer ends of the credible region, and `intervals` is its number of
    intervals. `plausible_content` is the posterior probability of the plausible region. A value
    that draws cannot settle is NaN.

    Args:
        beliefs: One belief, or a dict of them such as `infer` gives for a list of names.
        at: A value to assess in every row, or a dict of them by name. It adds the columns `at`,
            `log_ratio`, `ratio`, `strength`, `bayes_factor`, `prior_probability`,
            `posterior_probability` and `log_ratio_error`.
        gamma: The content of the credible region.
    """
    beliefs = {beliefs.name: beliefs} if isinstance(beliefs, Belief) else beliefs
    if not isinstance(beliefs, Mapping) or not all(isinstance(b, Belief) for b in beliefs.values()):
        raise InputError("summary takes a belief, or a dict of beliefs.")
    values = at if isinstance(at, Mapping) else dict.fromkeys(beliefs, at)
    if unknown_names := [name for name in values if name not in beliefs]:
        raise InputError(f"at names {unknown_names}, but the quantities are {list(beliefs)}.")
    rows = [_summarize_belief(name, belief, gamma) for name, belief in beliefs.items()]
    if at is None:
        return build_frame(rows, _COLUMNS)
    rows = [row + _summarize_assessment(beliefs[row[0]], values.get(row[0])) for row in rows]
    return build_frame(rows, (*_COLUMNS, "at", *_ASSESSMENT_COLUMNS))


def _summarize_belief(name: str, belief: Belief, gamma: float) -> tuple:
    region = belief.credible_region(gamma)
    if not hasattr(region, "intervals") or np.ndim(belief.error):
        raise InputError(f"'{name}' is not a scalar. Give each of its elements a row.")
    try:
        lrse = belief.lrse
    except AccuracyError:
        lrse = np.nan
    intervals = np.asarray(region.intervals)
    intervals = intervals[~np.isnan(intervals[:, 0])]
    endpoints = np.array([intervals[0, 0], intervals[-1, 1]])
    if hasattr(belief, "settles"):
        endpoints = np.where(belief.settles(endpoints), endpoints, np.nan)
    estimates = map(float, (lrse, belief.map, *endpoints))
    content = belief.plausible_region().posterior_content
    return name, *estimates, len(intervals), float(content), float(belief.error)


def _summarize_assessment(belief: Belief, value: Any) -> tuple:
    if value is None:
        return (np.nan,) * (1 + len(_ASSESSMENT_COLUMNS))
    assessment = belief.assess(value)
    return float(value), *(float(getattr(assessment, x)) for x in _ASSESSMENT_COLUMNS.values())
