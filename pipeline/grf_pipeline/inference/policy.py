"""Whom to treat: a shallow tree that maximises the doubly robust reward net of cost."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grf_kernels.arrays import Counts, Floats, Indices
from grf_pipeline.inference.policy_search import Split, best_tree, earnings
from grf_pipeline.inference.results import Estimates
from grf_pipeline.inference.rule_formats import describe_rules, rules_as_sql
from grf_pipeline.inference.rules import Rule, rules_of
from grf_pipeline.runtime.context import Context
from grf_pipeline.strategies.scores.population import Population
from grf_pipeline.tables.covariates import Covariates

PRIOR_ROWS = 10
FOLDS = 3
CLEARLY = 1.645  # standard errors by which a larger tree must win


def _order_levels(covariates: Covariates, rows: Counts, rewards: Floats) -> dict[int, Indices]:
    """Each category's codes by mean reward, shrunk so that rare levels do not claim the ends."""
    orders, centred = {}, rewards[1:] - rewards[1:].mean(axis=1, keepdims=True)
    for column in covariates.categorical:
        codes, size = covariates.ranks[column, rows], len(covariates.levels[column]) + 1
        counts = np.bincount(codes, minlength=size) + PRIOR_ROWS
        means = max((np.bincount(codes, reward, size) / counts for reward in centred), key=np.var)
        orders[column] = np.unique(means, return_inverse=True)[1].astype(np.uint32) + 1
    return orders


def _actions(rules: list[Rule], columns: Mapping[int, Floats], count: int) -> Counts:
    masks = [rule.holds(columns, count) for rule in rules]
    return np.select(masks, [rule.action for rule in rules])


def actions_at(rules: list[Rule], points: Floats) -> Counts:
    return _actions(rules, dict(enumerate(points.T)), len(points))


def _used(rules: list[Rule], covariates: Covariates, rows: Any) -> dict[int, Floats]:
    return {column: covariates.column(column, rows) for rule in rules for column in rule.conditions}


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
        orders = _order_levels(self.covariates, rows, rewards)
        for column, level_ranks in orders.items():
            ranks[column] = level_ranks[ranks[column]]
        trees = [best_tree(ranks, rewards, depth, self.context) for depth in range(self.depth + 1)]
        if self.depth == 2:
            pruned = [trees[1], *_with_one_side_pruned(trees[2], len(rewards))]
            trees.insert(2, max(pruned, key=lambda tree: earnings(tree, ranks, rewards)))
        return [list(rules_of(tree, self.covariates, orders, rows)) for tree in trees]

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
    """A rule for whom to treat, learnt on half of the clusters and valued on the other half.

    Its `Estimates` are gains per row, net of cost. A row "policy_value" compares the rule with
    one action for all. A row "policy_leaf" compares an action with the baseline, within a leaf.

    Attributes
    ----------
    rules : list of str
        Each leaf's conditions, then its action.
    actions : list of str
        "control" and "treat", or the arms' names with the baseline first.
    table : DataFrame
        As in `Estimates`.
    leaves : list of Rule
        The rules, in the form that `predict` applies.
    covariates : Covariates
        The training rows' covariates, with which new rows are matched.
    training_leaves : callable or None
        For a partitioned table, what finds the rule that holds in each training row.

    Examples
    --------
    >>> from grf_pipeline import CausalForest
    {example covariates}
    {example trial}
    >>> forest = CausalForest(n_estimators=100).fit(X, y, treatment=treated)
    >>> result = forest.policy_tree(depth=1, cost=2)
    >>> result.rules
    ['urban <= 0 → control', 'urban > 0 → treat']
    >>> result.estimate["against treat for all"].item() > 0
    True
    """

    leaves: list[Rule]
    actions: list[str]
    covariates: Covariates
    training_leaves: Callable[[], Counts] | None = None

    @property
    def rules(self) -> list[str]:
        """Each leaf's conditions, then its action."""
        covariates, actions = self.covariates, self.actions
        return [f"{leaf.describe(covariates)} → {actions[leaf.action]}" for leaf in self.leaves]

    def predict(self, X: Any = None) -> Any:
        """The action that the rule chooses for each row.

        Parameters
        ----------
        X : array or table of shape (rows, covariates), optional
            New rows. By default, the training rows.

        Returns
        -------
        ndarray of str, of shape (rows,)
            One of `actions`.

        Examples
        --------
        >>> result.predict(pd.DataFrame({"age": 40, "urban": [0, 1]})).tolist()
        ['control', 'treat']
        """
        actions = np.array(self.actions)
        if X is not None:
            return actions[actions_at(self.leaves, self.covariates.match(X))]
        find = self.training_leaves or functools.partial(leaves_of, self.leaves, self.covariates)
        return actions[[leaf.action for leaf in self.leaves]][find()]

    def to_dict(self) -> dict[str, Any]:
        """The rule as plain values, ready for JSON.

        Returns
        -------
        dict
            The `actions`, and the `rules`: each has an `action` and its `conditions`. A condition
            names a `covariate` and its `kind`. A value meets it if it is `above` and `at_most`
            any such bounds, and `in` or `not_in` any such list. `blank` says whether a blank does.

        Examples
        --------
        >>> result.to_dict()["rules"][1]["conditions"]
        [{'covariate': 'urban', 'kind': 'number', 'above': 0.0, 'blank': False}]
        """
        return describe_rules(self.leaves, self.actions, self.covariates)

    def to_sql(self) -> str:
        """The rule as one CASE expression in standard SQL, whose value is that of `predict`.

        Dates must be of a date type, or ISO text. Times must be in UTC.

        Returns
        -------
        str
            An expression over columns that have the covariates' names.

        Examples
        --------
        >>> import sqlite3
        >>> query = f"SELECT {result.to_sql()} FROM (SELECT 1 AS urban)"
        >>> sqlite3.connect(":memory:").execute(query).fetchall()
        [('treat',)]
        """
        return rules_as_sql(self.to_dict(), self.covariates)

    def __repr__(self) -> str:
        return "\n".join([*self.rules, "", super().__repr__()])


