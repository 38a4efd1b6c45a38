"""Generalized Random Forests, and the same moments under other weightings."""

from grf_pipeline.errors import InputError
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
from grf_pipeline.feedback import EstimationWarning
from grf_pipeline.moments.custom import CustomMoment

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
