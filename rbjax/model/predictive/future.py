"""A model with a future value as one more parameter.

If its distribution depends on past data, its prior must marginalise them. The extended prior then
has the distribution given θ alone, or a replica of the data as further parameters. The extended
likelihood replaces that distribution by the one given the observed data.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from rbjax.compiler.staging import trace_program
from rbjax.errors import Error, InputError
from rbjax.model import support as supports
from rbjax.model.inputs import as_arrays
from rbjax.model.labeled import list_labeled
from rbjax.model.model import Model, ModelDefinition, ModelOutputs, ParameterCallback, check_model
from rbjax.model.predictive import future_sites
from rbjax.model.predictive.future_sites import ScalarDistribution, select_element
from rbjax.numerics.backend import Array, get_float_dtype

FUTURE_SITE = "future value"

# Replaces log 0 in a term of the prior that the likelihood subtracts.
_LOG_ZERO = -200.0

_REMEDY = "Give its distribution given θ alone, as `marginal=lambda theta: distribution`."


@dataclasses.dataclass(frozen=True, eq=False)
class _PredictiveDefinition(ModelDefinition):
    base: ModelDefinition
    future: Callable[..., Any] | str
    fixed: Mapping[str, Any]  # new arguments that cannot be traced
    marginal: Callable[[Any], Any] | None
    past: Any

    def run(
        self, leaves: dict[str, Any], data: Any, get_parameter: ParameterCallback
    ) -> ModelOutputs:
        values: dict[str, Array] = {}
        flat_names: list[str] = []

        def record_parameter(
            name: str, support: Any, shape: tuple, flat: bool, init: Array | None = None
        ) -> Array:
            values[name] = get_parameter(name, support, shape, flat, init)
            flat_names.extend([name] * flat)
            return values[name]

        outputs = self.base.run(leaves["model"], data, record_parameter)
        base_names = set(values)
        posterior, conditionals = self._get_distribution(
            leaves, data, values, base_names, record_parameter
        )
        dependencies, depends_on_data = self._find_dependencies(leaves, data, values, base_names)
        if improper := [name for name in flat_names if name in dependencies]:
            raise InputError(
                f"The future value depends on {improper}, whose prior is flat, so it has no prior "
                "predictive to compare with. Give that a proper prior."
            )
        prior, factors = posterior, dict(outputs.factors)
        if self.marginal is not None:
            prior = _call_for_distribution(self.marginal, "marginal", outputs.theta)
            if prior.support.is_discrete != posterior.support.is_discrete:
                raise InputError("marginal and future must both be discrete, or both continuous.")
        elif depends_on_data:
            if flat_names:
                raise InputError(f"The past data cannot be averaged over: {flat_names} is flat.")
            replica = self._declare_replica(leaves["model"], data, values, get_parameter)
            factors["past data"] = self._replay_model(
                leaves["model"], replica, values
            ).log_likelihood
            prior, replica_conditionals = self._get_distribution(
                leaves, replica, values, base_names, _build_lookup(values)
            )
            correction = sum(conditionals.values()) - sum(replica_conditionals.values())
            outputs = outputs._replace(log_likelihood=outputs.log_likelihood + correction)
            conditionals = replica_conditionals
        value = get_parameter(FUTURE_SITE, prior.support, (), False)
        log_prior, log_likelihood = prior.log_prob(value), outputs.log_likelihood
        if prior is not posterior:
            if None not in (supports.get_bounds(prior.support) or (None,)):
                log_prior = jnp.where(log_prior > -np.inf, log_prior, _LOG_ZERO)
            log_likelihood += posterior.log_prob(value) - log_prior
        conditionals = {**outputs.conditionals, **conditionals, FUTURE_SITE: log_prior}
        checks = {**outputs.checks, **posterior.checks}
        theta, observations = {FUTURE_SITE: value}, (outputs.observed, outputs.terms)
        return ModelOutputs(theta, conditionals, factors, log_likelihood, checks, *observations)

    def _replay_model(self, leaves: Any, data: Any, values: dict[str, Array]) -> ModelOutputs:
        return self.base.run(leaves, data, _build_lookup(values))

    def _get_distribution(
        self,
        leaves: Any,
        data: Any,
        values: dict[str, Array],
        base_names: set[str],
        get_parameter: ParameterCallback,
    ) -> tuple[ScalarDistribution, dict[str, Array]]:
        """Return the future value's distribution, and the log priors of its new latents."""
        new = {**self.fixed, **leaves["new"]}
        if isinstance(self.future, str):
            call = future_sites.ModelCall(self.base, leaves["model"], data, new)
            return call.get_distribution(
                self.future, {name: values[name] for name in base_names}, get_parameter
            )
        theta = self._replay_model(leaves["model"], data, values).theta
        arguments = (theta, data) if _takes_data(self.future, new) else (theta,)
        return _call_for_distribution(self.future, "future", *arguments, **new), {}

    def _find_dependencies(
        self, leaves: Any, data: Any, values: dict[str, Array], base_names: set[str]
    ) -> tuple[set[str], bool]:
        """Return the parameters that the distribution depends on, and whether it uses `data`."""

        def evaluate(data: Any, model: Any, values: dict[str, Array]) -> tuple[Array, Array]:
            distribution, terms = self._get_distribution(
                {**leaves, "model": model}, data, values, base_names, _build_lookup(values)
            )
            value = jnp.ones((), int if distribution.support.is_discrete else float)
            return distribution.log_prob(value) + sum(terms.values()), _sum_bounds(
                distribution.support
            )

        code, constants, _ = trace_program(evaluate, data, leaves["model"], values)
        sizes = [len(jax.tree.leaves(part)) for part in (constants, data, leaves["model"])]
        first, middle, last = np.cumsum(sizes)
        indexed = enumerate(sorted(values), last)
        dependencies = {name for i, name in indexed if any(code.find_dependent_outputs([i]))}
        has_lags = future_sites.reads_lags(self.base)
        depends_on_data, has_dependent_support = code.find_dependent_outputs(
            range(first, last if has_lags else middle)
        )
        if self.marginal is None and has_dependent_support:
            raise InputError(f"The support of the future value moves with the data. {_REMEDY}")
        if self.marginal is None and depends_on_data and has_lags:
            raise InputError(
                "The future value depends on past data, which cannot be averaged over because "
                f"the model reads their lags from its argument. {_REMEDY}"
            )
        return dependencies, depends_on_data

    def _declare_replica(
        self, leaves: Any, data: Any, values: dict[str, Array], get_parameter: ParameterCallback
    ) -> Any:
        """Return `data` with the leaves that `past` constrains replaced by parameters."""
        past = self.past
        if past is None and future_sites.has_sites(self.base):

            def get_supports(data: Any) -> dict[str, Any]:
                return future_sites.ModelCall(self.base, leaves, data, {}).get_supports(
                    values, _REMEDY
                )

            code, constants, _ = trace_program(
                lambda d: [*map(_sum_bounds, get_supports(d).values())], data
            )
            if any(code.find_dependent_outputs(range(len(constants), len(code.inputs)))):
                raise InputError(f"The support of the data moves with their past. {_REMEDY}")
            past = get_supports(data)
        if past is None:
            raise InputError(
                f"The future value depends on past data, so its prior averages over them. {_REMEDY}"
                " Or give the support of the data, as `past=constraints.real`."
            )
        by_path = dict(jax.tree.leaves_with_path(past, _is_constraint))
        paths = [path for path, _ in jax.tree.leaves_with_path(data)]
        for prefix, support in by_path.items():
            if not _is_constraint(support) or all(p[: len(prefix)] != prefix for p in paths):
                raise InputError("past must hold NumPyro constraints, in a tree like the data.")

        def replace_leaf(path: tuple, leaf: Array) -> Array:
            for prefix, support in by_path.items():
                if path[: len(prefix)] == prefix:
                    return get_parameter(
                        "past data" + jax.tree_util.keystr(path), support, leaf.shape, False
                    )
            return leaf

        return jax.tree.map_with_path(replace_leaf, data)


