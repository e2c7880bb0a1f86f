"""Finds the true value of ψ at which a hypothesis most often has no evidence against it.

That rate is the integral of m(x | ψ) over the data sets x that favor the hypothesis. For one such
x, m(x | ψ) is proportional to RB(ψ | x). So the ratio curves of a few such data sets show where in
the prior's range the rate can be high, and how fast it can vary there. Successive halving then
selects among those candidates by simulation.
"""

import contextlib
import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np

from rbjax.belief.belief import Belief
from rbjax.belief.continuous import ContinuousBelief
from rbjax.errors import AccuracyError
from rbjax.inference.infer import infer
from rbjax.model.inputs import check_input
from rbjax.numerics.backend import Array, is_double
from rbjax.numerics.batching import take_rows
from rbjax.studies.execution.evaluator import ReplicateEvaluator
from rbjax.studies.execution.runner import RunOptions
from rbjax.studies.execution.stages import PILOT_COUNT
from rbjax.studies.sampling import ReplicateSampler, build_rows
from rbjax.studies.simulation import build_job, run_unchecked
from rbjax.studies.summaries import (
    build_prior_quadrature,
    compute_prior_quantiles,
    get_support_bounds,
    tabulate_log_ratio,
)

SCREENING_TOLERANCE = 0.05
_TAIL_PROBABILITY = 1e-6  # of the prior, beyond each end of the range that is searched
_BOUND_OFFSET = 1e-6  # in units of delta: a bound of the support stands for its limit
_MAX_ENUMERATED_PAIRS = 400
_DATA_SETS_PER_HYPOTHESIS = 6, 24  # with many hypotheses, and with one
_PRIOR_DATA_SET_COUNT = 48
_NEAREST_PRIOR_DRAW_COUNT = 4
_POINTS_AROUND_PRIOR_DRAW = 9
_MIN_FAVORING_LOG_RATIO = -1.0
# For a normal likelihood these two space the candidates by a sixth of a standard error, which
# loses under 0.002 of the rate.
_CURVE_POWER, _FEATURE_RADIUS = 0.25, 0.04
_DOMINATION_MARGIN = 0.5  # in log likelihood; allows for data sets that were not drawn
_LOG_ZERO = -1e4
_FIRST_ROUND_FRACTION, _LAST_ROUND_FRACTION = 1 / 32, 1 / 2  # of `replicates`, for each candidate
_MIN_FIRST_ROUND_COUNT = 32
_ELIMINATION_Z_SCORE = 3.0
_MIN_SURVIVOR_COUNT = 4
_SEARCH_STREAM = 1 << 31  # above every replicate index


class Candidates(NamedTuple):
    """Pairs of a hypothesis and a true value. Ties go to the earlier pair."""

    hypothesis_indices: Array
    truths: Array
    is_base: Array  # reported whether or not it is the worst


class _Curve(NamedTuple):
    """The ratio curve of one simulated data set."""

    truth: float
    values: Array
    log_ratios: Array

    def interpolate(self, values: Array) -> Array:
        return np.asarray(np.interp(values, self.values, self.log_ratios, _LOG_ZERO, _LOG_ZERO))


def _is_distant(truths: Array, hypotheses: Array, delta: Array) -> Array:
    return np.abs(truths - hypotheses) >= delta * (1 - 1e-9)


def list_base_candidates(
    belief: Belief, hypotheses: Array, delta: Array, multiples: Array
) -> tuple[Candidates, bool]:
    """Return the pairs that are always simulated, and whether there are no other pairs.

    They are the `multiples` of `delta` for a continuous ψ. For a discrete ψ they are all its
    values, or the nearest on each side where there are many.
    """
    if isinstance(belief, ContinuousBelief):
        (lower, upper), offset = get_support_bounds(belief), _BOUND_OFFSET * delta
        truths = hypotheses[:, None] + delta * np.r_[-multiples[::-1], multiples]
        is_listed, is_complete = (truths > lower - offset) & (truths < upper + offset), False
        truths = np.clip(truths, lower + offset, upper - offset)
    else:
        values, masses = build_prior_quadrature(belief, 0)
        truths = np.broadcast_to(values, (len(hypotheses), len(values)))
        is_distant = _is_distant(truths, hypotheses[:, None], delta)
        is_listed = is_distant & (masses > _TAIL_PROBABILITY)
        if is_listed.sum() > _MAX_ENUMERATED_PAIRS or not is_listed.any():
            below, above = (
                is_distant & (sign * (truths - hypotheses[:, None]) > 0) for sign in (-1, 1)
            )
            is_listed = below & (below.cumsum(1) == below.sum(1, keepdims=True))
            is_listed |= above & (above.cumsum(1) == 1)
        is_complete = bool((is_listed == is_distant).all())
    check_input(
        is_listed.any(), f"No value of {belief.name} is as far as {delta:g} from the hypothesis."
    )
    indices = is_listed.nonzero()[0]
    return Candidates(indices, truths[is_listed], np.ones(len(indices), bool)), is_complete


