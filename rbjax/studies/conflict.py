"""Whether the data conflict with the prior (Evans and Moshonov, Bayesian Analysis 1, 2006)."""

from typing import Any

import jax
import numpy as np

from rbjax.belief.belief import Belief
from rbjax.errors import InputError
from rbjax.inference.infer import infer
from rbjax.model.labeled import have_equal_shapes
from rbjax.model.model import Model
from rbjax.model.quantity import Psi
from rbjax.numerics.backend import Array, is_double
from rbjax.studies.execution.stages import Replicate
from rbjax.studies.results import Study
from rbjax.studies.sampling import Fixed, ReplicateSampler
from rbjax.studies.simulation import run_study, use_eager_precision
from rbjax.studies.summaries import compute_log_marginal_likelihood, divergence

_STATISTICS = {
    "divergence": divergence,
    "max": lambda belief: belief.peak.log_ratio,
    "density": lambda belief: -compute_log_marginal_likelihood(belief),
}


def conflict(
    model: Model,
    data: Any,
    psi: Psi = None,
    *,
    by: str = "divergence",
    replicates: int = 10_000,
    key: Any = None,
    fixed: Fixed = None,
    tolerance: float = 0.01,
    double: bool | None = None,
    **options: Any,
) -> Study:
    """Return the prior predictive probability of data at least as surprising as these.

    A small value shows a conflict between the prior and the data. The other options are those of
    `study`.

    Args:
        by: The statistic. "divergence" is the posterior mean of log RB, and "max" its
            maximum. "density" is the prior predictive density of the data, for a model whose data
            are a sufficient statistic.
    """
    if by not in _STATISTICS:
        raise InputError(f"by must be one of {list(_STATISTICS)}, not {by!r}.")
    with use_eager_precision(double):
        sampler, compute_statistic = ReplicateSampler(model, psi, fixed), _STATISTICS[by]
        observed = compute_statistic(
            infer(model, data, psi, tolerance=tolerance, double=is_double())
        )
        if not have_equal_shapes(data, sampler.example):
            shapes = jax.tree.map(np.shape, sampler.example)
            raise InputError(f"The data must have the shapes that the model simulates: {shapes}.")
        # Counts can tie with the observed statistic, and numerical error must not break the tie.
        is_discrete = all((x % 1 == 0).all() for x in jax.tree.leaves(sampler.example))
        threshold = observed - is_discrete * 0.2 * tolerance * max(abs(observed) / 10, 1)

        def score(belief: Belief, replicate: Replicate) -> Array:
            return compute_statistic(belief) >= threshold

        label = "tail probability"
        return run_study(sampler, score, label, replicates, key, tolerance=tolerance, **options)
