"""Grow a forest with the tuning and the refinement that its settings ask for."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grf_pipeline.adaptive.base import Refinement
from grf_pipeline.adaptive.boosting import Boosting
from grf_pipeline.adaptive.correction import LinearCorrection, usable_columns
from grf_pipeline.adaptive.line import Line, is_single
from grf_pipeline.adaptive.stack import Stack
from grf_pipeline.adaptive.tuning import tune
from grf_pipeline.backends.base import Backend
from grf_pipeline.disk.checkpoints import checkpoints
from grf_pipeline.errors import InputError, fields_of
from grf_pipeline.forest.growth import Grower
from grf_pipeline.forest.settings import TUNABLE, ForestSettings
from grf_pipeline.forest.weighting import ForestWeighting
from grf_pipeline.moments.base import Moment
from grf_pipeline.solvers.base import Equations, Solution
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries

REFINEMENTS: dict[str, type[Refinement]] = {
    Stack.name: Stack,
    LinearCorrection.name: LinearCorrection,
    Boosting.name: Boosting,
}
FEWEST_UNITS, FEWEST_TREES = 50, 50


def check_refinements(settings: ForestSettings, moment: Moment, sample: Sample) -> None:
    asked = [key for key in ("linear_correction", "boost_steps", "tune") if getattr(settings, key)]
    for key in asked + ["adaptive"] * settings.adaptive:
        if not moment.refinable or not (key == "adaptive" or is_single(sample)):
            raise InputError(
                f"{key} needs a regression, causal or instrumental forest with one column in each "
                "role, and no regressors. Remove it."
            )
    if settings.linear_correction and settings.boost_steps:
        raise InputError("linear_correction and boost_steps exclude each other. Drop one.")
    if settings.ridge is not None and not settings.linear_correction:
        raise InputError("ridge has no effect without linear_correction. Remove it.")
    if settings.linear_correction:
        usable_columns(sample.covariates, settings.linear_correction)


def why_not_adaptive(settings: ForestSettings, sample: Sample) -> str | None:
    units = np.count_nonzero(np.bincount(sample.units, sample.weights))
    reasons = {
        "adaptive is off": not settings.adaptive,
        "a role has several columns, or there are regressors": not is_single(sample),
        "the trees are not honest subsamples": not settings.honesty
        or settings.sampling != "subsample",
        "there are too few clusters or rows to hold some out": units < FEWEST_UNITS,
        "there are too few trees to judge": settings.n_estimators < FEWEST_TREES,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


@dataclass
class Fitted:
    forest: ForestWeighting
    equations: Equations
    refinement: Refinement | None = None
    trials: list[dict[str, Any]] | None = None

    def solve(self, queries: Queries, errors: bool, backend: Backend, label: str) -> Solution:
        if self.refinement:
            return self.refinement.solve(queries, errors, backend, label)
        return self.forest.solve(self.equations, queries, errors, backend, label)

    def state(self) -> dict[str, Any]:
        """What it holds besides the forest and the equations."""
        own = self.refinement
        return {
            "refinement": own and {"name": own.name, "learnt": own.learnt},
            "trials": self.trials,
        }

    def restore(self, moment: Moment, state: dict[str, Any]) -> None:
        own, self.trials = state["refinement"], state["trials"]
        self.refinement = own and REFINEMENTS[own["name"]](self.forest, moment, own["learnt"])


def _refine(
    forest: ForestWeighting, moment: Moment, grower: Grower, stage: str
) -> Refinement | None:
    settings, backend, sample = forest.settings, grower.backend, forest.sample
    if settings.linear_correction:
        return LinearCorrection(forest, moment, LinearCorrection.learn(forest, backend))
    if settings.boost_steps:
        return Boosting(forest, moment, Boosting.learn(forest, moment, grower, stage))
    if why_not_adaptive(settings, sample) or not Line.of(sample, settings).informative:
        return None
    kept = checkpoints()
    key = kept.key(forest.key, settings.n_estimators, sample.state()["roles"], sample.nuisances)
    learnt = kept.remember(key, lambda: Stack.learn(forest, moment, grower, stage == "main"))
    return Stack(forest, moment, learnt) if learnt else None


def fit_forest(grower: Grower, moment: Moment, settings: ForestSettings, stage: str) -> Fitted:
    """`settings` are resolved, and the grower's sample is centred."""
    sample, trials = grower.sample, None
    equations = moment.equations(sample)
    if settings.tune:
        kept, data = checkpoints(), sample.state() | {"covariates": None, "controls": None}
        key = kept.key(sample.covariates, data, fields_of(settings, ForestSettings), grower.seed)
        found = kept.remember(
            key, lambda: {"trials": tune(sample, equations, settings, grower.seed, grower.backend)}
        )
        trials = found["trials"]
        chosen = next(trial for trial in trials if trial["chosen"])
        settings = replace(settings, **{name: chosen[name] for name in TUNABLE if name in chosen})
    forest = grower.grow(equations, settings, stage)
    return Fitted(forest, equations, _refine(forest, moment, grower, stage), trials)
