"""Priors from an interval that is held with near certainty."""

from collections.abc import Callable

import numpy as np
import numpyro.distributions as dist
from scipy import special

from rbjax.errors import InputError
from rbjax.model.inputs import as_scalar, check_input
from rbjax.numerics.backend import use_precision


def normal(lower: float, upper: float, mass: float = 0.99) -> dist.Normal:
    """Return the normal prior, centred on an interval, that gives it the probability `mass`."""
    lower, upper, mass = _validate_interval(lower, upper, mass, -np.inf, np.inf)
    return dist.Normal(
        (lower + upper) / 2, (upper - lower) / 2 / float(special.ndtri(0.5 + mass / 2))
    )


def beta(lower: float, upper: float, mass: float = 0.99, *, mode: float | None = None) -> dist.Beta:
    """Return the Beta prior that gives an interval `mass`. By default its mode is midway."""
    lower, upper, mass = _validate_interval(lower, upper, mass, 0, 1)
    mode_value = _validate_mode(mode, lower, upper)

    def get_shapes(count: float) -> tuple[float, float]:
        return 1 + count * mode_value, 1 + count * (1 - mode_value)

    count = _solve_concentration(
        lambda n: np.diff(special.betainc(*get_shapes(n), [lower, upper]))[0], mass
    )
    return dist.Beta(*get_shapes(count))


def gamma(
    lower: float, upper: float, mass: float = 0.99, *, mode: float | None = None
) -> dist.Gamma:
    """Return the Gamma prior that gives an interval `mass`. By default its mode is midway."""
    lower, upper, mass = _validate_interval(lower, upper, mass, 0, np.inf)
    mode_value, ends = _validate_mode(mode, lower, upper) / upper, np.array([lower / upper, 1])
    rate = _solve_concentration(
        lambda r: np.diff(special.gammainc(1 + r * mode_value, r * ends))[0], mass
    )
    return dist.Gamma(1 + rate * mode_value, rate / upper)


def _validate_interval(
    lower: float, upper: float, mass: float, min_value: float, max_value: float
) -> list[float]:
    with use_precision():
        given = {"lower": lower, "upper": upper, "mass": mass}
        lower, upper, mass = (float(as_scalar(x, name)) for name, x in given.items())
    check_input(
        min_value <= lower < upper <= max_value and upper - lower < np.inf,
        f"The interval must be finite, in order and within [{min_value:g}, {max_value:g}], not "
        f"[{lower:g}, {upper:g}].",
    )
    check_input(0 < mass < 1, f"mass must lie strictly between 0 and 1, not {mass:g}.")
    return [lower, upper, mass]


def _validate_mode(mode: float | None, lower: float, upper: float) -> float:
    mode_value = (lower + upper) / 2 if mode is None else float(as_scalar(mode, "mode"))
    check_input(
        lower <= mode_value <= upper, f"The mode must lie in the interval, not at {mode_value:g}."
    )
    return mode_value


def _solve_concentration(probability: Callable[[float], float], mass: float) -> float:
    """Return the concentration at which `probability` equals `mass`."""
    from scipy.optimize import brentq  # slow to import

    grid = np.arange(-30.0, 40.0)
    is_sufficient = np.array([probability(np.exp(x)) >= mass for x in grid])
    if is_sufficient[0] or not is_sufficient.any():
        cause = (
            "even a flat prior gives it more" if is_sufficient[0] else "its mode is too near an end"
        )
        raise InputError(f"No such prior gives the interval a probability of {mass:g}: {cause}.")
    last = grid[is_sufficient.argmax()]
    return float(np.exp(brentq(lambda x: probability(np.exp(x)) - mass, last - 1, last)))
