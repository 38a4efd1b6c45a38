"""E[column | covariates and controls] at each training row, from models blind to its unit."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.learners.base import Learner, OutOfFold, Problem
from grf_pipeline.learners.forest import ForestLearner
from grf_pipeline.moments.mean import Mean
from grf_pipeline.moments.probability import Probability
from grf_pipeline.runtime.checkpoints import State
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.growth import Grower
from grf_pipeline.weightings.forest.settings import ForestSettings, default_mtry

LEEWAY = 4.0


def _temper(refined: Floats, plain: Floats) -> Floats:
    """Keep the propensity of either arm within a factor of the paper's forest's.

    A trend can overshoot to 0 where both arms occur, and blur the region where one never does.
    """
    lowest = np.maximum(plain / LEEWAY, 1 - LEEWAY * (1 - plain))
    return np.clip(refined, lowest, np.minimum(LEEWAY * plain, 1 - (1 - plain) / LEEWAY))


def _key(grower: Grower, settings: ForestSettings, context: Context, *parts: Any) -> str:
    design = grower.sample.cluster, grower.sample.sample_weight, vars(settings), grower.seed
    return context.checkpoints.key(grower.sample.covariates, design, *parts)


@dataclass(frozen=True)
class CentringForest(Learner):
    """The default learner of nuisances. Only its out-of-bag values are kept."""

    settings: ForestSettings

    def _out_of_bag(self, problem: Problem, context: Context) -> dict[str, Floats]:
        predictor = ForestLearner(self.settings).fit(problem, context)
        everyone = Queries.training(problem.sample)
        label = f"Centring the {problem.name}"
        fitted = predictor.predict(everyone, context, label=label).estimate
        if predictor.learnt and problem.name != "outcome" and problem.sample.is_discrete("outcome"):
            plain = predictor.plain().predict(everyone, context, label=label).estimate
            fitted = _temper(fitted, plain)
            if fitted.shape[1] > 1:
                fitted /= fitted.sum(axis=1, keepdims=True)
        if count := int(np.isnan(fitted).any(axis=1).sum()):
            raise InputError(
                f"{count:,} row(s) have no out-of-bag fit of the {problem.name}, so it cannot be "
                "centred. Raise n_estimators, keep prune_leaves on, or give known nuisances."
            )
        return {"fitted": fitted}

    def fit(self, problem: Problem, context: Context) -> OutOfFold:
        values = problem.sample.roles["outcome"].values
        key = _key(problem.grower, self.settings, context, problem.name, values)
        kept = context.checkpoints.remember(key, lambda: self._out_of_bag(problem, context))
        return OutOfFold(kept["fitted"])


@dataclass
class Nuisances:
    """Fits on the covariates and the controls together: by forests, unless `learners` are given."""

    sample: Sample
    settings: ForestSettings  # of the forests
    seed: int
    context: Context
    learners: Mapping[str, Learner] = field(default_factory=dict)  # by role

    def __post_init__(self) -> None:
        if self.sample.controls:
            self.sample = replace(self.sample, covariates=self.sample.confounders, controls=None)
            mtry = default_mtry(len(self.sample.covariates.names))
            self.settings = replace(self.settings, mtry=mtry)
        self.grower = Grower(self.sample, self.seed)

    def remember(self, make: Callable[[], State], *inputs: Any) -> State:
        """Keep as a checkpoint what `make` gives from these fits and `inputs`."""
        key = _key(self.grower, self.settings, self.context, *inputs)
        return self.context.checkpoints.remember(key, make)

    def regress(self, columns: Columns, name: str) -> Floats:
        """Out-of-fold values of the columns of the role `name`, or of others that it stands for."""
        sample = replace(self.sample, roles={"outcome": columns}, nuisances={})
        problem = Problem(self.grower.on(sample), Probability() if columns.labels else Mean(), name)
        learner = self.learners.get(name, CentringForest(self.settings))
        predictor = learner.fit(problem, self.context)
        fitted = predictor.predict(Queries.training(sample), self.context).estimate
        if not np.isfinite(fitted).all():
            raise InputError(f"nuisance_model predicts blank or infinite values of the {name}.")
        return fitted

    def centre(self, sample: Sample, roles: Iterable[str]) -> Sample:
        """The sample with a nuisance fit for each of these roles."""
        fits = {role: self.regress(sample.roles[role], role) for role in roles}
        return replace(sample, nuisances=sample.nuisances | fits)
