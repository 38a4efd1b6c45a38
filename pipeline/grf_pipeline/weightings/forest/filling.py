"""Fill a forest's leaves from a whole partitioned table, and find α among all its rows."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse

from grf_kernels.alpha.fill import add_to_leaves
from grf_kernels.arrays import Floats, Indices
from grf_kernels.records import EMPTY_LEAF
from grf_pipeline.runtime.backend import Carried, Scratch
from grf_pipeline.runtime.buffers import Buffers
from grf_pipeline.runtime.context import Context
from grf_pipeline.solvers.base import Equations
from grf_pipeline.solvers.linear import LinearEquations
from grf_pipeline.tables.partitions import Arrays, Partition, PartitionedTable, add_up
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.blocks import TreeBlock
from grf_pipeline.weightings.forest.covariates import rank_queries
from grf_pipeline.weightings.forest.membership import ForestFrame
from grf_pipeline.weightings.forest.routing import (
    LeafMeans,
    average_leaves,
    find_leaves,
    route_block,
)
from grf_pipeline.weightings.forest.weighting import MOST_FACTORED_STATISTICS, ForestWeighting

SUMS_PER_PASS = 4_000_000  # leaves × statistics that a task returns
WEIGHTS_PER_PASS = 100_000_000  # queries × rows


def is_fillable(equations: Equations) -> bool:
    """Whether a few sums for each leaf are all that a solve needs."""
    products = equations.sufficient
    return products is not None and len(products.pairs) <= MOST_FACTORED_STATISTICS


def _leaves_filled(
    sample: Sample, frame: ForestFrame, blocks: list[TreeBlock], first: int, buffers: Buffers
) -> Iterator[Indices]:
    """For each block, the leaf that each row fills in each tree. Its `first` tree has a number."""
    assert sample.links
    packed = rank_queries(sample.covariates, Queries.training(sample))
    counted = ~sample.links.in_core & (sample.weights > 0)
    for block in blocks:
        idle = ~(frame.draws(block, first, sample.links, filling=True) & counted)
        leaves = buffers.get("leaves", np.uint32, *idle.shape)
        route_block(block, packed, idle.view(np.uint8), leaves)
        first += len(block)
        yield leaves


def _standardised_columns(partition: Partition, job: Carried) -> Arrays:
    core, equations_at = job.value
    return {"columns": core.columns_of(equations_at(partition.sample))}


def _sum_leaves(
    partition: Partition,
    pairs: Indices,
    frame: ForestFrame,
    blocks: list[TreeBlock],
    first: int,
    scratch: Scratch,
) -> list[Floats]:
    """For each block, the sums of the statistics in each leaf; and then its number of rows."""
    sample, columns, sums = partition.sample, partition.arrays["columns"], []
    statistics, weights = np.ones((len(sample), len(pairs) + 1)), sample.weights
    for out, (left, right) in zip(statistics.T, pairs, strict=False):
        out[:] = weights * columns[:, left] * columns[:, right]
    with scratch.borrow() as buffers:
        listed = buffers.get("listed", np.uint32, len(sample) + 1)
        routed = _leaves_filled(sample, frame, blocks, first, buffers)
        for block, leaves in zip(blocks, routed, strict=True):
            sums.append(np.zeros((len(block.leaf_sizes), len(pairs) + 1)))
            add_to_leaves(leaves, statistics, listed, sums[-1])
    return sums


def _passes(blocks: list[TreeBlock], statistics: int) -> Iterator[tuple[int, list[TreeBlock]]]:
    """Runs of blocks whose sums are small enough, each with the number of its first tree."""
    sizes = np.array([len(block.leaf_sizes) for block in blocks]) * statistics
    numbers = (np.cumsum(sizes) - sizes) // SUMS_PER_PASS
    firsts = np.cumsum([0, *map(len, blocks)])
    for number in np.unique(numbers):
        chosen = np.flatnonzero(numbers == number)
        yield int(firsts[chosen[0]]), [blocks[index] for index in chosen]


def fill_leaves(
    forest: ForestWeighting,
    equations: Equations,
    equations_at: Callable[[Sample], Equations],
    table: PartitionedTable,
    context: Context,
    stage: str,
) -> list[LeafMeans]:
    """M·statistics over all the rows. `equations` are the core's, and `equations_at` any rows'."""
    assert isinstance(equations, LinearEquations)
    products, kept, means = equations.products, context.checkpoints, list[LeafMeans]()
    passes = list(_passes(forest.blocks, len(products.pairs) + 1))
    prepared = None

    def fill(number: int) -> dict[str, Any]:
        nonlocal prepared
        if prepared is None:
            job = Carried((equations, equations_at))
            prepared = table.derive(context, _standardised_columns, job)
        (first, blocks), filled = passes[number], []
        label = f"Filling the {stage} forest" + f", {number + 1} of {len(passes)}" * (
            len(passes) > 1
        )
        common = products.pairs, forest.frame, blocks, first, Scratch()
        sums = prepared.total(context, _sum_leaves, add_up, *common, label=label)
        for block, others in zip(blocks, sums, strict=True):
            sizes = block.leaf_sizes[:, None]
            total = sizes * average_leaves(block, products).values + others[:, :-1]
            filled.append(total / np.maximum(sizes + others[:, -1:], 1))
        return {"means": filled}

    for number, (first, blocks) in enumerate(passes):
        key = kept.key(forest.key, table.digest, products, first, list(map(len, blocks)))
        state = kept.remember(key, lambda: fill(number))  # noqa: B023
        means += map(LeafMeans, state["means"])
    return means


def _memberships(
    partition: Partition, reached: Carried, frame: ForestFrame, blocks: list[TreeBlock]
) -> scipy.sparse.csr_array:
    """M for the leaves that queries have `reached` in each block: (those leaves, rows)."""
    sample, parts = partition.sample, []
    routed = _leaves_filled(sample, frame, blocks, 0, Buffers())
    for block, leaves, wanted in zip(blocks, routed, reached.value, strict=True):
        places = np.full(len(block.leaf_sizes), -1, np.int32)
        places[wanted] = np.arange(len(wanted))
        trees, rows = np.nonzero(places[leaves] >= 0)
        entries = np.ones(len(rows), np.uint8), (places[leaves[trees, rows]], rows.astype(np.int32))
        parts.append(scipy.sparse.csr_array(entries, shape=(len(wanted), len(sample))))
    return scipy.sparse.vstack(parts, format="csr")


def _count_members(partition: Partition, *common: Any) -> list[Floats]:
    return [np.diff(_memberships(partition, *common).indptr).astype(float)]


def _weigh_members(partition: Partition, shares: Carried, *common: Any) -> Any:
    return shares.value @ _memberships(partition, *common)


def _alpha(
    forest: ForestWeighting, queries: Queries, table: PartitionedTable, context: Context
) -> scipy.sparse.csr_array:
    covariates, blocks = forest.sample.covariates, forest.blocks
    routed = find_leaves(queries, covariates, forest.frame, blocks, Buffers())
    reached = [np.setdiff1d(leaves, [EMPTY_LEAF]) for leaves in routed]
    indicators, of_core = [], []
    for block, leaves, wanted in zip(blocks, routed, reached, strict=True):
        trees, rows = np.nonzero(leaves != EMPTY_LEAF)
        entries = np.ones(len(rows)), (rows, wanted.searchsorted(leaves[trees, rows]))
        indicators.append(scipy.sparse.csr_array(entries, shape=(len(queries), len(wanted))))
        members = table.core_rows[block.arrays.members]
        by_leaf = np.ones(len(members)), members, block.arrays.leaf_starts.astype(np.int64)
        of_core.append(scipy.sparse.csr_array(by_leaf, (len(block.leaf_sizes), len(table)))[wanted])
    Q, core = scipy.sparse.hstack(indicators), scipy.sparse.vstack(of_core)
    common = Carried(reached), forest.frame, blocks
    sizes = core.sum(axis=1) + table.total(context, _count_members, add_up, *common)[0]
    shares = (Q / np.maximum(Q.sum(axis=1), 1)[:, None] / sizes).tocsr()
    others = table.map(context, _weigh_members, Carried(shares), *common, label="Weights")
    alpha = (scipy.sparse.hstack(list(others), format="csr") + shares @ core).tocsr()
    alpha.sort_indices()
    return alpha


def weights_in_table(
    forest: ForestWeighting, queries: Queries, table: PartitionedTable, context: Context
) -> Iterator[scipy.sparse.csr_array]:
    """α of a filled forest, for consecutive blocks of queries. Each block takes two passes."""
    step = max(1, WEIGHTS_PER_PASS // len(table))
    for start in range(0, len(queries), step):
        yield _alpha(forest, queries[start : start + step], table, context)
