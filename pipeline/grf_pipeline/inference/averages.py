"""Average effects and outcome levels, from any strategy's scores."""

import numpy as np

from grf_pipeline.runtime.cautions import Warn
from grf_pipeline.strategies.scores.contrast import Contrast
from grf_pipeline.strategies.scores.intervals import SummaryRow
from grf_pipeline.strategies.scores.population import Population

TARGETS = ("all", "treated", "control", "trimmed", "overlap", "compliers")


def average(
    contrast: Contrast, population: Population, target: str | None, term: str
) -> SummaryRow:
    """With no target, the widest that is identified. One that is not raises `InputError`."""
    contrast.require_variation(population)
    summary = contrast.average(population, target or contrast.widest(population), term)
    # An estimate beyond what the outcome allows becomes that bound, if its interval reaches it.
    bound = float(np.clip(summary.estimate, -contrast.largest, contrast.largest))
    reached = summary.ci_low <= bound <= summary.ci_high
    return summary._replace(estimate=bound) if reached else summary


def levels(contrast: Contrast, population: Population, warn: Warn) -> list[SummaryRow]:
    """E[Y] under each arm, and the relative lift, whose error is by the delta method."""
    arms, residual = contrast.require_arms("Outcome levels"), contrast.residual
    population, ending = contrast.scored_part(population, warn)
    weights = arms.inverse_weights
    scores = arms.level + weights * residual
    means = [population.mean(scores[arm], weights[arm], residual) for arm in (0, 1)]
    rows = [mean.row(f"level{ending}", name) for name, mean in zip(arms.names, means, strict=True)]
    if rows[0].ci_low > 0 or rows[0].ci_high < 0:  # a ratio to a level that may be 0 means nothing
        base, other = (mean.value for mean in means)
        terms = (scores[1] - other / base * scores[0]) / abs(base)
        loadings = (weights[1] - other / base * weights[0]) / abs(base)
        lift = population.mean(terms, loadings, residual)._replace(value=(other - base) / abs(base))
        rows.append(lift.row(f"relative_lift{ending}", contrast.name))
    return rows
