import numpy as np
import pytest
from scipy import stats

import rbjax as rb


def test_the_published_beta():
    prior = rb.elicit.beta(0.6, 0.7)
    assert (prior.concentration1, prior.concentration0) == pytest.approx((391.72, 211.39), abs=0.01)


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_the_interval_has_its_mass_and_holds_the_mode(scale):
    bounds = scale * np.array([2, 10])
    normal, gamma = rb.elicit.normal(*bounds, 0.9), rb.elicit.gamma(*bounds, 0.9, mode=3 * scale)
    for distribution in (
        stats.norm(normal.loc, normal.scale),
        stats.gamma(gamma.concentration, 0, 1 / gamma.rate),
    ):
        assert np.diff(distribution.cdf(bounds)) == pytest.approx(0.9)
    assert (gamma.concentration - 1) / gamma.rate == pytest.approx(3 * scale)


@pytest.mark.parametrize(
    "arguments, message",
    [((0.7, 0.6), "in order"), ((0, 2), "within"), ((0, 1), "flat"), ((0.1, 0.2, 99), "mass")],
)
def test_an_invalid_interval_raises(arguments, message):
    with pytest.raises(rb.InputError, match=message):
        rb.elicit.beta(*arguments)
