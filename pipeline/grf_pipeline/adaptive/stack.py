"""The adaptive estimate: a blend, by held-out loss, of the paper's forest and a smooth trend.

With F[y] the solution under α for an outcome y, and g the trend, the three candidates are F[y],
g + F[y − gw] and g. Any weight that they leave goes to a constant. As F is linear in y, the blend
is level + trend·g(x) + F[forest·y − offset·gw]: one α, and one local moment.
"""

import itertools
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.special

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.adaptive.backfitting import Diverged
from grf_pipeline.adaptive.base import Refinement
from grf_pipeline.adaptive.fallback import FallbackEquations, neighbourhood_size
from grf_pipeline.adaptive.first_stage import FirstStage
from grf_pipeline.adaptive.line import Line, total, with_outcomes
from grf_pipeline.adaptive.trend import FOLDS, Trends
from grf_pipeline.backends.base import Backend
from grf_pipeline.forest.growth import Grower
from grf_pipeline.forest.weighting import ForestWeighting
from grf_pipeline.moments.base import Moment
from grf_pipeline.solvers.base import Equations, Solution
from grf_pipeline.solvers.linear import WEAK_FIRST_STAGE
from grf_pipeline.weightings.base import Queries

MOST_JUDGING_ROWS = 50_000
MOST_JUDGING_TREES = 512
LEVEL_TREES = 128  # averaged over many rows, their noise is far below the level's own
# Forests shrink towards the mean, so the candidates' weights may sum to more than 1.
_WEIGHTS = np.array([own for own in itertools.product(range(15), repeat=3) if sum(own) < 15]) / 10
_BLENDS = _WEIGHTS @ [[1, 0, 0], [1, 1, 1], [0, 0, 1]]  # forest, offset, trend
# Log odds: for each candidate left out, against a sum above 1, and for the paper's forest as it is.
_PRIOR = (
    2.5 * (_WEIGHTS == 0).sum(axis=1)
    - 3 * (_WEIGHTS.sum(axis=1) - 1).clip(0)
    + 2 * (_WEIGHTS == [1, 0, 0]).all(axis=1)
)


def blend(held_out: Floats, line: Line) -> Floats:
    """The posterior mean of (forest, offset, trend), given F[y], −F[gw] and g at each row.

    The prior favours leaving candidates out, so weak evidence gives nearly a constant.
    """
    centred = held_out - np.average(held_out, axis=1, weights=line.curvature)[:, None]
    scores, slopes = line.scores(line.level()), line.slopes
    gram = np.einsum("ai,bi,i->ab", centred, centred, slopes)
    pull = np.einsum("ai,i->a", centred, scores)
    gains = (
        np.einsum("ka,a->k", _BLENDS, pull) - np.einsum("ka,ab,kb->k", _BLENDS, gram, _BLENDS) / 2
    )
    best = np.einsum("a,ai->i", _BLENDS[gains.argmax()], centred)
    noise = line.noise(scores - slopes * best, centred).mean()
    if not noise > 1e-20 * total(line.curvature, held_out[0], held_out[0]) / len(scores):
        return np.array([1.0, 0.0, 0.0]) if gains.max() <= 0 else _BLENDS[gains.argmax()]
    return np.einsum("k,ka->a", scipy.special.softmax(gains / noise + _PRIOR), _BLENDS)


def _pool(outcomes: Floats, line: Line) -> Floats:
    """The whole sample's solution for each column of centred `outcomes`."""
    return np.einsum("i,ik->k", line.weights * line.lever, outcomes) / line.slopes.sum()


def _equations(
    forest: ForestWeighting, moment: Moment, outcomes: Floats, fallback: dict[str, Any] | None
) -> Equations:
    """F for these centred outcomes. `fallback` is what an instrument's solve needs besides."""
    if fallback is None:
        return moment.equations(with_outcomes(forest.sample, outcomes))
    return FallbackEquations(forest.sample, outcomes, **fallback)


def _local_outcome(line: Line, weights: Floats, curve: Floats) -> Floats:
    """The column (n, 1) whose F, times the forest's weight, is the blend's local part."""
    return (line.y - weights[1] / max(weights[0], 1e-300) * curve * line.w)[:, None]


