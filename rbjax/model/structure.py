"""The part of a `Problem` that depends on shapes alone: its programs and dependence structure."""

import copy
import functools
from collections.abc import Callable, Hashable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.compiler.analysis.quantity_analysis import build_margin, find_selected_input
from rbjax.compiler.analysis.sparsity import compute_sparsity
from rbjax.compiler.function import PartiallyEvaluatedProgram
from rbjax.compiler.program import Program
from rbjax.compiler.rewrites.log_domain import computes_odds, evaluate_in_log_domain
from rbjax.compiler.rewrites.sum_decomposition import evaluate_with_sufficient_statistics
from rbjax.compiler.rewrites.verification import check_rewrites, may_be_rewritten
from rbjax.compiler.staging import trace_program
from rbjax.errors import AccuracyError, InputError
from rbjax.model.inputs import check_input
from rbjax.model.model import Model
from rbjax.model.problem import LogDensity, Problem
from rbjax.model.quantity import Psi, trace_quantity
from rbjax.model.tracing import TracedModel, trace_model
from rbjax.model.vague_priors import has_vague_prior
from rbjax.numerics.backend import (
    Array,
    clip,
    get_float_dtype,
    get_int_dtype,
    get_namespace,
    is_tracing,
    jit_kernel,
)
from rbjax.numerics.batching import to_host

Kind = Literal["coordinate", "linear", "single", "curved", "steps"]

# No method integrates more: 20,000 latents in blocks, and 48 other parameters.
MAX_PARAMETER_COUNT = 20_048
# From the start, in unconstrained coordinates. At the first, discrete ones keep their start.
_PROBE_OFFSETS = np.array([[0.1], [-1.0], [1.9]])


def build_problem(model: Model, data: Any, psi: Psi) -> Problem:
    traced, inputs = trace_model(model, data)
    code, constants = trace_quantity(traced, psi)
    inputs = [*inputs, *constants]
    structure = _get_structure(traced, code, False, False)
    if not computes_odds(structure.quantity):
        problem = structure.bind_inputs(inputs)
        if is_tracing() or not has_vague_prior(problem):
            return problem
    return _get_structure(traced, code, False, True).bind_inputs(inputs)


@functools.lru_cache(maxsize=128)
def _get_structure(
    traced: TracedModel, psi: Program, as_margin: bool, in_log_domain: bool
) -> "Structure":
    return Structure(traced, psi, as_margin, in_log_domain)


