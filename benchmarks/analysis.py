"""A whole analysis by rbjax, beside compiled NUTS and `arviz.bayes_factor`.

Each way runs in a process of its own. Cold is from the start of that process to its first answer;
warm is the median of later runs. The peer is given its best of four ways to run four chains.
Compilation is the time to trace, lower and compile under `jit`: the analysis, and one chain.

Usage: python benchmarks/analysis.py [CASE ...]
"""

import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

CHAINS, STEPS, REPEATS = 4, 1000, 9
PEERS = "vectorized", "sequential", "parallel", "threads"


def ours(case, way="eager"):
    import jax

    import rbjax as rb

    model, data = rb.from_numpyro(case.model, **case.arguments)

    def analyse(data, method=None):
        belief = rb.infer(model, data, case.psi, method=method)
        results = belief.lrse, belief.plausible_region(), belief.credible_region(0.95)
        return belief.assess(case.null).log_ratio, results

    if way == "eager":
        return lambda seed: analyse(data), None
    jax.config.update("jax_enable_x64", True)
    method = rb.infer(model, data, case.psi).method
    compiled, seconds = time_compilation(lambda data: analyse(data, method), data)
    return lambda seed: jax.block_until_ready(compiled(data)), seconds


def time_compilation(function, argument):
    import jax

    start = time.perf_counter()
    return jax.jit(function).lower(argument).compile(), time.perf_counter() - start


def peer(case, way):
    import arviz
    import jax
    import numpy as np
    from numpyro.infer import MCMC, NUTS, Predictive

    def chain(key):
        posterior_key, prior_key = jax.random.split(key)
        sampler = MCMC(NUTS(case.model), num_warmup=STEPS, num_samples=STEPS, progress_bar=False)
        sampler.run(posterior_key, **case.arguments)
        prior = Predictive(case.model, num_samples=STEPS, return_sites=[case.psi], parallel=True)
        return sampler.get_samples()[case.psi], prior(prior_key, **case.arguments)[case.psi]

    # Compiled once, and not in each thread.
    compiled, seconds = (
        time_compilation(chain, jax.random.key(0)) if way == "threads" else (None, None)
    )

    def in_threads(keys):
        with ThreadPoolExecutor(CHAINS) as pool:
            return np.stack(list(pool.map(lambda key: np.asarray(compiled(key)), list(keys))), 1)

    run = {
        "vectorized": jax.jit(jax.vmap(chain)),
        "sequential": jax.jit(lambda keys: jax.lax.map(chain, keys)),
        "parallel": jax.pmap(chain),
        "threads": in_threads,
    }[way]

    def analyse(seed):
        posterior, prior = map(np.asarray, run(jax.random.split(jax.random.key(seed), CHAINS)))
        draws = arviz.from_dict(posterior={"psi": posterior}, prior={"psi": prior})
        return np.log(arviz.bayes_factor(draws, "psi", ref_val=case.null)["BF01"]), None

    return analyse, seconds


def measure(name, way, started):
    from models import CASES

    analyse, compilation = (peer if way in PEERS else ours)(CASES[name], way)
    answers, times = [float(analyse(0)[0])], []
    cold = time.time() - started
    for seed in range(1, REPEATS + 1):
        start = time.perf_counter()
        answers.append(float(analyse(seed)[0]))
        times.append(time.perf_counter() - start)
    return {
        "cold": cold,
        "warm": statistics.median(times),
        "answers": answers,
        "compilation": compilation,
    }


def in_process(name, way):
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": str(CHAINS if way == "parallel" else 1)}
    command = [sys.executable, __file__, "--measure", name, way, str(time.time())]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main(names):
    import oracles
    from models import CASES

    print("| Model | Peer warm, ms | Eager | Ratio | Under jit | Ratio ", end="")
    print("| Peer cold, s | Eager | Ratio | Peer compilation, s | Ours | Ratio ", end="")
    print("| Peer error | Ours |\n|---|" + "--:|" * 13)
    ratios = []
    for name in names or CASES:
        truth = oracles.log_ratio(CASES[name])
        eager, jitted, *peers = (in_process(name, way) for way in ("eager", "jit", *PEERS))
        warm, cold = (min(run[key] for run in peers) for key in ("warm", "cold"))
        errors = [
            statistics.fmean((a - truth) ** 2 for run in runs for a in run["answers"]) ** 0.5
            for runs in (peers, [eager], [jitted])
        ]
        compilation = peers[PEERS.index("threads")]["compilation"]
        pairs = (warm, eager["warm"]), (warm, jitted["warm"]), (cold, eager["cold"])
        ratios.append([a / b for a, b in (*pairs, (compilation, jitted["compilation"]))])
        print(
            f"| {name} | {1e3 * warm:.0f} | {1e3 * eager['warm']:.1f} | {ratios[-1][0]:.1f} "
            f"| {1e3 * jitted['warm']:.1f} | {ratios[-1][1]:.1f} "
            f"| {cold:.1f} | {eager['cold']:.1f} | {ratios[-1][2]:.1f} "
            f"| {compilation:.1f} | {jitted['compilation']:.1f} | {ratios[-1][3]:.2f} "
            f"| {errors[0]:.2f} | {max(errors[1:]):.0e} |",
            flush=True,
        )
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print("| Geometric mean | | | {:.1f} | | {:.1f} | | | {:.1f} | | | {:.2f} | | |".format(*means))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(sys.argv[2], sys.argv[3], float(sys.argv[4]))))
    else:
        main(sys.argv[1:])
