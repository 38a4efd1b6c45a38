"""Seconds for each estimator through Python, `grf run` and two Dask workers; then for the rest.

Settings are the defaults, but for the number of trees. Python fits and estimates. The command also
starts up, reads Parquet, summarises, draws the report and publishes.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from clusters import Cluster
from designs import heading, show
from jobs import parser, simulate, timed
from scale import CONFIG

import grf_pipeline as grf
from grf_pipeline.estimators.build import from_sections
from grf_pipeline.runtime.backend import Threads
from grf_pipeline.tables.columns import to_numbers
from grf_pipeline.tables.reading.files import Source

TREES = {1000: 2000, 300_000: 64}
MOMENTS = {  # each one's design, and its roles besides the outcome y
    "causal": ("causal", {"treatment": "w"}),
    "mean": ("regression", {}),
    "probability": ("probability", {"outcome": "label"}),
    "quantile": ("quantile", {}),
    "instrumental": ("instrumental", {"treatment": "w", "instrument": "z"}),
    "multi_arm": ("multi_arm", {"treatment": "arm"}),
    "linear": ("linear", {"regressors": ["r1", "r2"]}),
    "survival": ("survival", {"event": "d"}),
    "causal_survival": ("causal_survival", {"treatment": "w", "event": "d"}),
    "panel": ("panel", {"treatment": "w", "unit": "unit", "time": "time"}),
    "discontinuity": ("cutoff", {"running": "running"}),
    "logistic": ("linear", {"outcome": "w", "regressors": "r1"}),
    "huber": ("linear", {"regressors": "r1"}),
}
CASES = [(name, "forest", *size) for name in MOMENTS for size in ((1000, 50), (300_000, 5))]
CASES += [("causal", "forest", *size) for size in ((1000, 5), (1000, 1000), (300_000, 50))]
CASES += [("linear", own, rows, 5) for own in ("uniform", "knn", "kernel") for rows in TREES]
ANALYSES = {  # what each adds to a run's config
    "the default summaries": {},
    "by group, projection and AUTOC": {"by": "half", "projection": "x0", "priority": "x0"},
    "heterogeneity, with refits": {"heterogeneity": True},
    "policy tree of depth 1": {"policy_depth": 1},
    "quantile effects, sensitivity and a budget": {
        "quantile_effects": True,
        "sensitivity": True,
        "budget": 100,
    },
}
SUMMARIES = {
    "average effect": lambda forest, X: forest.average_effect(),
    "by group": lambda forest, X: forest.average_effect(by=X.x0 > 0.5),
    "projection": lambda forest, X: forest.best_linear_projection(X.iloc[:, :5]),
    "AUTOC of a priority": lambda forest, X: forest.rank_average_effect(X.x0),
    "balance": lambda forest, X: forest.balance(),
    "checks": lambda forest, X: forest.diagnose(),
    "importance": lambda forest, X: forest.importance(),
    "curve": lambda forest, X: forest.along("x0"),
    "policy tree of depth 1": lambda forest, X: forest.policy_tree(1),
    "quantile effects": lambda forest, X: forest.quantile_effects(),
    "sensitivity": lambda forest, X: forest.sensitivity(),
    "allocate": lambda forest, X: forest.allocate(budget=100),
    "heterogeneity test, with refits": lambda forest, X: forest.heterogeneity_test(),
    "calibration, groups and gain": lambda forest, X: (
        forest.calibration_test(),
        forest.effect_groups(),
        forest.gain_curve(),
    ),
}


def run_command(folder, **settings):
    """The seconds of `grf run`."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    pairs = [f"--set={key.replace('__', '.')}={json.dumps(own)}" for key, own in settings.items()]
    words = [sys.executable, "-m", "grf_flows", "run", "run.toml", "--direct", *pairs]
    return timed(subprocess.check_output, words, cwd=folder)


