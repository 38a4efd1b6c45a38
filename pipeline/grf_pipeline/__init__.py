"""Generalized Random Forests, and the same moments under other weightings."""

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
