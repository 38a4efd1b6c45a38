"""Whom to treat: a shallow tree that maximises the doubly robust reward net of cost."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grf_kernels.arrays import Counts, Floats, Indices
from grf_pipeline.inference.policy_search import Split, best_tree, earnings
from grf_pipeline.inference.results import Estimates
from grf_pipeline.inference.rules import Rule, rules_of
from grf_pipeline.runtime.context import Context
from grf_pipeline.strategies.scores.intervals import row
from grf_pipeline.strategies.scores.population import Population
from grf_pipeline.tables.covariates import Covariates

PRIOR_ROWS = 10
FOLDS = 3
CLEARLY = 1.645  # standard errors by which a larger tree must win


def _order_levels(covariates: Covariates, rows: Counts, rewards: Floats) -> dict[int, Indices]:
    """Each category's codes by mean reward, shrunk so that rare levels do not claim the ends."""
    places, centred = {}, rewards[1:] - rewards[1:].mean(axis=1, keepdims=True)
    for column in covariates.categorical:
        codes, size = covariates.ranks[column, rows], len(covariates.levels[column]) + 1
        counts = np.bincount(codes, minlength=size) + PRIOR_ROWS
        means = max((np.bincount(codes, own, size) / counts for own in centred), key=np.var)
        places[column] = np.unique(means, return_inverse=True)[1].astype(np.uint32) + 1
    return places


def _actions(rules: list[Rule], columns: Mapping[int, Floats], count: int) -> Counts:
    return np.select([rule.holds(columns, count) for rule in rules], [r.action for r in rules])


def _used(rules: list[Rule], covariates: Covariates, rows: Any) -> dict[int, Floats]:
    return {own: covariates.column(own, rows) for rule in rules for own in rule.conditions}


@dataclass(frozen=True)
class _Search:
    """`rewards` is (actions, n), and already carries the rows' weights."""

    covariates: Covariates
    rewards: Floats
    depth: int
    context: Context

    def by_size(self, rows: Counts) -> list[list[Rule]]:
        """The best rules that we find on these rows with at most 1, 2, … leaves."""
        rewards, ranks = self.rewards[:, rows], self.covariates.ranks[:, rows].astype(np.uint32)
        places = _order_levels(self.covariates, rows, rewards)
        for column, own in places.items():
            ranks[column] = own[ranks[column]]
        trees = [best_tree(ranks, rewards, own, self.context) for own in range(self.depth + 1)]
        if self.depth == 2:
            pruned = [trees[1], *_with_one_side_pruned(trees[2], len(rewards))]
            trees.insert(2, max(pruned, key=lambda tree: earnings(tree, ranks, rewards)))
        return [list(rules_of(tree, self.covariates, places, rows)) for tree in trees]

    def earned(self, rules: list[Rule], rows: Counts) -> Floats:
        return self.rewards[_actions(rules, _used(rules, self.covariates, rows), len(rows)), rows]

    def cross_validated(self, learning: Population, seed: int) -> list[Rule]:
        """The smallest tree that no larger one clearly beats on held-out folds."""
        folds, rows = learning.folds(FOLDS, np.random.default_rng([seed, FOLDS])), learning.rows
        earned = np.zeros((2 * self.depth, len(rows)))
        for fold in np.unique(folds):
            for line, rules in zip(earned, self.by_size(rows[folds != fold]), strict=True):
                line[folds == fold] = self.earned(rules, rows[folds == fold])
        gains = (earned[earned.sum(axis=1).argmax()] - earned) / learning.omega
        means = (gains * learning.omega).sum(axis=1)
        beaten = [
            mean > CLEARLY * np.sqrt(learning.variance(gain - mean))
            for gain, mean in zip(gains, means, strict=True)
        ]
        return self.by_size(rows)[beaten.index(False)]


def _with_one_side_pruned(tree: Split | int, actions: int) -> list[Split]:
    if isinstance(tree, int):
        return []
    return [
        pruned
        for action in range(actions)
        for pruned in (replace(tree, left=action), replace(tree, right=action))
    ]


@dataclass(frozen=True, repr=False)
class Policy(Estimates):
    """A rule learnt on half of the clusters. Its rows are net gains per row on the other half."""

    leaves: list[Rule]
    actions: list[str]
    covariates: Covariates

    @property
    def rules(self) -> list[str]:
        """Each leaf's conditions, then its action."""
        return [f"{own.words(self.covariates)} → {self.actions[own.action]}" for own in self.leaves]

    def predict(self, X: Any = None) -> Any:
        """The chosen action for each row of X, or for each training row."""
        if X is None:
            columns = _used(self.leaves, self.covariates, slice(None))
            count = self.covariates.ranks.shape[1]
        else:
            points = self.covariates.match(X)
            columns, count = dict(enumerate(points.T)), len(points)
        return np.array(self.actions)[_actions(self.leaves, columns, count)]

    def __repr__(self) -> str:
        return "\n".join([*self.rules, "", super().__repr__()])


def learn_policy(
    population: Population,
    rewards: Floats,
    names: tuple[Covariates, list[str]],
    depth: int,
    seed: int,
    context: Context,
) -> Policy:
    """`rewards` (actions, n) is 0 for the first action. `names` is (covariates, actions)."""
    (covariates, actions), count = names, rewards.shape[1]
    halves = population.folds(2, np.random.default_rng([seed, depth]))
    learning, held_out = (population.take(np.flatnonzero(halves == half)) for half in (0, 1))
    weighted = np.zeros_like(rewards)
    weighted[:, learning.rows] = rewards[:, learning.rows] * learning.omega
    rules = _Search(covariates, weighted, depth, context).cross_validated(learning, seed)
    columns = _used(rules, covariates, slice(None))
    earned = rewards[_actions(rules, columns, count), np.arange(count)]
    found = [
        row("policy_value", f"against {action} for all", *held_out.mean(earned - reward))
        for action, reward in zip(actions, rewards, strict=True)
    ]
    for rule in rules:
        mask = rule.holds(columns, count)
        if len(np.unique(held_out.units[mask[held_out.rows]])) > 1:
            for other in [rule.action] if rule.action else range(1, len(actions)):
                who = "if" if rule.conditions else "for"
                term = f"{actions[other]} {who} {rule.words(covariates)}"
                found.append(row("policy_leaf", term, *held_out.tilt(mask).mean(rewards[other])))
    return Policy.of(found, leaves=rules, actions=actions, covariates=covariates)
