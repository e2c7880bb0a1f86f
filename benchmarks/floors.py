"""The two hottest kernels, beside the time that their bare arithmetic takes on this machine.

The rate of a special function is the best of its plain sums over arrays of several sizes, on one
thread and on two. A floor counts only the special functions of the likelihood terms, and for the
grid its matrix product and one exponential for each node.

Usage: python benchmarks/floors.py
"""

import functools
import itertools
import timeit
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import surface_models as models
import surface_studies as studies

import rbjax as rb
from rbjax.density.level_sets import evaluate_log_density
from rbjax.model.structure import build_problem

CALL_COUNT = 16


def measure_min_time(call):
    call()
    return min(timeit.repeat(call, number=1, repeat=15))


def measure_best_rate(function, shapes, dtype=float):
    """Return seconds per element of `function(a, b)`, for a [m, k] and b [k, n]."""
    compiled, rates = jax.jit(function), []

    def run_calls(pool, a, b):
        list(pool.map(lambda _: compiled(a, b).block_until_ready(), range(CALL_COUNT)))

    for (m, k, n), thread_count in itertools.product(shapes, (1, 2)):
        a, b = (jnp.asarray(np.random.default_rng(0).random(s), dtype) for s in [(m, k), (k, n)])
        with ThreadPoolExecutor(thread_count) as pool:
            rates.append(
                measure_min_time(functools.partial(run_calls, pool, a, b))
                / (CALL_COUNT * m * k * n)
            )
    return min(rates)


def measure_machine_rates():
    def measure_sum(special, dtype=float):
        shapes = [(64, 1, 1024), (512, 1, 1024), (2048, 1, 1024)]
        return measure_best_rate(lambda a, b: special(a + b).sum(1), shapes, dtype)

    rates = {
        "exp": measure_sum(jnp.exp),
        "log": measure_sum(jnp.log),
        "erfc": measure_sum(jax.lax.erfc),
    }
    rates["exp32"] = measure_sum(jnp.exp, np.float32)
    return rates | {"product": measure_best_rate(jnp.dot, [(256, 256, 256), (512, 512, 512)])}


def measure_density(model_and_data, rows):
    """Return seconds per likelihood term."""
    posterior = build_problem(*model_and_data, "psi").posterior
    x = 0.3 * np.random.default_rng(1).normal(size=(8192, len(posterior.continuous)))
    return measure_min_time(lambda: evaluate_log_density(posterior, x)) / len(x) / rows


def measure_grid(name, special_names, rates):
    """Return seconds per data set of a `Batch`, and the bound for `special_names` in each term."""
    model, draws, *_ = studies.DESIGNS[name]
    model, _ = rb.from_numpyro(model, np.ones(studies.ROWS))
    x = studies.map_chunks(lambda rng, _: draws(rng, studies.ROWS, 0.3), 2**17)
    batch = rb.Batch(model, "psi", lambda belief: belief.log_ratio(0.0))
    time = measure_min_time(lambda: batch({"x": x})) / len(x)
    (evaluator,) = batch._evaluators.values()
    grid = evaluator.stages[0].plan.grid
    direct_count, coefficients = len(grid.compression.direct_medians), grid.compression.coefficients
    lower_bound = direct_count * studies.ROWS * sum(rates[special] for special in special_names)
    lower_bound += grid.layout.knots.count * rates["exp"]
    lower_bound += 0 if grid.probes is None else len(grid.nodes.x) * rates["exp32"]
    return time, lower_bound + (0 if coefficients is None else coefficients.size * rates["product"])


def main():
    jax.config.update("jax_enable_x64", True)
    rates, results = measure_machine_rates(), {}
    print(", ".join(f"{name} {1e9 * rate:.2g} ns" for name, rate in rates.items()), end="\n\n")
    floods, votes = models.build_gumbel_floods(20), models.build_probit(3)
    errors = np.random.default_rng(2).logistic(size=1000)
    for name, model_and_data, rows, special_names in [
        ("gumbel_floods", floods.from_numpyro(floods.x), len(floods.x), ["exp"]),
        (
            "logistic_errors",
            rb.from_numpyro(models.define_logistic_errors, errors),
            1000,
            ["exp", "log"],
        ),
        ("probit", votes.from_numpyro(votes.x), len(votes.x), ["erfc", "log"]),
    ]:
        lower_bound = sum(rates[special] for special in special_names)
        results[f"Density, for each term | {name}"] = (
            measure_density(model_and_data, rows),
            lower_bound,
        )
    for name, special_names in [("logistic_errors", ["exp", "log"]), ("gamma_waits", [])]:
        results[f"Grid, for each data set | {name}"] = measure_grid(name, special_names, rates)
    print("| Kernel | Model | ns | Floor, ns | Over the floor |\n|---|---|--:|--:|--:|")
    for name, (time, lower_bound) in results.items():
        print(f"| {name} | {1e9 * time:.3g} | {1e9 * lower_bound:.3g} | {time / lower_bound:.1f} |")


if __name__ == "__main__":
    main()
