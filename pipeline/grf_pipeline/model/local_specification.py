"""The fit of a moment under uniform, kernel or nearest-neighbour weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pandas as pd

from grf_pipeline.learners.base import MAIN, Problem
from grf_pipeline.learners.local import LocalLearner, LocalSettings
from grf_pipeline.model.fitted import Model
from grf_pipeline.model.inputs import build_sample
from grf_pipeline.model.partitioning import ToArguments
from grf_pipeline.model.specification import Specification
from grf_pipeline.runtime.cautions import Caution
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.linear import LinearEquations
from grf_pipeline.tables.columns import as_frame
from grf_pipeline.tables.features import as_terms
from grf_pipeline.tables.fixed_effects import FixedEffects
from grf_pipeline.tables.partitions import PartitionedTable
from grf_pipeline.tables.pooled_sample import pooled_sample
from grf_pipeline.tables.row_labels import is_lazy
from grf_pipeline.tables.sample import Sample
from grf_pipeline.tables.whole_table import WholeTable
from grf_pipeline.weightings.forest.growth import Grower
from grf_pipeline.weightings.forest.settings import (
    PAPER_ROWS,
)

_USED_BY = {"kernel": ("kernel", "knn"), "bandwidth": ("kernel",), "n_neighbors": ("knn",)}


def _as_controls(frame: pd.DataFrame, context: Context) -> pd.DataFrame:
    """Covariates of any kind as regressors. Blanks get a level of their own."""
    terms = as_terms(frame.loc[:, frame.nunique() > 1], context.warn)
    blanks = terms.isna()
    blanks = blanks.iloc[:, np.sort(np.unique(blanks, axis=1, return_index=True)[1])]
    return terms.fillna(0).join(blanks.loc[:, blanks.any()].add_suffix(" is blank"))


@dataclass(frozen=True, kw_only=True)
class LocalSpecification(Specification):
    settings: LocalSettings

    def __post_init__(self) -> None:
        weighting, name = self.settings.weighting, self.moment.name
        for key, weightings in _USED_BY.items():
            if getattr(self.settings, key) is not None and weighting not in weightings:
                raise InputError(f"{key} has no effect under {weighting} weights. Remove it.")
        if weighting == "uniform" and self.moment.uses_points:
            raise InputError(f'Under uniform weights, use the moment "linear", not {name!r}.')
        if self.moment.forest_only:
            raise InputError(f'The {name} moment needs weighting = "forest".')

    def _regressors(self, X: Any, given: Mapping[str, Any], context: Context) -> Any:
        """Uniform weights can adjust for the covariates only as regressors."""
        if X is None or given.get("regressors") is not None:
            return given.get("regressors")
        if not (frame := as_frame(X, "x")).shape[1]:
            return None
        if self.moment.strategy:
            return controls if (controls := _as_controls(frame, context)).shape[1] else None
        if given.get("treatment") is not None and not self.moment.regression:
            context.warn(
                Caution(
                    "covariates_ignored",
                    "Uniform weights ignore the covariates. To adjust for them, pass regressors.",
                )
            )
        return frame if self.moment.regression else None

    def sample(self, X: Any, given: Mapping[str, Any], context: Context) -> Sample:
        if (settings := self.settings).weighting == "uniform":
            X, given = None, {**given, "regressors": self._regressors(X, given, context)}
        sample = build_sample(self.moment, X, given, context)
        names = sample.covariates.names
        if sample.controls:
            raise InputError("Only forests centre on controls. Pass them as regressors instead.")
        if settings.weighting != "uniform" and not names:
            raise InputError(f"{settings.weighting} weights need covariates, and there are none.")
        sample.covariates.require_complete(sample.covariates.values())
        if (neighbors := settings.n_neighbors or 0) > len(sample):
            raise InputError(f"n_neighbors = {neighbors} exceeds the {len(sample)} rows.")
        if np.size(settings.bandwidth or 1) not in (1, len(names)):
            raise InputError(f"bandwidth needs one number, or one for each of {names}.")
        return sample

    def core_sizes(self) -> list[int]:
        return [PAPER_ROWS]

    def why_whole(self) -> str | None:
        weighting = self.settings.weighting
        return None if weighting == "uniform" else f"{weighting} weights search all of them at once"

    def _may_partition(self, given: Mapping[str, Any]) -> bool:
        """A table in memory would gain nothing."""
        return any(map(is_lazy, given.values())) and super()._may_partition(given)

    def _why_not_core(self, sample: Sample) -> str | None:
        if not isinstance(self.moment.equations(sample), LinearEquations):
            return f"The {self.moment.name} moment is not linear. Fit it on a sample."
        return None

    def _rearranged(self, arguments: ToArguments, frame: pd.DataFrame) -> tuple[Any, Any]:
        X, given = arguments(frame)
        return None, {**given, "regressors": self._regressors(X, given, Context(warnings=[]))}

    def fit(self, sample: Sample, context: Context, table: PartitionedTable | None = None) -> Model:
        if "fixed_effects" in sample.roles:
            absorbed = FixedEffects.of(table or WholeTable(sample), context).absorbed()
            sample, table = absorbed.core, table and cast(PartitionedTable, absorbed)
        if table:
            sample = replace(pooled_sample(table, context, centred=True), absorbed=sample.absorbed)
        problem = Problem(Grower(sample, self.seed), self.moment, MAIN)
        predictor, rows = (
            LocalLearner(self.settings).fit(problem, context),
            len(table) if table else None,
        )
        return Model(self.estimator, self.options, predictor, self.seed, None, None, rows, table)
