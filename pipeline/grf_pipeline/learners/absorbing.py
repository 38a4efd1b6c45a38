"""Centre on the covariates and on fixed effects together, by fitting each on the other's residuals.

Taking the levels' means out first would not do. They hold a share of every function of the
covariates, which no fit on a row's own covariates could then remove.
"""

from dataclasses import replace

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.learners.nuisances import Nuisances
from grf_pipeline.solvers.base import standardise
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.fixed_effects import FixedEffects
from grf_pipeline.tables.sample import Sample

SMALL_LEVELS = 0.2  # levels per row, from which a third round is needed
LARGE_LEVELS = 0.01  # and below which rows hardly lend each other their effects
MOST_LINEAR = 100  # covariates in the first guess


def _linear_terms(sample: Sample) -> Floats:
    table = sample.confounders
    numeric = np.flatnonzero(~table.is_category)[:MOST_LINEAR]
    columns = np.column_stack([np.zeros(len(sample)), *map(table.column, numeric)])
    return standardise(np.nan_to_num(columns, posinf=0, neginf=0))[0]


def _rounds(effects: FixedEffects) -> int:
    return 3 if effects.share > SMALL_LEVELS else 2


def _with_own_effects(
    within: Floats, dose: Floats, effects: FixedEffects, nuisances: Nuisances
) -> Floats:
    """A level's mean outcome holds its other rows' effects, which would pull each row's to theirs.

    `within` is the outcome, centred and absorbed, and `dose` is the treatment, only centred.
    """
    centred, outcome = effects.within(dose), within
    weights = nuisances.sample.weights * centred[:, 0] ** 2
    informative = weights > 1e-3 * weights.mean()
    pilot = replace(
        nuisances, sample=replace(nuisances.sample, sample_weight=weights * informative)
    )
    for _ in range(_rounds(effects)):
        ratios = outcome / np.where(informative[:, None], centred, np.inf)
        effect = pilot.regress(Columns(["effect"], ratios), "effect")
        outcome = within + effect * centred - effects.within(effect * dose)
    return outcome


def absorb_and_centre(sample: Sample, nuisances: Nuisances) -> Sample:
    """Each role less its fixed effects, and with the covariates' part as its nuisance."""
    effects, terms = FixedEffects(sample), _linear_terms(sample)
    absorbed, roles, fits = effects.absorbed(), {}, {}
    varying = effects.within(terms)
    varying *= varying.var(axis=0) > 1e-10  # of a column that is constant within levels
    for role, own in absorbed.roles.items():
        given = sample.roles[role].values
        fitted = terms @ np.linalg.lstsq(varying, own.values, rcond=1e-8)[0]
        for _ in range(_rounds(effects)):
            target = Columns(own.names, fitted + effects.within(given - fitted))
            fitted = nuisances.regress(target, role)
        roles[role], fits[role] = replace(own, values=effects.within(given - fitted)), fitted
    single = roles.keys() == {"outcome", "treatment"} and all(
        len(own.names) == 1 for own in roles.values()
    )
    if single and effects.share > LARGE_LEVELS:
        dose = sample.roles["treatment"].values - fits["treatment"]
        outcome = _with_own_effects(roles["outcome"].values, dose, effects, nuisances)
        roles["outcome"] = replace(roles["outcome"], values=outcome)
    roles = {role: replace(own, values=own.values + fits[role]) for role, own in roles.items()}
    return replace(absorbed, roles=roles, nuisances=fits)