def screen_candidates(
    sampler: ReplicateSampler, belief: Belief, hypotheses: Array, delta: Array, base: Candidates
) -> Candidates:
    """Add the true values at which the rate could exceed that at every base candidate."""
    is_continuous = isinstance(belief, ContinuousBelief)
    bounds: Array = np.array([-np.inf, np.inf])
    centers = hypotheses
    if isinstance(belief, ContinuousBelief):
        bounds = compute_prior_quantiles(
            belief, np.array([_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY])
        )
        (lower, upper), offset = get_support_bounds(belief), _BOUND_OFFSET * delta
        centers = np.clip(hypotheses, lower + offset, upper - offset)
    count = _DATA_SETS_PER_HYPOTHESIS[len(hypotheses) == 1] * len(hypotheses)
    curves = _simulate_curves(sampler.condition(centers), count)
    # With fixed parameters the data do not follow m(x | ψ), so the curves can be displaced from
    # the truths that generate them. Data from the whole prior show where.
    has_fixed = sampler.is_fixed.any()
    prior_curves = _simulate_curves(sampler, _PRIOR_DATA_SET_COUNT) if has_fixed else []
    curves = curves + prior_curves
    prior_curves = sorted(prior_curves, key=lambda curve: curve.truth)
    indices, truths = [base.hypothesis_indices], [base.truths]
    for index in np.unique(base.hypothesis_indices):
        center, base_truths = centers[index], base.truths[base.hypothesis_indices == index]
        favoring = [
            curve
            for curve in curves
            if np.isclose(curve.truth, center, 1e-5, 0)
            or curve.interpolate(center) >= _MIN_FAVORING_LOG_RATIO
        ]
        is_eligible = functools.partial(_is_distant, hypotheses=hypotheses[index], delta=delta)
        values = _list_informative_values(favoring or curves, bounds)
        values = values[is_eligible(values)]
        if not has_fixed:
            values = values[~_is_dominated(favoring or curves, values, base_truths)]
        values = values[np.argsort(abs(values - center), kind="stable")]
        values = _drop_equivalent_values(favoring or curves, values, base_truths)
        extra = np.unique(_list_values_near_prior_draws(prior_curves, center, is_continuous))
        extra = extra[is_eligible(extra) & ~np.isin(extra, np.r_[base_truths, values])]
        truths.append(np.r_[values, extra])
        indices.append(np.full(len(truths[-1]), index))
    is_base = np.arange(sum(map(len, truths))) < len(base.truths)
    return Candidates(np.concatenate(indices), np.concatenate(truths), is_base)


def _simulate_curves(sampler: ReplicateSampler, count: int) -> list[_Curve]:
    curves = []
    for start in range(0, count, PILOT_COUNT):
        rows = build_rows(slice(start, start + PILOT_COUNT), sampler.groups)
        replicates = sampler.load_replicates(jax.random.key(0), rows)
        for row in range(min(PILOT_COUNT, count - start)):
            data, truth = take_rows((replicates.data, replicates.psi), row)
            with contextlib.suppress(AccuracyError):  # the other data sets are enough
                options = {"tolerance": SCREENING_TOLERANCE, "double": is_double()}
                belief = infer(sampler.model, data, sampler.psi, **options)
                curves.append(_Curve(float(truth), *tabulate_log_ratio(belief)))
    if not curves:
        raise AccuracyError(f"None of {count} simulated data sets could be analysed.")
    return curves


def _compute_features(curves: list[_Curve], values: Array) -> Array:
    """Return (RB / max RB)**power as [value, curve]. Values with equal rows have equal rates."""
    columns = [curve.interpolate(values) - curve.log_ratios.max() for curve in curves]
    return np.exp(_CURVE_POWER * np.stack(columns, 1))


