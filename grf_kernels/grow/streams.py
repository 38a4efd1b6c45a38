"""SplitMix64 random streams. A stream's state is 64 bits, held in an array of length 1."""

import numpy as np

from grf_kernels.arrays import Floats, Indices, Uint64s
from grf_kernels.compiler.jit import step
from grf_kernels.compiler.views import sum_of


@step
def _next(stream: Uint64s) -> np.uint64:
    bits = stream[0] + np.uint64(0x9E3779B97F4A7C15)
    stream[0] = bits
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.uint64(bits ^ (bits >> np.uint64(31)))


@step
def uniform(stream: Uint64s) -> float:
    """A draw from [0, 1)."""
    return float(np.int64(_next(stream) >> np.uint64(11))) * 2.0**-53


@step
def below(stream: Uint64s, limit: int) -> int:
    """A draw from 0..limit − 1."""
    return int(np.int64((_next(stream) >> np.uint64(32)) * np.uint64(limit) >> np.uint64(32)))


@step
def shuffle_front(stream: Uint64s, items: Indices, count: int) -> None:
    """Move a random sample of `count` items, in random order, to the front (Fisher–Yates)."""
    for position in range(count):
        other = np.uint32(position + below(stream, len(items) - position))
        items[position], items[other] = items[other], items[position]


@step
def normal(stream: Uint64s) -> float:
    """A standard normal draw, by Marsaglia's polar method."""
    while True:
        first, second = 2 * uniform(stream) - 1, 2 * uniform(stream) - 1
        square = first * first + second * second
        if 0 < square < 1:
            return first * np.sqrt(-2 * np.log(square) / square)


@step
def choose(stream: Uint64s, weights: Floats) -> int:
    """A position, with a chance in proportion to its weight."""
    left = uniform(stream) * sum_of(weights)
    for position in range(len(weights) - 1):
        left -= weights[position]
        if left < 0:
            return position
    return len(weights) - 1
