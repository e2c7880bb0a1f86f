"""The status of a traced result names the option that mends it."""

import jax
import jax.numpy as jnp
import known
import pytest

import rbjax as rb


def test_an_eager_belief_is_ok():
    belief = rb.infer(known.means(), 1.0)
    assert belief.status is rb.Status.OK and belief.reliable and not ~belief.reliable


@pytest.mark.parametrize(
    ("psi", "method", "expected", "option"),
    [
        (None, rb.Method(panels=8), rb.Status.PANEL_CAPACITY, "Method.panels"),
        (jnp.sin, rb.Method(), rb.Status.BRANCH_CAPACITY, "Method.branches"),
    ],
)
def test_an_exceeded_capacity_is_named(float64, psi, method, expected, option):
    model = rb.Model(lambda m: -m * m / 2, lambda m, x: -30 * abs(x - m), 0.0)
    status = jax.jit(lambda x: rb.infer(model, x, psi, method=method).status)(jnp.array([0.3, 0.5]))
    assert status == expected and option in rb.Status(int(status)).message


def test_float64_is_not_suggested_to_a_float64_call():
    with pytest.raises(rb.AccuracyError, match="could be computed only") as raised:
        rb.infer(known.counts(), [1, 2], tolerance=1e-17)
    assert "float64" not in str(raised.value)
