"""`grf predict` in batches, from partitions, text and an object store."""

import json
import re
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from grf_pipeline import load
from processes import LOOPBACK, Processes, eventually, free_ports

CONFIG, OUT = "conf/quickstart.toml", "runs/quickstart"
QUICK = {"forest__n_estimators": 60, "analysis": "{}"}
WEED = ["-dir=.", "-master.telemetry=false", "-master.volumeSizeLimitMB=16", "-volume.max=30"]
WEED += ["-s3.port.iceberg=0"]


@pytest.mark.parametrize("layout", ["partitions", "text"])
def test_batches_keep_ids_and_order(grf, monkeypatch, layout):
    grf("run", CONFIG, **QUICK)
    data = pd.read_csv("data/tutoring.csv").assign(
        age=lambda own: own.age + (own.index % 1000 == 0) * 50
    )
    data["pupil"] = [*map(str, range(2999)), "007"]
    if layout == "text":
        data.to_csv("new", index=False, sep=";", decimal=",")
    else:
        data.assign(part=data.index // 250).to_parquet("new", partition_cols=["part"])
    monkeypatch.setattr("grf_pipeline.tables.reading.files.CELLS_PER_BATCH", 1000)
    monkeypatch.setattr("grf_pipeline.tables.reading.delimited.CHUNK", 10_000)
    monkeypatch.setattr("grf_pipeline.publish.exports.MOST_SAMPLED", 500)
    status, printed = grf("predict", OUT, "new", "--out", "scored")
    assert (status, printed.count("Warning: 3 of 3,000 query rows lie outside")) == (0, 1), printed
    found = pd.read_parquet("scored/estimates.parquet")
    assert list(found.pupil) == list(data.pupil)
    assert_frame_equal(found.drop(columns="pupil"), load(OUT).estimate(data), check_exact=True)


def test_blank_outcomes_are_dropped_on_request_and_rows_keep_their_numbers(grf):
    data = pd.read_csv("data/tutoring.csv")
    data.assign(score=data.score.mask(data.index.isin([0, 7]))).to_csv(
        "data/tutoring.csv", index=False
    )
    assert grf("run", CONFIG, **QUICK)[0] == 2
    assert "Dropped 2 row(s)" in grf("run", CONFIG, data__drop_blank="true", **QUICK)[1]
    found = pd.read_parquet(f"{OUT}/estimates.parquet")
    np.testing.assert_array_equal(found.row, data.index.drop([0, 7]))
    np.testing.assert_array_equal(found.pupil, data.pupil[found.row])


def test_categories_and_dates_go_from_a_file_to_scores(grf, capsys):
    from grf_flows.cli import main

    data = pd.read_csv("data/tutoring.csv")
    data["region"] = np.where(data.prior_score < 50, "north", data.pupil % 3)
    data["region"] = data.region.replace({"0": "south", "1": "east", "2": "west"})
    data["joined"] = (
        pd.Timestamp("2020-01-01") + pd.to_timedelta(data.pupil % 400, "D")
    ).dt.strftime("%d/%m/%Y")
    data["score"] += 6 * data.tutored * (data.region == "north")  # enough for a rule to pay
    data = data[["region", "joined", "age", "tutored", "score"]]
    data.to_csv("mixed.csv", index=False)
    assert main(["init", "mixed.csv"]) == 0
    Path("mixed.toml").write_text(starter := capsys.readouterr().out)
    assert '"region": category, 4 levels\n#   "joined": date' in starter
    settings = {
        "forest__n_estimators": 200,
        "data__categorical": "age",
        "analysis__policy_depth": 1,
    }
    assert grf("run", "mixed.toml", analysis__cost=5, **settings)[0] == 0
    assert re.search(r"region (not )?in \[.*→ treat", Path("runs/mixed/report.html").read_text())

    data = data.assign(
        joined=pd.to_datetime(data.joined, dayfirst=True), age=data.age.astype(float)
    )
    data.assign(region=data.region.mask(data.index < 5, "atlantis")).to_parquet("new.parquet")
    assert grf("predict", "runs/mixed", "new.parquet", "--out", "scored")[0] == 0
    manifest = json.loads(Path("scored/manifest.json").read_text())
    assert manifest["queries"]["unseen_levels"] == {"region": 5}
    expected = load("runs/mixed").predict(
        pd.read_csv("mixed.csv").assign(region=data.region.mask(data.index < 5))
    )
    np.testing.assert_array_equal(pd.read_parquet("scored/estimates.parquet").estimate, expected)


@pytest.fixture
def bucket(project, monkeypatch):
    weed = shutil.which("weed") or pytest.skip("needs SeaweedFS's weed on PATH")
    names = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    flags = [f"-{name}={port}" for name, port in ports.items()] + WEED
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
    endpoint = f"http://{LOOPBACK}:{ports['s3.port']}"
    local = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": LOOPBACK,
    }
    for name, value in (keys | local | {"XDG_CACHE_HOME": str(project / "cache")}).items():
        monkeypatch.setenv(name, value)
    with Processes(project) as processes:
        processes.start(weed, "server", "-s3", f"-ip={LOOPBACK}", f"-ip.bind={LOOPBACK}", *flags)
        system = fsspec.filesystem("s3", use_listings_cache=False)
        eventually(
            lambda: system.mkdirs("trials", exist_ok=True) or system.pipe_file("trials/ready", b"1")
        )
        yield system


