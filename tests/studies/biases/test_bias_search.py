"""The bias in favor is the maximum over all true values, and selection does not inflate it."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from designs import build_normal_model
from scipy import stats

import rbjax as rb
from rbjax.studies.biases import bias, bias_search
from rbjax.studies.sampling import ReplicateSampler


def test_an_interior_maximum_is_found():
    # With one observation, RB(1.5) ≥ 1 on an interval that is centred on 3, far beyond delta.
    result = rb.bias_in_favor(build_normal_model(1), "mu", 1.5, 0.2, replicates=20_000)
    half_width = np.sqrt(2 * (np.log(2) + 1.5**2))
    expected = stats.norm.cdf(3 + half_width - result.truths)
    expected -= stats.norm.cdf(3 - half_width - result.truths)
    assert result.mean == pytest.approx(2 * stats.norm.cdf(half_width) - 1, abs=4 * result.stderr)
    np.testing.assert_allclose(result.truths, [1.1, 1.3, 1.7, 1.9, 3], atol=0.4)
    np.testing.assert_allclose(result.rates, expected, atol=0.012)


def screen_truths(define_model, data, hypothesis, delta, fixed=None):
    model, data = rb.from_numpyro(define_model, data)
    sampler, hypotheses = ReplicateSampler(model, "psi", fixed), np.array([hypothesis])
    belief = rb.infer(model, data, "psi")
    base, _ = bias_search.list_base_candidates(belief, hypotheses, delta, np.ones(1))
    return bias_search.screen_candidates(sampler, belief, hypotheses, delta, base).truths


@pytest.mark.usefixtures("float64")
def test_a_distant_value_with_the_same_likelihood_is_a_candidate():
    def define_model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("psi", dist.Normal()) ** 2, 0.1), obs=y)

    truths = screen_truths(define_model, 1.0, 1.2, 0.5)
    assert abs(truths + 1.2).min() < 0.01 and len(truths) < 100


@pytest.mark.usefixtures("float64")
def test_a_discrete_value_among_many_is_a_candidate():
    def define_model(y):
        psi = numpyro.sample("psi", dist.DiscreteUniform(0, 599))
        numpyro.sample("y", dist.Normal(jnp.where(psi == 437, 10, psi), 0.5), obs=y)

    truths = screen_truths(define_model, 1.0, 10.0, 5.0)
    assert 437 in truths and len(truths) < 10


def test_selection_keeps_a_better_candidate_and_drops_a_worse_one():
    uniforms = np.random.default_rng(0).random((2000, 1))
    outcomes = uniforms < np.array([0.3, 0.5, 0.499, 0.1])
    assert list(bias_search._rank_survivors(outcomes)) == [1, 2]


@pytest.mark.parametrize("failure_count, expected", [(10, 0.0), (80, 0.32)])
def test_failures_at_another_truth_matter_only_if_it_could_be_the_worst(failure_count, expected):
    failures = dict.fromkeys(range(1, 2 * failure_count, 2), "cause")
    rates = rb.Study(None, 200, 0, failures, np.array([0.5, 0.1]), np.full(2, 0.05))
    assert bias._bound_failure_shift(rates, np.zeros(2, int), np.ones(1)) == pytest.approx(expected)
