"""A learner fits a problem, and gives a predictor. A new one is a subclass in its own file."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.moments.base import Moment
from grf_pipeline.runtime.context import Context
from grf_pipeline.solvers.base import Solution
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.growth import Grower

MAIN = "main"  # the name of the problem whose estimates users see


def shuffled_units(sample: Sample, *stream: int) -> Counts:
    """Each row's place in a random order of the clusters. Its remainders make folds."""
    units = sample.units
    return np.random.default_rng(stream).permutation(int(units.max()) + 1)[units]


@dataclass(frozen=True)
class Problem:
    """A moment to solve at every x. For a nuisance, it is the mean of the sample's outcome."""

    grower: Grower  # holds the sample and the seed, and sorts the covariates once for all forests
    moment: Moment
    name: str  # in the progress display, and to the random streams
    may_recentre: bool = False  # whether the outcome's centring fit is our own, and so may improve
    is_core: bool = False  # of a partitioned table, whose other rows will improve the fit

    @property
    def sample(self) -> Sample:
        return self.grower.sample

    @property
    def seed(self) -> int:
        return self.grower.seed


class Predictor(ABC):
    """A fitted function."""

    @abstractmethod
    def predict(
        self, queries: Queries, context: Context, errors: bool = False, label: str = ""
    ) -> Solution:
        """Estimates; with `errors`, standard errors too. Progress shows under any `label`.

        At a training row, the estimate must not have seen that row's cluster.
        """

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What was learnt, as plain values and arrays."""


class Learner(ABC):
    """A way to fit."""

    @abstractmethod
    def fit(self, problem: Problem, context: Context) -> Predictor:
        """The same problem must give the same bits, in any context."""


@dataclass(frozen=True)
class OutOfFold(Predictor):
    """Values at the training rows only, (n, columns). That is all that a nuisance needs."""

    values: Floats

    def predict(
        self, queries: Queries, context: Context, errors: bool = False, label: str = ""
    ) -> Solution:
        assert queries.rows is not None, "there are values for the training rows only"
        return Solution.of(self.values[queries.span or queries.rows])

    def state(self) -> dict[str, Any]:
        return {"values": self.values}
