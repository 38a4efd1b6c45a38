"""The Parquet files of a run."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from grf_pipeline import results
from grf_pipeline.errors import InputError
from grf_pipeline.estimators.base import Estimator

RESERVED = {
    "row",
    "parameter",
    "estimate",
    "std_error",
    "ci_low",
    "ci_high",
    "status",
    "label",
    "score",
}
WEIGHTS = pa.schema([("row", pa.int64()), ("training_row", pa.int64()), ("weight", pa.float64())])


def identifiers(column: pd.Series) -> pd.Series:
    """Ids read as text become integers only if that loses nothing, such as leading zeros."""
    if column.name in RESERVED:
        raise InputError(f"The id column may not be called {column.name!r}, which outputs use.")
    if pd.api.types.is_string_dtype(column) and column.str.fullmatch(r"0|-?[1-9]\d{0,17}").all():
        return column.astype("int64")
    return column


def write_rows(table: pd.DataFrame, ids: pd.Series | None, path: Path) -> None:
    """Write a table with each `row`'s id beside it."""
    if ids is not None:
        table.insert(1, ids.name, ids.array.take(table["row"].to_numpy()))
    table.to_parquet(path, index=False)


def write_estimates(
    estimator: Estimator, queries: pd.DataFrame | None, ids: pd.Series | None, folder: Path
) -> pd.DataFrame:
    """Write the estimates, and any diagnostics and predicted labels. Return the estimates."""
    solution = estimator.solution(queries)
    estimates = results.estimates_table(solution, estimator.parameters_)
    write_rows(estimates, ids, folder / "estimates.parquet")
    diagnostics = results.diagnostics_table(solution)
    if queries is not None and not estimator.weighting_.constant:
        diagnostics["outside_range"] = estimator.outside_range(queries)
    if diagnostics.shape[1] > 1:
        write_rows(diagnostics, ids, folder / "diagnostics.parquet")
    if estimator.sample_.roles["outcome"].labels:
        labels = results.likeliest(solution.estimate, estimator.parameters_)
        table = pd.DataFrame(
            {"row": np.arange(len(labels)), "label": pd.array(labels, dtype="str")}
        )
        write_rows(table, ids, folder / "labels.parquet")
    return estimates


def write_weights(estimator: Estimator, queries: pd.DataFrame | None, path: Path) -> None:
    """α, one block at a time."""
    first = 0
    encodings = dict.fromkeys(["row", "training_row"], "DELTA_BINARY_PACKED")
    with pq.ParquetWriter(path, WEIGHTS, use_dictionary=False, column_encoding=encodings) as writer:
        for block in estimator.weight_blocks(queries):
            rows = np.repeat(first + np.arange(block.shape[0]), np.diff(block.indptr))
            writer.write_table(pa.table([rows, block.indices, block.data], schema=WEIGHTS))
            first += block.shape[0]
