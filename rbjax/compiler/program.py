"""A jaxpr with no constants, and the slices and partial evaluations of one."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from rbjax.compiler.interpreter import evaluate_inlined
from rbjax.numerics.backend import Array

# Results of these cost more to store than to compute again.
_LAPACK_PRIMITIVES = {
    "cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu", "ormqr",
    "qr", "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve",
}  # fmt: skip
_NOT_HOISTED = {"broadcast_in_dim", "iota"}

# Parts of the names of primitives that lack a mode of differentiation.
_RESTRICTS_DIFFERENTIATION = "while", "custom_vjp", "pure_callback", "io_callback", "ffi_call"

# The time of an operation on one element, with an addition as 1.
_COSTS: dict[str, float] = {
    **dict.fromkeys(["broadcast_in_dim", "reshape", "squeeze", "convert_element_type"], 0.1),
    **dict.fromkeys(["exp", "expm1", "logistic", "tanh", "gather"], 6),
    **dict.fromkeys(["log", "log1p", "pow", "sin", "cos", "erf", "erfc"], 20),
    **dict.fromkeys(["lgamma", "digamma", "cholesky", "triangular_solve"], 60),
    "dot_general": 0.3,
}


class Program:
    """A list of equations from flat inputs to flat outputs. It is hashed by identity."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.jaxpr: Any = jaxpr

    def __call__(self, *inputs: Array) -> list[Array]:
        return jax.core.eval_jaxpr(self.jaxpr, (), *inputs)

    def evaluate_differentiably(self, *inputs: Array) -> list[Array]:
        """Evaluate it without JAX's derivative rules for integer operands, which fail."""
        return evaluate_inlined(self.jaxpr, inputs)

    @property
    def inputs(self) -> list[Var]:
        return self.jaxpr.invars

    @property
    def outputs(self) -> list[Any]:
        """Variables or literals. An output that is the object in `inputs` is that input."""
        return self.jaxpr.outvars

    @property
    def input_shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [*map(get_shape, self.inputs)]

    @property
    def output_shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [*map(get_shape, self.outputs)]

    @functools.cached_property
    def has_callback(self) -> bool:
        """Whether it calls Python at run time, and so can read state that is not an input."""
        return any("callback" in eqn.primitive.name for eqn in self.list_equations())

    @functools.cached_property
    def may_lack_derivatives(self) -> bool:
        """Whether it holds a `while_loop`, a `custom_vjp` or a callback."""
        names = {eqn.primitive.name for eqn in self.list_equations()}
        return any(part in name for name in names for part in _RESTRICTS_DIFFERENTIATION)

    @property
    def supports_forward_mode(self) -> bool:
        """Whether `jax.jvp` applies in the last input. A `custom_vjp` or callback prevents it."""
        return not self.may_lack_derivatives or self._jvp is not None

    @property
    def supports_reverse_mode(self) -> bool:
        """Whether `jax.vjp` applies in the last input. A `while_loop` or callback prevents it."""
        return not self.may_lack_derivatives or self._vjp is not None

    @functools.cached_property
    def is_twice_differentiable(self) -> bool:
        """Whether both modes apply to it and to its gradient, in the last input."""
        return all(
            code is not None and code.supports_forward_mode and code.supports_reverse_mode
            for code in (self, self._vjp)
        )

    @functools.cached_property
    def _jvp(self) -> "Program | None":
        return self._trace_derivative(lambda function, x: jax.jvp(function, (x,), (x,))[1])

    @functools.cached_property
    def _vjp(self) -> "Program | None":
        return self._trace_derivative(lambda function, x: jax.vjp(function, x)[1](function(x)))

    def _trace_derivative(self, differentiate: Callable[..., Any]) -> "Program | None":
        """Return the program of `differentiate(function, x)`, or None if JAX cannot run it."""

        def compute_derivative(*inputs: Array) -> Any:
            def evaluate(x: Array) -> list[Array]:
                outputs = self.evaluate_differentiably(*inputs[:-1], x)
                return [y for y in outputs if jnp.issubdtype(jnp.result_type(y), jnp.floating)]

            return differentiate(evaluate, inputs[-1])

        try:
            jaxpr = jax.make_jaxpr(compute_derivative)(*self.input_shapes).jaxpr
        except Exception:  # JAX's rules and the user's raise errors of any type
            return None
        code = Program(jaxpr).extract([*jaxpr.constvars, *jaxpr.invars], jaxpr.outvars)
        # The JVP of a `custom_vjp` is traced to this primitive, which fails only when it is run.
        names = {eqn.primitive.name for eqn in code.list_equations()}
        return None if "custom_lin" in names else code

    @property
    def epsilon(self) -> float:
        """The largest machine epsilon among the floats that it reads or computes."""
        variables = [*self.inputs, *(v for eqn in self.list_equations() for v in eqn.outvars)]
        dtypes = {getattr(var.aval, "dtype", bool) for var in variables}
        return max(float(jnp.finfo(d).eps) for d in dtypes if jnp.issubdtype(d, jnp.floating))

    def list_sizes(self) -> list[int]:
        """Return the element count of every intermediate array."""
        return [getattr(v.aval, "size", 0) for eqn in self.list_equations() for v in eqn.outvars]

    @functools.cached_property
    def allows_concurrent_calls(self) -> bool:
        """Whether it has no callback and no LAPACK call, which can deadlock XLA's thread pool."""
        names = {eqn.primitive.name for eqn in self.list_equations()}
        return not (self.has_callback or names & _LAPACK_PRIMITIVES)

    @functools.cached_property
    def has_loop(self) -> bool:
        return any(eqn.primitive.name in ("scan", "while") for eqn in self.list_equations())

    @functools.cached_property
    def has_while_loop(self) -> bool:
        return any(eqn.primitive.name == "while" for eqn in self.list_equations())

    @property
    def has_zero_derivative(self) -> bool:
        """Whether the first output is piecewise constant in the last input."""
        return self._jvp is not None and not self._jvp.find_dependent_outputs([-1])[0]

    def list_summed_shapes(self) -> list[tuple[int, ...]]:
        """Return the shapes of the arrays that are summed over all their axes."""
        sums = [eqn for eqn in self.list_equations() if eqn.primitive.name == "reduce_sum"]
        return [eqn.invars[0].aval.shape for eqn in sums if not eqn.outvars[0].aval.shape]

    def select(self, outputs: Iterable[int]) -> "Program":
        """Return the program of the outputs with these indices, without dead code."""
        return self.extract(self.jaxpr.invars, [self.jaxpr.outvars[i] for i in outputs])

    def extract(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> "Program":
        """Return the program that computes the variables `outputs` from the variables `inputs`."""
        given, needed, kept = set(inputs), set(filter_variables(outputs)), []
        for eqn in reversed(self.jaxpr.eqns):
            if any(var in needed and var not in given for var in eqn.outvars):
                kept.append(eqn)
                needed.update(filter_variables(eqn.invars))
        return Program(build_jaxpr(self.jaxpr, inputs, outputs, kept[::-1]))

    def list_used_inputs(self, count: int) -> list[int]:
        """Return the indices of those among the first `count` inputs that the code reads."""
        used = {var for eqn in self.jaxpr.eqns for var in filter_variables(eqn.invars)}
        used.update(filter_variables(self.jaxpr.outvars))
        return [i for i, var in enumerate(self.jaxpr.invars[:count]) if var in used]

    def find_dependents(self, inputs: Iterable[int]) -> set[Var]:
        """Return the variables that depend on the inputs with these indices."""
        dependents = {self.jaxpr.invars[i] for i in inputs}
        for eqn in self.jaxpr.eqns:
            if not dependents.isdisjoint(filter_variables(eqn.invars)):
                dependents.update(eqn.outvars)
        return dependents

    def find_dependent_outputs(self, inputs: Iterable[int]) -> list[bool]:
        """Return, for each output, whether it depends on an input with one of these indices."""
        dependents = self.find_dependents(inputs)
        return [isinstance(out, Var) and out in dependents for out in self.jaxpr.outvars]

    def hoist(self, varying_count: int) -> tuple["Program", "Program"]:
        """Split off the equations that do not depend on the last `varying_count` inputs.

        The first program takes the other inputs. The second takes its results and the varying ones.
        """
        invars = self.jaxpr.invars
        fixed_count = len(invars) - varying_count
        invariant = self.find_dependents(range(fixed_count)) - self.find_dependents(
            range(fixed_count, len(invars))
        )
        needed = set(filter_variables(self.jaxpr.outvars))
        for eqn in reversed(self.jaxpr.eqns):
            if eqn.primitive.name in _NOT_HOISTED:
                invariant.difference_update(eqn.outvars)
            if any(var in needed and var not in invariant for var in eqn.outvars):
                needed.update(filter_variables(eqn.invars))
        in_order = [*invars, *(var for eqn in self.jaxpr.eqns for var in eqn.outvars)]
        passed = [var for var in in_order if var in needed and var in invariant]
        first = self.extract(invars[:fixed_count], passed)
        return first, self.extract([*passed, *invars[fixed_count:]], self.jaxpr.outvars)

    def list_equations(self) -> list[Any]:
        """Return all equations, including those of nested calls and loops."""
        eqns = list(self.jaxpr.eqns)
        for eqn in eqns:
            eqns.extend(inner for jaxpr in jaxprs_in_params(eqn.params) for inner in jaxpr.eqns)
        return eqns

    @functools.cached_property
    def cost(self) -> int:
        """Roughly the number of arithmetic operations in one call."""
        return _estimate_cost(self.jaxpr)


def get_shape(atom: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype)


def filter_variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def build_jaxpr(
    jaxpr: Jaxpr, inputs: Sequence, outputs: Sequence, eqns: Sequence[JaxprEqn]
) -> Jaxpr:
    debug_info = jaxpr.debug_info.with_unknown_names()
    return Jaxpr((), list(inputs), list(outputs), list(eqns), debug_info=debug_info)


def _estimate_cost(jaxpr: Jaxpr) -> int:
    total = 0
    for eqn in jaxpr.eqns:
        inner = sum(map(_estimate_cost, jaxprs_in_params(eqn.params))) * eqn.params.get("length", 1)
        sizes = [math.prod(getattr(v.aval, "shape", ())) for v in (*eqn.invars, *eqn.outvars)]
        total += inner or math.ceil(max(sizes, default=0) * _COSTS.get(eqn.primitive.name, 1))
    return total
