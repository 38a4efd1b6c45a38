"""What a forest can answer besides: what it relies on, and how it does on held-out folds."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from grf_kernels.arrays import Floats
from grf_pipeline.inference import diagnostics
from grf_pipeline.inference.average_parameters import linear_steps, require_scores, smooth_steps
from grf_pipeline.inference.held_out import Sequence, level_folds, predict_in_sequence
from grf_pipeline.inference.projection import calibration
from grf_pipeline.inference.refits import drop_and_refit
from grf_pipeline.inference.results import Estimates, Importance
from grf_pipeline.learners.forest import ForestLearner
from grf_pipeline.learners.nuisances import Nuisances
from grf_pipeline.learners.pooled import is_pooled
from grf_pipeline.learners.predictors import ForestPredictor
from grf_pipeline.model.answers import Answers
from grf_pipeline.model.fitted import Model
from grf_pipeline.moments.linear import Linear
from grf_pipeline.runtime.backend import lazy_property
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError, checked, field_names
from grf_pipeline.solvers.smooth import SmoothEquations
from grf_pipeline.strategies.base import auxiliary_nuisances, blend_of
from grf_pipeline.strategies.design.checks import Check
from grf_pipeline.strategies.scores.intervals import SummaryRow
from grf_pipeline.strategies.scores.population import Population
from grf_pipeline.tables.columns import Columns
from grf_pipeline.weightings.base import Queries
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
        return ForestLearner(
            checked(ForestSettings, asked), blend_of(self.model.moment, self.sample)
        )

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

    @property
    def has_averages(self) -> bool:
        """Whether `average_parameters` applies."""
        smooth = isinstance(self.predictor.equations, SmoothEquations)
        return smooth or self.model.moment.name == Linear.name

    @property
    def _slope_nuisances(self) -> Nuisances:
        return auxiliary_nuisances(self.forest, self.model.seed, self.context)

    @property
    def _regressor_units(self) -> Floats:
        return self.sample.as_observed().residuals("regressors").std(axis=0)

    def _scores(self) -> tuple[Floats, Population]:
        """(rows, parameters), and those rows."""
        sample, equations = self.sample, self.predictor.equations

        def regress(columns: Floats) -> Floats:
            return self._slope_nuisances.regress(Columns([], columns), "slope")

        if isinstance(equations, SmoothEquations):
            everyone = Queries.training(sample)
            thetas = self.forest.solve(equations.unabridged(), everyone, self.context).estimate
            steps = smooth_steps(equations, thetas, regress)
            scores = thetas @ equations.readout.T + equations.offset + steps
        else:
            estimates, units = self.out_of_bag().estimate, self._regressor_units
            scores = estimates + linear_steps(sample.as_observed(), estimates, regress, units)
        weights, inflation = self.forest.target_weights, sample.absorbed or 1.0
        return require_scores(scores), Population.of(weights, sample.cluster, inflation)

    @lazy_property
    def _averages(self) -> list[SummaryRow]:
        scores, population = self._scores()
        by_name = zip(self.model.parameters, scores.T, strict=True)
        return [population.mean(own).row("average", name) for name, own in by_name]

    def average_parameters(self) -> Estimates:
        if not self.has_averages:
            raise InputError(
                f"The {self.model.moment.name} moment has no average here. For an effect, use its "
                "own forest, such as CausalForest."
            )
        return Estimates.of(self._averages)

    def _check_design(self) -> Iterator[Check]:
        yield from super()._check_design()
        if not is_pooled(self.model.moment, self.sample):
            yield diagnostics.unsplit_trees(self.forest)

    def _check_results(self) -> Iterator[Check]:
        if is_pooled(self.model.moment, self.sample):
            return iter(())
        by_need = self.model.options["n_estimators"] is None
        reach = min(1.0, self.predictor.noise_share) if by_need else 1.0
        return diagnostics.monte_carlo_error(
            self.forest, self.predictor.equations, reach, self.context
        )
