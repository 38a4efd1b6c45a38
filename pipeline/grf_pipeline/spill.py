"""Keep large arrays in mapped files, which the system pages in and out, not in private memory."""

import contextlib
import functools
import mmap
import pickle
import tempfile
from typing import IO, Any, Self

import numpy as np

from grf_kernels.arrays import Bytes
from grf_pipeline.execution import Shared

ALIGNMENT = 64
LARGE = 50_000_000  # cells of a table, or rows × trees of a forest: above this, spill


def append_aligned(file: IO[bytes], data: Any) -> int:
    """Write `data` at the next aligned offset, and return that offset."""
    file.write(bytes(-file.tell() % ALIGNMENT))
    offset = file.tell()
    file.write(data)
    return offset


@functools.cache
def _allow_many_files() -> None:
    """Each mapping holds a descriptor, and a forest may have thousands of shards."""
    with contextlib.suppress(ImportError, ValueError):
        import resource

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def map_file(file: IO[bytes]) -> Bytes:
    """Copy-on-write, because the kernels are compiled for writable arrays."""
    _allow_many_files()
    if not file.seek(0, 2):
        return np.zeros(0, np.uint8)
    return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)


def to_disk(value: Any) -> Any:
    """A copy whose arrays map a nameless temporary file, which not even a kill leaves behind."""
    buffers: list[pickle.PickleBuffer] = []
    shell = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    with tempfile.TemporaryFile() as file:
        spans = [(append_aligned(file, buffer.raw()), file.tell()) for buffer in buffers]
        file.flush()
        data = map_file(file)
    return pickle.loads(shell, buffers=[data[start:end] for start, end in spans])


class Bulky(Shared):
    """Once spilled, it goes to disk again wherever it arrives."""

    spilled = False

    def spill(self, wanted: bool) -> Self:
        if wanted:
            self.__setstate__(self.__dict__ | {"spilled": True})
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(to_disk(state) if state.get("spilled") else state)
