"""Estimates for the rows of a Dask DataFrame, as another one."""

import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from grf_pipeline.model.fitted import Model
from grf_pipeline.runtime.context import Context
from grf_pipeline.solvers.base import Solution

Make = Callable[[Solution], pd.DataFrame]


def _estimate(frame: pd.DataFrame, start: int, job: tuple[Callable[..., Any], Model, Make]) -> Any:
    answers_of, model, make = job
    table = make(answers_of(model, Context()).solution(frame))
    table["row"] += start
    return table.set_axis(frame.index.repeat(len(table) // max(len(frame), 1)))


def estimate_lazily(X: Any, answers_of: Callable[..., Any], model: Model, make: Make) -> Any:
    """Only the partitions' lengths are computed now, as they number the rows."""
    import dask.dataframe

    starts = np.cumsum([0, *X.map_partitions(len).compute()]).tolist()
    job = answers_of, model, make
    shared = dask.delayed(job, name=f"model-{uuid.uuid4().hex}", traverse=False)
    parts = [
        dask.delayed(_estimate)(frame, start, shared)
        for frame, start in zip(X.to_delayed(), starts, strict=False)
    ]
    empty = _estimate(dask.dataframe.utils.make_meta(X), 0, job)
    return dask.dataframe.from_delayed(parts, meta=empty, verify_meta=False)
