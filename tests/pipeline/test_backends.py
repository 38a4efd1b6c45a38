"""Tasks, and the memory that they share."""

import pickle
import sys
import threading

import numpy as np
import pandas as pd
import pytest
from distributed import Client
from sklearn.linear_model import LinearRegression

from cases import trial
from grf_kernels.alpha import assembly
from grf_pipeline import CausalForest, RegressionForest
from grf_pipeline.runtime.backend import Scratch, Threads
from grf_pipeline.runtime.cluster import Cluster
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import ClusterError
from grf_pipeline.runtime.version import code_version
from grf_pipeline.studies.study import Study
from grf_pipeline.weightings.forest import settings


def test_threads_form_their_weights_at_the_same_time(monkeypatch):
    meeting, assemble = threading.Barrier(2, timeout=30), assembly.assemble
    monkeypatch.setattr(assembly, "assemble", lambda *given: (meeting.wait(), assemble(*given)))
    X = np.random.default_rng(0).random((400, 2))
    forest = RegressionForest(n_estimators=60, adaptive=False, n_jobs=2).fit(X, X[:, 0])
    np.testing.assert_allclose(forest.weights().sum(axis=1), 1)


def test_scratch_memory_neither_travels_nor_outlives_its_tasks():
    def task(item, scratch):
        scratch.idle.append(item)
        return len(scratch.idle), pickle.loads(pickle.dumps(scratch)).idle

    scratch = Scratch()
    assert list(Threads(1).map(task, "ab", scratch)) == [(1, []), (2, [])]
    assert not scratch.idle


def test_halving_the_last_blocks_changes_no_estimate(monkeypatch):
    X, y, _ = trial(n=20_000)
    forest, found = RegressionForest(n_estimators=50, adaptive=False), []
    for edges in (lambda *given, halve_last: settings.block_edges(*given), settings.block_edges):
        monkeypatch.setattr("grf_pipeline.weightings.forest.growth.block_edges", edges)
        monkeypatch.setattr(settings, "CELLS_PER_BLOCK", 1_000_000)
        found.append(
            (list(map(len, forest.fit(X, y)._model.weighting.blocks)), forest.estimate(X[:50]))
        )
    assert [sizes for sizes, _ in found] == [[16, 16, 16, 2], [16, 8, 8, 8, 8, 2]]
    pd.testing.assert_frame_equal(found[0][1], found[1][1], check_exact=True)


def test_stored_results_wait_on_disk_and_can_move_between_workers(client):
    backend = Cluster(client)
    stored = list(backend.store(np.arange, [10**6, 10**6 + 1, 10**6 + 2, 5]))
    assert max(client.nbytes(summary=False)[future.key] for future in stored) < 1000
    joined = next(backend.map(np.concatenate, [stored]))
    expected = np.concatenate([np.arange(size) for size in (10**6, 10**6 + 1, 10**6 + 2, 5)])
    np.testing.assert_array_equal(joined, expected)


def test_a_closed_client_is_named(client):
    X, y, _ = trial(n=200)
    with Client(client.scheduler.address, set_as_default=False) as own:
        forest = RegressionForest(n_estimators=20, adaptive=False, client=own).fit(X, y)
        expected, unfinished = forest.predict(X), Cluster(own).map(abs, range(100))
        next(unfinished)
    for use in (lambda: forest.predict(X), lambda: forest.fit(X, y), lambda: list(unfinished)):
        with pytest.raises(ClusterError, match=r"client is closed.*client=None"):
            use()
    np.testing.assert_array_equal(forest.set_params(client=None).predict(X), expected)


def test_a_worker_with_another_python_is_refused(client, monkeypatch):
    own = f"Python 3.{sys.version_info.minor}"
    other = code_version().replace(own, "Python 3.99")
    monkeypatch.setattr("grf_pipeline.runtime.cluster.code_version", lambda: other)
    with pytest.raises(ClusterError, match=f"{own}, but this client has .*Python 3.99"):
        list(Cluster(client).map(abs, [1]))


def test_a_worker_that_rounds_otherwise_is_refused(client):
    backend = Cluster(client)
    assert list(backend.map(abs, range(-4, 0))) == [4, 3, 2, 1]
    backend._rounding = client.submit(str, "that of another processor")
    with pytest.raises(ClusterError, match="another kind of processor"):
        list(backend.map(abs, [1]))


def test_scikit_learn_must_match_only_when_a_model_travels(client, monkeypatch, tmp_path):
    def design(n, random):
        X, y, treatment = random.random((n, 2)), random.random(n), np.arange(n) % 2
        return {"X": X, "y": y, "treatment": treatment, "truth": 0.0}

    monkeypatch.setattr(
        "grf_pipeline.runtime.user_code.library_version", lambda name: f"{name} 0.1"
    )
    refused = {"expected_exception": ClusterError, "match": "this client has scikit-learn 0.1"}
    X, y, treatment = trial(n=200)
    forest = CausalForest(n_estimators=60, adaptive=False, client=client)
    with pytest.raises(**refused):
        forest.set_params(nuisance_model=LinearRegression()).fit(X, y, treatment=treatment)

    def study(**model):
        method = {"model": {"moment": "causal", **model}, "forest": {"n_estimators": 60}}
        settings = {"designs": [design], "grid": {"n": [200]}, "replications": 2}
        found = Study(settings | {"methods": {"m": method}}, tmp_path, tmp_path / "out", False)
        found.compute(Context(Cluster(client)))
        found.write(tmp_path, print)
        return found.results

    assert study().failure.isna().tolist() == [True, True]
    with pytest.raises(**refused):
        study(nuisance_model="sklearn.linear_model:LinearRegression")
