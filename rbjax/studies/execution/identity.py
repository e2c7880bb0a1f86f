"""Decides whether two runs are the same study, by comparing what they compute.

A study has a description (its settings and some log densities of its model) and reference
replicates (their fingerprints and scores). Both are compared within tolerances, so the identity
does not depend on the hardware, the device count, or the versions of the libraries.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.belief.belief import Belief
from rbjax.errors import InputError
from rbjax.model.model import Model
from rbjax.model.predictive.simulation import evaluate_at_coordinates
from rbjax.numerics.backend import Array, ArrayInput, get_float_dtype, get_namespace, is_double
from rbjax.numerics.batching import take_rows
from rbjax.studies.execution.executor import compile_for_host

# Relative differences that another CPU or a GPU can cause, in float64 and in float32.
_ROUNDING = {True: 1e-6, False: 1e-3}
# Belief fingerprints this close show that the same approximation was used.
_SAME_METHOD_TOLERANCE = 1e-10
# With the same approximation, a score may differ by this fraction of its mean absolute deviation.
_SAME_METHOD_SCORE_TOLERANCE = 1e-4
# The fraction of replicates that may fail in one run only, or have other data in float32.
_MAX_MISMATCH_FRACTION = 0.01
# Sums over a stack are computed in float64 on the host, so only their order of addition varies.
_STACK_SUM_TOLERANCE = 1e-12
_MAX_REFERENCE_SIZE = 1 << 20  # numbers stored from the first block
_MIN_REFERENCE_COUNT = 256
_MAX_EXTREME_COUNT = 32  # replicates stored from each later block
_PROBE_RADII = (0.1, 0.3, 1.0, 1.0, 2.0, 2.0, 4.0, 8.0)  # in unconstrained coordinates
_MAX_FINGERPRINT_TERM = 1e12  # larger entries of a belief are sentinels


class Reference(NamedTuple):
    """Replicates that are stored so that a later run can recompute them."""

    indices: Array  # [replicate]
    fingerprints: Array  # [replicate, belief or data or ψ]; NaN where the replicate failed
    scores: Array  # [replicate, element]


def attach_fingerprint(score: Callable[[Belief, Any], Any]) -> Callable[[Belief, Any], Any]:
    """Return a function that gives `score` and a real-valued fingerprint of the replicate."""

    def compute_score_and_fingerprint(belief: Belief, replicate: Any) -> tuple[Any, Array]:
        xp, result = get_namespace(), score(belief, replicate)
        if not jax.tree.leaves(result):
            raise InputError("score must return a number, an array or a pytree of them.")

        def sum_finite(values: ArrayInput) -> Array:
            values = xp.ravel(xp.asarray(values, get_float_dtype()))
            values = xp.where(abs(values) < _MAX_FINGERPRINT_TERM, values, 0)
            return (values * _build_weights(values.size).astype(values.dtype)).sum()

        # The scalars of a belief, such as its normalising constant, are computed in any case.
        scalars = [x for x in jax.tree.leaves(belief) if getattr(x, "shape", None) == ()]
        scalars = [x for x in scalars if jnp.issubdtype(x.dtype, jnp.floating)]
        parts = [scalars], jax.tree.leaves(replicate.data), jax.tree.leaves(replicate.psi)
        return result, xp.asarray([sum(map(sum_finite, part)) for part in parts], get_float_dtype())

    return compute_score_and_fingerprint


def _build_weights(count: int) -> Array:
    """Return distinct weights in [1, 2), so that a weighted sum changes under a permutation."""
    return 1 + np.arange(count) * (5**0.5 - 1) / 2 % 1


def compute_probe_log_densities(model: Model, data: Any) -> Array:
    """Return [point, log likelihood or site's log prior] at fixed points, for stacked `data`."""

    def evaluate(index: Array, radius: Array, data: Any) -> Array:
        point = evaluate_at_coordinates(model, lambda i: radius * jnp.cos(i + 2.0 * index), data)
        return jnp.append(point.log_likelihood, point.log_priors)

    indices = np.arange(len(_PROBE_RADII), dtype=np.int32)
    arguments = indices, np.array(_PROBE_RADII, get_float_dtype()), take_rows(data, indices)
    return compile_for_host(jax.vmap(evaluate), *arguments)(*arguments)


def compute_stack_sums(stack: Any) -> list[list[float]]:
    """Return weighted sums over data sets: [values or absolute values, element of a data set]."""
    sums = []
    for leaf in jax.tree.leaves(stack):
        rows = np.nan_to_num(leaf.reshape(len(leaf), -1).astype(float), nan=0, posinf=0, neginf=0)
        weights = _build_weights(len(rows))
        sums.append([weights @ rows, weights @ abs(rows)])
    return np.concatenate(sums, 1).tolist()


def build_reference(indices: Array, fingerprints: Array, leaves: list[Array]) -> Reference:
    scores = np.concatenate([leaf.reshape(len(indices), -1) for leaf in leaves], 1, dtype=float)
    return Reference(indices, np.asarray(fingerprints, float), scores)


def select_reference(block: Reference) -> Reference:
    """Select the replicates to store: all of the first block, and the extremes of a later one.

    The extremes of the scores, the data and ψ are where a rare event shows.
    """
    if block.indices[0] == 0:
        count = max(_MAX_REFERENCE_SIZE // max(block.scores.shape[1], 1), _MIN_REFERENCE_COUNT)
        return Reference(*(field[:count] for field in block))
    rows = np.flatnonzero(~np.isnan(block.fingerprints[:, 0]))
    if len(rows):
        columns = np.hstack([block.scores, block.fingerprints[:, 1:]])[rows]
        rows = rows[np.unique([columns.argmax(0), columns.argmin(0)])[:_MAX_EXTREME_COUNT]]
    return Reference(*(field[rows] for field in block))


def find_description_difference(stored: dict[str, Any], actual: dict[str, Any]) -> str | None:
    """Describe the first difference between two descriptions, or return None."""
    for name, value in actual["settings"].items():
        if stored["settings"][name] != value:
            return f"{name} is {value}, and was {stored['settings'][name]}"
    old_sums, new_sums = (np.array(each["stack_sums"]) for each in (stored, actual))
    if old_sums.shape != new_sums.shape or (
        new_sums.size and (abs(old_sums - new_sums) > _STACK_SUM_TOLERANCE * new_sums[1]).any()
    ):
        return "the data sets differ"
    old, new = (np.array(each["log_densities"]) for each in (stored, actual))
    if old.shape != new.shape or not _is_close(old, new).all():
        return "the log prior or the log likelihood differs"
    return None


def find_reference_difference(stored: Reference, actual: Reference, tolerance: float) -> str | None:
    """Describe how recomputed replicates differ from stored ones, or return None.

    Args:
        tolerance: The study's bound on the error of a log ratio.
    """
    old_failed, new_failed = (np.isnan(each.fingerprints[:, 0]) for each in (stored, actual))
    if (old_failed != new_failed).mean() > _MAX_MISMATCH_FRACTION:
        return f"{new_failed.sum()} reference replicates fail, and {old_failed.sum()} did"
    rows = np.flatnonzero(~old_failed & ~new_failed)
    if not len(rows):
        return None
    old, new = stored.fingerprints[rows], actual.fingerprints[rows]
    has_same_input = _is_close(old[:, 1:], new[:, 1:]).all(1)
    # In float32, rounding decides some discrete draws.
    if (~has_same_input).mean() > (0 if is_double() else _MAX_MISMATCH_FRACTION):
        index = stored.indices[rows[has_same_input.argmin()]]
        return f"the data or the true psi of replicate {index} differ"
    has_same_method = np.abs(old - new)[:, 0] <= _SAME_METHOD_TOLERANCE * (1 + np.abs(new[:, 0]))
    has_same_method &= is_double() or np.array_equal(old, new)
    rows, has_same_method = rows[has_same_input], has_same_method[has_same_input]
    row = _find_score_difference(
        stored.scores[rows], actual.scores[rows], has_same_method, tolerance
    )
    return None if row is None else f"the score of replicate {stored.indices[rows[row]]} differs"


def _find_score_difference(
    old: Array, new: Array, has_same_method: Array, tolerance: float
) -> int | None:
    """Return a row at which scores [replicate, element] differ significantly, or None.

    Where the approximation is the same, each score must agree. Elsewhere the log ratios can differ
    by twice `tolerance`, which moves a smooth score a little and flips a few indicators. There the
    mean absolute difference must be a correspondingly small part of the mean absolute deviation.
    """
    old, new = (
        np.hstack([np.where(np.isfinite(x), x, 0), np.isnan(x) + 2.0 * np.isinf(x) * (x > 0)])
        for x in (old, new)
    )
    deviation = np.maximum(*(abs(x - np.median(x, 0)).mean(0) for x in (old, new)))
    rounding = _ROUNDING[is_double()]
    relative_tolerance = np.where(has_same_method, rounding, max(rounding, tolerance / 10))
    excess = np.maximum(abs(old - new) - relative_tolerance[:, None] * abs(new), 0)
    is_different = (excess > _SAME_METHOD_SCORE_TOLERANCE * deviation).any(1) & has_same_method
    if is_different.any():
        return int(is_different.argmax())
    # The largest difference is exempt: one flip is too many for a rare event's deviation.
    is_shifted = (excess.sum(0) - excess.max(0)) / len(excess) > 2 * tolerance * deviation
    return int(excess[:, is_shifted.argmax()].argmax()) if is_shifted.any() else None


def _is_close(old: Array, new: Array) -> Array:
    """Compare [row, column] arrays, relative to each value and to its column's typical size."""
    rounding = _ROUNDING[is_double()]
    typical_size = np.median(np.where(np.isfinite(new), np.abs(new), 0), 0)
    return np.isclose(old, new, rounding, rounding * typical_size, equal_nan=True)
