"""The grower's buffers. Tasks of one forest hand them on, as fresh pages cost more than reuse."""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from grf_kernels.grow import Pending, Workspace
from grf_kernels.records import Labels, Options, Search, Sorted, Training
from grf_pipeline.solvers.base import Splitting
from grf_pipeline.spill import ALIGNMENT

_idle: weakref.WeakKeyDictionary[Any, list[Workspace]] = weakref.WeakKeyDictionary()


def _zeros(dtype: Any, *shape: int) -> Any:
    """Aligned, so that a vector does not straddle two cache lines."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def _stride(rows: int) -> int:
    """Room for two vectors past the end. An odd count of cache lines spreads lines over sets."""
    return (rows // 32 + 2) * 32 + 16


def _allocate(
    training: Training, options: Options, splitting: Splitting, sizes: tuple[int, int, int]
) -> Workspace:
    (columns, everyone), (growing, honest, levels) = training.ranks.shape, sizes
    rows, outputs = _stride(growing), splitting.outputs
    labels = Labels(
        values=_zeros(float, splitting.values.shape[1], rows),
        weights=np.ones(rows),
        pseudo=_zeros(float, outputs, rows),
        settings=splitting.settings,
        work=np.zeros(splitting.work[0] + splitting.work[1] * rows),
    )
    tree = Sorted(
        lines=_zeros(np.uint32, columns, rows),
        keys=_zeros(np.uint32, columns, rows),
        numbers=np.arange(rows, dtype=np.uint32),
        training_row=_zeros(np.uint32, rows),
        sources=_zeros(np.uint32, rows),
        scratch=_zeros(np.uint32, 3, rows),
        table=_zeros(np.uint32, max(everyone, 2 * rows)),
        marks=_zeros(np.uint32, *training.order.shape),
        honest=_zeros(np.uint32, 2, _stride(honest)),
    )
    search = Search(
        columns=np.zeros(columns, np.uint32),
        bounds=np.zeros(2 * columns, np.int64),
        balance=np.zeros((len(options.balanced), 3)),
        rows=_zeros(np.uint32, rows),
        gains=_zeros(float, 2, rows),
        words=_zeros(np.uint32, outputs, rows),
        shares=_zeros(np.float32, rows),
        tables=_zeros(np.float32, 3, rows),
        level_sums=np.zeros((5, levels + 2)),
    )
    stack = np.empty((rows, len(Pending._fields)), np.int64)
    return Workspace(labels, tree, search, stack, np.zeros((rows, 3)))


@contextmanager
def workspace(
    forest: Any, training: Training, splitting: Splitting, sizes: tuple[int, int, int]
) -> Iterator[Workspace]:
    """For trees of at most `sizes` growing rows, honest rows and levels. It lives with `forest`."""
    idle = _idle.setdefault(forest, [])
    try:
        space: Any = idle.pop()
    except IndexError:
        space = None
    if space and (
        len(space.stack) < _stride(sizes[0]) or space.tree.honest.shape[1] < _stride(sizes[1])
    ):
        space = None
    space = space or _allocate(training, forest.options, splitting, sizes)
    yield space
    idle.append(space)
