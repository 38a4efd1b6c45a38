"""A contrast of rows that are alike but for the treatment, and its averages."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grf_kernels.arrays import Flags, Floats
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.design.overlap import Overlap
from grf_pipeline.strategies.scores.contrast import ARM_OF, Arms, Contrast
from grf_pipeline.strategies.scores.intervals import Estimate, SummaryRow
from grf_pipeline.strategies.scores.population import Population

MANY = 0.4  # of the rows. An overlap with fewer gives way to an arm that lies wholly in it


def _on_arm(contrast: Contrast, population: Population, target: int) -> Estimate:
    """The mean τ̂ in the target arm, plus residuals weighted to resemble that arm."""
    arms, rows, omega = contrast.require_arms("This target"), population.rows, population.omega
    member = arms.member.take(rows, axis=1)
    inside, effect = omega * member[target] / (omega @ member[target]), contrast.effect[rows]
    mean = np.sum(inside * effect, where=inside > 0)
    odds, other = member.astype(float), 1 - target
    odds[other] *= arms.odds[rows]
    odds *= np.isfinite(contrast.residual[rows])
    if not odds.any(axis=1).all():
        raise InputError("None of these rows has a counterpart in the other arm.")
    odds /= (odds * omega).sum(axis=1, keepdims=True)
    weight, residual = odds[1] - odds[0], np.nan_to_num(contrast.residual[rows])
    spread = np.sum(population.squares(inside * (effect - mean)), where=inside > 0)
    variance = spread + population.variance(weight * residual)
    return population.estimate(mean + (omega * weight * residual).sum(), variance, weight, residual)


def _overlap(contrast: "Comparison", population: Population) -> Estimate:
    """The effect weighted by how much the treatment varies at x. It divides by no propensity."""
    if not contrast.alone:
        if contrast.arms is None:
            raise InputError("The overlap target needs a single treatment and no regressors.")
        share = contrast.arms.overlap_weights
        return contrast.mean_score(population.reweight(share * contrast.has_score))
    if not contrast.arms:  # where a dose never varies, its centred value is only our own error
        population = population.reweight(~contrast.overlap.outside)
    y = contrast.outcome[population.rows] - population.average(contrast.outcome)
    w = contrast.treatment[population.rows] - population.average(contrast.treatment)
    strength = (population.omega * w * w).sum()
    if strength == 0 or len(y) < 3:
        raise InputError("The treatment does not vary in these rows. Choose a larger group.")
    slope = (population.omega * w * y).sum() / strength
    if population.clustered:
        variance = population.variance(w * (y - slope * w) / strength) * (len(y) - 1) / (len(y) - 2)
    else:
        design = np.column_stack([np.ones(len(contrast.outcome)), contrast.treatment])
        variance = population.regress(design, contrast.outcome)[1][1, 1]
    return population.estimate(slope, variance, w / strength, y - slope * w)


def _well_matched(arms: Arms, population: Population) -> float:
    """The share of the rows that lie well inside the overlap, not just within its edge."""
    shares = np.array([population.average(member) for member in arms.member])
    return population.average(arms.well_inside(shares).astype(float))


@dataclass(frozen=True)
class _PooledArms(Arms):
    """Stand-ins have no propensities, only what follows from them."""

    matched: Any = None

    @classmethod
    def of(cls, names: tuple[str, str], columns: dict[str, Any]) -> "_PooledArms":
        member, off_support = (
            np.array([columns[f"{key} {arm}"] for arm in (0, 1)]) for key in ("member", "lacks")
        )
        level = np.array([columns["level"], columns["level"] + columns["effect"]])
        arms = cls(
            names, member * 1.0, np.zeros((2, 0)), level, off_support, columns.get("matched")
        )
        vars(arms).update(
            inverse_weights=member * [[-1], [1]] * columns["debias"],
            odds=columns["odds"],
            overlap_weights=np.ones(len(level[0])),  # they are applied before the pooling
        )
        return arms

    def well_inside(self, shares: Floats) -> Flags:
        return self.matched


@dataclass(frozen=True)
class Comparison(Contrast):
    role = "treatment"

    alone: bool = True  # whether the local regression has no other treatment or regressor

    def mean_score(self, population: Population) -> Estimate:
        return population.mean(self.scores, self.debias(), self.residual)

    def widest(self, population: Population) -> str:
        """Everyone, or else the overlap or a whole arm."""
        self.require_variation(population)
        if self.identifies(population, "all"):
            return "all"
        if self.arms and _well_matched(self.arms, population) < MANY:
            for target in ARM_OF:
                if self.has_enough_scores(population) and self.identifies(population, target):
                    return target
        return "trimmed"

    def average_within(self, population: Population, quantity: str, term: str) -> SummaryRow:
        self.require_variation(population)
        return self.mean_score(population).row(quantity, term)

    def average(self, population: Population, target: str, term: str) -> SummaryRow:
        if target == "compliers":
            raise InputError('target = "compliers" needs an instrument.')
        if target == "overlap":
            if self.overlap.outside.any():
                self.trim(population)  # refuses an overlap of too few rows
            return _overlap(self, population).row("ato", term)
        if target == "trimmed":
            inside, ending = self.trim(population)
            return self.average_within(inside, f"ate{ending}", term)
        if not self.identifies(population, target):
            raise InputError(
                f"{self.why_unidentified(population, target)} So neither is the average for "
                f'target = "{target}". Leave the target out, for the widest one that is.'
            )
        inside = population.reweight(~self.unmatched(target))
        if target == "all":
            return self.average_within(inside, "ate", term)
        quantity = "att" if target == "treated" else "atc"
        return _on_arm(self, inside, ARM_OF[target]).row(quantity, term)

    def calibration_outcome(self) -> Floats:
        return self.outcome if self.alone else self.residual + self.effect * self.treatment

    def columns(self) -> dict[str, Any]:
        columns = super().columns() | {"scores": self.scores, "debias": self.debias()}
        if arms := self.arms:
            columns |= {f"member {arm}": arms.member[arm] > 0 for arm in (0, 1)}
            columns |= {f"lacks {arm}": arms.off_support[arm] for arm in (0, 1)}
            columns |= {"uncentred": arms.member[1] > 0, "odds": arms.odds, "level": arms.level[0]}
        return columns

    def at(self, columns: dict[str, Any], everyone: Any) -> "Comparison":
        arms = self.arms and _PooledArms.of(self.arms.names, columns)
        debias = functools.partial(np.asarray, columns["debias"])
        fields = self._fields_at(columns) | {"uncentred": columns["uncentred"] * 1.0}
        other = replace(self, **fields, debias=debias, arms=arms)
        vars(other)["scores"] = columns["scores"]
        return other


def arm_contrasts(
    outcome: tuple[Floats, Floats],
    arms: tuple[Floats, Floats],
    overlap: Overlap,
    effects: Floats,
    names: tuple[list[str], list[str]],
) -> list[Comparison]:
    """Each arm against the first. `names` are those of the contrasts, and of the arms.

    `outcome` is (Y, m̂), and `arms` the indicators and centring fits ê, (n, arms). The baseline's
    level is m̂ − Σ êτ̂. With propensities p, γ = 1{arm}/p_arm − 1{baseline}/p_baseline.
    """
    (y, fitted), (member, centring), (terms, labels) = outcome, arms, names
    assert overlap.propensity is not None
    propensity, baseline = overlap.propensity, fitted - (effects * centring[:, 1:]).sum(axis=1)
    residual = y - baseline - (effects * member[:, 1:]).sum(axis=1)
    centred = y - fitted - (np.nan_to_num(effects) * (propensity - centring)[:, 1:]).sum(axis=1)

    def against_first(arm: int) -> Comparison:
        effect, pair = effects[:, arm - 1], [0, arm]
        both = Arms(
            (labels[0], labels[arm]),
            member.T[pair],
            propensity.T[pair],
            np.array([baseline, baseline + effect]),
            overlap.off_support.T[pair],
        )
        return Comparison(
            name=terms[arm - 1],
            effect=effect,
            residual=residual,
            outcome=centred,
            treatment=member[:, arm] - propensity[:, arm],
            debias=lambda: both.inverse_weights[1] - both.inverse_weights[0],
            uncentred=member[:, arm],
            overlap=overlap,
            arms=both,
            alone=len(labels) == 2,
        )

    return [against_first(arm) for arm in range(1, len(labels))]
