"""The effect on compliers: a reduced form over a first stage, with Anderson–Rubin intervals."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.optimize
import scipy.special

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.scores.intervals import Estimate, SummaryRow
from grf_pipeline.strategies.scores.population import Population
from grf_pipeline.tables.sample import Sample

# Below this F, the usual interval covers too seldom (Lee, McCrary, Moreira and Porter, 2022).
STRONG = 104.7
STRONG_TOGETHER = 20.0  # for several instruments, where Anderson–Rubin's costs more power
ANGLES = np.linspace(-np.pi / 2, np.pi / 2, 2001)


@dataclass(frozen=True)
class Ratio:
    """The effect β at which `reduced` − β·`first`, both (rows, instruments), has mean 0."""

    reduced: Floats
    first: Floats
    mix: Floats  # the weight of each instrument
    loading: Floats  # (rows): what multiplies the outcome's noise in the mixed moment
    surprise: Floats  # (rows): the mixed first stage, less its own fit
    spare: int = 1  # instruments, less the other treatments that they must also move
    alone: bool = True  # whether there is no other treatment

    @cached_property
    def numerator(self) -> Floats:
        return np.einsum("il,l->i", self.reduced, self.mix)

    @cached_property
    def denominator(self) -> Floats:
        return np.einsum("il,l->i", self.first, self.mix)

    def strength(self, population: Population) -> float:
        """The robust first-stage F."""
        mean = float((population.omega * self.denominator).sum())
        variance = population.variance(self.surprise - (population.omega * self.surprise).sum())
        return mean**2 / max(variance * self.spare, 1e-12 * mean**2, 1e-300)

    def _wald(self, population: Population) -> Estimate:
        first_stage = (population.omega * self.denominator).sum()
        if first_stage == 0:
            raise InputError("The instrument does not move the treatment in these rows.")
        estimate = (population.omega * self.numerator).sum() / first_stage
        noise = self.numerator - estimate * self.denominator
        residual = noise / np.where(self.loading == 0, np.inf, self.loading)
        variance = population.variance(noise / first_stage)
        return population.estimate(estimate, variance, self.loading / first_stage, residual)

    def _test(self, population: Population, wald: Estimate) -> Callable[[Floats], Floats]:
        """The p-value of each β = estimate + error × tan(angle). ±π/2 tests the first stage."""
        count = len(self.mix)
        terms = np.hstack([self.reduced - wald.value * self.first, -wald.error * self.first])
        means = np.einsum("i,ik->k", population.omega, terms)
        covariance = population.covariance(terms - means).reshape(2, count, 2, count)
        # Whatever widened the usual interval, such as rare events, widens this one as much.
        plain = self.mix @ covariance[0, :, 0] @ self.mix / (self.mix @ means[count:]) ** 2
        covariance[0, :, 0] /= min(plain, 1.0)

        def p_values(angles: Floats) -> Floats:
            turn = np.stack([np.cos(angles), np.sin(angles)], axis=-1).reshape(-1, 2)
            moments = turn @ means.reshape(2, count)
            inverse = np.linalg.pinv(np.einsum("qa,akbl,qb->qkl", turn, covariance, turn))
            statistic = np.einsum("qk,qkl,ql->q", moments, inverse, moments) / wald.stretch**2
            return scipy.special.fdtrc(count, min(wald.degrees, 1e9), statistic / count)

        return p_values

    def solve(self, population: Population, quantity: str, term: str) -> SummaryRow:
        """With a weak instrument, the interval spans every β that the data do not reject."""
        wald = self._wald(population)
        usual = wald.row(quantity, term)
        strong = STRONG if len(self.mix) == 1 else STRONG_TOGETHER
        if self.strength(population) >= strong or not wald.error > 0:
            return usual
        if not self.alone:  # another treatment's effect could absorb any value of this one
            return usual._replace(ci_low=-np.inf, ci_high=np.inf, p_value=1.0)
        test = self._test(population, wald)
        accepted = np.flatnonzero(test(ANGLES) >= 0.05)
        if not len(accepted):  # the instruments disagree with each other, which Hansen's J reports
            return usual
        ends = np.array([-np.inf, np.inf])
        if accepted[0] > 0:
            for side, last in enumerate((accepted[0], accepted[-1] + 1)):
                bracket = ANGLES[last - 1 : last + 1]
                edge = scipy.optimize.brentq(lambda angle: test(angle)[0] - 0.05, *bracket)
                ends[side] = wald.value + wald.error * np.tan(edge)
        p_value = test(np.arctan(-wald.value / wald.error))[0]
        return usual._replace(ci_low=ends[0], ci_high=ends[1], p_value=p_value)


def _regress(design: Floats, targets: Floats, omega: Floats) -> Floats:
    """Weighted least squares, by sums whose order no thread count changes."""
    scale = np.sqrt(np.einsum("i,ia,ia->a", omega, design, design))
    design = design / (scale := np.where(scale > 0, scale, 1))
    gram = np.einsum("ia,ib->ab", weighted := omega[:, None] * design, design)
    cross = np.einsum("ia,ib->ab", weighted, targets)
    return np.linalg.pinv(gram, 1e-12) @ cross / scale[:, None]


def _times(columns: Floats, coefficients: Floats) -> Floats:
    return np.einsum("ia,a...->i...", columns, coefficients)


@dataclass(frozen=True)
class Instrument:
    """One treatment's centred columns, over all the training rows."""

    outcome: Floats  # (n)
    treatments: Floats  # (n, K): this one first
    instruments: Floats  # (n, L)
    regressors: Floats  # (n, R)
    uncentred: Floats  # (n, L): the instruments before centring
    # If treatment and instrument are 0 or 1: doubly robust scores of the outcome and of the
    # treatment, and their inverse weights, (3, n).
    robust: Callable[[], Floats] | None = None

    @classmethod
    def of(cls, sample: Sample, treatment: int) -> "Instrument":
        """For one of the sample's treatments, centred by whatever nuisances the sample has."""
        return cls(
            sample.residuals("outcome")[:, 0],
            np.roll(sample.residuals("treatment"), -treatment, axis=1),
            sample.residuals("instrument"),
            sample.residuals("regressors"),
            sample.roles["instrument"].values,
        )

    def strength(self, population: Population) -> float:
        """The robust first-stage F within the population."""
        return self.partialled(population, population.rows).strength(population)

    def two_stage(self, population: Population, quantity: str, term: str) -> SummaryRow:
        """The partialled-out effect, with its interval."""
        return self.partialled(population, population.rows).solve(population, quantity, term)

    def partialled(self, population: Population, rows: Counts) -> Ratio:
        """Two-stage least squares within the population, with its terms at `rows`."""
        omega, count = population.omega, self.treatments.shape[1]

        def gather(at: Counts) -> tuple[Floats, Floats]:
            design = np.column_stack([np.ones(len(at)), self.regressors[at]])
            columns = [self.outcome[at], self.treatments[at], self.instruments[at]]
            return design, np.column_stack(columns)

        def split(design: Floats, columns: Floats) -> list[Floats]:
            return np.hsplit(columns - _times(design, exogenous), [1, 1 + count])

        exogenous = _regress(*(inside := gather(population.rows)), omega)
        y, w, z = split(*inside)
        stages = _regress(z, w, omega)
        fitted = _times(z, stages)
        others = _regress(fitted, y, omega)[1:, 0]
        apart = np.append(1, -_regress(fitted[:, 1:], fitted[:, :1], omega))
        y, w, z = (y, w, z) if rows is population.rows else split(*gather(rows))
        loading = _times(z, mix := stages @ apart)
        reduced = z * (y[:, 0] - _times(w[:, 1:], others))[:, None]
        surprise = loading * (_times(w, apart) - loading)
        spare = len(mix) - count + 1
        return Ratio(reduced, z * w[:, :1], mix, loading, surprise, spare, alone=count == 1)

    def ratio(self, population: Population, rows: Counts) -> Ratio:
        """The doubly robust form where there is one, and else the partialled-out form."""
        if self.robust is None:
            return self.partialled(population, rows)
        reduced, first, weights = self.robust()[:, rows]
        return Ratio(reduced[:, None], first[:, None], np.ones(1), weights, first)
