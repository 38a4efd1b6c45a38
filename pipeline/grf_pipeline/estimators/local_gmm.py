"""Any moment under uniform, kernel or nearest-neighbour weights."""

from dataclasses import dataclass, field
from typing import Any

from grf_kernels.arrays import Floats
from grf_pipeline.estimators.base import Estimator
from grf_pipeline.learners.local import LocalSettings
from grf_pipeline.model.answers import Answers
from grf_pipeline.model.local_specification import LocalSpecification
from grf_pipeline.model.specification import Specification
from grf_pipeline.moments import make_moment
from grf_pipeline.runtime.errors import checked, fields_of


@dataclass(kw_only=True, eq=False, repr=False)
class LocalGMM(LocalSettings, Estimator[Answers]):
    """Any moment ψ without a forest: the θ(x) that solves Σ αᵢ(x)·ψ(θ, Oᵢ) = 0.

    Oᵢ is the observed data of training row i. Its weight αᵢ(x) is the same for all rows, or falls
    with its distance from x. Equal weights give the classical estimators, such as least squares
    and GMM, with one estimate for all rows and no row left out.

    `fit` takes the columns that the moment needs, but no `controls`. It estimates no nuisances,
    and centres only on those that you give.

    Under uniform weights X may be None, and a regression or an effect without `regressors` takes X
    as its regressors. The fit has no covariates, so `n_features_in_` is 0 and `along` is refused.

    Parameters
    ----------
    {moment}
    weighting : {"uniform", "kernel", "knn"}, default "uniform"
        Equal weights, a kernel of fixed width, or the nearest neighbours. The last two need
        numeric covariates without blanks.
    kernel : {"epanechnikov", "tricube", "gaussian", "equal"}, optional
        How weight falls with distance. By default "epanechnikov", or "equal" for neighbours.
    bandwidth : float or sequence of float, optional
        The kernel's width in the covariates' units: one for all, or one for each. By default it
        is cross-validated.
    n_neighbors : int, optional
        The number of neighbours. By default it is cross-validated.
    small_sample : bool, default True
        Give HC1 standard errors, or their clustered form. False gives HC0.
    {run parameters}

    Attributes
    ----------
    `bandwidth_` : ndarray of shape (covariates,) or None
        Each covariate's bandwidth, under kernel weights.
    `n_neighbors_` : int or None
        The number of neighbours, under nearest-neighbour weights.
    {attributes}
    {nuisance attributes}

    Examples
    --------
    Least squares, and then the mean of the 50 nearest rows:

    >>> from grf_pipeline import LocalGMM
    {example covariates}
    >>> y = 1 + X.age + 2 * X.urban + random.normal(size=n)
    >>> line = LocalGMM("linear").fit(X, y)
    >>> line.parameters_, line.predict()[0].round().tolist()
    (['intercept', 'age', 'urban'], [1.0, 1.0, 2.0])
    >>> model = LocalGMM("mean", weighting="knn", n_neighbors=50).fit(X, y)
    >>> model.n_neighbors_
    50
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
