"""Checks of whether a fit can be trusted. Each gives a value, and a sentence if it is a concern."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from grf_pipeline.runtime.cautions import Caution
from grf_pipeline.runtime.context import Context
from grf_pipeline.solvers.base import Equations
from grf_pipeline.strategies.design.checks import Check
from grf_pipeline.strategies.scores.contrast import Arms
from grf_pipeline.strategies.scores.population import Population
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.features import numeric_columns
from grf_pipeline.tables.sample_weights import Heaviest
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.weighting import ForestWeighting

FEW_CLUSTERS = 30
HEAVY = 0.1  # of all the weight, in one row
IMBALANCE = 0.25
NOISY = 0.5  # adds 12% to the total error
PROBE_ROWS = 500


def clusters(count: int) -> Check:
    concern = Caution(
        "few_clusters",
        f"There are only {count} clusters. With fewer than {FEW_CLUSTERS}, the intervals of "
        "single rows tend to be too narrow.",
    )
    return Check("clusters", count, concern.only_if(count < FEW_CLUSTERS))


def heaviest_row(heaviest: Heaviest) -> Check:
    share, row = heaviest.weight / heaviest.total, heaviest.row
    concern = Caution(
        "heavy_weight",
        f"Data row {row + 1} has {share:.0%} of all the sample weight, so results lean on it and "
        "intervals are wide. Correct or cap that weight.",
    )
    swamps = share > max(HEAVY, 10 / heaviest.weighted_rows)
    return Check("largest share of the sample weight", share, concern.only_if(swamps))


def outside_range(count: int, rows: int) -> Check:
    concern = Caution(
        "extrapolation",
        f"{count:,} of {rows:,} query rows lie outside the training range of a covariate. Their "
        "estimates are extrapolations.",
    )
    return Check("query rows outside the training range", count, concern.only_if(count))


def unsplit_trees(forest: ForestWeighting) -> Check:
    share = forest.share_unsplit()
    concern = Caution(
        "unsplit_trees",
        f"{share:.0%} of the trees never split, so estimates vary little with the covariates. "
        "Lower min_node_size or bring more data.",
    )
    return Check("share of trees that never split", share, concern.only_if(share > 0.1))


def monte_carlo_error(
    forest: ForestWeighting, equations: Equations, reach: float, context: Context
) -> Iterator[Check]:
    """The gap between two parts of the forest shows the whole one's Monte Carlo error.

    A blend that chose its number of trees lets only a share of that variance `reach` its results.
    """
    if forest.why_no_errors():
        return
    rows = np.unique(np.linspace(0, len(forest.sample) - 1, PROBE_ROWS).astype(int))
    queries = Queries(rows=rows)
    error = forest.solve(equations, queries, context, errors=True).std_error
    assert error is not None
    if not (halves := forest.halves()):
        return
    first, second = (half.solve(equations, queries, context).estimate for half in halves)
    share = sum(map(len, halves[0].blocks)) / forest.settings.n_estimators
    usable = np.isfinite(first + second) & (error > 0)
    if usable.any():
        gaps = (first - second)[usable] / error[usable]
        ratio = np.sqrt(np.mean(gaps**2) * share * (1 - share) * reach)
        concern = Caution(
            "monte_carlo_error",
            f"Noise from the finite number of trees is {ratio:.0%} of the sampling error. Raise "
            "n_estimators.",
        )
        yield Check("Monte Carlo error over sampling error", ratio, concern.only_if(ratio > NOISY))


def balance(arms: Arms, population: Population, covariates: Covariates) -> pd.DataFrame:
    """The arms' standardised differences in means: plain, and weighted by 1/propensity."""
    rows, records = population.rows, []
    weights = np.nan_to_num(np.vstack([arms.member, arms.inverse_weights]).take(rows, axis=1))
    weights[2:] *= ~np.any(arms.off_support[:, rows], axis=0)  # only the overlap can be balanced
    weights *= population.omega
    totals = weights.sum(axis=1)
    for name, column in numeric_columns(covariates, rows):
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
        gap = sizes.max()
        concern = Caution(
            "imbalance",
            f"After weighting, the arms of {name} still differ by {gap:.2f} standard "
            f"deviations in {sizes.idxmax()!r}. The propensity may be wrong.",
        )
        yield Check(f"largest weighted imbalance for {name}", gap, concern.only_if(gap > IMBALANCE))
