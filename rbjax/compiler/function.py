"""Functions of the flat vector, with their constants kept apart from their program."""

from collections.abc import Callable

from rbjax.compiler.differentiation_modes import evaluate_in_both_modes
from rbjax.compiler.interning import intern_program
from rbjax.compiler.program import Program
from rbjax.compiler.rewrites.fast_math import evaluate_fast
from rbjax.compiler.staging import trace_program
from rbjax.numerics.backend import Array, jit_kernel, pytree_dataclass, static_field


@pytree_dataclass
class Function:
    """A function of the flat vector."""

    constants: tuple[Array, ...]
    code: Program = static_field()
    allows_fast_math: bool = static_field(default=True)

    def __call__(self, x: Array) -> Array:
        return evaluate_in_both_modes(self.code, *self.constants, x)[0]

    def evaluate_fast(self, x: Array) -> Array:
        """Evaluate the function in a form that has no valid derivatives."""
        if not self.allows_fast_math:
            return self(x)
        return evaluate_fast(self.code, *self.constants, x)[0]

    @property
    def cost(self) -> int:
        return self.code.cost


class PartiallyEvaluatedProgram:
    """Functions of some inputs and the flat vector, split at their part that needs no vector."""

    def __init__(self, function: Callable[..., list[Array]], examples: list) -> None:
        code, closure, _ = trace_program(function, *examples)
        invariant, body = code.hoist(1)
        self.compute_constants = jit_kernel(lambda *inputs: invariant(*closure, *inputs))
        self._parts = [_remove_unused_inputs(body.select([i])) for i in range(len(body.outputs))]

    def bind_constants(
        self, constants: list[Array], allows_fast_math: bool = True
    ) -> list[Function]:
        """Return a function for each output, given the result of `compute_constants`."""
        return [
            Function(tuple(constants[i] for i in used), code, allows_fast_math)
            for code, used in self._parts
        ]

    def bind_inputs(self, inputs: list[Array], allows_fast_math: bool = True) -> list[Function]:
        """Return a function for each output."""
        return self.bind_constants(self.compute_constants(*inputs), allows_fast_math)


def _remove_unused_inputs(code: Program) -> tuple[Program, list[int]]:
    """Return the interned program without unused constants, and the indices of the others."""
    *constants, x = code.inputs
    used = code.list_used_inputs(len(constants))
    return intern_program(code.extract([*(constants[i] for i in used), x], code.outputs)), used
