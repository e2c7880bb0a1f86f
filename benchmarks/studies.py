"""Replicates per second of a study, beside `jit(vmap(NUTS))` and specialised NumPy code.

Simulation is timed on every side. NumPy gets the coarsest grid that is accurate to 0.01 on 2,000
data sets, and the best of several chunk sizes on one thread or two. NUTS takes 500 + 2,000 steps,
and its time excludes the estimate of the ratio.

Usage: python benchmarks/studies.py [PART OF A NAME ...]
       python benchmarks/studies.py --memory
"""

import itertools
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS
from study_models import DESIGNS

import rbjax as rb

CHECKED_COUNT, CHAIN_COUNT = 2000, 16


def measure_rate(run, seconds=1.0):
    """Return the warm rate of `run(count)`, for a count that takes about `seconds`."""
    count = 1 << 17
    run(count)
    best = 0.0
    for _ in range(3):
        start = time.perf_counter()
        run(count)
        best = max(best, count / (time.perf_counter() - start))
        count = max(int(best * seconds), 1 << 17)
    return best


def compute_error(actual, expected):
    return (abs(actual - expected) / np.maximum(abs(expected) / 10, 1)).max()


def build_simulation(design):
    model, _ = rb.from_numpyro(design.model, **design.arguments)
    return rb.Simulation(model, design.psi, lambda b, _: b.log_ratio(0.0), given=design.truth)


def measure_numpy_rate(design, log_ratio):
    def run(count, chunk, threads):
        def run_chunk(seed):
            return log_ratio(design.simulate(np.random.default_rng(seed), chunk)).sum()

        with ThreadPoolExecutor(threads) as pool:
            return sum(pool.map(run_chunk, range(-(-count // chunk))))

    def measure_time(options):
        start = time.perf_counter()
        run(1 << 15, *options)
        return time.perf_counter() - start

    options = min(itertools.product([128, 512, 2048, 8192], [1, 2]), key=measure_time)
    return measure_rate(lambda count: run(count, *options))


def measure_nuts_rate(design):
    def run_chain(key, data):
        sampler = MCMC(NUTS(design.model), num_warmup=500, num_samples=2000, progress_bar=False)
        sampler.run(key, **{**design.arguments, **data})
        return sampler.get_samples()[design.psi]

    run, keys = jax.jit(jax.vmap(run_chain)), jax.random.split(jax.random.key(0), CHAIN_COUNT)
    for seed in (0, 1):
        start = time.perf_counter()
        run(keys, design.simulate(np.random.default_rng(seed), CHAIN_COUNT)).block_until_ready()
    return CHAIN_COUNT / (time.perf_counter() - start)


def main(parts):
    print("| Design | rbjax, per s | Set-up, s | NUTS | Ratio | NumPy | Ratio | Error | NumPy's |")
    print("|---|" + "--:|" * 8)
    for name, design in DESIGNS.items():
        if parts and not any(part in name for part in parts):
            continue
        start = time.perf_counter()
        simulation = build_simulation(design)
        simulation.run(1 << 17)
        setup, rbjax_rate = time.perf_counter() - start, measure_rate(simulation.run)
        data = design.simulate(np.random.default_rng(0), CHECKED_COUNT)
        expected = design.build_solver(12)(data)
        grids = (design.build_solver(resolution) for resolution in 0.5 * 1.1 ** np.arange(30))
        numpy_solver = next(grid for grid in grids if compute_error(grid(data), expected) <= 0.01)
        model, _ = rb.from_numpyro(design.model, **design.arguments)
        actual = rb.Batch(model, design.psi, lambda belief: belief.log_ratio(0.0))(data).values
        nuts_rate, numpy_rate = measure_nuts_rate(design), measure_numpy_rate(design, numpy_solver)
        print(
            f"| {name} | {rbjax_rate:,.0f} | {setup:.0f} | {nuts_rate:.0f} "
            f"| {rbjax_rate / nuts_rate:,.0f} | {numpy_rate:,.0f} | {rbjax_rate / numpy_rate:.2f} "
            f"| {compute_error(actual, expected):.0e} "
            f"| {compute_error(numpy_solver(data), expected):.0e} |",
            flush=True,
        )


def print_memory_usage():
    simulation = build_simulation(DESIGNS["logistic"])
    simulation.run(1 << 17)
    for count in (10**6, 10**7):
        start = time.perf_counter()
        actual = simulation.run(count)
        seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF)
        print(f"{count:,} replicates: {seconds:.1f} s, {peak.ru_maxrss / 1e6:.2f} GB at the peak")
        print(actual)


if __name__ == "__main__":
    print_memory_usage() if sys.argv[1:] == ["--memory"] else main(sys.argv[1:])
