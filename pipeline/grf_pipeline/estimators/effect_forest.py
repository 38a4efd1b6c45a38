"""What forests of treatment effects add: averages, tests of heterogeneity and decisions."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from grf_kernels.arrays import Floats
from grf_pipeline.errors import InputError
from grf_pipeline.estimators.forest import Forest
from grf_pipeline.feedback import collecting, warn
from grf_pipeline.forest.overlap import assigned_role, is_discrete
from grf_pipeline.inference import averages, diagnostics, held_out
from grf_pipeline.inference.columns import TrainingRows
from grf_pipeline.inference.effects import Effects
from grf_pipeline.inference.forest_scores import ForestScores
from grf_pipeline.inference.identification import decided, identified, require_arms
from grf_pipeline.inference.policy import Policy, learn_policy
from grf_pipeline.inference.results import Curve, Estimates, RankAverage, Table
from grf_pipeline.inference.unadjusted import unadjusted
from grf_pipeline.solvers.base import Status
from grf_pipeline.tables.columns import finite_columns
from grf_pipeline.weightings.base import Queries

PROBE_ROWS = 500  # on which a priority is compared with the fit's own estimates


@dataclass(kw_only=True, eq=False, repr=False)
class EffectForest(Forest):
    """Methods that share a name with those of `inference.Effects` are described there."""

    def _scorer(self) -> ForestScores:
        scorer = self._remember(
            "scorer",
            lambda: ForestScores(
                self._forest,
                self.moment_,
                self._guards,
                self.parameters_,
                self.random_state_,
                self._backend(),
            ),
        )
        scorer.backend = self._backend()
        return scorer

    def effects(self) -> Effects:
        """The out-of-bag effects with their nuisances."""

        def gather() -> Effects:
            with collecting([]):  # summaries speak for themselves
                solution = self.solution(errors=False)
            if lacking := int((solution.status == Status.NO_NEIGHBOURS).sum()):
                raise InputError(
                    f"{lacking:,} row(s) have no out-of-bag estimate, and a summary needs them "
                    "all. Raise n_estimators or lower sample_fraction."
                )
            return self._effects_of(solution.estimate)

        self._scorer()
        return self._remember("effects", gather)

    def _effects_of(self, estimates: Floats) -> Effects:
        scorer, sample = self._scorer(), self.sample_
        rows = TrainingRows(len(sample), self._index, sample.confounders)
        contrasts = scorer.contrasts(estimates)
        return Effects(contrasts, scorer.population, rows, self.random_state_, self.baseline_)

    def require_overlap(self) -> None:
        """Raise `InputError` if the data identify no effect at all."""
        if self._scorer().overlap.decided:
            raise InputError(decided(assigned_role(self.sample_)))

    def scores(self) -> pd.DataFrame:
        return self.effects().scores()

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
        found = self.effects().average_effect(target, subset, by)
        self._warn_of_checks()
        return found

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

    def unadjusted_effect(self) -> Estimates:
        """What ignoring the covariates gives: the difference in means, least squares or 2SLS."""
        effects, weights = self.effects(), self._forest.target_weights
        sample = replace(self.sample_.as_observed(), nuisances={}, sample_weight=weights)
        return Estimates.of(unadjusted(sample, self.moment_, effects)).against(self.baseline_)

    def _held_out(self) -> tuple[Effects, list[Floats]]:
        """Effects fitted on earlier folds only, and each row's percentile of them in its fold."""

        def refit() -> tuple[Effects, list[Floats]]:
            folds, estimates = self._in_sequence()
            effects = self._effects_of(estimates)
            places = [held_out.percentiles(c.effect, folds) for c in effects.contrasts]
            population = effects.population.tilt(folds > 0)
            return replace(effects, population=population), places

        self._scorer()
        return self._remember("held out", refit)

    def rank_average_effect(self, priority: Any = None, subset: Any = None) -> RankAverage:
        """Without a `priority`, this is the default test of heterogeneity.

        Each of five folds is then ranked by a forest on the folds before it, and the p-values
        are one-sided. A priority that ranks the rows as this fit's own estimates do has seen
        their outcomes, so the same held-out ranking takes its place.
        """
        if priority is not None:
            return self._rank_by(priority, subset)
        effects, percentiles = self._held_out()
        rules = [{"held-out forest": own} for own in percentiles]
        return effects.rank(effects.within(subset), rules, one_sided=True)

    def _rank_by(self, priority: Any, subset: Any) -> RankAverage:
        effects, rows = self.effects(), self.sample_.spaced_rows(PROBE_ROWS)
        population, rules = effects.priorities(priority, subset)
        points = self.sample_.covariates.values(rows)
        with collecting([]):
            fits = self.solution(errors=False).estimate[rows], self.predict(Queries(points))
        columns = self.moment_.effect_columns(self.sample_, len(self.parameters_)).ravel()
        own = [np.reshape(fit, (len(rows), -1))[:, columns] for fit in fits]
        for name, values in list(rules.items()):
            if echo := held_out.find_echo(values[rows], own, points):
                (effects, percentiles), (contrast, sign) = self._held_out(), echo
                population = population.tilt(self._in_sequence()[0] > 0)
                rules[name] = sign * percentiles[contrast]
                warn(
                    f"The priority {name!r} is this fit's own estimate, which has seen these rows. "
                    "Each fold is ranked by a fit to the folds before it instead."
                )
        return effects.rank(population, [rules] * len(effects.contrasts), one_sided=False)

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
            population, ending = identified(contrast, effects.population)
            member = np.floor(own * groups)
            for group in np.unique(member[population.rows]):
                term = f"{effects.prefix(contrast)}group {group + 1:.0f} of {groups}"
                part = population.tilt(member == group)
                rows.append(averages.effect_within(contrast, part, f"group_effect{ending}", term))
        return Estimates.of(rows).against(self.baseline_)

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
            finite_columns(effects.rows.frame(given[name], "cost"), "cost").values[:, 0]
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
            population = identified(contrast, population)[0]
        net = [c.net(own) for c, own in zip(effects.contrasts, self._costs(cost), strict=True)]
        rewards = np.array([np.zeros(len(sample)), *net])
        return learn_policy(
            population,
            rewards,
            (sample.covariates, actions),
            depth,
            self.random_state_,
            self._backend(),
        )

    def balance(self) -> Table:
        """Standardised differences between arms, before and after inverse-propensity weighting."""

        def compare() -> Iterator[pd.DataFrame]:
            scorer = self._scorer()
            # It needs the chances only, and so no out-of-bag pass.
            for c in scorer.contrasts(np.zeros((len(self.sample_), len(self.parameters_)))):
                arms, covariates = require_arms(c, "Balance"), self.sample_.confounders
                yield diagnostics.balance(arms, scorer.population, covariates).assign(term=c.name)

        return self._remember("balance", lambda: Table(pd.concat(compare(), ignore_index=True)))

    def _design_checks(self) -> Iterator[diagnostics.Check]:
        yield from super()._design_checks()
        scorer = self._scorer()
        yield from diagnostics.overlap(scorer.overlap, self.sample_)
        names = self.sample_.names("treatment") if "instrument" in self.sample_.roles else []
        for k, name in enumerate(() if scorer.overlap.decided else names):
            everyone = scorer.population
            strength = scorer.instrument(k).partialled(everyone, everyone.rows).strength(everyone)
            yield diagnostics.first_stage(strength, f" of {name}" * (len(names) > 1))

    def _result_checks(self) -> Iterator[diagnostics.Check]:
        yield from super()._result_checks()
        with suppress(InputError):  # there are no arms to compare
            for name, table in self.balance().table.groupby("term", sort=False):
                yield from diagnostics.imbalance(table, name)


def require_actions(sample: Any) -> None:
    if not is_discrete(sample, "treatment") or len(sample.names("outcome")) > 1:
        raise InputError("A policy needs one outcome, and a treatment that is 0 or 1, or arms.")
