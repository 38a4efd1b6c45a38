"""The kernels of a partitioned table, against plain NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grf_kernels.alpha.fill import draw_by_hash
from grf_kernels.learn.boost import CODES, Scratch, Tree, grow_step, take_step


def test_hashed_bags_are_independent_halves_and_trees_draw_within_them():
    keys, drawn = np.arange(40_000, dtype=np.uint32), np.empty((4, 40_000), np.uint8)
    salts = np.random.default_rng(0).integers(2**32, size=6, dtype=np.uint32)
    draw_by_hash(keys, salts[[[0, 2], [0, 3], [1, 4], [1, 5]]], (0.5, 0.6), drawn)
    together = drawn.astype(float) @ drawn.T / 40_000
    expected = np.where(np.eye(4), 0.3, np.where(np.kron(np.eye(2), np.ones((2, 2))), 0.18, 0.09))
    np.testing.assert_allclose(together, expected, atol=0.008)


@given(st.integers(0, 2**32), st.integers(2, 255))
def test_every_boosting_split_is_the_best_of_its_node(seed, levels):
    random = np.random.default_rng(seed)
    codes = random.integers(0, levels, (120, 3), dtype=np.uint8)
    rows = np.column_stack([random.normal(size=120), random.random(120) + 0.5])
    tree = Tree(np.zeros(16, np.int64), np.zeros(16, np.uint8), np.zeros((16, 2)))
    scratch = Scratch(np.empty(120, np.uint8), np.empty(121, np.uint32), np.empty((8, 6 * CODES)))
    grow_step(codes, rows, 5.0, scratch, tree)

    def gain(members, left):
        sides = np.array([rows[members & side].astype(float).sum(axis=0) for side in (left, ~left)])
        return (sides[:, 0] ** 2 / sides[:, 1]).sum() if sides[:, 1].min() >= 5 else 0

    nodes = np.ones(120, int)
    for node in range(1, 8):
        members, left = nodes == node, codes[:, tree.terms[node]] <= tree.cuts[node]
        best = max(gain(members, own <= cut) for own in codes.T for cut in np.unique(own))
        assert gain(members, left) == pytest.approx(best)
        nodes[members] = 2 * node + ~left[members]
    residuals = np.zeros(120)
    take_step(codes, tree, np.arange(16.0), -np.ones(120), residuals)
    np.testing.assert_array_equal(residuals, nodes)
