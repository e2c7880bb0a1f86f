"""Projection onto a slice {ψ = value} along one coordinate in which ψ is monotone.

Unlike `find_line_intersection`, it converges relative to the coordinate and needs no scale of ψ,
so one projection serves every data set and every prior draw.
"""

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.compiler.function import Function
from rbjax.density.level_sets import evaluate_with_gradient
from rbjax.model.problem import Problem
from rbjax.numerics.backend import Array, get_epsilon, jit_kernel, pytree_dataclass, static_field
from rbjax.numerics.root_finding import RootSearchState, find_root

# Powers of machine epsilon: the relative step at which the search stops, and that of a valid root.
_STOP_EXPONENT, _ROOT_EXPONENT = 0.6, 0.5
_REAL_BOUND, _LOG_SCALE_BOUND = 1e12, 37.0  # beyond the second, a logistic transform saturates
_MIN_NONZERO_FRACTION = 0.9  # of the slopes along a pivot; empirical


@pytree_dataclass
class Pivot:
    psi: Function
    index: int = static_field()
    slope_sign: float = static_field()
    bound: float = static_field()  # on the magnitude of the coordinate

    def project(self, x: Array, value: Array) -> tuple[Array, Array]:
        """Return `x` moved onto the slice and -log |slope| there, or -inf if there is no root."""
        axis = np.arange(len(x)) == self.index

        def compute_residual(position: Array) -> Array:
            return self.slope_sign * (self.psi(jnp.where(axis, position, x)) - value)

        def linearize(position: Array) -> tuple[Array, Array]:
            return jax.jvp(compute_residual, (position,), (jnp.ones_like(position),))

        def has_converged(search: RootSearchState) -> Array:
            step = get_epsilon() ** _STOP_EXPONENT * (1 + abs(search.x))
            return (abs(search.residual) < step * search.slope) | (search.high - search.low < step)

        start = jnp.clip(x[self.index], -self.bound, self.bound)
        end = find_root(linearize, start, -self.bound, self.bound, has_converged)
        is_root = abs(end.residual) < get_epsilon() ** _ROOT_EXPONENT * end.slope * (1 + abs(end.x))
        log_jacobian = jnp.where(is_root, -jnp.log(end.slope), -jnp.inf)
        return jnp.where(axis & is_root, end.x, x), log_jacobian


def select_pivot(problem: Problem, points: Array, free: np.ndarray) -> Pivot | None:
    """Return the `free` coordinate that moves ψ most, of those monotone at all `points`."""
    slopes = np.nan_to_num(evaluate_with_gradient(problem.psi, points)[1])
    is_allowed = (slopes >= 0).all(0) | (slopes <= 0).all(0)
    is_allowed &= (slopes != 0).mean(0) > _MIN_NONZERO_FRACTION
    is_allowed &= free & problem.structure.quantity_mask & ~problem.structure.discrete
    if not is_allowed.any():
        return None
    sensitivity = np.median(abs(slopes), 0) * np.subtract(*np.quantile(points, [0.9, 0.1], 0))
    index = int(np.where(is_allowed, sensitivity, -1).argmax())
    is_real = problem.lower[index] == -np.inf and problem.upper[index] == np.inf
    bound = _REAL_BOUND if is_real else _LOG_SCALE_BOUND
    return Pivot(problem.psi, index, float(np.sign(slopes[:, index].sum())), bound)


project_onto_slices = jit_kernel(jax.vmap(Pivot.project, (None, 0, 0)))
