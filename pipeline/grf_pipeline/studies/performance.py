"""Performance measures, each with its Monte Carlo error.

Test points of one replication share a fit, so the replication is the unit: a measure averages
over points first, and its error is the standard deviation across replications over √R.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats

from grf_kernels.arrays import Floats
from grf_pipeline.studies.replication import ROUNDING

Measure = tuple[str, float, float]
AVERAGED = {
    "bias": "error",
    "mse": "squared_error",
    "absolute_error": "absolute_error",
    "relative_error": "relative_error",
    "width": "width",
    "unestimated": "unestimated",
    "seconds": "seconds",
}


def _mean(values: Any, ddof: int = 1) -> tuple[float, float]:
    """With ddof = 0 and values of 0 or 1, the error is the binomial √(p(1 − p)/R)."""
    values = np.asarray(values, float)
    values = values[~np.isnan(values)]
    error = values.std(ddof=ddof) / np.sqrt(len(values)) if len(values) > 1 else np.nan
    return values.mean(), error


def _root_mean(squares: Any) -> tuple[float, float]:
    mean, error = _mean(squares)
    return np.sqrt(mean), error / (2 * np.sqrt(mean))


def stack(rows: pd.DataFrame, name: str) -> Floats:
    """(replications, points)."""
    return np.stack(rows[f"point_{name}"].to_numpy())


def studentise(rows: pd.DataFrame, fresh_points: bool) -> Floats:
    """(estimate − centre) / standard error. Fixed points are centred on their mean estimate."""
    estimate, count = stack(rows, "estimate"), len(rows)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        if fresh_points:
            deviation = estimate - stack(rows, "truth")
        else:
            correction = np.sqrt(np.divide(count, count - 1))
            deviation = (estimate - np.nanmean(estimate, axis=0)) * correction
        scores = deviation / stack(rows, "std_error")
    return np.where(np.isfinite(scores), scores, np.nan)


def _normality(scores: Floats) -> Iterator[Measure]:
    """Moments of the pooled scores, with jackknife errors, and a test on independent ones."""
    powers = np.stack([np.nanmean(scores**power, axis=1) for power in (1, 2, 3, 4)])
    powers = powers[:, ~np.isnan(powers[0])]
    if (count := powers.shape[1]) < 3:
        return
    total = powers.sum(axis=1, keepdims=True)
    m1, m2, m3, m4 = np.hstack([total / count, (total - powers) / (count - 1)])
    variance = m2 - m1**2
    skewness = (m3 - 3 * m1 * m2 + 2 * m1**3) / variance**1.5
    kurtosis = (m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4) / variance**2
    moments = {"sd": np.sqrt(variance), "skewness": skewness, "excess_kurtosis": kurtosis - 3}
    for name, values in moments.items():
        yield f"studentised_{name}", values[0], values[1:].std() * np.sqrt(count - 1)
    one_each = scores[np.arange(len(scores)), np.arange(len(scores)) % scores.shape[1]]
    yield "normality_p_value", scipy.stats.shapiro(one_each, nan_policy="omit").pvalue, np.nan


def _exact(rows: pd.DataFrame) -> bool:
    """Rounding has no rate of convergence, and no sampling distribution."""
    return bool((rows["relative_error"] < ROUNDING).all())


def _measures(rows: pd.DataFrame, fresh_points: bool) -> Iterator[Measure]:
    for name, column in AVERAGED.items():
        yield name, *_mean(rows[column])
    yield "model_se", *_root_mean(rows["variance"])
    yield "coverage", *_mean(rows["coverage"], ddof=0)
    if _exact(rows):
        return
    if not fresh_points and len(rows) > 1:
        estimate, low, high = (stack(rows, name) for name in ("estimate", "low", "high"))
        centre = np.nanmean(estimate, axis=0)
        squares = np.nanmean((estimate - centre) ** 2, axis=1) * len(rows) / (len(rows) - 1)
        yield "empirical_se", *_root_mean(squares)
        covered = np.where(np.isnan(low), np.nan, (low <= centre) & (centre <= high))
        yield "coverage_of_mean", *_mean(np.nanmean(covered, axis=1), ddof=0)
    yield from _normality(studentise(rows, fresh_points))


def groups(table: pd.DataFrame, keys: list[str]) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    for values, rows in table.groupby(keys, sort=False, dropna=False):
        yield dict(zip(keys, values, strict=True)), rows


def _rate(rows: pd.DataFrame) -> Iterator[Measure]:
    """The least-squares slope of log MSE on log n. Sizes are drawn independently."""
    mse = {n: _mean(part["squared_error"]) for n, part in rows.groupby("n")}
    values, errors = np.array(list(mse.values())).T
    if len(mse) > 1 and (values > 0).all() and not _exact(rows):
        sizes = np.log(list(mse)) - np.log(list(mse)).mean()
        weights = sizes / (sizes @ sizes)
        yield "rate", weights @ np.log(values), float(np.linalg.norm(weights * errors / values))


def _records(
    results: pd.DataFrame, grid: list[str], fresh_points: bool
) -> Iterator[tuple[Any, ...]]:
    done = results[results["failure"].isna()]
    for labels, rows in groups(done, ["design", *grid, "parameter"]):
        errors = rows.pivot(index="replication", columns="method", values="squared_error")
        for method, method_rows in rows.groupby("method", sort=False):
            measures = list(_measures(method_rows, fresh_points))
            if method != (first := rows["method"].iloc[0]):
                measures.append(("mse_difference", *_mean(errors[method] - errors[first])))
            yield labels | {"method": method}, measures
    for labels, rows in groups(results, ["design", "method", *grid]):
        failures = rows["failure"].count()
        finished = rows["replication"].nunique() - failures
        yield labels, [("replications", finished, np.nan), ("failures", failures, np.nan)]
    for labels, rows in groups(done, ["design", "method", *grid[1:], "parameter"]):
        yield labels, list(_rate(rows))


def summarise(results: pd.DataFrame, grid: list[str], fresh_points: bool) -> pd.DataFrame:
    """One row per cell, method, parameter and measure. Measures that do not apply are left out."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):  # empty means
        records = [
            labels | {"measure": name, "value": float(value), "mc_error": error}
            for labels, measures in _records(results, grid, fresh_points)
            for name, value, error in measures
            if not np.isnan(value)
        ]
    columns = ["design", "method", *grid, "parameter", "measure", "value", "mc_error"]
    types = {**results.dtypes[grid], "n": "Int64", "parameter": "str"}
    return pd.DataFrame(records, columns=columns).astype(types)
