"""Delta tables, read through their log."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.reading.extras import import_extra

# With more than one stream, rows arrive in whichever order their threads finish.
_SCAN = {"datafusion.execution.target_partitions": "1"}


class DeltaSnapshot:
    """The version of a Delta table, at a folder or a URL, that is current when it is opened."""

    def __init__(self, location: str) -> None:
        self._library = import_extra("deltalake")
        with self._reading():
            self._table = self._library.DeltaTable(location)
            self.schema = pa.schema(self._table.schema().to_arrow())
            self._files = pa.table(self._table.get_add_actions())

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except self._library.exceptions.DeltaError as error:
            raise InputError(f"the Delta table cannot be read: {error}") from error

    @property
    def size(self) -> int:
        """The bytes of its live files."""
        return sum(self._files["size_bytes"].to_pylist())

    def fingerprint(self) -> str:
        """SHA-256 over its id, version and live files. A table never rewrites a file in place."""
        files = sorted(self._files["path"].to_pylist())
        state = self._table.metadata().id, self._table.version(), files
        return hashlib.sha256(repr(state).encode()).hexdigest()

    def tables(self, columns: list[str]) -> Iterator[pa.Table]:
        """Its live rows of these columns, a few thousand at a time."""
        with self._reading():
            scan = self._table.scan(columns, session_config=_SCAN)
            for batch in pa.RecordBatchReader.from_stream(scan):
                yield pa.table(batch)
