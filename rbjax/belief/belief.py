"""The `Belief` base class, and the decorator for its queries."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from rbjax.belief.cells import Cells
from rbjax.belief.query_checks import check_answer
from rbjax.belief.region import Region, mask_invalid
from rbjax.belief.results import Assessment, Peak
from rbjax.errors import InputError
from rbjax.model.inputs import as_array, as_scalar, check_input
from rbjax.numerics.backend import (
    Array,
    ArrayInput,
    ArrayLike,
    get_namespace,
    is_tracing,
    pytree_dataclass,
    static_field,
    use_precision,
)
from rbjax.numerics.logspace import exp, logsumexp
from rbjax.report import plots, tables, text
from rbjax.status import Status

F = TypeVar("F", bound=Callable[..., Any])


def query(method: F) -> F:
    """Make a function of a belief work eagerly, under transforms, and on a batch of beliefs.

    Keyword-only arguments are static. The result is NaN where the belief is not reliable.
    """
    static_names = tuple(method.__kwdefaults__ or ())

    def run_traced(belief: "Belief", *args: Any, **kwargs: Any) -> Any:
        if belief.error.ndim:
            return jax.vmap(lambda element: run_traced(element, *args, **kwargs))(belief)
        with use_precision():
            return check_answer(mask_invalid(belief.reliable, method(belief, *args, **kwargs)))

    compiled = jax.jit(run_traced, static_argnames=static_names)

    @functools.wraps(method)
    def wrapper(belief: "Belief", *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return run_traced(jax.tree.map(jnp.asarray, belief), *args, **kwargs)
        if isinstance(belief.error, jax.Array) or belief.error.ndim or not belief.reliable:
            return compiled(belief, *args, **kwargs)
        with use_precision(belief.double):
            return method(belief, *args, **kwargs)

    return cast(F, wrapper)


@pytree_dataclass
class Belief:
    """How much the data raised or lowered belief in each value of ψ.

    Attributes:
        error: A bound on the error of the log ratio. Beyond |log RB| = 10 it grows in proportion.
        status: `Status.OK`, or under a transform the integer code of why all its figures are NaN.
        method: How it was computed. Pass it to `infer` under `jit` to use the same method.
    """

    error: Array
    status: Array | Status
    method: Any = static_field()
    name: str = static_field()
    double: bool = static_field()

    @property
    def reliable(self) -> Array:
        """Whether `status` is OK. It is False only under a transform, where nothing can raise."""
        return (np.int32(self.status) if isinstance(self.status, int) else self.status) == Status.OK

    @property
    def lrse(self) -> Array:
        """The least relative surprise estimate: the value with the greatest ratio."""
        return _query_lrse(self)

    @property
    def map(self) -> Array:
        """The value with the greatest posterior density or mass."""
        return _query_map(self)

    @property
    def peak(self) -> Peak:
        """The LRSE, with whether it is tied, on a boundary or at infinity."""
        return _query_peak(self)

    @query
    def log_ratio(self, value: Array) -> Array:
        """log RB at a value, or at each of an array. At a bound of the support it is the limit."""
        return _at_each(self._log_ratio, value)

    def ratio(self, value: Array) -> Array:
        """The relative belief ratio: posterior over prior density, or mass."""
        return exp(self.log_ratio(value))

    @query
    def log_strength(self, value: Array) -> Array:
        """Log posterior probability of the values whose ratio is at most that of `value`."""
        return _at_each(lambda values: self._log_strength(self._log_ratio(values)), value)

    def strength(self, value: Array) -> Array:
        """Posterior probability of the values whose ratio is at most that of `value`."""
        return exp(self.log_strength(value))

    @query
    def log_hpd_tail(self, value: Array) -> Array:
        """Log posterior probability of the values no more probable than `value`."""
        return _at_each(self._log_hpd_tail, value)

    def hpd_tail(self, value: Array) -> Array:
        """Posterior probability of the values whose posterior density is at most that of `value`.

        It is to MAP what the strength is to the LRSE, and it changes with the scale of ψ.
        """
        return exp(self.log_hpd_tail(value))

    def assess(
        self,
        value: ArrayInput | None = None,
        between: ArrayInput | None = None,
        among: ArrayInput | None = None,
    ) -> Assessment:
        """The evidence about one hypothesis, given in one of three ways.

        Args:
            value: ψ equals this.
            between: ψ lies in this closed interval, or in one of a list of intervals.
            among: A discrete ψ is one of these values.
        """
        if sum(given is not None for given in (value, between, among)) != 1:
            raise InputError("assess takes one of: a value, between=(lower, upper), among=values.")
        if value is not None:
            assessment = _assess_point(self, value)
        elif among is not None:
            assessment = _assess_set(
                self, get_namespace().stack([as_array(among, "among")] * 2, -1)
            )
        else:
            assessment = _assess_set(self, as_array(between, "between"))
        label = "" if is_tracing() else text.format_hypothesis(self.name, value, between, among)
        return dataclasses.replace(assessment, hypothesis=label)

    @query
    def support_region(self, k: Array) -> Region:
        """The values whose ratio is above k."""
        k = as_scalar(k, "k")
        is_valid = check_input((k > 0) & (k < np.inf), f"k must be positive and finite, not {k}.")
        return self._region_above(get_namespace().log(k)).mask_invalid(is_valid)

    def plausible_region(self) -> Region:
        """The values that the data are evidence for: those whose ratio is above 1."""
        return self.support_region(1.0)

    @query
    def credible_region(self, gamma: ArrayLike = 0.95) -> Region:
        """The values with the greatest ratios that together have posterior probability γ."""
        gamma, is_valid = as_content(gamma)
        return self._region_of_content(gamma, by_ratio=True).mask_invalid(is_valid)

    @query
    def hpd_region(self, gamma: Array = 0.95) -> Region:
        """The values with the greatest posterior density that together have probability γ."""
        gamma, is_valid = as_content(gamma)
        return self._region_of_content(gamma, by_ratio=False).mask_invalid(is_valid)

    @query
    def cells(
        self,
        width: ArrayInput | None = None,
        span: ArrayInput | None = None,
        *,
        capacity: int | None = None,
    ) -> Cells:
        """Prior and posterior masses of cells of one width, and of the two tails beyond them.

        Args:
            width: λ. Edges are its multiples, counted from a bound of the support or else from 0.
                Without it, a discrete ψ has one cell for each value.
            span: (lower, upper), the range to cover with cells. By default it holds the posterior
                and the LRSE, and as much of the prior as the capacity allows.
            capacity: The most cells to make. Under a transform, the number after padding.
        """
        return self._cells([width], span, capacity)[0]

    def plot(self, ax: Any = None, *, hypothesis: Array = None, gamma: float = 0.95) -> Any:
        """Draws the prior, the posterior, the ratio and two regions. Returns the matplotlib axes.

        Args:
            hypothesis: A value to mark, or the ends of an interval.
            gamma: The content of the credible region.
        """
        if self._get_unavailable_reason() is not None:
            raise InputError(f"A belief that is {self._get_unavailable_reason()} cannot be drawn.")
        regions = self.plausible_region(), self.credible_region(gamma)
        plausible, credible = (np.asarray(region.intervals) for region in regions)
        with use_precision(self.double):
            marked_values = (
                None if hypothesis is None else np.ravel(as_array(hypothesis, "hypothesis"))
            )
            annotations = plots.Annotations(plausible, credible, gamma, marked_values)
            return plots.plot_belief(self._build_plot_data(), annotations, self.name, ax)

    def __repr__(self) -> str:
        if self._get_unavailable_reason() is not None:
            return f"Belief about {self.name} ({self._get_unavailable_reason()})"
        lines = (f"  {label:14}{line}" for label, line in self._lines().items())
        return "\n".join([f"Relative belief about {self.name}", *lines])

    def _repr_html_(self) -> str | None:
        title = f"Relative belief about {self.name}"
        return (
            None
            if self._get_unavailable_reason()
            else tables.format_html(title, list(self._lines().items()))
        )

    def _get_unavailable_reason(self) -> str | None:
        """Return why the belief cannot be displayed, or None if it can."""
        if is_tracing() or self.error.ndim:
            return f"traced or batched: shape {self.error.shape}"
        return None if self.reliable else f"not reliable. {Status(int(self.status)).message}"

    def _lines(self) -> dict[str, str]:
        return self._format_lines_at(self.peak)

    def _format_lines_at(self, peak: Peak) -> dict[str, str]:
        regions = {"plausible": self.plausible_region(), "95% credible": self.credible_region()}
        return text.format_belief_lines(peak, self.map, regions, self.method, float(self.error))

    def _log_ratio(self, values: Array) -> Array:
        raise NotImplementedError

    def _log_strength(self, levels: Array) -> Array:
        raise NotImplementedError

    def _log_hpd_tail(self, values: Array) -> Array:
        raise NotImplementedError

    def _log_point_masses(self, values: Array) -> Array:
        """Return log masses [value, point or complement, prior or posterior]."""
        raise NotImplementedError

    def _log_set_masses(self, intervals: Array) -> Array:
        """Return log masses [set or complement, density] of sorted, disjoint intervals."""
        raise NotImplementedError

    def _mode(self, of_ratio: bool) -> Array:
        raise NotImplementedError

    def _peak(self) -> Peak:
        raise NotImplementedError

    def _region_above(self, level: Array) -> Region:
        raise NotImplementedError

    def _region_of_content(self, gamma: Array, by_ratio: bool) -> Region:
        raise NotImplementedError

    def _cells(
        self, widths: list[Array], span: ArrayInput | None, capacity: int | None
    ) -> list[Cells]:
        raise NotImplementedError

    def _build_plot_data(self) -> plots.PlotData:
        raise NotImplementedError


_query_lrse = query(lambda belief: belief._mode(of_ratio=True))
_query_map = query(lambda belief: belief._mode(of_ratio=False))
_query_peak = query(lambda belief: belief._peak())


def _at_each(function: Callable[[Array], Array], value: ArrayInput) -> Array:
    """Apply a function of a vector to `value` of any shape. NaN is an input error."""
    xp = get_namespace()
    values = xp.asarray(as_array(value, "The value"), float)
    check_input(~xp.isnan(values), "The value is NaN.")
    if not values.size:
        return values
    results = function(values.ravel())
    results = results.reshape(values.shape + results.shape[1:])
    return xp.where(xp.isnan(values), np.nan, results.T).T[()] if is_tracing() else results[()]


@query
def _assess_point(belief: Belief, value: Array) -> Assessment:
    xp = get_namespace()
    value = as_array(value, "The value")
    log_ratio = _at_each(belief._log_ratio, value)
    strength = xp.exp(belief._log_strength(log_ratio.ravel())).reshape(value.shape)[()]
    log_masses = belief._log_point_masses(value.ravel()).reshape(*value.shape, 2, 2)
    complement_log_ratio = log_masses[..., 1, 1] - log_masses[..., 1, 0]
    log_odds = log_masses[..., 0, 1] - log_masses[..., 1, 1]
    log_prior, log_posterior = xp.moveaxis(xp.minimum(log_masses[..., 0, :], 0), -1, 0)
    return Assessment(
        log_ratio,
        strength,
        log_ratio - complement_log_ratio,
        log_odds,
        log_prior,
        log_posterior,
        belief.error,
    )


@query
def _assess_set(belief: Belief, intervals: Array) -> Assessment:
    xp = get_namespace()
    if intervals.ndim > 2 or intervals.shape[-1:] != (2,):
        raise InputError("between must be (lower, upper), or a list of such pairs.")
    lower, upper = xp.asarray(intervals, float).reshape(-1, 2).T
    is_valid = check_input(lower <= upper, "Each interval must be (lower, upper), in that order.")
    order = xp.argsort(lower)
    upper = xp.maximum.accumulate(upper[order])
    lower = xp.maximum(lower[order], xp.concatenate([np.full(1, -np.inf), upper[:-1]]))
    log_masses = belief._log_set_masses(xp.stack([lower, upper], 1))
    is_valid &= check_input(
        log_masses[0, 0] > -np.inf, "The hypothesis has prior probability zero."
    )
    log_ratio, complement_log_ratio = log_masses[:, 1] - log_masses[:, 0]
    # The strength is that of the indicator of the hypothesis, a binary quantity.
    strength = xp.exp(
        xp.where(log_ratio < complement_log_ratio, log_masses[0, 1], logsumexp(log_masses[:, 1]))
    )[()]
    log_odds = log_masses[0, 1] - log_masses[1, 1]
    log_prior, log_posterior = xp.minimum(log_masses[0], 0)
    result = Assessment(
        log_ratio,
        strength,
        log_ratio - complement_log_ratio,
        log_odds,
        log_prior,
        log_posterior,
        belief.error,
    )
    return mask_invalid(is_valid, result)


def as_content(gamma: ArrayLike) -> tuple[Array, Array]:
    gamma = as_scalar(gamma, "gamma")
    message = f"gamma is a probability and must lie strictly between 0 and 1, not {gamma}."
    return gamma, check_input((gamma > 0) & (gamma < 1), message)
