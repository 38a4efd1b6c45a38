"""`grf run` and `grf predict`, from files to published folders."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from pandas.testing import assert_frame_equal

from cases import MOMENTS, make_case, make_estimator
from grf_pipeline import CausalForest, load
from grf_pipeline.moments import make_moment
from outputs import snapshot

CONFIG, OUT = "conf/quickstart.toml", Path("runs/quickstart")
COVARIATES = ["age", "prior_score", "income", "urban"]
QUICK = {"forest__n_estimators": 60, "analysis": "{}"}


def estimates(folder=OUT):
    return pd.read_parquet(Path(folder, "estimates.parquet"))


def in_python(trees=60):
    data = pd.read_csv("data/tutoring.csv")
    known = {"treatment": data.tutored, "cluster": data.school, "treatment_hat": 0.5}
    return data, CausalForest(n_estimators=trees).fit(data[COVARIATES], data.score, **known)


def test_the_demo_through_prefect_finds_the_planted_effect(project):
    done = subprocess.run(
        [sys.executable, "-m", "grf_flows", "run", CONFIG], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.rstrip().endswith(f"Output: {project / OUT}")
    assert all(line.endswith(("…", " left", "TMPDIR.")) for line in done.stderr.splitlines()), (
        done.stderr
    )
    data, forest = in_python(2000)
    table = estimates()
    assert_frame_equal(table.drop(columns="pupil"), forest.estimate(), check_exact=True)
    assert list(table.columns[:3]) == ["row", "pupil", "parameter"]
    assert table.pupil.equals(data.pupil)
    assert table.estimate.corr(3 * (data.prior_score < 50) - data.age / 4) > 0.8
    manifest = json.loads((OUT / "manifest.json").read_text())
    assert manifest["config"]["data"]["covariates"] == COVARIATES
    assert manifest["config"]["forest"]["mtry"] == 4
    assert manifest["estimates"]["status"] == {"ok": 3000}


def test_bad_data_under_prefect_is_one_line(project):
    command = [sys.executable, "-m", "grf_flows", "run", CONFIG, "--set", "data.outcome=scor"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.splitlines() == [
        f"Error: {project}/data/tutoring.csv: There is no column 'scor'. Did you mean 'score'?"
    ]


def test_an_existing_cluster_queries_weights_and_scoring_agree(grf, client):
    data, forest = in_python()
    queries = data[:40].assign(pupil=[f"{i:03}" for i in range(40)]).iloc[:, ::-1]
    queries.to_csv("new.csv", index=False)
    settings = {"dask__address": client.scheduler.address, "output__weights": "true"}
    assert grf("run", CONFIG, predict__path="../new.csv", **settings, **QUICK)[0] == 0
    assert grf("predict", str(OUT), "new.csv", "--out", "scored")[0] == 0
    assert_frame_equal(estimates(), estimates("scored"), check_exact=True)
    assert list(estimates().pupil) == list(queries.pupil)
    np.testing.assert_array_equal(estimates().estimate, forest.predict(queries))
    np.testing.assert_array_equal(load(OUT).predict(), forest.predict())
    weights, alpha = pd.read_parquet(OUT / "weights.parquet"), forest.weights(queries).tocoo()
    np.testing.assert_array_equal(weights, np.column_stack([alpha.row, alpha.col, alpha.data]))


def test_row_numbers_and_stored_indexes_are_not_covariates(grf):
    data, forest = in_python()
    data.to_csv("numbered.csv")
    data.set_axis(np.arange(3000) ** 2).to_parquet("indexed.parquet")
    for path in ("../numbered.csv", "../indexed.parquet"):
        assert grf("run", CONFIG, data__path=path, **QUICK)[0] == 0
        np.testing.assert_array_equal(estimates().estimate, forest.predict())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data__treatment": "tutor"}, "tutoring.csv: There is no column 'tutor'"),
        ({"data__outcome": "income"}, "outcome 'income' is blank in"),
        ({"data__outcome": "tutored"}, "both data.outcome and data.treatment"),
        ({"data__covariates": '["age", "score"]'}, "both data.outcome and data.covariates"),
        ({"data__path": "nowhere.csv"}, "nowhere.csv: there is no such file"),
        ({"data__clusters": "school"}, "Unknown key data.clusters. Did you mean 'cluster'?"),
        ({"forest__n_estimator": 5}, "Unknown key forest.n_estimator"),
        ({"forest__sample_fraction": 0.9}, "sample_fraction = 0.9"),
        ({"forest__min_node_size": "many"}, "forest.min_node_size = 'many' is not valid"),
        ({"model__weighting": "kernel"}, "forest.n_estimators has no effect"),
        ({"model__moment": "mine.py:psi"}, "there is no file"),
        ({"seeds": 1}, "Unknown key seeds"),
        ({"predict__path": "quickstart.toml"}, "quickstart.toml"),
        ({"output__path": "../data"}, "grf-pipeline did not write it"),
    ],
)
def test_bad_input_exits_2_and_changes_nothing(grf, project, monkeypatch, overrides, message):
    assert grf("run", CONFIG, forest__n_estimators=2, analysis="{}")[0] == 0
    before = snapshot(project)
    monkeypatch.setattr(
        "grf_pipeline.weightings.forest.growth.Grower.grow", lambda *_: pytest.fail("a tree grew")
    )
    status, printed = grf("run", CONFIG, **overrides)
    assert (status, printed.count("\n")) == (2, 1)
    assert message in printed
    assert snapshot(project) == before


def test_only_our_own_files_are_ever_replaced(grf, project, monkeypatch):
    grf("run", CONFIG, **QUICK)
    first = estimates()
    assert grf("run", CONFIG, seed=1, **QUICK)[0] == 0
    assert not estimates().equals(first)
    before = snapshot(project)
    assert "holds a run" in grf("predict", str(OUT), "data/tutoring.csv", "--out", str(OUT))[1]

    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(pd.DataFrame, "to_parquet", full_disk)
    assert grf("run", CONFIG, **QUICK)[0] == 1
    assert snapshot(project) == before
    (OUT / "notes.txt").write_text("mine")
    status, printed = grf("run", CONFIG, **QUICK)
    assert (status, "holds notes.txt" in printed) == (2, True)


def run_case(grf, case, model):
    """Write a case as Parquet, and run it under these [model] keys."""
    roles = {key: pd.DataFrame(value) for key, value in case.arguments.items()}
    roles["outcome"] = pd.DataFrame(np.asarray(case.y)).add_prefix("y")
    pd.concat([case.X, *roles.values()], axis=1).to_parquet("case.parquet")
    keys = {f"data.{key}": list(frame.columns) for key, frame in roles.items()}
    keys |= {"data.path": "case.parquet", "output.path": "out"} | model
    Path("case.toml").write_text(
        "\n".join(f"{key} = {json.dumps(value)}" for key, value in keys.items())
    )
    status, printed = grf("run", "case.toml")
    assert status == 0, printed
    return estimates("out")


@pytest.mark.parametrize(("index", "name"), list(enumerate([*MOMENTS, "gmm"])))
def test_every_moment_runs_from_a_config(grf, index, name):
    case = make_case(name, n=300)
    moment = make_moment(case.moment)
    options = {"moment": moment.name, **moment.options()}
    sizes = {
        "forest": {"forest.n_estimators": 60, "forest.min_node_size": 20},
        "uniform": {},
        "kernel": {"model.bandwidth": 0.6},
        "knn": {"model.n_neighbors": 250},
    }
    for weighting in (
        "forest",
        ("uniform", "kernel", "knn")[2 if moment.uses_points else index % 3],
    )[: 2 - moment.forest_only]:
        sizes["forest"]["forest.adaptive"] = False
        model = {f"model.{key}": value for key, value in options.items() if value is not None}
        found = run_case(grf, case, model | {"model.weighting": weighting} | sizes[weighting])
        assert_frame_equal(
            found, case.fit(make_estimator(case, weighting)).estimate(), check_exact=True
        )
        assert Path("out/diagnostics.parquet").exists() == (moment.name == "instrumental")
        assert Path("out/labels.parquet").exists() == (name == "probability")


def test_a_config_names_a_moment_of_ones_own(grf):
    Path("mine.py").write_text("def psi(theta, obs):\n    return obs[0] - 2 * theta[0]\n")
    model = {
        "model.moment": "mine.py:psi",
        "model.parameters": ["half"],
        "model.weighting": "uniform",
    }
    case = make_case("mean")
    assert run_case(grf, case, model).estimate[0] == pytest.approx(case.y.mean() / 2)
    scoring = "predict", "out", "case.parquet", "--out", "scored"
    assert grf(*scoring)[0] == 2
    assert grf(*scoring, "--moment", "mine.py:psi")[0] == 0
    assert_frame_equal(estimates("scored"), estimates("out"))


@pytest.mark.parametrize(("shift", "tolerance"), [(0, 1e-12), (1e6, 1e-5)])
def test_a_noise_free_line_is_recovered_from_csv(grf, shift, tolerance):
    """Shifted, y is rounded at 6e-11, and the intercept lies 1e6 away from the data."""
    x = np.random.default_rng(0).uniform(0, 10, 200) + shift
    pd.DataFrame({"x": x, "y": 4.2 + 0.5 * x}).to_csv("line.csv", index=False)
    Path("line.toml").write_text(
        'data = {path = "line.csv", outcome = "y"}\noutput = {path = "out"}\n'
        'model = {moment = "linear", weighting = "uniform"}'
    )
    assert grf("run", "line.toml")[0] == 0
    intercept, slope = estimates("out").estimate[:2]
    assert intercept == pytest.approx(4.2, abs=tolerance)
    assert slope == pytest.approx(0.5, abs=max(1e-12, tolerance / 1e6))


def test_a_default_run_listens_on_loopback_only_and_leaves_no_process(project):
    command = [sys.executable, "-m", "grf_flows", "run", CONFIG, "--set=forest.n_estimators=200"]
    listening, family = set(), set()
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family |= set(members := [process, *process.children(recursive=True)])
                sockets = (socket for member in members for socket in member.net_connections())
                listening |= {socket.laddr for socket in sockets if socket.status == "LISTEN"}
            time.sleep(0.1)
    assert process.returncode == 0
    assert len(listening) >= 3  # Prefect's server, the scheduler and the worker
    assert {address.ip for address in listening} == {"127.0.0.1"}
    assert not psutil.wait_procs(family - {process}, timeout=10)[1]


def test_telemetry_is_off():
    program = "import grf_flows.flows, prefect.settings as s\n"
    program += "print(s.get_current_settings().model_dump_json())"
    settings = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    assert settings["server"]["analytics_enabled"] is False
    assert settings["cloud"]["enable_orchestration_telemetry"] is False


def test_warm_leaves_the_grower_in_the_cache_that_it_names():
    printed = subprocess.check_output([sys.executable, "-m", "grf_flows", "warm"], text=True)
    folder = printed.removeprefix("The kernels are in ").rpartition(". That took")[0]
    assert any("grow" in str(path.relative_to(folder)) for path in Path(folder).rglob("*.nbc"))
