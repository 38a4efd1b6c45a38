"""Grow a forest as blocks of little bags, one task per block."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
import scipy.special

from grf_kernels import grow, sampling, small_nodes
from grf_kernels.arrays import Bytes, Flags, Floats, Indices, Words
from grf_kernels.presort import sort_by_rank
from grf_kernels.records import MISSING, Labels, Options, Shard, Training
from grf_pipeline.execution import Backend, Shared
from grf_pipeline.forest.settings import ForestSettings, sampling_plan
from grf_pipeline.solvers.base import Splitting
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.sample import Sample

CELLS_PER_BLOCK = 26_000_000  # rows × covariates × trees: about a quarter of a second
FEWEST_BLOCKS = 16
MOST_ROWS_PER_BLOCK = 64_000_000  # rows × trees: bounds a task's memory and its 32-bit offsets


@dataclass(frozen=True, eq=False)
class TreeBlock(Shared):
    shard: Shard
    sampled: Bytes  # (trees, ⌈n/8⌉): a bit for each row whose unit the tree drew


@dataclass(frozen=True, eq=False)
class SortedCovariates(Shared):
    """The fields of `Training` that all the forests of one fit share."""

    ranks: Indices
    order: Indices
    by_row: Indices
    tied: Flags

    @classmethod
    def of(cls, covariates: Covariates, by_row: bool) -> "SortedCovariates":
        ranks = covariates.ranks.astype(np.uint32, copy=False)
        order, tied = np.empty_like(ranks), np.zeros(len(ranks) + 1, bool)
        for column, levels in enumerate(covariates.levels):
            sort_by_rank(ranks[column], np.zeros(len(levels) + 2, np.uint32), order[column])
            tied[column] = len(levels) < ranks.shape[1] or MISSING in ranks[column]
        return cls(ranks, order, np.ascontiguousarray(ranks.T if by_row else ranks.T[:0]), tied)


@dataclass(frozen=True, eq=False)
class _Recipe(Shared):
    plan: sampling.Plan
    options: Options
    weights: Floats
    cluster: Indices | None
    equalize: bool


def random_words(seed: int, stage: str, count: int) -> Words:
    """Word j is a hash of (seed, stage, j), whatever `count` is."""
    digest = hashlib.sha256(f"{seed}/{stage}".encode()).digest()
    return np.random.Philox(key=int.from_bytes(digest[:16])).random_raw(count)


def _draw_roles(recipe: _Recipe, streams: Words, thinning: Words) -> Bytes:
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


def _grow_block(
    words: Words, covariates: SortedCovariates, splitting: Splitting, recipe: _Recipe
) -> TreeBlock:
    """`words` has a line per bag: its own stream, then two for each of its trees."""
    thinning, streams = (words[:, first::2].reshape(-1, 1).copy() for first in (1, 2))
    roles = _draw_roles(recipe, words[:, :1].copy(), thinning)
    trees, rows = roles.shape
    growing = max(np.count_nonzero(line & sampling.GROWS) for line in roles)
    filling = [np.count_nonzero(line & sampling.FILLS) for line in roles]
    if recipe.plan.replace:
        filling = (filling + (roles // sampling.COPY).sum(axis=1, dtype=np.int64)).tolist()
    visit = np.arange(rows, dtype=np.uint32) if splitting.visit is None else splitting.visit
    training = Training(
        **vars(covariates), values=splitting.values, weights=recipe.weights, visit=visit
    )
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
    space = grow.allocate(training, recipe.options, (int(growing), int(max(filling))), labels)
    calls = splitting.callbacks()
    options = recipe.options._replace(gradient=calls.criterion is grow.no_criterion)
    splits, leaves = grow.grow_trees(
        calls.relabel, calls.criterion, calls.score, training, options, roles, streams, space, shard
    )
    starts = shard.leaf_starts[: leaves + 1].copy()
    shard = Shard(shard.roots, shard.splits[:splits].copy(), starts, shard.members[: starts[-1]])
    return TreeBlock(shard, np.packbits(roles & sampling.SAMPLED, axis=1))


@dataclass
class Grower:
    """Grows the forests of one fit."""

    sample: Sample
    seed: int
    backend: Backend
    mtry: int

    def __post_init__(self) -> None:
        self._small_node = small_nodes.size_limit(len(self.sample.covariates.names), self.mtry)
        self._covariates = SortedCovariates.of(self.sample.covariates, self._small_node > 0)

    def grow(self, splitting: Splitting, settings: ForestSettings, stage: str) -> list[TreeBlock]:
        """`stage` names the forest: in the progress display, and to its random streams."""
        plan, weights = sampling_plan(settings, self.sample), self.sample.weights
        columns, rows = self._covariates.ranks.shape
        options = Options(
            candidate_cdf=scipy.special.pdtr(np.arange(1, columns), self.mtry),
            balanced=np.array(splitting.balanced if settings.stabilize_splits else (), np.int64),
            min_node_size=settings.min_node_size,
            small_node=self._small_node,
            min_child_fraction=settings.min_child_fraction,
            imbalance_penalty=settings.imbalance_penalty,
            carry=columns <= 3 * self.mtry,
            prune=settings.prune_leaves,
            weighted=plan.replace or bool(np.ptp(weights)),
            gradient=True,
        )
        equalize = settings.equalize_cluster_weights
        recipe = _Recipe(plan, options, weights, self.sample.cluster, equalize)
        bags = settings.n_estimators // plan.bag_size
        words = random_words(self.seed, stage, bags * (1 + 2 * plan.bag_size)).reshape(bags, -1)
        trees = max(CELLS_PER_BLOCK // (rows * columns), 16)
        trees = min(trees, settings.n_estimators / FEWEST_BLOCKS, MOST_ROWS_PER_BLOCK // rows)
        step = max(1, math.ceil(trees / plan.bag_size))
        blocks = [words[start : start + step] for start in range(0, bags, step)]
        label = f"Growing the {stage} forest"
        return list(
            self.backend.map(label, _grow_block, blocks, self._covariates, splitting, recipe)
        )
