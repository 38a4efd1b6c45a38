"""Importance as what the estimates lose when the fit is made again without a covariate."""

from dataclasses import dataclass, replace

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.adaptive.fit import fit_forest
from grf_pipeline.backends.base import Backend, Shared, Threads
from grf_pipeline.forest.growth import Grower
from grf_pipeline.forest.settings import ForestSettings
from grf_pipeline.forest.weighting import ForestWeighting
from grf_pipeline.moments.base import Moment
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries

MOST_ROWS = 20_000  # at which refits are compared


@dataclass(frozen=True, eq=False)
class _Refit(Shared):
    sample: Sample
    moment: Moment
    settings: ForestSettings
    queries: Queries
    seed: int


def _refit_without(column: int, job: _Refit) -> Floats:
    """A negative `column` drops none."""
    others = [other for other in range(len(job.sample.covariates.names)) if other != column]
    backend, settings = Threads(1), job.settings
    if not others:  # the fit must then be a constant
        settings = replace(settings, min_node_size=len(job.sample), adaptive=False)
    grower = Grower(job.sample, job.seed, backend, others)
    fitted = fit_forest(grower, job.moment, settings, f"refit {column}")
    return fitted.solve(job.queries, False, backend, "").estimate


def drop_and_refit(forest: ForestWeighting, moment: Moment, seed: int, backend: Backend) -> Floats:
    """The share of the estimates' variance that changes when a column is dropped.

    The change between two refits with every column, which is Monte Carlo noise, is subtracted.
    """
    sample, trees = forest.sample, max(50, forest.settings.n_estimators // 4)
    rows = np.sort(np.random.default_rng(seed).permutation(len(sample))[:MOST_ROWS])
    chosen = {"linear_correction": False, "ridge": None, "boost_steps": 0, "tune": False}
    settings = replace(forest.settings, n_estimators=trees, bag_size=1, **chosen)  # type: ignore[arg-type]
    job = _Refit(sample, moment, settings, Queries(rows=rows), seed)
    columns = range(-2, len(sample.covariates.names))
    refits = np.array(
        list(backend.map("Refitting without each covariate", _refit_without, columns, job))
    )
    usable = np.isfinite(refits).all(axis=(0, 2))
    whole, refits, weights = (
        refits[0, usable],
        refits[1:, usable],
        forest.target_weights[rows][usable],
    )
    spread = np.average((whole - np.average(whole, 0, weights)) ** 2, 0, weights)
    change = np.average((refits - whole) ** 2, 1, weights) / np.where(spread > 0, spread, np.inf)
    return change[1:].mean(axis=1) - change[0].mean()
