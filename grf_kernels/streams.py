"""SplitMix64 random streams. A stream's state is one word, held in an array of length 1."""

import numpy as np

from grf_kernels.arrays import Indices, Words
from grf_kernels.jit import step


@step
def next_word(stream: Words) -> np.uint64:
    word = stream[0] + np.uint64(0x9E3779B97F4A7C15)
    stream[0] = word
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.uint64(word ^ (word >> np.uint64(31)))


@step
def uniform(stream: Words) -> float:
    """A draw from [0, 1)."""
    return float(np.int64(next_word(stream) >> np.uint64(11))) * 2.0**-53


@step
def below(stream: Words, limit: int) -> int:
    """A draw from 0..limit − 1."""
    return int(np.int64((next_word(stream) >> np.uint64(32)) * np.uint64(limit) >> np.uint64(32)))


@step
def shuffle_front(stream: Words, items: Indices, count: int) -> None:
    """Move a random sample of `count` items, in random order, to the front (Fisher–Yates)."""
    for position in range(count):
        other = np.uint32(position + below(stream, len(items) - position))
        items[position], items[other] = items[other], items[position]
