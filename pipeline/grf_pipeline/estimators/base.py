"""What every estimator does once it has a moment and a weighting."""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import numpy as np
import pandas as pd
import scipy.sparse
from pydantic import Field
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, check_random_state

from grf_kernels.arrays import Floats
from grf_pipeline.backends.base import Backend, count_threads
from grf_pipeline.backends.cluster import choose_backend
from grf_pipeline.disk import storage
from grf_pipeline.disk.checkpoints import checkpoints
from grf_pipeline.disk.locations import anchor
from grf_pipeline.disk.publish import publishing
from grf_pipeline.errors import InputError, checked, fields_of
from grf_pipeline.estimators.inputs import align_inputs, build_sample
from grf_pipeline.feedback import collecting, warn
from grf_pipeline.inference import diagnostics as checks
from grf_pipeline.inference.results import Curve, Table
from grf_pipeline.moments.base import Moment
from grf_pipeline.outputs import estimates
from grf_pipeline.solvers.base import Equations, Solution
from grf_pipeline.solvers.mean import MeanEquations
from grf_pipeline.tables.oddities import Oddities
from grf_pipeline.tables.row_labels import collected, label_rows, labels_of, store_labels
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries, Weighting

Kept = TypeVar("Kept")
NOT_STORED = ("client", "moment", "nuisance_model")  # objects; what they produced is stored
WITH_ERRORS = "out of bag with errors"
POINTS_ALONG, LEVELS_ALONG = 40, 20


@dataclass(kw_only=True, eq=False, repr=False)
class RunSettings:
    random_state: Annotated[int, Field(ge=0)] | None = 0  # None draws one, as in scikit-learn
    n_jobs: int | None = None
    client: Any = None


