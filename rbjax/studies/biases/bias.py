"""How often a design gives misleading evidence (Evans and Guo, arXiv 1903.01696)."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from rbjax.belief.belief import Belief
from rbjax.belief.discrete import DiscreteBelief
from rbjax.inference.infer import infer
from rbjax.model.inputs import as_array, as_scalar, check_input
from rbjax.model.model import Model
from rbjax.model.quantity import Psi
from rbjax.numerics.backend import Array, ArrayLike, is_double
from rbjax.replicates import as_count, as_key
from rbjax.studies.biases.bias_search import (
    SCREENING_TOLERANCE,
    Candidates,
    list_base_candidates,
    screen_candidates,
    select_worst_candidates,
)
from rbjax.studies.execution.stages import PILOT_COUNT, Replicate
from rbjax.studies.results import Study, count_failures, report_failures
from rbjax.studies.sampling import Fixed, ReplicateSampler
from rbjax.studies.simulation import (
    build_evaluator,
    build_job,
    run_study,
    run_unchecked,
    split_options,
    use_eager_precision,
)
from rbjax.studies.summaries import build_prior_quadrature

_TIE_TOLERANCE = 1e-9  # a log ratio this near 0 is evidence neither way, and counts in both biases
_PRIOR_NODE_COUNT = 12
_DEFAULT_DISTANCES = 1, 2


def bias_against(
    model: Model,
    psi: Psi,
    at: ArrayLike | None = None,
    *,
    replicates: int = 10_000,
    key: Any = None,
    fixed: Fixed = None,
    double: bool | None = None,
    **options: Any,
) -> Study:
    """Return the probability of no evidence for `at` when it is true: M(RB(at) ≤ 1 | ψ = at).

    Other parameters are drawn from their prior given ψ. Without `at` it is the bias for estimation:
    the prior mean of that, which is one less the prior coverage of the plausible region. The
    options are those of `study`.
    """
    with use_eager_precision(double):
        at = None if at is None else as_scalar(at, "at")

        def score(belief: Belief, replicate: Replicate) -> Array:
            return belief.log_ratio(replicate.psi if at is None else at) <= _TIE_TOLERANCE

        sampler = ReplicateSampler(model, psi, fixed, at)
        return run_study(
            sampler, score, "bias against", replicates, key, is_pointwise=True, **options
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BiasInFavor(Study):
    """The bias in favor, with the probabilities at some pairs of a hypothesis and a true value.

    `mean` is the rate at the worst pair. Separate replicates select that pair, so that selection
    does not inflate it, and a nearly tied pair can show a higher rate.

    Attributes:
        hypotheses: The value whose evidence was assessed, for each pair.
        truths: The true value of ψ in each pair.
        rates: The probability of no evidence against the hypothesis, in each pair.
    """

    hypotheses: Array | None = None
    truths: Array | None = None
    rates: Array | None = None


def bias_in_favor(
    model: Model,
    psi: Psi,
    at: ArrayLike | None = None,
    delta: ArrayLike | None = None,
    *,
    replicates: int = 10_000,
    key: Any = None,
    distances: Sequence[float] | None = None,
    fixed: Fixed = None,
    double: bool | None = None,
    **options: Any,
) -> BiasInFavor:
    """Estimate the maximum probability of no evidence against `at`, for |ψ − at| ≥ `delta`.

    With `at=None` it is the bias for estimation: the prior mean of that. The other options are
    those of `study`.

    Args:
        replicates: How many to run at each true value in `truths`.
        distances: Restricts a continuous ψ to these multiples of `delta` on each side. By default
            the prior's whole range is searched, and `truths` has the multiples 1 and 2 and the
            worst value.
    """
    with use_eager_precision(double):
        check_input(delta is not None, "Give delta, the least difference in ψ that matters.")
        delta, key = as_scalar(delta, "delta"), as_key(key)
        replicates = as_count(replicates, "replicates")
        check_input(0 < delta < np.inf, f"delta must be positive and finite, not {delta}.")
        multiples = np.ravel(
            as_array(_DEFAULT_DISTANCES if distances is None else distances, "distances")
        )
        check_input(multiples.size and (multiples >= 1).all(), "distances must be at least 1.")
        settings, keep, run_options = split_options({**options, "is_pointwise": True})
        sampler = ReplicateSampler(model, psi, fixed)
        belief = infer(
            model, sampler.example, psi, tolerance=SCREENING_TOLERANCE, double=is_double()
        )
        if at is None:
            hypotheses, weights = build_prior_quadrature(belief, _PRIOR_NODE_COUNT)
        else:
            hypotheses, weights = as_scalar(at, "at")[None], np.ones(1)
            belief.log_ratio(hypotheses)  # raises for a value outside the support
        candidates, is_complete = list_base_candidates(belief, hypotheses, delta, multiples)
        if not is_complete and (distances is None or isinstance(belief, DiscreteBelief)):
            candidates = screen_candidates(sampler, belief, hypotheses, delta, candidates)
        pair_hypotheses = hypotheses[candidates.hypothesis_indices]

        def score(belief: Belief, replicate: Replicate) -> Array:
            value = jnp.asarray(pair_hypotheses)[replicate.group] if at is None else hypotheses[0]
            return belief.log_ratio(value) >= -_TIE_TOLERANCE

        sampler = sampler.condition(candidates.truths)
        evaluator = build_evaluator(sampler, score, settings, _list_pilot_groups(candidates))
        is_worst, is_unresolved = select_worst_candidates(evaluator, candidates, replicates, key)
        groups = np.flatnonzero(candidates.is_base | is_worst | is_unresolved)
        groups = groups[np.lexsort([candidates.truths[groups], pair_hypotheses[groups]])]
        job = build_job(evaluator, groups, replicates, key, keep)
        rates, _ = run_unchecked(dataclasses.replace(job, label="rate"), run_options)
        indices, is_worst = candidates.hypothesis_indices[groups], is_worst[groups]
        worst_weights = weights[indices[is_worst]]
        result = BiasInFavor(
            *(rates.values, rates.replicates, rates.reruns, rates.failures),
            mean=worst_weights @ rates.mean[is_worst],
            stderr=np.linalg.norm(worst_weights * rates.stderr[is_worst]),
            label="bias in favor",
            hypotheses=pair_hypotheses[groups],
            truths=candidates.truths[groups],
            rates=rates.mean,
        )
        shift = _bound_failure_shift(rates, indices, weights)
        report_failures(result, shift != 0 and not shift < result.stderr)
    return result


def _list_pilot_groups(candidates: Candidates) -> Array:
    """Alternate between the base candidates, which get most replicates, and all candidates."""
    base, count = np.flatnonzero(candidates.is_base), PILOT_COUNT // 2
    spaced = [
        np.resize(groups, count)
        if len(groups) <= count
        else groups[np.arange(count) * len(groups) // count]
        for groups in (base, np.arange(len(candidates.truths)))
    ]
    return np.stack(spaced, 1).ravel()


def _bound_failure_shift(rates: Study, hypothesis_indices: Array, weights: Array) -> float:
    """Return the most that the failed replicates could change the weighted sum of maxima."""
    failed_fractions = count_failures(rates, len(rates.mean)) * len(rates.mean) / rates.replicates
    observed = np.nan_to_num(rates.mean)
    lower = observed * (1 - failed_fractions)
    maxima = np.zeros((len(weights), 3))
    np.maximum.at(
        maxima, hypothesis_indices, np.stack([lower, observed, lower + failed_fractions], 1)
    )
    return np.diff(weights @ maxima).max()
