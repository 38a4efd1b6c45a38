"""What is known of an effect before any tree grows, and is applied to every row's estimate.

It is not identified outside the overlap. It is 0 where the outcome never varies. And the effect
of an arm is no larger than the outcome's range.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Counts, Flags
from grf_pipeline.moments.base import Moment
from grf_pipeline.runtime.context import Context
from grf_pipeline.solvers.base import Solution, Status
from grf_pipeline.strategies.design.overlap import Overlap
from grf_pipeline.strategies.design.segments import Region, constant_rows, studied_part
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.growth import Grower


@dataclass(frozen=True)
class Guards:
    """`learnt` is all that fitting found, as plain values and arrays."""

    sample: Sample
    learnt: dict[str, Any]

    @classmethod
    def learn(
        cls, sample: Sample, moment: Moment, overlap: Overlap, seed: int, context: Context
    ) -> "Guards":
        """On a centred sample. Grow the forest on the result's own sample."""
        rows, part = studied_part(sample)
        grower, outside = Grower(part, seed), overlap.outside[rows] & (not overlap.decided)
        outcomes = part.roles["outcome"].values.T
        constant = (constant_rows(grower, outcome, "outcome", context) for outcome in outcomes)
        flat = [Region.learn(grower, marked, "flat", context) for marked in constant]
        learnt = {
            "overlap": overlap.state(),
            "outside": Region.learn(grower, outside, "outside", context),
            "flat": flat,
            "limits": moment.largest_effects(sample) if sample.is_discrete("treatment") else None,
        }
        if any(flat):
            marks = [
                region.training_rows(sample, context) if region else np.zeros(len(sample), bool)
                for region in cls(sample, learnt)._flat
            ]
            sample = replace(sample, flat=np.column_stack(marks))
        return cls(sample, learnt)

    @cached_property
    def overlap(self) -> Overlap:
        return Overlap.restore(self.learnt["overlap"])

    @cached_property
    def _outside(self) -> Region | None:
        return self.learnt["outside"] and Region.restore(self.sample, self.learnt["outside"])

    @cached_property
    def _flat(self) -> list[Region | None]:
        return [state and Region.restore(self.sample, state) for state in self.learnt["flat"]]

    def place(self, queries: Queries, context: Context) -> tuple[Flags, Flags]:
        """Which queries lie outside the overlap; and, by outcome, which where it never varies."""
        flat = np.zeros((len(queries), len(self._flat)), bool)
        if queries.rows is not None:
            if self.sample.flat is not None:
                flat = self.sample.flat[queries.rows]
            return self.overlap.outside[queries.rows], flat
        outside = np.full(len(queries), self.overlap.decided)
        for marks, region in ((outside, self._outside), *zip(flat.T, self._flat, strict=True)):
            if region and len(queries):
                marks[:] = region.holds(queries, context)
        return outside, flat

    def apply(
        self, solution: Solution, queries: Queries, effects: Counts, context: Context
    ) -> None:
        """`effects` (outcomes, k) numbers the parameters that are effects on each outcome."""
        outside, flat = self.place(queries, context)
        solution.widen(added=self.learnt.get("design", {}).get("level_error", 0.0) ** 2)
        for columns, rows in zip(effects, flat.T, strict=True):
            solution.estimate[np.ix_(rows, columns)] *= 0
        if self.learnt["limits"] is not None:
            limits = np.full(solution.estimate.shape[1], np.inf)
            limits[effects] = self.learnt["limits"][:, None]
            solution.estimate = solution.estimate.clip(-limits, limits) + 0.0  # never −0
            solution.clip_interval(-limits, limits)
        solution.status[outside & (solution.status != Status.NO_NEIGHBOURS)] = Status.NO_OVERLAP
        if self.overlap.decided:  # there is not even a neighbour to extrapolate from
            solution.blank(slice(None))
