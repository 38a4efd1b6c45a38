"""A moment bound to its training data: what the grower and the local solve need of it."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.special
from numpy.typing import NDArray

from grf_kernels.arrays import Floats, Indices
from grf_kernels.compiler.callbacks import no_criterion, no_score
from grf_pipeline.runtime.backend import Shared
from grf_pipeline.solvers.neighbourhoods import Neighbourhoods, Products

Z_95 = float(scipy.special.ndtri(0.975))


class Status(enum.IntEnum):
    """Why a row has no estimate, or why to distrust it. Tables show the name in lower case."""

    OK = 0
    NO_NEIGHBOURS = 1
    SINGULAR = 2
    NOT_CONVERGED = 3
    NO_STD_ERROR = 4
    WEAK_INSTRUMENT = 5
    NO_OVERLAP = 6


@dataclass
class Solution:
    """Local solutions for q queries and k parameters."""

    estimate: Floats  # (q, k)
    status: NDArray[np.uint8]  # (q)
    std_error: Floats | None = None  # (q, k)
    interval: Floats | None = None  # (q, k, 2), where it is not estimate ± z × std_error
    diagnostics: dict[str, NDArray[Any]] = field(default_factory=dict)  # each (q)

    @classmethod
    def of(cls, estimate: Floats) -> "Solution":
        """Estimates (q, k) without standard errors. NaN marks a query without neighbours."""
        status = np.where(np.isnan(estimate[:, 0]), Status.NO_NEIGHBOURS, Status.OK)
        return cls(estimate, status.astype(np.uint8))

    def bounds(self) -> tuple[Floats, Floats, Floats]:
        """Standard errors and the ends of 95% intervals, each (q, k)."""
        error = np.full_like(self.estimate, np.nan) if self.std_error is None else self.std_error
        if self.interval is None:
            return error, self.estimate - Z_95 * error, self.estimate + Z_95 * error
        return error, self.interval[..., 0], self.interval[..., 1]

    def clip_interval(self, lowest: Floats | float, highest: Floats) -> None:
        """Set the intervals to estimate ± z × std_error, within these limits."""
        if self.std_error is not None:
            ends = (self.estimate + sign * Z_95 * self.std_error for sign in (-1, 1))
            self.interval = np.stack([end.clip(lowest, highest) for end in ends], axis=-1)

    def widen(self, factor: float = 1.0, added: float = 0.0) -> None:
        """Multiply the variances and add to them. Intervals stretch about their estimates."""
        if self.std_error is not None and (factor != 1 or added):
            before, self.std_error = self.std_error, np.sqrt(factor * self.std_error**2 + added)
            if self.interval is not None:
                stretch = self.std_error / np.where(before > 0, before, np.inf)
                middle = self.estimate[..., None]
                self.interval = middle + stretch[..., None] * (self.interval - middle)

    def blank(self, where: Any) -> None:
        """Withdraw these estimates, with their errors and intervals."""
        for part in (self.estimate, self.std_error, self.interval):
            if part is not None:
                part[where] = np.nan

    def _combine(self, pick: Callable[[Callable[["Solution"], Any]], Any]) -> "Solution":
        return Solution(
            pick(lambda part: part.estimate),
            pick(lambda part: part.status),
            None if self.std_error is None else pick(lambda part: part.std_error),
            None if self.interval is None else pick(lambda part: part.interval),
            {key: pick(lambda part, key=key: part.diagnostics[key]) for key in self.diagnostics},  # type: ignore[misc]
        )

    @staticmethod
    def concatenate(parts: list["Solution"]) -> "Solution":
        return parts[0]._combine(lambda get: np.concatenate([get(part) for part in parts]))

    def take(self, rows: Any) -> "Solution":
        return self._combine(lambda get: get(self)[rows])


@dataclass(frozen=True)
class Callbacks:
    """The compiled functions through which a moment enters the grower (see callbacks.py)."""

    relabel: Callable[..., float]
    criterion: Callable[..., None] = no_criterion
    score: Callable[..., None] = no_score


@dataclass(frozen=True, eq=False)
class Splitting(Shared):
    """How a moment turns a node's rows into pseudo-outcomes."""

    callbacks: Callable[[], Callbacks]  # called on the worker, where the functions are compiled
    values: Floats  # (n, columns), free of units
    outputs: int  # pseudo-outcomes per row
    settings: Floats = field(default_factory=lambda: np.zeros(0))
    work: tuple[int, int] = (0, 0)  # scratch floats: a fixed number, and a number per growing row
    balanced: tuple[int, ...] = ()  # columns of `values` on which splits may be stabilised
    # The order in which to see rows, if it matters.
    visit: Indices = field(default_factory=lambda: np.zeros(0, np.uint32))
    events: int = -1  # the column of `values` that marks events, if each child needs some


class Solvable(Shared, ABC):
    """Σᵢ αᵢ(x) sᵢ ψ_θ(Oᵢ) = 0 for one sample, ready to be solved under any weighting."""

    uses_points = False  # whether the solve needs the queries' covariates
    diagnoses = False  # whether asking for errors also gives diagnostics, which may change a status
    sufficient: Products | None = None  # if the solve needs α only for these statistics' means

    @abstractmethod
    def solve(self, local: Neighbourhoods, errors: bool) -> Solution:
        """Solve at each query. With `errors`, add standard errors and diagnostics."""


class Equations(Solvable):
    """Equations that can also fit a weighting: by guiding splits, or choosing a bandwidth."""

    parameters: list[str]

    @abstractmethod
    def splitting(self, exact: bool) -> Splitting:
        """The gradient rule, or with `exact` the rule that re-solves in both children."""

    def working_width(self) -> tuple[int, int]:
        """How many statistics a solve averages, and how many influence terms it holds at once."""
        return 0, len(self.parameters)

    def fingerprint(self) -> Floats:
        """Numbers, free of units, that show whether a loaded model got its own ψ back."""
        return np.zeros(0)

    @abstractmethod
    def pilot(self) -> tuple[Floats, Floats]:
        """Outcomes and regressors whose local regression varies where θ does.

        Bandwidths are cross-validated on that regression's squared error.
        """


def standardise(columns: Floats) -> tuple[Floats, Floats, Floats]:
    """Centre and scale each column; return them, C-contiguous, with the means and scales."""
    out, (means, scales) = np.empty(columns.shape), np.empty((2, columns.shape[1]))
    centred, squares = np.empty((2, len(columns)))  # contiguous, so that NumPy sums pairwise
    for index, column in enumerate(columns.T):
        centred[:] = column
        means[index] = centred.mean()
        centred -= means[index]
        peak = max(centred.max(), -centred.min()) or 1.0  # so that squares cannot overflow
        drift = np.divide(
            centred, peak, out=squares
        ).mean()  # a constant's mean may be off by a bit
        variance = np.square(squares, out=squares).mean() - drift**2
        scales[index] = peak * np.sqrt(max(variance, 0.0)) or 1.0
        np.divide(centred, scales[index], out=out[:, index])
    return out, means, scales
