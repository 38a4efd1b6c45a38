"""Time to an event, with right censoring: S(t) = P(T > t | x) and E[min(T, horizon) | x]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from grf_kernels.arrays import Floats
from grf_kernels.moments.survival import Targets
from grf_pipeline.moments.base import MOST_COLUMNS, Moment
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.survival import SurvivalEquations
from grf_pipeline.tables.sample import Sample

Time = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Horizon = Annotated[float, Field(gt=0, allow_inf_nan=False)]
DEFAULT_LEVELS = (0.1, 0.25, 0.5, 0.75, 0.9)


def times_and_events(sample: Sample) -> tuple[Floats, Floats]:
    return sample.roles["outcome"].values[:, 0], sample.roles["event"].values[:, 0]


def check_follow_up(sample: Sample, wanted: dict[str, float | None]) -> None:
    """Refuse times and events that cannot be, and `wanted` times beyond the data."""
    (times, events), counted = times_and_events(sample), sample.weights > 0
    for role, bad, rule in (
        ("outcome", times < 0, "Times must be 0 or more."),
        ("event", ~np.isin(events, (0, 1)), "It must be 1 for an event and 0 for censoring."),
    ):
        if bad.any():
            value = sample.roles[role].values[row := int(bad.argmax()), 0]
            name = sample.names(role)[0]
            raise InputError(f"The {role} {name!r} is {value:g} in data row {row + 1}. {rule}")
    if not events[counted].any():
        name = sample.names("event")[0]
        raise InputError(f"There are no events: {name!r} is always 0. It must be 1 for an event.")
    for key, time in wanted.items():
        if time is not None and time > (longest := times[counted].max()):
            raise InputError(
                f"{key} = {time:g} is beyond the longest follow-up, {longest:g}. Lower it."
            )


@dataclass(kw_only=True, eq=False, repr=False)
class SurvivalOptions:
    times: Sequence[Time] | Time | None = None  # by default, five quantiles of the event times
    horizon: Horizon | None = None  # if given, the restricted mean follows the curve
    curve: Literal["kaplan_meier", "nelson_aalen"] = "kaplan_meier"


@dataclass(kw_only=True, eq=False)
class Survival(SurvivalOptions, Moment):
    name = "survival"
    required = single = ("outcome", "event")

    def _grid(self, sample: Sample) -> Floats:
        if self.times is not None:
            return np.atleast_1d(self.times).astype(float)
        times, events = times_and_events(sample)
        seen = times[events * sample.weights > 0]
        return np.unique(np.quantile(seen, DEFAULT_LEVELS, method="inverted_cdf"))

    def check(self, sample: Sample) -> None:
        latest = np.max(np.atleast_1d(0 if self.times is None else self.times), initial=0)
        check_follow_up(sample, {"horizon": self.horizon, "times": latest})

    def equations(self, sample: Sample) -> SurvivalEquations:
        grid, horizon = self._grid(sample), [self.horizon] if self.horizon else []
        if len(set(grid)) < len(grid) or not 0 < len(grid) + len(horizon) <= MOST_COLUMNS:
            raise InputError(f"times must be 1 to {MOST_COLUMNS} distinct numbers.")
        areas = np.repeat([0, 1], [len(grid), len(horizon)])
        targets = Targets(np.append(grid, horizon), areas)
        product_limit = self.curve == "kaplan_meier"
        return SurvivalEquations(times_and_events(sample), sample.weights, targets, product_limit)
