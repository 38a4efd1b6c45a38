"""The user's own scikit-learn model as a learner of nuisances."""

import itertools
import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.utils.validation import has_fit_parameter

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.learners.base import Learner, OutOfFold, Problem, shuffled_units
from grf_pipeline.runtime.backend import Shared
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.runtime.user_code import pack

FOLDS = 5


@dataclass(frozen=True, eq=False)
class _Folds(Shared):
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


def _fit_fold(task: tuple[int, int], job: _Folds) -> Floats:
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


@dataclass(frozen=True)
class CrossFit(Learner):
    """Five-fold predictions. A cluster stays in one fold."""

    model: Any

    def __post_init__(self) -> None:
        if not hasattr(self.model, "get_params") or isinstance(self.model, type):
            raise InputError(f"nuisance_model = {self.model!r} is not a scikit-learn estimator.")

    def fit(self, problem: Problem, context: Context) -> OutOfFold:
        sample, model = problem.sample, clone(self.model)
        for key, value in model.get_params().items():
            if key.endswith("random_state") and value is None:
                model.set_params(**{key: problem.seed % 2**32})
        targets = sample.roles["outcome"].values
        folds = shuffled_units(sample, problem.seed, FOLDS) % FOLDS
        weights = None if sample.sample_weight is None else sample.weights
        job = _Folds(pack(model), sample.covariates.features(), targets, weights, folds)
        tasks = list(itertools.product(range(targets.shape[1]), range(folds.max() + 1)))
        fits = context.map(_fit_fold, tasks, job, label=f"Cross-fitting the {problem.name}")
        fitted = np.empty_like(targets)
        for (column, fold), predictions in zip(tasks, fits, strict=True):
            fitted[folds == fold, column] = predictions
        return OutOfFold(fitted)
