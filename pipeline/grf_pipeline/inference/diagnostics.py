"""Checks of whether a fit can be trusted. Each gives a value, and a sentence if it is a concern."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.backends.base import Backend
from grf_pipeline.forest.weighting import ForestWeighting
from grf_pipeline.inference.contrast import Arms
from grf_pipeline.inference.population import Population
from grf_pipeline.solvers.base import Equations
from grf_pipeline.solvers.linear import WEAK_FIRST_STAGE
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.weightings.base import Queries

FEW_CLUSTERS = 30
RARE = 0.1  # of an even chance: 0.05 with two arms
IMBALANCE = 0.25
NOISY = 0.5  # adds 12% to the total error
PROBE_ROWS = 500
LEVELS_IN_BALANCE = 10


class Check(NamedTuple):
    check: str
    value: float
    concern: str = ""


def clusters(count: int) -> Check:
    concern = (
        f"There are only {count} clusters. With fewer than {FEW_CLUSTERS}, standard errors tend "
        "to be too small."
    )
    return Check("clusters", count, concern * (count < FEW_CLUSTERS))


def outside_range(count: int, rows: int) -> Check:
    concern = (
        f"{count:,} of {rows:,} query rows lie outside the training range of a covariate. Their "
        "estimates are extrapolations."
    )
    return Check("query rows outside the training range", count, concern * bool(count))


def unsplit_trees(forest: ForestWeighting) -> Check:
    share = forest.share_unsplit()
    concern = (
        f"{share:.0%} of the trees never split, so estimates vary little with the covariates. "
        "Lower min_node_size or bring more data."
    )
    return Check("share of trees that never split", share, concern * (share > 0.1))


def monte_carlo_error(
    forest: ForestWeighting, equations: Equations, backend: Backend
) -> Iterator[Check]:
    """The gap between two parts of the forest shows the whole one's Monte Carlo error."""
    if forest.why_no_errors():
        return
    queries = Queries(
        rows=np.unique(np.linspace(0, len(forest.sample) - 1, PROBE_ROWS).astype(int))
    )
    error = forest.solve(equations, queries, True, backend, "").std_error
    assert error is not None
    if not (halves := forest.halves()):
        return
    first, second = (half.solve(equations, queries, False, backend, "").estimate for half in halves)
    share = sum(map(len, halves[0].blocks)) / forest.settings.n_estimators
    usable = np.isfinite(first + second) & (error > 0)
    if usable.any():
        gaps = (first - second)[usable] / error[usable]
        ratio = np.sqrt(np.mean(gaps**2) * share * (1 - share))
        concern = (
            f"Noise from the finite number of trees is {ratio:.0%} of the sampling error. Raise "
            "n_estimators."
        )
        yield Check("Monte Carlo error over sampling error", ratio, concern * bool(ratio > NOISY))


def overlap(arms: Arms, population: Population, count: int) -> Iterator[Check]:
    """A chance that is the same for everyone is the design's, and no concern however small."""
    for name, chance in zip(arms.names, arms.chance.take(population.rows, axis=1), strict=True):
        rare = int((chance < RARE / count).sum()) if np.ptp(chance) else 0
        concern = (
            f"Poor overlap: {rare:,} row(s) have a chance below {RARE / count:.2g} of {name}. The "
            "average effect leans on few rows; the overlap-weighted one (ato) does not."
        )
        yield Check(f"least chance of {name}", chance.min(), concern * bool(rare))


def _numeric_columns(covariates: Covariates, rows: Counts) -> Iterator[tuple[str, Floats]]:
    """A category gives the indicators of its commonest levels."""
    for index, name in enumerate(covariates.names):
        column = covariates.column(index, rows)
        if covariates.kinds[index] != "category":
            yield name, column
            continue
        for code in covariates.commonest(index)[:LEVELS_IN_BALANCE]:
            yield f"{name} = {covariates.show(index, code)}", (column == code).astype(float)


def balance(arms: Arms, population: Population, covariates: Covariates) -> pd.DataFrame:
    """The arms' differences in means, in standard deviations: plain, and weighted by 1/chance."""
    rows, records = population.rows, []
    weights = np.nan_to_num(np.vstack([arms.member, arms.inverse_weights]).take(rows, axis=1))
    weights *= population.omega
    totals = weights.sum(axis=1)
    for name, column in _numeric_columns(covariates, rows):
        seen = np.isfinite(column)
        column = np.where(seen, column - column[seen.argmax()], 0)
        mass = totals if seen.all() else np.einsum("ki,i->k", weights, seen)
        with np.errstate(divide="ignore", invalid="ignore"):
            means = np.einsum("ki,i->k", weights, column) / mass
            squares = np.einsum("ki,i->k", weights[:2], column**2) / mass[:2]
            spread = np.sqrt(np.mean(squares - means[:2] ** 2))
            records.append([name, *((means[1::2] - means[::2]) / spread)])
    return pd.DataFrame(records, columns=["covariate", "unadjusted", "weighted"])


def imbalance(table: pd.DataFrame, name: str) -> Iterator[Check]:
    if len(sizes := table.set_index("covariate")["weighted"].abs().dropna()):
        concern = (
            f"After weighting, the arms of {name} still differ by {sizes.max():.2f} standard "
            f"deviations in {sizes.idxmax()!r}. The propensity may be wrong."
        )
        yield Check(
            f"largest weighted imbalance for {name}",
            sizes.max(),
            concern * bool(sizes.max() > IMBALANCE),
        )


def first_stage(strength: Floats, where: str) -> Iterator[Check]:
    if len(strength := strength[~np.isnan(strength)]):
        concern = (
            f"The instrument is weak: the {where} first-stage F is {strength.min():.3g}, below 10."
        )
        yield Check(
            f"{where} first-stage F",
            strength.min(),
            concern * bool(strength.min() < WEAK_FIRST_STAGE),
        )
