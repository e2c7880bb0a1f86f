"""One pass through a NumPyro model, site by site."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from rbjax.errors import InputError
from rbjax.model import support as supports
from rbjax.model.model import ModelDefinition, ModelOutputs, ParameterCallback
from rbjax.model.numpyro_adapter.control_flow import (
    Latent,
    check_no_subsampling,
    reshape_scanned_value,
    substitute_in_control_flow,
)
from rbjax.numerics.backend import Array, get_float_dtype, get_int_dtype


class _SubstituteSites(Messenger):
    """A handler that gives latent sites their values, and observed sites the caller's data."""

    def __init__(
        self,
        definition: ModelDefinition,
        data: Mapping[str, Array],
        get_parameter: ParameterCallback,
    ) -> None:
        super().__init__()
        self.definition, self.data, self.get_parameter = definition, data, get_parameter
        self.observed: dict[str, Array] = {}
        self.latent: dict[str, Array] = {}

    def process_message(self, msg: Any) -> None:
        name = msg.get("name")
        check_no_subsampling(msg)
        if msg["type"] == "control_flow":
            substitute_in_control_flow(msg, self._describe_latent, self._declare_latent)
        if msg["type"] != "sample" or is_factor(msg):
            return
        if msg["is_observed"]:
            self.observed[name] = msg["value"]
            msg["value"] = self.data.get(name, msg["value"])
        elif msg["value"] is None:
            msg["value"] = self._declare_latent(name, self._describe_latent(msg))
        elif name in self.latent:
            msg["value"] = reshape_scanned_value(msg, self.latent[name])

    def _describe_latent(self, msg: Any) -> Latent:
        name, fn = msg["name"], msg["fn"]
        if isinstance(list_wrapped_distributions(fn)[-1], dist.Delta):
            raise InputError(f"'{name}' has a Delta prior. Use numpyro.deterministic.")
        shape = (*msg["kwargs"].get("sample_shape", ()), *fn.shape())
        return Latent(fn.support, shape, name in self.definition.flat or _is_flat(fn))

    def _declare_latent(self, name: str, latent: Latent) -> Array:
        self.latent[name] = self.get_parameter(name, *latent)
        return self.latent[name]


def evaluate_sites(
    definition: ModelDefinition,
    fn: Callable[[], Any],
    data: Mapping[str, Array],
    get_parameter: ParameterCallback,
) -> ModelOutputs:
    handler = _SubstituteSites(definition, data, get_parameter)
    with handlers.trace() as sites, handler:
        fn()
    theta, conditionals, factors, observations = {}, {}, {}, {}
    checks: dict[str, Array] = {}
    log_likelihood = jnp.zeros((), get_float_dtype())
    for name, site in sites.items():
        if site["type"] == "deterministic" or name in handler.latent:
            theta[name] = site["value"]
        if site["type"] != "sample":
            continue
        term, terms = _compute_log_density(name, site, checks)
        if is_factor(site):
            checks[
                f"The factor '{name}' could belong to the prior or to the likelihood. Say which: "
                f"`model.with_factors(prior='{name}')` or `(likelihood='{name}')`."
            ] = jnp.asarray(name in definition.roles)
        if name in handler.latent and _is_normalized(site):
            conditionals[name] = term
        elif site["is_observed"] and definition.roles.get(name) != "prior":
            log_likelihood, observations[name] = log_likelihood + term, terms
        else:
            factors[name] = term
    observed_names = {name for name in sites if sites[name].get("is_observed")}
    if unknown_names := set(definition.roles) - observed_names:
        raise InputError(f"The model has no factor or observed site named {sorted(unknown_names)}.")
    if not observed_names:
        raise InputError("The model has no observed site. Pass its data to from_numpyro.")
    return ModelOutputs(
        theta, conditionals, factors, log_likelihood, checks, handler.observed, observations
    )


