"""Store a small model of every estimator and refinement, and a run folder, with their answers.

Run `python tests/stored/make_release.py` once at each release, and never edit the result.
"""

import os
import warnings
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd

import grf_pipeline as grf
from grf_flows.cli import main

ROWS, ANSWERS, TREES = 160, 8, 50
RUN = """
data = { path = "table.csv", outcome = "y", treatment = "w", covariates = ["x", "u", "kind"] }
model = { moment = "causal" }
forest = { n_estimators = 50 }
output = { path = "run" }
"""


def psi(theta, obs):
    residual = obs[0] - theta[0] - theta[1] * obs[1]
    return residual, residual * obs[1]


def make_table():
    random = np.random.default_rng(0)
    x, u, z, z2, hidden, noise = random.normal(size=(6, ROWS)).round(3)
    table = pd.DataFrame({"x": x, "u": u, "kind": random.choice(list("abc"), ROWS)})
    table["w"], table["z"], table["z2"] = random.integers(0, 2, ROWS), z, z2
    table["arm"] = random.choice(["none", "email", "coupon"], ROWS)
    table["y"] = (u + table.w * (1 + 2 * x) + noise / 2).round(3)
    table["bought"] = (table.w * 2 - 1) * x > noise / 4
    table["visits"] = random.poisson(np.exp(x / 2))
    table["dose"] = (z + z2 / 2 + hidden / 2).round(3)
    table["response"] = ((1 + x) * table.dose + hidden).round(3)
    life, lost = random.exponential([[1], [3]], (2, ROWS)).round(3)
    table["time"], table["died"] = np.minimum(life, lost), life <= lost
    table["group"], table["weight"] = np.arange(ROWS) // 2, random.integers(1, 4, ROWS)
    return table


def list_models(t):
    """By name: an estimator, its outcome and the keywords of `fit`."""
    treated, censored = {"treatment": t.w}, {"event": t.died}
    instrumented = {"treatment": t.dose, "instrument": t.z}
    design = {"cluster": t.group, "sample_weight": t.weight, "controls": t[["z2"]]}
    models = {
        "outcomes": (grf.RegressionForest(), t[["y", "response"]], {}),
        "probability": (grf.ProbabilityForest(), t.arm, {}),
        "quantile": (grf.QuantileForest(), t.y, {}),
        "quantile_of_counts": (grf.QuantileForest(), t.visits, {}),
        "causal_with_design": (grf.CausalForest(), t.y, treated | design),
        "causal_on_a_chance": (grf.CausalForest(), t.bought, treated),
        "causal_on_a_dose": (grf.CausalForest(), t.response, {"treatment": t.dose}),
        "multi_arm": (grf.MultiArmCausalForest(), t.y, {"treatment": t.arm}),
        "two_instruments": (
            grf.InstrumentalForest(all_coefficients=True),
            t.response,
            instrumented | {"instrument": t[["z", "z2"]], "regressors": t.w},
        ),
        "linear_model": (grf.LinearModelForest(), t.y, {"regressors": t[["w", "z"]]}),
        "survival": (grf.SurvivalForest(times=[0.5], horizon=1), t.time, censored),
        "causal_survival": (grf.CausalSurvivalForest(horizon=1), t.time, treated | censored),
        "poisson": (grf.MomentForest("poisson"), t.visits, {"regressors": t.w}),
        "custom": (grf.MomentForest(grf.CustomMoment(psi)), t.y, treated),
        "uniform": (grf.LocalGMM("linear"), t.y, {}),
        "kernel": (grf.LocalGMM("causal", weighting="kernel"), t.y, treated),
        "knn": (grf.LocalGMM("local_linear", weighting="knn"), t.y, {}),
    }
    refinements = {
        "adaptive": {},
        "plain": {"adaptive": False},
        "corrected": {"linear_correction": True},
        "boosted": {"boost_steps": 2},
        "tuned": {"tune": ["min_node_size"]},
    }
    for name, options in refinements.items():
        models[f"regression_{name}"] = grf.RegressionForest(**options), t.y, {}
        models[f"causal_{name}"] = grf.CausalForest(**options), t.y, treated
        models[f"instrumental_{name}"] = grf.InstrumentalForest(**options), t.response, instrumented
    return models


def store(folder):
    table, answers = make_table(), []
    table.to_csv(folder / "table.csv", index=False)
    for name, (estimator, y, keywords) in list_models(table).items():
        forest = not isinstance(estimator, grf.LocalGMM)
        if forest:
            estimator.set_params(n_estimators=TREES)
        X = table[["x", "u", "kind"] if forest else ["x", "u"]]
        estimator.fit(X, y, **keywords).save(folder / name)
        for rows, found in (("new", estimator.estimate(X)), ("training", estimator.estimate())):
            answers.append(found[found.row < ANSWERS].assign(model=name, rows=rows))
    columns = ["model", "rows", "row", "parameter", "estimate", "std_error"]
    pd.concat(answers)[columns].to_csv(folder / "answers.csv", index=False)


def store_run(folder):
    """The report and the manifest are left out: they hold the paths of the machine."""
    os.chdir(folder)
    Path("run.toml").write_text(RUN)
    assert main(["run", "run.toml", "--direct"]) == 0
    for name in ("run.toml", "run/report.html", "run/manifest.json"):
        Path(name).unlink()


if __name__ == "__main__":
    warnings.simplefilter("ignore", grf.EstimationWarning)
    release = Path(__file__).resolve().with_name(f"release_{version('grf-pipeline')}")
    release.mkdir()
    store(release)
    store_run(release)
