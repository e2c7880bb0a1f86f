"""The belief about a ψ whose prior and posterior are both normal, in closed form."""

from typing import Any

import jax
import jax.scipy.special
import numpy as np
import scipy.special

from rbjax.belief.belief import Belief
from rbjax.belief.cells import Cells, build_partitions
from rbjax.belief.region import Region
from rbjax.belief.results import Peak
from rbjax.model.support import Range
from rbjax.numerics.autodiff import stop_gradients
from rbjax.numerics.backend import Array, get_epsilon, get_namespace, is_tracing, pytree_dataclass
from rbjax.numerics.logspace import logsumexp
from rbjax.numerics.root_finding import RootSearchState, find_root
from rbjax.report import plots

# Standard deviations [candidate, prior or posterior] that the cells cover, widest span first.
_SPAN_DEVIATIONS = np.array([[4.75, 6.0], [3.1, 4.75], [0, 4.75], [0, 3.1]])
_SERIES_THRESHOLD = 0.1  # on width * max(|z|, 1), below which a mass uses a Taylor series


@pytree_dataclass
class NormalBelief(Belief):
    """A normal prior, and a normal posterior that is no wider.

    The log ratio is a parabola in z, the posterior's standard score with the LRSE on its positive
    side. A level set is represented by its lower end, which stays accurate for a distant LRSE.

    Attributes:
        explained: 1 - sd² / prior_sd², passed separately to avoid cancellation. Where it is
            zero the data are uninformative, and the two means must be equal.
    """

    prior_mean: Array
    prior_sd: Array
    mean: Array
    sd: Array
    explained: Array

    @property
    def _is_constant(self) -> Array:
        return self.explained == 0

    @property
    def _curvature(self) -> Array:
        return get_namespace().where(self._is_constant, 1.0, self.explained)

    @property
    def _signed_sd(self) -> Array:
        """The change in ψ for a unit of z."""
        return get_namespace().where(self.mean < self.prior_mean, -self.sd, self.sd)

    @property
    def _slope(self) -> Array:
        """The derivative of the log ratio at z = 0."""
        return (self.mean - self.prior_mean) / self.prior_sd * (self._signed_sd / self.prior_sd)

    @property
    def _lrse_z(self) -> Array:
        """The z of the LRSE."""
        return self._slope / self._curvature

    def _evaluate_log_ratio(self, z: Array) -> Array:
        xp = get_namespace()
        log_sd_ratio = xp.where(
            self.explained < 0.5,
            -xp.log1p(-xp.minimum(self.explained, 0.5)) / 2,
            xp.log(self.prior_sd / self.sd),
        )
        standardized_shift = (self.mean - self.prior_mean) / self.prior_sd
        z = xp.where(self._is_constant, 0.0, z)
        return log_sd_ratio + standardized_shift**2 / 2 + z * (self._slope - self.explained * z / 2)

    def _find_lower_crossing(self, level: Array) -> tuple[Array, Array]:
        """Return the smallest z where the log ratio equals `level`, and whether it exceeds it."""
        xp = get_namespace()
        offset = level - self._evaluate_log_ratio(0.0)
        discriminant = self._slope**2 - 2 * self._curvature * offset
        is_exceeded = discriminant > 0
        start = 2 * offset / (self._slope + xp.sqrt(xp.where(is_exceeded, discriminant, 1.0)))
        return xp.where(is_exceeded, start, self._lrse_z), is_exceeded

    def _compute_log_mass_outside(self, start: Array) -> Array:
        xp = get_namespace()
        return xp.logaddexp(
            *_get_special_functions().log_ndtr(xp.stack([start, start - 2 * self._lrse_z]))
        )

    def _log_ratio(self, values: Array) -> Array:
        return self._evaluate_log_ratio((values - self.mean) / self._signed_sd)

    def _log_strength(self, levels: Array) -> Array:
        xp = get_namespace()
        strengths = xp.minimum(
            self._compute_log_mass_outside(self._find_lower_crossing(levels)[0]), 0.0
        )
        return xp.where(levels == -np.inf, -np.inf, xp.where(self._is_constant, 0.0, strengths))

    def _log_point_masses(self, values: Array) -> Array:
        return np.broadcast_to([[-np.inf, -np.inf], [0.0, 0.0]], (len(values), 2, 2))

    def _log_masses(self, cuts: Array) -> tuple[Array, Array]:
        xp = get_namespace()
        edges = xp.concatenate([np.full(1, -np.inf), cuts, np.full(1, np.inf)])
        means, sds = xp.stack([self.prior_mean, self.mean]), xp.stack([self.prior_sd, self.sd])
        return _compute_log_interval_mass(
            edges[:-1], edges[1:], means[:, None], sds[:, None]
        ).T, self.error

    def _log_set_masses(self, intervals: Array) -> Array:
        masses, _ = self._log_masses(intervals.ravel())
        return get_namespace().stack([logsumexp(masses[1::2], 0), logsumexp(masses[::2], 0)])

    def _mode(self, of_ratio: bool) -> Array:
        return self.mean + self._signed_sd * self._lrse_z if of_ratio else self.mean

    def _peak(self) -> Peak:
        maximum = self._evaluate_log_ratio(self._lrse_z)
        ties = self._region_above(maximum - self.error * get_namespace().maximum(maximum / 10, 1))
        return Peak(
            self._mode(of_ratio=True), maximum, self._is_constant, np.False_, np.False_, ties
        )

    def _build_region(
        self, start: Array, end: Array, is_nonempty: Array, is_real_line: Array
    ) -> Region:
        xp = get_namespace()
        ends = self.mean + self._signed_sd * xp.stack([start, end])
        ends = xp.where(
            is_real_line, np.array([-np.inf, np.inf]), xp.stack([ends.min(), ends.max()])
        )
        prior, posterior = xp.where(is_nonempty, xp.exp(self._log_masses(ends)[0][1]), 0.0)
        intervals = xp.where(is_nonempty, ends, np.nan)[None]
        return Region(
            intervals if is_tracing() or is_nonempty else intervals[:0], posterior, prior, None
        )

    def _region_above(self, level: Array) -> Region:
        start, is_exceeded = self._find_lower_crossing(level)
        return self._build_region(start, 2 * self._lrse_z - start, is_exceeded, self._is_constant)

    def _region_of_content(self, gamma: Array, by_ratio: bool) -> Region:
        xp, ndtri = get_namespace(), _get_special_functions().ndtri
        central = ndtri((1 - gamma) / 2)
        if not by_ratio:
            return self._build_region(central, -central, np.True_, np.False_)

        def compute_residual(start: Array) -> tuple[Array, Array]:
            log_outside = self._compute_log_mass_outside(start)
            log_density = xp.logaddexp(
                _compute_normal_log_density(start),
                _compute_normal_log_density(start - 2 * self._lrse_z),
            )
            return log_outside - xp.log1p(-gamma), xp.exp(log_density - log_outside)

        def has_converged(search: RootSearchState) -> Array:
            return ~(abs(search.residual) > get_epsilon() ** 0.5 * search.slope)

        start_and_bracket = stop_gradients(
            (central, central - 1, xp.minimum(1 - ndtri(gamma), self._lrse_z))
        )
        start = find_root(
            lambda start: stop_gradients(compute_residual(start)), *start_and_bracket, has_converged
        ).x
        # Two Newton steps from a root give its first three derivatives.
        for _ in range(2):
            start = start - xp.divide(*compute_residual(start))
        return self._build_region(start, 2 * self._lrse_z - start, np.True_, self._is_constant)

    def _compute_spans(self, sd_counts: np.ndarray) -> Array:
        """Return ranges [candidate, 2] that hold the LRSE and `sd_counts` deviations of each."""
        xp, signs = get_namespace(), np.array([-1.0, 1.0])
        posterior = self.mean + self.sd * sd_counts[:, 1:] * signs
        prior = self.prior_mean + self.prior_sd * sd_counts[:, :1] * signs
        prior = xp.where(sd_counts[:, :1] > 0, prior, posterior)
        lrse = self._mode(of_ratio=True)
        return signs * xp.maximum(xp.maximum(signs * prior, signs * posterior), signs * lrse)

    def _cells(self, widths: list[Array], span: Array, capacity: int | None) -> list[Cells]:
        def compute_spans() -> Array:
            return self._compute_spans(_SPAN_DEVIATIONS)

        real_line, lrse = Range(np.float64(-np.inf), np.float64(np.inf)), self._mode(of_ratio=True)
        return build_partitions(
            widths, span, capacity, real_line, compute_spans, self._log_masses, lrse
        )

    def _build_plot_data(self) -> plots.PlotData:
        lower, upper = self._compute_spans(np.array([[0, 3.0]]))[0]
        values = np.linspace(lower - 0.4 * (upper - lower), upper + 0.4 * (upper - lower), 601)
        prior, posterior = (
            _compute_normal_log_density((values - mean) / sd) - np.log(sd)
            for mean, sd in ((self.prior_mean, self.prior_sd), (self.mean, self.sd))
        )
        return plots.PlotData(values, prior, posterior, self._mode(of_ratio=True), discrete=False)


