"""Means and quantiles of a belief, for the scores of studies."""

import numpy as np

from rbjax.belief.belief import Belief, query
from rbjax.belief.continuous import ContinuousBelief
from rbjax.belief.density_table import POSTERIOR, PRIOR, CellCoordinate, evaluate_quadratics
from rbjax.belief.discrete import DiscreteBelief
from rbjax.errors import InputError
from rbjax.numerics.backend import Array, get_namespace

_GAUSS_NODES = 0.5 + np.array([-0.5, 0.5]) / 3**0.5
_TAIL_PROBABILITY = 1e-6
_MAX_TAIL_FRACTION = 0.02  # of the mean absolute deviation


def _build_posterior_quadrature(belief: Belief) -> tuple[Array, Array, Array]:
    """Return quadrature nodes in ψ, their posterior probabilities, and their log ratios."""
    xp = get_namespace()
    if isinstance(belief, DiscreteBelief):
        masses = xp.exp(belief.masses[:, POSTERIOR])
        values, ratios = (xp.where(masses > 0, x, 0.0) for x in (belief.values, belief._ratios))
        return values, masses, ratios
    if not isinstance(belief, ContinuousBelief):
        raise InputError(f"This needs a belief about one number from a model, not {belief!r}.")
    table = belief.table
    at = CellCoordinate(np.arange(1, len(table.ratio) - 1)[:, None], _GAUSS_NODES.copy())
    t = table.t(at)
    perturbations = belief._get_perturbations(t)
    masses = xp.exp(
        evaluate_quadratics(table.density[:, POSTERIOR], at) + perturbations[..., POSTERIOR]
    )
    masses = masses * xp.diff(table.edges)[1:-1, None]
    ratios = xp.where(
        masses > 0, evaluate_quadratics(table.ratio, at) + xp.diff(perturbations)[..., 0], 0.0
    )
    masses = xp.where(getattr(belief, "resolved", True), masses / masses.sum(), np.nan)
    return belief._axis.psi(t).ravel(), masses.ravel(), ratios.ravel()


@query
def posterior_mean(belief: Belief) -> Array:
    """Return the posterior mean of ψ, or NaN if the far tails dominate it or it is undefined."""
    xp, (values, masses, _) = get_namespace(), _build_posterior_quadrature(belief)
    mean = masses @ values
    deviations, cdf = masses * xp.abs(values - mean), masses.cumsum()
    is_tail = (cdf < _TAIL_PROBABILITY) | (cdf - masses > 1 - _TAIL_PROBABILITY)
    is_defined = xp.where(is_tail, deviations, 0.0).sum() <= _MAX_TAIL_FRACTION * deviations.sum()
    return xp.where(is_defined | isinstance(belief, DiscreteBelief), mean, np.nan)[()]


@query
def divergence(belief: Belief) -> Array:
    """Return the posterior mean of log RB: the Kullback-Leibler divergence from the prior."""
    _, masses, ratios = _build_posterior_quadrature(belief)
    return masses @ ratios


@query
def compute_log_marginal_likelihood(belief: Belief) -> Array:
    """Return the log prior predictive density of the data, up to a constant of the model."""
    if not isinstance(belief, ContinuousBelief):
        raise InputError("The density of the data is known only where psi is continuous.")
    totals = belief.table.totals + belief._get_total_perturbations()
    return get_namespace().where(
        getattr(belief, "resolved", True), totals[POSTERIOR] - totals[PRIOR], np.nan
    )[()]


def tabulate_log_ratio(belief: Belief) -> tuple[Array, Array]:
    """Return increasing values of ψ with posterior mass, and log RB at each. Eager only."""
    values, masses, log_ratios = _build_posterior_quadrature(belief)
    return values[masses > 0], log_ratios[masses > 0]


def compute_prior_quantiles(belief: ContinuousBelief, probabilities: Array) -> Array:
    table = belief.table
    cdf = np.r_[0, np.exp(table.mass[:, PRIOR]).cumsum()]
    return table.axis.psi(np.asarray(np.interp(probabilities, cdf, table.edges)))


def get_support_bounds(belief: ContinuousBelief) -> tuple[Array, Array]:
    return belief.table.axis.range.lower, belief.table.axis.range.upper


def build_prior_quadrature(belief: Belief, node_count: int) -> tuple[Array, Array]:
    """Return values of ψ and weights for a prior mean. A discrete ψ gets all its values."""
    if isinstance(belief, DiscreteBelief):
        weights = np.exp(belief.masses[:, PRIOR])
        return belief.values[weights > 0], weights[weights > 0]
    assert isinstance(belief, ContinuousBelief)
    nodes, weights = np.polynomial.legendre.leggauss(node_count)
    return compute_prior_quantiles(belief, (nodes + 1) / 2), weights / 2