def time_estimator(case, folder, address):
    moment, weighting, rows, columns = case
    (design, roles), model = MOMENTS[moment], {"moment": moment, "weighting": weighting}
    table, roles = simulate(design, rows, columns, seed=3)[0], {"outcome": "y"} | roles
    model |= {"horizon": 1} if moment == "causal_survival" else {}
    forest = {"n_estimators": TREES[rows]} if weighting == "forest" else {}
    names = [] if weighting == "uniform" else list(table.filter(regex="^x"))

    def in_python(own):
        given = {role: own[name] for role, name in roles.items()}
        estimator = from_sections(model, forest, 0, folder)
        estimator.fit(own[names], given.pop("outcome"), **given).estimate()

    table.to_parquet(folder / "data.parquet")
    (folder / "run.toml").write_text('output = {path = "out"}')
    data = roles | {"path": "data.parquet", "covariates": names}
    sections = {"data": data, "model": model, "forest": forest}
    settings = {f"{name}__{key}": own[key] for name, own in sections.items() for key in own}
    in_python(table[:1000])
    seconds = timed(in_python, table), run_command(folder, **settings)
    return *seconds, run_command(folder, dask__address=address, **settings)


def time_analyses(rows, columns, folder, address):
    """Whole causal runs, without and with the cluster."""
    table = simulate("causal", rows, columns, seed=3)[0]
    table.assign(half=table.x0 > 0.5).to_parquet(folder / "data")
    (folder / "run.toml").write_text(CONFIG)
    for name, chosen in ANALYSES.items():
        settings = {f"analysis__{key}": value for key, value in chosen.items()}
        settings |= {"forest__n_estimators": TREES[rows], "data__covariates": list(table)[:columns]}
        places = {}, {"dask__address": address}
        seconds = [run_command(folder, **settings, **place) for place in places]
        show(f"{name}, {rows}x{columns}", *seconds)


def read_numbers(path):
    """As a fit does, which parses its columns on two threads."""
    return list(Threads(2).map(to_numbers, [own for _, own in Source(path, []).read().items()]))


def time_uses(rows, columns, folder):
    table = simulate("causal", rows, columns, seed=3)[0]
    X, forest = table.filter(regex="^x"), grf.CausalForest(n_estimators=TREES[rows])
    table.to_csv(path := folder / "data.csv", index=False, float_format="%.7g")
    found = {"read CSV": timed(read_numbers, path)}
    european = folder / "european.csv"
    european.write_text(path.read_text().replace(",", ";").replace(".", ","))
    found["read it with decimal commas"] = timed(read_numbers, european)
    found["pandas' fastest CSV reader"] = timed(pd.read_csv, path, engine="pyarrow")
    found["fit and estimate"] = timed(lambda: forest.fit(X, table.y, treatment=table.w).estimate())
    found |= {name: timed(use, forest, X) for name, use in SUMMARIES.items()}
    if rows * columns**2 < 1e8:  # the exact search grows with this
        found["policy tree of depth 2"] = timed(forest.policy_tree)
    if columns <= 500:
        found["explain 1,000 rows"] = timed(forest.explain, X[:1000])
    found["export"] = timed(forest.export, folder / "export")
    found["save"] = timed(forest.save, folder / "model")
    found["load and score one row"] = timed(lambda: grf.load(folder / "model").estimate(X[:1]))
    found["score another row"] = timed(forest.estimate, X[1:2])
    return found


def time_start_up():
    heading("Start-up", "Seconds")
    for name, words in (
        ("import", ["-c", "import grf_pipeline"]),
        ("import an estimator", ["-c", "from grf_pipeline import CausalForest"]),
        ("grf --help", ["-m", "grf_flows", "--help"]),
    ):
        show(name, timed(subprocess.check_output, [sys.executable, *words]))


if __name__ == "__main__":
    pattern = parser(__doc__).parse_args().only
    with tempfile.TemporaryDirectory() as scratch:
        heading("Estimator", "Python", "grf run", "Two workers")
        with Cluster(2, "8GB") as cluster:
            for each in CASES:
                if re.search(pattern, label := "{} {} {}x{}".format(*each)):
                    show(label, *time_estimator(each, Path(scratch), cluster.address))
            if re.search(pattern, "analyses"):
                heading("Analyses", "grf run", "Two workers")
                for size in ((1000, 50), (300_000, 5)):
                    time_analyses(*size, Path(scratch), cluster.address)
        if re.search(pattern, "uses"):
            sizes = (1000, 50), (1000, 1000), (300_000, 5), (300_000, 50)
            time_uses(1000, 5, Path(scratch))
            uses = pd.DataFrame([time_uses(*size, Path(scratch)) for size in sizes])
            heading("Use of a causal forest", *(f"{rows}x{columns}" for rows, columns in sizes))
            for label, seconds in uses.items():
                show(label, *seconds)
            time_start_up()
