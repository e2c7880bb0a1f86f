"""Stacks of data sets for `rb.Batch`: many typical rows, and a few unusual ones at random indices.

A family is a function from a generator to a `Stack`. Its reference is a closed form or a quadrature
in SciPy. `simulate_stack` makes a stack for any family of the eager benchmark.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from honesty_draws import Family, Rng, compute_log_integral, draw_log_uniform
from numpyro import deterministic, handlers, sample
from scipy import special, stats

import rbjax as rb

ROW_COUNT = 200
UNUSUAL_COUNT = 8
Row = dict[str, np.ndarray]


class Stack(NamedTuple):
    model: rb.Model
    psi: Any
    data: Row  # with a first axis of data sets
    unusual_indices: np.ndarray
    values: np.ndarray  # of ψ, at which the log ratio is compared
    compute_reference: Callable[..., np.ndarray]  # (values, **row) -> log ratios


def draw_rows(rng: Rng, draw_row: Callable[[bool], Row]) -> tuple[Row, np.ndarray]:
    """Stack the results of `draw_row(is_unusual)`, and return the indices of the unusual ones."""
    unusual_indices = rng.choice(ROW_COUNT, UNUSUAL_COUNT, replace=False)
    rows = [draw_row(index in unusual_indices) for index in range(ROW_COUNT)]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}, unusual_indices


def simulate_stack(rng: Rng, family: Family, arguments: dict[str, Any]) -> Stack:
    """Typical rows share one θ. Unusual rows have others, or are the family's own drawn data."""
    model, observed = rb.from_numpyro(family.model, **arguments)

    def simulate_rows(count: int) -> Row:
        seeded = handlers.seed(family.model, int(rng.integers(2**31)))
        sites = handlers.trace(seeded).get_trace(**arguments)
        return {name: _sample_site(rng, sites[name], count) for name in observed}

    with jax.enable_x64(True):
        data = simulate_rows(ROW_COUNT)
        others = [observed, *(simulate_rows(ROW_COUNT) for _ in range(UNUSUAL_COUNT - 1))]
    unusual_indices = rng.choice(np.arange(1, ROW_COUNT), UNUSUAL_COUNT, replace=False)
    for name, array in data.items():
        array[unusual_indices] = [observed[name], *(other[name][0] for other in others[1:])]

    def solve(row: Row) -> tuple[np.ndarray, Callable]:
        return family.solve(**arguments | row)

    points = solve({name: array[0] for name, array in data.items()})[0]
    values = points if len(points) <= 2 else points[[-4, -2]]
    return Stack(
        model, family.psi, data, unusual_indices, values, lambda v, **row: solve(row)[1](v)
    )


def _sample_site(rng: Rng, site: dict[str, Any], count: int) -> np.ndarray:
    distribution, shape = site["fn"], np.shape(site["value"])
    if isinstance(
        distribution, dist.MultinomialProbs
    ):  # NumPyro's sampler takes memory for every trial
        return rng.multinomial(int(distribution.total_count), np.asarray(distribution.probs), count)
    distribution = distribution.expand(shape[: len(shape) - distribution.event_dim])
    return np.array(distribution.sample(jax.random.key(rng.integers(2**31)), (count,)))


def draw_offset(rng: Rng, smallest: float, largest: float) -> float:
    return rng.choice([-1, 1]) * draw_log_uniform(rng, smallest, largest)


def integrate_ratio(log_prior: Callable, log_likelihood: Callable, values: Any, *centers: Any):
    """Return log RB for one parameter, whose posterior modes are near `centers`."""
    log_evidence = compute_log_integral(lambda v: log_prior(v) + log_likelihood(v), centers)[0]
    return log_likelihood(values) - log_evidence


