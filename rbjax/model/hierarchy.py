"""Vector sites whose scale is another parameter, in their prior or in the likelihood."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.compiler.analysis.scaled_effects import find_scaled_effect
from rbjax.compiler.function import PartiallyEvaluatedProgram
from rbjax.compiler.program import Program
from rbjax.model.structure import Structure
from rbjax.numerics.backend import Array


class LatentSite(NamedTuple):
    site_index: int
    span: tuple[int, int]  # its coordinates
    prior: Program  # from the inputs of the traced model to the terms of its log prior
    effect: Callable[..., tuple[Array, Array]] | None  # see `find_scaled_effect`


@functools.lru_cache(maxsize=128)
def list_latent_sites(structure: Structure) -> list[LatentSite]:
    """Return the candidates, from the model's operations alone.

    A site with no conditional density of its own gets the factors of the prior that read it.
    """
    traced, ends = structure.traced, np.cumsum([site.size for site in structure.sites]).tolist()
    run, reads, first = traced.output_indices[0], traced.site_dependencies, traced.fixed_input_count
    likelihood = traced.code.select([run.log_likelihood])
    vectors = [i for i, site in enumerate(traced.sites) if site.size > 1 and site.scalar]
    latents = []
    for index in vectors:
        site = traced.sites[index]
        outputs = [run.conditionals[site.name]] if site.name in run.conditionals else []
        outputs = outputs or [i for i in run.factors.values() if reads[i, index]]
        prior = traced.code.select(outputs)
        if site.discrete or site.flat or not outputs or traced.code.may_lack_derivatives:
            continue
        others = [first + i for i in range(len(traced.sites)) if i != index]
        later = [first + i for i in vectors if i > index]
        effect = find_scaled_effect(likelihood, first + index, others, later)
        if effect or reads[outputs].any(0).sum() > 1:
            latents.append(LatentSite(index, (ends[index] - site.size, ends[index]), prior, effect))
    return latents


@functools.lru_cache(maxsize=32)
def trace_latent_moments(structure: Structure) -> PartiallyEvaluatedProgram:
    """Return two programs for each latent site z, which suppose that its prior is normal.

    The first gives [m, P, offset, scale]: the prior's location and diagonal precision, and the map
    to the effect. The second gives the resulting relative error of the prior's gradient.
    """
    first = structure.traced.fixed_input_count

    def compute_moments(site: LatentSite, inputs: list[Array]) -> list[Array]:
        position, z = first + site.site_index, inputs[first + site.site_index]
        compute_gradient = jax.grad(
            lambda z: sum(
                site.prior.evaluate_differentiably(*inputs[:position], z, *inputs[position + 1 :])
            )
        )
        zeros = jnp.zeros_like(z)
        gradient, curvature = jax.jvp(compute_gradient, (zeros,), (zeros + 1,))
        residual = (compute_gradient(z) - gradient - curvature * z) / (abs(gradient) - curvature)
        effect = site.effect(*inputs) if site.effect else (zeros, zeros + 1)
        moments = -gradient / curvature, -curvature, *effect
        return [jnp.stack([moment.ravel() for moment in moments]), residual.ravel()]

    def compute_outputs(*inputs: Array) -> list[Array]:
        model_inputs = structure.split_coordinates(*inputs)
        sites = list_latent_sites(structure)
        return [output for site in sites for output in compute_moments(site, model_inputs)]

    return PartiallyEvaluatedProgram(compute_outputs, structure.examples)
