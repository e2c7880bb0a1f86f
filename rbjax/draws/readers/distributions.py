"""A scalar NumPyro or SciPy distribution as a log density and a support."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from rbjax.errors import InputError
from rbjax.model import support as supports
from rbjax.model.inputs import check_input
from rbjax.model.support import Range
from rbjax.numerics.backend import Array

_PADDING_MULTIPLE = 512  # JAX compiles each operation again for each new length


class Distribution(NamedTuple):
    log_density: Callable[[Array], Array]
    support: Range
    is_discrete: bool


def read_distribution(prior: Any) -> Distribution | None:
    """Return None for anything but a NumPyro or SciPy distribution."""
    if isinstance(prior, Mapping) or hasattr(prior, "__array__") or hasattr(prior, "data_vars"):
        return None
    if isinstance(prior, type) or hasattr(prior, "freeze"):
        raise InputError("The prior needs its parameters, as in `stats.norm(0, 1)`.")
    if hasattr(prior, "log_prob") and hasattr(prior, "batch_shape"):
        return _read_numpyro_distribution(prior)
    if not callable(getattr(prior, "support", None)):
        if hasattr(prior, "logpdf"):
            raise InputError("The prior must be the distribution of one number.")
        return None
    lower, upper = (np.asarray(bound, float) for bound in prior.support())
    check_input(lower.size == upper.size == 1, "The prior must be the distribution of one number.")
    check_input(lower <= upper, "The prior's parameters are out of their range.")
    # A frozen distribution has both pmf and pdf. So has a continuous random variable, with pmf 0.
    if hasattr(prior, "dist"):
        is_discrete = hasattr(prior.dist, "pmf")
    else:
        is_discrete = hasattr(prior, "pmf") and bool(prior.pmf(prior.median()) > 0)
    support = Range(lower.ravel()[0], upper.ravel()[0])
    return Distribution(prior.logpmf if is_discrete else prior.logpdf, support, is_discrete)


def _read_numpyro_distribution(prior: Any) -> Distribution:
    bounds = supports.get_bounds(prior.support)
    if bounds is None or prior.event_shape or np.prod(prior.batch_shape) != 1:
        raise InputError(
            f"The prior must be the distribution of one number, but it has shape {prior.shape()}."
        )
    is_discrete = prior.support.is_discrete

    def compute_log_density(values: Array) -> np.ndarray:
        padded = np.resize(values, -(-len(values) // _PADDING_MULTIPLE) * _PADDING_MULTIPLE)
        log_density = prior.log_prob(jnp.asarray(padded.astype(int) if is_discrete else padded))
        return np.asarray(log_density, float).ravel()[: len(values)]

    lower, upper = (
        np.asarray(default if bound is None else bound, float).ravel()[0]
        for bound, default in zip(bounds, (-np.inf, np.inf), strict=True)
    )
    return Distribution(compute_log_density, Range(lower, upper), is_discrete)
