"""A fitted model: all that `save` writes, and all that estimates come from."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from grf_kernels.arrays import Counts
from grf_pipeline.learners.predictors import LocalPredictor
from grf_pipeline.model.estimates import settle_status
from grf_pipeline.moments.base import Moment
from grf_pipeline.runtime.context import Context
from grf_pipeline.solvers.base import Solution
from grf_pipeline.strategies.base import strategy_of
from grf_pipeline.strategies.design.guards import Guards
from grf_pipeline.tables.frequencies import CountedRows
from grf_pipeline.tables.partitions import PartitionedTable
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries, Weighting


@dataclass(frozen=True, eq=False)
class Model:
    estimator: str  # the name of the class that `load` gives
    options: dict[str, Any]  # that class's parameters, as they were at the fit
    predictor: LocalPredictor
    seed: int
    guards: Guards | None = None  # of a forest of effects
    index: pd.Index | None = None  # of the training rows, if they came with one
    # If `sample` is only the core of a partitioned table. The table itself is never stored.
    table_rows: int | None = None
    table: PartitionedTable | None = None
    lazy: bool = False  # whether it came as a Dask DataFrame, and so results by row are such too
    counted: CountedRows | None = None  # if the training rows are the observations of these

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"table": None, "index": None} if self.table else {})

    @property
    def rows(self) -> int:
        """How many training rows there were."""
        return self.table_rows or len(self.sample)

    @property
    def moment(self) -> Moment:
        return self.predictor.moment

    @property
    def weighting(self) -> Weighting:
        return self.predictor.weighting

    @property
    def sample(self) -> Sample:
        return self.weighting.sample

    @property
    def parameters(self) -> list[str]:
        return self.predictor.equations.parameters

    @property
    def baseline(self) -> str | None:
        """The arm against which the others are compared, if arms have names."""
        return self.moment.baseline_of(self.sample)

    @property
    def effect_columns(self) -> Counts:
        """Which of the parameters are effects on each outcome: (outcomes, effects)."""
        return self.moment.effect_columns(self.sample, len(self.parameters))

    def solve(self, queries: Queries, context: Context, errors: bool) -> Solution:
        """The predictor's estimates, under what the strategy knows of them."""
        solution = self.predictor.predict(queries, context, errors, "Estimating")
        solution.widen(factor=self.sample.absorbed or 1.0)
        if self.guards:
            self.guards.apply(solution, queries, self.effect_columns, context)
        if self.weighting.constant and (strategy := strategy_of(self.moment)):
            strategy.judge_whole_sample(solution, self.sample, self.effect_columns)
        return settle_status(solution)
