"""The belief about a step function g(h) of a continuous scalar h, such as round(h) or h > 0.

Each value's probability is a sum of interval masses under the belief about h, which holds far
into both tails and for any number of nuisance parameters.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from rbjax.belief.continuous import ContinuousBelief
from rbjax.belief.discrete import DiscreteBelief, sort_support
from rbjax.compiler.analysis.discontinuities import split_step_function
from rbjax.compiler.function import Function
from rbjax.density.level_sets import evaluate_with_gradient
from rbjax.errors import AccuracyError
from rbjax.inference.discrete import build_discrete_belief
from rbjax.inference.discrete_tails import LOG_RATIO_CUTOFF
from rbjax.inference.selection import infer_scalar
from rbjax.model.problem import Problem
from rbjax.model.structure import Kind
from rbjax.model.support import Range
from rbjax.numerics.backend import Array, get_epsilon, get_namespace, is_tracing, pytree_dataclass
from rbjax.numerics.logspace import segment_logsumexp
from rbjax.status import Status, check_condition, merge_statuses
from rbjax.tabulation.options import SolverOptions, check_error

# With at most this many steps, all are listed. Otherwise a window of them is, up to the maximum.
_MAX_STEPS_IN_FULL = 256
_MAX_STEPS = 1 << 14
# The window holds all but this probability, and the values whose log ratio is above the cutoff.
_TAIL_MASS = 1e-9
_FAR_GRID_SIZE = 256  # values of h beyond its table, at which g is evaluated


class StepCountError(AccuracyError):
    """A step function takes more values than can be listed."""


@pytree_dataclass
class _UnlistedValues:
    """Masses of the values of g outside the window."""

    inner: ContinuousBelief
    outer: Function
    grid: Array  # values of h, out to where it overflows

    def log_masses(self, values: Array) -> Array:
        if is_tracing():
            return np.full((len(values), 2), np.nan)
        distinct, indices = np.unique(values, return_inverse=True)
        edges = (distinct[:, None] + 1e-9 * np.outer(abs(distinct), [-1, 1])).ravel()
        edges[1::2] = np.nextafter(edges[1::2], np.inf)

        def get_bin(h: Array) -> Array:
            return np.searchsorted(edges, _evaluate(self.outer, h), side="right")

        cuts, bins = _find_steps(get_bin, self.grid, _MAX_STEPS)
        masses = _sum_by_label(self.inner._log_masses(cuts)[0], bins, len(edges) + 1)
        return masses[1::2][indices]


def infer_hypothesis(problem: Problem, options: SolverOptions, name: str) -> DiscreteBelief:
    """Return the belief about the indicator of ψ > 0, where ψ is a hypothesis's margin."""
    xp, margin = get_namespace(), infer_scalar(problem, options, name)
    log_masses, error = margin._log_masses(np.zeros(1))
    status, singular = margin.status, margin.table.singular
    if singular is not None:
        # The margin does not record whether an inequality is strict, which matters at an atom.
        is_tied = ((singular.values == 0) & (singular.log_masses[:, 0] != -np.inf)).any()
        message = f"The two sides of {name} are equal with positive probability."
        status = merge_statuses(
            status, check_condition(~is_tied, Status.UNSUPPORTED_QUANTITY, message)
        )
    error, status = check_error(error, status, options, name)
    values, log_masses = sort_support(xp.asarray([0.0, 1.0]), masses=log_masses)
    return build_discrete_belief(problem, values, log_masses, error, status, margin.method, name)


