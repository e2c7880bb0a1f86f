"""`surface.py`: simulation studies.

The peer simulates with NumPy, and integrates by a trapezoid rule on a grid that is about as coarse
as an error of 0.01 allows, in chunks on two threads. Errors of means include those of simulation.
"""

import functools
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import surface_models as models
from scipy import special
from surface_entries import Trial, register_entry

import rbjax as rb

ROWS, CHUNK_SIZE = 20, 1024


def map_chunks(function, count):
    """Return the rows that `function(generator, start)` gives for each chunk."""
    starts = range(0, count, CHUNK_SIZE)
    with ThreadPoolExecutor(2) as pool:
        return np.concatenate(
            list(pool.map(lambda i: function(np.random.default_rng(i), i), starts))
        )


def normalize_terms(terms, log_weights):
    terms -= terms.max(1, keepdims=True)
    return terms - np.log(np.exp(terms) @ np.exp(log_weights))[:, None]


def build_grid(radius, step):
    """Return a grid with 0 in the middle, and its log weights under a standard normal."""
    points = step * np.arange(-int(radius / step), int(radius / step) + 1)
    return points, np.log(step / (2 * np.pi) ** 0.5) - points**2 / 2


def compute_logistic_ratios(x, step):
    """Return [data set, point]: log RB of `logistic_errors`, with one log for each 20 rows."""
    points, log_weights = build_grid(5, step)
    numerators, factors = np.exp(x.T)[..., None], np.exp(-points)
    terms = np.zeros((len(x), len(points))) - x.shape[1] * points
    for part in numerators.reshape(-1, ROWS, len(x), 1):
        terms -= 2 * np.log((1 + part * factors).prod(0))
    return normalize_terms(terms, log_weights)


def compute_gamma_ratios(x, step):
    """Return log RB of `gamma_waits`, by one matrix product on a grid scaled by the mean."""
    (points, log_weights), n = build_grid(4.2, step), x.shape[1]
    shapes, means = np.exp(points), np.log(x.mean(1))[:, None]
    nodes, weights = special.roots_hermitenorm(max(3, int(0.2 / step**2)))
    u = np.log(special.gammaincinv(n * shapes, special.ndtr(nodes[:, None])) / n)
    priors = np.tensordot(weights, np.exp(-((u[:, None] - means) ** 2) / 2), 1)
    rest = special.gammaln(n * shapes) - n * special.gammaln(shapes) - n * shapes * np.log(n)
    terms = n * shapes * (np.log(x).mean(1)[:, None] - means) + rest + np.log(priors)
    return normalize_terms(terms, log_weights)


def draw_logistic(rng, rows, truth):
    return truth + rng.logistic(size=(CHUNK_SIZE, rows))


def draw_gamma(rng, rows, truth):
    return rng.standard_gamma(np.exp(truth), (CHUNK_SIZE, rows)) / rng.lognormal(
        size=(CHUNK_SIZE, 1)
    )


DESIGNS = {
    "logistic_errors": (models.define_logistic_errors, draw_logistic, compute_logistic_ratios, 0.5),
    "gamma_waits": (models.build_gamma_waits().model, draw_gamma, compute_gamma_ratios, 0.3),
}


