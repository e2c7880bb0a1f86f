"""Shared by the families: random scales, sample sizes and conflicts, and quadrature."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

Rng = np.random.Generator
Solution = tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]


class Family(NamedTuple):
    model: Callable[..., None]
    psi: Any
    draw: Callable[[Rng], dict[str, Any]]
    solve: Callable[..., Solution]
    parameters: int = 1


def draw_log_uniform(rng: Rng, minimum: float, maximum: float, shape: Any = ()) -> Any:
    """Draw uniformly on a log scale."""
    return np.exp(rng.uniform(np.log(minimum), np.log(maximum), shape))


def draw_scale(rng: Rng) -> float:
    return draw_log_uniform(rng, 1e-9, 1e9)


def draw_sample_size(rng: Rng) -> int:
    return int(draw_log_uniform(rng, 1, 1e7))


def round_count(value: float) -> int:
    return max(round(value), 0)


def draw_conflict(rng: Rng, shape: Any = ()) -> Any:
    """Draw the true value's z-score under the prior, which is extreme with probability 0.4."""
    return rng.normal(size=shape) * (draw_log_uniform(rng, 3, 30) if rng.random() < 0.4 else 1)


def draw_estimate(rng: Rng) -> dict[str, Any]:
    s = draw_scale(rng)
    m, se = (
        s * rng.normal() * draw_log_uniform(rng, 0.1, 30),
        s * draw_log_uniform(rng, 0.1, 10) / draw_sample_size(rng) ** 0.5,
    )
    return {"m": m, "s": s, "se": se, "x": m + np.hypot(s, se) * draw_conflict(rng)}


def _draw_noise(rng: Rng, minimum: int) -> tuple[dict[str, Any], float]:
    """Draw an inverse gamma prior, a sample size and a residual sum of squares; and the true sd."""
    unit, a, n = draw_scale(rng), draw_log_uniform(rng, 0.5, 30), draw_sample_size(rng) + minimum
    sd = unit * np.exp(np.clip(draw_conflict(rng) / (1 + 4 * a) ** 0.5, -4, 4))
    squares = sd**2 * rng.chisquare(n - minimum)
    return {"a": a, "b": a * unit**2, "n": float(n), "squares": squares}, sd


def draw_sample(rng: Rng) -> dict[str, Any]:
    (arguments, sd), weight = _draw_noise(rng, 1), draw_log_uniform(rng, 0.01, 10)
    s = (arguments["b"] / arguments["a"] / weight) ** 0.5
    m = s * rng.normal() * draw_log_uniform(rng, 0.1, 30)
    mean = m + s * draw_conflict(rng) + sd * rng.normal() / arguments["n"] ** 0.5
    return arguments | {"m": m, "weight": weight, "mean": mean}


def draw_regression(rng: Rng, predictors: int) -> dict[str, Any]:
    """Draw correlated predictors of different scales, as R and Q'y of the design's QR."""
    (arguments, sd), units = (
        _draw_noise(rng, predictors),
        draw_log_uniform(rng, 1e-3, 1e3, predictors),
    )
    rows = rng.normal(size=(3 * predictors, predictors))
    rows += rng.normal(size=(len(rows), 1)) * draw_log_uniform(rng, 0.1, 10)
    root = np.linalg.qr(rows, mode="r") * units * (arguments["n"] / len(rows)) ** 0.5
    s = draw_log_uniform(rng, 0.3, 10, predictors) / units
    beta = s * (arguments["b"] / arguments["a"]) ** 0.5 * draw_conflict(rng, predictors)
    projected = root @ beta + sd * rng.normal(size=predictors)
    w = units * rng.normal(size=predictors)
    return arguments | {"s": s, "root": root, "projected": projected, "w": w}


def update_normal(m: float, s: float, se: float, x: float) -> tuple[float, float]:
    return m + (x - m) / (1 + (se / s) ** 2), s * se / np.hypot(s, se)


def select_test_points(prior: Sequence[float], posterior: Sequence[float]) -> np.ndarray:
    """Return values in the bulk and tails of two distributions, each given as (centre, width)."""
    return np.r_[
        prior[0] + prior[1] * np.array([-4, 0.1, 2]),
        posterior[0] + posterior[1] * np.array([-20, -5, -1.3, 0.2, 2.5, 8]),
    ]


def compute_log_integral(
    log_density: Callable[[np.ndarray], np.ndarray], centers: Sequence[tuple[float, float]]
) -> tuple[float, float, float]:
    """Return the log integral over the line, with the mode and the median distance from it.

    It uses Gauss-Legendre panels that widen away from the mode and each (centre, width) pair.
    """
    nodes, weights = special.roots_legendre(20)
    steps = np.geomspace(1e-2, 1e9, 150)
    steps, centers = np.r_[-steps, 0, steps], list(centers)
    for _ in range(3):
        edges = np.unique([centre + width * steps for centre, width in centers])
        half_widths = np.diff(edges)[:, None] / 2
        points = (edges[:-1, None] + half_widths * (1 + nodes)).ravel()
        with np.errstate(all="ignore"):
            values = log_density(points)
            terms = values + np.log(half_widths * weights).ravel()
        mode = points[values.argmax()]
        centers.append((mode, min(width for _, width in centers)))
    total = special.logsumexp(terms)
    width = np.quantile(
        abs(points - mode), 0.5, weights=np.exp(terms - total), method="inverted_cdf"
    )
    return total, mode, 1.5 * width


def build_log_ratio(prior: Any, posterior: Any) -> Callable[[np.ndarray], np.ndarray]:
    return lambda v: posterior.logpdf(v) - prior.logpdf(v)


def solve_by_quadrature(prior: Callable, likelihood: Callable, *centers: tuple) -> Solution:
    """Solve for log densities on the line. `centers[0]` is the prior's centre and width."""
    evidence, mean, sd = compute_log_integral(lambda v: prior(v) + likelihood(v), centers)
    return select_test_points(centers[0], (mean, sd)), lambda v: likelihood(v) - evidence
