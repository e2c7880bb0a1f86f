"""Families with narrow or multiple modes, corners and poles, as in `honesty_families`."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from honesty_draws import (
    Family,
    compute_log_integral,
    draw_conflict,
    draw_estimate,
    draw_log_uniform,
    draw_sample_size,
    select_test_points,
    solve_by_quadrature,
    update_normal,
)
from honesty_families import define_normal
from numpyro import sample
from scipy import special, stats


def define_spike_mixture(probability, m, s, spike, width, se, x):
    component = dist.Categorical(probs=jnp.stack([probability, 1 - probability]))
    prior = dist.MixtureSameFamily(
        component, dist.Normal(jnp.stack([spike, m]), jnp.stack([width, s]))
    )
    sample("x", dist.Normal(sample("mu", prior), se), obs=x)


def draw_spike_mixture(rng):
    arguments = draw_estimate(rng)
    spike = arguments["m"] + arguments["s"] * draw_conflict(rng) * (rng.random() < 0.5)
    width = arguments["s"] * draw_log_uniform(rng, 1e-4, 1)
    return arguments | {"probability": rng.uniform(0.05, 0.95), "spike": spike, "width": width}


def solve_spike_mixture(probability, m, s, spike, width, se, x):
    parts = stats.norm.logpdf(x, [spike, m], np.hypot([width, s], se))
    evidence = special.logsumexp(parts, b=[probability, 1 - probability])
    at = select_test_points((spike, width), update_normal(m, s, se, x))
    return at, lambda v: stats.norm.logpdf(x, v, se) - evidence


def define_laplace_prior(m, s, se, x):
    sample("x", dist.Normal(sample("mu", dist.Laplace(m, s)), se), obs=x)


def solve_laplace_prior(m, s, se, x):
    return solve_by_quadrature(
        lambda v: -abs(v - m) / s - np.log(2 * s), stats.norm(x, se).logpdf, (m, s), (x, se)
    )


def define_cauchy_bias(m, s, unit, se, x):
    mu, bias = sample("mu", dist.Normal(m, s)), sample("bias", dist.Cauchy(0.0, unit))
    sample("x", dist.Normal(mu + bias, se), obs=x)


def draw_cauchy_bias(rng):
    arguments = draw_estimate(rng)
    return arguments | {"unit": arguments["s"] * draw_log_uniform(rng, 1e-4, 3)}


def solve_cauchy_bias(m, s, unit, se, x):
    evidence = special.voigt_profile(x - m, np.hypot(s, se), unit)
    at = select_test_points((m, s), (x, se + unit))
    return at, lambda v: np.log(special.voigt_profile(x - v, se, unit) / evidence)


def draw_pair(rng):
    pair = draw_estimate(rng), draw_estimate(rng)
    return {key: np.array([estimate[key] for estimate in pair]) for key in pair[0]}


def solve_product(m, s, se, x):
    posterior = update_normal(m, s, se, x)

    def compute_log_density(v, centre, sd):
        """Integrate over u = log |a|, for each sign of a."""
        centers = [(np.log(abs(centre[0])), sd[0] / abs(centre[0]))]
        centers += [(np.log(abs(v / centre[1])), sd[1] / abs(centre[1])), (centers[0][0], 1.0)]

        def integrate_branch(sign):
            def compute_log_terms(u):
                a = sign * np.exp(np.clip(u, -300, 300))
                return -(((a - centre[0]) / sd[0]) ** 2 + ((v / a - centre[1]) / sd[1]) ** 2) / 2

            return compute_log_integral(compute_log_terms, centers)[0]

        return np.logaddexp(integrate_branch(1), integrate_branch(-1)) - np.log(sd).sum()

    locations = [
        (c.prod(), np.linalg.norm([*(c * sd[::-1]), sd.prod()])) for c, sd in ((m, s), posterior)
    ]
    return select_test_points(*locations), np.vectorize(
        lambda v: compute_log_density(v, *posterior) - compute_log_density(v, m, s)
    )


def define_two_proportions(a, b, n, k):
    sample("k", dist.Binomial(n, sample("p", dist.Beta(a, b))), obs=k)


def draw_two_proportions(rng):
    (a, b), n = (
        draw_log_uniform(rng, 0.7, 100, (2, 2)),
        np.array([draw_sample_size(rng), draw_sample_size(rng)]),
    )
    p = rng.beta(a, b) if rng.random() < 0.6 else special.expit(2 * rng.normal(size=2))
    return {"a": a, "b": b, "n": n, "k": rng.binomial(n, p)}


def solve_two_proportions(a, b, n, k):
    def compute_log_density(v, a, b):
        """Integrate over the logit of the smaller proportion divided by 1 - |v|."""
        (a, b), v = (a[::-1], b[::-1]) if v < 0 else (a, b), abs(v)

        def compute_log_terms(u):
            low, rest = (np.log1p(-v) + special.log_expit(sign * u) for sign in (1, -1))
            logs = np.logaddexp(low, np.log(v)), low, rest, np.logaddexp(rest, np.log(v))
            return (np.r_[a, b] - 1) @ np.array(logs) + low + rest - np.log1p(-v)

        centers = [(0.0, 1.0), (0.0, 1e-2)]
        return compute_log_integral(compute_log_terms, centers)[0] - special.betaln(a, b).sum()

    parameters = (a, b), (a + k, b + n - k)
    locations = [
        (-np.diff(u / (u + w))[0], np.linalg.norm(stats.beta.std(u, w))) for u, w in parameters
    ]
    at = np.clip(select_test_points(*locations), -0.999, 0.999)
    return at, np.vectorize(
        lambda v: compute_log_density(v, *parameters[1]) - compute_log_density(v, *parameters[0])
    )


def define_folded_normal(m, s, se, x):
    sample("x", dist.FoldedDistribution(dist.Normal(sample("mu", dist.Normal(m, s)), se)), obs=x)


def draw_folded_normal(rng):
    arguments = draw_estimate(rng)
    return arguments | {
        "m": arguments["s"] * rng.normal() * draw_log_uniform(rng, 0.01, 1),
        "x": abs(arguments["x"]),
    }


def solve_folded_normal(m, s, se, x):
    def compute_log_likelihood(v, sd):
        return np.logaddexp(stats.norm.logpdf(x, v, sd), stats.norm.logpdf(-x, v, sd))

    at = select_test_points(update_normal(m, s, se, -x), update_normal(m, s, se, x))
    return at, lambda v: compute_log_likelihood(v, se) - compute_log_likelihood(m, np.hypot(s, se))


FAMILIES = {
    "spike in the prior": Family(
        define_spike_mixture, "mu", draw_spike_mixture, solve_spike_mixture
    ),
    "Laplace prior": Family(define_laplace_prior, "mu", draw_estimate, solve_laplace_prior),
    "unknown sign": Family(define_folded_normal, "mu", draw_folded_normal, solve_folded_normal),
    "heavy nuisance": Family(define_cauchy_bias, "mu", draw_cauchy_bias, solve_cauchy_bias, 2),
    "product of means": Family(
        define_normal, lambda t: t["mu"].prod(), draw_pair, solve_product, 2
    ),
    "risk difference": Family(
        define_two_proportions,
        lambda t: t["p"][0] - t["p"][1],
        draw_two_proportions,
        solve_two_proportions,
        2,
    ),
}