def find_rules(
    population: Population,
    rewards: Floats,
    covariates: Covariates,
    depth: int,
    seed: int,
    context: Context,
) -> tuple[list[Rule], Population, Population]:
    """The rules, the half that found them and the other half. `rewards` is (actions, n)."""
    halves = population.folds(2, np.random.default_rng([seed, depth]))
    learning, held_out = (population.take(np.flatnonzero(halves == half)) for half in (0, 1))
    weighted = np.zeros_like(rewards)
    weighted[:, learning.rows] = rewards[:, learning.rows] * learning.omega
    rules = _Search(covariates, weighted, depth, context).cross_validated(learning, seed)
    return rules, learning, held_out


def leaves_of(rules: list[Rule], covariates: Covariates) -> Counts:
    """The number of the rule that holds in each row."""
    columns, count = _used(rules, covariates, slice(None)), covariates.ranks.shape[1]
    return np.select([rule.holds(columns, count) for rule in rules], range(len(rules)))


def value_policy(
    rules: list[Rule],
    held_out: Population,
    rewards: Floats,
    leaves: Counts,
    names: tuple[Covariates, list[str]],
) -> Policy:
    """`rewards` (actions, n) is 0 for the first action. `names` is (covariates, actions)."""
    covariates, actions = names
    earned = rewards[np.array([rule.action for rule in rules])[leaves], np.arange(len(leaves))]
    gains = [
        held_out.mean(earned - reward).row("policy_value", f"against {action} for all")
        for action, reward in zip(actions, rewards, strict=True)
    ]
    for leaf, rule in enumerate(rules):
        mask = leaves == leaf
        if len(np.unique(held_out.units[mask[held_out.rows]])) > 1:
            for other in [rule.action] if rule.action else range(1, len(actions)):
                who = "if" if rule.conditions else "for"
                term = f"{actions[other]} {who} {rule.describe(covariates)}"
                gains.append(held_out.reweight(mask).mean(rewards[other]).row("policy_leaf", term))
    return Policy.of(gains, leaves=rules, actions=actions, covariates=covariates)
