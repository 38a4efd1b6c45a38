"""What a moment declares. A new one is a subclass in its own file, listed in `__init__.py`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.runtime.errors import InputError, fields_of
from grf_pipeline.solvers.base import Equations
from grf_pipeline.solvers.linear import Variables
from grf_pipeline.tables.columns import Columns, finite_columns
from grf_pipeline.tables.sample import Sample

MOST_COLUMNS = 500  # of one role, counting a column per class or arm


@dataclass(kw_only=True, eq=False)
class Moment(ABC):
    """A moment condition E[ψ_θ(O) | X = x] = 0. Its fields are its options."""

    name: ClassVar[str]
    required: ClassVar[tuple[str, ...]] = ("outcome",)
    optional: ClassVar[tuple[str, ...]] = ()
    single: ClassVar[tuple[str, ...]] = ()  # roles that take one column only
    stabilize: ClassVar[bool] = False  # the default of stabilize_splits
    refinable: ClassVar[bool] = False  # whether the refinements of `learners` can apply
    # For effects of a treatment: the name of the strategy that makes them causal, and the role
    # that is as good as random given the covariates.
    strategy: ClassVar[str | None] = None
    assigned: ClassVar[str] = ""
    forest_only: ClassVar[bool] = False
    uses_points: ClassVar[bool] = False  # whether ψ involves the query itself
    regression: ClassVar[bool] = False  # whether, under uniform weights, X may be the regressors

    @property
    def centred(self) -> tuple[str, ...]:
        """The roles from which E[role | X] is subtracted before a forest grows."""
        return ()

    def nuisance_trees(self, trees: int) -> int:
        return trees // 4

    def encode(self, role: str, frame: pd.DataFrame) -> Columns:
        return finite_columns(frame, role)

    def check(self, sample: Sample) -> None:
        """Refuse data that cannot work, before any tree grows."""
        for role in sample.roles.keys() - {"outcome", "event"}:  # data may be free of censoring
            sample.require_variation(role)

    @abstractmethod
    def equations(self, sample: Sample) -> Equations:
        """Bind the moment to checked data."""

    def effect_columns(self, sample: Sample, parameters: int) -> Counts:
        """Which of the parameters are effects on each outcome: (outcomes, effects)."""
        return np.arange(parameters).reshape(len(sample.names("outcome")), -1)

    def largest_effects(self, sample: Sample) -> Floats:
        """How far a change of arm could move each outcome."""
        return np.ptp(sample.roles["outcome"].values, axis=0)

    def baseline_of(self, sample: Sample) -> str | None:
        """The arm against which the others are compared, if arms have names."""
        return None

    def options(self) -> dict[str, Any]:
        """The options, as JSON values."""
        return fields_of(self, type(self))


def variables(sample: Sample, *roles: str) -> Variables:
    """The columns of these roles side by side, with their nuisance fits."""
    present = [role for role in roles if role in sample.roles]
    values = [sample.roles[role].values for role in present]
    if len(present) == 1:  # without a copy
        return Variables(values[0], sample.nuisances.get(present[0]))
    fitted = [
        sample.nuisances.get(role, 0 * own) for role, own in zip(present, values, strict=True)
    ]
    return Variables(np.hstack(values), np.hstack(fitted))


def by_outcome(sample: Sample, names: list[str]) -> list[str]:
    """Parameter names, each led by its outcome's if there are several."""
    outcomes = sample.names("outcome")
    return names if len(outcomes) == 1 else [f"{y}:{name}" for y in outcomes for name in names]


def require_independent(sample: Sample, *roles: str) -> None:
    """Refuse columns of which one is a linear function of those before it."""
    names = [name for role in roles for name in sample.names(role)]
    if len(names) > 1:
        values = variables(sample, *roles).values[sample.weights > 0]
        values = values - values.mean(axis=0)
        lengths = np.zeros(len(names))
        kept = np.abs(np.diag(np.linalg.qr(values / np.linalg.norm(values, axis=0), mode="r")))
        lengths[: len(kept)] = kept
        if (lengths < 1e-6).any():
            first = int(np.argmax(lengths < 1e-6))
            raise InputError(
                f"{names[first]!r} is collinear with {names[:first]} and a constant. Drop one."
            )