def _get_special_functions() -> Any:
    return jax.scipy.special if is_tracing() else scipy.special


def _compute_normal_log_density(z: Array) -> Array:
    return -(z * z) / 2 - 0.5 * float(np.log(2 * np.pi))


def _compute_log_interval_mass(lower: Array, upper: Array, mean: Array, sd: Array) -> Array:
    """Return log normal masses of intervals, accurate in far tails and for narrow intervals."""
    xp, log_ndtr = get_namespace(), _get_special_functions().log_ndtr
    is_nonempty = upper > lower
    is_left_infinite = xp.isinf(lower)
    is_right_infinite = xp.isinf(upper)
    # Replace infinite ends by finite values, to keep the derivatives finite.
    lower, upper = xp.where(is_left_infinite, mean, lower), xp.where(is_right_infinite, mean, upper)
    a, b, width = (lower - mean) / sd, (upper - mean) / sd, (upper - lower) / sd
    is_bounded, midpoint = is_nonempty & ~is_left_infinite & ~is_right_infinite, (a + b) / 2
    is_narrow = is_bounded & (width * xp.maximum(abs(midpoint), 1) < _SERIES_THRESHOLD)

    h = xp.where(is_narrow, width, 0.0)
    hh, mm = h * h, (h * midpoint) ** 2
    correction = (mm - hh) / 24 + (mm * mm - 6 * mm * hh + 3 * hh * hh) / 1920
    by_series = (
        _compute_normal_log_density(midpoint)
        + xp.log(xp.where(is_narrow, h, 1.0))
        + xp.log1p(correction)
    )

    is_mirrored = is_right_infinite | (~is_left_infinite & (midpoint > 0))
    log_larger_tail, log_smaller_tail = log_ndtr(
        xp.where(is_mirrored, -xp.stack([a, b]), xp.stack([b, a]))
    )
    # In a far tail the difference of the logs cancels, so use the log density's slope.
    log_tail_ratio = xp.where(
        abs(midpoint) > get_epsilon() ** -0.25,
        -width * abs(midpoint),
        log_smaller_tail - log_larger_tail,
    )
    is_wide = is_bounded & ~is_narrow
    by_tails = log_larger_tail + xp.where(
        is_wide, xp.log(-xp.expm1(xp.where(is_wide, log_tail_ratio, -1.0))), 0.0
    )
    masses = xp.where(
        is_left_infinite & is_right_infinite, 0.0, xp.where(is_narrow, by_series, by_tails)
    )
    return xp.where(is_nonempty, masses, -np.inf)
