"""Conditional means: ψ = Y − θ, for one outcome or several."""

from dataclasses import dataclass

from grf_pipeline.moments.base import Moment
from grf_pipeline.solvers.mean import MeanEquations
from grf_pipeline.tables.sample import Sample


@dataclass(kw_only=True, eq=False)
class Mean(Moment):
    name = "mean"
    refinable = True

    def equations(self, sample: Sample) -> MeanEquations:
        outcomes = sample.roles["outcome"]
        names = outcomes.names if len(outcomes.names) > 1 else ["mean"]
        return MeanEquations(outcomes.values, sample.weights, names)
