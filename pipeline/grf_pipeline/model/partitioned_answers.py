"""The answers of a model of a partitioned table. Those about its rows come from passes over it."""

import functools
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from grf_kernels.arrays import Floats
from grf_pipeline.inference.average_parameters import linear_slopes, linear_steps, require_scores
from grf_pipeline.inference.results import Estimates
from grf_pipeline.learners.nuisances import fitted_at
from grf_pipeline.learners.predictors import ForestPredictor
from grf_pipeline.model.answers import Answers
from grf_pipeline.model.estimates import count_status, warn_of_status
from grf_pipeline.model.fitted import Model
from grf_pipeline.model.forest_answers import ForestAnswers
from grf_pipeline.model.partitioning import heaviest_in
from grf_pipeline.moments.linear import Linear
from grf_pipeline.runtime.backend import Carried, lazy_property
from grf_pipeline.runtime.cautions import Caution
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.runtime.parking import opened
from grf_pipeline.solvers.base import Solution
from grf_pipeline.strategies.scores.population import Population
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.partitions import Arrays, Partition, PartitionedTable
from grf_pipeline.tables.pieces import join
from grf_pipeline.tables.pooling import Rows, count_units, pool
from grf_pipeline.tables.sample_weights import Heaviest
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.filling import weights_in_table


def solution_of(partition: Partition) -> Solution:
    """Of a partition of `PartitionedAnswers.solved`."""
    return Solution(**partition.arrays["solution"])


def _solve(partition: Partition, model: Carried) -> Arrays:
    queries = Queries.training(partition.sample)
    return {"solution": vars(model.value[0].solve(queries, Context(), errors=True))}


def _at_queries(partition: Partition, function: Carried) -> Any:
    return function.value(Queries.training(partition.sample), Context())


def _queries(partition: Partition) -> Arrays:
    names = "covariates", "controls", "keys", "anchors", "in_core"
    return {name: partition.arrays[name] for name in names if name in partition.arrays}


def _nuisance(partition: Partition, role: str) -> Floats:
    return partition.sample.nuisances[role]


def _place(task: list[Any]) -> Arrays:
    return {"index": join(task[0]).index, "start": task[1]}


