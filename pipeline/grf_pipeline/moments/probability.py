"""Class probabilities: ψ = 1{Y = class} − θ. Its splits are those of Gini impurity."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.linalg

from grf_pipeline.moments.base import MOST_COLUMNS, Moment
from grf_pipeline.solvers.mean import MeanEquations
from grf_pipeline.tables.columns import Columns, indicators
from grf_pipeline.tables.sample import Sample


@dataclass(kw_only=True, eq=False)
class Probability(Moment):
    name = "probability"
    refinable = True

    def encode(self, role: str, frame: pd.DataFrame) -> Columns:
        return indicators(frame, role, MOST_COLUMNS)

    def equations(self, sample: Sample) -> MeanEquations:
        classes = sample.roles["outcome"]
        # Indicators sum to 1, so a rotation drops one of them and keeps every split's gain.
        contrasts = scipy.linalg.helmert(len(classes.names)).T[np.argmax(classes.values, axis=1)]
        return MeanEquations(classes.values, sample.weights, classes.names, split_on=contrasts)
