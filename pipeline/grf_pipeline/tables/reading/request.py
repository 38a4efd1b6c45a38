"""What a caller knows of a file before it is read."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from grf_pipeline.runtime.cautions import Warn
from grf_pipeline.runtime.errors import issue_warning
from grf_pipeline.runtime.locations import Location
from grf_pipeline.tables.columns import normalised_name
from grf_pipeline.tables.reading.row_filter import RowFilter


@dataclass(frozen=True)
class Request:
    """A data set's path, and how to read it.

    Parameters
    ----------
    path : A file, a folder of parts, a glob or a Delta table.
    names : Columns that it should have. They locate a header, and a workbook's sheet.
    labels : Columns whose text is never rewritten as numbers.
    decimal : The decimal mark, if the numbers may leave it in doubt.
    only_named : Whether columns that are not in `names` may be skipped.
    sheet : The sheet of a workbook.
    preview : Whether a doubtful sheet or decimal mark is guessed rather than refused.
    warn : Hears of rows that are left out.
    filter : Selects the rows. The others are as if they were not there.

    Examples
    --------
    >>> Request("trial.csv", ["id", "spend"], labels=["id"]).is_label("ID")
    True
    """

    path: Location
    names: Collection[str]
    labels: Collection[str] = ()
    decimal: str | None = None
    only_named: bool = False
    sheet: str | None = None
    preview: bool = False
    warn: Warn = issue_warning
    filter: RowFilter | None = None

    @cached_property
    def _names(self) -> set[str]:
        return set(map(normalised_name, [*self.names, *(self.filter.names if self.filter else ())]))

    @cached_property
    def _labels(self) -> set[str]:
        return set(map(normalised_name, self.labels))

    def is_named(self, column: str) -> bool:
        """Whether a column is among `names`, however it is spelt."""
        return normalised_name(column) in self._names

    def is_label(self, column: str) -> bool:
        """Whether a column is among `labels`, however it is spelt."""
        return normalised_name(column) in self._labels

    def selected(self, table: pa.Table) -> pa.Table:
        """The rows that any filter selects."""
        return self.filter.select(table) if self.filter else table

    def needed(self, columns: Iterable[str]) -> list[str]:
        """The columns to read. If a name is absent that is all, so that an error can list them."""
        columns = list(columns)
        named = list(filter(self.is_named, columns)) if self.only_named else []
        return named if len(named) >= len(self._names) > 0 else columns
