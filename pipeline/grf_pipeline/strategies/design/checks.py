"""What a check of a fit reports, and the check of overlap that every strategy makes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from grf_kernels.arrays import Flags
from grf_pipeline.runtime.cautions import Caution
from grf_pipeline.strategies.design.overlap import Overlap
from grf_pipeline.tables.features import numeric_columns
from grf_pipeline.tables.sample import Sample

DESCRIBED_ROWS = 20_000


class Check(NamedTuple):
    name: str
    value: float
    concern: Caution | None = None


def most_telling(marked: Flags, sample: Sample) -> str:
    """A sentence on the column in which the marked rows differ most from the others."""
    rows, gaps = sample.spaced_rows(DESCRIBED_ROWS), [(0.0, "")]
    for name, column in numeric_columns(sample.confounders, rows):
        seen = np.isfinite(column)
        among, others = column[seen & marked[rows]], column[seen & ~marked[rows]]
        if len(among) and len(others) and (spread := column[seen].std()):
            sentence = (
                f" They differ most in {name}, whose mean is {among.mean():.4g} among them and "
                f"{others.mean():.4g} among the others."
            )
            gaps.append((abs(among.mean() - others.mean()) / spread, sentence))
    return max(gaps)[1]


def arm_names(overlap: Overlap, names: list[str]) -> list[str]:
    """Of the overlap's arms or doses, given those of the role's columns."""
    binary = overlap.propensity is not None and len(names) == 1
    return [f"{names[0]} = {value}" for value in (0, 1)] if binary else names


def check_overlap(overlap: Overlap, sample: Sample, role: str) -> Iterator[Check]:
    """The rows that lack each arm, or where each dose does not vary."""
    names, counted = arm_names(overlap, sample.names(role)), sample.weights > 0
    if overlap.decided:
        concern = Caution("no_overlap", why_decided(role))
        yield Check("rows outside the overlap", counted.sum(), concern)
        return
    for name, off_support in zip(names, overlap.off_support.T, strict=False):
        if count := int((off_support & counted).sum()):
            reason = f"resemble no row with {name}"
            reason = f"lie where {name} does not vary" if overlap.propensity is None else reason
            concern = Caution(
                "no_overlap",
                f"Poor overlap: {count:,} of {counted.sum():,} rows {reason}, so the data do not "
                f"identify their effect.{most_telling(off_support, sample)}",
            )
            yield Check(f"rows outside the overlap of {name}", count, concern)


def why_decided(role: str) -> str:
    return (
        f"The covariates decide the {role}: no rows that are alike differ in it, so no effect is "
        "identified. If a covariate was measured after it, leave that one out. If it follows a "
        "cutoff, only the effect at the cutoff can be found, by a regression discontinuity design: "
        'use DiscontinuityForest, or moment = "discontinuity".'
    )
