"""Each row's action under a budget, and what those actions can be expected to gain."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.inference.effects import Effects
from grf_pipeline.runtime.checkpoints import State
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.base import Solution, Status
from grf_pipeline.strategies.scores.intervals import Estimate
from grf_pipeline.tables.columns import finite_columns

MOST_PASSES = 20  # over the steps that still fit, once a costlier one has not
KNOTS = np.array([0, 0.1, 0.3, 0.5, 0.7, 0.9, 1])  # shares of the rows
EDGE, FEWEST_AT_EDGE = 0.01, 20  # a share, and clusters: what lies beyond each end knot


def read_costs(frames: list[pd.DataFrame]) -> Floats:
    """(rows, arms), from a frame of one column for each arm."""
    for frame in frames:
        if frame.shape[1] != 1:
            raise InputError("cost must be a number or one column, or a dict of those by arm.")
    costs = np.hstack([finite_columns(frame, "cost").values for frame in frames])
    for row, arm in np.argwhere(costs < 0)[:1]:
        name = frames[arm].columns[0]
        raise InputError(f"The cost {name!r} is negative in data row {row + 1}. Give 0 or more.")
    return costs


def usable_effects(solution: Solution, columns: Counts) -> Floats:
    """NaN where the data do not identify the effect. No budget is spent there."""
    outside = solution.status == Status.NO_OVERLAP
    return np.where(outside[:, None], np.nan, solution.estimate[:, columns])


def _upgrades(effects: Floats, costs: Floats) -> Iterator[tuple[Any, ...]]:
    """Rounds of steps along each row's upper hull: rows, arms, added costs and gains per cost."""
    rows, (gained, spent) = np.arange(len(effects)), np.zeros((2, len(effects)))
    ceilings = np.full(len(rows), np.inf)
    while len(rows):
        gains, extras = effects[rows] - gained[:, None], costs[rows] - spent[:, None]
        with np.errstate(all="ignore"):
            rates = np.where((gains > 0) & (extras >= 0), gains / abs(extras), -1)
        going = np.flatnonzero(rates.max(axis=1) >= 0)
        rows, arms = rows[going], rates[going].argmax(axis=1)
        ceilings = np.minimum(rates[going, arms], ceilings[going])  # against rounding
        yield rows, arms, extras[going, arms], ceilings
        gained, spent = effects[rows, arms], costs[rows, arms]


def of_chosen(values: Floats, chosen: Counts) -> Floats:
    """Each row's value in its chosen arm. That of action 0, the baseline, is 0."""
    return np.where(chosen > 0, values[np.arange(len(chosen)), chosen - 1], 0.0)


def choose_actions(effects: Floats, costs: Floats, budget: float) -> Counts:
    """Each row's action: 0, or 1 + an arm. `effects` and `costs` are (rows, arms).

    Taking steps in order of gain per cost solves the linear program, but for the one step that
    would have to be split. So the total falls short of its optimum by less than that step's gain.
    """
    if not isinstance(budget, int | float | np.number) or not budget >= 0:
        raise InputError(f"budget = {budget!r} is not valid: give a total of 0 or more.")
    if not len(effects):
        return np.zeros(0, np.int64)
    rounds = zip(*_upgrades(effects, costs), strict=True)
    rows, arms, extras, rates = map(np.concatenate, rounds)
    queue, left, taken = np.argsort(-rates, kind="stable"), float(budget), []
    for _ in range(MOST_PASSES):
        fitting, queue = np.split(queue, [np.cumsum(extras[queue]).searchsorted(left, "right")])
        taken.append(fitting)
        left -= extras[fitting].sum()
        queue = queue[~np.isin(rows[queue], rows[queue[extras[queue] > left]])]
    steps = np.concatenate(taken)
    while True:
        latest = np.full(len(effects), -1)
        np.maximum.at(latest, rows[steps], steps)
        chosen = np.append(arms + 1, 0)[latest]
        if of_chosen(costs, chosen).sum() <= budget:
            return chosen
        steps = steps[:-1]  # sums in another order can differ in their last bit


def actions_table(effects: Floats, costs: Floats, chosen: Counts, names: list[str]) -> pd.DataFrame:
    action = pd.array(names, "str").take(chosen)
    columns = {"effect": of_chosen(effects, chosen), "cost": of_chosen(costs, chosen)}
    return pd.DataFrame({"action": action, **columns})


def _tents(estimates: Floats, knots: Floats) -> Iterator[Floats]:
    """Each knot's share in the line through the values at the knots. Past the ends it is flat."""
    return (np.interp(estimates, knots, own) for own in np.eye(len(knots)))


@dataclass(frozen=True)
class GainCurve:
    """The true effect among rows that have a given estimate, from the training rows' scores.

    A sum of the chosen rows' estimates would flatter, since noise had a part in choosing them.
    """

    knots: Floats  # estimates
    effects: Floats  # at those
    covariance: Floats

    @classmethod
    def each(cls, effects: Effects) -> list["GainCurve"]:
        """Of each contrast, from its out-of-bag estimates."""
        curves = []
        for contrast in effects.contrasts:
            population = contrast.scored_part(effects.population, lambda caution: None)[0]
            seen = contrast.effect[population.rows]
            edge = min(0.5, max(EDGE, FEWEST_AT_EDGE / population.count))
            knots = np.unique(np.quantile(seen, KNOTS.clip(edge, 1 - edge), method="inverted_cdf"))
            design = np.column_stack(list(_tents(contrast.effect, knots)))
            curves.append(cls(knots, *contrast.project(population, design)[:2]))
        return curves

    def total(self, estimates: Floats) -> Floats:
        """The sum of these rows' effects, and its standard error."""
        sums = np.array([own.sum() for own in _tents(estimates, self.knots)])
        return np.array([sums @ self.effects, np.sqrt(sums @ self.covariance @ sums)])

    def state(self) -> State:
        return {"knots": self.knots, "effects": self.effects, "covariance": self.covariance}


def expected_gain(curves: list[GainCurve], effects: Floats, chosen: Counts) -> Estimate:
    """Before cost. The arms share their baseline's noise, so their errors are added in full."""
    by_arm = [curve.total(effects[chosen == arm + 1, arm]) for arm, curve in enumerate(curves)]
    return Estimate(*np.sum(by_arm, axis=0))
