"""Which covariates the estimates depend on."""

from dataclasses import dataclass, replace

import numpy as np

from grf_kernels.arrays import Floats
from grf_kernels.records import COLUMN, LEAF, LEFT, RIGHT
from grf_pipeline.backends.base import Backend, Shared, Threads
from grf_pipeline.forest.growth import Grower
from grf_pipeline.forest.settings import ForestSettings
from grf_pipeline.forest.weighting import ForestWeighting
from grf_pipeline.solvers.base import Equations
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries

DEPTHS = 4
MOST_REFIT_ROWS = 20_000  # at which refits are compared


def split_frequency(forest: ForestWeighting) -> Floats:
    """Σ_{d≤4} d⁻² × (the column's share of the splits at depth d) / Σ d⁻²."""
    columns = len(forest.sample.covariates.names)
    counts = np.zeros((DEPTHS, columns))
    for shard in (block.shard for block in forest.blocks):
        nodes = shard.roots
        for line in counts:
            splits = shard.splits[nodes[nodes < LEAF]]
            line += np.bincount(splits[:, COLUMN] >> 1, minlength=columns)
            nodes = splits[:, [LEFT, RIGHT]].ravel()
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    return np.average(shares, axis=0, weights=np.arange(1, DEPTHS + 1) ** -2.0)


@dataclass(frozen=True, eq=False)
class _Refit(Shared):
    sample: Sample
    settings: ForestSettings
    equations: Equations
    queries: Queries
    seed: int


def _refit_without(column: int | None, job: _Refit) -> Floats:
    others = [other for other in range(len(job.sample.covariates.names)) if other != column]
    backend = Threads(1)
    # With no column left, trees must not split.
    settings = job.settings if others else replace(job.settings, min_node_size=len(job.sample))
    grower = Grower(job.sample, job.seed, backend, others)
    forest = grower.grow(job.equations, settings, f"refit {column}")
    return forest.solve(job.equations, job.queries, False, backend, "").estimate


def drop_and_refit(
    forest: ForestWeighting, equations: Equations, fitted: Floats, seed: int, backend: Backend
) -> Floats:
    """The share of the estimates' variance that changes when a column is dropped.

    The change from refitting with every column, which is Monte Carlo noise, is subtracted.
    """
    sample, trees = forest.sample, max(50, forest.settings.n_estimators // 4)
    rows = np.sort(np.random.default_rng(seed).permutation(len(sample))[:MOST_REFIT_ROWS])
    job = _Refit(
        sample,
        replace(forest.settings, n_estimators=trees, bag_size=1),
        equations,
        Queries(rows=rows),
        seed,
    )
    columns = [None, *range(len(sample.covariates.names))]
    refits = np.array(
        list(backend.map("Refitting without each covariate", _refit_without, columns, job))
    )
    usable = np.isfinite(refits + fitted[rows]).all(axis=(0, 2))
    fitted = fitted[rows][usable]
    refits = refits[:, usable]
    weights = forest.target_weights[rows][usable]
    spread = np.average((fitted - np.average(fitted, 0, weights)) ** 2, 0, weights)
    change = (
        np.average((refits - fitted) ** 2, 1, weights) / np.where(spread > 0, spread, np.inf)
    ).mean(axis=1)
    return change[1:] - change[0]
