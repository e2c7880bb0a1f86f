"""Random hierarchical problems, each with its log ratio integrated on a grid."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
from numpyro import deterministic, sample
from scipy import special, stats

MEAN_SCALE = 5.0
LOG_SCALES = np.linspace(-12, 6, 181)  # of a random effect


class Problem(NamedTuple):
    model: Callable
    arguments: tuple
    psi: str
    grid: np.ndarray  # increasing values of psi that cover its posterior
    compute_log_densities: Callable  # values -> unnormalised log posterior, normalised log prior

    def compute_reference(self, offsets):
        """Return values at `offsets` standard deviations from the mean, and their log ratios."""
        log_terms = self.compute_log_densities(self.grid)[0] + np.log(np.gradient(self.grid))
        weights = special.softmax(log_terms)
        mean = weights @ self.grid
        values = mean + offsets * np.sqrt(weights @ (self.grid - mean) ** 2)
        values = np.unique(np.clip(values, self.grid[20], self.grid[-20]))
        log_posterior, log_prior = self.compute_log_densities(values)
        return values, log_posterior - special.logsumexp(log_terms) - log_prior


def sample_effects(name, location, scale, count, is_centered):
    if is_centered:
        return sample(name, dist.Normal(location, scale).expand([count]))
    return deterministic(
        name, location + scale * sample(f"{name}_z", dist.Normal().expand([count]))
    )


def compute_log_scale_prior(scale):
    """The log density of the log of a standard half-Cauchy variable."""
    return stats.halfcauchy.logpdf(scale) + np.log(scale)


def mix_normals(values, log_weights, means, variances):
    terms = (log_weights + stats.norm.logpdf(v, means, variances**0.5) for v in values)
    return np.array([special.logsumexp(each) for each in terms])


def build_real_grid(center, scale):
    return center + scale * np.sinh(np.linspace(-7, 7, 281))


def one_way(group, y, is_centered):
    mean = sample("mean", dist.Normal(0, MEAN_SCALE))
    tau, sigma = sample("tau", dist.HalfCauchy(1)), sample("sigma", dist.HalfCauchy(1))
    deterministic("correlation", tau**2 / (tau**2 + sigma**2))
    sample(
        "y", dist.Normal(sample_effects("effect", mean, tau, 12, is_centered)[group], sigma), obs=y
    )


def draw_one_way(psi, is_centered, generator):
    group = np.r_[np.arange(12), generator.integers(12, size=60)]
    effects = generator.normal(generator.normal(), 10 ** generator.uniform(-1.3, 0.4), 12)
    y = generator.normal(effects[group], 10 ** generator.uniform(-0.3, 0.3))
    counts = np.bincount(group)
    means = np.bincount(group, y) / counts
    squares = ((y - means[group]) ** 2).sum()
    sigmas = np.sqrt(squares / 60) * np.exp(np.linspace(-0.9, 2.5, 86))

    def integrate_means(tau, sigma):
        """Return the log density of the log scales, and the moments of the mean given them."""
        variances = (tau**2)[..., None] + (sigma**2)[..., None] / counts
        precision = (1 / variances).sum(-1) + MEAN_SCALE**-2
        center = (means / variances).sum(-1) / precision
        terms = (np.log(variances) + means**2 / variances).sum(-1) - center**2 * precision
        terms = -(terms + np.log(precision) + squares / sigma**2) / 2 - 60 * np.log(sigma)
        return (
            terms + compute_log_scale_prior(tau) + compute_log_scale_prior(sigma),
            center,
            1 / precision,
        )

    def compute_log_densities(values):
        if psi == "tau":
            terms = special.logsumexp(integrate_means(values[:, None], sigmas[None])[0], 1)
            return terms - np.log(values), stats.halfcauchy.logpdf(values)
        if psi == "correlation":
            ratios, jacobian = np.sqrt(values / (1 - values)), -np.log(2 * values * (1 - values))
            terms = integrate_means(ratios[:, None] * sigmas, sigmas[None])[0]
            # The log of a quotient of half-Cauchy variables has this density.
            prior = np.log(2 * np.log(ratios) / np.sinh(np.log(ratios)) / np.pi**2)
            return special.logsumexp(terms, 1) + jacobian, prior + jacobian
        tau = np.exp(LOG_SCALES)[:, None]
        terms, center, variance = integrate_means(tau, sigmas[None])
        if psi == "mean":
            return mix_normals(values, terms, center, variance), stats.norm.logpdf(
                values, 0, MEAN_SCALE
            )
        share = tau**2 / (tau**2 + sigmas**2 / counts[0])
        center = share * means[0] + (1 - share) * center
        variance = (1 - share) * tau**2 + (1 - share) ** 2 * variance
        weights = compute_log_scale_prior(tau) + np.log(LOG_SCALES[1] - LOG_SCALES[0])
        return mix_normals(values, terms, center, variance), mix_normals(
            values, weights, 0, MEAN_SCALE**2 + tau**2
        )

    grids = {"tau": np.exp(LOG_SCALES), "correlation": special.expit(np.linspace(-24, 12, 360))}
    grid = grids.get(psi, build_real_grid(means[0] if "[" in psi else means.mean(), 0.3))
    return Problem(ONE_WAY[is_centered], (group, y), psi, grid, compute_log_densities)


def crossed(x, y, is_centered):
    mean, effect = (sample(name, dist.Normal(0, MEAN_SCALE)) for name in ("mean", "effect"))
    tau, omega, sigma = (sample(name, dist.HalfCauchy(1)) for name in ("tau", "omega", "sigma"))
    rows = sample_effects("row", 0, tau, y.shape[0], is_centered)
    columns = sample_effects("column", 0, omega, y.shape[1], is_centered)
    sample("y", dist.Normal(mean + effect * x + rows[:, None] + columns, sigma), obs=y)


def draw_crossed(psi, is_centered, generator):
    """The balanced design splits the likelihood into independent strata."""
    row_count, column_count = 16, 10
    x, scales = np.resize([-0.5, 0.5], column_count), 10 ** generator.uniform(-1, 0.2, 2)
    y = generator.normal(size=(row_count, column_count)) + generator.normal() * x
    y += generator.normal(0, scales[0], (row_count, 1)) + generator.normal(
        0, scales[1], column_count
    )
    rows, columns = y.mean(1) - y.mean(), y.mean(0) - y.mean()
    slope, information = columns @ x / (x @ x), row_count * x @ x
    residuals = y - y.mean() - rows[:, None] - columns

    def integrate_effects(tau):
        tau, omega, sigma = np.ix_(
            tau, np.exp(LOG_SCALES[::2]), residuals.std() * np.exp(np.linspace(-0.4, 0.8, 31))
        )
        by_row, by_column = sigma**2 + column_count * tau**2, sigma**2 + row_count * omega**2
        strata = [  # degrees of freedom, sum of squares, variance
            ((row_count - 1) * (column_count - 1), (residuals**2).sum(), sigma**2),
            (row_count - 1, column_count * rows @ rows, by_row),
            (column_count - 2, row_count * ((columns - slope * x) ** 2).sum(), by_column),
            (1, information * slope**2, by_column + information * MEAN_SCALE**2),
            (1, y.size * y.mean() ** 2, by_row + by_column - sigma**2 + y.size * MEAN_SCALE**2),
        ]
        terms = -sum(
            count * np.log(variance) + total / variance for count, total, variance in strata
        )
        return terms / 2 + sum(map(compute_log_scale_prior, (tau, omega, sigma))), by_column[0]

    def compute_log_densities(values):
        if psi == "tau":
            terms = special.logsumexp(integrate_effects(values)[0], (1, 2))
            return terms - np.log(values), stats.halfcauchy.logpdf(values)
        terms, by_column = integrate_effects(np.exp(LOG_SCALES[::2]))
        variance = 1 / (information / by_column + MEAN_SCALE**-2)
        center = variance * slope * information / by_column
        posterior = mix_normals(values, special.logsumexp(terms, 0), center, variance)
        return posterior, stats.norm.logpdf(values, 0, MEAN_SCALE)

    grid = np.exp(LOG_SCALES) if psi == "tau" else build_real_grid(slope, 0.3)
    return Problem(CROSSED[is_centered], (x, y), psi, grid, compute_log_densities)


def binomial(trials, successes, is_centered):
    mean, tau = sample("mean", dist.Normal(0, MEAN_SCALE)), sample("tau", dist.HalfCauchy(1))
    logits = sample_effects("logit", mean, tau, len(trials), is_centered)
    sample("successes", dist.Binomial(trials, logits=logits), obs=successes)


def draw_binomial(psi, is_centered, generator):
    trials = generator.integers(5, 40, 20)
    logits = generator.normal(generator.uniform(-1, 1), 10 ** generator.uniform(-1, 0.1), 20)
    successes = generator.binomial(trials, special.expit(logits))
    nodes = 3 * np.sinh(np.linspace(-3.5, 3.5, 1401))
    likelihoods = stats.binom.pmf(successes, trials, special.expit(nodes)[:, None])
    means = build_real_grid(logits.mean(), 0.3)[40:-40]

    def compute_terms(mean, tau):
        # The grid resolves no smaller scale, and the likelihood barely changes below it.
        kernels = -(((nodes - mean[:, None]) / np.maximum(tau, 0.012)) ** 2) / 2
        kernels = special.softmax(kernels + np.log(np.gradient(nodes)), 1)
        terms = np.log(kernels @ likelihoods + 1e-300).sum(1) + compute_log_scale_prior(tau)
        return terms + stats.norm.logpdf(mean, 0, MEAN_SCALE)

    def compute_log_densities(values):
        if psi == "mean":
            terms = [compute_terms(values, tau) for tau in np.exp(LOG_SCALES[:-20])]
            return special.logsumexp(terms, 0), stats.norm.logpdf(values, 0, MEAN_SCALE)
        terms = [compute_terms(means, tau) + np.log(np.gradient(means)) for tau in values]
        return special.logsumexp(terms, 1) - np.log(values), stats.halfcauchy.logpdf(values)

    grid = means if psi == "mean" else np.exp(LOG_SCALES[:-10])
    return Problem(BINOMIAL[is_centered], (trials, successes), psi, grid, compute_log_densities)


ONE_WAY, CROSSED, BINOMIAL = (
    [functools.partial(model, is_centered=is_centered) for is_centered in (False, True)]
    for model in (one_way, crossed, binomial)
)
FAMILIES = {
    f"{label} {psi}{'' if is_centered else ', non-centred'}": functools.partial(
        draw, psi, is_centered
    )
    for label, draw, quantities in (
        ("one-way", draw_one_way, ("mean", "tau", "correlation", "effect[0]")),
        ("crossed", draw_crossed, ("effect", "tau")),
        ("binomial", draw_binomial, ("mean", "tau")),
    )
    for psi in quantities
    for is_centered in (True, False)
}
