"""The exact search for the tree of depth 1 or 2 whose actions earn the most."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from grf_kernels.arrays import Counts, Flags, Floats, Indices
from grf_kernels.learn.policy import raise_to_best_split
from grf_kernels.records import MISSING, TOLERANCE
from grf_pipeline.runtime.backend import Shared
from grf_pipeline.runtime.context import Context


@dataclass(frozen=True)
class Split:
    column: int
    missing_right: bool
    rank: int  # observed values up to this rank go left
    left: "Split | int"  # a leaf is its action
    right: "Split | int"

    def goes_left(self, ranks: Indices) -> Flags:
        column = ranks[self.column]
        return np.where(column == MISSING, not self.missing_right, column <= self.rank)


@dataclass(frozen=True, eq=False)
class _Rewards(Shared):
    orderings: list[tuple[int, bool]]  # a column, and whether its missing rows come last
    keys: Indices  # (orderings, rows)
    rewards: Floats  # (actions, rows)

    def part(self, rows: Any) -> "_Rewards":
        return _Rewards(self.orderings, self.keys[:, rows], self.rewards[:, rows])


def _tabulate(ranks: Indices, rewards: Floats) -> _Rewards:
    orderings, keys = [], []
    for column, key in enumerate(ranks):
        orderings.append((column, False))
        keys.append(key)
        if MISSING in key:
            orderings.append((column, True))
            keys.append(np.where(key == MISSING, key.max() + 1, key))
    return _Rewards(orderings, np.array(keys, np.uint32), rewards)


def _best_of_prefixes(table: _Rewards, rows: Counts, depth: int) -> Floats:
    """For each i, the most that rows[:i + 1] earn under a tree of depth 0 or 1."""
    rewards = table.rewards.take(rows, axis=1)
    best = rewards.cumsum(axis=1).max(axis=0)
    for keys in table.keys.take(rows, axis=1) if depth else ():
        for first, second in itertools.combinations(rewards, 2):
            segments = np.zeros((2 << int(keys.max()).bit_length(), 3))
            raise_to_best_split(keys, first, second, segments, best)
    return best


def _best_cut(ordering: int, table: _Rewards, depth: int) -> tuple[float, int]:
    """The most that a tree with this root ordering earns, and the last key that it sends left."""
    order = np.argsort(table.keys[ordering], kind="stable")
    keys = table.keys[ordering, order]
    left, right = (_best_of_prefixes(table, rows, depth - 1) for rows in (order, order[::-1]))
    values = np.where(keys[:-1] < keys[1:], left[:-1] + right[-2::-1], -np.inf)
    return (values.max(), int(keys[values.argmax()])) if len(values) else (-np.inf, 0)


def _search(table: _Rewards, depth: int, context: Context) -> tuple[float, Split | int]:
    """The best tree of at most this depth. A deeper one must earn more to be chosen."""
    if depth == 0:
        totals = table.rewards.sum(axis=1)
        return totals.max(), int(totals.argmax())
    label = "Searching policies" * (depth > 1)
    cuts = list(context.map(_best_cut, range(len(table.keys)), table, depth, label=label))
    shallow, margin = _search(table, depth - 1, context), TOLERANCE * abs(table.rewards).sum()
    value = max(earned for earned, _ in cuts)
    if value <= shallow[0] + margin:
        return shallow
    ordering = next(index for index, (earned, _) in enumerate(cuts) if earned >= value - margin)
    left = table.keys[ordering] <= cuts[ordering][1]
    children = (_search(table.part(side), depth - 1, context)[1] for side in (left, ~left))
    return value, Split(*table.orderings[ordering], cuts[ordering][1], *children)


def best_tree(ranks: Indices, rewards: Floats, depth: int, context: Context) -> Split | int:
    """`ranks` is (p, rows) and `rewards` (actions, rows)."""
    return _search(_tabulate(ranks, rewards), depth, context)[1]


def earnings(tree: Split | int, ranks: Indices, rewards: Floats) -> float:
    """What these rows earn under a tree."""
    if isinstance(tree, int):
        return float(rewards[tree].sum())
    left = tree.goes_left(ranks)
    sides = (tree.left, left), (tree.right, ~left)
    return sum(earnings(child, ranks[:, rows], rewards[:, rows]) for child, rows in sides)
