"""The Parquet files of a run, written a block of rows at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from grf_kernels.arrays import Counts
from grf_pipeline.model import estimates
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.scoring.scorer import Facts
from grf_pipeline.solvers.base import Solution
from grf_pipeline.tables.cell_text import TEXT

RESERVED = {"row", "parameter", "estimate", "std_error", "ci_low", "ci_high", "status"}
RESERVED |= {"label", "score", "outside_range", "baseline"}
ESTIMATES_PER_BLOCK = 500_000
MOST_SAMPLED = 400_000  # estimates kept for the report


@dataclass(frozen=True)
class Identities:
    """Some rows' numbers in their file, and their ids."""

    rows: Counts
    ids: pd.Series | None = None

    def blocks(self, width: int) -> Iterator[tuple[slice, "Identities"]]:
        step = max(1, ESTIMATES_PER_BLOCK // width)
        for span in (slice(start, start + step) for start in range(0, len(self.rows), step)):
            ids = None if self.ids is None else self.ids.iloc[span]
            yield span, Identities(self.rows[span], ids)

    def label(self, table: pd.DataFrame) -> pd.DataFrame:
        """Replace positions among these rows, in the column `row`, by their numbers and ids."""
        positions = table["row"].to_numpy()
        table = table.assign(row=self.rows[positions])
        if self.ids is not None:
            table.insert(1, self.ids.name, self.ids.array.take(positions))
        return table


def check_id_name(name: str | None) -> None:
    if name in RESERVED:
        raise InputError(f"The id column may not be called {name!r}, which outputs use.")


def to_arrow(frame: pd.DataFrame) -> pa.Table:
    return pa.Table.from_pandas(frame, preserve_index=False, nthreads=1)


def parquet_writer(where: Any, schema: pa.Schema, **options: Any) -> pq.ParquetWriter:
    counters = [name for name in ("row", "training_row") if name in schema.names]
    return pq.ParquetWriter(
        where,
        schema,
        use_dictionary=["parameter", "status", "label", "baseline"],
        column_encoding=dict.fromkeys(counters, "DELTA_BINARY_PACKED"),
        **options,
    )


def scores_table(scores: pd.DataFrame, identities: Identities) -> pd.DataFrame:
    table = estimates.by_parameter(len(scores), list(scores))
    return identities.label(table.assign(score=np.ravel(scores)))


@dataclass(frozen=True)
class RowTables:
    """Makes the rows of each file that goes with a model's estimates."""

    parameters: list[str]
    baseline: str | None
    has_labels: bool

    @classmethod
    def for_model(cls, facts: Facts) -> "RowTables":
        return cls(facts.parameters, facts.baseline, facts.has_classes)

    def tabulate(self, solution: Solution) -> pd.DataFrame:
        return estimates.estimates_table(solution, self.parameters, self.baseline)

    def of(self, solution: Solution, identities: Identities) -> dict[str, pd.DataFrame]:
        tables = {"estimates": self.tabulate(solution)}
        if solution.diagnostics:
            tables["diagnostics"] = estimates.diagnostics_table(solution)
        if self.has_labels:
            labels = pd.array(estimates.likeliest(solution.estimate, self.parameters), TEXT)
            tables["labels"] = pd.DataFrame({"row": np.arange(len(labels)), "label": labels})
        return {name: identities.label(table) for name, table in tables.items()}


class RowFiles(ExitStack[None]):
    """Parquet files that grow by a block at a time."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._writers = folder, dict[str, pq.ParquetWriter]()

    def append(self, name: str, frame: pd.DataFrame) -> None:
        table = to_arrow(frame)
        if name not in self._writers:
            writer = parquet_writer(self._folder / f"{name}.parquet", table.schema)
            self._writers[name] = self.enter_context(writer)
        self._writers[name].write_table(table.cast(self._writers[name].schema))


class Overview:
    """What the summary needs of all the estimates, in bounded memory."""

    def __init__(self, parameters: list[str]) -> None:
        self.rows, self.status = 0, Counter[str]()
        self.sample = pd.DataFrame()  # every so many rows of estimates.parquet
        self._stride, self._parameters = 1, parameters
        self._sums = np.zeros((2, len(parameters)))

    @classmethod
    def read(cls, path: Path, parameters: list[str]) -> "Overview":
        """That of an estimates.parquet, whose row groups are the blocks that were added."""
        overview = cls(parameters)
        with pq.ParquetFile(path) as file:
            for group in range(file.num_row_groups):
                overview.add(file.read_row_group(group).to_pandas())
        return overview

    def expect(self, rows: int, first: int) -> None:
        """Prepare for only a part, from the `first` of all the rows, that `join` will take."""
        self.rows = first
        self._thin(rows)

    def _thin(self, rows: int) -> None:
        while rows * len(self._parameters) > MOST_SAMPLED * self._stride:
            self._stride *= 2

    @classmethod
    def join(cls, parts: Sequence["Overview"]) -> "Overview":
        """Of consecutive parts."""
        whole = cls(parts[0]._parameters)
        whole.rows, whole.sample = parts[-1].rows, pd.concat([part.sample for part in parts])
        for part in parts:
            whole.status.update(part.status)
            whole._sums += part._sums
        return whole

    def add(self, table: pd.DataFrame) -> None:
        """Count the next block of the table of estimates."""
        width = len(self._parameters)
        identified = table.loc[table["status"] != "no_overlap", "estimate"].to_numpy()
        identified = identified.reshape(-1, width)
        self._sums += np.nansum(identified, axis=0), np.isfinite(identified).sum(axis=0)
        self.status.update(table["status"].value_counts().to_dict())
        table = table.assign(row=self.rows + np.arange(len(table)) // width)
        self.rows += len(table) // width
        self._thin(self.rows)
        pooled = pd.concat([self.sample, table[table["row"] % self._stride == 0]])
        self.sample = pooled[pooled["row"] % self._stride == 0]

    @property
    def means(self) -> dict[str, float]:
        means = self._sums[0] / np.where(self._sums[1] > 0, self._sums[1], np.nan)
        return dict(zip(self._parameters, means, strict=True))
