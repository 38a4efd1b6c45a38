"""Evaluating, deciding, reshaping and watching, through the command."""

import json
import os
import re
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

import grf_pipeline
from browser import rendered
from grf_flows import run
from grf_flows.cli import main
from grf_pipeline.runtime.cautions import Code

ROOT = Path(__file__).parents[2]
CONFIG = """
data = {path = "data/january.csv", outcome = "spend", treatment = "offer", id = "customer"}
model = {moment = "multi_arm"}
forest = {n_estimators = 100}
analysis = {cost = {email = 0.5, coupon = "postage"}, policy_depth = 2, by = "region"}
output = {path = "january"}
"""
CUSTOMERS, FEBRUARY = "data/customers.csv", "data/february.csv"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("campaign")
    shutil.copytree(ROOT / "data", folder / "data")
    (folder / "run.toml").write_text(CONFIG)
    run.prepare(str(folder / "run.toml"), ["output.export=true", "data.keep=region"]).execute()
    return folder / "january"


@pytest.fixture
def record(grf, capsys):
    """Runs a command with --json, and gives all that it prints on standard output."""
    Path("run.toml").write_text(CONFIG)

    def call(*arguments, **overrides):
        pairs = [f"--set={key.replace('__', '.')}={value}" for key, value in overrides.items()]
        main([*map(str, arguments), "--direct", "--json", *pairs])
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return call


def codes(result):
    return {warning["code"] for warning in result["warnings"]}


def true_effects(table, actions):
    email, coupon = 4 * (table.days_since_order < 90), 1 + 8 * (table.region == "north")
    return (actions == "email") * email + (actions == "coupon") * coupon


def test_a_run_stores_its_policy_its_groups_and_its_drivers(trained):
    data, forest = pd.read_csv(ROOT / FEBRUARY), grf_pipeline.load(trained)
    policy = forest.policy_tree(cost={"email": 0.5, "coupon": "postage"})
    assert json.loads((trained / "policy.json").read_text()) == policy.to_dict()
    query = f"SELECT {(trained / 'policy.sql').read_text()} FROM '{ROOT / FEBRUARY}'"
    assert duckdb.sql(query).df().iloc[:, 0].tolist() == policy.predict(data).tolist()
    groups = pd.read_parquet(trained / "summary.parquet").query("by == 'region'")
    by_group = groups.set_index(["parameter", "group"]).estimate
    assert by_group["coupon", "north"] == pytest.approx(9, abs=1.5)
    drivers = pd.read_parquet(trained / "tables/drivers.parquet")[:2]
    assert drivers.covariate.tolist() == ["region", "days_since_order"]
    assert "What drives the effect" in rendered(trained / "report.html")
    january = pd.read_csv(ROOT / "data/january.csv")
    assert pd.read_parquet(trained / "scores.parquet").region[::2].tolist() == list(january.region)


@pytest.mark.parametrize("folder", ["model", "export"])
def test_a_budget_becomes_a_list_with_an_expected_gain(record, trained, folder):
    settings = {"analysis__budget": 400, "output__explain": "true"}
    result = record("predict", trained / folder, CUSTOMERS, "--out=list", **settings)
    assert "drift" not in codes(result)
    customers, actions = pd.read_csv(CUSTOMERS), pd.read_parquet("list/actions.parquet")
    assert list(actions) == ["row", "customer", "action", "effect", "cost", "region"]
    assert actions.customer.equals(customers.customer)
    cost = {"email": 0.5, "coupon": "postage"}
    expected = grf_pipeline.load(trained / folder).allocate(customers, cost=cost, budget=400)
    pd.testing.assert_frame_equal(actions[list(expected)], expected)
    (gain,) = (row for row in result["summary"] if row["quantity"] == "expected_gain")
    assert gain["ci_low"] < true_effects(customers, actions.action).sum() < gain["ci_high"]
    assert "The expected gain is" in rendered(Path("list/report.html"))
    shares = pd.read_parquet("list/contributions.parquet").loc[:, "region":"baseline"]
    estimates = pd.read_parquet("list/estimates.parquet").estimate
    np.testing.assert_allclose(shares.sum(axis=1), estimates, atol=1e-5)


