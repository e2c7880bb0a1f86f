"""The calibration of `belief.error`, on random problems with known answers.

    python benchmarks/honesty.py [--seed 0] [--each 12] [--mode MODE] [FAMILY ...]

A problem's true error is the worst over values in the bulk and tails of its prior and posterior,
with the tolerance scaled as |log RB| / 10 beyond 10. It is silently wrong if that is above three
tolerances: the default target, or the reported error where that is larger. Under `jit` in float32
the reference is that of the rounded inputs, and a NaN counts as a rejection.

The modes are eager, float32, batch and compiled. In batch mode each family gives stacks of 200 data
sets to `rb.Batch`, and a problem is one row: the 8 unusual rows and 8 others are compared, at two
values of ψ. The reported error is the tolerance. Compiled mode does the same with `method=`, which
starts at the compiled engine.
"""

import argparse
import copy
import functools
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import honesty_awkward
import honesty_families
import honesty_singular
import honesty_stacks
import jax
import numpy as np
from honesty_draws import Family

import rbjax as rb

FAMILIES = honesty_families.FAMILIES | honesty_awkward.FAMILIES | honesty_singular.FAMILIES

BATCH_TOLERANCE = 0.01
# Each row of these takes a second or more, so their stacks hold only the rows that are compared.
EAGER_ROW_FAMILIES = {
    "coefficient of 5",
    "prediction from 10",
    "product of means",
    "signal weight",
    "signal location",
    "product at zero",
    "4 Laplace nuisances",
    "future value",
}
PLANNING_ROW_COUNT = 64
TITLES = {
    "eager": "Eager, float64",
    "float32": "Under jit, float32",
    "batch": "Rows of a Batch",
    "compiled": "Rows of a Batch, on the compiled engine",
}


class Outcome(NamedTuple):
    actual: float  # the true error, over the values that have a result
    reported_error: float  # NaN if the whole problem was rejected
    is_rejected: bool  # at any value
    target_error: float
    detail: str

    @property
    def is_covered(self) -> bool:
        return self.actual <= self.reported_error

    @property
    def is_wrong(self) -> bool:
        return self.actual > 3 * max(self.target_error, self.reported_error)


def make_generator(name: str, seed: int, index: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode()), index])


def draw_arguments(name: str, seed: int, index: int) -> dict[str, Any]:
    return FAMILIES[name].draw(make_generator(name, seed, index))


def round_to_float32(value: Any) -> np.ndarray:
    array = np.asarray(value)
    return array.astype(np.float32).astype(float)[()] if array.dtype.kind == "f" else value


@functools.cache
def _build_template(name: str) -> tuple[rb.Model, dict]:
    return rb.from_numpyro(FAMILIES[name].model, **draw_arguments(name, 0, 0))


def bind_arguments(name: str, arguments: dict[str, Any]) -> tuple[rb.Model, dict]:
    """Return the family's model with new leaves, so that nothing is compiled again."""
    template, data = _build_template(name)
    model = copy.copy(template)
    model.leaves = {key: np.asarray(arguments[key]) for key in template.leaves}
    return model, {site: np.asarray(arguments[site]) for site in data}


def compute_log_ratios(
    family: Family, model: rb.Model, data: dict, at: np.ndarray
) -> tuple[Any, Any]:
    belief = rb.infer(model, data, family.psi)
    return belief.log_ratio(at), belief.error


def run_trial(name: str, arguments: dict[str, Any], run: Callable, is_float32: bool) -> Outcome:
    family = FAMILIES[name]
    target_error = 1e-3 if family.parameters <= 2 else 1e-2
    arguments = (
        {key: round_to_float32(value) for key, value in arguments.items()}
        if is_float32
        else arguments
    )
    at, reference = family.solve(**arguments)
    at = round_to_float32(at) if is_float32 else at
    try:
        actual, reported_error = (
            np.asarray(x, float) for x in run(*bind_arguments(name, arguments), at)
        )
    except rb.Error as error:
        return Outcome(0.0, np.nan, True, target_error, str(error))
    with np.errstate(all="ignore"):
        return compare_ratios(at, actual, reference(at), float(reported_error), target_error)


def compare_ratios(
    at: np.ndarray,
    actual: np.ndarray,
    expected: np.ndarray,
    reported_error: float,
    target_error: float,
) -> Outcome:
    errors = np.nan_to_num(abs(actual - expected) / np.maximum(abs(expected) / 10, 1), nan=np.inf)
    errors[(actual == expected) | np.isnan(actual)] = 0
    i = errors.argmax()
    detail = f"at {at[i]:.9g}: {actual[i]:.8g}, not {expected[i]:.8g}; error {reported_error:.2g}"
    return Outcome(errors[i], reported_error, np.isnan(actual).any(), target_error, detail)


def run_problems(name: str, seed: int, count: int, is_float32: bool) -> list[Outcome]:
    run = functools.partial(compute_log_ratios, FAMILIES[name])
    run = jax.jit(run) if is_float32 else run
    return [run_trial(name, draw_arguments(name, seed, i), run, is_float32) for i in range(count)]


