"""A model: a prior and a likelihood over named parameters."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from rbjax.compiler.tracing_state import evaluate_eagerly
from rbjax.errors import InputError
from rbjax.model.inputs import as_arrays, as_live_array
from rbjax.model.labeled import call_with_labeled, list_labeled
from rbjax.numerics.backend import (
    Array,
    PyTree,
    get_epsilon,
    get_float_dtype,
    jit_kernel,
    use_precision,
)

_PERTURBATION = 0.1  # of `init`, at which zeros could hide a difference between two priors


class ParameterCallback(Protocol):
    """Declare a parameter and return its value."""

    def __call__(
        self, name: str, support: Any, shape: tuple[int, ...], flat: bool, init: Array | None = None
    ) -> Array: ...


class ModelOutputs(NamedTuple):
    """The results of one evaluation of a model."""

    theta: PyTree  # the argument of a function psi
    conditionals: dict[str, Array]  # normalised log priors of parameters, given earlier ones
    factors: dict[str, Array]  # any other terms of the log prior
    log_likelihood: Array
    checks: dict[str, Array]  # by the error message for a false value
    observed: dict[str, Array]  # data that the model holds itself
    terms: dict[str, Array]  # of the log likelihood, one for each observation, by site


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ModelDefinition:
    """The static part of a model: everything but its leaves."""

    flat: frozenset[str] = frozenset()
    roles: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def has_constant_arrays(self) -> bool:
        """Whether user code gets concrete arrays, from which it may compute scalars in Python."""
        return False

    def bind_data(self, data: PyTree) -> tuple["ModelDefinition", Any]:
        """Return the definition to trace for `data`, and the data to pass to it."""
        return self, data

    def run(
        self, leaves: dict[str, Any], data: PyTree, get_parameter: ParameterCallback
    ) -> ModelOutputs:
        raise NotImplementedError


@jax.tree_util.register_pytree_with_keys_class
class Model:
    """A prior and a likelihood, as JAX log densities over a pytree θ.

    Args:
        log_prior: `log_prior(theta, **hyper)`, up to a constant.
        log_likelihood: `log_likelihood(theta, data, **design)`, one number or one for each
            observation.
        init: One valid θ. It gives the shapes.
        support: NumPyro constraints, in a tree like θ. Parameters left out are real.
        sample_prior: `sample_prior(key)` gives a θ. Inference does not need it.
        simulate: `simulate(key, theta)` gives data. Inference does not need it.
        hyper: Named arrays for the prior. They are leaves of the model.
        design: Named arrays for the likelihood. They are leaves of the model.
        flat: The names of parameters whose prior is improper.
    """

    definition: ModelDefinition
    leaves: dict[str, Any]

    def __init__(
        self,
        log_prior: Callable[..., Array],
        log_likelihood: Callable[..., Array],
        init: PyTree,
        support: PyTree = None,
        sample_prior: Callable[..., Any] | None = None,
        simulate: Callable[..., Any] | None = None,
        *,
        hyper: Mapping[str, Any] | None = None,
        design: Mapping[str, Any] | None = None,
        flat: Iterable[str] | str = (),
    ) -> None:
        if not (callable(log_prior) and callable(log_likelihood)):
            raise InputError("log_prior and log_likelihood must be functions.")
        with use_precision():
            init = as_arrays(init, "init")
            supports = resolve_supports(support, init)
            hyper, fixed_hyper = _split_labeled(hyper or {}, "hyper")
            design, fixed_design = _split_labeled(design or {}, "design")
            if fixed_hyper and _accepts_arrays(log_prior, init, hyper, fixed_hyper):
                hyper, fixed_hyper = hyper | as_arrays(fixed_hyper, "hyper"), {}
        self.leaves = {"init": init, "hyper": hyper, "design": design}
        self.definition = DensityDefinition(
            _bind_labeled(log_prior, fixed_hyper),
            _bind_labeled(log_likelihood, fixed_design),
            supports,
            sample_prior and _bind_labeled(sample_prior, fixed_hyper),
            simulate and _bind_labeled(simulate, fixed_design),
            bool(fixed_hyper or fixed_design),
            flat=_as_name_set(flat),
        )

    @classmethod
    def from_definition(cls, definition: ModelDefinition, leaves: dict[str, Any]) -> "Model":
        model = object.__new__(cls)
        model.definition, model.leaves = definition, leaves
        return model

    def with_factors(
        self, prior: Iterable[str] | str = (), likelihood: Iterable[str] | str = ()
    ) -> "Model":
        """Return the model with each named `numpyro.factor` assigned to prior or likelihood."""
        if overlap := _as_name_set(prior) & _as_name_set(likelihood):
            raise InputError(f"{sorted(overlap)} cannot be both prior and likelihood.")
        roles = dict.fromkeys(_as_name_set(prior), "prior") | dict.fromkeys(
            _as_name_set(likelihood), "data"
        )
        return Model.from_definition(
            dataclasses.replace(self.definition, roles={**self.definition.roles, **roles}),
            self.leaves,
        )

    def tree_flatten_with_keys(self) -> tuple[list, tuple]:
        keyed = [(jax.tree_util.DictKey(name), leaf) for name, leaf in self.leaves.items()]
        return keyed, (self.definition, tuple(self.leaves))

    @classmethod
    def tree_unflatten(cls, structure: tuple, leaves: list) -> "Model":
        definition, names = structure
        return cls.from_definition(definition, dict(zip(names, leaves, strict=True)))


@dataclasses.dataclass(frozen=True, eq=False)
class DensityDefinition(ModelDefinition):
    log_prior: Callable[..., Array]
    log_likelihood: Callable[..., Array]
    supports: dict[str, Any]
    sample_prior: Callable[..., Any] | None
    simulate: Callable[..., Any] | None
    has_labeled_arguments: bool = False

    @property
    def has_constant_arrays(self) -> bool:
        return self.has_labeled_arguments

    def run(
        self, leaves: dict[str, Any], data: PyTree, get_parameter: ParameterCallback
    ) -> ModelOutputs:
        inits, structure = jax.tree.flatten(leaves["init"])
        values = [
            get_parameter(name, support, init.shape, name in self.flat, init)
            for (name, support), init in zip(self.supports.items(), inits, strict=True)
        ]
        theta = jax.tree.unflatten(structure, values)
        prior = jnp.sum(self.log_prior(theta, **leaves["hyper"]), dtype=get_float_dtype())
        terms = jnp.asarray(self.log_likelihood(theta, data, **leaves["design"]), get_float_dtype())
        checks: dict[str, Array] = {
            f"data{jax.tree_util.keystr(path)} holds NaN. Drop or model the missing values.": (
                ~jnp.isnan(leaf).any()
            )
            for path, leaf in jax.tree.leaves_with_path(data)
            if isinstance(leaf, jax.Array)  # pandas objects are checked after tracing
        }
        return ModelOutputs(
            theta, {}, {"log_prior": prior}, terms.sum(), checks, {}, {"data": terms}
        )


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise InputError(
            f"The model must be an rb.Model, not {type(model).__name__}. "
            "For a NumPyro model use `model, data = rb.from_numpyro(fn, ...)`."
        )


def _split_labeled(arguments: Mapping[str, Any], name: str) -> tuple[dict, dict]:
    """Return the named arguments that are arrays, and those that hold pandas objects."""
    labeled = {key: value for key, value in arguments.items() if list_labeled(value)}
    others = {key: value for key, value in arguments.items() if key not in labeled}
    return as_arrays(others, name, as_live_array), labeled


def _accepts_arrays(log_prior: Callable[..., Array], init: Any, hyper: dict, labeled: dict) -> bool:
    """Return whether `log_prior` is unchanged when its pandas arguments are replaced by arrays."""
    generator = np.random.default_rng(0)

    def compute_both(theta: Any, arrays: dict) -> tuple[Array, Array]:
        expected = call_with_labeled(log_prior, labeled, theta, **hyper)
        return jnp.sum(expected), jnp.sum(log_prior(theta, **hyper, **arrays))

    def perturb(x: Array) -> Array:
        return x + generator.uniform(0, _PERTURBATION, x.shape) if x.dtype.kind == "f" else x

    try:
        with evaluate_eagerly():
            expected, actual = jit_kernel(compute_both)(
                jax.tree.map(perturb, init), as_arrays(labeled, "hyper")
            )
    except Exception:
        return False
    return bool(np.isfinite(expected) and np.isclose(expected, actual, 1000 * get_epsilon(), 0))


def _bind_labeled(function: Callable[..., Any], labeled: dict[str, Any]) -> Callable[..., Any]:
    """Return `function` with those of the pandas arguments `labeled` that it takes."""
    if not labeled:
        return function
    parameters = inspect.signature(function).parameters
    accepts_all = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    accepted = {name: value for name, value in labeled.items() if accepts_all or name in parameters}
    return functools.wraps(function)(functools.partial(call_with_labeled, function, accepted))


def _as_name_set(names: Iterable[str] | str) -> frozenset[str]:
    return frozenset([names] if isinstance(names, str) else names)


def resolve_supports(support: PyTree, init: PyTree) -> dict[str, Any]:
    """Return the constraint on each leaf of θ, by the leaf's name."""
    given = dict(
        jax.tree.leaves_with_path(support, lambda node: isinstance(node, constraints.Constraint))
    )
    paths = [path for path, _ in jax.tree.leaves_with_path(init)]
    if not paths:
        raise InputError("init holds no parameters.")
    for prefix, constraint in given.items():
        label = "support" + jax.tree_util.keystr(prefix)
        if not isinstance(constraint, constraints.Constraint):
            raise InputError(f"{label} must be a NumPyro constraint, not {constraint!r}.")
        if not any(path[: len(prefix)] == prefix for path in paths):
            raise InputError(f"{label} names no parameter of init.")
    return {
        jax.tree_util.keystr(path, simple=True, separator=".") or "theta": next(
            (given[prefix] for prefix in given if path[: len(prefix)] == prefix), constraints.real
        )
        for path in paths
    }
