"""What is known of an effect before any tree grows, and is applied to every row's estimate.

It is not identified outside the overlap. It is 0 where the outcome never varies. And the effect
of an arm is no larger than the outcome's range.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Flags, Floats
from grf_pipeline.backends.base import Backend
from grf_pipeline.errors import fields_of
from grf_pipeline.forest.growth import Grower
from grf_pipeline.forest.overlap import Overlap, is_discrete
from grf_pipeline.forest.segments import Region, constant_rows, studied_part
from grf_pipeline.moments.base import Moment
from grf_pipeline.solvers.base import Z_95, Solution, Status
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries


@dataclass(frozen=True)
class Guards:
    """`learnt` is all that fitting found, as plain values and arrays."""

    sample: Sample
    learnt: dict[str, Any]

    @classmethod
    def learn(cls, grower: Grower, moment: Moment, overlap: Overlap) -> "Guards":
        """On the grower's centred sample. Grow the forest on the result's own sample."""
        sample = grower.sample
        (rows, part), backend = studied_part(sample), grower.backend
        grower, outcomes = Grower(part, grower.seed, backend), sample.roles["outcome"].values
        flat = [
            Region.learn(grower, constant_rows(grower, outcome[rows], "outcome"), "flat")
            for outcome in outcomes.T
        ]
        learnt = {
            "overlap": fields_of(overlap, Overlap),
            "outside": Region.learn(
                grower, overlap.outside[rows] & (not overlap.decided), "outside"
            ),
            "flat": flat,
            "limits": moment.largest_effects(sample) if is_discrete(sample, "treatment") else None,
        }
        if any(flat):
            marks = [
                region.training_rows(sample, backend) if region else np.zeros(len(sample), bool)
                for region in cls(sample, learnt)._flat
            ]
            sample = replace(sample, flat=np.column_stack(marks))
        return cls(sample, learnt)

    @cached_property
    def overlap(self) -> Overlap:
        return Overlap(**self.learnt["overlap"])

    @cached_property
    def _outside(self) -> Region | None:
        return self.learnt["outside"] and Region.restore(self.sample, self.learnt["outside"])

    @cached_property
    def _flat(self) -> list[Region | None]:
        return [own and Region.restore(self.sample, own) for own in self.learnt["flat"]]

    def _place(self, queries: Queries, backend: Backend) -> tuple[Flags, Flags]:
        """Which queries lie outside the overlap; and, by outcome, which where it never varies."""
        flat = np.zeros((len(queries), len(self._flat)), bool)
        if queries.rows is not None:
            own = flat if self.sample.flat is None else self.sample.flat[queries.rows]
            return self.overlap.outside[queries.rows], own
        assert queries.points is not None
        outside = np.full(len(queries), self.overlap.decided)
        for marks, region in ((outside, self._outside), *zip(flat.T, self._flat, strict=True)):
            if region and len(queries):
                marks[:] = region.holds(queries.points, backend)
        return outside, flat

    def apply(self, found: Solution, queries: Queries, effects: Any, backend: Backend) -> Solution:
        """`effects` (outcomes, k) numbers the parameters that are effects on each outcome."""
        outside, flat = self._place(queries, backend)
        for columns, own in zip(effects, flat.T, strict=True):
            found.estimate[np.ix_(own, columns)] *= 0
        if self.learnt["limits"] is not None:
            limits = np.full(found.estimate.shape[1], np.inf)
            limits[effects] = self.learnt["limits"][:, None]
            _confine(found, limits)
        found.status[outside & (found.status != Status.NO_NEIGHBOURS)] = Status.NO_OVERLAP
        if self.overlap.decided:  # there is not even a neighbour to extrapolate from
            for part in (found.estimate, found.std_error, found.interval):
                if part is not None:
                    part[:] = np.nan
        return found


def _confine(found: Solution, limits: Floats) -> None:
    found.estimate = found.estimate.clip(-limits, limits) + 0.0  # never −0
    if found.std_error is not None:
        ends = (found.estimate + sign * Z_95 * found.std_error for sign in (-1, 1))
        found.interval = np.stack([end.clip(-limits, limits) for end in ends], axis=-1)
