"""A block of queries in a forest: Q, α = Q·M / trees, and little-bags variances."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy.sparse
import scipy.special

from grf_kernels.alpha import assembly, factored
from grf_kernels.alpha.route import route
from grf_kernels.arrays import HALF, WIDTH, Bytes, Floats, Indices
from grf_kernels.records import EMPTY_LEAF, Ranks
from grf_pipeline.runtime.backend import Scratch, lazy_property
from grf_pipeline.runtime.buffers import Buffers
from grf_pipeline.runtime.spill import Bulky
from grf_pipeline.solvers.neighbourhoods import Influence, Neighbourhoods, Products, cut_by_entries
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.blocks import TreeBlock
from grf_pipeline.weightings.forest.covariates import rank_queries
from grf_pipeline.weightings.forest.membership import ForestFrame

ENTRIES_PER_BLOCK = 400_000  # of α at a time, which then stay in cache
MEANS_PER_BLOCK = 2_000_000  # queries × statistics
MANY_STATISTICS, MANY_PARAMETERS = 64, 4  # past these, other kernels are quicker


@dataclass(frozen=True, eq=False)
class LeafMeans(Bulky):
    """M·statistics, by the leaves of one block of trees."""

    values: Floats


def _average(block: TreeBlock, leaves: Indices, products: Products) -> LeafMeans:
    out = np.zeros((len(leaves), len(products.pairs)))
    factored.average_leaves(block.arrays, leaves, products.statistics, out)
    return LeafMeans(out)


def average_leaves(block: TreeBlock, products: Products) -> LeafMeans:
    every = np.arange(len(block.arrays.leaf_starts) - 1, dtype=np.uint32)
    return _average(block, every, products).spill(block.large)


def _average_reached(block: TreeBlock, leaves: Indices, products: Products) -> LeafMeans:
    """For only the `leaves` that queries reached, which are renumbered as the table's rows."""
    reached = np.union1d(leaves, np.uint32(EMPTY_LEAF))
    leaves[:] = reached.searchsorted(leaves)
    return _average(block, reached, products)


def route_block(block: TreeBlock, packed: Ranks, skipped: Bytes, out: Indices) -> None:
    """Write each row's leaf in each tree to `out`. Those that a tree has `skipped` get none."""
    scratch = (
        np.empty((3, packed.rows + WIDTH), np.uint32),
        np.empty((packed.rows + 1, 3), np.int64),
    )
    out.fill(EMPTY_LEAF)
    route(block.arrays, packed, block.places, skipped, scratch, out)


def find_leaves(
    queries: Queries,
    covariates: Covariates,
    frame: ForestFrame,
    blocks: list[TreeBlock],
    buffers: Buffers,
) -> list[Indices]:
    """Q: for each block, the leaf of each query in each tree, (trees, queries)."""
    packed, size = rank_queries(covariates, queries), len(queries)
    firsts = np.cumsum([0, *map(len, blocks)])
    leaves = np.split(buffers.get("leaves", np.uint32, int(firsts[-1]), size), firsts[1:-1])
    skipped: Any = np.zeros((1, size), np.uint8)
    for block, first, out in zip(blocks if size else [], firsts, leaves, strict=False):
        if queries.links:
            skipped = frame.draws(block, first, queries.links).view(np.uint8)
        elif queries.rows is not None:
            skipped = block.drew(queries)
        route_block(block, packed, skipped, out)
    return leaves


def little_bags_variance(sums: Floats, bag_size: int) -> Floats:
    """The posterior mean, under a flat prior on [0, ∞), of the variance between bags.

    Over J complete bags, B is the mean squared bag average of the trees' influence u, and
    K = (mean u² − B)/(ℓ − 1) its part due to finite bags. With δ = B − K and
    σ = max(B, K)√(2/J), the variance is δ + σφ(δ/σ)/Φ(δ/σ).
    """
    bags = np.where(sums[factored.BAGS] >= 2, sums[factored.BAGS], np.nan)
    between = sums[factored.BETWEEN] / (bags * bag_size**2)
    noise = (sums[factored.WITHIN] / (bags * bag_size) - between) / (bag_size - 1)
    spread = np.maximum(between, noise) * np.sqrt(2 / bags)
    ratio = (between - noise) / spread
    mills = np.sqrt(2 / np.pi) / scipy.special.erfcx(-ratio / np.sqrt(2))
    return np.where(spread == 0, 0.0, spread * (ratio + mills))


@dataclass(kw_only=True)
class ForestNeighbourhoods(Neighbourhoods):
    """Queries `first`, `first` + 1, … of those whose leaves are known."""

    blocks: list[TreeBlock]
    leaves: list[Indices]
    bag_size: int
    first: int = 0
    merged: bool = True

    def unmerged(self) -> Self:
        return replace(self, merged=False)

    @lazy_property
    def _spans(self) -> assembly.Spans:
        shape, tree = (len(self.points), sum(map(len, self.leaves))), 0
        spans = assembly.Spans(
            **self.buffers.fill(address=(np.int64, *shape), size=(np.uint32, *shape))
        )
        for block, leaves in zip(self.blocks, self.leaves, strict=True):
            assembly.locate(block.arrays, leaves, self.first, tree, spans)
            tree += len(leaves)
        return spans

    @lazy_property
    def sparse(self) -> assembly.Sparse:
        rows, sizes, starts = len(self.units), self._spans.size, np.zeros(len(self.points) + 1, int)
        room = int(np.minimum(sizes.sum(axis=1), rows).sum())
        room += assembly.TERMS_IN_CACHE + int(sizes.max(initial=0)) + WIDTH
        out = assembly.Sparse(
            starts, **self.buffers.fill(rows=(np.uint32, room), weights=(float, room))
        )
        assembly.assemble(self._spans, self.merged, self.tally(rows), out)
        return assembly.Sparse(starts, out.rows[: starts[-1]], out.weights[: starts[-1]])

    @property
    def alpha(self) -> scipy.sparse.csr_array:
        starts, rows, weights = self.sparse
        parts = weights.copy(), rows.astype(np.int32), starts.astype(np.int32)
        return scipy.sparse.csr_array(parts, shape=(len(self.points), len(self.units)))

    def variance(self, influence: Floats, fitted: int) -> Floats:
        sums = np.zeros((len(influence), 3, len(self.points)))
        dense = self.buffers.get("influence by row", float, len(self.units))
        for term, out in zip(influence, sums, strict=True):
            assembly.add_entry_bags(self._spans, self.bag_size, self.sparse, term, dense, out)
        return np.column_stack([little_bags_variance(out, self.bag_size) for out in sums])


