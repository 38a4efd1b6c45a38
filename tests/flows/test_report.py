"""What a run says: its summary, its tables and its page."""

import json
import re
from pathlib import Path

import matplotlib
import pandas as pd
import pytest
from matplotlib.axes import Axes

from browser import rendered
from grf_pipeline import load
from grf_pipeline.report import figures

OUT = Path("runs/quickstart")
HOSTILE = "<script>document.title='x'</script> $年齢$"


def test_the_summary_and_the_page_give_the_answer(grf):
    data = pd.read_csv("data/tutoring.csv")
    data.rename(columns={"income": HOSTILE}).to_csv("data/tutoring.csv", index=False)
    settings = {"forest__n_estimators": 200, "analysis__refit_importance": "true"}
    assert grf("run", "conf/quickstart.toml", **settings)[0] == 0
    summary, forest = pd.read_parquet(OUT / "summary.parquet"), load(OUT)
    ate = summary.query("quantity == 'ate' and term == 'tutored'").iloc[0]
    assert ate.estimate == forest.average_effect().estimate
    assert ate.estimate == pytest.approx(pd.read_parquet(OUT / "scores.parquet").score.mean())
    wanted = {"att", "atc", "ato", "difference_in_means", "autoc", "projection", "policy_value"}
    assert wanted <= set(summary.quantity)
    importance = pd.read_parquet(OUT / "tables/refit_importance.parquet")
    assert importance.set_index("covariate").importance.idxmax() == "prior_score"

    page = rendered(OUT / "report.html")
    assert f'"headline">The average effect of tutored on score is {ate.estimate:.4g}' in page
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert {source[:5] for source in re.findall('(?:src|href)="([^"]*)', page)} == {"data:"}

    matplotlib.use("agg")
    results = forest.average_effect(), forest.importance(), forest.along("age")
    for axes in (*(result.plot() for result in results), figures.overlap(forest)):
        assert isinstance(axes, Axes)
        assert axes.has_data()


def test_the_output_says_what_the_data_chose(grf):
    settings = {"forest__n_estimators": 60, "forest__tune": '["min_node_size"]', "analysis": "{}"}
    assert grf("run", "conf/quickstart.toml", **settings)[0] == 0
    manifest = json.loads((OUT / "manifest.json").read_text())
    (chosen,) = pd.read_parquet(OUT / "tables/tuning.parquet").query("chosen").min_node_size
    assert manifest["config"]["forest"]["min_node_size"] == chosen
    assert manifest["refinement"] == load(OUT).refinement_
    assert "prior_score" in manifest["refinement"]["trend_covariates"]
    assert "refinement: trend_covariates" in (OUT / "report.html").read_text()
