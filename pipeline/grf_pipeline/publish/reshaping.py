"""Finished files of rows, as a warehouse wants them: with more columns, wide, or in partitions."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

from grf_pipeline.publish.exports import parquet_writer, to_arrow
from grf_pipeline.runtime.errors import InputError

MOST_PARTITIONS = 1000
BY_PARAMETER = "estimate", "std_error", "ci_low", "ci_high", "status"
Change = Callable[[pa.Table], pa.Table]


def row_groups(path: Path, columns: list[str] | None = None) -> Iterator[pa.Table]:
    """Each holds all the lines of its rows."""
    with pq.ParquetFile(path) as file:
        for group in range(file.num_row_groups):
            yield file.read_row_group(group, columns).replace_schema_metadata()


def with_columns(kept: pd.DataFrame) -> Change:
    """Adds each line's `row` of these columns. One whose name is taken ends in " (input)"."""
    columns = to_arrow(kept).combine_chunks()

    def add(table: pa.Table) -> pa.Table:
        for name, column in zip(
            columns.column_names, columns.take(table["row"]).columns, strict=True
        ):
            table = table.append_column(name + " (input)" * (name in table.column_names), column)
        return table

    return add


def widened(parameters: list[str]) -> Change:
    """Gives a line for each row, and columns such as email_estimate."""

    def widen(table: pa.Table) -> pa.Table:
        starts = range(len(parameters))
        parts = [table.take(np.arange(start, len(table), len(parameters))) for start in starts]
        wide = parts[0].drop_columns(["parameter", *BY_PARAMETER])
        for (name, part), key in itertools.product(
            zip(parameters, parts, strict=True), BY_PARAMETER
        ):
            wide = wide.append_column(f"{name}_{key}", part[key])
        return wide

    return widen


def rewrite(path: Path, change: Change) -> None:
    tables, draft = map(change, row_groups(path)), path.with_suffix(".new")
    with parquet_writer(draft, (first := next(tables)).schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)
    draft.replace(path)


def require_few_values(column: pd.Series) -> None:
    if (count := column.nunique(dropna=False)) > MOST_PARTITIONS:
        raise InputError(
            f"output.partition_by: {column.name!r} has {count:,} values, and the limit is "
            f"{MOST_PARTITIONS:,}. Choose a coarser column."
        )


def partition(path: Path, name: str) -> None:
    """NAME.parquet becomes a folder NAME, with a folder column=value for each value, escaped."""
    schema = pq.read_schema(path).remove_metadata()
    pyarrow.dataset.write_dataset(
        (batch for table in row_groups(path) for batch in table.to_batches()),
        path.with_suffix(""),
        schema=schema,
        format="parquet",
        partitioning=[name],
        partitioning_flavor="hive",
        use_threads=False,
        preserve_order=True,
    )
    path.unlink()
