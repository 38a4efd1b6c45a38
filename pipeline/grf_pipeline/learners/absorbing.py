"""Centre on the covariates and on fixed effects together, by fitting each on the other's residuals.

Taking the levels' means out first would not do. They hold a share of every function of the
covariates, which no fit on a row's own covariates could then remove.
"""

from dataclasses import replace

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.learners.base import Learner, Problem
from grf_pipeline.learners.linear_moment import along, multiplying_role
from grf_pipeline.learners.nuisances import Nuisances, fitted_at, in_place_of_outcome
from grf_pipeline.moments.base import Moment
from grf_pipeline.runtime.backend import Carried
from grf_pipeline.tables.fixed_effects import FixedEffects
from grf_pipeline.tables.partitions import Arrays, Partition
from grf_pipeline.tables.sample import Sample
from grf_pipeline.tables.whole_table import AnyTable

SMALL_LEVELS = 0.2  # levels per row, from which a third round is needed
LARGE_LEVELS = 0.01  # and below which rows hardly lend each other their effects
MOST_LINEAR = 100  # covariates in the first guess
KEPT_EFFECTS = 0.005, 0.5, 0.995  # quantiles of a pilot's estimates: the least, a blank, the most


def _linear_terms(sample: Sample) -> Floats:
    table = sample.confounders
    numeric = np.flatnonzero(~table.is_category)[:MOST_LINEAR]
    columns = np.column_stack([np.zeros(len(sample)), *map(table.column, numeric)])
    return np.nan_to_num(columns, posinf=0, neginf=0)


def _terms(partition: Partition) -> Arrays:
    return {"terms": _linear_terms(partition.sample)}


def _first_guess(partition: Partition, means: Floats, slopes: Floats) -> Arrays:
    return {"fit": np.einsum("ia,ab->ib", _linear_terms(partition.sample) - means, slopes)}


def _less_fit(partition: Partition, role: str) -> Arrays:
    return {"left": partition.sample.roles[role].values - partition.arrays["fit"]}


def _less_levels(partition: Partition) -> Arrays:
    return {"less levels": partition.arrays["fit"] + partition.arrays["left"]}


def _centred_role(partition: Partition, role: str) -> Arrays:
    """The role less its fixed effects; its nuisance; and the role less only that."""
    return {
        role: _less_levels(partition)["less levels"],
        f"{role}_hat": partition.arrays["fit"],
        f"centred {role}": _less_fit(partition, role)["left"],
    }


def _rounds(effects: FixedEffects) -> int:
    return 3 if effects.share > SMALL_LEVELS else 2


def _caused(partition: Partition, pilot: Carried, role: str) -> Arrays:
    """What a pilot fit's effects make of the role: before, and after, its levels are absorbed."""
    fit, columns, (least, usual, most) = pilot.value
    found = fitted_at(partition.sample, fit, partition.context)[:, columns]
    effects = np.where(np.isfinite(found), found, usual).clip(least, most)
    return {
        "caused": along(partition.arrays[f"centred {role}"], effects),
        "own": along(partition.sample.residuals(role), effects),
    }


def _outcome_with_own(partition: Partition) -> Arrays:
    arrays = partition.arrays
    return {"corrected": arrays["outcome"] + arrays["own"] - arrays["caused"]}


def _with_outcome(sample: Sample, values: Floats) -> Sample:
    outcome = replace(sample.roles["outcome"], values=values)
    return replace(sample, roles=sample.roles | {"outcome": outcome})


def _with_own_effects(
    table: AnyTable, effects: FixedEffects, nuisances: Nuisances, moment: Moment, learner: Learner
) -> AnyTable:
    """A level's mean outcome holds its other rows' effects, which would pull each row's to theirs.

    So a pilot fit takes theirs out again.
    """
    core, context, role = table.core, nuisances.context, multiplying_role(table.core)
    width = len(core.names(str(role)))
    for _ in range(_rounds(effects)):
        seen = replace(nuisances.sample, roles=core.roles, nuisances=core.nuisances)
        fit = learner.fit(Problem(nuisances.grower.on(seen), moment, "effect"), context)
        found = fitted_at(seen, fit, context)
        columns = moment.effect_columns(core, found.shape[1])[:, -width:].ravel()  # no intercept
        solved = found[np.isfinite(found).all(axis=1)][:, columns]
        limits = np.quantile(solved if len(solved) else [0 * columns], KEPT_EFFECTS, axis=0)
        caused = table.derive(context, _caused, Carried((fit, columns, limits)), role)
        corrected = effects.within(caused, "caused").derive(context, _outcome_with_own)
        core = _with_outcome(core, *corrected.in_core(context, "corrected"))
    return table.with_layer(corrected.store(context, in_place_of_outcome, "corrected")).recoded(
        core
    )


def absorb_and_centre(
    table: AnyTable, nuisances: Nuisances, moment: Moment, pilot: Learner
) -> AnyTable:
    """Each role less its fixed effects, and with the covariates' part as its nuisance."""
    effects, context = FixedEffects.of(table, nuisances.context), nuisances.context
    table, absorbed, roles, fits = effects.table, effects.absorbed().core, {}, {}
    terms = _linear_terms(table.core)
    (varying,) = effects.within(table.derive(context, _terms), "terms").in_core(context, "terms")
    spreads = np.where(terms.std(axis=0) > 0, terms.std(axis=0), np.inf)
    varying = varying / spreads
    varying *= varying.var(axis=0) > 1e-10  # of a column that is constant within levels
    for role, own in absorbed.roles.items():
        slopes = np.linalg.lstsq(varying, own.values, rcond=1e-8)[0] / spreads[:, None]
        fitted = table.derive(context, _first_guess, terms.mean(axis=0), slopes)
        for remaining in range(_rounds(effects))[::-1]:
            left = effects.within(fitted.derive(context, _less_fit, role), "left")
            target = left.derive(context, _less_levels)
            if nuisances.table and not remaining:  # only the last round needs to see every row
                fitted = nuisances.grow_in(target, "less levels", own, role)[1]
            else:
                columns = replace(own, values=target.in_core(context, "less levels")[0])
                fitted = nuisances.apply(nuisances.fit(columns, role), table)
        left = effects.within(fitted.derive(context, _less_fit, role), "left")
        table = table.with_layer(left.store(context, _centred_role, role))
        values, fits[role] = table.in_core(context, role, f"{role}_hat")
        roles[role] = replace(own, values=values)
    table = table.recoded(replace(absorbed, roles=roles, nuisances=fits))
    if effects.share > LARGE_LEVELS:
        return _with_own_effects(table, effects, nuisances, moment, pilot)
    return table
