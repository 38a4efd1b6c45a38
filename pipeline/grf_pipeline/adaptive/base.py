"""What stands between a grown forest and its estimates, if anything does."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from grf_kernels.arrays import Floats
from grf_pipeline.backends.base import Backend
from grf_pipeline.forest.weighting import ForestWeighting
from grf_pipeline.moments.base import Moment
from grf_pipeline.solvers.base import Solution
from grf_pipeline.weightings.base import Queries


class Refinement(ABC):
    """`learnt` is all that fitting found, as plain values and arrays."""

    name: ClassVar[str]
    why_no_errors: ClassVar[str | None] = None

    def __init__(self, forest: ForestWeighting, moment: Moment, learnt: dict[str, Any]) -> None:
        self.forest, self.moment, self.learnt = forest, moment, learnt

    @abstractmethod
    def solve(self, queries: Queries, errors: bool, backend: Backend, label: str) -> Solution: ...

    def importance(self, by_splits: Floats) -> Floats:
        """Each covariate's importance to the refined estimates, given that to the forest's."""
        return by_splits

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What was chosen, for the manifest and the report."""
