"""Columns of two values, which are never sorted.

Each has one cut, so a row's side of it is one bit, and a pass over a node's rows sums 32 columns
at once. A column is put in order only if it goes on to the exact scan.
"""

from grf_kernels.arrays import WIDTH, Counts, Floats, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import kernel, step
from grf_kernels.compiler.views import line, part
from grf_kernels.records import MISSING, TOLERANCE, Labels

PER_WORD = 2 * WIDTH  # flags in a 32-bit integer
LOW, HIGH = MISSING + 1, MISSING + 2  # their ranks
WEIGHT, GAIN = range(2)  # the lines of Search.dummy_sums


@kernel
def set_flags(word: int, ranks: Indices, columns: Counts, flags: Indices) -> None:
    """Fill one line of `flags` (lines, n), whose bit j tells whether columns[j] is HIGH."""
    out = flags[word]
    out.fill(0)
    for bit, column in enumerate(columns[PER_WORD * word :][:PER_WORD]):
        for row in range(len(out)):
            out[row] |= (ranks[column, row] == HIGH) << bit


@step
def _sum_flagged(flags: Indices, values: Floats, squared: bool, out: Floats) -> None:
    """out[j] += the sum of the values whose flag has bit j, or its square."""
    first = second = lanes.doubles(0)
    for row in range(len(flags)):
        value = values[row]
        first = lanes.where(lanes.from_bits(flags[row]), first + value, first)
        second = lanes.where(lanes.from_bits(flags[row] >> WIDTH), second + value, second)
    for start, sums in ((0, first), (WIDTH, second)):
        lanes.write(out, start, lanes.read(out, start) + (sums * sums if squared else sums))


@step
def find_gains(
    flags: Indices, labels: Labels, span: tuple[int, int], weights: tuple[float, float], out: Floats
) -> None:
    """out[GAIN] = ‖Σ_left sρ‖² (1/W_left + 1/W_right) for each column, over a node's `span`.

    `weights` are the node's and the least that a child may have. Short of it the gain is 0.
    """
    (start, size), (total, least) = span, weights
    for word in range(len(flags)):
        node_flags, first = line(flags, word, start, size), PER_WORD * word
        highs, gains = line(out, WEIGHT, first, PER_WORD), line(out, GAIN, first, PER_WORD)
        highs.fill(0.0)
        gains.fill(0.0)
        _sum_flagged(node_flags, part(labels.weights, start, size), False, highs)
        for output in range(len(labels.pseudo)):
            _sum_flagged(node_flags, line(labels.pseudo, output, start, size), True, gains)
        for half in range(0, PER_WORD, WIDTH):
            high = lanes.read(highs, half)
            low = total - high
            gain = lanes.read(gains, half) * total / (low * high)
            enough = lanes.smaller(low, high) > least + TOLERANCE * total / 2
            lanes.write(gains, half, lanes.where(enough, gain, 0))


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
