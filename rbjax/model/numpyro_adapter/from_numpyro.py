"""An unchanged NumPyro model as a `Model` and its data."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from rbjax.compiler.interning import intern_program
from rbjax.compiler.program import Program
from rbjax.compiler.tracing_state import evaluate_eagerly
from rbjax.errors import InputError
from rbjax.model.inputs import as_arrays
from rbjax.model.model import Model
from rbjax.model.numpyro_adapter.arguments import ArgumentTrace, trace_arguments
from rbjax.model.numpyro_adapter.data_reuse import Probe, Reuse, ReuseDetector
from rbjax.model.numpyro_adapter.definition import NumPyroDefinition, convert_observed
from rbjax.model.tracing import TracedModel, trace_definition
from rbjax.numerics.backend import Array, is_tracing, use_precision


def from_numpyro(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Model, dict]:
    """Convert a NumPyro model, called as `fn(*args, **kwargs)`.

    Returns:
        The model, whose leaves are its numeric arguments by name, and `{site: observed value}`.
    """
    if not callable(fn):
        raise InputError(f"from_numpyro takes the model's function, not {type(fn).__name__}.")
    with use_precision():
        initial = trace_arguments(fn, args, kwargs)
        data, sources = _extract_observations(initial)
        examples = {site: jax.ShapeDtypeStruct(x.shape, x.dtype) for site, x in data.items()}
        definition = dataclasses.replace(
            initial.definition, sources=sources, observed=frozenset(data), examples=examples
        )
        leaves = {name: leaf for name, leaf in initial.leaves.items() if name not in sources}
        reuse = _detect_reuse(initial, definition, leaves, data)
        # An argument that a closure also holds has to be replaced together with it.
        if aliased := {name for name, site in sources.items() if reuse[site].is_reused}:
            constants = {**definition.constants, **{name: initial.leaves[name] for name in aliased}}
            unaliased = {name: site for name, site in sources.items() if name not in aliased}
            definition = dataclasses.replace(definition, constants=constants, sources=unaliased)
            detector = _build_detector(definition, leaves, data)
            reuse |= {sources[name]: detector.check_site(sources[name]) for name in aliased}
        definition = dataclasses.replace(
            definition,
            reused=frozenset(site for site in data if reuse[site].is_reused),
            column_indices={site: i for site, (_, i) in reuse.items() if i is not None},
        )
        return Model.from_definition(definition, leaves), data


def _extract_observations(initial: ArgumentTrace) -> tuple[dict[str, Array], dict[str, str]]:
    """Return the observed values, and the site of each argument that is observed unchanged."""
    traced, inputs = initial.traced, initial.inputs
    code = traced.code
    leaf_names = dict(zip(code.inputs[len(initial.constants) :], initial.leaves, strict=False))
    data, sources = {}, {}
    for site, output in traced.output_indices[0].observed.items():
        if traced.site_dependencies[output].any():
            continue  # a residual, say: it depends on the parameters and stays in the model
        name = next((n for var, n in leaf_names.items() if var is code.outputs[output]), None)
        if name is None:
            value = _evaluate_output(traced, output, inputs)
            data[site] = value if is_tracing() else convert_observed(site, value)
        else:
            data[site], sources[name] = initial.leaves[name], site
    return data, sources


def _evaluate_output(traced: TracedModel, output: int, inputs: list[Array]) -> Array:
    """Evaluate an output that depends on no parameter, concretely if its inputs are concrete."""
    code, used = _select_outputs(traced, [output])
    values = [inputs[i] for i in used]
    is_traced = any(isinstance(x, jax.core.Tracer) for x in values)
    with contextlib.nullcontext() if is_traced else evaluate_eagerly():
        return code.extract(code.inputs[: len(used)], code.outputs)(*values)[0]


def _select_outputs(traced: TracedModel, outputs: Collection[int]) -> tuple[Program, list[int]]:
    """Return the program of `outputs`, and the indices of the fixed inputs that it takes."""
    code = traced.code.select(outputs)
    used, variables = code.list_used_inputs(traced.fixed_input_count), code.inputs
    inputs = [*(variables[i] for i in used), *variables[traced.fixed_input_count :]]
    return code.extract(inputs, code.outputs), used


def _detect_reuse(
    initial: ArgumentTrace,
    definition: NumPyroDefinition,
    leaves: dict[str, Array],
    data: dict[str, Array],
) -> dict[str, Reuse]:
    """Return, for each observed site, whether its data also reach the density by another route."""
    detector, result = _build_detector(definition, leaves, data), {}
    for site in data:
        output = initial.traced.output_indices[0].observed[site]
        origins = initial.list_dependencies([output])
        arguments = {name: initial.leaves[name] for name in origins}
        has_tracers = any(isinstance(x, jax.core.Tracer) for x in (data[site], *arguments.values()))
        if site not in definition.sources.values() and _reuses_leaves(initial, origins):
            # The dependence of whole arrays is too coarse for the columns of one matrix.
            result[site] = Reuse(True, None)
            if not has_tracers and definition.sources.keys().isdisjoint(origins):
                concrete = dataclasses.replace(
                    definition, constants={**definition.constants, **arguments}
                )
                others = {name: leaf for name, leaf in leaves.items() if name not in arguments}
                with contextlib.suppress(InputError):
                    is_reused, _ = _build_detector(concrete, others, data).check_site(site)
                    result[site] = Reuse(is_reused, None)
        elif origins or has_tracers:
            result[site] = detector.check_aliases(list(arguments.values()))
        else:
            result[site] = detector.check_site(site)
    return result


def _reuses_leaves(initial: ArgumentTrace, names: list[str]) -> bool:
    """Return whether the density reads the leaves `names` other than through observed values."""
    code, indices = initial.traced.code, initial.traced.output_indices[0]
    origins = [i for i, name in enumerate(initial.leaves, len(initial.constants)) if name in names]
    is_derived = code.find_dependent_outputs(origins)
    cuts = {code.outputs[i] for i in indices.observed.values() if is_derived[i]}
    terms = [indices.log_likelihood, *indices.conditionals.values(), *indices.factors.values()]
    inputs = [*code.inputs, *(cuts - set(code.inputs))]
    return any(
        code.extract(inputs, [code.outputs[i] for i in terms]).find_dependent_outputs(origins)
    )


def _build_detector(definition: NumPyroDefinition, leaves: dict, data: dict) -> ReuseDetector:
    leaves, data = as_arrays(leaves, ""), as_arrays(data, "data")

    def trace_probe(root: Any) -> Probe:
        perturbed = dataclasses.replace(definition, fn=root[0], constants=root[1])
        traced, constants = trace_definition(perturbed, leaves, data)
        inputs, indices = [*constants, *jax.tree.leaves((leaves, data))], traced.output_indices[0]
        values = {
            site: _evaluate_output(traced, indices.observed[site], inputs)
            for site in data.keys() & indices.observed.keys()
        }
        observed = {
            k: np.asarray(x) for k, x in values.items() if not isinstance(x, jax.core.Tracer)
        }
        code, used = _select_outputs(
            traced, jax.tree.leaves(indices._replace(observed={}, checks={}))
        )
        return Probe(
            observed, intern_program(code), [constants[i] for i in used if i < len(constants)]
        )

    return ReuseDetector(trace_probe, (definition.fn, definition.constants))
