"""Sort a small node's candidate columns on demand, instead of keeping every column sorted.

Counting each row's smaller neighbours takes n²/16 vector steps per candidate. That beats
partitioning all p columns when n is small, the more so the further p exceeds mtry.
"""

from grf_kernels import lanes
from grf_kernels.arrays import Indices
from grf_kernels.jit import step
from grf_kernels.lanes import WIDTH
from grf_kernels.presort import take
from grf_kernels.records import Sorted, Training

LARGEST = 512
TRAINING_ROWS, KEYS, PLACES, TAKEN = range(4)  # the lines of Sorted.small


def size_limit(columns: int, mtry: int) -> int:
    """The node size at which the two ways cost about the same, as measured."""
    return min(LARGEST, WIDTH * max(0, round(1.5 * columns / mtry - 3)))


@step
def _count_smaller(keys: Indices, out: Indices) -> None:
    for start in range(0, len(keys), WIDTH):
        own, count = lanes.load(keys, start), lanes.integers(0)
        for key in keys:
            count = lanes.where(own > lanes.integers(key), count + lanes.integers(1), count)
        lanes.store(out, start, count)


@step
def _spread_ties(places: Indices, taken: Indices) -> None:
    """Equal keys share a count. Give them consecutive places."""
    taken.fill(0)
    for index in range(len(places)):
        first = places[index]
        places[index] += taken[first]
        taken[first] += 1


@step
def sort_candidates(
    training: Training, tree: Sorted, span: tuple[int, int, int], columns: Indices, words: Indices
) -> None:
    """Fill the `columns`' lines for the node at `span`, which is (parity, start, end)."""
    parity, start, end = span
    rows = tree.order[parity, len(training.ranks), start:end]
    training_rows, keys = tree.small[TRAINING_ROWS, : len(rows)], tree.small[KEYS, : len(rows)]
    places = tree.small[PLACES, : len(rows)]
    take(tree.training_row, rows, training_rows)
    for column in columns:
        take(training.by_row[:, column], training_rows, keys)
        _count_smaller(keys, places)
        order, carried = tree.order[parity, column, start:], tree.carried[column, start:]
        if training.tied[column]:
            _spread_ties(places, tree.small[TAKEN, : len(rows)])
            sorted_keys = tree.keys[parity, column, start:]
            for index in range(len(rows)):
                sorted_keys[places[index]] = keys[index]
        for index in range(len(rows)):
            order[places[index]], carried[places[index]] = rows[index], words[rows[index]]
