"""The jobs that the benchmarks give to us and to the peers, on data with known truth."""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, ndtri

import grf_pipeline as grf

HERE = Path(__file__).parent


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
        outcome, truth = (
            base + (arm == 1) * effect + (arm == 2) * X[:, 3] + noise,
            [effect, X[:, 3]],
        )
    elif job == "linear":
        more["r1"], more["r2"] = first, second = random.normal(size=(2, rows)) + base
        outcome, truth = base + first * effect + second * X[:, 3] + noise, [effect, X[:, 3]]
    elif "survival" in job:
        life = random.exponential(np.exp(base / 2 + treated * effect / 4 * ("causal" in job)))
        lost = random.exponential(2 + X[:, 3])
        outcome, more["d"] = np.minimum(life, lost), (life <= lost).astype(int)
    table = pd.DataFrame(X).add_prefix("x").assign(y=outcome, w=treated.astype(int), **more)
    return table, np.column_stack(list(truth))


def causal_psi(theta, obs):
    residual = obs[0] - theta[0] - theta[1] * obs[1]
    return residual, residual * obs[1]


def fit(job, table, trees, **options):
    """The paper's forest for `job`, on two threads."""
    options = {"n_estimators": trees, "n_jobs": 2, "adaptive": False} | options
    X, y, w = table.filter(regex="^x"), table.y, table.w
    own = grf.CustomMoment(
        causal_psi, parameters=["level", "w"], interest=["w"], centre=["outcome", "treatment"]
    )
    return {
        "causal": lambda: grf.CausalForest(**options).fit(X, y, treatment=w),
        "custom": lambda: grf.MomentForest(own, **options).fit(X, y, treatment=w),
        "regression": lambda: grf.RegressionForest(**options).fit(X, y),
        "weights": lambda: grf.RegressionForest(**options).fit(X, y),
        "outcomes": lambda: grf.RegressionForest(**options).fit(X, table[["y", "y2"]]),
        "instrumental": lambda: grf.InstrumentalForest(**options).fit(
            X, y, treatment=w, instrument=table.z
        ),
        "predict": lambda: grf.CausalForest(**options).fit(X, y, treatment=w),
        "survival": lambda: grf.SurvivalForest(times=[0.25, 0.5, 1], **options).fit(
            X, y, event=table.d
        ),
        "causal_survival": lambda: grf.CausalSurvivalForest(horizon=1, **options).fit(
            X, y, treatment=w, event=table.d
        ),
        "quantile": lambda: grf.QuantileForest(**options).fit(X, y),
        "probability": lambda: grf.ProbabilityForest(**options).fit(X, table.label),
        "multi_arm": lambda: grf.MultiArmCausalForest(**options).fit(X, y, treatment=table.arm),
        "linear": lambda: grf.LinearModelForest(**options).fit(
            X, y, regressors=table[["r1", "r2"]]
        ),
    }[job.removesuffix("_fast")]()


def parser(description):
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--rscript", default=HERE / ".peers/r/bin/Rscript", help="an R with grf")
    made.add_argument("--python", default=HERE / ".peers/python/bin/python", help="has the peers")
    made.add_argument("--only", default="", help="run the cases whose name matches this pattern")
    return made


def timed(function, *arguments, **keywords):
    started = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - started


def seconds_of(*command):
    """Run a peer, which prints the seconds that its job took."""
    done = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True)
    return float(done.stdout.split()[-1])


def run_grf(rscript, job, trees, files):
    """grf's seconds, and its estimates: by file, then parameter, then row."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "grf.csv")
        return seconds_of(rscript, HERE / "peers/grf.R", job, trees, out, *files), pd.read_csv(out)