def make_split_samples(rng: Rng, largest_offset: float) -> Callable[[bool], np.ndarray]:
    """An unusual sample has about half of its observations in a distant cluster."""
    size = int(rng.integers(9, 30))

    def draw_sample(is_unusual: bool) -> np.ndarray:
        y = rng.normal(size=size)
        if is_unusual:
            y[: size // 2 + rng.integers(3)] += draw_offset(rng, 8, largest_offset)
        return y

    return draw_sample


def _get_clusters(y: np.ndarray) -> list[tuple[float, float]]:
    return [(y[0], 1.0), (y[-1], 1.0), (0.0, 1.0)]


def make_location_stack(rng: Rng, log_error: Callable) -> Stack:
    """`log_error(residual, xp)` is the log density of one observation's error."""
    scale = draw_log_uniform(rng, 20, 200)
    draw_sample = make_split_samples(rng, 4 * scale)
    model = rb.Model(
        lambda mu: -((mu / scale) ** 2) / 2, lambda mu, data: log_error(data["y"] - mu, jnp), 0.0
    )

    def compute_reference(values, y):
        def log_likelihood(mu):
            return log_error(y - mu[:, None], np).sum(1)

        return integrate_ratio(
            stats.norm(0, scale).logpdf, log_likelihood, values, *_get_clusters(y)
        )

    rows = draw_rows(rng, lambda is_unusual: {"y": draw_sample(is_unusual)})
    return Stack(model, None, *rows, np.array([0.0, 0.3]), compute_reference)


def make_distant_mode(rng: Rng) -> Stack:
    df = draw_log_uniform(rng, 1, 5)
    return make_location_stack(rng, lambda r, xp: -(df + 1) / 2 * xp.log1p(r**2 / df))


def make_contamination(rng: Rng) -> Stack:
    """Outliers have a flat density, so a distant mode has no basin around it."""
    floor = -rng.uniform(3, 8)
    return make_location_stack(rng, lambda r, xp: xp.logaddexp(-(r**2) / 2, floor))


def make_scattered_outliers(rng: Rng) -> Stack:
    """As `make_contamination`, but every row has outliers, so the pilot's range of data is wide."""
    stack = make_contamination(rng)
    y = stack.data["y"]
    y += (rng.random(y.shape) < 0.15) * rng.uniform(-100, 100, y.shape)
    return stack


def make_distant_sign(rng: Rng) -> Stack:
    """A discrete ψ, which the shared grid does not support."""
    draw_sample = make_split_samples(rng, 200)
    model = rb.Model(
        lambda mu: -((mu / 50) ** 2) / 2, lambda mu, d: -jnp.log1p((d["y"] - mu) ** 2), 0.0
    )

    def compute_reference(values, y):
        def integrate_side(sign):
            def log_density(mu):
                terms = -np.log1p((y - mu[:, None]) ** 2).sum(1) - (mu / 50) ** 2 / 2
                return np.where(sign * mu > 0, terms, -np.inf)

            return compute_log_integral(log_density, _get_clusters(y))[0]

        return special.log_softmax([integrate_side(-1), integrate_side(1)]) + np.log(2)

    rows = draw_rows(rng, lambda is_unusual: {"y": draw_sample(is_unusual)})
    return Stack(model, lambda mu: mu > 0, *rows, np.array([0.0, 1.0]), compute_reference)


def make_distant_nuisance(rng: Rng) -> Stack:
    """The baseline has Cauchy observations, and one normal observation adds ψ to a part of it."""
    draw_sample, slope = make_split_samples(rng, 200), draw_log_uniform(rng, 0.005, 0.03)

    def model(y, z):
        baseline, effect = sample("baseline", dist.Normal(0, 50)), sample("effect", dist.Normal())
        sample("y", dist.Cauchy(baseline), obs=y)
        sample("z", dist.Normal(effect + slope * baseline, 0.5), obs=z)

    def compute_reference(values, y, z):
        def integrate(mean, sd):
            def log_density(a):
                terms = stats.cauchy.logpdf(y - a[:, None]).sum(1) + stats.norm.logpdf(a, 0, 50)
                return terms + stats.norm.logpdf(z, mean + slope * a, sd)

            return compute_log_integral(log_density, _get_clusters(y))[0]

        return np.array([integrate(v, 0.5) for v in values]) - integrate(0, np.hypot(1, 0.5))

    data, unusual = draw_rows(rng, lambda u: {"y": draw_sample(u), "z": rng.normal(0, 0.7)})
    converted = rb.from_numpyro(model, data["y"][0], data["z"][0])[0]
    return Stack(converted, "effect", data, unusual, np.array([0.0, 0.8]), compute_reference)


def make_rare_component(rng: Rng, psi: str) -> Stack:
    """The prior of `a` has a rare, distant component, and weak data can favour it."""
    weights, se = np.array([1, draw_log_uniform(rng, 1e-5, 1e-2)]), draw_log_uniform(rng, 3, 10)
    weights /= weights.sum()
    means, sds = (
        np.array([0, se * draw_offset(rng, 2, 6)]),
        np.array([1, draw_log_uniform(rng, 0.03, 3)]),
    )
    loadings = np.array([[1.0, 0.0], [0.05, 1.0]])

    def model(x):
        a = sample("a", dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(means, sds)))
        mean = loadings @ jnp.stack([a, sample("b", dist.Normal())])
        sample("x", dist.Normal(mean, np.array([se, 0.5])), obs=x)

    def compute_reference(values, x):
        def integrate(value):
            terms = []
            for mean, sd in zip(means, sds, strict=True):
                center, scales = np.array([mean, 0.0]), np.array([sd, 1.0])
                if value is not None:
                    center["ab".index(psi)], scales["ab".index(psi)] = value, 0
                covariance = loadings * scales**2 @ loadings.T + np.diag([se**2, 0.25])
                terms.append(stats.multivariate_normal.logpdf(x, loadings @ center, covariance))
            return special.logsumexp(terms, b=weights)

        return np.array([integrate(value) for value in values]) - integrate(None)

    def draw_row(is_unusual):
        a = means[1] * rng.uniform(0.6, 1.3) if is_unusual else 0
        return {"x": np.array([a + 0.3 * se * rng.normal(), rng.normal(0, 0.7)])}

    converted = rb.from_numpyro(model, np.zeros(2))[0]
    return Stack(converted, psi, *draw_rows(rng, draw_row), np.array([0.0, 0.7]), compute_reference)


