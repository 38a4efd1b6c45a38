"""Average effects from doubly robust scores."""

import numpy as np

from grf_pipeline.errors import InputError
from grf_pipeline.inference import identification
from grf_pipeline.inference.contrast import Complied, Contrast
from grf_pipeline.inference.identification import ARM_OF, require_arms
from grf_pipeline.inference.population import Population
from grf_pipeline.inference.results import Found, Row, row

TARGETS = ("all", "treated", "control", "trimmed", "overlap", "compliers")


def _mean_score(contrast: Contrast, population: Population) -> Found:
    return population.mean(contrast.scores, contrast.debias(), contrast.residual)


def _on_arm(contrast: Contrast, population: Population, target: int) -> Found:
    """The mean τ̂ in the target arm, plus residuals weighted to resemble that arm."""
    arms, rows, omega = require_arms(contrast, "This target"), population.rows, population.omega
    member, chance = arms.member.take(rows, axis=1), arms.chance.take(rows, axis=1)
    inside, effect = omega * member[target] / (omega @ member[target]), contrast.effect[rows]
    mean = np.sum(inside * effect, where=inside > 0)
    odds, other = member.astype(float), 1 - target
    odds[other] *= chance[target] / np.where(chance[other] > 0, chance[other], np.inf)
    odds *= np.isfinite(contrast.residual[rows])
    if not odds.any(axis=1).all():
        raise InputError("None of these rows has a counterpart in the other arm.")
    odds /= (odds * omega).sum(axis=1, keepdims=True)
    weight, residual = odds[1] - odds[0], np.nan_to_num(contrast.residual[rows])
    spread = np.sum((inside * (effect - mean)) ** 2, where=inside > 0)
    variance = spread + population.variance(weight * residual)
    return population.judge(mean + (omega * weight * residual).sum(), variance, weight, residual)


def _overlap(contrast: Contrast, population: Population) -> Found:
    """The effect weighted by how much the treatment varies at x. It divides by no propensity."""
    if not contrast.alone:
        if contrast.arms is None:
            raise InputError("The overlap target needs a single treatment and no regressors.")
        chance = contrast.arms.chance.clip(0)
        share = np.nan_to_num(chance.prod(axis=0) / (chance.sum(axis=0) + 1e-300))
        return _mean_score(contrast, population.tilt(share * contrast.identified))
    if not contrast.arms:  # where a dose never varies, its centred value is only our own error
        population = population.tilt(~contrast.overlap.outside)
    y, w = (
        v[population.rows] - population.average(v) for v in (contrast.outcome, contrast.treatment)
    )
    strength = (population.omega * w * w).sum()
    if strength == 0 or len(y) < 3:
        raise InputError("The treatment does not vary in these rows. Choose a larger group.")
    slope = (population.omega * w * y).sum() / strength
    if population.clustered:
        variance = population.variance(w * (y - slope * w) / strength) * (len(y) - 1) / (len(y) - 2)
    else:
        design = np.column_stack([np.ones(len(contrast.outcome)), contrast.treatment])
        variance = population.regress(design, contrast.outcome)[1][1, 1]
    return population.judge(slope, variance, w / strength, y - slope * w)


def _confined(found: Row, largest: float) -> Row:
    """An estimate beyond what the outcome allows becomes that bound, if its interval reaches it."""
    bound = float(np.clip(found[2], -largest, largest))
    return (*found[:2], bound, *found[3:]) if found[4] <= bound <= found[5] else found


def effect_within(contrast: Contrast, population: Population, quantity: str, term: str) -> Row:
    """The average over rows that all have a score; with an instrument, over their compliers."""
    identification.require_variation(contrast, population)
    if isinstance(contrast, Complied):
        ratio = contrast.instrument.ratio(population, population.rows)
        return ratio.solve(population, quantity, term)
    return row(quantity, term, *_mean_score(contrast, population))


def _instrumented(contrast: Complied, population: Population, target: str, term: str) -> Row:
    if target in ARM_OF:
        require_arms(contrast, "This target")
    inside, ending = identification.trimmed(contrast, population)
    if target == "overlap":
        return contrast.instrument.two_stage(inside, "ato", term)
    if target != "all":
        return effect_within(contrast, inside, f"late{ending}", term)
    if ending:
        raise InputError(f"{identification.cause(contrast, population)} Leave the target out.")
    weights = contrast.debias()
    scores = contrast.effect + weights * contrast.residual
    if not np.isfinite(scores[inside.rows]).all():
        raise InputError("Some rows have no first stage. Leave the target out, for the compliers.")
    return row("average_clate", term, *inside.mean(scores, weights, contrast.residual))


def _unconfounded(contrast: Contrast, population: Population, target: str, term: str) -> Row:
    if target == "compliers":
        raise InputError('target = "compliers" needs an instrument.')
    if target in ("overlap", "trimmed"):
        if target == "overlap" and not contrast.overlap.outside.any():
            return row("ato", term, *_overlap(contrast, population))
        inside, ending = identification.trimmed(contrast, population)
        if target == "overlap":
            return row("ato", term, *_overlap(contrast, population))
        return effect_within(contrast, inside, f"ate{ending}", term)
    if not identification.covers(contrast, population, target):
        raise InputError(
            f"{identification.cause(contrast, population, target)} So neither is the average for "
            f'target = "{target}". Leave the target out, for the widest one that is.'
        )
    inside = population.tilt(~identification.unmatched(contrast, target))
    if target == "all":
        return effect_within(contrast, inside, "ate", term)
    quantity = "att" if target == "treated" else "atc"
    return row(quantity, term, *_on_arm(contrast, inside, ARM_OF[target]))


def average(contrast: Contrast, population: Population, target: str | None, term: str) -> Row:
    """With no target, the widest that is identified. One that is not raises `InputError`."""
    identification.require_variation(contrast, population)
    target = target or identification.widest(contrast, population)
    if isinstance(contrast, Complied):
        return _confined(_instrumented(contrast, population, target, term), contrast.largest)
    return _confined(_unconfounded(contrast, population, target, term), contrast.largest)


def levels(contrast: Contrast, population: Population) -> list[Row]:
    """E[Y] under each arm, and the relative lift, whose error is by the delta method."""
    arms, residual = require_arms(contrast, "Outcome levels"), contrast.residual
    population, ending = identification.identified(contrast, population)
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
