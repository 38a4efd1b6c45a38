"""Score rows a batch at a time, and write all that goes with their estimates."""

from pathlib import Path

import numpy as np
import pandas as pd

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.inference.diagnostics import outside_range
from grf_pipeline.model import estimates
from grf_pipeline.publish.exports import Identities, Overview, RowFiles, RowTables
from grf_pipeline.runtime.context import Context
from grf_pipeline.scoring import drift
from grf_pipeline.scoring.scorer import BASELINE, Scorer, distinct_from
from grf_pipeline.solvers.base import Solution, Status
from grf_pipeline.tables.oddities import Oddities
from grf_pipeline.weightings.base import Queries


class EstimateWriter(RowFiles):
    """Writes estimates, with any diagnostics, predicted labels, contributions and α."""

    def __init__(
        self, scorer: Scorer, folder: Path, training_rows: Counts | None, explain: bool
    ) -> None:
        """α is written only if there are `training_rows` to number its columns."""
        super().__init__(folder)
        self.scorer, self.training_rows, self._explain = scorer, training_rows, explain
        self._tables = RowTables.for_model(scorer.facts)
        self.overview = Overview(self._tables.parameters)
        self.oddities, self.outside = Oddities(scorer.covariates), 0
        self._row_status = np.zeros(len(Status), np.int64)
        self._watch: drift.Watch | None = None

    def write_out_of_bag(self, identities: Identities) -> None:
        answers = self.scorer.answers
        self._write(
            answers.out_of_bag(errors=True), identities, answers.queries(None), answers.context
        )

    def add_counts(self, overview: Overview, row_status: Counts) -> None:
        """Those of rows that tasks have written."""
        self.overview, self._row_status = overview, row_status

    def write_new_rows(self, X: pd.DataFrame, identities: Identities) -> None:
        """Score one batch. After the first, a running count takes the place of the progress."""
        scorer = self.scorer
        context, points = scorer.context, scorer.points(X)
        if first := identities.rows[0]:
            context.report("Rows scored", first)
            context = context.silent()
        solution = scorer.solve(points, context, errors=True)
        self.oddities.add(points)
        if not scorer.is_constant:
            outside = scorer.covariates.outside(points)
            solution.diagnostics["outside_range"] = outside
            self.outside += int(outside.sum())
            watch = self._watch or drift.Watch(scorer.profile["covariates"], scorer.covariates)
            self._watch = watch.add(points)
        self._write(solution, identities, Queries(points), context)
        if self._explain:
            self._write_contributions(points, identities, context)

    def _write_contributions(
        self, points: Floats, identities: Identities, context: Context
    ) -> None:
        parameters = self._tables.parameters
        for span, block in identities.blocks(len(parameters) * points.shape[1]):
            lines = block.label(estimates.by_parameter(len(block.rows), parameters))
            names = distinct_from(self.scorer.covariates.names, [*lines, BASELINE])
            values = self.scorer.contributions(points[span], context)
            self.append(
                "contributions", lines.join(pd.DataFrame(values, columns=[*names, BASELINE]))
            )

    def _write(
        self, solution: Solution, identities: Identities, queries: Queries, context: Context
    ) -> None:
        self._row_status += estimates.count_status(solution)
        for span, block in identities.blocks(len(self._tables.parameters)):
            self._write_block(solution.take(span), block)
        if self.training_rows is not None:
            remaining = identities.rows
            for alpha in self.scorer.answers.weights(queries, context):
                rows, remaining = np.split(remaining, [alpha.shape[0]])
                rows = np.repeat(rows, np.diff(alpha.indptr))
                columns = {"row": rows, "training_row": self.training_rows[alpha.indices]}
                self.append("weights", pd.DataFrame(columns | {"weight": alpha.data}, copy=False))

    def _write_block(self, solution: Solution, identities: Identities) -> None:
        tables = self._tables.of(solution, identities)
        self.overview.add(tables["estimates"])
        for name, table in tables.items():
            self.append(name, table)

    def drift(self) -> pd.DataFrame | None:
        """How any new rows, and their estimates, differ from the training rows."""
        if not self._watch:
            return None
        parameters, seen = self._tables.parameters, self.overview.sample["estimate"].to_numpy()
        before, now = (
            self.scorer.profile["estimates"],
            drift.moments_of(seen.reshape(-1, len(parameters))),
        )
        return drift.drift_table(
            [*self._watch.changes(), *map(drift.estimate_change, parameters, before, now)]
        )

    def warn(self) -> None:
        """Warn of whatever was amiss in all the rows written."""
        estimates.warn_of_status(self._row_status, warn := self.scorer.context.warn)
        outside = outside_range(self.outside, self.overview.rows).concern
        for caution in filter(None, (*self.oddities.warnings(), outside)):
            warn(caution)
        self.scorer.warn_of_errors()
