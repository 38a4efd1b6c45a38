"""Move large objects out of private memory, once a process has used up its allowance."""

import weakref
from typing import Any, Self

import numpy as np

from grf_pipeline.runtime.backend import Shared
from grf_pipeline.runtime.mapping import to_disk

MAPPED_DISCOUNT = 8
LARGE = 50_000_000  # cells of a table, or rows × trees of a forest: above this, spill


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
