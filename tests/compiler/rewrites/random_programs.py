"""Seeded random log densities with masks, zeros, infinities, NaN, integers and mixed precision."""

import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

# Set RBJAX_RANDOM_PROGRAMS to test more.
SEEDS = range(int(os.environ.get("RBJAX_RANDOM_PROGRAMS", 16)))
ROW_COUNT, PARAMETER_COUNT = 20, 3
POINTS = np.array([[0.4, 1.3, 0.7], [0.0, 2.0, -1.0], [-0.6, 0.0, 3.0], [1.0, -2.0, 0.0]])

LEAVES = [
    lambda d, x: x[0],
    lambda d, x: x[1] * d["z"],
    lambda d, x: d["y"] - x[2],
    lambda d, x: jnp.log(x[1]) * d["y"],
    lambda d, x: (d["z"] - x[0]) / x[2],
    lambda d, x: d["matrix"] @ x,
    lambda d, x: x[d["counts"]],
    lambda d, x: d["counts"] * x[0],
    lambda d, x: d["y"],
    lambda d, x: d["z"].astype(jnp.float32),
]
UNARY = [
    lambda d, a: -a,
    lambda d, a: a**2,
    lambda d, a: a * d["z"],
    lambda d, a: a / d["y"],
    lambda d, a: jnp.log(a),
    lambda d, a: jnp.where(d["mask"], a, 0.0),
    lambda d, a: jnp.where(d["y"] > 0, a, 1.5),
    lambda d, a: jnp.where(jnp.isfinite(d["y"]), a, 0.0),
    lambda d, a: jnp.where(d["mask"], a, -jnp.inf),
    lambda d, a: jnp.where(jnp.isfinite(a), a, 0.0),
    lambda d, a: jnp.where(jnp.exp(a) >= 0, a, 2.0),
    lambda d, a: special.xlogy(d["counts"], a),
    lambda d, a: special.xlogy(d["counts"], jnp.exp(jnp.where(abs(a) > 99, a * jnp.inf, a))),
    lambda d, a: special.xlog1py(1.0 * d["mask"], a),
    lambda d, a: special.gammaln(abs(a)),
    lambda d, a: special.log_ndtr(a),
    lambda d, a: special.ndtr(a),
    lambda d, a: jax.checkpoint(jnp.tanh)(a),
    lambda d, a: jnp.clip(a, -9, 9).astype(jnp.float32),
    lambda d, a: jnp.nan_to_num(jnp.clip(a * np.pi, -9, 9)).astype(int) // 2,
    lambda d, a: jnp.sum(a) / ROW_COUNT,
    lambda d, a: jnp.cumsum(a + 0 * d["counts"]),
]
BINARY = [
    jnp.add,
    jnp.add,
    jnp.subtract,
    jnp.multiply,
    jnp.logaddexp,
    jnp.maximum,
    lambda a, b: a ** jnp.clip(b, -2, 3),
    lambda a, b: jnp.where(a > 0.123, a, b),
]
REDUCTIONS = [
    lambda a, b: a.sum(),
    lambda a, b: a.sum() - 2 * b.sum(),
    lambda a, b: jnp.logaddexp(a.sum(), b.sum()),
    lambda a, b: jnp.einsum("ij,ji", a.reshape(4, -1), b.reshape(-1, 4)) if a.size < 99 else a @ b,
    lambda a, b: jnp.where(b.sum() < 0.123, a.sum(), -1.0),
]


def make_program(seed):
    """Return a scalar function of the data and the parameters."""

    def compute_density(data, x):
        generator = np.random.default_rng(seed)

        def choose_element(options):
            return options[generator.integers(len(options))]

        def build(depth):
            kind = generator.random()
            if depth == 0 or kind < 0.1:
                return choose_element(LEAVES)(data, x)
            if kind < 0.7:
                return choose_element(UNARY)(data, build(depth - 1)) * 1.0
            return choose_element(BINARY)(build(depth - 1), build(depth - 1))

        a, b = (jnp.broadcast_to(build(depth), data["y"].shape) for depth in (3, 2))
        return choose_element(REDUCTIONS)(a.astype(float), b.astype(float))

    return compute_density


def generate_data(row_count=ROW_COUNT):
    """Yield data sets, from ordinary ones to those with special values."""
    generator = np.random.default_rng(0)
    for special_values, mask_probability in [
        ([1.0], 1.0),
        ([1.0], 0.5),
        ([0.0, -1.5], 0.0),
        ([0.0, np.inf], 0.5),
        ([np.nan, -np.inf], 0.3),
    ]:
        mask, y = (
            generator.random(row_count) < mask_probability,
            generator.uniform(0.2, 2, row_count),
        )
        y[~mask] = generator.choice(special_values, row_count)[~mask]
        yield {
            "y": y,
            "z": generator.normal(size=row_count) * (mask_probability > 0),
            "mask": mask,
            "counts": generator.integers(PARAMETER_COUNT, size=row_count) * mask,
            "matrix": generator.normal(size=(row_count, PARAMETER_COUNT)),
        }


def assert_equivalent(actual, expected, message=""):
    """Finite values are equal, and the others, which all mean a density of zero, stay so."""
    actual, expected = (np.where(np.isfinite(x), x, np.nan) for x in (actual, expected))
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, err_msg=message)
