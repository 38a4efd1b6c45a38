"""Least squares with varying coefficients: ψ = (1, R)(Y − θ₀ − θ′R)."""

from dataclasses import dataclass

from grf_pipeline.moments.base import Moment, by_outcome, require_independent, variables
from grf_pipeline.solvers.linear import LinearEquations
from grf_pipeline.tables.sample import Sample


@dataclass(kw_only=True, eq=False)
class Linear(Moment):
    name = "linear"
    refinable = True
    required = ("outcome", "regressors")
    centred = ("outcome", "regressors")
    regression = True

    def check(self, sample: Sample) -> None:
        super().check(sample)
        require_independent(sample, "regressors")

    def equations(self, sample: Sample) -> LinearEquations:
        outcomes, regressors = variables(sample, "outcome"), variables(sample, "regressors")
        equations = LinearEquations(outcomes, regressors, sample.weights, intercept=True)
        equations.parameters = by_outcome(sample, ["intercept", *sample.names("regressors")])
        return equations
