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
    """The conditional mean of an outcome, μ(x) = E[Y | X = x].

    The plain forest's estimate is Σ αᵢ(x)·Yᵢ, where αᵢ(x) says how often training row i shares
    a leaf with x. By default, that is blended with a trend: see `adaptive`.

    Fit it with `fit(X, y)`, where y is one column or several.

    Parameters
    ----------
    {forest parameters}
    {no centring}
    {refinement parameters}
    {run parameters}

    Attributes
    ----------
    {attributes}
    {forest attributes}

    Examples
    --------
    >>> from grf_pipeline import RegressionForest
    {example covariates}
    >>> y = X.age / 10 + 2 * X.urban + random.normal(size=n)
    >>> model = RegressionForest(n_estimators=100).fit(X, y)
    >>> model.predict(pd.DataFrame({"age": 40, "urban": [0, 1]})).round().tolist()
    [4.0, 6.0]
    """

    _moment_class = Mean
    adaptive: bool = True

    def calibration_test(self) -> Estimates:
        """Test whether the estimates are right in their mean and in their spread.

        Y is regressed on the mean of the out-of-bag estimates, and on each estimate's deviation
        from that mean. Both slopes are 1 if the estimates are calibrated.

        An adaptive, otherwise refined or tuned fit has seen every outcome. So its estimates come
        from new fits, each to the folds before the row's own.

        Returns
        -------
        {calibration_test result}

        Examples
        --------
        >>> model.calibration_test().estimate.round().to_dict()
        {'mean': 1.0, 'differential': 1.0}
        """
        return self._answers.calibration_test()


@dataclass(kw_only=True, eq=False, repr=False)
class ProbabilityForest(Forest[ForestAnswers]):
    """The probability of each class, P(Y = class | X = x).

    Fit it with `fit(X, y)`, where y holds each row's class. `predict` gives a column of
    probabilities for each class, and `predict_labels` gives the likeliest one.

    Parameters
    ----------
    {forest parameters}
    {no centring}
    {refinement parameters}
    {run parameters}

    Attributes
    ----------
    `classes_` : ndarray
        The classes, in sorted order.
    {attributes}
    {forest attributes}

    Examples
    --------
    >>> from grf_pipeline import ProbabilityForest
    {example covariates}
    >>> y = np.where(random.random(n) < 0.1 + 0.8 * X.urban, "bus", "car")
    >>> model = ProbabilityForest(n_estimators=100).fit(X, y)
    >>> model.classes_.tolist(), model.predict().shape
    (['bus', 'car'], (1000, 2))
    """

    adaptive: bool = True
    _moment_class = Probability

    @property
    def classes_(self) -> Any:
        """The classes, in sorted order."""
        return np.array(self._model.sample.roles["outcome"].labels)

    def predict_proba(self, X: Any = None) -> Floats:
        """The probability of each class: `predict`, under scikit-learn's name.

        Parameters
        ----------
        {X}

        Returns
        -------
        ndarray of shape (rows, classes)
            A column for each of `classes_`.

        Examples
        --------
        >>> model.predict_proba(X[:2]).sum(axis=1).round(3).tolist()
        [1.0, 1.0]
        """
        return self.predict(X)

    def predict_labels(self, X: Any = None) -> Any:
        """The likeliest class of each row.

        Parameters
        ----------
        {X}

        Returns
        -------
        ndarray of shape (rows,)
            One of `classes_`, or None for a row that has no estimate.

        Examples
        --------
        >>> model.predict_labels(pd.DataFrame({"age": 40, "urban": [0, 1]})).tolist()
        ['car', 'bus']
        """
        return likeliest(self.predict(X), self.classes_)


@dataclass(kw_only=True, eq=False, repr=False)
class QuantileForest(QuantileOptions, Forest[ForestAnswers]):
    """Conditional quantiles of an outcome: the θ(x) at which P(Y ≤ θ(x) | X = x) = q.

    Its splits seek a change in any of the quantiles, and so find changes in spread as well as
    in level. Fit it with `fit(X, y)`.

    Parameters
    ----------
    quantiles : float or sequence of float, default (0.1, 0.5, 0.9)
        The levels q, each strictly between 0 and 1.
    regression_splits : bool, default False
        Split on the mean instead, as Meinshausen's quantile regression forest does.
    {forest parameters}
    {no centring}
    {no refinements}
    {run parameters}

    Attributes
    ----------
    {attributes}
    {forest attributes}

    Examples
    --------
    >>> from grf_pipeline import QuantileForest
    {example covariates}
    >>> y = (1 + 4 * X.urban) * random.normal(size=n)  # more spread in towns
    >>> model = QuantileForest(quantiles=[0.1, 0.9], n_estimators=100).fit(X, y)
    >>> low, high = model.predict(pd.DataFrame({"age": 40, "urban": [0, 1]})).T
    >>> (high - low > 6).tolist()
    [False, True]
    """

    _moment_class = Quantile


