"""Local linear regression: ψ = (1, X − x)(Y − θ − β′(X − x)). It reports the fit θ at x."""

from dataclasses import dataclass, replace

from grf_kernels.arrays import Floats
from grf_pipeline.moments.base import Moment, require_independent, variables
from grf_pipeline.solvers.base import Splitting
from grf_pipeline.solvers.linear import LinearEquations, Variables
from grf_pipeline.solvers.mean import split_on_means
from grf_pipeline.solvers.neighbourhoods import Neighbourhoods
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.sample import Sample


class _AtQuery(LinearEquations):
    uses_points = True

    def anchor(self, local: Neighbourhoods) -> Floats:
        return local.points

    def splitting(self, exact: bool) -> Splitting:
        return split_on_means(self.products.columns[:, self.y])


@dataclass(kw_only=True, eq=False)
class LocalLinear(Moment):
    name = "local_linear"
    uses_points = True

    def check(self, sample: Sample) -> None:
        covariates = Columns(sample.covariates.names, sample.covariates.values())
        sample.covariates.require_complete(covariates.values)
        regression = replace(sample, roles={"regressors": covariates})
        regression.require_variation("regressors")
        require_independent(regression, "regressors")

    def equations(self, sample: Sample) -> LinearEquations:
        outcomes, covariates = variables(sample, "outcome"), Variables(sample.covariates.values())
        equations = _AtQuery(outcomes, covariates, sample.weights, reported=0, intercept=True)
        names = sample.names("outcome")
        equations.parameters = names if len(names) > 1 else ["mean"]
        return equations
