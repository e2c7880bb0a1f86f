"""Selection of higher-order quadrature rules for the panels of an eager call."""

import numpy as np

from rbjax.belief.continuous import LOG_DENSITY_CUTOFF
from rbjax.numerics.backend import Array
from rbjax.tabulation.options import SolverOptions
from rbjax.tabulation.panels import POSTERIOR, RATIO, Panels
from rbjax.tabulation.solution import NEGLIGIBLE_MASS_FACTOR

# The following constants are empirical.
_TOTAL_ERROR_FRACTION = 0.85  # of `target_error`, above which a panel's rules are reconsidered
_DENSITY_ERROR_FRACTION = 0.4  # of `target_error`, allotted to each density
_EXCESS_THRESHOLD = 0.7  # the fraction of that allotment above which a rule is replaced
_NEGLIGIBLE_ERROR_FRACTION = 0.02  # of `target_error`, below which a deterministic rule is kept
_BULK_MARGIN = 12  # the bulk extends this far below the top of a curve, at the default depth
_MAX_TAIL_RULE_SIZE = 1024  # outside the bulk, a random rule of this size is not replaced
_MAXIMUM_MARGIN = 3  # panels with a log ratio this near to the maximum share a rule
_NORMALIZATION_ERROR_FRACTION = 0.2  # of `target_error`, allotted to a normalising constant
_MIN_NORMALIZATION_MASS = 1e-3  # a panel with more mass affects the normalising constant
_NEIGHBOR_COUNT = 3  # on each side of a selected panel


def select_rule_levels(
    options: SolverOptions,
    panels: Panels,
    quadrature_error: Array,
    interpolation_error: Array,
    depth: Array,
) -> Array:
    """Return the index [panel, prior or posterior] of the next rule in each rule sequence.

    `quadrature_error` has the same shape, and `interpolation_error` has shape [panel].
    """
    target_error, errors, total_error = options.target_error, panels.errors, quadrature_error.sum(1)
    is_inaccurate = total_error + interpolation_error > _TOTAL_ERROR_FRACTION * target_error
    excess = quadrature_error / (_DENSITY_ERROR_FRACTION * target_error)
    excess = np.where(is_inaccurate[:, None], excess, 0.0)
    if not (excess > _EXCESS_THRESHOLD).any():
        return panels.levels
    levels = panels.levels.copy()
    is_high = errors.upper_bound > LOG_DENSITY_CUTOFF - _BULK_MARGIN - depth
    for density_index, rules in enumerate(options.rule_sequences):
        new, old = levels[:, density_index], panels.levels[:, density_index]
        is_selected = excess[:, density_index] > _EXCESS_THRESHOLD
        is_selected &= old >= (rules[0].kind == "coarse")
        if rules[-1].random:
            has_mass = errors.masses.sum(1) > NEGLIGIBLE_MASS_FACTOR * target_error
            is_bulk = is_high[:, density_index:].any(1)
            is_bulk |= has_mass & (total_error > options.max_error / 2)
            # Large rules are not used in tails that may never be queried.
            is_selected &= is_bulk | (np.array([r.size for r in rules])[old] < _MAX_TAIL_RULE_SIZE)
        else:
            # The rest of a panel's error is that of the normalising constant, from other panels.
            own_error = panels.samples[:, density_index, :, 1].max(1)
            is_selected &= ~(own_error < _NEGLIGIBLE_ERROR_FRACTION * target_error)
        for level in set(old[is_selected].tolist()):
            rows = is_selected & (old == level)
            max_excess = excess[rows, density_index].max()
            new[rows] = options.select_next_level(density_index, level, max_excess)
        if rules[-1].random and is_selected.any():
            # Common random nodes keep the ratio smooth near its maximum. The error of a tail also
            # includes that of the normalising constant.
            maximum = errors.log_values[:, RATIO].max()
            is_shared = errors.upper_bound[:, RATIO] > maximum - _MAXIMUM_MARGIN
            normalization_error = errors.total_monte_carlo_error[density_index]
            if normalization_error > _NORMALIZATION_ERROR_FRACTION * target_error:
                is_shared |= errors.masses[:, density_index] > _MIN_NORMALIZATION_MASS
                new[is_shared] = np.maximum(new[is_shared], new[is_selected].max())
            new[is_shared] = new[is_shared].max()
    return levels


def select_panels_to_integrate(panels: Panels, depth: Array) -> Array:
    """Return a mask of the coarsely estimated panels in or near which a curve exceeds -`depth`."""
    is_coarse, errors = panels.levels[:, POSTERIOR] == 0, panels.errors
    is_edge_significant = errors.log_values[:, 1:][..., [0, -1]].max(1) > -depth
    is_selected = (errors.upper_bound[:, 1:] > -depth).any(1)
    is_selected[1:] |= is_edge_significant[:-1, 1]
    is_selected[:-1] |= is_edge_significant[1:, 0]
    is_selected &= is_coarse
    if not is_selected.any():
        return is_selected
    # A coarse estimate can be far too low, so neighbouring panels are selected too.
    distances = abs(np.arange(len(is_selected))[:, None] - is_selected.nonzero()[0])
    return is_coarse & (distances <= _NEIGHBOR_COUNT).any(1)
