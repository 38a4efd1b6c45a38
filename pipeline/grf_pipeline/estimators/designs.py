"""Forests of effects for a panel, and for a cutoff."""

from dataclasses import dataclass
from typing import Any, Self, cast

from grf_pipeline.estimators.effect_forest import EffectForest
from grf_pipeline.inference.cutoff_plot import BinnedOutcome
from grf_pipeline.inference.event_study import EventStudy
from grf_pipeline.model.design_answers import CutoffAnswers, PanelAnswers
from grf_pipeline.moments.discontinuity import Discontinuity, DiscontinuityOptions
from grf_pipeline.moments.panel import PanelMoment, PanelOptions


@dataclass(kw_only=True, eq=False, repr=False)
class PanelForest(PanelOptions, EffectForest):
    """Difference-in-differences with a staggered, lasting treatment, and effects that vary with X.

    The table is long: a row for each unit and period. It need not be balanced. Untreated outcomes
    must have parallel trends given X and any `controls`, and must not anticipate the treatment.

    Averages are Callaway and Sant'Anna's doubly robust ones, for the treated. τ(x) is the mean
    effect over the treated periods of units with X = x. Errors are clustered by unit.

    Fit it with `fit(X, y, treatment=…, unit=…, time=…)`. Then see `average_effect`, which also
    takes `by="cohort"`, and `event_study`.

    Parameters
    ----------
    comparison : {"not_yet", "never"}, default "not_yet"
        The units with which a cohort is compared: all that are still untreated, or only those that
        are never treated.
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
    >>> import pandas as pd
    >>> from grf_pipeline import PanelForest
    {example panel}
    >>> n, X = len(y), pd.DataFrame({"age": 20 + unit % 41, "urban": unit % 2})
    >>> model = PanelForest(n_estimators=100).fit(X, y, treatment=treated, unit=unit, time=year)
    >>> model.average_effect().quantity
    'att'
    >>> model.average_effect(by="cohort").estimate.round().to_dict()
    {'cohort = 2022': 2.0, 'cohort = 2023': 2.0}
    """

    _moment_class = PanelMoment
    adaptive: bool = True

    def fit(  # type: ignore[override]
        self,
        X: Any,
        y: Any,
        *,
        treatment: Any = None,
        unit: Any = None,
        time: Any = None,
        controls: Any = None,
        cluster: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Fit to a long panel. pandas inputs are aligned on their index.

        Parameters
        ----------
        X : array or table of shape (n, covariates), or None
            The covariates, by which trends and effects may vary. A unit keeps those of its first
            period.
        y : array of shape (n,)
            The outcome.
        treatment : array of shape (n,), optional
            Required. 1 from the unit's first treated period on, and 0 before it.
        unit : array of shape (n,), optional
            Required. The label of the unit that is followed over time.
        time : array of shape (n,), optional
            Required. The period, as a number or a date.
        controls : array or table, optional
            Columns by which trends may vary, but not effects.
        cluster : array of shape (n,), optional
            Groups of whole units that may be correlated, such as states. By default, the units.
        sample_weight : array of shape (n,), optional
            A unit counts by the mean of its rows' weights.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        InputError
            If a unit is repeated in a period, or its treatment switches off.

        Examples
        --------
        >>> plain = PanelForest().fit(None, y, treatment=treated, unit=unit, time=year)
        >>> round(plain.average_effect().estimate)
        2
        """
        given = {"outcome": y, "treatment": treatment, "unit": unit, "time": time}
        return self._fit(
            X, given | {"controls": controls, "cluster": cluster, "sample_weight": sample_weight}
        )

    def event_study(self) -> EventStudy:
        """The average effect on the treated, by the time since their start.

        Returns
        -------
        EventStudy
            With a simultaneous band, and a test of the trends before the start.

        Examples
        --------
        >>> model.event_study().to_frame().value.tolist()
        [-3.0, -2.0, 0.0, 1.0]
        """
        return cast(PanelAnswers, self._answers).event_study


@dataclass(kw_only=True, eq=False, repr=False)
class DiscontinuityForest(DiscontinuityOptions, EffectForest):
    """Regression discontinuity: the effect at a cutoff, as it varies with X.

    In a sharp design, rows are treated if their running variable is at least the cutoff. In a fuzzy
    one, that only makes the treatment likelier, and the effect is that on compliers. Nothing else
    may jump at the cutoff.

    The average compares local lines on both sides. Its estimate and standard error are the lines'.
    Its interval and p-value are robust and bias-corrected, so the interval is off centre.

    Fit it with `fit(X, y, running=…)`. `diagnose` tests the density and the covariates for jumps.

    Parameters
    ----------
    cutoff : float, default 0
        Where the treatment starts.
    bandwidth : float, optional
        How far the triangular kernel reaches, in the running variable's units. By default, the one
        that minimises the estimate's squared error.
    {forest parameters}
    {centring parameters}
    {refinement parameters}
    {run parameters}

    Attributes
    ----------
    `bandwidth_` : float
        The bandwidth, as given or chosen.
    {attributes}
    {nuisance attributes}
    {forest attributes}

    Examples
    --------
    >>> from grf_pipeline import DiscontinuityForest
    {example covariates}
    {example cutoff}
    >>> model = DiscontinuityForest(cutoff=50, n_estimators=100).fit(X, y, running=score)
    >>> model.average_effect().quantity
    'ate_at_cutoff'
    >>> model.average_effect(by="urban").estimate.round().to_dict()
    {'urban = 0': 1.0, 'urban = 1': 3.0}
    """

    _moment_class = Discontinuity
    adaptive: bool = True

    def fit(  # type: ignore[override]
        self,
        X: Any,
        y: Any,
        *,
        running: Any = None,
        treatment: Any = None,
        controls: Any = None,
        cluster: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Fit to the rows on both sides of the cutoff. pandas inputs are aligned on their index.

        Parameters
        ----------
        X : array or table of shape (n, covariates), or None
            The covariates, by which the effect may vary. They must predate the treatment.
        y : array of shape (n,)
            The outcome.
        running : array of shape (n,), optional
            Required. The variable whose value decides the treatment.
        treatment : array of shape (n,), optional
            The treatment that was really taken, in a fuzzy design.
        controls : array or table, optional
            Columns that explain the outcome, but by which the effect does not vary.
        {cluster and sample_weight}

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        InputError
            If either side has under five distinct values of the running variable.

        Examples
        --------
        >>> plain = DiscontinuityForest(cutoff=50, n_estimators=50).fit(None, y, running=score)
        >>> round(plain.average_effect().estimate)
        2
        """
        given = {"outcome": y, "running": running, "treatment": treatment}
        return self._fit(
            X, given | {"controls": controls, "cluster": cluster, "sample_weight": sample_weight}
        )

    @property
    def bandwidth_(self) -> float:
        """The bandwidth, as given or chosen."""
        return cast(CutoffAnswers, self._answers).design.bandwidths.estimate

    def binned_outcome(self) -> BinnedOutcome:
        """The outcome's means in bins of the running variable, for the usual plot.

        Returns
        -------
        BinnedOutcome
            Its `plot` draws them with the line on each side.

        Examples
        --------
        >>> model.binned_outcome().to_frame().side.unique().tolist()
        ['below', 'above']
        """
        return cast(CutoffAnswers, self._answers).binned_outcome()
