"""Arrays in mapped files, which the system pages in and out."""

import contextlib
import functools
import math
import mmap
import os
import pickle
import tempfile
from typing import IO, Any

import numpy as np

from grf_kernels.arrays import Bytes

ALIGNMENT = 64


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
    if not os.fstat(file.fileno()).st_size:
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


def pickle_apart(value: Any) -> tuple[bytes, list[Any]]:
    """A pickle, and the memory of the arrays that it leaves out."""
    buffers: list[Any] = []
    return pickle.dumps(value, protocol=5, buffer_callback=buffers.append), buffers


def to_disk(value: Any) -> Any:
    """A copy whose arrays map a nameless temporary file, which not even a kill leaves behind."""
    shell, buffers = pickle_apart(value)
    private = [index for index, buffer in enumerate(buffers) if not _is_mapped(memoryview(buffer))]
    with tempfile.TemporaryFile() as file:
        spans = [(append_aligned(file, buffers[index].raw()), file.tell()) for index in private]
        file.flush()
        data = map_file(file)
    for index, (start, end) in zip(private, spans, strict=True):
        buffers[index] = data[start:end]
    return pickle.loads(shell, buffers=buffers)
