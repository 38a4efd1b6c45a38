"""`grf run`, `grf predict` and `grf init` on tables as users keep them."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from grf_flows.config import read_run_config
from grf_flows.starter import starter
from grf_flows.training import choose_covariates, fit_arguments, training_source
from grf_pipeline.tables.reading.files import Source

random = np.random.default_rng(0)
TRIAL = pd.DataFrame({"age": random.integers(20, 60, 200), "treat": random.integers(0, 2, 200)})
TRIAL["spend"] = (50 + 5 * TRIAL.treat + random.normal(size=200)).round(2)
CONFIG = """
data = {path = "a.csv", outcome = "spend", treatment = "treat"}
model = {moment = "causal"}
forest = {n_estimators = 20, adaptive = false}
output = {path = "out"}
"""


@pytest.fixture
def run(grf):
    """Run the config with some keys set, and return the manifest."""
    Path("job.toml").write_text(CONFIG)

    def call(**keys):
        status, printed = grf("run", "job.toml", **keys)
        assert status == 0, printed
        return json.loads(
            Path(printed.split("Output: ")[1].splitlines()[0], "manifest.json").read_text()
        )

    return call


def estimates(folder="out"):
    return pd.read_parquet(f"{folder}/estimates.parquet")


def test_ids_and_lists_are_no_default_covariates(run):
    table = TRIAL.sort_values("treat")
    table.to_csv("a.csv", index=False)
    run()
    expected = estimates()
    extras = {"entry": range(1, 201), "name": [f"n{k}" for k in range(200)], "tags": [[1]] * 200}
    table.assign(**extras).to_parquet("a.parquet", index=False)
    manifest = run(data__path="a.parquet")
    pd.testing.assert_frame_equal(estimates(), expected)
    assert list(manifest["data"]["left_out"]) == ["entry", "name", "tags"]
    assert "Left out of the covariates: 'entry' (a serial number)" in manifest["warnings"][0]
    chosen = run(
        data__path="a.parquet", data__covariates='["age", "entry"]', data__treatment_hat=0.5
    )
    assert list(chosen["data"]["kinds"]) == ["age", "entry"]


@pytest.mark.parametrize("path", ["parts", "parts/**/*.parquet"])
def test_outputs_inside_the_input_are_never_read_back(run, grf, path):
    Path("parts/.out.work/kept").mkdir(parents=True)
    for file in ("parts/a.parquet", "parts/.out.work/kept/left.parquet"):
        TRIAL.to_parquet(file)
    first = run(data__path=path, output__path="parts/out")["data"]
    run(data__path=path, output__path="parts/dated", output__dated="true")
    for _ in range(2):
        assert grf("predict", "parts/out", path, "--out", "parts/scored")[0] == 0
    assert run(data__path=path, output__path="parts/out")["data"] == first
    assert first["rows"] == len(estimates("parts/scored")) == 200
    assert len(Source("parts/dated/*/estimates.parquet", []).read()) == 200


def test_drop_blank_covers_clusters_and_weights(run):
    rows = TRIAL.index
    shop = pd.Series([f"s{row % 50}" for row in rows]).mask(rows == 3, "\\N")
    TRIAL.assign(shop=shop, weight=np.where(rows == 8, np.nan, 1)).to_csv("a.csv", index=False)
    run(data__cluster="shop", data__sample_weight="weight", data__drop_blank="true")
    assert estimates().row.tolist() == rows.drop([3, 8]).tolist()


def test_a_sheet_is_chosen_for_training_and_for_scoring(run, grf):
    with pd.ExcelWriter("a.xlsx") as book:
        TRIAL.to_excel(book, sheet_name="2023")
        TRIAL[:7].to_excel(book, sheet_name="new")
    assert tomllib.loads(starter("a.xlsx"))["data"]["sheet"] == "2023"
    run(data__path="a.xlsx", data__sheet=2023, predict__path="a.xlsx", predict__sheet="new")
    assert "data.sheet" in grf("predict", "out", "a.xlsx", "--out", "scored")[1]
    assert grf("predict", "out", "a.xlsx", "--out", "scored", data__sheet="new")[0] == 0
    assert len(estimates()) == 7
    pd.testing.assert_frame_equal(estimates("scored"), estimates())


def test_scoring_reads_days_as_training_did_and_keeps_categorical_ids(run, grf):
    days = pd.date_range("2024-01-01", periods=200)
    table = TRIAL.assign(spend=TRIAL.spend + TRIAL.treat * days.month, who=range(200))
    table.assign(day=days.strftime("%d/%m/%Y")).to_csv("a.csv", index=False)
    run(data__id="who")
    new = pd.DataFrame({"age": 30, "day": ["01/06/2024", "2024-06-01", "2024-01-06"]})
    new.assign(who=pd.Categorical([7, 8, 9])).to_parquet("new.parquet")
    assert grf("predict", "out", "new.parquet", "--out", "scored")[0] == 0
    found = estimates("scored")
    assert found.estimate[0] == found.estimate[1] != found.estimate[2]
    assert (found.who.tolist(), found.who.dtype) == ([7, 8, 9], "int64")


def test_chances_by_arm_reach_fit_as_numbers_and_columns(project):
    chances = np.linspace(0.1, 0.2, 200)
    TRIAL.assign(p_email=chances).to_csv("a.csv", index=False)
    Path("job.toml").write_text(CONFIG)
    config = read_run_config(
        Path("job.toml"), ['data.treatment_hat={ none = 0.8, email = "P email" }']
    )
    table = training_source(config, pytest.fail).read()
    X, arguments = fit_arguments(table, choose_covariates(table, config, print)[0], config.data, [])
    given = arguments["treatment_hat"]
    assert (list(given), given["none"], list(X)) == (["none", "email"], 0.8, ["age"])
    np.testing.assert_array_equal(given["email"], chances)


def test_init_notes_a_row_of_totals_and_leaves_a_doubtful_mark_to_the_run(project):
    Path("a.csv").write_text("who;spend\na;1.100\nb;1.200\nc;1.300\nTotal;3.600\n")
    assert "# a.csv: left out the last 1 row(s)" in (text := starter("a.csv"))
    assert tomllib.loads(text)["data"] == {"path": str(project / "a.csv"), "outcome": "spend"}


IDS = random.permutation(200) + 1000
ARMS = random.choice(["none", "email", "coupon"], 200)
WORDED = TRIAL.treat.map({0: "control", 1: "treated"})


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (TRIAL.assign(customer_id=IDS), ("spend", "treat", "customer_id", "causal")),
        (TRIAL.reset_index().iloc[:, ::-1], ("spend", "treat", None, "causal")),
        (TRIAL.assign(urban=IDS % 2, prior_spend=IDS / 7), ("spend", "treat", None, "causal")),
        (TRIAL.drop(columns="treat").assign(cell=WORDED), ("spend", "cell", None, "causal")),
        (TRIAL.drop(columns="treat").assign(arm=ARMS), ("spend", "arm", None, "multi_arm")),
        (
            TRIAL.drop(columns="spend").assign(converted=IDS % 2),
            ("converted", "treat", None, "causal"),
        ),
        (TRIAL.set_axis(list("abc"), axis=1).assign(d=range(200)), ("c", "b", None, "causal")),
        (TRIAL[["age", "spend"]].assign(age_group=ARMS), ("spend", None, None, "mean")),
    ],
)
def test_init_finds_the_roles_beside_pandas_row_numbers(project, table, expected):
    table.to_csv("a.csv")
    config = tomllib.loads(starter("a.csv"))
    found = *map(config["data"].get, ("outcome", "treatment", "id")), config["model"]["moment"]
    assert found == expected
