"""The generalised chi-squared distribution, with relative accuracy in both tails."""

import numpy as np

from rbjax.numerics.autodiff import stop_gradients
from rbjax.numerics.backend import Array, get_epsilon, get_namespace
from rbjax.numerics.root_finding import find_root_by_differences

# The trapezoid rule on a hyperbola that leaves the real axis vertically, then bends right so that
# exp(-tx) decays.
_STEP_SIZE = 0.07
_NODES = _STEP_SIZE * np.arange(160)
_CONTOUR = 1j * np.sinh(_NODES) + (np.cosh(_NODES) - 1) / 2
_WEIGHTS = (
    (np.cosh(_NODES) + np.sinh(_NODES) / 2j) * _STEP_SIZE / np.pi * np.where(_NODES == 0, 0.5, 1)
)


def compute_log_survival(means: Array, variances: Array, x: Array) -> Array:
    """Return log P(Σ Nⱼ² > x) for each x, where Nⱼ is normal with the given mean and variance.

    The moment generating function is inverted on a contour through the saddle point of the smaller
    tail, where the integrand does not oscillate.
    """
    xp = get_namespace()
    scale = 2 * stop_gradients(xp.where(variances.max() > 0, variances.max(), 1.0))
    scaled_variances, squared_means, is_positive = 2 * variances / scale, means**2 / scale, x > 0
    x = xp.where(is_positive, x / scale, 1.0)
    is_upper_tail = x > (scaled_variances / 2 + squared_means).sum()

    def to_argument(v: Array) -> Array:
        return xp.where(is_upper_tail, 1 / (1 + xp.exp(-v)), -xp.exp(v))

    def compute_saddle_residual(v: Array) -> Array:
        t = to_argument(v)
        denominators = 1 - scaled_variances * t[..., None]
        slopes = (scaled_variances / 2 + squared_means / denominators) / denominators
        return slopes.sum(-1) - x - 1 / t

    search_radius = -float(np.log(get_epsilon())) * xp.ones_like(x)
    bracket = -2 * search_radius, xp.where(is_upper_tail, 0.9, 2) * search_radius
    saddle = to_argument(find_root_by_differences(compute_saddle_residual, *bracket))[..., None]
    denominators = 1 - scaled_variances * saddle
    rates = scaled_variances * saddle / denominators
    mean_terms = squared_means * saddle / denominators
    # The contour is scaled by the saddle point, which keeps every term of order 1.
    width = stop_gradients(
        (1 + (rates * (rates / 2 + 2 * mean_terms / denominators)).sum(-1)) ** -0.5
    )
    offsets = (xp.where(is_upper_tail, width, -width)[..., None] * _CONTOUR)[..., None]
    factors = 1 - rates[..., None, :] * offsets
    cumulant_changes = (
        (mean_terms / denominators)[..., None, :] * offsets / factors - xp.log(factors) / 2
    ).sum(-1)
    offsets = offsets[..., 0]
    terms = xp.exp(cumulant_changes - saddle * x[..., None] * offsets) / (1 + offsets)
    at_saddle = (mean_terms - xp.log(denominators) / 2).sum(-1) - saddle[..., 0] * x
    log_smaller_tail = at_saddle + xp.log(width * (terms @ _WEIGHTS).real)
    log_complement = xp.log1p(-xp.exp(xp.where(is_upper_tail, -1.0, log_smaller_tail)))
    tail = xp.where(is_upper_tail, log_smaller_tail, log_complement)
    return xp.where(is_positive, tail, 0.0)
