"""Results as text."""

import math
from typing import Any

import numpy as np

# A log ratio below this is rounding, in float32 too.
MIN_LOG_RATIO = 1e-5


def format_number(value: Any, step: float = 0.0) -> str:
    """Format to the decimal place of `step` if it is positive, else to four significant digits."""
    if np.ndim(value):
        return "(" + ", ".join(format_number(component, step) for component in value) + ")"
    if isinstance(value, bool | np.bool_ | int | np.integer):
        return str(value)
    value, digit_count = float(value), 4
    if step > 0 and math.isfinite(value / step):
        value = round(value, -math.floor(math.log10(step))) + 0.0
        digit_count = 15
    elif abs(value) < 1e15:
        digit_count = max(digit_count, len(str(int(abs(value)))))
    return f"{value:.{digit_count}g}"


def format_ratio(log_ratio: float, error: float = 0.0) -> str:
    """Format exp(`log_ratio`), even where that would overflow or underflow."""
    if not math.isfinite(log_ratio) or abs(log_ratio) < 600:
        digit_count = _get_digit_count(error)
        if max(error, MIN_LOG_RATIO) < abs(log_ratio) < 1:
            # A ratio that is known to differ from 1 must not print as 1.
            digit_count = max(digit_count, math.ceil(-math.log10(abs(log_ratio))) + 1)
        return f"{float(f'{math.exp(log_ratio):.{digit_count}g}'):g}"
    power = log_ratio / math.log(10)
    return f"{10 ** (power % 1):.2g}e{math.floor(power):+d}"


def format_significant(value: float, error: float) -> str:
    return f"{value:.{_get_digit_count(error)}g}"


def _get_digit_count(error: float) -> int:
    """Return the number of significant digits that the relative `error` justifies."""
    return 3 if error <= 0.02 else 2


def _get_resolution(intervals: np.ndarray, error: float) -> float:
    """Return how far `error`, of the log ratio, can move an endpoint of `intervals`."""
    width = np.diff(intervals[np.isfinite(intervals).all(1)], axis=1).sum()
    return float(width * np.clip(error / 2, 5e-3, 0.1))


def format_region(
    intervals: np.ndarray, posterior: Any, prior: Any, is_discrete: bool, error: float = 0.0
) -> str:
    parts, step = [], 0.0 if is_discrete else _get_resolution(intervals, error)
    for endpoints in intervals[~np.isnan(intervals[:, 0])]:
        # An end near zero on a positive scale keeps its leading digits.
        lower, upper = (format_number(end, min(step, abs(end) / 10)) for end in endpoints)
        if is_discrete:
            parts.append(lower if lower == upper else f"{lower} to {upper}")
        else:
            opening, closing = "[("[int(np.isinf(endpoints[0]))], "])"[int(np.isinf(endpoints[1]))]
            parts.append(f"{opening}{lower}, {upper}{closing}")
    formatted = "{" + ", ".join(parts) + "}" if is_discrete else " ∪ ".join(parts) or "empty"
    return f"{formatted}  {format_contents(posterior, prior, error)}"


def format_contents(posterior: Any, prior: Any, error: float = 0.0) -> str:
    digit_count = _get_digit_count(error)
    return f"(posterior {posterior:.{digit_count}f}, prior {prior:.{digit_count}g})"


def format_hypothesis(name: str, value: Any, between: Any, among: Any) -> str:
    if value is not None:
        return f"{name} = {value}"
    return f"{name} in {np.asarray(between if among is None else among).tolist()}"


def format_belief_lines(
    peak: Any, mode: Any, regions: dict[str, Any], method: Any, error: float
) -> dict[str, str]:
    """Return the lines of a belief's summary, by label."""
    last_region = list(regions.values())[-1]
    is_continuous = not np.ndim(mode) and last_region.values is None
    step = _get_resolution(np.asarray(last_region.intervals), error) if is_continuous else 0.0
    flags = {"tied": peak.tied, "on a boundary": peak.on_boundary, "at infinity": peak.at_infinity}
    notes = [f"ratio {format_ratio(float(peak.log_ratio), error)}", *(n for n in flags if flags[n])]
    lrse, mode = (
        format_number(x, step and min(step, max(abs(x) / 10, step / 1e4)))
        for x in (peak.value, mode)
    )
    return {
        "LRSE": f"{lrse}  ({', '.join(notes)})",
        "MAP": mode,
        **{label: region.described(error) for label, region in regions.items()},
        "method": f"{method}; error in log ratio under {_round_up(error):g}",
    }


def _round_up(error: float) -> float:
    unit = 10.0 ** math.floor(math.log10(error)) if 0 < error < math.inf else 0.0
    return math.ceil(error / unit - 1e-9) * unit if unit else error
