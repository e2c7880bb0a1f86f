"""The belief about a continuous vector ψ."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from rbjax.belief.belief import Belief, as_content, query
from rbjax.belief.cells import Cells
from rbjax.belief.region import mask_invalid
from rbjax.belief.results import Assessment, Peak
from rbjax.belief.tensor_cells import build_tensor_cells
from rbjax.errors import AccuracyError, InputError
from rbjax.model.inputs import as_array, as_scalar, check_input
from rbjax.model.support import Range
from rbjax.numerics.backend import Array, get_namespace, is_tracing, pytree_dataclass, static_field
from rbjax.numerics.logspace import logsumexp, restore_log_zero
from rbjax.report import plots, text

_DEEP_TAIL_LOG_MASS = -10  # a smaller probability is recomputed with a wider proposal; empirical
_STANDARD_ERRORS = 3  # in a reported Monte Carlo error


@pytree_dataclass
class WeightedDraws:
    """Weighted draws of the free components."""

    y: Array
    densities: Array  # [draw, prior or posterior], in logs
    masses: Array  # [draw, prior or posterior], in logs
    replicate_count: int = static_field()  # of equal, consecutive and independent blocks

    def estimate_error(self, is_member: Array) -> Array:
        """Return the error [..., prior or posterior] of the mass of each set [..., draw]."""
        count, weights = self.replicate_count, get_namespace().exp(self.masses)
        weights = weights.reshape(count, -1, 2)
        is_member = is_member.reshape(*is_member.shape[:-1], count, 1, -1)
        sums = ((1.0 * is_member) @ weights)[..., 0, :]
        # Each mass is divided by the posterior's total, whose error it therefore shares.
        residuals = sums - sums.sum(-2, keepdims=True) * weights[..., 1:].sum(1)
        return _STANDARD_ERRORS * ((residuals**2).sum(-2) * count / (count - 1)) ** 0.5


class VectorDensityEvaluator(Protocol):
    """Evaluates the densities of y, the functionally independent components of ψ."""

    @property
    def support(self) -> Range: ...

    def extract_components(self, values: Array) -> tuple[Array, Array]:
        """Return the y of each row of ψ, and whether the other components match it."""

    def log_densities(self, z: Array, enforce_tolerance: bool) -> tuple[Array, Array]:
        """Return the log densities [row, prior or posterior] of y, and each row's error.

        `z` is y unconstrained. With `enforce_tolerance`, a row that exceeds the maximum error
        raises `AccuracyError`, or is NaN under a transform.
        """

    @property
    def draw_counts(self) -> tuple[int, ...]:
        """The increasing numbers of draws that the budget allows."""

    def draw_samples(self, depth: Array, count: int) -> WeightedDraws:
        """Return draws that extend to about `depth` below the maximum of the log posterior."""

    def find_optimum(self, of_ratio: bool) -> Any:
        """Return the `Optimum` of the ratio or of the posterior."""


@pytree_dataclass
class VectorRegion:
    """The values of a vector ψ whose log ratio, or log posterior density, is above a level."""

    belief: "VectorBelief"
    level: Array
    posterior_content: Array
    prior_content: Array
    by_ratio: bool = static_field()

    def contains(self, value: Array) -> Array:
        scores = _query_scores(self.belief, value, of_ratio=self.by_ratio)
        return (self.level < scores.T).T

    def __contains__(self, value: Array) -> bool:
        return bool(self.contains(value))

    def __repr__(self) -> str:
        if is_tracing() or np.ndim(self.level):
            return "VectorRegion (traced or batched)"
        return self.described(float(self.belief.error))

    def described(self, error: float) -> str:
        score_name = "ratio" if self.by_ratio else "density"
        contents = text.format_contents(self.posterior_content, self.prior_content, error)
        return f"{score_name} above {text.format_ratio(float(self.level), error)}  {contents}"


@pytree_dataclass
class VectorBelief(Belief):
    """A value has the shape of ψ, and an array of values has further axes in front."""

    source: VectorDensityEvaluator
    shape: tuple[int, ...] = static_field()

    @query
    def log_ratio(self, value: Array) -> Array:
        return self._compute_scores(value, of_ratio=True, require_support=True)

    @query
    def log_strength(self, value: Array) -> Array:
        levels = self._compute_scores(value, of_ratio=True, require_support=True)
        return get_namespace().minimum(self._log_mass_below(levels, of_ratio=True), levels)

    @query
    def log_hpd_tail(self, value: Array) -> Array:
        return self._log_mass_below(
            self._compute_scores(value, of_ratio=False, require_support=True), of_ratio=False
        )

    def assess(self, value: Array = None, between: Array = None, among: Array = None) -> Assessment:
        if value is None or between is not None or among is not None:
            raise InputError(
                "A vector is assessed at one value. For a set, infer a psi that is true on it."
            )
        log_ratio = self.log_ratio(value)
        label = "" if is_tracing() else text.format_hypothesis(self.name, value, None, None)
        odds = log_ratio - np.inf
        strength = self.strength(value)
        return Assessment(log_ratio, strength, log_ratio, odds, odds, odds, self.error, label)

    def support_region(self, k: Array) -> Any:
        return VectorRegion(self, *_query_region_above(self, k), True)  # type: ignore[call-arg]

    def credible_region(self, gamma: Array = 0.95) -> Any:
        return VectorRegion(self, *_query_region_of_content(self, gamma, of_ratio=True), True)  # type: ignore[call-arg]

    def hpd_region(self, gamma: Array = 0.95) -> Any:
        return VectorRegion(self, *_query_region_of_content(self, gamma, of_ratio=False), False)  # type: ignore[call-arg]

    def plot(self, ax: Any = None, *, hypothesis: Array = None, gamma: float = 0.95) -> Any:
        """Draws the log ratio of two components, with the edges of two regions."""
        if self.shape != (2,):
            raise InputError("Only a vector of two components can be drawn.")
        if hypothesis is not None and np.shape(hypothesis) != (2,):
            raise InputError(f"The hypothesis must be one value of {self.name}.")
        cells, level = _build_plot_data(self), self.credible_region(gamma).level
        levels = {"plausible": 0.0, f"{100 * gamma:g}% credible": level}
        masses = cells.log_prior, cells.log_posterior
        return plots.plot_vector_belief(
            cells.edges, *masses, self.lrse, self.name, levels, hypothesis, ax
        )

    @functools.cached_property
    def _draws(self) -> WeightedDraws:
        return self.source.draw_samples(0.0, self.source.draw_counts[0])

    @functools.cached_property
    def _get_more_draws(self) -> Callable[[int], WeightedDraws]:
        return functools.cache(functools.partial(self.source.draw_samples, 0.0))

    def _refine(self, estimate: Callable[[WeightedDraws], tuple[Any, Array]]) -> Any:
        """Return the result of `estimate` on the fewest draws whose error is at most `error`."""
        result, error = estimate(self._draws)
        if is_tracing():
            return mask_invalid(~(error > self.error), result)
        counts = iter(self.source.draw_counts[1:])
        while error > self.error:
            if (count := next(counts, None)) is None:
                raise AccuracyError(
                    f"A probability under the belief about {self.name} has a Monte Carlo error of "
                    f"{error:.2g}, above belief.error = {self.error:.2g}. Increase `tolerance`."
                )
            result, error = estimate(self._get_more_draws(count))
        return result

    @functools.cached_property
    def _optimum(self) -> Any:
        return self.source.find_optimum(of_ratio=True)

    def _compute_scores(self, value: Array, of_ratio: bool, require_support: bool) -> Array:
        """Return the log ratio or the log posterior density.

        A value outside the support is an input error if `require_support`, and gives -inf
        otherwise.
        """
        xp = get_namespace()
        values = xp.asarray(as_array(value, "The value"), float)
        batch_shape = values.shape[: max(values.ndim - len(self.shape), 0)]
        if values.shape != batch_shape + self.shape:
            raise InputError(f"A value of {self.name} has shape {self.shape}, not {values.shape}.")
        check_input(~xp.isnan(values), "The value is NaN.")
        y, is_consistent = self.source.extract_components(
            values.reshape(int(np.prod(batch_shape)), -1)
        )
        prior, posterior = restore_log_zero(
            self.source.log_densities(self.source.support.unconstrain(y), True)[0]
        ).T
        is_in_support = is_consistent & (prior != -np.inf)
        if require_support:
            check_input(is_in_support, f"The value is not inside the support of {self.name}.")
        scores = posterior - prior * of_ratio
        return xp.where(is_in_support, scores, np.nan if require_support else -np.inf).reshape(
            batch_shape
        )[()]

    def _log_mass_below(self, levels: Array, of_ratio: bool) -> Array:
        xp, draws = get_namespace(), self._draws

        def estimate(draws: WeightedDraws) -> tuple[Array, Array]:
            is_below = _get_draw_scores(draws, of_ratio) <= levels[..., None]
            log_masses = logsumexp(xp.where(is_below, draws.masses[:, 1], -np.inf))
            return log_masses, draws.estimate_error(is_below)[..., 1].max()

        log_tails = self._refine(estimate)
        depth = logsumexp(draws.masses[:, 1] + _get_draw_scores(draws, of_ratio)) - levels
        if not is_tracing() and ((log_tails < _DEEP_TAIL_LOG_MASS) & (depth < np.inf)).any():
            wider_draws = self.source.draw_samples(
                depth.max(where=depth < np.inf, initial=0), len(draws.y)
            )
            log_tails = np.where(
                log_tails < _DEEP_TAIL_LOG_MASS, estimate(wider_draws)[0], log_tails
            )
        return xp.where(levels == levels, xp.minimum(log_tails, 0), np.nan)[()]

    def _compute_contents(
        self, get_level: Callable[[WeightedDraws], Array], of_ratio: bool
    ) -> tuple[Array, ...]:
        """Return a level, and the posterior and prior probability of the values above it."""
        xp = get_namespace()

        def estimate(draws: WeightedDraws) -> tuple[tuple[Array, ...], Array]:
            level = get_level(draws)
            is_inside = _get_draw_scores(draws, of_ratio) > level
            prior, posterior = xp.minimum((1.0 * is_inside) @ xp.exp(draws.masses), 1.0)
            return (level, posterior, prior), draws.estimate_error(is_inside).max()

        return self._refine(estimate)

    def _mode(self, of_ratio: bool) -> Array:
        return (self._optimum if of_ratio else self.source.find_optimum(of_ratio=False)).value

    def _peak(self) -> Peak:
        xp, optimum = get_namespace(), self._optimum
        # At an end of the support the ratio is a limit, which the draws approach.
        attained = self._compute_scores(
            xp.nan_to_num(optimum.value), of_ratio=True, require_support=False
        )
        maximum = xp.maximum(attained, _get_draw_scores(self._draws, True).max())
        ties: Any = VectorRegion(
            self, *self._compute_contents(lambda _: maximum - self.error, True), True
        )  # type: ignore[call-arg]
        return Peak(
            optimum.value, maximum, optimum.tied, optimum.on_boundary, optimum.at_infinity, ties
        )

    def _cells(self, widths: list[Array], span: Array, capacity: int | None) -> list[Cells]:
        if is_tracing():
            raise InputError("The cells of a vector are made only in an eager call.")
        if len(self.shape) != 1 or self._draws.y.shape[1:] != self.shape or self.shape[0] > 3:
            raise InputError(
                "Cells need a vector of two or three components, of which none follows from "
                "the others."
            )
        lrse = self._optimum.value if span is None else None
        return build_tensor_cells(
            self.source, self._draws, lrse, widths, span, capacity, self.error
        )


def _get_draw_scores(draws: WeightedDraws, of_ratio: bool) -> Array:
    prior, posterior = draws.densities.T
    return get_namespace().where(posterior > -np.inf, posterior - prior * of_ratio, -np.inf)


@query
def _query_scores(belief: VectorBelief, value: Array, *, of_ratio: bool = True) -> Array:
    return belief._compute_scores(value, of_ratio, require_support=False)


@query
def _query_region_above(belief: VectorBelief, k: Array) -> tuple[Array, ...]:
    k = as_scalar(k, "k")
    is_valid = check_input((k > 0) & (k < np.inf), f"k must be positive and finite, not {k}.")
    return mask_invalid(is_valid, belief._compute_contents(lambda _: get_namespace().log(k), True))


@query
def _query_region_of_content(
    belief: VectorBelief, gamma: Array, *, of_ratio: bool = True
) -> tuple[Array, ...]:
    xp, (gamma, is_valid) = get_namespace(), as_content(gamma)

    def get_level(draws: WeightedDraws) -> Array:
        scores = _get_draw_scores(draws, of_ratio)
        order = xp.argsort(-scores)
        index = (xp.exp(draws.masses[order, 1]).cumsum() < gamma).sum() + 1
        return scores[order][xp.minimum(index, len(order) - 1)]

    return mask_invalid(is_valid, belief._compute_contents(get_level, of_ratio))


@query
def _build_plot_data(belief: VectorBelief) -> Cells:
    draws = belief._draws
    weights = np.exp(draws.masses[:, 1])
    span = np.quantile(draws.y, [1e-4, 1 - 1e-4], 0, weights=weights, method="inverted_cdf")
    return belief._cells([np.ptp(span, 0) / 80], span.T, None)[0]
