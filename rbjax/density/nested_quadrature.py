"""Marginalisation of latent blocks by adaptive Gauss-Hermite quadrature, or by enumeration.

The blocks are conditionally independent given the outer coordinates, so all are integrated in one
pass. Nodes are centred and scaled by each block's mode and Hessian, which removes a funnel under
any parameterisation.
"""

import dataclasses
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.compiler.function import Function
from rbjax.numerics.backend import (
    Array,
    cache_arrays,
    get_epsilon,
    get_namespace,
    pytree_dataclass,
    static_field,
    while_loop,
)
from rbjax.numerics.importance_sampling import build_student_nodes
from rbjax.numerics.linalg import factorize_precision
from rbjax.numerics.quadrature import build_centered_rule
from rbjax.numerics.trust_region import QuadraticModel, maximize_trust_region

_MAX_ENUMERATED_VALUES = 512
# By block dimension. Order 3 is omitted: on a Poisson term it gives the same value as order 1.
_HERMITE_ORDERS = {1: (1, 4, 8, 14), 2: (1, 4, 7, 11, 16), 3: (1, 4, 6, 9, 14)}
# (step, nodes on each side of 0), by block dimension.
_TRAPEZOID_GRIDS = {1: ((0.5, 20), (0.25, 64), (0.0625, 256)), 2: ((0.5, 20),), 3: ()}
_LOG_TERM_CUTOFF = 20  # an enumerated term this far below its log sum is negligible
_BLOCK_ERROR_FACTOR = 0.3  # empirical weight of per-block changes, which may cancel in the sum
_ALTERNATIVE_NODE_SCALE = 1.07  # empirical; makes the error estimate use different nodes


class RuleSequence(NamedTuple):
    """Quadrature rules of increasing order, concatenated."""

    nodes: Array  # [node, dimension]
    log_weights: Array
    ends: Array  # [rule]; the end index of each rule's nodes


class _BlockModes(NamedTuple):
    z: Array  # [block, dimension]
    value: Array  # [block]
    root: Array  # [block, dimension, dimension]; a square root of the covariance
    log_volume: Array


