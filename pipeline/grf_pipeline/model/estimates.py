"""Solutions as the tables that users read."""

from typing import Any

import numpy as np
import pandas as pd

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.runtime.cautions import Caution, Warn
from grf_pipeline.solvers.base import Solution, Status

_STATUS_NAMES = pd.array([status.name.lower() for status in Status], dtype="str")
_ADVICE = {
    Status.NO_NEIGHBOURS: "have no estimate, as no training row has weight there. Use more trees, "
    "a smaller sample_fraction or a wider bandwidth",
    Status.SINGULAR: "have no estimate, as the treatment, instrument or regressors do not vary "
    "independently there. Use larger neighbourhoods",
    Status.NOT_CONVERGED: "have no estimate, as the solver did not converge there. Use larger "
    "neighbourhoods",
    Status.NO_STD_ERROR: "have an estimate but no standard error. Use more trees or larger "
    "neighbourhoods",
    Status.WEAK_INSTRUMENT: "have a first-stage F below 10, so their estimates and intervals are "
    "unreliable",
    Status.NO_OVERLAP: "lie outside the overlap, where the data do not identify the effect. Any "
    "estimate there is carried over from other rows",
}


def count_status(solution: Solution) -> Counts:
    return np.bincount(solution.status, minlength=len(Status))


def warn_of_status(counts: Counts, warn: Warn) -> None:
    for code, count in enumerate(counts):
        if code and count:
            share = f"{count:,} of {counts.sum():,} rows"
            name = _STATUS_NAMES[code]
            warn(Caution(name, f"{share} {_ADVICE[Status(code)]} (status {name})."))


def settle_status(solution: Solution) -> Solution:
    """Give every row that lacks a value its reason."""
    status = solution.status
    solved = (status == Status.OK.value) | (status == Status.WEAK_INSTRUMENT.value)
    status[solved & ~np.isfinite(solution.estimate).all(axis=1)] = Status.SINGULAR
    if solution.std_error is not None:
        blank = np.isnan(solution.std_error).any(axis=1)
        status[(status == Status.OK) & blank] = Status.NO_STD_ERROR
    return solution


def by_parameter(queries: int, parameters: list[str]) -> pd.DataFrame:
    """The columns `row` and `parameter` of a table with a row for each pair."""
    rows, positions = np.divmod(np.arange(queries * len(parameters)), len(parameters))
    return pd.DataFrame({"row": rows, "parameter": pd.array(parameters, "str").take(positions)})


def estimates_table(
    solution: Solution, parameters: list[str], baseline: str | None
) -> pd.DataFrame:
    """One row per query and parameter, with 95% intervals, and any `baseline` arm."""
    queries, count = solution.estimate.shape
    estimate = solution.estimate.ravel()
    error, low, high = (part.ravel() for part in solution.bounds())
    status = np.repeat(solution.status, count)
    if solution.std_error is not None:
        status[(status == Status.NO_STD_ERROR) & ~np.isnan(error)] = Status.OK
    return by_parameter(queries, parameters).assign(
        estimate=estimate,
        std_error=error,
        ci_low=low,
        ci_high=high,
        status=_STATUS_NAMES.take(status),
        **{} if baseline is None else {"baseline": baseline},
    )


def diagnostics_table(solution: Solution) -> pd.DataFrame:
    return pd.DataFrame({"row": np.arange(len(solution.status)), **solution.diagnostics})


def likeliest(probabilities: Floats, classes: Any) -> Any:
    """Each row's likeliest class, or None where it has no estimate."""
    labels, blank = np.asarray(classes)[probabilities.argmax(axis=1)], np.isnan(probabilities[:, 0])
    return np.where(blank, np.array(None), labels) if blank.any() else labels


def narrowed(table: Floats) -> Floats:
    """A copy for users, which is flat if it has one column."""
    return (table[:, 0] if table.shape[1] == 1 else table).copy()
