"""Arrays that are used again, as fresh pages cost more than much of the work done in them."""

import math
from typing import Any

import numpy as np

CACHE_LINE = 64


class Buffers:
    def __init__(self) -> None:
        self._held: dict[str, Any] = {}

    def get(self, name: str, dtype: Any, *shape: int) -> Any:
        """Zeros, or what an earlier user left. Aligned, so that vectors stay in cache lines."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if name not in self._held or len(self._held[name]) < size:
            raw = np.zeros(size + CACHE_LINE, np.uint8)
            self._held[name] = raw[-raw.ctypes.data % CACHE_LINE :]
        return np.ndarray(shape, dtype, self._held[name])

    def fill(self, **fields: tuple[Any, ...]) -> dict[str, Any]:
        return {name: self.get(name, *form) for name, form in fields.items()}
