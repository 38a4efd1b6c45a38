"""Run the replications that a study still lacks, saving each batch as it finishes."""

import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from grf_pipeline.runtime.context import Context
from grf_pipeline.studies.plan import Plan
from grf_pipeline.studies.replication import POINT_COLUMNS, Batch, Cell, Method, run_batch
from grf_pipeline.weightings.forest.settings import USUAL_TREES

_ERRORS = ("error", "squared_error", "absolute_error", "relative_error")
SCORES = ("estimate", "truth", *_ERRORS, "variance", "coverage", "width", "unestimated", "seconds")
SCHEMA = pa.schema(
    [(name, pa.string()) for name in ("key", "parameter", "failure")]
    + [(name, pa.float64()) for name in SCORES]
    + [(name, pa.list_(pa.float64())) for name in POINT_COLUMNS]
)
SECONDS_PER_BATCH = 0.5


def _rough_seconds(cell: Cell, method: Method) -> float:
    """Only sizes the batches: large enough to hide scheduling, small enough to lose little."""
    trees = method.specification.options.get("n_estimators", 0)
    trees = USUAL_TREES if trees is None else trees
    if method.specification.options.get("weighting") in ("kernel", "knn"):
        trees = 1000
    return 0.005 + 1e-7 * cell.n * max(trees, 10)


def _batches(plan: Plan, finished: set[str]) -> Iterator[Batch]:
    """Replication by replication, so that a study cut short has covered every cell."""
    experiment, batch, seconds = plan.experiment, [], 0.0
    for replication in range(plan.replications):
        for index, numbers in plan.pairs:
            cell = experiment.cells[index]
            keys = {experiment.key(cell, replication, experiment.methods[n]): n for n in numbers}
            if lacking := tuple(number for key, number in keys.items() if key not in finished):
                batch.append((index, replication, lacking))
                seconds += sum(_rough_seconds(cell, experiment.methods[n]) for n in lacking)
            if seconds >= SECONDS_PER_BATCH:
                yield tuple(batch)
                batch, seconds = [], 0.0
    if batch:
        yield tuple(batch)


def _run_as_table(batch: Batch, experiment: Any) -> pa.Table:
    # A worker that cannot load a method stops the study: it is no failed fit.
    for method in experiment.methods:
        _ = method.specification
    return pa.Table.from_pylist(run_batch(batch, experiment), SCHEMA)


class Ledger:
    """Results by key. Failures are not carried over, so a rerun tries them again."""

    def __init__(self, files: list[Path]) -> None:
        self.tables, self.finished = [SCHEMA.empty_table()], set[str]()
        for file in files:
            try:
                table = pq.read_table(file, schema=SCHEMA)
            except (OSError, pa.ArrowException):
                continue  # a batch that a crash cut short is computed again
            table = table.filter(table["failure"].is_null())
            is_new = [key not in self.finished for key in table["key"].to_pylist()]
            self.tables.append(table.filter(pa.array(is_new, pa.bool_())))
            self.finished.update(self.tables[-1]["key"].to_pylist())

    def lacking(self, plan: Plan) -> list[Batch]:
        return list(_batches(plan, self.finished))

    def compute(self, plan: Plan, context: Context, folder: Path) -> None:
        """Run what is lacking. Each batch goes to a file in `folder`."""
        folder.mkdir(parents=True, exist_ok=True)
        # These copies hold users' code only in its packed form, which a worker checks as it loads.
        cells = [replace(cell) for cell in plan.experiment.cells]
        methods = [replace(method) for method in plan.experiment.methods]
        experiment = replace(plan.experiment, cells=cells, methods=methods)
        batches = self.lacking(plan)
        for table in context.map(_run_as_table, batches, experiment, label="Replications"):
            path = folder / f"{uuid.uuid4().hex}.parquet"
            pq.write_table(table, path, compression="none", use_dictionary=False)
            self.tables.append(table)

    def save(self, path: Path) -> None:
        pq.write_table(pa.concat_tables(self.tables), path, use_dictionary=False)

    def results(self, plan: Plan) -> pd.DataFrame:
        """In the plan's order: a row per cell, method, replication and parameter."""
        experiment = plan.experiment
        rows = [
            {"design": cell.design, "method": method.name, "n": cell.n, **cell.grid}
            | {"replication": replication, "key": experiment.key(cell, replication, method)}
            for index, numbers in plan.pairs
            for cell in [experiment.cells[index]]
            for method in (experiment.methods[number] for number in numbers)
            for replication in range(plan.replications)
        ]
        columns = ["design", "method", *plan.grid_keys, "replication", "key"]
        types = dict.fromkeys(["design", "method", "key"], "str")
        types |= dict.fromkeys(["n", "replication"], "int64")
        labels = pd.DataFrame(rows, columns=columns).convert_dtypes().astype(types)
        return labels.merge(pa.concat_tables(self.tables).to_pandas(), on="key")
