"""What to fit, before there are data. `sample` checks and encodes them, and `fit` gives a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from grf_pipeline.learners.base import MAIN, Learner, Problem
from grf_pipeline.learners.cross_fit import CrossFit
from grf_pipeline.learners.forest import ForestLearner, check_refinements
from grf_pipeline.learners.local import LocalLearner, LocalSettings
from grf_pipeline.learners.nuisances import Nuisances
from grf_pipeline.learners.predictors import why_not_adaptive
from grf_pipeline.model.fitted import Model
from grf_pipeline.model.inputs import build_sample
from grf_pipeline.moments.base import Moment
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError, suggest
from grf_pipeline.strategies.base import blend_of, estimated_roles, strategy_of
from grf_pipeline.tables.columns import as_frame
from grf_pipeline.tables.features import as_terms
from grf_pipeline.tables.outliers import tame
from grf_pipeline.tables.row_labels import align_inputs
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.forest.growth import Grower
from grf_pipeline.weightings.forest.settings import (
    ForestSettings,
    nuisance_settings,
    resolve,
    with_defaults,
)

_USED_BY = {"kernel": ("kernel", "knn"), "bandwidth": ("kernel",), "n_neighbors": ("knn",)}


@dataclass(frozen=True, kw_only=True)
class Specification(ABC):
    estimator: str  # these two are stored with the model
    options: dict[str, Any]
    moment: Moment
    seed: int

    @abstractmethod
    def sample(self, X: Any, given: Mapping[str, Any], context: Context) -> Sample:
        """Refuse what cannot work, before any tree grows. `given` is as for `build_sample`."""

    @abstractmethod
    def fit(self, sample: Sample, context: Context) -> Model: ...

    def fit_tables(self, X: Any, given: Mapping[str, Any], context: Context) -> Model:
        """Both steps, on inputs whose rows are matched by their index."""
        aligned, index = align_inputs({"X": X, **given})
        return replace(
            self.fit(self.sample(aligned.pop("X"), aligned, context), context), index=index
        )


def nuisance_learners(models: Any, moment: Moment) -> dict[str, Learner]:
    """By role, from `nuisance_model`: a learner or a scikit-learn model, or a dict of them."""
    if models is not None and not isinstance(models, Mapping):
        models = dict.fromkeys(moment.centred or ["outcome"], models)
    learners = {}
    for role, model in (models or {}).items():
        if role not in moment.centred:
            raise InputError(
                f"nuisance_model: the {moment.name} moment does not centre {role!r}. "
                f"{suggest(role, moment.centred)}"
            )
        learners[role] = model if isinstance(model, Learner) else CrossFit(model)
    return learners


@dataclass(frozen=True, kw_only=True)
class ForestSpecification(Specification):
    settings: ForestSettings
    learners: dict[str, Learner]  # of nuisances, by role; the others get forests

    def sample(self, X: Any, given: Mapping[str, Any], context: Context) -> Sample:
        sample = build_sample(self.moment, X, given, context)
        check_refinements(self.settings, self.moment, sample)
        resolve(self.settings, sample, self.moment.stabilize)
        return sample

    def fit(self, sample: Sample, context: Context) -> Model:
        """Prepare the outcome, centre, and grow."""
        moment, strategy = self.moment, strategy_of(self.moment)
        moment.equations(sample)  # refuses bad options
        settings = with_defaults(self.settings, sample, moment.stabilize)
        smaller = nuisance_settings(settings, moment.nuisance_trees(settings.n_estimators))

        def nuisances_on(seen: Sample) -> Nuisances:
            return Nuisances(seen, smaller, self.seed, context, self.learners)

        if strategy:
            sample = strategy.prepare(sample, moment, smaller, self.seed, context)
        if not why_not_adaptive(settings, sample):
            sample = tame(sample, context.warn)
        own_fit = "outcome" in estimated_roles(moment, sample) and "outcome" not in self.learners
        if strategy:
            grower, guards = strategy.centre(sample, moment, nuisances_on)
        else:
            nuisances, guards = nuisances_on(sample), None
            grower = nuisances.grower.on(nuisances.centre(sample, estimated_roles(moment, sample)))
        learner = ForestLearner(settings, blend_of(moment))
        predictor = learner.fit(Problem(grower, moment, MAIN, own_fit), context)
        return Model(self.estimator, self.options, predictor, self.seed, guards)


def _as_controls(frame: pd.DataFrame, context: Context) -> pd.DataFrame:
    """Covariates of any kind as regressors. Blanks get a level of their own."""
    terms = as_terms(frame.loc[:, frame.nunique() > 1], context.warn)
    blanks = terms.isna()
    blanks = blanks.iloc[:, np.sort(np.unique(blanks, axis=1, return_index=True)[1])]
    return terms.fillna(0).join(blanks.loc[:, blanks.any()].add_suffix(" is blank"))


@dataclass(frozen=True, kw_only=True)
class LocalSpecification(Specification):
    settings: LocalSettings

    def __post_init__(self) -> None:
        weighting, name = self.settings.weighting, self.moment.name
        for key, weightings in _USED_BY.items():
            if getattr(self.settings, key) is not None and weighting not in weightings:
                raise InputError(f"{key} has no effect under {weighting} weights. Remove it.")
        if weighting == "uniform" and self.moment.uses_points:
            raise InputError(f'Under uniform weights, use the moment "linear", not {name!r}.')
        if self.moment.forest_only:
            raise InputError(f'The {name} moment needs weighting = "forest".')

    def _regressors(self, X: Any, given: Mapping[str, Any], context: Context) -> Any:
        """Uniform weights can adjust for the covariates only as regressors."""
        if X is None or given.get("regressors") is not None:
            return given.get("regressors")
        if not (frame := as_frame(X, "x")).shape[1]:
            return None
        if self.moment.strategy:
            return controls if (controls := _as_controls(frame, context)).shape[1] else None
        if given.get("treatment") is not None and not self.moment.regression:
            context.warn(
                "Uniform weights ignore the covariates. To adjust for them, pass regressors."
            )
        return frame if self.moment.regression else None

    def sample(self, X: Any, given: Mapping[str, Any], context: Context) -> Sample:
        if (settings := self.settings).weighting == "uniform":
            X, given = None, {**given, "regressors": self._regressors(X, given, context)}
        sample = build_sample(self.moment, X, given, context)
        names = sample.covariates.names
        if sample.controls:
            raise InputError("Only forests centre on controls. Pass them as regressors instead.")
        if settings.weighting != "uniform" and not names:
            raise InputError(f"{settings.weighting} weights need covariates, and there are none.")
        sample.covariates.require_complete(sample.covariates.values())
        if (neighbors := settings.n_neighbors or 0) > len(sample):
            raise InputError(f"n_neighbors = {neighbors} exceeds the {len(sample)} rows.")
        if np.size(settings.bandwidth or 1) not in (1, len(names)):
            raise InputError(f"bandwidth needs one number, or one for each of {names}.")
        return sample

    def fit(self, sample: Sample, context: Context) -> Model:
        problem = Problem(Grower(sample, self.seed), self.moment, MAIN)
        predictor = LocalLearner(self.settings).fit(problem, context)
        return Model(self.estimator, self.options, predictor, self.seed)