@dataclass(kw_only=True, eq=False, repr=False)
class Estimator(RunSettings, BaseEstimator, ABC):
    """Methods that take X answer for the training rows, out of bag, when it is left out."""

    @abstractmethod
    def make_moment(self) -> Moment: ...

    @abstractmethod
    def _check(self, moment: Moment, sample: Sample) -> Any:
        """Refuse settings that cannot work on this sample, and return them resolved."""

    @abstractmethod
    def _fit_weighting(self, moment: Moment, sample: Sample) -> tuple[Weighting, Equations]: ...

    @abstractmethod
    def _restore(
        self, moment: Moment, equations: Equations, sample: Sample, state: dict[str, Any]
    ) -> Weighting: ...

    def _arrange(self, moment: Moment, X: Any, given: dict[str, Any]) -> Sample:
        return build_sample(moment, X, given, count_threads(self.n_jobs))

    def _run_settings(self) -> RunSettings:
        settings = checked(RunSettings, fields_of(self, RunSettings))
        if settings.n_jobs == 0:
            raise InputError("n_jobs = 0 is not valid: give a number of threads, or -1 for all.")
        return settings

    def _backend(self) -> Backend:
        return choose_backend(self._run_settings().n_jobs, self.client)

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
        arguments = {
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
        X, arguments, index = align_inputs(X, arguments)
        self.fit_sample(self.arrange(X, arguments))
        self._index: pd.Index | None = index
        return self

    def arrange(self, X: Any, arguments: dict[str, Any]) -> Sample:
        """The first half of `fit`: check and encode. A caller can then free its large tables."""
        self._run_settings()
        if arguments["outcome"] is None:
            raise InputError("fit requires y to be passed, but the target y is None.")
        given = {key: value for key, value in arguments.items() if value is not None}
        sample = self._arrange(moment := self.make_moment(), X, given)
        self._check(moment, sample)
        return sample

    def fit_sample(self, sample: Sample) -> Self:
        """The second half of `fit`. It warns of whatever the sample itself shows to be amiss."""
        moment, seed = self.make_moment(), self._run_settings().random_state
        self.random_state_ = int(check_random_state(None).randint(2**31)) if seed is None else seed
        self._adopt(moment, *self._fit_weighting(moment, sample))
        _warn_of(self._design_checks())
        return self

    def rehearse(self, X: Any, y: Any, given: dict[str, Any]) -> list[str]:
        """Make the checks of `fit` without fitting, and return the parameters' names."""
        moment = self.make_moment()
        sample = self._arrange(moment, X, given | {"outcome": y})
        self._check(moment, sample)
        return moment.equations(sample).parameters

    def _adopt(self, moment: Moment, weighting: Weighting, equations: Equations) -> None:
        self.moment_, self.weighting_, self.equations_ = moment, weighting, equations
        self.sample_, self.parameters_ = weighting.sample, equations.parameters
        fitted_with = fields_of(self, type(self))
        self._fitted_with = {
            key: value for key, value in fitted_with.items() if key not in NOT_STORED
        }
        self._index = None
        self._remembered = dict[str, Any]()
        covariates = self.sample_.covariates
        self.n_features_in_ = len(covariates.names)
        if hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        if covariates.named:
            self.feature_names_in_: Any = np.array(covariates.names, object)

    def _remember(self, name: str, make: Callable[[], Kept]) -> Kept:
        """Results on the training rows are computed once per fit."""
        check_is_fitted(self, "weighting_")
        if name not in self._remembered:
            self._remembered[name] = make()
        return self._remembered[name]

    def _nuisance(self, role: str) -> Floats:
        if role not in self.sample_.nuisances:
            raise AttributeError(f"This fit did not centre the {role}.")
        return _narrow(self.sample_.nuisances[role])

    outcome_hat_ = property(lambda self: self._nuisance("outcome"), doc="E[Y | X], as used.")
    treatment_hat_ = property(lambda self: self._nuisance("treatment"), doc="E[W | X], as used.")
    instrument_hat_ = property(lambda self: self._nuisance("instrument"), doc="E[Z | X], as used.")

    def queries(self, X: Any) -> Queries:
        """X, checked and encoded. Every method takes the result in place of X."""
        check_is_fitted(self, "weighting_")
        if X is None or isinstance(X, Queries):
            return Queries(rows=np.arange(len(self.sample_))) if X is None else X
        covariates = self.sample_.covariates
        points = covariates.match(X)
        self.weighting_.check(points)
        if self.equations_.uses_points:
            covariates.require_complete(points)
        for message in Oddities(covariates).add(points).warnings():
            warn(message)
        return Queries(points=points)

    def _solve(self, queries: Queries, errors: bool) -> Solution:
        return self.weighting_.solve(
            self.equations_, queries, errors, self._backend(), "Estimating"
        )

    def _solve_out_of_bag(self, errors: bool) -> Solution:
        def solve() -> dict[str, Any]:
            return vars(self._solve(self.queries(None), errors))

        kept = checkpoints()
        if not (grown := getattr(self.weighting_, "key", "")):
            return Solution(**solve())
        state = self.state() | {"weighting": grown, "refinement": None}
        sample = self.sample_.state()
        state["sample"] = sample["roles"], sample["nuisances"]
        return Solution(**kept.remember(kept.key(state, errors), solve))

    def solution(self, X: Any = None, errors: bool = True) -> Solution:
        """The local solutions as arrays. Those of the training rows are computed once."""
        queries = self.queries(X)
        if errors:
            self.warn_of_errors()
        if X is None:
            name = WITH_ERRORS if errors or WITH_ERRORS in self._remembered else "out of bag"
            found = self._remember(name, functools.partial(self._solve_out_of_bag, errors))
        else:
            found = self._solve(queries, errors)
        estimates.warn_of_status(estimates.count_status(estimates.settle_status(found)))
        return found

    def warn_of_errors(self) -> None:
        if reason := self._why_no_errors():
            warn(f"There are no standard errors or intervals: {reason}.")

    def _why_no_errors(self) -> str | None:
        return self.weighting_.why_no_errors()

    def predict(self, X: Any = None) -> Floats:
        """Estimates: (queries) for one parameter, else (queries, len(parameters_))."""
        return _narrow(self.solution(X, errors=False).estimate)

    def estimate(self, X: Any = None) -> pd.DataFrame:
        """Estimates with standard errors and 95% intervals, a row per query and parameter."""
        solution = self.solution(X := collected(X))
        if X is None:
            self._warn_of_checks()
        table = estimates.estimates_table(solution, self.parameters_, self.baseline_)
        return self._labelled(table, X)

    def _labelled(self, table: pd.DataFrame, X: Any) -> pd.DataFrame:
        return label_rows(table, self._index if X is None else labels_of(X))

    @property
    def baseline_(self) -> str | None:
        """The arm against which the others are compared, if arms have names."""
        return self.moment_.baseline_of(self.sample_)

    def diagnostics(self, X: Any = None) -> pd.DataFrame:
        """A row per query. With instruments: first_stage_f, and j_statistic and j_p_value."""
        return self._labelled(estimates.diagnostics_table(self.solution(X := collected(X))), X)

    def cdf(self, values: Any, X: Any = None) -> Floats:
        """P(Y ≤ value | x) under the same weights: (queries, values)."""
        queries, outcomes = self.queries(X), self.sample_.as_observed().roles["outcome"]
        if outcomes.labels or len(outcomes.names) > 1 or "event" in self.sample_.roles:
            raise InputError("A distribution function needs a single, numeric, uncensored outcome.")
        below = (outcomes.values <= np.asarray(values, float).ravel()).astype(float)
        shares = MeanEquations(below, self.sample_.weights)
        return self.weighting_.solve(shares, queries, False, self._backend(), "").estimate

    def along(self, covariate: str, values: Any = None) -> Curve:
        """Estimates as one covariate runs over `values`, with the others at their medians.

        By default it runs from its 2.5th percentile to its 97.5th, or over its commonest levels.
        """
        check_is_fitted(self, "weighting_")
        own = self.sample_.covariates
        column = own.position(covariate)
        if values is not None:
            values = own.read(column, pd.Series(values, name=covariate))
        elif own.kinds[column] == "category":
            values = own.commonest(column)[:LEVELS_ALONG]
        else:
            values = np.unique(own.quantiles(column, np.linspace(0.025, 0.975, POINTS_ALONG)))
        points = np.tile(own.typical(), (len(values), 1))
        points[:, column] = values
        with collecting([]):  # the curve's gaps speak for themselves
            table = self.estimate(Queries(points))
        table = table.rename(columns={"parameter": "term", "row": "value"})
        table["value"] = [own.show(column, value) for value in points[table["value"], column]]
        if own.kinds[column] == "date":
            table["value"] = pd.to_datetime(table["value"], format="ISO8601")
        return Curve(table[["term", "value", *table.columns[2:]]], covariate, "estimate")

    def outside_range(self, X: Any) -> Any:
        """Which rows of X have a covariate beyond its training values."""
        points = self.queries(X).points
        assert points is not None
        return self.sample_.covariates.outside(points)

    def _design_checks(self) -> Iterator[checks.Check]:
        """Those that need no estimates, and so are made by every fit."""
        sample = self.sample_
        if sample.cluster is not None:
            yield checks.clusters(len(np.unique(sample.cluster[sample.weights > 0])))
        if sample.sample_weight is not None:
            yield checks.heaviest_row(sample.sample_weight)

    def _result_checks(self) -> Iterator[checks.Check]:
        """Those that take more work, and so wait for the first table of results."""
        yield from ()

    def _all_checks(self) -> list[checks.Check]:
        return self._remember("checks", lambda: [*self._design_checks(), *self._result_checks()])

    def _warn_of_checks(self) -> None:
        _warn_of(self._all_checks())

    def diagnose(self, X: Any = None) -> Table:
        """Checks of the fit, and of the query rows X if given. Each concern is also a warning."""
        found = list(self._all_checks())
        if X is not None:
            outside = self.outside_range(X)
            found.append(checks.outside_range(outside.sum(), len(outside)))
        _warn_of(found)
        verdicts = [
            (name, float(value), "concern" if concern else "ok") for name, value, concern in found
        ]
        return Table(pd.DataFrame(verdicts, columns=["check", "value", "verdict"]))

    def weight_blocks(self, X: Any = None) -> Iterator[scipy.sparse.csr_array]:
        """`weights` for consecutive blocks of queries, in bounded memory."""
        queries = self.queries(X)
        return self.weighting_.weights(queries, self._backend())

    def weights(self, X: Any = None) -> scipy.sparse.csr_array:
        """α, (queries, training rows), with rows summing to 1. Solves use α × sample weight."""
        return scipy.sparse.vstack(list(self.weight_blocks(X)), format="csr")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a folder, which `load` reads."""
        check_is_fitted(self, "weighting_")
        with publishing(anchor(os.fspath(path), Path()), "model") as (folder, _):
            storage.write_state(folder, self.state())

    def state(self) -> dict[str, Any]:
        """The fitted model as plain values and arrays."""
        return {
            "estimator": type(self).__name__,
            "parameters": self._fitted_with,
            "moment": {"name": self.moment_.name, "options": self.moment_.options()},
            "fingerprint": self.equations_.fingerprint(),
            "sample": self.sample_.state(),
            "weighting": self.weighting_.state(),
            "seed": self.random_state_,
            "index": store_labels(self._index),
        }

    def __sklearn_clone__(self) -> Self:
        """Clones share the Dask client, which cannot be copied."""
        return type(self)(**self.get_params(deep=False))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"client": None, "_remembered": {}}


def _warn_of(found: Iterable[checks.Check]) -> None:
    for check in found:
        if check.concern:
            warn(check.concern)


def _narrow(table: Floats) -> Floats:
    return (table[:, 0] if table.shape[1] == 1 else table).copy()
