"""A design that rewrites the table, row for row, into one that a forest of effects can take."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from grf_pipeline.learners.nuisances import Nuisances
from grf_pipeline.moments.base import Moment
from grf_pipeline.runtime.cautions import Warn
from grf_pipeline.strategies.base import Strategy
from grf_pipeline.strategies.design.guards import Guards
from grf_pipeline.strategies.design.overlap import Overlap
from grf_pipeline.tables.outliers import tame
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.forest.growth import Grower


class Rewritten(Strategy):
    """The forest sees only the rewritten rows. Averages come from the stored `design`."""

    has_levels = False

    @classmethod
    @abstractmethod
    def rewrite(
        cls, sample: Sample, moment: Any, nuisances_on: Callable[[Sample], Nuisances], warn: Warn
    ) -> tuple[Sample, Overlap, dict[str, Any]]:
        """The centred sample for the forest; its overlap; and the design, as plain arrays."""

    @classmethod
    def centre(
        cls, sample: Sample, moment: Moment, nuisances_on: Callable[[Sample], Nuisances]
    ) -> tuple[Grower, Guards, None]:
        nuisances = nuisances_on(sample)
        context = nuisances.context
        sample, overlap, design = cls.rewrite(
            sample.as_observed(), moment, nuisances_on, context.warn
        )
        if nuisances.settings.adaptive:
            sample = tame(sample, context.quiet().warn)
        learnt = {"overlap": overlap.state(), "outside": None, "flat": [None], "limits": None}
        return Grower(sample, nuisances.seed), Guards(sample, learnt | {"design": design}), None

    @property
    def design(self) -> dict[str, Any]:
        assert self.guards
        return self.guards.learnt["design"]