def test_data_models_and_outputs_may_live_in_an_object_store(grf, bucket):
    data = pd.read_csv("data/tutoring.csv")
    bucket.put_file("data/tutoring.csv", "trials/tutoring.csv")
    data.assign(part=data.index // 1000).to_parquet(
        "trials/new", partition_cols=["part"], filesystem=bucket
    )
    remote = {"data__path": "s3://trials/tutoring.csv", "output__path": "s3://trials/run"}
    assert grf("run", CONFIG, output__weights="true", seed=1, **remote, **QUICK)[0] == 0
    assert grf("run", CONFIG, **remote, **QUICK)[0] == grf("run", CONFIG, **QUICK)[0] == 0
    assert not bucket.exists("trials/run/weights.parquet")
    assert (
        bucket.cat_file("trials/run/estimates.parquet")
        == Path(OUT, "estimates.parquet").read_bytes()
    )
    assert (
        grf("predict", "s3://trials/run", "s3://trials/new", "--out", "s3://trials/scored")[0] == 0
    )
    found = pd.read_parquet("trials/scored/estimates.parquet", filesystem=bucket)
    np.testing.assert_array_equal(found.estimate, load(OUT).predict(data))
    assert "did not write it" in grf("run", CONFIG, output__path="s3://trials/new")[1]


SUBCLASS = """
from dataclasses import dataclass

from grf_pipeline.moments.base import Moment
from grf_pipeline.solvers.mean import MeanEquations


@dataclass(kw_only=True, eq=False)
class Passing(Moment):
    name = "passing"
    mark: float = 0.0

    def equations(self, sample):
        passed = sample.roles["outcome"].values > self.mark
        return MeanEquations(passed.astype(float), sample.weights, ["share"])
"""


def test_a_run_of_the_users_subclass_is_scored_with_that_class(grf):
    Path("conf/mine.py").write_text(SUBCLASS)
    data = "{path = '../data/tutoring.csv', outcome = 'score', covariates = ['prior_score']}"
    own = {"model": "{moment = 'mine.py:Passing', mark = 50}", "data": data, "analysis": "{}"}
    grf("run", "conf/quickstart.toml", forest__n_estimators=50, **own)
    scoring = "predict", "runs/quickstart", "data/tutoring.csv", "--out=scored"
    status, printed = grf(*scoring)
    assert (status, "--moment file.py:MyMoment" in printed) == (2, True)
    assert grf(*scoring, "--moment=conf/mine.py:Passing")[0] == 0
    share = (pd.read_csv("data/tutoring.csv").score > 50).mean()
    assert pd.read_parquet("scored/estimates.parquet").estimate.mean() == pytest.approx(
        share, abs=0.02
    )