def select_ratio_at_zero(ratios):
    return ratios[:, ratios.shape[1] // 2]


def build_simulation(name, setting):
    (model, draws, ratios, step), rows = DESIGNS[name], ROWS * setting.rows
    model, _ = rb.from_numpyro(model, np.ones(rows))
    get_simulation = functools.cache(
        lambda: rb.Simulation(model, "psi", lambda b, _: b.log_ratio(0.0), given=0.3)
    )

    def run_numpy(count, step=step / setting.rows**0.5):
        return map_chunks(
            lambda rng, _: select_ratio_at_zero(ratios(draws(rng, rows, 0.3), step)), count
        ).mean()

    count = 2**18 * setting.replicates
    truth = functools.partial(run_numpy, 2**17, step / 3 / setting.rows**0.5)
    return Trial(count, lambda count: get_simulation().run(count).mean, {"NumPy": run_numpy}, truth)


def build_batch(name, setting):
    model, draws, ratios, step = DESIGNS[name]
    batch = rb.Batch(rb.from_numpyro(model, np.ones(ROWS))[0], "psi", lambda b: b.log_ratio(0.0))
    x = map_chunks(lambda rng, _: draws(rng, ROWS, 0.3), 2**16 * setting.replicates)

    def run_numpy(x, step=step):
        return map_chunks(
            lambda _, i: select_ratio_at_zero(ratios(x[i : i + CHUNK_SIZE], step)), len(x)
        )

    return Trial(
        x, lambda x: batch({"x": x}).values, {"NumPy": run_numpy}, lambda: run_numpy(x, step / 4)
    )


for name in DESIGNS:
    register_entry(f"Simulation: {name}", "NumPyro", "rows replicates")(
        functools.partial(build_simulation, name)
    )
    register_entry(f"Batch: {name}", "NumPyro", "replicates")(functools.partial(build_batch, name))


def build_model(rows=ROWS):
    return rb.from_numpyro(models.define_logistic_errors, np.zeros(rows))[0]


def estimate_mean(score, count, step, truth=None, rows=ROWS):
    """Average `score(points, log ratios, posterior masses, true values)` for logistic errors."""
    points, log_weights = build_grid(5, step)

    def score_chunk(rng, _):
        psi = rng.normal(size=(CHUNK_SIZE, 1)) if truth is None else np.full((CHUNK_SIZE, 1), truth)
        ratios = compute_logistic_ratios(draw_logistic(rng, rows, psi), step)
        return score(points, ratios, np.exp(ratios + log_weights), psi)

    return map_chunks(score_chunk, count).mean(0)


def register_study(name, run_rbjax, peer, step):
    """Register a call that plans, compiles and runs. `peer` takes a count and a grid step."""

    @register_entry(name, "NumPyro", "replicates")
    def build(setting):
        model, count = build_model(), 2**14 * setting.replicates
        peers = {"NumPy": lambda count: peer(count, step)}
        return Trial(
            count, lambda count: run_rbjax(model, count), peers, lambda: peer(2**17, step / 2)
        )


def estimate_evidence_rate(truth, count, step, rows=ROWS):
    return estimate_mean(
        lambda _, ratios, *rest: select_ratio_at_zero(ratios) > 0, count, step, truth, rows
    )


def compute_divergences(points, ratios, masses, psi):
    return (masses * ratios).sum(1)


def compute_squared_errors(points, ratios, masses, psi):
    return (np.stack([masses @ points, points[ratios.argmax(1)]], 1) - psi) ** 2


def compute_coverage(points, ratios, masses, psi):
    level = np.take_along_axis(
        ratios,
        np.searchsorted(points, psi - (points[1] - points[0]) / 2).clip(0, len(points) - 1),
        1,
    )
    return np.stack([(masses * (ratios > level)).sum(1) < 0.95, level[:, 0] > 0], 1)


OBSERVED = np.random.default_rng(12).logistic(1.5, size=ROWS)


def estimate_tail_probability(count, step):
    ratios = compute_logistic_ratios(OBSERVED[None], step)
    level = compute_divergences(None, ratios, np.exp(ratios + build_grid(5, step)[1]), None)
    return estimate_mean(lambda *arguments: compute_divergences(*arguments) >= level, count, step)


register_study(
    "study of divergence and posterior_mean",
    lambda model, n: (
        rb.study(
            model,
            "psi",
            lambda b, _: (rb.studies.divergence(b), rb.studies.posterior_mean(b)),
            replicates=n,
        ).mean
    ),
    functools.partial(estimate_mean, compute_divergences),
    0.4,
)
register_study(
    "bias_against and bias_in_favor",
    lambda model, n: (
        rb.bias_against(model, "psi", 0.0, replicates=n).mean,
        rb.bias_in_favor(model, "psi", 0.0, 1.0, replicates=n).mean,
    ),
    lambda *arguments: [
        abs((truth == 0) - estimate_evidence_rate(truth, *arguments)) for truth in (0, -2, -1, 1, 2)
    ][0],
    0.5,
)
register_study(
    "coverage",
    lambda model, n: rb.studies.coverage(model, "psi", replicates=n).mean["credible"]["coverage"],
    lambda *arguments: estimate_mean(compute_coverage, *arguments)[0],
    0.02,
)
register_study(
    "risk and unbiasedness",
    lambda model, n: (
        rb.studies.risk(model, "psi", estimators=["mean", "lrse"], replicates=n).mean["mean"],
        rb.studies.unbiasedness(model, "psi", estimators=["mean", "lrse"], replicates=n).mean,
    ),
    lambda *arguments: [estimate_mean(compute_squared_errors, *arguments)[0] for _ in range(2)][0],
    0.05,
)
register_study(
    "conflict",
    lambda model, n: rb.studies.conflict(model, {"x": OBSERVED}, "psi", replicates=n).mean,
    estimate_tail_probability,
    0.4,
)
register_study(
    "sample_size",
    lambda _, n: (
        rb.studies.sample_size(
            build_model, "psi", 0.0, sizes=[20, 40], against=0.12, replicates=n
        ).n
    ),
    lambda n, step: next(
        rows
        for rows in (20, 40)
        if estimate_evidence_rate(0, n, step / (rows / ROWS) ** 0.5, rows) > 0.88
    ),
    0.5,
)


@register_entry("load", "eager", "replicates")
def load_checkpoint(setting):
    directory = tempfile.TemporaryDirectory()
    options = {"replicates": 2**16 * setting.replicates, "keep": True, "checkpoint": directory.name}
    result = rb.study(build_model(), "psi", lambda belief, psi: belief.log_ratio(psi), **options)
    return Trial(0, lambda _: rb.load(directory.name).mean, compute_reference=lambda: result.mean)


@register_entry("expectation", "jit grad")
def build_expectation(setting):
    def run_rbjax(prior_sd):
        def model(prior_sd, x):
            psi = models.sample("psi", models.dist.Normal(0.0, prior_sd))
            models.sample("x", models.dist.Logistic(psi, 1.0), obs=x)

        model_and_data = rb.from_numpyro(model, prior_sd, np.zeros(ROWS))[0]
        return rb.studies.expectation(
            model_and_data, "psi", lambda b, psi: b.log_ratio(psi), replicates=CHUNK_SIZE
        )

    peers = {"NumPy": lambda _: estimate_mean(compute_divergences, CHUNK_SIZE, 0.4)}
    return Trial(1.0, run_rbjax, peers, lambda: estimate_mean(compute_divergences, 2**17, 0.2))
