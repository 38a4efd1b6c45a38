"""What forests of treatment effects add: averages, tests of heterogeneity and decisions."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from grf_pipeline.estimators.forest import Forest
from grf_pipeline.inference.policy import Policy
from grf_pipeline.inference.quantile_effects import QUARTILES
from grf_pipeline.inference.results import Curve, Estimates, RankAverage, Table
from grf_pipeline.inference.sensitivity import USUAL_SHARE
from grf_pipeline.model.effect_answers import EffectAnswers
from grf_pipeline.model.further_analyses import (
    find_dose_response,
    find_quantile_effects,
    find_sensitivity,
)


@dataclass(kw_only=True, eq=False, repr=False)
class EffectForest(Forest[EffectAnswers]):
    """A forest of treatment effects, whose summaries are those of its training rows."""

    def scores(self) -> pd.DataFrame:
        """The doubly robust score of each training row.

        {scores}

        Examples
        --------
        With the `model` of the example in `CausalForest`:

        >>> model.scores().mean().round().to_dict()
        {'treatment': 2.0}
        """
        return self._answers.scores()

    def average_effect(
        self, target: str | None = None, subset: Any = None, by: Any = None
    ) -> Estimates:
        """The doubly robust average effect, with its standard error, 95% interval and p-value.

        {average_effect}
        {subset}
        {average_effect, after subset}

        Examples
        --------
        With the `model` of the example in `CausalForest`:

        >>> average = model.average_effect()
        >>> average.quantity, round(average.estimate)
        ('ate', 2)
        >>> model.average_effect("treated", by="urban").estimate.round().to_dict()
        {'urban = 0': 1.0, 'urban = 1': 3.0}
        """
        return self._answers.average_effect(target, subset, by)

    def outcome_levels(self, subset: Any = None) -> Estimates:
        """The mean outcome if everyone were in each arm, and each arm's relative lift.

        It needs a treatment that is 0 or 1, or arms, without an instrument.

        Parameters
        ----------
        {subset}

        Returns
        -------
        {outcome_levels result}

        Examples
        --------
        With the `model` of the example in `CausalForest`:

        >>> model.outcome_levels().estimate.round().tolist()  # untreated, treated and the lift
        [2.0, 4.0, 1.0]
        """
        return self._answers.outcome_levels(subset)

    def unadjusted_effect(self) -> Estimates:
        """The plain comparison, which ignores the covariates.

        Returns
        -------
        Estimates
            A row for each effect: the difference in means, or least squares for a dose, or
            two-stage least squares with an instrument.

        Examples
        --------
        With the `model` of the example in `CausalForest`:

        >>> round(model.unadjusted_effect().estimate)
        2
        """
        return self._answers.unadjusted_effect()

    def quantile_effects(self, quantiles: Any = QUARTILES) -> Estimates:
        """How the outcome's quantiles would differ, if everyone were in one arm or the other.

        That compares two distributions. It is not the distribution of the rows' own effects. It
        needs a causal or multi-arm forest, with arms and one outcome.

        Parameters
        ----------
        quantiles : float or sequence of float, default (0.25, 0.5, 0.75)
            The levels, each strictly between 0 and 1.

        Returns
        -------
        Estimates
            A doubly robust row for each effect and level.

        Examples
        --------
        With the `model` of the example in `CausalForest`:

        >>> round(model.quantile_effects(0.5).estimate)
        2
        """
        return find_quantile_effects(self._answers, quantiles)

    def dose_response(self, doses: Any = None) -> Curve:
        """The mean outcome if everyone had each dose: a doubly robust curve that may bend.

        It needs a causal forest of one dose and one outcome. A dose that the data do not support
        is left out, with a warning.

        Parameters
        ----------
        doses : sequence of float, optional
            By default, those at the 5th, 10th, …, 95th percentiles.

        Returns
        -------
        Curve
            With pointwise 95% intervals.

        Examples
        --------
        With the names of the example in `CausalForest`:

        >>> dose = random.uniform(0, 4, n)
        >>> spend = (dose - 2) ** 2 + random.normal(size=n)
        >>> forest = CausalForest(n_estimators=50).fit(X, spend, treatment=dose)
        >>> forest.dose_response([1, 2, 3]).to_frame().estimate.round().abs().tolist()
        [1.0, 0.0, 1.0]
        """
        return find_dose_response(self._answers, doses)

    def sensitivity(
        self,
        outcome_share: float = USUAL_SHARE,
        treatment_share: float = USUAL_SHARE,
        yardsticks: Any = None,
    ) -> Estimates:
        """How strong an unseen confounder must be to overturn the average effect.

        It needs a causal or multi-arm forest. Bounds take the worst case for each strength.

        Parameters
        ----------
        outcome_share : float, default 0.03
            Of the outcome's variance that the covariates and the treatment leave, the share that
            the confounder explains.
        treatment_share : float, default 0.03
            The same on the treatment's side: its share of the variance of the inverse weights.
        yardsticks : str or list of str, optional
            Covariates or controls whose own shares are measured, by fits without each.

        Returns
        -------
        Estimates
            `robustness_value` is the share, on both sides, that could bring the average to 0.
            `robustness_value_of_significance` could make a one-sided 5% test fail. `lower_bound`
            and `upper_bound` hold at the given shares, and again at each yardstick's.

        Examples
        --------
        With the `model` of the example in `CausalForest`:

        >>> model.sensitivity().estimate[["lower_bound", "upper_bound"]].round().tolist()
        [2.0, 2.0]
        """
        return find_sensitivity(self._answers, (outcome_share, treatment_share), yardsticks)

    def calibration_test(self) -> Estimates:
        """Test whether the estimated effects are right in their mean and in their spread.

        {calibration_test}

        An adaptive, otherwise refined or tuned fit has seen every outcome. So its τ̂ comes from
        new fits, each to the folds before the row's own. The test is refused with an instrument.

        Returns
        -------
        {calibration_test result}

        Examples
        --------
        With the `model` of the example in `CausalForest`:

        >>> model.calibration_test().estimate.round().to_dict()
        {'mean': 1.0, 'differential': 1.0}
        """
        return self._answers.calibration_test()

    def best_linear_projection(
        self, A: Any = None, target: str = "all", subset: Any = None
    ) -> Estimates:
        """The linear function of the columns A that is closest to the effect.

        {best_linear_projection}
        {subset}

        Returns
        -------
        {best_linear_projection result}

        Examples
        --------
        With the `model` of the example in `CausalForest`:

        >>> model.best_linear_projection("urban").estimate.round().to_dict()
        {'intercept': 1.0, 'urban': 2.0}
        """
        return self._answers.summaries.best_linear_projection(A, target, subset)

    def rank_average_effect(self, priority: Any = None, subset: Any = None) -> RankAverage:
        """How well a ranking of the rows finds the large effects.

        {rank_average_effect}

        Parameters
        ----------
        priority : one or two columns or names of covariates, optional
            Rows of high priority are treated first. It must not have been fitted on these rows'
            outcomes. By default, each of five folds but the first is ranked by a fit to the folds
            before it, and the p-values are one-sided. If you pass this fit's own estimates, that
            held-out ranking takes their place, with a warning.
        {subset}

        Returns
        -------
        {rank_average_effect result}

        Examples
        --------
        With the `model` of the example in `CausalForest`:

        >>> (model.rank_average_effect("urban").ci_low > 0).to_dict()
        {'autoc': True, 'qini': True}
        """
        return self._answers.rank_average_effect(priority, subset)

    def heterogeneity_test(self) -> Estimates:
        """Test whether the effect varies with the covariates.

        The rows are cut into five folds. Each but the first is ranked by a fit to the folds
        before it. The test is of that ranking's AUTOC, as in `rank_average_effect`.

        Returns
        -------
        Estimates
            A row for each effect. A small one-sided `p_value` is evidence that it varies.

        Examples
        --------
        With the `model` of the example in `CausalForest`:

        >>> model.heterogeneity_test().p_value < 0.01
        True
        """
        table = self.rank_average_effect().table
        return Estimates(table[table["quantity"] == "autoc"].reset_index(drop=True))

    def effect_groups(self, groups: int = 4) -> Estimates:
        """The average effect in groups of rows, from the lowest estimated effect to the highest.

        The ranking is held out, as in `heterogeneity_test`.

        Parameters
        ----------
        groups : int, default 4
            The number of groups, from 2 to 100. They are of equal size, but for ties.

        Returns
        -------
        Estimates
            A row for each effect and group.

        Examples
        --------
        With the `model` of the example in `CausalForest`:

        >>> model.effect_groups(2).estimate.round().to_dict()
        {'group 1 of 2': 1.0, 'group 2 of 2': 3.0}
        """
        return self._answers.effect_groups(groups)

    def gain_curve(self, cost: Any = 1.0) -> Curve:
        """What each budget gains, if rows are treated in order of effect per unit of cost.

        The effects are held out, as in `heterogeneity_test`. Each arm has its own curve.

        Parameters
        ----------
        cost : float, column, name of a covariate or dict, default 1.0
            The cost of treating a row, above 0. A dict gives a cost for each arm but the
            baseline.

        Returns
        -------
        Curve
            The mean gain per row, at 11 budgets from nothing to the cost of treating everyone.
            Its `value` is the mean spend per row.

        Examples
        --------
        With the `model` of the example in `CausalForest`:

        >>> everyone = model.gain_curve(cost=10).to_frame().iloc[-1]
        >>> round(everyone.value), round(everyone.estimate)
        (10, 2)
        """
        return self._answers.gain_curve(cost)

    def policy_tree(self, depth: int = 2, cost: Any = 0.0) -> Policy:
        """A rule for whom to treat: the shallow tree that gains the most, net of cost.

        An exact search on half of the clusters finds it, and the other half values it. It needs
        one outcome, and a treatment that is 0 or 1, or arms.

        Parameters
        ----------
        depth : {1, 2}, default 2
            The tree's greatest depth. A smaller tree is chosen unless a larger one is clearly
            better. At depth 2, the time grows with rows × covariates².
        cost : float, column, name of a covariate or dict, default 0.0
            The cost of treating a row, in the outcome's units. A dict gives a cost for each arm
            but the baseline.

        Returns
        -------
        Policy
            Its `rules`, its `predict` for new rows, and its held-out value.

        Examples
        --------
        With the `model` of the example in `CausalForest`:

        >>> model.policy_tree(depth=1, cost=2).rules
        ['urban <= 0 → control', 'urban > 0 → treat']
        """
        return self._answers.policy_tree(depth, cost)

    def allocate(self, X: Any = None, *, cost: Any = 1.0, budget: float) -> pd.DataFrame:
        """Each row's action, chosen to gain the most within a budget.

        It needs one outcome, and a treatment that is 0 or 1, or arms. The total gain is within one
        row's of the most that any choice could give, by the estimates.

        Parameters
        ----------
        {X}
        {allocate, after X}

        Examples
        --------
        With the `model` of the example in `CausalForest`:

        >>> actions = model.allocate(X, cost=2, budget=200)
        >>> X.urban[actions.action == "treat"].value_counts().to_dict()
        {1: 100}
        """
        return self._scorer.allocate(self._rows(X), cost, budget)

    def balance(self) -> Table:
        """How each arm differs from the baseline in each covariate and control.

        It needs a treatment that is 0 or 1, or arms, without an instrument.

        Returns
        -------
        Table
            A row for each `covariate` and effect, which `term` names. `unadjusted` is the
            difference in means, in standard deviations. `weighted` is the same after weighting by
            the inverse propensity, and should be near 0.

        Examples
        --------
        With the `model` of the example in `CausalForest`:

        >>> model.balance().to_frame().set_index("covariate").weighted.abs().lt(0.25).to_dict()
        {'age': True, 'urban': True}
        """
        return self._answers.balance
