"""Generalized Random Forests, and the same moments under other weightings.

For the effect of a treatment, start with `help(CausalForest)`. Every estimator follows
scikit-learn's conventions: set its parameters, call `fit`, then ask for results.
"""

from grf_pipeline.estimators.build import load
from grf_pipeline.estimators.forests import (
    CausalForest,
    CausalSurvivalForest,
    InstrumentalForest,
    LinearModelForest,
    MomentForest,
    MultiArmCausalForest,
    ProbabilityForest,
    QuantileForest,
    RegressionForest,
    SurvivalForest,
)
from grf_pipeline.estimators.local_gmm import LocalGMM
from grf_pipeline.moments.custom import CustomMoment
from grf_pipeline.runtime.errors import EstimationWarning, InputError

__all__ = [
    "CausalForest",
    "CausalSurvivalForest",
    "CustomMoment",
    "EstimationWarning",
    "InputError",
    "InstrumentalForest",
    "LinearModelForest",
    "LocalGMM",
    "MomentForest",
    "MultiArmCausalForest",
    "ProbabilityForest",
    "QuantileForest",
    "RegressionForest",
    "SurvivalForest",
    "load",
]
