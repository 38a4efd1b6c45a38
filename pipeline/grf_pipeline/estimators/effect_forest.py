"""What forests of treatment effects add: averages, tests of heterogeneity and decisions."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from grf_pipeline.estimators.forest import Forest
from grf_pipeline.inference.policy import Policy
from grf_pipeline.inference.results import Curve, Estimates, RankAverage, Table
from grf_pipeline.model.effect_answers import EffectAnswers


@dataclass(kw_only=True, eq=False, repr=False)
class EffectForest(Forest[EffectAnswers]):
    """Methods that share a name with those of `inference.Effects` are described there."""

    def scores(self) -> pd.DataFrame:
        return self._answers.effects.scores()

    def average_effect(
        self, target: str | None = None, subset: Any = None, by: Any = None
    ) -> Estimates:
        """The doubly robust average effect.

        Parameters
        ----------
        target : str, optional
            "all", "treated", "control", "trimmed" (the rows inside the overlap), "overlap"
            (weighted by it) or "compliers". By default, the widest population that the data
            identify. A target that they do not identify raises `InputError`.
        subset : array of bool, optional
            The training rows to average over.
        by : columns or names of covariates, optional
            Gives an average for each group. One that has none is left out, with a warning.

        Returns
        -------
        Estimates
            A row for each effect and group. Its `quantity` names the population.

        Examples
        --------
        >>> forest.average_effect().estimate  # doctest: +SKIP
        >>> forest.average_effect("treated", by="region")  # doctest: +SKIP
        """
        return self._answers.average_effect(target, subset, by)

    def outcome_levels(self, subset: Any = None) -> Estimates:
        return self._answers.effects.outcome_levels(subset)

    def unadjusted_effect(self) -> Estimates:
        """What ignoring the covariates gives: the difference in means, least squares or 2SLS."""
        return self._answers.unadjusted_effect()

    def calibration_test(self) -> Estimates:
        """A refined fit has seen every outcome, so it is tested on sequential folds instead."""
        return self._answers.calibration_test()

    def best_linear_projection(
        self, A: Any = None, target: str = "all", subset: Any = None
    ) -> Estimates:
        return self._answers.effects.best_linear_projection(A, target, subset)

    def rank_average_effect(self, priority: Any = None, subset: Any = None) -> RankAverage:
        """Without a `priority`, this is the default test of heterogeneity.

        Each of five folds is then ranked by a forest on the folds before it, and the p-values
        are one-sided. A priority that ranks the rows as this fit's own estimates do has seen
        their outcomes, so the same held-out ranking takes its place.
        """
        return self._answers.rank_average_effect(priority, subset)

    def heterogeneity_test(self) -> Estimates:
        """The held-out AUTOC alone. A small p-value is evidence that the effect varies."""
        table = self.rank_average_effect().table
        return Estimates(table[table["quantity"] == "autoc"].reset_index(drop=True))

    def effect_groups(self, groups: int = 4) -> Estimates:
        """Average effects by quantile of the held-out prediction, from lowest to highest."""
        return self._answers.effect_groups(groups)

    def gain_curve(self, cost: Any = 1.0) -> Curve:
        """Gain against budget, treating by held-out effect per unit of cost, arm by arm."""
        return self._answers.gain_curve(cost)

    def policy_tree(self, depth: int = 2, cost: Any = 0.0) -> Policy:
        """The best rule of depth 1 or 2 for whom to treat, given a cost in the outcome's units."""
        return self._answers.policy_tree(depth, cost)

    def balance(self) -> Table:
        """Standardised differences between arms, before and after inverse-propensity weighting."""
        return self._answers.balance
