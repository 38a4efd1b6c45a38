"""Generalized Random Forests, and the same moments under other weightings.

For the effect of a treatment, start with `help(CausalForest)`. Every estimator follows
scikit-learn's conventions: set its parameters, call `fit`, then ask for results.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from grf_pipeline.estimators.build import load
    from grf_pipeline.estimators.designs import DiscontinuityForest, PanelForest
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
    "DiscontinuityForest",
    "EstimationWarning",
    "InputError",
    "InstrumentalForest",
    "LinearModelForest",
    "LocalGMM",
    "MomentForest",
    "MultiArmCausalForest",
    "PanelForest",
    "ProbabilityForest",
    "QuantileForest",
    "RegressionForest",
    "SurvivalForest",
    "load",
]
# Estimators need Numba, pandas and scikit-learn, so each name is imported when it is first used.
_HOMES = dict.fromkeys(__all__, "estimators.forests") | {
    "CustomMoment": "moments.custom",
    "DiscontinuityForest": "estimators.designs",
    "PanelForest": "estimators.designs",
    "EstimationWarning": "runtime.errors",
    "InputError": "runtime.errors",
    "LocalGMM": "estimators.local_gmm",
    "load": "estimators.build",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("grf-pipeline")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
