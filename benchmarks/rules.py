"""Cell masses and Bayes rules over ten widths for 10,000 data sets, beside vectorised NumPy.

Both sides give the log masses of 1,024 cells and two tails, and the rule at each width.
The peer integrates each cell by Gauss-Legendre in logs, with the fewest nodes that meet 0.001.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

import rbjax as rb

DATA_SET_COUNT, CELL_COUNT, CHUNK_SIZE = 10_000, 1024, 50
MULTIPLES = 2 ** np.arange(10)[::-1]


class Case(NamedTuple):
    log_prior: Callable
    log_likelihood: Callable  # (array module, values [...], one data set or a batch)
    support: object
    span: tuple[float, float]
    tails: tuple[float, float]  # the integration limits of the peer
    data: np.ndarray


def evaluate_binomial(xp, p, data):
    return data[..., :1] * xp.log(p) + data[..., 1:] * xp.log1p(-p)


def evaluate_student_t(xp, mu, data):
    return -2.5 * xp.log1p((data[..., None] - mu) ** 2 / 4).sum(-2)


def build_cases():
    rng = np.random.default_rng(0)
    successes = rng.binomial(100, rng.beta(4, 4, DATA_SET_COUNT))
    counts = np.stack([successes, 100 - successes], 1) * 1.0
    samples = rng.normal(size=(DATA_SET_COUNT, 1)) + rng.standard_t(4, (DATA_SET_COUNT, 20))
    unit, real = constraints.unit_interval, constraints.real
    return {
        "binomial": Case(
            lambda xp, p: 3 * xp.log(p * (1 - p)), evaluate_binomial, unit, (0, 1), (0, 1), counts
        ),
        "t location, 20 rows": Case(
            lambda xp, m: -(m**2) / 2, evaluate_student_t, real, (-4, 4), (-8, 8), samples
        ),
    }


def build_rbjax_solver(case):
    model = rb.Model(
        lambda v: case.log_prior(jnp, v),
        lambda v, data: case.log_likelihood(jnp, v[None], data),
        np.mean(case.span),
        case.support,
    )
    widths = np.ptp(case.span) / CELL_COUNT * MULTIPLES

    def score(belief):
        rules = rb.bayes_rules(belief, widths, span=case.span, keep_cells=True)
        return rules.cells[-1].log_posterior[1 : CELL_COUNT + 1], rules.actions

    batch = rb.Batch(model, None, score)
    batch(case.data)  # plans on all the data sets, and compiles
    return lambda data: batch(data).values


def build_peer_solver(case, order):
    nodes, weights = np.polynomial.legendre.leggauss(order)
    edges = np.linspace(*case.span, CELL_COUNT + 1)
    if case.tails != case.span:
        outer = np.linspace(0, 1, 33)[1:] ** 2 * (case.tails[1] - case.span[1])
        edges = np.r_[edges[0] - outer[::-1], edges, edges[-1] + outer]
    inner = slice((len(edges) - 1 - CELL_COUNT) // 2, (len(edges) - 1 + CELL_COUNT) // 2)
    x = edges[:-1] + np.diff(edges) * (nodes[:, None] + 1) / 2
    log_weights = np.log(weights[:, None] * np.diff(edges)) + case.log_prior(np, x)
    prior = np.exp(log_weights).sum(0)[inner]
    priors = [prior.reshape(-1, multiple).sum(1) for multiple in MULTIPLES]

    def solve_chunk(data):
        terms = case.log_likelihood(np, x.ravel(), data).reshape(-1, *x.shape) + log_weights
        maxima = terms.max(1)
        logs = np.log(np.exp(terms - maxima[:, None]).sum(1)) + maxima
        logs -= logs.max(1, keepdims=True)
        masses = np.exp(logs)
        logs -= np.log(masses.sum(1, keepdims=True))
        masses, actions = masses[:, inner], []
        for multiple, prior in zip(MULTIPLES[::-1], priors[::-1], strict=True):
            best = (masses / prior).argmax(1)
            actions.append(case.span[0] + (best + 0.5) * multiple * np.ptp(case.span) / CELL_COUNT)
            masses = masses[:, ::2] + masses[:, 1::2]
        return logs[:, inner], np.stack(actions[::-1], 1)

    return lambda data: _map_chunks(solve_chunk, data)


def _map_chunks(function, data):
    parts = [
        function(data[start : start + CHUNK_SIZE]) for start in range(0, len(data), CHUNK_SIZE)
    ]
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def measure_time(function, data):
    function(data[:CHUNK_SIZE])
    start = time.perf_counter()
    return function(data), time.perf_counter() - start


def main():
    jax.config.update("jax_enable_x64", True)
    print("| Model | rbjax, s | NumPy | Ratio | Error | NumPy | Same rules |\n|---|" + "--:|" * 6)
    for name, case in build_cases().items():
        expected = build_peer_solver(case, 64)(case.data[:CHUNK_SIZE])[0]

        def compute_error(logs, expected=expected):
            return (abs(logs[:CHUNK_SIZE] - expected) / np.maximum(-expected / 10, 1)).max()

        order = next(
            n
            for n in range(1, 65)
            if compute_error(build_peer_solver(case, n)(case.data[:CHUNK_SIZE])[0]) < 1e-3
        )
        (rbjax_result, rbjax_time), (peer_result, peer_time) = (
            measure_time(function, case.data)
            for function in (build_rbjax_solver(case), build_peer_solver(case, order))
        )
        agreement = np.mean(abs(rbjax_result[1] - peer_result[1]) < 1e-9)
        print(
            f"| {name} | {rbjax_time:.2f} | {peer_time:.2f} | {peer_time / rbjax_time:.1f} "
            f"| {compute_error(rbjax_result[0]):.0e} | {compute_error(peer_result[0]):.0e} "
            f"| {agreement:.2%} |",
        )


if __name__ == "__main__":
    main()
