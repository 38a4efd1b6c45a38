"""Each row's pseudo-outcome for a dose, as in Kennedy, Ma, McHugh and Small (2017).

With μ the outcome's mean given the covariates and the dose, and f the dose's distribution, it is
ξ = (Y − μ(X, W))·f(W)/f(W | X) + E μ(·, W). Its mean given the dose is the curve if either μ or f
is right. Here f is a chance of one of a few bands of doses.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from grf_kernels.arrays import Counts, Flags, Floats
from grf_pipeline.learners.nuisances import Nuisances
from grf_pipeline.runtime.backend import Carried
from grf_pipeline.strategies.design.propensity import Arm
from grf_pipeline.tables.columns import Columns, as_frame
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.partitions import Arrays, Partition, add_up
from grf_pipeline.tables.pooling import Rows, StandIns, pool_along
from grf_pipeline.tables.whole_table import AnyTable
from grf_pipeline.weightings.base import Queries

BANDS = 8
HEAP = 0.1  # of the rows: a dose that so many have is estimated by itself
RARE, MOST_UNLIKE = 0.05, 0.3  # of a band's share; and of the rows, that may have a lower chance
PROBED_DOSES, STEPS = 30, 200  # the second for pooling a partitioned table
FEWEST_PROBED, MOST_TURNS = 1500, 8  # rows at each dose; and the sets of rows that take turns


class Probes(NamedTuple):
    """μ's mean over the covariates at some doses; and its variance, as only some rows give it."""

    doses: Floats
    means: Floats
    doubts: Floats


@dataclass(frozen=True)
class _Bands:
    """Of about equal size. A heap has one to itself, after all the others."""

    tops: Floats  # each other band's highest dose
    heaps: Floats

    @classmethod
    def of(cls, dose: Floats) -> "_Bands":
        values, counts = np.unique(dose, return_counts=True)
        heaped = counts >= HEAP * len(dose)
        bands = (BANDS * (np.cumsum(counts) - counts / 2) / len(dose)).astype(int)[~heaped]
        return cls(values[~heaped][np.diff(bands, append=BANDS) > 0], values[heaped])

    def __len__(self) -> int:
        return len(self.tops) + len(self.heaps)

    def of_doses(self, dose: Floats) -> Counts:
        heap = len(self.tops) + self.heaps.searchsorted(dose)
        return np.where(np.isin(dose, self.heaps), heap, self.tops[:-1].searchsorted(dose))


def _observed(partition: Partition, bands: _Bands) -> Arrays:
    roles = partition.sample.as_observed().roles
    band = bands.of_doses(dose := roles["treatment"].values[:, 0])
    members = (band[:, None] == np.arange(len(bands))) + 0.0
    return {"response": roles["outcome"].values, "dose": dose, "band": band, "members": members}


def _ratios(partition: Partition, arms: Carried) -> Arrays:
    by_band = zip(arms.value, partition.arrays["members"].T, partition.arrays["fit"].T, strict=True)
    return {
        "ratio": sum(own * arm.share / arm.shrunken(fit) for arm, own, fit in by_band if arm.share)
    }


def _band_sums(partition: Partition) -> Floats:
    weights, arrays = partition.sample.weights, partition.arrays
    return np.einsum("ki,ib->kb", [weights, weights * arrays["ratio"]], arrays["members"])


def _fit_ratios(
    table: AnyTable, bands: _Bands, nuisances: Nuisances
) -> tuple[AnyTable, Floats, Flags]:
    """The table with f(W)/f(W | X) as "ratio"; each band's mean of it; and which are supported."""
    labels, sample, context = list(range(len(bands))), nuisances.sample, nuisances.context
    like = Columns(list(map(str, labels)), np.empty(0), labels)
    table = nuisances.grow_in(table, "members", like, "dose")[1]
    members, fitted = table.in_core(context, "members", "fit")
    arms = [Arm(*own, sample) for own in zip(members.T, fitted.T, strict=True)]
    unlike = [np.average(arm.fitted < RARE * arm.share, weights=sample.weights) for arm in arms]
    table = table.derive(context, _ratios, Carried(arms))
    sizes, sums = table.total(context, _band_sums, add_up).clip(1e-300)
    return table, sums / sizes, np.array(unlike) <= MOST_UNLIKE


