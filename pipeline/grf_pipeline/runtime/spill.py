"""Keep large arrays in mapped files, which the system pages in and out, not in private memory."""

import contextlib
import functools
import math
import mmap
import os
import pickle
import tempfile
import weakref
from typing import IO, Any, Self

import numpy as np

from grf_kernels.arrays import Bytes
from grf_pipeline.runtime.backend import Shared

ALIGNMENT = 64
MAPPED_DISCOUNT = 8
LARGE = 50_000_000  # cells of a table, or rows × trees of a forest: above this, spill


def append_aligned(file: IO[bytes], data: Any) -> int:
    """Write `data` at the next aligned offset, and return that offset."""
    file.write(bytes(-file.tell() % ALIGNMENT))
    offset = file.tell()
    file.write(data)
    return offset


@functools.cache
def _allow_many_files() -> None:
    """Each mapping holds a descriptor, and a forest may have thousands of blocks."""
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


def allocate(shape: tuple[int, ...], dtype: Any, large: bool) -> Any:
    """An array to fill. A large one starts in a nameless file, which saves spilling it later."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    # Without reserved blocks, a full disk would kill the process at some later write.
    if not (large and size and hasattr(os, "posix_fallocate")):
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:
        os.posix_fallocate(file.fileno(), 0, size)
        return np.ndarray(shape, dtype, mmap.mmap(file.fileno(), size))


def _is_mapped(data: Any) -> bool:
    while isinstance(data, np.ndarray | memoryview):
        data = data.base if isinstance(data, np.ndarray) else data.obj
    return isinstance(data, mmap.mmap)


def to_disk(value: Any) -> Any:
    """A copy whose arrays map a nameless temporary file, which not even a kill leaves behind."""
    buffers: list[Any] = []
    shell = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    private = [index for index, buffer in enumerate(buffers) if not _is_mapped(memoryview(buffer))]
    with tempfile.TemporaryFile() as file:
        spans = [(append_aligned(file, buffers[index].raw()), file.tell()) for index in private]
        file.flush()
        data = map_file(file)
    for index, (start, end) in zip(private, spans, strict=True):
        buffers[index] = data[start:end]
    return pickle.loads(shell, buffers=buffers)


def arrays_in(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return [array for part in value for array in arrays_in(part)]
    return [value] if isinstance(value, np.ndarray) else []


class Allowance:
    """Bytes of large objects that may stay in private memory. Each copy avoided saves time."""

    def __init__(self, limit: float) -> None:
        self.limit, self._held = limit, dict[int, int]()

    def admit(self, arrays: list[Any]) -> bool:
        """If there is room, count the arrays for as long as they live."""
        if sum(array.nbytes for array in arrays) + sum(self._held.copy().values()) > self.limit:
            return False
        for array in arrays:
            self._held[id(array)] = array.nbytes
            weakref.finalize(array, self._held.pop, id(array), None)
        return True


allowance = Allowance(48e6)  # a few blocks on their way to a checkpoint


class Bulky(Shared):
    """If `large`, it goes to disk in any process whose allowance is used up."""

    large = False

    def spill(self, large: bool) -> Self:
        self.__setstate__(self.__dict__ | {"large": large})
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        spilled = state.get("large") and not allowance.admit(arrays_in(list(state.values())))
        self.__dict__.update(to_disk(state) if spilled else state)

    def __sizeof__(self) -> int:
        """Dask limits its messages by this. It must not spill what the system can page out."""
        size = sum(array.nbytes for array in arrays_in(list(vars(self).values())))
        return size // MAPPED_DISCOUNT if self.large else size
