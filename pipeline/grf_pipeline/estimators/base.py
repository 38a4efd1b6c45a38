"""The face that every estimator shows. The work is done in `model`."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Self, TypeVar, cast

import numpy as np
import pandas as pd
import scipy.sparse
from pydantic import Field
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, check_random_state

from grf_kernels.arrays import Floats
from grf_pipeline.inference.results import Curve, Table
from grf_pipeline.model.answers import Answers
from grf_pipeline.model.answers_of import answers_of
from grf_pipeline.model.estimates import diagnostics_table, narrowed
from grf_pipeline.model.fitted import Model
from grf_pipeline.model.folder import save_model
from grf_pipeline.model.specification import Specification
from grf_pipeline.runtime.backend import count_threads
from grf_pipeline.runtime.cluster import choose_backend, default_client
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.docstrings import Documented
from grf_pipeline.runtime.errors import checked, fields_of
from grf_pipeline.scoring.scorer import WholeScorer
from grf_pipeline.tables.row_labels import is_lazy

NOT_STORED = ("client", "moment", "nuisance_model")  # objects; what they produced is stored
AnswersKind = TypeVar("AnswersKind", bound=Answers)


@dataclass(kw_only=True, eq=False, repr=False)
class RunSettings:
    """The parameters that every estimator takes: its seed, and where its work runs."""

    random_state: Annotated[int, Field(ge=0)] | None = 0
    n_jobs: int | None = None
    client: Any = None


@dataclass(kw_only=True, eq=False, repr=False)
class Estimator(RunSettings, BaseEstimator, Documented, ABC, Generic[AnswersKind]):
    """A moment under a weighting, with scikit-learn's conventions.

    The examples of its methods continue that of any subclass, which defines `X` and `model`.
    """

    @abstractmethod
    def _specify(self, **shared: Any) -> Specification: ...

    def _context(self, client: Any = None) -> Context:
        n_jobs = checked(RunSettings, fields_of(self, RunSettings)).n_jobs
        return Context(choose_backend(n_jobs, self.client or client), threads=count_threads(n_jobs))

    def _adopt(self, model: Model) -> Self:
        self._fitted = model
        self._current: tuple[Any, Any] = None, None  # where work runs, and the scorer there
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    @property
    def _model(self) -> Model:
        check_is_fitted(self)
        return self._fitted

    @property
    def _scorer(self) -> WholeScorer:
        """It is kept until `n_jobs` or `client` changes."""
        model, place = self._model, (self.n_jobs, self.client)
        if self._current[0] != place:
            self._current = place, WholeScorer(answers_of(model, self._context()))
        return self._current[1]

    @property
    def _answers(self) -> AnswersKind:
        return cast(AnswersKind, self._scorer.answers)

    def _rows(self, X: Any) -> Any:
        """A row of counts has its twins among the training rows, so it is treated as new."""
        counted = self._model.counted
        return counted.as_table(self._model.sample.covariates) if X is None and counted else X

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
        frequency: Any = None,
        fixed_effects: Any = None,
        outcome_hat: Any = None,
        treatment_hat: Any = None,
        instrument_hat: Any = None,
    ) -> Self:
        """Fit to the training rows.

        The class's own help says which of `treatment`, `instrument`, `regressors` and `event` it
        takes. Any other is refused. pandas inputs are aligned on their index.

        Parameters
        ----------
        X : array or table of shape (n, covariates)
            The covariates, by which the estimate may vary: an array, or a pandas, Dask, Arrow or
            polars table. A forest takes numbers, categories, dates and blanks.
        y : array of shape (n,) or (n, outcomes)
            The outcome Y. For survival, the time until the event or the censoring.
        treatment : array of shape (n,) or (n, treatments), optional
            The treatment W: 0 or 1, a dose, or for several arms each row's label.
        instrument : array of shape (n,) or (n, instruments), optional
            The instruments Z, which move the treatment and affect the outcome in no other way.
        regressors : array or table, optional
            Exogenous columns that each get a coefficient in the local model.
        event : array of shape (n,), optional
            1 if the event was seen at time y, and 0 if the row was censored then.
        controls : array or table, optional
            Columns that may confound, but by which the estimate does not vary. They join X in
            the centring only, where a forest subtracts nuisances such as E[Y | X].
        {cluster and sample_weight}
        frequency : array of shape (n,), optional
            How many observations each row stands for. The fit is that of the expanded table.
            Estimates keep a line for each row, while scores and α have one for each observation.
        fixed_effects : array or table, optional
            Columns of labels whose levels are absorbed, in a causal, instrumental or linear
            model. Without a `cluster`, errors are clustered by the finest one that has 50 levels.
        outcome_hat : float or array, optional
            E[Y | X], if you know it. A forest that centres estimates it otherwise.
        treatment_hat : float, array or dict, optional
            E[W | X], likewise. In a trial, this is the probability of treatment. For several
            arms, give a dict or a table by the arms' names, or columns in their sorted order.
        instrument_hat : float or array, optional
            E[Z | X], likewise.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        InputError
            If the data or the parameters cannot be used.

        Examples
        --------
        >>> from grf_pipeline import CausalForest
        {example trial}
        >>> school = random.integers(100, size=n)
        >>> trial = CausalForest(n_estimators=100)
        >>> trial.fit(X, y, treatment=treated, treatment_hat=0.5, cluster=school)
        CausalForest(n_estimators=100)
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
            "frequency": frequency,
            "fixed_effects": fixed_effects,
            "outcome_hat": outcome_hat,
            "treatment_hat": treatment_hat,
            "instrument_hat": instrument_hat,
        }
        return self._fit(X, given)

    def _fit(self, X: Any, given: dict[str, Any]) -> Self:
        context = self._context(
            default_client() if is_lazy(X) or is_lazy(given["outcome"]) else None
        )
        self._adopt(specify(self).fit_tables(X, given, context))
        self._answers.warn_of(self._answers.design_checks)
        return self

    def predict(self, X: Any = None) -> Floats:
        """The estimate for each row, without standard errors.

        Parameters
        ----------
        {X}

        Returns
        -------
        ndarray of shape (rows,) or (rows, parameters)
            With several parameters, a column for each of `parameters_`. A row that has no
            estimate is NaN, and a warning says why.

        Examples
        --------
        >>> len(model.predict(X[:3])), len(model.predict())
        (3, 1000)
        """
        return narrowed(self._answers.solution(self._rows(X), errors=False).estimate)

    def estimate(self, X: Any = None) -> pd.DataFrame:
        """The estimate for each row, with its standard error and 95% interval.

        Parameters
        ----------
        {X}

        Returns
        -------
        DataFrame
            A line for each row and parameter, under the index of the rows. Its columns are
            `row`, `parameter`, `estimate`, `std_error`, `ci_low`, `ci_high` and `status`, and
            with named arms `baseline`. A status other than "ok" says why a value is missing or
            in doubt.

        Examples
        --------
        >>> table = model.estimate(X[:3])
        >>> table[table.ci_low > 0].columns[:6].tolist()
        ['row', 'parameter', 'estimate', 'std_error', 'ci_low', 'ci_high']
        """
        table = self._answers.labelled(self._answers.tabulate, self._rows(X))
        self._answers.warn_of(self._answers.checks if X is None else ())
        return table

    def diagnostics(self, X: Any = None) -> pd.DataFrame:
        """The tests of the instruments at each row. For checks of the whole fit, see `diagnose`.

        Parameters
        ----------
        {X}

        Returns
        -------
        DataFrame
            A line for each `row`. Instruments add `first_stage_f`. More instruments than
            treatments add Hansen's `j_statistic` and its `j_p_value`.

        Examples
        --------
        >>> model.diagnostics(X[:3]).row.tolist()
        [0, 1, 2]
        """
        return self._answers.labelled(diagnostics_table, self._rows(X))

    def cdf(self, values: Any, X: Any = None) -> Floats:
        """The outcome's distribution function, P(Y ≤ value | X = x), under the fit's weights.

        It needs a single outcome that is numeric and not censored.

        Parameters
        ----------
        values : float or array
            Where to evaluate it.
        {X}

        Returns
        -------
        ndarray of shape (rows, values)
            The probabilities.

        Examples
        --------
        >>> from grf_pipeline import QuantileForest
        >>> ages = QuantileForest(n_estimators=50).fit(X, X.age)
        >>> ages.cdf([30, 50], pd.DataFrame({"age": [40], "urban": [1]})).round().tolist()
        [[0.0, 1.0]]
        """
        return self._answers.cdf(values, self._rows(X))

    def along(self, covariate: str, values: Any = None) -> Curve:
        """Estimates along one covariate, with the others at their medians or commonest levels.

        Parameters
        ----------
        covariate : str
            Its name. The columns of an array are named "x0", "x1" and so on.
        values : array, optional
            Its values. By default, up to 40 of its quantiles from 2.5% to 97.5%, or a
            category's 20 commonest levels.

        Returns
        -------
        Curve
            An estimate and an interval for each value and parameter.

        Examples
        --------
        >>> model.along("age", [30, 50]).to_frame().value.unique().tolist()
        [30.0, 50.0]
        """
        return self._answers.along(covariate, values)

    def diagnose(self, X: Any = None) -> Table:
        """Check the whole fit. Each concern is also issued as an `EstimationWarning`.

        As far as they apply, the checks cover overlap, balance, weak instruments, clusters,
        sample weights, trees that never split and Monte Carlo error.

        Parameters
        ----------
        X : array or table of shape (rows, covariates), optional
            New rows, to check also for extrapolation.

        Returns
        -------
        Table
            A row for each `check`, with its `value` and a `verdict` of "ok" or "concern".

        Examples
        --------
        >>> model.diagnose(X[:3]).to_frame().verdict.iloc[-1]  # none lies outside the data
        'ok'
        """
        return self._answers.diagnose(X)

    def weight_blocks(self, X: Any = None) -> Iterator[scipy.sparse.csr_array]:
        """The rows of `weights`, a few at a time, so that they need not all fit in memory.

        Parameters
        ----------
        {X}

        Returns
        -------
        iterator of scipy.sparse.csr_array
            Consecutive blocks of rows, each with a column for every training row.

        Examples
        --------
        >>> sum(block.shape[0] for block in model.weight_blocks(X[:3]))
        3
        """
        return self._answers.weight_blocks(self._rows(X))

    def weights(self, X: Any = None) -> scipy.sparse.csr_array:
        """The weight α that each training row has in each estimate.

        The moment is solved under α × `sample_weight`. An adaptive fit adds its trend to that.

        Parameters
        ----------
        {X}

        Returns
        -------
        scipy.sparse.csr_array of shape (rows, training rows)
            Each row sums to 1, unless no training row has weight there.

        Examples
        --------
        >>> alpha = model.weights(X[:3])
        >>> alpha.shape, alpha.sum(axis=1).round(3).tolist()
        ((3, 1000), [1.0, 1.0, 1.0])
        """
        return scipy.sparse.vstack(list(self.weight_blocks(X)), format="csr")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to a folder, which `load` opens.

        The folder holds the training data, so share it as you would share those.

        Parameters
        ----------
        path : str or path-like
            The folder, or its URL. A model that is already there is replaced.

        Examples
        --------
        >>> from grf_pipeline import load
        >>> model.save("model")
        >>> load("model").parameters_ == model.parameters_
        True
        """
        save_model(self._model, os.fspath(path))

    def _nuisance(self, role: str) -> Floats:
        if role not in self._model.sample.nuisances:
            raise AttributeError(f"This fit did not centre the {role}.")
        return narrowed(self._answers.nuisance(role))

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
