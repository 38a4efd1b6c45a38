"""The mean outcome if everyone had each dose, as in Kennedy, Ma, McHugh and Small (2017).

With μ the outcome's mean given the covariates and the dose, and f the dose's distribution, each row
has the pseudo-outcome ξ = (Y − μ(X, W))·f(W)/f(W | X) + E μ(·, W). Its mean given the dose is the
curve if either μ or f is right. Here f is a chance of one of a few bands of doses.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from grf_kernels.arrays import Counts, Flags, Floats
from grf_pipeline.learners.nuisances import Nuisances
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.design.cutoff import kernel
from grf_pipeline.strategies.design.propensity import Arm
from grf_pipeline.strategies.scores.intervals import Estimate
from grf_pipeline.strategies.scores.population import Population
from grf_pipeline.tables.columns import Columns, as_frame
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.weightings.base import Queries

BANDS = 8
PROBED_ROWS, PROBED_DOSES = 1500, 30
HEAP = 0.1  # of the rows: a dose that so many have is estimated by itself
FEWEST_NEAR = 30  # rows
RARE, MOST_UNLIKE = 0.05, 0.3  # of a band's share; and of the rows, that may have a lower chance
WIDTHS = np.geomspace(0.03, 1.5, 12)  # in spreads of the dose


def _bands(dose: Floats) -> Counts:
    """Of about equal size. A heap has one to itself."""
    values, places, counts = np.unique(dose, return_inverse=True, return_counts=True)
    heaps = counts >= HEAP * len(dose)
    shares = (np.cumsum(counts) - counts / 2) / len(dose)
    bands = np.where(heaps, BANDS + np.arange(len(values)), (BANDS * shares).astype(int))
    return np.unique(bands, return_inverse=True)[1][places]


def _local_weights(distances: Floats, weights: Floats, width: float, order: int) -> Floats:
    """Those that give a local polynomial's value at 0."""
    near = np.flatnonzero(weights * (abs(distances) < width))
    design, out = np.vander(distances[near] / width, order + 1, increasing=True).T, 0 * weights
    weighted = design * weights[near] * kernel(distances[near], width)
    out[near] = np.linalg.pinv(weighted @ design.T, 1e-10)[0] @ weighted
    return out


def _choose_width(dose: Floats, pseudo: Floats, weights: Floats) -> float:
    """That of the local lines which best predict each half of the rows from the other."""
    grid = np.unique(np.quantile(dose, np.linspace(0.025, 0.975, PROBED_DOSES)))
    halves, inner = (
        np.random.default_rng(0).integers(0, 2, len(dose)),
        (grid[0] <= dose) & (dose <= grid[-1]),
    )

    def loss(width: float) -> float:
        total = 0.0
        for own in (halves == 0, halves == 1):
            if min(((abs(dose - at) < width) & ~own).sum() for at in grid) < FEWEST_NEAR / 2:
                return np.inf
            curve = [_local_weights(dose - at, weights * ~own, width, 1) @ pseudo for at in grid]
            total += (weights * own * inner) @ (pseudo - np.interp(dose, grid, curve)) ** 2
        return total

    return float(min(WIDTHS[::-1] * (np.ptp(grid) or np.ptp(dose)), key=loss))


def _fit_outcome(outcome: Floats, dose: Floats, nuisances: Nuisances) -> tuple[Floats, Floats]:
    """At each row, μ and its mean over the covariates."""
    sample, context = nuisances.sample, nuisances.context
    known = Covariates.encode(as_frame(pd.DataFrame({"dose": dose}), "x"), context)
    with_dose = replace(nuisances, sample=replace(sample, controls=known))
    fit = with_dose.grow(Columns(["outcome"], outcome[:, None]), "outcome")
    own = fit.predict(Queries.training(with_dose.sample), context).estimate[:, 0]
    rows = sample.spaced_rows(PROBED_ROWS)
    grid = np.unique(np.quantile(dose, np.linspace(0, 1, PROBED_DOSES + 1), method="nearest"))
    points = np.tile(with_dose.sample.covariates.values(rows), (1 + len(grid), 1))
    points[len(rows) :, -1] = grid.repeat(len(rows))
    probed = fit.predict(Queries(points), context).estimate.reshape(1 + len(grid), -1)
    # Most of the probed rows' own luck cancels against their values at their real doses.
    changes = np.average(probed[1:] - probed[0], axis=1, weights=sample.weights[rows])
    return own, np.average(own, weights=sample.weights) + np.interp(dose, grid, changes)


