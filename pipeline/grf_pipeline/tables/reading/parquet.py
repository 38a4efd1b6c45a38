"""Parquet files, with the types that their writers meant."""

import base64
from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet

ROWS_WORTH_THREADS = 50_000  # in a row group. With fewer, threads mostly wait for the stream


class ParquetPart:
    """One open Parquet file. Its stream needs random access."""

    def __init__(self, stream: IO[bytes]) -> None:
        # Spark's INT96 timestamps wrap around as nanoseconds outside the years 1677 to 2262.
        self._file = pyarrow.parquet.ParquetFile(
            stream, buffer_size=1 << 20, pre_buffer=False, coerce_int96_timestamp_unit="us"
        )
        self.schema = self._file.schema_arrow

    def categories(self) -> set[str]:
        """The columns of numbers that were written as categories. Arrow restores only text ones."""
        if not (stored := (self._file.metadata.metadata or {}).get(b"ARROW:schema")):
            return set()
        written = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored)))
        return {
            name
            for name, kind in zip(written.names, written.types, strict=True)
            if pa.types.is_dictionary(kind)
            and (pa.types.is_integer(kind.value_type) or pa.types.is_floating(kind.value_type))
        }

    def blank_columns(self) -> set[str]:
        """Those in which the file's statistics show no value."""
        metadata = self._file.metadata
        blank = {index: metadata.schema.column(index).path for index in range(metadata.num_columns)}
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            for position in list(blank) if group.num_rows else ():
                statistics = group.column(position).statistics
                if statistics is None or statistics.null_count != group.num_rows:
                    del blank[position]
        return set(blank.values())

    def group_sizes(self) -> list[int]:
        metadata = self._file.metadata
        return [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]

    def read_groups(self, numbers: list[int], columns: list[str]) -> pa.Table:
        return self._file.read_row_groups(numbers, columns, use_threads=False)

    def tables(self, columns: list[str], rows: int) -> Iterator[pa.Table]:
        """These columns, so many rows at a time."""
        metadata = self._file.metadata
        threads = metadata.num_rows >= ROWS_WORTH_THREADS * metadata.num_row_groups
        for batch in self._file.iter_batches(rows, columns=columns, use_threads=threads):
            yield pa.Table.from_batches([batch])
