"""Classification as the finite case: class probabilities over class priors."""

from typing import Any

import numpy as np
import numpyro.distributions as dist

from rbjax.decision.losses import PriorLoss, multiply_log_weights
from rbjax.errors import InputError
from rbjax.model.inputs import as_array, check_input
from rbjax.numerics.backend import (
    Array,
    ArrayInput,
    ArrayLike,
    get_namespace,
    is_tracing,
    use_precision,
)
from rbjax.numerics.logspace import logsumexp


def class_log_ratios(
    logits: ArrayInput,
    priors: ArrayInput,
    eta: ArrayLike = 0.0,
    *,
    fitted_priors: ArrayInput | None = None,
) -> Array:
    """Return log p(class | x) − log max(η, class prior), which for η = 0 is the log RB.

    Args:
        logits: [..., class]: log class probabilities, up to a constant in each row.
        priors: [class]: the classes' prior probabilities, or counts in proportion to them.
        eta: From 0 for the prior-based loss to 1 for the 0-1 loss.
        fitted_priors: The priors that the logits assume, if those differ. For a classifier that
            was fitted to balanced classes they are equal, and it is not corrected twice.

    Under a transform, a row with bad input is NaN.
    """
    with use_precision():
        xp, logits = get_namespace(), _as_logits(logits, "logits")
        log_priors = normalize_log_priors(priors, "priors", logits.shape[-1])
        log_fitted_priors = log_priors
        if fitted_priors is not None:
            log_fitted_priors = normalize_log_priors(
                fitted_priors, "fitted_priors", logits.shape[-1]
            )
        is_possible = (log_fitted_priors > -np.inf) | (log_priors == -np.inf)
        is_valid = check_input(
            is_possible, "A class has a positive prior, but a fitted prior of zero."
        )
        # A class with prior 0 has posterior 0, whatever its logit.
        logits = xp.where(log_priors == -np.inf, -np.inf, logits + (log_priors - log_fitted_priors))
        max_logit = logits.max(-1, keepdims=True)
        check_input(
            max_logit > -np.inf, "A row of logits rules out every class that has a positive prior."
        )
        logits = logits - max_logit
        log_posterior = logits - logsumexp(logits)[..., None]
        log_floor = PriorLoss(eta).log_floor()
        ratios = multiply_log_weights(-xp.maximum(log_priors, log_floor), log_posterior)
        return xp.where(is_valid & ~xp.isnan(ratios).any(-1, keepdims=True), ratios, np.nan)


def classify(
    logits: ArrayInput,
    priors: ArrayInput,
    eta: ArrayLike = 0.0,
    *,
    fitted_priors: ArrayInput | None = None,
) -> Array:
    """Return the index of the class that is the Bayes rule of the η-regularized loss.

    With η = 0 it is the LRSE, which minimises the sum of the per-class error rates. The arguments
    are those of `class_log_ratios`. Under a transform, a row with bad input gives -1.
    """
    ratios = class_log_ratios(logits, priors, eta, fitted_priors=fitted_priors)
    xp = get_namespace()
    return xp.where(xp.isnan(ratios[..., 0]), -1, ratios.argmax(-1))[()]


def prior_cross_entropy(
    logits: ArrayInput, labels: ArrayInput, priors: ArrayInput, eta: ArrayLike = 0.0
) -> Array:
    """Return the η-regularized training loss of each case, in the style of optax's losses.

    It is the cross-entropy times 1 / max(η, prior of the true class), scaled so that these weights
    have a prior mean of one. At its minimum the greatest logit is the Bayes rule, so the trained
    logits need no further correction.

    Args:
        logits: [..., class].
        labels: [...]: the index of each case's class.
        priors: [class]: the classes' shares of the training cases, or their counts.
    """
    with use_precision():
        xp, logits = get_namespace(), _as_logits(logits, "logits")
        labels, class_count = as_array(labels, "labels"), logits.shape[-1]
        if labels.shape != logits.shape[:-1]:
            raise InputError(f"labels must have shape {logits.shape[:-1]}, not {labels.shape}.")
        log_priors = normalize_log_priors(priors, "priors", class_count)
        log_weights = -xp.maximum(log_priors, PriorLoss(eta).log_floor())
        log_weights = log_weights - logsumexp(multiply_log_weights(log_weights, log_priors))
        is_true_class = (labels[..., None] == np.arange(class_count)) & (log_priors > -np.inf)
        message = f"Each label must be a class from 0 to {class_count - 1} with a prior."
        check_input(is_true_class.any(-1), message)
        true_logit, log_weight = (
            xp.where(is_true_class, x, 0.0).sum(-1) for x in (logits, log_weights)
        )
        return (logsumexp(logits) - true_logit) * xp.where(
            is_true_class.any(-1), xp.exp(log_weight), np.nan
        )


