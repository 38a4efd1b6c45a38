"""Covariates as plain numeric columns, for regressions and for comparing groups of rows."""

from collections.abc import Iterator
from typing import Any

from grf_kernels.arrays import Floats
from grf_pipeline.tables.covariates import Covariates

MOST_LEVELS = 10


def numeric_columns(covariates: Covariates, rows: Any) -> Iterator[tuple[str, Floats]]:
    """Each column's name and values in `rows`. A category gives its commonest levels as 0 or 1."""
    for index, name in enumerate(covariates.names):
        column = covariates.column(index, rows)
        if covariates.kinds[index] != "category":
            yield name, column
            continue
        for code in covariates.commonest(index)[:MOST_LEVELS]:
            yield f"{name} = {covariates.show(index, code)}", (column == code).astype(float)
