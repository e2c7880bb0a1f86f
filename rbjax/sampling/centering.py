"""Adaptive partial centring of hierarchical normal priors, which removes their funnels.

The likelihood reads a latent site z through an effect e = offset + scale * z, whose prior has
location m(x) and diagonal precision P(x) given the other sites. The sampler moves ε in e = μ + σ ε,
where μ and σ approximate the conditional posterior (dynamic rescaling; Kleppe, 2019):

    σ⁻² = 1 - c + c P / P₀,    μ = m + σ² (1 - c) (e₀ + γ m - m).

P₀ is a typical value, and c in [0, 1] is the prior's share of the posterior precision there.
e₀ + γ m is the value that the data favour. It follows m where the data leave that unidentified.
m and P do not depend on z, so the map is a bijection whatever the prior is.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.compiler.function import Function
from rbjax.model.hierarchy import list_latent_sites, trace_latent_moments
from rbjax.model.problem import Problem
from rbjax.numerics.backend import Array, get_epsilon, jit_kernel, pytree_dataclass, static_field
from rbjax.numerics.batching import set_elements, take_rows, to_host

_PROBE_SCALE = 0.5  # of the points at which a prior is tested for normality
_COST_PER_ELEMENT = 40


class CenteringParameters(NamedTuple):
    """Arrays [coordinate]."""

    prior_share: Array  # c
    precision: Array  # P₀
    effect: Array  # e₀
    slope: Array  # γ

    def compute_map(self, moments: Array) -> tuple[Array, Array]:
        """Return the shift and the factor from ε to z. See `trace_latent_moments`."""
        location, precision, offset, scale = moments
        data_share = 1 - self.prior_share
        variance = 1 / (data_share * scale**2 + self.prior_share * abs(precision) / self.precision)
        gap = self.effect + (self.slope - 1) * (offset + scale * location)
        return location + variance * data_share * scale * gap, variance**0.5


@pytree_dataclass
class Centering:
    moments: tuple[Function, ...]  # for each site, parents first
    spans: tuple[tuple[int, int], ...] = static_field()  # the coordinates of each site
    parameters: CenteringParameters

    def __call__(self, position: Array) -> tuple[Array, Array, Array]:
        """Return the model's coordinates, the log Jacobian, and [moment, centred coordinate]."""
        x, log_jacobian, moments = position, jnp.zeros(()), [jnp.zeros((4, 0))]
        for function, (start, end) in zip(self.moments, self.spans, strict=True):
            moments.append(function(x))
            parameters = CenteringParameters(*(field[start:end] for field in self.parameters))
            shift, factor = parameters.compute_map(moments[-1])
            x = jnp.concatenate([x[:start], shift + factor * position[start:end], x[end:]])
            log_jacobian += jnp.log(factor).sum()
        return x, log_jacobian, jnp.concatenate(moments, 1)

    @property
    def cost(self) -> int:
        return sum(each.cost for each in self.moments) + _COST_PER_ELEMENT * len(self._indices)

    @property
    def _indices(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, int), *(np.arange(*span) for span in self.spans)])

    def adapt(
        self, positions: np.ndarray, moments: np.ndarray, scales: np.ndarray
    ) -> tuple["Centering", np.ndarray, np.ndarray]:
        """Return the centring that suits the chains, with their positions and scales under it.

        Args:
            positions: [chain, coordinate].
            moments: [chain, moment, centred coordinate], at `positions`.
            scales: [coordinate], of the positions given the other sites.
        """
        if not self.spans:
            return self, positions, scales
        index, moments = self._indices, moments.swapaxes(0, 1)
        location, precision, offset, scale = moments
        shift, factor = take_rows(self.parameters, index).compute_map(moments)
        z = shift + factor * positions[:, index]
        share = np.minimum(np.median(abs(precision) * factor**2, 0) * scales[index] ** 2, 1)
        effect, mean = offset + scale * z, offset + scale * location
        slope = self._fit_slopes(mean, effect - share * mean, 1 - share)
        typical_precision = np.median(abs(precision) / scale**2, 0)
        intercept = np.median(effect - slope * mean, 0)
        adapted = CenteringParameters(share, typical_precision, intercept, slope)
        new_shift, new_factor = adapted.compute_map(moments)
        parameters = jax.tree.map(lambda a, b: set_elements(a, index, b), self.parameters, adapted)
        return (
            dataclasses.replace(self, parameters=parameters),
            set_elements(positions, (slice(None), index), (z - new_shift) / new_factor),
            set_elements(scales, index, scales[index] * np.median(factor / new_factor, 0)),
        )

    def _fit_slopes(self, x: np.ndarray, y: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Regress y on `factors * x` [chain, coordinate], with a slope in [0, 1] for each site."""
        sites = np.repeat(np.arange(len(self.spans)), [end - start for start, end in self.spans])
        x, y = factors * (x - x.mean(0)), y - y.mean(0)
        products, squares = (np.bincount(sites, (x * a).sum(0)) for a in (y, x))
        return np.nan_to_num(np.clip(products / squares, 0, 1))[sites]


def build_centering(problem: Problem, free_mask: np.ndarray) -> Centering:
    """Return the centring of the normal latent sites within `free_mask`, initially the model's."""
    structure, sites = problem.structure, list_latent_sites(problem.structure)
    is_real = (problem.lower == -np.inf) & (problem.upper == np.inf) & free_mask
    rows = [row for row, site in enumerate(sites) if is_real[slice(*site.span)].all()]
    functions = trace_latent_moments(structure).bind_inputs(problem.inputs) if rows else []
    if rows:
        pairs = [(functions[2 * row], functions[2 * row + 1]) for row in rows]
        kept = _select_sites(pairs, [sites[row].span for row in rows], problem.start)
        rows = [rows[i] for i in kept]
    shares = np.zeros(structure.size)
    for row in rows:
        shares[slice(*sites[row].span)] = sites[row].effect is not None
    return Centering(
        tuple(functions[2 * row] for row in rows),
        tuple(sites[row].span for row in rows),
        CenteringParameters(shares, np.ones(structure.size), *np.zeros((2, structure.size))),
    )


def _select_sites(
    functions: list[tuple[Function, Function]], spans: list[tuple[int, int]], start: Array
) -> list[int]:
    """Return the indices of the normal sites whose effects vary in precision, parents first."""
    first, second = start + _PROBE_SCALE * np.random.default_rng(0).normal(size=(2, len(start)))
    points = np.stack([first, second, *[first] * len(spans)])
    for row, span in enumerate(spans, 2):
        points[row, slice(*span)] = second[slice(*span)]
    moments, residuals = zip(*to_host(_evaluate_all(functions, points)), strict=True)
    tolerance = get_epsilon() ** 0.5
    # [site, site]: whether the moments of the first depend on the second.
    reads = np.array([(abs(a[2:] - a[0]) > tolerance * abs(a[0])).any((1, 2)) for a in moments])
    kept: list[int] = []
    # A prior that is one function links parents and children both ways. Children are more numerous.
    for i in sorted(range(len(spans)), key=lambda i: spans[i][0] - spans[i][1]):
        precisions = moments[i][:2, 1] / moments[i][:2, 3] ** 2
        is_normal = (abs(residuals[i][:2]) < tolerance).all()
        is_proper = ((precisions > 0) & (precisions < np.inf)).all()
        is_cyclic = (reads[i] & reads[:, i])[kept].any()
        if (
            is_normal
            and is_proper
            and not is_cyclic
            and not np.allclose(precisions[0], precisions[1], tolerance, 0)
        ):
            kept.append(i)
    depths = np.zeros(len(spans))
    for _ in kept:
        depths = (reads * (depths + 1))[:, kept].max(1)
    return sorted(kept, key=depths.__getitem__)


@jit_kernel
def _evaluate_all(functions: list[tuple[Function, Function]], points: Array) -> list[list[Array]]:
    return [[jax.vmap(function)(points) for function in pair] for pair in functions]