def unknown_prevalence(
    log_likelihoods: ArrayInput, counts: ArrayInput, prior: Any
) -> tuple[Array, Array]:
    """Return the logits and priors of a new case's class, for a Dirichlet prior on prevalences.

    The posterior of class c is in proportion to f_c(x) (α_c + n_c), and its prior to α_c. Use it
    as in `classify(*unknown_prevalence(...))`.

    Args:
        log_likelihoods: [..., class]: log f_c(x) for each new case.
        counts: [..., class]: how many labelled cases, from the same population, are in each class.
        prior: A NumPyro `Dirichlet` or its concentrations [class], or a NumPyro `Beta` for the
            prevalence of class 1. Beta(α, β) has the concentrations (β, α).
    """
    with use_precision():
        xp, log_densities = get_namespace(), _as_logits(log_likelihoods, "log_likelihoods")
        if isinstance(prior, dist.Beta):
            prior = xp.stack([prior.concentration0, prior.concentration1], -1)
        elif isinstance(prior, dist.Dirichlet):
            prior = prior.concentration
        alpha = _as_class_values(prior, "prior", log_densities.shape[-1])
        counts = _as_class_values(counts, "counts", log_densities.shape[-1])
        try:
            np.broadcast_shapes(log_densities.shape, counts.shape, alpha.shape)
        except ValueError:
            shapes = f"{log_densities.shape}, {counts.shape} and {alpha.shape}"
            raise InputError(f"log_likelihoods, counts and prior do not match: {shapes}.") from None
        is_valid = check_input(alpha > 0, "The prior's concentrations must be positive.")
        logits = xp.where(is_valid, log_densities + xp.log(alpha + counts), np.nan)
        return logits, alpha / alpha.sum(-1, keepdims=True)


def normalize_log_priors(weights: Any, name: str, class_count: int) -> Array:
    """Return log probabilities [class] proportional to the non-negative `weights`."""
    xp, weights = get_namespace(), _as_class_values(weights, name, class_count)
    if weights.ndim != 1:
        raise InputError(f"{name} must be one number for each class, not shape {weights.shape}.")
    check_input(weights.sum() > 0, f"{name} must not all be zero.")
    return xp.log(weights / weights.sum())


def _as_class_values(values: Any, name: str, class_count: int) -> Array:
    xp = get_namespace()
    values = xp.asarray(as_array(values, name), float)
    if values.shape[-1:] != (class_count,):
        raise InputError(
            f"{name} must have one entry for each of {class_count} classes, not shape "
            f"{values.shape}. For one logit z of class 1 against class 0, pass the pair (0, z)."
        )
    is_valid = check_input(
        (values >= 0) & (values < np.inf), f"{name} must be finite and not negative."
    )
    return xp.where(is_valid, values, np.nan)


def _as_logits(values: Any, name: str) -> Array:
    xp = get_namespace()
    values = xp.asarray(as_array(values, name), float)
    if not values.ndim or not values.shape[-1]:
        raise InputError(f"{name} must have an axis of classes, but has shape {values.shape}.")
    if not is_tracing():
        check_input(values < np.inf, f"{name} must not hold NaN or +inf.")
        # NumPy reduces a short axis many times faster if it is not the contiguous one.
        values = np.asfortranarray(values)
    return values
