"""The density of a piecewise monotone function ψ of one coordinate x, by change of variables.

With y the unconstrained ψ, p(y) = Σ p(x_k) |dx_k / dy| over the root x_k on each branch.
"""

import dataclasses

import jax
import numpy as np

from rbjax.compiler.function import Function
from rbjax.density.level_sets import (
    UnconstrainedQuantity,
    evaluate_with_gradient,
    find_line_intersection,
)
from rbjax.density.starting_points import build_scan_offsets
from rbjax.marginals.slice_quadrature import MarginalEstimator
from rbjax.numerics.backend import (
    Array,
    get_epsilon,
    get_namespace,
    jit_kernel,
    make_constant,
    pytree_dataclass,
    while_loop,
)
from rbjax.numerics.batching import find_indices, map_in_batches
from rbjax.numerics.rules import Estimate, Rule

# Where turning points are sought, in standard deviations from a mode; empirical.
_NEAR_OFFSETS = make_constant(build_scan_offsets(3.5, 193))
_FAR_OFFSETS = make_constant(np.geomspace(40, 1e6, 24))
_BRACKET_GRID = make_constant(np.linspace(0, 1, 65))
_NOISE_EPSILONS = 100  # a smaller relative change in ψ is treated as rounding; empirical
_BRACKET_ITERATIONS = 10  # each narrows a bracket by a factor of 32
_STEP_EXPONENT = 0.55  # of machine epsilon, for the least distance to a turning point; empirical


@pytree_dataclass
class MonotoneBranches:
    """The intervals of s on which ψ(base + s·step) is monotone."""

    base: Array
    step: Array
    pieces: Array  # [branch, (least s, greatest s, +1 or -1)]
    is_active: Array  # [branch]: False for padding
    is_within_capacity: Array  # whether the branch count is within the capacity


@pytree_dataclass
class ChangeOfVariables:
    inner: MarginalEstimator  # of the coordinate
    quantity: UnconstrainedQuantity
    branches: MonotoneBranches
    centre: Array  # a typical value of the coordinate

    @property
    def rules(self) -> tuple[Rule, ...]:
        return self.inner.rules

    @property
    def modes(self) -> int:
        return self.inner.modes

    @property
    def cost(self) -> int:
        return self.inner.cost * len(self.branches.is_active)

    def translate(self, offset: Array, y_offset: Array) -> "ChangeOfVariables":
        return dataclasses.replace(self, inner=self.inner.translate(offset, y_offset))

    def integrate(self, y: Array, rule: Rule, target_error: float) -> Estimate:
        coordinate, log_jacobian = self._locate_roots(y)
        estimate = self.inner.integrate(coordinate, rule, target_error)
        return estimate.add_log_factor(log_jacobian).sum_groups(len(self.branches.is_active))

    def points(self, y: Array, easy: bool) -> tuple[Array, Array]:
        """As `SliceQuadrature.points`."""
        coordinate, log_jacobian = self._locate_roots(y)
        x, terms = self.inner.points(coordinate, easy)  # type: ignore[attr-defined]
        terms = (terms + log_jacobian[:, None]).reshape(len(y), -1)
        return x.reshape(*terms.shape, -1), terms

    def _locate_roots(self, y: Array) -> tuple[Array, Array]:
        """Return the coordinate at each root and its log Jacobian, both [y × branch]."""
        xp, branches = get_namespace(), self.branches
        count, unit = len(branches.is_active), branches.step.sum()
        arguments = xp.repeat(y, count), xp.tile(branches.pieces, (len(y), 1))
        s, log_jacobian = map_in_batches(
            _solve_roots, (self.quantity, branches.base, branches.step), arguments, 128
        )
        log_jacobian = xp.where(
            xp.tile(branches.is_active, len(y)), log_jacobian + xp.log(unit), -np.inf
        )
        return xp.where(log_jacobian > -np.inf, s * unit, self.centre), log_jacobian


