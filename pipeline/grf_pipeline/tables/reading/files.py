"""Read a file, a folder of parts, a glob or a Delta table, whole or in batches."""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace

import pandas as pd
import pyarrow as pa

from grf_pipeline.runtime.errors import InputError, fields_of, issue_warning
from grf_pipeline.runtime.locations import Location, is_url, open_location
from grf_pipeline.tables.reading.delta import DeltaSnapshot
from grf_pipeline.tables.reading.listing import DELTA_LOG, is_file
from grf_pipeline.tables.reading.parts import Part, list_parts
from grf_pipeline.tables.reading.reader import Reader, RowGroups, reading
from grf_pipeline.tables.reading.request import Request

CELLS_PER_BATCH = 5_000_000


def digest_of(part: Part) -> bytes:
    """Its SHA-256, then its partition values."""
    with reading(part.name), part.stored() as stream:
        digest = hashlib.file_digest(stream, "sha256").digest()
    return digest + (json.dumps(part.keys).encode() if part.keys else b"")


def combined_digest(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(digests)).hexdigest()


class Source(Request):
    """A data set to read. It takes the parameters of `Request`, and is listed only once.

    A frame's attrs say what its file knew. "index" lists a stored pandas index, and "composite"
    the struct, list and binary columns that were skipped. "text" says that the file has no types
    of its own, and "sheet" names the sheet that was read, if there were several.
    """

    @functools.cached_property
    def _contents(self) -> list[Part] | DeltaSnapshot:
        system, path = open_location(self.path)
        with reading(self.path):
            if not is_file(system, path) and system.isdir(f"{path}/{DELTA_LOG}"):
                return DeltaSnapshot(str(self.path) if is_url(self.path) else path)
            if parts := list_parts(system, path):
                return self._that_may_match(parts)
            raise InputError("there is no such file, or no data file in it. Check the path.")

    def _that_may_match(self, parts: list[Part]) -> list[Part]:
        """A part that the filter rules out by its folders' names is never opened."""
        if not self.filter:
            return parts
        possible = self.filter.may_select([part.keys for part in parts])
        if not any(possible):
            raise InputError(self._why_empty)
        return list(itertools.compress(parts, possible))

    @property
    def _why_empty(self) -> str:
        if self.filter:
            return f"{self.filter.key} selects no rows. Check its values, and their letter case."
        return "the file is empty: it has no rows of data."

    def stored_bytes(self) -> int:
        """The size of its parts. A zip's members count as they unpack."""
        contents = self._contents
        return sum(part.size for part in contents) if isinstance(contents, list) else contents.size

    def fingerprint(self) -> str:
        """SHA-256 over the SHA-256 and the partition values of each part."""
        if isinstance(self._contents, DeltaSnapshot):
            return self._contents.fingerprint()
        return combined_digest(map(digest_of, self._contents))

    @property
    def parts(self) -> list[Part]:
        """A Delta table lists none."""
        return self._contents if isinstance(self._contents, list) else []

    @functools.cached_property
    def row_groups(self) -> tuple[Reader, list[RowGroups]] | None:
        """If it is all Parquet: a reader that a task can take, and the groups to read."""
        request = replace(Request(**fields_of(self, Request)), warn=issue_warning)
        groups = (reader := Reader(request, CELLS_PER_BATCH)).row_groups(self.parts)
        return (reader, groups) if groups else None

    def count_rows(self) -> int | None:
        """None, unless the files say how many there are. A filter may select fewer."""
        return self.row_groups and sum(own.rows for own in self.row_groups[1])

    def batches(self, cells: float | None = None, first_rows: int = 0) -> Iterator[pd.DataFrame]:
        """Consecutive rows, in frames of about this many cells. The first has at least so many."""
        reader, pending, held, rows = Reader(self, CELLS_PER_BATCH), list[pa.Table](), 0, 0
        for table in reader.tables(self._contents):
            pending.append(table)
            held, rows = held + table.num_rows * table.num_columns, rows + len(table)
            if held >= (cells or CELLS_PER_BATCH / 2) and rows >= first_rows:
                held = 0
                yield reader.drain(pending)
        if held:
            yield reader.drain(pending)
        elif not rows:
            raise InputError(f"{self.path}: {self._why_empty}")

    def read(self) -> pd.DataFrame:
        """All the rows."""
        return next(self.batches(float("inf")))


def fingerprint(path: Location) -> str:
    """`Source.fingerprint` of whatever is at a path."""
    return Source(path, ()).fingerprint()
