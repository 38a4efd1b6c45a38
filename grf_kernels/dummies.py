"""Columns of two values, which are never sorted.

Each has one cut, so a row's side of it is one bit, and a pass over a node's rows sums 32 columns
at once. A column is put in order only if it goes on to the exact scan.
"""

from grf_kernels import lanes
from grf_kernels.arrays import Counts, Floats, Indices
from grf_kernels.emitter import WIDTH
from grf_kernels.jit import kernel, step
from grf_kernels.records import MISSING, TOLERANCE, Labels
from grf_kernels.views import line, part

PER_WORD = 2 * WIDTH
LOW, HIGH = MISSING + 1, MISSING + 2  # their ranks
WEIGHT, GAIN = range(2)  # the lines of Search.dummy_sums


@kernel
def set_flags(word: int, ranks: Indices, columns: Counts, flags: Indices) -> None:
    """Fill one line of `flags` (words, n), whose bit j tells whether columns[j] is HIGH."""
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
        value = lanes.doubles(values[row])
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
    (start, size), (total, least), zero = span, weights, lanes.doubles(0)
    for word in range(len(flags)):
        own, first = line(flags, word, start, size), PER_WORD * word
        highs, gains = line(out, WEIGHT, first, PER_WORD), line(out, GAIN, first, PER_WORD)
        highs.fill(0.0)
        gains.fill(0.0)
        _sum_flagged(own, part(labels.weights, start, size), False, highs)
        for output in range(len(labels.pseudo)):
            _sum_flagged(own, line(labels.pseudo, output, start, size), True, gains)
        for half in range(0, PER_WORD, WIDTH):
            high = lanes.read(highs, half)
            low = lanes.doubles(total) - high
            gain = lanes.read(gains, half) * lanes.doubles(total) / (low * high)
            enough = lanes.smaller(low, high) > lanes.doubles(least + TOLERANCE * total / 2)
            lanes.write(gains, half, lanes.where(enough, gain, zero))


@step
def put_in_order(flags: Indices, bit: int, words: Indices, keys: Indices) -> None:
    """What sorting would give, but for the fields of the `words`. `keys` is padded."""
    count, mask = 0, lanes.integers(1 << bit)
    for rank in range(LOW, HIGH + 1):
        for start in range(count, len(keys), WIDTH):
            lanes.write(keys, start, lanes.integers(rank))
        other = mask if rank == LOW else lanes.integers(0)
        for start in range(0, len(flags), WIDTH):
            chosen = (lanes.read(flags, start) & mask != other) & lanes.inside(flags, start)
            count = lanes.append(words, count, lanes.counting(start) << lanes.integers(1), chosen)
