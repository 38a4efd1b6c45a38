"""Effects on a censored time: the causal moment, on an outcome with the censoring taken out.

The target is g(T) = min(T, horizon) or 1{T > horizon}. See strategies/censored.py.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.moments.causal import Causal
from grf_pipeline.moments.survival import Horizon, check_follow_up, times_and_events
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.sample import Sample


@dataclass(kw_only=True, eq=False, repr=False)
class CausalSurvivalOptions:
    horizon: Horizon | None = None  # required
    target: Literal["rmst", "survival_probability"] = "rmst"


@dataclass(kw_only=True, eq=False)
class CausalSurvival(CausalSurvivalOptions, Causal):
    name = "causal_survival"
    required = single = ("outcome", "treatment", "event")
    optional = ()
    strategy = "censored"
    forest_only = True

    def largest_effects(self, sample: Sample) -> Floats:
        """The uncensored outcome may leave the range of what it stands for."""
        return np.array([self.horizon if self.target == "rmst" else 1.0], float)

    def check(self, sample: Sample) -> None:
        if self.horizon is None:
            raise InputError("horizon is required: the time up to which survival is compared.")
        check_follow_up(sample, {"horizon": self.horizon})
        times, events = times_and_events(sample)
        if not (events * sample.weights)[times <= self.horizon].any():
            raise InputError(f"There are no events by horizon = {self.horizon:g}. Raise it.")
        super().check(sample)
