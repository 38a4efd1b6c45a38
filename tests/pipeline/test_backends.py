"""Tasks, and the memory that they share."""

import pickle
import threading

import numpy as np
import pandas as pd

from cases import trial
from grf_kernels import alpha
from grf_pipeline import (
    RegressionForest,
)
from grf_pipeline.backends.base import Scratch, Threads
from grf_pipeline.forest import settings


def test_threads_form_their_weights_at_the_same_time(monkeypatch):
    meeting, assemble = threading.Barrier(2, timeout=30), alpha.assemble
    monkeypatch.setattr(alpha, "assemble", lambda *given: (meeting.wait(), assemble(*given)))
    X = np.random.default_rng(0).random((400, 2))
    forest = RegressionForest(n_estimators=60, adaptive=False, n_jobs=2).fit(X, X[:, 0])
    np.testing.assert_allclose(forest.weights().sum(axis=1), 1)


def test_scratch_memory_neither_travels_nor_outlives_its_tasks():
    def task(item, scratch):
        scratch.idle.append(item)
        return len(scratch.idle), pickle.loads(pickle.dumps(scratch)).idle

    scratch = Scratch()
    assert list(Threads(1).map("", task, "ab", scratch)) == [(1, []), (2, [])]
    assert not scratch.idle


def test_halving_the_last_blocks_changes_no_estimate(monkeypatch):
    X, y, _ = trial(n=20_000)
    forest, found = RegressionForest(n_estimators=50, adaptive=False), []
    for edges in (settings.block_edges, settings.task_edges):
        monkeypatch.setattr("grf_pipeline.forest.growth.task_edges", edges)
        monkeypatch.setattr(settings, "CELLS_PER_BLOCK", 1_000_000)
        found.append((list(map(len, forest.fit(X, y).weighting_.blocks)), forest.estimate(X[:50])))
    assert [sizes for sizes, _ in found] == [[16, 16, 16, 2], [16, 8, 8, 8, 8, 2]]
    pd.testing.assert_frame_equal(found[0][1], found[1][1], check_exact=True)
