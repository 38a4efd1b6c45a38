"""Local polynomials on both sides of a cutoff, with a triangular kernel.

The bandwidths and the correction of bias follow Calonico, Cattaneo and Titiunik (2014) and
Calonico, Cattaneo, Farrell and Titiunik (2019). Every estimate is a weighted sum of the rows.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from grf_kernels.arrays import Counts, Floats, Indices
from grf_pipeline.runtime.errors import InputError

NEIGHBOURS = 3  # whose mean shows a row's noise
FEWEST_IN_WINDOW = 10  # distinct values on each side, where there are as many
PILOT = 2.576  # the triangular kernel's factor in the rule of thumb


class Bandwidths(NamedTuple):
    estimate: float  # of the lines
    bias: float  # of the parabolas that show their bias


def kernel(distances: Floats, bandwidth: float) -> Floats:
    return (1 - abs(distances) / bandwidth).clip(0)


def _neighbour_residuals(distances: Floats, values: Floats) -> Floats:
    """Each value less the mean of its nearest others, which take in whole groups of ties."""
    points, groups, sizes = np.unique(distances, return_inverse=True, return_counts=True)
    counts, sums = (np.append(0, np.cumsum(own)) for own in (sizes, np.bincount(groups, values)))
    low, high = np.arange(len(points)), np.arange(len(points)) + 1
    padded = np.concatenate([[-np.inf], points, [np.inf]])
    for _ in range(NEIGHBOURS):
        left, right = points - padded[low], padded[high + 1] - points
        short = (counts[high] - counts[low] <= NEIGHBOURS) & (np.minimum(left, right) < np.inf)
        low, high = low - (short & (left <= right)), high + (short & (right <= left))
    others = (counts[high] - counts[low] - 1)[groups]
    means = ((sums[high] - sums[low])[groups] - values) / others
    return np.sqrt(others / (others + 1)) * (values - means)


@dataclass(frozen=True)
class Side:
    """The rows on one side, and one column of their `values`."""

    rows: Counts
    distances: Floats
    weights: Floats
    cluster: Indices | None
    values: Floats

    @cached_property
    def reaches(self) -> Floats:
        """The distinct distances from the cutoff, ascending."""
        return np.unique(abs(self.distances))

    def powers(self, bandwidth: float, order: int) -> Floats:
        """(order + 1, rows): the weights that give each coefficient of the local polynomial."""
        if (self.reaches < bandwidth).sum() <= order:
            raise InputError(
                f"Too few distinct values lie within {bandwidth:.4g} of the cutoff on one side. "
                "Choose a wider bandwidth, or a larger group."
            )
        near, powers = np.flatnonzero(abs(self.distances) < bandwidth), np.arange(order + 1)
        unit = min(bandwidth, self.reaches[-1])
        design = np.vander(self.distances[near] / unit, order + 1, increasing=True).T
        weighted = design * self.weights[near] * kernel(self.distances[near], bandwidth)
        out = np.zeros((order + 1, len(self.rows)))
        inverse = np.linalg.inv(np.einsum("ai,bi->ab", weighted, design))
        out[:, near] = np.einsum("ab,bi->ai", inverse / unit ** powers[:, None], weighted)
        return out

    def fitted(self, bandwidth: float, order: int, distances: Floats) -> Floats:
        coefficients = np.einsum("ai,i->a", self.powers(bandwidth, order), self.values)
        return np.polynomial.polynomial.polyval(distances, coefficients)

    @cached_property
    def _own_noise(self) -> Floats:
        return _neighbour_residuals(self.distances, self.values)

    def noise(self, bandwidth: float, order: int) -> Floats:
        """Neighbours may share a cluster's noise, so with clusters it is a fit's residuals."""
        if self.cluster is None:
            return self._own_noise
        return self.values - self.fitted(bandwidth, order, self.distances)

    def coefficient(self, bandwidth: float, order: int, power: int) -> tuple[Floats, float, float]:
        """Its weights, its value and its variance."""
        weights = self.powers(bandwidth, order)[power]
        terms = weights * self.noise(bandwidth, order)
        sums = terms if self.cluster is None else np.bincount(self.cluster, terms)
        return weights, float((weights * self.values).sum()), float((sums**2).sum())

    def intercept(self, bandwidths: Bandwidths) -> Floats:
        """(2, rows): the weights of the line's, as it is and less its bias."""
        plain = self.powers(bandwidths.estimate, 1)[0]
        bias = (plain * self.distances**2).sum() * self.powers(bandwidths.bias, 2)[2]
        return np.array([plain, plain - bias])


