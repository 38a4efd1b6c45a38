"""Improve a core's trend by boosting on many more of its table's rows.

Each fold is boosted twice: from its chain, which is smooth, and from nothing, which is free of the
core's noise. The two are mixed by their held-out loss.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from grf_kernels.arrays import Floats
from grf_kernels.learn.evaluate import NodeList
from grf_kernels.learn.state import LEAF
from grf_pipeline.learners.linear_moment import LinearMoment, along
from grf_pipeline.learners.trend.boosting import Booster
from grf_pipeline.learners.trend.draws import Draws
from grf_pipeline.learners.trend.fits import FOLDS, Trends
from grf_pipeline.learners.trend.terms import from_codes, make_basis, to_codes
from grf_pipeline.runtime.backend import Carried
from grf_pipeline.runtime.context import Context
from grf_pipeline.tables.partitions import Partition, PartitionedTable
from grf_pipeline.tables.sample import Sample, scrambled
from grf_pipeline.weightings.base import Queries

MOST_ROWS, MOST_CELLS = 2_000_000, 20_000_000  # rows × parameters, and rows × terms
ROWS_PER_BLOCK = 8192
CLEAR_SHARE = 0.05  # of the splits, for a covariate to count as present


def _sampled_rows(partition: Partition, job: Carried) -> dict[str, Any]:
    """Those of the units that are in a fold. Of the core's units, which may be huge, only some."""
    (trends, moment_at), sample = job.value, partition.sample
    assert sample.links
    folds, step = trends.folds_at(Queries.training(sample)), round(1 / trends.sampled_share)
    thinned = (sample.links.anchors < 0) | (np.arange(len(folds)) % step == 0)
    rows = np.flatnonzero((folds < FOLDS) & thinned)
    queries, chains = Queries.training(sample)[rows], trends.chains
    basis = make_basis(chains.terms.inputs(queries, sample.covariates), chains.knots)
    curves = trends.means(queries, Context(), range(FOLDS)).swapaxes(0, 1)
    by_row = {"codes": to_codes(basis).T.copy(), "curves": curves, "folds": folds[rows]}
    return by_row | moment_at(sample).take(rows).by_row() | {"keys": sample.links.keys[rows]}


def _shuffled(parts: list[dict[str, Any]], seed: int) -> dict[str, Any]:
    count = sum(len(part["keys"]) for part in parts)
    order = np.random.default_rng(seed).permutation(count)
    return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}


def _boost(task: list[Any], clustered: bool) -> tuple[NodeList, Floats]:
    """The trees, and the whole fit at the fold's own rows."""
    rows, fold, from_chain, seed = task
    seen, start = rows["folds"] != fold, rows["curves"][:, fold] * from_chain
    linear = LinearMoment.from_rows(rows, clustered).take(np.flatnonzero(seen))
    steps = Booster(rows["codes"][seen], linear, np.random.default_rng(seed)).fit(start[seen])
    trees = NodeList(*map(np.concatenate, zip(*steps, strict=True)))
    draws, codes = Draws.of_trees(trees, linear.parameters), rows["codes"][~seen]
    blocks = np.array_split(codes, len(codes) // ROWS_PER_BLOCK + 1)
    return trees, start[~seen] + np.hstack(
        [draws.mean(from_codes(own.T.copy())) for own in blocks]
    ).T


def _mix(task: list[Any], clustered: bool) -> tuple[float, list[NodeList]]:
    """The share of the fits from the chains; and each fold's trees, in their shares."""
    rows, *results = task
    linear, fits = (
        LinearMoment.from_rows(rows, clustered),
        np.empty((2, *rows["curves"][:, 0].shape)),
    )
    for number, (_, fitted) in enumerate(results):
        fits[number % 2, rows["folds"] == number // 2] = fitted
    fits += np.array([linear.level(own) for own in fits])[:, None]
    lever = linear.weights[:, None] * along(linear.instrument, gap := fits[1] - fits[0])
    pull, mass = ((lever * own).sum() for own in (linear.residuals(fits[0]), along(linear.w, gap)))
    share, mixed = float(np.clip(pull / mass, 0, 1)) if mass > 0 else 1.0, []
    for number, (trees, _) in enumerate(results):
        factor = np.where(trees.terms == LEAF, share if number % 2 else 1 - share, 1)
        mixed.append(trees._replace(values=(trees.values * factor).astype(np.float32)))
    pairs = zip(mixed[::2], mixed[1::2], strict=True)
    return share, [NodeList(*map(np.concatenate, zip(*pair, strict=True))) for pair in pairs]


def widen(
    trends: Trends,
    moment_at: Callable[[Sample], LinearMoment],
    table: PartitionedTable,
    context: Context,
    label: str,
) -> Trends:
    """The same trends, if a task could not hold many more rows than the core has."""
    chains, core, context = trends.chains, table.coding.core, table.here(context)
    terms, parameters = len(chains.knots), sum(len(own[0].readout) for own in chains.held_out)
    size = min(len(table), MOST_ROWS // parameters, MOST_CELLS // max(terms, 1))
    if not terms or size < 1.5 * len(core):
        return trends
    trends, clustered = replace(trends, sampled_share=size / len(table)), core.cluster is not None
    parts = table.store(context, _sampled_rows, Carried((trends, moment_at)))
    seed, *seeds = scrambled(np.arange(1 + 2 * FOLDS), table.seed).tolist()
    (rows,) = context.store(_shuffled, [parts], seed)
    tasks = [[rows, number // 2, number % 2, own] for number, own in enumerate(seeds)]
    results = context.store(_boost, tasks, clustered, label=label)
    ((share, by_fold),) = context.map(_mix, [[rows, *results]], clustered)
    split_on = np.concatenate([own.terms[own.terms != LEAF] for own in by_fold])
    counts = np.bincount(chains.terms.columns[split_on], minlength=1)
    present = np.union1d(
        chains.present, np.flatnonzero(counts > CLEAR_SHARE * max(len(split_on), 200))
    )
    boosted = [Draws.of_trees(own, parameters) for own in by_fold]
    return replace(
        trends, chains=replace(chains, final=[], present=present, boosted=boosted, share=share)
    )
