"""Draws each replicate's parameters and data."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.belief.region import is_same_value
from rbjax.compiler.analysis.sparsity import compute_sparsity
from rbjax.errors import InputError
from rbjax.inference.infer import build_options, get_quantity_name
from rbjax.model.inputs import as_array, check_input
from rbjax.model.model import Model
from rbjax.model.predictive.simulation import (
    FixedValue,
    evaluate_at_values,
    parse_fixed_values,
    simulate_replicate,
    validate_simulator,
)
from rbjax.model.quantity import Psi, trace_quantity
from rbjax.model.structure import build_problem
from rbjax.numerics.backend import Array, ArrayInput, get_float_dtype
from rbjax.numerics.batching import take_rows
from rbjax.replicates import derive_keys
from rbjax.studies.conditional_prior import POOL_SIZE, build_conditional_sampler
from rbjax.studies.execution.executor import compile_for_host
from rbjax.studies.execution.stages import PILOT_COUNT, Replicate
from rbjax.studies.simulator_checks import PriorDraws, check_likelihood_is_finite, check_simulator

Fixed = Mapping[str, Any] | Callable[[Array], Mapping[str, Any]] | None
# Maps a replicate's key and group to the key to simulate with, and the values to hold fixed.
_Conditioner = Callable[[Array, Array], tuple[Array, list[FixedValue]]]

_MIN_REJECTION_PROBABILITY = 1e-3  # of a discrete value that is drawn by rejection
_REJECTION_PILOT_COUNT = 1 << 15
_MIN_IN_SUPPORT_FRACTION = 0.9
# Streams that are folded into a replicate's key. Sites and rejection attempts count up from 0.
_CONDITIONING_STREAM, _FIXED_STREAM, _INDEPENDENT_STREAM = 1 << 29, 1 << 30, 1 << 31


def build_rows(selection: slice | Array, groups: Array, share_keys: bool = False) -> Array:
    """Return rows [replicate, key index or group] for replicates that cycle through `groups`.

    With `share_keys`, the replicates of one cycle have the same key: common random numbers.
    """
    indices, groups = np.r_[selection].astype(np.uint32), np.ravel(groups).astype(np.uint32)
    cycles, positions = np.divmod(indices, np.uint32(len(groups)))
    return np.stack([cycles if share_keys else indices, groups[positions]], 1)


class ReplicateSampler:
    """Draws θ from the prior, with some parameters fixed and optionally given ψ, and then data.

    Attributes:
        groups: The indices of the given values of ψ, with the shape of `given`.
        example: One simulated data set.
    """

    is_observed = False

    def __init__(
        self, model: Model, psi: Psi, fixed: Fixed = None, given: ArrayInput | None = None
    ) -> None:
        self.model, self.psi, self.fixed = model, psi, fixed
        validate_simulator(model, self._get_fixed_values)
        self._draw_prior_batch = compile_for_host(self._trace_prior_batch, 0)
        pilot = self._draw_prior_batch(0)
        for name, is_in_support in pilot.is_in_support.items():
            message = f"'{name}' is fixed or drawn outside its support."
            check_input(is_in_support.mean() > _MIN_IN_SUPPORT_FRACTION, message)
        check_input(len(jax.tree.leaves(pilot.data)) > 0, "The model simulates no data.")
        check_likelihood_is_finite(pilot)
        self.example = take_rows(pilot.data, 0)
        self.problem = build_problem(model, self.example, psi)
        structure = self.problem.structure
        build_options(self.problem, None, None)
        if structure.is_vector:
            raise InputError(f"psi must be one number, but it has shape {structure.psi_shape}.")
        self.name = get_quantity_name(self.problem, psi)
        self._quantity = trace_quantity(structure.traced, psi)
        self.is_fixed = self._find_fixed_coordinates()
        self.groups = np.zeros((), int)
        self._conditioner: _Conditioner = lambda key, group: (key, [])
        if given is not None:
            self._set_given(given)
        check_simulator(model, self._draw_prior_batch, structure, self.is_fixed)

    def condition(self, given: ArrayInput) -> Self:
        """Return a sampler whose groups take these values of ψ."""
        sampler = copy.copy(self)
        vars(sampler).pop("load_replicates", None)
        sampler._set_given(given)
        return sampler

    def _get_fixed_values(self, key: Array) -> list[FixedValue]:
        fixed = self.fixed
        fixed = fixed(jax.random.fold_in(key, _FIXED_STREAM)) if callable(fixed) else fixed
        if not isinstance(fixed, Mapping | None):
            raise InputError(f"fixed must be a dict of parameters by name, not {fixed!r}.")
        return parse_fixed_values(fixed)

    def _trace_prior_batch(self, batch_index: Array) -> PriorDraws:
        """Draw without conditioning on ψ."""

        def draw(key: Array) -> PriorDraws:
            fixed_values = self._get_fixed_values(key)
            values, data = simulate_replicate(self.model, key, fixed_values)
            outputs, coordinates, is_in_support = evaluate_at_values(self.model, values, data)
            for name, value, elements in fixed_values:
                is_in_support[name] &= (values[name][elements] == value).all()
            return PriorDraws(data, coordinates, outputs.log_likelihood, is_in_support)

        indices = batch_index * PILOT_COUNT + jnp.arange(PILOT_COUNT)
        return jax.vmap(draw)(derive_keys(jax.random.key(0), indices))

    def _find_fixed_coordinates(self) -> np.ndarray:
        """Return a mask. Raise if the draws of other coordinates would ignore the fixed ones."""
        structure = self.problem.structure
        is_fixed, names = np.zeros(structure.size, bool), [site.name for site in structure.sites]
        for name, _, elements in self._get_fixed_values(jax.random.key(0)):
            site = structure.sites[names.index(name)]
            indices = np.flatnonzero(structure.site_index == names.index(name)).reshape(site.shape)
            check_input(site.scalar or not elements, f"Fix all of '{name}'.")
            is_fixed[indices[elements]] = True
        if not is_fixed.any() or is_fixed.all():
            return is_fixed
        interactions = compute_sparsity(structure.densities.select([1]), -1).interacts.toarray()
        is_coupled = interactions[is_fixed].any(0) & ~is_fixed
        # Each site is drawn given the earlier ones.
        if structure.traced.output_indices[0].conditionals:
            is_coupled &= np.isin(structure.site_index, structure.site_index[is_fixed])
        check_input(
            ~is_coupled,
            f"The prior ties {structure.format_site_names(is_coupled)} to what is fixed, and its "
            "draws would ignore that. Fix it too: `fixed=` may be a function of a key that draws "
            "it.",
        )
        return is_fixed

    def _set_given(self, given: ArrayInput) -> None:
        structure, values = self.problem.structure, np.ravel(as_array(given, "given")) * 1.0
        check_input(
            np.ndim(given) <= 1 and len(values) > 0, "given must be a number or a list of them."
        )
        check_input(np.isfinite(values), f"The given values of {self.name} must be finite.")
        is_free = structure.quantity_mask & ~self.is_fixed
        check_input(is_free.any(), f"{self.name} is both fixed and given.")
        self.groups = np.arange(len(values)).reshape(np.shape(given))
        values = values.astype(get_float_dtype())
        if structure.is_element and structure.linked.sum() == 1:
            self._conditioner = self._condition_by_substitution(values)
        elif structure.kind == "steps":
            self._conditioner = self._condition_by_rejection(values)
        else:
            self._conditioner = self._condition_on_level_set(values)

    def _condition_by_substitution(self, values: Array) -> _Conditioner:
        structure, index = self.problem.structure, self.problem.structure.quantity_mask.argmax()
        site = structure.sites[structure.site_index[index]]
        site_start = (structure.site_index < structure.site_index[index]).sum()
        element = np.unravel_index(index - site_start, site.shape)
        lower, upper = self.problem.lower[index], self.problem.upper[index]
        is_valid = (lower <= values) & (values <= upper) & ((values % 1 == 0) | (not site.discrete))
        check_input(
            is_valid, f"{self.name} = {values[is_valid.argmin()]:g} is outside its support."
        )
        return lambda key, group: (
            key,
            [FixedValue(site.name, jnp.asarray(values)[group], element)],
        )

    def _condition_by_rejection(self, values: Array) -> _Conditioner:
        def draw_pilot() -> Array:
            keys = derive_keys(jax.random.key(0), jnp.arange(_REJECTION_PILOT_COUNT))
            return jax.vmap(self._draw_prior_psi)(keys)

        probabilities = is_same_value(1.0 * compile_for_host(draw_pilot)()[:, None], values).mean(0)
        check_input(
            probabilities >= _MIN_REJECTION_PROBABILITY,
            f"{self.name} = {values[probabilities.argmin()]:g} has a prior probability under "
            f"{_MIN_REJECTION_PROBABILITY:g}. Draw the parameters yourself, with `fixed=` a "
            "function of a key.",
        )

        def find_accepted_key(key: Array, group: Array) -> tuple[Array, list[FixedValue]]:
            def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
                psi = self._draw_prior_psi(jax.random.fold_in(key, state[0] + 1))
                return state[0] + 1, ~is_same_value(1.0 * psi, jnp.asarray(values)[group])

            initial: tuple[Array, Array] = jnp.uint32(0), jnp.asarray(True)
            attempt_count, _ = jax.lax.while_loop(lambda state: state[1], attempt, initial)
            return jax.random.fold_in(key, attempt_count), []

        return find_accepted_key

    def _condition_on_level_set(self, values: Array) -> _Conditioner:
        structure = self.problem.structure
        check_input(
            not (callable(self.fixed) and (structure.linked & self.is_fixed).any()),
            f"{self.name} cannot be given while a function draws parameters that affect it.",
        )
        is_free = structure.linked & ~self.is_fixed
        batches = map(self._draw_prior_batch, range(POOL_SIZE // PILOT_COUNT))
        prior_draws = np.concatenate([batch.coordinates for batch in batches])
        draw_point = build_conditional_sampler(
            self.problem, prior_draws, is_free, values, self.name
        )

        def draw_fixed_values(key: Array, group: Array) -> tuple[Array, list[FixedValue]]:
            x = draw_point(jax.random.fold_in(key, _CONDITIONING_STREAM), group)
            outputs, fixed_values = structure.evaluate_model(*self.problem.inputs, x)[1], []
            for i in np.unique(structure.site_index[is_free]):
                site, mask = structure.sites[i], is_free[structure.site_index == i]
                index = () if mask.all() or not site.scalar else mask.reshape(site.shape).nonzero()
                fixed_values.append(FixedValue(site.name, outputs[i].value[index], index))
            return key, fixed_values

        return draw_fixed_values

    def _compute_psi(self, values: Any, data: Any) -> Array:
        code, constants = self._quantity
        theta = evaluate_at_values(self.model, values, data)[0].theta
        return jnp.reshape(code(*constants, *jax.tree.leaves(theta))[0], ())

    def _draw_prior_psi(self, key: Array) -> Array:
        return self._compute_psi(*simulate_replicate(self.model, key, self._get_fixed_values(key)))

    def draw_independent_psi(self, key_data: Array) -> Array:
        """Draw ψ from the prior, independently of the replicate that has this key."""
        key = jax.random.wrap_key_data(jnp.asarray(key_data))
        return self._draw_prior_psi(jax.random.fold_in(key, _INDEPENDENT_STREAM))

    def build_replicates(self, key: Array, rows: Array) -> Replicate:
        """Draw the replicates of `rows`, from `build_rows`, under a transform."""

        def draw(key: Array, group: Array) -> Replicate:
            simulation_key, conditioned = self._conditioner(key, group)
            fixed_values = self._get_fixed_values(simulation_key) + conditioned
            values, data = simulate_replicate(self.model, simulation_key, fixed_values)
            return Replicate(data, self._compute_psi(values, data), group, jax.random.key_data(key))

        # Without a loop, XLA would draw the data again in each fusion that reads them.
        arguments = derive_keys(key, rows[:, 0]), rows[:, 1].astype(int)
        return jax.lax.map(lambda pair: draw(*pair), arguments, batch_size=max(len(rows) // 2, 1))

    @functools.cached_property
    def load_replicates(self) -> Callable[[Array, Array], Replicate]:
        """`build_replicates` for `PILOT_COUNT` rows, with NumPy results."""
        return compile_for_host(
            self.build_replicates, jax.random.key(0), np.zeros((PILOT_COUNT, 2), np.uint32)
        )