@pytest.mark.parametrize("core", [25_000, 300], ids=["whole", "partitioned"])
def test_a_run_filters_keeps_allocates_and_reshapes(record, core):
    data = pd.read_csv("data/january.csv")
    data["zone"], data["status"] = np.where(data.customer % 2, "../up", "007"), "gold"
    data.assign(split=np.where(data.orders > 1, "fit", "spare")).to_parquet("january.parquet")
    settings = {"data__path": "january.parquet", "data__filter": "split = 'fit'"}
    settings |= {"data__keep": "['orders', 'status']", "forest__max_growing_rows": core}
    settings |= {"output__wide": "true", "output__partition_by": "zone", "analysis__budget": 100}
    for _ in range(2):  # the second replaces the first
        assert record("run", "run.toml", **settings)["output"] == str(Path("january").resolve())
    wide = pd.read_parquet("january/estimates").sort_values("row")
    wanted, actions = data.query("orders > 1"), pd.read_parquet("january/actions.parquet")
    assert len(list(Path("january/estimates").iterdir())) == 2
    for table in (wide, actions):
        for name in ("customer", "orders", "zone"):
            assert table[name].tolist() == wanted[name].tolist()
    assert set(wide["status (input)"]) == {"gold"}
    assert wide.coupon_estimate[wanted.region.to_numpy() == "north"].mean() > 7
    assert 99 < actions.cost.sum() <= 100
    assert "split" not in grf_pipeline.load("january").feature_names_in_


def test_kept_columns_of_a_text_file_get_their_types(record, trained):
    data = pd.read_csv(CUSTOMERS).assign(postcode="01234", note="=1+1", late=1)
    data.assign(late=data.late.mask(data.index == 3).astype("Int64")).to_csv(
        "new.csv", sep=";", decimal=","
    )
    record(
        "predict",
        trained,
        "new.csv",
        "--out=list",
        data__keep="['postcode', 'note', 'late', 'postage']",
    )
    kept = pd.read_parquet("list/estimates.parquet").iloc[::2, -4:]
    assert kept.iloc[0].tolist() == ["01234", "=1+1", 1, data.postage[0]]
    assert kept.late.isna().sum() == 1


def test_a_kept_column_is_not_taken_from_another_sheet(record, trained):
    with pd.ExcelWriter("book.xlsx") as book:
        pd.read_csv(CUSTOMERS)[:20].to_excel(book, sheet_name="customers", index=False)
        pd.DataFrame({"note": range(30), "page": 1}).to_excel(book, sheet_name="notes", index=False)
    command = "predict", trained, "book.xlsx", "--out=list"
    assert "Put them on one sheet" in record(*command, data__keep="note")["error"]
    assert "output" in record(*command, data__keep="postage")


def test_scoring_names_what_has_drifted(record, trained):
    data = pd.read_csv(CUSTOMERS)
    data["days_since_order"] *= 3
    data.loc[:99, "region"], data.loc[:199, "orders"] = "<b>east</b>", np.nan
    data.to_csv("later.csv", index=False)
    assert "drift" in codes(record("predict", trained, "later.csv", "--out=list"))
    drifted = pd.read_parquet("list/tables/drift.parquet").query("drifted")
    assert set(zip(drifted.name, drifted.measure, strict=True)) == {
        ("days_since_order", "values"),
        ("region", "unseen levels"),
        ("orders", "blanks"),
        ("email", "mean estimate"),
    }
    assert "Drifted since training" in rendered(Path("list/report.html"))


def test_a_dated_run_compares_itself_with_the_one_before(record):
    settings = {"output__dated": "true", "analysis": "{}"}
    record("run", "run.toml", **settings)
    same = record("run", "run.toml", data__path=FEBRUARY, **settings)
    assert not codes(same) & {"drift", "headline_changed"}
    data = pd.read_csv(FEBRUARY)
    data["spend"] += 5 * (data.offer == "email")
    data.assign(orders=data.orders + 2).to_csv(FEBRUARY, index=False)
    Path("january/run=2999-unfinished").mkdir()
    last = record("run", "run.toml", data__path=FEBRUARY, **settings)
    assert {"drift", "headline_changed"} <= codes(last)
    changes = pd.read_parquet(f"{last['output']}/tables/previous_run.parquet").set_index("term")
    assert changes.change.round().to_dict() == {"coupon": 0, "email": 5}
    latest = json.loads(Path("january/latest.json").read_text())
    assert Path("january", latest["folder"]).resolve() == Path(last["output"])
    assert grf_pipeline.load("january").average_effect().estimate["email"] == changes.now["email"]


