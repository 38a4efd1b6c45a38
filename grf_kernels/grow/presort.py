"""Keep a tree's rows sorted by every covariate, so that no node sorts."""

from grf_kernels.arrays import WIDTH, Bytes, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import as_int64, kernel, step
from grf_kernels.compiler.views import bit_length, copy_padded, divide, line, part, take
from grf_kernels.grow.packing import lay_out, positions
from grf_kernels.grow.sampling import GROWS
from grf_kernels.grow.state import Sorted, Training
from grf_kernels.ranks import fetch, find_column


@kernel
def sort_by_rank(ranks: Indices, starts: Indices, order: Indices) -> None:
    """A stable counting sort of one column. `starts` (highest rank + 2) is zeroed scratch."""
    for rank in ranks:
        starts[rank + 1] += 1
    for level in range(1, len(starts)):
        starts[level] += starts[level - 1]
    for row in range(len(ranks)):
        order[starts[ranks[row]]] = row
        starts[ranks[row]] += 1


@step
def _mark_growing_rows(training: Training, roles: Bytes, tree: Sorted) -> None:
    """Copy the sorted rows, setting spare bit t of those that grow tree t."""
    marked, lowest = tree.table[: roles.shape[1]], bit_length(roles.shape[1])
    for start in range(0, len(marked), WIDTH):
        marks = lanes.counting(start)
        for number in range(len(roles)):
            grows = (lanes.load(roles[number], start) & GROWS) != 0
            marks = lanes.where(grows, marks | (1 << lowest + number), marks)
        lanes.store(marked, start, marks)
    for index in range(len(training.order)):
        take(marked, training.order[index], tree.marks[index])


@step
def filter_lines(
    training: Training, roles: Bytes, numbers: tuple[int, int], tree: Sorted, packed: Indices
) -> int:
    """Reduce the forest-wide orders to the `packed` rows of a tree's root.

    `numbers` is that tree's, and that of the first tree in `tree.marks` or −1. Return the latter.
    """
    (number, first), lowest = numbers, bit_length(roles.shape[1])
    if first < 0 or lowest + number - first >= 32:
        _mark_growing_rows(training, roles[number : number + 32 - lowest], tree)
        first = number
    for local in range(len(packed)):
        tree.table[tree.training_row[local]] = packed[local]
    bit, row_mask = 1 << lowest + number - first, (1 << lowest) - 1
    for index, column in enumerate(training.ordered):
        everyone, rows, count = tree.marks[index], line(tree.lines, column, 0, len(packed)), 0
        for start in range(0, len(everyone), WIDTH):
            marked = lanes.load(everyone, start)
            count = lanes.pour(rows, count, marked & row_mask, marked & bit != 0)
        if training.tied[column]:
            ranks = find_column(training.ranks, rows[:0], as_int64(column), len(everyone))
            fetch(ranks, rows, tree.keys[column])
        take(tree.table, rows, rows)
    return first


@step
def _is_spent(keys: Indices, fewest: int) -> bool:
    """Whether too few rows differ from the rest to make a child.

    If so the keys become constant, so that no descendant reads the column's line.
    """
    last = len(keys) - 1
    if keys[0] == keys[last]:
        return True
    if keys[0] != keys[last + 1 - fewest] and keys[fewest - 1] != keys[last]:
        return False
    keys.fill(keys[0])
    return True


@step
def partition_lines(
    training: Training, tree: Sorted, parent: tuple[int, int, int], packed: Indices
) -> None:
    """Divide a parent's span of every line between its children, whose `packed` rows replace it.

    `parent` is its start, its left child's size and the fewest rows that any child may have.
    """
    start, cut, fewest = parent
    size, layout = len(packed), lay_out(as_int64(1), len(packed))
    table, repacked = part(tree.table, 0, size), line(tree.scratch, 0, 0, size)
    old_keys = line(tree.scratch, 1, 0, size)
    for position in range(size):
        table[tree.sources[position]] = packed[position]
    for column in training.lined:
        ordered = line(tree.lines, column, start, size)
        keys = line(tree.keys, column, start, size if training.tied[column] else 0)
        if len(keys) and _is_spent(keys, fewest):
            continue
        for first in range(0, size, WIDTH):
            old = positions(lanes.read(ordered, first), layout)  # past the end, below 2 × size
            lanes.write(repacked, first, lanes.look_up(table, old))
        divide(repacked, repacked, cut, ordered)
        if len(keys):
            copy_padded(keys, old_keys)
            divide(old_keys, repacked, cut, keys)
