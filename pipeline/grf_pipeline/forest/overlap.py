"""Where the data can identify an effect: the rows at which the treatment or instrument varies."""

import functools
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from grf_kernels.arrays import Flags, Floats
from grf_pipeline.disk.checkpoints import checkpoints
from grf_pipeline.forest import propensity
from grf_pipeline.forest.growth import Grower
from grf_pipeline.forest.nuisances import NuisanceForests
from grf_pipeline.forest.propensity import Arm
from grf_pipeline.forest.segments import Region, constant_rows, studied_part
from grf_pipeline.forest.strata import Strata
from grf_pipeline.solvers.base import standardise
from grf_pipeline.tables.features import numeric_columns
from grf_pipeline.tables.sample import Sample

ROUNDING = 1e-14  # what arithmetic makes of a chance of 0
UNEXPLAINED = 0.01  # of a dose's variance; less is only the error of our own fit
UNEXPLAINED_IF_EXACT = 1e-6  # where the centring is known, or by fixed effects
FORMULA_ROWS, MOST_FORMULA_COLUMNS, MOST_TIERS = 2000, 10, 6


def assigned_role(sample: Sample) -> str:
    """The role that is as good as random, given the covariates."""
    return "instrument" if "instrument" in sample.roles else "treatment"


def is_discrete(sample: Sample, role: str) -> bool:
    """Whether the role is arms, or one column of 0 and 1."""
    own = sample.roles[role]
    return bool(own.labels or (len(own.names) == 1 and np.isin(own.values, (0, 1)).all()))


def by_arm(values: Floats) -> Floats:
    """A column for each arm. A single column is that of the second of two."""
    return np.hstack([1 - values, values]) if values.shape[1] == 1 else values


@dataclass(frozen=True)
class Overlap:
    """Of the assigned role. Arrays have a column for each arm, or for each dose."""

    lacking: Flags  # no row of that arm resembles this one; or that dose does not vary here
    chance: Floats | None = None  # of each arm, as the averages use it
    known: bool = False  # whether the user gave the chances
    decided: bool = False  # whether the covariates decide the role, so that nothing is identified
    inflation: float = 1.0  # of clustered variances, for the levels that were absorbed

    @cached_property
    def outside(self) -> Flags:
        return np.any(self.lacking, axis=1)


def _look_at(arm: Arm, forests: NuisanceForests) -> tuple[Floats, Flags, Flags]:
    """The arm's chances, the rows that lack its members, and those that have only its members."""
    nobody = np.zeros(len(arm.member), bool)
    if not arm.predictable:
        return arm.shrunken(), nobody, nobody
    if arm.found_throughout and arm.rest.found_throughout:  # so a closer look would be wasted
        return propensity.calibrate(arm, arm.fitted, ~nobody), nobody, nobody
    score = propensity.rank_rows(arm, forests, "overlap")
    none, only = propensity.lacking(arm, score), propensity.lacking(arm.rest, -score)
    return propensity.calibrate(arm, score, ~none & ~only), none, only


def _of_arms(forests: NuisanceForests, role: str, fitted: Floats, strata: Strata) -> Overlap:
    members = forests.sample.roles[role].values
    chances, lacks, decided = np.empty(members.shape), [], []
    for column in range(members.shape[1]):
        arm = Arm(members[:, column], fitted[:, column], forests.sample)
        chance, none, only = _look_at(arm, forests)
        chances[:, [column]] = strata.absorb_chances(arm.member[:, None], chance[:, None])
        levels = (strata.constant_rows(arm.member) & (arm.member == value) for value in (0, 1))
        without, within = (own & (own.sum() > 1.5 * np.sqrt(len(own))) for own in levels)
        none, only = none | without, only | within
        lacks += [only, none] if members.shape[1] == 1 else [none]
        decided.append(propensity.is_decided(arm, chances[:, column], ~none & ~only))
    found = np.column_stack(lacks)
    if len(decided) > 1:  # one arm may follow a rule while the others are drawn by lot
        found[:, decided] = True
    return Overlap(found, by_arm(chances), decided=all(decided))


def _follows_tiers(dose: Floats, fitted: Floats, forests: NuisanceForests) -> bool:
    """Whether a dose has few values, and the covariates decide every step between them."""

    def is_decided(low: float, high: float) -> bool:
        above = (dose > low).astype(float)
        arm = Arm(above, ((fitted - low) / (high - low)).clip(0, 1), forests.sample)
        chance, none, only = _look_at(arm, forests)
        return propensity.is_decided(arm, chance, ~none & ~only)

    tiers = np.unique(dose)
    return len(tiers) <= MOST_TIERS and all(map(is_decided, tiers[:-1], tiers[1:]))


