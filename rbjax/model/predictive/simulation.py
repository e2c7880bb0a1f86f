"""Prior predictive draws from a model, and the structural checks that they follow its density."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.primitives import Messenger

from rbjax.compiler.staging import trace_program
from rbjax.errors import Error, InputError
from rbjax.model import support as supports
from rbjax.model.inputs import as_array, as_arrays
from rbjax.model.model import DensityDefinition, Model, ModelOutputs, check_model
from rbjax.model.numpyro_adapter.definition import NumPyroDefinition
from rbjax.model.numpyro_adapter.sites import is_factor, list_masks, list_wrapped_distributions
from rbjax.model.predictive.samplers import sample_distribution
from rbjax.model.quantity import ELEMENT_PATTERN
from rbjax.numerics.backend import Array, get_float_dtype, get_int_dtype

Values = dict[str, Array]  # of the parameters, by name

_SAMPLER_REMEDY = "or write an rb.Model with its own `sample_prior` and `simulate`"
CENSORING_REMEDY = (
    "Censored observations cannot be drawn, because the model does not say how censoring arises. "
    "Write an rb.Model whose `simulate` draws the values together with their censoring flags."
)
# A coordinate is saturated unless one this much farther from 0 survives a round trip to its value.
_SATURATION_MARGIN = 2.0
_SATURATION_TOLERANCE = 0.1


class FixedValue(NamedTuple):
    """A value that a parameter takes instead of a draw."""

    name: str
    value: Array
    elements: tuple = ()  # the index of the elements that take it


def parse_fixed_values(fixed: Mapping[str, Any] | None) -> list[FixedValue]:
    """Parse values given by name, or by element as in "beta[0]"."""
    fixed_values = []
    for name, value in (fixed or {}).items():
        element = ELEMENT_PATTERN.fullmatch(str(name))
        index = tuple(map(int, element[2].split(","))) if element else ()
        fixed_values.append(
            FixedValue(element[1] if element else name, as_array(value, f"'{name}'"), index)
        )
    return fixed_values


def simulate_replicate(
    model: Model, key: Array, fixed_values: Sequence[FixedValue]
) -> tuple[Values, Any]:
    """Draw the parameters, and the data given them."""
    definition = model.definition
    if isinstance(definition, DensityDefinition):
        return _simulate_from_samplers(definition, _get_leaves(model), key, fixed_values)
    assert isinstance(definition, NumPyroDefinition)
    return _simulate_from_sites(
        definition, _get_leaves(model), key, fixed_values, _build_placeholders(definition)
    )


def validate_simulator(
    model: Model, get_fixed_values: Callable[[Array], Sequence[FixedValue]]
) -> None:
    """Raise if the structure of the model shows that its draws would not follow its densities."""
    check_model(model)
    definition, key = model.definition, jax.random.key(0)
    try:
        if not isinstance(definition, NumPyroDefinition):
            jax.eval_shape(lambda key: simulate_replicate(model, key, get_fixed_values(key)), key)
            return
        placeholders = _build_placeholders(definition)
        code, _, _ = trace_program(
            lambda k, b: _simulate_from_sites(
                definition, _get_leaves(model), k, get_fixed_values(k), b
            ),
            key,
            placeholders,
        )
    except Error:
        raise
    except Exception as error:
        raise InputError(f"The model failed in simulation: {error!r}") from error
    indexed = enumerate(sorted(placeholders), -len(placeholders))
    reused = [site for i, site in indexed if any(code.find_dependent_outputs([i]))]
    if reused := sorted({*reused, *definition.reused}):
        raise InputError(
            f"The model reads the observed values of '{reused[0]}' elsewhere, as lags do, so "
            "simulated data would follow the real ones. Use the value that `numpyro.sample` "
            f"returns, {_SAMPLER_REMEDY}."
        )


def evaluate_at_values(
    model: Model, values: Values, data: Any
) -> tuple[ModelOutputs, Array, dict[str, Array]]:
    """Return the model's outputs, the flat coordinates, and which values are in their supports."""
    coordinates: list[Array] = []
    is_in_support: dict[str, Array] = {}

    def get_parameter(
        name: str, support: Any, shape: tuple, flat: bool, init: Array | None = None
    ) -> Array:
        value = jnp.asarray(values[name])
        is_in_support[name] = jnp.all(support(value))
        unconstrained = value if support.is_discrete else supports.unconstrain(support, value)
        coordinates.append(jnp.ravel(unconstrained).astype(get_float_dtype()))
        return value

    outputs = model.definition.run(_get_leaves(model), data, get_parameter)
    return outputs, jnp.concatenate(coordinates), is_in_support


