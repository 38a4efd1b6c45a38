"""The effect at a cutoff of a running variable. See strategies/discontinuity.py."""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from grf_kernels.arrays import Floats
from grf_pipeline.moments.base import Moment
from grf_pipeline.moments.causal import Causal
from grf_pipeline.moments.instrumental import Instrumental
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.linear import LinearEquations
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.sample import Sample

FEWEST_VALUES = 5  # on each side: the choice of a bandwidth fits a quartic


@dataclass(kw_only=True, eq=False, repr=False)
class DiscontinuityOptions:
    cutoff: Annotated[float, Field(allow_inf_nan=False)] = 0
    bandwidth: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None


@dataclass(kw_only=True, eq=False)
class Discontinuity(DiscontinuityOptions, Causal):
    name = "discontinuity"
    required = ("outcome", "running")
    optional = ("treatment",)
    single = ("outcome", "running", "treatment")
    centred = ()
    strategy = "discontinuity"
    forest_only = whole_design = True

    def distances(self, sample: Sample) -> Floats:
        """Past the cutoff."""
        return sample.roles["running"].values[:, 0] - self.cutoff

    def side(self, sample: Sample) -> Columns:
        """1 at or above the cutoff."""
        name = f"{sample.names('running')[0]} >= {self.cutoff:.15g}"
        return Columns([name], (self.distances(sample) >= 0)[:, None].astype(float))

    def check(self, sample: Sample) -> None:
        Moment.check(self, sample)
        distinct = np.unique(self.distances(sample)[sample.weights > 0])
        for side, count in (("below", (distinct < 0).sum()), ("from", (distinct >= 0).sum())):
            if count < FEWEST_VALUES:
                raise InputError(
                    f"The running variable {sample.names('running')[0]!r} has {count} distinct "
                    f"value(s) {side} the cutoff {self.cutoff:g}, and each side needs "
                    f"{FEWEST_VALUES}. Check the cutoff: the values run from "
                    f"{distinct[0] + self.cutoff:g} to {distinct[-1] + self.cutoff:g}."
                )

    def largest_effects(self, sample: Sample) -> Floats:
        return np.full(1, np.inf)

    def equations(self, sample: Sample) -> LinearEquations:
        if "instrument" in sample.roles:
            return Instrumental().equations(sample)
        if "treatment" not in sample.roles:
            sample = replace(sample, roles=sample.roles | {"treatment": self.side(sample)})
        return super().equations(sample)
