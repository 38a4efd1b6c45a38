"""`grf study`, against designs whose sampling distribution is known."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from browser import rendered
from grf_flows.config import read_study_config
from grf_pipeline.runtime.backend import Threads
from grf_pipeline.runtime.context import Context
from grf_pipeline.studies.study import Study

CONFIG = """
designs = ["line"]
replications = 6
test_points = 1
grid.n = [30, 120]
methods.ols.model = {moment = "linear", weighting = "uniform"}
output.path = "out"
"""
MINE = """
def coin(n, random, level: float = 3.0, fragile: bool = False):
    y = level + random.normal(size=n)
    if fragile and n > 1 and y[0] > level:
        raise RuntimeError("heads")
    return {"X": random.random((n, 1)), "y": y, "truth": level}
"""
MEAN = '{mean.model = {moment = "mean", weighting = "uniform"}}'


@pytest.fixture
def study(grf, client):
    Path("study.toml").write_text(CONFIG)
    Path("mine.py").write_text(MINE)
    address = client.scheduler.address
    return lambda **overrides: grf("study", "study.toml", dask__address=address, **overrides)


def replications(folder="out"):
    return pd.read_parquet(f"{folder}/replications.parquet").drop(columns="seconds")


def computed():
    return json.loads(Path("out/manifest.json").read_text())["fits_computed"]


def test_measures_match_the_theory_of_a_sample_mean(study):
    settings = {"designs": '["mine.py:coin"]', "methods": MEAN, "replications": 200}
    assert study(**settings, grid__n="[25, 400]")[0] == 0
    table, rows = pd.read_parquet("out/performance.parquet"), replications().query("n == 25")
    found = table[table.n.eq(25).fillna(True)].set_index("measure")
    theory = {"bias": 0, "mse": 1 / 25, "empirical_se": 0.2, "model_se": 0.2, "coverage": 0.938}
    for measure, value in (theory | {"rate": -1, "studentised_skewness": 0}).items():
        assert abs(found.value[measure] - value) < 3.5 * found.mc_error[measure], measure
    share = rows.coverage.mean()
    assert found.mc_error["coverage"] == pytest.approx(np.sqrt(share * (1 - share) / 200))
    assert found.mc_error["bias"] == pytest.approx(rows.estimate.sem())
    assert found.value["empirical_se"] == pytest.approx(rows.estimate.std())
    np.testing.assert_allclose(rows.relative_error, abs(rows.estimate - 3) / 3)
    page = rendered(Path("out/report.html"))
    assert page.count("<img") == 4
    assert "400 fits finished" in page


def test_growing_a_study_computes_only_what_is_new(study):
    study()
    first = replications()
    more = {"replications": 8, "grid__n": "[60, 30, 120]"}
    more["methods__twin__model"] = (
        '{moment = "linear", weighting = "uniform", small_sample = false}'
    )
    assert study(**more)[0] == 0
    assert computed() == 2 * 3 * 8 - 2 * 6
    grown = replications()
    kept = grown.query("method == 'ols' and n != 60 and replication < 6")
    assert_frame_equal(kept.reset_index(drop=True), first)
    ols, twin = (rows.estimate.to_numpy() for _, rows in grown.groupby("method"))
    np.testing.assert_array_equal(ols, twin)
    study(**more, output__path="afresh")
    assert_frame_equal(replications("afresh"), grown)
    study(**more, seed=1)
    assert computed() == 2 * 3 * 8


def test_an_interrupted_study_resumes(study, monkeypatch):
    class Interrupted(Threads):
        def map(self, *arguments):
            yield next(super().map(*arguments))
            raise KeyboardInterrupt

    monkeypatch.setattr("grf_pipeline.studies.runner.SECONDS_PER_BATCH", 0.02)
    with pytest.raises(KeyboardInterrupt):
        read_study_config(Path("study.toml")).open().compute(Context(Interrupted(1)))
    assert study()[0] == 0
    assert 0 < computed() < 12
    study(output__path="afresh")
    assert_frame_equal(replications(), replications("afresh"))


def test_an_edited_design_is_computed_again(study):
    settings = {"designs": '["mine.py:coin"]', "methods": MEAN}
    study(**settings)
    Path("mine.py").write_text(MINE.replace("level + random", "level + 9 + random"))
    study(**settings)
    assert replications().error.min() > 8


def test_failures_are_counted_and_stop_nothing(study):
    status, printed = study(designs='["mine.py:coin"]', methods=MEAN, options__fragile="true")
    failures = replications().failure
    assert status == 0
    assert set(failures.dropna()) == {"RuntimeError: heads"}
    assert f"{failures.count()} replication(s) of mean failed" in printed
    table = pd.read_parquet("out/performance.parquet")
    assert table.query("measure == 'failures'").value.sum() == failures.count() < 12


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"designs": '["lime"]'}, "no design 'lime'. Did you mean 'line'?"),
        ({"grid__nose": "[1]"}, "grid.nose is no option"),
        ({"grid__n": "[0]"}, "grid.n must hold whole numbers"),
        ({"grid__noise": '["loud"]'}, "noise = 'loud' is not valid"),
        ({"replications": 10**9}, "the limit is"),
        ({"methods__ols__model__moment": "causal"}, "needs the treatment"),
    ],
)
def test_a_bad_study_fails_before_any_work(study, overrides, message):
    status, printed = study(**overrides)
    assert (status, message in printed, Path("out").exists()) == (2, True, False), printed


def test_a_planted_effect_is_recovered_on_the_users_covariates(study, grf, client):
    settings = {"replications": 2, "grid": "{n = [1500]}", "output__points": "true"}
    settings["methods__causal_forest__forest__n_estimators"] = 200
    grf("study", "conf/studies/planted.toml", dask__address=client.scheduler.address, **settings)
    points = pd.read_parquet("runs/planted/points.parquet")
    assert points.estimate.corr(points.truth) > 0.8


@pytest.mark.parametrize(
    "config", sorted(Path(__file__).parents[2].glob("conf/studies/*")), ids=lambda path: path.stem
)
def test_every_example_study_is_valid(config, project):
    study = read_study_config(Path("conf/studies", config.name), ["replications=1"]).open()
    assert isinstance(study, Study)
    assert study.to_compute == sum(len(methods) for _, methods in study.plan.pairs) > 0
