"""What forests of treatment effects add: averages, tests of heterogeneity and decisions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from grf_kernels.arrays import Floats
from grf_pipeline.errors import InputError
from grf_pipeline.estimators.base import WITH_ERRORS
from grf_pipeline.estimators.forest import Forest
from grf_pipeline.inference import averages, diagnostics, held_out
from grf_pipeline.inference.effects import Effects
from grf_pipeline.inference.forest_scores import ForestScores, is_binary
from grf_pipeline.inference.policy import Policy, learn_policy
from grf_pipeline.inference.population import Population
from grf_pipeline.inference.results import Curve, Estimates, RankAverage, Table, row
from grf_pipeline.moments import make_moment
from grf_pipeline.solvers.base import Solution, Status
from grf_pipeline.tables.columns import finite_columns
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.uniform import UniformWeighting


@dataclass(kw_only=True, eq=False, repr=False)
class EffectForest(Forest):
    """Methods that share a name with those of `inference.Effects` are described there."""

    def _scorer(self) -> ForestScores:
        scorer = self._remember(
            "scorer",
            lambda: ForestScores(
                self._forest, self.moment_, self.parameters_, self._seed, self._backend()
            ),
        )
        scorer.backend = self._backend()
        return scorer

    def effects(self) -> Effects:
        """The out-of-bag effects with their nuisances."""

        def gather() -> Effects:
            solution = self.solution(errors=False)
            if lacking := int((solution.status == Status.NO_NEIGHBOURS).sum()):
                raise InputError(
                    f"{lacking:,} row(s) have no out-of-bag estimate, and a summary needs them "
                    "all. Raise n_estimators or lower sample_fraction."
                )
            population = Population.of(self._forest.target_weights, self.sample_.cluster)
            return Effects(self._scorer().contrasts(solution.estimate), population, self._seed)

        self._scorer()
        return self._remember("effects", gather)

    def scores(self) -> pd.DataFrame:
        return self.effects().scores()

    def average_effect(self, target: str = "all", subset: Any = None, by: Any = None) -> Estimates:
        return self.effects().average_effect(target, subset, by)

    def outcome_levels(self, subset: Any = None) -> Estimates:
        return self.effects().outcome_levels(subset)

    def calibration_test(self) -> Estimates:
        """A refined fit has seen every outcome, so it is tested on sequential folds instead."""
        if not self.refined or "instrument" in self.sample_.roles:
            return self.effects().calibration_test()
        effects, folds = self._held_out()[0], self._in_sequence()[0]
        contrasts = [
            replace(c, effect=held_out.level_folds(c.effect, folds)) for c in effects.contrasts
        ]
        return replace(effects, contrasts=contrasts).calibration_test()

    def best_linear_projection(
        self, A: Any = None, target: str = "all", subset: Any = None
    ) -> Estimates:
        return self.effects().best_linear_projection(A, target, subset)

    def _unadjusted(self) -> Solution:
        def solve() -> Solution:
            sample = replace(self.sample_, nuisances={}, sample_weight=self._forest.target_weights)
            plain = {"weight_matrix": "2sls"} if "instrument" in sample.roles else {}
            equations = make_moment(self.moment_, plain).equations(sample)
            everyone = UniformWeighting(sample, small_sample=True)
            return everyone.solve(
                equations, Queries(rows=np.zeros(1, int)), True, self._backend(), ""
            )

        return self._remember("unadjusted", solve)

    def unadjusted_effect(self) -> Estimates:
        """What ignoring the covariates gives: the difference in means, least squares or 2SLS."""
        found, effects = self._unadjusted(), self.effects()
        quantity = "difference_in_means" if effects.contrasts[0].arms else "least_squares"
        quantity = "2sls" if "instrument" in self.sample_.roles else quantity
        assert found.std_error is not None
        columns = {c.name: self.parameters_.index(c.name) for c in effects.contrasts}
        return Estimates.of(
            row(
                quantity,
                name,
                found.estimate[0, k],
                found.std_error[0, k],
                effects.population.degrees,
            )
            for name, k in columns.items()
        )

    def _held_out(self) -> tuple[Effects, list[Floats]]:
        """Effects fitted on earlier folds only, and each row's percentile of them in its fold."""

        def refit() -> tuple[Effects, list[Floats]]:
            everyone, (folds, estimates) = self.effects().population, self._in_sequence()
            contrasts = self._scorer().contrasts(estimates)
            places = [held_out.percentiles(c.effect, folds) for c in contrasts]
            return Effects(contrasts, everyone.tilt(folds > 0), self._seed), places

        self._scorer()
        return self._remember("held out", refit)

    def rank_average_effect(self, priority: Any = None, subset: Any = None) -> RankAverage:
        """Without a `priority`, this is the default test of heterogeneity.

        Each of five folds is then ranked by a forest on the folds before it, and the p-values
        are one-sided.
        """
        if priority is not None:
            return self.effects().rank_average_effect(priority, subset)
        effects, percentiles = self._held_out()
        rules = [{"held-out forest": own} for own in percentiles]
        return effects.rank(effects.within(subset), rules, one_sided=True)

    def heterogeneity_test(self) -> Estimates:
        """The held-out AUTOC alone. A small p-value is evidence that the effect varies."""
        table = self.rank_average_effect().table
        return Estimates(table[table["quantity"] == "autoc"].reset_index(drop=True))

    def effect_groups(self, groups: int = 4) -> Estimates:
        """Average effects by quantile of the held-out prediction, from lowest to highest."""
        if not isinstance(groups, int | np.integer) or not 2 <= groups <= 100:
            raise InputError(
                f"groups = {groups!r} is not valid: give a whole number from 2 to 100."
            )
        (effects, percentiles), rows = self._held_out(), []
        for contrast, own in zip(effects.contrasts, percentiles, strict=True):
            population = averages.identified(contrast, effects.population)
            member = np.floor(own * groups)
            for group in np.unique(member[population.rows]):
                term = f"{effects.prefix(contrast)}group {group + 1:.0f} of {groups}"
                rows.append(
                    row(
                        "group_effect",
                        term,
                        *population.tilt(member == group).mean(contrast.scores),
                    )
                )
        return Estimates.of(rows)

    def _costs(self, cost: Any) -> list[Floats]:
        """Each contrast's cost per row, from a number, a column, or a dict of those by arm."""
        effects = self.effects()
        names = [contrast.name for contrast in effects.contrasts]
        if isinstance(cost, Mapping) and set(map(str, cost)) != set(names):
            raise InputError(f"cost must give a value for each of {names}.")
        given = (
            {str(k): v for k, v in cost.items()}
            if isinstance(cost, Mapping)
            else dict.fromkeys(names, cost)
        )
        return [
            finite_columns(effects.per_row(given[name], "cost"), "cost").values[:, 0]
            for name in names
        ]

    def gain_curve(self, cost: Any = 1.0) -> Curve:
        """Gain against budget, treating by held-out effect per unit of cost, arm by arm."""
        costs, (effects, _) = self._costs(cost), self._held_out()
        if min(own.min() for own in costs) <= 0:
            raise InputError("A budget needs costs above 0.")
        return effects.gain(costs)

    def policy_tree(self, depth: int = 2, cost: Any = 0.0) -> Policy:
        """The best rule of depth 1 or 2 for whom to treat, given a cost in the outcome's units."""
        effects, sample = self.effects(), self.sample_
        if depth not in (1, 2):
            raise InputError(f"depth = {depth!r} is not valid: an exact search takes 1 or 2.")
        require_actions(sample)
        arms, population = effects.contrasts[0].arms, effects.population
        actions = (
            [arms.names[0], *(c.name for c in effects.contrasts)]
            if arms and sample.roles["treatment"].labels
            else ["control", "treat"]
        )
        for contrast in effects.contrasts:
            population = averages.identified(contrast, population)
        net = [c.scores - own for c, own in zip(effects.contrasts, self._costs(cost), strict=True)]
        rewards = np.array([np.zeros(len(sample)), *net])
        return learn_policy(
            population, rewards, (sample.covariates, actions), depth, self._seed, self._backend()
        )

    def balance(self) -> Table:
        """Standardised differences between arms, before and after inverse-propensity weighting."""

        def compare() -> Iterator[pd.DataFrame]:
            for c in (effects := self.effects()).contrasts:
                arms, covariates = averages.require_arms(c, "Balance"), self.sample_.confounders
                yield diagnostics.balance(arms, effects.population, covariates).assign(term=c.name)

        return self._remember("balance", lambda: Table(pd.concat(compare(), ignore_index=True)))

    def _checks(self) -> Iterator[diagnostics.Check]:
        yield from super()._checks()
        if "instrument" in self.sample_.roles:
            yield from diagnostics.first_stage(
                self._unadjusted().diagnostics["first_stage_f"], "overall"
            )
            if local := self._remembered.get(WITH_ERRORS):
                yield from diagnostics.first_stage(
                    local.diagnostics.get("first_stage_f", np.zeros(0)), "lowest local"
                )
        elif (
            not (self.solution(errors=False).status == Status.NO_NEIGHBOURS).any()
            and self.effects().contrasts[0].arms
        ):
            effects, count = self.effects(), max(2, len(self.sample_.names("treatment")))
            pairs = (c.arms for c in effects.contrasts if c.arms)
            yield from dict.fromkeys(
                x for arms in pairs for x in diagnostics.overlap(arms, effects.population, count)
            )
            for name, table in self.balance().table.groupby("term", sort=False):
                yield from diagnostics.imbalance(table, name)


def require_actions(sample: Any) -> None:
    discrete = sample.roles["treatment"].labels or is_binary(sample, "treatment")
    if not discrete or len(sample.names("outcome")) > 1:
        raise InputError("A policy needs one outcome, and a treatment that is 0 or 1, or arms.")
