"""How strong an unseen confounder must be to overturn an average.

This follows Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis (2022). With residuals ε and the
weights γ that debias them, a confounder that explains the share a of ε's variance, and the share b
of the true weights' variance, moves the average by at most √(Eε² · Eγ² · ab/(1 − b)).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import scipy.optimize
from scipy.special import stdtrit

from grf_kernels.arrays import Floats
from grf_pipeline.inference.averages import average
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.scores.contrast import ARM_OF, Contrast
from grf_pipeline.strategies.scores.intervals import Estimate, SummaryRow
from grf_pipeline.strategies.scores.population import Population

Shares = tuple[float, float]  # a and b
USUAL_SHARE, MOST_SHARE = 0.03, 1 - 1e-9


def _weights(contrast: Contrast, population: Population, target: str) -> Floats:
    """γ for the headline's population."""
    if target not in ARM_OF:
        return contrast.debias()
    arms = contrast.require_arms("This target")
    own, other = arms.member[ARM_OF[target]], arms.member[1 - ARM_OF[target]] * arms.odds
    return (2 * ARM_OF[target] - 1) * (
        own / population.average(own) - other / population.average(other)
    )


@dataclass(frozen=True)
class Confounding:
    headline: SummaryRow
    population: Population
    scale: float  # √(Eε² · Eγ²)
    influences: Floats  # (rows, 2): on the headline, and on the scale

    @classmethod
    def of(cls, contrast: Contrast, population: Population) -> "Confounding":
        headline, target = (
            average(contrast, population, None, contrast.name),
            contrast.widest(population),
        )
        population = population.reweight(
            ~contrast.unmatched(target) & np.isfinite(contrast.residual)
        )
        weights, residual = _weights(contrast, population, target), contrast.residual
        squares = np.array([weights**2, residual**2])
        means = np.array(list(map(population.average, squares)))
        scale = float(np.sqrt(means.prod()))
        on_scale = scale * ((squares / means[:, None]).mean(axis=0) - 1)
        # Stand-ins have no fourth moments, but their table is long enough to fix the scale.
        influences = np.column_stack([weights * residual, on_scale * (population.sizes is None)])
        influences = influences[population.rows]
        return cls(headline, population, scale, influences - population.omega @ influences)

    def bound(self, shares: Shares, sign: int) -> Estimate:
        factor = sign * np.sqrt(shares[0] * shares[1] / (1 - shares[1]))
        (_, both), (_, of_scale) = self.population.covariance(self.influences)
        variance = self.headline.std_error**2 + 2 * factor * both + factor**2 * of_scale
        value = self.headline.estimate + factor * self.scale
        return Estimate(value, np.sqrt(max(variance, 0.0)), self.population.degrees)

    def bounds(self, shares: Shares, term: str) -> Iterator[SummaryRow]:
        for quantity, sign in (("lower_bound", -1), ("upper_bound", 1)):
            yield self.bound(shares, sign).row(quantity, term)

    def robustness(self, margin: float) -> float:
        """The equal shares that bring the nearer bound within so many standard errors of 0."""
        sign = -1 if self.headline.estimate > 0 else 1

        def distance(share: float) -> float:
            bound = self.bound((share, share), sign)
            return -sign * bound.value - margin * bound.error

        if distance(0) <= 0 or distance(MOST_SHARE) > 0:
            return float(distance(0) > 0)
        return float(scipy.optimize.brentq(distance, 0, MOST_SHARE))


def _figure(quantity: str, term: str, value: float) -> SummaryRow:
    return SummaryRow(quantity, term, value, np.nan, np.nan, np.nan, np.nan)


def sensitivity(
    contrast: Contrast,
    population: Population,
    shares: Shares,
    yardsticks: dict[str, Shares],
    prefix: str,
) -> list[SummaryRow]:
    found, name = Confounding.of(contrast, population), contrast.name
    margin = stdtrit(found.population.degrees, 0.95)
    rows = [
        _figure("robustness_value", name, found.robustness(0.0)),
        _figure("robustness_value_of_significance", name, found.robustness(margin)),
        *found.bounds(shares, name),
    ]
    for covariate, own in yardsticks.items():
        term = f"{prefix}as strong as {covariate}"
        rows += map(_figure, ("outcome_share", "treatment_share"), [term] * 2, own)
        rows += found.bounds(own, term)
    return rows


def check_shares(**shares: float) -> None:
    for name, share in shares.items():
        if not (isinstance(share, int | float) and 0 <= share < 1):
            raise InputError(f"{name} = {share!r} is not valid: give a share from 0 to below 1.")


def gain_from(
    residuals_without: Callable[[list[int]], Floats], columns: list[int], weights: Floats
) -> list[Shares]:
    """What each column explains, beyond the others, of the outcome and of the treatment.

    `residuals_without` gives those of both, (n, 2), from fits that lack some columns.
    """

    def unexplained(left_out: list[int]) -> Floats:
        covariance = np.cov(residuals_without(left_out).T, aweights=weights)
        return np.array(
            [covariance[0, 0] - covariance[0, 1] ** 2 / covariance[1, 1], covariance[1, 1]]
        )

    whole = unexplained([])
    gains = [(unexplained([column]) / whole - 1).clip(0, 0.99) for column in columns]
    return [(float(outcome), float(treatment)) for outcome, treatment in gains]
