"""Boosting: each further forest fits what the ones before it leave out of bag."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from grf_pipeline.learners.base import Problem
from grf_pipeline.learners.predictors import ForestPredictor
from grf_pipeline.runtime.context import Context
from grf_pipeline.solvers.base import Equations, Solution
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.weighting import ForestWeighting

LEAST_GAIN = 2.0  # in units of one coefficient's sampling variance


class Boosting(ForestPredictor):
    name = "boosting"

    def learn(self, problem: Problem, context: Context) -> dict[str, Any]:
        """Stop at the first forest that does not clearly lower the out-of-bag loss."""
        sample, settings, linear = problem.sample, self.weighting.settings, self.linear_moment()
        everyone, steps = Queries.training(sample), list[dict[str, Any]]()
        out_of_bag = super().predict(everyone, context).estimate
        fitted = np.where(np.isnan(out_of_bag), linear.level(), out_of_bag)
        while len(steps) < settings.boost_steps:
            residual = linear.residuals(fitted)
            equations = self.moment.equations(sample.with_outcomes(residual))
            stage = f"{problem.name} boost {len(steps) + 1}"
            forest = problem.grower.grow(equations, replace(settings, bag_size=1), stage, context)
            step = forest.solve(equations, everyone, context).estimate
            better = fitted + np.nan_to_num(step)
            gain = linear.loss(fitted, fitted) - linear.loss(better, better)
            if gain <= LEAST_GAIN * linear.level_variance(better)[0]:
                break
            steps.append({"forest": forest.state(), "residual": residual})
            fitted = better
        return {"steps": steps}

    @cached_property
    def _steps(self) -> list[tuple[ForestWeighting, Equations]]:
        sample, steps = self.weighting.sample, []
        for step in self.learnt["steps"]:
            equations = self.moment.equations(sample.with_outcomes(step["residual"]))
            steps.append((ForestWeighting.restore(sample, step["forest"]), equations))
        return steps

    def predict(
        self, queries: Queries, context: Context, errors: bool = False, label: str = ""
    ) -> Solution:
        solution = super().predict(queries, context, label=label)
        for forest, equations in self._steps:
            step = forest.solve(equations, queries, context, label=label)
            solution.estimate += np.nan_to_num(step.estimate)
        return solution

    def why_no_errors(self) -> str:
        return super().why_no_errors() or "little bags do not account for boosting"

    def describe(self) -> dict[str, Any]:
        return {"method": self.name, "steps": len(self.learnt["steps"])}
