"""A design that rewrites the table, row for row, into one that a forest of effects can take."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.learners.nuisances import Nuisances, NuisancesOn
from grf_pipeline.moments.base import Moment
from grf_pipeline.runtime.context import Context
from grf_pipeline.strategies.base import Strategy
from grf_pipeline.strategies.design.guards import Guards
from grf_pipeline.strategies.design.overlap import Overlap
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.outliers import tame, tame_table
from grf_pipeline.tables.partitions import Arrays, Partition, PartitionedTable
from grf_pipeline.tables.sample import Sample
from grf_pipeline.tables.whole_table import AnyTable, WholeTable
from grf_pipeline.weightings.forest.growth import Grower


class Rewriting(NamedTuple):
    table: AnyTable  # with new arrays for the roles and the "sample_weight"
    roles: dict[str, tuple[list[str], float]]  # each one's names, and its constant nuisance
    propensity: Floats | None  # of each arm, if there are arms
    design: dict[str, Any]  # plain values and arrays, for the stored model
    level_error: float  # of the average, if the forest knows nothing of it
    kept: Any  # with a partitioned table, as its `design`

    @property
    def arms(self) -> int:
        return 1 if self.propensity is None else len(self.propensity)


def _as_observed(partition: Partition) -> Arrays:
    return dict(partition.sample.observed)


def _finish(partition: Partition, nuisances: dict[str, float], arms: int, unit: float) -> Arrays:
    """`unit` is the core's mean weight."""
    arrays, rows = partition.arrays, len(partition.sample)
    finished = {"sample_weight": arrays["sample_weight"] / unit}
    for role, nuisance in nuisances.items():
        finished[f"{role}_hat"] = np.full((rows, 1), nuisance)
        finished[f"observed {role}"] = arrays[role]  # in place of any from before the rewriting
    return finished | {"off_support": np.zeros((rows, arms), bool)}


def _rewritten_core(found: Rewriting, context: Context) -> Sample:
    weights, *columns = found.table.in_core(context, "sample_weight", *found.roles)
    roles, nuisances = {}, {}
    for (role, (names, nuisance)), values in zip(found.roles.items(), columns, strict=True):
        roles[role], nuisances[role] = Columns(names, values), np.full(values.shape, nuisance)
    return replace(found.table.core, roles=roles, sample_weight=weights, nuisances=nuisances)


def _rewritten_table(found: Rewriting, core: Sample, context: Context) -> PartitionedTable:
    assert isinstance(found.table, PartitionedTable)
    nuisances = {role: nuisance for role, (_, nuisance) in found.roles.items()}
    unit = np.mean(np.asarray(core.sample_weight))
    table = found.table.derive(context, _finish, nuisances, found.arms, unit)
    return replace(table.recoded(core), design=found.kept)


class Rewritten(Strategy):
    """The forest sees only the rewritten rows. Averages come from the `design`."""

    has_levels = False

    @classmethod
    @abstractmethod
    def rewrite(
        cls, table: AnyTable, moment: Any, nuisances_on: NuisancesOn, context: Context
    ) -> Rewriting:
        """Nuisances are fitted on the core, and all else takes every row."""

    @classmethod
    def centre(
        cls, sample: Sample, moment: Moment, nuisances_on: Callable[[Sample], Nuisances]
    ) -> tuple[Grower, Guards, PartitionedTable | None]:
        nuisances = nuisances_on(sample)
        context, table = nuisances.context, nuisances.table
        given = table.derive(context, _as_observed) if table else WholeTable(sample.as_observed())
        found = cls.rewrite(given, moment, nuisances_on, context)
        sample = _rewritten_core(found, context)
        table = table and _rewritten_table(found, sample, context)
        if nuisances.settings.adaptive:
            sample = tame(sample, context.quiet().warn)
            table = table and tame_table(table, sample, context.quiet())
        chances = None if found.propensity is None else np.tile(found.propensity, (len(sample), 1))
        overlap = Overlap(np.zeros((len(sample), found.arms), bool), chances, known=True)
        guards = Guards.of_design(sample, overlap, found.design, found.level_error)
        return Grower(sample, nuisances.seed), guards, table

    @property
    def design(self) -> dict[str, Any]:
        assert self.guards
        return self.guards.learnt["design"]
