"""Results under XLA's default optimisation, which `conftest.py` turns off for the other tests."""

import os
import subprocess
import sys

import numpy as np
from scipy import stats

# 40 rows are enough for the rewrites to apply.
COUNTS = np.arange(40) % 5
RATES = [1.5, 2.0, 2.4]
SCRIPT = f"""
import jax, numpy as np, numpyro, numpyro.distributions as dist
import rbjax as rb

def define_model(y):
    numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(3.0, 2.0))), obs=y)

model, data = rb.from_numpyro(define_model, np.array({COUNTS.tolist()}))
belief, rates = rb.infer(model, data, "rate"), np.array({RATES})
print(*belief.log_ratio(rates))
print(*jax.jit(lambda d: rb.infer(model, d, "rate", method=belief.method).log_ratio(rates))(data))
"""


def test_eager_and_jitted_ratios_equal_the_conjugate_ones():
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True)
    posterior = stats.gamma(3 + COUNTS.sum(), scale=1 / (2 + len(COUNTS)))
    expected = posterior.logpdf(RATES) - stats.gamma(3, scale=1 / 2).logpdf(RATES)
    np.testing.assert_allclose(np.loadtxt(output.splitlines()), [expected] * 2, rtol=0, atol=1e-3)
