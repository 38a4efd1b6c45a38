"""Fit a moment under uniform, kernel or nearest-neighbour weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from grf_pipeline.learners.base import Learner, Problem
from grf_pipeline.learners.predictors import LocalPredictor
from grf_pipeline.moments.base import Moment
from grf_pipeline.runtime.context import Context
from grf_pipeline.solvers.base import standardise
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.bandwidth import cross_validate
from grf_pipeline.weightings.base import Weighting
from grf_pipeline.weightings.distance import DistanceWeighting, Kernel
from grf_pipeline.weightings.uniform import UniformWeighting

Width = Annotated[float, Field(gt=0, allow_inf_nan=False)]


@dataclass(kw_only=True, eq=False, repr=False)
class LocalSettings:
    weighting: Literal["uniform", "kernel", "knn"] = "uniform"
    kernel: Kernel | None = None  # by default Epanechnikov, or equal weights for knn
    bandwidth: Width | Sequence[Width] | None = None  # in the covariates' units
    n_neighbors: Annotated[int, Field(ge=1)] | None = None
    small_sample: bool = True  # HC1 and its clustered form; otherwise HC0


@dataclass(frozen=True)
class LocalLearner(Learner):
    """A bandwidth or a number of neighbours that is not given is cross-validated."""

    settings: LocalSettings

    def fit(self, problem: Problem, context: Context) -> LocalPredictor:
        settings, sample, moment = self.settings, problem.sample, problem.moment
        equations = moment.equations(sample)
        if settings.weighting == "uniform":
            uniform = UniformWeighting(sample, settings.small_sample)
            return LocalPredictor(uniform, moment, equations)
        points, nearest = sample.covariates.values(), settings.weighting == "knn"
        weighting = DistanceWeighting(
            sample,
            settings.kernel or ("equal" if nearest else "epanechnikov"),
            np.full(points.shape[1], settings.bandwidth or standardise(points)[2]),
            (settings.n_neighbors or 1) if nearest else None,
            settings.small_sample,
        )
        if settings.bandwidth is None and settings.n_neighbors is None:
            weighting = cross_validate(weighting, equations, problem.seed, context)
        return LocalPredictor(weighting, moment, equations)


def restore_local_predictor(
    sample: Sample, moment: Moment, small_sample: bool, state: dict[str, Any]
) -> LocalPredictor:
    """The inverse of `LocalPredictor.state`."""
    weighting: Weighting = UniformWeighting(sample, small_sample)
    if stored := state["weighting"]:
        shape = stored["kernel"], stored["scale"], stored["neighbors"]
        weighting = DistanceWeighting(sample, *shape, small_sample)
    return LocalPredictor(weighting, moment, moment.equations(sample))
