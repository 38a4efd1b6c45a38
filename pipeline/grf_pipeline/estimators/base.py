"""The face that every estimator shows. The work is done in `model`."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Self, TypeVar

import numpy as np
import pandas as pd
import scipy.sparse
from pydantic import Field
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, check_random_state

from grf_kernels.arrays import Floats
from grf_pipeline.inference.results import Curve, Table
from grf_pipeline.model.answers import Answers
from grf_pipeline.model.effect_answers import answers_of
from grf_pipeline.model.estimates import diagnostics_table
from grf_pipeline.model.fitted import Model
from grf_pipeline.model.folder import save_model
from grf_pipeline.model.specification import Specification
from grf_pipeline.runtime.backend import count_threads
from grf_pipeline.runtime.cluster import choose_backend
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import checked, fields_of

NOT_STORED = ("client", "moment", "nuisance_model")  # objects; what they produced is stored
AnswersKind = TypeVar("AnswersKind", bound=Answers)


@dataclass(kw_only=True, eq=False, repr=False)
class RunSettings:
    random_state: Annotated[int, Field(ge=0)] | None = 0  # None draws one, as in scikit-learn
    n_jobs: int | None = None
    client: Any = None


@dataclass(kw_only=True, eq=False, repr=False)
class Estimator(RunSettings, BaseEstimator, ABC, Generic[AnswersKind]):
    """Methods that take X answer for the training rows, out of bag, when it is left out."""

    @abstractmethod
    def _specify(self, **shared: Any) -> Specification: ...

    def _context(self) -> Context:
        n_jobs = checked(RunSettings, fields_of(self, RunSettings)).n_jobs
        return Context(choose_backend(n_jobs, self.client), threads=count_threads(n_jobs))

    def _adopt(self, model: Model) -> Self:
        self._fitted = model
        self._current: tuple[Any, Any] = None, None  # where work runs, and the answers there
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    @property
    def _model(self) -> Model:
        check_is_fitted(self)
        return self._fitted

    @property
    def _answers(self) -> AnswersKind:
        """They are kept until `n_jobs` or `client` changes."""
        model, place = self._model, (self.n_jobs, self.client)
        if self._current[0] != place:
            self._current = place, answers_of(model, self._context())
        return self._current[1]

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        treatment: Any = None,
        instrument: Any = None,
        regressors: Any = None,
        event: Any = None,
        controls: Any = None,
        cluster: Any = None,
        sample_weight: Any = None,
        outcome_hat: Any = None,
        treatment_hat: Any = None,
        instrument_hat: Any = None,
    ) -> Self:
        """Fit on covariates X (n, p) and outcomes y. A `*_hat` is a known E[· | X].

        `controls` join X in the centring only: they may confound, but modify no estimate.
        """
        given = {
            "outcome": y,
            "treatment": treatment,
            "instrument": instrument,
            "regressors": regressors,
            "event": event,
            "controls": controls,
            "cluster": cluster,
            "sample_weight": sample_weight,
            "outcome_hat": outcome_hat,
            "treatment_hat": treatment_hat,
            "instrument_hat": instrument_hat,
        }
        self._adopt(specify(self).fit_tables(X, given, self._context()))
        self._answers.warn_of(self._answers.design_checks)
        return self

    def predict(self, X: Any = None) -> Floats:
        """Estimates: (queries) for one parameter, else (queries, len(`parameters_`))."""
        return _narrow(self._answers.solution(X, errors=False).estimate)

    def estimate(self, X: Any = None) -> pd.DataFrame:
        """Estimates with standard errors and 95% intervals, a row per query and parameter."""
        table = self._answers.labelled(self._answers.table, X)
        self._answers.warn_of(self._answers.checks if X is None else ())
        return table

    def diagnostics(self, X: Any = None) -> pd.DataFrame:
        """A row per query. With instruments: first_stage_f, and j_statistic and j_p_value."""
        return self._answers.labelled(diagnostics_table, X)

    def cdf(self, values: Any, X: Any = None) -> Floats:
        """P(Y ≤ value | x) under the same weights: (queries, values)."""
        return self._answers.cdf(values, X)

    def along(self, covariate: str, values: Any = None) -> Curve:
        """Estimates as one covariate runs over `values`, with the others at their medians.

        By default it runs from its 2.5th percentile to its 97.5th, or over its commonest levels.
        """
        return self._answers.along(covariate, values)

    def diagnose(self, X: Any = None) -> Table:
        """Checks of the fit, and of the query rows X if given. Each concern is also a warning."""
        return self._answers.diagnose(X)

    def weight_blocks(self, X: Any = None) -> Iterator[scipy.sparse.csr_array]:
        """`weights` for consecutive blocks of queries, in bounded memory."""
        return self._model.weighting.weights(self._answers.queries(X), self._answers.context)

    def weights(self, X: Any = None) -> scipy.sparse.csr_array:
        """α, (queries, training rows), with rows summing to 1. Solves use α × sample weight."""
        return scipy.sparse.vstack(list(self.weight_blocks(X)), format="csr")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a folder, which `load` reads."""
        save_model(self._model, os.fspath(path))

    def _nuisance(self, role: str) -> Floats:
        if role not in self._model.sample.nuisances:
            raise AttributeError(f"This fit did not centre the {role}.")
        return _narrow(self._model.sample.nuisances[role])

    outcome_hat_ = property(lambda self: self._nuisance("outcome"), doc="E[Y | X], as used.")
    treatment_hat_ = property(lambda self: self._nuisance("treatment"), doc="E[W | X], as used.")
    instrument_hat_ = property(lambda self: self._nuisance("instrument"), doc="E[Z | X], as used.")
    parameters_ = property(lambda self: self._model.parameters, doc="The estimates' names.")
    baseline_ = property(lambda self: self._model.baseline, doc="The baseline arm, or None.")
    random_state_ = property(lambda self: self._model.seed, doc="The seed, given or drawn.")

    @property
    def n_features_in_(self) -> int:
        """The number of covariates."""
        return len(self._model.sample.covariates.names)

    @property
    def feature_names_in_(self) -> Any:
        """The covariates' names, if they came with any."""
        if not self._model.sample.covariates.named:
            raise AttributeError("The covariates came without names.")
        return np.array(self._model.sample.covariates.names, object)

    def __sklearn_clone__(self) -> Self:
        """Clones share the Dask client, which cannot be copied."""
        return type(self)(**self.get_params(deep=False))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"client": None, "_current": (None, None)}


def specify(estimator: Estimator[Any]) -> Specification:
    """What an estimator's parameters describe, checked."""
    seed = checked(RunSettings, fields_of(estimator, RunSettings)).random_state
    parameters = fields_of(estimator, type(estimator))
    return estimator._specify(
        estimator=type(estimator).__name__,
        options={key: value for key, value in parameters.items() if key not in NOT_STORED},
        seed=int(check_random_state(None).randint(2**31)) if seed is None else seed,
    )


def _narrow(table: Floats) -> Floats:
    return (table[:, 0] if table.shape[1] == 1 else table).copy()