class PointEvaluation(NamedTuple):
    values: Values
    log_likelihood: Array
    log_priors: Array  # [site]; of its coordinates given the other sites that it is drawn from
    is_saturated: Array  # [site]; so near a bound that floating point cannot represent the tail


def evaluate_at_coordinates(
    model: Model, get_coordinates: Callable[[np.ndarray], Array], data: Any
) -> PointEvaluation:
    """Evaluate the model at `get_coordinates(indices)`, a part of the flat coordinate vector."""
    values: Values = {}
    log_jacobians: dict[str, Array | float] = {}
    is_saturated, start = [], 0

    def get_parameter(
        name: str, support: Any, shape: tuple, flat: bool, init: Array | None = None
    ) -> Array:
        nonlocal start
        free_shape = supports.get_unconstrained_shape(name, support, shape)
        u = get_coordinates(start + np.arange(math.prod(free_shape))).reshape(free_shape)
        start += u.size
        if support.is_discrete:
            values[name] = jnp.round(u).astype(get_int_dtype())
            log_jacobians[name] = jnp.where(jnp.all(support(values[name])), 0.0, -np.inf)
            is_saturated.append(jnp.asarray(False))
        else:
            values[name], log_jacobians[name] = supports.constrain(support, u)
            farther = u + _SATURATION_MARGIN * jnp.sign(u)
            # The barrier keeps XLA from simplifying log(exp(u)) to u.
            rounded = jax.lax.optimization_barrier(supports.constrain(support, farther)[0])
            recovered = supports.unconstrain(support, rounded)
            is_saturated.append(~jnp.all(jnp.abs(recovered - farther) < _SATURATION_TOLERANCE))
        return values[name]

    outputs = model.definition.run(_get_leaves(model), data, get_parameter)
    joint = sum(outputs.factors.values())
    log_priors = [
        outputs.conditionals.get(name, joint) + term for name, term in log_jacobians.items()
    ]
    return PointEvaluation(
        values, outputs.log_likelihood, jnp.array(log_priors), jnp.array(is_saturated)
    )


def _get_leaves(model: Model) -> dict[str, Any]:
    return jax.tree.map(jnp.asarray, as_arrays(model.leaves, ""))


def _build_placeholders(definition: NumPyroDefinition) -> dict[str, Array]:
    return {
        site: jnp.ones(x.shape, _get_working_dtype(x.dtype))
        for site, x in definition.examples.items()
    }


def _get_working_dtype(dtype: Any) -> Any:
    return get_float_dtype() if jnp.issubdtype(dtype, jnp.floating) else get_int_dtype()


def _draw_unless_fixed(
    name: str, fixed_values: Sequence[FixedValue], shape: tuple, dtype: Any, draw: Callable
) -> Array:
    site_values = [fixed_value for fixed_value in fixed_values if fixed_value.name == name]
    is_covered = np.zeros(shape, bool)
    for fixed_value in site_values:
        try:
            is_covered[fixed_value.elements] = np.ones(jnp.shape(fixed_value.value), bool)
        except (ValueError, IndexError, TypeError):
            given = f"index {list(fixed_value.elements)} and shape {jnp.shape(fixed_value.value)}"
            raise InputError(f"'{name}' has shape {shape}, but is fixed with {given}.") from None
    value = jnp.zeros(shape, dtype) if is_covered.all() else jnp.asarray(draw(), dtype)
    for fixed_value in site_values:
        value = value.at[fixed_value.elements].set(jnp.asarray(fixed_value.value).astype(dtype))
    return value


def _raise_flat_prior(name: str) -> Array:
    raise InputError(
        f"The prior of '{name}' is flat, so it cannot be drawn. Give it a value with "
        f"`fixed={{'{name}': ...}}`, or a proper prior."
    )


def _check_fixed_names(fixed_values: Sequence[FixedValue], values: Mapping[str, Any]) -> None:
    if unknown := sorted({fixed_value.name for fixed_value in fixed_values} - set(values)):
        raise InputError(f"{unknown} is fixed, but the parameters are {sorted(values)}.")


