"""Sort one column of one node on demand, instead of keeping every column sorted.

That pays when p is far above mtry, and at the root for a column of few values. A row is sorted as
one integer: its rank in the high bits, and its position in the low.
"""

from grf_kernels.arrays import WIDTH, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import as_int64, step
from grf_kernels.compiler.views import bit_length, divide, line
from grf_kernels.ranks import Column, fetch

KEYS, ITEMS, SPILL = range(3)  # the lines of the scratch; the last is two
LAST = 0xFFFFFFFF


@step
def _exchange(items: Indices, low: int, high: int, mirrored: bool) -> None:
    first, second = lanes.read(items, low), lanes.read(items, high)
    second = lanes.reverse(second) if mirrored else second
    larger = lanes.larger(first, second)
    lanes.write(items, low, lanes.smaller(first, second))
    lanes.write(items, high, lanes.reverse(larger) if mirrored else larger)


@step
def _sort_by_network(items: Indices) -> None:
    """Batcher's bitonic sort. The last vector is padded with LAST, and absent ones act as such."""
    for start in range(0, len(items), WIDTH):
        lanes.write(items, start, lanes.sort(lanes.read(items, start)))
    run = WIDTH
    while run < len(items):
        distance = run
        while distance >= WIDTH:
            flip = 2 * run - WIDTH if distance == run else distance
            for block in range(distance, len(items), 2 * distance):
                for high in range(block, min(block + distance, len(items)), WIDTH):
                    _exchange(items, high ^ flip, high, distance == run)
            distance >>= 1
        for start in range(0, len(items), WIDTH):
            lanes.write(items, start, lanes.sort_bitonic(lanes.read(items, start)))
        run *= 2


@step
def _sort_by_bits(items: Indices, lowest: int, count: int, spill: Indices) -> None:
    """One stable partition for each of `count` bits. `spill` has two lines."""
    for bit in range(lowest, lowest + count):
        ones = lanes.integers(0)
        for start in range(0, len(items), WIDTH):
            chunk = lanes.read(items, start)
            lanes.write(spill[0], start, chunk)
            lanes.write(spill[1], start, chunk >> bit)
            ones = lanes.where(lanes.inside(items, start), ones + (chunk >> bit & 1), ones)
        divide(spill[0], spill[1], len(items) - as_int64(lanes.total(ones)), items)


@step
def sort_column(
    column: Column, rows: Indices, packed: Indices, scratch: Indices, out: tuple[Indices, Indices]
) -> None:
    """Write these training `rows`, as `packed`, to out[0] by rank, and the ranks to any out[1]."""
    size = len(rows)
    keys, items = line(scratch, KEYS, 0, size), line(scratch, ITEMS, 0, size)
    lowest, highest = fetch(column, rows, keys)
    bits, low = bit_length(highest - lowest), bit_length(size - 1)
    mask = (1 << low) - 1
    # Ranks too long to share 32 bits with positions take several rounds, low digits first.
    for done in range(0, max(bits, 1), 32 - low):
        for start in range(0, size, WIDTH):
            position = lanes.load(items, start) & mask if done else lanes.counting(start)
            key = lanes.gather(keys, position) if done else lanes.read(keys, start)
            item = (key - lowest) >> done << low | position
            lanes.write(items, start, lanes.where(lanes.inside(items, start), item, LAST))
        if bits + low <= 32 and bits > low - 3:
            _sort_by_network(items)
        else:
            _sort_by_bits(items, low, min(bits - done, 32 - low), scratch[SPILL:])
    for start in range(0, size, WIDTH):
        item = lanes.load(items, start)
        lanes.store(out[0], start, lanes.look_up(packed, item & mask))
        if len(out[1]):
            key = (item >> low) + lowest if bits + low <= 32 else lanes.gather(keys, item & mask)
            lanes.store(out[1], start, key)
