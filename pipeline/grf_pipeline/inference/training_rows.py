"""What users pass to a summary for each training row: columns, masks or covariates' names."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.columns import as_frame
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.row_labels import align


@dataclass(frozen=True)
class TrainingRows:
    count: int
    index: pd.Index | None = None
    covariates: Covariates | None = None  # with the controls

    def _named(self, name: str) -> pd.Series:
        if self.covariates is None:
            raise InputError(f"There are no covariates in which to find {name!r}. Pass its values.")
        column = self.covariates.position(name)
        values = self.covariates.column(column)
        if self.covariates.kinds[column] == "category":
            codes = np.nan_to_num(values).astype(int) - 1
            labels = self.covariates.labels[column]
            categories = pd.Categorical.from_codes(codes, labels)
            return pd.Series(categories.reorder_categories(sorted(labels)))
        if self.covariates.kinds[column] == "date":
            return pd.Series(pd.to_datetime(values, unit="D").round("s"))
        return pd.Series(values)

    def frame(self, data: Any, name: str) -> pd.DataFrame:
        """`data` is columns, one number for all rows, or one or more names of covariates."""
        names = [data] if isinstance(data, str) else data
        listed = isinstance(names, list | tuple) and 0 < len(names) != self.count
        if listed and all(isinstance(column, str) for column in names):
            return pd.DataFrame({column: self._named(column) for column in names})
        data = align(data, self.index, name, "the training data")
        frame = as_frame(np.full(self.count, data) if np.ndim(data) == 0 else data, name)
        if len(frame) != self.count:
            raise InputError(
                f"{name} has {len(frame):,} rows, but the model was fitted on {self.count:,}."
            )
        return frame
