"""The jobs that the benchmarks give to us and to the peers, on data with known truth."""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, ndtri

import grf_pipeline as grf

HERE = Path(__file__).parent
RSCRIPT = HERE / ".peers/r/bin/Rscript"


def simulate(job, rows, columns, seed, heterogeneous=True, confounded=True):
    """A table for `job` and its true parameters. The causal design is the paper's Table 1."""
    random = np.random.default_rng(seed)
    X, noise = random.random((rows, columns)), random.normal(size=rows)
    effect = np.prod(1 + expit(20 * (X[:, :2] - 1 / 3)), axis=1) * heterogeneous
    chance = (1 + 20 * X[:, 2] * (1 - X[:, 2]) ** 3) / 4 if confounded else 0.5
    base, treated = (2 * X[:, 2] - 1) * confounded, random.random(rows) < chance
    more, truth = {}, [effect]
    if job == "instrumental":
        more["z"] = treated.astype(int)
        treated = treated & (random.random(rows) < expit(1 + noise))
    outcome = base + (treated - 0.5) * effect + noise
    if job in ("regression", "weights"):
        outcome, truth = base + effect + noise, [base + effect]
    elif job == "outcomes":
        outcome, truth = effect + noise, [effect, 2 * base]
        more["y2"] = 2 * base + random.normal(size=rows)
    elif job == "quantile":
        spread = 1 + (X[:, 0] > 0.5)
        outcome, truth = base + spread * noise, [base + spread * ndtri(q) for q in (0.1, 0.5, 0.9)]
    elif job == "probability":
        odds = np.exp([0 * base, 2 * base, effect - 2])
        truth = odds / odds.sum(axis=0)
        more["label"] = (random.random(rows) > truth.cumsum(axis=0)).sum(axis=0)
    elif job == "multi_arm":
        more["arm"] = arm = random.integers(0, 3, rows)
        outcome = base + (arm == 1) * effect + (arm == 2) * X[:, 3] + noise
        truth = [effect, X[:, 3]]
    elif job == "linear":
        more["r1"], more["r2"] = first, second = random.normal(size=(2, rows)) + base
        outcome, truth = base + first * effect + second * X[:, 3] + noise, [effect, X[:, 3]]
    elif job == "panel":
        more["unit"], more["time"] = unit, period = np.divmod(np.arange(rows), 5)
        X, treated = X[5 * unit], period >= 2 + 2 * (unit % 3)
        outcome = X[:, 2] * period + treated * (effect := effect[5 * unit]) + noise
        truth = [effect]
    elif job == "cutoff":
        more["running"] = running = random.uniform(-1, 1, rows)
        outcome = base + running**2 + (running >= 0) * effect + noise
    elif "survival" in job:
        life = random.exponential(np.exp(base / 2 + treated * effect / 4 * ("causal" in job)))
        lost = random.exponential(2 + X[:, 3])
        outcome, more["d"] = np.minimum(life, lost), (life <= lost).astype(int)
    table = pd.DataFrame(X).add_prefix("x").assign(y=outcome, w=treated.astype(int), **more)
    return table, np.column_stack(list(truth))


def causal_psi(theta, obs):
    residual = obs[0] - theta[0] - theta[1] * obs[1]
    return residual, residual * obs[1]


FORESTS = {  # each job's estimator, outcome and other roles
    "causal": ("CausalForest", "y", {"treatment": "w"}),
    "predict": ("CausalForest", "y", {"treatment": "w"}),
    "custom": ("MomentForest", "y", {"treatment": "w"}),
    "regression": ("RegressionForest", "y", {}),
    "weights": ("RegressionForest", "y", {}),
    "outcomes": ("RegressionForest", ["y", "y2"], {}),
    "instrumental": ("InstrumentalForest", "y", {"treatment": "w", "instrument": "z"}),
    "survival": ("SurvivalForest", "y", {"event": "d"}),
    "causal_survival": ("CausalSurvivalForest", "y", {"treatment": "w", "event": "d"}),
    "quantile": ("QuantileForest", "y", {}),
    "probability": ("ProbabilityForest", "label", {}),
    "multi_arm": ("MultiArmCausalForest", "y", {"treatment": "arm"}),
    "linear": ("LinearModelForest", "y", {"regressors": ["r1", "r2"]}),
}
MOMENT_OPTIONS = {
    "SurvivalForest": {"times": [0.25, 0.5, 1]},
    "CausalSurvivalForest": {"horizon": 1},
    "MomentForest": {
        "moment": grf.CustomMoment(
            causal_psi, parameters=["level", "w"], interest=["w"], centre=["outcome", "treatment"]
        )
    },
}


def fit(job, table, trees, known=None, **options):
    """The paper's forest for `job`, on two threads. `known` holds any nuisances."""
    options = {"n_estimators": trees, "n_jobs": 2, "adaptive": False} | options
    name, outcome, roles = FORESTS[job.removesuffix("_fast")]
    forest = getattr(grf, name)(**MOMENT_OPTIONS.get(name, {}), **options)
    columns = {role: table[own] for role, own in roles.items()}
    leading = sum(column.startswith("x") for column in table.columns.tolist())
    return forest.fit(table.iloc[:, :leading], table[outcome], **columns, **known or {})


def parser(description):
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--rscript", default=RSCRIPT, help="an R with grf")
    made.add_argument("--python", default=HERE / ".peers/python/bin/python", help="has the peers")
    made.add_argument("--only", default="", help="run the cases whose name matches this pattern")
    return made


def timed(function, *arguments, **keywords):
    started = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - started


def seconds_of(*command, **variables):
    """Run a peer, which prints the seconds that its job took."""
    printed = subprocess.check_output(list(map(str, command)), env=os.environ | variables)
    return float(printed.split()[-1])


def run_grf(rscript, job, trees, files, settings=""):
    """grf's seconds, and its estimates: by file, then parameter, then row."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "grf.csv")
        command = rscript, HERE / "peers/grf.R", job, trees, out, *files
        return seconds_of(*command, GRF_SETTINGS=settings), pd.read_csv(out)