def _list_informative_values(curves: list[_Curve], bounds: Array) -> Array:
    """Return values within `bounds`, evenly spaced in the total variation of the features."""
    values = np.unique(np.concatenate([curve.values for curve in curves]))
    values = values[(values >= bounds[0]) & (values <= bounds[1])]
    changes = abs(np.diff(_compute_features(curves, values), axis=0, prepend=0)).max(1, initial=0)
    return values[np.diff(changes.cumsum() // (_FEATURE_RADIUS / 4), prepend=0) > 0]


def _is_dominated(curves: list[_Curve], values: Array, competitors: Array) -> Array:
    """Return where one of `competitors` gives every data set a clearly higher likelihood."""
    gains = np.stack([c.interpolate(competitors) - c.interpolate(values)[:, None] for c in curves])
    return (gains.min(0) > _DOMINATION_MARGIN).any(1)


def _drop_equivalent_values(curves: list[_Curve], values: Array, competitors: Array) -> Array:
    """Keep each value whose features differ from zero and from all earlier values' features."""
    kept_features = [np.zeros(len(curves)), *_compute_features(curves, competitors)]
    is_kept = np.zeros(len(values), bool)
    for index, features in enumerate(_compute_features(curves, values)):
        if abs(features - kept_features).max(1).min() > _FEATURE_RADIUS:
            is_kept[index] = True
            kept_features.append(features)
    return values[is_kept]


def _list_values_near_prior_draws(
    curves: list[_Curve], hypothesis: Array, is_continuous: bool
) -> Array:
    """Return values around the truths, in increasing order, whose data favor `hypothesis` most."""
    if not curves:
        return np.zeros(0)
    best = np.argsort([-curve.interpolate(hypothesis) for curve in curves], kind="stable")
    offsets = np.linspace(-1, 1, _POINTS_AROUND_PRIOR_DRAW if is_continuous else 3)
    ranks = (best[:_NEAREST_PRIOR_DRAW_COUNT, None] + offsets).ravel()
    return np.interp(ranks, np.arange(len(curves)), [curve.truth for curve in curves])


def select_worst_candidates(
    evaluator: ReplicateEvaluator, candidates: Candidates, replicates: int, key: Array
) -> tuple[Array, Array]:
    """Select each hypothesis's highest rate by successive halving on common random numbers.

    Its replicates are independent of those of the final study, so the selection cannot inflate
    that study's estimate.

    Returns:
        Masks of the selected candidates, and of those whose failed replicates could hide a higher
        rate.
    """
    indices = candidates.hypothesis_indices
    is_worst, is_unresolved = np.zeros((2, len(indices)), bool)
    rates, upper_bounds = np.zeros((2, len(indices)))
    active, outcomes = np.arange(len(indices)), np.zeros((0, len(indices)), bool)
    failure_counts = np.zeros(len(indices))
    first_count = max(int(replicates * _FIRST_ROUND_FRACTION), _MIN_FIRST_ROUND_COUNT)
    last_count = max(int(replicates * _LAST_ROUND_FRACTION), first_count)
    final_count = replicates * int(candidates.is_base.sum())
    while True:
        is_undecided = np.bincount(indices[active])[indices[active]] > 1
        is_worst[active[~is_undecided]] = True
        active, outcomes = active[is_undecided], outcomes[:, is_undecided]
        if not len(active):
            break
        count = max(len(outcomes), first_count)
        round_key = jax.random.fold_in(key, np.uint32(_SEARCH_STREAM + len(outcomes)))
        job = build_job(evaluator, active, count, round_key, keep=True, share_keys=True)
        job = dataclasses.replace(job, planned_count=final_count)
        values = run_unchecked(job, RunOptions(progress=False))[0].values
        outcomes = np.concatenate([outcomes, values == 1])
        failure_counts[active] += np.isnan(values).sum(0)
        rates[active] = outcomes.mean(0)
        upper_bounds[active] = rates[active] + failure_counts[active] / len(outcomes)
        survives = np.zeros(len(active), bool)
        for index in np.unique(indices[active]):
            columns = np.flatnonzero(indices[active] == index)
            survivors = _rank_survivors(outcomes[:, columns])
            survives[columns[survivors[: 1 if 2 * len(outcomes) > last_count else None]]] = True
        active, outcomes = active[survives], outcomes[:, survives]
    for worst in np.flatnonzero(is_worst):
        competitors = np.flatnonzero((indices == indices[worst]) & (failure_counts > 0))
        if len(competitors) and upper_bounds[competitors].max() > rates[worst]:
            is_unresolved[competitors[upper_bounds[competitors].argmax()]] = True
    return is_worst, is_unresolved


def _rank_survivors(outcomes: Array) -> Array:
    """Return the better half of the columns, best first, less those that McNemar's test rejects."""
    order = np.argsort(-outcomes.sum(0), kind="stable")
    order = order[: max(len(order) // 2, _MIN_SURVIVOR_COUNT)]
    best, others = outcomes[:, order[:1]], outcomes[:, order]
    losses, wins = (best & ~others).sum(0), (others & ~best).sum(0)
    return order[losses - wins <= _ELIMINATION_Z_SCORE * np.sqrt(losses + wins)]
