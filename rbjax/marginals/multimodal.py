"""Integrals over slices that have several modes.

`laplace` holds `mode_count` consecutive rows for each slice. On a line, one adaptive rule has
breakpoints at all the modes. Otherwise a partition of unity gives each mode a rule of its own.
"""

from collections.abc import Callable

import numpy as np

from rbjax.density.distinct_modes import find_duplicate_modes
from rbjax.density.laplace import LaplaceApproximation
from rbjax.numerics.backend import Array, get_namespace
from rbjax.numerics.batching import map_in_chunks, resolve_size, take_rows
from rbjax.numerics.logspace import logsumexp
from rbjax.numerics.quadrature import integrate_adaptive
from rbjax.numerics.rules import Estimate, Integrand, Rule

# A mode whose log mass is this far below the greatest of its slice is ignored.
LOG_MASS_CUTOFF = 30.0
_BREAKPOINTS = np.array([-7.0, -2.5, 0.0, 2.5, 7.0])  # in a mode's standard deviations
_DEGREES_OF_FREEDOM = 8  # of the Student t kernels in the partition of unity
_MAX_CHUNK_SIZE = 1 << 21  # array elements
_DUPLICATE_DISTANCE = 0.1  # in standard deviations; empirical


def remove_duplicates(laplace: LaplaceApproximation, mode_count: int) -> LaplaceApproximation:
    """Set `value` to -inf in each row that repeats an earlier mode of its slice."""
    grouped = LaplaceApproximation(
        *(field.reshape(-1, mode_count, *field.shape[1:]) for field in laplace)
    )

    def find_duplicates(rows: Array) -> Array:
        group = take_rows(grouped, rows)
        return find_duplicate_modes(
            group._replace(value=get_namespace().where(group.converged, group.value, -np.inf)),
            _DUPLICATE_DISTANCE,
        )

    chunk_size = max(_MAX_CHUNK_SIZE // (mode_count * grouped.x[0].size), 1)
    is_duplicate = map_in_chunks(find_duplicates, np.arange(len(grouped.x)), chunk_size).ravel()
    return laplace._replace(value=get_namespace().where(is_duplicate, -np.inf, laplace.value))


def compute_log_partition(
    laplace: LaplaceApproximation, rows: Array, x: Array, mode_count: int
) -> Array:
    """Return the log weight of each row's mode at points x [row, node, size]."""
    xp, dimension = get_namespace(), laplace.factor.shape[-1]

    def compute_kernels(indices: Array) -> Array:
        modes = take_rows(laplace, indices)
        squares = (((x[:, None] - modes.x[:, :, None]) @ modes.inverse.swapaxes(2, 3)) ** 2).sum(-1)
        power = (_DEGREES_OF_FREEDOM + dimension) / 2
        kernels = modes.value[..., None] - power * xp.log1p(squares / _DEGREES_OF_FREEDOM)
        return xp.where(kernels == kernels, kernels, -np.inf)

    siblings = _rank_modes(laplace.value.reshape(-1, mode_count))[rows // mode_count]
    weights = compute_kernels(rows[:, None])[:, 0] - logsumexp(compute_kernels(siblings), 1)
    return xp.where(weights == weights, weights, -np.inf)


def integrate_lines(
    build_integrand: Callable[[LaplaceApproximation], Integrand],
    laplace: LaplaceApproximation,
    mode_count: int,
    rule: Rule,
    target_error: float,
) -> Estimate:
    """Integrate one-dimensional slices whole. Each slice's result is in its first row.

    With a partition of unity, the rule of a wide mode would not resolve the interval that belongs
    to a narrow one, so that mass would be counted twice.
    """
    xp, log_masses = get_namespace(), laplace.log_mass.reshape(-1, mode_count)
    is_significant = log_masses > log_masses.max(1, keepdims=True) - LOG_MASS_CUTOFF
    indices = _rank_modes(xp.where(is_significant, log_masses, -np.inf))
    indices = xp.where(is_significant.ravel()[indices], indices, indices[:, :1])
    # The narrowest mode gives the coordinates, as the spacing of floats is finest at their origin.
    narrowest = laplace.log_volume[indices].argmin(1)
    base, modes = (
        take_rows(laplace, indices[np.arange(len(indices)), narrowest]),
        take_rows(laplace, indices),
    )
    points = modes.x[:, :, None] + _BREAKPOINTS[:, None] * modes.factor[:, :, None, :, 0]
    breakpoints = ((points - base.x[:, None, None]) * base.inverse[:, None]).sum(-1)
    breakpoints = xp.nan_to_num(breakpoints.reshape(len(indices), -1), posinf=0, neginf=0)
    integrand = build_integrand(base)

    def integrate(rows: Array) -> Estimate:
        return integrate_adaptive(integrand, rows, rule.size, target_error, breakpoints[rows])

    chunk_size = _MAX_CHUNK_SIZE // (9 * (rule.size + breakpoints.shape[1]) * laplace.x.shape[1])
    value, deterministic_error, _ = map_in_chunks(
        integrate, xp.arange(len(indices)), max(chunk_size, 1)
    )
    is_first = np.arange(mode_count) == 0
    value = xp.where(is_first, (value + base.log_volume)[:, None], -np.inf)
    return Estimate.from_deterministic(
        value.ravel(), (is_first * deterministic_error[:, None]).ravel()
    )


def _rank_modes(values: Array) -> Array:
    """Return the flat indices [slice, mode] by decreasing value. Eagerly, -inf is trimmed."""
    xp = get_namespace()
    count = resolve_size(xp.maximum((values > -np.inf).sum(1).max(), 1), None)
    order = xp.argsort(-values, axis=1)[:, :count]
    return order + values.shape[1] * np.arange(len(values))[:, None]
