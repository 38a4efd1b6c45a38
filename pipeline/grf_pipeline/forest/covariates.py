"""The covariates in the forms that the grower and the router read."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from grf_kernels.arrays import Counts, Flags, Floats, Indices
from grf_kernels.encode import find_ties
from grf_kernels.presort import sort_by_rank
from grf_kernels.ranks import ROWS_PER_TASK, pack
from grf_kernels.records import Ranks, Training
from grf_pipeline.backends.base import Threads
from grf_pipeline.disk.spill import Bulky, allocate
from grf_pipeline.solvers.base import Splitting
from grf_pipeline.tables.covariates import Covariates, column_groups

MOST_BYTES_BY_ROW = 2**31  # vectors of positions have 32 bits
PADDING = 3  # ranks are read four bytes at a time


def level_spans(covariates: Covariates) -> Counts:
    """Each covariate's part of a tree's `places`, (p, 2). It is empty unless categorical."""
    sizes = np.zeros(len(covariates.names), np.int64)
    sizes[covariates.categorical] = covariates.level_counts[covariates.categorical] + 1
    return np.column_stack([np.cumsum(sizes) - sizes, np.cumsum(sizes)])


def count_bits(covariates: Covariates, columns: Counts) -> Counts:
    """Of each column's ranks. A new value may rank one above all the levels."""
    return np.frexp(covariates.level_counts[columns] + 1)[1].astype(np.int64)


def pack_ranks(
    ranks: Any, covariates: Covariates, columns: Counts, kept: bool, threads: int = 1
) -> Ranks:
    """`ranks` has a line for each of `columns`. Those `kept` for growing get a copy by row too."""
    widths, rows = (count_bits(covariates, columns) + 7) // 8, ranks.shape[1]
    offsets, size = np.cumsum(widths) - widths, rows * int(widths.sum())
    by_row, spans = kept and size < MOST_BYTES_BY_ROW, level_spans(covariates)[columns]
    codes = spans[:, 1] - spans[:, 0]
    places = np.where(codes > 0, spans[:, 0], 0), codes
    layout = np.column_stack([widths, rows * offsets, size + offsets, *places])
    cells = allocate((size * (1 + by_row) + PADDING,), np.uint8, covariates.large and kept)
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
        counts, rows = covariates.level_counts[columns], ranks.shape[1]
        order = allocate((np.count_nonzero(ordered), rows), np.uint32, covariates.large)
        lines = dict(zip(np.flatnonzero(ordered).tolist(), order, strict=True))
        # A tree may merge a category's levels.
        tied = (counts < rows) | np.isin(columns, covariates.categorical)

        def survey(group: slice) -> None:
            find_ties(ranks[group], np.empty(counts[group].max() + 1, bool), tied[group])
            for line in lines.keys() & range(len(ranks))[group]:
                sort_by_rank(ranks[line], np.zeros(counts[line] + 2, np.uint32), lines[line])

        list(Threads(threads).map("", survey, column_groups(*ranks.shape)))
        packed = pack_ranks(ranks, covariates, columns, kept=True, threads=threads)
        made = cls(columns, level_spans(covariates), packed, tied, ordered, order)
        return made.spill(covariates.large)

    def training(self, splitting: Splitting, weights: Floats) -> Training:
        lines = np.arange(len(self.columns), dtype=np.uint32)
        sorting = lines[self.ordered], lines[~self.ordered], self.order
        return Training(self.ranks, self.tied, *sorting, splitting.values, weights, splitting.visit)
