"""The mean outcome if everyone had each dose: local polynomials through the pseudo-outcomes."""

from dataclasses import dataclass

import numpy as np

from grf_kernels.arrays import Flags, Floats
from grf_pipeline.inference.dose_scores import PROBED_DOSES, Probes
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.design.cutoff import kernel
from grf_pipeline.strategies.scores.intervals import Estimate
from grf_pipeline.strategies.scores.population import Population
from grf_pipeline.tables.pooling import StandIns

FEWEST_NEAR = 30  # rows
WIDTHS = np.geomspace(0.03, 1.5, 12)  # in spreads of the dose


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


@dataclass(frozen=True)
class DoseResponse:
    dose: Floats
    pseudo: Floats
    spread: Floats  # each row's influence through the covariates
    supported: Flags  # whether most rows might have had a dose like the row's
    in_heap: Flags
    probes: Probes
    width: float
    population: Population  # of all the rows, with equal weights
    weights: Floats

    @classmethod
    def of(cls, scored: StandIns, probes: Probes) -> "DoseResponse":
        columns, weights = scored.columns, scored.weights / scored.weights.mean()
        smooth, width = ~columns["in_heap"] & (weights > 0), 0.0
        if smooth.any():
            width = _choose_width(
                columns["dose"][smooth], columns["pseudo"][smooth], weights[smooth]
            )
        population = Population.of(np.ones(len(weights)), scored.units, sizes=scored.sizes)
        return cls(**columns, probes=probes, width=width, population=population, weights=weights)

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
        doses, _, doubts = self.probes
        shares = np.bincount(doses[:-1].searchsorted(self.dose), loadings, len(doses))
        value, loadings = float(loadings @ self.pseudo), loadings * len(loadings)
        spread = self.weights * self.spread
        variance = self.population.variance(loadings * residuals + spread - spread.mean())
        noise = loadings, residuals * (loadings != 0)
        return self.population.estimate(value, variance + float(shares**2 @ doubts), *noise)
