"""Every public function, through each interface, beside its fastest fair peer.

Each line runs in a process of its own, on JAX's default device. Cold is the first call, and warm
the median of later ones. The peer runs after rbjax in the same process, and where it has several
variants the fastest counts. `vmap` is timed for each of 16 data sets. The peer of `grad` is the
jitted value, so its ratio should be 1/3 or more. "Grows" is the warm time over that at the usual
size, and "Compiles" counts compilations in warm calls. Memory is the process's peak on the host.
Errors are absolute, and in proportion beyond 10.

Usage: python benchmarks/surface.py [--usual] [PART OF A NAME ...]
"""

import functools
import json
import resource
import statistics
import subprocess
import sys
import time

import jax
import numpy as np
import surface_decisions  # noqa: F401
import surface_inference  # noqa: F401
import surface_regression  # noqa: F401
import surface_studies  # noqa: F401
from surface_entries import ENTRIES, Setting

BATCH_SIZE = 16
COLUMNS = (
    "Call", "Interface", "Size", "Cold, s", "Warm, ms", "Grows", "Compiles", "GB", "Error",
    "Peer", "Cold, s", "Warm, ms", "Error", "Ratio",
)  # fmt: skip


def measure_call(call):
    """Return cold and warm seconds, the warm compilation count, and each result's first leaf."""
    times, results, compiled = [], [], []

    def record_compilation(event, duration, **details):
        if times and event.endswith("backend_compile_duration"):
            compiled.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    while len(times) < 2 or (sum(times[1:]) < 1.5 and len(times) < 40):
        start = time.perf_counter()
        result = jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
        results.append(np.asarray(jax.tree.leaves(result)[0]))
    jax.monitoring.unregister_event_duration_listener(record_compilation)
    return times[0], statistics.median(times[1:]), len(compiled), results


def compute_error(results, expected):
    if expected is None:
        return None
    worst = [
        (abs(result - expected) / np.maximum(abs(expected) / 10, 1)).max() for result in results
    ]
    return float(np.mean(np.square(worst)) ** 0.5)


def build_call(interface, run_rbjax, x):
    """Return a function of no arguments, whose first leaf is the result for `x`."""
    if interface == "vmap":
        stack = np.multiply.outer(1 + np.arange(BATCH_SIZE) / 100, x)

        def run_batch(stack):
            output = jax.vmap(run_rbjax)(stack)
            return jax.tree.leaves(output)[0][0], output

        return functools.partial(jax.jit(run_batch), stack)
    if interface == "grad":

        def compute_total(x):
            first = jax.tree.leaves(run_rbjax(x))[0]
            return first.sum(), first

        compiled = jax.jit(jax.grad(compute_total, has_aux=True))
        return lambda: compiled(x)[::-1]
    function = jax.jit(run_rbjax) if interface == "jit" else run_rbjax
    return lambda: function(x)


def measure_entry(name, interface, axis):
    setting = Setting(interface, **{axis: 10} if axis else {})
    jax.config.update("jax_enable_x64", setting.is_traced)
    trial = ENTRIES[name].build(setting)
    cold, warm, compilation_count, results = measure_call(
        build_call(interface, trial.run_rbjax, trial.x)
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    expected = trial.compute_reference and trial.compute_reference()
    output = {
        "cold": cold,
        "warm": warm / (BATCH_SIZE if interface == "vmap" else 1),
        "compiles": compilation_count,
    }
    output |= {"peak": peak, "error": compute_error(results[:1], expected)}
    peers = trial.peers if interface == ENTRIES[name].interfaces[0] else {}
    if interface == "grad":
        value = jax.jit(lambda x: jax.tree.leaves(trial.run_rbjax(x))[0])
        peers = {"its value": value}
    runs = {label: measure_call(lambda peer=peer: peer(trial.x)) for label, peer in peers.items()}
    if runs:
        label = min(runs, key=lambda label: runs[label][1])
        first = min(run[0] for run in runs.values())
        output["peer"] = label, first, runs[label][1], compute_error(runs[label][3], expected)
    return output


def measure_in_subprocess(*line):
    command = [sys.executable, __file__, "--measure", *line]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        print(f"{line} failed:", *process.stderr.splitlines()[-8:], sep="\n", file=sys.stderr)
        return None
    return json.loads(process.stdout.splitlines()[-1])


def format_optional(value, format_spec):
    return "" if value is None else format(value, format_spec)


def format_figure(value):
    return f"{float(f'{value:.2g}'):,g}" if value < 100 else f"{value:,.0f}"


def format_row(name, interface, axis, output, baseline):
    cells = [name, interface, f"{axis} × 10" if axis else "", format_figure(output["cold"])]
    cells += [
        format_figure(1e3 * output["warm"]),
        format_figure(output["warm"] / baseline["warm"]) if axis else "",
    ]
    cells += [
        output["compiles"] or "",
        f"{output['peak']:.1f}",
        format_optional(output["error"], ".0e"),
    ]
    if peer := output.get("peer", baseline.get("peer")):
        label, cold, warm, peer_error = peer
        cells += [
            label,
            format_figure(cold),
            format_figure(1e3 * warm),
            format_optional(peer_error, ".0e"),
        ]
        cells += [format_figure(warm / output["warm"])]
    return "| " + " | ".join(map(str, cells + [""] * (len(COLUMNS) - len(cells)))) + " |"


def main(parts, is_baseline_only):
    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * 3 + "|--:" * (len(COLUMNS) - 3) + "|")
    has_failed = False
    for name, entry in ENTRIES.items():
        if parts and not any(part in name for part in parts):
            continue
        lines = [(interface, "") for interface in entry.interfaces]
        lines += [(entry.interfaces[0], axis) for axis in entry.axes if not is_baseline_only]
        baseline = None
        for interface, axis in lines:
            if (output := measure_in_subprocess(name, interface, axis)) is None:
                has_failed = True
                break
            baseline = baseline or output
            print(format_row(name, interface, axis, output, baseline), flush=True)
    return has_failed


if __name__ == "__main__":
    arguments = sys.argv[1:]
    if arguments[:1] == ["--measure"]:
        print(json.dumps(measure_entry(*arguments[1:])))
    else:
        sys.exit(main([part for part in arguments if part != "--usual"], "--usual" in arguments))
