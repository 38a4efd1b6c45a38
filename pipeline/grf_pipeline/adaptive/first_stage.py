"""How an instrument's first stage varies with x, and where it is too faint to say anything."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.adaptive.fallback import trust_in
from grf_pipeline.adaptive.line import Line
from grf_pipeline.adaptive.trend import FOLDS, Trends
from grf_pipeline.backends.base import Backend
from grf_pipeline.forest.growth import Grower
from grf_pipeline.solvers.base import Solution, Status
from grf_pipeline.solvers.linear import WEAK_FIRST_STAGE
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.weightings.base import Queries

MISFIT = 0.05  # of the typical first stage: what a smooth curve may show where there is none


@dataclass(frozen=True)
class FirstStage:
    """At x it is `level` plus the trend, in units of the whole sample's."""

    trends: Trends
    level: float
    least_variance: float
    pooled: float  # the effect, from the whole sample

    @classmethod
    def follow(cls, line: Line, grower: Grower) -> tuple["FirstStage | None", Line]:
        """The first stage, if it varies; and the line whose lever follows it.

        A loss is fair only if the lever has the first stage's sign at every x.
        """
        first, rows = replace(line, y=line.w, w=line.lever), np.arange(len(line.y))
        trends = Trends.of(grower, first, grower.allowed.tolist())
        if not (trends.fits[FOLDS].presence > 0.5).any():
            return None, line
        curves = trends.at(Queries(rows=rows), grower.sample.covariates, False, grower.backend)
        level = first.level(curve := curves[rows, trends.folds])
        followed = replace(line, lever=line.lever * (stage := level + curve))
        variance = first.level_variance(stage) + MISFIT**2 * np.mean(stage**2)
        pooled = line if line.strength >= WEAK_FIRST_STAGE else followed
        return cls(trends, level, variance, pooled.level()), followed

    def fall_back(
        self, found: Solution, queries: Queries, covariates: Covariates, backend: Backend
    ) -> None:
        """Move the estimates to the pooled one as far as the first stage is faint."""
        curve, variance = self.trends.at(queries, covariates, True, backend)[:, -2:].T
        trust: Floats = trust_in((self.level + curve) ** 2 / (variance + self.least_variance))
        doubtful = (1 - trust[:, None]) * (found.estimate - self.pooled)
        found.estimate -= doubtful
        found.status[(trust < 1) & (found.status == Status.OK)] = Status.WEAK_INSTRUMENT
        if found.std_error is not None:
            found.std_error = np.hypot(found.std_error, doubtful)

    def state(self) -> dict[str, Any]:
        return vars(self) | {"trends": self.trends.state()}

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "FirstStage":
        fields: dict[str, Any] = state | {"trends": Trends.restore(state["trends"])}
        return cls(**fields)
