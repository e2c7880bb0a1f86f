"""Projection onto level sets {ψ = constant} along fixed directions, and densities on them."""

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.compiler.function import Function
from rbjax.compiler.rewrites.loop_tiling import evaluate_tiled
from rbjax.model.problem import LogDensity
from rbjax.model.support import Range
from rbjax.numerics.backend import (
    Array,
    get_epsilon,
    get_namespace,
    is_cpu_backend,
    jit_kernel,
    pytree_dataclass,
    static_field,
    while_loop,
)
from rbjax.numerics.batching import map_in_batches
from rbjax.numerics.root_finding import RootSearchState, find_root
from rbjax.report.progress import advance_progress

_MAX_NEWTON_ITERATIONS = 120
# On a line where ψ has only overflowed or been NaN, for an ordinary and an exact root; empirical.
_MAX_NONFINITE_ITERATIONS = 20, _MAX_NEWTON_ITERATIONS
_MIN_SLOPE = 1e-30  # keeps the Jacobian finite at a stationary point, where it cancels in the ratio
# Empirical residuals, relative to the scale of y: the target, the largest that is attributed to
# rounding, and the largest that is accepted as a root.
_ROOT_TOLERANCE = 1e-8
_MAX_ROUNDING_RESIDUAL = 1e-4
_MAX_ROOT_RESIDUAL = 1e-3


@pytree_dataclass
class UnconstrainedQuantity:
    """A nonlinear ψ, or the free components of a vector ψ, mapped to the unconstrained y."""

    psi: Function
    range: Range
    width: Array  # the characteristic scale of y
    components: Array = None

    def __call__(self, x: Array) -> Array:
        psi = self.psi(x)
        return self.range.unconstrain(psi if self.components is None else psi[self.components])

    @property
    def cost(self) -> int:
        return self.psi.cost