def make_row_weights(rng: Rng) -> Stack:
    """Unusual rows are padded, reweighted or have another design, which changes the curvature."""
    design = rng.normal(0.5, 1, (14, 3))

    def log_likelihood(theta, data):
        mean = data["X"] @ jnp.append(theta["psi"], theta["rest"])
        return -data["w"] * (data["y"] - mean) ** 2 / 2

    def draw_row(is_unusual):
        X, w, change = design.copy(), np.ones(14), rng.integers(3) if is_unusual else None
        if change == 0:
            w[rng.integers(6, 14) :] = 0
        elif change == 1:
            w *= draw_log_uniform(rng, 0.7, 1.4, 14)
        elif change == 2:
            X[:, 2] *= draw_log_uniform(rng, 0.5, 2)
        return {"X": X, "w": w, "y": X @ [0.2, 0.5, -0.3] + rng.normal(size=14)}

    def compute_reference(values, X, w, y):
        covariance = np.linalg.inv(np.eye(3) + X.T * w @ X)
        posterior = stats.norm((covariance @ X.T @ (w * y))[0], covariance[0, 0] ** 0.5)
        return posterior.logpdf(values) - stats.norm.logpdf(values)

    model = rb.Model(
        lambda t: -(t["psi"] ** 2 + (t["rest"] ** 2).sum()) / 2,
        log_likelihood,
        {"psi": 0.0, "rest": np.zeros(2)},
    )
    return Stack(model, "psi", *draw_rows(rng, draw_row), np.array([0.0, 0.4]), compute_reference)


def make_censored_rows(rng: Rng) -> Stack:
    """Unusual rows have censored observations, so the baseline is no longer normal given ψ."""
    x = rng.normal(size=10)

    def compute_log_terms(residuals, is_censored, xp, log_ndtr):
        return xp.where(is_censored, log_ndtr(-residuals), -(residuals**2) / 2)

    def log_likelihood(t, data):
        residuals = data["y"] - t["a"] - t["b"] * x
        return compute_log_terms(residuals, data["censored"], jnp, jax.scipy.special.log_ndtr)

    def draw_row(is_unusual):
        is_censored = np.arange(10) < is_unusual * rng.integers(1, 6)
        return {"y": 0.3 * x + rng.normal(size=10), "censored": is_censored}

    def compute_reference(values, y, censored):
        grid = np.linspace(-6, 6, 241)

        def integrate_baseline(b):
            residuals = y - grid[:, None, None] - b[:, None] * x
            terms = compute_log_terms(residuals, censored, np, special.log_ndtr).sum(-1)
            return special.logsumexp(terms - grid[:, None] ** 2 / 2, 0)

        terms = integrate_baseline(grid) + stats.norm.logpdf(grid)
        return integrate_baseline(values) - special.logsumexp(terms, b=grid[1] - grid[0])

    model = rb.Model(
        lambda t: -(t["a"] ** 2 + t["b"] ** 2) / 2, log_likelihood, {"a": 0.0, "b": 0.0}
    )
    return Stack(model, "b", *draw_rows(rng, draw_row), np.array([0.0, 0.4]), compute_reference)


