"""Did cross-fertilised maize grow taller than self-fertilised maize?

Data: the differences in height within 15 pairs of plants, in eighths of an inch, from Darwin,
The Effects of Cross and Self Fertilisation in the Vegetable Kingdom (1876).
Two pairs lie far from the rest, so the likelihood is a Student t.
"""

import numpy as np
import numpyro
import numpyro.distributions as dist

import rbjax as rb

DIFFERENCES = [49, -67, 8, 16, 6, 23, 28, 41, 14, 29, 56, 24, 75, 60, -48]


def maize(differences):
    gain = numpyro.sample("gain", dist.Normal(0, 25))
    spread = numpyro.sample("spread", dist.HalfNormal(50))
    with numpyro.plate("pairs", len(differences)):
        numpyro.sample("difference", dist.StudentT(4, gain, spread), obs=differences)


model, data = rb.from_numpyro(maize, DIFFERENCES)
belief = rb.infer(model, data, "gain")
print(belief)
print(belief.assess(0))

widths = 16 / 4.0 ** np.arange(7)
rules = rb.bayes_rules(belief, widths)
print(f"\nBayes rules close in on the LRSE, {belief.lrse:.3f}, and not on MAP, {belief.map:.3f}:")
print(f"{'width':>10} {'eta':>10} {'rule':>9} {'distance':>9}")
for width, eta, action in zip(widths, rules.etas, rules.actions, strict=True):
    print(f"{width:10.4f} {eta:10.2e} {action:9.3f} {abs(action - belief.lrse):9.3f}")