def _simulate_from_samplers(
    definition: DensityDefinition,
    leaves: dict[str, Any],
    key: Array,
    fixed_values: Sequence[FixedValue],
) -> tuple[Values, Any]:
    if definition.simulate is None:
        raise InputError("A study needs the model's `simulate(key, theta)`. Pass it to rb.Model.")
    _check_fixed_names(fixed_values, definition.supports)
    inits, structure = jax.tree.flatten(leaves["init"])
    theta_key, data_key = jax.random.split(key)

    def draw(name: str, index: int) -> Array:
        if name in definition.flat:
            _raise_flat_prior(name)
        if definition.sample_prior is None:
            raise InputError(
                f"To draw '{name}' a study needs the model's `sample_prior(key)`. Pass it to "
                "rb.Model, or give every parameter a value with `fixed=`."
            )
        theta = _call_with_accepted_arguments(definition.sample_prior, leaves["hyper"], theta_key)
        theta = as_arrays(theta, "theta")
        if jax.tree.map(jnp.shape, theta) != jax.tree.map(jnp.shape, leaves["init"]):
            raise InputError("sample_prior must give a θ with the structure and shapes of init.")
        return jax.tree.leaves(theta)[index]

    values = {}
    for i, (name, support) in enumerate(definition.supports.items()):
        dtype = get_int_dtype() if support.is_discrete else get_float_dtype()
        values[name] = _draw_unless_fixed(
            name, fixed_values, inits[i].shape, dtype, functools.partial(draw, name, i)
        )
    theta = jax.tree.unflatten(structure, list(values.values()))
    data = _call_with_accepted_arguments(definition.simulate, leaves["design"], data_key, theta)
    return values, as_arrays(data, "data")


def _call_with_accepted_arguments(
    function: Callable[..., Any], arguments: dict[str, Array], *args: Any
) -> Any:
    """Call a sampler with those of the model's named arrays that it accepts."""
    if not arguments:
        return function(*args)
    parameters = inspect.signature(function).parameters
    accepts_all = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    return function(*args, **{k: v for k, v in arguments.items() if accepts_all or k in parameters})


class _SimulationHandler(Messenger):
    """An effect handler that draws every sample site in order, including the observed ones."""

    def __init__(
        self, definition: NumPyroDefinition, key: Array, fixed_values: Sequence[FixedValue]
    ) -> None:
        super().__init__()
        self.definition, self.key, self.fixed_values = definition, key, fixed_values
        self.values: Values = {}
        self.data: dict[str, Array] = {}

    def process_message(self, msg: Any) -> None:
        if msg["type"] != "sample":
            return
        name, fn = msg["name"], msg["fn"]
        if is_factor(msg) or self.definition.roles.get(name) == "prior":
            raise InputError(
                f"The factor '{name}' changes the density but not the draws. Write it as a "
                f"distribution, {_SAMPLER_REMEDY}."
            )
        if msg["scale"] is not None and not _is_one(msg["scale"]):
            raise InputError(
                f"The density of '{name}' is scaled, and draws would ignore that. Remove the "
                f"scale, {_SAMPLER_REMEDY}."
            )
        key = jax.random.fold_in(self.key, len(self.values) + len(self.data))
        if msg["is_observed"]:
            msg["value"] = self.data[name] = self._draw_observation(name, fn, key)
        elif msg["value"] is None:
            shape = (*msg["kwargs"].get("sample_shape", ()), *fn.shape())
            dtype = get_int_dtype() if fn.support.is_discrete else get_float_dtype()
            is_masked = any(mask is False for mask, _ in list_masks(fn))
            is_improper = isinstance(list_wrapped_distributions(fn)[-1], dist.ImproperUniform)

            def draw() -> Array:
                if is_masked or is_improper or name in self.definition.flat:
                    _raise_flat_prior(name)
                return sample_distribution(list_wrapped_distributions(fn)[-1], key, shape)

            msg["value"] = self.values[name] = _draw_unless_fixed(
                name, self.fixed_values, shape, dtype, draw
            )

    def _draw_observation(self, name: str, fn: Any, key: Array) -> Array:
        if name not in self.definition.examples:
            raise InputError(
                f"The observed value of '{name}' depends on the parameters, as a residual does, so "
                f"it cannot be drawn. Observe the data themselves, {_SAMPLER_REMEDY}."
            )
        if isinstance(list_wrapped_distributions(fn)[-1], dist.IntervalCensoredDistribution):
            raise InputError(f"'{name}' is interval-censored. {CENSORING_REMEDY}")
        example = self.definition.examples[name]
        shape = jnp.broadcast_shapes(example.shape, fn.shape())
        value = sample_distribution(list_wrapped_distributions(fn)[-1], key, shape).reshape(
            example.shape
        )
        return value.astype(
            _get_working_dtype(example.dtype) if fn.support.is_discrete else get_float_dtype()
        )


def _is_one(scale: Array) -> bool:
    return not isinstance(scale, jax.core.Tracer) and bool(np.all(np.asarray(scale) == 1))


def _simulate_from_sites(
    definition: NumPyroDefinition,
    leaves: dict[str, Any],
    key: Array,
    fixed_values: Sequence[FixedValue],
    placeholders: Any,
) -> tuple[Values, Any]:
    handler = _SimulationHandler(definition, key, fixed_values)
    with handler:
        definition.call(leaves, placeholders)
    _check_fixed_names(fixed_values, handler.values)
    return handler.values, handler.data
