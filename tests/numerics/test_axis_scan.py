"""Local maxima along coordinate axes."""

import jax
import numpy as np
import pytest

from rbjax.numerics.axis_scan import find_local_maxima, merge_positions, select_highest_points
from rbjax.numerics.backend import get_namespace


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_each_interior_maximum_is_proposed_once(transform):
    # 1 and 4 are repeated: on a rising slope, and at a maximum. The highest value is at an end.
    grids = [np.arange(9.0), np.array([1.0, 4, np.nan])]
    heights = np.array([[0.0, 1, 2, 1, 3, 0, 1, 2, 9], [0, 1, 2, 3, 4, 5, 6, 2.5, 0]])

    def propose_starts(origin):
        xp = get_namespace()
        positions = merge_positions(grids, origin[:, None])
        values = xp.take_along_axis(heights, positions.astype(int), 1)
        scores = xp.where(find_local_maxima(positions, values, 0.0), values, -np.inf)
        return select_highest_points(origin, np.arange(2), positions, scores, 5)

    starts = transform(propose_starts)(np.array([7.0, 3.0]))
    padding = [[7, 3]] * (2 if transform is jax.jit else 0)
    assert starts.tolist() == [[7, 6], [4, 3], [2, 3], *padding]
