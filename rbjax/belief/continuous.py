"""The belief about a continuous ψ."""

import functools
from typing import Protocol, runtime_checkable

import numpy as np

from rbjax.belief.axis import AxisTransform
from rbjax.belief.belief import Belief
from rbjax.belief.cells import Cells, build_partitions
from rbjax.belief.density_table import (
    POSTERIOR,
    PRIOR,
    CellCoordinate,
    DensityTable,
    evaluate_quadratics,
)
from rbjax.belief.extrapolation import evaluate_beyond_table
from rbjax.belief.query_checks import add_request
from rbjax.belief.region import Region
from rbjax.belief.results import Peak
from rbjax.belief.superlevel_sets import PiecewiseQuadratic
from rbjax.errors import AccuracyError
from rbjax.model.inputs import check_input
from rbjax.numerics.autodiff import stop_gradients
from rbjax.numerics.backend import (
    Array,
    any_across_batch,
    clip,
    cond,
    get_namespace,
    is_double,
    is_tracing,
    make_constant,
    pytree_dataclass,
)
from rbjax.numerics.logspace import logsumexp, restore_log_zero
from rbjax.report import plots

# An eager table is refined to this depth in log ratio and log mass, and extended on demand.
LOG_DENSITY_CUTOFF = 40.0

# Tail masses [candidate, prior or posterior] that the cells may omit, widest span first.
_SPAN_TAIL_MASSES = make_constant(
    np.array([[0, 0], [1e-6, 1e-9], [1e-3, 1e-6], [1, 1e-6], [1, 1e-3]])
)

# How far an extended table reaches below the requested log ratio; empirical.
_STRENGTH_MARGIN, _REGION_MARGIN = 15, 10
_MAX_TRACED_TAIL_ERROR = 0.05  # the default maximum error of `infer`
# A maximum is a plateau if this many times the tolerance barely enlarges its superlevel set:
# the smaller set keeps this fraction of the mass. Both are empirical.
_PLATEAU_TOLERANCE_FACTOR, _PLATEAU_MASS_FRACTION = 16, 0.75


class DensityEvaluator(Protocol):
    """The estimator that built a density table, and can evaluate beyond it."""

    def log_ratio(self, table: DensityTable, y: Array) -> Array:
        """Compute the log ratio at unconstrained values of ψ, without interpolation."""

    def extend_table(self, depth: float, cuts: Array) -> DensityTable:
        """Return a table that is accurate at t = `cuts`, and down to a log ratio of -`depth`."""


@runtime_checkable
class MassEvaluator(Protocol):
    """A `DensityEvaluator` that has a cheaper extension for masses."""

    def extend_masses(self, cuts: Array) -> DensityTable:
        """Return a table whose masses before, between and after t = `cuts` are accurate."""