@dataclass(kw_only=True, eq=False, repr=False)
class CausalForest(EffectForest):
    """The effect of a treatment W on an outcome Y, as it varies with covariates X.

    For a treatment of 0 or 1, it estimates τ(x) = E[Y(1) − Y(0) | X = x]. For a dose, it
    estimates the slope τ(x) = Cov[Y, W | X = x] / Var[W | X = x]. Either is causal if W is
    unconfounded: as good as random, given X and any `controls`.

    Smaller forests first centre the data: Ỹ = Y − E[Y | X] and W̃ = W − E[W | X]. Trees then
    split where the effect differs. The plain estimate at x is the slope of a weighted regression
    of Ỹ on W̃, which solves::

        Σ αᵢ(x)·(1, W̃ᵢ)·(Ỹᵢ − c − τ·W̃ᵢ) = 0

    The weight αᵢ(x) says how often training row i shares a leaf with x. By default, the estimate
    is blended with a trend: see `adaptive`.

    Fit it with `fit(X, y, treatment=…)`. Then `estimate` gives each row's effect,
    `average_effect` their average, and `heterogeneity_test` a test of whether they differ. Any
    `regressors` join the weighted regression, and the summaries then take W as a dose.

    Parameters
    ----------
    {forest parameters}
    {centring parameters}
    {refinement parameters}
    {run parameters}

    Attributes
    ----------
    {attributes}
    {nuisance attributes}
    {forest attributes}

    Examples
    --------
    A trial whose effect is 1 in the country and 3 in towns:

    >>> from grf_pipeline import CausalForest
    {example covariates}
    {example trial}
    >>> model = CausalForest(n_estimators=200).fit(X, y, treatment=treated)
    >>> model.predict(pd.DataFrame({"age": 40, "urban": [0, 1]})).round().tolist()
    [1.0, 3.0]
    >>> round(model.average_effect().estimate)
    2
    """

    _moment_class = Causal
    adaptive: bool = True


@dataclass(kw_only=True, eq=False, repr=False)
class MultiArmCausalForest(MultiArmOptions, EffectForest):
    """The effect of each of several arms, τₖ(x) = E[Y(k) − Y(baseline) | X = x].

    It is a `CausalForest` on the arms' indicators, with one set of trees for all the effects.
    The arm must be as good as random, given X and any `controls`.

    Fit it with `fit(X, y, treatment=…)`, where the treatment holds each row's arm. Any
    `regressors` join the local regression, but rule out the averages: prefer `controls`.

    Parameters
    ----------
    baseline : str, number or bool, optional
        The arm with which the others are compared. By default, an arm called control, placebo,
        none or the like. If there is no such arm, the first in sorted order.
    {forest parameters}
    {centring parameters}
    {refinement parameters}
    {run parameters}

    Attributes
    ----------
    {attributes}
    {nuisance attributes}
    {forest attributes}

    Examples
    --------
    >>> from grf_pipeline import MultiArmCausalForest
    {example covariates}
    >>> arm = random.choice(["call", "email", "none"], n)
    >>> y = X.urban + 3 * (arm == "call") + (arm == "email") + random.normal(size=n)
    >>> model = MultiArmCausalForest(n_estimators=100).fit(X, y, treatment=arm)
    >>> model.baseline_, model.average_effect().estimate.round().to_dict()
    ('none', {'call': 3.0, 'email': 1.0})
    """

    adaptive: bool = True
    _moment_class = MultiArm


@dataclass(kw_only=True, eq=False, repr=False)
class InstrumentalForest(InstrumentalOptions, EffectForest):
    """The effect of an endogenous treatment W, identified by an instrument Z.

    With one of each, it estimates τ(x) = Cov[Y, Z | X = x] / Cov[W, Z | X = x]. If both are 0
    or 1, that is the effect on the compliers at x. In general, with exogenous regressors R, it
    solves::

        E[(1, Z, R)·(Y − c − τ′W − β′R) | X = x] = 0

    Z must move W, affect Y in no other way, and be as good as random given X and any `controls`.

    Fit it with `fit(X, y, treatment=…, instrument=…)`, and any `regressors`. It needs at least as
    many instruments as treatments. `diagnostics` gives their strength at each row.

    Parameters
    ----------
    weight_matrix : {"efficient", "2sls", "identity"}, default "efficient"
        How the equations are combined, if there are more instruments than treatments: by
        efficient GMM, by two-stage least squares, or with equal weights.
    all_coefficients : bool, default False
        Also report the intercept c and the regressors' coefficients β.
    {forest parameters}
    {centring parameters}
    {refinement parameters}
    {run parameters}

    Attributes
    ----------
    {attributes}
    {nuisance attributes}
    {forest attributes}

    Examples
    --------
    An offer is random, but the able are likelier to take it up:

    >>> from grf_pipeline import InstrumentalForest
    {example covariates}
    >>> offered, ability = random.integers(2, size=n), random.normal(size=n)
    >>> attended = offered * (ability > -0.5)
    >>> y = 2 * attended + ability + X.urban
    >>> model = InstrumentalForest(n_estimators=100)
    >>> average = model.fit(X, y, treatment=attended, instrument=offered).average_effect()
    >>> average.quantity, round(average.estimate)
    ('late', 2)
    """

    _moment_class = Instrumental
    adaptive: bool = True


