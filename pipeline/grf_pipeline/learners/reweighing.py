"""Weigh a blend's candidates again, with full leaves, on the rows of a partitioned table."""

import functools
from typing import Any, Protocol

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.learners.blend_weights import choose_weights
from grf_pipeline.learners.linear_moment import LinearMoment, along
from grf_pipeline.learners.trend.fits import FOLDS, Trends
from grf_pipeline.runtime.backend import Carried
from grf_pipeline.runtime.checkpoints import State
from grf_pipeline.runtime.context import Context
from grf_pipeline.solvers.base import Equations
from grf_pipeline.tables.partitions import Partition, PartitionedTable
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.filling import fill_leaves
from grf_pipeline.weightings.forest.weighting import ForestWeighting

JUDGING_TREES = 128  # full leaves have little noise of their own
MOST_JUDGED = 1_000_000  # rows × parameters
SHOWN_ROWS = 10_000  # on which the candidates' shares are measured


class Candidates(Protocol):
    """What is needed of a blend."""

    weighting: ForestWeighting

    @property
    def trends(self) -> Trends: ...
    def moment_at(self, sample: Sample) -> LinearMoment: ...
    def fallback_in(self, table: PartitionedTable, outcomes: Floats) -> State | None: ...
    def local_equations(
        self, sample: Sample, outcomes: Floats, fallback: State | None
    ) -> Equations: ...


def _outcomes(blend: Candidates, sample: Sample, context: Context) -> Floats:
    """y, and then gw for each fit of the trend."""
    linear, curves = blend.moment_at(sample), blend.trends.means(Queries.training(sample), context)
    return np.hstack([linear.y, *along(linear.w, curves)])


def _equations(blend: Candidates, fallback: State | None, sample: Sample) -> Equations:
    return blend.local_equations(sample, _outcomes(blend, sample, Context()), fallback)


def _judged_rows(partition: Partition, job: Carried, step: int) -> dict[str, Any]:
    """F[y], −F[gw] and g at every so many rows; their moment; and their units."""
    (blend, forest, equations), links = job.value, partition.sample.links
    assert links
    rows = np.arange(0, len(links.keys), step)
    sample, context = partition.sample.take(rows), Context()
    queries = Queries.training(sample)
    local = forest.solve(equations, queries, context).estimate.reshape(len(rows), FOLDS + 2, -1)
    offsets = local[np.arange(len(rows)), 1 + blend.trends.folds_at(queries)]
    held_out = np.stack([local[:, 0], -offsets, blend.trends.held_out(queries, context)], axis=1)
    by_row = blend.moment_at(sample).by_row() | {"held out": held_out, "keys": links.keys[rows]}
    usable = np.isfinite(held_out).all(axis=(1, 2))
    return {name: values[usable] for name, values in by_row.items()}


def _choose(parts: list[dict[str, Any]], clustered: bool, fewest: int) -> State:
    rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    linear, held_out = LinearMoment.from_rows(rows, clustered), rows["held out"].swapaxes(0, 1)
    if len(linear.y) < fewest or not linear.solvable:
        return {}
    chosen = choose_weights(held_out, linear)
    weighted = chosen[:, None, None] * held_out
    level = linear.level(fitted := weighted.sum(axis=0))
    return {
        "weights": chosen,
        "level": np.array([level, linear.level_variance(fitted + level)]),
        "trend_level": linear.level(held_out[2]),
        "parts": weighted[:, :: -(-len(linear.y) // SHOWN_ROWS)].copy(),
    }


def weigh_in_table(
    blend: Candidates, table: PartitionedTable, stage: str, context: Context
) -> State:
    """The new "weights" and levels; or nothing, if too few rows have an out-of-bag estimate."""
    forest, core = blend.weighting.first(JUDGING_TREES), blend.weighting.sample
    outcomes, kept = _outcomes(blend, core, context), context.checkpoints
    equations = blend.local_equations(
        core, outcomes, fallback := blend.fallback_in(table, outcomes)
    )

    def judge() -> State:
        equations_at = functools.partial(_equations, blend, fallback)
        means = fill_leaves(forest, equations, equations_at, table, context, f"{stage} trial")
        job = Carried((blend, forest.filled(means), equations))
        step = -(-len(table) * blend.moment_at(core).parameters // MOST_JUDGED)
        judged = table.store(context, _judged_rows, job, step, label=f"Judging the {stage} blend")
        fewest = min(len(core) // 4, len(table) // step // 8)
        (found,) = table.here(context).map(_choose, [judged], core.cluster is not None, fewest)
        return found

    key = kept.key(forest.key, len(forest.blocks), table.digest, outcomes, core.identity())
    return kept.remember(key, judge)
