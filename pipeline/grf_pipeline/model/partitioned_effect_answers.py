"""Averages, tests and decisions for a forest of effects on a partitioned table."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from grf_kernels.arrays import Counts, Flags, Floats
from grf_pipeline.inference.averages import average
from grf_pipeline.inference.held_out import Sequence
from grf_pipeline.inference.partitioned_rows import PartitionedRows
from grf_pipeline.inference.policy import Policy, find_rules, leaves_of, value_policy
from grf_pipeline.inference.pooled_effects import PooledEffects, columns_of, contrast_arrays
from grf_pipeline.inference.results import Curve, Estimates, RankAverage
from grf_pipeline.model.effect_answers import HELD_OUT, EffectAnswers, arm_arrays, require_estimates
from grf_pipeline.model.partitioned_answers import PartitionedAnswers, solution_of
from grf_pipeline.runtime.backend import Carried, lazy_property
from grf_pipeline.runtime.context import Context
from grf_pipeline.strategies.base import Strategy
from grf_pipeline.strategies.design.checks import Check
from grf_pipeline.strategies.design.partitioned import overlap_of
from grf_pipeline.strategies.scores.contrast import Contrast
from grf_pipeline.strategies.scores.intervals import SummaryRow
from grf_pipeline.strategies.scores.population import Population
from grf_pipeline.tables.columns import finite_columns
from grf_pipeline.tables.partitions import Arrays, Partition
from grf_pipeline.tables.pooled_sample import pooled_sample
from grf_pipeline.tables.pooling import Rows, count_units, pool
from grf_pipeline.tables.row_labels import label_rows
from grf_pipeline.tables.whole_table import AnyTable
from grf_pipeline.weightings.base import Queries


def _contrasts(partition: Partition, carried: Carried, estimates: Floats) -> list[Contrast]:
    model, core, _ = carried.value
    overlap = overlap_of(partition, core.overlap, model.moment.assigned)
    strategy = core.on(partition.sample, overlap, core.population)
    return strategy.contrasts(estimates, model.parameters)


def _score(partition: Partition, carried: Carried) -> Arrays:
    estimates = require_estimates(solution_of(partition))
    return contrast_arrays(_contrasts(partition, carried, estimates), carried.value[2])


def _scores_table(names: list[str], partition: Partition) -> pd.DataFrame:
    return pd.DataFrame({name: columns_of(partition, k)["scores"] for k, name in enumerate(names)})


@dataclass(frozen=True)
class _HeldOut:
    """The core's fits to earlier folds. Units that the core lacks count as in its last fold."""

    sequence: Sequence
    columns: Counts  # of the estimates, for each contrast

    def folds(self, anchors: Counts) -> Counts:
        return np.where(anchors < 0, self.sequence.folds.max(), self.sequence.folds[anchors])

    def estimates(self, queries: Queries, folds: Counts) -> Floats:
        estimates = np.full((len(folds), self.sequence.estimates.shape[1]), np.nan)
        for fold, predictor in enumerate(self.sequence.predictors, 1):
            if (rows := folds == fold).any():
                estimates[rows] = predictor.predict(queries[rows], Context()).estimate
        return estimates

    def compared(self, values: Floats, folds: Counts, column: int) -> tuple[Floats, Floats]:
        """Percentiles among the core's rows of the same fold; and departures from their mean."""
        places, departures, core = np.zeros(len(values)), values.copy(), self.sequence.estimates
        for fold in range(1, self.sequence.folds.max() + 1):
            own, rows = core[self.sequence.folds == fold, column], folds == fold
            own = np.sort(own[np.isfinite(own)])
            ranks = sum(own.searchsorted(values[rows], side) for side in ("left", "right"))
            places[rows] = ranks / (2 * len(own))
            departures[rows] -= own.mean()
        return places, departures


def _hold_out(partition: Partition, carried: Carried, job: Carried) -> Arrays:
    held_out, folds = job.value, job.value.folds(partition.arrays["anchors"])
    estimates = held_out.estimates(Queries(coded=partition.sample.covariates), folds)
    arrays = contrast_arrays(_contrasts(partition, carried, estimates), carried.value[2])
    for number, column in enumerate(held_out.columns):
        compared = held_out.compared(estimates[:, column], folds, column)
        arrays[f"percentile {number}"], arrays[f"departure {number}"] = compared
    return arrays | {"is held out": folds > 0}


def _level(partition: Partition, means: list[float]) -> Arrays:
    arrays = partition.arrays
    return {
        f"contrast {k}": arrays[f"contrast {k}"] | {"effect": mean + arrays[f"departure {k}"]}
        for k, mean in enumerate(means)
    }


def _in_place_of(partition: Partition, echoes: dict[str, tuple[int, int]]) -> Arrays:
    frame = partition.arrays["priority"].copy()
    for name, (number, sign) in echoes.items():
        frame[name] = sign * partition.arrays[f"percentile {number}"]
    return {"priority": frame}


