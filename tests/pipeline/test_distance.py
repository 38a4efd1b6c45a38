"""Kernel and nearest-neighbour weights against a search of every pair of rows."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from grf_pipeline import LocalGMM


@settings(max_examples=20)
@given(st.integers(5, 700), st.integers(1, 4), st.booleans(), st.integers(0, 2**32))
def test_a_kernel_reaches_every_row_in_its_support(rows, columns, clustered, seed):
    random = np.random.default_rng(seed)
    X, width = random.normal(size=(rows, columns)), random.uniform(0.2, 3)
    units = np.arange(rows) // (1 + clustered)
    model = LocalGMM("mean", weighting="kernel", bandwidth=width)
    model.fit(X, random.random(rows), cluster=units if clustered else None)
    heights = (1 - cdist(X / width, X / width, "sqeuclidean")).clip(0) * (units[:, None] != units)
    expected = heights / heights.sum(axis=1, keepdims=True).clip(1e-300)
    np.testing.assert_allclose(model.weights().toarray(), expected, atol=1e-9)


@settings(max_examples=20)
@given(st.integers(12, 700), st.sampled_from([0, 1, 9]), st.booleans(), st.integers(0, 2**32))
def test_no_row_is_left_out_for_a_farther_one(rows, digits, clustered, seed):
    random = np.random.default_rng(seed)
    X, count = (3 * random.normal(size=(rows, 2))).round(digits), int(random.integers(1, rows))
    units = np.arange(rows) // (1 + 2 * clustered)
    model = LocalGMM("mean", weighting="knn", n_neighbors=count)
    chosen = model.fit(X, random.random(rows), cluster=units).weights().toarray() > 0
    distances = cdist(X / X.std(axis=0), X / X.std(axis=0))
    distances[units[:, None] == units] = np.inf
    nearest = np.sort(np.where(chosen, distances, np.inf))[:, :count]
    np.testing.assert_allclose(nearest, np.sort(distances)[:, :count], atol=1e-9)
    assert chosen.sum(axis=1).max() <= count


@pytest.mark.parametrize("size", [{"n_neighbors": 40}, {"bandwidth": 0.3}])
def test_a_query_does_not_depend_on_the_others(size, monkeypatch):
    random = np.random.default_rng(0)
    X, y = random.random((900, 2)).round(2), random.random(900)
    model = LocalGMM("mean", weighting="knn" if "n_neighbors" in size else "kernel", **size)
    together = model.fit(X, y).estimate(X)[["estimate", "std_error"]].to_numpy()
    monkeypatch.setattr("grf_pipeline.weightings.distance.ENTRIES_PER_BLOCK", 100)
    apart = model.estimate(X[::-7])[["estimate", "std_error"]].to_numpy()
    np.testing.assert_array_equal(apart, together[::-7])
    assert model.estimate(X[:0]).empty
