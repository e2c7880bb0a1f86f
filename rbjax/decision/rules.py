"""Posterior risks and Bayes rules on cells."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from rbjax.belief.belief import Belief, F, query
from rbjax.belief.cells import Cells
from rbjax.belief.discrete import DiscreteBelief
from rbjax.belief.region import mask_invalid
from rbjax.decision.loss import BayesRule, Loss, as_values, fill_padding, find_best_index, is_active
from rbjax.decision.losses import PriorLoss, WeightedZeroOneLoss
from rbjax.errors import InputError
from rbjax.model.inputs import as_array, as_scalar, check_input
from rbjax.numerics.autodiff import (
    invalidate_derivative,
    invalidate_derivative_unless,
    stop_gradients,
)
from rbjax.numerics.backend import (
    FALSE,
    TRUE,
    Array,
    ArrayInput,
    ArrayLike,
    T,
    get_namespace,
    pytree_dataclass,
    use_precision,
)
from rbjax.numerics.logspace import exp
from rbjax.report import charts
from rbjax.status import check_accuracy


@pytree_dataclass
class BayesRules:
    """The Bayes rule at each step of a limit, in the order given.

    Attributes:
        widths: λ at each step, or 0 where each cell is one value of a discrete ψ.
        log_etas: log η at each step.
        actions: The rules.
        log_risks: Logs of their posterior risks.
        cells: The partitions, if they were asked for.
    """

    widths: Array
    log_etas: Array
    actions: Array
    log_risks: Array
    cells: tuple[Cells, ...]

    @property
    def etas(self) -> Array:
        return exp(self.log_etas)

    @property
    def risks(self) -> Array:
        return exp(self.log_risks)

    @property
    def reliable(self) -> Array:
        """False where a traced call had bad input, or needed more cells than its capacity."""
        return (self.log_risks == self.log_risks).all(-1)

    def plot(self, ax: Any = None, *, belief: Belief | None = None) -> Any:
        """Plot the rules as λ or η shrinks, beside a belief's LRSE and MAP. Return the axes."""
        marks = {} if belief is None else {"LRSE": belief.lrse, "MAP": belief.map}
        return charts.plot_bayes_rules(self.widths, self.etas, self.actions, marks, ax)


def cells_query(function: F) -> F:
    """Extend a function of cells and a loss to discrete beliefs, and to batches of either."""

    @functools.wraps(function)
    def wrapper(cells: Cells | Belief, loss: Loss, *args: Any, **kwargs: Any) -> Any:
        cells = cells.cells() if isinstance(cells, Belief) else cells
        if not isinstance(cells, Cells) or not isinstance(loss, Loss):
            raise InputError(
                f"{function.__name__} takes `belief.cells(width)` and a loss, such as "
                f"`rb.PriorLoss()`, not {type(cells).__name__} and {type(loss).__name__}."
            )
        if cells.log_prior.ndim > 1:
            return jax.vmap(lambda single: wrapper(single, loss, *args, **kwargs))(cells)
        # Cells that a transform marked unreliable give NaN here too, and do not raise.
        if not isinstance(cells.error, jax.core.Tracer) and not cells.reliable:
            return jax.jit(lambda traced_cells: wrapper(traced_cells, loss, *args, **kwargs))(cells)
        with use_precision():
            cells = cast_to_working_precision(cells)
            return mask_invalid(cells.reliable, function(cells, loss, *args, **kwargs))

    return cast(F, wrapper)


def cast_to_working_precision(tree: T) -> T:
    """Convert a pytree's arrays to the current array namespace and float dtype."""
    xp = get_namespace()
    return jax.tree.map(lambda x: xp.asarray(x, bool if x.dtype == bool else float), tree)


