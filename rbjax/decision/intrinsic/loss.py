"""The intrinsic loss: the least KL divergence from the true model to one that fits an action."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.belief.cells import Cells
from rbjax.decision.functions import TracedFunction, tabulate_function, trace_function
from rbjax.decision.intrinsic.constrained import minimize_constrained
from rbjax.decision.intrinsic.divergence import compute_kl_divergence
from rbjax.decision.loss import Loss, check_tail_mass, fill_padding, is_active
from rbjax.errors import InputError
from rbjax.model import support as supports
from rbjax.model.inputs import as_array, as_arrays, check_input
from rbjax.model.model import resolve_supports
from rbjax.numerics.backend import (
    Array,
    ArrayInput,
    PyTree,
    get_namespace,
    is_tracing,
    jit_kernel,
    pytree_dataclass,
    static_field,
)
from rbjax.numerics.batching import map_in_batches, to_host
from rbjax.status import check_accuracy

_MAX_SEARCH_COUNT = 10_000_000
_BATCH_SIZE = 2048


@pytree_dataclass
class IntrinsicLoss(Loss):
    """inf over θ′ with Ψ(θ′) = a of min(KL(θ, θ′), KL(θ′, θ)). A change of parameters keeps it.

    Where ψ is all of θ, give only `law` or `kl`. With nuisance parameters the loss depends on more
    than ψ, so its risk is a mean over posterior draws of θ. The cells then give the actions, and
    the posterior content of regions.

    Attributes:
        law: `law(theta)` gives the NumPyro distribution of the data.
        kl: Or `kl(theta, other)` gives the divergence from the model at `theta` to that at `other`.
        psi: With nuisance parameters: a key of θ, or a JAX function of θ.
        draws: Posterior draws of θ, a pytree with a leading axis, such as `mcmc.get_samples()`.
        weights: The draws' weights, if unequal, as those of quadrature nodes are.
        support: NumPyro constraints, in a tree like θ. Parameters left out are real.
    """

    law: Callable[[Any], Any] | None = static_field(default=None)
    kl: Callable[[Any, Any], Array] | None = static_field(default=None)
    psi: str | Callable[[Any], Array] | None = static_field(default=None)
    draws: PyTree = None
    weights: ArrayInput | None = None
    support: PyTree = None

    def __post_init__(self) -> None:
        if callable(self.law) == callable(self.kl):
            raise InputError("IntrinsicLoss takes one function: law(theta), or kl(theta, other).")

    def _compute_divergence(self, theta: Any, other: Any) -> Array:
        if self.law is None:
            return jnp.sum(self.kl(theta, other))  # type: ignore[misc]
        return compute_kl_divergence(self.law(theta), self.law(other))

    def _has_nuisance(self) -> bool:
        if (self.psi is None) != (self.draws is None):
            raise InputError("With nuisance parameters, IntrinsicLoss needs both psi and draws.")
        return self.psi is not None

    def costs(self, cells: Cells, actions: Array) -> Array:
        if self._has_nuisance():
            raise InputError(
                "With nuisance parameters the intrinsic loss is not a function of ψ, and its draws "
                "belong to one data set. Make the experiment about all of θ."
            )

        def compute_cost(action: Array, theta: Array) -> Array:
            return jnp.minimum(
                self._compute_divergence(theta, action), self._compute_divergence(action, theta)
            )

        costs = tabulate_function("law or kl", compute_cost, actions, fill_padding(cells.points))
        check_input(costs == costs, "The divergence is NaN for some values of ψ.")
        return get_namespace().maximum(costs, 0.0)

    def covers_tails(self, cells: Cells, action: Array, risk: Array) -> Array:
        # The draws cover the tails, so only an optimal action outside the span is a risk.
        if self._has_nuisance():
            return check_tail_mass(cells)
        return Loss.covers_tails(self, cells, action, risk)

    def risks_at(self, cells: Cells, actions: Array) -> Array:
        if not self._has_nuisance():
            return Loss.risks_at(self, cells, actions)
        if cells.log_posterior.ndim > 1:
            return self.costs(cells, actions)
        xp = get_namespace()
        to_theta, starts, weights = _standardize_draws(self)
        if len(actions) * len(starts) > _MAX_SEARCH_COUNT:
            raise InputError(
                f"{len(actions):,} actions by {len(starts):,} draws need too many searches: the "
                f"maximum is {_MAX_SEARCH_COUNT:,}. Use wider cells, a span, or fewer draws."
            )
        psi: Any = operator.itemgetter(self.psi) if isinstance(self.psi, str) else self.psi
        shape = starts.shape[1:]
        distance = trace_function(
            "law or kl",
            lambda u, v: self._compute_divergence(to_theta(u), to_theta(v)),
            shape,
            shape,
        )
        quantity = trace_function("psi", lambda u: psi(to_theta(u)), shape)
        if quantity.shape != actions.shape[1:]:
            raise InputError(f"psi has shape {quantity.shape}, but the cells {actions.shape[1:]}.")
        action, draw = np.divmod(np.arange(len(actions) * len(starts)), len(starts))
        costs = map_in_batches(
            _minimize_divergence, (distance, quantity), (starts[draw], actions[action]), _BATCH_SIZE
        )
        risks = costs.reshape(len(actions), -1) @ weights
        is_valid = check_accuracy(
            ~(xp.isnan(risks) & is_active(actions)).any(),
            "No nearest θ was found for some action. Check that each action is a value that psi "
            "can take and that `support` is right, or narrow the span.",
        )
        return xp.where(is_valid, risks, np.nan)


def _standardize_draws(loss: IntrinsicLoss) -> tuple[Callable[[Array], Any], Array, Array]:
    """Return the map from coordinates u to θ, the draws [draw, coordinate], and their weights.

    u is unconstrained, and the draws have mean 0 and standard deviation 1 in each coordinate.
    """
    xp, draws = get_namespace(), loss.draws
    draws = {key: draws[key] for key in draws.columns} if hasattr(draws, "columns") else draws
    leaves, structure = jax.tree.flatten(as_arrays(draws, "draws"))
    if isinstance(loss.psi, str) and not (isinstance(draws, Mapping) and loss.psi in draws):
        raise InputError(f"The draws have no entry '{loss.psi}'.")
    counts = {leaf.shape[:1] for leaf in leaves}
    if len(counts) != 1 or counts & {(), (0,)}:
        raise InputError("Each array of draws must have the same, leading, number of draws.")
    weights = np.ones(len(leaves[0])) if loss.weights is None else as_array(loss.weights, "weights")
    if {weights.shape} != counts:
        raise InputError(f"weights must be one number for each of {len(leaves[0])} draws.")
    weights = xp.asarray(weights, float) / weights.sum()
    is_valid = check_input(
        weights >= 0, "The weights must be finite, not negative, and not all zero."
    )
    # A draw of weight 0 may be padding, so the draw of greatest weight replaces it.
    rows = xp.where(weights > 0, np.arange(len(weights)), weights.argmax())
    rows = rows if is_tracing() else np.unique(rows)
    constraints = resolve_supports(loss.support, jax.tree.unflatten(structure, leaves))
    unconstrained = [
        to_host(supports.unconstrain(constraint, xp.asarray(leaf, float)[rows]))
        for constraint, leaf in zip(constraints.values(), leaves, strict=True)
    ]
    for name, u in zip(constraints, unconstrained, strict=True):
        is_valid &= check_input(
            xp.isfinite(u), f"A draw of '{name}' is NaN, or not inside its support."
        )
    weights = weights if is_tracing() else weights[rows]
    flat = xp.concatenate([u.reshape(len(u), -1) for u in unconstrained], 1)
    mean = weights @ flat
    scale = xp.sqrt(weights @ (flat - mean) ** 2)
    scale = xp.where(scale > 0, scale, 1.0)

    def to_theta(u: Array) -> Any:
        parts = jnp.split(mean + u * scale, np.cumsum([x[0].size for x in unconstrained])[:-1])
        values = [
            supports.constrain(constraint, part.reshape(x.shape[1:]))[0]
            for constraint, part, x in zip(constraints.values(), parts, unconstrained, strict=True)
        ]
        return jax.tree.unflatten(structure, values)

    return to_theta, (flat - mean) / scale, xp.where(is_valid, weights, np.nan)


@jit_kernel
def _minimize_divergence(
    distance: TracedFunction, quantity: TracedFunction, starts: Array, actions: Array
) -> Array:
    """Return the loss of each pair of a start and an action, or NaN without convergence."""

    def minimize(start: Array, action: Array, backward: Array) -> Array:
        def evaluate_objective(u: Array) -> Array:
            return distance(jnp.where(backward, u, start), jnp.where(backward, start, u))

        return minimize_constrained(
            evaluate_objective, lambda u: (quantity(u) - action).ravel(), start
        )

    minimize_both_directions = jax.vmap(jax.vmap(minimize, (None, None, 0)), (0, 0, None))
    forward, backward = minimize_both_directions(starts, actions, jnp.array([False, True])).T
    # Not `min` over an axis, which can drop a NaN on the CPU.
    return jnp.maximum(jnp.minimum(forward, backward), 0.0)
