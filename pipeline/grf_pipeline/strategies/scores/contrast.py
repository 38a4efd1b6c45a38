"""One effect's fitted values and its doubly robust scores, over all the training rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from grf_kernels.arrays import Flags, Floats
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.design.checks import why_decided
from grf_pipeline.strategies.design.overlap import ROUNDING, Overlap
from grf_pipeline.strategies.scores.intervals import Row
from grf_pipeline.strategies.scores.population import Population

NO_VARIATION = "so no effect is identified in them. Choose a larger group."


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
class Contrast(ABC):
    """Each strategy has its own kind, which says what the scores average to."""

    role: ClassVar[str]  # that is as good as random

    name: str
    effect: Floats  # τ̂, from trees that did not see the row
    residual: Floats  # ε = Ỹ − τ̂′W̃
    outcome: Floats  # Ỹ
    treatment: Floats  # W̃
    debias: Callable[[], Floats]  # γ, which may take a forest to find
    given: Floats  # W before centring
    overlap: Overlap
    arms: Arms | None = None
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

    def require_arms(self, what: str) -> Arms:
        if self.arms is None:
            raise InputError(
                f"{what} needs a treatment that is 0 or 1, or arms, without an instrument."
            )
        return self.arms

    def require_variation(self, population: Population) -> None:
        """Refuse rows among which nothing can be compared."""
        if self.overlap.decided:
            raise InputError(why_decided(self.role))
        if self.arms and not self.arms.member[:, population.rows].any(axis=1).all():
            raise InputError(f"These rows lack one of the arms {self.arms.names}, {NO_VARIATION}")
        if not np.ptp(self.given[population.rows]):
            raise InputError(f"The treatment does not vary in these rows, {NO_VARIATION}")

    def require_strength(self, population: Population) -> None:  # noqa: B027
        """Refuse rows whose scores are too noisy for the usual intervals."""

    @abstractmethod
    def widest(self, population: Population) -> str:
        """The target of the headline: the widest population that the data identify."""

    @abstractmethod
    def average(self, population: Population, target: str, term: str) -> Row:
        """The average for a target. One that is not identified raises `InputError`."""

    @abstractmethod
    def average_within(self, population: Population, quantity: str, term: str) -> Row:
        """The average over rows that all have a score."""

    @abstractmethod
    def calibration_outcome(self) -> Floats:
        """The centred outcome, less the part that other treatments explain."""

    def project(self, population: Population, design: Floats) -> tuple[Floats, Floats, int]:
        """The effect's regression on `design`, as `Population.regress` gives it."""
        return population.regress(design, self.scores)
