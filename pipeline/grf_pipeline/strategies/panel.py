"""A panel with a staggered, lasting treatment, and trends that are parallel given the covariates.

Two fits serve every cohort and period: the untreated change from one period to the next, and each
unit's chances of its cohorts. The forest then compares the rows of `Differences.by_row`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from grf_kernels.arrays import Floats
from grf_pipeline.learners.nuisances import NuisancesOn, on_confounders
from grf_pipeline.runtime.cautions import Caution, Warn
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.design.checks import Check, most_telling
from grf_pipeline.strategies.design.overlap import Overlap
from grf_pipeline.strategies.design.propensity import Arm
from grf_pipeline.strategies.rewritten import Rewritten
from grf_pipeline.strategies.scores.contrast import Contrast
from grf_pipeline.strategies.scores.differences import Differences, PanelContrast
from grf_pipeline.strategies.scores.intervals import SummaryRow
from grf_pipeline.strategies.scores.population import Population
from grf_pipeline.strategies.unconfounded import Unconfounded
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.panel import ALREADY, Panel
from grf_pipeline.tables.sample import Sample

UNMATCHED = 0.05  # of the comparisons' share: a unit with a lower chance of being one has no match
FEW_TREATED = 10  # clusters


def _as_first_seen(sample: Sample, panel: Panel, warn: Warn) -> Sample:
    """With each unit's earliest covariates in all its rows, since treatment may change them."""
    firsts, known = panel.by_row(panel.first_rows[:, None]), sample.confounders
    changes = (known.ranks != known.ranks[:, firsts]).any(axis=1)
    if changing := np.array(known.names)[changes].tolist():
        warn(
            Caution(
                "covariates_change",
                f"The covariates {changing} change within units, perhaps because of the treatment. "
                "Each unit keeps their values of its first period.",
            )
        )
    controls = sample.controls and sample.controls.take(firsts)
    cluster = sample.cluster
    if cluster is None:
        cluster = sample.roles["unit"].values[:, 0].astype(np.uint32)
    covariates = sample.covariates.take(firsts)
    return replace(sample, covariates=covariates, controls=controls, cluster=cluster)


def _fit_trends(units: Sample, panel: Panel, never_only: bool, nuisances_on: NuisancesOn) -> Floats:
    """How each unit's untreated outcome would move, against that of the average comparison."""
    changes, count = np.diff(panel.outcomes), len(panel.periods)
    untreated = panel.starts[:, None] > (count - 1 if never_only else np.arange(1, count))
    weights = panel.weights[:, None] * (untreated & np.isfinite(changes))
    changes = np.where(weights > 0, changes, 0)
    changes -= (weights * changes).sum(axis=0) / weights.sum(axis=0).clip(1e-300)
    changes *= weights > 0
    if not changes.any():
        return np.zeros(panel.outcomes.shape)
    unit, period = np.divmod(np.arange(changes.size), count - 1)
    periods = pd.DataFrame({"period": period})
    periods.attrs["named"] = True
    steps = replace(
        units.take(unit),
        controls=Covariates.encode(periods, Context()),
        sample_weight=weights.ravel(),
    )
    fitted = nuisances_on(steps).regress(Columns(["change"], changes.reshape(-1, 1)), "outcome")
    return np.pad(fitted.reshape(changes.shape).cumsum(axis=1), [(0, 0), (1, 0)])


def _fit_chances(units: Sample, panel: Panel, nuisances_on: NuisancesOn) -> Floats:
    members = (panel.starts[:, None] == panel.cohorts) + 0.0
    cohorts = Columns(list(map(str, panel.cohorts)), members, panel.cohorts.tolist())
    fitted = nuisances_on(units).regress(cohorts, "cohort")
    # The last cohort is among the comparisons of all the others.
    last, early = Arm(members[:, -1], fitted[:, -1], units), members[:, :-1].any(axis=1)
    unmatched = early & (last.fitted < UNMATCHED * last.share) & last.predictable
    if unmatched.sum() > early.sum() / 2:
        raise InputError(
            "The covariates decide which units are treated, so none is left to compare them with. "
            f"Leave out any that records the treatment or its date.{most_telling(unmatched, units)}"
        )
    return np.column_stack(
        [Arm(*own, units).shrunken() for own in zip(members.T, fitted.T, strict=True)]
    )


