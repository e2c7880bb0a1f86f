"""Inference for a vector ψ, by integration over the level sets of all its components."""

import dataclasses
import functools

import numpy as np

from rbjax.belief.vector import VectorBelief, WeightedDraws
from rbjax.density.level_sets import evaluate_log_density
from rbjax.differentiation.sums import attach_sum_derivatives, get_differentiable_densities
from rbjax.differentiation.vector import compute_density_surrogate
from rbjax.inference.maximization import (
    Optimum,
    check_vector,
    find_maximum_by_differences,
    find_vector_lrse,
)
from rbjax.inference.preparation import PreparedProblem, prepare_problem
from rbjax.marginals.density_state import DensityState
from rbjax.marginals.scalar_slices import find_modes_per_configuration
from rbjax.marginals.slice_quadrature import SliceQuadrature
from rbjax.marginals.vector_slices import VectorSlices, build_vector_slices
from rbjax.model.problem import Problem
from rbjax.model.support import Range
from rbjax.numerics.autodiff import (
    attach_surrogate_derivative,
    invalidate_derivative,
    stop_gradients,
)
from rbjax.numerics.backend import (
    Array,
    get_namespace,
    is_double,
    is_tracing,
    pytree_dataclass,
    static_field,
)
from rbjax.numerics.batching import map_in_chunks, take_rows
from rbjax.numerics.importance_sampling import (
    Proposal,
    adapt_proposal,
    clip_pilot_count,
    draw_from_proposal,
)
from rbjax.numerics.logspace import LOG_ZERO, logsumexp, restore_log_zero
from rbjax.numerics.quadrature import integrate_adaptive
from rbjax.numerics.rules import REPLICATE_COUNT, Estimate
from rbjax.status import Status, check_condition, merge_statuses
from rbjax.tabulation.integrals import integrate_densities
from rbjax.tabulation.options import COST_BUDGET, SolverOptions, check_error

_DRAW_COUNTS = tuple(2**power for power in range(10, 21))
_FIRST_DRAW_COUNTS = _DRAW_COUNTS[1:7]  # to try first, and the only ones under a transform
_PROBABILITY_ERROR_FACTOR = 3.0  # standard errors
_CHUNK_ELEMENTS = 1 << 21  # Hessian elements per chunk of slices; bounds memory
_COMPONENT_TOLERANCE = 1e-5  # relative; allows for a dependent component given in float32
_LINE_INTERVALS = 12  # of the adaptive rule for an independent coordinate of the prior
_START_COUNT = 4  # for each posterior mode, as in `lrse`
_MASS_TOLERANCE = 0.02  # on the log of the sampled posterior mass, beyond max error; empirical


