"""Did the effect of coaching differ between schools?

Data: the estimated effects on test scores in eight schools, and their standard errors, from Rubin,
Estimation in Parallel Randomized Experiments (Journal of Educational Statistics, 1981).
"""

import numpy as np
import numpyro
import numpyro.distributions as dist

import rbjax as rb

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def schools(errors, effects):
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    spread = numpyro.sample("spread", dist.HalfCauchy(5))
    with numpyro.plate("schools", len(errors)):
        truth = numpyro.sample("truth", dist.Normal(mean, spread))
        numpyro.sample("effect", dist.Normal(truth, errors), obs=effects)


belief = rb.infer(*rb.from_numpyro(schools, ERRORS, EFFECTS), "spread")
print(belief)
print(belief.assess(0))
print(belief.assess(between=(10, np.inf)))