@dataclass(kw_only=True, eq=False, repr=False)
class SurvivalForest(SurvivalOptions, Forest[ForestAnswers]):
    """The survival curve S(t | x) = P(T > t | X = x) of a time T that may be censored.

    Censoring must be independent of T, given X. Fit it with `fit(X, y, event=…)`. There y is the
    time observed, and `event` is 1 if the event happened then, or 0 if the row was censored.

    Parameters
    ----------
    times : float or sequence of float, optional
        The times t at which `predict` and `estimate` give the curve. By default, the 10%, 25%,
        50%, 75% and 90% quantiles of the events' times.
    horizon : float, optional
        If given, the restricted mean E[min(T, horizon) | X = x] follows as a last parameter.
    curve : {"kaplan_meier", "nelson_aalen"}, default "kaplan_meier"
        The estimator of the curve, under the forest's weights.
    {forest parameters}
    {no centring}
    {no refinements}
    {run parameters}

    Attributes
    ----------
    {attributes}
    {forest attributes}

    Examples
    --------
    >>> from grf_pipeline import SurvivalForest
    {example covariates}
    >>> years = random.exponential(0.5 + 9 * X.urban)  # observed for 3 years at most
    >>> model = SurvivalForest(times=[1, 2], n_estimators=100)
    >>> model = model.fit(X, years.clip(max=3), event=years < 3)
    >>> (model.predict(pd.DataFrame({"age": 40, "urban": [0, 1]})) > 0.5).tolist()
    [[False, False], [True, True]]
    """

    _moment_class = Survival
    n_estimators: int = 1000
    min_node_size: int = 15

    def _read(self, X: Any, **options: Any) -> Floats:
        moment, sample = make_moment(self._model.moment, options), self._model.sample
        moment.check(sample)
        return self._answers.under_weights(moment.equations(sample), self._rows(X))

    def survival(self, times: Any, X: Any = None) -> Floats:
        """The survival curve at any times, without a new fit.

        Parameters
        ----------
        times : float or array
            Distinct times, from 0 to the longest follow-up.
        {X}

        Returns
        -------
        ndarray of shape (rows, times)
            P(T > t | X = x).

        Examples
        --------
        >>> model.survival([0.5, 1.5, 2.5], X[:2]).shape
        (2, 3)
        """
        return self._read(X, times=np.asarray(times, float), horizon=None)

    def restricted_mean(self, horizon: float, X: Any = None) -> Floats:
        """The mean survival time up to a horizon, which is the area under the curve.

        Parameters
        ----------
        horizon : float
            Above 0, and at most the longest follow-up.
        {X}

        Returns
        -------
        ndarray of shape (rows,)
            E[min(T, horizon) | X = x].

        Examples
        --------
        >>> model.restricted_mean(2, pd.DataFrame({"age": [40], "urban": [1]})).round().tolist()
        [2.0]
        """
        return self._read(X, times=[], horizon=horizon)[:, 0]


