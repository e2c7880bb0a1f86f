"""The log joint density as a function of the data, and its batched kernels."""

import functools

import jax
import numpy as np

from rbjax.compiler.differentiation_modes import evaluate_in_both_modes
from rbjax.compiler.program import Program
from rbjax.compiler.rewrites.fast_math import evaluate_fast
from rbjax.model.problem import Problem
from rbjax.numerics.backend import Array, jit_kernel, pytree_dataclass, static_field

Data = Array  # a pytree; a batch has data sets along the first axis of every leaf


@pytree_dataclass
class LogJointDensity:
    """log p(data, x) for the flat unconstrained vector x, with the data as an argument."""

    leading_inputs: list[Array]  # the inputs of `code` that precede the data
    trailing_inputs: list[Array]
    code: Program = static_field()  # returns the log joint density and the log prior
    gaussian_indices: tuple[int, ...] = static_field(default=())  # in which it is quadratic

    @classmethod
    def from_problem(cls, problem: Problem, data: Data) -> "LogJointDensity":
        indices, inputs = _get_data_indices(problem, data), problem.inputs
        return cls(inputs[: indices.start], inputs[indices.stop :], problem.structure.densities)

    def get_inputs(self, data: Data) -> list[Array]:
        """The inputs of the `Problem` for these data."""
        return [*self.leading_inputs, *jax.tree.leaves(data), *self.trailing_inputs]

    def __call__(self, data: Data, x: Array, prior_power: Array | float = 1.0) -> Array:
        """With the prior raised to `prior_power`."""
        log_joint, log_prior = evaluate_in_both_modes(self.code, *self.get_inputs(data), x)
        return log_joint + (prior_power - 1) * log_prior

    def evaluate_with_prior(self, data: Data, x: Array) -> list[Array]:
        """The log joint density and the log prior, without valid derivatives."""
        return evaluate_fast(self.code, *self.get_inputs(data), x)

    def evaluate_profile(self, data: Data, x: Array, covariance_root: Array) -> Array:
        """The maximum over the Gaussian coordinates: f(x) + |R ∇f(x)|² / 2 for covariance RᵀR."""
        if not self.gaussian_indices:
            return self.evaluate_with_prior(data, x)[0]
        value, gradient = jax.value_and_grad(
            lambda x: evaluate_in_both_modes(self.code, *self.get_inputs(data), x)[0]
        )(x)
        whitened = covariance_root @ gradient[np.array(self.gaussian_indices)]
        return value + (whitened**2).sum() / 2


def _get_data_indices(problem: Problem, data: Data) -> range:
    stop = problem.structure.traced.fixed_input_count
    return range(stop - len(jax.tree.leaves(data)), stop)


def has_data_dependent_prior(problem: Problem, data: Data) -> bool:
    """Whether ψ, its support or its marginal prior can depend on the data, by jaxpr dependence."""
    structure, data_indices = problem.structure, _get_data_indices(problem, data)
    run, site_outputs = structure.traced.output_indices
    outputs = list(run.factors.values())
    for index in np.unique(structure.site_index[structure.linked]):
        value = site_outputs[index].value
        outputs += [value, run.conditionals.get(structure.sites[index].name, value)]
    codes = structure.traced.code.select(outputs), structure.quantity
    return any(any(code.find_dependent_outputs(data_indices)) for code in codes)


def count_rows(batch: Data) -> int:
    return len(jax.tree.leaves(batch)[0])


@jax.jit
def evaluate_table(density: LogJointDensity, data: Data, x: Array, roots: Array) -> Array:
    """[node, data set]. The nested maps compute once what needs only a node or only the data."""
    over_data = jax.vmap(density.evaluate_profile, (0, None, None))
    return jax.vmap(over_data, (None, 0, 0))(data, x, roots)


@jit_kernel
def evaluate_points(density: LogJointDensity, data: Data, x: Array) -> list[Array]:
    """The log joint density and the log prior, each [data set, point], at per-row points."""
    # A loop over the points bounds the memory, and the size of the constants that XLA folds.
    evaluate_rows = functools.partial(jax.vmap(density.evaluate_with_prior), data)
    return [values.T for values in jax.lax.map(evaluate_rows, x.swapaxes(0, 1))]


@jit_kernel
def evaluate_derivatives(
    density: LogJointDensity, data: Data, x: Array, prior_powers: Array
) -> tuple[Array, Array, Array]:
    """The value, the gradient and the negative Hessian, at one point for each data set."""

    def evaluate_row(data: Data, x: Array, prior_power: Array) -> tuple[Array, Array, Array]:
        value_and_gradient = jax.value_and_grad(lambda x: density(data, x, prior_power))
        (value, gradient), jvp = jax.linearize(value_and_gradient, x)
        return value, gradient, -jax.vmap(jvp)(np.eye(len(x)))[1]

    return jax.vmap(evaluate_row)(data, x, prior_powers)
