"""Doubly robust differences in differences, as in Callaway and Sant'Anna (2021).

A *cell* is a cohort g in a period t. Its effect compares changes since the cohort's last untreated
period, less the fitted untreated change: the cohort's mean, against that of the comparison units
weighted by their odds of being in the cohort. An average weighs cells by their treated units.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from grf_kernels.arrays import Counts, Flags, Floats
from grf_pipeline.runtime.backend import Carried
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.scores.comparison import Comparison
from grf_pipeline.strategies.scores.intervals import Estimate, SummaryRow
from grf_pipeline.strategies.scores.population import Population, Selection
from grf_pipeline.tables.panel import Panel
from grf_pipeline.tables.partitions import Arrays, Partition, add_up
from grf_pipeline.tables.unit_blocks import Regrouping
from grf_pipeline.tables.whole_table import AnyTable, WholeTable

Grouping = Callable[[int, int], Any]  # a cohort and a period to their group, or to None


class Cell(NamedTuple):
    """Arrays are by unit."""

    number: int  # among those that are wanted
    treated: Floats
    compared: Floats
    changes: Floats  # less the fitted ones

    def totals(self) -> list[float]:
        return [self.treated.sum(), self.compared.sum(), (self.compared * self.changes).sum()]


class Average(NamedTuple):
    estimate: Estimate
    influence: Floats  # by unit


def after_start(cohort: int, period: int) -> bool | None:
    """The group of the cells that make the overall average."""
    return True if period >= cohort else None


@dataclass(frozen=True)
class Wanted:
    """Some cells of the whole table."""

    cohorts: Counts  # all of the table's
    never_only: bool  # whether the not yet treated are kept from being comparisons
    adjusted: bool = True  # whether any fits on the covariates are used
    cells: tuple[tuple[int, int], ...] = ()  # cohorts and periods
    totals: Floats | None = None  # `Cell.totals` over all the blocks, if there are several


@dataclass(frozen=True)
class Block:
    """Some units, with all their rows."""

    panel: Panel
    trends: Floats | None  # (units, periods): the fitted untreated outcome, up to a unit's level
    chances: Floats | None  # (units, cohorts): those of being in each

    def _odds(self, cohort: int, eligible: Flags, wanted: Wanted) -> Floats:
        """`eligible` marks the cohorts that are compared with it."""
        odds = np.isin(self.panel.starts, wanted.cohorts[eligible]).astype(float)
        if self.chances is not None and wanted.adjusted:
            own = self.chances[:, wanted.cohorts.searchsorted(cohort)]
            odds *= own / self.chances[:, eligible].sum(axis=1)
        return odds

    def cells(self, wanted: Wanted, inside: Flags | None) -> Iterator[Cell]:
        """Among the rows `inside`."""
        panel, levels = self.panel, self.panel.outcomes
        if self.trends is not None and wanted.adjusted:
            levels = levels - self.trends
        for number, (cohort, period) in enumerate(wanted.cells):
            last = len(panel.periods) - 1 if wanted.never_only else max(cohort, period)
            if (eligible := wanted.cohorts > last).any():
                changes = levels[:, period] - levels[:, cohort - 1]
                weights = panel.weights * np.isfinite(changes)
                weights *= True if inside is None else inside[panel.rows[:, period]]
                compared = weights * self._odds(cohort, eligible, wanted)
                treated = weights * (panel.starts == cohort)
                yield Cell(number, treated, compared, np.nan_to_num(changes))

    def compared(self, wanted: Wanted, inside: Flags | None) -> Iterator[Cell]:
        """The cells that have both sides: at equal weight, and less the comparison's change."""
        for cell in self.cells(wanted, inside):
            totals = cell.totals() if wanted.totals is None else wanted.totals[cell.number]
            treated, compared, change = totals
            if treated and compared:
                gaps = cell.changes - change / compared
                yield cell._replace(compared=cell.compared * (treated / compared), changes=gaps)


def _totals(partition: Partition, wanted: Wanted) -> Floats:
    totals = np.zeros((len(wanted.cells), 3))
    for cell in partition.arrays["block"].cells(wanted, partition.arrays.get("inside")):
        totals[cell.number] = cell.totals()
    return totals


def _sums(partition: Partition, job: Carried, groups: Counts) -> Floats:
    """(groups, 4, units): the treated weight and its gaps, and then the same as a comparison."""
    block, merged = partition.arrays["block"], partition.arrays.get("merged")
    sums = np.zeros((groups.max() + 1, 4, len(block.panel.starts)))
    for number, treated, compared, gaps in block.compared(
        job.value, partition.arrays.get("inside")
    ):
        sums[groups[number]] += [treated, treated * gaps, compared, compared * gaps]
    return sums if merged is None else np.array([own @ merged for own in sums])


