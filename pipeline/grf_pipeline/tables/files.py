"""Read a file, a folder of parts or a glob, whole or in batches."""

import csv
import hashlib
import lzma
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet

from grf_pipeline.disk.locations import Location, open_location
from grf_pipeline.errors import InputError, blaming
from grf_pipeline.tables.columns import spelling
from grf_pipeline.tables.delimited import read_delimited

CELLS_PER_BATCH = 5_000_000
MOST_FILE_COLUMNS = 50_000
_UNREADABLE = (
    OSError,
    EOFError,
    ValueError,
    pa.ArrowException,
    lzma.LZMAError,
    zlib.error,
    zipfile.BadZipFile,
    csv.Error,
)


def list_files(path: Location) -> tuple[Any, list[str], str]:
    """The file system, the parts in natural order (10 follows 9), and the folder above them."""
    system, root = open_location(path)
    if system.isfile(root):
        return system, [root], root.rpartition("/")[0]
    if system.isdir(root):
        found = system.find(root)
    else:
        found = [name for name in system.glob(root) if system.isfile(name)]
        root = re.split(r"[*?[]", root)[0].rpartition("/")[0]
    files = [name for name in found if not re.search(r"/[._]", name.removeprefix(root))]
    if not files:
        raise InputError(f"{path}: there is no such file, or no data file in it. Check the path.")
    files.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    return system, files, root


def fingerprint(path: Location) -> str:
    """SHA-256 over the SHA-256 of each part."""
    (system, files, _), digest = list_files(path), hashlib.sha256()
    for file in files:
        with system.open(file, "rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def stored_bytes(path: Location) -> int:
    system, files, _ = list_files(path)
    return sum(system.sizes(files))


def _is_parquet(system: Any, file: str) -> bool:
    return file.lower().endswith((".parquet", ".pq")) or system.cat_file(file, 0, 4) == b"PAR1"


@dataclass(frozen=True)
class Source:
    """`names` locate a text file's header, and its `labels` columns are never read as numbers.

    A frame's attrs["index"] lists a stored pandas index, and attrs["text"] says that the file
    has no types of its own.
    """

    path: Location
    names: Collection[str]
    labels: Collection[str] = ()
    decimal: str | None = None
    only_named: bool = False  # whether other columns may be skipped

    def _parquet(self, system: Any, files: list[str], root: str) -> Iterator[pa.Table]:
        """Parts may differ in their types, as when a column is blank throughout one of them."""
        parts = pyarrow.dataset.dataset(
            files, format="parquet", filesystem=system, partitioning="hive", partition_base_dir=root
        )
        schemas = [parts.schema, *(part.physical_schema for part in parts.get_fragments())]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        wanted = set(map(spelling, self.names))
        fields = [field for field in schema if spelling(field.name) in wanted]
        if self.only_named and len(fields) >= len(wanted) > 0:  # else errors list every column
            schema = pa.schema(fields, schema.metadata)
        for part in parts.get_fragments():
            keys = pyarrow.dataset.get_partition_keys(part.partition_expression)
            stored = [name for name in schema.names if name in part.physical_schema.names]
            for name in set(schema.names) - {*stored, *keys}:
                raise InputError(f"{part.path} lacks the column {name!r}, which other parts have.")
            with part.open() as stream:
                file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                for batch in file.iter_batches(CELLS_PER_BATCH // len(schema), columns=stored):
                    columns = [
                        batch[name] if name in stored else pa.repeat(keys[name], len(batch))
                        for name in schema.names
                    ]
                    yield pa.table(columns, names=schema.names).cast(schema)

    def _other(self, system: Any, file: str) -> Iterator[pa.Table]:
        with system.open(file, "rb", compression="infer") as stream:
            if file.lower().endswith(".dta"):
                frame = pd.read_stata(stream, convert_categoricals=False)
                yield pa.Table.from_pandas(frame, preserve_index=False)
            else:
                yield from read_delimited(stream, self.names, self.labels, self.decimal)

    def _tables(self) -> Iterator[pa.Table]:
        (system, files, root), columns, rows = list_files(self.path), None, 0
        parquet = _is_parquet(system, files[0])
        for file in [str(self.path)] if parquet else files:
            tables = self._parquet(system, files, root) if parquet else self._other(system, file)
            with blaming(file):
                try:
                    for table in tables:
                        columns, rows = columns or set(table.column_names), rows + len(table)
                        if set(table.column_names) != columns:
                            raise InputError(f"Its columns differ from those of {files[0]}.")
                        if len(columns) > MOST_FILE_COLUMNS:
                            raise InputError(f"It has over {MOST_FILE_COLUMNS:,} columns.")
                        yield table
                except InputError:
                    raise
                except _UNREADABLE as error:
                    raise InputError(f"the file cannot be read: {error}") from error
        if not rows:
            raise InputError(f"{self.path}: the file is empty: it has no rows of data.")

    def batches(self, cells: float | None = None) -> Iterator[pd.DataFrame]:
        """Consecutive rows, in frames of about this many cells."""
        pending, held = [], 0
        for table in self._tables():
            pending.append(table)
            held += table.num_rows * table.num_columns
            if held >= (cells or CELLS_PER_BATCH / 2):
                held = 0
                yield _drain(pending)
        if held:
            yield _drain(pending)

    def read(self) -> pd.DataFrame:
        return next(self.batches(float("inf")))


def _drain(tables: list[pa.Table]) -> pd.DataFrame:
    """Empties the list, so that each column's memory is freed as it is converted."""
    table = pa.concat_tables(tables, promote_options="permissive")
    tables.clear()
    stored = (table.schema.pandas_metadata or {}).get("index_columns", [])
    text = b"text" in (table.schema.metadata or {})
    options = {"ignore_metadata": True, "date_as_object": False, "integer_object_nulls": True}
    frame = table.to_pandas(self_destruct=True, split_blocks=True, **options)
    frame.attrs = {"index": [name for name in stored if isinstance(name, str)], "text": text}
    pa.default_memory_pool().release_unused()
    return frame
