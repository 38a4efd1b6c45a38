"""The effect at a cutoff: the outcome's jump, over the treatment's if the design is fuzzy."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from grf_kernels.arrays import Floats, Indices
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.design.cutoff import Bandwidths, Sides
from grf_pipeline.strategies.scores.comparison import Comparison
from grf_pipeline.strategies.scores.compliers import Ratio
from grf_pipeline.strategies.scores.intervals import SummaryRow
from grf_pipeline.strategies.scores.population import Population


@dataclass(frozen=True)
class Jump:
    distances: Floats  # of the running variable, past the cutoff
    weights: Floats
    cluster: Indices | None
    outcome: Floats
    treatment: Floats | None  # only if the design is fuzzy

    @cached_property
    def sides(self) -> Sides:
        return Sides.of(self.distances, self.weights, self.cluster, self.outcome)

    def choose_bandwidths(self) -> Bandwidths:
        """In a fuzzy design, for the outcome less a first estimate of the treatment's part."""
        first = (sides := self.sides).choose_bandwidths()
        if self.treatment is None:
            return first
        effect = self.summary(first, "", "").estimate
        return sides.with_values(self.outcome - effect * self.treatment).choose_bandwidths()

    def _ratios(self, bandwidths: Bandwidths) -> tuple[Population, list[Ratio]]:
        """Without the correction of bias, and with it. Their rows average to the jumps."""
        jumps = (sides := self.sides).jump(bandwidths)
        near = Population.of((jumps[1] != 0) + 0.0, self.cluster)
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
        weights = np.zeros(len(self.effect))
        weights[population.rows] = self.jump.weights[population.rows]
        return replace(self.jump, weights=weights).summary(self.bandwidths, quantity, term)

    def calibration_outcome(self) -> Floats:
        if self.jump.treatment is not None:
            raise InputError("In a fuzzy design, test heterogeneity by rank_average_effect().")
        return self.outcome
