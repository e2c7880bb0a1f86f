"""Tests of row selection, which must agree between eager and traced calls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rbjax.numerics.batching import find_indices, update_where


@pytest.mark.parametrize("capacity", [2, 40, 300, None])
def test_traced_indices_are_the_first_ones_followed_by_padding(capacity):
    masks = np.random.default_rng(0).random((4, 200)) < np.array([[0], [0.02], [0.5], [1]])
    indices, is_active = jax.jit(jax.vmap(lambda mask: find_indices(mask, capacity)))(masks)
    for mask, row, is_row_active in zip(masks, indices, np.asarray(is_active), strict=True):
        np.testing.assert_array_equal(row[is_row_active], np.flatnonzero(mask)[:capacity])
        assert (row[~is_row_active] == len(mask) - 1).all()


def test_an_update_stays_conditional_under_vmap():
    update = jax.vmap(lambda x: update_where(x < 0, jnp.negative, x))
    values = np.array([[1.0, -2.0], [3.0, 4.0]])
    assert "cond" in str(jax.make_jaxpr(update)(values))
    np.testing.assert_array_equal(update(values), abs(values))
