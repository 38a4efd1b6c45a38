"""Effects of several arms against a baseline: the causal moment on the arms' indicators."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from grf_pipeline.errors import InputError, suggest
from grf_pipeline.moments.base import MOST_COLUMNS, Moment
from grf_pipeline.moments.causal import Causal
from grf_pipeline.solvers.linear import LinearEquations
from grf_pipeline.tables.columns import Columns, indicators
from grf_pipeline.tables.sample import Sample


@dataclass(kw_only=True, eq=False, repr=False)
class MultiArmOptions:
    baseline: str | int | float | bool | None = None  # by default the first arm in sorted order


@dataclass(kw_only=True, eq=False)
class MultiArm(MultiArmOptions, Causal):
    name = "multi_arm"
    refinable = False

    def encode(self, role: str, frame: pd.DataFrame) -> Columns:
        if role == "treatment":
            return indicators(frame, role, MOST_COLUMNS)
        return super().encode(role, frame)

    def baseline_arm(self, arms: Columns) -> int:
        for index, label in enumerate(arms.labels or []):
            if self.baseline in (None, label) or str(self.baseline) == str(label):
                return index
        raise InputError(
            f"baseline = {self.baseline!r} is not an arm. {suggest(str(self.baseline), arms.names)}"
        )

    def _without_baseline(self, sample: Sample) -> Sample:
        arms, nuisances = sample.roles["treatment"], dict(sample.nuisances)
        others = np.delete(np.arange(len(arms.names)), self.baseline_arm(arms))
        if "treatment" in nuisances:
            nuisances["treatment"] = nuisances["treatment"][:, others]
        contrasts = Columns([arms.names[arm] for arm in others], arms.values[:, others])
        return replace(sample, roles=sample.roles | {"treatment": contrasts}, nuisances=nuisances)

    def check(self, sample: Sample) -> None:
        Moment.check(self, sample)
        chances = sample.nuisances.get("treatment")
        if chances is not None and not np.allclose(chances.sum(axis=1), 1, atol=0.02):
            arms = sample.names("treatment")
            raise InputError(f"treatment_hat must give the chances of {arms}, which sum to 1.")
        super().check(self._without_baseline(sample))

    def equations(self, sample: Sample) -> LinearEquations:
        return super().equations(self._without_baseline(sample))
