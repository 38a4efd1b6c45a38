"""A study from start to finish, as the stages that its flow drives."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from grf_pipeline.runtime.cautions import Caution, Warn
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.folders.publishing import kept_folder
from grf_pipeline.studies import performance
from grf_pipeline.studies.plan import make_plan
from grf_pipeline.studies.replication import POINT_COLUMNS
from grf_pipeline.studies.runner import Ledger

LEDGER = "ledger.parquet"


class Study:
    """Building one checks everything. It resumes from `output`, and from an unfinished attempt."""

    results: pd.DataFrame
    performance: pd.DataFrame

    def __init__(
        self, settings: Mapping[str, Any], folder: Path, output: Path, points: bool
    ) -> None:
        self.plan, self.points = make_plan(settings, folder, points), points
        self._progress = kept_folder(output)
        self._ledger = Ledger([output / LEDGER, *sorted(self._progress.glob("*.parquet"))])
        batches = self._ledger.lacking(self.plan)
        self.to_compute = sum(len(methods) for batch in batches for _, _, methods in batch)

    def compute(self, context: Context) -> None:
        self._ledger.compute(self.plan, context, self._progress)

    def write(self, folder: Path, warn: Warn) -> None:
        self.results = results = self._ledger.results(self.plan).drop(columns="key")
        fresh = self.plan.experiment.fresh_points
        self.performance = performance.summarise(results, self.plan.grid_keys, fresh)
        for (method, reason), count in results.value_counts(["method", "failure"])[:10].items():
            warn(
                Caution(
                    "failed_replications",
                    f"{count:,} replication(s) of {method} failed and are left out: {reason}",
                )
            )
        self._ledger.save(folder / LEDGER)
        self.performance.to_parquet(folder / "performance.parquet", index=False)
        scores = results.drop(columns=list(POINT_COLUMNS))
        scores.to_parquet(folder / "replications.parquet", index=False)
        if self.points:
            self._points().to_parquet(folder / "points.parquet", index=False)

    def _points(self) -> pd.DataFrame:
        done, count = self.results[self.results["failure"].isna()], self.plan.experiment.test_points
        labels = done[["design", "method", *self.plan.grid_keys, "replication", "parameter"]]
        table = labels.loc[labels.index.repeat(count)].assign(point=list(range(count)) * len(done))
        for name in ("estimate", "truth", "std_error", "low", "high") if len(done) else ():
            column = f"ci_{name}" if name in ("low", "high") else name
            table[column] = performance.stack(done, name).ravel()
        return table
