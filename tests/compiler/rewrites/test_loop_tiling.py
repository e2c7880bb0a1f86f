"""Sums over very many rows are the same when they are tiled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special

import rbjax as rb
from rbjax.compiler.rewrites.loop_tiling import evaluate_tiled

pytestmark = pytest.mark.usefixtures("float64")

ROWS = 70_001
RNG = np.random.default_rng(0)
X, GROUP = RNG.normal(size=(ROWS, 4)), RNG.integers(4, size=ROWS)

BY_ROW = {
    "regression": lambda X, v: jax.nn.softplus(X @ v).sum(),
    "guarded": lambda X, v: jnp.where((X @ v < 99).all(), jnp.exp(X[:, 1] * v[0]).sum(), 0.0),
    "centred": lambda X, v: jnp.cos(X @ v - (X @ v**2).mean()) @ X[:, 0],
}
OTHERS = {
    "groups": lambda X, v: jnp.sin(v[GROUP] + X[:, 0]).sum(),
    "lags": lambda X, v: (jnp.diff(X @ v) ** 2).sum(),
    "running": lambda X, v: jnp.cos(jnp.cumsum(X @ v) / 100).sum(),
    "trend": lambda X, v: jnp.cos(jnp.arange(ROWS) / ROWS * (X @ v)).sum(),
    "mirrored": lambda X, v: jnp.sin((X @ v)[::-1] + X[:, 0]).sum(),
    "softmax": lambda X, v: jax.nn.logsumexp(X @ v),
}


@pytest.mark.parametrize("name", BY_ROW | OTHERS)
def test_values_and_hessians(name, monkeypatch):
    monkeypatch.setattr("rbjax.compiler.rewrites.loop_tiling._MIN_ROW_COUNT", ROWS)

    def evaluate_directly(X, v):
        density = (BY_ROW | OTHERS)[name]
        return jax.vmap(lambda v: (density(X, v), jax.hessian(density, 1)(X, v)))(v)

    def evaluate_in_tiles(X, v):
        return evaluate_tiled(lambda: evaluate_directly(X, v), X)

    v = np.array([[0.1, -0.2, 0.3, 0.0], [0.5, 0.1, -0.4, 0.2]])
    for actual, expected in zip(
        jax.jit(evaluate_in_tiles)(X, v), jax.jit(evaluate_directly)(X, v), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-8)
    assert name in OTHERS or "scan" in str(jax.make_jaxpr(evaluate_in_tiles)(X, v))


def test_a_belief_from_many_rows():
    x = np.random.default_rng(1).logistic(0.002, size=300_001)
    model = rb.Model(lambda m: -(m**2) / 2, lambda m, x: -2 * jnp.logaddexp(x - m, m - x), 0.0)
    belief = rb.infer(model, x / 2)

    def log_likelihood(m):
        return -2 * np.logaddexp(x / 2 - m, m - x / 2).sum()

    mode = optimize.brentq(lambda m: np.tanh(x / 2 - m).sum(), -1, 1)
    grid = mode + 0.001 * np.arange(-12, 13)
    logs = np.array([*map(log_likelihood, grid)])
    evidence = special.logsumexp(logs - grid**2 / 2) + np.log(0.001 / (2 * np.pi) ** 0.5)
    np.testing.assert_allclose(belief.log_ratio(grid[::6]), logs[::6] - evidence, atol=1e-3)
