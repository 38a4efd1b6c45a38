"""One task's work: grow a block of little bags."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from grf_kernels.arrays import Bytes, Counts, Floats, Indices, Uint64s
from grf_kernels.compiler.callbacks import no_criterion
from grf_kernels.grow import grower, sampling
from grf_kernels.grow.state import Options
from grf_kernels.records import COLUMN, EMPTY_LEAF, LEAF, TreeArrays
from grf_pipeline.runtime.backend import Scratch, Shared
from grf_pipeline.runtime.buffers import Buffers
from grf_pipeline.runtime.spill import Bulky
from grf_pipeline.solvers.base import Splitting
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.covariates import SortedCovariates
from grf_pipeline.weightings.forest.workspace import arrange

STORED = ("roots", "splits", "leaf_starts", "members", "sampled", "places")  # in a model's file


@dataclass(frozen=True, eq=False)
class TreeBlock(Bulky):
    arrays: TreeArrays
    sampled: Bytes  # (trees, ⌈n/8⌉): a bit for each row whose unit the tree drew
    places: Indices  # (trees, codes): the rank that stands for each level of each category

    def __len__(self) -> int:
        return len(self.arrays.roots)

    @property
    def leaf_sizes(self) -> Counts:
        return np.diff(self.arrays.leaf_starts).astype(np.int64)

    def first_leaves(self) -> Counts:
        """Each tree's lowest leaf number, or 0 if it has no members. They rise from the left."""
        firsts, splits = [], self.arrays.splits
        for root in self.arrays.roots.tolist():
            pending = [root]
            while pending and (pending[-1] < LEAF or pending[-1] == LEAF + EMPTY_LEAF):
                node = pending.pop()
                pending.extend(splits[node, :1:-1].tolist() if node < LEAF else [])
            firsts.append(pending[-1] - LEAF if pending else 0)
        return np.array(firsts)

    def members_by_tree(self) -> list[Indices]:
        firsts = self.first_leaves()
        firsts = np.minimum.accumulate(np.where(firsts, firsts, len(self.leaf_sizes))[::-1])[::-1]
        return np.split(self.arrays.members, self.arrays.leaf_starts[firsts[1:]])

    def drew(self, queries: Queries) -> Bytes:
        """Whether each tree drew the unit of each of these training rows, (trees, rows)."""
        rows, span = queries.rows, queries.span
        assert rows is not None
        if span is None:
            bits = (128 >> rows % 8).astype(np.uint8)
            return np.ascontiguousarray(self.sampled[:, rows >> 3] & bits)
        flags = np.unpackbits(self.sampled[:, span.start // 8 : span.stop // 8 + 1], axis=1)
        return flags[:, span.start % 8 :][:, : len(rows)].copy()

    def state(self) -> dict[str, Any]:
        return dict(zip(STORED, (*self.arrays, self.sampled, self.places), strict=True))

    @classmethod
    def restore(cls, state: dict[str, Any], large: bool) -> "TreeBlock":
        *trees, sampled, places = (state[key] for key in STORED)
        block = cls(TreeArrays(*trees), sampled, places)
        block.__dict__["large"] = large
        return block


@dataclass(frozen=True, eq=False)
class Recipe(Shared):
    plan: sampling.Plan
    options: Options
    weights: Floats
    cluster: Indices | None
    equalize: bool


def _draw_roles(recipe: Recipe, streams: Uint64s, thinning: Uint64s, buffers: Buffers) -> Bytes:
    """Each row's role in each tree, (trees, n)."""
    cluster = recipe.cluster
    units = len(recipe.weights) if cluster is None else int(cluster.max()) + 1
    roles = buffers.get("roles", np.uint8, len(thinning), units)
    sampling.draw_units(streams, recipe.plan, buffers.get("pool", np.uint32, units), roles)
    if cluster is None:
        return roles
    roles = roles.take(cluster, axis=1)
    if recipe.equalize:
        sizes = np.bincount(cluster)
        starts = np.append(0, np.cumsum(sizes)).astype(np.uint32)
        rows = np.argsort(cluster, kind="stable").astype(np.uint32)
        sampling.thin_clusters(thinning, starts, rows, int(sizes.min()), roles)
    return roles


def grow_block(
    seeds: Uint64s,
    covariates: SortedCovariates,
    splitting: Splitting,
    recipe: Recipe,
    scratch: Scratch,
    large: bool,
) -> TreeBlock:
    """`seeds` has a row for each bag: its own stream, then two for each of its trees."""
    with scratch.borrow() as buffers:
        thinning, streams = (seeds[:, first::2].reshape(-1, 1).copy() for first in (1, 2))
        roles, trees = _draw_roles(recipe, seeds[:, :1].copy(), thinning, buffers), len(streams)
        sampled, counts = np.packbits(roles, axis=1), np.empty((2, trees), np.int64)
        if recipe.options.weighted:  # rows of weight 0 would only pose as evidence
            roles &= ~np.where(recipe.weights > 0, 0, sampling.FILLS).astype(np.uint8)
        sampling.count_roles(roles, counts)
        growing, filling = counts.max(axis=1).tolist()
        arrays = TreeArrays(
            roots=np.empty(trees, np.uint32),
            splits=buffers.get("splits", np.uint32, trees * growing, 4),
            leaf_starts=buffers.get("leaf_starts", np.uint32, trees * growing + 3),
            members=np.empty(counts[1].sum(), np.uint32),
        )
        places = np.ones((trees, covariates.spans[-1, 1]), np.uint32)
        training, calls = covariates.training(splitting, recipe.weights), splitting.callbacks()
        sizes = growing, filling, int(np.diff(covariates.spans).max())
        count, leaves = grower.grow_trees(
            calls.relabel,
            calls.criterion,
            calls.score,
            training,
            places if places.size else None,
            recipe.options._replace(gradient=calls.criterion is no_criterion),
            (roles, streams),
            arrange(buffers, training, splitting, sizes),
            arrays,
        )
        splits, starts = arrays.splits[:count].copy(), arrays.leaf_starts[: leaves + 1].copy()
        if len(covariates.columns) < len(covariates.spans):
            packed = splits[:, COLUMN]
            splits[:, COLUMN] = 2 * covariates.columns[packed >> 1] + (packed & 1)
        trimmed = TreeArrays(arrays.roots, splits, starts, arrays.members[: starts[-1]])
        return TreeBlock(trimmed, sampled, places).spill(large)