def _differences(design: dict[str, Any], sample: Sample, never_only: bool) -> Differences:
    panel = Panel(**design["panel"])
    units = Population.of(np.ones(len(panel.starts)), sample.units[panel.first_rows])
    return Differences(panel, never_only, units, design["trends"], design["chances"])


class PanelStrategy(Rewritten, Unconfounded):
    name = "panel"

    @classmethod
    def rewrite(
        cls, sample: Sample, moment: Any, nuisances_on: NuisancesOn, warn: Warn
    ) -> tuple[Sample, Overlap, dict[str, Any]]:
        panel, never_only = Panel.of(sample), moment.comparison == "never"
        if pair := next(panel.split_units(sample.roles["unit"].labels or []), None):
            warn(
                Caution(
                    "unit_spelt_twice",
                    f"{pair[0]!r} and {pair[1]!r} count as two units. If they are one, spell it "
                    "alike.",
                )
            )
        sample = _as_first_seen(sample, panel, warn)
        design: dict[str, Any] = {"panel": panel.state(), "trends": None, "chances": None}
        if len(panel.cohorts) < 2:
            raise InputError("All the units start the treatment together, so none is a comparison.")
        units = replace(on_confounders(sample), roles={}).take(panel.first_rows)
        if units.covariates.varies:
            units = replace(units, sample_weight=panel.weights * (panel.starts != ALREADY))
            design["chances"] = _fit_chances(units, panel, nuisances_on)
            design["trends"] = _fit_trends(units, panel, never_only, nuisances_on)
        differences = _differences(design, sample, never_only)
        (effect, error, *_), (outcomes, weights) = differences.overall(), differences.by_row()
        if not sample.covariates.varies:
            design["level_error"] = error
        outcome = Columns(sample.names("outcome"), outcomes[:, None])
        half = np.full((len(sample), 1), 0.5)
        rewritten = replace(
            sample,
            roles={"outcome": outcome, "treatment": sample.roles["treatment"]},
            sample_weight=weights,
            nuisances={"outcome": half * effect, "treatment": half},
        )
        overlap = Overlap(np.zeros((len(sample), 2), bool), half.repeat(2, axis=1), known=True)
        return rewritten, overlap, design

    @cached_property
    def differences(self) -> Differences:
        return _differences(
            self.design, self.sample, self.moment.options()["comparison"] == "never"
        )

    def contrasts_on(self, outcome: int, effects: Floats, names: list[str]) -> Sequence[Contrast]:
        (plain,) = super().contrasts_on(outcome, effects, names)
        return [PanelContrast(**vars(plain), differences=self.differences)]

    def unadjusted(self, sample: Sample, contrasts: Sequence[Contrast]) -> Iterator[SummaryRow]:
        plain = replace(self.differences, trends=None, chances=None)
        yield plain.overall().row("difference_in_differences", contrasts[0].name)

    def checks(self) -> Iterator[Check]:
        panel, sample = self.differences.panel, self.sample
        already = panel.starts == ALREADY
        concern = Caution(
            "treated_left_out",
            f"{already.sum():,} unit(s) are treated from their first period on, such as that of "
            f"data row {panel.first_rows[already.argmax()] + 1}. Nothing shows their effect, so "
            "they are left out.",
        )
        yield Check("units treated from the start", already.sum(), concern.only_if(already.any()))
        counted = panel.by_row((~already & (panel.weights > 0))[:, None])
        treated = counted & (sample.roles["treatment"].values[:, 0] > 0)
        unused = int((treated & (sample.weights == 0)).sum())
        concern = Caution(
            "treated_left_out",
            f"{unused:,} of {treated.sum():,} treated rows are left out: no unit is untreated "
            "then, or their own unit is absent in the period before its start.",
        )
        yield Check("treated rows without a comparison", unused, concern.only_if(unused))
        clusters = len(np.unique(sample.units[treated & (sample.weights > 0)]))
        concern = Caution(
            "few_clusters",
            f"Only {clusters} unit(s) or cluster(s) are treated, so the intervals are rough.",
        )
        yield Check("treated clusters", clusters, concern.only_if(clusters < FEW_TREATED))