def _labelled(partition: Partition, make: Callable[[Partition], pd.DataFrame]) -> pd.DataFrame:
    table, index = make(partition), partition.arrays["index"]
    if "row" in table:
        table["row"] += partition.arrays["start"]
    return table.set_axis(index.repeat(len(table) // len(index)))


def _from_solution(make: Callable[[Solution], pd.DataFrame], partition: Partition) -> pd.DataFrame:
    return make(solution_of(partition))


def _status(partition: Partition) -> Any:
    return count_status(solution_of(partition))


def _no_rows(frame: list[pd.DataFrame]) -> pd.DataFrame:
    return frame[0].iloc[:0]


class PartitionedAnswers(Answers):
    """`sample` is the table's core. A model that was loaded no longer has the table."""

    @property
    def table(self) -> PartitionedTable:
        if self.model.table is None:
            raise InputError(
                f"This needs the {self.model.table_rows:,} training rows, which a model of a "
                "partitioned table does not store. Fit it again, or read the run's Parquet files."
            )
        return self.model.table

    @lazy_property
    def _core_model(self) -> Model:
        return replace(self.model, table=None, table_rows=None, index=None, counted=None)

    def _cargo(self) -> tuple[Any, ...]:
        return (self._core_model,)

    @lazy_property
    def carried(self) -> Carried:
        """The model, and whatever else tasks need with it. It travels to a cluster only once."""
        return Carried(self._cargo())

    @lazy_property
    def solved(self) -> PartitionedTable:
        """The table with each row's out-of-bag solution."""
        return self.table.derive(self.context, _solve, self.carried, label="Estimating")

    def out_of_bag(self, errors: bool = False) -> Solution:
        return Solution.concatenate(list(self.solved.map(self.context, solution_of)))

    def at_queries(self, function: Callable[[Queries, Context], Any], X: Any) -> Any:
        if X is not None:
            return super().at_queries(function, X)
        return np.concatenate(list(self.table.map(self.context, _at_queries, Carried(function))))

    def _heaviest(self) -> Heaviest | None:
        table = self.model.table
        weighted = table and table.coding.core.sample_weight is not None
        return heaviest_in(self.table, self.context) if weighted else None

    def nuisance(self, role: str) -> Floats:
        return np.concatenate(list(self.table.map(self.context, _nuisance, role)))

    def as_frame(self, table: PartitionedTable, make: Callable[[Partition], pd.DataFrame]) -> Any:
        """A Dask DataFrame of each partition's result, under the index of its rows."""
        import dask.dataframe

        context, tasks = table.here(self.context), table.source.cut_with_starts(table.edges)
        frames = table.with_layer(context.store(_place, tasks)).store(context, _labelled, make)
        (empty,) = context.map(_no_rows, [frames[:1]])
        parts = [dask.delayed(own, name=uuid.uuid4().hex, traverse=False) for own in frames]
        parts = list(map(dask.delayed(opened), parts))
        return dask.dataframe.from_delayed(parts, meta=empty, verify_meta=False)

    def labelled(self, make: Callable[[Solution], pd.DataFrame], X: Any) -> Any:
        if X is not None or not self.model.lazy:
            return super().labelled(make, X)
        self.warn_of_errors()
        warn_of_status(
            np.sum(list(self.solved.map(self.context, _status)), axis=0), self.context.warn
        )
        return self.as_frame(self.solved, functools.partial(_from_solution, make))

    def weights(self, queries: Queries, context: Context) -> Iterator[scipy.sparse.csr_array]:
        """α among all the table's rows. Leaves that were not filled hold only the core's."""
        predictor, table = self.model.predictor, self.table
        if not isinstance(predictor, ForestPredictor):
            raise InputError("Under uniform weights, each row of a partitioned table has 1/n.")
        if predictor.leaf_means:
            yield from weights_in_table(predictor.weighting, queries, table, context)
            return
        for alpha in super().weights(queries, context):
            entries = alpha.data, table.core_rows[alpha.indices], alpha.indptr
            yield scipy.sparse.csr_array(entries, shape=(alpha.shape[0], len(table)))

    def weight_blocks(self, X: Any) -> Iterator[scipy.sparse.csr_array]:
        if X is not None:
            yield from self.weights(self.queries(X), self.context)
            return
        for arrays in self.table.map(self.context, _queries):
            queries = Queries.training(self.table.coding.sample(arrays))
            yield from self.weights(queries, self.context)


def _linear_scores(partition: Partition, slopes: Carried, units: Floats) -> Rows:
    sample, estimates = partition.sample.as_observed(), solution_of(partition).estimate
    fitted = fitted_at(sample, slopes.value, partition.context)
    scores = require_scores(estimates + linear_steps(sample, estimates, lambda _: fitted, units))
    return Rows(sample.weights, {str(number): own for number, own in enumerate(scores.T)})


class PartitionedForestAnswers(PartitionedAnswers, ForestAnswers):
    def _scores(self) -> tuple[Floats, Population]:
        if not isinstance(self.model.moment, Linear):
            message = (
                f"The average uses the random sample of {len(self.sample):,} of the "
                f"{self.model.rows:,} rows that the estimates use. For more, raise "
                "max_growing_rows."
            )
            self.context.warn(Caution("analysis_on_core", message))
            return super()._scores()
        table, core, units = self.solved, self.sample.as_observed(), self._regressor_units
        slopes = Columns([], linear_slopes(core, units).reshape(len(core), -1))
        common = Carried(self._slope_nuisances.grow(slopes, "slope")), units
        most = count_units(core, len(self.model.parameters))
        pooled = pool(table, self.context, _linear_scores, *common, units=most, spread=False)
        population = Population.of_pooled(pooled, core.absorbed or 1.0)
        return np.column_stack(list(pooled.columns.values())), population

    def calibration_test(self) -> Estimates:
        """On the core's rows."""
        return ForestAnswers(self._core_model, self.context).calibration_test()
