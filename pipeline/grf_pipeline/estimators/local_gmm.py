"""Any moment under uniform, kernel or nearest-neighbour weights."""

from dataclasses import dataclass, field
from typing import Any

from grf_kernels.arrays import Floats
from grf_pipeline.estimators.base import Estimator
from grf_pipeline.learners.local import LocalSettings
from grf_pipeline.model.answers import Answers
from grf_pipeline.model.specification import LocalSpecification, Specification
from grf_pipeline.moments import make_moment
from grf_pipeline.runtime.errors import checked, fields_of


@dataclass(kw_only=True, eq=False, repr=False)
class LocalGMM(LocalSettings, Estimator[Answers]):
    """`moment` is a name, an object from `grf_pipeline.moments`, or a function ψ.

    A bandwidth or a number of neighbours that is not given is cross-validated. Under uniform
    weights X may be None, and a regression or an effect without `regressors` adjusts for X.
    """

    moment: Any = field(kw_only=False)

    def _specify(self, **shared: Any) -> Specification:
        settings = checked(LocalSettings, fields_of(self, LocalSettings))
        return LocalSpecification(moment=make_moment(self.moment), settings=settings, **shared)

    @property
    def bandwidth_(self) -> Floats | None:
        """Each covariate's bandwidth, under kernel weights."""
        return None if self.n_neighbors_ else self._model.weighting.state().get("scale")

    @property
    def n_neighbors_(self) -> int | None:
        """The number of neighbours, under nearest-neighbour weights."""
        return self._model.weighting.state().get("neighbors")
