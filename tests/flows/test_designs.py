"""Panels, cutoffs and the further analyses, from a config to the published tables."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from grf_pipeline import PanelForest, load
from grf_pipeline.inference.attrition import attrition
from grf_pipeline.studies.designs import quasi_experiments

OUT = Path("out")


def as_table(design, rows=1500):
    draw = design(rows, np.random.default_rng(0))
    columns = {
        key: draw[key] for key in ("y", "treatment", "unit", "time", "running") if key in draw
    }
    return pd.DataFrame(draw["X"][:, :2], columns=["a", "b"]).assign(**columns)


def run(grf, table, moment, data="", analysis="", **overrides):
    table.to_csv("table.csv", index=False)
    Path("run.toml").write_text(
        f'model.moment = "{moment}"\nforest.n_estimators = 60\noutput.path = "out"\n'
        f'[analysis]\n{analysis}\n[data]\npath = "table.csv"\noutcome = "y"\n'
        f'treatment = "treatment"\n{data}'
    )
    status, printed = grf("run", "run.toml", **overrides)
    assert status == 0, printed
    return pd.read_parquet(OUT / "summary.parquet").groupby("quantity").first(), printed


@pytest.mark.parametrize("covariates", [["a", "b"], []])
def test_a_panel_publishes_its_event_study(grf, covariates):
    table = as_table(quasi_experiments.diverging_trends)[
        [*covariates, "y", "treatment", "unit", "time"]
    ]
    summary, printed = run(grf, table, "panel", 'unit = "unit"\ntime = "time"')
    roles = {key: table[key] for key in ("treatment", "unit", "time")}
    expected = PanelForest(n_estimators=60).fit(table[covariates], table.y, **roles)
    assert summary.estimate["att"] == pytest.approx(expected.average_effect().estimate)
    assert "average effect on the treated of treatment" in printed
    published = pd.read_csv(OUT / "tables/event_study.csv").estimate
    assert published.tolist() == pytest.approx(load(OUT / "model").event_study().table.estimate)
    assert ElementTree.parse(OUT / "figures/event_study.svg").getroot().tag.endswith("svg")


def test_a_fuzzy_cutoff_publishes_its_plot_and_checks(grf):
    table = as_table(quasi_experiments.fuzzy_cutoff, 4000)
    summary, _ = run(grf, table, "discontinuity", 'running = "running"', "heterogeneity = true")
    assert summary.ci_low["late_at_cutoff"] < 1.5 < summary.ci_high["late_at_cutoff"]
    assert (OUT / "figures/at_the_cutoff.svg").exists()
    assert "first-stage F" in set(pd.read_parquet(OUT / "tables/checks.parquet").check)


def test_a_dose_publishes_its_curve_and_sensitivity(grf):
    asked = 'dose_response = [1, 2]\nsensitivity = {yardsticks = "a"}'
    summary, _ = run(grf, as_table(quasi_experiments.confounded_dose), "causal", analysis=asked)
    curve = pd.read_parquet(OUT / "tables/dose_response.parquet")
    assert curve.estimate.tolist() == pytest.approx(2 * np.tanh([1, 2]), abs=0.3)
    assert summary.estimate["lower_bound"] < summary.estimate["ate"]


def trial(rows=1500):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"a": random.integers(5, size=rows), "treatment": np.arange(rows) % 2})
    return table.assign(y=table.a + table.treatment + random.integers(3, size=rows))


def test_blank_outcomes_that_differ_by_arm_get_a_warning_and_bounds(grf):
    table = trial()
    table["y"] = table.y.mask((table.index % 4 == 0) & (table.y < 3))
    summary, printed = run(grf, table, "causal", "drop_blank = true", "quantile_effects = true")
    assert "Blank outcomes differ by arm" in printed
    for quantity, expected in attrition(table.y, table.treatment).estimate.items():
        assert summary.estimate[quantity] == pytest.approx(expected)
    assert "quantile_effect" in summary.index


def test_a_partitioned_table_gets_the_same_bounds_and_takes_counts(grf):
    table = trial()
    table["y"] = table.y.mask((table.index % 4 == 0) & (table.y < 3))
    expected, core = attrition(table.y, table.treatment).estimate, 100
    counts = table.value_counts(dropna=False).reset_index()
    for given, keys in ((table, ""), (counts, 'frequency = "count"')):
        summary, printed = run(
            grf, given, "causal", f"drop_blank = true\n{keys}", forest__max_growing_rows=core
        )
        assert "Blank outcomes differ by arm" in printed
        assert '"partitions"' in (OUT / "manifest.json").read_text()
        assert summary.estimate[expected.index].tolist() == pytest.approx(expected.tolist())


def test_counts_give_the_summary_of_their_expansion_and_a_line_for_each_row(grf):
    counts = trial().value_counts().reset_index()
    expected, _ = run(grf, counts.loc[counts.index.repeat(counts["count"])].iloc[:, :3], "causal")
    found, _ = run(grf, counts, "causal", 'frequency = "count"')
    assert found.loc["ate"].tolist() == expected.loc["ate"].tolist()
    assert len(pd.read_parquet(OUT / "estimates.parquet")) == len(counts)


def test_fixed_effects_are_absorbed_and_no_covariates(grf):
    table = trial().assign(store=lambda own: "s" + (own.index // 5).astype(str))
    table["y"] += 10 * table.groupby("store").treatment.transform("mean")
    summary, _ = run(grf, table, "causal", 'fixed_effects = "store"')
    assert summary.estimate["ate"] == pytest.approx(1, abs=0.15)
    assert load(OUT / "model").feature_names_in_.tolist() == ["a"]


def test_names_stay_text_in_the_tables_for_a_paper(grf):
    name = r"=a_1 & \input{x}"
    run(grf, trial().rename(columns={"a": name}), "causal", analysis=f"by = '{name}'")
    assert pd.read_csv(OUT / "tables/balance.csv").covariate.tolist() == [f"'{name}"]
    for table in ("balance", "heterogeneity"):
        latex = (OUT / f"tables/{table}.tex").read_text()
        assert r"=a\_1 \& \textbackslash input\{x\}" in latex
    assert pd.read_csv(OUT / "tables/main_effects.csv").quantity[0] == "ate"


@pytest.mark.parametrize(
    ("design", "moment", "data", "table"),
    [
        ("diverging_trends", "panel", 'unit = "unit"\ntime = "time"', "event_study"),
        ("fuzzy_cutoff", "discontinuity", 'running = "running"', "binned_outcome"),
    ],
)
def test_a_partitioned_design_publishes_all_that_a_whole_one_does(grf, design, moment, data, table):
    rows, analysis = as_table(getattr(quasi_experiments, design), 8000), "heterogeneity = true"
    whole, _ = run(grf, rows, moment, data, analysis)
    summary, printed = run(grf, rows, moment, data, analysis, forest__max_growing_rows=750)
    assert "Left out" not in printed and summary.index.tolist() == whole.index.tolist()
    headline = "att" if moment == "panel" else "late_at_cutoff"
    assert abs(summary.estimate - whole.estimate)[headline] < whole.std_error[headline]
    assert len(pd.read_parquet(OUT / f"tables/{table}.parquet"))
    assert load(OUT / "model")._model.table_rows == len(pd.read_parquet(OUT / "estimates.parquet"))
