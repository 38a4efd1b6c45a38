"""The effect at a cutoff: the outcome's jump, over the treatment's if the design is fuzzy."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Floats, Indices
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.design.cutoff import Bandwidths, Sides
from grf_pipeline.strategies.scores.comparison import Comparison
from grf_pipeline.strategies.scores.compliers import Ratio
from grf_pipeline.strategies.scores.intervals import SummaryRow
from grf_pipeline.strategies.scores.population import Population
from grf_pipeline.tables.partitions import Partition
from grf_pipeline.tables.pooling import Rows, pool_along
from grf_pipeline.tables.whole_table import AnyTable

STEPS = 128  # on each side


@dataclass(frozen=True)
class Jump:
    distances: Floats  # of the running variable, past the cutoff
    weights: Floats
    cluster: Indices | None
    outcome: Floats
    treatment: Floats | None  # only if the design is fuzzy
    sizes: Floats | None = None  # if the rows are stand-ins, those of `StandIns`

    def state(self) -> dict[str, Any]:
        keys = "distances", "weights", "cluster", "outcome", "treatment", "sizes"
        return {key: getattr(self, key) for key in keys}

    @property
    def counts(self) -> Floats:
        """How many real rows each stands for."""
        return (self.weights > 0).astype(float) if self.sizes is None else self.sizes[0]

    @cached_property
    def sides(self) -> Sides:
        return Sides.of(self.distances, self.weights, self.cluster, self.outcome)

    def choose_bandwidths(self, pilot: float) -> Bandwidths:
        """In a fuzzy design, for the outcome less a first estimate of the treatment's part."""
        first = (sides := self.sides).choose_bandwidths(pilot)
        if self.treatment is None:
            return first
        effect = self.summary(first, "", "").estimate
        return sides.with_values(self.outcome - effect * self.treatment).choose_bandwidths(pilot)

    def _ratios(self, bandwidths: Bandwidths) -> tuple[Population, list[Ratio]]:
        """Without the correction of bias, and with it. Their rows average to the jumps."""
        jumps = (sides := self.sides).jump(bandwidths)
        near = Population.of((jumps[1] != 0) + 0.0, self.cluster, sizes=self.sizes)
        noise = sides.noise(bandwidths)
        taken, taken_noise = (self.distances >= 0).astype(float), np.zeros(sides.count)
        if self.treatment is not None:
            taken, taken_noise = self.treatment, sides.with_values(self.treatment).noise(bandwidths)

        def ratio(loading: Floats) -> Ratio:
            def terms(values: Floats, residuals: Floats) -> Floats:
                own = loading * residuals[near.rows]
                own -= loading**2 * own.sum() / (loading**2).sum()  # to leave the mean as it is
                return (np.mean(loading * values[near.rows]) + own)[:, None]

            first = terms(taken, taken_noise)
            return Ratio(terms(self.outcome, noise), first, np.ones(1), loading, first[:, 0])

        return near, [ratio(own[near.rows] * len(near.rows)) for own in jumps]

    def strength(self, bandwidths: Bandwidths) -> float:
        """The F of the treatment's jump."""
        near, (_, corrected) = self._ratios(bandwidths)
        return corrected.strength(near)

    def robust_error(self, bandwidths: Bandwidths) -> float:
        """That of the estimate less its bias."""
        near, (_, corrected) = self._ratios(bandwidths)
        return corrected.solve(near, "", "").std_error

    def summary(self, bandwidths: Bandwidths, quantity: str, term: str) -> SummaryRow:
        """The estimate and its error are the lines'. The interval and p-value allow for bias."""
        near, (plain, corrected) = self._ratios(bandwidths)
        lines, robust = (own.solve(near, quantity, term) for own in (plain, corrected))
        return robust._replace(estimate=lines.estimate, std_error=lines.std_error)


def _describe(partition: Partition) -> Rows:
    columns = dict(partition.arrays["cutoff"])
    return Rows(columns.pop("weight") * partition.arrays.get("inside", 1), columns)


@dataclass(frozen=True)
class Steps:
    """Fine steps of the distance from the cutoff, in which a partitioned table is pooled.

    A table's array "cutoff" has each row's "weight", "distance", "outcome" and "treatment".
    """

    edges: Floats
    sharp: bool

    @classmethod
    def of(cls, distances: Floats, sharp: bool) -> "Steps":
        """They are finest next to the cutoff, as a longer table has a narrower bandwidth."""
        levels, sides = np.linspace(0, 1, STEPS) ** 2, (distances < 0, distances >= 0)
        below, above = (np.quantile(abs(distances[own]), levels, method="lower") for own in sides)
        return cls(np.unique([*-below, 0, *above]), sharp)

    def pool(self, table: AnyTable, context: Context) -> tuple[Jump, dict[str, Floats]]:
        """Of the rows that are "inside", if any are marked so; and all their columns."""
        pooled = pool_along(table, context, _describe, "distance", self.edges)
        columns = pooled.columns
        roles = columns["outcome"], None if self.sharp else columns["treatment"]
        jump = Jump(columns["distance"], pooled.weights, pooled.units, *roles, pooled.sizes)
        return jump, columns


@dataclass(frozen=True, kw_only=True)
class JumpContrast(Comparison):
    """Its scores are those of the rows near the cutoff, with the lines taken out."""

    jump: Jump
    bandwidths: Bandwidths

    def widest(self, population: Population) -> str:
        return "all" if self.jump.treatment is None else "compliers"

    def average(self, population: Population, target: str, term: str) -> SummaryRow:
        if target != self.widest(population):
            raise InputError("A cutoff identifies only the effect at it. Leave the target out.")
        quantity = "ate_at_cutoff" if self.jump.treatment is None else "late_at_cutoff"
        return self.average_within(population, quantity, term)

    def average_within(self, population: Population, quantity: str, term: str) -> SummaryRow:
        jump = self.jump
        if not population.locate:
            weights = np.zeros(len(self.effect))
            weights[population.rows] = jump.weights[population.rows]
            jump = replace(jump, weights=weights)
        elif not (chosen := population.locate(population.rows)).is_all:
            jump = chosen.table.design.pool(chosen.table, chosen.context)[0]
        return jump.summary(self.bandwidths, quantity, term)

    def calibration_outcome(self) -> Floats:
        if self.jump.treatment is not None:
            raise InputError("In a fuzzy design, test heterogeneity by rank_average_effect().")
        return self.outcome
