"""From the draws of any sampler to a belief."""

from typing import Any

import numpy as np

from rbjax.draws.belief import DrawsBelief
from rbjax.draws.continuous import build_fitted_belief
from rbjax.draws.diagnostics import build_ecdf, dequantize, find_rounding_step, infer_support
from rbjax.draws.discrete import MAX_VALUE_COUNT, build_counted_belief
from rbjax.draws.empirical import WeightedEcdf
from rbjax.draws.readers.distributions import Distribution, read_distribution
from rbjax.draws.readers.samples import Draws, has_groups, read_draws
from rbjax.errors import AccuracyError, InputError
from rbjax.model.inputs import as_array, check_input
from rbjax.model.quantity import Psi
from rbjax.model.support import Range
from rbjax.numerics.backend import ArrayInput, is_tracing, use_precision

_MIN_SAMPLE_SIZE = 25  # effective draws from which a curve can be fitted
_MAX_LEVEL_COUNT = 32  # distinct values of a discrete ψ that are not integers
_MIN_ROUNDED_LEVEL_COUNT = 8  # distinct values of a rounded continuous ψ
_BOUND_TOLERANCE = 2e-7  # relative; float32 can round a draw across a bound


def from_draws(
    posterior: Any,
    prior: Any = None,
    psi: Psi = None,
    *,
    weights: ArrayInput | None = None,
    log_weights: ArrayInput | None = None,
    prior_weights: ArrayInput | None = None,
    bounds: Any = None,
    discrete: bool | None = None,
) -> DrawsBelief:
    """Estimate the belief about ψ from its prior and posterior draws.

    Args:
        posterior: Draws in the order that they were made: a list, an array of shape [draw] or
            [chain, draw], a pandas series, a wide or long data frame, a dict of arrays, a NumPyro
            `MCMC`, or ArviZ data.
        prior: Draws in any of those forms, or the NumPyro or SciPy distribution of ψ. By default
            the prior group of the ArviZ data.
        psi: Where there are several variables: a name, an element such as "beta[0]", or a JAX
            function of one draw. An element of ArviZ data goes by its coordinate labels.
        weights: A weight for each posterior draw, in any scale.
        log_weights: Their logs, in place of `weights`.
        prior_weights: A weight for each prior draw.
        bounds: (lower, upper), the support of ψ, with None for no bound. By default it is read
            from the prior.
        discrete: Whether ψ takes separate values. By default that is read from the prior.

    Raises:
        InputError: `posterior`, `prior` or another argument is invalid.
        AccuracyError: The draws are too few, or too dependent, for any estimate.
    """
    if is_tracing():
        raise InputError("from_draws cannot be traced. Call it outside jit and vmap.")
    with use_precision(True):
        if prior is None and not has_groups(posterior):
            raise InputError("from_draws needs the prior too, as draws or as a distribution.")
        posterior_draws = read_draws(posterior, psi, weights, log_weights)
        given_support = None if bounds is None else _parse_bounds(bounds)
        distribution = read_distribution(prior)
        if distribution is None:
            source = posterior if prior is None else prior
            prior_draws = read_draws(source, psi, prior_weights, posterior=posterior_draws)
            return _build_with_prior_draws(posterior_draws, prior_draws, given_support, discrete)
        if prior_weights is not None or given_support is not None:
            raise InputError("prior_weights and bounds are for a prior that is given as draws.")
        if discrete not in (None, distribution.is_discrete):
            raise InputError(f"discrete={discrete} does not suit the prior's distribution.")
        return _build_with_prior_distribution(posterior_draws, distribution)


def _parse_bounds(bounds: Any) -> Range:
    if np.shape(bounds) != (2,):
        raise InputError("bounds must be (lower, upper), with None for no bound.")
    limits = [
        default if bound is None else bound
        for bound, default in zip(bounds, (-np.inf, np.inf), strict=True)
    ]
    lower, upper = as_array(limits, "bounds").astype(float)
    check_input(lower < upper, "bounds must be (lower, upper), in that order.")
    return Range(lower, upper)


def _build_with_prior_distribution(draws: Draws, distribution: Distribution) -> DrawsBelief:
    ecdf = _clip_to_support(
        build_ecdf(draws, distribution.is_discrete), distribution.support, "posterior", draws.name
    )
    method = _describe_sample(draws, ecdf, "posterior")
    if distribution.is_discrete:
        return build_counted_belief(
            ecdf, distribution, None, _infer_dtype(draws), draws.name, method
        )
    ecdf = _prepare_continuous(ecdf, distribution.support, "posterior", draws.name)
    return build_fitted_belief(ecdf, distribution, distribution.support, draws.name, method)


