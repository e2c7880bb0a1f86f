"""Families with narrow modes, poles, atoms, corners and steps, as in `honesty_families`."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from honesty_draws import (
    Family,
    compute_log_integral,
    draw_conflict,
    draw_estimate,
    draw_log_uniform,
    draw_sample,
    draw_scale,
    select_test_points,
    solve_by_quadrature,
    update_normal,
)
from honesty_families import (
    define_normal,
    define_normal_sample,
    solve_student_t,
    update_normal_sample,
)
from numpyro import deterministic, sample
from scipy import special, stats


def define_signal(m, s, se, x):
    mu, weight = sample("mu", dist.Normal(m, s)), sample("weight", dist.Beta(1.0, 1.0))
    choice = dist.Categorical(jnp.stack([weight, 1 - weight]))
    sample("x", dist.MixtureGeneral(choice, [dist.Normal(mu, se), dist.Normal(m, s)]), obs=x)


def draw_signal(rng):
    s = draw_scale(rng)
    m, se, count = s * rng.normal(), s * draw_log_uniform(rng, 1e-5, 0.1), rng.integers(4)
    x = m + s * rng.normal(size=6)
    x[:count] = x[0] + se * rng.normal(size=count)
    return {"m": m, "s": s, "se": se, "x": x}


def compute_subset_terms(m, s, se, x):
    """Return each subset's size, and its log likelihood as the signal over that as background."""
    is_signal = np.array(list(np.ndindex((2,) * len(x))), bool)
    terms = np.zeros(len(is_signal))
    for index, members in enumerate(x[mask] for mask in is_signal):
        mean, sd = m, s
        for value in members:
            terms[index] += stats.norm.logpdf(value, mean, np.hypot(sd, se))
            mean, sd = update_normal(mean, sd, se, value)
    sizes, terms = is_signal.sum(1), terms - is_signal @ stats.norm.logpdf(x, m, s)
    return sizes, terms, special.logsumexp(terms + special.betaln(sizes + 1, len(x) - sizes + 1))


def solve_signal_weight(m, s, se, x):
    sizes, terms, evidence = compute_subset_terms(m, s, se, x)

    def compute_log_ratio(v):
        powers = np.outer(np.log(v), sizes) + np.outer(np.log1p(-v), len(x) - sizes)
        return special.logsumexp(terms + powers, 1) - evidence

    return np.array([0.001, 0.02, 0.2, 0.5, 0.9]), compute_log_ratio


def solve_signal_location(m, s, se, x):
    evidence, (nodes, weights) = compute_subset_terms(m, s, se, x)[2], special.roots_sh_legendre(4)

    def compute_log_ratio(v):
        odds = stats.norm.pdf(x, v[:, None, None], se) / stats.norm.pdf(x, m, s)
        return np.log((nodes[:, None] * odds + 1 - nodes[:, None]).prod(-1) @ weights) - evidence

    return np.r_[m, x + se, x[0] - 3 * se], compute_log_ratio


def draw_factors(rng):
    s = draw_log_uniform(rng, 1e-4, 1e4, 2)
    se = s * draw_log_uniform(rng, 0.02, 3, 2)
    return {"m": s * rng.normal(size=2), "s": s, "se": se, "x": 2 * se * rng.normal(size=2)}


def solve_product_at_zero(m, s, se, x):
    limit = (stats.norm.logpdf(x, 0, se) - stats.norm.logpdf(x, m, np.hypot(s, se))).sum()
    return np.zeros(1), lambda v: v + limit


def define_clipped(m, s, cap, se, x):
    mu = sample("mu", dist.Normal(m, s))
    deterministic("clipped", jnp.minimum(mu, cap))
    sample("x", dist.Normal(mu, se), obs=x)


def draw_clipped(rng):
    s = draw_scale(rng)
    m, se = s * rng.normal(), s * draw_log_uniform(rng, 0.1, 10)
    cap = np.float32(m + s * rng.uniform(4.5, 9)).item()
    return {"m": m, "s": s, "cap": cap, "se": se, "x": m + s * rng.uniform(-2, 1)}


def solve_clipped(m, s, cap, se, x):
    prior, posterior = stats.norm(m, s), stats.norm(*update_normal(m, s, se, x))
    atom = posterior.logsf(cap) - prior.logsf(cap)
    at = np.array([m - s, x, cap - 0.1 * s, cap])
    return at, lambda v: np.where(v < cap, posterior.logpdf(v) - prior.logpdf(v), atom)


def define_rounded(m, s, width, se, x):
    mu = sample("mu", dist.Normal(m, s))
    deterministic("bin", jnp.round((mu - m) / width))
    sample("x", dist.Normal(mu, se), obs=x)


def draw_rounded(rng):
    s = draw_scale(rng)
    m, se = s * rng.normal(), s * draw_log_uniform(rng, 0.05, 3)
    x = m + np.hypot(s, se) * draw_conflict(rng)
    return {"m": m, "s": s, "width": s * draw_log_uniform(rng, 0.3, 3), "se": se, "x": x}


def solve_rounded(m, s, width, se, x):
    mean, sd = update_normal(m, s, se, x)

    def compute_log_mass(v, centre, sd):
        distance, half = abs(m + v * width - centre) / sd, width / sd / 2
        near, far = special.log_ndtr([half - distance, -half - distance])
        return near + np.log(-np.expm1(far - near))

    at = np.round((np.array([m, m + 3 * s, mean, x]) - m) / width)
    return at, lambda v: compute_log_mass(v, mean, sd) - compute_log_mass(v, m, s)


def solve_cube(m, s, se, x):
    evidence = stats.norm.logpdf(x, m, np.hypot(s, se))
    at = np.r_[0, (1e-3 * s) ** 3, select_test_points((m, s), update_normal(m, s, se, x)) ** 3]
    return at, lambda v: stats.norm.logpdf(x, np.cbrt(v), se) - evidence