def infer_step_function(
    problem: Problem, options: SolverOptions, name: str
) -> DiscreteBelief | None:
    """Return the belief about ψ in an eager call, or None if it is not of the form g(h)."""
    structure, psi = problem.structure, problem.psi
    layers = split_step_function(psi.code)
    if layers is None or (structure.quantity_mask & structure.discrete).any():
        return None
    kind: Kind = (
        "linear" if layers.linear else "single" if structure.quantity_mask.sum() == 1 else "curved"
    )
    inner_problem = dataclasses.replace(
        problem, psi=Function(psi.constants, layers.inner), structure=structure.replace_kind(kind)
    )
    inner = infer_scalar(inner_problem, options, name)
    outer = Function(psi.constants, layers.outer)
    table, axis = inner.table, inner.table.axis
    lowest, highest = axis.limits()
    t = np.union1d(table.edges[1:-1], np.linspace(lowest, highest, _FAR_GRID_SIZE))
    grid = np.unique(axis.psi(t))
    grid = grid[(grid > axis.range.lower) & (grid < axis.range.upper)]
    grid = grid if table.singular is None else np.union1d(grid, table.singular.values)
    if np.isnan(far_values := _evaluate(outer, grid)).any():
        raise AccuracyError(f"{name} is NaN for some values of the parameters.")

    try:
        cuts, labels = _find_steps(lambda h: _evaluate(outer, h), grid, _MAX_STEPS_IN_FULL)
        listed = slice(None)
    except StepCountError:
        lower, upper = _select_window(inner)
        # The segments at both ends hold the tails. The margin puts whole steps inside them.
        window = grid[(grid >= lower) & (grid <= upper)]
        window = _add_margin(outer, grid, window)
        cuts, labels = _find_steps(lambda h: _evaluate(outer, h), window, _MAX_STEPS)
        listed = slice(int(window[0] > grid[0]), len(labels) - int(window[-1] < grid[-1]))
    masses, error = inner._log_masses(cuts)
    values, indices = np.unique(labels[listed] + 0.0, return_inverse=True)
    values, masses = sort_support(
        values, masses=_sum_by_label(masses[listed], indices, len(values))
    )
    error, status = check_error(error, inner.status, options, name)
    # The steps are found by a search of unbounded size, so a traced call integrates over volumes.
    method = dataclasses.replace(inner.method, prior=None, posterior=None, by_volume=True)
    belief = build_discrete_belief(problem, values, masses, error, status, method, name)
    if listed == slice(None):
        return belief

    is_open = np.array([far_values.min() < values[0], far_values.max() > values[-1]])
    # A ratio that has not fallen by the end of the inner table goes on to its limit there.
    limits = inner._ratio.points[[0, -1]][:: 1 if far_values[0] <= far_values[-1] else -1]
    return dataclasses.replace(
        belief,
        support=Range(*np.where(is_open, [-np.inf, np.inf], values[[0, -1]])),
        outer=np.where(is_open & (limits > LOG_RATIO_CUTOFF), limits, -np.inf),
        source=_UnlistedValues(inner, outer, grid),
    )


def _evaluate(outer: Function, h: Array) -> Array:
    return evaluate_with_gradient(outer, h[:, None])[0]


def _select_window(inner: ContinuousBelief) -> tuple[float, float]:
    """Return the range of h that has notable mass, or a notable ratio with a finite end."""
    (span,) = inner._compute_spans(np.full((1, 2), _TAIL_MASS))
    ends = inner._region_above(np.float64(LOG_RATIO_CUTOFF)).intervals
    ends = np.append(span, ends[np.isfinite(ends)])
    return ends.min(), ends.max()


def _add_margin(outer: Function, grid: Array, window: Array) -> Array:
    """Extend `window` along `grid` on each side until g has changed, or to the end of `grid`."""
    values = _evaluate(outer, grid)
    first, last = np.searchsorted(grid, window[[0, -1]])
    start = np.flatnonzero(values[:first] != values[first]).max(initial=0)
    stop = last + np.flatnonzero(values[last:] != values[last]).min(initial=len(grid))
    return grid[start : stop + 1]


def _find_steps(
    function: Callable[[Array], Array], grid: Array, max_count: int
) -> tuple[Array, Array]:
    """Return where a step function changes, and its value on each segment, by bisection."""
    values = function(grid)
    points, labels = np.stack([grid[:-1], grid[1:]], 1), np.stack([values[:-1], values[1:]], 1)
    resolution = get_epsilon() * np.diff(grid).min()
    while True:
        points, labels = (x[labels[:, 0] != labels[:, 1]] for x in (points, labels))
        if len(points) > max_count:
            raise StepCountError(
                f"psi takes more than {max_count:,} values with notable probability. For bins of "
                "a continuous quantity, infer the quantity and use `belief.cells(width)`."
            )
        if (np.diff(points)[:, 0] <= 4 * get_epsilon() * abs(points).max(1) + resolution).all():
            return points[:, 1], np.append(values[0], labels[:, 1])
        middle = points.mean(1)
        points, labels = (
            np.column_stack([x[:, 0], centre, centre, x[:, 1]]).reshape(-1, 2)
            for x, centre in ((points, middle), (labels, function(middle)))
        )


def _sum_by_label(log_masses: Array, labels: Array, label_count: int) -> Array:
    order = np.argsort(labels, kind="stable")
    return segment_logsumexp(log_masses[order], labels[order], label_count)