@pytree_dataclass
class LevelSetMap:
    """A projection onto the set where ψ has a given value, or the identity on the full space.

    For a continuous ψ the set is a slice, which each line along `direction` intersects at most
    once. A vector ψ has one direction and one normal for each component.
    """

    direction: Array
    normal: Array  # the gradient of y, where y is linear
    quantity: UnconstrainedQuantity | None = None
    slope_sign: Array = np.float64(1)  # the sign of dy/ds, or 0 if it differs between lines
    steps: Function | None = None  # a piecewise constant ψ, whose level sets have volume
    codimension: int = static_field(default=1)

    @classmethod
    def build_identity(
        cls, size: int, quantity: UnconstrainedQuantity | None = None, steps: Function | None = None
    ) -> "LevelSetMap":
        return cls(np.zeros(size), np.zeros(size), quantity, steps=steps, codimension=0)

    @property
    def cost(self) -> int:
        """The arithmetic cost of `project`."""
        return 40 * self.quantity.cost if self.quantity else self.steps.cost if self.steps else 0

    def for_kernel(self) -> "LevelSetMap":
        """Reset the static `codimension`, so that slices and the full space share a kernel.

        Kernels identify a slice by its nonzero `direction`.
        """
        return LevelSetMap(self.direction, self.normal, self.quantity, self.slope_sign, self.steps)

    def project(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Return the intersection with the line through `x`, and log |ds/dy| (-inf if none)."""
        if self.steps is not None:
            return x, jnp.where(self.steps(x) == y, 0.0, -jnp.inf)
        if self.quantity is None:
            return x, jnp.zeros(())
        if self.direction.ndim > 1:
            return _project_vector(self.quantity, x, self.direction, y)
        s, log_jacobian = find_line_intersection(
            self.quantity, x, self.direction, y, self.slope_sign, -jnp.inf, jnp.inf
        )
        return x + s * self.direction, jnp.where(self.direction.any(), log_jacobian, 0.0)


def find_line_intersection(
    quantity: UnconstrainedQuantity,
    x: Array,
    direction: Array,
    y: Array,
    slope_sign: Array,
    low: Array,
    high: Array,
    is_exact: bool = False,
) -> tuple[Array, Array]:
    """Solve `quantity(x + s * direction) = y` for s in (low, high); return s and log |ds/dy|.

    `quantity` must be monotone on the interval. `is_exact` refines s to rounding error, which is
    needed where the slope vanishes, as for x³ near 0.
    """
    rounding_error = 8 * get_epsilon() * abs(y)
    tolerance = max(_ROOT_TOLERANCE, 30 * get_epsilon()) * quantity.width + rounding_error

    def residual(s: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda s: quantity(x + s * direction) - y, (s,), (jnp.ones_like(s),))

    def has_converged(search: RootSearchState) -> Array:
        if is_exact:
            return (abs(search.residual) <= rounding_error) & (
                search.smooth | (search.residual == 0)
            )
        # At so small a residual, a step that does not shrink is limited by rounding in ψ.
        is_rounding_limited = ~search.smooth & (
            abs(search.residual) < _MAX_ROUNDING_RESIDUAL * quantity.width
        )
        return (abs(search.residual) <= tolerance) | is_rounding_limited | ~direction.any()

    margin = jnp.minimum(high - low, 2.0) / 2
    start = jnp.clip(jnp.zeros_like(y), low + margin, high - margin)
    result = find_root(
        residual, start, low, high, has_converged, slope_sign, _MAX_NONFINITE_ITERATIONS[is_exact]
    )
    slope = jnp.maximum(abs(result.slope), _MIN_SLOPE * is_exact * (result.residual == 0))
    has_root = (
        abs(result.residual) <= _MAX_ROOT_RESIDUAL * quantity.width + 100 * rounding_error
    ) & (slope > 0)
    if is_exact:
        # Just beyond a critical value, the search ends at the extremum with a small residual.
        is_bracketed = (result.low > low) & (result.high < high)
        has_root &= is_bracketed | (
            abs(result.residual) <= 100 * rounding_error + 1e3 * get_epsilon() * quantity.width
        )
    return jnp.where(has_root, result.x, 0.0), jnp.where(has_root, -jnp.log(slope), -jnp.inf)


def _project_vector(
    quantity: UnconstrainedQuantity, x: Array, directions: Array, y: Array
) -> tuple[Array, Array]:
    """Project onto a vector's level set by backtracking Newton, with two exact derivatives."""

    def linearize_residual(x: Array, y: Array) -> tuple[Array, Array]:
        jacobian, residual = jax.jacfwd(
            lambda s: ((quantity(x + s @ directions) - y) / quantity.width,) * 2, has_aux=True
        )(jnp.zeros(len(directions)))
        return residual, jacobian

    def step(state: tuple) -> tuple:
        best, min_norm, trial_step, iteration = state
        residual, jacobian = linearize_residual(best + trial_step, jax.lax.stop_gradient(y))
        newton_step = -jnp.linalg.solve(jacobian, residual) @ directions
        norm = jnp.where(jnp.isfinite(newton_step).all(), jnp.arcsinh(abs(residual)).sum(), jnp.inf)
        is_accepted = norm < min_norm
        best, trial_step = (
            jnp.where(is_accepted, best + trial_step, best),
            jnp.where(is_accepted, newton_step, trial_step / 3),
        )
        return best, jnp.minimum(norm, min_norm), trial_step, iteration + 1

    tolerance = max(_ROOT_TOLERANCE, 100 * get_epsilon())
    start = jax.lax.stop_gradient(x)
    best, min_norm, _, _ = while_loop(
        lambda s: (s[1] > tolerance) & (s[3] < _MAX_NEWTON_ITERATIONS),
        step,
        (start, jnp.inf, 0 * start, 0),
    )
    x = best + (x - start)
    # Each Newton step with the Jacobian held constant makes one more derivative order exact.
    jacobian = jax.lax.stop_gradient(linearize_residual(x, y)[1])
    inverse_jacobian = jnp.where(
        min_norm < _MAX_ROOT_RESIDUAL, jnp.linalg.solve(jacobian.T, directions), 0.0
    )
    for _ in range(2):
        x = x - ((quantity(x) - y) / quantity.width) @ inverse_jacobian
    log_determinant = (
        jnp.linalg.slogdet(linearize_residual(x, y)[1])[1] + jnp.log(quantity.width).sum()
    )
    return x, jnp.where(min_norm < _MAX_ROOT_RESIDUAL, -log_determinant, -jnp.inf)


def select_batch_size(cost: int, size: int) -> int:
    """Return a power of two that amortises dispatch and keeps a batch within the cache."""
    cost_budget, max_batch_size = (
        (8_000_000, 1024 if cost < 1000 else 512) if is_cpu_backend() else (2_000_000_000, 8192)
    )
    return min(1 << max((cost_budget // (cost + size)).bit_length() - 1, 0), max_batch_size)


def evaluate_log_density(
    density: LogDensity, x: Array, level_set: LevelSetMap | None = None, y: Array = None
) -> Array:
    """Evaluate `density` at `x` [batch, ..., size], projected onto ψ = `y[batch]` if given."""
    size = x.shape[-1]
    if level_set is None or not (level_set.quantity or level_set.steps):
        advance_progress(density.cost * x.size // size)
        batch_size, points = select_batch_size(density.cost, size), x.reshape(-1, size)
        values = map_in_batches(_log_density_kernel, (density.function,), (points,), batch_size)
        return values.reshape(x.shape[:-1])
    # A batch iterates as long as its slowest root, so it holds the same few nodes of all slices.
    points = x.reshape(len(y), -1, size).swapaxes(0, 1)
    levels = get_namespace().broadcast_to(y, (len(points), *y.shape)).reshape(-1, *y.shape[1:])
    points, log_jacobian = project_points(level_set, points.reshape(-1, size), levels)
    values = evaluate_log_density(density, points) + log_jacobian
    return values.reshape(-1, len(y)).T.reshape(x.shape[:-1])


def project_points(level_set: LevelSetMap, x: Array, y: Array) -> tuple[Array, Array]:
    """Apply `LevelSetMap.project` to each row of `x` and `y`."""
    batch_size = select_batch_size(level_set.cost, x.shape[-1])
    return map_in_batches(_project_kernel, (level_set.for_kernel(),), (x, y), batch_size)


def evaluate_with_gradient(psi: Function | UnconstrainedQuantity, x: Array) -> tuple[Array, Array]:
    """Return ψ and its gradient at `x` [..., size]."""
    points = x.reshape(-1, x.shape[-1])
    batch_size = select_batch_size(psi.cost, x.shape[-1])
    values, gradients = map_in_batches(_value_and_gradient_kernel, (psi,), (points,), batch_size)
    return tuple(a.reshape(*x.shape[:-1], *a.shape[1:]) for a in (values, gradients))


_project_kernel = jit_kernel(jax.vmap(LevelSetMap.project, (None, 0, 0)))


@jit_kernel
def _log_density_kernel(function: Function, x: Array) -> Array:
    fast_function = function.evaluate_fast if isinstance(function, Function) else function
    return evaluate_tiled(lambda: jax.vmap(LogDensity(fast_function, (), ()))(x), function)


@jit_kernel
def _value_and_gradient_kernel(psi: Function, x: Array) -> tuple[Array, Array]:
    return jax.vmap(jax.jacrev(lambda x: (psi(x),) * 2, has_aux=True))(x)[::-1]
