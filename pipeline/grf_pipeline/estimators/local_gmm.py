"""Any moment under uniform, kernel or nearest-neighbour weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from pydantic import Field

from grf_kernels.arrays import Floats
from grf_pipeline.errors import InputError, checked, fields_of
from grf_pipeline.estimators.base import Estimator
from grf_pipeline.estimators.inputs import build_sample
from grf_pipeline.feedback import warn
from grf_pipeline.inference.columns import as_terms
from grf_pipeline.inference.instruments import Instrument
from grf_pipeline.inference.population import Population
from grf_pipeline.moments import make_moment
from grf_pipeline.moments.base import Moment
from grf_pipeline.outputs.estimates import interval_of
from grf_pipeline.solvers.base import Equations, Solution, Status, standardise
from grf_pipeline.tables.columns import as_frame
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.bandwidth import cross_validate
from grf_pipeline.weightings.base import Queries, Weighting
from grf_pipeline.weightings.distance import DistanceWeighting, Kernel
from grf_pipeline.weightings.uniform import UniformWeighting

Width = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_USED_BY = {"kernel": ("kernel", "knn"), "bandwidth": ("kernel",), "n_neighbors": ("knn",)}


def _as_controls(frame: pd.DataFrame) -> pd.DataFrame:
    """Covariates of any kind as regressors. Blanks get a level of their own."""
    terms = as_terms(frame.loc[:, frame.nunique() > 1])
    blanks = terms.isna()
    blanks = blanks.iloc[:, np.sort(np.unique(blanks, axis=1, return_index=True)[1])]
    return terms.fillna(0).join(blanks.loc[:, blanks.any()].add_suffix(" is blank"))


@dataclass(kw_only=True, eq=False, repr=False)
class LocalSettings:
    weighting: Literal["uniform", "kernel", "knn"] = "uniform"
    kernel: Kernel | None = None  # by default Epanechnikov, or equal weights for knn
    bandwidth: Width | Sequence[Width] | None = None  # in the covariates' units
    n_neighbors: Annotated[int, Field(ge=1)] | None = None
    small_sample: bool = True  # HC1 and its clustered form; otherwise HC0


@dataclass(kw_only=True, eq=False, repr=False)
class LocalGMM(LocalSettings, Estimator):
    """`moment` is a name, an object from `grf_pipeline.moments`, or a function ψ.

    A bandwidth or a number of neighbours that is not given is cross-validated. Under uniform
    weights X may be None, and a regression or an effect without `regressors` adjusts for X.
    """

    moment: Any = field(kw_only=False)

    def make_moment(self) -> Moment:
        return make_moment(self.moment)

    def _settings(self) -> LocalSettings:
        settings = checked(LocalSettings, fields_of(self, LocalSettings))
        for key, weightings in _USED_BY.items():
            if getattr(settings, key) is not None and settings.weighting not in weightings:
                raise InputError(
                    f"{key} has no effect under {settings.weighting} weights. Remove it."
                )
        return settings

    def _arrange(self, moment: Moment, X: Any, given: dict[str, Any]) -> Sample:
        if self._settings().weighting != "uniform":
            return build_sample(moment, X, given)
        if moment.uses_points:
            raise InputError(
                f'Under uniform weights, use the moment "linear", not {moment.name!r}.'
            )
        if X is not None and as_frame(X, "x").shape[1] and not moment.forest_only:
            if moment.effects and "regressors" not in given:
                controls = _as_controls(as_frame(X, "x"))
                given = given | ({"regressors": controls} if controls.shape[1] else {})
            elif moment.regression and "regressors" not in given:
                given = given | {"regressors": as_frame(X, "x")}
            elif "treatment" in given and "regressors" not in given:
                warn("Uniform weights ignore the covariates. To adjust for them, pass regressors.")
        return build_sample(moment, None, given)

    def _check(self, moment: Moment, sample: Sample) -> LocalSettings:
        settings, names = self._settings(), sample.covariates.names
        if moment.forest_only:
            raise InputError(f'The {moment.name} moment needs weighting = "forest".')
        if sample.controls:
            raise InputError("Only forests centre on controls. Pass them as regressors instead.")
        if settings.weighting != "uniform" and not names:
            raise InputError(f"{settings.weighting} weights need covariates, and there are none.")
        sample.covariates.require_complete(sample.covariates.values())
        if (settings.n_neighbors or 0) > len(sample):
            raise InputError(
                f"n_neighbors = {settings.n_neighbors} exceeds the {len(sample)} rows."
            )
        if np.size(settings.bandwidth or 1) not in (1, len(names)):
            raise InputError(f"bandwidth needs one number, or one for each of {names}.")
        return settings

    def _fit_weighting(self, moment: Moment, sample: Sample) -> tuple[Weighting, Equations]:
        settings, equations = self._check(moment, sample), moment.equations(sample)
        if settings.weighting == "uniform":
            return UniformWeighting(sample, settings.small_sample), equations
        points, nearest = sample.covariates.values(), settings.weighting == "knn"
        scale = settings.bandwidth or standardise(points)[2]
        weighting = DistanceWeighting(
            sample,
            settings.kernel or ("equal" if nearest else "epanechnikov"),
            np.full(points.shape[1], scale),
            (settings.n_neighbors or 1) if nearest else None,
            settings.small_sample,
        )
        if settings.bandwidth is None and settings.n_neighbors is None:
            weighting = cross_validate(weighting, equations, self.random_state_, self._backend())
        return weighting, equations

    def _solve(self, queries: Queries, errors: bool) -> Solution:
        """A whole sample's weak instrument gets Anderson–Rubin intervals."""
        found, sample = super()._solve(queries, errors), self.sample_
        if self.weighting_.constant and (found.status == Status.WEAK_INSTRUMENT).any():
            found.interval = np.stack(interval_of(found)[1:], axis=-1)
            everyone = Population.of(sample.weights, sample.cluster)
            for k, column in enumerate(
                self.moment_.effect_columns(sample, len(self.parameters_))[0]
            ):
                found.interval[:, column] = Instrument.of(sample, k).two_stage(everyone, "", "")[
                    4:6
                ]
        return found

    def _restore(
        self, moment: Moment, equations: Equations, sample: Sample, state: dict[str, Any]
    ) -> Weighting:
        kind = UniformWeighting if self.weighting == "uniform" else DistanceWeighting
        return kind(sample, small_sample=self.small_sample, **state["weighting"])

    @property
    def bandwidth_(self) -> Floats | None:
        """Each covariate's bandwidth, under kernel weights."""
        return None if self.n_neighbors_ else self.weighting_.state().get("scale")

    @property
    def n_neighbors_(self) -> int | None:
        return self.weighting_.state().get("neighbors")
