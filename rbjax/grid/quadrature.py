"""Trapezoid rules on a grid, with error estimates from Fourier coefficients and boundary mass."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from rbjax.grid.interpolation import MARGIN
from rbjax.numerics.backend import Array, get_namespace
from rbjax.numerics.logspace import LOG_ZERO

TRUNCATION_FACTOR = 3.0  # the mass beyond the boundary nodes, as a multiple of theirs
_PROBE_FREQUENCY = 2 * np.pi / 3  # per node


class SliceProbes(NamedTuple):
    """Functions on the nodes of a slice, whose posterior means estimate the rule's error."""

    boundary: Array  # [knot, node]: 1 at the ends of the axes, and next to an unused node
    fourier: Array  # [direction, cosine or sine, node]; the axes come first


class PsiIntegral(NamedTuple):
    """The integral along ψ. Each field has one entry for each data set."""

    log_value: Array
    aliasing_error: Array
    lower_truncation_error: Array
    upper_truncation_error: Array
    weights: Array  # [knot, data set]: each knot's normalised weight


def build_fourier_probes(
    shape: tuple[int, ...], directions: Sequence[Sequence[float]]
) -> np.ndarray:
    """[direction, cosine or sine, node], with a period of three nodes."""
    phases = _PROBE_FREQUENCY * np.asarray(directions) @ np.indices(shape).reshape(len(shape), -1)
    return np.stack([np.cos(phases), np.sin(phases)], 1)


def find_support_boundary(is_used: np.ndarray) -> np.ndarray:
    """[knot, node]: the nodes that adjoin an unused one in their slice, for a mask [knot, ...]."""
    neighborhood = np.ones((1, *[3] * (is_used.ndim - 1)), bool)
    return scipy.ndimage.binary_dilation(~is_used, neighborhood).reshape(len(is_used), -1)


def build_slice_probes(is_used: np.ndarray) -> SliceProbes | None:
    """None where ψ is the only axis."""
    shape = is_used.shape[1:]
    if not shape:
        return None
    indices = np.indices(shape).reshape(len(shape), -1).T
    is_end = ((indices == 0) | (indices == np.array(shape) - 1)).any(1)
    diagonals = [(1, 1), (1, -1)] if len(shape) == 2 else []
    fourier = build_fourier_probes(shape, [*np.eye(len(shape)), *diagonals])
    return SliceProbes(find_support_boundary(is_used) | is_end, fourier)


def estimate_aliasing_error(cosine: Array, sine: Array) -> Array:
    """The relative error of a trapezoid rule: twice the Fourier coefficient at one node's period.

    For a normal density that is the ninth power of the coefficient at three nodes' period. The
    fifth power allows for skewed densities.
    """
    power = cosine * cosine + sine * sine
    return 2 * power * power * get_namespace().sqrt(power)


def integrate_slices(log_terms: Array, probes: SliceProbes | None) -> tuple[Array, Array]:
    """Log sums and relative errors [knot, data set] of log terms [knot, node, data set]."""
    xp = get_namespace()
    maxima = xp.maximum(log_terms.max(1), LOG_ZERO)
    if probes is None:
        return maxima, xp.zeros_like(maxima)
    knot_count, node_count = probes.boundary.shape
    fourier = xp.tile(probes.fourier.reshape(-1, node_count), (knot_count, 1, 1))
    rows = [xp.ones((knot_count, 1, node_count)), probes.boundary[:, None], fourier]
    # Terms relative to the maximum need no more digits, and their exponentials cost a third.
    terms = xp.exp((log_terms - maxima[:, None]).astype(np.float32))
    sums = xp.concatenate(rows, 1).astype(np.float32) @ terms
    totals = xp.maximum(sums[:, 0], 1e-30)
    boundary_mass, *coefficients = (sums[:, 1:] / totals[:, None]).swapaxes(0, 1)
    aliasing = sum(map(estimate_aliasing_error, coefficients[::2], coefficients[1::2]))
    return maxima + xp.log(totals), TRUNCATION_FACTOR * boundary_mass + aliasing


def integrate_psi(log_densities: Array, log_weights: Array) -> PsiIntegral:
    """The trapezoid rule over log densities [knot, data set]."""
    xp, index = get_namespace(), np.arange(len(log_densities))
    log_terms = log_densities + log_weights[:, None]
    maxima = log_terms.max(0)
    terms = xp.exp(log_terms - maxima)
    fourier = build_fourier_probes(index.shape, [(1,)])[0]
    probes = np.array([index >= 0, *fourier, index <= MARGIN, index[::-1] <= MARGIN])
    total, cosine, sine, lower, upper = probes @ terms
    return PsiIntegral(
        maxima + xp.log(total),
        estimate_aliasing_error(cosine / total, sine / total),
        TRUNCATION_FACTOR * lower / total,
        TRUNCATION_FACTOR * upper / total,
        terms / total,
    )
