"""A ridge risk surface beside NumPy, and lasso fits to simulated responses beside scikit-learn.

Both sides start from X in float64 and end with NumPy arrays. Each ratio is the peer's least time
over rbjax's, with the calls interleaved. `--cpu` times the process rather than the wall clock.
"""

import sys
import time

import jax
import numpy as np
from sklearn import datasets, decomposition, linear_model

from rbjax import regression as rg

SETTING_COUNT, RESPONSE_COUNT, ACCURACY = 1000, 10_000, 1e-6
CLOCK = time.process_time if "--cpu" in sys.argv else time.perf_counter


def measure_min_times(functions, repeat_count, batch=1):
    times = np.empty((repeat_count, len(functions)))
    for row in times:
        for i, function in enumerate(functions):
            start = CLOCK()
            for _ in range(batch):
                function()
            row[i] = (CLOCK() - start) / batch
    return times.min(0)


def generate_designs():
    """Yield the diabetes data (Efron, Hastie, Johnstone, Tibshirani 2004) and a larger design."""
    X, y = datasets.load_diabetes(return_X_y=True)
    yield "diabetes, 442 × 10", X, np.linalg.lstsq(X, y)[0], 54.0, (40.0, 400.0)
    lags = abs(np.subtract.outer(np.arange(50), np.arange(50)))
    X = np.random.default_rng(0).normal(size=(200, 50)) @ np.linalg.cholesky(0.7**lags).T
    yield "correlated, 200 × 50", X, 1.0 * (np.arange(50) % 7 == 0), 1.0, (10.0, 60.0)


def compute_numpy_surface(X, kappas, betas, sigma):
    """Use one eigendecomposition and one matrix product, with the variance as an extra column."""
    values, Q = np.linalg.eigh(X.T @ X)
    inverse = 1 / (values + kappas[:, None]) ** 2
    left = np.column_stack([kappas[:, None] ** 2 * inverse, sigma**2 * inverse @ values])
    return left @ np.column_stack([(betas @ Q) ** 2, np.ones(len(betas))]).T


def benchmark_surface(name, X, beta, sigma):
    kappas = np.geomspace(1e-4, 1e2, SETTING_COUNT) * (X**2).sum(0).mean()
    betas = abs(beta).max() * np.random.default_rng(1).normal(size=(SETTING_COUNT, len(beta)))

    def run_rbjax(X, kappas, betas, sigma):
        return rg.risk(rg.Ridge(kappas), X, betas, sigma).mse

    methods = [compute_numpy_surface, run_rbjax, jax.jit(run_rbjax)]
    calls = [
        lambda method=method: np.asarray(method(X, kappas, betas, sigma)) for method in methods
    ]
    peer_result, *rbjax_result = (call() for call in calls)
    error = max(abs(actual / peer_result - 1).max() for actual in rbjax_result)
    peer, eager, jitted = 1e3 * measure_min_times(calls, 15, batch=10)
    print(
        f"| {name} | {eager:.2f} | {jitted:.2f} | {peer:.2f} | {peer / eager:.2f} "
        f"| {peer / jitted:.2f} | {error:.0e} |"
    )


def build_scikit_learn_solvers(X, alpha):
    """Return its public lasso solvers, as functions of the responses and a tolerance."""
    X = np.asfortranarray(X)

    def fit_estimator(ys, tol):
        lasso = linear_model.Lasso(
            alpha, fit_intercept=False, precompute=X.T @ X, tol=tol, max_iter=10**5, copy_X=False
        )
        return lasso.fit(X, ys.T, check_input=False).coef_

    def fit_path(ys, tol):
        options = {"alphas": np.array([alpha]), "precompute": X.T @ X, "check_input": False}
        solve = linear_model.enet_path.__wrapped__  # without the check of each call's arguments
        return np.array([
            solve(X, y, l1_ratio=1.0, Xy=Xy, tol=tol, max_iter=10**5, **options)[1][:, 0]
            for y, Xy in zip(ys, ys @ X, strict=True)
        ])  # fmt: skip

    def fit_lars(ys, tol):
        options = {"algorithm": "lasso_lars", "alpha": alpha * len(X), "check_input": False}
        return decomposition.sparse_encode(ys, X.T, gram=X.T @ X, cov=X.T @ ys.T, **options)

    return {"Lasso": fit_estimator, "enet_path": fit_path, "LARS": fit_lars}


def benchmark_lasso(name, X, beta, sigma, kappa):
    ys = X @ beta + sigma * np.random.default_rng(2).normal(size=(RESPONSE_COUNT, len(X)))
    methods, subset = build_scikit_learn_solvers(X, kappa / (2 * len(X))), ys[:200]
    exact = methods["Lasso"](subset, 1e-13)

    def compute_error(actual):
        return abs(actual[: len(subset)] - exact).max() / abs(exact).max()

    # Each solver gets the loosest tolerance that is accurate enough, and the fastest one is timed.
    trials = {}
    for label, method in methods.items():
        tols = [tol for tol in 10.0 ** -np.arange(2, 13) if method is not methods["LARS"]] or [0.0]
        tol = next((tol for tol in tols if compute_error(method(subset, tol)) < ACCURACY), None)
        if tol is not None:
            trials[label] = lambda ys, method=method, tol=tol: method(ys, tol)
    times = measure_min_times(
        [lambda method=method: method(subset) for method in trials.values()], 3
    )
    best = list(trials)[times.argmin()]

    def run_rbjax():
        return rg.fit(rg.Lasso(kappa), X, ys).coefficients

    rbjax_time, peer_time = measure_min_times([run_rbjax, lambda: trials[best](ys)], 3)
    print(
        f"| {name} | {kappa:g} | {rbjax_time:.3f} | {peer_time:.3f} ({best}) "
        f"| {peer_time / rbjax_time:.1f} | {compute_error(run_rbjax()):.0e} "
        f"| {compute_error(trials[best](subset)):.0e} |"
    )


def main():
    jax.config.update("jax_enable_x64", True)
    print("| Ridge surface | rbjax, ms | Jitted | NumPy | Ratio | Jitted | Difference |")
    print("|---|" + "--:|" * 6)
    for name, X, beta, sigma, _ in generate_designs():
        benchmark_surface(name, X, beta, sigma)
    print("\n| Lasso fits | κ | rbjax, s | scikit-learn | Ratio | Error | scikit-learn |")
    print("|---|" + "--:|" * 6)
    for name, X, beta, sigma, kappas in generate_designs():
        for kappa in kappas:
            benchmark_lasso(name, X, beta, sigma, kappa)


if __name__ == "__main__":
    main()
