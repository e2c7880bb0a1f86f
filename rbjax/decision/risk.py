"""The prior risk of a rule, exact for finitely many outcomes."""

import jax
import numpy as np

from rbjax.belief.region import mask_invalid
from rbjax.decision.experiment import Experiment, build_posterior_cells
from rbjax.decision.loss import Loss, as_values, is_active
from rbjax.decision.losses import ZeroOneLoss
from rbjax.decision.rules import cast_to_working_precision, check_rule
from rbjax.errors import InputError
from rbjax.numerics.backend import (
    Array,
    ArrayInput,
    get_epsilon,
    get_namespace,
    pytree_dataclass,
    use_precision,
)


@pytree_dataclass
class PriorRisk:
    """The performance of a rule δ over all outcomes.

    Attributes:
        risk: E L(ψ, δ(x)), under the prior and the model.
        risks: [cell]: the same given ψ, which is the frequentist risk.
        error_rates: [cell]: M_ψ(δ ≠ ψ). For the prior-based loss, `risk` is their sum.
        actions: [outcome]: δ(x).
        margin: E L(ψ′, δ(x)) − `risk`, with ψ′ a fresh draw from the prior.
        margins: [outcome]: terms whose mean under the prior predictive is `margin`. For a weighted
            0-1 loss each is h(δ) (p(δ | x) − p(δ)), and otherwise the prior mean of the loss of
            δ(x) less its posterior mean.
        unbiased: Whether `margin` is at least 0, within the error: Bayesian unbiasedness.
        uniformly_unbiased: Whether each of `margins` is.
    """

    risk: Array
    risks: Array
    error_rates: Array
    actions: Array
    margin: Array
    margins: Array
    unbiased: Array
    uniformly_unbiased: Array

    @property
    def reliable(self) -> Array:
        """False where a traced call had bad input."""
        return self.risk == self.risk


def prior_risk(
    experiment: Experiment, loss: Loss, rule: Loss | ArrayInput | None = None
) -> PriorRisk:
    """Return the prior risk of a rule, its error rates and its margin of Bayesian unbiasedness.

    Args:
        experiment: From `Experiment.from_table` or `Experiment.from_model`.
        loss: The loss to measure by.
        rule: One action for each outcome, or a loss, meaning its Bayes rule, such as
            `rb.PriorLoss()` for the LRSE and `rb.ZeroOneLoss()` for MAP. By default, the Bayes rule
            of `loss`.
    """
    if not isinstance(experiment, Experiment) or not isinstance(loss, Loss):
        type_names = f"{type(experiment).__name__} and {type(loss).__name__}"
        raise InputError(f"prior_risk takes an rb.Experiment and a loss, not {type_names}.")
    if experiment.log_likelihood.ndim > 2:
        return jax.vmap(lambda single: prior_risk(single, loss, rule))(experiment)
    with use_precision():
        xp, experiment = get_namespace(), cast_to_working_precision(experiment)
        cells, likelihood = build_posterior_cells(experiment), experiment.log_likelihood
        rule = loss if rule is None else rule
        if isinstance(rule, Loss):
            bayes_rule = rule.find_bayes_rule(cells)
            actions, is_valid = bayes_rule.action, check_rule(cells, rule, bayes_rule)
        else:
            actions, shape = as_values(rule, cells, "rule")
            if shape != likelihood.shape[:1]:
                raise InputError(
                    f"rule must give an action for each of {len(likelihood)} outcomes."
                )
            is_valid = xp.all(is_active(actions))
        predictive, active_mask = xp.exp(experiment.log_predictive), is_active(cells.points)
        posterior_risks = loss.terms(cells, actions, cells.log_posterior).sum(1)
        is_valid &= cells.reliable & loss.covers_tails(cells, actions, posterior_risks)
        risks, error_rates = (
            xp.where(active_mask, measure.terms(cells, actions, likelihood).sum(0), np.nan)
            for measure in (loss, ZeroOneLoss())
        )
        risk = xp.where(predictive > 0, predictive * posterior_risks, 0.0).sum()
        prior_means, posterior_means = (
            loss.stakes(cells, actions, m) for m in (cells.log_prior, cells.log_posterior)
        )
        margins = xp.where(predictive > 0, prior_means - posterior_means, 0.0)
        tolerance = (cells.error + 256 * get_epsilon()) * xp.maximum(
            abs(prior_means), abs(posterior_means)
        )
        tolerance = xp.where(tolerance < np.inf, tolerance, 0.0)
        margin = predictive @ margins
        flags = margin >= -(predictive @ tolerance), (margins >= -tolerance).all()
        result = PriorRisk(risk, risks, error_rates, actions, margin, margins, *flags)
        return mask_invalid(is_valid & (risk == risk), result)
