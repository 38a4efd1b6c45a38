"""Parquet files that the workers write together, each its own row groups.

A folder of parts would break readers that glob for the files' names. So the parts lie end to end in
one file. A first pass measures them. A second encodes each for its place, and writes it there; or
sends it here, if its worker cannot see the folder. This process then adds the footer.
"""

import io
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from grf_pipeline.publish.exports import parquet_writer, to_arrow
from grf_pipeline.runtime.context import Context
from grf_pipeline.tables.partitions import Partition, PartitionedTable

MAGIC = b"PAR1"
STRIDE = 2**26  # bytes skipped at a time
Make = Callable[..., dict[str, pd.DataFrame]]  # a partition's rows of each file, by its name


class _Sink(io.BytesIO):
    """Drops what is written while `skipping`, though Arrow counts it in the offsets."""

    skipping = False

    def write(self, data: Any) -> int:
        return len(data) if self.skipping else super().write(data)


def _encode(table: pa.Table, offset: int) -> tuple[bytes, Any]:
    """The bytes of a row group that is to start at `offset`, and its metadata."""
    stream, metadata = pa.PythonFile(sink := _Sink(), "w"), list[Any]()
    with parquet_writer(stream, table.schema, metadata_collector=metadata) as writer:
        sink.skipping, filler = True, pa.py_buffer(np.zeros(min(offset, STRIDE), np.uint8))
        while stream.tell() < offset:
            stream.write(filler[: offset - stream.tell()])
        sink.skipping = False
        writer.write_table(table, row_group_size=len(table))
    whole = sink.getvalue()
    footer = int.from_bytes(whole[-8:-4], "little") + 8
    return whole[len(MAGIC) : -footer], metadata[0]


def _tables(partition: Partition, make: Make, *common: Any) -> dict[str, Any]:
    return {"tables": {name: to_arrow(own) for name, own in make(partition, *common).items()}}


def _schemas_of(partition: Partition) -> dict[str, Any]:
    return {name: table.schema for name, table in partition.arrays["tables"].items()}


def _measure(partition: Partition, schemas: dict[str, Any]) -> list[int]:
    tables = partition.arrays["tables"]
    return [len(_encode(tables[name].cast(own), len(MAGIC))[0]) for name, own in schemas.items()]


def _put(path: Path, offset: int, content: bytes) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def _write(partition: Partition, schemas: dict[str, Any], paths: list[Path]) -> list[Any]:
    """For each file: the part's metadata, and its bytes if they could not be written from here."""
    arrays, results = partition.arrays, []
    for (name, schema), path, (offset, size) in zip(
        schemas.items(), paths, arrays["spans"], strict=True
    ):
        content, metadata = _encode(arrays["tables"][name].cast(schema), offset)
        assert len(content) == size, "a row group's size must not depend on its place"
        with suppress(FileNotFoundError, PermissionError):
            _put(path, offset, content)
            content = b""
        results.append((metadata, content))
    return results


def write_jointly(
    table: PartitionedTable, folder: Path, context: Context, make: Make, *common: Any, label: str
) -> None:
    """Write NAME.parquet for each name that make(partition, *common) gives."""
    table = table.derive(context, _tables, make, *common)
    found = list(table.map(context, _schemas_of))
    schemas = {
        name: pa.unify_schemas([own[name] for own in found], promote_options="permissive")
        for name in found[0]
    }
    sizes = np.array(list(table.map(context, _measure, schemas)))
    offsets = len(MAGIC) + np.cumsum(sizes, axis=0) - sizes
    table = table.with_layer([{"spans": own} for own in np.dstack([offsets, sizes]).tolist()])
    # Under a name of this attempt's, a worker can reach no file but the one that is meant.
    paths = [folder / f"{name}-{uuid.uuid4().hex}" for name in schemas]
    for path in paths:
        path.write_bytes(MAGIC)
    footers = dict[Path, Any]()
    for own, parts in zip(
        offsets, table.map(context, _write, schemas, paths, label=label), strict=True
    ):
        for path, offset, (metadata, content) in zip(paths, own, parts, strict=True):
            _put(path, offset, content)
            if path in footers:
                footers[path].append_row_groups(metadata)
            footers.setdefault(path, metadata)
    for name, path, end in zip(schemas, paths, offsets[-1] + sizes[-1], strict=True):
        footers[path].write_metadata_file(footer := io.BytesIO())
        _put(path, end, footer.getvalue()[len(MAGIC) :])
        path.rename(folder / f"{name}.parquet")