class Structure:
    """The programs of a problem, and its dependence structure.

    Attributes:
        kind: How ψ depends on the continuous coordinates: it is one of them, or linear in them, or
            a function of a single one, or of several, or it is constant between steps.
        quantity_mask: [coordinate]: whether ψ depends on it.
        site_index: [coordinate]: the site that it belongs to.
        is_restricted: Whether it has only some of the coordinates that its programs take.
        in_log_domain: Whether its programs avoid saturation, by `evaluate_in_log_domain`.
    """

    is_restricted = False

    def __init__(
        self, traced: TracedModel, psi: Program, as_margin: bool, in_log_domain: bool
    ) -> None:
        self.traced, self.sites, self.in_log_domain = traced, traced.sites, in_log_domain
        if (size := sum(site.size for site in self.sites)) > MAX_PARAMETER_COUNT:
            raise AccuracyError(
                f"The model has {size:,} parameters, and the most that can be integrated is 4,000, "
                "or 20,000 latents in independent blocks. Use a sampler and `from_draws`."
            )
        self.site_index = np.repeat(np.arange(len(self.sites)), [site.size for site in self.sites])
        self.size = len(self.site_index)
        self._variants: dict[Hashable, Structure] = {}
        self.discrete = np.array([site.discrete for site in self.sites])[self.site_index]
        leaves = len(jax.tree.leaves(traced.theta))
        self.examples = traced.code.input_shapes[: traced.fixed_input_count]
        self.examples += psi.input_shapes[:-leaves]
        self.examples.append(jax.ShapeDtypeStruct((self.size,), get_float_dtype()))

        quantity = self._compose(lambda run, _, given: psi(*given, *jax.tree.leaves(run.theta)))
        if in_log_domain and jnp.issubdtype(quantity.output_shapes[0].dtype, jnp.floating):
            rewritten = functools.partial(evaluate_in_log_domain, quantity)
            quantity = trace_program(rewritten, *self.examples)[0]
        self.quantity = quantity
        result = quantity.output_shapes[0]
        self.psi_shape, self.psi_dtype = result.shape, result.dtype
        self.is_vector = result.size != 1
        self._margin_of = None if build_margin(quantity) is None else psi
        function = build_margin(quantity) if as_margin else lambda *inputs: quantity(*inputs)[0]
        assert function is not None
        shape = (-1,) if self.is_vector else ()
        self._psi = lambda *inputs: jnp.asarray(function(*inputs), get_float_dtype()).reshape(shape)
        self._analyze_quantity(psi)
        self._analyze_priors()
        self._build_programs()

    @property
    def margin(self) -> "Structure | None":
        """For a hypothesis made of inequalities, the structure with its margin as ψ."""
        if self._margin_of is None:
            return None
        return _get_structure(self.traced, self._margin_of, True, self.in_log_domain)

    def _compose(self, function: Callable[..., Any]) -> Program:
        """Return the program from all inputs and the vector to `function` of the outputs."""
        return trace_program(
            lambda *inputs: function(*self.evaluate_model(*inputs)), *self.examples
        )[0]

    def split_coordinates(self, *inputs: Array) -> list[Array]:
        """Return the inputs of the traced model: its fixed ones, then an array for each site."""
        ends, x = np.cumsum([site.size for site in self.sites]), inputs[-1]
        coordinates = [
            x[end - site.size : end]
            .reshape(site.shape)
            .astype(get_int_dtype() if site.discrete else x.dtype)
            for site, end in zip(self.sites, ends, strict=True)
        ]
        return [*inputs[: self.traced.fixed_input_count], *coordinates]

    def evaluate_model(self, *inputs: Array) -> tuple[Any, Any, tuple]:
        """Return the model's outputs, those of its sites, and the constants of ψ."""
        evaluate = evaluate_in_log_domain if self.in_log_domain else Program.__call__
        outputs = evaluate(self.traced.code, *self.split_coordinates(*inputs))
        run, sites = self.traced.output_tree.unflatten(map(jnp.asarray, outputs))
        return run, sites, inputs[self.traced.fixed_input_count : -1]

    def _analyze_quantity(self, psi: Program) -> None:
        code = trace_program(self._psi, *self.examples)[0]
        sparsity = compute_sparsity(code, -1)
        self.quantity_mask = sparsity.depends
        if not self.quantity_mask.any():
            raise InputError("psi does not depend on any parameter.")
        self.is_element = self._is_element(psi)
        self.kind: Kind
        if code.has_zero_derivative:
            self.kind = "steps"
        elif self.is_element:
            self.kind = "coordinate"
        elif sparsity.is_linear:
            self.kind = "linear"
        else:
            self.kind = (
                "single" if self.quantity_mask.sum() == 1 and not self.is_vector else "curved"
            )

    def _is_element(self, psi: Program) -> bool:
        """Return whether ψ is an element of a parameter whose bounds depend on no other."""
        run, outputs = self.traced.output_indices
        theta, selected = jax.tree.leaves(run.theta), find_selected_input(psi)
        if selected is None or self.quantity_mask.sum() != 1 or self.is_vector:
            return False
        site = self.site_index[self.quantity_mask][0]
        outvars = self.traced.code.outputs
        leaf = theta[selected - len(psi.inputs)]
        return self.sites[site].scalar and outvars[leaf] is outvars[outputs[site].value]

    def _analyze_priors(self) -> None:
        """Find the flat parameters, and the ancestors of ψ: the others integrate to one."""
        run, outputs = self.traced.output_indices
        reads = self.traced.site_dependencies
        # A constant density depends on no site, but its integral depends on its bounds.
        in_factors = reads[list(run.factors.values())].any(0)
        in_factors |= [site.name in run.factors for site in self.sites]
        flat = np.array([
            site.flat
            or (site.scalar and not (site.bounded or used or site.name in run.conditionals))
            for site, used in zip(self.sites, in_factors, strict=True)
        ])  # fmt: skip
        self.flat = flat[self.site_index]
        self._ancestors = in_factors.copy()
        self._ancestors[self.site_index[self.quantity_mask]] = True
        for i in reversed(range(len(self.sites))):
            if self._ancestors[i]:
                conditional = run.conditionals.get(self.sites[i].name, outputs[i].value)
                self._ancestors |= reads[conditional] | reads[outputs[i].value]
        all_sites = np.ones(len(self.sites), bool)
        self.component = self._label_components(self._ancestors)
        self.linked, in_whole = (
            np.isin(labels, labels[self.quantity_mask])
            for labels in (self.component, self._label_components(all_sites))
        )
        self.prior_separates = (in_whole == self.linked).all()

    def _compute_log_prior(self, run: Any, outputs: Any, kept: np.ndarray) -> Array:
        terms = [
            output.log_jacobian + run.conditionals.get(site.name, 0.0)
            for site, output, keep in zip(self.sites, outputs, kept, strict=True)
            if keep
        ]
        return functools.reduce(jnp.add, [*terms, *run.factors.values()]).astype(get_float_dtype())

    def _label_components(self, kept: np.ndarray) -> np.ndarray:
        """Label the groups of coordinates that are independent under the prior of some sites."""
        code = self._compose(lambda run, outputs, _: self._compute_log_prior(run, outputs, kept))
        return compute_sparsity(code, -1).label_components()

    def _build_programs(self) -> None:
        run, _ = self.traced.output_indices
        varies = self.traced.site_dependencies.any(1)
        self.messages = [message for message, i in run.checks.items() if not varies[i]]

        def compute_outputs(*inputs: Array) -> list[Array]:
            run, outputs, _ = self.evaluate_model(*inputs)
            prior = self._compute_log_prior(run, outputs, np.ones(len(self.sites), bool))
            first = (
                prior
                if self.prior_separates
                else self._compute_log_prior(run, outputs, self._ancestors)
            )
            return [
                first,
                prior + run.log_likelihood,
                prior,
                self._psi(*inputs),
                run.log_likelihood,
            ]

        def compute_bounds_and_checks(run: Any, outputs: Any, _: Any) -> list[Array]:
            def gather_field(field: str, default: float) -> Array:
                indices = [getattr(site, field) for site in self.traced.output_indices[1]]
                return jnp.concatenate([
                    jnp.full(site.size, default) if varies[i] else jnp.ravel(getattr(output, field))
                    for site, output, i in zip(self.sites, outputs, indices, strict=True)
                ])  # fmt: skip

            rows = [
                gather_field("start", 0.0),
                gather_field("lower", -np.inf),
                gather_field("upper", np.inf),
            ]
            return [jnp.stack(rows), jnp.stack([True, *(run.checks[m] for m in self.messages)])]

        self.plain = plain = trace_program(compute_outputs, *self.examples)[0]
        self.densities = plain.select([1, 2])  # the posterior and the prior, as written
        self._hoisted = hoisted = PartiallyEvaluatedProgram(
            functools.partial(evaluate_with_sufficient_statistics, plain, assume_finite_data=True),
            self.examples,
        )
        setup = self._compose(compute_bounds_and_checks)
        setup = setup.extract(setup.inputs[:-1], setup.outputs)
        self._prepare = jit_kernel(
            lambda *inputs: (hoisted.compute_constants(*inputs), setup(*inputs))
        )
        # The posterior and ψ. The first contains the prior and the likelihood.
        self._checked = plain.select([1, 3]) if may_be_rewritten(plain) else None

    @functools.cached_property
    def _probe_offsets(self) -> np.ndarray:
        """[point, coordinate]: offsets from the start at which the rewrites are checked."""
        factors = np.random.default_rng(0).uniform(0.5, 1, self.size)
        return np.where(self.discrete, np.trunc(_PROBE_OFFSETS), factors * _PROBE_OFFSETS)

    @functools.cached_property
    def _hoisted_original(self) -> PartiallyEvaluatedProgram:
        return PartiallyEvaluatedProgram(self.plain.evaluate_differentiably, self.examples)

    def are_inputs_valid(self, inputs: list[Array]) -> Array:
        """Whether the inputs pass the model's checks, for which `bind_inputs` raises."""
        _, (_, checks) = self._prepare(*inputs)
        return checks.all()

    def bind_inputs(self, inputs: list[Array]) -> Problem:
        """Return the problem for `inputs`, without the rewrites if they change its values."""
        constants, setup = self._prepare(*inputs)
        (start, lower, upper), checks = to_host(setup)
        valid, functions = checks.all(), self._hoisted.bind_constants(constants)
        if not isinstance(valid, jax.core.Tracer):
            check_input(valid, "" if valid else self.messages[checks.argmin() - 1])
        is_equal = True
        if self._checked is not None:
            xp, points = get_namespace(), start + self._probe_offsets.view()
            points = xp.where(self.discrete, clip(points, lower, upper), points)
            is_equal = check_rewrites(self._checked, inputs, functions[1::2], points)
        if isinstance(is_equal, jax.core.Tracer):
            valid &= is_equal
        elif not is_equal:
            functions = self._hoisted_original.bind_inputs(inputs, allows_fast_math=False)
        first, posterior, prior, psi, likelihood = functions
        families = [((first, posterior), member) for member in (0, 0, 1)]
        shared_programs = first.code, posterior.code
        whole, marginal, joint = (
            LogDensity(
                function, continuous, discrete, family if function.code in shared_programs else None
            )
            for function, (continuous, discrete), family in zip(
                (prior, first, posterior), self._free_coordinates, families, strict=True
            )
        )
        return Problem(
            whole, marginal, joint, likelihood, psi, start, lower, upper, valid, inputs, self
        )

    @functools.cached_property
    def _free_coordinates(self) -> list[list[tuple[int, ...]]]:
        masks = ~self.flat, self.linked & ~self.flat, np.ones(self.size, bool)
        kinds = ~self.discrete, self.discrete
        return [[tuple(np.flatnonzero(mask & kind).tolist()) for kind in kinds] for mask in masks]

    def restrict(self, kept: tuple[int, ...]) -> "Structure":
        """Return the structure of the coordinates `kept`."""
        names = "site_index", "discrete", "quantity_mask", "flat", "linked", "component"
        return self._get_variant(
            kept,
            size=len(kept),
            is_restricted=True,
            **{n: vars(self)[n][list(kept)] for n in names},
        )

    def replace_kind(self, kind: Kind) -> "Structure":
        """Return the structure for another function of the same coordinates."""
        return self._get_variant(kind, kind=kind)

    def _get_variant(self, label: Hashable, **changes: Any) -> "Structure":
        if label not in self._variants:
            self._variants[label] = copy.copy(self)
            vars(self._variants[label]).update(changes, _variants={})
        return self._variants[label]

    def format_site_names(self, coordinates: np.ndarray) -> str:
        """Return the quoted names of the sites of `coordinates`."""
        return ", ".join(f"'{self.sites[i].name}'" for i in np.unique(self.site_index[coordinates]))
