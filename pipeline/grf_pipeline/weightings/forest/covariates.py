"""The covariates in the forms that the grower and the router read."""

from dataclasses import dataclass

import numpy as np

from grf_kernels.arrays import Counts, Flags, Floats, Indices
from grf_kernels.encode import find_ties
from grf_kernels.grow.dummies import PER_WORD, set_flags
from grf_kernels.grow.presort import sort_by_rank
from grf_kernels.grow.state import Training
from grf_kernels.ranks import pack_by_column, pack_by_row
from grf_kernels.records import Ranks
from grf_pipeline.runtime.backend import Threads
from grf_pipeline.runtime.mapping import allocate
from grf_pipeline.runtime.spill import Bulky
from grf_pipeline.solvers.base import Splitting
from grf_pipeline.tables.covariates import Covariates, task_spans
from grf_pipeline.weightings.base import Queries

MOST_BYTES_BY_ROW = 2**31  # vectors of positions have 32 bits
FEWEST_DUMMIES = 4
MOST_PER_CANDIDATE = 20  # columns; a node sums all the dummies, whether or not it draws them
PADDING = 3  # ranks are read four bytes at a time


def level_spans(covariates: Covariates) -> Counts:
    """Each covariate's part of a tree's `places`, (p, 2). It is empty unless categorical."""
    sizes = np.zeros(len(covariates.names), np.int64)
    sizes[covariates.categorical] = covariates.level_counts[covariates.categorical] + 1
    return np.column_stack([np.cumsum(sizes) - sizes, np.cumsum(sizes)])


def count_bits(covariates: Covariates, columns: Counts) -> Counts:
    """Of each column's ranks. A new value may rank one above all the levels."""
    return np.frexp(covariates.level_counts[columns] + 1)[1].astype(np.int64)


def find_dummies(covariates: Covariates, columns: Counts, mtry: int) -> Flags:
    """The complete numeric columns of two values, if there are enough to be worth their flags."""
    dummy = (covariates.level_counts[columns] == 2) & ~covariates.is_category[columns]
    if dummy.sum() >= FEWEST_DUMMIES:
        dummy &= covariates.is_complete[columns]
    return dummy & (dummy.sum() >= FEWEST_DUMMIES and len(columns) <= MOST_PER_CANDIDATE * mtry)


def _lay_out(covariates: Covariates, columns: Counts, rows: int, by_row: bool) -> Ranks:
    """Room for these columns. Only the grower's copy, `by_row`, is kept for long."""
    widths = (count_bits(covariates, columns) + 7) // 8
    offsets, record = np.cumsum(widths) - widths, int(widths.sum())
    spans, size = level_spans(covariates)[columns], rows * record
    codes, copies = spans[:, 1] - spans[:, 0], 1 + (by_row and size < MOST_BYTES_BY_ROW)
    places = np.where(codes > 0, spans[:, 0], 0), codes
    layout = np.column_stack([widths, rows * offsets, size + offsets, *places])
    cells = allocate((size * copies + PADDING,), np.uint8, by_row and covariates.large)
    return Ranks(cells, layout, rows, record * (copies - 1))


def rank_queries(covariates: Covariates, queries: Queries) -> Ranks:
    if queries.coded is not None:
        ranks, first = queries.coded.ranks, 0
    elif queries.span:
        ranks, first = covariates.ranks, queries.span.start
    elif queries.rows is not None:
        ranks, first = covariates.ranks.take(queries.rows, axis=1), 0
    else:
        assert queries.points is not None
        ranks, first = covariates.rank(queries.points), 0
    packed = _lay_out(covariates, np.arange(len(ranks)), len(queries), by_row=False)
    pack_by_column((0, len(ranks)), ranks, first, packed)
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
    bits: Counts
    flags: Indices

    @classmethod
    def of(
        cls, covariates: Covariates, columns: Counts, ordered: Flags, dummy: Flags, threads: int
    ) -> "SortedCovariates":
        whole = len(columns) == len(covariates.names)
        ranks = covariates.ranks if whole else covariates.ranks[columns]
        counts, rows = covariates.level_counts[columns], ranks.shape[1]
        order = allocate((int(ordered.sum()), rows), np.uint32, covariates.large)
        orders = dict(zip(np.flatnonzero(ordered).tolist(), order, strict=True))
        # A tree may merge a category's levels.
        tied = (counts < rows) | covariates.is_category[columns]

        packed = _lay_out(covariates, columns, rows, by_row=True)

        def prepare(span: tuple[int, int]) -> None:
            part = slice(*span)
            find_ties(ranks[part], np.empty(counts[part].max() + 1, bool), tied[part])
            pack_by_column(span, ranks, 0, packed)
            for column in orders.keys() & range(*span):
                sort_by_rank(ranks[column], np.zeros(counts[column] + 2, np.uint32), orders[column])

        list(Threads(threads).map(prepare, task_spans(len(ranks), rows)))
        if packed.record:
            list(Threads(threads).map(pack_by_row, task_spans(rows, len(ranks)), ranks, packed))
        bits, words = np.where(dummy, dummy.cumsum() - 1, -1), -(-dummy.sum() // PER_WORD)
        flags = np.empty((words, rows), np.uint32)
        list(Threads(threads).map(set_flags, range(words), ranks, dummy.nonzero()[0], flags))
        made = cls(columns, level_spans(covariates), packed, tied, ordered, order, bits, flags)
        return made.spill(covariates.large)

    def training(self, splitting: Splitting, weights: Floats) -> Training:
        lines, lined = np.arange(len(self.columns), dtype=np.uint32), self.bits < 0
        return Training(
            self.ranks,
            self.tied,
            lined=lines[lined],
            ordered=lines[self.ordered],
            unordered=lines[lined & ~self.ordered],
            bits=self.bits,
            flags=self.flags,
            order=self.order,
            values=splitting.values,
            weights=weights,
            visit=splitting.visit,
        )
