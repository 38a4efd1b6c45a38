"""What a panel and a cutoff can answer besides."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

from grf_pipeline.inference.cutoff_plot import BinnedOutcome, bin_outcome
from grf_pipeline.inference.event_study import EventStudy, by_cohort, event_study
from grf_pipeline.inference.results import Estimates, Table
from grf_pipeline.model.effect_answers import EffectAnswers
from grf_pipeline.model.partitioned_effect_answers import PartitionedEffectAnswers
from grf_pipeline.runtime.backend import lazy_property
from grf_pipeline.runtime.cautions import Caution
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.design.checks import Check
from grf_pipeline.strategies.discontinuity import SUSPICIOUS, DiscontinuityStrategy
from grf_pipeline.strategies.panel import PanelStrategy
from grf_pipeline.strategies.scores.differences import Differences

COHORT = "cohort"


class PanelAnswers(EffectAnswers):
    @property
    def _differences(self) -> Differences:
        return cast(Differences, cast(PanelStrategy, self.strategy).differences)

    def unadjusted_effect(self) -> Estimates:
        plain = self._differences.without_covariates().overall()
        return Estimates.of([plain.row("difference_in_differences", self.model.parameters[0])])

    @lazy_property
    def event_study(self) -> EventStudy:
        return event_study(self._differences, self.model.parameters[0], self.model.seed)

    def average_effect(
        self, target: str | None = None, subset: Any = None, by: Any = None
    ) -> Estimates:
        if not (isinstance(by, str) and by == COHORT):
            return super().average_effect(target, subset, by)
        if subset is not None or target not in (None, "treated"):
            raise InputError('by = "cohort" takes neither a subset nor another target.')
        return by_cohort(self._differences, self.model.parameters[0])

    def own_results(self) -> dict[str, Table]:
        tests = {"earlier trends": self.event_study.earlier_trends}
        tests = {name: test for name, test in tests.items() if len(test.table)}
        return {"event study": self.event_study, **tests, "cohorts": self.average_effect(by=COHORT)}

    def _check_results(self) -> Iterator[Check]:
        has_rows = self.model.table or not self.model.table_rows
        for p_value in self.event_study.earlier_trends.table["p_value"] if has_rows else ():
            concern = Caution(
                "earlier_trends",
                f"The trends differ before the treatment starts (p = {p_value:.2g}), so they may "
                "not be parallel after it. See the event study.",
            )
            yield Check("p-value of earlier trends", p_value, concern.only_if(p_value < SUSPICIOUS))
        yield from super()._check_results()


class CutoffAnswers(EffectAnswers):
    @property
    def design(self) -> DiscontinuityStrategy:
        return cast(DiscontinuityStrategy, self.strategy)

    def unadjusted_effect(self) -> Estimates:
        contrasts = self.without_estimates.contrasts
        return Estimates.of(self.design.unadjusted(self.sample, contrasts))

    def binned_outcome(self) -> BinnedOutcome:
        design, cutoff = self.design, self.model.moment.options()["cutoff"]
        names = design.design["running"], self.sample.names("outcome")[0]
        return bin_outcome(design.jump, design.bandwidths.estimate, cutoff, names)

    def own_results(self) -> dict[str, Table]:
        return {"binned outcome": self.binned_outcome()}


class PartitionedPanelAnswers(PanelAnswers, PartitionedEffectAnswers):
    @property
    def _differences(self) -> Differences:
        return replace(self.table.design, context=self.context)


class PartitionedCutoffAnswers(CutoffAnswers, PartitionedEffectAnswers):
    """Its design has stand-ins for the rows, so most answers need no pass."""


# For a whole table, and for a partitioned one.
BY_STRATEGY = {
    PanelStrategy.name: (PanelAnswers, PartitionedPanelAnswers),
    DiscontinuityStrategy.name: (CutoffAnswers, PartitionedCutoffAnswers),
}
