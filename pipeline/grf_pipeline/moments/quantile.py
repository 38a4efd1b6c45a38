"""Conditional quantiles: ψ = q − 1{Y ≤ θ}."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from grf_pipeline.moments.base import MOST_COLUMNS, Moment
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.quantile import QuantileEquations
from grf_pipeline.tables.sample import Sample

Level = Annotated[float, Field(gt=0, lt=1)]


@dataclass(kw_only=True, eq=False, repr=False)
class QuantileOptions:
    quantiles: Sequence[Level] | Level = (0.1, 0.5, 0.9)
    regression_splits: bool = False  # Meinshausen's forest, which splits on the mean


@dataclass(kw_only=True, eq=False)
class Quantile(QuantileOptions, Moment):
    name = "quantile"
    single = ("outcome",)

    def equations(self, sample: Sample) -> QuantileEquations:
        levels = np.atleast_1d(self.quantiles).tolist()
        if not 0 < len(set(levels)) == len(levels) <= MOST_COLUMNS:
            raise InputError(f"quantiles must be 1 to {MOST_COLUMNS} distinct levels: {levels}.")
        outcome = sample.roles["outcome"].values[:, 0]
        return QuantileEquations(outcome, sample.weights, levels, self.regression_splits)
