"""Two fits serve every cohort and period of a panel.

They are the untreated change from one period to the next, and each unit's chances of the cohorts.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.learners.base import Predictor
from grf_pipeline.learners.nuisances import NuisancesOn, fitted_at, on_confounders
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.design.checks import most_telling
from grf_pipeline.strategies.design.propensity import Arm
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.panel import ALREADY, Panel
from grf_pipeline.tables.sample import Sample

UNMATCHED = 0.05  # of the comparisons' share: a unit with a lower chance of being one has no match


def _units(sample: Sample, panel: Panel) -> Sample:
    """One row for each, with its earliest covariates and controls."""
    return replace(on_confounders(sample), roles={}).take(panel.first_rows)


def _steps(units: Sample, count: int) -> Sample:
    """So many rows for each unit, one for each step from a period to the next."""
    unit, period = np.divmod(np.arange(len(units) * count), count)
    periods = pd.DataFrame({"period": period})
    periods.attrs["named"] = True
    return replace(units.take(unit), controls=Covariates.encode(periods, Context()))


def _anchored(sample: Sample, rows: Counts) -> Sample:
    """A block's, for a fit that has the core's rows at these `rows` of its own."""
    if not (links := sample.links):
        return sample
    anchors = np.where(links.anchors < 0, -1, rows[links.anchors]).astype(links.anchors.dtype)
    return replace(sample, links=links._replace(anchors=anchors))


def _fit_trends(
    units: Sample, panel: Panel, never_only: bool, nuisances_on: NuisancesOn
) -> Predictor | None:
    """How each unit's untreated outcome would move, against that of the average comparison."""
    changes, count = np.diff(panel.outcomes), len(panel.periods)
    untreated = panel.starts[:, None] > (count - 1 if never_only else np.arange(1, count))
    weights = panel.weights[:, None] * (untreated & np.isfinite(changes))
    changes = np.where(weights > 0, changes, 0)
    changes -= (weights * changes).sum(axis=0) / weights.sum(axis=0).clip(1e-300)
    changes *= weights > 0
    if not changes.any():
        return None
    steps = replace(_steps(units, count - 1), sample_weight=weights.ravel())
    return nuisances_on(steps).fit(Columns(["change"], changes.reshape(-1, 1)), "outcome")


def _require_comparisons(arms: list[Arm], units: Sample) -> None:
    """The last cohort is among the comparisons of all the others."""
    last, early = arms[-1], np.any([arm.member for arm in arms[:-1]], axis=0)
    unmatched = early & (last.fitted < UNMATCHED * last.share) & last.predictable
    if unmatched.sum() > early.sum() / 2:
        raise InputError(
            "The covariates decide which units are treated, so none is left to compare them with. "
            f"Leave out any that records the treatment or its date.{most_telling(unmatched, units)}"
        )


@dataclass(frozen=True)
class PanelFits:
    trend: Predictor | None
    chances: Predictor
    arms: list[Arm]  # one for each of the `cohorts`
    cohorts: Counts
    units: Counts  # of the rows that were fitted

    @classmethod
    def of(
        cls, sample: Sample, panel: Panel, never_only: bool, nuisances_on: NuisancesOn
    ) -> "PanelFits":
        weights, cohorts = panel.weights * (panel.starts != ALREADY), panel.cohorts
        units = replace(_units(sample, panel), sample_weight=weights)
        members, nuisances = (panel.starts[:, None] == cohorts) + 0.0, nuisances_on(units)
        columns = Columns(list(map(str, cohorts)), members, cohorts.tolist())
        chances = nuisances.fit(columns, "cohort")
        fitted = fitted_at(units, chances, nuisances.context)
        arms = [Arm(*own, units) for own in zip(members.T, fitted.T, strict=True)]
        _require_comparisons(arms, units)
        trend = _fit_trends(units, panel, never_only, nuisances_on)
        return cls(trend, chances, arms, cohorts, panel.by_row(np.arange(len(units))[:, None]))

    def trends_of(self, sample: Sample, panel: Panel, context: Context) -> Floats:
        """(units, periods): the fitted untreated outcome, up to a unit's level."""
        if self.trend is None:
            return np.zeros(panel.outcomes.shape)
        count = len(panel.periods) - 1
        steps = _anchored(_steps(_units(sample, panel), count), self.units * count)
        fitted = fitted_at(steps, self.trend, context).reshape(-1, count)
        return np.pad(fitted.cumsum(axis=1), [(0, 0), (1, 0)])

    def chances_of(self, sample: Sample, panel: Panel, sizes: Counts, context: Context) -> Floats:
        """(units, cohorts), given the number of units with each start in the whole table.

        A cohort too small to be in the core is taken to resemble the one nearest in time.
        """
        fitted = fitted_at(_anchored(_units(sample, panel), self.units), self.chances, context)
        chances = np.column_stack(list(map(Arm.shrunken, self.arms, fitted.T)))
        cohorts = np.flatnonzero(sizes)
        nearest = abs(cohorts[:, None] - self.cohorts).argmin(axis=1)
        return chances[:, nearest] * (sizes[cohorts] / sizes[self.cohorts[nearest]])