def run_stack(name: str, seed: int, index: int, is_compiled: bool = False) -> list[Outcome]:
    """Return the outcomes of one stack's unusual rows, and of as many others.

    For an even index the batch is planned on typical rows alone, so no pilot row is unusual.
    """
    rng = make_generator(name, seed, index)
    if name in honesty_stacks.FAMILIES:
        stack = honesty_stacks.FAMILIES[name](rng)
    else:
        stack = honesty_stacks.simulate_stack(rng, FAMILIES[name], FAMILIES[name].draw(rng))
    others = np.setdiff1d(np.arange(honesty_stacks.ROW_COUNT), stack.unusual_indices)
    indices = np.r_[stack.unusual_indices, rng.choice(others, len(stack.unusual_indices), False)]
    if name in EAGER_ROW_FAMILIES:
        stack = stack._replace(data={key: x[indices[::-1]] for key, x in stack.data.items()})
        indices, others = np.arange(len(indices)), np.arange(len(indices) // 2)

    def get_rows(indices: Any) -> dict[str, np.ndarray]:
        return {key: array[indices] for key, array in stack.data.items()}

    try:
        method = (
            rb.infer(stack.model, get_rows(others[0]), stack.psi).method if is_compiled else None
        )
        batch = rb.Batch(
            stack.model,
            stack.psi,
            lambda belief: belief.log_ratio(stack.values),
            tolerance=BATCH_TOLERANCE,
            method=method,
        )
        if index % 2 == 0 and name not in EAGER_ROW_FAMILIES:
            batch(get_rows(others[:PLANNING_ROW_COUNT]))
        scores = batch(stack.data)
    except rb.Error as error:
        return [Outcome(0.0, np.nan, True, BATCH_TOLERANCE, str(error))] * len(indices)
    outcomes = []
    for i in indices.tolist():
        reported_error = np.nan if i in scores.failures else BATCH_TOLERANCE
        with np.errstate(all="ignore"):
            expected = stack.compute_reference(stack.values, **get_rows(i))
            outcome = compare_ratios(
                stack.values, scores.values[i], expected, reported_error, BATCH_TOLERANCE
            )
        outcomes.append(
            outcome._replace(detail=f"row {i} {scores.failures.get(i, outcome.detail)}")
        )
    return outcomes


def print_summary(label: str, outcomes: list[Outcome], seconds: float) -> tuple[float, float, int]:
    """Print a row. Return the fractions covered and rejected, and the number silently wrong."""
    accepted = [outcome for outcome in outcomes if outcome.reported_error == outcome.reported_error]
    coverage = np.mean([outcome.is_covered for outcome in accepted]) if accepted else np.nan
    rejection_rate, wrong_count = (
        np.mean([outcome.is_rejected for outcome in outcomes]),
        sum(o.is_wrong for o in accepted),
    )
    worst = max((outcome.actual for outcome in accepted), default=np.nan)
    print(
        f"{label:20}{len(outcomes):9}{len(accepted):9}{coverage:9.1%}{rejection_rate:9.1%}{wrong_count:7}"
        f"{worst:13.1e}{seconds:9.1f}",
        flush=True,
    )
    return coverage, rejection_rate, wrong_count


def print_table(mode: str, options: argparse.Namespace) -> bool:
    is_float32, is_batch = mode == "float32", mode in ("batch", "compiled")
    names = [*(honesty_stacks.FAMILIES if is_batch else ()), *FAMILIES]
    print(f"\n{TITLES[mode]}")
    print(f"{'':20} problems answered   within  refused  wrong  worst error  seconds")
    all_outcomes, first_start = [], time.perf_counter()
    for name in names:
        if not any(part in name for part in options.families or [""]):
            continue
        start = time.perf_counter()
        if is_batch:
            stacks = range(options.stacks)
            outcomes = [
                o for i in stacks for o in run_stack(name, options.seed, i, mode != "batch")
            ]
        else:
            outcomes = run_problems(name, options.seed, options.each, is_float32)
        print_summary(name, outcomes, time.perf_counter() - start)
        all_outcomes += outcomes
        for i, outcome in enumerate(outcomes if options.verbose else ()):
            if outcome.actual > outcome.reported_error or (outcome.is_rejected and not is_float32):
                print(f"    #{i}{' WRONG' * int(outcome.is_wrong)} {outcome.detail}")
    coverage, rejection_rate, wrong_count = print_summary(
        "all", all_outcomes, time.perf_counter() - first_start
    )
    return not wrong_count and (is_float32 or (coverage >= 0.95 and rejection_rate < 0.02))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", help="parts of names; by default all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--each", type=int, default=12, help="problems in each family")
    parser.add_argument("--stacks", type=int, default=1, help="stacks in each family")
    parser.add_argument("--mode", choices=list(TITLES), help="by default eager and float32")
    parser.add_argument("--verbose", action="store_true", help="list the failures")
    options = parser.parse_args()
    modes = [options.mode] if options.mode else ["eager", "float32"]
    is_met = [print_table(mode, options) for mode in modes]
    sys.exit(0 if all(is_met) else "A target was missed.")


if __name__ == "__main__":
    main()
