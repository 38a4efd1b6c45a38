"""Exports, contributions, evaluations and expected gains: their speed, and their error rates."""

import functools
import itertools
import math
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from designs import heading, show
from jobs import parser, simulate, timed

import grf_pipeline as grf
from grf_flows import evaluate, predict

ROWS, COLUMNS = 20_000, 20
EFFECTS = {  # of uniform covariates
    "none": lambda X: 0 * X.x0 + 0.2,
    "weak": lambda X: 0.4 * X.x0 - 0.1,
    "twin": lambda X: X.x0 + X.x1 - 1,
    "intricate": lambda X: 2.0 * ((X.x0 > 0.5) & (X.x1 > 0.4) & (X.x2 < 0.7)) + np.sin(6 * X.x3),
}


def trial(effect, rows, columns, seed):
    random = np.random.default_rng(seed)
    X = pd.DataFrame(random.random((rows, columns))).add_prefix("x")
    treated = random.integers(2, size=rows)
    y = 2 * X.x4 + (treated - 0.5) * EFFECTS[effect](X) + random.normal(size=rows)
    return X, X.assign(y=y, w=treated)


def fitted(X, table, **options):
    return grf.CausalForest(**options).fit(X, table.y, treatment=table.w)


def megabytes(folder):
    return f"{sum(file.stat().st_size for file in folder.iterdir()) / 1e6:.1f}"


def exports(folder, asked):
    heading("Effect", "Fit", "Model, MB", "Export, MB", "Error", "One row, ms", "Explain, s")
    for effect, adaptive in itertools.product(("none", "weak", "intricate"), (True, False)):
        forest = fitted(*trial(effect, ROWS, COLUMNS, 0), adaptive=adaptive)
        forest.save(folder / "model")
        forest.export(folder / "export")
        small, X = grf.load(folder / "export"), trial(effect, 10_000, COLUMNS, 1)[0]
        whole = forest.predict(X)
        error = np.mean((small.predict(X) - whole) ** 2) / (whole.var() + 1e-20)
        latency = np.median([timed(small.predict, X[row : row + 1]) for row in range(500)])
        sizes = megabytes(folder / "model"), megabytes(folder / "export")
        seconds = f"{latency * 1000:.2f}", f"{timed(forest.explain, X):.1f}"
        show(effect, "default" if adaptive else "plain", *sizes, f"{error:.3%}", *seconds)


def sampling(folder, asked):
    """Against every coalition, for 7 covariates and 16 reference rows."""
    heading("Fit", "Squared error of the contributions")
    for adaptive in (True, False):
        forest = fitted(*trial("intricate", ROWS, 7, 0), adaptive=adaptive)
        X, exact = trial("intricate", 66, 7, 1)[0].to_numpy(), np.zeros((50, 7))
        for own in map(np.array, itertools.product([False, True], repeat=7)):
            worth = forest.predict(np.where(own, X[16:, None], X[:16]).reshape(-1, 7))
            shares = [(2 * k - 1) / 7 / math.comb(6, own.sum() - k) for k in own.astype(int)]
            exact += np.outer(worth.reshape(50, 16).mean(axis=1), shares)
        found = forest.explain(X[16:], X[:16]).to_numpy()[:, :-1]
        show(
            "default" if adaptive else "plain",
            f"{((found - exact) ** 2).sum() / (exact**2).sum():.2%}",
        )


def _published(command, folder, table, *models):
    """The summary and the warnings of a job on this table."""
    with tempfile.TemporaryDirectory() as scratch:
        table.to_parquet(path := f"{scratch}/table.parquet")
        first, *other = (str(folder / name) for name in models)
        job = command(first, path, f"{scratch}/out", *other)
        record = job.execute(local_dask=False).record
        actions = Path(scratch, "out/actions.parquet")
        return record, pd.read_parquet(actions) if actions.exists() else None


def _errs(folder, effect, seed):
    record = _published(evaluate.prepare, folder, trial(effect, 2000, 5, seed)[1], "a", "b")[0]
    summary = pd.DataFrame(record["summary"]).set_index(["quantity", "term"]).sort_index()
    drifted = "drift" in [warning["code"] for warning in record["warnings"]]
    tests = summary.p_value[[("autoc", "model"), ("qini", "model")]] < 0.05
    return *tests, record["verdict"] != "unclear", drifted


def sizes(folder, asked):
    """The twin effect is the same in x0 and x1, so a model is as good with the two swapped."""
    heading("Effect", "AUTOC rejects", "Qini rejects", "Verdicts", "Drift")
    for effect in ("none", "twin"):
        X, table = trial(effect, 2000, 5, 0)
        swapped = X.rename(columns={"x0": "x1", "x1": "x0"})
        for name, own in (("a", X), ("b", swapped)):
            fitted(own, table, adaptive=False, n_estimators=100).export(folder / name)
        jobs = (joblib.delayed(_errs)(folder, effect, 1 + k) for k in range(asked.replications))
        show(effect, *(f"{rate:.1%}" for rate in np.mean(joblib.Parallel(2)(jobs), axis=0)))


def _gain(effect, adaptive, seed):
    X = trial(effect, 2000, 5, 10**6 + seed)[0]
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        options = {"adaptive": adaptive, "n_estimators": 200, "n_jobs": 1}
        fitted(*trial(effect, 2000, 5, seed), **options).save(f"{scratch}/model")
        command = functools.partial(predict.prepare, overrides=["analysis.budget=400"])
        record, actions = _published(command, Path(scratch), X, "model")
    gain, truth = record["summary"][0], EFFECTS[effect](X)[actions.action == "treat"].sum()
    covers = gain["ci_low"] <= truth <= gain["ci_high"]
    return truth, gain["estimate"], actions.effect.sum(), 100 * covers


def gains(folder, asked):
    heading("Effect", "Fit", "True gain", "Expected gain", "Sum of estimates", "Coverage, %")
    for effect, adaptive in itertools.product(("none", "weak", "intricate"), (True, False)):
        jobs = (joblib.delayed(_gain)(effect, adaptive, k) for k in range(asked.replications // 4))
        means = np.mean(joblib.Parallel(2)(jobs), axis=0)
        show(effect, "default" if adaptive else "plain", *(f"{own:.0f}" for own in means))


def commands(folder, asked):
    table = simulate("causal", ROWS, COLUMNS, 0)[0]
    fitted(table.filter(regex="^x"), table).save(folder / "model")

    def seconds(line):
        command = [sys.executable, "-m", "grf_flows", *line.split(), "--direct"]
        return f"{timed(subprocess.run, command, cwd=folder, check=True, capture_output=True):.1f}"

    print("grf export:", seconds("export model --out export"), "s")
    heading("Rows", "predict", "from the export", "with a budget", "evaluate --against")
    for rows in (2000, 20_000, 200_000):
        simulate("causal", rows, COLUMNS, 1)[0].to_parquet(folder / "new.parquet")
        lines = ["predict model", "predict export", "predict --set=analysis.budget=500 export"]
        lines.append("evaluate --against=model export")
        show(f"{rows:,}", *(seconds(f"{own} new.parquet --out {own.split()[0]}") for own in lines))


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--replications", type=int, default=400)
    asked = options.parse_args()
    warnings.simplefilter("ignore", grf.EstimationWarning)
    for case in (exports, sampling, sizes, gains, commands):
        if re.search(asked.only, case.__name__):
            with tempfile.TemporaryDirectory() as scratch:
                case(Path(scratch), asked)