@dataclass(frozen=True)
class DoseResponse:
    dose: Floats
    pseudo: Floats
    spread: Floats  # each row's influence through the covariates
    supported: Flags  # whether most rows might have had a dose like the row's
    in_heap: Flags
    width: float
    population: Population  # of all the rows, with equal weights
    weights: Floats

    @classmethod
    def fit(cls, outcome: Floats, dose: Floats, nuisances: Nuisances) -> "DoseResponse":
        sample, bands = nuisances.sample, _bands(dose)
        weights, labels = sample.weights, list(range(bands.max() + 1))
        members = (bands[:, None] == labels) + 0.0
        fitted = nuisances.regress(Columns(list(map(str, labels)), members, labels), "dose")
        arms = [Arm(*own, sample) for own in zip(members.T, fitted.T, strict=True)]
        ratios = sum(arm.member * arm.share / arm.shrunken() for arm in arms if arm.share)
        unlike = [np.average(arm.fitted < RARE * arm.share, weights=weights) for arm in arms]
        own, averaged = _fit_outcome(outcome, dose, nuisances)
        ratios /= (np.bincount(bands, weights * ratios) / np.bincount(bands, weights).clip(1e-300))[
            bands
        ].clip(1e-300)
        pseudo = (outcome - own) * ratios + averaged
        _, places, counts = np.unique(dose, return_inverse=True, return_counts=True)
        in_heap = (counts >= HEAP * len(dose))[places]
        smooth = ~in_heap & (weights > 0)
        width = (
            _choose_width(dose[smooth], pseudo[smooth], weights[smooth]) if smooth.any() else 0.0
        )
        population = Population.of(np.ones(len(dose)), sample.cluster)
        supported = (np.array(unlike) <= MOST_UNLIKE)[bands]
        return cls(
            dose, pseudo, weights * (own - averaged), supported, in_heap, width, population, weights
        )

    def _loadings(self, at: float) -> tuple[Floats, Floats]:
        """The rows' weights in the estimate, and their residuals."""
        distances, weights = self.dose - at, self.weights * ~self.in_heap
        if (heap := self.weights * (self.in_heap & np.isclose(self.dose, at, 1e-9, 0))).any():
            return heap / heap.sum(), self.pseudo - np.average(self.pseudo, weights=heap)
        near = (weights > 0) & (abs(distances) < self.width)
        if near.sum() < FEWEST_NEAR or not distances[near].min() <= 0 <= distances[near].max():
            raise InputError("too few rows have a dose near it")
        # At the width that suits a line, a parabola's bias is small beside its error.
        order = min(2, len(np.unique(distances[near])) - 1)
        scaled, root = distances / self.width, np.sqrt(weights * kernel(distances, self.width))
        curve = np.polyval(np.polyfit(scaled[near], self.pseudo[near], order, w=root[near]), scaled)
        return _local_weights(distances, weights, self.width, order), self.pseudo - curve

    def at(self, dose: float) -> Estimate:
        """Raises `InputError`, with the reason, if the data do not support this dose."""
        loadings, residuals = self._loadings(dose)
        if not self.supported[np.argmin(np.where(loadings != 0, abs(self.dose - dose), np.inf))]:
            raise InputError("many rows resemble none that had such a dose")
        value, loadings = float(loadings @ self.pseudo), loadings * len(loadings)
        influence = loadings * residuals + self.spread - self.spread.mean()
        return self.population.estimate(
            value, self.population.variance(influence), loadings, residuals * (loadings != 0)
        )
