"""The blend under an instrument, whose first stage may vary with x, or be too faint to use."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.learners.base import Problem
from grf_pipeline.learners.blend import MOST_JUDGING_TREES, Blend
from grf_pipeline.learners.linear_moment import LinearMoment
from grf_pipeline.learners.predictors import Mixture
from grf_pipeline.learners.trend.fits import Trends
from grf_pipeline.learners.trend.learner import TrendLearner
from grf_pipeline.moments.base import variables
from grf_pipeline.moments.causal import Causal
from grf_pipeline.runtime.checkpoints import State
from grf_pipeline.runtime.context import Context
from grf_pipeline.solvers.base import Equations, Solution, Status
from grf_pipeline.solvers.linear import WEAK_FIRST_STAGE, LinearEquations, Variables
from grf_pipeline.solvers.local_fit import LocalMoments
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.partitions import PartitionedTable
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.settings import ForestSettings

MISFIT = 0.05  # of the typical first stage: what a smooth curve may show where there is none
NO_FIRST_STAGE = 2.0  # the local F up to which the pooled solution stands alone
PROBE_ROWS = 50
LEAST_GAIN = 4.0  # of a varying first stage over a constant one, in one coefficient's variance


def _trust_in(strength: Floats) -> Floats:
    """The weight, from 0 to 1, of a local solution whose first stage has this F."""
    return ((strength - NO_FIRST_STAGE) / (WEAK_FIRST_STAGE - NO_FIRST_STAGE)).clip(0, 1)


class FallbackEquations(LinearEquations):
    """A local instrumental solve that falls back to the pooled one where it has no first stage.

    A ratio whose denominator may be near 0 has no bound, and one such row would swamp a blend.
    The `outcomes` (n, k) are centred, and neighbourhoods have about `size` rows.
    """

    _stored = LinearEquations._stored | {"pooled": "_pooled", "size": "_size"}

    def __init__(self, sample: Sample, outcomes: Floats, pooled: Floats, size: float) -> None:
        treatment, instrument = variables(sample, "treatment"), variables(sample, "instrument")
        super().__init__(Variables(outcomes), treatment, sample.weights, instruments=instrument)
        self._pooled, self._size = pooled, size

    def solve_from(self, moments: LocalMoments, errors: bool) -> Solution:
        local = super().solve_from(moments, errors)
        pairs = (self.z, self.w), (self.z, self.z), (self.w, self.w)
        zw, zz, ww = (moments.covariance(*pair)[:, 0, 0] for pair in pairs)
        strength = np.nan_to_num(self._size * zw**2 / np.maximum(zz * ww - zw**2, 1e-12 * zw**2))
        departure = _trust_in(strength)[:, None] * np.nan_to_num(local.estimate - self._pooled)
        local.estimate = np.where(moments.mass[:, None] > 0, self._pooled + departure, np.nan)
        local.status[local.status == Status.SINGULAR] = Status.WEAK_INSTRUMENT
        return local


@dataclass(frozen=True)
class FirstStage:
    """At x it is `level` plus the trend, in units of the whole sample's."""

    trends: Trends
    level: float
    least_variance: float
    pooled: float  # the effect, from the whole sample

    @classmethod
    def follow(
        cls, linear: LinearMoment, problem: Problem, settings: ForestSettings, context: Context
    ) -> tuple["FirstStage | None", LinearMoment]:
        """The first stage, if it varies; and the moment whose instrument follows it.

        A loss is fair only if the instrument has the first stage's sign at every x.
        """
        first, sample = replace(linear, y=linear.w, w=linear.instrument), problem.sample
        roles = {"outcome": Columns(["w"], first.y), "treatment": Columns(["z"], first.w)}
        grower = problem.grower.on(replace(sample, roles=roles, nuisances={}))
        learner = TrendLearner(replace(settings, n_estimators=settings.n_estimators // 4), first)
        trends = learner.fit(Problem(grower, Causal(), "first stage"), context)
        curve = trends.predict(Queries.training(sample), context).estimate
        stage = first.level(curve) + curve
        if -first.loss(stage, stage) < LEAST_GAIN * first.level_variance(stage)[0]:
            return None, linear
        followed = replace(linear, instrument=linear.instrument * stage)
        variance = first.level_variance(stage)[0] + MISFIT**2 * np.mean(stage**2)
        pooled = linear if linear.strength >= WEAK_FIRST_STAGE else followed
        return cls(trends, first.level(curve)[0], variance, pooled.level()[0]), followed

    def trust(self, queries: Queries, context: Context) -> Floats:
        """From 0 where the first stage is faint, to 1."""
        curve, variance = self.trends.posterior(queries, context)[:, :, 0]
        return _trust_in((self.level + curve) ** 2 / (variance + self.least_variance))

    def fall_back(self, solution: Solution, trust: Floats) -> None:
        """Move the estimates to the pooled one as far as `trust` lacks."""
        doubtful = (1 - trust[:, None]) * (solution.estimate - self.pooled)
        solution.estimate -= doubtful
        solution.status[(trust < 1) & (solution.status == Status.OK)] = Status.WEAK_INSTRUMENT
        if solution.std_error is not None:
            solution.std_error = np.hypot(solution.std_error, doubtful)

    def state(self) -> dict[str, Any]:
        numbers = {"level": self.level, "least_variance": self.least_variance}
        return numbers | {"trends": self.trends.state(), "pooled": self.pooled}

    @classmethod
    def restore(cls, covariates: Covariates, state: dict[str, Any]) -> "FirstStage":
        trends = Trends.restore(covariates, state["trends"])
        return cls(trends, state["level"], state["least_variance"], state["pooled"])


class InstrumentedBlend(Blend):
    def local_equations(
        self, sample: Sample, outcomes: Floats, fallback: State | None
    ) -> Equations:
        if fallback is None:  # a model of format 1 or 2
            return super().local_equations(sample, outcomes, fallback)
        return FallbackEquations(sample, outcomes, **fallback)

    def moment_at(self, sample: Sample) -> LinearMoment:
        linear = super().moment_at(sample)
        if not (stage := self._first_stage):
            return linear
        curve = stage.trends.held_out(Queries.training(sample), Context())
        return replace(linear, instrument=linear.instrument * (stage.level + curve))

    def fallback_in(self, table: PartitionedTable, outcomes: Floats) -> State:
        core = self.weighting.sample
        size = self.learnt["fallback"]["size"] * len(table) / len(core)
        return {"pooled": replace(self.moment_at(core), y=outcomes).level(), "size": size}

    def _neighbourhood_size(self, context: Context) -> float:
        """The typical effective number of rows under α."""
        forest = self.weighting.first(MOST_JUDGING_TREES)
        blocks = forest.weights(Queries(rows=forest.sample.spaced_rows(PROBE_ROWS)), context)
        squares = np.concatenate([alpha.power(2).sum(axis=1) for alpha in blocks])
        return float(np.median(1 / squares[squares > 0])) if squares.any() else 0.0

    def _choose(self, problem: Problem, linear: LinearMoment, context: Context) -> dict[str, Any]:
        """An instrument that is too weak to rank the rows gives them all the pooled estimate."""
        stage, followed = FirstStage.follow(linear, problem, self.weighting.settings, context)
        if followed.strength >= WEAK_FIRST_STAGE:
            size = self._neighbourhood_size(context)

            def fallback_for(outcomes: Floats) -> State:
                return {"pooled": replace(followed, y=outcomes).level(), "size": size}

            if learnt := self._weigh_candidates(problem, followed, context, fallback_for):
                return learnt | ({"first_stage": stage.state()} if stage else {})
        level = linear.level()
        return {
            "trends": Trends.flat(problem.sample.covariates).state(),
            "weights": np.zeros(3),
            "level": np.array([level, linear.level_variance(level)]),
            "trend_level": level,
            "doubts": [1.0, 0.0, 1.0, 0.0],
            "fallback": {"pooled": np.zeros(1), "size": 0.0},
            "trend_share": 0.0,
        }

    @cached_property
    def _first_stage(self) -> FirstStage | None:
        stored = self.learnt.get("first_stage")
        return stored and FirstStage.restore(self.weighting.sample.covariates, stored)

    def predict(
        self, queries: Queries, context: Context, errors: bool = False, label: str = ""
    ) -> Solution:
        solution = super().predict(queries, context, errors, label)
        if stage := self._first_stage:
            stage.fall_back(solution, stage.trust(queries, context))
        return solution

    def mixture(self) -> Mixture | None:
        mixture = super().mixture()
        return mixture and mixture._replace(first_stage=self._first_stage)
