"""The distribution of y in each window, estimated with Stein control variates.

For a vector field v and the gradient g of a continuous log density, E[v · g + div v] = 0.
Regression on such terms removes most of the variance of y: all of it, if the density is normal.
"""

from typing import NamedTuple

import numpy as np

from rbjax.sampling.hmc import Draws, Sampler

_GRID = np.linspace(-6.5, 6.5, 40)  # on which the distribution is represented, in deviations of y
# The following constants are empirical.
_STEP_CENTERS, _STEP_WIDTH = np.linspace(-2.4, 2.4, 7), 0.9  # in standard deviations of y
_MAX_LEADING = 8  # coordinates with all their quadratic terms
_MAX_INDIVIDUAL = 192  # coordinates with terms of their own
_MAX_POOLED = 6  # the largest sites, whose coordinates share terms
_MAX_MODULATING = 4  # leading directions by which those terms are multiplied
_FOLD_COUNT = 4
_MIN_ACCEPTANCE = 0.3
_MAX_OUTLIER_FRACTION = 0.003  # of the draws, at the ends of the grid
_DRAW_COST = 3000  # operations on the host for each draw, beside those for each control
_RIDGES = 0.01, 0.5  # on shared and on individual terms, times the controls for each draw
_DRAWS_PER_CONTROL = 24  # in a window, after which the regression is no longer updated
_MAX_BOUNDARY_RATE = 1e-3  # of transitions, above which control variates are invalid
_MAX_CONTROL_SCORE = 6.0  # standard errors by which a valid control's mean may differ from zero


class ControlBasis(NamedTuple):
    """The fields of each window."""

    mean: np.ndarray  # [window, 1, coordinate]
    y_mean: np.ndarray  # [window, 1]
    y_scale: np.ndarray  # [window, 1]
    directions: np.ndarray  # [window, coordinate, direction]; the first is the regression on y
    covectors: np.ndarray  # [window, coordinate, direction]; give the whitened coordinates
    pooled: np.ndarray  # [coordinate, site]: membership
    individual: np.ndarray  # indices of coordinates


def build_control_basis(
    sampler: Sampler, draws: Draws, window_count: int, site_index: np.ndarray
) -> ControlBasis:
    """Choose the fields from `draws`, which must not be those to which they are applied."""
    size, preconditioner = len(site_index), sampler.preconditioner
    shape = window_count, -1, size
    y, scale = draws.point.y.reshape(shape[:2]), sampler.chains.scale.reshape(shape)[:, :1]
    mean_y_gradient = draws.y_gradient.reshape(shape).mean(1, keepdims=True)
    normal = preconditioner.whiten_gradient(mean_y_gradient) * scale
    normal = np.nan_to_num(normal / np.linalg.norm(normal, axis=2, keepdims=True))
    # Hyperparameters are in the smallest sites, and carry most of the nonlinearity.
    site_sizes = np.bincount(site_index)
    order = np.argsort(site_sizes[site_index], kind="stable")
    axes = 1.0 * (order[:_MAX_LEADING, None] == np.arange(size))
    leading = np.concatenate([normal, axes + 0 * normal], 1)
    largest = np.argsort(-site_sizes)[: _MAX_POOLED * (size > _MAX_LEADING)]
    sorted_sizes = site_sizes[site_index[order]]
    return ControlBasis(
        draws.point.position.reshape(shape).mean(1, keepdims=True),
        y.mean(1, keepdims=True),
        y.std(1, keepdims=True),
        preconditioner.apply(leading * scale).swapaxes(1, 2),
        preconditioner.whiten_covector(leading / scale).swapaxes(1, 2),
        1.0 * (site_index[:, None] == largest[site_sizes[largest] > 1]),
        order[sorted_sizes <= _MAX_INDIVIDUAL][:_MAX_INDIVIDUAL],
    )


def compute_controls(basis: ControlBasis, draws: Draws) -> np.ndarray:
    """Return [window, draw, control]: a constant, the shared terms, then the individual ones."""
    shape = len(basis.mean), -1, basis.mean.shape[-1]
    offset, g = (
        draws.point.position.reshape(shape) - basis.mean,
        draws.point.gradient.reshape(shape),
    )
    u, forces, normal = offset @ basis.covectors, g @ basis.directions, basis.directions[..., :1]

    # Fields φ(y) n, along the first direction n.
    z = ((draws.point.y.reshape(shape[:2]) - basis.y_mean) / basis.y_scale)[..., None]
    z_slope = draws.y_gradient.reshape(shape) @ normal / basis.y_scale[..., None]
    steps = np.tanh((z - _STEP_CENTERS) / _STEP_WIDTH)
    controls = [
        np.ones_like(z),
        forces,
        z * forces[..., :1] + z_slope,
        z * (z * forces[..., :1] + 2 * z_slope),
        steps * forces[..., :1] + (1 - steps**2) * z_slope / _STEP_WIDTH,
    ]

    # Fields u_i e_j + u_j e_i, for whitened coordinates u along directions e.
    i, j = np.triu_indices(u.shape[-1])
    overlaps = (basis.covectors.swapaxes(1, 2) @ basis.directions)[:, None, i, j]
    controls.append(u[..., i] * forces[..., j] + u[..., j] * forces[..., i] + 2 * overlaps)

    # Fields that dilate one site, or shift it evenly, along its mean or along n. Each is also
    # multiplied by leading coordinates.
    dilations, covectors = offset * g + 1, basis.covectors[..., :_MAX_MODULATING]
    for site in basis.pooled.T:
        shifts = site[:, None] * np.concatenate([1 + 0 * normal, basis.mean.mT, normal], 2)
        terms = np.concatenate([dilations @ site[:, None], g @ shifts], 2)
        modulated = terms[..., None] * u[..., None, :_MAX_MODULATING]
        modulated[:, :, 0] += offset @ (site[:, None] * covectors)
        modulated[:, :, 1:] += (shifts.mT @ covectors)[:, None]
        controls += [terms, modulated.reshape(*terms.shape[:2], -1)]
    controls += [g[..., basis.individual], dilations[..., basis.individual]]
    return np.concatenate(controls, 2)


