"""Which populations the data can speak for, and who is left out of the widest."""

import numpy as np

from grf_kernels.arrays import Flags
from grf_pipeline.runtime.errors import InputError, Warn
from grf_pipeline.strategies.scores.contrast import Contrast
from grf_pipeline.strategies.scores.population import Population

FEWEST_IN_ARM = 10  # for what remains of a population to stand in for it
STRAY_SHARE = 0.02
ARM_OF = {"treated": 1, "control": 0}


def unmatched(contrast: Contrast, target: str) -> Flags:
    """The rows of a target for which the data offer no comparison."""
    if target not in ARM_OF:
        return ~contrast.identified
    lacking = contrast.require_arms("This target").lacking[1 - ARM_OF[target]]
    return members_of(contrast, target) & (lacking | ~np.isfinite(contrast.effect))


def covers(contrast: Contrast, population: Population, target: str) -> bool:
    """Whether a target is identified. An estimated edge of the overlap may stray by a few rows."""
    omega = population.omega
    if target in ARM_OF:
        omega = omega * members_of(contrast, target)[population.rows]
    missing, size = omega[unmatched(contrast, target)[population.rows]], np.count_nonzero(omega)
    few = len(missing) <= np.sqrt(size) / 2 and missing.sum() <= STRAY_SHARE * omega.sum()
    return not len(missing) or (few and not contrast.overlap.known)


def cause(contrast: Contrast, population: Population, target: str = "all") -> str:
    count = int(unmatched(contrast, target)[population.rows].sum())
    reason = f"lie where the {contrast.role} does not vary"
    if contrast.arms:
        reason = "have no counterpart in one of the arms"
    return (
        f"Poor overlap: {count:,} of {len(population.rows):,} rows {reason}, so the effect of "
        f"{contrast.name} is not identified for them."
    )


def is_ample(contrast: Contrast, population: Population, kept: Flags) -> bool:
    rows = population.rows[kept[population.rows]]
    sizes = contrast.arms.member[:, rows].sum(axis=1) if contrast.arms else len(rows) / 2
    return bool(np.min(sizes) >= FEWEST_IN_ARM)


def trimmed(contrast: Contrast, population: Population) -> tuple[Population, str]:
    """The rows that have a score; and the ending of a quantity's name, if that is not all."""
    contrast.require_variation(population)
    whole = covers(contrast, population, "all")
    if not whole and not is_ample(contrast, population, contrast.identified):
        raise InputError(f"{cause(contrast, population)} Too few others remain for an average.")
    return population.tilt(contrast.identified), "_trimmed" * (not whole)


def identified(contrast: Contrast, population: Population, warn: Warn) -> tuple[Population, str]:
    """`trimmed`, for results built on scores. It warns if it leaves rows out."""
    inside, ending = trimmed(contrast, population)
    contrast.require_strength(inside)
    if ending:
        warn(f"{cause(contrast, population)} Results built on its scores describe the other rows.")
    return inside, ending


def members_of(contrast: Contrast, target: str) -> Flags:
    """The rows that a target's average describes."""
    if target in ARM_OF:
        return contrast.require_arms("This target").member[ARM_OF[target]] > 0
    return contrast.identified


def who_is_left_out(contrast: Contrast, population: Population) -> str:
    """A sentence on the rows that the headline does not describe; empty if there are none."""
    target = contrast.widest(population)
    if covers(contrast, population, "all"):
        return ""
    if target not in ARM_OF:
        return f"{cause(contrast, population)} The average leaves them out."
    arms, arm = contrast.require_arms("This target"), ARM_OF[target]
    count = int(members_of(contrast, target)[population.rows].sum())
    return (
        f"{cause(contrast, population)} The average is for the {count:,} rows with "
        f"{arms.names[arm]}, and leaves out the other {len(population.rows) - count:,}."
    )
