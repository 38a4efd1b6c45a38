"""What users pass to a summary for each training row: columns, masks or covariates' names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.columns import as_frame
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.frequencies import CountedRows
from grf_pipeline.tables.row_labels import align


def by_arm(cost: Any, arms: list[str]) -> list[Any]:
    """Each arm's, from one cost or from a dict of them."""
    costs = cost if isinstance(cost, Mapping) else dict.fromkeys(arms, cost)
    if (by_name := {str(arm): value for arm, value in costs.items()}).keys() != set(arms):
        raise InputError(f"cost must give a value for each of {arms}.")
    return [by_name[name] for name in arms]


@dataclass(frozen=True)
class TrainingRows:
    count: int
    index: pd.Index | None = None
    covariates: Covariates | None = None  # with the controls
    counted: CountedRows | None = None  # if the rows are the observations of a table of counts
    owner: str = "the training data"

    def _named(self, name: str) -> pd.Series:
        if self.covariates is None:
            raise InputError(f"There are no covariates in which to find {name!r}. Pass its values.")
        column = self.covariates.position(name)
        return self.covariates.decoded(column, self.covariates.column(column))

    def frame(self, data: Any, name: str) -> pd.DataFrame:
        """`data` is columns, one number for all rows, or one or more names of covariates."""
        names = [data] if isinstance(data, str) else data
        listed = isinstance(names, list | tuple) and 0 < len(names) != self.count
        if listed and all(isinstance(column, str) for column in names):
            return pd.DataFrame({column: self._named(column) for column in names})
        data = self.counted.by_observation(data, name) if self.counted else data
        data = align(data, self.index, name, self.owner)
        frame = as_frame(np.full(self.count, data) if np.ndim(data) == 0 else data, name)
        if len(frame) != self.count:
            raise InputError(
                f"{name} has {len(frame):,} rows, but {self.owner} has {self.count:,}."
            )
        return frame
