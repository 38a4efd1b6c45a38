"""Improve a core's trend on many more of its table's rows.

Each fold is boosted from its chain, which is smooth. For the fit that users see, the chain first
runs again on more rows. That fit is also boosted from nothing, which suits sharp patterns, and the
two are mixed by their held-out loss.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from grf_kernels.arrays import Bytes, Floats
from grf_kernels.learn.evaluate import NodeList
from grf_kernels.learn.state import LEAF
from grf_pipeline.learners.base import MAIN
from grf_pipeline.learners.linear_moment import LinearMoment, along
from grf_pipeline.learners.trend import learner
from grf_pipeline.learners.trend.boosting import Booster
from grf_pipeline.learners.trend.chain import Job
from grf_pipeline.learners.trend.curve_priors import unit_places
from grf_pipeline.learners.trend.draws import Draws, join_lists
from grf_pipeline.learners.trend.fits import FOLDS, Chains, Trends
from grf_pipeline.learners.trend.regression import Form, as_regression, form_of
from grf_pipeline.learners.trend.schedule import Result, run_chain
from grf_pipeline.learners.trend.terms import from_codes, make_basis, to_codes
from grf_pipeline.runtime.backend import Carried
from grf_pipeline.runtime.context import Context
from grf_pipeline.tables.partitions import Partition, PartitionedTable
from grf_pipeline.tables.sample import Sample, scrambled
from grf_pipeline.weightings.base import Queries

MOST_ROWS, MOST_CELLS = 2_000_000, 20_000_000  # rows × parameters, and rows × terms
MOST_LABELS = 8_500_000  # rows × trees of a fold's chains: 250,000 rows for one effect
SWEEPS, THINNING = 80, 2
ROWS_PER_BLOCK = 4096
CLEAR_SHARE = 0.05  # of the splits, for a covariate to count as present
Rows = dict[str, Any]  # the "codes", "folds" and "keys", and the columns of a `LinearMoment`


def _sampled_rows(partition: Partition, job: Carried) -> Rows:
    """Those of the units that are in a fold. Of the core's units, which may be huge, only some."""
    (trends, moment_at), sample = job.value, partition.sample
    assert sample.links
    folds, step = trends.folds_at(Queries.training(sample)), round(1 / trends.sampled_share)
    thinned = (sample.links.anchors < 0) | (np.arange(len(folds)) % step == 0)
    rows = np.flatnonzero((folds < FOLDS) & thinned)
    queries, chains = Queries.training(sample)[rows], trends.chains
    basis = make_basis(chains.terms.inputs(queries, sample.covariates), chains.knots)
    by_row = {"codes": to_codes(basis).T.copy(), "folds": folds[rows].astype(np.uint8)}
    return by_row | moment_at(sample).take(rows).by_row() | {"keys": sample.links.keys[rows]}


def _shuffled(parts: list[dict[str, Any]], seed: int) -> dict[str, Any]:
    count = sum(len(part["keys"]) for part in parts)
    order = np.random.default_rng(seed).permutation(count)
    return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}


