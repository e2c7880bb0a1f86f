"""The static part of a model that is read from a NumPyro function."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from rbjax.compiler.closures import is_array
from rbjax.errors import InputError
from rbjax.model.inputs import as_array, as_arrays
from rbjax.model.labeled import Conversion
from rbjax.model.model import ModelDefinition, ModelOutputs, ParameterCallback
from rbjax.model.numpyro_adapter.data_reuse import map_columns
from rbjax.model.numpyro_adapter.sites import evaluate_sites
from rbjax.numerics.backend import Array, get_epsilon

# Data that have passed through float32 still count as the model's own.
_RELATIVE_TOLERANCE = 1e-6
_TOLERANCE_IN_RANGES = 1e-4  # the tighter bound for data with a large offset


@dataclasses.dataclass(frozen=True, eq=False)
class NumPyroDefinition(ModelDefinition):
    fn: Callable[..., Any]
    structure: Any  # of (args, kwargs)
    names: tuple[str, ...]  # of that tree's leaves
    constants: Mapping[str, Any]  # arguments that are not traced
    conversion: Conversion  # of the pandas objects among them
    # The site for each traced argument that is an observed value.
    sources: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # For each site that observes a concrete column unchanged, its index in `map_columns`.
    column_indices: Mapping[str, int] = dataclasses.field(default_factory=dict)
    observed: frozenset[str] = frozenset()
    reused: frozenset[str] = frozenset()  # sites whose data also reach the density elsewhere
    examples: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the data's shapes

    @property
    def has_constant_arrays(self) -> bool:
        return bool(self.column_indices) or any(map(is_array, self.constants.values()))

    def get_arguments(self, leaves: Mapping[str, Any], data: Mapping[str, Array]) -> tuple:
        """Return `(args, kwargs)` for `fn`."""
        values = {**self.conversion(dict(self.constants)), **leaves}
        values |= {name: data[site] for name, site in self.sources.items()}
        return self.structure.unflatten([values[name] for name in self.names])

    def call(self, leaves: dict[str, Any], data: Mapping[str, Array]) -> None:
        args, kwargs = self.get_arguments(leaves, data)
        self.fn(*args, **kwargs)

    def bind_data(self, data: Any) -> tuple[ModelDefinition, Any]:
        """Write new data into copies of the columns that they replace, where the model needs it."""
        self._check_keys(data)
        data = as_arrays(dict(data), "data")
        new_columns = {
            index: data[site]
            for site, index in self.column_indices.items()
            if isinstance(data[site], np.ndarray)
            and (site in self.reused or data[site].shape != self.examples[site].shape)
        }
        if not new_columns:
            return self, data

        def replace_column(index: int, column: np.ndarray) -> np.ndarray:
            new = new_columns.get(index, column)
            if new is column or np.array_equal(new, column.astype(new.dtype), equal_nan=True):
                return column
            return new

        root = self.fn, self.constants
        new_root = map_columns(replace_column, root)
        if new_root is root:
            return self, data
        return dataclasses.replace(self, fn=new_root[0], constants=new_root[1]), data

    def run(
        self, leaves: dict[str, Any], data: Any, get_parameter: ParameterCallback
    ) -> ModelOutputs:
        self._check_keys(data)
        data = {site: jnp.asarray(convert_observed(site, value)) for site, value in data.items()}
        outputs = evaluate_sites(self, lambda: self.call(leaves, data), data, get_parameter)
        original = {site: convert_observed(site, value) for site, value in outputs.observed.items()}
        log_likelihood = outputs.log_likelihood
        for site in sorted(self.reused):
            is_unchanged = _are_close(original[site], data[site])
            outputs.checks[
                f"The model also reads the data of '{site}' outside that site, as lags do, so new "
                "data cannot be substituted. Call from_numpyro with the new data."
            ] = is_unchanged
            # Code that evaluates only the density must not get a stale value either.
            log_likelihood += jnp.where(is_unchanged, 0.0, np.nan)
        return outputs._replace(observed=original, log_likelihood=log_likelihood)

    def _check_keys(self, data: Any) -> None:
        if not isinstance(data, Mapping) or set(data) != self.observed:
            actual = sorted(data) if isinstance(data, Mapping) else type(data).__name__
            raise InputError(
                f"data must be a dict with the keys {sorted(self.observed)}: {actual}."
            )


def convert_observed(site: str, value: Any) -> Array:
    return as_array(value, f"The data for '{site}'")


def _are_close(original: Array, data: Array) -> Array:
    if original.shape != data.shape:
        return jnp.asarray(False)
    original, data = jnp.asarray(original, float), jnp.asarray(data, float)
    data_range = jnp.nanmax(original, initial=-np.inf) - jnp.nanmin(original, initial=np.inf)
    tolerance = jnp.maximum(_TOLERANCE_IN_RANGES * data_range, 8 * get_epsilon() * abs(original))
    tolerance = jnp.minimum(_RELATIVE_TOLERANCE * abs(original), tolerance)
    is_close = (abs(original - data) <= tolerance) | (original == data)
    return (is_close | jnp.isnan(original) & jnp.isnan(data)).all()
