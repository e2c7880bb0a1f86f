"""A study's mean as a JAX function of the design, which has a gradient."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from rbjax.belief.belief import Belief
from rbjax.belief.query_checks import run_with_query_checks
from rbjax.belief.region import mask_invalid
from rbjax.errors import InputError
from rbjax.inference.infer import infer
from rbjax.model.model import Model
from rbjax.model.predictive.simulation import (
    evaluate_at_values,
    parse_fixed_values,
    simulate_replicate,
    validate_simulator,
)
from rbjax.model.quantity import Psi, trace_quantity
from rbjax.model.tracing import trace_model
from rbjax.numerics.autodiff import attach_jvp_rule, get_perturbation, stop_gradients
from rbjax.numerics.backend import Array, is_tracing, use_precision
from rbjax.numerics.batching import to_host
from rbjax.replicates import as_count, as_key, derive_keys
from rbjax.studies.sampling import ReplicateSampler


def expectation(
    model: Model,
    psi: Psi,
    score: Callable[[Belief, Array], Any],
    *,
    replicates: int = 256,
    key: Any = None,
    fixed: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Return the mean of `score(belief, true_psi)`, as in `study`, for use under `jit` and `grad`.

    The gradient with respect to the model's arguments has two parts: the beliefs change, and so do
    the probabilities of the data. So it holds for discrete data too. The log likelihood must
    include every term that depends on the design. The mean is NaN if any replicate is not reliable.

    Args:
        score: A smooth JAX function. Replace `x < 0` by `jax.nn.sigmoid(-x / temperature)`.
        fixed: Values for some or all parameters, by name.
        options: `method` and `tolerance`, as for `infer`.
    """
    if not isinstance(fixed, Mapping | None):
        raise InputError(f"fixed must be a dict of parameters by name, not {fixed!r}.")

    def score_replicate(key: Array) -> tuple[Any, Array]:
        values, data = stop_gradients(simulate_replicate(stop_gradients(model), key, fixed_values))
        outputs = evaluate_at_values(model, values, data)[0]
        code, constants = trace_quantity(trace_model(model, data)[0], psi)
        truth = jnp.reshape(code(*constants, *jax.tree.leaves(outputs.theta))[0], ())
        belief = infer(model, data, psi, **options)
        scores, is_valid = run_with_query_checks(lambda: score(belief, truth))
        log_priors = [
            term for name, term in outputs.conditionals.items() if name not in (fixed or ())
        ]
        log_density = sum([*log_priors, *outputs.factors.values()]) + outputs.log_likelihood
        scores = attach_jvp_rule(_require_score_tangents, scores, scores, log_density)
        return mask_invalid(is_valid & belief.reliable, scores), log_density

    def compute_mean(keys: Array) -> Any:
        scores, log_densities = jax.lax.map(jax.checkpoint(score_replicate), keys)
        # Weights that sum to one make the mean score a baseline, and cancel unknown constants.
        weights = jax.nn.softmax(get_perturbation(log_densities))
        return jax.tree.map(lambda x: jnp.tensordot(weights, x, 1), scores)

    with use_precision():
        fixed_values = parse_fixed_values(fixed)
        if any(isinstance(fixed_value.value, jax.core.Tracer) for fixed_value in fixed_values):
            raise InputError("The values in fixed must be plain numbers, not traced ones.")
        if is_tracing():
            validate_simulator(model, lambda key: fixed_values)
        else:  # the numerical checks need concrete values
            ReplicateSampler(model, psi, fixed)
        keys = derive_keys(as_key(key), jnp.arange(as_count(replicates, "replicates")))
        mean = compute_mean(keys)
        return mean if is_tracing() else jax.tree.map(lambda x: x[()], to_host(mean))


def _require_score_tangents(scores: Any, args: tuple, tangents: list) -> Any:
    """Return the scores' tangents. The last of `tangents` is that of the log density."""
    if any(tangent is None for tangent in tangents[:-1]):
        raise InputError(
            "The score is piecewise constant, so its gradient is zero. Replace a comparison such "
            "as `x < 0` by `jax.nn.sigmoid(-x / temperature)`."
        )
    return tangents[:-1]
