"""`grf warm`: compile the kernels ahead of the first job, by fitting small made-up tables."""

import time
import warnings
from typing import Any

import joblib
import numpy as np
import pandas as pd

from grf_kernels.compiler.cache import cache_folder
from grf_pipeline import CausalForest, LocalGMM, MomentForest, RegressionForest
from grf_pipeline.moments import MOMENTS, make_moment

ROWS = 400
LEVELS = 200, 1000, 70_000  # whose ranks take one byte, two and four
OPTIONS: dict[str, dict[str, Any]] = {"causal_survival": {"horizon": 1}}


def _table(rows: int = ROWS) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Covariates, and a column for each role."""
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.random((rows, 2)), columns=["a", "b"])
    roles = pd.DataFrame(random.integers(0, 2, (rows, 3)), columns=["instrument", "event", "taken"])
    roles["treatment"], roles["regressors"] = roles.instrument & roles.taken, random.random(rows)
    return X, roles.assign(outcome=X.a * (1 + roles.treatment) + random.random(rows))


def _effects() -> None:
    """First, as it has the two kernels that take longest."""
    X, roles = _table()
    for core in (None, ROWS // 8):
        forest = CausalForest(n_estimators=50, max_growing_rows=core, n_jobs=1)
        forest.fit(X, roles.outcome, treatment=roles.instrument).estimate()
        forest.weights(X[:2])
        forest.policy_tree()
        forest.explain(X[:2])


def _categories() -> None:
    X, roles = _table()
    X["kind"] = pd.Categorical(np.arange(ROWS) % 3)
    RegressionForest(n_estimators=50, n_jobs=1).fit(X, roles.outcome).estimate(X)


def _ranks() -> None:
    for rows in LEVELS:
        X, roles = _table(rows)
        for levels in LEVELS:
            coarse = (X * levels).round() if levels < rows else X
            forest = RegressionForest(n_estimators=2, adaptive=False, n_jobs=1)
            forest.fit(coarse, roles.outcome).estimate(X[:2])


def _moment(name: str) -> None:
    (X, roles), moment = _table(), make_moment(name, OPTIONS.get(name))
    given = {role: roles[role] for role in moment.required if role != "outcome"}
    y = roles.taken if name in ("probability", "logistic") else roles.outcome
    for estimator in (
        MomentForest(moment, n_estimators=50, n_jobs=1),
        LocalGMM(moment, weighting="knn", n_neighbors=ROWS // 2, n_jobs=1),
        LocalGMM(moment, weighting="kernel", bandwidth=1.0, n_jobs=1),
        LocalGMM(moment, n_jobs=1),
    ):
        if isinstance(estimator, MomentForest) or name not in ("causal_survival", "local_linear"):
            estimator.fit(X, y, **given).estimate(X[:2])
        if isinstance(estimator, MomentForest) and name == "logistic":
            estimator.average_effect()


def _quietly(job: Any, *arguments: Any) -> None:
    with warnings.catch_warnings(action="ignore"):
        job(*arguments)


def warm() -> str:
    """Compile on every core, and return the line to print."""
    jobs: list[Any] = [(_effects,), (_categories,), (_ranks,)]
    jobs += [(_moment, name) for name, kind in MOMENTS.items() if not kind.whole_design]
    started = time.perf_counter()
    joblib.Parallel(min(joblib.cpu_count(), 4))(joblib.delayed(_quietly)(*job) for job in jobs)
    return f"The kernels are in {cache_folder()}. That took {time.perf_counter() - started:.0f} s."