def _compute_grid_weights(z: np.ndarray) -> np.ndarray:
    """Return the weights [..., point] that interpolate cubically from `_GRID` to `z`."""
    position = (np.clip(z, _GRID[0], _GRID[-1]).reshape(-1, 1) - _GRID[0]) / (_GRID[1] - _GRID[0])
    first = np.clip(position.astype(int) - 1, 0, len(_GRID) - 4)
    local = np.vander((position - first)[:, 0], 4) @ np.linalg.inv(np.vander(np.arange(4)))
    weights = np.zeros((len(position), len(_GRID)))
    np.put_along_axis(weights, first + np.arange(4), local, 1)
    return weights.reshape(*z.shape, -1)


class WindowHistograms:
    """Running sums for the distribution of y on `points`, in each chain of each window."""

    def __init__(self, basis: ControlBasis) -> None:
        self.basis, self.points = basis, basis.y_mean + basis.y_scale * _GRID
        self.control_sums = self.function_sums = np.zeros(())  # [window, chain, ...]
        self.gram = self.cross = np.zeros(())  # [window, fold, control, control or point]
        self.boundary_count, self.acceptance_sums = 0, np.zeros(len(self.points))

    def add_draws(self, draws: Draws) -> int:
        """Add draws to the sums, and return the operation count."""
        window_count = len(self.points)
        z = (draws.point.y.reshape(window_count, -1) - self.basis.y_mean) / self.basis.y_scale
        shape = window_count, -1, draws.acceptance.shape[1]
        functions = _compute_grid_weights(z.reshape(shape))
        controls = compute_controls(self.basis, draws).reshape(*functions.shape[:3], -1)
        size = controls.shape[-1]
        self.boundary_count += draws.has_hit_boundary.sum()
        self.acceptance_sums += draws.acceptance.reshape(window_count, -1).sum(1)
        self.control_sums = self.control_sums + controls.sum(2)
        self.function_sums = self.function_sums + functions.sum(2)
        if self.gram.ndim and self.gram[0, :, 0, 0].sum() > _DRAWS_PER_CONTROL * size:
            return (20 + _DRAW_COST // size) * controls.size
        x, f = (
            a.reshape(window_count, _FOLD_COUNT, -1, a.shape[-1]) for a in (controls, functions)
        )
        self.gram, self.cross = self.gram + x.mT @ x, self.cross + x.mT @ f
        return (20 + _DRAW_COST // size + size // 4) * controls.size

    def is_stationary(self, max_drift: float) -> np.ndarray:
        """Return whether each window's draws are still where its grid expects them."""
        counts = self.control_sums[..., :1].sum(1)
        weights = self.function_sums.sum(1) / counts
        is_moving = self.acceptance_sums > _MIN_ACCEPTANCE * counts[:, 0]
        is_within_grid = weights[:, [0, -1]].sum(1) < _MAX_OUTLIER_FRACTION
        return is_moving & is_within_grid & (abs(weights @ _GRID) < max_drift)

    def estimate_weights(self) -> np.ndarray:
        """Return each chain's estimate [window, chain, point]. A weight can be negative.

        A chain's regression coefficients come from other chains, which keeps it unbiased.
        """
        count = self.control_sums[..., :1]
        means, control_means = self.function_sums / count, self.control_sums / count
        is_continuous = self.boundary_count < _MAX_BOUNDARY_RATE * count.sum()
        if not is_continuous or _is_biased(control_means[..., 1]):
            return means
        gram, cross = (sums.sum(1, keepdims=True) - sums for sums in (self.gram, self.cross))
        size, index = gram.shape[-1], np.arange(gram.shape[-1])
        ridges = np.where(index < size - 2 * len(self.basis.individual), *_RIDGES) * (index > 0)
        gram[..., index, index] *= 1 + ridges * size / gram[..., :1, 0]
        gram[..., index, index] += np.finfo(float).tiny ** 0.5
        offsets = (control_means * (index > 0)).reshape(*gram.shape[:2], -1, size)
        return means - (np.linalg.solve(gram, offsets.mT).mT @ cross).reshape(means.shape)


def _is_biased(chain_means: np.ndarray) -> bool:
    """Return whether a control [window, chain] has a nonzero mean, as at a discontinuity."""
    variance = chain_means.var(1, ddof=1).sum() / chain_means.shape[1]
    return bool(chain_means.mean(1).sum() ** 2 > _MAX_CONTROL_SCORE**2 * variance)
