"""Doubly robust differences in differences, as in Callaway and Sant'Anna (2021).

A *cell* is a cohort g in a period t. Its effect compares changes since the cohort's last untreated
period, less the fitted untreated change: the cohort's mean, against that of the comparison units
weighted by their odds of being in the cohort. An average weighs cells by their treated units.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from grf_kernels.arrays import Flags, Floats
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.scores.comparison import Comparison
from grf_pipeline.strategies.scores.intervals import Estimate, SummaryRow
from grf_pipeline.strategies.scores.population import Population
from grf_pipeline.tables.panel import Panel


class Cell(NamedTuple):
    """Arrays are by unit. Both sets of weights have the same sum."""

    cohort: int
    period: int
    treated: Floats
    compared: Floats
    gaps: Floats  # the changes, less the fitted ones and the comparison's mean


class Average(NamedTuple):
    estimate: Estimate
    influence: Floats  # by unit


def after_start(cohort: int, period: int) -> bool | None:
    """The group of the cells that make the overall average."""
    return True if period >= cohort else None


@dataclass(frozen=True)
class Differences:
    panel: Panel
    never_only: bool  # whether the not yet treated are kept from being comparisons
    units: Population  # one row for each unit, all of equal weight
    trends: Floats | None  # (units, periods): the fitted untreated outcome, up to a unit's level
    chances: Floats | None  # (units, cohorts): those of being in each

    def _odds(self, cohort: int, eligible: Flags) -> Floats:
        """`eligible` marks the cohorts that are compared with it."""
        odds = np.isin(self.panel.starts, self.panel.cohorts[eligible]).astype(float)
        if self.chances is not None:
            own = self.chances[:, self.panel.cohorts.searchsorted(cohort)]
            odds *= own / self.chances[:, eligible].sum(axis=1)
        return odds

    def cells(
        self, wanted: Callable[[int, int], Any], inside: Flags | None = None
    ) -> Iterator[Cell]:
        """Those that can be compared, among the rows `inside`, unless `wanted` gives None."""
        panel, count = self.panel, len(self.panel.periods)
        levels = panel.outcomes if self.trends is None else panel.outcomes - self.trends
        for cohort in panel.cohorts[panel.cohorts < count].tolist():
            for period in (*range(cohort - 1), *range(cohort, count)):
                last = count - 1 if self.never_only else max(cohort, period)
                if wanted(cohort, period) is None or not (eligible := panel.cohorts > last).any():
                    continue
                changes = levels[:, period] - levels[:, cohort - 1]
                weights = panel.weights * np.isfinite(changes)
                weights *= True if inside is None else inside[panel.rows[:, period]]
                treated = weights * (panel.starts == cohort)
                compared = weights * self._odds(cohort, eligible)
                if treated.any() and compared.any():
                    compared *= treated.sum() / compared.sum()
                    changes = np.nan_to_num(changes)
                    gaps = changes - np.average(changes, weights=compared)
                    yield Cell(cohort, period, treated, compared, gaps)

    def _average(self, sums: Floats) -> Average:
        """`sums` has each unit's treated weight and its gaps, and then the same as a comparison."""
        treated, gains, compared, losses = sums * len(sums[0]) / sums[0].sum()
        influence = gains - gains.mean() * treated - losses
        loadings = treated + compared
        # Only rare events need a floor, which takes all cohorts to be equally noisy.
        floored = (loadings > 0) & self.panel.seldom_changes
        noise = loadings, influence / np.where(floored, loadings, np.inf)
        variance = self.units.variance(influence)
        return Average(self.units.estimate(gains.mean(), variance, *noise), influence)

    def averages(
        self, group: Callable[[int, int], Any], inside: Flags | None = None
    ) -> dict[Any, Average]:
        """By group(cohort, period), in order. A cell whose group is None is left out."""
        sums = defaultdict[Any, Floats](lambda: np.zeros((4, len(self.panel.starts))))
        for cohort, period, treated, compared, gaps in self.cells(group, inside):
            sums[group(cohort, period)] += [treated, treated * gaps, compared, compared * gaps]
        return {key: self._average(sums[key]) for key in sorted(sums)}

    def overall(self, inside: Flags | None = None) -> Estimate:
        if not (found := self.averages(after_start, inside)):
            raise InputError(
                "No treated unit here can be compared with an untreated one over the same two "
                "periods. Choose a larger group."
            )
        return found[True].estimate

    def by_row(self) -> tuple[Floats, Floats]:
        """Outcomes and weights under which a plain comparison of rows gives the same effects."""
        sums = np.zeros((2, *self.panel.rows.shape))
        for _, period, treated, compared, gaps in self.cells(after_start):
            sums[:, :, period] += [(treated + compared) * gaps, treated + compared]
        totals, weights = map(self.panel.by_row, sums)
        return totals / np.where(weights > 0, weights, np.inf), weights


@dataclass(frozen=True, kw_only=True)
class PanelContrast(Comparison):
    """Its scores are those of the rows of `Differences.by_row`, and describe the treated."""

    differences: Differences

    def widest(self, population: Population) -> str:
        return "treated"

    def average(self, population: Population, target: str, term: str) -> SummaryRow:
        if target != "treated":
            raise InputError(
                "A panel identifies only the effect on the treated. Leave the target out."
            )
        return self.average_within(population, "att", term)

    def average_within(self, population: Population, quantity: str, term: str) -> SummaryRow:
        inside = np.zeros(len(self.effect), bool)
        inside[population.rows] = True
        return self.differences.overall(inside).row(quantity, term)