@dataclass(frozen=True)
class Sides:
    below: Side
    above: Side
    count: int  # of all the rows

    @classmethod
    def of(
        cls, distances: Floats, weights: Floats, cluster: Indices | None, values: Floats
    ) -> "Sides":
        """Rows without weight, or with a blank value, are on neither."""

        def side(rows: Counts) -> Side:
            own = None if cluster is None else cluster[rows]
            return Side(rows, distances[rows], weights[rows], own, values[rows])

        counted = (weights > 0) & np.isfinite(values)
        below, above = (np.flatnonzero(counted & own) for own in (distances < 0, distances >= 0))
        return cls(side(below), side(above), len(distances))

    @property
    def both(self) -> tuple[Side, Side]:
        return self.below, self.above

    def with_values(self, values: Floats) -> "Sides":
        below, above = (replace(side, values=values[side.rows]) for side in self.both)
        return Sides(below, above, self.count)

    def by_row(self, below: Floats, above: Floats) -> Floats:
        """From the sides' rows, in the last axis, to all the rows."""
        out = np.zeros((*below.shape[:-1], self.count))
        out[..., self.below.rows], out[..., self.above.rows] = below, above
        return out

    def jump(self, bandwidths: Bandwidths) -> Floats:
        """(2, rows): the weights of the jump at the cutoff, as it is and less its bias."""
        return self.by_row(-self.below.intercept(bandwidths), self.above.intercept(bandwidths))

    def noise(self, bandwidths: Bandwidths) -> Floats:
        return self.by_row(*(side.noise(max(bandwidths), 2) for side in self.both))

    def _bounded(self, bandwidth: float) -> float:
        least = max(side.reaches[:FEWEST_IN_WINDOW][-1] for side in self.both) * 1.01
        return float(max(least, min(bandwidth, max(side.reaches[-1] for side in self.both))))

    def _best(self, order: int, power: int, pilot: float, wider: float | None) -> float:
        """The bandwidth that minimises the squared error of the jump in one coefficient.

        The next order's fit, within the `wider` one, shows the bias; its doubt counts as bias too.
        """
        variance = bias = doubt = 0.0
        for sign, side in zip((-1, 1), self.both, strict=True):
            weights, _, noise = side.coefficient(pilot, order, power)
            factor = pilot**power * (weights * (side.distances / pilot) ** (order + 1)).sum()
            reach = wider or side.reaches[-1] * (1 + 1e-8)
            _, curve, curve_noise = side.coefficient(reach, order + 1, order + 1)
            variance += (2 * power + 1) * pilot ** (2 * power + 1) * noise
            bias += sign * factor * curve
            doubt += 3 * factor**2 * curve_noise * bool(wider)
        squared = 2 * (order + 1 - power) * (bias**2 + doubt)
        return self._bounded((variance / squared) ** (1 / (2 * order + 3)) if squared else np.inf)

    def pilot(self, growth: float = 1.0) -> float:
        """The rule of thumb, for a table with `growth` times these rows."""
        distances = np.concatenate([side.distances for side in self.both])
        quartiles = np.quantile(distances, [0.25, 0.75], method="averaged_inverted_cdf")
        spread = min(distances.std(ddof=1), np.ptp(quartiles) / 1.349 or np.inf)
        distinct = sum(len(side.reaches) for side in self.both)
        if 2 * distinct > len(distances):  # so that more rows would bring more values
            return PILOT * spread * (growth * distinct) ** -0.2
        return PILOT * spread * distinct**-0.2

    def choose_bandwidths(self, pilot: float) -> Bandwidths:
        pilot = self._bounded(pilot)
        for_bias = self._best(2, 2, pilot, self._best(3, 3, pilot, None))
        return Bandwidths(self._best(1, 0, pilot, for_bias), for_bias)
