"""Let a worker's allocator keep a little freed memory for the next array."""

import ctypes
import functools
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # as glibc's malloc.h numbers them
LARGEST_REUSED, MOST_IDLE = 2**25, 2**26  # bytes: the limits to which glibc would rise by itself


@functools.cache
def reuse_freed_memory() -> None:
    """Dask starts workers with MALLOC_TRIM_THRESHOLD_ set, which stops glibc from adapting.

    Every array of over 128 kB would then be mapped afresh, and cost a fault for each page.
    """
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(_MMAP_THRESHOLD, LARGEST_REUSED)
        set_option(_TRIM_THRESHOLD, MOST_IDLE)
