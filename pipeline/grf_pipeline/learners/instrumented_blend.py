"""The blend under an instrument, whose first stage may vary with x, or be too faint to use."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.learners.backfitting import Diverged
from grf_pipeline.learners.base import Problem
from grf_pipeline.learners.blend import MOST_JUDGING_TREES, Blend
from grf_pipeline.learners.fallback import neighbourhood_size, trust_in
from grf_pipeline.learners.scalar_moment import ScalarMoment
from grf_pipeline.learners.trend import FOLDS, Trends
from grf_pipeline.runtime.context import Context
from grf_pipeline.solvers.base import Solution, Status
from grf_pipeline.solvers.linear import WEAK_FIRST_STAGE
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.growth import Grower

MISFIT = 0.05  # of the typical first stage: what a smooth curve may show where there is none


@dataclass(frozen=True)
class FirstStage:
    """At x it is `level` plus the trend, in units of the whole sample's."""

    trends: Trends
    level: float
    least_variance: float
    pooled: float  # the effect, from the whole sample

    @classmethod
    def follow(
        cls, scalar: ScalarMoment, grower: Grower, context: Context
    ) -> tuple["FirstStage | None", ScalarMoment]:
        """The first stage, if it varies; and the moment whose instrument follows it.

        A loss is fair only if the instrument has the first stage's sign at every x.
        """
        first, rows = replace(scalar, y=scalar.w, w=scalar.instrument), np.arange(len(scalar.y))
        trends = Trends.of(grower, first, grower.allowed.tolist(), context)
        if not (trends.fits[FOLDS].presence > 0.5).any():
            return None, scalar
        curves = trends.at(Queries(rows=rows), grower.sample.covariates, False, context)
        level = first.level(curve := curves[rows, trends.folds])
        followed = replace(scalar, instrument=scalar.instrument * (stage := level + curve))
        variance = first.level_variance(stage) + MISFIT**2 * np.mean(stage**2)
        pooled = scalar if scalar.strength >= WEAK_FIRST_STAGE else followed
        return cls(trends, level, variance, pooled.level()), followed

    def fall_back(
        self, found: Solution, queries: Queries, covariates: Covariates, context: Context
    ) -> None:
        """Move the estimates to the pooled one as far as the first stage is faint."""
        curve, variance = self.trends.at(queries, covariates, True, context)[:, -2:].T
        trust: Floats = trust_in((self.level + curve) ** 2 / (variance + self.least_variance))
        doubtful = (1 - trust[:, None]) * (found.estimate - self.pooled)
        found.estimate -= doubtful
        found.status[(trust < 1) & (found.status == Status.OK)] = Status.WEAK_INSTRUMENT
        if found.std_error is not None:
            found.std_error = np.hypot(found.std_error, doubtful)

    def state(self) -> dict[str, Any]:
        numbers = {"level": self.level, "least_variance": self.least_variance}
        return numbers | {"trends": self.trends.state(), "pooled": self.pooled}

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "FirstStage":
        trends = Trends.restore(state["trends"])
        return cls(trends, state["level"], state["least_variance"], state["pooled"])


class InstrumentedBlend(Blend):
    def _choose(self, problem: Problem, scalar: ScalarMoment, context: Context) -> dict[str, Any]:
        """An instrument that is too weak to rank the rows gives them all the pooled estimate."""
        with suppress(Diverged):
            stage, followed = FirstStage.follow(scalar, problem.grower, context)
            if followed.strength >= WEAK_FIRST_STAGE:
                size = neighbourhood_size(self.weighting.first(MOST_JUDGING_TREES), context)
                if learnt := self._weigh_candidates(problem, followed, context, size):
                    return learnt | ({"first_stage": stage.state()} if stage else {})
        level = scalar.level()
        return {
            "trends": Trends.of(
                problem.grower, replace(scalar, w=scalar.instrument), [], context
            ).state(),
            "weights": np.zeros(3),
            "level": [level, scalar.level_variance(np.full(len(scalar.y), level))],
            "fallback": {"pooled": np.zeros(1), "size": 0.0},
            "trend_share": 0.0,
        }

    @cached_property
    def _first_stage(self) -> FirstStage | None:
        stored = self.learnt.get("first_stage")
        return stored and FirstStage.restore(stored)

    def predict(
        self, queries: Queries, context: Context, errors: bool = False, label: str = ""
    ) -> Solution:
        solution = super().predict(queries, context, errors, label)
        if self._first_stage:
            self._first_stage.fall_back(
                solution, queries, self.weighting.sample.covariates, context
            )
        return solution
