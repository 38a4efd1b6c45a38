"""A table of counts, in which a row stands for that many observations. It is fitted expanded."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.arguments import count_rows
from grf_pipeline.tables.columns import as_frame, finite_columns
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.row_labels import align, restore_labels, store_labels

MOST_OBSERVATIONS = 50_000_000


def read_counts(data: Any) -> Counts:
    columns = finite_columns(as_frame(data, "frequency"), "frequency")
    if len(columns.names) != 1:
        raise InputError(f"frequency must be one column, not {len(columns.names)}.")
    name, counts = columns.names[0], columns.values[:, 0]
    for row in np.flatnonzero((counts < 0) | (counts != counts.round()))[:1]:
        raise InputError(
            f"The frequency {name!r} is {counts[row]:g} in data row {row + 1}. It must count "
            "observations. Give other weights as sample_weight."
        )
    if counts.sum() > MOST_OBSERVATIONS:
        raise InputError(
            f"The frequency {name!r} adds up to {counts.sum():,.0f} observations, and the limit is "
            f"{MOST_OBSERVATIONS:,}. If it is a survey weight, give it as sample_weight."
        )
    return counts.astype(np.int64)


def observations(counts: Counts) -> Counts:
    """The row of each."""
    return np.arange(len(counts)).repeat(counts)


def expand(data: Any, rows: Counts, length: int) -> Any:
    """These `rows` of anything that has `length` of them. Constants stay as they are."""
    if isinstance(data, Mapping):
        return {key: expand(part, rows, length) for key, part in data.items()}
    if count_rows(data) != length:
        return data
    frame = as_frame(data, "x")
    expanded = frame.iloc[rows].reset_index(drop=True)
    if not frame.attrs["named"]:
        expanded.columns = pd.RangeIndex(frame.shape[1])
    return expanded.iloc[:, 0] if np.ndim(data) == 1 else expanded


@dataclass(frozen=True)
class CountedRows:
    """The rows of the table of counts, for which results are given."""

    counts: Counts
    points: Floats  # their encoded covariates
    index: pd.Index | None

    def by_observation(self, data: Any, name: str) -> Any:
        """An argument of a summary, given for each row."""
        data = align(data, self.index, name, "the training data")
        return expand(data, observations(self.counts), len(self.counts))

    def as_table(self, covariates: Covariates) -> pd.DataFrame:
        names = covariates.names if covariates.named else range(len(covariates.names))
        columns = map(covariates.decoded, range(len(names)), self.points.T)
        table = pd.DataFrame(dict(zip(names, columns, strict=True)), range(len(self.counts)))
        return table if self.index is None else table.set_axis(self.index)

    def state(self) -> dict[str, Any]:
        return {"counts": self.counts, "points": self.points, "index": store_labels(self.index)}

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "CountedRows":
        return cls(state["counts"], state["points"], restore_labels(state["index"]))
