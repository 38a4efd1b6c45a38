"""Small result objects: they print well, convert to a DataFrame and draw themselves."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from grf_pipeline.strategies.scores.intervals import Row

COLUMNS = ["quantity", "term", "estimate", "std_error", "ci_low", "ci_high", "p_value"]


def figures() -> Any:
    """Imported on demand only because matplotlib is slow to load."""
    from grf_pipeline.report import figures

    return figures


@dataclass(frozen=True, repr=False)
class Table:
    table: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()

    def __repr__(self) -> str:
        return self.table.to_string(
            index=False, na_rep="", float_format="{:.4g}".format, max_rows=60
        )

    def _repr_html_(self) -> str:
        return self.table.to_html(index=False, na_rep="", float_format="{:.4g}".format, max_rows=60)


@dataclass(frozen=True, repr=False)
class Estimates(Table):
    """Rows of summary.parquet. Each column is an attribute: a float for one row, else a Series."""

    @classmethod
    def of(cls, rows: Iterable[Row], **more: Any) -> Any:
        columns = list(zip(*rows, strict=True)) or [()] * len(COLUMNS)
        typed = [pd.array(own, "str") for own in columns[:2]] + list(np.array(columns[2:], float))
        return cls(pd.DataFrame(dict(zip(COLUMNS, typed, strict=True))), **more)

    def against(self, baseline: str | None) -> Self:
        """With a column that names the baseline arm, if arms have names."""
        if baseline is None:
            return self
        return replace(self, table=self.table.assign(baseline=baseline))

    def _column(self, name: str) -> Any:
        if len(self.table) == 1:
            return self.table[name].item()
        keys = [key for key in ("term", "quantity") if self.table[key].is_unique]
        return self.table.set_index(keys[0] if keys else ["quantity", "term"], drop=False)[name]

    quantity = property(lambda self: self._column("quantity"))
    estimate = property(lambda self: self._column("estimate"))
    std_error = property(lambda self: self._column("std_error"))
    ci_low = property(lambda self: self._column("ci_low"))
    ci_high = property(lambda self: self._column("ci_high"))
    p_value = property(lambda self: self._column("p_value"))

    def plot(self, ax: Any = None) -> Any:
        return figures().intervals(self.table, ax=ax)


@dataclass(frozen=True, repr=False)
class Curve(Table):
    """Estimates with a band along `axis`, a line for each term."""

    axis: str
    label: str

    def plot(self, ax: Any = None) -> Any:
        return figures().band(self.table, self.axis, self.label, ax=ax)

    @classmethod
    def of(cls, places: Iterable[float], rows: Iterable[Row], axis: str, label: str) -> "Curve":
        table = Estimates.of(rows).table.drop(columns=["quantity", "p_value"])
        table.insert(1, "value", list(places))
        return cls(table, axis, label)


@dataclass(frozen=True, repr=False)
class RankAverage(Estimates):
    toc: Curve

    def plot(self, ax: Any = None) -> Any:
        return self.toc.plot(ax)


@dataclass(frozen=True, repr=False)
class Importance(Table):
    """Columns covariate and importance, in the covariates' order."""

    def plot(self, ax: Any = None) -> Any:
        return figures().bars(self.table, ax=ax)
