"""The command publishes an average only under the name of a population that the data identify."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from cases import people
from grf_flows.cli import main

RUN = """
[data]
path = "table.csv"
outcome = "y"
treatment = "w"
{data}
[model]
moment = "{moment}"
[forest]
n_estimators = 100
[analysis]
{analysis}
[output]
path = "out"
"""


def run(table, moment="causal", data="", analysis=""):
    table.to_csv("table.csv", index=False)
    Path("job.toml").write_text(RUN.format(moment=moment, data=data, analysis=analysis))
    return main(["run", "job.toml", "--direct"])


def observed(rule, n=2000):
    random, table = people(n)
    table["w"] = rule(table, random.random(n)) * 1
    return table.assign(y=table.a + table.w + random.normal(size=n))


def test_the_first_row_and_sentence_name_the_population(grf):
    assert run(observed(lambda X, luck: (X.a > 1) & (luck < 0.5))) == 0
    summary, report = pd.read_parquet("out/summary.parquet"), Path("out/report.html").read_text()
    assert summary.quantity[0] == "att"
    assert summary.ci_low[0] < 1 < summary.ci_high[0]
    assert not {"ate", "atc", "level", "mean_estimate"} & set(summary.quantity)
    treated = pd.read_csv("table.csv").w.sum()
    assert f"for the {treated} rows with w = 1, and leaves out" in report
    assert f"the other {2000 - treated:,}" in report
    assert "They differ most in a" in report
    assert 0.8 < (pd.read_parquet("out/estimates.parquet").status == "no_overlap").mean() < 0.86


def test_a_run_in_which_nothing_is_identified_stops(grf, capsys):
    assert run(observed(lambda X, luck: X.a > 0)) == 2
    assert "covariates decide the treatment" in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_default_covariate_that_gives_the_outcome_away_stops_the_run(grf, capsys):
    table = observed(lambda X, luck: luck < 0.5, 400)
    for name, column in (("y_eur", (0.92 * table.y).round(2)), ("gained", (table.y > 0) * 1)):
        assert run(table.assign(**{name: column})) == 2
        assert f"{name!r} restates the outcome 'y'" in capsys.readouterr().err


def test_a_weak_instrument_is_reported_with_or_without_averages(grf):
    table = observed(lambda X, luck: luck < 0.5, 600).assign(z=np.arange(600) % 2)
    for analysis in ("averages = false", ""):
        assert run(table, "instrumental", 'instrument = "z"', analysis) == 0
        warnings = json.loads(Path("out/manifest.json").read_text())["warnings"]
        assert any("instrument is weak" in warning for warning in warnings)
        assert "concern" in set(pd.read_parquet("out/tables/checks.parquet").verdict)
    first = pd.read_parquet("out/summary.parquet").iloc[0]
    assert (first.quantity, first.ci_low, first.ci_high) == ("late", -np.inf, np.inf)
    assert "too weak to rule out any value" in Path("out/report.html").read_text()


def test_arms_take_chances_by_name_and_categories_a_term_for_each_level(grf):
    random, table = people(1200)
    table["w"] = random.choice(["none", "email", "coupon"], 1200, p=[0.6, 0.3, 0.1])
    table["region"] = random.choice([10, 20, 70], 1200)
    table["y"] = 3 * (table.w == "coupon") + random.normal(size=1200)
    data = 'treatment_hat = { none = 0.6, email = 0.3, coupon = 0.1 }\ncategorical = "region"'
    assert run(table, "multi_arm", data, 'projection = "region"') == 0
    summary = pd.read_parquet("out/summary.parquet")
    assert summary.iloc[0][["quantity", "term", "baseline"]].tolist() == ["ate", "coupon", "none"]
    assert abs(summary.estimate[0] - 3) < 0.3
    assert "coupon: region = 70" in set(summary.term)
    assert set(pd.read_parquet("out/estimates.parquet").baseline) == {"none"}
    assert "of coupon against none on y" in Path("out/report.html").read_text()


def test_a_study_of_headlines_counts_refusals(grf):
    study = Path(__file__).parents[2] / "conf/studies/awkward.toml"
    settings = ["replications=2", "grid.n=600", f"output.path={Path.cwd() / 'study'}"]
    settings += [f"methods.{name}.forest.n_estimators=60" for name in ("causal", "instrumental")]
    assert main(["study", str(study), "--direct", *(f"--set={own}" for own in settings)]) == 0
    found = pd.read_parquet("study/replications.parquet").groupby("design").mean(numeric_only=True)
    assert found.unestimated[found.unestimated > 0].to_dict() == {"sharp_rule": 1}
    assert found.truth["never_treated"] > found.truth["good_overlap"] + 0.05
    assert found.coverage.mean() > 0.8
