"""Average effects from doubly robust scores."""

import numpy as np

from grf_pipeline.errors import InputError
from grf_pipeline.feedback import warn
from grf_pipeline.inference.contrast import Arms, Contrast
from grf_pipeline.inference.population import Population
from grf_pipeline.inference.results import Row, row

TARGETS = ("all", "treated", "control", "overlap")


def require_arms(contrast: Contrast, what: str) -> Arms:
    if contrast.arms is None:
        raise InputError(
            f"{what} needs a treatment that is 0 or 1, or arms, without an instrument."
        )
    return contrast.arms


def _cause(contrast: Contrast, lacking: int) -> str:
    reason = (
        "no local variation in the treatment" if contrast.instrument is None else "no first stage"
    )
    if contrast.arms:
        reason = "a propensity of 0 or 1, or neighbours from one arm only"
    return (
        f"Poor overlap: {lacking:,} row(s) have {reason}, so the effect of {contrast.name} is not "
        "identified there."
    )


def identified(contrast: Contrast, population: Population) -> Population:
    """Leave out, with a warning, the rows that have no score."""
    if lacking := int((~contrast.identified[population.rows]).sum()):
        if lacking == len(population.rows):
            raise InputError(_cause(contrast, lacking))
        warn(f"{_cause(contrast, lacking)} Results built on its scores describe the other rows.")
        return population.tilt(contrast.identified)
    return population


def _on_arm(contrast: Contrast, population: Population, target: int) -> tuple[float, float, float]:
    """The mean τ̂ in the target arm, plus residuals weighted to resemble that arm."""
    arms, rows, omega = require_arms(contrast, "This target"), population.rows, population.omega
    member, chance = arms.member.take(rows, axis=1), arms.chance.take(rows, axis=1)
    if not member.any(axis=1).all():
        raise InputError(f"These rows lack one of the arms {arms.names}. Choose a larger group.")
    inside, effect = omega * member[target] / (omega @ member[target]), contrast.effect[rows]
    mean = np.sum(inside * effect, where=inside > 0)
    odds = member.astype(float)
    odds[1 - target] = np.where(
        member[1 - target],
        chance[target] / np.where(chance[1 - target] > 0, chance[1 - target], np.nan),
        0,
    )
    if (chance[1 - target][inside > 0] <= 0).any():
        return np.nan, np.nan, np.inf
    odds /= (odds * omega).sum(axis=1, keepdims=True)
    weight = odds[1] - odds[0]
    correction = np.where(weight == 0, 0, weight * contrast.residual[rows])
    variance = np.sum((inside * (effect - mean)) ** 2, where=inside > 0) + population.variance(
        correction
    )
    return mean + (omega * correction).sum(), np.sqrt(variance), population.degrees


def _overlap(contrast: Contrast, population: Population) -> tuple[float, float, float]:
    """The effect weighted by how much the treatment varies at x. It divides by no propensity."""
    if not contrast.alone:
        if contrast.arms is None:
            raise InputError("The overlap target needs a single treatment and no regressors.")
        chance = contrast.arms.chance.clip(0)
        share = np.nan_to_num(chance.prod(axis=0) / (chance.sum(axis=0) + 1e-300))
        return population.tilt(share * contrast.identified).mean(contrast.scores)
    if contrast.instrument is None and not population.clustered:
        design = np.column_stack([np.ones(len(contrast.outcome)), contrast.treatment])
        slopes, covariance, _ = population.regress(design, contrast.outcome)
        return slopes[1], np.sqrt(covariance[1, 1]), np.inf
    lever = contrast.treatment if contrast.instrument is None else contrast.instrument
    y, w, z = (
        v[population.rows] - population.average(v)
        for v in (contrast.outcome, contrast.treatment, lever)
    )
    strength = (population.omega * z * w).sum()
    if strength == 0 or len(y) < 3:
        raise InputError("The treatment does not vary in these rows. Choose a larger group.")
    slope = (population.omega * z * y).sum() / strength
    variance = population.variance(z * (y - slope * w) / strength) * (len(y) - 1) / (len(y) - 2)
    return slope, np.sqrt(variance), population.degrees


def average(contrast: Contrast, population: Population, target: str, term: str) -> Row:
    """Where poor overlap rules the target out, this is the overlap effect, labelled as such."""
    if target == "all":
        quantity = "ate" if contrast.instrument is None else "late"
        found = population.mean(contrast.scores)
        if contrast.arms and not contrast.arms.member[:, population.rows].any(axis=1).all():
            raise InputError(
                f"These rows lack one of the arms {contrast.arms.names}. Choose a larger group."
            )
    elif target != "overlap":
        quantity = "att" if target == "treated" else "atc"
        found = _on_arm(contrast, population, int(target == "treated"))
    if target != "overlap":
        if np.isfinite(found[:2]).all():
            return row(quantity, term, *found)
        lacking = int((~contrast.identified[population.rows]).sum())
        if not contrast.alone and not contrast.arms:
            return row(
                f"{quantity}_trimmed", term, *identified(contrast, population).mean(contrast.scores)
            )
        warn(
            f"{_cause(contrast, lacking)} The overlap-weighted effect (ato) stands in "
            "for averages that need them."
        )
    return row("ato", term, *_overlap(contrast, population))


def levels(contrast: Contrast, population: Population) -> list[Row]:
    """E[Y] under each arm, and the relative lift, whose error is by the delta method."""
    arms = require_arms(contrast, "Outcome levels")
    population = identified(contrast, population)
    scores = arms.level + arms.inverse_weights * contrast.residual
    base, other = (population.average(line) for line in scores)
    rows = [
        row("level", name, *population.mean(line))
        for name, line in zip(arms.names, scores, strict=True)
    ]
    if rows[0][4] > 0 or rows[0][5] < 0:  # a ratio to a level that may be 0 means nothing
        _, error, degrees = population.mean((scores[1] - other / base * scores[0]) / base)
        rows.append(row("relative_lift", contrast.name, other / base - 1, error, degrees))
    return rows
