"""Tests of the shared root finder and trust-region maximiser."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from rbjax.numerics.backend import get_namespace
from rbjax.numerics.root_finding import find_root, find_root_by_differences
from rbjax.numerics.trust_region import QuadraticModel, maximize_trust_region

pytestmark = pytest.mark.usefixtures("float64")
eager_and_jit = pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])


@eager_and_jit
def test_roots_where_plain_newton_diverges(transform):
    targets = np.array([-1e6, -3.0, 0.0, 0.5, 40.0, 1e9])

    def find_roots(targets):
        def residual(x):
            return get_namespace().arctan(x - targets), 1 / (1 + (x - targets) ** 2)

        return find_root(residual, 0 * targets, -np.inf, np.inf, lambda s: abs(s.residual) < 1e-9).x

    with np.errstate(all="ignore"):
        np.testing.assert_allclose(transform(find_roots)(targets), targets, rtol=1e-14, atol=1e-12)


@np.errstate(all="ignore")
def test_a_search_with_no_finite_value_ends_early():
    points = []

    def residual(x):
        points.append(x)
        return np.array([np.nan, x[1] - 2.0]), np.ones(2)

    result = find_root(residual, np.zeros(2), -np.inf, np.inf, lambda s: s.residual == 0, 1.0, 5)
    assert (len(points), result.x[1]) == (6, 2.0)


@eager_and_jit
def test_roots_by_finite_differences(transform):
    arguments = np.array([1e-3, 1.0, 50.0, 1e8])

    def find_roots(arguments):
        xp, bound = get_namespace(), np.full(4, 30.0)
        return find_root_by_differences(lambda x: xp.log(arguments) - x - xp.exp(x), -bound, bound)

    np.testing.assert_allclose(
        np.exp(transform(find_roots)(arguments)), special.lambertw(arguments).real, 1e-12
    )


@eager_and_jit
@pytest.mark.parametrize("radius", [1.0, np.inf])
def test_trust_region_converges_from_steep_and_flat_starts(transform, radius):
    counts = np.array([[3.0, 1e4], [0.01, 7.0], [50.0, 50.0]])

    def evaluate(best, step):
        x = best.x + step
        rates = jnp.exp(x)
        return QuadraticModel(
            x, (counts * x - rates).sum(1), counts - rates, rates[..., None] * np.eye(2)
        )

    def maximize(start):
        return maximize_trust_region(
            evaluate, start, np.ones((3, 2)), np.full((3, 2), radius), 1e-12
        )

    best, has_converged = transform(maximize)(np.array([[0.0, 0.0], [60.0, -20.0], [-30.0, 200.0]]))
    assert has_converged.all()
    np.testing.assert_allclose(best.x, np.log(counts), atol=1e-4)
