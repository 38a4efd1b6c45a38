"""Analyses of an unconfounded treatment that fit nuisances of their own."""

from dataclasses import replace
from typing import Any

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.inference.dose_response import DoseResponse
from grf_pipeline.inference.effects import each_of
from grf_pipeline.inference.quantile_effects import check_levels, quantile_effects
from grf_pipeline.inference.results import Curve, Estimates
from grf_pipeline.inference.sensitivity import Shares, check_shares, gain_from, sensitivity
from grf_pipeline.model.effect_answers import EffectAnswers
from grf_pipeline.runtime.cautions import Caution
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.scores.intervals import SummaryRow
from grf_pipeline.strategies.unconfounded import Unconfounded
from grf_pipeline.tables.columns import Columns, column_names
from grf_pipeline.weightings.forest.growth import Grower

USUAL_DOSES, MOST_DOSES = 19, 200


def _require_unconfounded(answers: EffectAnswers, name: str) -> None:
    """An instrument, a panel, a cutoff and a censored time each have other scores."""
    if answers.strategy.name != Unconfounded.name or "regressors" in answers.sample.roles:
        raise InputError(f"{name} needs a causal or multi-arm forest without regressors.")
    answers.require_overlap()


def _in_memory(answers: EffectAnswers, name: str) -> EffectAnswers:
    """With one outcome. A partitioned table is represented by its core."""
    _require_unconfounded(answers, name)
    if len(answers.sample.names("outcome")) > 1 or answers.sample.absorbed:
        raise InputError(f"{name} needs a single outcome, and no fixed effects.")
    answers.warn_if_core(name)
    return answers.core


def _yardsticks(answers: EffectAnswers, names: list[str]) -> dict[str, Shares]:
    if not names:
        return {}
    strategy = answers.core.strategy
    sample, nuisances = strategy.sample, strategy.auxiliary(adaptive=True)
    if len(answers.model.parameters) > 1 or len(sample.names("treatment")) > 1 or sample.absorbed:
        raise InputError("yardsticks need one outcome, one treatment and no fixed effects.")
    columns = list(map(sample.confounders.position, names))

    def residuals_without(left_out: list[int]) -> Floats:
        kept = [k for k in range(len(sample.confounders.names)) if k not in left_out]
        nuisances.grower, residuals = Grower(nuisances.sample, nuisances.seed, kept), []
        for role in ("outcome", "treatment"):
            own = sample.roles[role]
            residuals.append(own.values - (nuisances.regress(own, role) if kept else 0))
        return np.hstack(residuals)

    return dict(zip(names, gain_from(residuals_without, columns, sample.weights), strict=True))


def find_sensitivity(answers: EffectAnswers, shares: Shares, yardsticks: Any) -> Estimates:
    _require_unconfounded(answers, "sensitivity")
    check_shares(outcome_share=shares[0], treatment_share=shares[1])
    names = column_names(yardsticks if isinstance(yardsticks, str | None) else list(yardsticks))
    measured, plain = _yardsticks(answers, names), answers.without_estimates

    def rows_of(number: int) -> list[SummaryRow]:
        contrast, everyone = answers.scored(number)
        return sensitivity(contrast, everyone, shares, measured, plain.prefix(contrast))

    rows = each_of(plain, [contrast.name for contrast in plain.contrasts], rows_of)
    return Estimates.of(rows).against(answers.model.baseline)


def find_quantile_effects(answers: EffectAnswers, quantiles: Any) -> Estimates:
    levels, answers = check_levels(quantiles), _in_memory(answers, "quantile_effects")
    effects, strategy = answers.without_estimates, answers.strategy
    outcome, rows = strategy.sample.roles["outcome"].values[:, 0], list[SummaryRow]()

    def regress(columns: Floats, member: Floats) -> Floats:
        nuisances = strategy.auxiliary()
        sample = replace(nuisances.sample, sample_weight=nuisances.sample.weights * member)
        return replace(nuisances, sample=sample).regress(Columns([], columns), "quantile")

    for contrast in effects.contrasts:
        arms = contrast.require_arms("quantile_effects")
        population, ending = contrast.scored_part(effects.population, effects.warn)
        names = f"quantile_effect{ending}", effects.prefix(contrast)
        rows += quantile_effects(outcome, arms, levels, population, regress, names)
    return Estimates.of(rows).against(answers.model.baseline)


def _check_doses(doses: Any, given: Floats) -> Floats:
    if doses is None:
        return np.unique(np.quantile(given, np.linspace(0.05, 0.95, USUAL_DOSES), method="nearest"))
    values = np.atleast_1d(doses)
    numeric = values.ndim == 1 and values.dtype.kind in "iuf" and 0 < len(values) <= MOST_DOSES
    if not (numeric and np.isfinite(values).all()):
        raise InputError(f"doses must be a list of up to {MOST_DOSES} numbers.")
    return values.astype(float)


def find_dose_response(answers: EffectAnswers, doses: Any) -> Curve:
    answers = _in_memory(answers, "dose_response")
    sample, treatments = answers.strategy.sample, answers.sample.names("treatment")
    if sample.is_discrete("treatment") or len(treatments) > 1:
        raise InputError("dose_response needs a single dose. For arms, use outcome_levels.")
    outcome, dose = (sample.roles[role].values[:, 0] for role in ("outcome", "treatment"))
    wanted, rows, faults = _check_doses(doses, dose[sample.weights > 0]), {}, dict[str, list[str]]()
    response = DoseResponse.fit(outcome, dose, answers.strategy.auxiliary(adaptive=True))
    for value in wanted.tolist():
        try:
            rows[value] = response.at(value).row("level", treatments[0])
        except InputError as error:
            faults.setdefault(str(error), []).append(f"{value:g}")
    reasons = [f"{', '.join(values)}: {reason}" for reason, values in faults.items()]
    if not rows:
        raise InputError(f"The data support none of these doses ({'; '.join(reasons)}).")
    if reasons:
        answers.context.warn(
            Caution("doses_left_out", f"Some doses are left out ({'; '.join(reasons)}).")
        )
    return Curve.of(rows, rows.values(), treatments[0], f"mean {sample.names('outcome')[0]}")
