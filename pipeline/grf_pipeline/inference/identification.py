"""Which populations the data can speak for, and who is left out of the widest."""

import numpy as np

from grf_kernels.arrays import Flags
from grf_pipeline.errors import InputError
from grf_pipeline.feedback import warn
from grf_pipeline.inference.contrast import Arms, Complied, Contrast
from grf_pipeline.inference.population import Population
from grf_pipeline.solvers.linear import WEAK_FIRST_STAGE

FEWEST_IN_ARM = 10  # for what remains of a population to stand in for it
STRAY_SHARE = 0.02
MANY = 0.4  # of the rows. An overlap with fewer gives way to an arm that lies wholly in it
ARM_OF = {"treated": 1, "control": 0}


def require_arms(contrast: Contrast, what: str) -> Arms:
    if contrast.arms is None:
        raise InputError(
            f"{what} needs a treatment that is 0 or 1, or arms, without an instrument."
        )
    return contrast.arms


def decided(role: str) -> str:
    return (
        f"The covariates decide the {role}: no rows that are alike differ in it, so no effect is "
        "identified. If a covariate was measured after it, leave that one out. If it follows a "
        "cutoff, only the effect at the cutoff can be found, by a regression discontinuity design."
    )


def _role(contrast: Contrast) -> str:
    return "instrument" if isinstance(contrast, Complied) else "treatment"


def require_variation(contrast: Contrast, population: Population) -> None:
    """Refuse rows among which nothing can be compared."""
    rows, remedy = population.rows, "so no effect is identified in them. Choose a larger group."
    if contrast.overlap.decided:
        raise InputError(decided(_role(contrast)))
    if contrast.arms and not contrast.arms.member[:, rows].any(axis=1).all():
        raise InputError(f"These rows lack one of the arms {contrast.arms.names}, {remedy}")
    if not np.ptp(contrast.given[rows]):
        raise InputError(f"The treatment does not vary in these rows, {remedy}")
    if isinstance(contrast, Complied) and not np.ptp(contrast.instrument.given[rows], axis=0).any():
        raise InputError(f"The instrument does not vary in these rows, {remedy}")


def unmatched(contrast: Contrast, target: str) -> Flags:
    """The rows of a target for which the data offer no comparison."""
    if target not in ARM_OF:
        return ~contrast.identified
    lacking = require_arms(contrast, "This target").lacking[1 - ARM_OF[target]]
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
    reason = f"lie where the {_role(contrast)} does not vary"
    if contrast.arms:
        reason = "have no counterpart in one of the arms"
    return (
        f"Poor overlap: {count:,} of {len(population.rows):,} rows {reason}, so the effect of "
        f"{contrast.name} is not identified for them."
    )


def _is_ample(contrast: Contrast, population: Population, kept: Flags) -> bool:
    rows = population.rows[kept[population.rows]]
    sizes = contrast.arms.member[:, rows].sum(axis=1) if contrast.arms else len(rows) / 2
    return bool(np.min(sizes) >= FEWEST_IN_ARM)


def trimmed(contrast: Contrast, population: Population) -> tuple[Population, str]:
    """The rows that have a score; and the ending of a quantity's name, if that is not all."""
    require_variation(contrast, population)
    whole = covers(contrast, population, "all")
    if not whole and not _is_ample(contrast, population, contrast.identified):
        raise InputError(f"{cause(contrast, population)} Too few others remain for an average.")
    return population.tilt(contrast.identified), "_trimmed" * (not whole)


def identified(contrast: Contrast, population: Population) -> tuple[Population, str]:
    """`trimmed`, for results built on scores. It warns if it leaves rows out."""
    inside, ending = trimmed(contrast, population)
    if isinstance(contrast, Complied):
        strength = contrast.instrument.partialled(inside, inside.rows).strength(inside)
        if strength < WEAK_FIRST_STAGE:
            raise InputError(
                f"The instrument is too weak for this result: its F is {strength:.3g}, below 10. "
                "Only average_effect has an interval that allows for that."
            )
    if ending:
        warn(f"{cause(contrast, population)} Results built on its scores describe the other rows.")
    return inside, ending


def _well_matched(arms: Arms, population: Population) -> float:
    """The share of the rows that lie well inside the overlap, not just within its edge."""
    shares = np.array([population.average(member) for member in arms.member])
    inside = ~arms.lacking & (arms.chance >= np.minimum(shares, 0.1)[:, None] / 2)
    return population.average(np.all(inside, axis=0).astype(float))


def widest(contrast: Contrast, population: Population) -> str:
    """The target of the headline: everyone, or else the overlap or a whole arm."""
    require_variation(contrast, population)
    if isinstance(contrast, Complied):
        return "compliers"
    if covers(contrast, population, "all"):
        return "all"
    if contrast.arms and _well_matched(contrast.arms, population) < MANY:
        for target in ARM_OF:
            ample = _is_ample(contrast, population, contrast.identified)
            if ample and covers(contrast, population, target):
                return target
    return "trimmed"


def members_of(contrast: Contrast, target: str) -> Flags:
    """The rows that a target's average describes."""
    if target in ARM_OF:
        return require_arms(contrast, "This target").member[ARM_OF[target]] > 0
    return contrast.identified


def who_is_left_out(contrast: Contrast, population: Population) -> str:
    """A sentence on the rows that the headline does not describe; empty if there are none."""
    target = widest(contrast, population)
    if covers(contrast, population, "all"):
        return ""
    if target not in ARM_OF:
        return f"{cause(contrast, population)} The average leaves them out."
    arms, arm = require_arms(contrast, "This target"), ARM_OF[target]
    count = int(members_of(contrast, target)[population.rows].sum())
    return (
        f"{cause(contrast, population)} The average is for the {count:,} rows with "
        f"{arms.names[arm]}, and leaves out the other {len(population.rows) - count:,}."
    )
