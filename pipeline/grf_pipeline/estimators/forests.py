"""The forests. Each names a moment; `Forest` does the rest."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin

from grf_kernels.arrays import Floats
from grf_pipeline.estimators.effect_forest import EffectForest
from grf_pipeline.estimators.forest import Forest
from grf_pipeline.inference.results import Estimates
from grf_pipeline.model.estimates import likeliest
from grf_pipeline.model.forest_answers import ForestAnswers
from grf_pipeline.moments import make_moment
from grf_pipeline.moments.base import Moment
from grf_pipeline.moments.causal import Causal
from grf_pipeline.moments.causal_survival import CausalSurvival, CausalSurvivalOptions
from grf_pipeline.moments.instrumental import Instrumental, InstrumentalOptions
from grf_pipeline.moments.linear import Linear
from grf_pipeline.moments.mean import Mean
from grf_pipeline.moments.multi_arm import MultiArm, MultiArmOptions
from grf_pipeline.moments.probability import Probability
from grf_pipeline.moments.quantile import Quantile, QuantileOptions
from grf_pipeline.moments.survival import Survival, SurvivalOptions


@dataclass(kw_only=True, eq=False, repr=False)
class RegressionForest(RegressorMixin, Forest[ForestAnswers]):
    """E[Y | X = x], for one outcome or several."""

    _moment_class = Mean
    adaptive: bool = True

    def calibration_test(self) -> Estimates:
        """Regress Y on the mean out-of-bag fit and the deviation from it. Both slopes aim at 1.

        A refined fit has seen every outcome, so it is tested on sequential folds instead.
        """
        return self._answers.calibration_test()


@dataclass(kw_only=True, eq=False, repr=False)
class ProbabilityForest(Forest[ForestAnswers]):
    """P(Y = class | X = x). `predict` has a column for each of `classes_`."""

    _moment_class = Probability

    @property
    def classes_(self) -> Any:
        """The classes, in sorted order."""
        return np.array(self._model.sample.roles["outcome"].labels)

    def predict_proba(self, X: Any = None) -> Floats:
        return self.predict(X)

    def predict_labels(self, X: Any = None) -> Any:
        """The likeliest class, or None for a row without an estimate."""
        return likeliest(self.predict(X), self.classes_)


@dataclass(kw_only=True, eq=False, repr=False)
class QuantileForest(QuantileOptions, Forest[ForestAnswers]):
    """Conditional quantiles of Y, with splits that seek any change in its distribution."""

    _moment_class = Quantile


@dataclass(kw_only=True, eq=False, repr=False)
class CausalForest(EffectForest):
    """The effect at x of a binary or continuous `treatment` that is unconfounded given X."""

    _moment_class = Causal
    adaptive: bool = True


@dataclass(kw_only=True, eq=False, repr=False)
class MultiArmCausalForest(MultiArmOptions, EffectForest):
    """The effect at x of each arm of a labelled `treatment`, against the baseline arm."""

    _moment_class = MultiArm


@dataclass(kw_only=True, eq=False, repr=False)
class InstrumentalForest(InstrumentalOptions, EffectForest):
    """The effect at x of each `treatment`, identified by at least as many `instrument` columns."""

    _moment_class = Instrumental
    adaptive: bool = True


@dataclass(kw_only=True, eq=False, repr=False)
class SurvivalForest(SurvivalOptions, Forest[ForestAnswers]):
    """P(T > t | X = x) at each of `times`, from times y and an `event` that is 0 if censored."""

    _moment_class = Survival
    n_estimators: int = 1000
    min_node_size: int = 15

    def _read(self, X: Any, **options: Any) -> Floats:
        moment, sample = make_moment(self._model.moment, options), self._model.sample
        moment.check(sample)
        return self._answers.under_weights(moment.equations(sample), X)

    def survival(self, times: Any, X: Any = None) -> Floats:
        """The curves on another grid: (queries, times)."""
        return self._read(X, times=np.asarray(times, float), horizon=None)

    def restricted_mean(self, horizon: float, X: Any = None) -> Floats:
        """E[min(T, horizon) | x]: the area under each curve."""
        return self._read(X, times=[], horizon=horizon)[:, 0]


@dataclass(kw_only=True, eq=False, repr=False)
class CausalSurvivalForest(CausalSurvivalOptions, EffectForest):
    """The effect at x on the mean survival time up to `horizon`, or on surviving past it."""

    _moment_class = CausalSurvival


@dataclass(kw_only=True, eq=False, repr=False)
class LinearModelForest(Forest[ForestAnswers]):
    """The intercept and the coefficients at x of a linear model in the `regressors`."""

    _moment_class = Linear


@dataclass(kw_only=True, eq=False, repr=False)
class MomentForest(Forest[ForestAnswers]):
    """A forest for any moment: a name, an object from `grf_pipeline.moments`, or a function ψ."""

    moment: Any = field(kw_only=False)

    def _moment(self) -> Moment:
        return make_moment(self.moment)


FORESTS: dict[str, type[Forest[Any]]] = {
    kind._moment_class.name: kind
    for kind in (*Forest.__subclasses__(), *EffectForest.__subclasses__())
    if hasattr(kind, "_moment_class")
}
