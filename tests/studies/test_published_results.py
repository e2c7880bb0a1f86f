"""Studies against published tables and closed forms."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from designs import assert_mean_is_close, build_normal_model, define_binomial_model
from known import example
from scipy import stats

import rbjax as rb

# Evans and Guo: against, in favor, and against for estimation.
NORMAL = {
    5: (0.14256, 0.63131, 0.10702),
    10: (0.10436, 0.51646, 0.07553),
    20: (0.07378, 0.32700, 0.05217),
    50: (0.04522, 0.06265, 0.03145),
    100: (0.03085, 0.00225, 0.02133),
}
T_TEST = {10: (0.1078, 0.5553), 20: (0.0766, 0.3549), 50: (0.0486, 0.0678), 100: (0.0339, 0.0024)}
# The error rates of MAP and of the LRSE, in classes 0 and 1.
PREVALENCE = {14: ([0.00227, 0.95220], [0.27704, 0.28657])}


def define_prevalence_model(beta, k=None, x=None):
    prevalence = numpyro.sample("prevalence", dist.Beta(1, beta))
    numpyro.sample("k", dist.Binomial(10, prevalence), obs=k)
    label = numpyro.sample("label", dist.Bernoulli(prevalence))
    numpyro.sample("x", dist.Normal(label, 1), obs=x)


def test_the_worked_examples():
    result = example("worked_examples")
    size = result["size"]
    assert size.n == 50 and list(size.against) == [20, 50] and "is 50" in str(size)
    for n in size.against:
        assert_mean_is_close(size.against[n], NORMAL[n][0])
        assert_mean_is_close(size.in_favor[n], NORMAL[n][1])
    np.testing.assert_allclose(size.in_favor[20].truths, [-1, -0.5, 0.5, 1])
    assert size.plot().lines[0].get_ydata()[0] == size.against[20].mean
    assert_mean_is_close(result["conflict"], 0.00011669)
    np.testing.assert_allclose(result["rates"], [[0, 0.99993], [0.30106, 0.30525]], atol=1e-3)


def test_the_biases_for_estimation():
    model, n = build_normal_model(20), 20
    assert_mean_is_close(rb.bias_against(model, "mu", replicates=30_000), NORMAL[n][2])
    # RB(at) ≥ 1 where the sample mean is in an interval.
    at = stats.norm.ppf((np.arange(2000) + 0.5) / 2000)
    center, half_width = at * (n + 1) / n, np.sqrt((n + 1) * (np.log(n + 1) + at**2)) / n
    mean = stats.norm(at + np.array([[-0.5], [0.5]]), n**-0.5)
    expected = (mean.cdf(center + half_width) - mean.cdf(center - half_width)).max(0).mean()
    assert_mean_is_close(
        rb.bias_in_favor(model, "mu", None, 0.5, replicates=4000, distances=[1]), expected, 1e-3
    )


def test_a_t_test_with_a_flat_scale_and_its_replication():
    result = example("sleep_replication")
    assert 1 / result["belief"].ratio(0) == pytest.approx(17.25888, rel=1e-3)
    assert result["size"].n == 50
    for n, bias in result["size"].in_favor.items():
        assert_mean_is_close(bias, T_TEST[n][1])


def test_the_error_rates_under_an_unknown_prevalence():
    model, _ = rb.from_numpyro(define_prevalence_model, 14.0, 0, 0.0)
    options = {"given": [0, 1], "replicates": 1500}
    result = rb.studies.risk(model, "label", rb.ZeroOneLoss(), ["map", "lrse"], **options)
    assert_mean_is_close(
        result, dict(zip(["map", "lrse"], np.array(PREVALENCE[14]), strict=True)), 2e-3
    )


def test_a_conflict_by_divergence():
    model, data = rb.from_numpyro(define_binomial_model, 5.0, 20.0, 10, 6)
    assert_mean_is_close(
        rb.studies.conflict(model, data, replicates=20_000), stats.betabinom.sf(5, 10, 5, 20)
    )


def test_risks_on_common_random_numbers():
    rules = {"lrse": "lrse", "mean": "mean", "own": lambda belief, data: data["mean"]}
    result = rb.studies.risk(build_normal_model(4), "mu", None, rules, replicates=3000, keep=True)
    assert_mean_is_close(result, {"lrse": 1 / 4, "mean": 1 / 5, "own": 1 / 4})
    np.testing.assert_allclose(result.values["lrse"], result.values["own"], atol=1e-3)
    assert list(result.table().index) == ["lrse", "mean", "own"] and "stderr" in str(result)


def test_the_margin_of_unbiasedness():
    # Under quadratic loss it is twice the covariance of the estimate with the truth.
    result = rb.studies.unbiasedness(build_normal_model(4), "mu", estimators="map", replicates=4000)
    assert_mean_is_close(result, {"map": 2 * 4 / 5})


def test_coverage_and_size():
    result = rb.studies.coverage(build_normal_model(20), "mu", 0.9, replicates=3000)
    for name, expected in {"plausible": 1 - NORMAL[20][2], "credible": 0.9, "hpd": 0.9}.items():
        assert abs(result.mean[name]["coverage"] - expected) < 4 * result.stderr[name]["coverage"]
    assert result.mean["hpd"]["size"] == pytest.approx(2 * stats.norm.ppf(0.95) / 21**0.5, 1e-3)
