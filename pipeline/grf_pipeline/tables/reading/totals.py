"""Rows of totals below a table, which are no observations."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from grf_kernels.arrays import Floats
from grf_pipeline.runtime.cautions import Caution, Warn
from grf_pipeline.runtime.errors import InputError

_LABEL = re.compile(
    r"(?:(?:grand |sub-?)?total(?:s|e|es|t)?|totaal|sum(?:me|a)?|gesamt\w*|average|mean"
    r"|合計|合计|総計)(?:[ :].{0,20})?",
    re.IGNORECASE,
)
COLUMNS_SEEN, ROWS_SEEN, MOST_TOTAL_ROWS = 30, 100, 3


def _numbers(column: Any) -> Floats:
    """NaN for whatever is no number."""
    if pa.types.is_temporal(column.type):
        return np.full(len(column), np.nan)
    cells = column.to_numpy(zero_copy_only=False)
    return np.asarray(pd.to_numeric(cells, errors="coerce"), np.float64)


def _count_labelled(cells: list[list[Any]]) -> int:
    """How many of the last rows are called Total or the like, where that is no ordinary value."""
    for column in cells:
        count = 0
        for cell in reversed(column[-MOST_TOTAL_ROWS:]):
            if not (isinstance(cell, str) and _LABEL.fullmatch(cell) and column.count(cell) == 1):
                break
            count += 1
        if 0 < count < len(column):
            return count
    return 0


def _count_summaries(tables: Iterable[pa.Table], last: Floats) -> Any:
    """For each of the `last` rows, how many cells are the sum of those above; and their mean."""
    sums, counts = -np.nansum(last, axis=0), -np.isfinite(last).sum(axis=0)
    for table in tables:
        for position, values in enumerate(map(_numbers, table.columns[:COLUMNS_SEEN])):
            sums[position] += np.nansum(values)
            counts[position] += np.isfinite(values).sum()
    # A sheet shows rounded cells, but sums the exact ones.
    return [
        (np.isclose(last, summary, rtol=1e-3, atol=0) & (last != 0)).sum(axis=1)
        for summary in (sums, sums / np.maximum(counts, 1))
    ]


def _count_totals(tail: pa.Table, whole: Callable[[], Iterable[pa.Table]]) -> int:
    """How many of the last rows are totals. Only a row that stands out costs a pass over all."""
    columns = tail.columns[:COLUMNS_SEEN]
    if len(tail) < 3 or not columns:
        return 0
    cells = [column.to_numpy(zero_copy_only=False).tolist() for column in columns]
    labelled = _count_labelled(cells)
    count = labelled or 1
    values = np.column_stack([_numbers(column) for column in columns])
    sizes = np.abs(np.nan_to_num(values, posinf=0, neginf=0))
    usual = sizes[:-count].max(axis=0)
    outsized = ((sizes[-count:] > 2 * usual) & (usual > 0)).any()
    if not (labelled or outsized):
        return 0
    with np.errstate(invalid="ignore"):  # infinite cells
        sums, means = _count_summaries(whole(), values[-count:])
    filled = np.isfinite(values[-count:]).sum(axis=1)
    if not labelled:
        return int(sums[0] >= min(2, filled[0]) and 2 * sums[0] >= filled[0] and len(columns) > 1)
    if ((sums > 0) & outsized | (2 * (sums + means) > filled)).all():
        return labelled
    if outsized:
        raise InputError(
            "The last row is named like a row of totals, but does not hold the sums of the rows "
            "above. Remove it, or move it up if it is an observation."
        )
    return 0


def without_totals(
    read: Callable[[], Iterator[pa.Table]], name: str, warn: Warn
) -> Iterator[pa.Table]:
    """A part's rows, less any totals at their end. Each call of `read` starts from the top."""
    held: list[pa.Table] = []  # the last table, and enough before it to make up a tail
    complete = True
    for table in read():
        held.append(table)
        while sum(map(len, held[1:])) >= ROWS_SEEN:
            complete = False
            yield held.pop(0)
    if not held:
        return
    rest = pa.concat_tables(held)
    tail = rest.slice(max(0, len(rest) - ROWS_SEEN))
    if count := _count_totals(tail, (lambda: held) if complete else read):
        warn(
            Caution(
                "totals_left_out",
                f"{name}: left out the last {count} row(s), which hold totals of the rows above.",
            )
        )
    yield rest.slice(0, len(rest) - count)
