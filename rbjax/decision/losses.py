"""Losses that depend on ψ alone (Evans and Jang, "Inferences from prior-based loss functions")."""

import math
from collections.abc import Callable

import numpy as np

from rbjax.belief.cells import Cells
from rbjax.decision.functions import tabulate_function, wrap_function_field
from rbjax.decision.loss import (
    TIE_EPSILONS,
    BayesRule,
    Loss,
    as_rows,
    check_tail_mass,
    fill_padding,
    find_containing_cells,
    get_axis_edges,
    is_active,
    map_over_actions,
)
from rbjax.errors import InputError
from rbjax.model.inputs import as_array, as_scalar, check_input
from rbjax.numerics.backend import (
    TRUE,
    Array,
    ArrayInput,
    ArrayLike,
    get_epsilon,
    get_namespace,
    pytree_dataclass,
)
from rbjax.numerics.logspace import logsumexp


class WeightedZeroOneLoss(Loss):
    """h(ψ) · 1[ψ ≠ a]. It works in logs, and in time linear in the number of cells."""

    def get_log_weights(self, cells: Cells) -> Array:
        """Return log h, [cell]."""
        raise NotImplementedError

    def _apply_log_weights(self, cells: Cells, log_masses: Array) -> Array:
        return multiply_log_weights(self.get_log_weights(cells), log_masses)

    def costs(self, cells: Cells, actions: Array) -> Array:
        return self.terms(cells, actions, np.zeros(len(cells.points)))

    def terms(self, cells: Cells, actions: Array, log_masses: Array) -> Array:
        xp = get_namespace()
        costs = xp.exp(self._apply_log_weights(cells, log_masses))
        return xp.where(find_containing_cells(cells, actions), 0.0, costs)

    def stakes(self, cells: Cells, actions: Array, log_masses: Array) -> Array:
        xp = get_namespace()
        avoided_costs = xp.exp(self._apply_log_weights(cells, log_masses))
        return -xp.where(find_containing_cells(cells, actions), avoided_costs, 0.0).sum(-1)

    def risks_at(self, cells: Cells, actions: Array) -> Array:
        def compute_chunk(chunk: Array) -> Array:
            return self.terms(cells, chunk, cells.log_posterior).sum(-1)

        return map_over_actions(compute_chunk, actions, cells.points.size)

    def risks(self, cells: Cells) -> Array:
        prefix_sums, suffix_sums = _compute_prefix_suffix_sums(
            get_namespace().exp(self.merits(cells))
        )
        return prefix_sums[..., :-1] + suffix_sums[..., 1:]

    def merits(self, cells: Cells) -> Array:
        """Return log(h · posterior mass), [cell]: the risk that choosing each cell avoids."""
        return self._apply_log_weights(cells, cells.log_posterior)

    def risk_of(self, cells: Cells, merits: Array, index: Array) -> tuple[Array, Array]:
        xp = get_namespace()
        others = np.arange(merits.shape[-1]) != index[..., None]
        log_risk = logsumexp(xp.where(others | xp.isnan(merits), merits, -np.inf))
        return xp.exp(log_risk), log_risk

    def slack(self, merit: Array) -> Array:
        return TIE_EPSILONS * get_epsilon() * (1 + get_namespace().abs(merit))

    def covers_tails(self, cells: Cells, action: Array, risk: Array) -> Array:
        return TRUE


@pytree_dataclass
class ZeroOneLoss(WeightedZeroOneLoss):
    """1[ψ ≠ a]. Its Bayes rule is MAP."""

    def get_log_weights(self, cells: Cells) -> Array:
        return np.zeros(len(cells.points))


@pytree_dataclass
class PriorLoss(WeightedZeroOneLoss):
    """The η-regularized loss: a wrong action costs 1 / max(η, prior mass of the true cell).

    With η = 0 it is the prior-based loss, whose Bayes rule is the LRSE. With η = 1 it is the 0-1
    loss, whose Bayes rule is MAP.
    """

    eta: ArrayLike = 0.0

    def log_floor(self) -> Array:
        """Return log η, or NaN for a traced η that is out of range."""
        return get_namespace().log(_check_nonnegative(self.eta, "eta"))

    def get_log_weights(self, cells: Cells) -> Array:
        return -get_namespace().maximum(cells.log_prior, self.log_floor())


