"""The mean moment ψ = Y − θ, which is the linear moment with no regressors."""

import numpy as np

from grf_kernels.arrays import Floats
from grf_kernels.moments.scalar import relabel_mean
from grf_pipeline.solvers.base import Callbacks, Solution, Splitting
from grf_pipeline.solvers.linear import LinearEquations, Variables
from grf_pipeline.solvers.neighbourhoods import Neighbourhoods


def _callbacks() -> Callbacks:
    return Callbacks(relabel_mean)


def split_on_means(values: Floats) -> Splitting:
    """CART's rule. For a mean the gradient criterion is already exact."""
    return Splitting(_callbacks, np.ascontiguousarray(values), values.shape[1])


class MeanEquations(LinearEquations):
    _stored = LinearEquations._stored | {"range": "_range"}

    def __init__(
        self,
        outcomes: Floats,
        weights: Floats,
        names: list[str] | None = None,
        split_on: Floats | None = None,
    ) -> None:
        """Splits separate the means of `split_on`: by default, the standardised outcomes."""
        super().__init__(Variables(outcomes), Variables(outcomes[:, :0]), weights, intercept=True)
        self.parameters = names or [f"mean{index}" for index in range(outcomes.shape[1])]
        self._range = outcomes.min(axis=0), outcomes.max(axis=0)
        self._split_on = self.products.columns[:, self.y] if split_on is None else split_on

    def splitting(self, exact: bool) -> Splitting:
        return split_on_means(self._split_on)

    def solve(self, local: Neighbourhoods, errors: bool) -> Solution:
        solution = super().solve(local, errors)
        solution.estimate = np.clip(solution.estimate, *self._range)  # a share of −1e-17 is 0
        return solution
