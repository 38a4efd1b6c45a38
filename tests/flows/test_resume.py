"""Runs that are killed, starved of disk or started twice end as an undisturbed one does."""

import json
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import psutil
import pytest

from grf_flows.job import Job
from grf_pipeline import ProbabilityForest, QuantileForest, load
from grf_pipeline.publish.needs import BYTES_PER_ESTIMATE, Needs
from grf_pipeline.runtime.folders.publishing import publishing
from grf_pipeline.weightings.forest.settings import ForestSettings
from outputs import same_output, snapshot

CONFIG, OUT = "conf/quickstart.toml", Path("runs/quickstart")
SETTINGS = {"forest__n_estimators": 200, "analysis": "{}", "forest__nuisance_trees": 60}
# Runs the command, and signals itself at the given call of the given function.
SABOTEUR = """
import itertools, os, pkgutil, resource, sys
from grf_flows.cli import main
(owner, name, call, fault), calls = sys.argv[1:5], itertools.count(1)
original = getattr(pkgutil.resolve_name(owner), name)
def sabotaged(*arguments, **keywords):
    if next(calls) == int(call):
        if fault == "disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        else:
            os.kill(os.getpid(), int(fault))
    return original(*arguments, **keywords)
sabotaged.__name__ = name
setattr(pkgutil.resolve_name(owner), name, sabotaged)
sys.exit(main(sys.argv[5:]))
"""
PUT = "grf_pipeline.runtime.checkpoints:Checkpoints", "put"


def reuse():
    return json.loads((OUT / "manifest.json").read_text())["checkpoints"]


def sabotage(*fault):
    settings = [f"--set={key.replace('__', '.')}={value}" for key, value in SETTINGS.items()]
    command = [sys.executable, "-c", SABOTEUR, *map(str, fault), "run", CONFIG, "--direct"]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command + settings, start_new_session=True, **pipes) as process:
        printed = process.stderr.read()
    return process, printed


def is_in_group(process, group):
    try:
        return os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE
    except (OSError, psutil.Error):
        return False


@pytest.mark.parametrize(
    ("fault", "resumes"),
    [
        (("grf_flows.run", "read", 1, signal.SIGKILL.value), False),
        ((*PUT, 4, signal.SIGKILL.value), True),
        (("grf_pipeline.publish.exports:RowFiles", "append", 1, signal.SIGKILL.value), True),
        (("grf_flows.scoring", "write_report", 1, signal.SIGKILL.value), True),
        (("grf_pipeline.runtime.folders.publishing", "_move_in", 1, signal.SIGKILL.value), True),
        ((*PUT, 4, signal.SIGINT.value), True),
        ((*PUT, 4, "disk"), True),
    ],
    ids=["read", "fit", "estimate", "summarise", "publish", "ctrl-c", "full disk"],
)
def test_a_rerun_after_a_fault_gives_the_undisturbed_output(grf, fault, resumes):
    grf("run", CONFIG, output__path="../calm", **SETTINGS)
    grf("run", CONFIG, seed=1, **SETTINGS)
    before = snapshot(OUT)
    process, printed = sabotage(*fault)
    assert process.returncode == (-9 if fault[-1] == 9 else 1), printed
    assert "Traceback" not in printed
    assert not [each for each in psutil.process_iter() if is_in_group(each, process.pid)]
    assert snapshot(OUT) == before
    assert grf("run", CONFIG, **SETTINGS)[0] == 0
    assert (reuse()["reused"] > 0) == resumes
    same_output(OUT, "calm")
    assert [path.name for path in OUT.parent.iterdir()] == ["quickstart"]


@pytest.mark.parametrize("change", ["data", "config", "code"])
def test_nothing_is_reused_after_a_change(grf, monkeypatch, change):
    grf("run", CONFIG, **SETTINGS)
    if change == "data":
        data = pd.read_csv("data/tutoring.csv")
        data.assign(score=data.score + (data.index == 7)).to_csv("data/tutoring.csv", index=False)
    if change == "code":
        monkeypatch.setattr("grf_pipeline.runtime.checkpoints.code_version", lambda: "edited")
    grf("run", CONFIG, **SETTINGS, **{"forest__mtry": 2} if change == "config" else {})
    assert reuse()["reused"] == 0


