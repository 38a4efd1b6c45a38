"""The Parquet files of a run, written a block of rows at a time."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from grf_kernels.arrays import Counts
from grf_pipeline.errors import InputError
from grf_pipeline.estimators.base import Estimator
from grf_pipeline.feedback import collecting, warn
from grf_pipeline.inference.diagnostics import outside_range
from grf_pipeline.outputs import estimates
from grf_pipeline.solvers.base import Solution, Status
from grf_pipeline.tables.oddities import Oddities
from grf_pipeline.tables.words import INTEGER, TEXT
from grf_pipeline.weightings.base import Queries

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
            yield (
                span,
                Identities(self.rows[span], None if self.ids is None else self.ids.iloc[span]),
            )

    def label(self, table: pd.DataFrame) -> pd.DataFrame:
        """Replace positions among these rows, in the column `row`, by who they are."""
        positions = table["row"].to_numpy()
        table = table.assign(row=self.rows[positions])
        if self.ids is not None:
            table.insert(1, self.ids.name, self.ids.array.take(positions))
        return table


def check_id_name(name: str | None) -> None:
    if name in RESERVED:
        raise InputError(f"The id column may not be called {name!r}, which outputs use.")


def are_integers(ids: pd.Series) -> bool:
    """Ids read as text become integers only if that loses nothing, such as leading zeros."""
    return bool(ids.str.fullmatch(INTEGER).all())


class RowFiles(ExitStack[None]):
    """Parquet files that grow by a block at a time."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._writers = folder, dict[str, pq.ParquetWriter]()

    def append(self, name: str, frame: pd.DataFrame) -> None:
        table = pa.Table.from_pandas(frame, preserve_index=False, nthreads=1)
        if name not in self._writers:
            counters = {
                key: "DELTA_BINARY_PACKED" for key in ("row", "training_row") if key in frame
            }
            writer = pq.ParquetWriter(
                self._folder / f"{name}.parquet",
                table.schema,
                use_dictionary=["parameter", "status", "label", "baseline"],
                column_encoding=counters,
            )
            self._writers[name] = self.enter_context(writer)
        self._writers[name].write_table(table.cast(self._writers[name].schema))


class Overview:
    """What the summary needs of all the estimates, in bounded memory."""

    def __init__(self, estimator: Estimator) -> None:
        self.rows = self.outside = 0
        self.oddities, self.status = Oddities(estimator.sample_.covariates), Counter[str]()
        self.sample = pd.DataFrame()  # every so many rows of estimates.parquet
        self._stride, self._parameters = 1, estimator.parameters_
        self._row_status = np.zeros(len(Status), np.int64)
        self._sums = np.zeros((2, len(self._parameters)))

    def add(self, solution: Solution, table: pd.DataFrame) -> None:
        self._row_status += estimates.count_status(solution)
        identified = solution.estimate[solution.status != Status.NO_OVERLAP]
        self._sums += np.nansum(identified, axis=0), np.isfinite(identified).sum(axis=0)
        self.status.update(table["status"].value_counts().to_dict())
        table = table.assign(row=table["row"] + self.rows)
        self.rows += len(solution.status)
        while self.rows * len(self._parameters) > MOST_SAMPLED * self._stride:
            self._stride *= 2
        pooled = pd.concat([self.sample, table[table["row"] % self._stride == 0]])
        self.sample = pooled[pooled["row"] % self._stride == 0]

    @property
    def means(self) -> dict[str, float]:
        means = self._sums[0] / np.where(self._sums[1] > 0, self._sums[1], np.nan)
        return dict(zip(self._parameters, means, strict=True))

    def warn(self) -> None:
        estimates.warn_of_status(self._row_status)
        for message in (*self.oddities.warnings(), outside_range(self.outside, self.rows).concern):
            if message:
                warn(message)


class EstimateWriter:
    """Writes estimates, with any diagnostics, predicted labels and α."""

    def __init__(self, estimator: Estimator, files: RowFiles, training_rows: Counts | None) -> None:
        """α is written only if there are `training_rows` to number its columns."""
        self.estimator, self.files, self.training_rows = estimator, files, training_rows
        self.overview = Overview(estimator)

    def write(self, queries: Queries | None, who: Identities) -> None:
        """Score one batch of queries, or the training rows out of bag."""
        estimator = self.estimator
        with collecting([]):  # the overview warns once for all batches
            solution = estimator.solution(queries)
        if queries is not None and queries.points is not None:
            self.overview.oddities.add(queries.points)
            if not estimator.weighting_.constant:
                solution.diagnostics["outside_range"] = outside = estimator.outside_range(queries)
                self.overview.outside += int(outside.sum())
        for span, block in who.blocks(len(estimator.parameters_)):
            self._write_block(solution.take(span), block)
        if self.training_rows is not None:
            first = 0
            for alpha in estimator.weight_blocks(queries):
                rows = np.repeat(who.rows[first : first + alpha.shape[0]], np.diff(alpha.indptr))
                columns = {"row": rows, "training_row": self.training_rows[alpha.indices]}
                self.files.append(
                    "weights", pd.DataFrame(columns | {"weight": alpha.data}, copy=False)
                )
                first += alpha.shape[0]

    def _write_block(self, solution: Solution, who: Identities) -> None:
        table = estimates.estimates_table(
            solution, self.estimator.parameters_, self.estimator.baseline_
        )
        self.overview.add(solution, table)
        self.files.append("estimates", who.label(table))
        if solution.diagnostics:
            self.files.append("diagnostics", who.label(estimates.diagnostics_table(solution)))
        if self.estimator.sample_.roles["outcome"].labels:
            labels = estimates.likeliest(solution.estimate, self.estimator.parameters_)
            table = pd.DataFrame({"row": np.arange(len(labels)), "label": pd.array(labels, TEXT)})
            self.files.append("labels", who.label(table))
