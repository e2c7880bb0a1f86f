"""Piecewise constant quantities, whose range goes beyond the values that draws reach."""

import jax
import jax.numpy as jnp
import known
import numpy as np
import pytest
from known import assert_logs
from scipy import stats

import rbjax as rb


def compute_log_ratios(edges, prior, posterior):
    return known.log_cell_masses(posterior, edges) - known.log_cell_masses(prior, edges)


def test_bins_of_a_contrast_far_beyond_the_prior_and_the_posterior():
    x = np.array([21.0, -9.0, 0.0])
    belief = rb.infer(known.means(3, se=2.0), x, lambda mu: jnp.floor(mu[0] - mu[1]))
    mean, sd = known.normal_update(30.0, sd=2**0.5, se=8**0.5)
    values = np.arange(-20, 90)
    expected = compute_log_ratios(np.r_[values, 90], stats.norm(0, 2**0.5), stats.norm(mean, sd))
    assert belief.lrse == values[expected.argmax()] and not belief.peak.on_boundary
    assert belief.plausible_region().intervals.tolist() == [values[expected > 0][[0, -1]].tolist()]
    assert_logs(belief.log_ratio(values[::12]), expected[::12], belief.error)


def test_a_ratio_that_rises_for_ever():
    model = rb.Model(lambda m: -m * m / 2, lambda m, x: jax.nn.log_sigmoid(x * m), 0.0)
    peak = rb.infer(model, 1.0, jnp.ceil).peak
    assert peak.at_infinity and peak.value == np.inf
    assert peak.log_ratio == pytest.approx(np.log(2), abs=1e-3)


def test_a_class_that_no_draw_reaches():
    edges = np.array([-np.inf, -1, 1, 25, np.inf])
    belief = rb.infer(known.means(se=3.0), 40.0, lambda mu: jnp.digitize(mu, edges[1:-1]))
    expected = compute_log_ratios(edges, stats.norm(), stats.norm(*known.normal_update(40, se=3.0)))
    assert_logs(belief.log_ratio(np.arange(4)), expected, belief.error)
    assert belief.lrse == 3


def test_too_many_values_are_refused():
    with pytest.raises(rb.AccuracyError, match="cells"):
        rb.infer(known.means(), 1.0, lambda mu: jnp.round(mu, 5))


def test_a_traced_call_flags_plausible_values_that_it_has_not_listed(float64):
    compute_lrse = jax.jit(lambda x: rb.infer(known.means(se=1.0), x, jnp.round).lrse)
    assert compute_lrse(1.1) == 1 and np.isnan(compute_lrse(14.0))
