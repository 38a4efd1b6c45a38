"""Difference-in-differences on a long panel. See strategies/panel.py."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from grf_pipeline.moments.causal import Causal
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.columns import Columns, require_finite, to_codes
from grf_pipeline.tables.dates import show_date
from grf_pipeline.tables.kinds import read_covariate
from grf_pipeline.tables.panel import Panel
from grf_pipeline.tables.sample import Sample


@dataclass(kw_only=True, eq=False, repr=False)
class PanelOptions:
    comparison: Literal["not_yet", "never"] = "not_yet"


def _periods(column: pd.Series) -> Columns:
    """Numbers as they are. Dates are counted in order, and label their counts."""
    kind, values, *_ = read_covariate(column.astype(str) if column.dtype.kind == "O" else column)
    if kind == "category":
        raise InputError(
            f"The time {column.name!r} has no order: it holds text such as {column.iloc[0]!r}. "
            "Give numbers or dates."
        )
    require_finite(values, column.name, "time")
    if kind == "number":
        return Columns([column.name], values[:, None])
    days, counts = np.unique(values, return_inverse=True)
    return Columns([column.name], counts[:, None].astype(float), list(map(show_date, days)))


@dataclass(kw_only=True, eq=False)
class PanelMoment(PanelOptions, Causal):
    name = "panel"
    required = single = ("outcome", "treatment", "unit", "time")
    optional = centred = ()
    strategy = "panel"
    forest_only = whole_design = True

    def encode(self, role: str, frame: pd.DataFrame) -> Columns:
        if role == "unit":
            codes, labels = to_codes(frame, role)
            return Columns(list(frame), codes[:, None].astype(float), list(map(str, labels)))
        return _periods(frame.iloc[:, 0]) if role == "time" else super().encode(role, frame)

    def check(self, sample: Sample) -> None:
        super().check(sample)
        panel = Panel.of(sample)
        if not (panel.cohorts < len(panel.periods)).any():
            raise InputError(
                "No unit is seen both before and after its treatment "
                f"{sample.names('treatment')[0]!r} starts. It must be 0 in a treated unit's "
                "earlier periods."
            )
        if self.comparison == "never" and not (panel.starts == len(panel.periods)).any():
            raise InputError('Every unit is treated in the end. Set comparison = "not_yet".')
