"""One effect's fitted values and its doubly robust scores, over all the training rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from grf_kernels.arrays import Flags, Floats

ROUNDING = 1e-14  # what a forest makes of a chance of 0


@dataclass(frozen=True)
class Arms:
    """The two arms that a contrast compares. Each array is (2, n): the baseline, then the other."""

    names: tuple[str, str]
    member: Floats
    chance: Floats
    level: Floats  # the fitted outcome under each arm

    @cached_property
    def inverse_weights(self) -> Floats:
        """1{in the arm}/chance. Never clipped: NaN where the chance is not positive."""
        return self.member / np.where(self.chance > ROUNDING, self.chance, np.nan)


@dataclass(frozen=True)
class Contrast:
    name: str
    effect: Floats  # τ̂, from trees that did not see the row
    residual: Floats  # ε = Ỹ − τ̂′W̃
    outcome: Floats  # Ỹ
    treatment: Floats  # W̃
    debias: Callable[[], Floats]  # γ, which may take a forest to find
    arms: Arms | None = None
    instrument: Floats | None = None  # Z̃, or its first stage if there are several
    alone: bool = True  # whether the local regression has no other treatment or regressor

    @cached_property
    def scores(self) -> Floats:
        """Γ = τ̂ + γε. NaN marks a row at which the data cannot identify the effect."""
        return self.effect + self.debias() * self.residual

    @property
    def identified(self) -> Flags:
        return np.isfinite(self.scores)


def arm_contrasts(
    outcome: tuple[Floats, Floats],
    arms: tuple[Floats, Floats],
    effects: Floats,
    names: list[str],
    labels: list[str],
) -> list[Contrast]:
    """Each arm against the first. `outcome` is (Y, m̂); `arms` is indicators and chances, (n, arms).

    γ = 1{arm}/ê_arm − 1{baseline}/ê_baseline, and the baseline's level is m̂ − Σ êτ̂.
    """
    (y, fitted), (member, chance) = outcome, arms
    centred = (member - chance)[:, 1:]
    residual = y - fitted - (effects * centred).sum(axis=1)
    baseline = fitted - (effects * chance[:, 1:]).sum(axis=1)

    def against_first(arm: int) -> Contrast:
        effect, pair = effects[:, arm - 1], [0, arm]
        levels = np.array([baseline, baseline + effect])
        both = Arms((labels[0], labels[arm]), member.T[pair], chance.T[pair], levels)
        return Contrast(
            names[arm - 1],
            effect,
            residual,
            y - fitted,
            centred[:, arm - 1],
            lambda: both.inverse_weights[1] - both.inverse_weights[0],
            both,
            alone=len(labels) == 2,
        )

    return [against_first(arm) for arm in range(1, len(labels))]