def _rewards(partition: Partition, job: Carried) -> Rows:
    """Of each action but the first, by the rule that holds. The rules have not seen these rows."""
    (contrasts, rules, has_learnt), arrays = job.value, partition.arrays
    anchors, rewards = arrays["anchors"], {}
    for number, contrast in enumerate(contrasts):
        cost = finite_columns(arrays[f"cost {number}"], "cost").values[:, 0]
        rewards[str(number)] = contrast.at(columns_of(partition, number), None).net(cost)
    counted = ((anchors < 0) | ~has_learnt[anchors]) & np.isfinite(sum(rewards.values()))
    leaves = leaves_of(rules, partition.sample.covariates)
    return Rows(partition.sample.weights * counted, rewards, leaves)


def _members(partition: Partition, number: int, contrast: Carried, target: str) -> Floats:
    own = contrast.value.at(columns_of(partition, number), None)
    return partition.sample.weights * own.members_of(target)


def _arm_arrays(partition: Partition, number: int, contrast: Carried) -> Arrays:
    own = contrast.value.at(columns_of(partition, number), None)
    return arm_arrays(own, partition.sample, partition.sample.weights)


def _leaves(rules: Any, queries: Queries, context: Context) -> Counts:
    assert queries.coded
    return leaves_of(rules, queries.coded)


