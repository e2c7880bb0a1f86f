"""The distribution of one future value: from a distribution, or from a site of a NumPyro model."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from rbjax.errors import Error, InputError
from rbjax.model import support as supports
from rbjax.model.model import ModelDefinition, ParameterCallback
from rbjax.model.numpyro_adapter.sites import list_wrapped_distributions
from rbjax.model.quantity import ELEMENT_PATTERN
from rbjax.numerics.backend import Array, get_float_dtype


class ScalarDistribution(NamedTuple):
    """The distribution of one number."""

    support: Any
    log_prob: Callable[[Array], Array]
    checks: dict[str, Array]


def select_element(fn: Any, label: str, index: tuple[int, ...] | None = None) -> ScalarDistribution:
    """Return the element `index` of a NumPyro distribution, or its only distinct element."""
    if not isinstance(fn, dist.Distribution):
        raise InputError(f"{label} must return a NumPyro distribution, not {type(fn).__name__}.")
    full_shape = fn.shape()
    fn = list_wrapped_distributions(fn)[-1]
    bounds, shape = supports.get_bounds(fn.support), fn.batch_shape
    if fn.event_shape or bounds is None or (index is None and math.prod(shape) != 1):
        raise InputError(
            f"The future value must be one number, but {label} has shape {full_shape}. Give the "
            "predictors of one new case, or name an element such as 'y[0]'."
        )
    if index is None:
        full_shape, index = shape, (0,) * len(shape)
    if len(index) != len(full_shape) or any(
        not -n <= i < n for i, n in zip(index, full_shape, strict=True)
    ):
        raise InputError(f"{list(index)} is no element of {label}, which has shape {full_shape}.")

    def get_element(array: Array | float) -> Array | float:
        return jnp.broadcast_to(array, full_shape)[index] if jnp.ndim(array) else array

    lower, upper = (None if bound is None else get_element(bound) for bound in bounds)

    def log_prob(value: Array) -> Array:
        is_inside = (lower is None or value >= lower) & (upper is None or value <= upper)
        return jnp.where(is_inside, get_element(fn.log_prob(value)), -np.inf).astype(
            get_float_dtype()
        )

    checks: dict[str, Array] = {
        f"The {name} of {label} is out of its range.": jnp.all(constraint(vars(fn)[name]))
        for name, constraint in fn.arg_constraints.items()
        if name in vars(fn) and not constraints.is_dependent(constraint)
    }
    return ScalarDistribution(
        _build_support(lower, upper, fn.support.is_discrete), log_prob, checks
    )


def _build_support(lower: supports.Bound, upper: supports.Bound, is_discrete: bool) -> Any:
    if is_discrete and upper is not None:
        return constraints.integer_interval(-np.inf if lower is None else lower, upper)
    if is_discrete:
        return constraints.integer_greater_than(-np.inf if lower is None else lower)
    if upper is None:
        return constraints.real if lower is None else constraints.greater_than(lower)
    return constraints.less_than(upper) if lower is None else constraints.interval(lower, upper)


def has_sites(definition: ModelDefinition) -> bool:
    return hasattr(definition, "sources")


def reads_lags(definition: ModelDefinition) -> bool:
    """Return whether the model's arguments hold data that a replica cannot replace."""
    return bool(getattr(definition, "reused", ()))


class _TargetReached(Exception):
    """Stops the model at the target site, since later sites may reject the new arguments."""


class _ReplayHandler(Messenger):
    """Substitutes `values` at known latent sites, and declares the others as parameters."""

    def __init__(
        self,
        values: Mapping[str, Array],
        data: Mapping[str, Array],
        get_parameter: ParameterCallback,
        target: str,
    ) -> None:
        super().__init__()
        self.values = values
        self.data = data
        self.get_parameter = get_parameter
        self.target = target
        self.conditionals: dict[str, Array] = {}
        self.site_names: list[str] = []

    def process_message(self, msg: Any) -> None:
        if msg["type"] != "sample":
            return
        name, fn = msg["name"], msg["fn"]
        self.site_names.append(name)
        shape = (*msg["kwargs"].get("sample_shape", ()), *fn.shape())
        if name == self.target:
            raise _TargetReached(fn)
        if name in self.values:
            if self.values[name].shape != shape:
                raise InputError(
                    f"With the new arguments '{name}' has shape {shape}, not "
                    f"{self.values[name].shape}. Give a latent of the new case a site of its own."
                )
            msg["value"] = self.values[name]
        elif name in self.data and jnp.shape(msg["value"]) == self.data[name].shape:
            msg["value"] = self.data[name]
        elif msg["value"] is None:
            msg["value"] = self.get_parameter(name, fn.support, shape, False)
            self.conditionals[name] = jnp.sum(fn.log_prob(msg["value"]), dtype=get_float_dtype())


class ModelCall(NamedTuple):
    """A NumPyro model with its arguments, some of them new."""

    definition: Any
    leaves: Mapping[str, Array]
    data: Mapping[str, Array]
    new_arguments: Mapping[str, Any]

    def _call_model(self) -> None:
        definition, signature = self.definition, inspect.signature(self.definition.fn)
        args, kwargs = definition.get_arguments(self.leaves, self.data)
        try:
            by_position = signature.bind_partial(*args).arguments
            pairs = zip(by_position, args, strict=False)
            named = [self.new_arguments.get(name, value) for name, value in pairs]
            args = [*named, *args[len(by_position) :]]
            kwargs |= {
                name: value for name, value in self.new_arguments.items() if name not in by_position
            }
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"The new arguments do not fit the model: {error}.") from None
        definition.fn(*args, **kwargs)

    def get_distribution(
        self, site: str, values: Mapping[str, Array], get_parameter: ParameterCallback
    ) -> tuple[ScalarDistribution, dict]:
        """Return the distribution of `site` or its element, and the log priors of new latents."""
        element = ELEMENT_PATTERN.fullmatch(site)
        name, index = site, None
        if element and site not in self.data:
            name, index = element[1], tuple(map(int, element[2].split(",")))
        if name in values:
            raise InputError(f"'{name}' is a parameter, not a future value. Use rb.infer for it.")
        sources = self.definition.sources
        replaced_sites = {
            sources[leaf] for leaf in sources if leaf.partition("[")[0] in self.new_arguments
        }
        data = {key: value for key, value in self.data.items() if key not in replaced_sites}
        handler = _ReplayHandler(values, data, get_parameter, name)
        try:
            with handler:
                self._call_model()
        except _TargetReached as reached:
            return select_element(reached.args[0], f"'{name}'", index), handler.conditionals
        except Error:
            raise
        except Exception as error:
            raise InputError(
                f"The model failed with the new arguments {sorted(self.new_arguments)}: {error!r}. "
                "If it takes a size from another argument, such as len(y), replace that one too."
            ) from error
        raise InputError(
            f"The model has no site '{name}'. Its sites are {sorted(handler.site_names)}."
        )

    def get_supports(self, values: Mapping[str, Array], remedy: str) -> dict[str, Any]:
        """Return the observed sites' supports. Their densities must be the whole likelihood."""
        with handlers.trace() as sites, handlers.substitute(data={**values, **self.data}):
            self._call_model()
        for name, site in sites.items():
            is_likelihood = site.get("is_observed") and self.definition.roles.get(name) != "prior"
            if is_likelihood and (name not in self.data or site["scale"] is not None):
                raise InputError(
                    f"The past data cannot be averaged over, as '{name}' is scaled, or is a factor "
                    f"or a residual. {remedy}"
                )
        names = (name for name in self.data if self.definition.roles.get(name) != "prior")
        return {name: sites[name]["fn"].support for name in names}
