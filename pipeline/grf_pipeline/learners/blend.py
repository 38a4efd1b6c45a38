"""The adaptive estimate: a blend, by held-out loss, of the paper's forest and the trend.

With F[y] the solution under α for an outcome y, and g the trend, the three candidates are F[y],
g + F[y − gw] and g. Any weight that they leave goes to a constant. As F is linear in y, the blend
is level + trend·g(x) + F[forest·y − offset·gw]: one α, and one local moment.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.learners.base import MAIN, Problem
from grf_pipeline.learners.blend_weights import choose_weights
from grf_pipeline.learners.linear_moment import LinearMoment, along, multiplying_role
from grf_pipeline.learners.predictors import ForestPredictor, Mixture
from grf_pipeline.learners.reweighing import weigh_in_table
from grf_pipeline.learners.trend.fits import FOLDS, Trends
from grf_pipeline.learners.trend.learner import TrendLearner
from grf_pipeline.learners.trend.widening import widen
from grf_pipeline.runtime.checkpoints import State
from grf_pipeline.runtime.context import Context
from grf_pipeline.solvers.base import Equations, Solution
from grf_pipeline.tables.partitions import PartitionedTable
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.filling import is_fillable
from grf_pipeline.weightings.forest.weighting import ForestWeighting

MOST_JUDGING_ROWS = 50_000
MOST_JUDGING_TREES = 512
LEVEL_TREES = 128  # averaged over many rows, their noise is far below the level's own


def _local_outcomes(linear: LinearMoment, weights: Floats, curve: Floats) -> Floats:
    """The columns whose F, times the forest's weight, is the blend's local part."""
    return linear.y - weights[1] / max(weights[0], 1e-300) * along(linear.w, curve)


def within_range(estimates: Floats, ends: Floats | None, are_chances: bool) -> Floats:
    """Means stay between any `ends`, and the chances of classes sum to 1."""
    if ends is None:
        return estimates
    estimates = estimates.clip(*ends)
    return estimates / estimates.sum(axis=1, keepdims=True) if are_chances else estimates


def _doubts(weights: Floats, rows: int) -> list[float]:
    """What the variance takes of the little bags', the trend's, the level's and the squared gap.

    The gap is that between the estimate and the trend given all rows. Weight left on the constant
    is charged most of the forest's variance, as variation of that size could have gone unseen.
    Two more levels' worth, and a share of the forest's that falls with the rows, allow for bias.
    """
    forest, offset, trend = weights
    unused, unseen = max(0.0, 1 - forest - trend + offset), min(1.0, 5000 / rows) ** 0.5
    return [forest**2 + 0.7 * unused + 0.1 * unseen, trend**2, 3.0, min(trend, 1.0)]


def _doubts_when_filled(weights: Floats) -> list[float]:
    """Full leaves have little noise but all their bias. The trend's doubts and the gap show it."""
    return [weights[0] ** 2 + 0.05, max(weights[2] ** 2, 0.5), 3.0, 0.5]


@dataclass(frozen=True)
class _Candidates:
    """F[y], −F[gw] and g, at training rows that no part of them has seen."""

    forest: ForestWeighting
    equations_of: Callable[[Floats], Equations]  # F, for centred outcomes
    linear: LinearMoment
    curves: Floats  # (fits, n, parameters): the trend without each fold
    folds: Counts

    def at(self, rows: Counts, trees: int, context: Context) -> Floats:
        """(3, rows, parameters)"""
        fits, own = np.unique(self.folds[rows], return_inverse=True)
        equations = self.equations_of(
            np.hstack([self.linear.y, *along(self.linear.w, self.curves[fits])])
        )
        local = self.forest.first(trees).solve(equations, Queries(rows=rows), context).estimate
        local = local.reshape(len(rows), 1 + len(fits), -1)
        offsets = local[np.arange(len(rows)), 1 + own]
        return np.array([local[:, 0], -offsets, self.curves[fits[own], rows]])

    def level(
        self, weights: Floats, rows: Counts, held_out: Floats, linear: LinearMoment
    ) -> Floats:
        """The level that solves the `linear` moment on all rows, and its variance.

        The candidates are `held_out` at some `rows`. The others get the mean of the forest's part.
        """
        fitted = weights[2] * self.curves[self.folds, np.arange(len(self.folds))]
        local = np.einsum("a,aik->ik", weights[:2], held_out[:2])
        usable = np.isfinite(local).all(axis=1)
        fitted += (mean := local[usable].mean(axis=0))
        fitted[rows[usable]] += local[usable] - mean
        level = linear.level(fitted)
        return np.array([level, linear.level_variance(fitted + level)])


