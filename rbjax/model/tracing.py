"""Tracing of a model for one shape of data, with reuse of the trace while it is valid."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro

from rbjax.compiler.closures import compute_fingerprint, is_labeled, list_arrays
from rbjax.compiler.program import Program
from rbjax.compiler.staging import renew_arrays, trace_with_inputs
from rbjax.errors import Error, InputError
from rbjax.model import support as supports
from rbjax.model.inputs import as_array, as_arrays, check_integer_overflow
from rbjax.model.labeled import (
    Conversion,
    has_missing_numbers,
    keep_labeled,
    list_labeled,
    try_conversions,
)
from rbjax.model.model import Model, ModelDefinition, ModelOutputs, check_model
from rbjax.numerics.backend import Array, PyTree, get_float_dtype, get_int_dtype, is_double


class Site(NamedTuple):
    """A parameter."""

    name: str
    shape: tuple[int, ...]  # of its coordinates
    discrete: bool
    flat: bool
    bounded: bool  # on both sides
    scalar: bool  # each element has an interval of its own
    levels: int | None  # how many values a discrete element takes, if that is fixed

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class SiteOutputs(NamedTuple):
    value: Array
    log_jacobian: Array
    start: Array
    lower: Array
    upper: Array


@dataclasses.dataclass(frozen=True)
class TracedModel:
    """A program from (constants, leaves, data, site coordinates) to (ModelOutputs, SiteOutputs)."""

    code: Program
    sites: tuple[Site, ...]
    output_tree: Any
    constant_count: int

    @functools.cached_property
    def output_indices(self) -> PyTree:
        """`(ModelOutputs, list[SiteOutputs])`, with each array replaced by its output index."""
        return self.output_tree.unflatten(range(self.output_tree.num_leaves))

    @property
    def fixed_input_count(self) -> int:
        return len(self.code.inputs) - len(self.sites)

    @functools.cached_property
    def theta(self) -> Any:
        return jax.tree.map(self.code.output_shapes.__getitem__, self.output_indices[0].theta)

    @functools.cached_property
    def site_dependencies(self) -> Array:
        """[output, site]: whether the output depends on the site."""
        site_inputs = range(self.fixed_input_count, len(self.code.inputs))
        columns = [self.code.find_dependent_outputs([i]) for i in site_inputs]
        return np.array(columns).T


# By definition, then by the types of the inputs: (fingerprint, traced model, constants).
_TRACES: weakref.WeakKeyDictionary[ModelDefinition, dict[Any, tuple]] = weakref.WeakKeyDictionary()


def trace_model(model: Model, data: Any) -> tuple[TracedModel, list[Array]]:
    """Return the traced model and its inputs: constants, the model's leaves, the data's arrays.

    A trace is reused only while no state that the user's code can read has changed. pandas objects
    in `data` reach that code unchanged, so their values are among the constants.
    """
    check_model(model)
    definition, data = model.definition.bind_data(data)
    leaves = as_arrays(model.leaves, "")
    data = as_arrays(data, "data", lambda x, name: x if is_labeled(x) else as_array(x, name))
    flat, structure = jax.tree.flatten((leaves, data))
    arrays, labeled = [x for x in flat if not is_labeled(x)], [x for x in flat if is_labeled(x)]
    key = structure, is_double(), *(is_labeled(x) or (x.shape, x.dtype) for x in flat)
    # An enclosing NumPyro handler changes what the model computes.
    fingerprint = compute_fingerprint((definition, labeled, numpyro.primitives._PYRO_STACK))
    traces = _TRACES.setdefault(definition, {})
    cached_fingerprint, traced, constants = traces.get(key, (None, None, None))
    if fingerprint is None or fingerprint != cached_fingerprint:
        trace_data = functools.partial(trace_definition, definition, leaves, data)
        traced, constants = try_conversions(trace_data, labeled)
        _check_labeled_data(labeled, constants)
        if fingerprint is not None:
            traces[key] = fingerprint, traced, constants
    # Copies, since a belief evaluates the model again after the caller may have reused an array.
    return traced, [*constants, *(x.copy() if isinstance(x, np.ndarray) else x for x in arrays)]


def trace_definition(
    definition: ModelDefinition, leaves: Any, data: Any, conversion: Conversion = keep_labeled
) -> tuple[TracedModel, list[Array]]:
    """Trace `definition` once. `conversion` is applied to the pandas objects in `data`."""
    # In 32 bits JAX may hold a converted copy of an array that has been mutated since.
    definition = definition if is_double() else renew_arrays(definition)
    flat, structure = jax.tree.flatten((leaves, data))
    examples = {i: _get_shape(x) for i, x in enumerate(flat) if not is_labeled(x)}
    sites: dict[str, Site] = {}

    def evaluate(
        create_input: Callable[..., Array], arrays: dict[int, Array]
    ) -> tuple[ModelOutputs, list]:
        def declare_site(name: str, support: Any, shape: tuple, is_flat: bool) -> Array:
            sites[name] = site = _describe_site(name, support, shape, is_flat)
            return create_input(site.shape, get_int_dtype() if site.discrete else get_float_dtype())

        values = [arrays[i] if i in arrays else conversion(x) for i, x in enumerate(flat)]
        traced_leaves, traced_data = jax.tree.unflatten(structure, values)
        return _evaluate_definition(definition, traced_leaves, traced_data, declare_site)

    concrete = list_arrays((definition, list_labeled(data)))
    try:
        lift_literals = definition.has_constant_arrays or len(examples) < len(flat)
        code, constants, shapes = trace_with_inputs(evaluate, [examples], lift_literals)
    except Error:
        raise
    except Exception as error:
        raise InputError(f"The model failed on these data: {error!r}") from error
    if not sites:
        raise InputError("The model has no parameters.")
    if unknown := definition.flat - set(sites):
        raise InputError(f"{sorted(unknown)} is marked flat, but is not a parameter.")
    check_integer_overflow(concrete, constants)
    _check_broadcasting(code, [getattr(x, "shape", ()) for x in (*flat, *concrete)])
    outputs = jax.tree.structure(shapes)
    return TracedModel(code, tuple(sites.values()), outputs, len(constants)), constants


def _check_labeled_data(labeled: list[Any], constants: list[Array]) -> None:
    """Raise for missing values in a series, or in the part of a data frame that the model uses."""
    uses_nan = any(type(x) is np.ndarray and np.any(x != x) for x in constants)
    if any((uses_nan or not hasattr(x, "columns")) and has_missing_numbers(x) for x in labeled):
        raise InputError("data holds NaN. Drop or model the missing values.")


def _get_shape(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _describe_site(name: str, support: Any, shape: tuple, is_flat: bool) -> Site:
    bounds = supports.get_bounds(support)
    finite = [bound for bound in bounds or () if bound is not None]
    bounded, levels = len(finite) == 2, None
    if bounded and support.is_discrete and not any(isinstance(x, jax.core.Tracer) for x in finite):
        levels = int(np.max(finite[1]) - np.min(finite[0]) + 1)
    free_shape = supports.get_unconstrained_shape(name, support, shape)
    return Site(name, free_shape, support.is_discrete, is_flat, bounded, bounds is not None, levels)


def _evaluate_definition(
    definition: ModelDefinition, leaves: Any, data: Any, declare_site: Callable[..., Array]
) -> tuple[ModelOutputs, list]:
    outputs: list[SiteOutputs] = []
    checks = {
        f"{jax.tree_util.keystr(path[-1:], simple=True) or 'init'} holds NaN.": ~jnp.isnan(x).any()
        for path, x in jax.tree.leaves_with_path(leaves)
    }

    def get_parameter(
        name: str, support: Any, shape: tuple, flat: bool, init: Array | None = None
    ) -> Array:
        u = declare_site(name, support, shape, flat)
        bounds = supports.get_bounds(support) or (None, None)
        lower, upper = (
            jnp.full(u.shape, default if bound is None else bound, get_float_dtype())
            for bound, default in zip(bounds, (-np.inf, np.inf), strict=True)
        )
        if not support.is_discrete:
            value, log_jacobian = supports.constrain(support, u)
            start = jnp.zeros(u.shape) if init is None else supports.unconstrain(support, init)
        else:
            value, log_jacobian = u, jnp.where(((u >= lower) & (u <= upper)).all(), 0.0, -np.inf)
            start = jnp.clip(0, lower, upper) if init is None else init
        if init is not None:
            checks[f"The init of '{name}' is outside its support, {support}."] = support(init).all()
        start = jnp.where(jnp.isfinite(start), start, 0).astype(get_float_dtype())
        outputs.append(SiteOutputs(value, jnp.asarray(log_jacobian), start, lower, upper))
        return value

    result = definition.run(leaves, data, get_parameter)
    return result._replace(checks=checks | result.checks), outputs


def _check_broadcasting(code: Program, shapes: list[tuple[int, ...]]) -> None:
    """Raise if a column of n values is broadcast against a row, and summed as n² observations."""
    squares = {(s[0], s[0]) for s in shapes if len(s) == 2 and s[0] > 1 == s[1]} - set(shapes)
    for shape in squares.intersection(code.list_summed_shapes()) if squares else ():
        raise InputError(
            f"An array of shape ({shape[0]}, 1) is broadcast to {shape} in the log density, "
            "which counts each observation many times. Flatten it with `.ravel()`."
        )
