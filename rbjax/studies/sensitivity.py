"""How the evidence responds to the prior and to each observation."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.belief.continuous import ContinuousBelief
from rbjax.errors import AccuracyError, InputError
from rbjax.inference.infer import build_options, infer, solve_problem
from rbjax.marginals.method import Method
from rbjax.model.inputs import as_arrays, as_scalar
from rbjax.model.model import Model, ModelDefinition, ModelOutputs, ParameterCallback
from rbjax.model.quantity import Psi
from rbjax.model.structure import build_problem
from rbjax.model.tracing import trace_model
from rbjax.numerics.backend import Array, ArrayLike, get_float_dtype, is_double, jit_kernel
from rbjax.numerics.batching import to_host
from rbjax.report import tables
from rbjax.studies.simulation import use_eager_precision

_RESULT_NAMES = "log_ratio", "strength", "lrse"
_PRINTED_OBSERVATION_COUNT = 5


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sensitivity:
    """Derivatives, each as {"log_ratio": ..., "strength": ..., "lrse": ...}.

    That of the LRSE is NaN where it has none: for a discrete ψ, at a tie and at infinity.

    Attributes:
        hyperparameters: By name, with respect to each argument that the prior reads.
        observations: By site, with respect to a weight on each observation's log likelihood.
            Leaving an observation out changes a result by about minus this.
    """

    hypothesis: str
    hyperparameters: dict[str, dict[str, Array]]
    observations: dict[str, dict[str, Array]]

    def rows(self, most: int | None = None) -> list[tuple]:
        """Return a name and three derivatives for each input, in decreasing effect on the ratio.

        Args:
            most: How many observations to list.
        """
        return _rank_inputs(self.hyperparameters) + _rank_inputs(self.observations)[:most]

    def table(self) -> Any:
        """Return the rows as a pandas data frame."""
        return tables.build_frame(self.rows(), ["input", *_RESULT_NAMES])

    def __repr__(self) -> str:
        rows = [
            (name, *(f"{x:.3g}" for x in rest))
            for name, *rest in self.rows(_PRINTED_OBSERVATION_COUNT)
        ]
        lines = tables.align_columns([("", "log ratio", "strength", "LRSE"), *rows])
        if not self.hyperparameters:
            lines.append(
                "The prior has no named hyperparameters. Make them arguments of the model."
            )
        return "\n".join([f"Derivatives of the evidence about {self.hypothesis}", *lines])


def _rank_inputs(inputs: dict[str, dict[str, Array]]) -> list[tuple]:
    rows = [
        (name + str(list(index)) * bool(index), *(float(each[f][index]) for f in _RESULT_NAMES))
        for name, each in inputs.items()
        for index in np.ndindex(np.shape(each["log_ratio"]))
    ]
    return sorted(rows, key=lambda row: -abs(row[1]))


@dataclasses.dataclass(frozen=True, eq=False)
class _WeightedDefinition(ModelDefinition):
    """A model with an additional weight, of zero, on each term of its likelihood."""

    base: ModelDefinition

    def run(
        self, leaves: dict[str, Any], data: Any, get_parameter: ParameterCallback
    ) -> ModelOutputs:
        outputs = self.base.run(leaves["model"], data, get_parameter)
        extra = [(leaves["weights"][name] * terms).sum() for name, terms in outputs.terms.items()]
        return outputs._replace(log_likelihood=outputs.log_likelihood + sum(extra))


def sensitivity(model: Model, data: Any, psi: Psi, at: ArrayLike) -> Sensitivity:
    """Differentiate the log ratio and the strength at `at`, and the LRSE, in each input.

    The inputs are the prior's hyperparameters and the weight of each observation. A `Model` must
    name its hyperparameters in `hyper=`, and give one log likelihood for each observation.
    """
    with use_eager_precision(None):
        at, belief = (
            as_scalar(at, "at"),
            infer(model, data, psi, method=Method(), double=is_double()),
        )
        if not np.isfinite(belief.log_ratio(at)):
            raise InputError(f"The log ratio at {at:g} is not finite, so it has no derivative.")
        peak = belief.peak
        is_lrse_smooth = isinstance(belief, ContinuousBelief) and not (
            peak.tied or peak.at_infinity
        )
        keyed_leaves, structure = jax.tree.flatten_with_path(as_arrays(model.leaves, ""))
        leaf_indices, weights = _find_inputs(model, data, [leaf for _, leaf in keyed_leaves])
        definition = _WeightedDefinition(model.definition, flat=model.definition.flat)
        leaves = [
            x.astype(get_float_dtype()) if i in leaf_indices else x
            for i, (_, x) in enumerate(keyed_leaves)
        ]
        weighted = Model.from_definition(
            definition, {"model": jax.tree.unflatten(structure, leaves), "weights": weights}
        )
        problem = build_problem(weighted, data, psi)
        first = _get_first_leaf_index(weighted, data)
        weight_indices = range(len(keyed_leaves), len(keyed_leaves) + len(weights))
        varied_inputs = {
            first + i: problem.inputs[first + i] for i in (*leaf_indices, *weight_indices)
        }
        plan = problem.structure, build_options(problem, None, belief.method), bool(is_lrse_smooth)
        derivatives = to_host(_compute_derivatives(plan, varied_inputs, problem.inputs, at))
        by_leaf = {i: derivatives[first + i] for i in leaf_indices}
        by_site = {
            site: derivatives[first + i]
            for site, i in zip(sorted(weights), weight_indices, strict=True)
        }
    if not all(np.isfinite(x).all() for x in jax.tree.leaves((by_leaf, by_site))):
        raise AccuracyError(
            f"The evidence about {belief.name} has no derivative that can be computed. A density "
            "may have a discontinuity or a nondifferentiable point, or `at` may be the LRSE."
        )

    def name_derivatives(derivatives: Array) -> dict[str, Array]:
        results = *derivatives[:2], derivatives[2] * (1 if is_lrse_smooth else np.nan)
        return dict(zip(_RESULT_NAMES, results, strict=True))

    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in keyed_leaves]
    return Sensitivity(
        f"{belief.name} = {at:g}",
        {names[i].removeprefix("hyper."): name_derivatives(x) for i, x in by_leaf.items()},
        {site: name_derivatives(x) for site, x in by_site.items()},
    )


@functools.partial(jit_kernel, static_argnums=0)
def _compute_derivatives(
    plan: tuple, varied_inputs: dict[int, Array], inputs: list[Array], at: Array
) -> Any:
    """Differentiate with respect to `varied_inputs`, a subset of `inputs` by index."""
    structure, options, is_lrse_smooth = plan

    def compute_results(varied_inputs: dict[int, Array]) -> Array:
        belief = solve_problem(
            structure.bind_inputs([varied_inputs.get(*x) for x in enumerate(inputs)]), options, "ψ"
        )
        return jnp.stack(
            [belief.log_ratio(at), belief.strength(at), belief.lrse if is_lrse_smooth else 0]
        )

    return jax.jacrev(compute_results)(varied_inputs)


def _get_first_leaf_index(model: Model, data: Any) -> int:
    """Return the index of the model's first leaf among the inputs of its code."""
    return trace_model(model, data)[0].constant_count


def _find_inputs(
    model: Model, data: Any, leaves: list[Array]
) -> tuple[list[int], dict[str, Array]]:
    """Return the indices of the hyperparameter leaves, and a zero weight for each observation."""
    traced, _ = trace_model(model, data)
    indices, shapes = traced.output_indices[0], traced.code.output_shapes
    first = _get_first_leaf_index(model, data)
    prior = [*indices.conditionals.values(), *indices.factors.values()]
    leaf_indices = [
        i
        for i, leaf in enumerate(leaves)
        if (leaf.dtype.kind == "f" or (leaf.dtype.kind == "i" and not leaf.ndim))
        and np.array(traced.code.find_dependent_outputs([first + i]))[prior].any()
    ]
    return leaf_indices, {name: np.zeros(shapes[i].shape) for name, i in indices.terms.items()}