def _build_with_prior_draws(
    posterior_draws: Draws, prior_draws: Draws, given_support: Range | None, discrete: bool | None
) -> DrawsBelief:
    name = posterior_draws.name
    discrete = _infer_discreteness(posterior_draws, prior_draws) if discrete is None else discrete
    ecdfs = {
        "posterior": build_ecdf(posterior_draws, discrete),
        "prior": build_ecdf(prior_draws, discrete),
    }
    if given_support is not None:
        ecdfs = {
            role: _clip_to_support(ecdf, given_support, role, name) for role, ecdf in ecdfs.items()
        }
    posterior, prior = ecdfs.values()
    method = _describe_sample(posterior_draws, posterior, "posterior")
    method += ", " + _describe_sample(prior_draws, prior, "prior")
    if discrete:
        dtype = _infer_dtype(posterior_draws, prior_draws)
        return build_counted_belief(posterior, prior, given_support, dtype, name, method)
    support = given_support or infer_support(prior, posterior)
    posterior, prior = (
        _prepare_continuous(ecdf, support, role, name) for role, ecdf in ecdfs.items()
    )
    return build_fitted_belief(posterior, prior, support, name, method)


def _infer_discreteness(posterior_draws: Draws, prior_draws: Draws) -> bool:
    """Decide by the values and not their dtype, since files often hold integers as floats."""
    values = np.concatenate([posterior_draws.values.ravel(), prior_draws.values.ravel()])
    is_integer = (values == np.round(values)).all()
    if not is_integer and len(np.unique(prior_draws.values.ravel()[:200])) > _MAX_LEVEL_COUNT:
        return False
    if is_integer:
        return (
            np.ptp(values) <= MAX_VALUE_COUNT
            or len(np.unique(posterior_draws.values)) <= posterior_draws.values.size / 20
        )
    return len(np.unique(values)) <= min(_MAX_LEVEL_COUNT, len(values) / 10)


def _infer_dtype(*samples: Draws) -> Any:
    if all(sample.dtype == bool for sample in samples):
        return np.bool_
    return np.int64 if all((sample.values % 1 == 0).all() for sample in samples) else np.float64


def _clip_to_support(ecdf: WeightedEcdf, support: Range, role: str, name: str) -> WeightedEcdf:
    extremes = ecdf.values[[0, -1]]
    clipped = np.clip(extremes, support.lower, support.upper)
    is_outside = abs(extremes - clipped) > _BOUND_TOLERANCE * abs(clipped)
    if is_outside.any():
        raise InputError(
            f"A {role} draw of {name}, {extremes[is_outside.argmax()]:g}, is outside the support "
            f"[{support.lower:g}, {support.upper:g}]."
        )
    return WeightedEcdf(
        np.clip(ecdf.values, *clipped), ecdf.cumulative_weights, ecdf.cumulative_variances
    )


def _prepare_continuous(ecdf: WeightedEcdf, support: Range, role: str, name: str) -> WeightedEcdf:
    values = ecdf.values
    atom_count, step = max(len(values) // 20, 10), find_rounding_step(values)
    atoms = values[atom_count:][values[atom_count:] == values[:-atom_count]]
    if len(atoms) and (not step or len(np.unique(values)) < _MIN_ROUNDED_LEVEL_COUNT):
        raise InputError(
            f"{(values == atoms[0]).mean():.0%} of the {role} draws of {name} equal {atoms[0]:g}, "
            "so it has no density. If the sampler was not stuck, ask whether it equals that value "
            "(true or false draws), or give discrete=True."
        )
    if ecdf.effective_sample_size < _MIN_SAMPLE_SIZE:
        raise AccuracyError(
            f"The {role} draws of {name} have an effective sample size of only "
            f"{ecdf.effective_sample_size:.0f}, and a ratio needs {_MIN_SAMPLE_SIZE}. Draw more, "
            "and check that the chains agree and that no few weights dominate."
        )
    return dequantize(ecdf, step, support) if step else ecdf


def _describe_sample(draws: Draws, ecdf: WeightedEcdf, role: str) -> str:
    return f"{draws.values.size:,} {role} draws ({ecdf.effective_sample_size:,.0f} effective)"
