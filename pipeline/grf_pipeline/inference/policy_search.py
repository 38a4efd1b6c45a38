"""The exact search for the tree of depth 1 or 2 whose actions earn the most."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from grf_kernels.arrays import Counts, Flags, Floats, Indices
from grf_kernels.policy import raise_to_best_split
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
        own = ranks[self.column]
        return np.where(own == MISSING, not self.missing_right, own <= self.rank)


@dataclass(frozen=True, eq=False)
class _Problem(Shared):
    orderings: list[tuple[int, bool]]  # a column, and whether its missing rows come last
    keys: Indices  # (orderings, rows)
    rewards: Floats  # (actions, rows)

    def part(self, rows: Any) -> "_Problem":
        return _Problem(self.orderings, self.keys[:, rows], self.rewards[:, rows])


def _pose(ranks: Indices, rewards: Floats) -> _Problem:
    orderings = [
        (j, last) for j, own in enumerate(ranks) for last in (False, True)[: 1 + (MISSING in own)]
    ]
    keys = [
        np.where(last & (ranks[j] == MISSING), ranks[j].max() + 1, ranks[j])
        for j, last in orderings
    ]
    return _Problem(orderings, np.array(keys, np.uint32), rewards)


def _best_of_prefixes(problem: _Problem, rows: Counts, depth: int) -> Floats:
    """For each i, the most that rows[:i + 1] earn under a tree of depth 0 or 1."""
    rewards = problem.rewards.take(rows, axis=1)
    best = rewards.cumsum(axis=1).max(axis=0)
    for keys in problem.keys.take(rows, axis=1) if depth else ():
        for first, second in itertools.combinations(rewards, 2):
            segments = np.zeros((2 << int(keys.max()).bit_length(), 3))
            raise_to_best_split(keys, first, second, segments, best)
    return best


def _best_cut(ordering: int, problem: _Problem, depth: int) -> tuple[float, int]:
    """The most that a tree with this root ordering earns, and the last key that it sends left."""
    order = np.argsort(problem.keys[ordering], kind="stable")
    keys = problem.keys[ordering, order]
    left, right = (_best_of_prefixes(problem, rows, depth - 1) for rows in (order, order[::-1]))
    values = np.where(keys[:-1] < keys[1:], left[:-1] + right[-2::-1], -np.inf)
    return (values.max(), int(keys[values.argmax()])) if len(values) else (-np.inf, 0)


def _search(problem: _Problem, depth: int, context: Context) -> tuple[float, Split | int]:
    """The best tree of at most this depth. A deeper one must earn more to be chosen."""
    if depth == 0:
        totals = problem.rewards.sum(axis=1)
        return totals.max(), int(totals.argmax())
    label = "Searching policies" * (depth > 1)
    cuts = list(context.map(_best_cut, range(len(problem.keys)), problem, depth, label=label))
    shallow, margin = _search(problem, depth - 1, context), TOLERANCE * abs(problem.rewards).sum()
    value = max(found for found, _ in cuts)
    if value <= shallow[0] + margin:
        return shallow
    ordering = next(index for index, (found, _) in enumerate(cuts) if found >= value - margin)
    left = problem.keys[ordering] <= cuts[ordering][1]
    children = (_search(problem.part(side), depth - 1, context)[1] for side in (left, ~left))
    return value, Split(*problem.orderings[ordering], cuts[ordering][1], *children)


def best_tree(ranks: Indices, rewards: Floats, depth: int, context: Context) -> Split | int:
    """`ranks` is (p, rows) and `rewards` (actions, rows)."""
    return _search(_pose(ranks, rewards), depth, context)[1]


def earnings(tree: Split | int, ranks: Indices, rewards: Floats) -> float:
    """What these rows earn under a tree."""
    if isinstance(tree, int):
        return float(rewards[tree].sum())
    left = tree.goes_left(ranks)
    sides = (tree.left, left), (tree.right, ~left)
    return sum(earnings(child, ranks[:, rows], rewards[:, rows]) for child, rows in sides)
