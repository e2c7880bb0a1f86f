"""Derivatives of integrals over slices, by importance reweighting of fixed nodes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.compiler.function import Function
from rbjax.density.level_sets import select_batch_size
from rbjax.errors import InputError
from rbjax.marginals.density_state import DensityState
from rbjax.marginals.slice_quadrature import SliceQuadrature
from rbjax.numerics.autodiff import get_perturbation, stop_gradients
from rbjax.numerics.backend import Array
from rbjax.numerics.batching import map_in_batches
from rbjax.numerics.logspace import LOG_ZERO, logsumexp

_LOG_WEIGHT_CUTOFF = 30.0  # a node this far below its slice's log integral is ignored
# Empirical bounds on a derivative that should be zero, relative to the score's scale.
_RANDOM_RULE_TOLERANCE = 0.03
_DETERMINISTIC_RULE_TOLERANCE = 0.005
_ABSOLUTE_TOLERANCE = 1e-6
_MAX_DETERMINISTIC_NODES = 100  # fixed rules with more nodes use Sobol points


class WeightedNodes(NamedTuple):
    """Quadrature nodes that are held fixed under differentiation."""

    x: Array  # [..., node, size]
    weights: Array  # [..., node]; sum to 1 on each slice
    log_integrals: Array  # [...]

    @classmethod
    def from_log_terms(cls, x: Array, log_terms: Array) -> "WeightedNodes":
        """Normalise `log_terms` [row, node] into weights for the nodes `x`."""
        log_integrals = logsumexp(log_terms)
        cutoff = jnp.maximum(log_integrals[:, None] - _LOG_WEIGHT_CUTOFF, 1e-5 * LOG_ZERO)
        is_active = log_terms > cutoff
        weights = jnp.where(is_active, jnp.exp(log_terms - log_integrals[:, None]), 0.0)
        # Zero-weight nodes are replaced by the highest node, so they cannot give NaN gradients.
        best = x.reshape(-1, x.shape[-1])[log_terms.argmax()]
        x = jnp.where(is_active[..., None], x, best)
        return cls(x, weights, jnp.maximum(log_integrals, LOG_ZERO))

    def compute_weighted_mean(self, values: Array) -> Array:
        return (self.weights * values).sum(-1)

    def compute_log_integral_perturbation(self, log_terms: Array) -> Array:
        """Return zeros that carry the derivatives of `log_integrals`.

        Uses log(I(a) / I(a0)) = log E[f(x; a) / f(x; a0)], with the expectation over the nodes for
        the inputs a0. `log_terms` is log f at `x`, with shape [..., node].
        """
        return jnp.log1p(self.compute_weighted_mean(jnp.expm1(get_perturbation(log_terms))))


class LevelSetProjection(NamedTuple):
    """Keeps nodes on their slices when ψ itself is perturbed."""

    y: Any  # a callable pytree that maps a point to y
    directions: Array  # [component, size]
    shift: Array = 0.0  # of y

    def project(self, x: Array) -> tuple[Array, Array]:
        """Return the projection of `x` along `directions`, and log |ds/dy| there."""

        def evaluate_y(s: Array) -> Array:
            return jnp.ravel(self.y(x + s @ self.directions))

        s = jnp.zeros(len(self.directions))
        target, jacobian = stop_gradients((evaluate_y(s), jax.jacfwd(evaluate_y)(s)))
        inverse = 1 / jacobian if len(s) == 1 else jnp.linalg.inv(jacobian)
        # Each Newton step makes one more derivative order exact. A maximum along y needs three.
        for _ in range(3):
            s = s - inverse @ get_perturbation(evaluate_y(s) - target - self.shift)
        matrix = jax.jacfwd(evaluate_y)(s)
        log_determinant = (
            jnp.log(abs(matrix[0, 0])) if len(s) == 1 else jnp.linalg.slogdet(matrix)[1]
        )
        return x + s @ self.directions, -log_determinant


def evaluate_log_integrand(
    density: Function, projection: LevelSetProjection | None, x: Array
) -> Array:
    """Evaluate the log integrand at `x` [..., size]. Gradients recompute it, to save memory."""
    points = x.reshape(-1, x.shape[-1])
    batch_size = select_batch_size(4 * density.cost, x.shape[-1])
    log_terms = map_in_batches(_log_integrand_kernel, (density, projection), (points,), batch_size)
    log_terms = log_terms.reshape(x.shape[:-1])
    # An input that only positions a discontinuity has zero derivative at every node. The zero term
    # keeps its tangent live, so that the derivative checks run.
    inputs = [x for x in jax.tree.leaves(density) if x.dtype.kind == "f"]
    return log_terms + sum((0 * x).sum(where=abs(x) != np.inf) for x in inputs)


@jax.checkpoint
@functools.partial(jax.vmap, in_axes=(None, None, 0))
def _log_integrand_kernel(
    density: Function, projection: LevelSetProjection | None, x: Array
) -> Array:
    x, log_jacobian = (x, 0.0) if projection is None else projection.project(x)
    return density(x) + log_jacobian


class AffineInvarianceCheck(NamedTuple):
    """An affine change of variables, under which a density's integral must be invariant.

    Fixed nodes miss a discontinuity that moves between them, and the curvature at a
    nondifferentiable point. In those cases, or with too few nodes, the computed integral varies.
    """

    centre: Array
    shift: Array
    stretch: Array  # for each coordinate

    @classmethod
    def from_state(cls, state: DensityState) -> "AffineInvarianceCheck":
        best, dimension = state.mode_search.best, max(len(state.density.continuous), 1)
        weights = state.density.mask(len(best.x)) / dimension**0.5
        signs = np.resize([1.0, 1.0, -1.0], best.factor.shape[1])
        return cls(best.x, best.factor @ signs * weights, 0.5 * weights)

    def evaluate_log_terms(self, density: Function, x: Array, amplitude: Array) -> Array:
        transformed = x + amplitude * (self.shift + self.stretch * (x - self.centre))
        log_jacobian = jnp.log1p(amplitude * self.stretch).sum()
        return evaluate_log_integrand(density, None, transformed) + log_jacobian


def compute_score_moments(
    weighted_nodes: WeightedNodes, evaluate_log_terms: Callable[[Array], Array], order: int
) -> Array:
    """Return [2, ...]: each integral's relative derivative of `order`, and mean squared score."""

    def compute_score(amplitude: Array) -> Array:
        return jax.jvp(evaluate_log_terms, (amplitude,), (jnp.ones(()),))[1]

    if order == 1:
        score = derivative = compute_score(jnp.zeros(()))
    else:
        score, curvature = jax.jvp(compute_score, (jnp.zeros(()),), (jnp.ones(()),))
        derivative = curvature + score**2
    return weighted_nodes.compute_weighted_mean(jnp.stack([derivative, score**2]))