@pytree_dataclass
class WeightedLoss(WeightedZeroOneLoss):
    """h(ψ) · 1[ψ ≠ a]. Its Bayes rule maximises h(a) p(a | x).

    Attributes:
        h: A weight for each cell, or a JAX function of one value of ψ. It must not be negative.
    """

    h: ArrayInput | Callable[[Array], Array]

    def __post_init__(self) -> None:
        wrap_function_field(self, "h")

    def get_log_weights(self, cells: Cells) -> Array:
        xp, cell_count = get_namespace(), len(cells.points)
        if callable(self.h):
            h = tabulate_function("h", self.h, fill_padding(cells.points))
        else:
            h = as_array(self.h, "h")
        if h.shape != (cell_count,):
            raise InputError(
                f"h must give one weight for each of {cell_count} cells, not {h.shape}."
            )
        h = xp.asarray(h, float)
        is_valid = check_input(
            (h >= 0) & (h < np.inf), "The weights h must be finite and at least 0."
        )
        return xp.where(is_valid, xp.log(h), np.nan)


@pytree_dataclass
class BallLoss(Loss):
    """1[‖ψ − a‖ > radius]. Its Bayes rule tends to MAP as the radius shrinks.

    A cell is in the ball if its point is, so the cells should be much narrower than the radius.
    """

    radius: ArrayLike

    def _get_padded_radius(self, points: Array) -> Array:
        """Return the radius plus a rounding tolerance for points on the ball's surface."""
        rounding = 2 * get_epsilon() * get_namespace().abs(fill_padding(points)).max()
        radius = _check_nonnegative(self.radius, "radius")
        return radius + get_namespace().minimum(
            rounding + 64 * get_epsilon() * radius, 1e-3 * radius
        )

    def costs(self, cells: Cells, actions: Array) -> Array:
        radius_bound = self._get_padded_radius(cells.points)
        is_outside = (
            ~(_compute_squared_distances(cells.points, actions) <= radius_bound**2) | cells.tail
        )
        return 1.0 * is_outside + 0 * radius_bound

    def risks(self, cells: Cells) -> Array:
        xp, points = get_namespace(), as_rows(cells.points)
        shape = tuple(len(edges) - 1 for edges in get_axis_edges(cells))
        cell_count = math.prod(shape)  # one more cell may hold all that lies outside the grid
        if len(points) - cell_count not in (0, 1) or len(shape) != points.shape[1]:
            return Loss.risks(self, cells)
        # On a grid the ball meets each line along the last axis in a run of cells.
        lines = xp.where(xp.isnan(points), -np.inf, points)[:cell_count].reshape(
            -1, shape[-1], len(shape)
        )
        last_coordinates = xp.maximum.accumulate(lines[..., -1].max(0))
        line_coordinates = lines[..., :-1].max(1)
        masses, radius_bound = xp.exp(cells.log_posterior), self._get_padded_radius(points)
        grid_masses = xp.where(cells.tail, 0.0, masses)[..., :cell_count].reshape(
            *masses.shape[:-1], -1, shape[-1]
        )
        prefix_sums, suffix_sums = _compute_prefix_suffix_sums(grid_masses)
        line_indices = np.arange(len(lines))

        def compute_chunk(centres: Array) -> Array:
            squared_half_chord = radius_bound**2 - (
                (centres[:, None, :-1] - line_coordinates) ** 2
            ).sum(-1)
            half_chord = xp.sqrt(xp.where(squared_half_chord > 0, squared_half_chord, 0.0))
            first = xp.searchsorted(last_coordinates, centres[:, -1:] - half_chord, side="left")
            last = xp.searchsorted(last_coordinates, centres[:, -1:] + half_chord, side="right")
            last = xp.where(squared_half_chord >= 0, last, first)
            outside = prefix_sums[..., line_indices, first] + suffix_sums[..., line_indices, last]
            return outside.sum(-1).T

        risks = map_over_actions(
            compute_chunk, fill_padding(points), grid_masses.size // shape[-1]
        ).T
        return risks + xp.where(cells.tail, masses, 0.0).sum(-1, keepdims=True) + 0 * radius_bound

    def covers_tails(self, cells: Cells, action: Array, risk: Array) -> Array:
        # A tail cell is outside any ball within the span, so only its mass matters.
        return check_tail_mass(cells)


