"""What a forest of effects can answer besides: averages, tests of heterogeneity and decisions."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from grf_kernels.arrays import Floats
from grf_pipeline.inference import diagnostics
from grf_pipeline.inference.averages import average
from grf_pipeline.inference.effects import Effects, by_percentile
from grf_pipeline.inference.held_out import find_echo, fold_percentiles, level_folds
from grf_pipeline.inference.policy import Policy, find_rules, leaves_of, value_policy
from grf_pipeline.inference.results import Curve, Estimates, RankAverage, Table
from grf_pipeline.inference.training_rows import TrainingRows, by_arm
from grf_pipeline.model.forest_answers import ForestAnswers
from grf_pipeline.runtime.backend import lazy_property
from grf_pipeline.runtime.cautions import Caution
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.base import Solution, Status
from grf_pipeline.strategies.base import STRATEGIES, Strategy
from grf_pipeline.strategies.design.checks import Check, why_decided
from grf_pipeline.strategies.scores.contrast import Contrast
from grf_pipeline.strategies.scores.intervals import SummaryRow
from grf_pipeline.strategies.scores.population import Population
from grf_pipeline.tables.columns import finite_columns
from grf_pipeline.tables.partitions import Arrays
from grf_pipeline.tables.sample import Sample
from grf_pipeline.tables.whole_table import AnyTable, WholeTable
from grf_pipeline.weightings.base import Queries

PROBE_ROWS = 500  # on which a priority is compared with the fit's own estimates

HELD_OUT = "held-out forest"  # the name of our own priority


class UnestimatedError(InputError):
    """The forest is too small for a summary. That says nothing of what the data identify."""


def require_estimates(out_of_bag: Solution) -> Floats:
    if count := int((out_of_bag.status == Status.NO_NEIGHBOURS).sum()):
        raise UnestimatedError(
            f"{count:,} row(s) have no out-of-bag estimate, and a summary needs them "
            "all. Raise n_estimators or lower sample_fraction."
        )
    return out_of_bag.estimate


def arm_arrays(contrast: Contrast, sample: Sample, weights: Floats) -> Arrays:
    """Those that `quantile_effects` takes. A row without a score has no weight."""
    assert contrast.arms
    return {
        "response": sample.as_observed().roles["outcome"].values[:, 0],
        "weight": weights * contrast.has_score,
        "inverse": np.nan_to_num(contrast.arms.inverse_weights.T),
    }


class EffectAnswers(ForestAnswers):
    @lazy_property
    def strategy(self) -> Strategy:
        model, kind = self.model, STRATEGIES[str(self.model.moment.strategy)]
        return kind(model.moment, self.forest, model.guards, model.seed, self.context)

    def _effects_of(self, estimates: Floats) -> Effects:
        model, population = self.model, self.strategy.population
        rows = TrainingRows(len(self.sample), model.index, self.sample.confounders, model.counted)
        contrasts = self.strategy.contrasts(estimates, model.parameters)
        return Effects(contrasts, population, rows, model.seed, model.baseline, self.context.warn)

    @lazy_property
    def effects(self) -> Effects:
        """The out-of-bag effects with their nuisances."""
        return self._effects_of(require_estimates(self.out_of_bag()))

    @lazy_property
    def without_estimates(self) -> Effects:
        """For what needs the arms and propensities only, and so no out-of-bag pass."""
        return self._effects_of(np.zeros((len(self.sample), len(self.model.parameters))))

    @property
    def summaries(self) -> Any:
        """What gives the averages, the levels and the projections."""
        return self.effects

    def scores(self) -> pd.DataFrame:
        return self.effects.scores()

    @property
    def core(self) -> "EffectAnswers":
        """Those of the rows that this process holds."""
        return self

    def own_results(self) -> dict[str, Table]:
        """Those that every run of this design publishes, by name."""
        return {}

    def scored(self, number: int) -> tuple[Contrast, Population]:
        """One contrast, and all the rows or their stand-ins."""
        return self.effects.contrasts[number], self.effects.population

    @property
    def rows_table(self) -> AnyTable:
        """All the training rows, for an analysis that makes passes of its own."""
        return WholeTable(self.strategy.sample)

    def weighted_arms(self, number: int, what: str) -> tuple[AnyTable, str]:
        """The rows with one contrast's `arm_arrays`; and the ending of a quantity's name."""
        contrast, everyone = self.without_estimates.contrasts[number], self.strategy.population
        contrast.require_arms(what)
        arrays = arm_arrays(contrast, self.strategy.sample, self.forest.target_weights)
        return self.rows_table.with_layer([arrays]), contrast.scored_part(
            everyone, self.context.warn
        )[1]

    def outcome_levels(self, subset: Any) -> Estimates:
        if not self.strategy.has_levels:
            raise InputError(
                f"A {self.model.moment.name} shows differences, but no outcome levels."
            )
        return self.summaries.outcome_levels(subset)

    def headline(self, number: int) -> tuple[SummaryRow, Floats]:
        """One contrast's, and each row's weight in the population that it describes."""
        contrast, everyone = self.scored(number)
        summary, members = (
            average(contrast, everyone, None, ""),
            contrast.members_of(contrast.widest(everyone)),
        )
        return summary, self.forest.target_weights * members

    def left_out(self) -> list[str]:
        """For each headline that leaves rows out, a sentence on who they are."""
        return self.effects.left_out(self.effects.population)

    @lazy_property
    def _held_out(self) -> tuple[Effects, list[Floats]]:
        """Effects fitted on earlier folds only, and each row's percentile of them in its fold."""
        folds, estimates, _ = self.in_sequence
        effects = self._effects_of(estimates)
        places = [fold_percentiles(contrast.effect, folds) for contrast in effects.contrasts]
        return replace(effects, population=effects.population.reweight(folds > 0)), places

    def require_overlap(self) -> None:
        """Raise `InputError` if the data identify no effect at all."""
        if self.strategy.overlap.decided:
            raise InputError(why_decided(self.model.moment.assigned))

    def average_effect(
        self, target: str | None = None, subset: Any = None, by: Any = None
    ) -> Estimates:
        averages = self.summaries.average_effect(target, subset, by)
        self.warn_of(self.checks)
        return averages

    def unadjusted_effect(self) -> Estimates:
        weights = self.forest.target_weights
        sample = replace(self.sample.as_observed(), nuisances={}, sample_weight=weights)
        rows = self.strategy.unadjusted(sample, self.effects.contrasts)
        return Estimates.of(rows).against(self.model.baseline)

    def calibration_test(self) -> Estimates:
        if not (self.predictor.saw_every_outcome and self.strategy.calibrates):
            return self.effects.calibration_test()
        effects, folds = self._held_out[0], self.in_sequence[0]
        levelled = [replace(c, effect=level_folds(c.effect, folds)) for c in effects.contrasts]
        return replace(effects, contrasts=levelled).calibration_test()

    def rank_average_effect(self, priority: Any = None, subset: Any = None) -> RankAverage:
        if priority is not None:
            return self._rank_by(priority, subset)
        effects, percentiles = self._held_out
        rules = [{HELD_OUT: places} for places in percentiles]
        return effects.rank(effects.within(subset), rules, one_sided=True)

    def echoes(self, priorities: dict[str, Floats]) -> dict[str, tuple[int, int]]:
        """For each priority that only restates this fit's estimates: the contrast, and the sign."""
        rows, echoes = self.sample.spaced_rows(PROBE_ROWS), {}
        points = self.sample.covariates.values(rows)
        in_sample = self.model.solve(Queries(points), self.context, errors=False).estimate
        columns = self.model.effect_columns.ravel()
        fits = [self.out_of_bag().estimate[rows][:, columns], in_sample[:, columns]]
        for name, values in priorities.items():
            if echo := find_echo(values[rows], fits, points):
                echoes[name] = echo
                self.context.warn(
                    Caution(
                        "own_priority",
                        f"The priority {name!r} is this fit's own estimate, which has seen these "
                        "rows. Each fold is ranked by a fit to the folds before it instead.",
                    )
                )
        return echoes

    def _rank_by(self, priority: Any, subset: Any) -> RankAverage:
        effects = self.effects
        population, rules = effects.priorities(priority, subset)
        for name, (contrast, sign) in self.echoes(rules).items():
            effects, percentiles = self._held_out
            population = population.reweight(self.in_sequence.folds > 0)
            rules[name] = sign * percentiles[contrast]
        return effects.rank(population, [rules] * len(effects.contrasts), one_sided=False)

    def effect_groups(self, groups: int) -> Estimates:
        if not isinstance(groups, int | np.integer) or not 2 <= groups <= 100:
            raise InputError(
                f"groups = {groups!r} is not valid: give a whole number from 2 to 100."
            )
        return self._groups(groups)

    def _groups(self, groups: int) -> Estimates:
        effects, percentiles = self._held_out
        return by_percentile(effects, percentiles, groups)

    def cost_by_contrast(self, cost: Any) -> list[Any]:
        """From a number, a column, or a dict of those by arm."""
        return by_arm(cost, [contrast.name for contrast in self.without_estimates.contrasts])

    def cost_frame(self, cost: Any) -> pd.DataFrame:
        """One arm's, for every training row."""
        return self.without_estimates.rows.frame(cost, "cost")

    def _costs(self, cost: Any) -> list[Floats]:
        """Each contrast's cost per row."""
        frames = map(self.cost_frame, self.cost_by_contrast(cost))
        return [finite_columns(frame, "cost").values[:, 0] for frame in frames]

    def gain_curve(self, cost: Any) -> Curve:
        if np.min(costs := self._costs(cost)) <= 0:
            raise InputError("A budget needs costs above 0.")
        effects = self._held_out[0]
        by_contrast = zip(effects.contrasts, costs, strict=True)
        return effects.gain(costs, [contrast.effect / own for contrast, own in by_contrast])

    @property
    def choices(self) -> list[str] | None:
        """The baseline action, then each effect's; or None, if there is no such choice."""
        model, columns = self.model, self.model.effect_columns
        if not self.sample.is_discrete("treatment") or len(columns) > 1:
            return None
        if model.baseline is None:
            return ["control", "treat"]
        return [model.baseline, *(model.parameters[column] for column in columns[0])]

    def actions(self, depth: int) -> list[str]:
        """Those among which a policy of this depth chooses, if there can be one."""
        if depth not in (1, 2):
            raise InputError(f"depth = {depth!r} is not valid: an exact search takes 1 or 2.")
        if not (choices := self.choices):
            raise InputError("A policy needs one outcome, and a treatment that is 0 or 1, or arms.")
        return choices

    def policy_tree(self, depth: int, cost: Any) -> Policy:
        actions, covariates = self.actions(depth), self.sample.covariates
        contrasts, population = self.effects.contrasts, self.effects.population
        for contrast in contrasts:
            population = contrast.scored_part(population, self.context.warn)[0]
        net = [c.net(costs) for c, costs in zip(contrasts, self._costs(cost), strict=True)]
        rewards, seed = np.array([np.zeros(len(self.sample)), *net]), self.model.seed
        rules, _, held_out = find_rules(population, rewards, covariates, depth, seed, self.context)
        leaves = leaves_of(rules, covariates)
        return value_policy(rules, held_out, rewards, leaves, (covariates, actions))

    @lazy_property
    def balance(self) -> Table:
        effects, tables = self.without_estimates, []
        for contrast in effects.contrasts:
            arms = contrast.require_arms("Balance")
            table = diagnostics.balance(arms, effects.population, self.sample.confounders)
            tables.append(table.assign(term=contrast.name))
        return Table(pd.concat(tables, ignore_index=True))

    def _check_design(self) -> Iterator[Check]:
        yield from super()._check_design()
        yield from self.strategy.fitted_checks()
        yield from self._check_strategy()

    def _check_strategy(self) -> Iterator[Check]:
        yield from self.strategy.checks()
        yield from self.strategy.strength_checks()

    def _check_results(self) -> Iterator[Check]:
        yield from super()._check_results()
        if not self.sample.confounders.varies:
            return
        with suppress(InputError):  # there are no arms to compare
            for name, table in self.balance.table.groupby("term", sort=False):
                yield from diagnostics.imbalance(table, name)
