"""One pass over a data set: each part by its format, and all of them in one layout."""

import csv
import functools
import lzma
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from grf_pipeline.runtime.errors import InputError, blaming, is_passing
from grf_pipeline.runtime.locations import Location
from grf_pipeline.tables.cell_text import INTEGER, TEXT
from grf_pipeline.tables.reading.delimited import read_delimited
from grf_pipeline.tables.reading.delta import DeltaSnapshot
from grf_pipeline.tables.reading.headers import TEXT_MARK
from grf_pipeline.tables.reading.layout import Layout, is_composite
from grf_pipeline.tables.reading.parquet import ParquetPart
from grf_pipeline.tables.reading.parts import Part
from grf_pipeline.tables.reading.request import Request
from grf_pipeline.tables.reading.statistical import STATISTICAL_SUFFIXES, read_statistical
from grf_pipeline.tables.reading.totals import without_totals
from grf_pipeline.tables.reading.workbooks import WORKBOOK_SUFFIXES, read_workbook

_BADLY_PACKED = (EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile)
_UNREADABLE = (OSError, ValueError, pa.ArrowException, csv.Error, struct.error, *_BADLY_PACKED)


@contextmanager
def reading(name: Location) -> Iterator[None]:
    """Name the file in any complaint, be it ours or a library's."""
    with blaming(name):
        try:
            yield
        except InputError:
            raise
        except _UNREADABLE as error:
            if is_passing(error):
                raise
            raise InputError(f"the file cannot be read: {error}") from error


def _is_parquet(part: Part) -> bool:
    if part.suffix in (".parquet", ".pq", ".csv", ".tsv"):
        return part.suffix in (".parquet", ".pq")
    with reading(part.name), part.open() as stream:
        return stream.read(4) == b"PAR1"


class RowGroups(NamedTuple):
    """Some consecutive ones of a Parquet file, and what to read of them."""

    part: Part
    columns: list[str]
    keys: dict[str, Any]
    numbers: list[int]
    rows: int


