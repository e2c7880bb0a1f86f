"""Array code that runs both eagerly and under JAX transformations.

An eager call runs its control flow in NumPy, so only the model's kernels are compiled and array
shapes can be dynamic. Under a JAX transformation the same code is traced, with static capacities.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, cast, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.extend.core import get_opaque_trace_state

Array = Any
# An array, or a Python or NumPy scalar.
ArrayLike = jax.Array | np.ndarray | np.number | np.bool_ | float
# A user's argument that `np.asarray` converts: also a sequence or a pandas object.
ArrayInput = npt.ArrayLike
# Nested containers of arrays, whose structure the type system cannot express.
PyTree = Any
# NumPy's Boolean scalars, typed as the arrays of shape () that they stand for in an eager call.
FALSE, TRUE = (np.asarray(value)[()] for value in (False, True))
T = TypeVar("T")
P = ParamSpec("P")


# Halves the compilation time of kernels with many small operations, at the same run time. JAX 0.11
# and later have no such option.
_FAST_COMPILE_OPTIONS = (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
)

_UNOPTIMIZED_OPTIONS = {"xla_backend_optimization_level": 0}
_IS_UNOPTIMIZED = contextvars.ContextVar("is_unoptimized", default=False)

with jax.core.eval_context():
    _EAGER_TRACE_STATE = get_opaque_trace_state()


def is_tracing() -> bool:
    return get_opaque_trace_state() != _EAGER_TRACE_STATE


def jit_kernel(function: Callable[..., T], **options: Any) -> Callable[..., T]:
    """Apply `jax.jit` with options that reduce the compilation time of an eager call."""
    variants = None, _FAST_COMPILE_OPTIONS, _FAST_COMPILE_OPTIONS | _UNOPTIMIZED_OPTIONS
    nested, *outermost = (jax.jit(function, **options, compiler_options=o) for o in variants)
    return lambda *args: (nested if is_tracing() else outermost[_IS_UNOPTIMIZED.get()])(*args)


@contextlib.contextmanager
def skip_optimization(is_skipped: bool = True) -> Iterator[None]:
    """Compile kernels about three times faster, for a computation that runs them only briefly."""
    token = _IS_UNOPTIMIZED.set(is_skipped)
    try:
        yield
    finally:
        _IS_UNOPTIMIZED.reset(token)


def jit_when_tracing(*static_argnums: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator under which equal calls in a traced program share one trace.

    An eager call runs the function in NumPy.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        jitted = jax.jit(function, static_argnums=static_argnums)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            return (jitted if is_tracing() else function)(*args, **kwargs)

        return call

    return decorate


def get_namespace() -> Any:
    return jnp if is_tracing() else np


def is_cpu_backend() -> bool:
    """Return whether the backend is a CPU. Batches fit its cache, or saturate an accelerator."""
    return jax.default_backend() == "cpu"


def is_double() -> bool:
    return jax.enable_x64.value


def get_float_dtype() -> Any:
    return np.float64 if is_double() else np.float32


def get_int_dtype() -> Any:
    return np.int64 if is_double() else np.int32


def get_epsilon() -> float:
    """Return the machine epsilon of the kernels' floating-point type."""
    return 2.0**-52 if is_double() else 2.0**-23


@contextlib.contextmanager
def use_precision(double: bool | None = None) -> Iterator[None]:
    """Set the precision: the caller's when traced, else `double` (default float64, except TPU)."""
    if is_tracing():
        double = is_double()
    elif double is None:
        double = jax.default_backend() != "tpu"
    with np.errstate(all="ignore"), jax.default_matmul_precision("highest"):
        if double == is_double():
            yield
        else:
            with jax.enable_x64(double):
                yield


@contextlib.contextmanager
def leave_trace(double: bool) -> Iterator[None]:
    """Compute eagerly in the given precision, even inside a JAX transformation."""
    with jax.core.eval_context(), use_precision(double):
        yield


def make_constant(values: Any) -> Callable[[], Array]:
    """Return a function that creates a new view of the constant array `values` on each call.

    JAX caches, by object identity, the precision in which it first traced a NumPy array, and then
    fails on the same object in the other precision.
    """
    return np.asarray(values).view


def cache_arrays(function: Callable[P, T]) -> Callable[P, T]:
    """Cache a function that returns NumPy arrays, and return views as `make_constant` does."""
    cached = functools.lru_cache(maxsize=64)(function)

    @functools.wraps(function)
    def get_views(*args: Any) -> Any:
        arrays: Any = cached(*args)
        return tuple(x.view() for x in arrays) if isinstance(arrays, tuple) else arrays.view()

    return cast(Callable[P, T], get_views)


def static_field(**options: Any) -> Any:
    """Mark a field of a `pytree_dataclass` as static metadata instead of a leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static_field,))
def pytree_dataclass(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and register it as a pytree."""
    frozen = dataclasses.dataclass(frozen=True, eq=False, repr=cls.__repr__ is object.__repr__)
    return jax.tree_util.register_dataclass(frozen(cls))


def cond(condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """Branch on a `condition` that may be concrete, traced or elementwise."""
    if getattr(condition, "ndim", 0):
        return get_namespace().where(condition, if_true(), if_false())
    if isinstance(condition, jax.core.Tracer):
        return jax.lax.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def may_hold(condition: Array) -> bool:
    """Return False only if `condition` is known to be false, so that work can be skipped."""
    return isinstance(condition, jax.core.Tracer) or bool(condition)


def any_across_batch(mask: Array) -> Array:
    """Reduce `mask` with `any`, including `vmap` axes, so control flow on it stays unbatched."""
    return _reduce_any(mask) if isinstance(mask, jax.core.Tracer) else mask.any()


@jax.custom_batching.custom_vmap
def _reduce_any(mask: Array) -> Array:
    return mask.any()


@_reduce_any.def_vmap
def _reduce_any_batched(size: int, batched: list[bool], mask: Array) -> tuple[Array, bool]:
    return _reduce_any(mask), False


def select_lazily(mask: Array, compute: Callable[[], Array], default: Array) -> Array:
    """Return `where(mask, compute(), default)`, running `compute` only if `mask` has a True."""
    return jax.lax.cond(
        any_across_batch(mask), lambda: jnp.where(mask, compute(), default), lambda: default
    )


def while_loop(should_continue: Callable[[T], ArrayLike], step: Callable[[T], T], state: T) -> T:
    """Run `jax.lax.while_loop` when tracing, and a Python loop otherwise."""
    if is_tracing():
        # A weakly typed initial state would cause `step` to be traced twice.
        state = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)
        return jax.lax.while_loop(should_continue, step, state)
    while should_continue(state):
        state = step(state)
    return state


def clip(x: Array, lower: ArrayLike, upper: ArrayLike) -> Array:
    # A fifth of the cost of np.clip on short arrays.
    xp = get_namespace()
    return xp.minimum(xp.maximum(x, lower), upper)
