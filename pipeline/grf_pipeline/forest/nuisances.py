"""E[column | covariates and controls] at each training row, from models blind to its unit."""

import pickle
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.utils.validation import has_fit_parameter

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.adaptive.fit import Fitted, fit_forest
from grf_pipeline.backends.base import Backend, Shared
from grf_pipeline.disk.checkpoints import checkpoints
from grf_pipeline.errors import InputError, fields_of
from grf_pipeline.forest.growth import Grower
from grf_pipeline.forest.settings import ForestSettings, default_mtry
from grf_pipeline.moments.mean import Mean
from grf_pipeline.moments.probability import class_shares
from grf_pipeline.solvers.linear import LinearEquations
from grf_pipeline.solvers.mean import MeanEquations
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.sample import Sample
from grf_pipeline.user_code import pack
from grf_pipeline.weightings.base import Queries

FOLDS = 5
LEEWAY = 4.0


def _temper(chances: Floats, plain: Floats) -> Floats:
    """Keep the chance of either arm within a factor of the paper's forest's.

    A trend can overshoot to 0 where both arms occur, and blur the region where one never does.
    """
    lowest = np.maximum(plain / LEEWAY, 1 - LEEWAY * (1 - plain))
    return np.clip(chances, lowest, np.minimum(LEEWAY * plain, 1 - (1 - plain) / LEEWAY))


@dataclass
class NuisanceForests:
    """Forests on the covariates and the controls together."""

    sample: Sample
    settings: ForestSettings
    seed: int
    backend: Backend

    def __post_init__(self) -> None:
        if self.sample.controls:
            self.sample = replace(self.sample, covariates=self.sample.confounders, controls=None)
            self.settings = replace(
                self.settings, mtry=default_mtry(len(self.sample.covariates.names))
            )

    @cached_property
    def grower(self) -> Grower:
        return Grower(self.sample, self.seed, self.backend)

    def key(self, *parts: Any) -> str:
        """A checkpoint key for what these forests make of `parts`."""
        sample, settings = self.sample, fields_of(self.settings, ForestSettings)
        design = sample.cluster, sample.sample_weight, settings, self.seed
        return checkpoints().key(sample.covariates, design, *parts)

    def _out_of_bag(self, fitted: Fitted, stage: str) -> Floats:
        everyone = Queries(rows=np.arange(len(self.sample)))
        return fitted.solve(everyone, False, self.backend, f"Centring the {stage}").estimate

    def solve(self, equations: LinearEquations, stage: str) -> Floats:
        def fit() -> dict[str, Floats]:
            forest = self.grower.grow(equations, self.settings, stage)
            return {"fitted": self._out_of_bag(Fitted(forest, equations), stage)}

        return checkpoints().remember(self.key(stage, equations.identity()), fit)["fitted"]

    def _adapt(self, columns: Columns, stage: str) -> Floats:
        def fit() -> dict[str, Floats]:
            grower = self.grower.on(replace(self.sample, roles={"outcome": columns}, nuisances={}))
            fitted = fit_forest(grower, Mean(), self.settings, stage)
            found = self._out_of_bag(fitted, stage)
            if fitted.refinement and stage != "outcome" and np.isin(columns.values, (0, 1)).all():
                found = _temper(found, self._out_of_bag(replace(fitted, refinement=None), stage))
            return {"fitted": found}

        return checkpoints().remember(self.key(stage, columns.values), fit)["fitted"]

    def regress(self, columns: Columns, stage: str) -> Floats:
        if columns.labels:
            fitted = self.solve(class_shares(columns, self.sample), stage)
        elif self.settings.adaptive and len(columns.names) == 1:
            fitted = self._adapt(columns, stage)
        else:
            fitted = self.solve(MeanEquations(columns.values, self.sample.weights), stage)
        if lacking := int(np.isnan(fitted).any(axis=1).sum()):
            raise InputError(
                f"{lacking:,} row(s) have no out-of-bag fit of the {stage}, so it cannot be "
                "centred. Raise n_estimators, keep prune_leaves on, or give known nuisances."
            )
        return fitted


@dataclass(frozen=True, eq=False)
class _CrossFit(Shared):
    model: bytes
    features: Floats
    targets: Floats
    weights: Floats | None
    folds: Counts


def _weight_keyword(model: Any) -> str:
    steps = getattr(model, "steps", None)
    if not has_fit_parameter(steps[-1][1] if steps else model, "sample_weight"):
        raise InputError(f"nuisance_model {model} takes no sample_weight. Choose one that does.")
    return f"{steps[-1][0]}__sample_weight" if steps else "sample_weight"


def _fit_fold(task: tuple[int, int], job: _CrossFit) -> Floats:
    (column, fold), model = task, pickle.loads(job.model)[0]
    train = job.folds != fold
    weights = {} if job.weights is None else {_weight_keyword(model): job.weights[train]}
    try:
        model.fit(job.features[train], job.targets[train, column], **weights)
        if is_classifier(model):
            return model.predict_proba(job.features[~train]) @ model.classes_
        return np.ravel(model.predict(job.features[~train]))
    except ValueError as error:
        raise InputError(f"nuisance_model failed: {str(error).splitlines()[0]}") from error


def cross_fit(model: Any, sample: Sample, role: str, seed: int, backend: Backend) -> Floats:
    """Five-fold predictions of a scikit-learn model. A cluster stays in one fold."""
    model, random = clone(model), np.random.default_rng([seed, FOLDS])
    unseeded = [
        key
        for key, value in model.get_params().items()
        if key.endswith("random_state") and value is None
    ]
    model.set_params(**dict.fromkeys(unseeded, seed % 2**32))
    count, targets = int(sample.units.max()) + 1, sample.roles[role].values
    folds = (random.permutation(count) % FOLDS)[sample.units]
    weights = None if sample.sample_weight is None else sample.weights
    job = _CrossFit(pack(model), sample.confounders.features(), targets, weights, folds)
    tasks = [
        (column, fold) for column in range(targets.shape[1]) for fold in range(min(FOLDS, count))
    ]
    fitted = np.empty_like(targets)
    for (column, fold), found in zip(
        tasks, backend.map(f"Cross-fitting the {role}", _fit_fold, tasks, job), strict=True
    ):
        fitted[folds == fold, column] = found
    if not np.isfinite(fitted).all():
        raise InputError(f"nuisance_model predicts blank or infinite values of the {role}.")
    return fitted
