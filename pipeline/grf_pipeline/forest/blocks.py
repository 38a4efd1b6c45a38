"""One task's work: grow a block of little bags."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from grf_kernels import grow, sampling
from grf_kernels.arrays import Bytes, Counts, Flags, Floats, Indices, Words
from grf_kernels.presort import sort_by_rank
from grf_kernels.records import COLUMN, MISSING, Labels, Levels, Options, Shard, Training
from grf_pipeline.execution import Shared
from grf_pipeline.solvers.base import Splitting
from grf_pipeline.spill import Bulky
from grf_pipeline.tables.covariates import Covariates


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
    order: Indices
    by_row: Indices
    tied: Flags

    @classmethod
    def of(cls, covariates: Covariates, columns: Counts, by_row: bool) -> "SortedCovariates":
        ranks = (
            covariates.ranks if len(columns) == len(covariates.names) else covariates.ranks[columns]
        )
        ranks = ranks.astype(np.uint32, copy=False)
        order, tied = np.empty_like(ranks), np.zeros(len(ranks) + 1, bool)
        for line, column in enumerate(columns):
            ends = np.zeros(len(covariates.levels[column]) + 2, np.uint32)
            sort_by_rank(ranks[line], ends, order[line])
            repeats = ends[MISSING] > 0 or np.diff(ends).max() > 1
            tied[line] = repeats or covariates.kinds[column] == "category"
        across = np.ascontiguousarray(ranks.T if by_row else ranks.T[:0])
        made = cls(columns, level_spans(covariates), ranks, order, across, tied)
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


def _training(own: SortedCovariates, splitting: Splitting, weights: Floats, trees: int) -> Training:
    places = np.ones((trees, own.spans[-1, 1]), np.uint32)
    levels, ranks, by_row = (
        find_levels(own.spans[own.columns], own.ranks, places),
        own.ranks,
        own.by_row,
    )
    if len(levels.columns):
        ranks, by_row = ranks.copy(), by_row.copy()
    visit = np.arange(len(weights), dtype=np.uint32) if splitting.visit is None else splitting.visit
    return Training(ranks, own.order, by_row, own.tied, splitting.values, weights, visit, levels)


def grow_block(
    words: Words, covariates: SortedCovariates, splitting: Splitting, recipe: Recipe, large: bool
) -> TreeBlock:
    """`words` has a line per bag: its own stream, then two for each of its trees."""
    thinning, streams = (words[:, first::2].reshape(-1, 1).copy() for first in (1, 2))
    roles = _draw_roles(recipe, words[:, :1].copy(), thinning)
    growing = int(max(np.count_nonzero(line & sampling.GROWS) for line in roles))
    filling = [int(np.count_nonzero(line & sampling.FILLS)) for line in roles]
    if recipe.plan.replace:
        filling = (filling + (roles // sampling.COPY).sum(axis=1, dtype=np.int64)).tolist()
    training = _training(covariates, splitting, recipe.weights, trees := len(roles))
    labels = Labels(
        values=np.zeros((growing, splitting.values.shape[1])),
        weights=np.zeros(growing),
        pseudo=np.zeros((splitting.outputs, growing)),
        settings=splitting.settings,
        work=np.zeros(splitting.work[0] + splitting.work[1] * growing),
    )
    shard = Shard(
        roots=np.empty(trees, np.uint32),
        splits=np.empty((trees * growing, 4), np.uint32),
        leaf_starts=np.zeros(trees * growing + 3, np.uint32),
        members=np.empty(sum(filling), np.uint32),
    )
    space = grow.allocate(training, recipe.options, (growing, max(filling)), labels)
    calls = splitting.callbacks()
    options = recipe.options._replace(gradient=calls.criterion is grow.no_criterion)
    count, leaves = grow.grow_trees(
        calls.relabel, calls.criterion, calls.score, training, options, roles, streams, space, shard
    )
    del space
    splits, starts = shard.splits[:count].copy(), shard.leaf_starts[: leaves + 1].copy()
    if len(covariates.columns) < len(covariates.spans):
        splits[:, COLUMN] = 2 * covariates.columns[splits[:, COLUMN] >> 1] + (splits[:, COLUMN] & 1)
    shard = Shard(shard.roots, splits, starts, shard.members[: starts[-1]])
    sampled = np.packbits(roles & sampling.SAMPLED, axis=1)
    return TreeBlock(shard, sampled, training.levels.places).spill(large)
