"""Chooses dose levels by gradient descent on a bias.

In a dilution assay a dose d gives a response with probability 1 - exp(-rate d). Are the doses apt
to give evidence for a rate of 1 when it is really 2?
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax

import rbjax as rb


def assay(doses, responses=None):
    rate = numpyro.sample("rate", dist.LogNormal(0, 1))
    # As a logit, since the probability of no response is lost in rounding at large doses.
    logits = rate * doses + jnp.log(-jnp.expm1(-rate * doses))
    numpyro.sample("responses", dist.Binomial(20, logits=logits), obs=responses)


def misled(belief, rate):
    """A smooth form of "the ratio at 1 is above 1"."""
    return jax.nn.sigmoid(belief.log_ratio(1.0) / 0.5)


@jax.jit
@jax.value_and_grad
def bias(log_doses, key):
    model, _ = rb.from_numpyro(assay, jnp.exp(log_doses), np.zeros(2, int))
    return rb.studies.expectation(model, "rate", misled, fixed={"rate": 2}, replicates=400, key=key)


with jax.enable_x64(True):
    optimiser, log_doses, biases = optax.adam(0.3), jnp.log(jnp.array([0.15, 0.3])), []
    memory = optimiser.init(log_doses)
    for step in range(7):
        value, gradient = bias(log_doses, jax.random.key(step))
        biases.append(float(value))
        print(f"doses {np.exp(log_doses).round(2)}: smoothed bias in favor {value:.2f}")
        updates, memory = optimiser.update(gradient, memory)
        log_doses += updates
