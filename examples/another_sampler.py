"""A fit brought from another sampler: here a Gibbs sampler, with its draws in a data frame.

Data: failures of ten pumps at a nuclear plant, and thousands of hours in use, from Gaver and
O'Muircheartaigh (Technometrics, 1987).
"""

import numpy as np
import pandas as pd

import rbjax as rb

FAILURES = np.array([5, 1, 5, 14, 3, 19, 1, 1, 4, 22])
HOURS = np.array([94.3, 15.7, 62.9, 126, 5.24, 31.4, 1.05, 1.05, 2.1, 10.5])
rng = np.random.default_rng(0)


def gibbs(chain, steps=2000):
    """Each pump's rate is Gamma(1.8, beta), and beta is Gamma(2, 1)."""
    beta, rows = 1.0, []
    for _ in range(steps + 100):
        rates = rng.gamma(1.8 + FAILURES, 1 / (beta + HOURS))
        beta = rng.gamma(2 + 1.8 * len(rates), 1 / (1 + rates.sum()))
        rows.append({"chain": chain, "mean rate": 1.8 / beta, "quotient": rates[9] / rates[8]})
    return pd.DataFrame(rows[100:])


posterior = pd.concat(map(gibbs, range(4)))
first, second = rng.gamma(1.8, size=(2, 20_000))
prior = pd.DataFrame({"mean rate": 1.8 / rng.gamma(2, size=20_000), "quotient": first / second})

beliefs = {name: rb.from_draws(posterior, prior, name) for name in prior}
print(beliefs["mean rate"])
print(beliefs["quotient"].assess(1))
print(rb.summary(beliefs).round(2).to_string())