def _compute_log_density(name: str, site: Any, checks: dict[str, Array]) -> tuple[Array, Array]:
    """Return the site's log density and its terms, with the supports that NumPyro may skip."""
    fn, value = site["fn"], jnp.asarray(site["value"])
    if is_factor(site):
        terms = _apply_scale(fn.log_prob(value), site)
        return terms.sum(), terms
    value = value.astype(get_int_dtype()) if value.dtype == bool else value
    if not site["is_observed"]:
        fn = _remove_partial_mask(name, fn)
    elif not _is_broadcastable(fn.shape(), value.shape):
        raise InputError(
            f"The data for '{name}' have shape {value.shape}, but its distribution has shape "
            f"{fn.shape()}. Broadcasting would count observations more than once."
        )
    is_in_domain = jnp.asarray(True)
    for argument, is_valid in _check_arguments(list_wrapped_distributions(fn)[-1]):
        checks[f"The {argument} of '{name}' is out of its range."] = is_valid
        is_in_domain &= is_valid
    is_masked = _get_masked_elements(fn)
    for is_inside in _check_base_supports(list_wrapped_distributions(fn)[-1], value):
        is_in_domain &= (is_inside | is_masked).all()
    if site["is_observed"]:
        is_present = (~jnp.isnan(value) | is_masked).all()
        checks[f"The data for '{name}' hold NaN. Drop or mask the missing values."] = is_present
        if not constraints.is_dependent(fn.support):
            label = type(list_wrapped_distributions(fn)[-1]).__name__
            is_valid = jnp.all(_check_support(fn.support, value) | is_masked)
            checks[f"The data for '{name}' lie outside the support of {label}."] = is_valid
            is_in_domain &= is_valid
    terms = _apply_scale(fn.log_prob(value), site)
    return jnp.where(is_in_domain, terms.sum(), -jnp.inf), terms


def _check_support(support: Any, value: Array) -> Array:
    base = supports.get_base_constraint(support)
    return jnp.expand_dims(base(value), range(-base.event_dim, 0))


def _check_base_supports(fn: Any, value: Array) -> Iterator[Array]:
    """Check each base, since a transformed distribution's support is its last codomain."""
    if type(fn).support is dist.TransformedDistribution.support:
        bounds = supports.get_bounds(fn.base_dist.support)
        for transform in reversed(fn.transforms):
            value = transform.inv(value)
        if bounds is not None and any(bound is not None for bound in bounds):
            yield _check_support(fn.base_dist.support, value)
        yield from _check_base_supports(list_wrapped_distributions(fn.base_dist)[-1], value)


def _is_broadcastable(distribution: tuple[int, ...], data: tuple[int, ...]) -> bool:
    extra = len(distribution) - len(data)
    padded = (1,) * extra + data
    return all(n in (1, m) for n, m in zip(distribution[::-1], padded[::-1], strict=False))


def _apply_scale(terms: Array, site: Any) -> Array:
    return jnp.asarray(terms if site["scale"] is None else terms * site["scale"], get_float_dtype())


def _check_arguments(fn: Any) -> Iterator[tuple[str, Array]]:
    """Check the bounds of scalar arguments, closed so that underflow to a bound is valid."""
    for argument, constraint in fn.arg_constraints.items():
        value = vars(fn).get(argument)
        if value is None or constraints.is_dependent(constraint):
            continue
        lower, upper = supports.get_bounds(constraint) or (None, None)
        if lower is not None:
            is_inside = value >= lower if upper is None else (value >= lower) & (value <= upper)
            yield argument, jnp.all(is_inside)


def list_wrapped_distributions(fn: Any) -> list[Any]:
    """Return `fn` and the distributions that it expands, masks or regroups, outermost first."""
    wrappers = dist.ExpandedDistribution | dist.Independent | dist.MaskedDistribution
    return [fn, *list_wrapped_distributions(fn.base_dist)] if isinstance(fn, wrappers) else [fn]


def list_masks(fn: Any) -> list[tuple[Array, int]]:
    layers = list_wrapped_distributions(fn)
    masked = [layer for layer in layers if isinstance(layer, dist.MaskedDistribution)]
    return [(layer._mask, layer.event_dim) for layer in masked]


def _get_masked_elements(fn: Any) -> Array:
    is_masked = jnp.asarray(False)
    for mask, event_dim in list_masks(fn):
        is_masked |= jnp.expand_dims(~jnp.asarray(mask, bool), range(-event_dim, 0))
    return is_masked


def _remove_partial_mask(name: str, fn: Any) -> Any:
    if all(isinstance(mask, bool) for mask, _ in list_masks(fn)):
        return fn
    if name.endswith("_unobserved"):
        # obs_mask never reads the elements that it masks, so they may keep a proper density.
        return list_wrapped_distributions(fn)[-1]
    raise InputError(f"The prior of '{name}' is masked in part, which leaves it partly flat.")


def _is_constant(fn: Any) -> bool:
    masked = any(mask is False for mask, _ in list_masks(fn))
    return masked or isinstance(list_wrapped_distributions(fn)[-1], dist.ImproperUniform)


def _is_normalized(site: Any) -> bool:
    """Return a constant density between bounds integrates to their distance, which can vary."""
    return site["scale"] is None and (_is_flat(site["fn"]) or not _is_constant(site["fn"]))


def _is_flat(fn: Any) -> bool:
    bounds = supports.get_bounds(fn.support)
    bounded = bounds is not None and all(bound is not None for bound in bounds)
    return _is_constant(fn) and not bounded


def is_factor(site: Any) -> bool:
    return isinstance(list_wrapped_distributions(site["fn"])[-1], dist.Unit)