def make_precise_observations(rng: Rng) -> Stack:
    """Unusual rows have a few precise observations that agree: a narrow mode between nodes."""

    def draw_row(is_unusual):
        y, se = rng.standard_t(3, 12), np.ones(12)
        if is_unusual:
            se[:3] = draw_log_uniform(rng, 1e-3, 0.3)
            y[:3] = rng.normal() + se[:3] * rng.normal(size=3)
        return {"y": y, "se": se}

    def compute_reference(values, y, se):
        def log_likelihood(mu):
            return stats.t.logpdf((y - mu[:, None]) / se, 3).sum(1)

        return integrate_ratio(
            stats.norm(0, 2).logpdf, log_likelihood, values, (y[0], se[0]), (0, 1)
        )

    model = rb.Model(
        lambda mu: -(mu**2) / 8, lambda mu, d: dist.StudentT(3, mu, d["se"]).log_prob(d["y"]), 0.0
    )
    return Stack(model, None, *draw_rows(rng, draw_row), np.array([0.0, 0.4]), compute_reference)


def make_second_branch(rng: Rng) -> Stack:
    """ψ is a², and only unusual rows leave the sign of a uncertain."""
    root = rng.uniform(2, 5)

    def model(square, signed):
        a = sample("a", dist.Normal(0, 4))
        sample("square", dist.Normal(deterministic("psi", a**2), 1), obs=square)
        sample("signed", dist.Normal(a, root / 6), obs=signed)

    def draw_row(is_unusual):
        signed = root * (rng.uniform(-0.1, 0.1) if is_unusual else rng.normal(1, 0.05))
        return {"square": root**2 + rng.normal(), "signed": signed}

    def compute_reference(values, square, signed):
        def log_likelihood(a):
            return stats.norm.logpdf(square, a**2) + stats.norm.logpdf(signed, a, root / 6)

        roots, centers = np.r_[values**0.5, -(values**0.5)], ((root, 0.1), (-root, 0.1))
        ratios = integrate_ratio(stats.norm(0, 4).logpdf, log_likelihood, roots, *centers)
        return special.logsumexp(ratios.reshape(2, -1), 0, 0.5)

    converted, values = rb.from_numpyro(model, 1.0, 1.0)[0], root**2 + np.array([0.0, 1.0])
    return Stack(converted, "psi", *draw_rows(rng, draw_row), values, compute_reference)


def make_data_dependence(rng: Rng, part: str) -> Stack:
    """The range of the data scales the prior of ψ, its support, ψ itself or a nuisance's prior."""

    def model(y):
        unit = jnp.ptp(y)
        distributions = {
            "prior": dist.Normal(0, unit),
            "support": dist.Uniform(-3 - unit, 3 + unit),
        }
        mu = sample("mu", distributions.get(part, dist.Normal()))
        deterministic("psi", mu / unit if part == "psi" else mu)
        bias = sample("bias", dist.Normal(0, unit / 5)) if part == "nuisance" else 0
        sample("y", dist.Normal(mu + bias), obs=y)

    def compute_reference(values, y):
        unit, mean = np.ptp(y), y.mean()
        se = np.hypot(len(y) ** -0.5, unit / 5 * (part == "nuisance"))
        log_evidence = stats.norm.logpdf(mean, 0, np.hypot(se, unit if part == "prior" else 1))
        if part == "support":
            mass = np.diff(stats.norm.cdf([-3 - unit, 3 + unit], mean, se))[0]
            log_evidence = np.log(mass / (6 + 2 * unit))
        return stats.norm.logpdf(mean, values * (unit if part == "psi" else 1), se) - log_evidence

    # Typical rows have the same range, so that a pilot sample need not show the dependence.
    def draw_row(is_unusual):
        y = rng.normal(size=6)
        return {"y": y * (draw_log_uniform(rng, 0.3, 3) if is_unusual else 2.5 / np.ptp(y))}

    converted = rb.from_numpyro(model, np.arange(6.0))[0]
    return Stack(
        converted, "psi", *draw_rows(rng, draw_row), np.array([0.0, 0.3]), compute_reference
    )


FAMILIES: dict[str, Callable[[Rng], Stack]] = {
    "distant mode": make_distant_mode,
    "contamination": make_contamination,
    "scattered outliers": make_scattered_outliers,
    "distant sign": make_distant_sign,
    "distant nuisance": make_distant_nuisance,
    "rare component": lambda rng: make_rare_component(rng, "a"),
    "rare nuisance": lambda rng: make_rare_component(rng, "b"),
    "row weights": make_row_weights,
    "censored rows": make_censored_rows,
    "precise observations": make_precise_observations,
    "second branch": make_second_branch,
    "data in the prior": lambda rng: make_data_dependence(rng, "prior"),
    "data in the support": lambda rng: make_data_dependence(rng, "support"),
    "data in psi": lambda rng: make_data_dependence(rng, "psi"),
    "data in a nuisance": lambda rng: make_data_dependence(rng, "nuisance"),
}