class Reader:
    """Reads parts as Arrow tables, Parquet about `cells` at a time, and joins them into frames."""

    def __init__(self, request: Request, cells: int) -> None:
        self.request, self.layout, self._cells = request, Layout(), cells
        self.attrs: dict[str, Any] = {"index": [], "composite": [], "sheet": None}
        self._categories, self._text_keys = set[str](), set[str]()
        self._group_sizes: dict[str, list[int]] = {}

    def _choose(self, schema: Any, keys: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
        """The stored columns and partition values to read. Notes what else the schema tells."""
        metadata = schema.metadata or {}
        self.layout.untyped |= TEXT_MARK.keys() <= metadata.keys()
        self.attrs["sheet"] = self.attrs["sheet"] or metadata.get(b"sheet", b"").decode() or None
        composite = set(filter(is_composite, set(schema.types)))
        skipped = [
            name
            for name, kind in zip(schema.names, schema.types, strict=True)
            if composite and kind in composite and not self.request.is_named(name)
        ]
        self.attrs["composite"] = list(dict.fromkeys(self.attrs["composite"] + skipped))
        stored = set(schema.names)
        names = [*schema.names, *(name for name in keys if name not in stored)]
        needed = [name for name in self.request.needed(names) if name not in skipped]
        values = {name: self._key(name, keys[name]) for name in needed if name not in stored}
        return [name for name in needed if name in stored], values

    def _key(self, name: str, value: str | None) -> Any:
        text = self.layout.untyped or name in self._text_keys
        return pa.scalar(value, pa.string()).cast(pa.string() if text else pa.int64())

    def _admit_parquet(self, part: Part, lone: bool) -> tuple[list[str], dict[str, Any]]:
        with reading(part.name), part.open(random_access=True) as stream:
            file = ParquetPart(stream)
            columns, keys = self._choose(file.schema, part.keys)
            if not self.layout.types:
                index = (file.schema.pandas_metadata or {}).get("index_columns", [])
                self.attrs["index"] = [name for name in index if isinstance(name, str)]
            self._categories |= file.categories()
            self._group_sizes[part.name] = file.group_sizes()
            fields = [*map(file.schema.field, columns), *((n, key.type) for n, key in keys.items())]
            blank = set() if lone else file.blank_columns()
            self.layout.admit(part.name, pa.schema(fields), blank)
        return columns, keys

    def _parquet(self, part: Part, columns: list[str], keys: dict[str, Any]) -> Iterator[pa.Table]:
        rows = max(1, self._cells // max(1, len(self.layout.types)))
        with part.open(random_access=True) as stream:
            for table in ParquetPart(stream).tables(columns, rows):
                yield _with_keys(table, keys)

    def _stored_tables(self, part: Part) -> Iterator[pa.Table]:
        whole = part.suffix in WORKBOOK_SUFFIXES + STATISTICAL_SUFFIXES
        with part.open(random_access=whole) as stream:
            if part.suffix in WORKBOOK_SUFFIXES:
                yield read_workbook(stream, self.request)
            elif whole:
                yield read_statistical(stream, part.suffix)
            else:
                yield from read_delimited(stream, self.request)

    def _other(self, part: Part) -> Iterator[pa.Table]:
        read = functools.partial(self._stored_tables, part)
        for table in without_totals(read, part.title, self.request.warn):
            columns, keys = self._choose(table.schema, part.keys)
            table = _with_keys(table.select(columns), keys)
            blank = {name for name in columns if table[name].null_count == len(table) > 0}
            self.layout.admit(part.name, table.schema, blank)
            yield table

    def _delta(self, snapshot: DeltaSnapshot) -> Iterator[pa.Table]:
        with reading(self.request.path):
            for table in snapshot.tables(self._choose(snapshot.schema, {})[0]):
                self.layout.admit(str(self.request.path), table.schema)
                yield self.request.selected(table)

    def _admit_all(self, parts: list[Part]) -> dict[str, tuple[list[str], dict[str, Any]]]:
        """The columns and partition values to read from each Parquet part, by its name."""
        # Partition values become integers only if that loses nothing, such as leading zeros.
        keys = {pair for part in parts for pair in part.keys.items()}
        self._text_keys = {name for name, key in keys if not re.fullmatch(INTEGER, key or "0")}
        # Parquet's types are known in advance, so that every batch can have the same ones.
        lone = len(parts) == 1
        return {part.name: self._admit_parquet(part, lone) for part in filter(_is_parquet, parts)}

    def row_groups(self, parts: list[Part]) -> list[RowGroups]:
        """Each one that has rows; or none, unless every part is a plain Parquet file."""
        if not all(_is_parquet(part) and not (part.member or part.compression) for part in parts):
            return []
        chosen = self._admit_all(parts)
        return [
            RowGroups(part, *chosen[part.name], [number], rows)
            for part in parts
            for number, rows in enumerate(self._group_sizes[part.name])
            if rows
        ]

    def read_groups(self, groups: RowGroups) -> pd.DataFrame:
        """Some of those that `row_groups` listed."""
        with reading(groups.part.name), groups.part.open() as stream:
            table = ParquetPart(stream).read_groups(groups.numbers, groups.columns)
            table = self.request.selected(_with_keys(table, groups.keys))
        return self.drain([table])

    def tables(self, contents: list[Part] | DeltaSnapshot) -> Iterator[pa.Table]:
        """Every part's rows in turn, with its partition values as columns."""
        if isinstance(contents, DeltaSnapshot):
            yield from self._delta(contents)
            return
        chosen, lone = self._admit_all(contents), len(contents) == 1
        for part in contents:
            with reading(part.name):
                if part.name not in chosen:
                    yield from map(self.request.selected, self._other(part))
                    continue
                read = functools.partial(self._parquet, part, *chosen[part.name])
                # A data set that a warehouse wrote in parts has no totals.
                tables = without_totals(read, part.title, self.request.warn) if lone else read()
                yield from map(self.request.selected, tables)

    def drain(self, tables: list[pa.Table]) -> pd.DataFrame:
        """Empties the list, so that each column's memory is freed as it is converted."""
        with reading(self.request.path):
            table = pa.concat_tables(map(self.layout.conform, tables), promote_options="default")
        tables.clear()
        for name in self._categories & set(table.column_names):
            position = table.schema.get_field_index(name)
            table = table.set_column(position, name, table[name].dictionary_encode())
        frame = table.to_pandas(
            self_destruct=True,
            split_blocks=True,
            ignore_metadata=True,
            date_as_object=False,
            integer_object_nulls=True,
            types_mapper={pa.string(): TEXT, pa.large_string(): TEXT}.get,
        )
        frame.attrs = self.attrs | {"text": self.layout.untyped}
        pa.default_memory_pool().release_unused()
        return frame


def _with_keys(table: pa.Table, keys: dict[str, Any]) -> pa.Table:
    rows = len(table)
    for name, key in keys.items():
        table = table.append_column(name, pa.repeat(key, rows))
    return table
