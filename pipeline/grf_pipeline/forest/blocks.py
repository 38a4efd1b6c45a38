"""One task's work: grow a block of little bags."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from grf_kernels import grow, sampling
from grf_kernels.arrays import Bytes, Counts, Flags, Floats, Indices, Words
from grf_kernels.presort import sort_by_rank
from grf_kernels.records import COLUMN, Levels, Options, Shard, Training
from grf_pipeline.execution import Shared
from grf_pipeline.forest.workspace import workspace
from grf_pipeline.solvers.base import Splitting
from grf_pipeline.spill import Bulky
from grf_pipeline.tables.covariates import Covariates

MOST_CELLS_BY_ROW = 2**31  # vectors of positions have 32 bits


@dataclass(frozen=True, eq=False)
class TreeBlock(Bulky):
    shard: Shard
    sampled: Bytes  # (trees, ⌈n/8⌉): a bit for each row whose unit the tree drew
    places: Indices  # see Levels

    def __len__(self) -> int:
        return len(self.shard.roots)

    def state(self) -> dict[str, Any]:
        return self.shard._asdict() | {"sampled": self.sampled, "places": self.places}

    @classmethod
    def restore(cls, state: dict[str, Any], large: bool) -> "TreeBlock":
        block = cls(Shard(*map(state.get, Shard._fields)), state["sampled"], state["places"])  # type: ignore[arg-type]
        block.__dict__["spilled"] = large
        return block


def level_spans(covariates: Covariates) -> Counts:
    """Each covariate's part of a line of `places`, (p, 2). It is empty unless categorical."""
    sizes = np.zeros(len(covariates.names), np.int64)
    for column in covariates.categorical:
        sizes[column] = len(covariates.levels[column]) + 1
    return np.column_stack([np.cumsum(sizes) - sizes, np.cumsum(sizes)])


def find_levels(spans: Counts, ranks: Indices, places: Indices) -> Levels:
    """`ranks` (p, rows) still holds the codes."""
    columns = np.flatnonzero(np.diff(spans))
    return Levels(columns, spans[columns], ranks[columns], places)


@dataclass(frozen=True, eq=False)
class SortedCovariates(Bulky):
    """The covariates that may be split on, as `Training` needs them."""

    columns: Counts  # their positions among all the covariates
    spans: Counts  # `level_spans` of all the covariates
    ranks: Indices
    by_row: Indices
    tied: Flags
    ordered: Flags
    order: Indices

    @classmethod
    def of(cls, covariates: Covariates, columns: Counts, ordered: Flags) -> "SortedCovariates":
        whole = len(columns) == len(covariates.names)
        ranks = covariates.ranks if whole else covariates.ranks[columns]
        ranks, rows = ranks.astype(np.uint32, copy=False), ranks.shape[1]
        tied = np.array([covariates.has_ties(column) for column in columns])
        order = np.empty((np.count_nonzero(ordered), rows), np.uint32)
        for line, out in zip(np.flatnonzero(ordered), order, strict=True):
            starts = np.zeros(len(covariates.levels[columns[line]]) + 2, np.uint32)
            sort_by_rank(ranks[line], starts, out)
        by_row = (ranks.T if ranks.size <= MOST_CELLS_BY_ROW else ranks[:0]).flatten()
        made = cls(columns, level_spans(covariates), ranks, by_row, tied, ordered, order)
        return made.spill(covariates.spilled)


@dataclass(frozen=True, eq=False)
class Recipe(Shared):
    plan: sampling.Plan
    options: Options
    weights: Floats
    cluster: Indices | None
    equalize: bool


def _draw_roles(recipe: Recipe, streams: Words, thinning: Words) -> Bytes:
    """Each row's role in each tree, (trees, n)."""
    cluster = recipe.cluster
    units = len(recipe.weights) if cluster is None else int(cluster.max()) + 1
    roles = np.zeros((len(thinning), units), np.uint8)
    sampling.draw_units(streams, recipe.plan, np.empty(units, np.uint32), roles)
    if cluster is None:
        return roles
    roles = roles.take(cluster, axis=1)
    if recipe.equalize:
        sizes = np.bincount(cluster)
        starts = np.append(0, np.cumsum(sizes)).astype(np.uint32)
        rows = np.argsort(cluster, kind="stable").astype(np.uint32)
        sampling.thin_clusters(thinning, starts, rows, int(sizes.min()), roles)
    return roles


def _training(own: SortedCovariates, splitting: Splitting, weights: Floats) -> Training:
    ranks, by_row = own.ranks, own.by_row
    if np.diff(own.spans[own.columns]).any():
        ranks, by_row = ranks.copy(), by_row.copy()
    columns = np.arange(len(ranks), dtype=np.uint32)
    sorting = columns[own.ordered], columns[~own.ordered], own.order
    return Training(ranks, by_row, own.tied, *sorting, splitting.values, weights, splitting.visit)


def grow_block(
    words: Words, covariates: SortedCovariates, splitting: Splitting, recipe: Recipe, large: bool
) -> TreeBlock:
    """`words` has a line per bag: its own stream, then two for each of its trees."""
    thinning, streams = (words[:, first::2].reshape(-1, 1).copy() for first in (1, 2))
    roles, trees = _draw_roles(recipe, words[:, :1].copy(), thinning), len(streams)
    sampled, counts = np.packbits(roles, axis=1), np.empty((2, trees), np.int64)
    if recipe.options.weighted:  # rows of weight 0 would only pose as evidence
        roles &= ~np.where(recipe.weights > 0, 0, sampling.FILLS).astype(np.uint8)
    sampling.count_roles(roles, counts)
    growing, filling = counts.max(axis=1).tolist()
    shard = Shard(
        roots=np.empty(trees, np.uint32),
        splits=np.empty((trees * growing, 4), np.uint32),
        leaf_starts=np.zeros(trees * growing + 3, np.uint32),
        members=np.empty(counts[1].sum(), np.uint32),
    )
    places = np.ones((trees, covariates.spans[-1, 1]), np.uint32)
    levels = find_levels(covariates.spans[covariates.columns], covariates.ranks, places)
    training, calls = _training(covariates, splitting, recipe.weights), splitting.callbacks()
    sizes = growing, filling, int(np.diff(covariates.spans).max())
    with workspace(recipe, training, splitting, sizes) as space:
        count, leaves = grow.grow_trees(
            calls.relabel,
            calls.criterion,
            calls.score,
            training,
            levels if len(levels.columns) else None,
            recipe.options._replace(gradient=calls.criterion is grow.no_criterion),
            (roles, streams),
            space,
            shard,
        )
    splits, starts = shard.splits[:count].copy(), shard.leaf_starts[: leaves + 1].copy()
    if len(covariates.columns) < len(covariates.spans):
        splits[:, COLUMN] = 2 * covariates.columns[splits[:, COLUMN] >> 1] + (splits[:, COLUMN] & 1)
    shard = Shard(shard.roots, splits, starts, shard.members[: starts[-1]])
    return TreeBlock(shard, sampled, places).spill(large)
