"""The draws of ψ and their weights, from the output of any sampler."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.draws.readers.tables import read_table
from rbjax.draws.readers.variables import (
    Variable,
    Variables,
    align_variable,
    find_element,
    format_names,
)
from rbjax.errors import Error, InputError
from rbjax.model.inputs import as_array, check_input
from rbjax.model.quantity import Psi

_MAX_CHAIN_COUNT = 16  # in a dict, a longer first axis is the draw
_LOG_WEIGHT = ".log_weight"  # reserved by R's package posterior


class Draws(NamedTuple):
    values: np.ndarray  # [chain, draw]
    weights: np.ndarray | None  # [chain, draw]; sum to 1
    dtype: Any
    name: str
    variables: Variables | None  # of the source, if it has named variables


def has_groups(source: Any) -> bool:
    """Return whether `source` is ArviZ's InferenceData or xarray's DataTree, by duck typing."""
    return hasattr(type(source), "groups") and isinstance(source, Mapping)


def read_draws(
    source: Any,
    psi: Psi,
    weights: Any = None,
    log_weights: Any = None,
    posterior: Draws | None = None,
) -> Draws:
    """Read the posterior draws of ψ, or, given those as `posterior`, the matching prior draws."""
    role = "posterior" if posterior is None else "prior"
    variables = _read_variables(source, role, psi)
    reference = None if posterior is None else posterior.variables
    if posterior is not None and reference is not None:
        # Unnamed prior draws beside named posterior draws are draws of ψ itself.
        psi = psi if callable(psi) and variables is not None else posterior.name
    if variables is None:
        source_name = getattr(source, "name", None)
        name = next((x for x in (psi, source_name) if isinstance(x, str)), "ψ")
        variable = _read_array(source, f"The {role} draws")
        variable = Variable(_apply_psi(psi, variable.values)) if callable(psi) else variable
    elif callable(psi):
        name, variable = "ψ", _evaluate_function(psi, variables, reference)
    else:
        name, variable = _select_variable(psi, variables, reference, role)
    values, rows = variable.values, variable.rows
    if np.prod(values.shape[2:]) != 1:
        example = ", ".join(f"{variable.get_labels(i)[0]}" for i in range(values.ndim - 2))
        raise InputError(
            f"psi must be one number, but each {role} draw of {name} has shape {values.shape[2:]}. "
            f"Name an element, such as '{name}[{example}]', or give a function."
        )
    values = values.reshape(values.shape[:2])
    check_input(values.size > 0, f"There are no {role} draws.")
    if weights is None and log_weights is None and variables and _LOG_WEIGHT in variables.readers:
        log_weights = variables.readers[_LOG_WEIGHT]().values
    if rows is not None:
        weights, log_weights = (_select_rows(x, rows, len(source)) for x in (weights, log_weights))
        if (rows < 0).any():
            values = values[rows >= 0][None]
    check_input(np.isfinite(values), f"The {role} draws of {name} hold NaN or infinite values.")
    weights = _normalize_weights(weights, log_weights, values.shape, role)
    return Draws(values.astype(float), weights, values.dtype, name, variables)


def _read_variables(source: Any, role: str, psi: Psi) -> Variables | None:
    """Return None for an array without names. `role` is the ArviZ group to read."""
    if hasattr(type(source), "get_samples"):
        if source.last_state is None:
            raise InputError("The MCMC has no draws yet. Call its `run` first.")
        samples = source.get_samples(group_by_chain=True)
        samples = samples if isinstance(samples, Mapping) else {"theta": samples}
        return _wrap_mapping(samples, lambda values, label: Variable(_as_numbers(values, label)))
    if has_groups(source):
        if role in source:
            source = source[role]
        elif not getattr(source, "data_vars", None) or getattr(source, "name", role) != role:
            raise InputError(f"The data have no {role} group: their groups are {list(source)}.")
    if hasattr(source, "data_vars"):
        return _wrap_mapping(source.data_vars, _read_array)
    if hasattr(source, "dims") and isinstance(psi, str) and psi.startswith(f"{source.name}["):
        variables = _wrap_mapping({source.name: source}, _read_array)
        return variables if variables.readers[source.name]().values.ndim > 2 else None
    if hasattr(source, "columns"):
        return read_table(source)
    if getattr(getattr(source, "index", None), "nlevels", 1) > 1:
        variables = read_table(source.to_frame("ψ" if source.name is None else source.name))
        return variables if len(variables.names) > 1 else None
    return _wrap_mapping(source, _read_dict_entry) if isinstance(source, Mapping) else None


def _wrap_mapping(source: Mapping, read: Callable[[Any, str], Variable]) -> Variables:
    def read_entry(key: Any) -> Variable:
        return read(source[key], f"The draws of '{key}'")

    return Variables(list(source), {key: functools.partial(read_entry, key) for key in source})


def _as_numbers(values: Any, label: str) -> np.ndarray:
    array = as_array(values, label)
    if isinstance(array, jax.core.Tracer):
        raise InputError("from_draws cannot be traced. Call it outside jit and vmap.")
    check_input(array.ndim > 0, f"{label} must be an array, not one number.")
    return np.asarray(array)


def _read_dict_entry(values: Any, label: str) -> Variable:
    if hasattr(values, "dims"):
        return _read_array(values, label)
    array = _as_numbers(values, label)
    has_chains = array.ndim > 1 and len(array) <= _MAX_CHAIN_COUNT < array.shape[1]
    return Variable(array if has_chains else array[None])


def _read_array(values: Any, label: str) -> Variable:
    """Read an array, by its dimensions and coordinates if it is an xarray `DataArray`."""
    array, dims = _as_numbers(values, label), getattr(values, "dims", ())
    sample_dims = [dim for dim in ("chain", "draw") if dim in dims] or ["sample"] * (
        "sample" in dims
    )
    if sample_dims:
        array = np.moveaxis(array, [*map(dims.index, sample_dims)], range(len(sample_dims)))
        has_chains = len(sample_dims) > 1
    else:
        has_chains = array.ndim > 1 and len(array) <= array.shape[1]
        sample_dims = list(dims[: 1 + has_chains])
    dims = tuple(dim for dim in dims if dim not in sample_dims)
    labels = [values[dim].values if dim in values.coords else None for dim in dims]
    return Variable(array if has_chains else array[None], labels or None, dims)


def _select_variable(
    psi: Any, variables: Variables, reference: Variables | None, role: str
) -> tuple[str, Variable]:
    """Select a variable or an element. Subscripts refer to `reference`, if it has the variable."""
    names = [name for name in variables.names if name != _LOG_WEIGHT]
    if psi is None and len(names) == 1:
        return str(names[0]), variables.readers[names[0]]()
    if not isinstance(psi, str):
        raise InputError(f"Select a quantity with psi=. The {role} holds {format_names(names)}.")
    key, element = variables.find_name(psi), variables.split_element(psi)
    if reference is None or element is None or element[0] not in reference.readers:
        reference = None
    if key is not None and (reference is None or reference.find_name(psi) is not None):
        return psi, variables.readers[key]()
    if element is None:
        raise InputError(f"The {role} has no variable '{psi}'. It holds {format_names(names)}.")
    variable = variables.readers[element[0]]()
    indexed = variable
    values = variable.values
    if reference is not None:
        indexed = reference.readers[element[0]]()
        values = align_variable(variable, indexed, element[0])
    name, index = find_element(indexed, *element)
    selection: tuple[slice | int, ...] = slice(None), slice(None), *index
    is_in_range = values.ndim == indexed.values.ndim and all(
        map(operator.lt, index, values.shape[2:])
    )
    if not is_in_range or np.isnan(values[selection]).all():
        raise InputError(f"The {role} has no draws of '{name}'.")
    return name, Variable(values[selection], rows=variable.rows)


def _evaluate_function(
    psi: Callable[[Any], Any], variables: Variables, reference: Variables | None
) -> Variable:
    """Evaluate `psi` on the variables without gaps, since a comparison would hide their NaN."""
    draws, rows = {}, None
    for name, read in variables.readers.items():
        variable = read()
        values = variable.values
        if reference is not None and name in reference.readers and values.ndim > 2:
            values = align_variable(variable, reference.readers[name](), name)
        lacks_labels = np.isnan(values).any() and not np.isnan(variable.values).any()
        if not lacks_labels and (variable.rows is None or (variable.rows >= 0).all()):
            draws[name], rows = values, variable.rows
    check_input(bool(draws), "No variable has a value in every draw.")
    return Variable(_apply_psi(psi, draws), rows=rows)


def _apply_psi(psi: Callable[[Any], Any], draws: Any) -> np.ndarray:
    try:
        return np.asarray(jax.vmap(jax.vmap(lambda theta: jnp.asarray(psi(theta))))(draws))
    except Error:
        raise
    except Exception as error:
        if isinstance(error, KeyError) and isinstance(draws, dict):
            names = format_names(list(draws))
            raise InputError(
                f"The draws have no {error}, or it has gaps. They hold {names}."
            ) from None
        raise InputError(
            f"psi must be a JAX function of a draw, but it failed: {error!r}"
        ) from error


def _select_rows(weights: Any, rows: np.ndarray, row_count: int) -> Any:
    """Put weights that are given for each row of a table in the order of the draws."""
    if weights is None or np.shape(weights) not in ((row_count,), (row_count, 1)):
        return weights
    return _as_numbers(weights, "The weights")[rows[rows >= 0]]


def _normalize_weights(
    weights: Any, log_weights: Any, shape: tuple, role: str
) -> np.ndarray | None:
    if weights is None and log_weights is None:
        return None
    if weights is not None and log_weights is not None:
        raise InputError("Give weights or log_weights, not both.")
    label = f"The {role} weights"
    values = _as_numbers(log_weights if weights is None else weights, label).astype(float)
    if values.squeeze().shape not in (shape, (shape[0] * shape[1],)):
        raise InputError(f"{label} have shape {values.shape}, but the draws have shape {shape}.")
    values = np.exp(values - values.max()) if weights is None else values
    is_valid = np.isfinite(values).all() and (values >= 0).all() and values.any()
    check_input(is_valid, f"{label} must be finite and not negative, and some must be positive.")
    values = values.reshape(shape) / values.max()
    return values / values.sum()
