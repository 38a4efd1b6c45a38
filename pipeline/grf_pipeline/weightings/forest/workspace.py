"""The grower's buffers."""

import numpy as np

from grf_kernels.grow.state import Pending, Search, Sorted, Training, Workspace
from grf_kernels.records import Labels
from grf_pipeline.runtime.buffers import Buffers
from grf_pipeline.solvers.base import Splitting


def _stride(rows: int) -> int:
    """Room for two vectors past the end. An odd count of cache lines spreads lines over sets."""
    return (rows // 32 + 2) * 32 + 16


def arrange(
    buffers: Buffers, training: Training, splitting: Splitting, sizes: tuple[int, int, int]
) -> Workspace:
    """For trees of at most `sizes` growing rows, honest rows and levels of a category."""
    columns, rows, outputs = len(training.tied), _stride(sizes[0]), splitting.outputs
    labels = buffers.fill(
        values=(float, splitting.values.shape[1], rows),
        weights=(float, rows),
        pseudo=(float, outputs, rows),
        work=(float, splitting.work[0] + splitting.work[1] * rows),
    )
    tree = buffers.fill(
        lines=(np.uint32, columns, rows),
        keys=(np.uint32, columns, rows),
        flags=(np.uint32, len(training.flags), rows),
        training_row=(np.uint32, rows),
        sources=(np.uint32, rows),
        scratch=(np.uint32, 4, rows),
        table=(np.uint32, max(len(training.weights), 2 * rows)),
        marks=(np.uint32, *training.order.shape),
        honest=(np.uint32, 3, _stride(sizes[1])),
    )
    search = buffers.fill(
        columns=(np.uint32, columns),
        bounds=(np.int64, 2 * columns),
        balance=(float, len(splitting.balanced), 3),
        rows=(np.uint32, rows),
        gains=(float, 2, rows),
        packed=(np.uint32, outputs, rows),
        shares=(np.float32, rows),
        tables=(np.float32, 3, rows),
        level_sums=(float, 5, sizes[2] + 2),
    )
    labels["weights"].fill(1.0)
    return Workspace(
        Labels(settings=splitting.settings, **labels),
        Sorted(numbers=np.arange(rows, dtype=np.uint32), **tree),
        Search(**search),
        buffers.get("stack", np.int64, rows, len(Pending._fields)),
        buffers.get("summaries", float, rows, 3),
    )
