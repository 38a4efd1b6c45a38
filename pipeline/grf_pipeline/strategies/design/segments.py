"""Segments of the covariates in which a column never varies, and how new rows are placed there."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grf_kernels.arrays import Counts, Flags, Floats
from grf_pipeline.runtime.context import Context
from grf_pipeline.solvers.mean import MeanEquations
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.growth import Grower
from grf_pipeline.weightings.forest.settings import ForestSettings, resolve
from grf_pipeline.weightings.forest.trees import NO_LEAF, leaf_indices
from grf_pipeline.weightings.forest.weighting import ForestWeighting

MOST_GROWING_ROWS = 10_000
MOST_STUDIED_ROWS = 100_000
MOST_VALUES = 4  # of a column, each of which may be the one value of a segment
FEWEST_EXPECTED = 15  # other values that a leaf's held-out rows would show, were it like the rest
VOTING_TREES, REGION_TREES = 24, 15
CELLS_AT_A_TIME = 10_000_000


def deep_trees(
    grower: Grower, equations: MeanEquations, share: float, count: int, stage: str, context: Context
) -> ForestWeighting:
    """Trees that may cut anywhere, to part an indicator that is 1 in a `share` of the rows."""
    sample = grower.sample
    units, columns = int(sample.units.max()) + 1, len(sample.covariates.names)
    settings = ForestSettings(
        n_estimators=count,
        sample_fraction=max(min(0.5, MOST_GROWING_ROWS / len(sample)), 1 / units),
        mtry=min(columns, 100),
        min_node_size=int(min(5 / max(share, 1e-9), len(sample) / 50)) + 1,
        honesty=False,
        min_child_fraction=0,
        bag_size=1,
    )
    return grower.grow(equations, resolve(settings, sample, False), stage, context)


def studied_part(sample: Sample) -> tuple[Counts, Sample]:
    """The rows from which segments are learnt, and their sample."""
    rows = sample.spaced_rows(MOST_STUDIED_ROWS)
    return rows, sample.take(rows)


def _always(grower: Grower, equal: Flags, stage: str, context: Context) -> Flags:
    """The rows that most trees put in a large leaf whose held-out rows are all `equal`."""
    sample, differs = grower.sample, (~equal).astype(float)
    share, votes = differs.mean(), np.zeros((2, len(sample)))
    expected = share / sample.design_effect(differs - share)

    def is_pure(rows: Any, others: Any) -> Any:  # a cut may slip past a few rows
        return (rows * expected >= FEWEST_EXPECTED) & (others <= 2 + rows * share / 500)

    equations = MeanEquations(differs[:, None], sample.weights)
    trees = deep_trees(grower, equations, share, VOTING_TREES, stage, context)
    for leaves in leaf_indices(trees, Queries.training(sample)).T:
        held_out = np.flatnonzero(leaves != NO_LEAF)
        leaf = leaves[held_out]
        votes[0, held_out] += 1
        votes[1, held_out] += is_pure(np.bincount(leaf), np.bincount(leaf, differs[held_out]))[leaf]
    pure = (votes[1] > votes[0] / 2) & equal
    strays = (votes[1] > 0.75 * votes[0]) & ~equal
    return pure & is_pure(pure.sum(), strays.sum())


def constant_rows(grower: Grower, column: Floats, stage: str, context: Context) -> Flags:
    """The rows of the grower's sample that lie in a segment where `column` has a single value."""
    values, counts = np.unique(column, return_counts=True)
    constant = np.zeros(len(column), bool)
    for index in np.argsort(-counts, kind="stable")[:MOST_VALUES]:
        # Only a common value can fill a segment that is large enough to tell.
        if counts[index] * (1 - counts[index] / len(column)) >= 2 * FEWEST_EXPECTED:
            constant |= _always(grower, column == values[index], f"{stage} segment", context)
    return constant


@dataclass(frozen=True)
class Region:
    """A few deep trees that tell whether a point lies among some marked training rows."""

    forest: ForestWeighting
    marks: MeanEquations

    @classmethod
    def learn(
        cls, grower: Grower, marked: Flags, stage: str, context: Context
    ) -> dict[str, Any] | None:
        """What `restore` takes, for a grower on the `studied_part`; None if no row is marked."""
        if not marked.any():
            return None
        marks = MeanEquations(marked[:, None].astype(float), grower.sample.weights)
        forest = deep_trees(grower, marks, 1, REGION_TREES, stage, context)
        return {"forest": forest.state(), "rows": marked}

    @classmethod
    def restore(cls, sample: Sample, learnt: dict[str, Any]) -> "Region":
        part = studied_part(sample)[1]
        marks = MeanEquations(learnt["rows"][:, None].astype(float), part.weights)
        return cls(ForestWeighting.restore(part, learnt["forest"]), marks)

    def shares(self, queries: Queries, context: Context) -> Floats:
        """Of marked rows among each one's neighbours. No row is left out."""
        return self.forest.solve(self.marks, replace(queries, links=None), context).estimate[:, 0]

    def holds(self, queries: Queries, context: Context) -> Flags:
        return self.shares(queries, context) > 0.5

    def training_rows(self, sample: Sample, context: Context) -> Flags:
        step = max(1, CELLS_AT_A_TIME // len(sample.covariates.names))
        spans = (slice(start, start + step) for start in range(0, len(sample), step))
        blocks = map(sample.covariates.values, spans)
        return np.concatenate([self.holds(Queries(points), context) for points in blocks])
