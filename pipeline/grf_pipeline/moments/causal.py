"""Treatment effects: ψ = (1, W)(Y − θ₀ − τW), on centred Y and W."""

from dataclasses import dataclass
from typing import ClassVar

from grf_pipeline.moments.base import Moment, by_outcome, require_independent, variables
from grf_pipeline.solvers.linear import LinearEquations
from grf_pipeline.tables.sample import Sample


@dataclass(kw_only=True, eq=False)
class Causal(Moment):
    """Regressors, if any, are controls in the local regression."""

    name = "causal"
    refinable = True
    strategy = "unconfounded"
    assigned = "treatment"
    required: ClassVar[tuple[str, ...]] = ("outcome", "treatment")
    optional: ClassVar[tuple[str, ...]] = ("regressors",)
    centred: ClassVar[tuple[str, ...]] = ("outcome", "treatment", "regressors")
    stabilize = True

    def check(self, sample: Sample) -> None:
        super().check(sample)
        require_independent(sample, "treatment", "regressors")

    def equations(self, sample: Sample) -> LinearEquations:
        treatments = sample.names("treatment")
        equations = LinearEquations(
            variables(sample, "outcome"),
            variables(sample, "treatment", "regressors"),
            sample.weights,
            targets=len(treatments),
        )
        equations.parameters = by_outcome(sample, treatments)
        return equations
