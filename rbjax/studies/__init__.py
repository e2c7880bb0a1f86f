"""Simulation studies: the replicate runner, and what is built on it."""

from rbjax.studies.batch import Batch
from rbjax.studies.biases.bias import BiasInFavor, bias_against, bias_in_favor
from rbjax.studies.biases.sample_size import SampleSize, sample_size
from rbjax.studies.conflict import conflict
from rbjax.studies.expectation import expectation
from rbjax.studies.results import Scores, Study
from rbjax.studies.risk import coverage, risk, unbiasedness
from rbjax.studies.sensitivity import Sensitivity, sensitivity
from rbjax.studies.simulation import Simulation, study
from rbjax.studies.summaries import divergence, posterior_mean

__all__ = [
    "Batch",
    "BiasInFavor",
    "SampleSize",
    "Scores",
    "Sensitivity",
    "Simulation",
    "Study",
    "bias_against",
    "bias_in_favor",
    "conflict",
    "coverage",
    "divergence",
    "expectation",
    "posterior_mean",
    "risk",
    "sample_size",
    "sensitivity",
    "study",
    "unbiasedness",
]
