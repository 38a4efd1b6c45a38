"""Covariates as dense ranks. Forests use their order alone, so units cannot matter."""

import itertools
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from grf_kernels import encode
from grf_kernels.arrays import Counts, Flags, Floats, Indices
from grf_kernels.records import MISSING
from grf_pipeline.runtime.backend import Scratch, Threads
from grf_pipeline.runtime.cautions import Caution, Warn
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError, issue_warning
from grf_pipeline.runtime.mapping import allocate, to_disk
from grf_pipeline.runtime.spill import LARGE, Bulky
from grf_pipeline.tables import dates, kinds
from grf_pipeline.tables.columns import (
    are_plain_numbers,
    as_frame,
    require_finite,
    select,
    to_numbers,
)

MOST_COVARIATES = 20_000
CELLS_PER_TASK = 250_000
FEW_CELLS = 500
FEW_LEVELS = 1000  # not worth a file


def task_spans(count: int, length: int) -> list[tuple[int, int]]:
    """Spans of a table's columns or rows, each a task for a thread."""
    step = max(1, CELLS_PER_TASK // max(length, 1))
    return [(start, min(start + step, count)) for start in range(0, count, step)]


def _read_columns(frame: pd.DataFrame, values: Floats, warn: Warn) -> list[tuple[Any, ...]]:
    """Fill `values`, and return each column's kind, labels and day order."""
    if are_plain_numbers(frame):
        values[:] = frame.to_numpy(np.float64).T
        return [("number", [], None)] * len(values)
    described = []
    for (_, column), out in zip(frame.items(), values, strict=True):
        kind, out[:], labels, day_first = kinds.read_covariate(column, warn)
        described.append((kind, labels, day_first))
    return described


def _encode_columns(
    part: tuple[pd.DataFrame, Any], scratch: Scratch, large: bool, warn: Warn
) -> list[Any]:
    """Fill some columns' ranks, and return the levels, kind, labels and day order of each."""
    (frame, ranks), encoded = part, []
    with scratch.borrow() as buffers:
        values, counts = buffers.get("values", float, *ranks.shape), np.empty(len(ranks), np.int64)
        described = _read_columns(frame, values, warn)
        keys = buffers.get("keys", np.uint64, *ranks.shape)
        encode.make_keys(values, keys)
        keys.sort()
        order = buffers.get("order", np.uint32, len(frame))
        encode.rank_densely(values, keys, order, ranks, counts)
        for padded, count, details in zip(keys.view(float), counts, described, strict=True):
            levels, spilled = padded[:count], large and count > FEW_LEVELS
            encoded.append((to_disk(levels) if spilled else levels.copy(), *details))
    return encoded


@dataclass(frozen=True, eq=False)
class Covariates(Bulky):
    """A date's value is its day number, and a category's is its code."""

    names: list[str]
    named: bool  # whether the names came with the data
    ranks: NDArray[np.unsignedinteger[Any]]  # (p, n): 0 if missing, else 1 + position in levels
    levels: list[Floats]  # each column's distinct values, ascending
    kinds: list[kinds.Kind]
    labels: list[list[str]]  # of each category's codes 1, 2, …; empty for other kinds
    day_first: dict[str, bool] = field(default_factory=dict)  # of the dates whose text showed it

    @classmethod
    def encode(cls, frame: pd.DataFrame, context: Context) -> "Covariates":
        if frame.shape[1] > MOST_COVARIATES:
            raise InputError(f"There are over {MOST_COVARIATES:,} covariates. Choose fewer.")
        large, shape = frame.size > LARGE, (frame.shape[1], len(frame))
        ranks = allocate(shape, np.min_scalar_type(len(frame)), large)
        parts = [(frame.iloc[:, start:end], ranks[start:end]) for start, end in task_spans(*shape)]
        notes: list[Caution] = []  # the threads' warnings, to be passed on in a fixed order
        tasks = Threads(context.threads).map(_encode_columns, parts, Scratch(), large, notes.append)
        encoded = list(itertools.chain.from_iterable(tasks))
        for note in sorted(notes):
            context.warn(note)
        levels, column_kinds, labels, orders = ([column[i] for column in encoded] for i in range(4))
        names = frame.columns.tolist()
        day_first = {names[j]: order for j, order in enumerate(orders) if order is not None}
        if (narrowest := np.min_scalar_type(max(map(len, levels), default=0))) != ranks.dtype:
            wide, ranks = ranks, allocate(shape, narrowest, large)
            ranks[:] = wide
        table = cls(names, frame.attrs["named"], ranks, levels, column_kinds, labels, day_first)
        return table.spill(large)

    @cached_property
    def is_category(self) -> Flags:
        return np.array([kind == "category" for kind in self.kinds], bool)

    @cached_property
    def categorical(self) -> list[int]:
        return np.flatnonzero(self.is_category).tolist()

    @cached_property
    def is_complete(self) -> Flags:
        """Whether each column is free of blanks."""
        return self.ranks.min(axis=1) != MISSING

    def decoded(self, column: int, values: Floats) -> pd.Series:
        """A column's encoded values as the user would give them."""
        if self.kinds[column] == "category":
            labels = self.labels[column]
            categories = pd.Categorical.from_codes(np.nan_to_num(values).astype(int) - 1, labels)
            return pd.Series(categories.reorder_categories(sorted(labels)))
        if self.kinds[column] == "date":
            return pd.Series(pd.to_datetime(values, unit="D").round("s"))
        return pd.Series(values)

    @property
    def varies(self) -> bool:
        """Whether any column differs between the rows."""
        return bool(np.ptp(self.ranks, axis=1).any())

    @cached_property
    def level_counts(self) -> Counts:
        return np.array(list(map(len, self.levels)), np.int64)

    def take(self, rows: Counts) -> "Covariates":
        return replace(self, ranks=np.ascontiguousarray(self.ranks[:, rows]))

    def beside(self, other: "Covariates") -> "Covariates":
        lists = ("names", "levels", "kinds", "labels")
        joined = {key: getattr(self, key) + getattr(other, key) for key in lists}
        joined["day_first"] = other.day_first | self.day_first
        return replace(self, ranks=np.vstack([self.ranks, other.ranks]), **joined)

    def column(self, column: int, rows: Any = slice(None)) -> Floats:
        """One covariate's values in the training rows."""
        ranks, levels = self.ranks[column][rows].astype(np.int64), self.levels[column]
        values = levels.take(ranks - 1) if len(levels) else np.empty(len(ranks))
        values[ranks == MISSING] = np.nan
        return values

    def values(self, rows: Any = slice(None)) -> Floats:
        """The training rows' own values, (rows, p)."""
        values = np.empty((len(np.arange(self.ranks.shape[1])[rows]), len(self.names)))
        for column in range(len(self.names)):
            values[:, column] = self.column(column, rows)
        return values

    def features(self) -> Floats:
        """`values` for other libraries' models, with an indicator for each level of a category."""
        columns = [
            self.ranks[column, :, None] == levels if kind == "category" else self.column(column)
            for column, (kind, levels) in enumerate(zip(self.kinds, self.levels, strict=True))
        ]
        return np.column_stack(columns).astype(float)

    @cached_property
    def _codes(self) -> list[dict[str, int]]:
        return [{label: code for code, label in enumerate(own, 1)} for own in self.labels]

    def _match_few(self, data: Any) -> Floats | None:
        """For a few rows that are spelt as in training. Selecting from pandas would take longer."""
        if not isinstance(data, pd.DataFrame) or data.size > FEW_CELLS:
            return None
        positions = {name: position for position, name in enumerate(data.columns.tolist())}
        if len(positions) < data.shape[1] or not positions.keys() >= set(self.names):
            return None
        values = np.empty((len(data), len(self.names)), order="F")
        for row, cells in enumerate(data.to_numpy(object).tolist()):
            for column, name in enumerate(self.names):
                cell, kind = cells[positions[name]], self.kinds[column]
                if kind == "category" and isinstance(cell, str):
                    cell = self._codes[column].get(cell)
                elif kind == "date" and isinstance(cell, pd.Timestamp):
                    cell = float(dates.day_numbers(cell.asm8))
                elif kind != "number":
                    return None
                if not isinstance(cell, int | float):
                    return None
                values[row, column] = cell
        return values

    def match(self, data: Any, warn: Warn = issue_warning) -> Floats:
        """New rows' values, (rows, p): by name if both tables have names, else by position."""
        if self.named and (values := self._match_few(data)) is not None:
            return values
        frame = as_frame(data, "x")
        if self.named and frame.attrs["named"]:
            frame = select(frame, self.names)
        elif self.names and frame.shape[1] != len(self.names):
            raise InputError(
                f"X has {frame.shape[1]} features, but the model is expecting {len(self.names)} "
                "features as input. Pass a table with one row per query and the same columns."
            )
        if set(self.kinds) == {"number"} and are_plain_numbers(frame):
            return np.array(frame, np.float64, order="F")
        values = np.empty((len(frame), len(self.names)), order="F")
        for column in range(len(self.names)):
            values[:, column] = self.read(column, frame.iloc[:, column], warn)
        return values

    def read(self, column: int, cells: pd.Series, warn: Warn) -> Floats:
        """New values of one covariate."""
        if self.kinds[column] == "category":
            return kinds.to_level_codes(cells, self.labels[column])
        if self.kinds[column] == "date":
            return dates.to_days(self.date_reader(column, warn).read(cells))
        return to_numbers(cells)

    def date_reader(self, column: int, warn: Warn) -> dates.DateReader:
        """Reads new dates of one covariate in the order that training found.

        A two-digit year may reach as far as the training dates do, short of stand-ins for "never".
        """
        levels, today = self.levels[column], dates.today()
        latest = levels[levels < today + 50 * dates.YEAR].max(initial=today)
        return dates.DateReader(self.day_first.get(self.names[column]), float(latest), warn)

    def show(self, column: int, value: float) -> Any:
        """A value as the user knows it."""
        if self.kinds[column] == "category":
            return self.labels[column][int(value) - 1] if value >= 1 else "blank"
        if self.kinds[column] == "date" and np.isfinite(value):
            return dates.show_date(value)
        return float(value)

    def position(self, name: str) -> int:
        names = pd.DataFrame([range(len(self.names))], columns=self.names)
        return int(select(names, [name]).iloc[0, 0])

    def quantiles(self, column: int, levels: Any) -> Any:
        """Observed values of one column; NaN if it has none."""
        counts = np.cumsum(np.bincount(self.ranks[column], minlength=2)[1:])
        ranks = np.searchsorted(counts, np.multiply(levels, counts[-1]))
        return np.append(self.levels[column], np.nan)[ranks]

    def commonest(self, column: int) -> Floats:
        """A category's codes, by falling frequency."""
        counts = np.bincount(self.ranks[column], minlength=2)[1:]
        return np.argsort(-counts, kind="stable").astype(float) + 1

    def typical(self) -> Floats:
        """Each column's median, or commonest level."""
        typical = [
            self.commonest(column)[0] if kind == "category" else self.quantiles(column, 0.5)
            for column, kind in enumerate(self.kinds)
        ]
        return np.array(typical)

    def outside(self, values: Floats) -> Flags:
        ends = np.full((len(self.names), 2), np.nan)
        for column, levels in enumerate(self.levels):
            if len(levels) and self.kinds[column] != "category":
                ends[column] = levels[[0, -1]]
        return np.any((values < ends[:, 0]) | (values > ends[:, 1]), axis=1)

    def require_complete(self, values: Floats) -> None:
        """For methods that compute with the covariates' values, not just their order."""
        for name, kind, column in zip(self.names, self.kinds, values.T, strict=True):
            if kind == "category":
                raise InputError(
                    f"The covariate {name!r} is categorical, and this method needs numbers. "
                    "Use a forest, or leave the column out."
                )
            require_finite(column, name, "covariate")

    def coded_alike(self, values: Floats) -> "Covariates":
        """Other rows among these levels. A new value counts as the next one up, or the highest."""
        ranks = np.minimum(self.rank(values), self.level_counts[:, None].astype(np.uint32))
        return replace(self, ranks=ranks.astype(self.ranks.dtype))

    def rank(self, values: Floats) -> Indices:
        """Ranks (p, rows) such that value ≤ levels[t − 1] exactly when rank ≤ t."""
        ranks = np.empty(values.shape[::-1], np.uint32)
        for column, levels in enumerate(self.levels):
            cells = values[:, column]
            if self.kinds[column] == "category":
                ranks[column] = np.nan_to_num(cells)
                continue
            order = np.argsort(cells)  # a search in order stays in cache
            ranks[column, order] = np.searchsorted(levels, cells[order]) + 1
            ranks[column, np.isnan(cells)] = MISSING
        return ranks
