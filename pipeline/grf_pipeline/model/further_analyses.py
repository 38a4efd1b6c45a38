"""Analyses of an unconfounded treatment that fit nuisances of their own."""

from typing import Any

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.inference.dose_response import DoseResponse
from grf_pipeline.inference.dose_scores import score_doses
from grf_pipeline.inference.effects import each_of
from grf_pipeline.inference.quantile_effects import check_levels, quantile_effects
from grf_pipeline.inference.results import Curve, Estimates
from grf_pipeline.inference.sensitivity import Shares, check_shares, gain_from, sensitivity
from grf_pipeline.model.effect_answers import EffectAnswers
from grf_pipeline.runtime.cautions import Caution
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.scores.intervals import SummaryRow
from grf_pipeline.strategies.unconfounded import Unconfounded
from grf_pipeline.tables.columns import column_names
from grf_pipeline.weightings.forest.growth import Grower

USUAL_DOSES, MOST_DOSES = 19, 200


def _require_unconfounded(answers: EffectAnswers, name: str) -> None:
    """An instrument, a panel, a cutoff and a censored time each have other scores."""
    if answers.strategy.name != Unconfounded.name or "regressors" in answers.sample.roles:
        raise InputError(f"{name} needs a causal or multi-arm forest without regressors.")
    answers.require_overlap()


def _require_own_outcome(answers: EffectAnswers, name: str) -> None:
    _require_unconfounded(answers, name)
    if len(answers.sample.names("outcome")) > 1 or answers.sample.absorbed:
        raise InputError(f"{name} needs a single outcome, and no fixed effects.")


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
    levels, effects, rows = check_levels(quantiles), answers.without_estimates, list[SummaryRow]()
    _require_own_outcome(answers, "quantile_effects")
    nuisances, inflation = answers.strategy.auxiliary(), effects.population.inflation
    for number, contrast in enumerate(effects.contrasts):
        table, ending = answers.weighted_arms(number, "quantile_effects")
        found = zip(levels, quantile_effects(table, levels, nuisances, inflation), strict=True)
        quantity, prefix = f"quantile_effect{ending}", effects.prefix(contrast)
        rows += [estimate.row(quantity, f"{prefix}q{level:g}") for level, estimate in found]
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
    _require_own_outcome(answers, "dose_response")
    sample, treatments = answers.strategy.sample, answers.sample.names("treatment")
    if sample.is_discrete("treatment") or len(treatments) > 1:
        raise InputError("dose_response needs a single dose. For arms, use outcome_levels.")
    dose = sample.roles["treatment"].values[:, 0]
    wanted, rows, faults = _check_doses(doses, dose[sample.weights > 0]), {}, dict[str, list[str]]()
    nuisances = answers.strategy.auxiliary(adaptive=True)
    response = DoseResponse.of(*score_doses(answers.rows_table, dose, nuisances))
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
