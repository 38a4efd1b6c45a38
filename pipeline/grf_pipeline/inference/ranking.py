"""How well a priority sorts rows by their effect: the TOC curve, AUTOC, Qini and gain by budget.

Standard errors are the spread over half-samples of clusters, with the scores held fixed.
"""

from collections.abc import Callable

import numpy as np

from grf_kernels.arrays import Counts, Flags, Floats
from grf_pipeline.strategies.scores.population import Population

HALF_SAMPLES = 200
SHARES = np.arange(1, 11) / 10


class Ranking:
    """Rows by falling priority. Tied rows share their mean score."""

    def __init__(self, population: Population, scores: Floats, priority: Floats) -> None:
        priority = priority[population.rows]
        self._order = np.argsort(-priority, kind="stable")
        self._omega, self._units = population.omega[self._order], population.units[self._order]
        self._rows = population.rows[self._order]
        self._scores, ordered = scores[self._rows], priority[self._order]
        self._tie = np.append(0, np.cumsum(ordered[1:] != ordered[:-1]))

    def _keep(self, units: Flags | None) -> tuple[Counts, Floats, Floats, Counts]:
        kept = np.arange(len(self._rows)) if units is None else np.flatnonzero(units[self._units])
        omega = self._omega[kept]
        return kept, omega / omega.sum(), self._scores[kept], self._tie[kept]

    def rank_averages(self, units: Flags | None) -> Floats:
        """AUTOC, Qini and then TOC(q) = the mean score of the top share q, less that of all."""
        if not self._tie[-1]:  # a constant priority ranks nobody
            return np.zeros(2 + len(SHARES))
        _, omega, scores, tie = self._keep(units)
        if self._tie[-1] + 1 < len(self._tie):
            scores = np.bincount(tie, omega * scores)[tie] / np.bincount(tie, omega)[tie]
        share, total = np.cumsum(omega), np.cumsum(omega * scores)
        toc = omega * (total / share - total[-1])
        curve = np.interp(SHARES, np.append(0, share), np.append(0, total)) / SHARES - total[-1]
        return np.array([toc.sum(), (toc * share).sum(), *curve[:-1], 0.0])

    def gains(self, cost: Floats, budgets: Floats, units: Flags | None) -> Floats:
        """The mean gain per row from treating down the list until each budget per row is spent."""
        kept, omega, scores, tie = self._keep(units)
        spent, gained = (
            np.append(0, np.cumsum(np.bincount(tie, omega * values)))
            for values in (cost[self._rows[kept]], scores)
        )
        return np.interp(budgets, spent, gained)


def with_errors(
    population: Population, statistic: Callable[[Flags | None], Floats], seed: int
) -> tuple[Floats, Floats]:
    """`statistic` takes a mask of the clusters to keep, or None for all."""
    random, half = np.random.default_rng([seed, HALF_SAMPLES]), population.count // 2
    draws = [statistic(random.permutation(population.count) < half) for _ in range(HALF_SAMPLES)]
    return statistic(None), np.std(draws, axis=0, ddof=1)
