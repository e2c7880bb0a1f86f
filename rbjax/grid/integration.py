"""Integrates a batch of data sets on one grid, and tests on each what the grid assumes of it.

The grid is a tensor product of trapezoid rules: knots along ψ, and a slice of nodes at each knot.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.grid.compression import Compression
from rbjax.grid.density import Data
from rbjax.grid.guards import KNOTS_PER_LINE, Envelope, GuardLines
from rbjax.grid.interpolation import GridBelief, GridValues, Layout, estimate_knot_errors
from rbjax.grid.pilot import Nodes
from rbjax.grid.quadrature import SliceProbes, integrate_psi, integrate_slices
from rbjax.numerics.backend import Array, is_double, pytree_dataclass, static_field
from rbjax.numerics.batching import take_rows
from rbjax.numerics.logspace import LOG_ZERO
from rbjax.status import Status, get_status

_MAX_GUARD_MASS = 0.25  # as a fraction of the tolerance
_MAX_SECOND_DIFFERENCE = 2.0  # (step / scale)² of a mode that the trapezoid rule resolves
_MODE_RESIDUAL_FACTOR = 2  # the residual over a posterior, relative to that at its highest node


def compute_fit_features(log_totals: Array, psi_line: Array, guards: GuardLines) -> Array:
    """[feature, data set]: the log integral, and how far the ends of the ψ line lie below it.

    Both are low for a data set of which the parameters on the grid explain only a part.
    """
    ends = guards.get_rays(psi_line)[0, :, -1]
    return jnp.concatenate([log_totals[None], log_totals - ends])


def _has_unresolved_mode(log_densities: Array) -> Array:
    """Whether the values [knot, data set] have a narrow local maximum besides their highest.

    The aliasing estimate is a high power of a Fourier coefficient, so it misses a minor mode.
    """
    left, middle, right = log_densities[:-2], log_densities[1:-1], log_densities[2:]
    is_minor_peak = (middle > jnp.maximum(left, right)) & (middle < log_densities.max(0))
    return (is_minor_peak & (2 * middle - left - right > _MAX_SECOND_DIFFERENCE)).any(0)


@pytree_dataclass
class Grid:
    """Arrays over nodes hold the grid's own [knot, node], then the guards of each axis."""

    layout: Layout
    compression: Compression
    nodes: Nodes  # the grid's own
    medians: Array  # [node]: of the pilot's log densities
    log_weights: Array  # [node]; -inf where a node is unused
    probes: SliceProbes | None
    guards: list[GuardLines]
    psi_line_log_prior: Array  # [node of that line]
    envelope: Envelope | None  # of `compute_fit_features`; None for an exponential family
    prior_error: Array | float
    shape: tuple[int, ...] = static_field()  # the number of nodes on each axis
    tolerance: float = static_field()
    method: Any = static_field()
    name: str = static_field()

    def integrate(self, data: Data) -> tuple[GridValues, Array]:
        """The posteriors along a last axis, and which may have a mode that the grid misses."""
        deviations, error, has_valid_guards = self.compression.evaluate(data)
        log_terms, psi_line, *nuisance_lines = self._split_nodes(deviations)
        log_densities, slice_errors = integrate_slices(log_terms, self.probes)
        integral = integrate_psi(log_densities, self.layout.knots.log_weights)
        log_totals = integral.log_value
        max_log_mass = log_totals + np.log(_MAX_GUARD_MASS * self.tolerance)

        psi_guards = self.guards[0]
        is_suspect = ~has_valid_guards | ~(psi_guards.estimate_log_mass(psi_line)[0] < max_log_mass)
        is_suspect |= psi_guards.has_second_mode(psi_line)[0]
        # The LRSE and the regions follow the likelihood, however small the prior is there.
        log_likelihood = psi_line - self.psi_line_log_prior[:, None]
        is_suspect |= psi_guards.has_second_mode(log_likelihood)[0]
        is_suspect |= _has_unresolved_mode(log_densities)
        knot_count = len(log_densities)
        for guards, values in zip(self.guards[1:], nuisance_lines, strict=True):
            line_index = np.minimum(np.arange(knot_count) // KNOTS_PER_LINE, len(values) - 1)
            knot_index = np.arange(KNOTS_PER_LINE // 2, knot_count, KNOTS_PER_LINE)
            log_mass, is_bimodal = guards.estimate_log_mass(values), guards.has_second_mode(values)
            outside = jnp.exp(jnp.minimum(log_mass - log_densities[knot_index], 0))
            slice_errors += jnp.where(is_bimodal, 1.0, outside)[line_index]
            log_mass += self.layout.knots.log_weights[knot_index, None]
            is_suspect |= (is_bimodal | ~(log_mass < max_log_mass)).any(0)
        if self.envelope is not None:
            features = compute_fit_features(log_totals, psi_line, psi_guards)
            is_suspect |= ~self.envelope.contains(features)

        knot_errors = slice_errors
        if not self.compression.is_exact:
            # The aliasing estimate assumes a smooth density, which only the pilot has shown.
            knot_errors += estimate_knot_errors(log_densities)
            error += self._estimate_error_at_mode(data, log_terms, integral.weights)
        error += self.prior_error + (integral.weights * knot_errors).sum(0)
        error += integral.aliasing_error
        error += integral.lower_truncation_error + integral.upper_truncation_error
        return GridValues(self.layout, log_densities, slice_errors, log_totals, error), is_suspect

    def _split_nodes(self, deviations: Array) -> list[Array]:
        """The log terms [knot or line, node, data set] of the grid and of each axis's guards."""
        shapes = [(self.shape[0], math.prod(self.shape[1:]))]
        shapes += [guards.shape for guards in self.guards]
        stops = np.cumsum([math.prod(shape) for shape in shapes])
        offsets = jnp.maximum(self.medians + self.log_weights, LOG_ZERO)
        return [
            values.reshape(*shape, -1) + offset.reshape(*shape, 1)
            for shape, values, offset in zip(
                shapes,
                jnp.split(deviations, stops[:-1]),
                jnp.split(offsets, stops[:-1]),
                strict=True,
            )
        ]

    def _estimate_error_at_mode(self, data: Data, log_terms: Array, knot_weights: Array) -> Array:
        """An error from each data set's highest slice, for a density that the pilot lacked.

        With compression it is the residual at the highest node, by direct evaluation. Without, it
        is the mean interpolation error along the nuisance axes, which a kink makes large.
        """
        knot_index = knot_weights.argmax(0)
        slice_terms = jnp.take_along_axis(log_terms, knot_index[None, None], 0)[0]
        if self.compression.coefficients is None:
            terms = slice_terms.reshape(*self.shape[1:], -1)
            errors = jnp.zeros(terms.shape)
            for axis in range(terms.ndim - 1):
                errors += estimate_knot_errors(terms.swapaxes(0, axis)).swapaxes(0, axis)
            errors = jnp.minimum(errors, 1).reshape(slice_terms.shape)
            return (jax.nn.softmax(slice_terms, 0) * errors).sum(0)
        index = knot_index * len(slice_terms) + slice_terms.argmax(0)
        nodes, density = take_rows(self.nodes, index), self.compression.density
        direct = jax.vmap(density.evaluate_profile)(data, nodes.x, nodes.covariance_root)
        residual = direct + jnp.asarray(self.log_weights)[index] - slice_terms.max(0)
        return _MODE_RESIDUAL_FACTOR * abs(residual)

    def make_belief(self, values: GridValues) -> GridBelief:
        """For one data set."""
        reliable = values.total_error <= self.tolerance
        error = jnp.where(reliable, self.tolerance, jnp.nan)
        common = error, get_status(reliable, Status.TOLERANCE), self.method, self.name, is_double()
        return GridBelief(*common, values.build_curves(self.tolerance), None, values)  # type: ignore[arg-type]

    def map_beliefs(self, function: Callable[..., Any], values: GridValues, *batches: Any) -> Any:
        """Maps `function(belief, *rows)` over the data sets of `values` and the batches' rows."""
        axes = GridValues(None, -1, -1, -1, -1)  # type: ignore[arg-type]
        mapped = jax.vmap(lambda one, rows: function(self.make_belief(one), *rows), (axes, 0))
        return mapped(values, batches)
