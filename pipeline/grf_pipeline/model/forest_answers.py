"""What a forest can answer besides: what it relies on, and how it does on held-out folds."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from grf_pipeline.inference import diagnostics
from grf_pipeline.inference.held_out import Sequence, level_folds, predict_in_sequence
from grf_pipeline.inference.projection import calibration
from grf_pipeline.inference.refits import drop_and_refit
from grf_pipeline.inference.results import Estimates, Importance
from grf_pipeline.learners.forest import ForestLearner
from grf_pipeline.learners.predictors import ForestPredictor
from grf_pipeline.model.answers import Answers
from grf_pipeline.model.fitted import Model
from grf_pipeline.runtime.backend import lazy_property
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError, checked, field_names
from grf_pipeline.strategies.base import blend_of
from grf_pipeline.strategies.design.checks import Check
from grf_pipeline.strategies.scores.population import Population
from grf_pipeline.weightings.forest.settings import USUAL_TREES, ForestSettings, first_trees


class ForestAnswers(Answers):
    def __init__(self, model: Model, context: Context) -> None:
        super().__init__(model, context)
        assert isinstance(model.predictor, ForestPredictor)
        self.predictor, self.forest = model.predictor, model.predictor.weighting

    @property
    def _learner(self) -> ForestLearner:
        """As it was asked for, before any tuning."""
        options = self.model.options
        asked = {key: options[key] for key in field_names(ForestSettings) if key in options}
        if asked["n_estimators"] is None:
            few = self.predictor.saw_every_outcome and asked["adaptive"]
            asked["n_estimators"] = first_trees(len(self.sample)) if few else USUAL_TREES
        return ForestLearner(checked(ForestSettings, asked), blend_of(self.model.moment))

    @lazy_property
    def in_sequence(self) -> Sequence:
        """Each row's fold, and its estimate from the folds before."""
        return predict_in_sequence(self.predictor, self._learner, self.model.seed, self.context)

    def importance(self, method: str = "splits") -> Importance:
        if method == "splits":
            values = self.predictor.importance()
        elif method == "refit":
            values = drop_and_refit(self.predictor, self._learner, self.model.seed, self.context)
        else:
            raise InputError(f'method = {method!r}. Choose "splits" or "refit".')
        names = self.sample.covariates.names
        return Importance(pd.DataFrame({"covariate": names, "importance": values}))

    def calibration_test(self) -> Estimates:
        """Of a forest of means."""
        fitted, outcomes = self.solution(None, errors=False).estimate, self.sample.roles["outcome"]
        if np.isnan(fitted).any():
            raise InputError("Some rows have no out-of-bag estimate. Raise n_estimators.")
        population, rows = Population.of(self.forest.target_weights, self.sample.cluster), []
        if self.predictor.saw_every_outcome:
            folds, estimates, _ = self.in_sequence
            fitted = level_folds(estimates[:, 0], folds)[:, None]
            population = population.reweight(np.isfinite(fitted[:, 0]))
        for name, y, fit in zip(outcomes.names, outcomes.values.T, fitted.T, strict=True):
            prefix = f"{name}: " * (len(outcomes.names) > 1)
            rows += calibration(population, y, fit, np.ones(len(y)), prefix)
        return Estimates.of(rows)

    def _check_design(self) -> Iterator[Check]:
        yield from super()._check_design()
        yield diagnostics.unsplit_trees(self.forest)

    def _check_results(self) -> Iterator[Check]:
        by_need = self.model.options["n_estimators"] is None
        reach = min(1.0, self.predictor.noise_share) if by_need else 1.0
        return diagnostics.monte_carlo_error(
            self.forest, self.predictor.equations, reach, self.context
        )
