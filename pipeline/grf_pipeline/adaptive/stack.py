"""The adaptive estimate: a blend, by held-out loss, of the paper's forest and a smooth trend.

With F[y] the solution under α for an outcome y, and g the trend, the three candidates are F[y],
g + F[y − gw] and g. Any weight that they leave goes to a constant. As F is linear in y, the blend
is level + trend·g(x) + F[forest·y − offset·gw]: one α, and one local moment.
"""

import itertools
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.special

from grf_kernels.arrays import Floats
from grf_pipeline.adaptive.backfitting import Diverged
from grf_pipeline.adaptive.base import Refinement
from grf_pipeline.adaptive.line import Line, total, with_outcomes
from grf_pipeline.adaptive.trend import FOLDS, Trends
from grf_pipeline.backends.base import Backend
from grf_pipeline.forest.weighting import ForestWeighting
from grf_pipeline.moments.base import Moment
from grf_pipeline.solvers.base import Equations, Solution
from grf_pipeline.solvers.linear import WEAK_FIRST_STAGE
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries

MOST_JUDGING_ROWS = 50_000
MOST_JUDGING_TREES = 512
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


def _held_out(
    forest: ForestWeighting, moment: Moment, line: Line, trends: Trends, backend: Backend
) -> tuple[Floats, Line]:
    """The candidates at rows that no part of them has seen, and those rows."""
    sample, everyone = forest.sample, np.arange(len(forest.sample))
    curves = trends.at(Queries(rows=everyone), sample.covariates, False, backend)
    rows = sample.spaced_rows(MOST_JUDGING_ROWS)
    fits, columns = np.unique(trends.folds[rows], return_inverse=True)
    outcomes = np.column_stack([line.y, curves[:, fits] * line.w[:, None]])
    equations = moment.equations(with_outcomes(sample, outcomes))
    found = (
        forest.first(MOST_JUDGING_TREES)
        .solve(equations, Queries(rows=rows), False, backend, "")
        .estimate
    )
    held_out = np.array(
        [found[:, 0], -found[np.arange(len(rows)), 1 + columns], curves[rows, fits[columns]]]
    )
    usable = np.isfinite(held_out).all(axis=0)
    return held_out[:, usable], line.take(rows[usable])


def _follow_first_stage(line: Line, sample: Sample, seed: int, backend: Backend) -> Line:
    """The loss is fair only if the lever has the first stage's sign, which may vary with x."""
    first = replace(line, y=line.w, w=line.lever)
    trends, rows = Trends.of(sample, first, seed, backend), np.arange(len(sample))
    if not (trends.fits[FOLDS].presence > 0.5).any():
        return line
    curve = trends.at(Queries(rows=rows), sample.covariates, False, backend)[rows, trends.folds]
    return replace(line, lever=line.lever * (first.level(curve) + curve))


class Stack(Refinement):
    name = "adaptive"

    @classmethod
    def learn(
        cls, forest: ForestWeighting, moment: Moment, seed: int, backend: Backend
    ) -> dict[str, Any]:
        """Nothing, if the instrument is weak or too few rows have an out-of-bag estimate."""
        line = Line.of(forest.sample, forest.settings)
        try:
            if "instrument" in forest.sample.roles:
                line = _follow_first_stage(line, forest.sample, seed, backend)
                if not line.strength >= WEAK_FIRST_STAGE:
                    return {}
            trends = Trends.of(forest.sample, line, seed, backend)
        except Diverged:
            return {}
        held_out, judged = _held_out(forest, moment, line, trends, backend)
        if (
            2 * len(judged.y) < min(len(line.y), MOST_JUDGING_ROWS // 2)
            or not judged.slopes.sum() > 0
        ):
            return {}
        weights = blend(held_out, judged)
        fitted = np.einsum("a,ai->i", weights, held_out)
        level = judged.level(fitted)
        variance = judged.level_variance(fitted + level) * len(judged.y) / len(line.y)
        return {"trends": trends.state(), "weights": weights, "level": [level, variance]}

    @cached_property
    def _trends(self) -> Trends:
        return Trends.restore(self.learnt["trends"])

    def trend(self, queries: Queries, backend: Backend, variance: bool = False) -> Floats:
        return self._trends.at(queries, self.forest.sample.covariates, variance, backend)

    def _prepare(self, backend: Backend) -> tuple[Equations, Floats]:
        """The local moment, and each training row's held-out trend with its variance."""
        if not hasattr(self, "_prepared"):
            sample, (forest, offset, _) = self.forest.sample, self.learnt["weights"]
            line, rows = Line.of(sample, self.forest.settings), np.arange(len(sample))
            curves = self.trend(Queries(rows=rows), backend, variance=True)
            outcome = line.y - offset / max(forest, 1e-300) * curves[:, FOLDS] * line.w
            own = np.column_stack([curves[rows, self._trends.folds], curves[:, -1]])
            self._prepared = self.moment.equations(with_outcomes(sample, outcome[:, None])), own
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
        return found

    @cached_property
    def _range(self) -> tuple[float, float]:
        outcome = self.forest.sample.roles["outcome"].values
        return outcome.min(), outcome.max()

    def describe(self) -> dict[str, Any]:
        names, fit = self.forest.sample.covariates.names, self._trends.fits[FOLDS]
        weights = dict(
            zip(("forest", "offset", "trend"), self.learnt["weights"].tolist(), strict=True)
        )
        return weights | {
            "level": self.learnt["level"][0],
            "trend_covariates": [
                names[column] for column in self._trends.columns[fit.presence > 0.5]
            ],
        }
