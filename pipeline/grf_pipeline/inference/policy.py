"""Whom to treat: a shallow tree that maximises the doubly robust reward net of cost."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from grf_kernels.arrays import Counts, Flags, Floats, Indices
from grf_kernels.policy import raise_to_best_split
from grf_kernels.records import MISSING, TOLERANCE
from grf_pipeline.backends.base import Backend, Shared
from grf_pipeline.forest.trees import conditions, describe_split
from grf_pipeline.inference.population import Population
from grf_pipeline.inference.results import Estimates, row
from grf_pipeline.tables.covariates import Covariates

PRIOR_ROWS = 10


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


def _search(problem: _Problem, depth: int, backend: Backend) -> tuple[float, Split | int]:
    """The best tree of at most this depth. A deeper one must earn more to be chosen."""
    if depth == 0:
        totals = problem.rewards.sum(axis=1)
        return totals.max(), int(totals.argmax())
    label = "Searching policies" * (depth > 1)
    cuts = list(backend.map(label, _best_cut, range(len(problem.keys)), problem, depth))
    shallow, margin = _search(problem, depth - 1, backend), TOLERANCE * abs(problem.rewards).sum()
    value = max(found for found, _ in cuts)
    if value <= shallow[0] + margin:
        return shallow
    ordering = next(index for index, (found, _) in enumerate(cuts) if found >= value - margin)
    left = problem.keys[ordering] <= cuts[ordering][1]
    children = (_search(problem.part(side), depth - 1, backend)[1] for side in (left, ~left))
    return value, Split(*problem.orderings[ordering], cuts[ordering][1], *children)


def best_tree(ranks: Indices, rewards: Floats, depth: int, backend: Backend) -> Split | int:
    """`ranks` is (p, rows) and `rewards` (actions, rows)."""
    return _search(_pose(ranks, rewards), depth, backend)[1]


@dataclass(frozen=True)
class _Columns:
    """The covariates, with each category's levels in order of their mean reward."""

    covariates: Covariates
    places: dict[int, Indices]

    @classmethod
    def of(cls, covariates: Covariates, rows: Counts, rewards: Floats) -> "_Columns":
        """Means are shrunk by a few rows, so that rare levels do not claim the ends."""
        places, centred = {}, rewards[1:] - rewards[1:].mean(axis=1, keepdims=True)
        for column in covariates.categorical:
            codes, size = covariates.ranks[column, rows], len(covariates.levels[column]) + 1
            counts = np.bincount(codes, minlength=size) + PRIOR_ROWS
            means = max((np.bincount(codes, own, size) / counts for own in centred), key=np.var)
            places[column] = np.unique(means, return_inverse=True)[1].astype(np.uint32) + 1
        return cls(covariates, places)

    def ranks(self, X: Any = None) -> Indices:
        own = self.covariates
        ranks = own.ranks.astype(np.uint32) if X is None else own.rank(own.match(X))
        for column, places in self.places.items():
            ranks[column] = places[ranks[column]]
        return ranks

    def conditions(self, node: Split) -> tuple[str, str]:
        places = self.places.get(node.column, ())
        split = describe_split(self.covariates, node.column, node.rank, node.missing_right, places)
        return conditions(
            split | {"missing": None} if self.covariates.ranks[node.column].all() else split
        )


def leaves(
    node: Split | int, ranks: Indices, columns: _Columns
) -> Iterator[tuple[list[str], Any, int]]:
    """Each leaf's conditions, the mask of its rows and its action."""
    if isinstance(node, int):
        yield [], np.ones(ranks.shape[1], bool), node
        return
    words, left = columns.conditions(node), node.goes_left(ranks)
    for child, condition, mask in ((node.left, words[0], left), (node.right, words[1], ~left)):
        for below, inside, action in leaves(child, ranks, columns):
            yield [condition, *below], mask & inside, action


def _actions(tree: Split | int, ranks: Indices, columns: _Columns) -> Any:
    return sum(mask * action for _, mask, action in leaves(tree, ranks, columns))


@dataclass(frozen=True, repr=False)
class Policy(Estimates):
    """A rule learnt on half of the clusters. Its rows are net gains per row on the other half."""

    tree: Split | int
    actions: list[str]
    columns: _Columns

    @property
    def rules(self) -> list[str]:
        found = leaves(self.tree, self.columns.ranks(), self.columns)
        return [f"{_joined(words)} → {self.actions[action]}" for words, _, action in found]

    def predict(self, X: Any = None) -> Any:
        """The chosen action for each row of X, or for each training row."""
        return np.array(self.actions)[_actions(self.tree, self.columns.ranks(X), self.columns)]

    def __repr__(self) -> str:
        return "\n".join([*self.rules, "", super().__repr__()])


def _joined(words: list[str]) -> str:
    return (
        " and ".join(f"({word})" if " or " in word and words[1:] else word for word in words)
        or "everyone"
    )


def learn_policy(
    population: Population,
    rewards: Floats,
    names: tuple[Covariates, list[str]],
    depth: int,
    seed: int,
    backend: Backend,
) -> Policy:
    """`rewards` (actions, n) is 0 for the first action. `names` is (covariates, actions)."""
    covariates, actions = names
    learning = population.folds(2, np.random.default_rng([seed, depth])) == 0
    rows, held_out = population.rows[learning], population.take(np.flatnonzero(~learning))
    weighted = rewards[:, rows] * population.omega[learning]
    ranks = (columns := _Columns.of(covariates, rows, weighted)).ranks()
    tree = best_tree(ranks[:, rows], weighted, depth, backend)
    earned = rewards[_actions(tree, ranks, columns), np.arange(rewards.shape[1])]
    found = [
        row("policy_value", f"against {action} for all", *held_out.mean(earned - reward))
        for action, reward in zip(actions, rewards, strict=True)
    ]
    for words, mask, action in leaves(tree, ranks, columns):
        if len(np.unique(held_out.units[mask[held_out.rows]])) > 1:
            for other in [action] if action else range(1, len(actions)):
                term = f"{actions[other]} if {_joined(words)}"
                found.append(row("policy_leaf", term, *held_out.tilt(mask).mean(rewards[other])))
    return Policy.of(found, tree=tree, actions=actions, columns=columns)