@pytree_dataclass
class QuadraticLoss(Loss):
    """‖ψ − a‖². Its Bayes rule is the posterior mean, and its regions are balls centred on it."""

    def costs(self, cells: Cells, actions: Array) -> Array:
        return _compute_squared_distances(cells.points, actions)

    def _compute_moments(self, cells: Cells) -> tuple[Array, Array]:
        points = as_rows(fill_padding(cells.points))
        masses = get_namespace().exp(cells.log_posterior)
        mean = masses @ points / masses.sum(-1, keepdims=True)
        return mean, (masses * ((points - mean[..., None, :]) ** 2).sum(-1)).sum(-1)

    def risks_at(self, cells: Cells, actions: Array) -> Array:
        mean, variance = self._compute_moments(cells)
        return variance[..., None] + ((as_rows(actions) - mean[..., None, :]) ** 2).sum(-1)

    def find_bayes_rule(self, cells: Cells) -> BayesRule:
        nearest, (mean, variance) = Loss.find_bayes_rule(self, cells), self._compute_moments(cells)
        mean, is_tied = mean.reshape(nearest.action.shape)[()], nearest.tied & False
        return BayesRule(mean, variance, get_namespace().log(variance), nearest.index, is_tied)


@pytree_dataclass
class CustomLoss(Loss):
    """A user-defined loss. Its time grows with the number of cells times that of actions.

    Attributes:
        loss: A JAX function `loss(psi, action)` of one value and one action, or a matrix
            [true cell, chosen cell].
    """

    loss: ArrayInput | Callable[[Array, Array], Array]

    def __post_init__(self) -> None:
        wrap_function_field(self, "loss")

    def costs(self, cells: Cells, actions: Array) -> Array:
        xp, cell_count = get_namespace(), len(cells.points)
        if callable(self.loss):
            costs = tabulate_function("The loss", self.loss, fill_padding(cells.points), actions).T
        else:
            matrix = as_array(self.loss, "The loss")
            is_chosen = find_containing_cells(cells, actions)
            if matrix.shape != (cell_count, cell_count):
                raise InputError(
                    f"The loss matrix must be {cell_count} by {cell_count}: {matrix.shape}."
                )
            check_input(
                is_chosen.any(1), "With a loss matrix, each action must be one of the cells."
            )
            costs = xp.where(
                xp.any(is_chosen, 1)[:, None], xp.asarray(matrix).T[is_chosen.argmax(1)], np.nan
            )
        costs = xp.where(is_active(cells.points), xp.asarray(costs, float), 0.0)
        is_valid = check_input(
            costs > -np.inf, "The loss is NaN or -inf for some value and action."
        )
        return xp.where(is_valid, costs, np.nan)


def multiply_log_weights(log_weights: Array, log_masses: Array) -> Array:
    """Return log(weight · mass), with ∞ · 0 = 0."""
    return get_namespace().where(log_masses == -np.inf, -np.inf, log_masses + log_weights)


def _check_nonnegative(value: ArrayLike, name: str) -> Array:
    value = as_scalar(value, name)
    message = f"{name} must be finite and at least 0, not {value}."
    return get_namespace().where(
        check_input((value >= 0) & (value < np.inf), message), value, np.nan
    )


def _compute_squared_distances(points: Array, actions: Array) -> Array:
    return ((as_rows(actions)[:, None] - as_rows(fill_padding(points))) ** 2).sum(-1)


def _compute_prefix_suffix_sums(terms: Array) -> tuple[Array, Array]:
    """Return prefix and suffix sums [..., n + 1], avoiding the cancellation of total − prefix."""
    xp, zero = get_namespace(), np.zeros((*terms.shape[:-1], 1))
    prefix_sums = xp.concatenate([zero, terms.cumsum(-1)], -1)
    return prefix_sums, xp.concatenate([terms[..., ::-1].cumsum(-1)[..., ::-1], zero], -1)
