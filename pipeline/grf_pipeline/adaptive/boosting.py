"""Boosting: each further forest fits what the ones before it leave out of bag."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.adaptive.base import Refinement
from grf_pipeline.adaptive.line import Line, with_outcomes
from grf_pipeline.backends.base import Backend
from grf_pipeline.forest.growth import Grower
from grf_pipeline.forest.weighting import ForestWeighting
from grf_pipeline.moments.base import Moment
from grf_pipeline.solvers.base import Equations, Solution
from grf_pipeline.weightings.base import Queries

LEAST_GAIN = 2.0  # in units of one coefficient's sampling variance


class Boosting(Refinement):
    name = "boosting"
    why_no_errors = "little bags do not account for boosting"

    @classmethod
    def learn(
        cls, forest: ForestWeighting, moment: Moment, grower: Grower, stage: str
    ) -> dict[str, Any]:
        """Stop at the first forest that does not clearly lower the out-of-bag loss."""
        sample, line = forest.sample, Line.of(forest.sample, forest.settings)
        everyone, steps = Queries(rows=np.arange(len(sample))), list[dict[str, Any]]()

        def out_of_bag(own: ForestWeighting, equations: Equations) -> Floats:
            return own.solve(equations, everyone, False, grower.backend, "").estimate[:, 0]

        fitted = np.nan_to_num(out_of_bag(forest, moment.equations(sample)), nan=line.level())
        while len(steps) < forest.settings.boost_steps:
            residual = (line.y - fitted * line.w)[:, None]
            equations = moment.equations(with_outcomes(sample, residual))
            grown = grower.grow(
                equations, replace(forest.settings, bag_size=1), f"{stage} boost {len(steps) + 1}"
            )
            better = fitted + np.nan_to_num(out_of_bag(grown, equations))
            if line.loss(fitted, fitted) - line.loss(
                better, better
            ) <= LEAST_GAIN * line.level_variance(better):
                break
            steps.append({"forest": grown.state(), "residual": residual})
            fitted = better
        return {"steps": steps}

    @cached_property
    def _steps(self) -> list[tuple[ForestWeighting, Equations]]:
        sample = self.forest.sample
        later = [
            (
                ForestWeighting.restore(sample, step["forest"]),
                self.moment.equations(with_outcomes(sample, step["residual"])),
            )
            for step in self.learnt["steps"]
        ]
        return [(self.forest, self.moment.equations(sample)), *later]

    def solve(self, queries: Queries, errors: bool, backend: Backend, label: str) -> Solution:
        found, *later = (
            forest.solve(own, queries, False, backend, label) for forest, own in self._steps
        )
        for step in later:
            found.estimate += np.nan_to_num(step.estimate)
        return found

    def describe(self) -> dict[str, Any]:
        return {"steps": len(self.learnt["steps"])}
