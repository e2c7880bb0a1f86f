"""Starting points for nuisance parameters with heavy-tailed priors.

Such a parameter can be near its prior mode, or far in a tail where it resolves a conflict with the
data. Each case is a separate mode, and a local search finds only one.
"""

import dataclasses

import numpy as np

from rbjax.density.starting_points import find_heavy_tailed_axes
from rbjax.marginals.scalar_slices import ConditionalModes
from rbjax.marginals.slice_quadrature import ModePredictors, SliceQuadrature
from rbjax.model.problem import Problem
from rbjax.numerics.backend import TRUE, Array, get_namespace
from rbjax.numerics.batching import take_rows

_MAX_AXES = 3
_MAX_SCALE_RATIO = 1.5  # of prior to conditional posterior, for a weakly identified one; empirical
_TAIL_DISTANCE = 1e4  # of the tail's starting point, in scales; empirical


def add_heavy_tail_predictors(
    problem: Problem,
    slices: SliceQuadrature,
    conditional_modes: ConditionalModes,
    capacity: int | None,
) -> tuple[SliceQuadrature, Array]:
    """Add central and tail predictors. Also return whether `capacity` is sufficient."""
    xp, structure = get_namespace(), problem.structure
    predictors, prior = slices.predictors, conditional_modes.state.mode_search.prior
    index = np.flatnonzero(find_heavy_tailed_axes(structure) & ~structure.quantity_mask)
    if prior is None or slices.density.discrete or not 0 < len(index) <= _MAX_AXES:
        return slices, TRUE
    # A parameter that the data constrain more than its prior does has one mode.
    inverse_scale = (conditional_modes.laplace.inverse[0] ** 2).sum(0) ** 0.5
    is_weakly_identified = (prior.scale[index] > 0) & (
        inverse_scale[index] * prior.scale[index] < _MAX_SCALE_RATIO
    )
    if capacity == 1:
        return slices, ~is_weakly_identified.any()
    index = index[is_weakly_identified] if capacity is None else index
    if not len(index):
        return slices, TRUE
    axes = np.eye(structure.size, dtype=bool)[index]
    tail_offset = _TAIL_DISTANCE * xp.maximum(
        predictors.scale.max(0), abs(predictors.x - prior.x).max(0) + prior.scale
    )
    extra = take_rows(predictors, np.zeros(2 * len(index), int))
    extra = extra._replace(
        x=xp.concatenate(
            [xp.where(axes, start, predictors.x[0]) for start in (prior.x, prior.x + tail_offset)]
        ),
        scale=xp.concatenate(
            [xp.where(axes, scale, predictors.scale[0]) for scale in (prior.scale, tail_offset)]
        ),
        mode_slope=xp.where(np.tile(axes, (2, 1)), 0.0, extra.mode_slope),
    )
    combined = ModePredictors(
        *(xp.concatenate(pair) for pair in zip(predictors, extra, strict=True))
    )
    return dataclasses.replace(slices, predictors=combined, modes=len(combined.x)), TRUE