def draw_cube(rng):
    s = draw_log_uniform(rng, 1e-3, 1e3)
    se = s * draw_log_uniform(rng, 0.05, 3)
    return {"m": s * rng.normal(), "s": s, "se": se, "x": s * rng.normal()}


def define_median(m, s, se, x):
    sample("x", dist.Laplace(sample("mu", dist.Normal(m, s)), se), obs=x)


def draw_median(rng):
    arguments = draw_estimate(rng)
    return arguments | {"x": arguments["x"] + arguments["se"] * rng.laplace(size=9)}


def solve_median(m, s, se, x):
    def compute_log_likelihood(v):
        return -abs(x - v[..., None]).sum(-1) / se

    corners = [(value, se) for value in x]
    at, reference = solve_by_quadrature(
        stats.norm(m, s).logpdf, compute_log_likelihood, (m, s), *corners
    )
    return np.r_[at, x], reference


def define_laplace_biases(m, s, unit, se, x):
    mu = sample("mu", dist.Normal(m, s))
    sample("x", dist.Normal(mu + sample("bias", dist.Laplace(0.0, unit)), se), obs=x)


def draw_laplace_biases(rng, count):
    s = draw_scale(rng)
    m, se = s * rng.normal(), s * draw_log_uniform(rng, 0.01, 1)
    unit = se * draw_log_uniform(rng, 0.1, 10, count)
    x = m + s * draw_conflict(rng) + rng.laplace(0, unit) + se * rng.normal(size=count)
    return {"m": m, "s": s, "unit": unit, "se": se, "x": x}


def solve_laplace_biases(m, s, unit, se, x):
    def compute_log_likelihood(v):
        z, rate = (x - v[..., None]) / se, se / unit
        return np.logaddexp(*(k * rate + special.log_ndtr(-k - rate) for k in (z, -z))).sum(-1)

    return solve_by_quadrature(stats.norm(m, s).logpdf, compute_log_likelihood, (m, s), (x[0], se))


def define_laplace_regression(m, s, se, x):
    mu, level = sample("mu", dist.Normal(m, s)), sample("level", dist.Normal(0.0, s))
    sample("x", dist.Laplace(level + mu * jnp.linspace(-1, 2, 5), se), obs=x)


def draw_laplace_regression(rng):
    s = draw_scale(rng)
    m, se = s * rng.normal(), s * draw_log_uniform(rng, 0.02, 2)
    line = s * rng.normal() + (m + s * rng.normal()) * np.linspace(-1, 2, 5)
    return {"m": m, "s": s, "se": se, "x": line + se * rng.laplace(size=5)}


def solve_laplace_regression(m, s, se, x):
    def compute_log_likelihood(v):
        """Integrate the level exactly: between residuals its log likelihood is linear."""
        residuals = np.sort(x - v[..., None] * np.linspace(-1, 2, 5)) / s
        signs = np.where(np.arange(5) < np.arange(6)[:, None], -1.0, 1.0) * s / se
        slopes, ends = signs.sum(1), np.full((*v.shape, 1), np.inf)
        edges = np.concatenate([-ends, residuals, ends], -1)
        lower, upper = edges[..., :-1] - slopes, edges[..., 1:] - slopes
        near, far = special.log_ndtr([np.minimum(upper, -lower), np.minimum(lower, -upper)])
        masses = near + np.log(-np.expm1(np.minimum(far - near, -1e-300)))
        return special.logsumexp(slopes**2 / 2 - residuals @ signs.T + masses, -1)

    slope = np.polyfit(np.linspace(-1, 2, 5), x, 1)[0]
    evidence, mean, sd = compute_log_integral(
        lambda v: stats.norm.logpdf(v, m, s) + compute_log_likelihood(v), [(m, s), (slope, se)]
    )
    return select_test_points((m, s), (mean, sd)), lambda v: compute_log_likelihood(v) - evidence


def define_prediction(m, weight, a, b, n, mean, squares):
    variance, mu = define_normal_sample(m, weight, a, b, n, mean, squares)
    sample("future", dist.Normal(mu, variance**0.5))


def solve_prediction(**arguments):
    parameters = [
        (m, 1 / (1 + 1 / weight), a, b) for m, weight, a, b in update_normal_sample(**arguments)
    ]
    at, reference = solve_student_t(*parameters)
    return np.r_[at, parameters[0][0] + 300 * (at[2] - at[0])], reference


FAMILIES = {
    "signal weight": Family(define_signal, "weight", draw_signal, solve_signal_weight, 2),
    "signal location": Family(define_signal, "mu", draw_signal, solve_signal_location, 2),
    "product at zero": Family(
        define_normal, lambda t: t["mu"].prod(), draw_factors, solve_product_at_zero, 2
    ),
    "small atom": Family(define_clipped, "clipped", draw_clipped, solve_clipped),
    "rounded mean": Family(define_rounded, "bin", draw_rounded, solve_rounded),
    "cubed mean": Family(define_normal, lambda t: t["mu"] ** 3, draw_cube, solve_cube),
    "Laplace data": Family(define_median, "mu", draw_median, solve_median),
    "Laplace nuisance": Family(
        define_laplace_biases, "mu", lambda r: draw_laplace_biases(r, 1), solve_laplace_biases, 2
    ),
    "4 Laplace nuisances": Family(
        define_laplace_biases, "mu", lambda r: draw_laplace_biases(r, 4), solve_laplace_biases, 5
    ),
    "Laplace regression": Family(
        define_laplace_regression, "mu", draw_laplace_regression, solve_laplace_regression, 2
    ),
    "future value": Family(define_prediction, "future", draw_sample, solve_prediction, 3),
}