@pytree_dataclass
class NestedQuadrature:
    """The marginal log density of the outer coordinates."""

    terms: Function  # the log density's terms, as a function of the full vector
    block_indices: Array  # [term]; the term's block, or the block count if it has none
    start: Array  # the full vector
    rule_sequence: RuleSequence
    min_rule_index: Array  # the lowest rule to accept
    tolerance: Array  # on the difference between consecutive rules
    outer: tuple[int, ...] = static_field()
    blocks: tuple[tuple[int, ...], ...] = static_field()
    levels: int | None = static_field()  # a discrete block's support size; 0 if it is infinite

    @property
    def cost(self) -> int:
        size = len(self.blocks[0])
        passes = 8 * size + min(4 ** (size + 1), 64) if self.levels is None else self.levels or 60
        return passes * (self.terms.cost + 4 * len(self.block_indices))

    def __call__(self, x: Array) -> Array:
        return self._integrate_blocks(x) if self.levels is None else self._enumerate_blocks(x)

    def _enumerate_blocks(self, x: Array) -> Array:
        """Sum over each block's values; on an infinite support, until new terms are negligible."""
        z = self.start[np.array(self.blocks)]

        def add_value(state: tuple) -> tuple:
            k, sums, outer_sum, _ = state
            values, outer_value = self._evaluate_blocks(x, z + k)
            # A support check shared by all blocks gives -inf if any one block is out of range.
            outer_sum = jnp.fmax(outer_sum, outer_value)
            return (
                k + 1,
                jnp.logaddexp(sums, values),
                outer_sum,
                (values < sums - _LOG_TERM_CUTOFF).all(),
            )

        def should_continue(state: tuple) -> Array:
            k, *_, is_negligible = state
            if self.levels:
                return k < self.levels
            return (k < 2 * 4**self.min_rule_index) | (
                ~is_negligible & (k < _MAX_ENUMERATED_VALUES * (1 + self.min_rule_index))
            )

        initial = 0, jnp.full(len(z), -jnp.inf), -jnp.inf, False
        _, sums, outer_sum, _ = while_loop(should_continue, add_value, initial)
        return sums.sum() + outer_sum

    def _integrate_blocks(self, x: Array) -> Array:
        """Apply successive rules until two consecutive ones agree to within `tolerance`."""
        modes, (nodes, log_weights, ends) = self._find_block_modes(x), self.rule_sequence
        scale = jnp.sqrt((modes.root**2).sum(1))
        # Nodes within rounding error of the mode coincide. The Laplace value is then exact.
        is_degenerate = (scale < get_epsilon() ** 0.6 * abs(modes.z)).any(1)
        laplace = modes.value + modes.z.shape[1] / 2 * np.log(2 * np.pi)
        is_adaptive = (self.tolerance < jnp.inf) & (modes.value > -jnp.inf).all()

        def add_node(k: Array, sums: Array) -> Array:
            values = self._evaluate_blocks(x, modes.z + nodes[k] @ modes.root)[0]
            return jnp.logaddexp(sums, values + log_weights[k])

        def apply_next_rule(state: tuple) -> tuple:
            rule, previous_sums, _ = state
            sums = jnp.full_like(previous_sums, -jnp.inf)
            sums = jax.lax.fori_loop(ends[rule - 1], ends[rule], add_node, sums)
            sums = jnp.where(is_degenerate, laplace, sums)
            change = sums - previous_sums
            error = abs(change.sum()) + _BLOCK_ERROR_FACTOR * jnp.sqrt(change @ change)
            return (
                rule + 1,
                sums,
                ((error < self.tolerance) | ~is_adaptive) & (rule >= self.min_rule_index),
            )

        state = (
            jnp.maximum(self.min_rule_index - is_adaptive, 1),
            laplace,
            (self.min_rule_index == 0) & ~is_adaptive,
        )
        sums = while_loop(lambda s: ~s[2] & (s[0] < len(ends)), apply_next_rule, state)[1]
        return (sums + modes.log_volume).sum() + self._evaluate_blocks(x, modes.z)[1]

    def fix_rule(self) -> "NestedQuadrature":
        """Return a copy that uses one cheap rule at all points, for finite differences."""
        min_rule_index = self.min_rule_index * (len(self.blocks[0]) in _HERMITE_ORDERS)
        return dataclasses.replace(
            self, min_rule_index=min_rule_index, tolerance=np.inf + self.tolerance
        )

    def build_alternative(self) -> "NestedQuadrature":
        """Return a copy with different nodes and a higher minimum rule, to estimate the error."""
        size = len(self.blocks[0])
        min_rule_index = (
            len(_HERMITE_ORDERS[size]) - (size > 1)
            if size in _HERMITE_ORDERS and self.levels is None
            else 3
        )
        rule_sequence = build_rule_sequence(size, is_alternative=True)
        finer_index = get_namespace().minimum(
            get_namespace().maximum(self.min_rule_index + 1, min_rule_index),
            len(rule_sequence.ends) - 1,
        )
        return dataclasses.replace(self, rule_sequence=rule_sequence, min_rule_index=finer_index)

    def _evaluate_terms(self, x: Array, z: Array) -> Array:
        indices = np.concatenate([self.outer, np.ravel(self.blocks)]).astype(int)
        return self.terms(jnp.concatenate([x, z.ravel()])[np.argsort(indices)])

    def _sum_by_block(self, terms: Array) -> tuple[Array, Array]:
        sums = jax.ops.segment_sum(terms, self.block_indices, len(self.blocks) + 1)
        return jnp.where(jnp.isfinite(sums[:-1]), sums[:-1], -jnp.inf), sums[-1]

    def _evaluate_blocks(self, x: Array, z: Array) -> tuple[Array, Array]:
        """Return the sum of each block's terms, and the sum of the terms in no block."""
        return self._sum_by_block(self._evaluate_terms(x, z))

    def _find_block_modes(self, x: Array) -> _BlockModes:
        """Find the conditional modes of all blocks in one batched Newton iteration."""
        z = self.start[np.array(self.blocks)]

        def compute_gradient(shift: Array, z: Array) -> tuple[Array, tuple[Array, Array]]:
            terms, pullback = jax.vjp(lambda z: self._evaluate_terms(x, z), z + shift)
            (gradient,) = pullback(jnp.ones_like(terms))
            return gradient, (gradient, terms)

        def evaluate(best: QuadraticModel, step: Array) -> QuadraticModel:
            z = best.x + step
            hessian, (gradient, terms) = jax.jacfwd(compute_gradient, has_aux=True)(
                jnp.zeros(z.shape[1]), z
            )
            is_valid = jnp.isfinite(gradient).all(1)
            return QuadraticModel(
                z, jnp.where(is_valid, self._sum_by_block(terms)[0], -jnp.inf), gradient, -hessian
            )

        ones = jnp.ones_like(z)
        best, _ = maximize_trust_region(evaluate, z, ones, jnp.inf * ones, 1e3 * get_epsilon())
        root, _, log_volume = jax.vmap(factorize_precision)(best.precision, 0 * ones, ones)
        return _BlockModes(best.x, best.value, root, log_volume)


def build_rule_sequence(size: int, is_alternative: bool = False) -> RuleSequence:
    return RuleSequence(*_build_rule_arrays(size, is_alternative))


@cache_arrays
def _build_rule_arrays(size: int, is_alternative: bool) -> tuple[np.ndarray, ...]:
    if size in _HERMITE_ORDERS:
        rules_1d = [
            *map(_build_hermite_rule, _HERMITE_ORDERS[size]),
            *itertools.starmap(build_centered_rule, _TRAPEZOID_GRIDS[size]),
        ]
        node_scale = _ALTERNATIVE_NODE_SCALE if is_alternative else 1.0
        rules = [
            _build_product_rule(nodes * node_scale, log_weights_1d + np.log(node_scale), size)
            for nodes, log_weights_1d in rules_1d
        ]
    else:
        sizes = 64, 256, 1024, 4096
        rules = [
            _build_product_rule(*_build_hermite_rule(1), size),
            *(build_student_nodes(size, n, 20 * size, is_alternative) for n in sizes),
        ]
    nodes, log_weights = (np.concatenate(column) for column in zip(*rules, strict=True))
    return nodes, log_weights, np.cumsum([len(rule[1]) for rule in rules])


def _build_hermite_rule(order: int) -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    return nodes, np.log(weights) + nodes**2 / 2


def _build_product_rule(
    nodes: np.ndarray, log_weights_1d: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    index = np.array(list(itertools.product(range(len(nodes)), repeat=size)))
    return nodes[index], log_weights_1d[index].sum(1)
