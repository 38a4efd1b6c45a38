"""Estimates for tests: each fold's come from a fit to the folds before it, choices included."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.learners.base import Problem
from grf_pipeline.learners.forest import ForestLearner
from grf_pipeline.learners.predictors import ForestPredictor
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import blaming
from grf_pipeline.strategies.scores.population import Population
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.growth import Grower
from grf_pipeline.weightings.forest.settings import resolve

FOLDS = 5


class Sequence(NamedTuple):
    folds: Counts  # −1 for a row without weight
    estimates: Floats  # NaN in fold 0
    predictors: list[ForestPredictor]  # of folds 1, 2, …


def predict_in_sequence(
    fitted: ForestPredictor, asked: ForestLearner, seed: int, context: Context
) -> Sequence:
    """Fit to the first fold, then to the first two, and so on."""
    forest, moment = fitted.weighting, fitted.moment
    sample, folds = forest.sample, np.full(len(forest.sample), -1)
    everyone = Population.of(forest.target_weights, sample.cluster)
    folds[everyone.rows] = everyone.folds(FOLDS, np.random.default_rng([seed, 0, FOLDS]))
    trees = max(100, asked.settings.n_estimators // 8)
    smaller, by_fold = replace(asked.settings, n_estimators=trees, bag_size=1, tune=False), []
    predictors = []
    for fold in range(1, folds.max() + 1):
        past = sample.take(np.flatnonzero((folds >= 0) & (folds < fold)))
        with blaming(f"Held-out fold {fold}"):
            learner = replace(asked, settings=resolve(smaller, past, moment.stabilize))
            predictor = learner.fit(Problem(Grower(past, seed), moment, f"fold {fold}"), context)
        predictors.append(predictor)
        queries = Queries(points=sample.covariates.values(folds == fold))
        by_fold.append(predictor.predict(queries, context).estimate)
    estimates = np.full((len(folds), by_fold[0].shape[1]), np.nan)
    estimates[np.argsort(folds, kind="stable")[(folds < 1).sum() :]] = np.vstack(by_fold)
    return Sequence(folds, estimates, predictors)


def _follows(values: Floats, source: Floats) -> int:
    """1 if `values` never fall as `source` rises, −1 if they never rise, and else 0."""
    usable = np.isfinite(values) & np.isfinite(source)
    values, source = values[usable], source[usable]
    for sign in (1, -1) if len(np.unique(values)) > 1 < len(np.unique(source)) else ():
        steps = np.diff(sign * values[order := np.argsort(source, kind="stable")])
        apart = np.diff(source[order]) > 1e-6 * np.ptp(source)
        if (steps[apart] >= 0).all() and not steps[np.diff(source[order]) == 0].any():
            return sign
    return 0


def find_echo(priority: Floats, fits: list[Floats], points: Floats) -> tuple[int, int] | None:
    """The effect, and the sign, of the estimates in `fits` that a priority only restates.

    One that is a covariate's own order is the user's, even if the fit happens to agree with it.
    """
    if any(_follows(priority, column) for column in points.T):
        return None
    signs = ((k, _follows(priority, effect)) for fit in fits for k, effect in enumerate(fit.T))
    return next(((k, sign) for k, sign in signs if sign), None)


def level_folds(values: Floats, folds: Counts) -> Floats:
    """Give every fold the same mean, as a fold's own mean follows the outcomes of earlier ones."""
    fold_means = pd.Series(values).groupby(folds).transform("mean").to_numpy()
    return values - fold_means + np.nanmean(values)


def fold_percentiles(values: Floats, folds: Counts) -> Floats:
    """Within folds, in (0, 1). Tied values share one."""
    grouped = pd.Series(values).groupby(folds)
    return ((grouped.rank() - 0.5) / grouped.transform("count")).to_numpy()
