"""Risks, unbiasedness and coverage by simulation.

Each is over the prior, or frequentist with `fixed=` or `given=`. The other options are those of
`study`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from rbjax.belief.belief import Belief, as_content
from rbjax.belief.region import Region
from rbjax.decision.loss import Loss, find_containing_cells
from rbjax.decision.losses import QuadraticLoss
from rbjax.errors import InputError
from rbjax.model.model import Model
from rbjax.model.quantity import Psi
from rbjax.numerics.backend import Array, ArrayInput, ArrayLike, get_namespace, is_tracing
from rbjax.studies.execution.executor import compile_for_host
from rbjax.studies.execution.stages import Replicate
from rbjax.studies.results import Study
from rbjax.studies.sampling import Fixed, ReplicateSampler
from rbjax.studies.simulation import run_study, study, use_eager_precision
from rbjax.studies.summaries import posterior_mean

Estimator = Callable[[Belief, Any], Array]
AnyLoss = Loss | Callable[[Array, Array], Array] | None

_ESTIMATORS: dict[str, Estimator] = {
    "lrse": lambda belief, data: belief.lrse,
    "map": lambda belief, data: belief.map,
    "mean": lambda belief, data: posterior_mean(belief),
}


def risk(
    model: Model, psi: Psi, loss: AnyLoss = None, estimators: Any = None, **options: Any
) -> Study:
    """Return the mean loss of each of some estimators, all on the same simulated data.

    Args:
        loss: An `rb.Loss`, or a JAX function `loss(psi, action)`. By default it is quadratic.
        estimators: Names among "lrse", "map" and "mean", or a dict of those and of JAX functions
            `estimator(belief, data)`. By default, those three.
        width: For a continuous ψ under a loss on cells, their width. `span` and `capacity` are as
            for `Belief.cells`.
    """
    return _compare_estimators(model, psi, loss, estimators, False, **options)


def unbiasedness(
    model: Model, psi: Psi, loss: AnyLoss = None, estimators: Any = None, **options: Any
) -> Study:
    """Return each estimator's margin E L(ψ′, δ) − E L(ψ, δ), for an independent prior draw ψ′.

    An estimator is Bayesian unbiased if its margin is at least 0. The arguments are as for `risk`.
    """
    return _compare_estimators(model, psi, loss, estimators, True, **options)


def _compare_estimators(
    model: Model,
    psi: Psi,
    loss: AnyLoss,
    estimators: Any,
    returns_margin: bool,
    *,
    replicates: int = 10_000,
    key: Any = None,
    fixed: Fixed = None,
    given: ArrayInput | None = None,
    width: ArrayInput | None = None,
    span: ArrayInput | None = None,
    capacity: int | None = None,
    double: bool | None = None,
    **options: Any,
) -> Study:
    rules = _parse_estimators(estimators)
    if not (loss is None or isinstance(loss, Loss) or callable(loss)):
        raise InputError(f"loss must be an rb.Loss or a function of ψ and an action, not {loss!r}.")

    def compute_loss(belief: Belief, truth: Array, action: Array) -> Array:
        xp = get_namespace()
        truth, action = (xp.asarray(x, float) for x in (truth, action))
        if loss is None or isinstance(loss, QuadraticLoss):
            return (truth - action) ** 2
        if not isinstance(loss, Loss):
            return loss(truth, action)
        cells = belief.cells(width, span, capacity=capacity)
        is_true_cell = find_containing_cells(cells, truth[None])
        cost = xp.where(is_true_cell, loss.costs(cells, action[None]), 0.0).sum()
        return xp.where(is_true_cell.any(), cost, np.nan)

    def score(belief: Belief, replicate: Replicate) -> dict[str, Array]:
        actions = {name: rule(belief, replicate.data) for name, rule in rules.items()}
        losses = {
            name: compute_loss(belief, replicate.psi, action) for name, action in actions.items()
        }
        if not returns_margin:
            return losses

        draw = sampler.draw_independent_psi
        independent_psi = (draw if is_tracing() else compile_for_host(draw, replicate.key))(
            replicate.key
        )
        return {
            name: compute_loss(belief, independent_psi, actions[name]) - losses[name]
            for name in rules
        }

    with use_eager_precision(double):
        sampler = ReplicateSampler(model, psi, fixed, given)
        return run_study(sampler, score, "score", replicates, key, **options)


def _parse_estimators(estimators: Any) -> dict[str, Estimator]:
    rules = list(_ESTIMATORS) if estimators is None else estimators
    if isinstance(rules, str) or callable(rules):
        rules = {rules if isinstance(rules, str) else "estimator": rules}
    rules = rules if isinstance(rules, Mapping) else {str(name): name for name in rules}
    for rule in rules.values():
        if not (callable(rule) or (isinstance(rule, str) and rule in _ESTIMATORS)):
            raise InputError(f"An estimator is a function or one of {list(_ESTIMATORS)}: {rule!r}.")
    return {name: rule if callable(rule) else _ESTIMATORS[rule] for name, rule in rules.items()}


def coverage(
    model: Model,
    psi: Psi,
    gamma: ArrayLike = 0.95,
    regions: Mapping[str, Callable[[Belief], Region]] | None = None,
    **options: Any,
) -> Study:
    """Estimate the coverage of the true ψ, the mean size and the mean prior content of regions.

    The size is its length, or for a discrete ψ its number of values.

    Args:
        regions: Functions from a belief to a region, by name. By default they are the plausible
            region, and the credible and hpd regions of content γ.
    """
    gamma, _ = as_content(gamma)
    region_builders = regions or {
        "plausible": Belief.plausible_region,
        "credible": lambda belief: belief.credible_region(gamma),
        "hpd": lambda belief: belief.hpd_region(gamma),
    }

    def summarize_region(region: Region, truth: Array) -> dict[str, Array]:
        size = jnp.nansum(jnp.diff(region.intervals))
        if region.values is not None:
            is_unbounded = jnp.isinf(region.intervals).any()
            size = jnp.where(is_unbounded, jnp.inf, (region.values == region.values).sum())
        return {"coverage": region.contains(truth), "size": size, "prior": region.prior_content}

    def score(belief: Belief, truth: Array) -> dict[str, Any]:
        return {
            name: summarize_region(build(belief), truth) for name, build in region_builders.items()
        }

    return study(model, psi, score, **options)
