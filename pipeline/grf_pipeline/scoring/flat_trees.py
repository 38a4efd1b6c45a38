"""A forest as nothing but its splits and its leaves' means, and how that is stored in few bytes."""

import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from grf_kernels.alpha.flat import TILE, Nodes, add_leaf_values
from grf_kernels.arrays import Floats, Indices
from grf_kernels.records import COLUMN, EMPTY_LEAF, LEAF, LEFT, THRESHOLD
from grf_pipeline.runtime.checkpoints import State
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.weightings.forest.blocks import TreeBlock
from grf_pipeline.weightings.forest.covariates import level_spans

SPLIT, FILLED, EMPTY = range(3)  # the stored kinds of node


class Precision(NamedTuple):
    cuts: int  # the most that one covariate keeps
    steps: int  # between the lowest and the highest of a statistic's leaf means


def _cuts_of(splits: Indices, covariates: Covariates) -> Floats:
    """Thresholds as values. NaN lets no value go left."""
    tables = [np.concatenate([[np.nan], levels, [np.inf]]) for levels in covariates.levels]
    sizes, columns = np.array(list(map(len, tables))), splits[:, COLUMN] >> 1
    ranks = splits[:, THRESHOLD].astype(np.int64) + (splits[:, COLUMN] & 1)
    at = (np.cumsum(sizes) - sizes)[columns] + np.minimum(ranks, sizes[columns] - 1)
    return np.where(covariates.is_category[columns], ranks, np.concatenate(tables)[at])


def _snapped(cuts: Floats, most: int) -> Floats:
    """Each moved to the nearest of their quantiles, which crowd where the trees often split."""
    ordered = np.sort(cuts)
    if len(np.unique(ordered)) <= most:
        return cuts
    kept = np.unique(ordered[np.linspace(0, len(cuts) - 1, most).astype(int)])
    places = ordered.searchsorted(kept)
    return kept[((places[1:] + places[:-1]) / 2).searchsorted(ordered.searchsorted(cuts))]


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
        splits, spans = np.vstack([own.arrays.splits for own in blocks]), level_spans(covariates)
        joined = Nodes(
            np.concatenate(roots),
            np.column_stack([splits[:, COLUMN], np.vstack(children)]),
            _cuts_of(splits, covariates),
            np.where(covariates.is_category, spans[:, 0], -1),
            np.vstack([block.places for block in blocks]),
        )
        return cls(joined, np.vstack(means))

    def __len__(self) -> int:
        return len(self.nodes.roots)

    def take(self, trees: slice) -> "FlatTrees":
        roots, places = self.nodes.roots[trees].copy(), self.nodes.places[trees].copy()
        return FlatTrees(self.nodes._replace(roots=roots, places=places), self.values)

    def sums(self, points: Floats) -> Floats:
        """Over the trees, (rows, statistics)."""
        out, tile = np.zeros((len(points), self.values.shape[1])), np.empty((4, TILE), np.uint32)
        add_leaf_values(self.nodes, self.values, np.ascontiguousarray(points), tile, out)
        return out

    def _by_level(self) -> Indices:
        """The roots, then their children, and so on. In that order a node needs no pointers."""
        levels = [self.nodes.roots]
        while len(inner := levels[-1][levels[-1] < LEAF]):
            levels.append(self.nodes.splits[inner, 1:].ravel())
        return np.concatenate(levels)

    def state(self, precision: Precision) -> State:
        """Leaf means are rounded up or down by lot, so that their errors cancel among the trees."""
        order = self._by_level()
        kinds = np.select([order < LEAF, order == LEAF + EMPTY_LEAF], [SPLIT, EMPTY], FILLED)
        columns, cuts = (own[order[kinds == SPLIT]] for own in self.nodes[1:3])
        columns, finite = columns[:, 0], np.flatnonzero(np.isfinite(cuts))
        finite = finite[np.argsort(columns[finite] >> 1, kind="stable")]
        for own in np.split(finite, np.flatnonzero(np.diff(columns[finite] >> 1)) + 1):
            cuts[own] = _snapped(cuts[own], precision.cuts)
        distinct, cut_numbers = np.unique(cuts, return_inverse=True)
        values = self.values[order[kinds == FILLED] - LEAF]
        lowest, highest = (
            (values.min(axis=0), values.max(axis=0)) if len(values) else self.values[[0, 0]]
        )
        step = (highest - lowest) / precision.steps
        lots = np.random.default_rng(0).random(values.shape)
        steps = np.floor((values - lowest) / np.where(step > 0, step, 1) + lots)
        return {
            "kinds": _packed(kinds),
            "columns": _packed(columns),
            "cuts": distinct,
            "cut_numbers": _packed(cut_numbers),
            "first_places": self.nodes.first_places,
            "places": _packed(self.nodes.places),
            "lowest": lowest,
            "step": step,
            "steps": _packed(steps.clip(0, precision.steps).T),
        }

    @classmethod
    def restore(cls, state: State) -> "FlatTrees":
        kinds, places = _unpacked(state["kinds"]), _unpacked(state["places"])
        leaves = LEAF + np.where(kinds == FILLED, np.cumsum(kinds == FILLED), EMPTY_LEAF)
        numbers = np.where(kinds == SPLIT, np.cumsum(kinds == SPLIT) - 1, leaves).astype(np.uint32)
        roots, children = np.split(numbers, [len(places)])
        splits = np.column_stack([_unpacked(state["columns"]), children.reshape(-1, 2)])
        cuts = state["cuts"][_unpacked(state["cut_numbers"])]
        values = np.zeros((1 + (kinds == FILLED).sum(), len(state["lowest"])))
        values[1:] = state["lowest"] + state["step"] * _unpacked(state["steps"]).T
        return cls(Nodes(roots, splits, cuts, np.array(state["first_places"]), places), values)