class PartitionedEffectAnswers(PartitionedAnswers, EffectAnswers):
    """What needs a search or a refit is found on the core, and then judged on all the rows."""

    @lazy_property
    def strategy(self) -> Strategy:
        return self.core.strategy

    @lazy_property
    def core(self) -> EffectAnswers:
        core = EffectAnswers(self._core_model, self.context)
        core.strategy.fits = {}
        return core

    @lazy_property
    def in_sequence(self) -> Sequence:
        return self.core.in_sequence

    def _cargo(self) -> tuple[Any, ...]:
        """Also the strategy with its further nuisances, and the shares of each contrast's arms."""
        shares, core = list[Floats | None](), self.core.without_estimates
        for contrast in core.contrasts:
            contrast.columns()  # fits what the scores need
            members = contrast.arms.member if contrast.arms else None
            shares.append(None if members is None else members.mean(axis=1))
        strategy = self.strategy
        return (
            self._core_model,
            strategy.on(strategy.sample, strategy.overlap, core.population),
            shares,
        )

    def _rows_of(self, table: Any) -> PartitionedRows:
        return PartitionedRows(table, self.context, self.model.index, self.model.counted)

    def _pooled(self, table: Any, *factors: str) -> PooledEffects:
        return PooledEffects(self.core.without_estimates, self._rows_of(table), factors).scaled()

    @lazy_property
    def pooled(self) -> PooledEffects:
        """The out-of-bag effects with their nuisances."""
        return self._pooled(self.solved.derive(self.context, _score, self.carried, label="Scoring"))

    @lazy_property
    def _pooled_held_out(self) -> PooledEffects:
        job = Carried(_HeldOut(self.in_sequence, self.model.effect_columns.ravel()))
        table = self.table.derive(self.context, _hold_out, self.carried, job, label="Holding out")
        return self._pooled(table, "is held out")

    @property
    def _numbers(self) -> range:
        return range(len(self.without_estimates.contrasts))

    @lazy_property
    def without_estimates(self) -> Any:
        return self.core.without_estimates

    @property
    def scores_table(self) -> Any:
        """Gives the scores of a partition of `pooled`."""
        names = [contrast.name for contrast in self.without_estimates.contrasts]
        return functools.partial(_scores_table, names)

    def scores(self) -> Any:
        table = self.pooled.rows.table
        if self.model.lazy:
            return self.as_frame(table, self.scores_table)
        scores = pd.concat(table.map(self.context, self.scores_table), ignore_index=True)
        return label_rows(scores, self.model.index)

    def scored(self, number: int) -> tuple[Contrast, Population]:
        effects = self.pooled.everyone(number)
        return effects.contrasts[0], effects.population

    @property
    def rows_table(self) -> AnyTable:
        return self.table

    def weighted_arms(self, number: int, what: str) -> tuple[AnyTable, str]:
        contrast, everyone = self.scored(number)
        contrast.require_arms(what)
        rows = self.pooled.rows.derive(_arm_arrays, number, Carried(contrast))
        return rows.table, contrast.scored_part(everyone, self.context.warn)[1]

    def cost_frame(self, cost: Any) -> pd.DataFrame:
        return self._rows_of(self.table).frame(cost, "cost").collected("cost")

    def headline(self, number: int) -> tuple[SummaryRow, Floats]:
        contrast, everyone = self.scored(number)
        summary, job = average(contrast, everyone, None, ""), Carried(contrast)
        parts = self.pooled.rows.table.map(
            self.context, _members, number, job, contrast.widest(everyone)
        )
        return summary, np.concatenate(list(parts))

    def left_out(self) -> list[str]:
        everyone = map(self.pooled.everyone, self._numbers)
        return [sentence for own in everyone for sentence in own.left_out(own.population)]

    @property
    def summaries(self) -> PooledEffects:
        return self.pooled

    @lazy_property
    def _uncentred(self) -> Strategy:
        """The strategy on stand-ins for the roles, whose nuisances are 0."""
        sample = pooled_sample(self.table, self.context, centred=False)
        zeros = {role: 0 * sample.roles[role].values for role in self.sample.nuisances}
        overlap = self.strategy.overlap
        shape = len(sample), overlap.off_support.shape[1]
        even = None if overlap.propensity is None else np.full(shape, 1 / shape[1])
        overlap = replace(overlap, off_support=np.zeros(shape, bool), propensity=even, known=False)
        population = Population.of(sample.weights, sample.cluster, overlap.inflation)
        return self.strategy.on(replace(sample, nuisances=zeros), overlap, population)

    def unadjusted_effect(self) -> Estimates:
        strategy, parameters = self._uncentred, self.model.parameters
        contrasts = strategy.contrasts(
            np.zeros((len(strategy.sample), len(parameters))), parameters
        )
        rows = strategy.unadjusted(replace(strategy.sample, nuisances={}), contrasts)
        return Estimates.of(rows).against(self.model.baseline)

    def _check_strategy(self) -> Iterator[Check]:
        sampled = f" This was found in a random sample of the {self.model.rows:,} rows."
        for check in self.strategy.checks():
            concern = check.concern.reworded(check.concern + sampled) if check.concern else None
            yield check._replace(concern=concern)
        if self.model.table and self.strategy.checks_strength:
            sample = pooled_sample(self.table, self.context, centred=True)
            population = Population.of(
                sample.weights, sample.cluster, self.strategy.overlap.inflation
            )
            yield from self.strategy.on(sample, self.strategy.overlap, population).strength_checks()

    def calibration_test(self) -> Estimates:
        if not (self.predictor.saw_every_outcome and self.strategy.calibrates):
            return self.pooled.calibration_test()
        held_out = self._pooled_held_out
        means = []  # those of the whole fit, as the core's own are far noisier
        for own in map(self.pooled.everyone, self._numbers):
            effect = own.contrasts[0].effect
            means.append(own.population.reweight(np.isfinite(effect)).average(effect))
        levelled = held_out.rows.derive(_level, means)
        return replace(held_out, rows=levelled).calibration_test()

    def rank_average_effect(self, priority: Any = None, subset: Any = None) -> RankAverage:
        if priority is None:
            return self._pooled_held_out.rank_by_percentile(HELD_OUT, subset)
        pooled, rows = self.pooled, self.pooled.rows.frame(priority, "priority")
        in_core = self.without_estimates.priorities(rows.in_core("priority"), None)[1]
        if echoes := self.core.echoes(in_core):
            pooled = self._pooled_held_out
            rows = pooled.rows.frame(priority, "priority").derive(_in_place_of, echoes)
            in_core |= {name: sign * np.linspace(0, 1, 1001) for name, (_, sign) in echoes.items()}
        return pooled.rank_by(rows, in_core, subset)

    def _groups(self, groups: int) -> Estimates:
        return self._pooled_held_out.effect_groups(groups)

    def gain_curve(self, cost: Any) -> Curve:
        held_out, costs = self._pooled_held_out, []
        estimates = self.in_sequence.estimates[:, self.model.effect_columns.ravel()]
        for own, effect in zip(self.cost_by_contrast(cost), estimates.T, strict=True):
            rows = held_out.rows.frame(own, "cost")
            in_core = finite_columns(rows.in_core("cost"), "cost").values[:, 0]
            costs.append((rows, effect / np.where(in_core > 0, in_core, np.nan)))
        return held_out.gain(costs)

    def policy_tree(self, depth: int, cost: Any) -> Policy:
        actions, rows, in_core = self.actions(depth), self.pooled.rows, []
        for number, own in enumerate(self.cost_by_contrast(cost)):
            rows = rows.frame(own, f"cost {number}")
            in_core.append(finite_columns(rows.in_core(f"cost {number}"), "cost").values[:, 0])
        contrasts = []
        for own in map(self.pooled.everyone, self._numbers):
            own.contrasts[0].scored_part(own.population, self.context.warn)
            contrasts.append(own.contrasts[0])
        core, covariates = self.core.effects, self.sample.covariates
        net = [own.net(costs) for own, costs in zip(core.contrasts, in_core, strict=True)]
        rewards = np.array([np.zeros(len(self.sample)), *net])
        population = core.population.reweight(np.isfinite(rewards).all(axis=0))
        rules, learning, _ = find_rules(
            population, rewards, covariates, depth, self.model.seed, self.context
        )
        has_learnt: Flags = np.isin(self.sample.units, self.sample.units[learning.rows])
        job, units = Carried((contrasts, rules, has_learnt)), count_units(self.sample, 1)
        pooled = pool(rows.table, self.context, _rewards, job, units=units, spread=False)
        held_out = Population.of_pooled(pooled, population.inflation)
        rewards = np.array([0 * pooled.weights, *pooled.columns.values()])
        policy = value_policy(rules, held_out, rewards, pooled.labels, (covariates, actions))
        leaves = functools.partial(self.at_queries, functools.partial(_leaves, rules), None)
        return replace(policy, training_leaves=leaves)
