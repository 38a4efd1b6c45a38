"""One effect's fitted values and its doubly robust scores, over all the training rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from grf_kernels.arrays import Flags, Floats
from grf_pipeline.forest.overlap import ROUNDING, Overlap
from grf_pipeline.inference.instruments import Instrument
from grf_pipeline.inference.population import Population


@dataclass(frozen=True)
class Arms:
    """The two arms that a contrast compares. Each array is (2, n): the baseline, then the other."""

    names: tuple[str, str]
    member: Floats
    chance: Floats
    level: Floats  # the fitted outcome under each arm
    lacking: Flags  # no member of the arm resembles the row

    @cached_property
    def inverse_weights(self) -> Floats:
        """1{in the arm}/chance. Never clipped, and NaN where the arm is lacking."""
        weights = self.member / np.where(self.chance > ROUNDING, self.chance, np.inf)
        return np.where(self.lacking, np.nan, weights)


@dataclass(frozen=True)
class Contrast:
    name: str
    effect: Floats  # τ̂, from trees that did not see the row
    residual: Floats  # ε = Ỹ − τ̂′W̃
    outcome: Floats  # Ỹ
    treatment: Floats  # W̃
    debias: Callable[[], Floats]  # γ, which may take a forest to find
    given: Floats  # W before centring
    overlap: Overlap
    arms: Arms | None = None
    alone: bool = True  # whether the local regression has no other treatment or regressor
    largest: float = np.inf  # no effect can exceed it

    @cached_property
    def scores(self) -> Floats:
        """Γ = τ̂ + γε. NaN marks a row at which the data cannot identify the effect."""
        scores = self.effect + self.debias() * self.residual
        return scores if self.arms else np.where(self.overlap.outside, np.nan, scores)

    @property
    def identified(self) -> Flags:
        return np.isfinite(self.scores)

    def net(self, cost: Floats) -> Floats:
        """The score of treating, less its cost."""
        return self.scores - cost


@dataclass(frozen=True, kw_only=True)
class Complied(Contrast):
    """An effect that an instrument identifies. Its scores describe compliers.

    Its `debias` leads to the average over everyone instead, and fails if that is not identified.
    """

    instrument: Instrument
    everyone: Population

    @cached_property
    def _terms(self) -> Floats:
        """Each row's reduced form and first stage, both over the mean first stage."""
        inside = self.everyone.tilt(self.identified)
        ratio = self.instrument.ratio(inside, np.arange(len(self.effect)))
        terms = np.array([ratio.numerator, ratio.denominator]) / inside.average(ratio.denominator)
        return np.where(self.identified, terms, np.nan)

    @property
    def exposure(self) -> Floats:
        """Its mean at x is the compliance there, over the mean compliance."""
        return self._terms[1]

    @cached_property
    def scores(self) -> Floats:
        """Their mean is the effect on compliers. They divide by no row's own compliance."""
        late = self.everyone.tilt(self.identified).average(self._terms[0])
        return late + self.net(np.array(late))

    @property
    def identified(self) -> Flags:
        return ~self.overlap.outside

    def net(self, cost: Floats) -> Floats:
        """Only those who comply bear the cost."""
        return self._terms[0] - cost * self._terms[1]


def arm_contrasts(
    outcome: tuple[Floats, Floats],
    arms: tuple[Floats, Floats],
    overlap: Overlap,
    effects: Floats,
    names: tuple[list[str], list[str]],
) -> list[Contrast]:
    """Each arm against the first. `names` are those of the contrasts, and of the arms.

    `outcome` is (Y, m̂), and `arms` the indicators and centring fits ê, (n, arms). The baseline's
    level is m̂ − Σ êτ̂. With the overlap's chances p, γ = 1{arm}/p_arm − 1{baseline}/p_baseline.
    """
    (y, fitted), (member, centring), (terms, labels) = outcome, arms, names
    assert overlap.chance is not None
    chance, baseline = overlap.chance, fitted - (effects * centring[:, 1:]).sum(axis=1)
    residual = y - baseline - (effects * member[:, 1:]).sum(axis=1)
    centred = y - fitted - (np.nan_to_num(effects) * (chance - centring)[:, 1:]).sum(axis=1)

    def against_first(arm: int) -> Contrast:
        effect, pair = effects[:, arm - 1], [0, arm]
        levels = np.array([baseline, baseline + effect])
        both = Arms(
            (labels[0], labels[arm]),
            member.T[pair],
            chance.T[pair],
            levels,
            overlap.lacking.T[pair],
        )
        return Contrast(
            terms[arm - 1],
            effect,
            residual,
            centred,
            member[:, arm] - chance[:, arm],
            lambda: both.inverse_weights[1] - both.inverse_weights[0],
            member[:, arm],
            overlap,
            both,
            alone=len(labels) == 2,
        )

    return [against_first(arm) for arm in range(1, len(labels))]