def _with_dose(partition: Partition, doses: Carried) -> Arrays:
    ranks = doses.value.coded_alike(partition.arrays["dose"][:, None]).ranks
    return {"covariates": np.vstack([partition.sample.confounders.ranks, ranks])}


def _probe(partition: Partition, fit: Carried, grid: Floats, turns: int) -> list[Floats]:
    """Sums of the weights and of μ; then those of μ's change at each dose, over some rows.

    Neighbouring doses take different rows, so that a smooth curve through them rests on all.
    """
    sample, sums = partition.sample, np.zeros((4, len(grid)))
    for turn in range(min(turns, len(grid))):
        own = slice(turn, None, turns)
        real, weights = sample.covariates.values(own), sample.weights[own]
        points = np.tile(real, (1 + len(grid[own]), 1))
        points[len(real) :, -1] = grid[own].repeat(len(real))
        probed = fit.value.predict(Queries(points), partition.context).estimate
        # Most of a probed row's own luck cancels against its value at its real dose.
        changes = probed[len(real) :].reshape(-1, len(real)) - probed[: len(real), 0]
        sums[:3, own] = np.einsum("kdi,i->kd", changes ** np.arange(3)[:, None, None], weights)
        sums[3, own] = (weights**2).sum()
    fitted = partition.arrays["fit"][:, 0]
    return [np.array([sample.weights.sum(), (sample.weights * fitted).sum()]), sums]


def _fit_outcome(table: AnyTable, dose: Floats, nuisances: Nuisances) -> tuple[AnyTable, Probes]:
    """The table with μ as "fit", and its means."""
    context = nuisances.context
    known = Covariates.encode(as_frame(pd.DataFrame({"dose": dose}), "x"), context)
    with_dose = replace(nuisances, sample=replace(nuisances.sample, controls=known))
    table = table.derive(context, _with_dose, Carried(known)).recoded(with_dose.sample)
    fit, table = with_dose.grow_in(table, "response", Columns(["outcome"], np.empty(0)), "outcome")
    grid = np.unique(np.quantile(dose, np.linspace(0, 1, PROBED_DOSES + 1), method="nearest"))
    turns = min(MOST_TURNS, -(-len(table) // FEWEST_PROBED))
    (size, total), sums = table.total(context, _probe, add_up, Carried(fit), grid, turns)
    change, square, concentration = sums[1:] / sums[0]
    doubts = (square - change**2).clip(0) * concentration / sums[0] * (1 - 1 / turns)
    return table, Probes(grid, total / size + change, doubts)


def _scores(
    partition: Partition, bands: _Bands, by_band: tuple[Floats, Flags], probes: Probes
) -> Arrays:
    arrays = partition.arrays
    usual, supported = (part[arrays["band"]] for part in by_band)
    dose, own = arrays["dose"], arrays["fit"][:, 0]
    averaged = np.interp(dose, probes.doses, probes.means)
    columns = {
        "dose": dose,
        "pseudo": (arrays["response"][:, 0] - own) * arrays["ratio"] / usual + averaged,
        "spread": own - averaged,
        "supported": supported,
        "in_heap": np.isin(dose, bands.heaps),
    }
    return {"dose scores": columns}


def _describe(partition: Partition) -> Rows:
    return Rows(partition.sample.weights, partition.arrays["dose scores"])


def score_doses(table: AnyTable, dose: Floats, nuisances: Nuisances) -> tuple[StandIns, Probes]:
    """The rows, or their stand-ins, with the columns of a `DoseResponse`. `dose` is the core's."""
    bands, context = _Bands.of(dose), nuisances.context
    table, *by_band = _fit_ratios(table.derive(context, _observed, bands), bands, nuisances)
    table, probes = _fit_outcome(table, dose, nuisances)
    table = table.derive(context, _scores, bands, tuple(by_band), probes)
    levels = np.quantile(dose, np.linspace(0, 1, STEPS), method="lower")
    edges = np.union1d(levels, np.nextafter(bands.heaps, np.inf))
    return pool_along(table, context, _describe, "dose", edges), probes