@dataclass(frozen=True)
class _Candidates:
    """F[y], −F[gw] and g, at training rows that no part of them has seen."""

    forest: ForestWeighting
    moment: Moment
    line: Line
    size: float | None
    curves: Floats  # (n, fits): the trend without each fold
    folds: Counts

    def fallback(self, outcomes: Floats) -> dict[str, Any] | None:
        if self.size is None:
            return None
        return {"pooled": _pool(outcomes, self.line), "size": self.size}

    def at(self, rows: Counts, trees: int, backend: Backend) -> Floats:
        fits, columns = np.unique(self.folds[rows], return_inverse=True)
        outcomes = np.column_stack([self.line.y, self.curves[:, fits] * self.line.w[:, None]])
        equations = _equations(self.forest, self.moment, outcomes, self.fallback(outcomes))
        found = self.forest.first(trees).solve(equations, Queries(rows=rows), False, backend, "")
        offsets = found.estimate[np.arange(len(rows)), 1 + columns]
        return np.array([found.estimate[:, 0], -offsets, self.curves[rows, fits[columns]]])

    def level(self, weights: Floats, known: tuple[Counts, Floats]) -> list[float]:
        """The level that solves the moment on all rows, and its variance.

        The forest's part is `known` at some rows. The others get its mean.
        """
        line, (rows, held_out) = self.line, known
        fitted = weights[2] * self.curves[np.arange(len(line.y)), self.folds]
        local = np.einsum("a,ai->i", weights[:2], held_out[:2])
        usable = np.isfinite(local)
        fitted += (mean := local[usable].mean())
        fitted[rows[usable]] += local[usable] - mean
        level = line.level(fitted)
        return [level, line.level_variance(fitted + level)]


