"""Instrumental variables: ψ = (1, Z, R)(Y − θ₀ − τ′W − β′R), with exogenous regressors R."""

from dataclasses import dataclass

import numpy as np

from grf_kernels.arrays import Counts
from grf_pipeline.moments.base import Moment, require_independent, variables
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.linear import LinearEquations, WeightMatrix
from grf_pipeline.tables.sample import Sample


@dataclass(kw_only=True, eq=False, repr=False)
class InstrumentalOptions:
    weight_matrix: WeightMatrix = "efficient"  # matters only with more instruments than treatments
    all_coefficients: bool = False  # also list the intercept and the exogenous regressors


@dataclass(kw_only=True, eq=False)
class Instrumental(InstrumentalOptions, Moment):
    name = "instrumental"
    refinable = True
    strategy = "instrumented"
    assigned = "instrument"
    required = ("outcome", "treatment", "instrument")
    optional = ("regressors",)
    single = ("outcome",)
    centred = ("outcome", "treatment", "instrument", "regressors")
    stabilize = True

    def nuisance_trees(self, trees: int) -> int:
        return min(500, trees)

    def check(self, sample: Sample) -> None:
        super().check(sample)
        treatments, instruments = sample.names("treatment"), sample.names("instrument")
        if len(instruments) < len(treatments):
            raise InputError(
                f"The treatments {treatments} need at least as many instruments; there are only "
                f"{instruments}. Add one, or move an exogenous treatment to the regressors."
            )
        require_independent(sample, "treatment", "regressors")
        require_independent(sample, "instrument", "regressors")

    def effect_columns(self, sample: Sample, parameters: int) -> Counts:
        return self.all_coefficients + np.arange(len(sample.names("treatment")))[None]

    def equations(self, sample: Sample) -> LinearEquations:
        treatments = sample.names("treatment")
        listed = treatments + sample.names("regressors") * self.all_coefficients
        equations = LinearEquations(
            variables(sample, "outcome"),
            variables(sample, "treatment", "regressors"),
            sample.weights,
            instruments=variables(sample, "instrument"),
            targets=len(treatments),
            reported=len(listed),
            intercept=self.all_coefficients,
            weight_matrix=self.weight_matrix,
        )
        equations.parameters = ["intercept"] * self.all_coefficients + listed
        return equations
