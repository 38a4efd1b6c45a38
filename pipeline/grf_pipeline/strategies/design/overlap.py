"""Where the data can identify an effect: the rows at which the treatment or instrument varies."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Flags, Floats
from grf_pipeline.learners.nuisances import Nuisances
from grf_pipeline.solvers.base import standardise
from grf_pipeline.strategies.design.propensity import Arm, fit_propensity, is_decided
from grf_pipeline.strategies.design.segments import Region, constant_rows, studied_part
from grf_pipeline.strategies.design.strata import Strata
from grf_pipeline.tables.features import numeric_columns
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.forest.growth import Grower

ROUNDING = 1e-14  # what arithmetic makes of a propensity of 0
UNEXPLAINED = 0.01  # of a dose's variance; less is only the error of our own fit
UNEXPLAINED_IF_EXACT = 1e-6  # where the centring is known, or by fixed effects
FORMULA_ROWS, MOST_FORMULA_COLUMNS, MOST_TIERS = 2000, 10, 6
STORED = ("lacking", "chance", "known", "decided", "inflation")  # in a model's file


def by_arm(values: Any) -> Any:
    """A column for each arm. A single column is that of the second of two."""
    return np.hstack([1 - values, values]) if values.shape[1] == 1 else values


def overlap_weights(propensity: Floats) -> Floats:
    """From two arms' propensities (2, n). If there are no other arms, that is p(1 − p)."""
    return propensity.prod(axis=0) / (propensity.sum(axis=0) + 1e-300)


@dataclass(frozen=True)
class Overlap:
    """Of the assigned role. Arrays have a column for each arm, or for each dose."""

    off_support: Flags  # no row of that arm resembles this one; or that dose does not vary here
    propensity: Floats | None = None  # of each arm, as the averages use it
    known: bool = False  # whether the user gave the propensities
    decided: bool = False  # whether the covariates decide the role, so that nothing is identified
    inflation: float = 1.0  # of clustered variances, for the levels that were absorbed

    def state(self) -> dict[str, Any]:
        fields = self.off_support, self.propensity, self.known, self.decided, self.inflation
        return dict(zip(STORED, fields, strict=True))

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "Overlap":
        return cls(*(state[key] for key in STORED))

    @cached_property
    def outside(self) -> Flags:
        return np.any(self.off_support, axis=1)


def _of_arms(nuisances: Nuisances, role: str, fitted: Floats, strata: Strata) -> Overlap:
    members = nuisances.sample.roles[role].values
    fits, by_column, decided = np.empty(members.shape), [], []
    for column in range(members.shape[1]):
        arm = Arm(members[:, column], fitted[:, column], nuisances.sample)
        propensity, none, only = fit_propensity(arm, nuisances)
        fits[:, [column]] = strata.absorb_propensity(arm.member[:, None], propensity[:, None])
        constant = strata.constant_rows(arm.member)
        levels = (constant & (arm.member == value) for value in (0, 1))
        without, within = (rows & (rows.sum() > 1.5 * np.sqrt(len(rows))) for rows in levels)
        none, only = none | without, only | within
        by_column += [only, none] if members.shape[1] == 1 else [none]
        decided.append(is_decided(arm, fits[:, column], ~none & ~only))
    off_support = np.column_stack(by_column)
    if len(decided) > 1:  # one arm may follow a rule while the others are drawn by lot
        off_support[:, decided] = True
    return Overlap(off_support, by_arm(fits), decided=all(decided))


def _follows_tiers(dose: Floats, fitted: Floats, nuisances: Nuisances) -> bool:
    """Whether a dose has few values, and the covariates decide every step between them."""

    def step_is_decided(low: float, high: float) -> bool:
        above = (dose > low).astype(float)
        arm = Arm(above, ((fitted - low) / (high - low)).clip(0, 1), nuisances.sample)
        propensity, none, only = fit_propensity(arm, nuisances)
        return is_decided(arm, propensity, ~none & ~only)

    tiers = np.unique(dose)
    return len(tiers) <= MOST_TIERS and all(map(step_is_decided, tiers[:-1], tiers[1:]))


def _unexplained(dose: Floats, fitted: Floats, sample: Sample) -> float:
    """The share of its variance that the centring fit and a quadratic in the covariates leave."""
    rows = sample.spaced_rows(FORMULA_ROWS)
    columns = np.column_stack([values for _, values in numeric_columns(sample.covariates, rows)])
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
    nuisances: Nuisances, role: str, fitted: Floats, strata: Strata, known: bool
) -> tuple[Flags, list[bool]]:
    """For each dose: the rows where it does not vary, and whether the covariates decide it."""
    least = UNEXPLAINED_IF_EXACT if known or strata.levels else UNEXPLAINED
    sample, context = nuisances.sample, nuisances.context
    doses, (rows, part) = sample.roles[role].values, studied_part(sample)
    grower, constant = Grower(part, nuisances.seed), np.zeros(doses.shape, bool)
    fitted, decided = strata.absorb(doses, fitted), []
    for column, (dose, fit) in enumerate(zip(doses.T, fitted.T, strict=True)):
        constant[:, column] = strata.constant_rows(dose)
        marked = constant_rows(grower, dose[rows], role, context)
        if region := Region.learn(grower, marked, role, context):
            constant[:, column] |= Region.restore(sample, region).training_rows(sample, context)
        formula = _unexplained(dose, fit, sample) < least
        decided.append(formula or _follows_tiers(dose, fit, nuisances))
    return constant, decided


def find_overlap(
    nuisances: Nuisances, role: str, fitted: Floats, strata: Strata, known: bool, any_dose: bool
) -> Overlap:
    """For a role with this nuisance fit. With `any_dose`, one column that varies is enough."""

    def search() -> Overlap:
        if nuisances.sample.is_discrete(role):
            return _of_arms(nuisances, role, fitted, strata)
        constant, decided = _of_doses(nuisances, role, fitted, strata, known)
        if any_dose:
            return Overlap(np.all(constant, axis=1)[:, None], decided=all(decided))
        return Overlap(constant, decided=any(decided))

    if known and nuisances.sample.is_discrete(role):
        # A constant 0 only switches the centring off. Averages refuse it.
        propensity = by_arm(fitted)
        off_support = (propensity <= ROUNDING) & np.ptp(propensity, axis=0).astype(bool)
        sharp = bool((propensity.max(axis=1) >= 1 - ROUNDING).all() and off_support.any())
        return Overlap(off_support, propensity, known=True, decided=sharp)
    inputs = nuisances.sample.roles[role].values, fitted, strata.levels, known, any_dose
    return Overlap.restore(nuisances.remember(lambda: search().state(), "overlap", *inputs))
