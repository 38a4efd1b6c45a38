"""One effect's fitted values, its doubly robust scores, and the rows for which it is identified."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from grf_kernels.arrays import Flags, Floats
from grf_pipeline.runtime.cautions import Caution, Warn
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.design.checks import why_decided
from grf_pipeline.strategies.design.overlap import ROUNDING, Overlap, overlap_weights
from grf_pipeline.strategies.scores.intervals import SummaryRow
from grf_pipeline.strategies.scores.population import Population

NO_VARIATION = "so no effect is identified in them. Choose a larger group."
FEWEST_IN_ARM = 10
STRAY_SHARE = 0.02
ARM_OF = {"treated": 1, "control": 0}  # the targets that are one arm
_BY_ROW = "effect", "residual", "outcome", "treatment", "uncentred"


@dataclass(frozen=True)
class Arms:
    """The two arms that a contrast compares. Each array is (2, n): the baseline, then the other."""

    names: tuple[str, str]
    member: Floats
    propensity: Floats
    level: Floats  # the fitted outcome under each arm
    off_support: Flags  # no member of the arm resembles the row

    @cached_property
    def inverse_weights(self) -> Floats:
        """1{in the arm}/propensity. Never clipped, and NaN off the arm's support."""
        weights = self.member / np.where(self.propensity > ROUNDING, self.propensity, np.inf)
        return np.where(self.off_support, np.nan, weights)

    @cached_property
    def odds(self) -> Floats:
        """The other arm's propensity over that of the row's own: (n). It is 0 in neither arm."""
        own = np.where(self.propensity > 0, self.propensity, np.inf)
        return (self.member * self.propensity[::-1] / own).sum(axis=0)

    @cached_property
    def overlap_weights(self) -> Floats:
        return np.nan_to_num(overlap_weights(self.propensity.clip(0)))

    def well_inside(self, shares: Floats) -> Flags:
        """The rows that are not just within the overlap's edge, if the arms have these shares."""
        inside = ~self.off_support & (self.propensity >= np.minimum(shares, 0.1)[:, None] / 2)
        return np.all(inside, axis=0)