def test_evaluate_gives_the_true_value_and_tells_the_better_model(record, trained):
    data = pd.read_csv("data/january.csv")
    blind = grf_pipeline.MultiArmCausalForest(n_estimators=50, adaptive=False)
    blind.fit(data[["orders"]], data.spend, treatment=data.offer).save("blind")
    result = record("evaluate", trained / "export", FEBRUARY, "--out=check", "--against=blind")
    assert result["verdict"] == "better"
    summary = pd.read_parquet("check/summary.parquet").set_index(["quantity", "term"]).sort_index()
    assert len(summary) == len(result["summary"])
    trial, cost = pd.read_csv(FEBRUARY), {"email": 0.5, "coupon": "postage"}
    rule = grf_pipeline.load(trained).policy_tree(cost=cost).predict(trial)
    spent = 0.5 * (rule == "email") + trial.postage * (rule == "coupon")
    for key, truth in {
        ("policy_value", "rule over none for all"): (true_effects(trial, rule) - spent).mean(),
        ("autoc", "coupon: model"): 8 * np.log(3) / 3,  # for a step in a third of the rows
        ("calibration", "coupon: differential"): 1,
    }.items():
        assert abs(summary.estimate[key] - truth) < 3 * summary.std_error[key]
    assert (summary.ci_low["error_reduction"] > 0).all()
    page = rendered(Path("check/report.html"))
    assert '"headline">The model is better than the other' in page
    assert page.count('src="data:') == 2
    reverse = "evaluate", "blind", FEBRUARY, "--out=check", f"--against={trained}"
    assert record(*reverse)["verdict"] == "worse"


def test_evaluate_notices_training_rows_and_a_model_that_is_its_own_twin(record, trained):
    result = record("evaluate", trained, "data/january.csv", "--out=check", f"--against={trained}")
    assert "evaluated_on_training_rows" in codes(result)
    assert result["verdict"] == "unclear"


@pytest.mark.parametrize(
    ("command", "settings", "message"),
    [
        ("predict", {"analysis__cost": 1}, "needs an analysis.budget"),
        ("predict", {"analysis__budget": -1}, "analysis.budget = -1"),
        ("predict", {"analysis__budget": 1, "analysis__cost": "{sms = 1}"}, "a value for each"),
        ("predict", {"analysis__budget": 1, "analysis__cost": "region"}, "must hold numbers"),
        ("predict", {"data__keep": "regoin"}, "Did you mean 'region'"),
        ("predict", {"output__partition_by": "spend"}, "the limit is 1,000"),
        ("predict", {"output__weights": "true"}, "which an export lacks"),
        ("predict", {"data__filter": "region = 'North'"}, "selects no rows"),
        ("evaluate", {"data__filter": "offer != 'email'"}, "the trial has"),
        ("evaluate", {"data__outcome": "sales"}, "no column 'sales'"),
    ],
)
def test_bad_input_is_named(record, trained, command, settings, message):
    assert message in record(command, trained / "export", FEBRUARY, "--out=x", **settings)["error"]
    assert not Path("x").exists()


FLAKY = """
import errno, sys
from grf_flows import cli, flows
from grf_pipeline.tables.reading import reader

def flaky(stream, request):
    reader.read_delimited = read
    raise OSError(errno.ESTALE, "Stale file handle")

read, reader.read_delimited, flows.RETRY_SECONDS = reader.read_delimited, flaky, (0, 0)
cli.main(sys.argv[1:])
cli.main([*sys.argv[1:], "--set=data.keep=absent"])
"""


def test_a_flow_retries_a_passing_failure_but_not_bad_input(project, trained):
    command = [sys.executable, "-c", FLAKY, "predict", trained, CUSTOMERS, "--out=list", "--json"]
    variables = os.environ | {"PREFECT_HOME": str(project / "prefect")}
    variables["PREFECT_LOGGING_LEVEL"] = "CRITICAL"
    done = subprocess.run(command, capture_output=True, text=True, env=variables, check=True)
    first, second = map(json.loads, done.stdout.splitlines())
    assert first["output"] == str(project / "list")
    assert "no column 'absent'" in second["error"]
    assert done.stderr.count("Trying again") == done.stderr.count("Stale file handle") == 1


def test_the_version_and_every_warning_code_are_shown(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"grf {grf_pipeline.__version__}\n"
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/warnings.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(typing.get_args(Code))
