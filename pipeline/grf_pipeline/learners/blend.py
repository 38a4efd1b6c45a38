"""The adaptive estimate: a blend, by held-out loss, of the paper's forest and a smooth trend.

With F[y] the solution under α for an outcome y, and g the trend, the three candidates are F[y],
g + F[y − gw] and g. Any weight that they leave goes to a constant. As F is linear in y, the blend
is level + trend·g(x) + F[forest·y − offset·gw]: one α, and one local moment.
"""

import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.special

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.learners.backfitting import Diverged
from grf_pipeline.learners.base import MAIN, Problem
from grf_pipeline.learners.predictors import ForestPredictor
from grf_pipeline.learners.scalar_moment import ScalarMoment, total
from grf_pipeline.learners.trend import FOLDS, Trends
from grf_pipeline.runtime.checkpoints import State
from grf_pipeline.runtime.context import Context
from grf_pipeline.solvers.base import Equations, Solution
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.weighting import ForestWeighting

MOST_JUDGING_ROWS = 50_000
MOST_JUDGING_TREES = 512
LEVEL_TREES = 128  # averaged over many rows, their noise is far below the level's own
# Forests shrink towards the mean, so the candidates' weights may sum to more than 1.
_WEIGHTS = np.array([mix for mix in itertools.product(range(15), repeat=3) if sum(mix) < 15]) / 10
_BLENDS = _WEIGHTS @ [[1, 0, 0], [1, 1, 1], [0, 0, 1]]  # forest, offset, trend
# Log odds: for each candidate left out, against a sum above 1, and for the paper's forest as it is.
_PRIOR = (
    2.5 * (_WEIGHTS == 0).sum(axis=1)
    - 3 * (_WEIGHTS.sum(axis=1) - 1).clip(0)
    + 2 * (_WEIGHTS == [1, 0, 0]).all(axis=1)
)


def choose_weights(held_out: Floats, scalar: ScalarMoment) -> Floats:
    """The posterior mean of (forest, offset, trend), given F[y], −F[gw] and g at each row.

    The prior favours leaving candidates out, so weak evidence gives nearly a constant.
    """
    centred = held_out - np.average(held_out, axis=1, weights=scalar.curvature)[:, None]
    scores, slopes = scalar.scores(scalar.level()), scalar.slopes
    gram = np.einsum("ai,bi,i->ab", centred, centred, slopes)
    pull = np.einsum("ai,i->a", centred, scores)
    gains = np.einsum("ka,a->k", _BLENDS, pull)
    gains -= np.einsum("ka,ab,kb->k", _BLENDS, gram, _BLENDS) / 2
    best = np.einsum("a,ai->i", _BLENDS[gains.argmax()], centred)
    noise = scalar.noise(scores - slopes * best, centred).mean()
    if not noise > 1e-20 * total(scalar.curvature, held_out[0], held_out[0]) / len(scores):
        return np.array([1.0, 0.0, 0.0]) if gains.max() <= 0 else _BLENDS[gains.argmax()]
    return np.einsum("k,ka->a", scipy.special.softmax(gains / noise + _PRIOR), _BLENDS)


def _local_outcome(scalar: ScalarMoment, weights: Floats, curve: Floats) -> Floats:
    """The column (n, 1) whose F, times the forest's weight, is the blend's local part."""
    return (scalar.y - weights[1] / max(weights[0], 1e-300) * curve * scalar.w)[:, None]


@dataclass(frozen=True)
class _Candidates:
    """F[y], −F[gw] and g, at training rows that no part of them has seen."""

    forest: ForestWeighting
    equations_of: Callable[[Floats], Equations]  # F, for centred outcomes
    scalar: ScalarMoment
    curves: Floats  # (n, fits): the trend without each fold
    folds: Counts

    def at(self, rows: Counts, trees: int, context: Context) -> Floats:
        fits, columns = np.unique(self.folds[rows], return_inverse=True)
        outcomes = np.column_stack([self.scalar.y, self.curves[:, fits] * self.scalar.w[:, None]])
        equations = self.equations_of(outcomes)
        local = self.forest.first(trees).solve(equations, Queries(rows=rows), context)
        offsets = local.estimate[np.arange(len(rows)), 1 + columns]
        return np.array([local.estimate[:, 0], -offsets, self.curves[rows, fits[columns]]])

    def level(self, weights: Floats, rows: Counts, held_out: Floats) -> list[float]:
        """The level that solves the moment on all rows, and its variance.

        The candidates are `held_out` at some `rows`. The others get the mean of the forest's part.
        """
        scalar = self.scalar
        fitted = weights[2] * self.curves[np.arange(len(scalar.y)), self.folds]
        local = np.einsum("a,ai->i", weights[:2], held_out[:2])
        usable = np.isfinite(local)
        fitted += (mean := local[usable].mean())
        fitted[rows[usable]] += local[usable] - mean
        level = scalar.level(fitted)
        return [level, scalar.level_variance(fitted + level)]