@cells_query
def bayes_rule(
    cells: Any, loss: Loss, actions: ArrayInput | None = None, temperature: ArrayLike | None = None
) -> BayesRule:
    """Return the action of least posterior risk.

    Args:
        cells: `belief.cells(width)`, or a discrete belief.
        loss: Any loss, such as `rb.PriorLoss(eta)`.
        actions: The values to choose among. By default they are the cells' points, or any value
            for the quadratic loss.
        temperature: Relaxes the choice, which has no derivative, to a mean of the actions that has
            one. Under a weighted 0-1 loss a cell's weight is the risk that it saves to the power
            1 / temperature. Otherwise, and for given actions, it is exp(−risk / temperature).
    """
    if temperature is not None:
        rule = _compute_softmax_rule(cells, loss, actions, temperature)
    elif actions is None:
        rule = loss.find_bayes_rule(cells)
    else:
        actions, _ = as_values(actions, cells, "actions")
        risks = loss.risks_at(cells, actions)
        index, tied = find_best_index(-risks, TRUE, functools.partial(Loss.slack, loss))
        action = invalidate_derivative(actions[index], risks)
        risk = invalidate_derivative_unless(~tied, risks[index])
        rule = BayesRule(action, risk, get_namespace().log(risk), index, tied)
    return mask_invalid(check_rule(cells, loss, rule), rule)


def _compute_softmax_rule(
    cells: Cells, loss: Loss, actions: ArrayInput | None, temperature: ArrayLike
) -> BayesRule:
    xp, temperature = get_namespace(), as_scalar(temperature, "temperature")
    is_valid = check_input(
        (temperature > 0) & (temperature < np.inf), "The temperature must be positive and finite."
    )
    if actions is None:
        actions, is_candidate = fill_padding(cells.points), cells.candidate
        scores, risks = loss.merits(cells), loss.risks(cells)
    else:
        actions, is_candidate = as_values(actions, cells, "actions")[0], TRUE
        risks = loss.risks_at(cells, actions)
        scores = -risks
    index, _ = find_best_index(scores, is_candidate, loss.slack)
    is_used = is_candidate & (scores != -np.inf)
    weights = is_used * xp.exp(
        xp.where(is_used, scores - stop_gradients(scores[index]), 0.0) / temperature
    )
    weights = weights / weights.sum()
    risk = weights @ xp.where(is_used, risks, 0.0)
    return mask_invalid(is_valid, BayesRule(weights @ actions, risk, xp.log(risk), index, FALSE))


def check_rule(cells: Cells, loss: Loss, rule: BayesRule) -> Array:
    """Return whether the risk of `rule` is not NaN and hardly depends on the tail cells."""
    return (rule.risk == rule.risk).all() & loss.covers_tails(cells, rule.action, rule.risk)


@cells_query
def posterior_risks(cells: Any, loss: Loss, actions: ArrayInput | None = None) -> Array:
    """Return the posterior risk of each of `actions`, by default the cells' points."""
    xp = get_namespace()
    if actions is None:
        actions, shape = cells.points, (-1,)
        risks = xp.where(is_active(actions), loss.risks(cells), np.nan)
    else:
        actions, shape = as_values(actions, cells, "actions")  # type: ignore[assignment]
        risks = xp.where(is_active(actions), loss.risks_at(cells, actions), np.nan)
    best_index = xp.where(xp.isnan(risks), np.inf, risks).argmin()
    is_valid = loss.covers_tails(cells, actions[best_index], risks[best_index])
    return mask_invalid(is_valid, risks.reshape(shape)[()])


def bayes_rules(
    belief: Belief,
    widths: ArrayInput | None = None,
    eta: ArrayInput | Callable[[Array], ArrayLike] | None = None,
    *,
    span: ArrayInput | None = None,
    capacity: int | None = None,
    keep_cells: bool = False,
) -> BayesRules:
    """Return the Bayes rules of the η-regularized loss as the cells shrink, or as η does.

    Args:
        widths: The values of λ. Those that are multiples of a finer one cost little more. Leave
            them out for a discrete ψ, to follow a list of values of η.
        eta: One η, one for each width, or a function of the width. By default each η is the prior
            mass of the cell with the greatest ratio, which makes the rules tend to the LRSE. A
            fixed η makes them tend to MAP.
        span: As for `Belief.cells`.
        capacity: As for `Belief.cells`, at the finest width.
        keep_cells: Whether to return the cells too, which saves integrating them again.
    """
    widths, eta = parse_schedule(belief, widths, eta)
    return _find_bayes_rules(belief, widths, eta, span, capacity=capacity, keep_cells=keep_cells)