def _rewritten_rows(partition: Partition, job: Carried) -> Arrays:
    block, wanted = partition.arrays["block"], job.value
    sums = np.zeros((2, *block.panel.rows.shape))
    for number, treated, compared, gaps in block.compared(wanted, None):
        sums[:, :, wanted.cells[number][1]] += [(treated + compared) * gaps, treated + compared]
    totals, weights = map(block.panel.by_row, sums)
    outcomes = totals / np.where(weights > 0, weights, np.inf)
    return {"outcome": outcomes[:, None], "sample_weight": weights}


@dataclass(frozen=True)
class Differences:
    """Each of the `blocks` has its "block". If they are several, "merged" sums its units."""

    blocks: AnyTable
    calendar: Panel  # of which only the periods and their names count
    wanted: Wanted
    units: Population  # one row for each unit, or merged unit, all of equal weight
    context: Context

    def without_covariates(self) -> "Differences":
        return replace(self, wanted=replace(self.wanted, adjusted=False))

    def among(self, inside: Flags | Selection) -> "Differences":
        """For some rows of the table."""
        if not isinstance(inside, Selection):
            return replace(self, blocks=self.blocks.with_layer([{"inside": inside}]))
        blocks = self.blocks
        if not inside.is_all:
            blocks = blocks.with_layer(Regrouping(inside.table, inside.context).sent("inside"))
        return replace(self, blocks=blocks, context=inside.context)

    def _wanted(self, group: Grouping) -> Wanted:
        cohorts, count = self.wanted.cohorts, len(self.calendar.periods)
        cells = tuple(
            (cohort, period)
            for cohort in cohorts[cohorts < count].tolist()
            for period in (*range(cohort - 1), *range(cohort, count))
            if group(cohort, period) is not None
        )
        wanted = replace(self.wanted, cells=cells)
        if isinstance(self.blocks, WholeTable):
            return wanted
        return replace(wanted, totals=self.blocks.total(self.context, _totals, add_up, wanted))

    def _average(self, sums: Floats) -> Average:
        treated, gains, compared, losses = sums * len(sums[0]) / sums[0].sum()
        influence = gains - gains.mean() * treated - losses
        loadings = treated + compared
        # Only rare events need a floor, which takes all cohorts to be equally noisy.
        rare = isinstance(self.blocks, WholeTable) and self.calendar.seldom_changes
        noise = loadings, influence / np.where((loadings > 0) & rare, loadings, np.inf)
        variance = self.units.variance(influence)
        return Average(self.units.estimate(gains.mean(), variance, *noise), influence)

    def averages(self, group: Grouping) -> dict[Any, Average]:
        """By group(cohort, period), in order. A cell whose group is None is left out."""
        wanted = self._wanted(group)
        keys, groups = np.unique([group(*cell) for cell in wanted.cells], return_inverse=True)
        sums = self.blocks.total(self.context, _sums, add_up, Carried(wanted), groups)
        by_key = zip(keys.tolist(), sums, strict=True)
        return {key: self._average(own) for key, own in by_key if own[0].any()}

    def overall(self) -> Estimate:
        if not (found := self.averages(after_start)):
            raise InputError(
                "No treated unit here can be compared with an untreated one over the same two "
                "periods. Choose a larger group."
            )
        return found[True].estimate

    def rewritten(self) -> AnyTable:
        """The blocks, with outcomes and weights whose plain comparison gives the same effects."""
        return self.blocks.derive(self.context, _rewritten_rows, Carried(self._wanted(after_start)))


@dataclass(frozen=True, kw_only=True)
class PanelContrast(Comparison):
    """Its scores are those of the rows of `Differences.rewritten`, and describe the treated."""

    differences: Differences | None  # those of a partitioned table stay with it

    def widest(self, population: Population) -> str:
        return "treated"

    def average(self, population: Population, target: str, term: str) -> SummaryRow:
        if target != "treated":
            raise InputError(
                "A panel identifies only the effect on the treated. Leave the target out."
            )
        return self.average_within(population, "att", term)

    def average_within(self, population: Population, quantity: str, term: str) -> SummaryRow:
        if population.locate:
            chosen = population.locate(population.rows)
            return chosen.table.design.among(chosen).overall().row(quantity, term)
        assert self.differences
        inside = np.zeros(len(self.effect), bool)
        inside[population.rows] = True
        return self.differences.among(inside).overall().row(quantity, term)
