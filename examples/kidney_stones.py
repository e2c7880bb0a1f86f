"""An average risk difference from a logistic regression.

Data: successes of open surgery and of percutaneous nephrolithotomy, for small and large kidney
stones, from Charig, Webb, Payne and Wickham (British Medical Journal, 1986). Open surgery did worse
overall, but it was given the larger stones.
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import rbjax as rb

OPEN, LARGE = np.array([1, 1, 0, 0]), np.array([0, 1, 0, 1])
PATIENTS, SUCCESSES = np.array([87, 263, 270, 80]), np.array([81, 192, 234, 55])


def treatment(is_open, is_large, patients, successes):
    base = numpyro.sample("base", dist.Normal(1, 1.5))
    surgery = numpyro.sample("surgery", dist.Normal(0, 1))
    size = numpyro.sample("size", dist.Normal(0, 1))
    logits = base + size * is_large
    numpyro.sample("k", dist.Binomial(patients, logits=logits + surgery * is_open), obs=successes)
    gains = jax.nn.sigmoid(logits + surgery) - jax.nn.sigmoid(logits)
    numpyro.deterministic("risk difference", gains @ patients / patients.sum())


model, data = rb.from_numpyro(treatment, OPEN, LARGE, PATIENTS, SUCCESSES)
beliefs = rb.infer(model, data, ["risk difference", "surgery"], tolerance=0.03)
print(beliefs["risk difference"])
print(rb.summary(beliefs, at=0).round(3).to_string())
