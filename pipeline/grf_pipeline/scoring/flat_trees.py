"""A forest as nothing but its splits and its leaves' means, and how that is stored in few bytes."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from grf_kernels.alpha import flat
from grf_kernels.alpha.flat import Nodes
from grf_kernels.alpha.joining import Passes, add_changes
from grf_kernels.arrays import HALF, WIDTH, Counts, Floats, Indices
from grf_kernels.records import COLUMN, EMPTY_LEAF, LEAF, LEFT, MISSING, THRESHOLD
from grf_pipeline.runtime.checkpoints import State
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.weightings.forest.blocks import TreeBlock
from grf_pipeline.weightings.forest.covariates import level_spans

SPLIT, FILLED, EMPTY = range(3)  # the stored kinds of node
ORDERS, FEWEST_PASSES = 502, 512  # the first shares few factors with a number of references
ROWS_PER_WALK = 256  # whose sums stay in cache


class Precision(NamedTuple):
    cuts: int  # the most that one covariate keeps
    steps: int  # between the lowest and the highest of a statistic's leaf means


def _thinned(cuts: Indices, levels: Floats, most: int) -> tuple[Indices, Floats]:
    """Fewer levels, and the same cuts among those. Cut r sends the first r levels left.

    The levels kept are quantiles of the cuts, and so crowd where the trees often split.
    """
    is_inner = (cuts > 0) & (cuts <= len(levels))
    ordered = np.sort(cuts[is_inner])
    if len(kept := np.unique(ordered)) > most:
        kept = np.unique(ordered[np.linspace(0, len(ordered) - 1, most).astype(int)])
    places = ordered.searchsorted(kept)
    nearest = 1 + ((places[1:] + places[:-1]) / 2).searchsorted(ordered.searchsorted(cuts))
    return np.where(is_inner, nearest, (cuts > 0) * (len(kept) + 1)), levels[kept - 1]


def _orders(count: int) -> tuple[Indices, Indices]:
    """As `Passes` has them. Each order is followed by its reverse."""
    orders = np.random.default_rng(0).permuted(np.tile(np.arange(count), (ORDERS, 1)), axis=1)
    orders[1::2] = orders[::2, ::-1]
    ends = np.pad(orders, [(0, 0), (1, 1)], constant_values=count)
    return (orders.argsort(axis=1) + 1).astype(np.uint32), ends.astype(np.uint32)


def _packed(counts: Any) -> State:
    narrow = np.ascontiguousarray(counts, np.min_scalar_type(int(counts.max(initial=0))))
    content = np.frombuffer(zlib.compress(narrow.tobytes(), 1), np.uint8)
    return {"type": narrow.dtype.str, "shape": narrow.shape, "zlib": content}


def _unpacked(state: State) -> Indices:
    counts = np.frombuffer(zlib.decompress(state["zlib"]), state["type"])
    return counts.reshape(state["shape"]).astype(np.uint32)


@dataclass(frozen=True)
class FlatTrees:
    nodes: Nodes
    values: Floats  # (leaves, statistics). Those of EMPTY_LEAF are 0
    levels: Floats  # that thresholds count, column after column
    starts: Counts  # (p + 1): of each column's

    @classmethod
    def of(
        cls, blocks: list[TreeBlock], means: list[Floats], covariates: Covariates
    ) -> "FlatTrees":
        """From one or more blocks, and the leaf `means` of each."""
        roots, children, split_count, leaf_count = list[Indices](), list[Indices](), 0, 0
        for block, own in zip(blocks, means, strict=True):
            arrays = block.arrays
            for out, nodes in ((roots, arrays.roots), (children, arrays.splits[:, LEFT:])):
                shift = np.where(nodes < LEAF, split_count, leaf_count).astype(np.uint32)
                out.append(nodes + shift * (nodes != LEAF + EMPTY_LEAF))
            split_count, leaf_count = split_count + len(arrays.splits), leaf_count + len(own)
        splits = np.vstack([block.arrays.splits for block in blocks])
        splits[:, LEFT:] = np.vstack(children)
        firsts = covariates.is_category * (level_spans(covariates)[:, 0] + 1)
        places = np.vstack([block.places for block in blocks])
        joined = Nodes(np.concatenate(roots), splits, firsts.astype(np.uint32), places)
        return cls._among(joined, np.vstack(means), covariates.levels)

    @classmethod
    def _among(cls, nodes: Nodes, values: Floats, levels: list[Floats]) -> "FlatTrees":
        return cls(nodes, values, np.concatenate(levels), np.cumsum([0, *map(len, levels)]))

    def __len__(self) -> int:
        return len(self.nodes.roots)

    def first(self, trees: int) -> "FlatTrees":
        nodes = self.nodes._replace(
            roots=self.nodes.roots[:trees], places=self.nodes.places[:trees]
        )
        return replace(self, nodes=nodes)

    @cached_property
    def _categories(self) -> Counts:
        return np.flatnonzero(self.nodes.first_places)

    def _ranks(self, points: Floats) -> Indices:
        ranks = np.empty(points.shape, np.uint32)
        flat.rank_points(np.ascontiguousarray(points), self.levels, self.starts, ranks)
        if len(self._categories):
            ranks[:, self._categories] = np.fmax(points[:, self._categories], MISSING)
        return ranks

    def sums(self, points: Floats) -> Floats:
        """Over the trees, (rows, statistics)."""
        out = np.zeros((len(points), self.values.shape[1]))
        tile = np.empty((flat.LINES, flat.TILE + WIDTH), np.uint32)
        flat.add_leaf_values(self.nodes, self.values, self._ranks(points), tile, out)
        return out

    def _by_depth(self) -> Iterator[Indices]:
        """The roots, then their children, and so on. In that order a node needs no pointers."""
        yield (nodes := self.nodes.roots)
        while len(inner := nodes[nodes < LEAF]):
            yield (nodes := self.nodes.splits[inner, LEFT:].ravel())

    @cached_property
    def _for_passes(self) -> tuple[int, tuple[Indices, Indices]]:
        """The room that a stack needs, and the orders."""
        return 2 + sum(1 for _ in self._by_depth()), _orders(len(self.starts) - 1)

    def contributions(self, points: Floats, references: Floats) -> Floats:
        """To the `sums`, (p, rows, statistics). Each tree has its own orders and references."""
        (rows, count), width, (room, orders) = points.shape, self.values.shape[1], self._for_passes
        repeats = 1 if len(self) >= FEWEST_PASSES else 2 * -(-FEWEST_PASSES // (2 * len(self)))
        passes = Passes(self._ranks(references), *orders, repeats)
        out = np.zeros((rows, count + 1, width + -width % HALF))
        scratch = np.empty((room, ROWS_PER_WALK + WIDTH), np.uint32), np.empty((room, 2), np.int64)
        for span in (slice(k, k + ROWS_PER_WALK) for k in range(0, rows, ROWS_PER_WALK)):
            ranks = self._ranks(points[span]).T.copy()
            add_changes(self.nodes, self.values, ranks, passes, scratch, out[span])
        return out[:, :count, :width].transpose(1, 0, 2) / repeats

    def _thinned_cuts(self, splits: Indices, most: int) -> tuple[Indices, list[Floats]]:
        cuts, columns = splits[:, THRESHOLD] + (splits[:, COLUMN] & 1), splits[:, COLUMN] >> 1
        order, levels = np.argsort(columns, kind="stable"), np.split(self.levels, self.starts[1:-1])
        by_column = np.split(order, columns[order].searchsorted(np.arange(1, len(levels))))
        for column, own in enumerate(by_column):
            if self.nodes.first_places[column]:
                levels[column] = np.zeros(0)
            else:
                cuts[own], levels[column] = _thinned(cuts[own], levels[column], most)
        return cuts, levels

    def state(self, precision: Precision) -> State:
        """Leaf means are rounded up or down by lot, so that their errors cancel among the trees."""
        order = np.concatenate(list(self._by_depth()))
        kinds = np.select([order < LEAF, order == LEAF + EMPTY_LEAF], [SPLIT, EMPTY], FILLED)
        splits, values = (
            self.nodes.splits[order[kinds == SPLIT]],
            self.values[order[kinds == FILLED] - LEAF],
        )
        cuts, levels = self._thinned_cuts(splits, precision.cuts)
        spanned = values if len(values) else self.values
        lowest, step = spanned.min(axis=0), np.ptp(spanned, axis=0) / precision.steps
        lots = np.random.default_rng(0).random(values.shape)
        steps = np.floor((values - lowest) / np.where(step > 0, step, 1) + lots)
        return {
            "kinds": _packed(kinds),
            "columns": _packed(splits[:, COLUMN]),
            "cuts": _packed(cuts),
            "levels": levels,
            "first_places": self.nodes.first_places,
            "places": _packed(self.nodes.places),
            "lowest": lowest,
            "step": step,
            "steps": _packed(steps.clip(0, precision.steps).T),
        }

    @classmethod
    def restore(cls, state: State) -> "FlatTrees":
        kinds, places, columns, cuts = (
            _unpacked(state[key]) for key in ("kinds", "places", "columns", "cuts")
        )
        leaves = LEAF + np.where(kinds == FILLED, np.cumsum(kinds == FILLED), EMPTY_LEAF)
        numbers = np.where(kinds == SPLIT, np.cumsum(kinds == SPLIT) - 1, leaves).astype(np.uint32)
        roots, children = np.split(numbers, [len(places)])
        splits = np.column_stack([columns, cuts - (columns & 1), children.reshape(-1, 2)])
        values = np.zeros((1 + (kinds == FILLED).sum(), len(state["lowest"])))
        values[1:] = state["lowest"] + state["step"] * _unpacked(state["steps"]).T
        nodes = Nodes(roots, splits, np.array(state["first_places"]), places)
        return cls._among(nodes, values, state["levels"])