class Blend(ForestPredictor):
    name = "adaptive"
    # The local moment, and each training row's held-out trend with its variance.
    _local: tuple[Equations, Floats] | None = None

    def learn(self, problem: Problem, context: Context) -> dict[str, Any]:
        """Nothing, if the data give too little to choose by."""
        if not (scalar := self.scalar_moment()).informative:
            return {}
        forest, kept = self.weighting, context.checkpoints
        key = kept.key(forest.key, forest.settings.n_estimators, problem.sample.identity())
        return kept.remember(key, lambda: self._choose(problem, scalar, context))

    def _choose(self, problem: Problem, scalar: ScalarMoment, context: Context) -> dict[str, Any]:
        with suppress(Diverged):
            return self._weigh_candidates(problem, scalar, context)
        return {}

    def _equations(self, outcomes: Floats, fallback: State | None) -> Equations:
        """F for these centred outcomes. Only a subclass has a `fallback`."""
        return self.moment.equations(self.weighting.sample.with_outcomes(outcomes))

    def _weigh_candidates(
        self,
        problem: Problem,
        scalar: ScalarMoment,
        context: Context,
        fallback_for: Callable[[Floats], State | None] = lambda outcomes: None,
    ) -> dict[str, Any]:
        """What the blend learns; or nothing, if too few rows have an out-of-bag estimate."""

        def equations_of(outcomes: Floats) -> Equations:
            return self._equations(outcomes, fallback_for(outcomes))

        sample, everyone = problem.sample, np.arange(len(scalar.y))
        trends = Trends.of(problem.grower, scalar, problem.grower.allowed.tolist(), context)
        curves = trends.at(Queries(rows=everyone), sample.covariates, True, context)
        candidates = _Candidates(self.weighting, equations_of, scalar, curves, trends.folds)
        rows = sample.spaced_rows(MOST_JUDGING_ROWS)
        held_out = candidates.at(rows, MOST_JUDGING_TREES, context)
        usable = np.isfinite(held_out).all(axis=0)
        rows, held_out, judged = rows[usable], held_out[:, usable], scalar.take(rows[usable])
        too_few = 2 * len(rows) < min(len(scalar.y), MOST_JUDGING_ROWS // 2)
        if too_few or not judged.slopes.sum() > 0:
            return {}
        weights = choose_weights(held_out, judged)
        level, parts = candidates.level(weights, rows, held_out), weights[:, None] * held_out
        doubt = parts[:2].sum(axis=0).var() * (1 / len(rows) - 1 / len(sample))
        # The judged rows may not fix the forest's mean well enough for a fit that users see.
        if problem.name == MAIN and doubt > level[1] / 25:
            at_everyone = candidates.at(everyone, LEVEL_TREES, context)
            level = candidates.level(weights, everyone, at_everyone)
        spread = np.cov(parts[2], parts.sum(axis=0))[1]
        learnt = {
            "trends": trends.state(),
            "weights": weights,
            "level": level,
            "fallback": fallback_for(_local_outcome(scalar, weights, curves[:, FOLDS])),
            "trend_share": float(np.clip(spread[0] / (spread[1] or 1.0), 0, 1)),
        }
        self._local = self._localise(learnt, scalar, curves)
        return learnt

    def _localise(
        self, learnt: dict[str, Any], scalar: ScalarMoment, curves: Floats
    ) -> tuple[Equations, Floats]:
        """`_local`, from the trends at all the training rows."""
        outcome = _local_outcome(scalar, learnt["weights"], curves[:, FOLDS])
        held_out = curves[np.arange(len(curves)), learnt["trends"]["folds"]]
        equations = self._equations(outcome, learnt["fallback"])
        return equations, np.column_stack([held_out, curves[:, -1]])

    @cached_property
    def _trends(self) -> Trends:
        return Trends.restore(self.learnt["trends"])

    def _curves(self, queries: Queries, context: Context, variance: bool = True) -> Floats:
        return self._trends.at(queries, self.weighting.sample.covariates, variance, context)

    def trend(self, queries: Queries, context: Context) -> Floats:
        return self._curves(queries, context, variance=False)[:, -1]

    def predict(
        self, queries: Queries, context: Context, errors: bool = False, label: str = ""
    ) -> Solution:
        """The variance adds the little bags', the trend's posterior variance and the level's.

        F undoes between none and all of the trend's error in the offset; we count half. Weight
        left on the constant is charged the forest's variance, as variation of that size could
        have gone unseen.
        """
        (forest, offset, trend), (level, variance) = self.learnt["weights"], self.learnt["level"]
        if self._local is None:  # the blend was stored, not learnt here
            curves = self._curves(Queries.training(self.weighting.sample), context)
            self._local = self._localise(self.learnt, self.scalar_moment(), curves)
        (equations, held_out), rows = self._local, queries.rows
        curve = self._curves(queries, context)[:, -2:] if rows is None else held_out[rows]
        solution = self.weighting.solve(equations, queries, context, errors, label)
        solution.estimate = level + trend * curve[:, :1] + forest * solution.estimate
        if not self.moment.assigned:
            solution.estimate = solution.estimate.clip(*self._range)
        if solution.std_error is not None:
            unused = max(0.0, 1 - forest - trend + offset)
            variance += (trend - offset / 2) ** 2 * curve[:, 1:]
            solution.std_error = np.sqrt((forest**2 + unused) * solution.std_error**2 + variance)
        return solution

    @cached_property
    def _range(self) -> tuple[float, float]:
        outcome = self.weighting.sample.roles["outcome"].values
        return outcome.min(), outcome.max()

    def importance(self) -> Floats:
        """The forest's importances and the trend's, in their shares of the estimates' variance."""
        spread = self._trends.spread_by_covariate(self.weighting.sample)
        share = self.learnt["trend_share"] * spread.any()
        return (1 - share) * super().importance() + share * spread / (spread.sum() or 1.0)

    def describe(self) -> dict[str, Any]:
        names, fit = self.weighting.sample.covariates.names, self._trends.fits[FOLDS]
        present = np.unique(self._trends.columns[fit.presence > 0.5])
        weights = zip(("forest", "offset", "trend"), self.learnt["weights"].tolist(), strict=True)
        return {
            "method": self.name,
            **dict(weights),
            "level": self.learnt["level"][0],
            "trend_covariates": [names[column] for column in present],
        }