def parse_schedule(belief: Belief, widths: Any, eta: Any) -> tuple[Array | None, Array | None]:
    """Return the widths and the values of η of a limit, each as a vector or None."""
    if not isinstance(belief, Belief):
        raise InputError(f"A limit is taken on a belief, not on {type(belief).__name__}.")
    with use_precision():
        if widths is None:
            if eta is None or callable(eta):
                raise InputError("Give a list of widths, or for a discrete ψ a list of etas.")
            return None, as_steps(eta, "eta")
        widths = as_steps(widths, "widths")
        if eta is None:
            return widths, None
        eta = as_array([eta(width) for width in widths] if callable(eta) else eta, "eta")
        if eta.shape not in ((), widths.shape):
            raise InputError(f"eta must be one number, or one for each of {len(widths)} widths.")
        return widths, eta * np.ones(len(widths))


def as_steps(values: Any, name: str) -> Array:
    values = as_array(values, name)
    if values.ndim != 1 or not values.size:
        raise InputError(f"{name} must be a list of one or more numbers.")
    return values


def build_partitions(
    belief: Belief, widths: Array | None, eta: Array | None, span: ArrayInput | None, capacity: Any
) -> list:
    steps: list = list(widths) if widths is not None else [None] * get_namespace().size(eta)
    return belief._cells(steps, span, capacity)


def stack_pytrees(rows: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: get_namespace().stack(leaves), *rows)


@query
def _find_bayes_rules(
    belief: Belief,
    widths: Array | None,
    eta: Array | None,
    span: ArrayInput | None,
    *,
    capacity: Any = None,
    keep_cells: bool = False,
) -> BayesRules:
    xp, rows = get_namespace(), []
    partitions = build_partitions(belief, widths, eta, span, capacity)
    for i, cells in enumerate(partitions):
        if eta is None:
            # With this η the best cell is the one with the greatest ratio, as with η = 0.
            ratios = xp.where(cells.candidate, PriorLoss().merits(cells), -np.inf)
            log_eta = cells.log_prior[ratios.argmax()]
        else:
            log_eta = PriorLoss(eta[i]).log_floor()
        rule = _LogEtaPriorLoss(log_eta).find_bayes_rule(cells)
        is_interior = _check_within_truncation(belief, cells, rule.action)
        is_valid = cells.reliable & (log_eta == log_eta) & is_interior
        rows.append(mask_invalid(is_valid, (log_eta, rule.action, rule.log_risk)))
    widths = np.zeros(len(rows)) if widths is None else widths
    log_etas, actions, log_risks = stack_pytrees(rows)
    kept_cells = tuple(partitions) if keep_cells else ()
    return BayesRules(xp.asarray(widths, float), log_etas, actions, log_risks, kept_cells)


@pytree_dataclass
class _LogEtaPriorLoss(WeightedZeroOneLoss):
    """The η-regularized loss, for an η too small for a float."""

    log_eta: Array

    def get_log_weights(self, cells: Cells) -> Array:
        return -get_namespace().maximum(cells.log_prior, self.log_eta)


def _check_within_truncation(belief: Belief, cells: Cells, action: Array) -> Array:
    """Check that `action` is not at the end of a truncated support, where it may lie beyond."""
    if not isinstance(belief, DiscreteBelief) or not cells.atoms:
        return TRUE
    first, last = belief.values[0], belief.values[belief._real.sum() - 1]
    is_at_lower_end = (action == first) & (belief.support.lower < first)
    return check_accuracy(
        ~(is_at_lower_end | ((action == last) & (belief.support.upper > last))),
        f"The Bayes rule diverges with the LRSE of {belief.name}, to the end of its support. "
        "Use a larger eta.",
    )