@dataclass(kw_only=True, eq=False, repr=False)
class CausalSurvivalForest(CausalSurvivalOptions, EffectForest):
    """The effect of a treatment on a time T that may be censored.

    With a horizon h, it estimates τ(x) = E[min(T(1), h) − min(T(0), h) | X = x], or else
    τ(x) = P(T(1) > h | X = x) − P(T(0) > h | X = x). Forests of survival and of censoring first
    correct the outcome for censoring. The rest is as in a `CausalForest`, and `outcome_hat` is the
    mean of that corrected outcome.

    The treatment must be as good as random, given X and any `controls`. Censoring must be
    independent of T, given those and the treatment.

    Fit it with `fit(X, y, treatment=…, event=…)`. There y is the time observed, and `event` is 1
    if the event happened then, or 0 if the row was censored.

    Parameters
    ----------
    horizon : float
        The time h up to which survival is compared, at most the longest follow-up. It has no
        default: `fit` refuses None.
    target : {"rmst", "survival_probability"}, default "rmst"
        The effect on the restricted mean survival time, or on the probability of surviving
        past h.
    {forest parameters}
    {centring parameters}
    {refinement parameters}
    {run parameters}

    Attributes
    ----------
    {attributes}
    {nuisance attributes}
    {forest attributes}

    Examples
    --------
    >>> from grf_pipeline import CausalSurvivalForest
    {example covariates}
    >>> treated = random.integers(2, size=n)
    >>> years, follow_up = treated + random.uniform(0, 2, n), random.uniform(0, 10, n)
    >>> y, event = np.minimum(years, follow_up), years <= follow_up
    >>> model = CausalSurvivalForest(horizon=2.8, n_estimators=100)
    >>> round(model.fit(X, y, treatment=treated, event=event).average_effect().estimate)
    1
    """

    adaptive: bool = True
    _moment_class = CausalSurvival


@dataclass(kw_only=True, eq=False, repr=False)
class ModelForest(Forest[ForestAnswers]):
    """A forest of a model's parameters."""

    def average_effect(self) -> Estimates:
        """Each parameter's average over the training rows, debiased, with its standard error.

        The moment must be linear or smooth, as your own are.

        Returns
        -------
        Estimates
            A row for each of `parameters_`.

        Examples
        --------
        >>> from grf_pipeline import LinearModelForest
        {example covariates}
        >>> price = pd.Series(random.normal(size=n), name="price")
        >>> y = 5 - (1 + 2 * X.urban) * price + random.normal(size=n)
        >>> forest = LinearModelForest(n_estimators=100).fit(X, y, regressors=price)
        >>> forest.average_effect().estimate.round().to_dict()
        {'intercept': 5.0, 'price': -2.0}
        """
        return self._answers.average_parameters()


@dataclass(kw_only=True, eq=False, repr=False)
class LinearModelForest(ModelForest):
    """A linear model whose coefficients vary with X: E[Y | R, X = x] = c(x) + β(x)′R.

    The estimate at x is least squares of Y on the regressors R, under the forest's weights and
    after centring both. Fit it with `fit(X, y, regressors=…)`.

    Parameters
    ----------
    {forest parameters}
    {centring parameters}
    {refinement parameters}
    {run parameters}

    Attributes
    ----------
    {attributes}
    {nuisance attributes}
    {forest attributes}

    Examples
    --------
    >>> from grf_pipeline import LinearModelForest
    {example covariates}
    >>> price = pd.Series(random.normal(size=n), name="price")
    >>> y = 5 - (1 + 2 * X.urban) * price + random.normal(scale=0.5, size=n)
    >>> model = LinearModelForest(n_estimators=100).fit(X, y, regressors=price)
    >>> model.parameters_
    ['intercept', 'price']
    >>> model.predict(pd.DataFrame({"age": 40, "urban": [0, 1]})).round().tolist()
    [[5.0, -1.0], [5.0, -3.0]]
    """

    adaptive: bool = True
    _moment_class = Linear


@dataclass(kw_only=True, eq=False, repr=False)
class MomentForest(ModelForest):
    """A forest for any moment ψ: the θ(x) at which E[ψ(θ(x), O) | X = x] = 0.

    O is one row's observed data. The estimate solves Σ αᵢ(x)·ψ(θ, Oᵢ) = 0, where αᵢ(x) says how
    often training row i shares a leaf with x.

    `fit` takes the columns that the moment needs. Only the moments of means, chances, linear
    models and effects take `adaptive` and the four parameters after it. For averages of an effect,
    use that effect's own forest, such as `CausalForest`.

    Parameters
    ----------
    {moment}
    {forest parameters}
    {centring parameters}
    {refinement parameters}
    {run parameters}

    Attributes
    ----------
    {attributes}
    {nuisance attributes}
    {forest attributes}

    Examples
    --------
    A Poisson regression, whose slope is 0 in the country and 1 in towns:

    >>> from grf_pipeline import MomentForest
    {example covariates}
    >>> dose = pd.Series(random.normal(size=n), name="dose")
    >>> y = random.poisson(np.exp(2 + X.urban * dose))
    >>> model = MomentForest("poisson", n_estimators=100).fit(X, y, regressors=dose)
    >>> model.parameters_
    ['intercept', 'dose']
    >>> model.predict(pd.DataFrame({"age": [40], "urban": [1]})).round().tolist()
    [[2.0, 1.0]]
    """

    moment: Any = field(kw_only=False)

    def _moment(self) -> Moment:
        return make_moment(self.moment)
