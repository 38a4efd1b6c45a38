"""The paper's predictor: a moment, solved under a weighting. Refinements of a forest extend it."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.learners.base import Predictor, Problem
from grf_pipeline.learners.linear_moment import LinearMoment, is_single
from grf_pipeline.learners.trend.fits import Chains
from grf_pipeline.moments.base import Moment
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.base import Equations, Solution
from grf_pipeline.tables.partitions import PartitionedTable
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries, Weighting
from grf_pipeline.weightings.forest.filling import fill_leaves, is_fillable
from grf_pipeline.weightings.forest.routing import LeafMeans
from grf_pipeline.weightings.forest.settings import ForestSettings
from grf_pipeline.weightings.forest.weighting import ForestWeighting

FEWEST_UNITS, FEWEST_TREES = 50, 50
MOST_PARAMETERS = 25  # the blend solves six times as many under α


def why_not_adaptive(settings: ForestSettings, sample: Sample) -> str | None:
    units = np.count_nonzero(np.bincount(sample.units, sample.weights))
    slopes = len(sample.names("treatment") or sample.names("regressors")) or 1
    parameters = len(sample.names("outcome")) * slopes
    honest = settings.honesty and settings.sampling == "subsample"
    reasons = {
        "adaptive is off": not settings.adaptive,
        "there are regressors beside a treatment": {"treatment", "regressors"} <= set(sample.roles),
        "there are several instruments": "instrument" in sample.roles and not is_single(sample),
        f"there are over {MOST_PARAMETERS} parameters": parameters > MOST_PARAMETERS,
        "the trees are not honest subsamples": not honest,
        "there are too few clusters or rows to hold some out": units < FEWEST_UNITS,
        "there are too few trees to judge": settings.n_estimators < FEWEST_TREES,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


class Mixture(NamedTuple):
    """An estimate is level + trend × g(x) + forest × the local solution, kept within any range."""

    level: Floats | float = 0.0
    forest: float = 1.0
    trend: float = 0.0
    chains: Chains | None = None  # of g
    range: Floats | None = None  # (2, parameters)
    first_stage: Any = None  # whose faintness then draws it to the pooled estimate


@dataclass(eq=False)
class LocalPredictor(Predictor):
    weighting: Weighting
    moment: Moment
    equations: Equations

    def predict(
        self, queries: Queries, context: Context, errors: bool = False, label: str = ""
    ) -> Solution:
        return self.weighting.solve(self.equations, queries, context, errors, label)

    def why_no_errors(self) -> str | None:
        """The reason, if there can be no standard errors."""
        return self.weighting.why_no_errors()

    def describe(self) -> dict[str, Any]:
        """How the estimates depart from the paper's, for the manifest and the report."""
        return {}

    def state(self) -> dict[str, Any]:
        return {"weighting": self.weighting.state()}


@dataclass(eq=False)
class ForestPredictor(LocalPredictor):
    name: ClassVar[str] = "none"  # of the refinement

    weighting: ForestWeighting
    trials: list[dict[str, Any]] | None = None  # of any tuning
    learnt: dict[str, Any] = field(default_factory=dict)  # plain values and arrays
    leaf_means: list[LeafMeans] | None = None  # if the leaves were filled from a partitioned table

    def learn(self, problem: Problem, context: Context) -> dict[str, Any]:
        """What a refinement finds out from the grown forest. If nothing, the forest stays plain."""
        return {}

    def equations_at(self, sample: Sample) -> Equations:
        """`solved_equations`, on the rows of a partition."""
        return self.moment.equations(sample)

    def learn_more(self, table: PartitionedTable, stage: str, context: Context) -> PartitionedTable:
        """Improve the refinement on the table whose core it has seen.

        Gives the table, with whatever will make predicting at its rows quicker.
        """
        return table

    def solved_equations(self, context: Context) -> Equations:
        """Those that `predict` solves under α."""
        return self.equations

    def mixture(self) -> Mixture | None:
        """How `predict` goes on from the `solved_equations`, if that has such a form."""
        return None if self.learnt else Mixture()

    def fill(self, table: PartitionedTable, stage: str, context: Context) -> None:
        """Fill the leaves from the whole table, if their sums are all that a solve needs."""
        if is_fillable(self.equations):
            equations = self.solved_equations(context), self.equations_at
            self.leaf_means = fill_leaves(self.weighting, *equations, table, context, stage)

    @property
    def noise_share(self) -> float:
        """How much of the forest's Monte Carlo variance reaches the estimates and their errors."""
        return 1.0

    def top_up(self, problem: Problem, plain_trees: int, context: Context) -> None:
        """Add trees until they leave no more noise than those of a plain forest would."""
        forest, size = self.weighting, self.weighting.frame.bag_size
        trees = size * math.ceil(plain_trees * min(1.0, self.noise_share) / size)
        if trees > forest.settings.n_estimators:
            settings = replace(forest.settings, n_estimators=trees)
            equations = problem.moment.equations(problem.sample)
            larger = problem.grower.grow(equations, settings, problem.name, context, forest.blocks)
            self.weighting = replace(larger, sample=forest.sample)

    def predict(
        self, queries: Queries, context: Context, errors: bool = False, label: str = ""
    ) -> Solution:
        forest = self.weighting.filled(self.leaf_means)
        return forest.solve(self.equations, queries, context, errors, label)

    def plain(self) -> "ForestPredictor":
        """The same forest without its refinement."""
        return ForestPredictor(self.weighting, self.moment, self.equations, self.trials)

    @property
    def saw_every_outcome(self) -> bool:
        """Whether anything was chosen by looking at all the rows, so that tests need new fits."""
        return bool(self.learnt or self.trials)

    def linear_moment(self) -> LinearMoment:
        return LinearMoment.of(self.weighting.sample, self.moment, self.weighting.settings)

    def trend(self, queries: Queries, context: Context) -> Floats:
        raise InputError("Only an adaptive fit has a trend.")

    def importance(self) -> Floats:
        """Each covariate's share."""
        return self.weighting.split_frequency()

    def describe(self) -> dict[str, Any]:
        reason = why_not_adaptive(self.weighting.settings, self.weighting.sample)
        return {"method": self.name, "reason": reason or "the data give too little to choose by"}

    def state(self) -> dict[str, Any]:
        refinement = {"name": self.name, "learnt": self.learnt} if self.learnt else None
        state = super().state() | {"refinement": refinement, "trials": self.trials}
        if self.leaf_means:
            state["leaf_means"] = [means.values for means in self.leaf_means]
        return state
