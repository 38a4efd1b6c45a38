"""Arrays that are used again, as fresh pages cost more than much of the work done in them."""

import math
from typing import Any

import numpy as np

CACHE_LINE = 64
HUGE_PAGE = 2**21  # NumPy asks the system for these in arrays of twice their size


class Buffers:
    def __init__(self) -> None:
        self._held: dict[str, Any] = {}

    def get(self, name: str, dtype: Any, *shape: int) -> Any:
        """Zeros, or what an earlier user left. Aligned, so that vectors stay in cache lines."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if name not in self._held or len(self._held[name]) < size:
            unit = HUGE_PAGE if size > HUGE_PAGE / 4 else CACHE_LINE
            raw = np.zeros((-(-size // unit) + 1) * unit, np.uint8)
            self._held[name] = raw[-raw.ctypes.data % unit :]
        return np.ndarray(shape, dtype, self._held[name])

    def fill(self, **fields: tuple[Any, ...]) -> dict[str, Any]:
        return {name: self.get(name, *form) for name, form in fields.items()}
