"""Covariates as plain numeric columns, for regressions and for comparing groups of rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from grf_kernels.arrays import Floats
from grf_pipeline.runtime.cautions import Warn
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.cell_text import normalised_text
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.kinds import read_covariate

MOST_LEVELS = 10
MOST_TERMS = 500


def numeric_columns(covariates: Covariates, rows: Any) -> Iterator[tuple[str, Floats]]:
    """Each column's name and values in `rows`. A category gives its commonest levels as 0 or 1."""
    for index, name in enumerate(covariates.names):
        column = covariates.column(index, rows)
        if covariates.kinds[index] != "category":
            yield name, column
            continue
        for code in covariates.commonest(index)[:MOST_LEVELS]:
            yield f"{name} = {covariates.show(index, code)}", (column == code).astype(float)


def _levels(column: pd.Series, codes: Any, labels: list[str]) -> dict[str, Any]:
    """An indicator for each level but the first: that of a pandas category, or in sorted order."""
    order = sorted(labels)
    if isinstance(column.dtype, pd.CategoricalDtype):
        order = normalised_text(pd.Series(column.cat.categories)).dropna().unique().tolist()
    present = [label for label in order if label in labels]
    if not 2 <= len(present) <= MOST_TERMS:
        raise InputError(
            f"Column {column.name!r} has {len(present):,} level(s); it needs 2 to {MOST_TERMS}."
        )
    blank = np.isnan(codes)
    return {
        f"{column.name} = {label}": np.where(blank, np.nan, codes == labels.index(label) + 1)
        for label in present[1:]
    }


def as_terms(frame: pd.DataFrame, warn: Warn) -> pd.DataFrame:
    """Columns for a regression: numbers as they are, dates as days and categories as indicators."""
    terms = dict[str, Any]()
    for name, column in frame.items():
        kind, values, labels, _ = read_covariate(column, warn)
        terms |= _levels(column, values, labels) if kind == "category" else {name: values}
    return pd.DataFrame(terms, pd.RangeIndex(len(frame)))