def is_derivative_zero(moments: Array, order: int, is_random: bool) -> Array:
    """Return whether `moments`, from `compute_score_moments`, are consistent with zero."""
    tolerance = _RANDOM_RULE_TOLERANCE if is_random else _DETERMINISTIC_RULE_TOLERANCE
    return abs(moments[0]) <= tolerance * moments[1] ** (order / 2) + _ABSOLUTE_TOLERANCE


def is_smooth(
    context: tuple[WeightedNodes, Array, Function, AffineInvarianceCheck], order: int
) -> Array:
    """Apply `AffineInvarianceCheck` to weighted slices that partition the full space."""
    nodes, weights, density, invariance_check = context
    evaluate_log_terms = functools.partial(invariance_check.evaluate_log_terms, density, nodes.x)
    moments = compute_score_moments(nodes, evaluate_log_terms, order) @ weights
    return is_derivative_zero(moments, order, nodes.x.shape[1] > _MAX_DETERMINISTIC_NODES)


def get_slice_quadrature(marginal: Any) -> SliceQuadrature:
    """Return the `SliceQuadrature` that `marginal` wraps, or raise if it is not differentiable."""
    while hasattr(marginal, "inner"):
        marginal = marginal.inner
    is_differentiable = isinstance(marginal, SliceQuadrature) and isinstance(
        marginal.density.function, Function
    )
    return marginal if is_differentiable else raise_no_derivative()


def raise_no_derivative(*_: Any) -> NoReturn:
    raise InputError(
        "There are no derivatives for latents that are integrated out in blocks, nor for a psi "
        "like a norm, a maximum or an argmax of several parameters."
    )