@pytree_dataclass
class ContinuousBelief(Belief):
    """A belief whose queries are evaluated on a `DensityTable`."""

    table: DensityTable
    source: DensityEvaluator

    @functools.cached_property
    def _ratio(self) -> PiecewiseQuadratic:
        return PiecewiseQuadratic.of(self.table, self.table.ratio)

    @property
    def _axis(self) -> AxisTransform:
        """The axis transform, including any derivatives of its range."""
        return self.table.axis

    def _get_perturbations(self, t: Array) -> Array:
        """Return zeros [value, prior or posterior] that carry the log densities' derivatives."""
        return np.zeros((*t.shape, 2))

    def _get_total_perturbations(self) -> Array:
        """Return zeros [2] that carry the derivatives of the log normalising constants."""
        return np.zeros(2)

    def _profile(self, of_ratio: bool) -> PiecewiseQuadratic:
        if of_ratio:
            return self._ratio
        return PiecewiseQuadratic.of(self.table, self.table.compute_log_posterior_in_psi())

    def _extend_table(self, depth: float, cuts: Array, for_masses: bool = False) -> DensityTable:
        # A traced table is already refined to the full depth.
        if is_tracing():
            return self.table
        source, cuts = self.source, cuts[np.isfinite(cuts)]
        if for_masses and isinstance(source, MassEvaluator):
            table = source.extend_masses(cuts)
        else:
            table = source.extend_table(depth, cuts)
        singular = self.table.singular
        return table if singular is None else table.attach_singularities(singular)

    def _check_in_support(self, values: Array) -> Array:
        add_request(values)
        support = self.table.axis.range
        is_in_support = (values >= support.lower) & (values <= support.upper)
        if not is_tracing() and not is_in_support.all():
            ends = f"[{support.lower:g}, {support.upper:g}]"
            check_input(
                is_in_support,
                f"{values[~is_in_support][0]:g} is outside the support of {self.name}, {ends}.",
            )
        return is_in_support

    def _log_ratio(self, values: Array) -> Array:
        xp, table, is_in_support = get_namespace(), self.table, self._check_in_support(values)
        coordinate = table.locate(table.axis.of_psi(values))
        result = evaluate_quadratics(table.ratio, coordinate)
        is_trusted = table.is_trusted_at(coordinate)
        if table.singular is not None:
            is_equal = table.singular.match_values(values)
            result = xp.where(
                is_equal.any(1), table.singular.log_ratios[is_equal.argmax(1)], result
            )
            is_trusted |= is_equal.any(1)

        def evaluate_untrusted() -> Array:
            evaluate = functools.partial(self.source.log_ratio, table)
            evaluator = evaluate if self.double == is_double() else None
            return evaluate_beyond_table(table, evaluator, self.error, values, result, is_trusted)

        result = restore_log_zero(
            cond(any_across_batch(~is_trusted), evaluate_untrusted, lambda: result)
        )
        if not is_tracing() and np.isnan(result).any():
            raise AccuracyError(
                f"The ratio of {self.name} at {values[np.isnan(result)][0]:g} cannot be computed "
                "to the tolerance. Assess an interval around that value, with `between=`."
            )
        return xp.where(is_in_support, result, np.nan)

    def _log_strength(self, levels: Array) -> Array:
        xp, quadratic = get_namespace(), self._ratio
        if (
            not is_tracing()
            and (lowest := levels.min(initial=0, where=levels > -np.inf))
            < _STRENGTH_MARGIN - LOG_DENSITY_CUTOFF
        ):
            table = self._extend_table(_STRENGTH_MARGIN - lowest, np.zeros(0))
            quadratic = PiecewiseQuadratic.of(table, table.ratio)
        log_strengths = quadratic.log_posterior_below(levels)
        if (singular := self.table.singular) is not None:
            is_below = singular.log_ratios <= levels[:, None]
            log_strengths = singular.add_atoms(log_strengths[:, None], is_below)[:, POSTERIOR]
        # The strength never exceeds the ratio.
        return restore_log_zero(xp.minimum(log_strengths, levels))

    def _log_hpd_tail(self, values: Array) -> Array:
        xp, t = get_namespace(), self.table.axis.of_psi(values)
        is_valid = self._check_in_support(values)
        table = self._extend_table(LOG_DENSITY_CUTOFF, t)
        quadratic = PiecewiseQuadratic.of(table, table.compute_log_posterior_in_psi())
        coordinate = table.locate(t)
        log_tails = quadratic.log_posterior_below(
            evaluate_quadratics(quadratic.heights, coordinate)
        )
        if is_tracing():
            is_valid &= _get_error_at(table, t, coordinate) <= xp.maximum(
                self.error, _MAX_TRACED_TAIL_ERROR
            )
        return xp.where(is_valid, restore_log_zero(log_tails), np.nan)

    def _log_point_masses(self, values: Array) -> Array:
        masses = np.full((len(values), 2), -np.inf)
        if (singular := self.table.singular) is not None:
            masses = singular.add_atoms(masses, singular.match_values(values))
        return get_namespace().stack([masses, np.zeros(masses.shape)], 1)

    def _log_masses(self, cuts: Array) -> tuple[Array, Array]:
        add_request(cuts)
        xp, axis = get_namespace(), self.table.axis
        t = axis.of_psi(clip(cuts, axis.range.lower, axis.range.upper))
        table = self._extend_table(LOG_DENSITY_CUTOFF, t, for_masses=True)
        coordinate = table.locate(t)
        # A mass has the table's error at its cuts, and at least the overall error.
        error = xp.maximum(self.error, _get_error_at(table, t, coordinate).max())
        masses = restore_log_zero(table.log_masses(coordinate))
        if (singular := table.singular) is not None:
            segments = xp.where(
                xp.isnan(singular.values), -1, xp.searchsorted(cuts, singular.values, side="right")
            )
            masses = singular.add_atoms(masses, segments == np.arange(len(masses))[:, None])
        return masses, error

    def _log_set_masses(self, intervals: Array) -> Array:
        xp = get_namespace()
        if self.table.singular is not None:
            # A segment is open above, and an interval holds an atom at its upper end.
            is_atom = xp.isin(intervals, stop_gradients(self.table.singular.values)) & np.array(
                [False, True]
            )
            intervals = intervals + is_atom * xp.spacing(
                abs(stop_gradients(xp.where(is_atom, intervals, 1.0)))
            )
        masses, _ = self._log_masses(intervals.ravel())
        return xp.stack([logsumexp(masses[1::2], 0), logsumexp(masses[::2], 0)])

    def _find_maximum(self, of_ratio: bool) -> tuple[Array, Array]:
        quadratic = self._profile(of_ratio)
        tolerance = 0.1 * self.error + quadratic.rounding()
        value, maximum = quadratic.find_maximum(
            tolerance, self.table.ratio_nodes if of_ratio else None
        )
        if of_ratio and self.table.singular is not None and not is_tracing():
            for point, log_ratio, _ in zip(*self.table.singular, strict=True):
                value, maximum = (point, log_ratio) if log_ratio >= maximum else (value, maximum)
        return value, maximum

    def _mode(self, of_ratio: bool) -> Array:
        return self._find_maximum(of_ratio)[0]

    def _peak(self) -> Peak:
        xp, table, quadratic = get_namespace(), self.table, self._ratio
        value, maximum = self._find_maximum(of_ratio=True)
        tolerance = self.error + quadratic.rounding()
        ties = quadratic.region(maximum - tolerance)
        wider_ties = quadratic.region(maximum - _PLATEAU_TOLERANCE_FACTOR * tolerance)
        # At an isolated maximum the set shrinks with the tolerance; on a plateau it does not.
        is_plateau = ties.posterior_content > xp.maximum(
            _PLATEAU_MASS_FRACTION * wider_ties.posterior_content, 1e-6
        )
        has_several_maxima = (ties.intervals[:, 0] == ties.intervals[:, 0]).sum() > 1
        t = table.axis.of_psi(value)
        neighbors = t + 1e-3 * _compute_posterior_scale(table) * np.array([-1, 1])
        is_at_discontinuity = (
            restore_log_zero(evaluate_quadratics(table.ratio, table.locate(neighbors))) == -np.inf
        ).any()
        is_at_bound = xp.isinf(t)
        maximum = cond(is_at_bound, lambda: self._log_ratio(value[None])[0], lambda: maximum)
        is_finite = xp.isfinite(value)
        return Peak(
            value,
            maximum,
            is_plateau | has_several_maxima,
            (is_at_bound | is_at_discontinuity) & is_finite,
            ~is_finite,
            ties,
        )

    def _region_above(self, level: Array) -> Region:
        quadratic = self._ratio
        if not is_tracing() and level < _REGION_MARGIN - LOG_DENSITY_CUTOFF:
            table = self._extend_table(_REGION_MARGIN - level, np.zeros(0))
            quadratic = PiecewiseQuadratic.of(table, table.ratio)
        return quadratic.region(level + quadratic.rounding())

    def _region_of_content(self, gamma: Array, by_ratio: bool) -> Region:
        quadratic = self._profile(by_ratio)
        return quadratic.region(quadratic.find_level_of_content(gamma))

    def _compute_spans(self, tails: np.ndarray) -> Array:
        """Return ranges [candidate, 2] of ψ that hold the LRSE and omit at most `tails` mass."""
        xp, table = get_namespace(), self.table
        mass = xp.exp(table.mass)
        from_left, from_right = mass.cumsum(0), mass[::-1].cumsum(0)
        first = (from_left <= tails[:, None]).sum(1).min(1)
        last = len(mass) - (from_right <= tails[:, None]).sum(1).min(1)
        ends = table.axis.psi(table.edges[clip(xp.stack([first, last], 1), 1, len(mass) - 1)])
        support, lrse = table.axis.range, self._find_maximum(of_ratio=True)[0]
        ends = xp.where(tails[:, :1] == 0, xp.stack([support.lower, support.upper]), ends)
        lrse = xp.where(xp.isfinite(lrse), lrse, ends[-1, 0])
        return xp.stack([xp.minimum(ends[:, 0], lrse), xp.maximum(ends[:, 1], lrse)], 1)

    def _cells(self, widths: list[Array], span: Array, capacity: int | None) -> list[Cells]:
        add_request(has_cells=True)

        def compute_spans() -> Array:
            return self._compute_spans(_SPAN_TAIL_MASSES())

        lrse = self._find_maximum(of_ratio=True)[0]
        return build_partitions(
            widths, span, capacity, self._axis.range, compute_spans, self._log_masses, lrse
        )

    def _build_plot_data(self) -> plots.PlotData:
        table = self.table
        (lower, upper), (bulk_lower, bulk_upper) = self._compute_spans(
            np.array([[0.05, 1e-4], [1, 2e-3]])
        )
        margin = 0.75 * (bulk_upper - bulk_lower)
        values = np.linspace(max(lower, bulk_lower - margin), min(upper, bulk_upper + margin), 601)
        values[[0, -1]] += np.array([1e-4, -1e-4]) * (values[-1] - values[0])
        t = table.axis.of_psi(values)
        coordinate = table.locate(t)
        prior, posterior = (
            evaluate_quadratics(table.density[:, density_index], coordinate)
            - table.axis.log_dpsi(t)
            for density_index in (PRIOR, POSTERIOR)
        )
        return plots.PlotData(values, prior, posterior, self._mode(of_ratio=True), discrete=False)


def _get_error_at(table: DensityTable, t: Array, coordinate: CellCoordinate) -> Array:
    xp = get_namespace()
    is_interior = (coordinate.cell > 0) & (coordinate.cell < len(table.ratio) - 1)
    tail_error = xp.where(xp.isinf(t), 0.0, table.tail_error[1 * (coordinate.cell > 0)])
    return xp.where(is_interior, table.panel_error[table.panel(coordinate.cell)], tail_error)


def _compute_posterior_scale(table: DensityTable) -> Array:
    """Return the posterior's mean absolute deviation in t."""
    mass = get_namespace().exp(table.mass[1:-1, POSTERIOR])
    midpoints = (table.edges[1:-2] + table.edges[2:-1]) / 2
    return mass @ abs(midpoints - mass @ midpoints)
