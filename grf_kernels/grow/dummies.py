"""Columns of two values, which are never sorted.

Each has one cut, so a row's side of it is one bit, and one pass over a node's rows gives its gain.
A column is put in order only if it goes on to the exact scan.
"""

from grf_kernels.arrays import WIDTH, Counts, Floats, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import kernel, step
from grf_kernels.compiler.views import line, part
from grf_kernels.records import MISSING, TOLERANCE, Labels

PER_WORD = 2 * WIDTH  # flags in a 32-bit integer
LOW, HIGH = MISSING + 1, MISSING + 2  # their ranks


@kernel
def set_flags(word: int, ranks: Indices, columns: Counts, flags: Indices) -> None:
    """Fill one line of `flags` (lines, n), whose bit j tells whether columns[j] is HIGH."""
    out = flags[word]
    out.fill(0)
    for bit, column in enumerate(columns[PER_WORD * word :][:PER_WORD]):
        for row in range(len(out)):
            out[row] |= (ranks[column, row] == HIGH) << bit


@step
def _sum_flagged(flags: Indices, bit: int, values: Floats) -> float:
    """Of the values whose flag has this bit. Both are padded."""
    sums = lanes.doubles(0)
    for start in range(0, len(flags), WIDTH):
        chosen = (lanes.read(flags, start) & 1 << bit != 0) & lanes.inside(flags, start)
        sums = sums + lanes.where(chosen, lanes.read(values, start), 0)
    return lanes.total(sums)


@step
def find_gain(
    flags: Indices, bit: int, labels: Labels, start: int, weights: tuple[float, float]
) -> float:
    """‖Σ_left sρ‖² (1/W_left + 1/W_right) for one column, over the node with these `flags`.

    `weights` are the node's and the least that a child may have. Short of it the gain is 0.
    """
    (total, least), size, squares = weights, len(flags), 0.0
    high = _sum_flagged(flags, bit, part(labels.weights, start, size))
    if min(high, total - high) <= least + TOLERANCE * total / 2:
        return 0.0
    for output in range(len(labels.pseudo)):
        squares += _sum_flagged(flags, bit, line(labels.pseudo, output, start, size)) ** 2
    return squares * total / ((total - high) * high)


@step
def put_in_order(flags: Indices, bit: int, packed: Indices, keys: Indices) -> None:
    """What sorting would give, but for the fields of the `packed` rows. Both are padded."""
    count, mask = 0, 1 << bit
    for rank in range(LOW, HIGH + 1):
        for start in range(count, len(keys), WIDTH):
            lanes.write(keys, start, lanes.integers(rank))
        other = mask if rank == LOW else 0
        for start in range(0, len(flags), WIDTH):
            chosen = (lanes.read(flags, start) & mask != other) & lanes.inside(flags, start)
            count = lanes.pour(packed, count, lanes.counting(start) << 1, chosen)