def _quieten(linear: LinearMoment, unexplained: Floats, curve: Floats) -> LinearMoment:
    """Move the outcomes towards what the trend's own held-out fit of E[y | x] leaves `unexplained`.

    That fit has seen the treatment of other rows, so it is often closer than the centring fit.
    """
    change = unexplained - linear.y
    change -= np.average(change, axis=0, weights=linear.weights)
    residuals = linear.residuals(curve + linear.level(curve))
    pull, size = (
        np.einsum("i,io,io->o", linear.weights, change, by) for by in (-residuals, change)
    )
    return replace(linear, y=linear.y + (pull / (size + 1e-300)).clip(0, 1) * change)


def _recentred(sample: Sample, outcome_fit: Floats) -> Sample:
    return replace(sample, nuisances=sample.nuisances | {"outcome": outcome_fit})


def _trend_share(parts: Floats) -> float:
    """Of the estimates' variance, given the weighted candidates (3, rows, parameters)."""
    parts = parts - parts.mean(axis=1, keepdims=True)
    whole = parts.sum(axis=0)
    shared, spread = (whole * parts[2]).sum(axis=0), (whole**2).sum(axis=0)
    return float(np.mean(shared / np.where(spread > 0, spread, 1.0)).clip(0, 1))


class Blend(ForestPredictor):
    name = "adaptive"
    # The local moment, and each training row's held-out trend.
    _local: tuple[Equations, Floats] | None = None

    def learn(self, problem: Problem, context: Context) -> dict[str, Any]:
        """Nothing, if the data give too little to choose by."""
        if not (linear := self.linear_moment()).informative:
            return {}
        forest, kept, sample = self.weighting, context.checkpoints, problem.sample
        data = sample.identity(), sample.controls, problem.may_recentre, problem.is_core
        key = kept.key(forest.key, forest.settings.n_estimators, data)
        learnt = dict(kept.remember(key, lambda: self._choose(problem, linear, context)))
        if (fitted := learnt.pop("outcome_fit", None)) is not None:
            self.weighting = replace(forest, sample=_recentred(sample, fitted))
            self.equations = self.moment.equations(self.weighting.sample)
        return learnt

    def _choose(self, problem: Problem, linear: LinearMoment, context: Context) -> dict[str, Any]:
        return self._weigh_candidates(problem, linear, context)

    def local_equations(
        self, sample: Sample, outcomes: Floats, fallback: State | None
    ) -> Equations:
        """F for these centred outcomes of the sample. Only a subclass has a `fallback`."""
        return self.moment.equations(sample.with_outcomes(outcomes))

    def _weigh_candidates(
        self,
        problem: Problem,
        linear: LinearMoment,
        context: Context,
        fallback_for: Callable[[Floats], State | None] = lambda outcomes: None,
    ) -> dict[str, Any]:
        """What the blend learns; or nothing, if too few rows have an out-of-bag estimate."""

        def equations_of(outcomes: Floats) -> Equations:
            return self.local_equations(self.weighting.sample, outcomes, fallback_for(outcomes))

        sample, everyone = problem.sample, np.arange(len(linear.y))
        trends = TrendLearner(self.weighting.settings, linear).fit(problem, context)
        curves = trends.means(Queries(rows=everyone), context)
        curve, quiet, outcome_fit = curves[trends.folds, everyone], linear, None
        if trends.unexplained is not None:
            quiet = _quieten(linear, trends.unexplained, curve)
            if problem.may_recentre:
                outcome_fit = sample.nuisances["outcome"] + (linear.y - quiet.y)
                # By the same steps as a stored model takes, so that both give the same bits.
                recentred, settings = _recentred(sample, outcome_fit), self.weighting.settings
                y = LinearMoment.of(recentred, self.moment, settings).y
                linear = quiet = replace(linear, y=y)
        candidates = _Candidates(self.weighting, equations_of, linear, curves, trends.folds)
        most = MOST_JUDGING_ROWS // (5 if problem.is_core else 1)  # a core's verdict is provisional
        rows = sample.spaced_rows(most)
        held_out = candidates.at(rows, MOST_JUDGING_TREES, context)
        usable = np.isfinite(held_out).all(axis=(0, 2))
        rows, held_out, judged = rows[usable], held_out[:, usable], quiet.take(rows[usable])
        if 2 * len(rows) < min(len(everyone), most // 2) or not judged.solvable:
            return {}
        weights = choose_weights(held_out, judged)
        level = candidates.level(weights, rows, held_out, quiet)
        parts = weights[:, None, None] * held_out
        doubt = parts[:2].sum(axis=0).var(axis=0) * (1 / len(rows) - 1 / len(sample))
        # The judged rows may not fix the forest's mean well enough for a fit that users see.
        if problem.name == MAIN and not problem.is_core and (doubt > level[1] / 25).any():
            at_everyone = candidates.at(everyone, LEVEL_TREES, context)
            level = candidates.level(weights, everyone, at_everyone, quiet)
        learnt = {
            "trends": trends.state(),
            "weights": weights,
            "level": level,
            "trend_level": quiet.level(curve),
            "outcome_fit": outcome_fit,
            "doubts": _doubts(weights, len(sample)),
            "fallback": fallback_for(_local_outcomes(linear, weights, curves[FOLDS])),
            "trend_share": _trend_share(parts),
        }
        self._local = self._localise(learnt, linear, curves)
        return learnt

    def _localise(
        self, learnt: dict[str, Any], linear: LinearMoment, curves: Floats
    ) -> tuple[Equations, Floats]:
        """`_local`, from the trends at all the training rows."""
        outcomes = _local_outcomes(linear, learnt["weights"], curves[FOLDS])
        held_out = curves[learnt["trends"]["folds"], np.arange(len(outcomes))]
        return self.local_equations(self.weighting.sample, outcomes, learnt["fallback"]), held_out

    @cached_property
    def trends(self) -> Trends:
        return Trends.restore(self.weighting.sample.covariates, self.learnt["trends"])

    def moment_at(self, sample: Sample) -> LinearMoment:
        """The moment that judges the candidates, on the core or on a partition."""
        return LinearMoment.of(sample, self.moment, self.weighting.settings, self._core_moment)

    @cached_property
    def _core_moment(self) -> LinearMoment:
        return self.linear_moment()

    def fallback_in(self, table: PartitionedTable, outcomes: Floats) -> State | None:
        """That of these centred outcomes of the core, once the leaves are filled from the table."""
        return None

    def equations_at(self, sample: Sample) -> Equations:
        curve = self.trends.final(sample)
        outcomes = _local_outcomes(self.moment_at(sample), self.learnt["weights"], curve)
        return self.local_equations(sample, outcomes, self.learnt["fallback"])

    def learn_more(self, table: PartitionedTable, stage: str, context: Context) -> PartitionedTable:
        """Boost the trend. Full leaves make the forest worth more, so weigh the two again."""
        if not is_fillable(self.equations):
            return table
        of_core = self.learnt
        self._adopt(of_core | {"trends": self._widened(table, stage, context)})
        applied = table.with_layer(
            self.trends.layer_of(table, context, f"Applying the {stage} trend")
        )
        if not (found := weigh_in_table(self, applied, stage, context)):
            self._adopt(of_core)
            return table
        weights, curve = found["weights"], self.trends.final(self.weighting.sample, context)
        outcomes = _local_outcomes(self._core_moment, weights, curve)
        self.learnt = self.learnt | {
            "weights": weights,
            "level": found["level"],
            "trend_level": found["trend_level"],
            "doubts": _doubts_when_filled(weights),
            "fallback": self.fallback_in(table, outcomes),
            "trend_share": _trend_share(found["parts"]),
        }
        return applied

    def _widened(self, table: PartitionedTable, stage: str, context: Context) -> State:
        def boost() -> State:
            return widen(self.trends, self.moment_at, table, context, stage).state()

        kept, core = context.checkpoints, self.weighting.sample
        return kept.remember(kept.key(self.learnt["trends"], table.digest, core.identity()), boost)

    def _adopt(self, learnt: dict[str, Any]) -> None:
        self.learnt, self._local = learnt, None
        vars(self).pop("trends", None)

    @property
    def noise_share(self) -> float:
        return float(self.learnt["doubts"][0])

    def solved_equations(self, context: Context) -> Equations:
        return self._localised(context)[0]

    def _localised(self, context: Context) -> tuple[Equations, Floats]:
        if self._local is None:  # the blend was stored, or has been weighed again
            curves = self.trends.means(Queries.training(self.weighting.sample), context)
            self._local = self._localise(self.learnt, self.linear_moment(), curves)
        return self._local

    def trend(self, queries: Queries, context: Context) -> Floats:
        curves = self.trends.means(queries, context, [FOLDS])[0]
        return curves[:, 0] if curves.shape[1] == 1 else curves

    def predict(
        self, queries: Queries, context: Context, errors: bool = False, label: str = ""
    ) -> Solution:
        (forest, _, trend), (level, level_variance) = self.learnt["weights"], self.learnt["level"]
        (equations, held_out), rows = self._localised(context), queries.rows
        curve = self.trends.held_out(queries, context) if rows is None else held_out[rows]
        filled = self.weighting.filled(self.leaf_means)
        solution = filled.solve(equations, queries, context, errors, label)
        solution.estimate = self._in_range(level + trend * curve + forest * solution.estimate)
        if solution.std_error is not None:
            mean, variance = self.trends.posterior(queries, context)
            gap = solution.estimate - self._in_range(self.learnt["trend_level"] + mean)
            parts = solution.std_error**2, variance, level_variance, gap**2
            solution.std_error = np.sqrt(sum(map(np.multiply, self.learnt["doubts"], parts)))
        return solution

    def _in_range(self, estimates: Floats) -> Floats:
        are_chances = bool(self.weighting.sample.roles["outcome"].labels)
        return within_range(estimates, self._range, are_chances)

    @cached_property
    def _range(self) -> Floats | None:
        """Of the outcomes, if their means are estimated."""
        outcomes = self.weighting.sample.roles["outcome"].values
        if multiplying_role(self.weighting.sample):
            return None
        return np.array([outcomes.min(axis=0), outcomes.max(axis=0)])

    def mixture(self) -> Mixture | None:
        (forest, _, trend), level = self.learnt["weights"], self.learnt["level"][0]
        return Mixture(level, forest, trend, self.trends.chains, self._range)

    def importance(self) -> Floats:
        """The forest's importances and the trend's, in their shares of the estimates' variance."""
        shares = self.trends.shares_by_covariate
        share = self.learnt["trend_share"] * shares.any()
        return (1 - share) * super().importance() + share * shares

    def describe(self) -> dict[str, Any]:
        names, level = self.weighting.sample.covariates.names, self.learnt["level"][0].tolist()
        weights = zip(("forest", "offset", "trend"), self.learnt["weights"].tolist(), strict=True)
        return {
            "method": self.name,
            **dict(weights),
            "level": level[0] if len(level) == 1 else level,
            "trend_covariates": [names[column] for column in self.learnt["trends"]["present"]],
        }
