"""Grow a forest with the tuning and the refinement that its settings ask for."""

from dataclasses import dataclass, replace
from typing import Any

from grf_pipeline.learners.base import Learner, Problem
from grf_pipeline.learners.blend import Blend
from grf_pipeline.learners.boosting import Boosting
from grf_pipeline.learners.correction import LinearCorrection, usable_columns
from grf_pipeline.learners.linear_moment import is_single
from grf_pipeline.learners.pooled import Pooled, is_pooled
from grf_pipeline.learners.predictors import ForestPredictor, why_not_adaptive
from grf_pipeline.learners.tuning import tune
from grf_pipeline.moments.base import Moment
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.forest.routing import LeafMeans
from grf_pipeline.weightings.forest.settings import TUNABLE, ForestSettings
from grf_pipeline.weightings.forest.weighting import ForestWeighting


def check_refinements(settings: ForestSettings, moment: Moment, sample: Sample) -> None:
    asked = [key for key in ("linear_correction", "boost_steps", "tune") if getattr(settings, key)]
    if settings.adaptive and not moment.refinable:
        raise InputError(
            "adaptive needs a regression, probability, linear or effect forest, not one of the "
            f"{moment.name} moment. Remove it."
        )
    for key in asked:
        if not moment.refinable or not is_single(sample):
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


@dataclass(frozen=True)
class ForestLearner(Learner):
    """`settings` are resolved. `blend` is the refinement that an adaptive fit tries."""

    settings: ForestSettings
    blend: type[Blend] = Blend

    def _refinement(self, moment: Moment, sample: Sample) -> type[ForestPredictor]:
        if is_pooled(moment, sample):
            return Pooled
        if self.settings.linear_correction:
            return LinearCorrection
        if self.settings.boost_steps:
            return Boosting
        return ForestPredictor if why_not_adaptive(self.settings, sample) else self.blend

    def fit(self, problem: Problem, context: Context) -> ForestPredictor:
        settings, equations, trials = self.settings, problem.moment.equations(problem.sample), None
        if settings.tune:
            trials = tune(problem, equations, settings, context)
            chosen = next(trial for trial in trials if trial["chosen"])
            settings = replace(settings, **{key: chosen[key] for key in TUNABLE if key in chosen})
        forest = problem.grower.grow(equations, settings, problem.name, context)
        refined = self._refinement(problem.moment, problem.sample)(
            forest, problem.moment, equations, trials
        )
        refined.learnt = refined.learn(problem, context)
        return refined if refined.learnt else refined.plain()


def restore_forest_predictor(
    sample: Sample, moment: Moment, blend: type[Blend], state: dict[str, Any]
) -> ForestPredictor:
    """The inverse of `ForestPredictor.state`."""
    kinds = {
        kind.name: kind for kind in (ForestPredictor, blend, LinearCorrection, Boosting, Pooled)
    }
    refinement = state["refinement"] or {"name": ForestPredictor.name, "learnt": {}}
    forest = ForestWeighting.restore(sample, state["weighting"])
    kind, means = kinds[refinement["name"]], list(map(LeafMeans, state.get("leaf_means", [])))
    learnt = state["trials"], refinement["learnt"], means or None
    return kind(forest, moment, moment.equations(sample), *learnt)
