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

OUTSIDE, FLAT = "outside", "flat {}"  # the regions' names; the second takes an outcome's number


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
            regions = (own and Region.restore(sample, own) for own in flat)
            marks = [
                region.training_rows(sample, context) if region else np.zeros(len(sample), bool)
                for region in regions
            ]
            sample = replace(sample, flat=np.column_stack(marks))
        return cls(sample, learnt)

    @classmethod
    def of_design(
        cls, sample: Sample, overlap: Overlap, design: dict[str, Any], level_error: float
    ) -> "Guards":
        """Of a rewritten sample, which has no regions. Every row's error gains `level_error`."""
        learnt = {"overlap": overlap.state(), "outside": None, "flat": [None], "limits": None}
        return cls(sample, learnt | {"design": design, "level_error": level_error})

    @cached_property
    def overlap(self) -> Overlap:
        return Overlap.restore(self.learnt["overlap"])

    @cached_property
    def regions(self) -> dict[str, Region]:
        """Those that exist: OUTSIDE the overlap, and FLAT for each outcome."""
        flat = {FLAT.format(outcome): own for outcome, own in enumerate(self.learnt["flat"])}
        states = {OUTSIDE: self.learnt["outside"]} | flat
        return {name: Region.restore(self.sample, own) for name, own in states.items() if own}

    @property
    def constants(self) -> dict[str, Any]:
        """All that `impose` needs besides the regions."""
        return {"limits": self.learnt["limits"], "decided": bool(self.overlap.decided)}

    def _marks(self, queries: Queries, context: Context) -> dict[str, Flags]:
        """Which queries lie in each region."""
        if queries.rows is None:
            regions = self.regions if len(queries) else {}
            return {name: region.holds(queries, context) for name, region in regions.items()}
        flat = () if self.sample.flat is None else self.sample.flat[queries.rows].T
        marks = {FLAT.format(outcome): own for outcome, own in enumerate(flat)}
        return marks | {OUTSIDE: self.overlap.outside[queries.rows]}

    def place(self, queries: Queries, context: Context) -> tuple[Flags, Flags]:
        """Which queries lie outside the overlap; and, by outcome, which where it never varies."""
        marks, nowhere = self._marks(queries, context), np.zeros(len(queries), bool)
        flat = [marks.get(FLAT.format(k), nowhere) for k in range(len(self.learnt["flat"]))]
        return marks.get(OUTSIDE, nowhere | self.overlap.decided), np.column_stack(flat)

    def apply(
        self, solution: Solution, queries: Queries, effects: Counts, context: Context
    ) -> None:
        solution.widen(added=self.learnt.get("level_error", 0.0) ** 2)
        impose(solution, self._marks(queries, context), effects, self.constants)


def impose(
    solution: Solution, marks: dict[str, Flags], effects: Counts, constants: dict[str, Any]
) -> None:
    """`marks` say which rows lie in each region. `effects` (outcomes, k) numbers the effects."""
    for outcome, columns in enumerate(effects):
        if (flat := FLAT.format(outcome)) in marks:
            solution.estimate[np.ix_(marks[flat], columns)] *= 0
    if constants["limits"] is not None:
        limits = np.full(solution.estimate.shape[1], np.inf)
        limits[effects] = constants["limits"][:, None]
        solution.estimate = solution.estimate.clip(-limits, limits) + 0.0  # never −0
        solution.clip_interval(-limits, limits)
    if (outside := marks.get(OUTSIDE, constants["decided"])) is not False:
        solution.status[outside & (solution.status != Status.NO_NEIGHBOURS)] = Status.NO_OVERLAP
    if constants["decided"]:  # there is not even a neighbour to extrapolate from
        solution.blank(slice(None))
