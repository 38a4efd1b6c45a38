"""Average effects and outcome levels, from any strategy's scores."""

import numpy as np

from grf_pipeline.runtime.errors import Warn
from grf_pipeline.strategies.scores.contrast import Contrast
from grf_pipeline.strategies.scores.identification import identified
from grf_pipeline.strategies.scores.intervals import Row, row
from grf_pipeline.strategies.scores.population import Population

TARGETS = ("all", "treated", "control", "trimmed", "overlap", "compliers")


def _confined(found: Row, largest: float) -> Row:
    """An estimate beyond what the outcome allows becomes that bound, if its interval reaches it."""
    bound = float(np.clip(found[2], -largest, largest))
    return (*found[:2], bound, *found[3:]) if found[4] <= bound <= found[5] else found


def average(contrast: Contrast, population: Population, target: str | None, term: str) -> Row:
    """With no target, the widest that is identified. One that is not raises `InputError`."""
    contrast.require_variation(population)
    target = target or contrast.widest(population)
    return _confined(contrast.average(population, target, term), contrast.largest)


def levels(contrast: Contrast, population: Population, warn: Warn) -> list[Row]:
    """E[Y] under each arm, and the relative lift, whose error is by the delta method."""
    arms, residual = contrast.require_arms("Outcome levels"), contrast.residual
    population, ending = identified(contrast, population, warn)
    weights = arms.inverse_weights
    scores = arms.level + weights * residual
    base, other = (population.average(line) for line in scores)
    rows = [
        row(f"level{ending}", name, *population.mean(line, own, residual))
        for name, line, own in zip(arms.names, scores, weights, strict=True)
    ]
    if rows[0][4] > 0 or rows[0][5] < 0:  # a ratio to a level that may be 0 means nothing
        terms, loadings = (
            (own[1] - other / base * own[0]) / abs(base) for own in (scores, weights)
        )
        found = population.mean(terms, loadings, residual)
        lift = (other - base) / abs(base)
        rows.append(row(f"relative_lift{ending}", contrast.name, lift, *found[1:]))
    return rows
