"""An experiment with finitely many outcomes: a prior on cells, and the likelihood of each cell."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from rbjax.belief.belief import Belief
from rbjax.belief.cells import Cells
from rbjax.belief.discrete import DiscreteBelief, from_masses
from rbjax.belief.region import mask_invalid
from rbjax.decision.loss import get_axis_edges
from rbjax.decision.rules import cast_to_working_precision
from rbjax.errors import InputError
from rbjax.inference.infer import infer
from rbjax.model.inputs import as_array, as_arrays, check_input
from rbjax.model.model import Model, ModelDefinition, ModelOutputs, ParameterCallback
from rbjax.model.quantity import Psi
from rbjax.numerics.backend import (
    Array,
    ArrayInput,
    get_namespace,
    is_tracing,
    pytree_dataclass,
    use_precision,
)
from rbjax.numerics.batching import take_rows
from rbjax.numerics.logspace import logsumexp

_ROW_SUM_TOLERANCE = 1e-4


@pytree_dataclass
class Experiment:
    """The possible outcomes, and their probabilities for each value of ψ.

    Attributes:
        prior: The cells of ψ, before any data.
        log_likelihood: [outcome, cell]: log M_ψ(x), with nuisance parameters integrated out.
    """

    prior: Cells
    log_likelihood: Array

    @classmethod
    def from_table(cls, prior: Any, likelihood: Any, values: Any = None) -> "Experiment":
        """Build an experiment about a finite ψ.

        Args:
            prior: The probability of each value, or weights in proportion to them.
            likelihood: [value, outcome]: the probability of each outcome. Each row sums to 1.
            values: The numeric values of ψ. By default 0, 1, 2 and so on. The cells hold those of
                positive prior, in increasing order.
        """
        with use_precision():
            xp = get_namespace()
            if hasattr(prior, "reindex") and hasattr(likelihood, "reindex"):
                if set(prior.index) != set(likelihood.index):
                    raise InputError("prior and likelihood are indexed by different values.")
                likelihood = likelihood.reindex(prior.index)
            cells = from_masses(prior, prior, values).cells()
            value_count = as_array(prior, "prior").size
            table = xp.asarray(as_array(likelihood, "likelihood"), float)
            if table.ndim != 2 or len(table) != value_count:
                raise InputError(
                    f"likelihood must have a row for each of {value_count} values and a column "
                    f"for each outcome, not shape {table.shape}."
                )
            is_valid = check_input(table >= 0, "The likelihood must not be negative or NaN.")
            totals = table.sum(1, keepdims=True)
            message = "Each row of the likelihood must sum to 1: list every outcome, as a column."
            is_valid &= check_input(abs(totals - 1) < _ROW_SUM_TOLERANCE, message)
            values = (
                xp.arange(value_count) if values is None else xp.asarray(as_array(values, "values"))
            )
            rows = abs(values - cells.points[:, None]).argmin(1)
            return mask_invalid(is_valid, cls(cells, xp.log(table / totals)[rows].T))

    @classmethod
    def from_model(
        cls,
        model: Model,
        outcomes: Any,
        psi: Psi = None,
        width: ArrayInput | None = None,
        span: ArrayInput | None = None,
        *,
        tolerance: float | None = None,
    ) -> "Experiment":
        """Return an experiment from a model, by inference on every outcome. The call must be eager.

        Args:
            model: Its log likelihood must keep the terms that depend only on the data.
            outcomes: Every possible data set: a list, or a dict of arrays with a leading axis.
            psi: As for `infer`.
            width: As for `Belief.cells`. A continuous ψ needs it.
            span: As for `Belief.cells`. By default it covers every outcome's posterior.
            tolerance: As for `infer`.
        """
        if is_tracing():
            raise InputError("Call Experiment.from_model outside jit and vmap, and pass it in.")
        with use_precision():
            stack, outcome_count = _stack_outcomes(outcomes)
            data_sets = (take_rows(stack, i) for i in range(outcome_count))
            beliefs = [infer(model, data, psi, tolerance=tolerance) for data in data_sets]
            prior, log_posterior = _build_common_cells(beliefs, width, span)
            mixture = Model.from_definition(_OutcomeMixture(model.definition), model.leaves)
            outcome_belief = infer(mixture, stack, lambda index: index, tolerance=tolerance)
            log_ratios = outcome_belief.log_ratio(np.arange(outcome_count))
            joint = log_posterior + log_ratios[:, None] - np.log(outcome_count)
            error, marginal = prior.error + outcome_belief.error, logsumexp(joint, 0)
            # The posteriors average to the prior only if the outcomes and their weights are right.
            discrepancy = abs(np.exp(marginal) - np.exp(prior.log_prior)).sum()
            check_input(
                discrepancy <= 2 * error + 1e-6,
                f"The outcomes' posteriors differ from the prior by {discrepancy:.2g} on average. "
                "List every outcome once, and keep in the log likelihood the terms that depend "
                "only on the data, such as a binomial coefficient.",
            )
            log_likelihood = np.where(marginal > -np.inf, joint - marginal, -np.inf)
            return cls(dataclasses.replace(prior, error=error), log_likelihood)

    @property
    def log_predictive(self) -> Array:
        """[outcome]: log m(x), the prior predictive probability."""
        with use_precision():
            experiment = cast_to_working_precision(self)
            return logsumexp(experiment.log_likelihood + experiment.prior.log_prior[..., None, :])

    def cells(self, outcome: Any) -> Cells:
        """Return the cells after the outcome with this index."""
        with use_precision():
            outcome_count, index = self.log_likelihood.shape[-2], as_array(outcome, "outcome")
            if index.shape or index.dtype.kind != "i":
                raise InputError(f"outcome must be one index, not {outcome!r}.")
            is_valid = check_input(
                (index >= 0) & (index < outcome_count), f"outcome must be 0 to {outcome_count - 1}."
            )
            cells = build_posterior_cells(cast_to_working_precision(self))
            is_valid &= check_input(
                self.log_predictive[index] > -np.inf, "The outcome is impossible."
            )
            posterior_cells = dataclasses.replace(cells, log_posterior=cells.log_posterior[index])
            return mask_invalid(is_valid, posterior_cells)


def build_posterior_cells(experiment: Experiment) -> Cells:
    """Return cells with `log_posterior` [outcome, cell]; the prior for an impossible outcome."""
    prior, evidence = experiment.prior, experiment.log_predictive[:, None]
    ratios = get_namespace().where(evidence > -np.inf, experiment.log_likelihood - evidence, 0.0)
    return dataclasses.replace(prior, log_posterior=prior.log_prior + ratios)


@dataclasses.dataclass(frozen=True, eq=False)
class _OutcomeMixture(ModelDefinition):
    """The model with the outcome as a uniform parameter, whose posterior is then m(x)."""

    inner: ModelDefinition

    def run(
        self, leaves: dict[str, Any], data: Any, get_parameter: ParameterCallback
    ) -> ModelOutputs:
        outcome_count = len(jax.tree.leaves(data)[0])
        index = get_parameter(
            "the outcome", constraints.integer_interval(0, outcome_count - 1), (), False
        )
        outputs = self.inner.run(
            leaves, jax.tree.map(lambda x: jnp.asarray(x)[index], data), get_parameter
        )
        return outputs._replace(theta=index, checks={}, observed={})


def _stack_outcomes(outcomes: Any) -> tuple[Any, int]:
    try:
        if isinstance(outcomes, Mapping):
            stack = as_arrays(dict(outcomes), "outcomes")
        else:
            rows = outcomes.to_numpy() if hasattr(outcomes, "to_numpy") else outcomes
            stack = jax.tree.map(lambda *x: np.stack(x), *(as_arrays(x, "outcomes") for x in rows))
        (outcome_count,) = {len(leaf) for leaf in jax.tree.leaves(stack)}
    except (TypeError, ValueError) as error:
        raise InputError(f"outcomes must be a list of data sets of one shape: {error}") from None
    if outcome_count < 2:
        raise InputError("An experiment needs two or more outcomes.")
    return stack, outcome_count


def _build_common_cells(
    beliefs: list[Belief], width: ArrayInput | None, span: ArrayInput | None
) -> tuple[Cells, Array]:
    """Return one partition for all outcomes, and the log posterior masses [outcome, cell]."""
    if isinstance(beliefs[0], DiscreteBelief):
        beliefs = _extend_to_common_values(beliefs)
    partitions = [belief.cells(width, span) for belief in beliefs]
    if span is None and not _have_same_edges(partitions) and partitions[0].points.ndim == 1:
        cuts = np.concatenate([cells.edges[:-1][~cells.tail] for cells in partitions])
        partitions = [belief.cells(width, (cuts.min(), cuts.max() + width)) for belief in beliefs]
    if not _have_same_edges(partitions):
        raise InputError("The outcomes need cells over different ranges. Give a span.")
    prior = dataclasses.replace(
        partitions[0],
        log_posterior=partitions[0].log_prior,
        candidate=np.any([cells.candidate for cells in partitions], 0),
        error=max(cells.error for cells in partitions),
    )
    return prior, np.stack([cells.log_posterior for cells in partitions])


def _have_same_edges(partitions: list[Cells]) -> bool:
    first, *others = map(get_axis_edges, partitions)
    return all(all(map(np.array_equal, edges, first)) for edges in others)


def _extend_to_common_values(beliefs: list[Any]) -> list[Belief]:
    """Return discrete beliefs that each enumerate the union of their truncated supports."""
    values = np.unique(np.concatenate([belief.values for belief in beliefs]))
    return [dataclasses.replace(b, values=values, masses=b._masses_at(values)) for b in beliefs]
