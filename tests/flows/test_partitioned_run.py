"""`grf run` on a table in partitions: the same bytes from any files, workers or interruptions."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import polars
import pyarrow.parquet as pq
import pytest

from grf_flows.run import prepare
from outputs import same_output

ROWS = 6000
CONFIG = """
[data]
path = "whole.parquet"
outcome = "y"
treatment = "w"
cluster = "household"
id = "person"
drop_blank = true
[model]
moment = "causal"
[forest]
n_estimators = 60
max_growing_rows = 250
[analysis]
by = "kind"
projection = ["a", "kind"]
priority = "b"
heterogeneity = true
policy_depth = 1
[output]
path = "out"
"""


def people():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(ROWS, 2)).round(4), columns=["a", "b"])
    table["kind"], table["w"] = random.choice(["new", "old"], ROWS), random.integers(0, 2, ROWS)
    table["y"] = (table.b + table.w * (table.a > 0) + random.normal(size=ROWS)).round(4)
    table.loc[::500, "y"] = np.nan
    return table.assign(person=np.arange(ROWS) + 10**6, household=random.integers(0, 2500, ROWS))


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calm")
    people().to_parquet(folder / "whole.parquet", row_group_size=700)
    (folder / "run.toml").write_text(CONFIG)
    prepare(str(folder / "run.toml")).execute()
    return folder


@pytest.fixture
def again(calm, project):
    """Run the same job here. Each event is called once, when its stage has so many tasks done."""
    for name in ("whole.parquet", "run.toml"):
        shutil.copy(calm / name, project)

    def run(*overrides, events=None):
        pending = dict(events or {})
        prepare("run.toml", overrides).execute(lambda *now: pending.pop(now[:2], lambda: None)())
        assert not pending
        return json.loads(Path("out/manifest.json").read_text())

    return run


def test_the_files_describe_every_row(calm):
    table, out = people().dropna(), calm / "out"
    estimates, scores = (
        pd.read_parquet(out / f"{name}.parquet") for name in ("estimates", "scores")
    )
    for own in (estimates, scores):
        assert own.row.tolist() == table.index.tolist()
        assert own.person.tolist() == table.person.tolist()
    assert np.mean((estimates.estimate.to_numpy() - (table.a > 0)) ** 2) < 0.05
    summary = pd.read_parquet(out / "summary.parquet").drop_duplicates("quantity")
    summary = summary.set_index("quantity").estimate
    assert summary["ate"] == pytest.approx(scores.score.mean())
    assert summary["mean_estimate"] == pytest.approx(estimates.estimate.mean())
    assert {"projection", "autoc", "group_effect", "policy_value", "calibration"} < {*summary.index}
    manifest = json.loads((out / "manifest.json").read_text())
    assert manifest["data"]["rows"] == manifest["estimates"]["rows"] == len(table)
    assert (manifest["data"]["dropped_rows"], manifest["data"]["core_rows"]) == (12, 1000)
    assert not [line for line in manifest["warnings"] if line.startswith("Left out")]


def test_the_workers_parts_make_one_file_that_another_library_reads(calm):
    path = calm / "out/estimates.parquet"
    assert pq.ParquetFile(path).num_row_groups == 4
    assert (
        polars.read_parquet(path)["estimate"].to_list() == pd.read_parquet(path).estimate.tolist()
    )


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_any_split_into_files_gives_the_same_bytes(again, calm, suffix):
    (folder := Path("parts/whole.parquet")).mkdir(parents=True)
    for number, span in enumerate(np.split(np.arange(ROWS), [1, 900, 901, 4444])):
        getattr(people().iloc[span], f"to_{suffix}")(folder / f"{number}.{suffix}", index=False)
    again("data.path=parts/whole.parquet")
    same_output("out", calm / "out")


def test_workers_read_and_write_for_themselves(again, calm, client, monkeypatch):
    monkeypatch.setattr("grf_flows.large.send_to_workers", None)
    again(f"dask.address={client.scheduler.address}")
    same_output("out", calm / "out")


def test_workers_that_see_no_files_are_sent_the_rows(again, calm, client):
    def hide(folder):
        """As on a machine without the client's folders."""
        import sys

        def refuse(event, arguments):
            if event == "open" and str(arguments[0]).startswith(folder):
                raise FileNotFoundError(arguments[0])

        sys.addaudithook(refuse)

    client.run(hide, str(Path.cwd()))
    again(f"dask.address={client.scheduler.address}", events={("Batches read", 1): lambda: None})
    same_output("out", calm / "out")


def test_an_interrupted_run_reuses_its_filled_leaves(again, calm):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        again(events={("Writing the estimates", 3): interrupt})
    assert not Path("out").exists()
    assert again()["checkpoints"]["reused"] > 10
    same_output("out", calm / "out")


def test_its_model_scores_new_rows_and_alpha_covers_the_table(again, grf):
    people()[:3].to_parquet("new.parquet")
    again("predict.path=new.parquet", "output.weights=true", "analysis={}")
    weights = pd.read_parquet("out/weights.parquet")
    np.testing.assert_allclose(weights.groupby("row").weight.sum(), 1)
    assert weights.training_row.nunique() > 1000
    assert (weights.training_row % 500 != 0).all()
    assert grf("predict", "out", "new.parquet", "--out", "scored")[0] == 0
    assert pd.read_parquet("scored/estimates.parquet").equals(
        pd.read_parquet("out/estimates.parquet")
    )


def test_all_the_weights_of_such_a_table_are_refused(again, grf):
    status, printed = grf("run", "run.toml", output__weights="true")
    assert status == 2
    assert "Name the rows whose weights you want" in printed


def test_least_squares_streams(again, monkeypatch):
    settings = "model={moment = 'causal', weighting = 'uniform'}", "forest={}", "analysis={}"
    again(*settings)
    whole = pd.read_parquet("out/summary.parquet").query("quantity == 'coefficient'")
    monkeypatch.setattr("grf_pipeline.model.local_specification.PAPER_ROWS", 1000)
    assert again(*settings)["data"]["core_rows"] == 1000
    streamed = pd.read_parquet("out/summary.parquet").query("quantity == 'coefficient'")
    np.testing.assert_allclose(streamed.estimate, whole.estimate, rtol=1e-9)
    np.testing.assert_allclose(streamed.std_error, whole.std_error, rtol=0.02)
