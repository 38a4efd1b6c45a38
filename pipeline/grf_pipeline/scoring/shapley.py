"""Shapley contributions. A coalition's worth is the mean estimate when its covariates are the
row's own, and the others are those of each reference row in turn.

A small model is asked for every coalition. A larger one is a function of sums, over its trees and
over parts of its trend. Each tree or part takes its own reference row and order of the covariates.
That is exact for whatever in the sums involves one covariate, and it samples the rest.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from grf_kernels.arrays import Flags, Floats
from grf_pipeline.runtime.backend import Shared
from grf_pipeline.runtime.context import Context
from grf_pipeline.scoring.compact import CompactModel

Function = Callable[[Floats], Floats]  # points to (rows, values)
PARTS = 16
FEW_COVARIATES = 5  # whose coalitions are no more than two orders of many covariates have
MOST_EXACT_EFFORT = 40_000  # trees, visited for one row
CELLS_PER_TASK = 400_000  # of the mixed rows


@dataclass(frozen=True)
class Coalitions:
    """Contributions are `weights` (p, coalitions) times the coalitions' worths."""

    members: Flags  # (coalitions, p)
    weights: Floats

    @classmethod
    def every(cls, count: int) -> "Coalitions":
        members = np.array(list(itertools.product([False, True], repeat=count)))
        by_others = [1 / (count * math.comb(count - 1, others)) for others in range(count)]
        others = members.sum(axis=1) - members.T
        return cls(members, np.where(members.T, 1, -1) * np.take(by_others, others))

    @classmethod
    def along(cls, places: Floats) -> "Coalitions":
        """Those met as the covariates join in the order of their `places`, and in the reverse."""
        count, ranks = len(places), np.argsort(np.argsort(places))
        forwards = ranks < np.arange(count)[:, None]
        weights = np.zeros((count, 2 * count))
        for position, sign in ((ranks + 1, 1), (ranks, -1), (ranks + count, 1)):
            weights[np.arange(count), position] += sign / 2
        weights[np.arange(count), (ranks + count + 1) % (2 * count)] -= 1 / 2
        return cls(np.vstack([forwards, ~forwards]), weights)

    @classmethod
    def for_part(cls, count: int, number: int) -> "Coalitions":
        if count <= FEW_COVARIATES:
            return cls.every(count)
        return cls.along(np.random.default_rng(number).random(count))

    def weigh(self, worths: Floats) -> Floats:
        """(coalitions, rows, values) gives (p, rows, values). A blank worth counts as the first."""
        return np.einsum("jc,cik->jik", self.weights, np.nan_to_num(worths - worths[0]))

    def against(self, reference: Floats, points: Floats, function: Function) -> Floats:
        """The contributions to `function` at the points, against one reference row."""
        mixed = np.where(self.members[:, None], points, reference).reshape(-1, len(reference))
        return self.weigh(function(mixed).reshape(len(self.members), len(points), -1))


@dataclass(frozen=True, eq=False)
class Explainer(Shared):
    estimate: Function
    compact: CompactModel | None  # the same model, if it has that form
    references: Floats  # (rows, p)

    @cached_property
    def _is_small(self) -> bool:
        rows, count = self.references.shape
        return bool(
            self.compact and rows * 2**count * (self.compact.effort + 1) <= MOST_EXACT_EFFORT
        )

    @cached_property
    def _plans(self) -> list[tuple[Floats, Coalitions]]:
        """Each reference row serves equally often."""
        rows, count = self.references.shape
        if self._is_small:
            return [(reference, Coalitions.every(count)) for reference in self.references]
        numbers = range(rows * math.ceil(PARTS / rows))
        return [(self.references[k % rows], Coalitions.for_part(count, k)) for k in numbers]

    def _of_whole(self, points: Floats) -> tuple[Floats, Floats]:
        at_references = self.estimate(self.references)
        solved = np.resize(np.isfinite(at_references).all(axis=1), len(self._plans))
        plans = list(itertools.compress(self._plans, solved)) or self._plans
        total = sum(own.against(reference, points, self.estimate) for reference, own in plans)
        baseline = at_references[solved[: len(at_references)] | ~solved.any()].mean(axis=0)
        return np.divide(total, len(plans)), baseline

    @cached_property
    def _parts(self) -> list[CompactModel]:
        assert self.compact
        return [self.compact.part(number, len(self._plans)) for number in range(len(self._plans))]

    def _to_sums(self, points: Floats) -> Floats:
        assert self.compact
        pairs, forests = zip(self._plans, self._parts, strict=True), self.compact.forests.values()
        curves = sum(own.against(row, points, part.curves) for (row, own), part in pairs)
        return np.dstack(
            [*(own.trees.contributions(points, self.references) for own in forests), curves]
        )

    @cached_property
    def _at_references(self) -> tuple[Floats, Floats]:
        """The mean sums; and the mean contributions to them, which ought to be 0."""
        assert self.compact
        offsets = self._to_sums(self.references).mean(axis=1, keepdims=True)
        return self.compact.sums(self.references).mean(axis=0), offsets

    def _of_parts(self, points: Floats) -> tuple[Floats, Floats]:
        """Share the sums out; then add each covariate's share, and see how the estimate moves."""
        assert self.compact
        start, offsets = self._at_references
        steps, last = self._to_sums(points) - offsets, Coalitions.for_part(points.shape[1], 0)
        sums = start + np.einsum("cj,jis->cis", last.members.astype(float), steps)
        estimates = self.compact.finish(sums.reshape(-1, len(start))).estimate
        worths = estimates.reshape(len(sums), len(points), -1)
        return last.weigh(worths), worths[0, 0]

    def explain(self, points: Floats) -> Floats:
        """(rows, parameters, p + 1). The last is the baseline. A row without an estimate is NaN."""
        method = self._of_parts if self.compact and not self._is_small else self._of_whole
        contributions, baseline = method(points)
        blank = 0 * self.estimate(points)
        return np.concatenate([contributions + blank, [baseline + blank]]).transpose(1, 2, 0)

    def in_tasks(self, points: Floats, context: Context) -> Floats:
        """`explain`, for any number of rows above 0."""
        step = max(1, CELLS_PER_TASK // self._plans[0][1].members.size)
        blocks = [np.ascontiguousarray(points[k : k + step]) for k in range(0, len(points), step)]
        return np.concatenate(list(context.map(_explain, blocks, self, label="Explaining")))


def _explain(points: Floats, explainer: Explainer) -> Floats:
    return explainer.explain(points)
