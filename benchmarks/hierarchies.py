"""The calibration of `belief.error` on random hierarchical problems with exact references.

    python benchmarks/hierarchies.py [--seed 0] [--each 7] [--sampling] [FAMILY ...]

A problem's true error is the worst over values up to 6 posterior standard deviations from the mean,
with the tolerance scaled as |log RB| / 10 beyond 10. It is silently wrong if that is above three
times the reported error, and above 0.03. `--sampling` bypasses the planner.
"""

import argparse
import time
import zlib

import numpy as np
from hierarchy_families import FAMILIES

import rbjax as rb

OFFSETS = np.array([-6.0, -4, -2, -1, 0, 1, 2, 4, 6])
REFERENCE_ERROR = 0.002


def run_problem(problem, method):
    """Return the true error, the reported error and the CPU time. A refusal gives NaN errors."""
    values, expected = problem.compute_reference(OFFSETS)
    start = time.process_time()
    try:
        belief = rb.infer(
            *rb.from_numpyro(problem.model, *problem.arguments), problem.psi, method=method
        )
        errors = abs(belief.log_ratio(values) - expected) / np.maximum(abs(expected) / 10, 1)
    except rb.AccuracyError:
        return np.nan, np.nan, time.process_time() - start
    return errors.max(), float(belief.error), time.process_time() - start


def print_row(label, outcomes):
    actual, reported, seconds = np.transpose(outcomes)
    is_wrong = actual > np.maximum(3 * reported, 0.03)
    print(
        f"| {label} | {len(actual)} | {(actual <= reported + REFERENCE_ERROR).sum()} "
        f"| {np.isnan(actual).sum()} | {is_wrong.sum()} | {np.fmax.reduce(actual):.3f} "
        f"| {np.fmax.reduce(reported):.3f} | {np.median(seconds):.1f} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--each", type=int, default=7)
    parser.add_argument("--sampling", action="store_true")
    arguments = parser.parse_args()
    method, outcomes = rb.Method(sampling=True) if arguments.sampling else None, []
    print("| Family | Problems | Within the error | Refused | Wrong | Largest error ", end="")
    print("| Largest reported | Median CPU s |\n|---|" + "--:|" * 7)
    for name in arguments.families:
        generator = np.random.default_rng([arguments.seed, zlib.crc32(name.encode())])
        outcomes += [run_problem(FAMILIES[name](generator), method) for _ in range(arguments.each)]
        print_row(name, outcomes[-arguments.each :])
    print_row("All", outcomes)


if __name__ == "__main__":
    main()
