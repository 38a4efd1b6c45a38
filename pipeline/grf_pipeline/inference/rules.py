"""A policy tree as rules that people can read, in the covariates' own values.

Predictions come from these rules, so what is printed is exactly what is applied.
"""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from grf_kernels.arrays import Counts, Flags, Floats, Indices
from grf_pipeline.inference.policy_search import Split
from grf_pipeline.tables.covariates import Covariates

STRAY_SHARE = 0.05  # of the blank rows; so few values on their side are noise
ROUNDING_SHARE = 0.002  # of the rows, which a rounder threshold may move to the other side


@dataclass(frozen=True)
class Condition:
    """On one covariate: low < value ≤ high; or for a category, a code among `codes`."""

    low: float = -np.inf
    high: float = np.inf
    codes: frozenset[int] | None = None
    blank: bool = True  # whether a blank, or a level unseen in training, meets it

    def __and__(self, other: "Condition") -> "Condition":
        sets = [codes for codes in (self.codes, other.codes) if codes is not None]
        return Condition(
            max(self.low, other.low),
            min(self.high, other.high),
            frozenset.intersection(*sets) if sets else None,
            self.blank and other.blank,
        )

    def holds(self, values: Floats) -> Flags:
        if self.codes is not None:
            return np.where(values >= 1, np.isin(values, list(self.codes)), self.blank)
        above = (values > self.low) | (self.low == -np.inf)
        return np.where(np.isnan(values), self.blank, above & (values <= self.high) & self._open)

    @property
    def _open(self) -> bool:
        return self.low < self.high

    def _of_values(self, covariates: Covariates, column: int) -> str:
        name, levels = covariates.names[column], covariates.levels[column]

        def show(value: float) -> str:
            shown = covariates.show(column, value)
            return f"{shown:.15g}" if isinstance(shown, float) else shown

        if self.codes is not None:
            labels = {code: covariates.show(column, code) for code in levels}
            met = sorted(labels[code] for code in levels if code in self.codes)
            rest = sorted(labels[code] for code in levels if code not in self.codes)
            if self.blank and 0 < len(rest) < len(met):
                return f"{name} not in {rest}"
            return f"{name} in {met}" * bool(met)
        if not self._open:
            return ""
        if self.low == -np.inf:
            bounded = self.high < np.inf
            return f"{name} <= {show(self.high)}" if bounded else f"{name} is not missing"
        if self.high == np.inf:
            return f"{name} > {show(self.low)}"
        return f"{show(self.low)} < {name} <= {show(self.high)}"

    def describe(self, covariates: Covariates, column: int) -> str:
        """Blanks are mentioned only if the training data have some."""
        if not (text := self._of_values(covariates, column)):
            return f"{covariates.names[column]} is missing"
        return text + " or missing" * (self.blank and not covariates.is_complete[column])


@dataclass(frozen=True)
class Rule:
    conditions: dict[int, Condition]  # by column
    action: int

    def holds(self, columns: Mapping[int, Floats], count: int) -> Flags:
        met = (test.holds(columns[column]) for column, test in self.conditions.items())
        return functools.reduce(np.logical_and, met, np.ones(count, bool))

    def describe(self, covariates: Covariates) -> str:
        parts = [test.describe(covariates, column) for column, test in self.conditions.items()]
        bracketed = (f"({part})" if " or " in part and parts[1:] else part for part in parts)
        return " and ".join(bracketed) or "everyone"


def roundest(low: float, high: float) -> float:
    """The number with the fewest digits in [low, high)."""
    if not np.isfinite(low) or not np.isfinite(high):
        return low
    if low <= 0 < high:
        return 0.0
    first = int(np.floor(np.log10(max(abs(low), abs(high)))))
    for power in range(first, first - 15, -1):
        candidate = round(float(np.ceil(low / 10.0**power - 1e-9)) * 10.0**power, -power)
        if low <= candidate < high:
            return candidate
    return low


def _threshold(covariates: Covariates, split: Split, rows: Counts) -> float:
    """A round value that parts these rows nearly as the split does."""
    values = np.sort(covariates.column(split.column, rows))
    values = values[~np.isnan(values)]
    exact = covariates.levels[split.column][split.rank - 1]
    cut, slack = int(np.searchsorted(values, exact, "right")), int(ROUNDING_SHARE * len(values))
    if not 0 < cut < len(values):
        return exact
    low, high = values[max(cut - 1 - slack, 0)], values[min(cut + slack, len(values) - 1)]
    return roundest(low, high)


def _sides(
    covariates: Covariates, split: Split, places: Mapping[int, Indices], rows: Counts
) -> tuple[Condition, Condition]:
    if split.column in places:
        left = places[split.column] <= split.rank
        first, second = (
            Condition(codes=frozenset(np.flatnonzero(side).tolist()), blank=bool(side[0]))
            for side in (left, ~left)
        )
        return first, second
    ranks = covariates.ranks[split.column, rows]
    beside = (ranks > split.rank) if split.missing_right else (ranks > 0) & (ranks <= split.rank)
    if beside.sum() < STRAY_SHARE * (ranks == 0).sum() or not split.rank:
        blank, observed = Condition(np.inf), Condition(blank=False)
        return (observed, blank) if split.missing_right else (blank, observed)
    threshold = _threshold(covariates, split, rows)
    return (
        Condition(high=threshold, blank=not split.missing_right),
        Condition(low=threshold, blank=split.missing_right),
    )


def rules_of(
    node: Split | int, covariates: Covariates, places: Mapping[int, Indices], rows: Counts
) -> Iterator[Rule]:
    """A rule for each leaf. `places` orders the categories' codes, and `rows` grew the tree."""
    if isinstance(node, int):
        yield Rule({}, node)
        return
    sides, column = _sides(covariates, node, places, rows), node.column
    for side, child in zip(sides, (node.left, node.right), strict=True):
        inside = rows[side.holds(covariates.column(column, rows))]
        for rule in rules_of(child, covariates, places, inside):
            joined = side & rule.conditions.get(column, Condition())
            yield replace(rule, conditions={column: joined} | rule.conditions | {column: joined})
