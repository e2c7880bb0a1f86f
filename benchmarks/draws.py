"""`rb.from_draws` beside `arviz.bayes_factor`, on the same 4,000 posterior and 4,000 prior draws.

The error is the root mean square error of the log ratio, over repeated samples, at seven quantiles
of the posterior from 2.5% to 97.5%. Covered is how often it is within the assessment's own error.
The time is CPU time from ArviZ data to the ratio at one value.

Usage: python benchmarks/draws.py [REPEATS]
"""

import logging
import statistics
import sys
import time
import warnings

import arviz
import numpy as np
from scipy import stats

import rbjax as rb

CHAIN_COUNT, DRAW_COUNT = 4, 1000
QUANTILES = np.array([0.025, 0.1, 0.3, 0.5, 0.7, 0.9, 0.975])
N = stats.norm


def build_log_mixture(*parts):
    return lambda x: np.log(sum(weight * part.pdf(x) for weight, part in parts))


def build_log_probit(slope, shift):
    return lambda x: N.logcdf(slope * (x - shift))


# The prior, and the log likelihood of ψ.
SHAPES = {
    "normal": (N(0, 1), N(0.5, 0.3).logpdf),
    "vague normal": (N(0, 30), N(0.5, 0.2).logpdf),
    "weak data": (N(0, 1), N(0.5, 2).logpdf),
    "conflict": (N(0, 1), N(2.2, 0.3).logpdf),
    "Cauchy prior": (stats.cauchy(0, 0.707), stats.t(9, 0.8, 0.35).logpdf),
    "Student prior": (stats.t(4), N(-1, 0.6).logpdf),
    "Laplace prior": (stats.laplace(0, 0.5), N(0.4, 0.4).logpdf),
    "logistic prior": (stats.logistic(), stats.gumbel_r(1, 0.7).logpdf),
    "one-sided data": (N(0, 2), build_log_probit(3, 0.5)),
    "two modes": (N(0, 2), build_log_mixture((0.6, N(-1, 0.4)), (0.4, N(1.2, 0.5)))),
    "outlying data": (N(0, 3), stats.cauchy(1, 0.4).logpdf),
    "proportion": (stats.beta(2, 2), stats.beta(14, 4).logpdf),
    "no successes": (stats.beta(0.5, 0.5), lambda p: 10 * np.log1p(-p)),
    "correlation": (stats.uniform(-1, 2), lambda r: N.logpdf(np.arctanh(r), 0.6, 0.3)),
    "rate": (stats.gamma(2), stats.gamma(9, scale=0.25).logpdf),
    "scale near zero": (
        stats.halfcauchy(0, 5),
        lambda s: -3.5 * np.log(s**2 + 120) - 280 / (s**2 + 120),
    ),
    "scale": (stats.lognorm(1), lambda s: -12 * np.log(s) - 9 / s**2),
    "variance part": (stats.expon(), lambda v: -4 * np.log(v + 0.3) - 2.5 / (v + 0.3)),
}


def solve_posterior(prior, log_likelihood):
    """Return the posterior quantile function and the log ratio, by the midpoint rule."""
    u = np.linspace(0, 1, 1_000_001)
    log_likelihoods = log_likelihood(prior.ppf((u[1:] + u[:-1]) / 2))
    cumulative = np.concatenate([[0], np.exp(log_likelihoods - log_likelihoods.max()).cumsum()])
    evidence = np.log(cumulative[-1] / len(log_likelihoods)) + log_likelihoods.max()
    return (
        lambda p: prior.ppf(np.interp(p, cumulative / cumulative[-1], u)),
        lambda x: log_likelihood(x) - evidence,
    )


def build_inference_data(posterior, prior):
    groups = {"posterior": {"psi": posterior}, "prior": {"psi": prior}}
    return arviz.from_dict(**groups) if arviz.__version__ < "1" else arviz.from_dict(groups)


def run_peer(data, value):
    try:
        if arviz.__version__ < "1":
            return np.log(arviz.bayes_factor(data, "psi", ref_val=value)["BF01"])
        return np.log(float(arviz.bayes_factor(data, "psi", value)["psi"].sel(bf_type="BF01")))
    except ValueError:
        return np.inf


def run_rbjax(data, value):
    return rb.from_draws(data).log_ratio(value)


def measure_time(function, *args):
    start = time.thread_time()
    function(*args)
    return time.thread_time() - start


def compare_methods(prior, log_likelihood, repeat_count, rng):
    quantile, log_ratio = solve_posterior(prior, log_likelihood)
    values = quantile(QUANTILES)
    errors, times, covered = [], [], []
    for _ in range(repeat_count):
        posterior = quantile(rng.random((CHAIN_COUNT, DRAW_COUNT)))
        data = build_inference_data(
            posterior, prior.rvs((CHAIN_COUNT, DRAW_COUNT), random_state=rng)
        )
        assessment = rb.from_draws(data).assess(values)
        with_known_prior = rb.from_draws(posterior, prior).assess(values).log_ratio
        peer_result = [run_peer(data, float(value)) for value in values]
        errors.append(
            np.array([peer_result, assessment.log_ratio, with_known_prior]) - log_ratio(values)
        )
        covered += list((abs(errors[-1][1]) <= assessment.error)[assessment.settled])
        times.append(
            [measure_time(method, data, float(values[3])) for method in (run_peer, run_rbjax)]
        )
    # Both are compared at the values that rbjax settles; the table shows how many those are.
    errors = np.moveaxis(errors, 1, 0).reshape(3, -1)
    settled = ~np.isnan(errors).any(0)
    rms = np.sqrt((errors[:, settled] ** 2).mean(1))
    return *rms, settled.mean(), np.mean(covered), *np.median(times, 0)


def main(repeat_count):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("| Shape | ArviZ error | Ours | Ratio | Ours, prior known | Settled | Covered ", end="")
    print("| ArviZ, ms | Ours | Ratio |\n|---|" + "--:|" * 9)
    ratios = []
    for seed, (name, shape) in enumerate(SHAPES.items()):
        row = compare_methods(*shape, repeat_count, np.random.default_rng(seed))
        peer_error, rbjax_error, with_known_prior, settled, covered, peer_time, rbjax_time = row
        ratios.append((rbjax_error / peer_error, rbjax_time / peer_time))
        print(
            f"| {name} | {peer_error:.3f} | {rbjax_error:.3f} | {ratios[-1][0]:.2f} "
            f"| {with_known_prior:.3f} | {settled:.0%} | {covered:.0%} | {1e3 * peer_time:.1f} "
            f"| {1e3 * rbjax_time:.1f} | {ratios[-1][1]:.2f} |",
            flush=True,
        )
    medians = map(statistics.median, zip(*ratios, strict=True))
    print("| Median | | | {:.2f} | | | | | | {:.2f} |".format(*medians))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 30)
