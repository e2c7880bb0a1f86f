"""Detection of a prior, such as Gamma(0.001, 0.001), with mass where its parameter saturates."""

import functools
from typing import TYPE_CHECKING

import jax
import numpy as np

from rbjax.compiler.analysis.primitives import applies_primitive
from rbjax.compiler.function import Function
from rbjax.numerics.backend import Array, jit_kernel, skip_optimization

if TYPE_CHECKING:
    from rbjax.model.problem import Problem
    from rbjax.model.structure import Structure

# Unconstrained values [side, inner or outer], short of where a probability rounds to 1.
_PROBE_VALUES = np.array([[-20.0, -30.0], [20.0, 30.0]])
# Of the log prior between them. A faster decay leaves under 1e-4 of the mass beyond that point.
_MAX_DECAY_RATE = 0.25
_MIN_DECAY_RATE = 1e-9  # a slower one is the rounding error of an improper prior
_MAX_PROBED_AXES = 64


def has_vague_prior(problem: "Problem") -> bool:
    """Return whether the log prior decays slowly along a constrained coordinate."""
    axes = _select_axes(problem.structure)

    def probe_prior() -> bool:
        is_axis = np.arange(len(problem.start)) == axes[:, None, None, None]
        points = np.where(is_axis, _PROBE_VALUES[..., None], problem.start)
        with skip_optimization():
            values = _evaluate_points(problem.prior.function, points.reshape(-1, points.shape[-1]))
        rates = -np.diff(np.asarray(values).reshape(-1, 2)) / np.diff(_PROBE_VALUES[1])
        return bool(((rates > _MIN_DECAY_RATE) & (rates < _MAX_DECAY_RATE)).any())

    return bool(len(axes)) and problem.cache_prior_result("is_vague", probe_prior)


@functools.lru_cache(maxsize=128)
def _select_axes(structure: "Structure") -> np.ndarray:
    """Return the coordinates that are constrained, and whose prior can be a power law."""
    traced = structure.traced
    model_outputs, site_outputs = traced.output_indices

    def is_candidate(index: int) -> bool:
        input_index = traced.fixed_input_count + index
        if traced.code.outputs[site_outputs[index].value] is traced.code.inputs[input_index]:
            return False
        conditional = model_outputs.conditionals.get(traced.sites[index].name)
        terms = model_outputs.factors.values() if conditional is None else [conditional]
        return applies_primitive(traced.code.select(terms), ["log"], input_index)

    is_candidate_site = np.array([is_candidate(index) for index in range(len(traced.sites))])
    sites = structure.site_index
    axes = np.flatnonzero(is_candidate_site[sites] & ~structure.discrete & ~structure.flat)
    element_indices = axes - np.searchsorted(sites, sites[axes])
    return axes[np.argsort(element_indices, kind="stable")[:_MAX_PROBED_AXES]]


@jit_kernel
def _evaluate_points(function: Function, points: Array) -> Array:
    return jax.vmap(function)(points)