@dataclass(kw_only=True)
class FactoredNeighbourhoods(ForestNeighbourhoods):
    """The same product bracketed as Q·(M·statistics), which never forms α."""

    leaf_means: list[LeafMeans]

    def means(self, products: Products) -> Floats:
        size, voters = len(products.pairs), np.zeros(len(self.points), np.uint32)
        if size > MANY_STATISTICS:
            sums = np.zeros((len(voters), size))
            for leaves, means in zip(self.leaves, self.leaf_means, strict=True):
                factored.add_long_leaves(leaves, means.values, sums, voters)
            return sums / np.maximum(voters, 1)[:, None]
        sums = self.buffers.get("leaf sums", float, -(-size // HALF), len(voters), HALF)
        sums.fill(0)
        for leaves, means in zip(self.leaves, self.leaf_means, strict=True):
            factored.add_leaves(leaves, means.values, sums, voters)
        return np.hstack(sums)[:, :size] / np.maximum(voters, 1)[:, None]

    def linear_variance(self, products: Products, influence: Influence, fitted: int) -> Floats:
        queries = len(self.points)
        slopes = np.zeros((queries, len(products.pairs)))
        for left, right in influence:
            positions = products.position[np.ix_(left.columns, right.columns)]
            for (a, b), term in np.ndenumerate(positions):
                slopes[:, term] += left.slopes[:, a] * right.slopes[:, b]
        sums, listed = np.zeros((3, queries)), np.empty(queries, np.uint32)
        for leaves, means in zip(self.leaves, self.leaf_means, strict=True):
            bags = leaves.reshape(len(leaves) // self.bag_size, self.bag_size, queries)
            factored.add_bags(bags, means.values, slopes, listed, sums)
        return little_bags_variance(sums, self.bag_size)

    def linear_variances(
        self, products: Products, influences: list[Influence], fitted: int
    ) -> list[Floats]:
        simple = [influence[0] for influence in influences if len(influence) == 1]
        if len(simple) <= MANY_PARAMETERS:
            return super().linear_variances(products, influences, fitted)
        (left, residual), queries = simple[0], len(self.points)
        positions = _whole_vectors(products.position[np.ix_(residual.columns, left.columns)])
        mixes = _whole_vectors(np.stack([own.slopes for own, _ in simple], axis=2))
        sums = np.zeros((queries, 3, len(simple)))
        work = np.empty((3, max(positions.shape[1], mixes.shape[2])))
        for leaves, means in zip(self.leaves, self.leaf_means, strict=True):
            bags = leaves.reshape(len(leaves) // self.bag_size, self.bag_size, queries)
            joint = factored.Joint(means.values.take(positions, axis=1), residual.slopes, mixes)
            factored.add_bags_jointly(bags, joint, work, sums)
        found = iter(little_bags_variance(sums.transpose(1, 2, 0), self.bag_size))
        return [
            next(found) if len(own) == 1 else self.linear_variance(products, own, fitted)
            for own in influences
        ]


def _whole_vectors(values: Any) -> Any:
    """With zeros after the last axis."""
    return np.pad(values, [*[(0, 0)] * (values.ndim - 1), (0, -values.shape[-1] % WIDTH)])


def find_neighbourhoods(
    queries: Queries,
    covariates: Covariates,
    frame: ForestFrame,
    blocks: list[TreeBlock],
    leaf_means: list[LeafMeans] | Products,
    scratch: Scratch,
) -> Iterator[Neighbourhoods]:
    """Route all the queries together, which is cheapest; then form α a few rows at a time.

    With `leaf_means`, or the products from which to make those that are needed, α is not formed.
    """
    points = np.empty((len(queries), 0)) if queries.points is None else queries.points
    with scratch.borrow() as buffers:
        leaves = find_leaves(queries, covariates, frame, blocks, buffers)
        whole = ForestNeighbourhoods(
            points,
            frame.units,
            buffers=buffers,
            blocks=blocks,
            leaves=leaves,
            bag_size=frame.bag_size,
        )
        routed = list(zip(blocks, leaves, strict=True))
        if isinstance(leaf_means, Products):
            leaf_means = [_average_reached(block, reached, leaf_means) for block, reached in routed]
        if leaf_means:
            statistics = np.full(len(points), leaf_means[0].values.shape[1])
            for span in cut_by_entries(statistics, MEANS_PER_BLOCK):
                own = [np.ascontiguousarray(reached[:, span]) for reached in leaves]
                part = replace(whole, points=points[span], leaves=own)
                yield FactoredNeighbourhoods(**vars(part), leaf_means=leaf_means)
            return
        members = np.zeros(len(points), np.int64)
        for block, reached in routed:
            assembly.count_members(block.arrays, reached, members)
        entries = np.minimum(members, len(frame.units)) + sum(map(len, leaves))
        for span in cut_by_entries(entries, ENTRIES_PER_BLOCK):
            yield replace(whole, points=points[span], first=span.start)
