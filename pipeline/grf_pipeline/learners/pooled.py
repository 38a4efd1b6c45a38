"""The estimate of a panel or a cutoff that has no covariates: one value for every row."""

from typing import Any

import numpy as np

from grf_pipeline.learners.base import Problem
from grf_pipeline.learners.linear_moment import LinearMoment
from grf_pipeline.learners.predictors import ForestPredictor, Mixture
from grf_pipeline.moments.base import Moment
from grf_pipeline.runtime.context import Context
from grf_pipeline.solvers.base import Solution
from grf_pipeline.tables.partitions import PartitionedTable
from grf_pipeline.tables.pooled_sample import pooled_sample
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries

BAGS = 1  # whose trees have nothing to split, and serve only the methods that show trees


def is_pooled(moment: Moment, sample: Sample) -> bool:
    return moment.whole_design and not sample.covariates.varies


class Pooled(ForestPredictor):
    """It has no error of its own. The guards add that of the design's average."""

    name = "pooled"

    def learn(self, problem: Problem, context: Context) -> dict[str, Any]:
        linear = self.linear_moment()
        return {"level": linear.level()} if linear.solvable else {}

    def learn_more(self, table: PartitionedTable, stage: str, context: Context) -> PartitionedTable:
        sample = pooled_sample(table, context, centred=True)
        self.learnt = {
            "level": LinearMoment.of(sample, self.moment, self.weighting.settings).level()
        }
        return table

    def fill(self, table: PartitionedTable, stage: str, context: Context) -> None:
        """Its leaves are never read."""

    def predict(
        self, queries: Queries, context: Context, errors: bool = False, label: str = ""
    ) -> Solution:
        solution = Solution.of(np.tile(self.learnt["level"], (len(queries), 1)))
        solution.std_error = np.zeros_like(solution.estimate) if errors else None
        return solution

    def why_no_errors(self) -> None:
        """They do not come from the trees."""

    @property
    def noise_share(self) -> float:
        return 0.0

    def mixture(self) -> Mixture:
        return Mixture(self.learnt["level"], forest=0.0)

    def describe(self) -> dict[str, Any]:
        return {"method": self.name, "reason": "no covariate varies"}
