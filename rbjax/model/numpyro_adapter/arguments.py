"""Selection of the arguments of a NumPyro model that are traced, and so become its leaves."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from rbjax.compiler.closures import is_labeled
from rbjax.compiler.program import Program
from rbjax.compiler.tracing_state import evaluate_eagerly
from rbjax.errors import InputError
from rbjax.model.inputs import as_array, as_arrays, as_live_array, is_number_list
from rbjax.model.labeled import Conversion, keep_labeled, try_conversions
from rbjax.model.numpyro_adapter.definition import NumPyroDefinition
from rbjax.model.tracing import TracedModel, trace_definition
from rbjax.numerics.backend import Array, get_epsilon, get_float_dtype, get_int_dtype, jit_kernel


class ArgumentTrace(NamedTuple):
    """A model traced with some of its arguments as leaves, and with its own observed values."""

    definition: NumPyroDefinition
    leaves: dict[str, Array]
    traced: TracedModel
    constants: list[Array]

    @property
    def inputs(self) -> list[Array]:
        return [*self.constants, *jax.tree.leaves(as_arrays(self.leaves, ""))]

    def list_dependencies(self, outputs: Collection[int]) -> list[str]:
        """Return the names of the leaves on which any of `outputs` depends."""
        code = self.traced.code.select(outputs)
        used = set(code.list_used_inputs(self.traced.fixed_input_count))
        return [name for i, name in enumerate(self.leaves, len(self.constants)) if i in used]


def trace_arguments(fn: Callable[..., Any], args: tuple, kwargs: dict) -> ArgumentTrace:
    """Trace every numeric argument, except those whose values the model's Python code needs.

    A pandas argument is traced only if it is a hyperparameter that means the same as an array.
    """
    arguments = _Arguments(fn, args, kwargs)
    labeled = [name for name in arguments.numeric if is_labeled(arguments.given[name])]
    unlabeled = [name for name in arguments.numeric if name not in labeled]
    sizes = {name for name in unlabeled if isinstance(arguments.given[name], int)}
    best = None
    for names in dict.fromkeys([frozenset(unlabeled), frozenset(unlabeled) - sizes]):
        best = best or arguments.try_trace(names)
    if best is None:
        best = arguments.trace_concretely()
        for name in unlabeled:
            best = arguments.try_trace({*best.leaves, name}) or best
    for name in labeled:
        best = arguments.try_trace({*best.leaves, name}) or best
    return best


class _Arguments:
    """A model's arguments, leaf by leaf."""

    def __init__(self, fn: Callable[..., Any], args: tuple, kwargs: dict) -> None:
        try:
            inspect.signature(fn).bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"The arguments do not fit the model: {error}.") from None
        parameters = inspect.signature(fn).parameters.values()
        positional = dict(enumerate(p.name for p in parameters if p.kind < p.VAR_POSITIONAL))
        keyed, self.structure = jax.tree.flatten_with_path((args, kwargs), is_number_list)
        self.fn, self.given, self.numeric = fn, {}, {}
        for (_, key, *rest), value in keyed:
            name = getattr(key, "key", None) or positional.get(key.idx, f"args[{key.idx}]")
            name += jax.tree_util.keystr(tuple(rest))
            self.given[name] = value
            with contextlib.suppress(InputError):
                if not isinstance(value, bool):
                    self.numeric[name] = as_live_array(value, name)
        self.tracers = {name for name, x in self.given.items() if isinstance(x, jax.core.Tracer)}

    def trace_concretely(self) -> ArgumentTrace:
        """Trace with concrete arguments, as NumPyro does, or else with lists as arrays."""
        with contextlib.suppress(InputError):
            return self._reference
        for name, array in self.numeric.items():
            if array.ndim and not is_labeled(self.given[name]):
                self.given[name] = as_array(array, name)
        return self._reference

    def try_trace(self, names: Collection[str]) -> ArgumentTrace | None:
        """Return the trace with the leaves `names`, unless it fails or changes the model."""
        try:
            candidate = self._trace(names)
        except InputError:
            return None
        indices = candidate.traced.output_indices[0]
        labeled = {name for name in names if is_labeled(self.given[name])}
        if labeled:
            in_prior = candidate.list_dependencies([*indices.conditionals.values()])
            in_data = candidate.list_dependencies([*indices.observed.values()])
            if not labeled <= set(in_prior) - set(in_data):
                return None
        elif candidate.definition.conversion is keep_labeled or set(names) <= self.tracers:
            return candidate
        # A traced value has replaced a pandas object, or has turned one into an array.
        try:
            reference = self._reference
        except InputError:
            return None if labeled else candidate
        return candidate if _have_equal_outputs(candidate, reference) else None

    @functools.cached_property
    def _reference(self) -> ArgumentTrace:
        return self._trace(self.tracers)

    def _trace(self, names: Collection[str]) -> ArgumentTrace:
        leaves = {name: self.numeric[name] for name in sorted(names)}
        constants = {name: value for name, value in self.given.items() if name not in names}

        def trace_converted(conversion: Conversion) -> ArgumentTrace:
            definition = NumPyroDefinition(
                self.fn, self.structure, tuple(self.given), constants, conversion
            )
            return ArgumentTrace(
                definition, leaves, *trace_definition(definition, as_arrays(leaves, ""), {})
            )

        return try_conversions(trace_converted, constants)


def _have_equal_outputs(first: ArgumentTrace, second: ArgumentTrace) -> bool:
    """Compare two traces at a random point. False if traced inputs prevent the comparison."""
    sites = first.traced.sites
    has_tracers = any(isinstance(x, jax.core.Tracer) for x in first.inputs)
    if has_tracers or [s[:3] for s in sites] != [s[:3] for s in second.traced.sites]:
        return False
    generator = np.random.default_rng(0)
    point = [
        np.ones(site.shape, get_int_dtype())
        if site.discrete
        else generator.uniform(-0.5, 0.5, site.shape).astype(get_float_dtype())
        for site in sites
    ]

    def evaluate(candidate: ArgumentTrace) -> list[Array]:
        outputs = jax.tree.leaves(candidate.traced.output_indices[0]._replace(checks={}))
        with evaluate_eagerly():
            values = _evaluate(candidate.traced.code, *candidate.inputs, *point)
        return [np.asarray(values[i], float) for i in outputs]

    actual, expected = evaluate(first), evaluate(second)
    tolerance = 1000 * get_epsilon()
    return [x.shape for x in actual] == [x.shape for x in expected] and all(
        np.allclose(x, y, tolerance, tolerance, equal_nan=True)
        for x, y in zip(actual, expected, strict=True)
    )


@functools.partial(jit_kernel, static_argnums=0)
def _evaluate(code: Program, *inputs: Array) -> list[Array]:
    return code(*inputs)