@dataclass(frozen=True)
class Contrast(ABC):
    """Each strategy has its own kind, which says what the scores average to."""

    role: ClassVar[str]  # that is as good as random
    is_scaled: ClassVar[bool] = False  # whether a row's score depends on sums over all the rows

    name: str
    effect: Floats  # τ̂, from trees that did not see the row
    residual: Floats  # ε = Ỹ − τ̂′W̃
    outcome: Floats  # Ỹ
    treatment: Floats  # W̃
    debias: Callable[[], Floats]  # γ, which may take a forest to find
    uncentred: Floats  # W before centring
    overlap: Overlap
    arms: Arms | None = None
    largest: float = np.inf  # no effect can exceed it

    @cached_property
    def scores(self) -> Floats:
        """Γ = τ̂ + γε. NaN marks a row at which the data cannot identify the effect."""
        scores = self.effect + self.debias() * self.residual
        return scores if self.arms else np.where(self.overlap.outside, np.nan, scores)

    @property
    def has_score(self) -> Flags:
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
        if not np.ptp(self.uncentred[population.rows]):
            raise InputError(f"The treatment does not vary in these rows, {NO_VARIATION}")

    def require_strength(self, population: Population) -> None:  # noqa: B027
        """Refuse rows whose scores are too noisy for the usual intervals."""

    @abstractmethod
    def widest(self, population: Population) -> str:
        """The target of the headline: the widest population that the data identify."""

    @abstractmethod
    def average(self, population: Population, target: str, term: str) -> SummaryRow:
        """The average for a target. One that is not identified raises `InputError`."""

    @abstractmethod
    def average_within(self, population: Population, quantity: str, term: str) -> SummaryRow:
        """The average over rows that all have a score."""

    @abstractmethod
    def calibration_outcome(self) -> Floats:
        """The centred outcome, less the part that other treatments explain."""

    def project(self, population: Population, design: Floats) -> tuple[Floats, Floats, int]:
        """The effect's regression on `design`, as `Population.regress` gives it."""
        return population.regress(design, self.scores)

    # A partitioned table pools these columns, and its summaries run on the stand-ins. So they may
    # only sum a column, or a product of two (see tables/pooling.py).

    def columns(self) -> dict[str, Any]:
        """All that differs from row to row: numbers, and flags."""
        return {key: getattr(self, key) for key in _BY_ROW} | {"outside": self.overlap.outside}

    def scaled_columns(self) -> dict[str, Any]:
        """The further ones of a contrast that `is_scaled`."""
        return {}

    def _fields_at(self, columns: dict[str, Any]) -> dict[str, Any]:
        overlap = replace(self.overlap, off_support=columns["outside"][:, None], propensity=None)
        return {key: columns[key] for key in _BY_ROW} | {"overlap": overlap}

    @abstractmethod
    def at(self, columns: dict[str, Any], everyone: Any) -> "Contrast":
        """The same contrast, for the rows that have these columns and make up `everyone`."""

    # Which populations the data can speak for, and who is left out of the widest.

    def members_of(self, target: str) -> Flags:
        """The rows that a target's average describes."""
        if target in ARM_OF:
            return self.require_arms("This target").member[ARM_OF[target]] > 0
        return self.has_score

    def unmatched(self, target: str) -> Flags:
        """The rows of a target for which the data offer no comparison."""
        if target not in ARM_OF:
            return ~self.has_score
        off_support = self.require_arms("This target").off_support[1 - ARM_OF[target]]
        return self.members_of(target) & (off_support | ~np.isfinite(self.effect))

    def identifies(self, population: Population, target: str) -> bool:
        """An estimated edge of the overlap may stray by a few rows."""
        members = self.members_of(target) if target in ARM_OF else np.ones(len(self.effect), bool)
        unmatched = self.unmatched(target)
        if not (missing := population.tally(unmatched)):
            return True
        stray, whole = (population.average(rows.astype(float)) for rows in (unmatched, members))
        few = missing <= np.sqrt(population.tally(members)) / 2 and stray <= STRAY_SHARE * whole
        return few and not self.overlap.known

    def why_unidentified(self, population: Population, target: str = "all") -> str:
        count = population.tally(self.unmatched(target))
        reason = f"lie where the {self.role} does not vary"
        if self.arms:
            reason = "have no counterpart in one of the arms"
        return (
            f"Poor overlap: {count:,} of {population.tally():,} rows {reason}, so the effect of "
            f"{self.name} is not identified for them."
        )

    def has_enough_scores(self, population: Population) -> bool:
        """Whether the rows that have a score are enough to stand in for the population."""
        if not self.arms:
            return population.tally(self.has_score) >= 2 * FEWEST_IN_ARM
        return min(map(population.tally, self.arms.member * self.has_score)) >= FEWEST_IN_ARM

    def trim(self, population: Population) -> tuple[Population, str]:
        """The rows that have a score; and the ending of a quantity's name, if that is not all."""
        self.require_variation(population)
        whole = self.identifies(population, "all")
        if not whole and not self.has_enough_scores(population):
            cause = self.why_unidentified(population)
            raise InputError(f"{cause} Too few others remain for an average.")
        return population.reweight(self.has_score), "_trimmed" * (not whole)

    def scored_part(self, population: Population, warn: Warn) -> tuple[Population, str]:
        """`trim`, for results built on scores. It warns if it leaves rows out."""
        inside, ending = self.trim(population)
        self.require_strength(inside)
        if ending:
            cause = self.why_unidentified(population)
            warn(
                Caution(
                    "no_overlap", f"{cause} Results built on its scores describe the other rows."
                )
            )
        return inside, ending

    def who_is_left_out(self, population: Population) -> str:
        """A sentence on the rows that the headline does not describe; empty if there are none."""
        target = self.widest(population)
        if self.identifies(population, "all"):
            return ""
        if target not in ARM_OF:
            return f"{self.why_unidentified(population)} The average leaves them out."
        arm = self.require_arms("This target").names[ARM_OF[target]]
        count = population.tally(self.members_of(target))
        return (
            f"{self.why_unidentified(population)} The average is for the {count:,} rows with "
            f"{arm}, and leaves out the other {population.tally() - count:,}."
        )
