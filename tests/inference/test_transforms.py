"""The same answers under `jit` and `vmap`, or a verdict that they could not be had."""

import jax
import jax.numpy as jnp
import known
import numpy as np
import numpyro.distributions as dist
import pytest
from known import assert_logs, log_cell_masses
from numpyro import sample
from scipy import stats

import rbjax as rb

WIDTHS = 0.1 / 2 ** np.arange(6)


def test_a_whole_analysis_of_many_data_sets(float64, compilations):
    model = known.coin()

    @jax.jit
    @jax.vmap
    def analyse(data):
        belief = rb.infer(model, data)
        logit = rb.infer(model, data, lambda p: jnp.log(p / (1 - p)))
        rules = [rb.bayes_rules(belief, WIDTHS, eta, span=(0, 1)) for eta in (None, 0.5)]
        summaries = [(b.lrse, b.map, b.credible_region().intervals[0]) for b in (belief, logit)]
        return belief.cells(0.05, span=(0, 1)), rules, summaries

    data = np.array([[13, 20], [1, 9], [700, 1000]])
    cells, (shrinking, fixed), (plain, logit) = analyse(data)
    k, n = data.T
    for i in range(3):
        real = ~np.isnan(cells.points[i])
        edges = np.linspace(0, 1, 21)
        assert_logs(cells.log_prior[i][real], log_cell_masses(stats.beta(2, 5), edges))
        want = log_cell_masses(stats.beta(2 + k[i], 5 + n[i] - k[i]), edges)
        shown = np.isfinite(want)
        assert_logs(cells.log_posterior[i][real][shown], want[shown])
    np.testing.assert_allclose(plain[0], k / n, atol=1e-5)
    np.testing.assert_allclose(jax.nn.sigmoid(logit[0]), k / n, atol=1e-5)
    np.testing.assert_allclose(jax.nn.sigmoid(logit[2]), plain[2], atol=1e-5)
    np.testing.assert_allclose(plain[1], (k + 1) / (n + 5), atol=1e-4)
    np.testing.assert_allclose(jax.nn.sigmoid(logit[1]), (k + 2) / (n + 7), atol=1e-4)
    np.testing.assert_allclose(shrinking.actions[:, -1], k / n, atol=WIDTHS[-1])
    np.testing.assert_allclose(fixed.actions[:, -1], (k + 1) / (n + 5), atol=WIDTHS[-1])
    compilations.clear()
    analyse(data + 1)
    assert not compilations


def test_a_batch_of_beliefs_with_one_bad_replicate():
    x = np.array([[1.0, 2, 0.5], [0, np.nan, 1], [-4, -3, -8]], np.float32)
    model = known.normal_sample()
    method = rb.infer(model, x[0], "mu").method
    beliefs = jax.jit(jax.vmap(lambda x: rb.infer(model, x, "mu", method=method)))(x)
    assert list(beliefs.reliable) == [True, False, True]
    assert list(beliefs.status) == [rb.Status.OK, rb.Status.INVALID_INPUT, rb.Status.OK]
    ratios = beliefs.log_ratio(0.5)
    assert np.isnan([ratios[1], beliefs.lrse[1], beliefs.error[1]]).all()
    for i in (0, 2):
        assert_logs(ratios[i], rb.infer(model, x[i], "mu").log_ratio(0.5), beliefs.error[i])


def test_what_float32_spoils_is_flagged():
    model = known.means(sd=1e7, se=0.01)

    def analyse(x):
        belief = rb.infer(model, x)
        return belief.log_ratio(x), belief.status

    found, status = jax.jit(jax.vmap(analyse))(jnp.array([0.5, 3e6]))
    assert status.tolist() == [rb.Status.OK, rb.Status.ROUNDING]
    assert found[0] == pytest.approx(np.log(1e9), abs=0.02)
    assert np.isnan(found[1])


def test_a_countable_quantity_and_its_capacity(float64):
    def thinned(seen):
        sample("seen", dist.Binomial(sample("N", dist.Poisson(5.0)), 0.5), obs=seen)

    model, _ = rb.from_numpyro(thinned, 3)

    def analyse(seen):
        belief = rb.infer(model, {"seen": seen}, "N", method=rb.Method(values=64))
        return belief.ratio(3), belief.peak.tied, belief.plausible_region().intervals[0]

    ratio, tied, ends = jax.jit(jax.vmap(analyse))(np.array([3, 100, -1]))
    assert (ratio[0], tied[0], *ends[0]) == pytest.approx((0.58476, True, 4, 8), rel=1e-5)
    assert np.isnan(ratio[1:]).all()


def test_hyperparameters_are_leaves_and_kernels_make_no_callbacks(float64):
    def ratio(model):
        return rb.infer(model, 0.5).ratio(0.0)

    stacked = jax.tree.map(lambda *xs: np.stack(xs), *[known.means(sd=1, se=0.2)] * 2)
    stacked.leaves["hyper"]["sd"] = np.array([1.0, 1000])
    lowered = jax.jit(jax.vmap(ratio)).lower(stacked)
    assert "callback" not in lowered.as_text()
    np.testing.assert_allclose(lowered.compile()(stacked), [0.25265, 219.68], rtol=1e-4)


def test_new_data_and_a_fresh_lambda_do_not_compile_again(compilations):
    def analyse(x):
        belief = rb.infer(known.normal_sample(), x, lambda t: t["mu"] + t["variance"] ** 0.5)
        return belief.lrse, belief.credible_region(), belief.assess(1.0), belief.cells(0.1)

    analyse([1.0, 2, 0.5, 3])
    compilations.clear()
    analyse([0.0, -2, 1.5, 1])
    assert not compilations


def test_no_setting_is_changed_and_eager_results_are_numpy():
    belief = rb.infer(known.means(), 1.0)
    assert not jax.config.jax_enable_x64
    assert type(belief.lrse) is type(belief.log_ratio(0)) is np.float64
    single = rb.infer(known.means(), 1.0, double=False)
    assert_logs(single.log_ratio([0, 3]), belief.log_ratio([0, 3]), single.error)


def test_closed_over_arrays_serve_both_precisions():
    weights = np.array([0.25, 0.75])

    def psi(mu):
        return (weights * mu).sum()

    own = jax.jit(psi)
    own(jnp.ones(2))
    want = rb.infer(known.means(2), [1.0, 2.0], lambda mu: mu[0] / 4 + 0.75 * mu[1]).lrse
    assert rb.infer(known.means(2), [1.0, 2.0], psi).lrse == pytest.approx(want, rel=1e-6)
    assert jax.jit(lambda mu: 2 * psi(mu))(jnp.ones(2)).dtype == jnp.float32