def _unexplained(dose: Floats, fitted: Floats, sample: Sample) -> float:
    """The share of its variance that the centring fit and a quadratic in the covariates leave."""
    rows = sample.spaced_rows(FORMULA_ROWS)
    columns = np.column_stack([own for _, own in numeric_columns(sample.covariates, rows)])
    columns, dose = standardise(np.nan_to_num(columns, posinf=0, neginf=0))[0], dose[rows]
    if not np.ptp(dose):
        return 1.0
    centred = dose - dose.mean()
    links = abs(centred @ columns) / dose.std() + abs(centred**2 @ (columns**2 - 1)) / dose.var()
    most = min(MOST_FORMULA_COLUMNS, int(np.sqrt(len(rows) / 2)))
    chosen = np.column_stack([np.ones(len(rows)), columns[:, np.argsort(-links)[:most]]])
    first, second = np.triu_indices(chosen.shape[1])
    design = np.column_stack([chosen[:, first] * chosen[:, second], fitted[rows] / dose.std()])
    residual = centred - design @ np.linalg.lstsq(design, centred)[0]
    return float(residual @ residual / dose.var() / max(len(rows) - design.shape[1], 1))


def _of_doses(
    forests: NuisanceForests, role: str, fitted: Floats, strata: Strata, known: bool
) -> Overlap:
    least = UNEXPLAINED_IF_EXACT if known or strata.levels else UNEXPLAINED
    sample, backend = forests.sample, forests.backend
    doses, (rows, part) = sample.roles[role].values, studied_part(sample)
    grower, found = Grower(part, forests.seed, backend), np.zeros(doses.shape, bool)
    fitted, decided = strata.absorb(doses, fitted), []
    for column, (dose, fit) in enumerate(zip(doses.T, fitted.T, strict=True)):
        found[:, column] = strata.constant_rows(dose)
        if region := Region.learn(grower, constant_rows(grower, dose[rows], role), role):
            found[:, column] |= Region.restore(sample, region).training_rows(sample, backend)
        formula = _unexplained(dose, fit, sample) < least
        decided.append(formula or _follows_tiers(dose, fit, forests))
    if role == "instrument":  # any one that varies will do
        return Overlap(np.all(found, axis=1)[:, None], decided=all(decided))
    return Overlap(found, decided=any(decided))


def _find(forests: NuisanceForests, sample: Sample, known: bool, strata: Strata) -> Overlap:
    role = assigned_role(sample)
    fitted = sample.nuisances[role]
    if known and is_discrete(sample, role):
        # A constant 0 only switches the centring off. Averages refuse it.
        lacking = (by_arm(fitted) <= ROUNDING) & np.ptp(by_arm(fitted), axis=0).astype(bool)
        sharp = bool((by_arm(fitted).max(axis=1) >= 1 - ROUNDING).all() and lacking.any())
        return Overlap(lacking, by_arm(fitted), known=True, decided=sharp)
    find = _of_arms if is_discrete(sample, role) else functools.partial(_of_doses, known=known)
    key = forests.key("overlap", sample.roles[role].values, fitted, strata.levels, known)
    found = checkpoints().remember(key, lambda: vars(find(forests, role, fitted, strata)))
    return Overlap(**found)


def find_strata(sample: Sample, estimated: set[str]) -> Strata:
    """`estimated` names the roles whose nuisances we fit. Known chances leave nothing to adjust."""
    role = assigned_role(sample)
    return Strata.find(sample, role) if role in estimated else Strata(sample)


def find_overlap(
    forests: NuisanceForests, sample: Sample, estimated: set[str], strata: Strata
) -> tuple[Overlap, Sample]:
    """The overlap of a centred sample; and that sample, with any strata absorbed."""
    role = assigned_role(sample)
    overlap, nuisances = _find(forests, sample, role not in estimated, strata), {}
    for own in estimated if strata.levels else ():
        discrete = own != "outcome" and is_discrete(sample, own)
        absorb = strata.absorb_chances if discrete else strata.absorb
        nuisances[own] = absorb(sample.roles[own].values, sample.nuisances[own])
    sample = replace(sample, nuisances=sample.nuisances | nuisances)
    lacking = overlap.lacking | overlap.decided
    inflation = strata.inflation(sample.residuals(role)[:, -1])
    return replace(overlap, lacking=lacking, inflation=inflation), sample