def find_resolvable_range(quantity: UnconstrainedQuantity, branches: MonotoneBranches) -> Array:
    """Return the range of y whose roots are resolvable in floating point.

    It is limited by turning points at which ψ has a bound or a pole.
    """
    xp, turning_points, is_active = get_namespace(), branches.pieces[1:, 0], branches.is_active[1:]
    if not len(turning_points):
        return np.array([-np.inf, np.inf])
    step = get_epsilon() ** _STEP_EXPONENT * (abs(turning_points) + 1)
    s = turning_points[:, None] + step[:, None] * np.array([-1, -1e-3, 1e-3, 1])
    values = evaluate_with_gradient(quantity.psi, branches.base + s[..., None] * branches.step)[0]
    y = quantity.range.unconstrain(values)
    near, nearer = y[:, ::3], y[:, 1:3]
    is_steep = (abs(nearer - near) > quantity.width) & is_active[:, None]
    lower = near.max(where=is_steep & (nearer < near), initial=-np.inf)
    return xp.stack([lower, near.min(where=is_steep & (nearer > near), initial=np.inf)])


@jit_kernel
def _solve_roots(
    quantity: UnconstrainedQuantity, base: Array, step: Array, y: Array, pieces: Array
) -> tuple[Array, Array]:
    def solve(y: Array, piece: Array) -> tuple[Array, Array]:
        return find_line_intersection(
            quantity, base, step, y, piece[2], piece[0], piece[1], is_exact=True
        )

    return jax.vmap(solve)(y, pieces)


def find_monotone_branches(
    psi: Function, x: Array, axis: np.ndarray, centres: Array, scales: Array, capacity: int
) -> MonotoneBranches:
    """Bracket the turning points of ψ along `axis` on a grid, and narrow each by grid search.

    The grid is dense within some `scales` of `centres`, and geometric further out.
    """
    xp = get_namespace()
    base, step = x * ~axis, axis * scales[0]

    def evaluate_psi(s: Array) -> Array:
        return evaluate_with_gradient(psi, base + s[..., None] * step)[0]

    near = (centres[:, None] + scales[:, None] * _NEAR_OFFSETS()).ravel() / scales[0]
    middle = centres[0] / scales[0]
    s = xp.sort(xp.concatenate([near, middle - _FAR_OFFSETS(), middle + _FAR_OFFSETS()]))
    values = evaluate_psi(s)
    changes = values[1:] - values[:-1]
    noise = _NOISE_EPSILONS * get_epsilon() * xp.minimum(abs(values[1:]), abs(values[:-1]))
    signs = xp.where(abs(changes) > noise, xp.sign(changes), 0.0)
    # Where ψ is constant, as in a saturated tail, it keeps its previous direction.
    last_signed = xp.maximum.accumulate(
        xp.where(signs != 0, np.arange(len(signs)), (signs != 0).argmax())
    )
    signs = signs[last_signed]
    is_turning = signs[1:] != signs[:-1]
    index, is_active = find_indices(is_turning, capacity - 1)
    previous_signs = signs[index]

    def narrow_brackets(state: tuple[Array, int]) -> tuple[Array, int]:
        (low, high), count = state
        grid = low[:, None] + (high - low)[:, None] * _BRACKET_GRID()
        objective = xp.nan_to_num(previous_signs[:, None] * evaluate_psi(grid), nan=-np.inf)
        best = grid[np.arange(len(grid)), objective.argmax(1)]
        gap = (high - low) * _BRACKET_GRID()[1]
        return xp.stack([best - gap, best + gap]), count + 1

    brackets = xp.stack([s[last_signed[index]], s[index + 2]])
    if len(index):
        brackets = while_loop(
            lambda state: state[1] < _BRACKET_ITERATIONS, narrow_brackets, (brackets, 0)
        )[0]
    turning_points = xp.where(is_active, brackets.mean(0), np.inf)
    edges = xp.concatenate([np.full(1, -np.inf), turning_points, np.full(1, np.inf)])
    is_active = xp.concatenate([np.ones(1, bool), is_active])
    directions = signs[0] * (-1.0) ** np.arange(len(is_active))
    pieces = xp.stack(
        [xp.where(is_active, edges[:-1], 0.0), xp.where(is_active, edges[1:], 1.0), directions], 1
    )
    return MonotoneBranches(base, step, pieces, is_active, is_turning.sum() < capacity)
