"""Importance as what the estimates lose when the fit is made again without a covariate."""

from dataclasses import dataclass, replace

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.learners.base import Problem
from grf_pipeline.learners.forest import ForestLearner
from grf_pipeline.learners.predictors import ForestPredictor
from grf_pipeline.moments.base import Moment
from grf_pipeline.runtime.backend import Shared
from grf_pipeline.runtime.context import Context
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.growth import Grower
from grf_pipeline.weightings.forest.settings import unrefined

MOST_ROWS = 20_000  # at which refits are compared


@dataclass(frozen=True, eq=False)
class _Refit(Shared):
    sample: Sample
    moment: Moment
    learner: ForestLearner
    queries: Queries
    seed: int


def _refit_without(column: int, job: _Refit) -> Floats:
    """A negative `column` drops none."""
    others = [other for other in range(len(job.sample.covariates.names)) if other != column]
    context, learner = Context(), job.learner
    if not others:  # the fit must then be a constant
        unsplit = replace(learner.settings, min_node_size=len(job.sample), adaptive=False)
        learner = ForestLearner(unsplit)
    problem = Problem(Grower(job.sample, job.seed, others), job.moment, f"refit {column}")
    return learner.fit(problem, context).predict(job.queries, context).estimate


def drop_and_refit(
    fitted: ForestPredictor, asked: ForestLearner, seed: int, context: Context
) -> Floats:
    """The share of the estimates' variance that changes when a column is dropped.

    The change between two refits with every column, which is Monte Carlo noise, is subtracted.
    """
    forest, moment = fitted.weighting, fitted.moment
    sample, trees = forest.sample, max(50, forest.settings.n_estimators // 4)
    rows = np.sort(np.random.default_rng(seed).permutation(len(sample))[:MOST_ROWS])
    settings = replace(unrefined(forest.settings), n_estimators=trees, bag_size=1)
    job = _Refit(sample, moment, replace(asked, settings=settings), Queries(rows=rows), seed)
    columns = range(-2, len(sample.covariates.names))
    label = "Refitting without each covariate"
    refits = np.array(list(context.map(_refit_without, columns, job, label=label)))
    usable = np.isfinite(refits).all(axis=(0, 2))
    whole, refits = refits[0, usable], refits[1:, usable]
    weights = forest.target_weights[rows][usable]
    spread = np.average((whole - np.average(whole, 0, weights)) ** 2, 0, weights)
    change = np.average((refits - whole) ** 2, 1, weights) / np.where(spread > 0, spread, np.inf)
    return change[1:].mean(axis=1) - change[0].mean()
