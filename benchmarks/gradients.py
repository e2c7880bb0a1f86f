"""The time of a log ratio's gradient with respect to 1,000 inputs, over that of its value."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import sample

import rbjax as rb

RNG = np.random.default_rng(0)
OUTCOMES = RNG.random(1000) < 0.5


def robust(y):
    sample("y", dist.StudentT(4, sample("psi", dist.Normal())), obs=y)


def t_test(y):
    sigma, delta = sample("sigma", dist.LogNormal()), sample("psi", dist.Cauchy(0, 0.7))
    sample("y", dist.Normal(delta * sigma, sigma), obs=y)


def dose_response(x):
    logits = sample("a", dist.Normal()) + sample("psi", dist.Normal()) * x
    sample("y", dist.Bernoulli(logits=logits), obs=OUTCOMES)


def logistic(x):
    others = sample("others", dist.Normal().expand([3]))
    logits = x.reshape(250, 4) @ jnp.append(sample("psi", dist.Normal()), others)
    sample("y", dist.Bernoulli(logits=logits), obs=OUTCOMES[:250])


def timed(function, x):
    """Seconds for the first call, and the least of later ones."""
    times = []
    for _ in range(8):
        start = time.perf_counter()
        result = jax.block_until_ready(function(x))
        times.append(time.perf_counter() - start)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))
    return times[0], min(times[1:])


def main():
    jax.config.update("jax_enable_x64", True)
    print("| Model | Value, ms | With gradient | Ratio | First call, s | With gradient |")
    print("|---|" + "--:|" * 5)
    x = RNG.normal(0.05, 1, 1000)
    for model in (robust, t_test, dose_response, logistic):
        method = rb.infer(*rb.from_numpyro(model, x), "psi").method

        def log_ratio(x, model=model, method=method):
            return rb.infer(*rb.from_numpyro(model, x), "psi", method=method).log_ratio(0.0)

        (cold, value), (colder, both) = (
            timed(jax.jit(f), x) for f in (log_ratio, jax.value_and_grad(log_ratio))
        )
        print(
            f"| {model.__name__} | {1e3 * value:.1f} | {1e3 * both:.1f} | {both / value:.1f} "
            f"| {cold:.0f} | {colder:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
