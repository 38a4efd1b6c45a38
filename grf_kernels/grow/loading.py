"""Load one tree's rows from their roles."""

import numpy as np

from grf_kernels.arrays import WIDTH, Bytes, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import as_int64, step
from grf_kernels.compiler.views import take
from grf_kernels.grow.sampling import COPY, FILLS, GROWS
from grf_kernels.grow.state import Sorted, Training
from grf_kernels.records import Labels

ROWS_PER_TILE = 128  # whose values stay in cache from one column to the next


@step
def _list_rows(roles: Bytes, role: int, copies: int, out: Indices, count: int) -> int:
    """Append the rows that have this role, and were drawn again at least `copies` times."""
    for start in range(0, len(roles), WIDTH):
        chunk = lanes.load(roles, start)
        wanted = (chunk & role) != 0
        wanted = wanted & (copies * COPY <= chunk)
        count = lanes.pour(out, count, lanes.counting(start), wanted)
    return count


@step
def load_growing_rows(
    training: Training, roles: Bytes, weighted: bool, tree: Sorted, labels: Labels
) -> int:
    """Number the rows that choose the splits, copy their data and return their count."""
    count = as_int64(0)
    for row in training.visit:
        tree.training_row[np.uint32(count)] = row
        count += (roles[row] & GROWS) // GROWS
    if not len(training.visit):
        count = _list_rows(roles, as_int64(GROWS), as_int64(0), tree.training_row, count)
    rows = tree.training_row[:count]
    for start in range(0, count, ROWS_PER_TILE):
        tile = rows[start : start + ROWS_PER_TILE]
        for column in range(len(labels.values)):
            take(training.values[:, column], tile, labels.values[column, start:])
    for word in range(len(tree.flags)):
        take(training.flags[word], rows, tree.flags[word])
    for local in range(count if weighted else 0):
        labels.weights[local] = training.weights[rows[local]] * (1 + roles[rows[local]] // COPY)
    return count


@step
def list_honest_rows(roles: Bytes, weighted: bool, honest: Indices) -> int:
    """List the rows that fill the leaves, once for each time that they were drawn."""
    count = copies = as_int64(0)
    while True:
        before, count = count, _list_rows(roles, as_int64(FILLS), copies, honest, count)
        copies += 1
        if count == before or not weighted:
            return count