def _run_again(task: list[Any], form: Form, places: Floats, clustered: bool) -> Result:
    """A chain on the first of the shuffled rows, without those of its fold."""
    rows, outcome, fold, seed = task
    first = {name: own[: learner.MOST_CELLS // len(places)] for name, own in rows.items()}
    regression = as_regression(LinearMoment.from_rows(first, clustered), form, lean=True)
    trees = regression.outcomes.shape[1] * sum(kind.trees for kind in regression.kinds)
    seen = np.flatnonzero(first["folds"][: MOST_LABELS // trees] != fold)
    codes, folds = first["codes"][seen].T.copy(), first["folds"][seen]
    job = Job(regression.take(seen), codes, places, len(places), folds, (SWEEPS, SWEEPS), False)
    result = run_chain((outcome, fold, np.uint64(seed)), job)
    return result._replace(held_out=result.held_out.thinned(THINNING))


def _values(fits: list[Draws], codes: Bytes) -> Floats:
    """(rows, the coefficients of each in turn)"""
    blocks = np.array_split(codes, len(codes) // ROWS_PER_BLOCK + 1)
    bases = (from_codes(own.T.copy()) for own in blocks)
    return np.hstack([np.vstack([draws.mean(basis) for draws in fits]) for basis in bases]).T


def _grow_trees(task: list[Any], chains: Chains, clustered: bool) -> NodeList:
    rows, fold, from_chain, seed = task
    seen = np.flatnonzero(rows["folds"] != fold)
    linear, codes = LinearMoment.from_rows(rows, clustered).take(seen), rows["codes"].take(seen, 0)
    start = np.zeros((len(seen), linear.parameters))
    if from_chain:
        start = _values([own[fold] for own in chains.held_out], codes)
    steps = Booster(codes, linear, np.random.default_rng(seed)).fit(start)
    return join_lists(NodeList, steps)


def _boost(task: list[Any], chains: Chains, clustered: bool) -> tuple[NodeList, Floats]:
    """The trees, and the whole fit at the fold's own rows."""
    (rows, fold, from_chain, _), trees = task, _grow_trees(task, chains, clustered)
    codes = rows["codes"][rows["folds"] == fold]
    start = _values([own[fold] for own in chains.held_out], codes)
    return trees, from_chain * start + _values([Draws.of_trees(trees, start.shape[1])], codes)


def _mix(task: list[Any], clustered: bool) -> tuple[float, list[NodeList]]:
    """The share of the fits from the chains; and each fold's trees, in their shares."""
    rows, *results = task
    linear = LinearMoment.from_rows(rows, clustered)
    fits = np.empty((2, len(linear.y), linear.parameters))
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
    return share, [join_lists(NodeList, pair) for pair in pairs]


def _on_more_rows(chains: Chains, rows: Any, table: PartitionedTable, context: Context) -> Chains:
    core, outcomes = table.coding.core, len(chains.held_out)
    seeds = scrambled(np.arange(outcomes * FOLDS), table.seed + 1).tolist()
    tasks = [[rows, *divmod(number, FOLDS), seed] for number, seed in enumerate(seeds)]
    common = form_of(core), unit_places(chains.knots), core.cluster is not None
    found = list(context.map(_run_again, tasks, *common, label="Fitting the main trend again"))
    results = [found[first : first + FOLDS] for first in range(0, len(found), FOLDS)]
    held_out = [[result.held_out for result in own] for own in results]
    return replace(chains, held_out=held_out, present=learner.present_in(results, chains.terms))


def widen(
    trends: Trends,
    moment_at: Callable[[Sample], LinearMoment],
    table: PartitionedTable,
    context: Context,
    stage: str,
) -> Trends:
    """On as many rows as a task can hold."""
    chains, core, context = trends.chains, table.coding.core, table.here(context)
    terms, parameters = len(chains.knots), sum(len(own[0].readout) for own in chains.held_out)
    size = min(len(table), MOST_ROWS // parameters, MOST_CELLS // max(terms, 1))
    if not terms:
        return trends
    trends, clustered = replace(trends, sampled_share=size / len(table)), core.cluster is not None
    parts = table.store(context, _sampled_rows, Carried((trends, moment_at)))
    seed, *seeds = scrambled(np.arange(1 + 2 * FOLDS), table.seed).tolist()
    (rows,) = context.store(_shuffled, [parts], seed)
    tasks = [[rows, number // 2, number % 2, own] for number, own in enumerate(seeds)]
    label = f"Boosting the {stage} trend"
    if stage == MAIN:
        chains = _on_more_rows(chains, rows, table, context)
        results = context.store(_boost, tasks, chains, clustered, label=label)
        ((share, by_fold),) = context.map(_mix, [[rows, *results]], clustered)
    else:
        share, by_fold = (
            1.0,
            list(context.map(_grow_trees, tasks[1::2], chains, clustered, label=label)),
        )
    split_on = np.concatenate([own.terms[own.terms != LEAF] for own in by_fold])
    counts = np.bincount(chains.terms.columns[split_on], minlength=1)
    present = np.union1d(
        chains.present, np.flatnonzero(counts > CLEAR_SHARE * max(len(split_on), 200))
    )
    boosted = [Draws.of_trees(own, parameters) for own in by_fold]
    return replace(
        trends, chains=replace(chains, final=[], present=present, boosted=boosted, share=share)
    )