def _blended(
    forest: ForestWeighting, moment: Moment, grower: Grower, line: Line, final: bool
) -> dict[str, Any]:
    """What a `Stack` has learnt; or nothing, if too few rows have an out-of-bag estimate."""
    sample, backend, everyone = forest.sample, grower.backend, np.arange(len(line.y))
    trends, size = Trends.of(grower, line, grower.allowed.tolist()), None
    if "instrument" in sample.roles:
        size = neighbourhood_size(forest.first(MOST_JUDGING_TREES), backend)
    curves = trends.at(Queries(rows=everyone), sample.covariates, False, backend)
    candidates = _Candidates(forest, moment, line, size, curves, trends.folds)
    rows = sample.spaced_rows(MOST_JUDGING_ROWS)
    held_out = candidates.at(rows, MOST_JUDGING_TREES, backend)
    usable = np.isfinite(held_out).all(axis=0)
    rows, held_out, judged = rows[usable], held_out[:, usable], line.take(rows[usable])
    if 2 * len(rows) < min(len(line.y), MOST_JUDGING_ROWS // 2) or not judged.slopes.sum() > 0:
        return {}
    weights = blend(held_out, judged)
    level, parts = candidates.level(weights, (rows, held_out)), weights[:, None] * held_out
    doubt = parts[:2].sum(axis=0).var() * (1 / len(rows) - 1 / len(sample))
    if final and doubt > level[1] / 25:  # the judged rows do not fix the forest's mean well enough
        level = candidates.level(weights, (everyone, candidates.at(everyone, LEVEL_TREES, backend)))
    spread = np.cov(parts[2], parts.sum(axis=0))[1]
    return {
        "trends": trends.state(),
        "weights": weights,
        "level": level,
        "fallback": candidates.fallback(_local_outcome(line, weights, curves[:, FOLDS])),
        "trend_share": float(np.clip(spread[0] / (spread[1] or 1.0), 0, 1)),
    }


def _pooled(grower: Grower, line: Line) -> dict[str, Any]:
    """A `Stack` that gives every row the whole sample's solution."""
    level = line.level()
    return {
        "trends": Trends.of(grower, replace(line, w=line.lever), []).state(),
        "weights": np.zeros(3),
        "level": [level, line.level_variance(np.full(len(line.y), level))],
        "fallback": {"pooled": np.zeros(1), "size": 0.0},
        "trend_share": 0.0,
    }


class Stack(Refinement):
    name = "adaptive"

    @classmethod
    def learn(
        cls, forest: ForestWeighting, moment: Moment, grower: Grower, final: bool
    ) -> dict[str, Any]:
        """Nothing, if the data give too little to choose by. A `final` fit is one that users see.

        An instrument that is too weak to rank the rows gives them all the pooled estimate.
        """
        line, learnt = Line.of(forest.sample, forest.settings), dict[str, Any]()
        instrumented = "instrument" in forest.sample.roles
        with suppress(Diverged):
            stage, followed = FirstStage.follow(line, grower) if instrumented else (None, line)
            if not instrumented or followed.strength >= WEAK_FIRST_STAGE:
                learnt = _blended(forest, moment, grower, followed, final)
            if learnt and stage:
                learnt["first_stage"] = stage.state()
        return learnt or (_pooled(grower, line) if instrumented else {})

    @cached_property
    def _trends(self) -> Trends:
        return Trends.restore(self.learnt["trends"])

    @cached_property
    def _first_stage(self) -> FirstStage | None:
        own = self.learnt.get("first_stage")
        return own and FirstStage.restore(own)

    def trend(self, queries: Queries, backend: Backend, variance: bool = False) -> Floats:
        return self._trends.at(queries, self.forest.sample.covariates, variance, backend)

    def _prepare(self, backend: Backend) -> tuple[Equations, Floats]:
        """The local moment, and each training row's held-out trend with its variance."""
        if not hasattr(self, "_prepared"):
            sample, learnt = self.forest.sample, self.learnt
            line, rows = Line.of(sample, self.forest.settings), np.arange(len(sample))
            curves = self.trend(Queries(rows=rows), backend, variance=True)
            outcome = _local_outcome(line, learnt["weights"], curves[:, FOLDS])
            own = np.column_stack([curves[rows, self._trends.folds], curves[:, -1]])
            self._prepared = _equations(self.forest, self.moment, outcome, learnt["fallback"]), own
        return self._prepared

    def solve(self, queries: Queries, errors: bool, backend: Backend, label: str) -> Solution:
        """The variance adds the little bags', the trend's posterior variance and the level's.

        F undoes between none and all of the trend's error in the offset; we count half. Weight
        left on the constant is charged the forest's variance, as variation of that size could
        have gone unseen.
        """
        (forest, offset, trend), (level, variance) = self.learnt["weights"], self.learnt["level"]
        equations, own = self._prepare(backend)
        curve = (
            self.trend(queries, backend, True)[:, -2:]
            if queries.rows is None
            else own[queries.rows]
        )
        found = self.forest.solve(equations, queries, errors, backend, label)
        found.estimate = level + trend * curve[:, :1] + forest * found.estimate
        if "treatment" not in self.forest.sample.roles:
            found.estimate = found.estimate.clip(*self._range)
        if found.std_error is not None:
            unused = max(0.0, 1 - forest - trend + offset)
            variance += (trend - offset / 2) ** 2 * curve[:, 1:]
            found.std_error = np.sqrt((forest**2 + unused) * found.std_error**2 + variance)
        if self._first_stage:
            self._first_stage.fall_back(found, queries, self.forest.sample.covariates, backend)
        return found

    @cached_property
    def _range(self) -> tuple[float, float]:
        outcome = self.forest.sample.roles["outcome"].values
        return outcome.min(), outcome.max()

    def importance(self, by_splits: Floats) -> Floats:
        """The forest's importances and the trend's, in their shares of the estimates' variance."""
        spread = self._trends.spread_by_covariate(self.forest.sample)
        share = self.learnt["trend_share"] * spread.any()
        return (1 - share) * by_splits + share * spread / (spread.sum() or 1.0)

    def describe(self) -> dict[str, Any]:
        names, fit = self.forest.sample.covariates.names, self._trends.fits[FOLDS]
        weights = dict(
            zip(("forest", "offset", "trend"), self.learnt["weights"].tolist(), strict=True)
        )
        present = np.unique(self._trends.columns[fit.presence > 0.5])
        return weights | {
            "level": self.learnt["level"][0],
            "trend_covariates": [names[column] for column in present],
        }