@pytree_dataclass
class VectorEvaluator:
    """Evaluates and samples the marginal densities of a vector ψ.

    y denotes the functionally independent components of ψ, and z their unconstrained transform.
    """

    problem: Problem
    posterior: DensityState
    level_sets: VectorSlices
    totals: Array
    options: SolverOptions = static_field()
    name: str = static_field()

    @property
    def support(self) -> Range:
        return self.level_sets.quantity.range

    def extract_components(self, values: Array) -> tuple[Array, Array]:
        """Return the independent components of `values`, and whether each row is in the support."""
        xp, y = get_namespace(), values[:, self.level_sets.quantity.components]
        is_in_support = ((y > self.support.lower) & (y < self.support.upper)).all(1)
        y = xp.where(is_in_support[:, None], y, self.support.constrain(self.level_sets.centre))
        if y.shape == values.shape:
            return y, is_in_support
        z = self.support.unconstrain(stop_gradients(y))
        completed = self.level_sets.complete_components(z)
        # The posterior's scale keeps the tolerance above rounding where all components are 0.
        scales = self.level_sets.quantity.width * xp.exp(self.support.log_slope(z))
        tolerance = _COMPONENT_TOLERANCE * xp.hstack([abs(values), scales]).max(1, keepdims=True)
        return y, is_in_support & (abs(completed - values) <= tolerance).all(1)

    def _estimate(self, z: Array, density_index: int, level: int) -> Estimate:
        slices = self.level_sets.slices[density_index]
        rule = self.options.rule_sequences[density_index][level]
        chunk_size = max(
            _CHUNK_ELEMENTS // (len(slices.predictors.x) * slices.predictors.x.shape[1] ** 2), 1
        )
        estimate = map_in_chunks(
            lambda z: slices.integrate(z, rule, self.options.target_error), z, chunk_size
        )
        value = (
            estimate.value
            - stop_gradients(self.totals)[density_index]
            - self.support.log_slope(z).sum(1)
        )
        return estimate._replace(value=get_namespace().where(value > LOG_ZERO, value, LOG_ZERO))

    def log_densities(self, z: Array, enforce_tolerance: bool) -> tuple[Array, Array]:
        xp, options = get_namespace(), self.options
        if not enforce_tolerance:
            # The slices share one budget, and their errors partly cancel in a sum.
            options = dataclasses.replace(
                options, target_error=4 * options.target_error
            ).select_rules(self.level_sets.slices, 20 * len(z))
        values, errors = options.integrate_to_tolerance(
            functools.partial(self._estimate, stop_gradients(z)), [0, 0]
        )
        if enforce_tolerance:
            is_valid = errors <= options.max_error
            check_condition(
                is_valid.all(),
                Status.TOLERANCE,
                f"The ratio of {self.name} cannot be computed to the tolerance.",
            )
            values = xp.where(is_valid[:, None], values, np.nan)
            if (live := self.problem.live) is not None:
                values = attach_surrogate_derivative(
                    compute_density_surrogate, values, self.level_sets, live, self.totals, z
                )
        return values, errors

    @property
    def _degrees_of_freedom(self) -> int:
        return 3 + len(self.level_sets.centre) // 2

    def _fit_proposal(self) -> Proposal:
        """Fit the proposal to the posterior by two rounds of adaptive importance sampling."""
        xp, size = get_namespace(), len(self.level_sets.centre)

        def evaluate_log_posterior(z: Array) -> Array:
            log_density = restore_log_zero(self._estimate(z[0], 1, 0).value)
            return log_density + self.support.log_slope(z).sum(-1)

        z = self.level_sets.compute_y(self.posterior.mode_search.draw(64 + 8 * size, 0))
        z = xp.where(xp.isfinite(z), z, self.level_sets.centre)
        proposal = Proposal(z.mean(0)[None], xp.linalg.cholesky(xp.atleast_2d(xp.cov(z.T)))[None])
        count = clip_pilot_count(1 << (4 * size**2).bit_length())
        return adapt_proposal(
            evaluate_log_posterior, proposal, count, [0, 0], self._degrees_of_freedom
        )

    _cached_proposal = functools.cached_property(_fit_proposal)

    @property
    def draw_counts(self) -> tuple[int, ...]:
        cost_per_draw = sum(
            s.cost * (30 * bool(s.dimension) + s.rules[0].size) for s in self.level_sets.slices
        )
        if is_tracing():
            sufficient_counts = (
                n for n in _FIRST_DRAW_COUNTS if self.predict_error(n) <= self.options.max_error
            )
            return (next(sufficient_counts, _FIRST_DRAW_COUNTS[-1]),)
        first_index = sum(n * cost_per_draw <= COST_BUDGET / 50 for n in _FIRST_DRAW_COUNTS)
        counts = _DRAW_COUNTS[first_index::2]
        return counts[:2] + tuple(n for n in counts[2:] if n * cost_per_draw <= COST_BUDGET)

    def predict_error(self, draw_count: int) -> float:
        """Return a conservative prediction of three standard errors of a probability.

        For an indicator in d dimensions, Sobol points gain n^(-1/2d) over independent draws.
        """
        block_size, dimension = draw_count / (2 * REPLICATE_COUNT), len(self.level_sets.centre) + 1
        return _PROBABILITY_ERROR_FACTOR * draw_count**-0.5 * block_size ** (-0.5 / dimension)

    def draw_samples(self, depth: Array, count: int) -> WeightedDraws:
        xp = get_namespace()
        proposal = self._fit_proposal() if is_tracing() else self._cached_proposal
        root = proposal.root * max(1.0, (depth / len(self.level_sets.centre)) ** 0.5)
        (z,), (log_weights,) = draw_from_proposal(
            Proposal(proposal.mean, root), count, 0, self._degrees_of_freedom
        )
        log_densities = self.log_densities(z, enforce_tolerance=False)[0]
        log_densities = xp.where(log_densities[:, :1] > LOG_ZERO, log_densities, LOG_ZERO)
        log_densities = restore_log_zero(log_densities)
        log_masses = log_densities + (log_weights + self.support.log_slope(z).sum(1))[:, None]
        draws = WeightedDraws(self.support.constrain(z), log_densities, log_masses, REPLICATE_COUNT)
        if depth:
            return draws
        log_total = logsumexp(draws.masses[:, 1])
        status = check_condition(
            abs(log_total) < self.options.max_error + _MASS_TOLERANCE,
            Status.TOLERANCE,
            f"The posterior of {self.name} is not covered by the importance sampling proposal. "
            "Infer its components one at a time.",
        )
        draws = dataclasses.replace(
            draws, masses=xp.where(status == Status.OK, draws.masses - log_total, np.nan)
        )
        return invalidate_derivative(draws, self.problem.live)

    def find_optimum(self, of_ratio: bool) -> Optimum:
        """Maximise the ratio if `of_ratio`, and otherwise the posterior density."""
        if of_ratio and not self.options.method.blocks:
            return find_vector_lrse(
                self.problem, self.posterior, self.level_sets, _START_COUNT, self.name
            )
        # Differences amplify noise, so a random rule is one level above the cheapest.
        levels = [int(rules[0].random and len(rules) > 1) for rules in self.options.rule_sequences]

        def evaluate_objective(z: Array) -> Array:
            log_prior = self._estimate(z, 0, levels[0]).value if of_ratio else 0.0
            return self._estimate(z, 1, levels[1]).value - log_prior

        return find_maximum_by_differences(
            self.problem, self.posterior, self.level_sets, evaluate_objective, of_ratio, self.name
        )