def _call_for_distribution(
    function: Callable[..., Any], label: str, /, *args: Any, **kwargs: Any
) -> ScalarDistribution:
    try:
        return select_element(function(*args, **kwargs), label)
    except Error:
        raise
    except Exception as error:
        sites = f" The sites are {sorted(args[0])}." if isinstance(args[0], Mapping) else ""
        raise InputError(f"The function {label} failed: {error!r}.{sites}") from error


def _build_lookup(values: dict[str, Array]) -> ParameterCallback:
    return lambda name, support, shape, flat, init=None: values[name]


def _is_constraint(node: Any) -> bool:
    return isinstance(node, constraints.Constraint)


def _sum_bounds(support: Any) -> Array:
    """Return a scalar with the dependencies of the bounds of `support`."""
    bounds = [jnp.sum(bound) for bound in supports.get_bounds(support) or () if bound is not None]
    return sum(bounds, jnp.zeros((), get_float_dtype()))


def _takes_data(future: Callable[..., Any], new: Mapping[str, Any]) -> bool:
    """Return whether `future` has a second required parameter that is not in `new`."""
    try:
        inspect.signature(future).bind(None, **new)
    except TypeError:
        return True
    return False


def build_predictive_model(
    model: Model, future: Any, new: Mapping[str, Any], marginal: Any = None, past: Any = None
) -> Model:
    """Return the model whose only visible site, `FUTURE_SITE`, is the future value."""
    check_model(model)
    if isinstance(future, str) and not future_sites.has_sites(model.definition):
        raise InputError(
            f"Only a NumPyro model has a site such as '{future}'. Give a function from θ to the "
            "distribution of the future value."
        )
    if _is_distribution(future):
        raise InputError("future must be a function of θ that returns the distribution.")
    if not (isinstance(future, str) or callable(future)):
        raise InputError(f"future must be a site's name or a function of θ, not {future!r}.")
    if marginal is not None and (not callable(marginal) or _is_distribution(marginal)):
        raise InputError("marginal must be a function of θ that returns a distribution.")
    # A Python integer may be a length or a number of steps, which cannot be traced.
    fixed = {k: v for k, v in new.items() if v is None or isinstance(v, int | str) or callable(v)}
    fixed |= {k: v for k, v in new.items() if list_labeled(v)}
    arrays = {k: as_arrays(v, k) for k, v in new.items() if k not in fixed}
    definition = _PredictiveDefinition(model.definition, future, fixed, marginal, past)
    return Model.from_definition(definition, {"model": model.leaves, "new": arrays})


def _is_distribution(value: Any) -> bool:
    return hasattr(value, "log_prob")
