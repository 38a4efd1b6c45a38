"""Results that wait on a worker's disk, and take memory only while a task reads them.

Dask would spill them itself, but only once a worker is nearly full, which leaves its tasks no room.
It would also read back the whole of a result, where most passes need a few of its arrays.
"""

import pickle
import tempfile
import weakref
from typing import Any

from grf_pipeline.runtime.mapping import append_aligned, map_file, pickle_apart


class Parked:
    """A pickle and its arrays, as `parts` of a nameless file."""

    def __init__(self, *parts: Any) -> None:
        self._file = file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        self._spans = [(append_aligned(file, part), file.tell()) for part in parts]
        file.flush()

    @classmethod
    def of(cls, value: Any) -> "Parked":
        shell, buffers = pickle_apart(value)
        return cls(shell, *(buffer.raw() for buffer in buffers))

    def _parts(self) -> list[Any]:
        data = map_file(self._file)
        return [data[start:end] for start, end in self._spans]

    def open(self) -> Any:
        shell, *buffers = self._parts()
        return pickle.loads(shell, buffers=buffers)

    def __reduce__(self) -> tuple[Any, ...]:
        return Parked, tuple(self._parts())


def opened(value: Any) -> Any:
    """With whatever is parked in it, or in its lists, ready to be read."""
    if isinstance(value, list):
        return list(map(opened, value))
    return value.open() if isinstance(value, Parked) else value
