"""The covariates in the forms that the grower and the router read."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from grf_kernels.arrays import Counts, Flags, Floats, Indices
from grf_kernels.presort import sort_by_rank
from grf_kernels.ranks import ROWS_PER_TASK, pack
from grf_kernels.records import Ranks, Training
from grf_pipeline.backends.base import Threads
from grf_pipeline.disk.spill import Bulky
from grf_pipeline.solvers.base import Splitting
from grf_pipeline.tables.covariates import Covariates

MOST_BYTES_BY_ROW = 2**31  # vectors of positions have 32 bits
PADDING = 3  # ranks are read four bytes at a time


def level_spans(covariates: Covariates) -> Counts:
    """Each covariate's part of a tree's `places`, (p, 2). It is empty unless categorical."""
    sizes = np.zeros(len(covariates.names), np.int64)
    for column in covariates.categorical:
        sizes[column] = len(covariates.levels[column]) + 1
    return np.column_stack([np.cumsum(sizes) - sizes, np.cumsum(sizes)])


def count_bits(covariates: Covariates, columns: Counts) -> Counts:
    """Of each column's ranks. A new value may rank one above all the levels."""
    return np.array([(len(covariates.levels[column]) + 1).bit_length() for column in columns])


def pack_ranks(
    ranks: Any, covariates: Covariates, columns: Counts, by_row: bool, threads: int = 1
) -> Ranks:
    """`ranks` has a line for each of `columns`."""
    widths, rows = (count_bits(covariates, columns) + 7) // 8, ranks.shape[1]
    offsets, size = np.cumsum(widths) - widths, rows * int(widths.sum())
    by_row, spans = by_row and size < MOST_BYTES_BY_ROW, level_spans(covariates)[columns]
    codes = spans[:, 1] - spans[:, 0]
    places = np.where(codes > 0, spans[:, 0], 0), codes
    layout = np.column_stack([widths, rows * offsets, size + offsets, *places])
    cells = np.zeros(size * (1 + by_row) + PADDING, np.uint8)
    packed = Ranks(cells, layout, rows, int(widths.sum()) * by_row)
    list(Threads(threads).map("", pack, range(0, rows, ROWS_PER_TASK), ranks, packed))
    return packed


@dataclass(frozen=True, eq=False)
class SortedCovariates(Bulky):
    """The covariates that may be split on."""

    columns: Counts  # their positions among all the covariates
    spans: Counts  # `level_spans` of all the covariates
    ranks: Ranks
    tied: Flags
    ordered: Flags
    order: Indices

    @classmethod
    def of(
        cls, covariates: Covariates, columns: Counts, ordered: Flags, threads: int
    ) -> "SortedCovariates":
        whole = len(columns) == len(covariates.names)
        ranks = covariates.ranks if whole else covariates.ranks[columns]
        order = np.empty((np.count_nonzero(ordered), ranks.shape[1]), np.uint32)

        def sort(task: tuple[int, Indices]) -> None:
            starts = np.zeros(len(covariates.levels[columns[task[0]]]) + 2, np.uint32)
            sort_by_rank(ranks[task[0]], starts, task[1])

        threads = threads if ranks.shape[1] > ROWS_PER_TASK else 1
        each: Any = partial(Threads(threads).map, "") if threads > 1 else map
        list(each(sort, list(zip(np.flatnonzero(ordered), order, strict=True))))
        tied = np.array(list(each(covariates.has_ties, columns.tolist())))
        packed = pack_ranks(ranks, covariates, columns, by_row=True, threads=threads)
        made = cls(columns, level_spans(covariates), packed, tied, ordered, order)
        return made.spill(covariates.large)

    def training(self, splitting: Splitting, weights: Floats) -> Training:
        lines = np.arange(len(self.columns), dtype=np.uint32)
        sorting = lines[self.ordered], lines[~self.ordered], self.order
        return Training(self.ranks, self.tied, *sorting, splitting.values, weights, splitting.visit)
