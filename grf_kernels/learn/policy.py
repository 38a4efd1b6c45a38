"""The exact search for a depth-2 policy tree, in O(p² n log n) per pair of actions.

As rows cross the root's threshold, a segment tree over a second column's ranks keeps the best
prefix of the reward difference between two actions, which is that child's best split.
"""

from grf_kernels.arrays import Floats, Indices
from grf_kernels.compiler.jit import kernel, step

TOTAL, HIGHEST, LOWEST = range(3)  # of a segment's prefix sums, the empty one included


@step
def _insert(segments: Floats, rank: int, amount: float) -> None:
    node = len(segments) // 2 + rank
    total = segments[node, TOTAL] + amount
    highest, lowest = max(total, 0.0), min(total, 0.0)
    while True:
        segments[node, TOTAL] = total
        segments[node, HIGHEST] = highest
        segments[node, LOWEST] = lowest
        if node == 1:
            return
        node >>= 1
        left, right = segments[2 * node], segments[2 * node + 1]
        total = left[TOTAL] + right[TOTAL]
        highest = max(left[HIGHEST], left[TOTAL] + right[HIGHEST])
        lowest = min(left[LOWEST], left[TOTAL] + right[LOWEST])


@kernel
def raise_to_best_split(
    ranks: Indices, first: Floats, second: Floats, segments: Floats, best: Floats
) -> None:
    """Raise best[i] to the most that rows 0..i earn under one split on `ranks` and two actions.

    `first` and `second` are the actions' rewards. `segments` (2 × a power of 2 above the
    highest rank, 3) is zeroed scratch.
    """
    all_first = all_second = 0.0
    for row in range(len(ranks)):
        _insert(segments, ranks[row], first[row] - second[row])
        all_first, all_second = all_first + first[row], all_second + second[row]
        earned = max(all_second + segments[1, HIGHEST], all_first - segments[1, LOWEST])
        best[row] = max(best[row], earned)
