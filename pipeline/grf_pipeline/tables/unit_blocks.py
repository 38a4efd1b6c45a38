"""A table regrouped into *blocks*, each of which has all the rows of its units."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grf_kernels.arrays import Counts
from grf_pipeline.runtime.context import Context
from grf_pipeline.tables.partitions import (
    LABELS,
    Arrays,
    Partition,
    PartitionedTable,
)
from grf_pipeline.tables.sample import scrambled
from grf_pipeline.tables.shuffle import TO, shuffle
from grf_pipeline.tables.whole_table import AnyTable

_BY_COLUMN = "covariates", "controls"  # ranks, whose rows are on the last axis


def _rows_first(arrays: Arrays) -> Arrays:
    """Its own inverse."""
    return {
        name: np.ascontiguousarray(own.T) if name in _BY_COLUMN else own
        for name, own in arrays.items()
    }


def _start(start: int) -> Arrays:
    return {"start": start}


def _addressed(partition: Partition, keys: tuple[str, ...], count: int) -> Arrays:
    arrays = partition.arrays
    blocks = scrambled(arrays[LABELS][:, 0]) % np.uint64(count)
    sent = {key: arrays[key] for key in keys if key in arrays}
    return _rows_first(sent) | {TO: blocks.astype(np.int32)}


def _numbered(partition: Partition) -> Arrays:
    return {"position": partition.arrays["start"] + np.arange(len(partition.sample))}


def _returning(block: Partition, keys: tuple[str, ...], edges: Counts) -> Arrays:
    sent = {key: block.arrays[key] for key in (*keys, "position") if key in block.arrays}
    return _rows_first(sent) | {TO: edges.searchsorted(sent["position"], "right") - 1}


def _opened(part: list[Arrays]) -> Arrays:
    return _rows_first({name: own for name, own in part[0].items() if name != TO})


def _in_order(part: list[Arrays]) -> Arrays:
    order = np.argsort(part[0]["position"])
    return _opened([{name: own[order] for name, own in part[0].items()}])


@dataclass(frozen=True)
class Regrouping:
    """Carries arrays by row, as layers, from a table to its blocks and back."""

    table: PartitionedTable
    context: Context

    def _moved(self, parts: list[Any], finish: Any) -> list[Any]:
        context = self.table.here(self.context)
        moved = shuffle(parts, context, "Regrouping by unit")
        return context.store(finish, [[own] for own in moved])

    def sent(self, *keys: str) -> list[Any]:
        """A layer of the blocks, with those of these arrays that the table has."""
        count = len(self.table.edges) - 1
        return self._moved(self.table.store(self.context, _addressed, keys, count), _opened)

    def blocks(self) -> PartitionedTable:
        """Each has its rows' samples and labels, and their "position" in the table."""
        table, context = self.table, self.table.here(self.context)
        table = table.with_layer(context.store(_start, table.edges[:-1].tolist()))
        numbered = replace(self, table=table.derive(context, _numbered))
        keys = *_BY_COLUMN, *table.core.roles, "sample_weight", "keys", "anchors", "in_core"
        return replace(table, layers=[numbered.sent(*keys, LABELS, "position")])

    def returned(self, blocks: AnyTable, *keys: str) -> list[Any]:
        """A layer of the table, with those of these arrays that the blocks have."""
        parts = blocks.store(self.context, _returning, keys, self.table.edges)
        return self._moved(parts, _in_order)
