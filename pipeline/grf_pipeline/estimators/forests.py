"""The forests. Each names a moment; `Forest` does the rest."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin

from grf_kernels.arrays import Floats
from grf_pipeline.errors import InputError
from grf_pipeline.estimators.effect_forest import EffectForest
from grf_pipeline.estimators.forest import Forest
from grf_pipeline.inference.held_out import level_folds
from grf_pipeline.inference.population import Population
from grf_pipeline.inference.projection import calibration
from grf_pipeline.inference.results import Estimates
from grf_pipeline.moments import make_moment
from grf_pipeline.moments.base import Moment
from grf_pipeline.moments.causal_survival import CausalSurvivalOptions
from grf_pipeline.moments.instrumental import InstrumentalOptions
from grf_pipeline.moments.multi_arm import MultiArmOptions
from grf_pipeline.moments.quantile import QuantileOptions
from grf_pipeline.moments.survival import SurvivalOptions
from grf_pipeline.outputs.estimates import likeliest


@dataclass(kw_only=True, eq=False, repr=False)
class RegressionForest(RegressorMixin, Forest):
    """E[Y | X = x], for one outcome or several."""

    moment_name = "mean"
    adaptive: bool = True

    def calibration_test(self) -> Estimates:
        """Regress Y on the mean out-of-bag fit and the deviation from it. Both slopes aim at 1.

        A refined fit has seen every outcome, so it is tested on sequential folds instead.
        """
        fitted, outcomes = self.solution(errors=False).estimate, self.sample_.roles["outcome"]
        if np.isnan(fitted).any():
            raise InputError("Some rows have no out-of-bag estimate. Raise n_estimators.")
        population, rows = Population.of(self._forest.target_weights, self.sample_.cluster), []
        if self.refined:
            folds, estimates = self._in_sequence()
            fitted = level_folds(estimates[:, 0], folds)[:, None]
            population = population.tilt(np.isfinite(fitted[:, 0]))
        for name, y, own in zip(outcomes.names, outcomes.values.T, fitted.T, strict=True):
            rows += calibration(
                population, y, own, np.ones(len(y)), f"{name}: " * (len(outcomes.names) > 1)
            )
        return Estimates.of(rows)


@dataclass(kw_only=True, eq=False, repr=False)
class ProbabilityForest(Forest):
    """P(Y = class | X = x). `predict` has a column for each of `classes_`."""

    moment_name = "probability"

    @property
    def classes_(self) -> Any:
        return np.array(self.sample_.roles["outcome"].labels)

    def predict_proba(self, X: Any = None) -> Floats:
        return self.predict(X)

    def predict_labels(self, X: Any = None) -> Any:
        """The likeliest class, or None for a row without an estimate."""
        return likeliest(self.predict(X), self.classes_)


@dataclass(kw_only=True, eq=False, repr=False)
class QuantileForest(QuantileOptions, Forest):
    """Conditional quantiles of Y, with splits that seek any change in its distribution."""

    moment_name = "quantile"


@dataclass(kw_only=True, eq=False, repr=False)
class CausalForest(EffectForest):
    """The effect at x of a binary or continuous `treatment` that is unconfounded given X."""

    moment_name = "causal"
    adaptive: bool = True


@dataclass(kw_only=True, eq=False, repr=False)
class MultiArmCausalForest(MultiArmOptions, EffectForest):
    """The effect at x of each arm of a labelled `treatment`, against the baseline arm."""

    moment_name = "multi_arm"


@dataclass(kw_only=True, eq=False, repr=False)
class InstrumentalForest(InstrumentalOptions, EffectForest):
    """The effect at x of each `treatment`, identified by at least as many `instrument` columns."""

    moment_name = "instrumental"
    adaptive: bool = True


@dataclass(kw_only=True, eq=False, repr=False)
class SurvivalForest(SurvivalOptions, Forest):
    """P(T > t | X = x) at each of `times`, from times y and an `event` that is 0 if censored."""

    moment_name = "survival"
    n_estimators: int = 1000
    min_node_size: int = 15

    def _read(self, X: Any, **options: Any) -> Floats:
        moment = make_moment(self.moment_, options)
        moment.check(self.sample_)
        equations, backend = moment.equations(self.sample_), self._backend()
        return self._forest.solve(equations, self.queries(X), False, backend, "").estimate

    def survival(self, times: Any, X: Any = None) -> Floats:
        """The curves on another grid: (queries, times)."""
        return self._read(X, times=np.asarray(times, float), horizon=None)

    def restricted_mean(self, horizon: float, X: Any = None) -> Floats:
        """E[min(T, horizon) | x]: the area under each curve."""
        return self._read(X, times=[], horizon=horizon)[:, 0]


@dataclass(kw_only=True, eq=False, repr=False)
class CausalSurvivalForest(CausalSurvivalOptions, EffectForest):
    """The effect at x on the mean survival time up to `horizon`, or on surviving past it."""

    moment_name = "causal_survival"


@dataclass(kw_only=True, eq=False, repr=False)
class LinearModelForest(Forest):
    """The intercept and the coefficients at x of a linear model in the `regressors`."""

    moment_name = "linear"


@dataclass(kw_only=True, eq=False, repr=False)
class MomentForest(Forest):
    """A forest for any moment: a name, an object from `grf_pipeline.moments`, or a function ψ."""

    moment: Any = field(kw_only=False)

    def make_moment(self) -> Moment:
        return make_moment(self.moment)


FORESTS: dict[str, type[Forest]] = {
    kind.moment_name: kind
    for kind in (*Forest.__subclasses__(), *EffectForest.__subclasses__())
    if hasattr(kind, "moment_name")
}