def test_more_trees_grow_only_the_new_ones(grf, monkeypatch):
    from grf_pipeline.weightings.forest import growth

    settings = SETTINGS | {"forest__adaptive": "false"}
    more, grown, grow = settings | {"forest__n_estimators": 330}, [], growth.grow_block
    grf("run", CONFIG, output__path="../afresh", **more)
    grf("run", CONFIG, **settings)
    monkeypatch.setattr(growth, "grow_block", lambda *a: grown.append(grow(*a)) or grown[-1])
    grf("run", CONFIG, **more)
    assert sum(map(len, grown)) == 130
    same_output(OUT, "afresh", model=False)


def test_a_second_run_at_one_output_is_refused(grf):
    with publishing(OUT.resolve(), "run") as (staging, _):
        status, printed = grf("run", CONFIG, **SETTINGS)
        assert (status, "Another run is writing" in printed, staging.exists()) == (2, True, True)


def test_wide_data_needs_little_memory_per_thread():
    """Its nodes sort only their candidates, so a machine with many cores must not refuse it."""
    wide, narrow = (Needs.of((300_000, p), ForestSettings(), True) for p in (1000, 100))
    assert wide.per_thread <= narrow.per_thread < 0.3e9


@pytest.mark.parametrize("wide", ["quantiles", "classes"])
def test_the_stated_memory_bounds_what_many_parameters_take(wide):
    """NumPy reports its arrays to tracemalloc. The interpreter's share is a separate constant."""
    X, y = np.random.default_rng(0).random((1500, 3)), np.arange(1500) % 250
    settings = {"n_estimators": 50, "n_jobs": 1}
    forest = (
        QuantileForest(quantiles=np.linspace(0.01, 0.99, 250).tolist(), **settings)
        if wide == "quantiles"
        else ProbabilityForest(**settings)
    )
    forest.fit(X, y).estimate(X[:2])  # so that the kernels are loaded
    tracemalloc.start()
    forest._answers.solution(None)
    taken = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    for equations in [forest._model.predictor.equations] + [None] * (wide == "quantiles"):
        needs = Needs.of(X.shape, forest, False, equations)
        assert 10e6 < taken < needs.per_thread + BYTES_PER_ESTIMATE * 1500 * 250 < 10 * taken


def test_spilling_to_disk_changes_no_bit(grf, client, monkeypatch):
    grf("run", CONFIG, output__path="../calm", **SETTINGS)
    monkeypatch.setattr("grf_pipeline.runtime.spill.allowance.limit", 0)
    for module in ("weightings.forest.weighting", "tables.covariates"):
        monkeypatch.setattr(f"grf_pipeline.{module}.LARGE", 0)
    grf("run", CONFIG, dask__address=client.scheduler.address, **SETTINGS)
    same_output(OUT, "calm")


@pytest.mark.parametrize("lacking", ["memory", "disk"])
def test_what_cannot_fit_is_refused_at_once(grf, monkeypatch, lacking):
    if lacking == "memory":
        monkeypatch.setattr("grf_pipeline.publish.needs.memory_limit", lambda: 3e8)
    else:
        monkeypatch.setattr(
            "shutil.disk_usage", lambda path: psutil.disk_usage(path)._replace(free=1e6)
        )
    monkeypatch.setattr(Job, "on_cluster", lambda *_: pytest.fail("work began"))
    status, printed = grf("run", CONFIG)
    assert (status, f"of {lacking}" in printed) == (2, True)


@pytest.mark.parametrize("hard_links", [True, False])
def test_a_model_made_of_its_checkpoints_outlives_them(grf, monkeypatch, hard_links):
    grf("run", CONFIG, output__path="../calm", **SETTINGS)
    monkeypatch.setattr("grf_pipeline.runtime.storage.SMALLEST_PART", 1)
    if not hard_links:
        monkeypatch.setattr("os.link", Mock(side_effect=PermissionError))
    for trees in (100, 200, 200):  # the later runs take their parts from the model before
        assert grf("run", CONFIG, **SETTINGS | {"forest__n_estimators": trees})[0] == 0
    assert reuse()["reused"] > 0
    assert len(list(OUT.glob("model/part*.bin"))) > 3
    load(OUT).save("copy")
    assert not list(Path("copy").glob("part*"))
    for model in (OUT, "copy"):
        pd.testing.assert_frame_equal(load(model).estimate(), load("calm").estimate())