def infer_vector(problem: Problem, options: SolverOptions, name: str) -> VectorBelief:
    check_vector(problem)
    prepared = prepare_problem(problem, options)
    problem, options, states, status = prepared
    vector_slices = build_vector_slices(problem, states, options.capacities, name)
    log_totals, error = compute_log_totals(prepared)
    if problem.live is not None:
        log_totals = _attach_total_derivatives(prepared, log_totals)
    options = options.select_rules(vector_slices.slices, 20)
    problem = dataclasses.replace(problem, surveys=None)
    evaluator = VectorEvaluator(problem, states[1], vector_slices, log_totals, options, name)
    # The error is that of the totals, and of slices through the bulk of the posterior.
    error += evaluator.log_densities(
        vector_slices.compute_y(states[1].mode_search.draw(4, 0)), enforce_tolerance=True
    )[1].max()
    # Strengths and contents are refined to the reported error, so it must be attainable.
    attainable_error = np.clip(
        evaluator.predict_error(evaluator.draw_counts[-1]),
        0.9 * options.target_error,
        options.max_error,
    )
    error = get_namespace().maximum(error, attainable_error)
    error, status = check_error(error, merge_statuses(status, vector_slices.status), options, name)
    method = dataclasses.replace(
        options.method, modes=max(len(s.mode_search.modes.x) for s in states)
    )
    shape = problem.structure.psi_shape
    return VectorBelief(error, status, method, name, is_double(), evaluator, shape)


def compute_log_totals(prepared: PreparedProblem) -> tuple[Array, Array]:
    """Return the log integrals of the prior and posterior, and the error of their difference."""
    problem, options, (prior, posterior), _ = prepared
    # Coordinates with independent priors use 1-D adaptive quadrature, which handles any tail.
    component = problem.structure.component
    is_independent = (np.bincount(component)[component] == 1) & prior.density.mask(len(component))
    is_independent &= not options.method.blocks
    quadratures = [
        _build_full_quadrature(prepared, prior, is_independent),
        _build_full_quadrature(prepared, posterior, is_independent & False),
    ]
    options = options.select_rules(quadratures, 4)
    (values,), (error,) = integrate_densities(quadratures, np.zeros(1), options)
    if not is_independent.any():
        return values, error
    xp, best, count = get_namespace(), prior.mode_search.best, int(is_independent.sum())
    steps = xp.asarray(np.eye(len(is_independent))[is_independent]) * best.scale

    def integrand(batch_indices: Array, nodes: Array) -> Array:
        x = best.x + nodes * steps[batch_indices][:, None]
        return evaluate_log_density(prior.density, x) - best.value

    lines = integrate_adaptive(
        integrand, xp.arange(count), _LINE_INTERVALS, options.target_error / count
    )
    log_factor = (lines.value + xp.log(steps.sum(1))).sum()
    return values + log_factor * np.array([1.0, 0.0]), error + lines.deterministic_error.sum()


def _attach_total_derivatives(prepared: PreparedProblem, log_totals: Array) -> Array:
    problem, _, states, _ = prepared
    parts, none_fixed = [], np.zeros(problem.structure.size, bool)
    densities = get_differentiable_densities(problem, states)
    for state, live, log_total in zip(states, densities, log_totals, strict=True):
        quadrature = _build_full_quadrature(prepared, state, none_fixed)
        groups = np.zeros(len(quadrature.predictors.x), int)
        parts.append(attach_sum_derivatives(log_total[None], quadrature, *live, groups))
    return get_namespace().concatenate(parts)


def _build_full_quadrature(
    prepared: PreparedProblem, state: DensityState, fixed: np.ndarray
) -> SliceQuadrature:
    """Return a quadrature over all coordinates, with those in `fixed` held at the best mode."""
    problem, options, *_ = prepared
    predictors = find_modes_per_configuration(problem, state, options.capacities).predictors
    mode_count = len(state.mode_search.modes.x)
    free = tuple(i for i in state.density.continuous if not fixed[i])
    if not free:
        predictors = take_rows(predictors, np.arange(0, len(predictors.x), mode_count))
        mode_count = 1
    x = get_namespace().where(fixed, state.mode_search.best.x, predictors.x)
    density = dataclasses.replace(state.density, continuous=free)
    return SliceQuadrature(density, state.identity_map, predictors._replace(x=x), mode_count)
