"""Worked examples of Evans and Jang, Evans and Guo, and Evans and Moshonov."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import rbjax as rb

print("A diagnostic test. Below a prevalence of 1/17, MAP ignores its result.")
for prevalence in (0.05, 0.06):
    test = rb.Experiment.from_table([1 - prevalence, prevalence], [[0.95, 0.05], [0.2, 0.8]])
    rules = {"MAP": rb.ZeroOneLoss(), "LRSE": rb.PriorLoss()}
    sums = {name: rb.prior_risk(test, rb.PriorLoss(), rule=r).risk for name, r in rules.items()}
    print(
        f"  prevalence {prevalence}: error rates sum to",
        *(f"{s:.2f} ({k})" for k, s in sums.items()),
    )

print("An unknown prevalence, under Beta(1, β). Error rates in classes 0 and 1:")
x, ill = np.linspace(-7, 8, 15_001), np.arange(11)
log_densities = stats.norm.logpdf(x[:, None], [0, 1])
for beta in (1, 14, 32, 100):
    case = rb.unknown_prevalence(log_densities[:, None], np.c_[10 - ill, ill], dist.Beta(1, beta))
    # The labelled cases share their prevalence with the new one.
    counts = stats.betabinom.pmf(ill[:, None], 10, [1, 2], [beta + 1, beta])
    masses = np.exp(log_densities)[:, None] * (x[1] - x[0]) * counts
    wrong = [rb.classify(*case, eta)[..., None] != [0, 1] for eta in (1, 0)]
    rates = [(masses * each).sum((0, 1)).round(3) for each in wrong]
    print(f"  β = {beta:3}: MAP {rates[0]}, LRSE {rates[1]}")


def sample_mean(n, mean):
    mu = numpyro.sample("mu", dist.Normal(0, 1))
    numpyro.sample("mean", dist.Normal(mu, n**-0.5), obs=mean)


print("The biases for a normal mean of 0, with δ = 0.5:")
size = rb.studies.sample_size(
    lambda n: rb.from_numpyro(sample_mean, float(n), 0.0),
    "mu",
    at=0,
    delta=0.5,
    sizes=[20, 50, 100],
    against=0.05,
    in_favor=0.1,
    replicates=30_000,
)
print(size)


def trials(successes):
    numpyro.sample("k", dist.Binomial(10, numpyro.sample("p", dist.Beta(5, 20))), obs=successes)


print("Nine successes in ten conflict with a Beta(5, 20) prior:")
conflict = rb.studies.conflict(*rb.from_numpyro(trials, 9), by="density", replicates=500_000)
print(conflict)
