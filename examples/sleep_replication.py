"""A t-test, and the size that its replication needs.

Data: the extra hours of sleep that one drug gave over another in ten patients, from Student,
The Probable Error of a Mean (Biometrika, 1908).
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import rbjax as rb

GAINS = [1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4]


def t_test(gains):
    log_sd = numpyro.sample("log_sd", dist.ImproperUniform(dist.constraints.real, (), ()))
    effect = numpyro.sample("effect", dist.Cauchy(0, 0.5**0.5))
    sd = jnp.exp(log_sd)
    numpyro.sample("gain", dist.Normal(effect * sd, sd), obs=gains)


belief = rb.infer(*rb.from_numpyro(t_test, GAINS), "effect")
print(belief)
print(belief.assess(0))

# How many patients make it unlikely to find evidence for no effect, if the effect is half an sd?
# The flat scale cannot be drawn, and the answer is the same at any value of it.
size = rb.studies.sample_size(
    lambda n: rb.from_numpyro(t_test, np.zeros(n)),
    "effect",
    at=0,
    delta=0.5,
    sizes=[20, 50],
    in_favor=0.1,
    distances=[1],
    fixed={"log_sd": 0},
)
print(size)
