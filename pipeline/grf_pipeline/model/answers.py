"""What any model can answer. X is new rows, or None for the training rows, out of bag."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from grf_kernels.arrays import Floats
from grf_pipeline.inference import diagnostics
from grf_pipeline.inference.results import Curve, Table
from grf_pipeline.model import estimates
from grf_pipeline.model.fitted import Model
from grf_pipeline.model.inputs import CONSTANT, or_constant
from grf_pipeline.model.lazy_estimates import estimate_lazily
from grf_pipeline.runtime.backend import lazy_property
from grf_pipeline.runtime.cautions import Caution
from grf_pipeline.runtime.checkpoints import State
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.base import Equations, Solution
from grf_pipeline.solvers.mean import MeanEquations
from grf_pipeline.strategies.design.checks import Check
from grf_pipeline.tables.oddities import warn_of_oddities
from grf_pipeline.tables.row_labels import collected, is_lazy, label_rows, labels_of
from grf_pipeline.tables.sample_weights import Heaviest
from grf_pipeline.weightings.base import Queries, Weighting

POINTS_ALONG, LEVELS_ALONG = 40, 20


def _solved(
    weighting: Weighting, equations: Equations, queries: Queries, context: Context
) -> Floats:
    return weighting.solve(equations, queries, context).estimate


class Answers:
    """A model in a context. What concerns the training rows is computed once."""

    def __init__(self, model: Model, context: Context) -> None:
        self.model, self.sample, self.context = model, model.sample, context
        self._out_of_bag: dict[bool, Solution] = {}  # by whether it has errors

    def points(self, X: Any) -> Floats:
        """New rows' covariates, checked and encoded."""
        if self.model.moment.whole_design and self.sample.covariates.names == [CONSTANT]:
            X = or_constant(self.model.moment, None, len(X))
        points = self.sample.covariates.match(X, self.context.warn)
        self.model.weighting.check(points)
        if self.model.predictor.equations.uses_points:
            self.sample.covariates.require_complete(points)
        return points

    def queries(self, X: Any) -> Queries:
        """With a warning of whatever new rows hold that the training rows did not."""
        if X is None:
            return Queries.training(self.sample)
        points = self.points(X)
        warn_of_oddities(self.sample.covariates, points, self.context.warn)
        return Queries(points=points)

    def out_of_bag(self, errors: bool = False) -> Solution:
        model, kept = self.model, self.context.checkpoints
        errors = errors or True in self._out_of_bag

        def solve() -> State:
            return vars(model.solve(self.queries(None), self.context, errors))

        if errors not in self._out_of_bag:
            fingerprint = model.predictor.equations.fingerprint()
            moment = model.moment.name, model.moment.options(), fingerprint
            data = self.sample.identity(), model.guards and model.guards.learnt
            key = model.weighting.key
            key = key and kept.key(key, model.options, moment, data, errors)
            self._out_of_bag[errors] = Solution(**(kept.remember(key, solve) if key else solve()))
        return self._out_of_bag[errors]

    def warn_of_errors(self) -> None:
        if reason := self.model.predictor.why_no_errors():
            self.context.warn(
                Caution("no_std_error", f"There are no standard errors or intervals: {reason}.")
            )

    def solution(self, X: Any, errors: bool = True) -> Solution:
        """The local solutions as arrays, with a warning for those that lack or are in doubt."""
        queries = self.queries(X)
        if errors:
            self.warn_of_errors()
        if X is None:
            solution = self.out_of_bag(errors)
        else:
            solution = self.model.solve(queries, self.context, errors)
        estimates.warn_of_status(estimates.count_status(solution), self.context.warn)
        return solution

    @property
    def tabulate(self) -> Callable[[Solution], pd.DataFrame]:
        """Makes the table of estimates. It holds nothing else, so that it can go to a task."""
        names: dict[str, Any] = {
            "parameters": self.model.parameters,
            "baseline": self.model.baseline,
        }
        return functools.partial(estimates.estimates_table, **names)

    def labelled(self, make: Callable[[Solution], pd.DataFrame], X: Any) -> pd.DataFrame:
        """A table of the solutions at X, under the index of its rows."""
        if is_lazy(X) and hasattr(X, "columns"):
            self.warn_of_errors()
            return estimate_lazily(X, Answers, replace(self.model, table=None, index=None), make)
        table = make(self.solution(X := collected(X)))
        return label_rows(table, self.model.index if X is None else labels_of(X))

    def at_queries(self, function: Callable[[Queries, Context], Any], X: Any) -> Any:
        """An array with a line for each row."""
        return function(self.queries(X), self.context)

    def nuisance(self, role: str) -> Floats:
        return self.sample.nuisances[role]

    def weights(self, queries: Queries, context: Context) -> Iterator[scipy.sparse.csr_array]:
        return self.model.weighting.weights(queries, context)

    def weight_blocks(self, X: Any) -> Iterator[scipy.sparse.csr_array]:
        return self.weights(self.queries(X), self.context)

    def under_weights(self, equations: Equations, X: Any) -> Floats:
        """The solutions of other equations under the same α."""
        return self.at_queries(functools.partial(_solved, self.model.weighting, equations), X)

    def cdf(self, values: Any, X: Any) -> Floats:
        outcomes = self.sample.as_observed().roles["outcome"]
        if outcomes.labels or len(outcomes.names) > 1 or "event" in self.sample.roles:
            raise InputError("A distribution function needs a single, numeric, uncensored outcome.")
        below = (outcomes.values <= np.asarray(values, float).ravel()).astype(float)
        return self.under_weights(MeanEquations(below, self.sample.weights), X)

    def along(self, covariate: str, values: Any = None) -> Curve:
        covariates = self.sample.covariates
        column = covariates.position(covariate)
        if values is not None:
            values = covariates.read(column, pd.Series(values, name=covariate), self.context.warn)
        elif covariates.is_category[column]:
            values = covariates.commonest(column)[:LEVELS_ALONG]
        else:
            levels = np.linspace(0.025, 0.975, POINTS_ALONG)
            values = np.unique(covariates.quantiles(column, levels))
        points = np.tile(covariates.typical(), (len(values), 1))
        points[:, column] = values
        table = self.tabulate(self.model.solve(Queries(points), self.context, errors=True))
        table = table.rename(columns={"parameter": "term", "row": "value"})
        table["value"] = [covariates.show(column, x) for x in points[table["value"], column]]
        if covariates.kinds[column] == "date":
            table["value"] = pd.to_datetime(table["value"], format="ISO8601")
        return Curve(table[["term", "value", *table.columns[2:]]], covariate, "estimate")

    def _check_design(self) -> Iterator[Check]:
        if self.sample.cluster is not None:
            yield diagnostics.clusters(len(np.unique(self.sample.cluster[self.sample.weights > 0])))
        if heaviest := self._heaviest():
            yield diagnostics.heaviest_row(heaviest)

    def _heaviest(self) -> Heaviest | None:
        weights = self.sample.sample_weight
        return None if weights is None else Heaviest.of(weights)

    def _check_results(self) -> Iterator[Check]:
        yield from ()

    @lazy_property
    def design_checks(self) -> list[Check]:
        """Those that need no estimates, and so are made by every fit."""
        return list(self._check_design())

    @lazy_property
    def checks(self) -> list[Check]:
        """Also those that take more work, and so wait for the first table of results."""
        return [*self.design_checks, *self._check_results()]

    def warn_of(self, checks: Iterable[Check]) -> None:
        for check in checks:
            if check.concern:
                self.context.warn(check.concern)

    def diagnose(self, X: Any = None) -> Table:
        checks = list(self.checks)
        if X is not None and (points := self.queries(X).points) is not None:
            outside = self.sample.covariates.outside(points).sum()
            checks.append(diagnostics.outside_range(outside, len(points)))
        self.warn_of(checks)
        verdicts = [(c.name, float(c.value), "concern" if c.concern else "ok") for c in checks]
        return Table(pd.DataFrame(verdicts, columns=["check", "value", "verdict"]))
