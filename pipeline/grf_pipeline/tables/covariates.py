"""Covariates as dense ranks. Forests use their order alone, so units cannot matter."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from grf_kernels.arrays import Flags, Floats, Indices
from grf_kernels.records import MISSING
from grf_pipeline.errors import InputError
from grf_pipeline.tables.columns import as_frame, require_finite, select, to_numbers


@dataclass(frozen=True)
class Covariates:
    names: list[str]
    named: bool  # whether the names came with the data
    ranks: NDArray[np.unsignedinteger[Any]]  # (p, n): 0 if missing, else 1 + position in levels
    levels: list[Floats]  # each column's distinct values, ascending

    @classmethod
    def encode(cls, frame: pd.DataFrame) -> "Covariates":
        ranks = np.empty(frame.shape[::-1], np.min_scalar_type(len(frame)))
        levels = []
        for line, name in zip(ranks, frame.columns, strict=True):
            distinct, positions = np.unique(to_numbers(frame[name]), return_inverse=True)
            levels.append(distinct[~np.isnan(distinct)])
            line[:] = np.where(positions < len(levels[-1]), positions + 1, MISSING)
        narrowest = np.min_scalar_type(max(map(len, levels), default=0))
        ranks = ranks.astype(narrowest, copy=False)
        return cls(list(frame.columns), frame.attrs["named"], ranks, levels)

    def values(self, rows: Any = slice(None)) -> Floats:
        """The training rows' own values, (rows, p)."""
        ranks = self.ranks[:, rows]
        values = np.empty(ranks.shape[::-1])
        for column, levels in enumerate(self.levels):
            values[:, column] = np.append(np.nan, levels)[ranks[column]]
        return values

    def match(self, data: Any) -> Floats:
        """New rows' values, (rows, p): by name if both tables have names, else by position."""
        frame = as_frame(data, "x")
        if self.named and frame.attrs["named"]:
            frame = select(frame, self.names)
        elif self.names and frame.shape[1] != len(self.names):
            raise InputError(
                f"X has {frame.shape[1]} features, but the model was fitted on {len(self.names)}. "
                "Pass a table with one row per query and the same columns."
            )
        values = np.empty((len(frame), len(self.names)))
        for column in range(len(self.names)):
            values[:, column] = to_numbers(frame.iloc[:, column])
        return values

    def position(self, name: str) -> int:
        names = pd.DataFrame([range(len(self.names))], columns=self.names)
        return int(select(names, [name]).iloc[0, 0])

    def quantiles(self, column: int, levels: Any) -> Any:
        """Observed values of one column; NaN if it has none."""
        counts = np.cumsum(np.bincount(self.ranks[column], minlength=2)[1:])
        ranks = np.searchsorted(counts, np.multiply(levels, counts[-1]))
        return np.append(self.levels[column], np.nan)[ranks]

    def outside(self, values: Floats) -> Flags:
        ends = np.array(
            [own[[0, -1]] if len(own) else [np.nan] * 2 for own in self.levels]
        ).reshape(-1, 2)
        return np.any((values < ends[:, 0]) | (values > ends[:, 1]), axis=1)

    def require_complete(self, values: Floats) -> None:
        """For methods that compute with the covariates' values, not just their order."""
        for name, column in zip(self.names, values.T, strict=True):
            require_finite(column, name, "covariate")

    def rank(self, values: Floats) -> Indices:
        """Ranks (p, rows) such that value ≤ levels[t − 1] exactly when rank ≤ t."""
        ranks = np.empty(values.shape[::-1], np.uint32)
        for column, levels in enumerate(self.levels):
            found = np.searchsorted(levels, values[:, column]) + 1
            ranks[column] = np.where(np.isnan(values[:, column]), MISSING, found)
        return ranks
