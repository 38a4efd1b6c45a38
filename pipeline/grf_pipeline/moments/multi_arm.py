"""Effects of several arms against a baseline: the causal moment on the arms' indicators."""

import itertools
import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from grf_pipeline.moments.base import MOST_COLUMNS, Moment
from grf_pipeline.moments.causal import Causal
from grf_pipeline.runtime.errors import InputError, suggest
from grf_pipeline.solvers.linear import LinearEquations
from grf_pipeline.tables.columns import Columns, indicators, normalised_name
from grf_pipeline.tables.known_nuisances import contradiction
from grf_pipeline.tables.sample import Sample

# Names of an arm that gets nothing, the clearest first. Each is a pattern for the whole name.
UNTREATED = (
    r"control|ctrl|placebo",
    r"none|nothing|untreated|hold ?-?out|baseline|status quo|usual care|standard care",
    r".*\b(control|placebo)\b.*",
    r"(no|not)[ -].*",
)


@dataclass(kw_only=True, eq=False, repr=False)
class MultiArmOptions:
    baseline: str | int | float | bool | None = None  # by default a control arm, or else the first


@dataclass(kw_only=True, eq=False)
class MultiArm(MultiArmOptions, Causal):
    name = "multi_arm"

    def encode(self, role: str, frame: pd.DataFrame) -> Columns:
        if role == "treatment":
            return indicators(frame, role, MOST_COLUMNS)
        return super().encode(role, frame)

    def baseline_arm(self, arms: Columns) -> int:
        if self.baseline is None:
            pairs = itertools.product(UNTREATED, enumerate(arms.names))
            return next(
                (arm for word, (arm, name) in pairs if re.fullmatch(word, normalised_name(name))), 0
            )
        for index, label in enumerate(arms.labels or []):
            if self.baseline == label or str(self.baseline) == str(label):
                return index
        raise InputError(
            f"baseline = {self.baseline!r} is not an arm. {suggest(str(self.baseline), arms.names)}"
        )

    def baseline_of(self, sample: Sample) -> str:
        return sample.names("treatment")[self.baseline_arm(sample.roles["treatment"])]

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
        arms = sample.names("treatment")
        if chances is not None and not np.allclose(chances.sum(axis=1), 1, atol=0.02):
            raise InputError(f"treatment_hat must give the chances of {arms}, which sum to 1.")
        if chances is not None and (fault := contradiction(sample, "treatment")):
            raise InputError(
                f"{fault} Chances without names are taken in the order {arms}. Give them by name, "
                f"as in {{{arms[0]!r}: 0.5, …}}."
            )
        super().check(self._without_baseline(sample))

    def equations(self, sample: Sample) -> LinearEquations:
        return super().equations(self._without_baseline(sample))
