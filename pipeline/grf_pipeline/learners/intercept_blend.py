"""The blend of a linear model, which has an intercept beside its slopes.

The intercept is the outcome's mean at the average regressors, less the slopes times those averages.
That mean has a blend of its own under the same α, so constant slopes leave it free to vary.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.learners.base import Problem
from grf_pipeline.learners.blend import Blend
from grf_pipeline.learners.linear_moment import LinearMoment, along
from grf_pipeline.moments.base import variables
from grf_pipeline.moments.mean import Mean
from grf_pipeline.runtime.checkpoints import State
from grf_pipeline.runtime.context import Context
from grf_pipeline.solvers.base import Equations, Solution
from grf_pipeline.solvers.linear import LinearEquations, Variables
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries


class InterceptBlend(Blend):
    def local_equations(
        self, sample: Sample, outcomes: Floats, fallback: State | None
    ) -> Equations:
        """Those of the slopes alone."""
        slopes = LinearEquations(
            Variables(outcomes), variables(sample, "regressors"), sample.weights
        )
        slopes.parameters = sample.names("regressors") * outcomes.shape[1]
        return slopes

    @cached_property
    def _averages(self) -> Floats:
        """Of the regressors, (1, k)."""
        sample = self.weighting.sample
        return np.average(sample.roles["regressors"].values, 0, sample.weights)[None]

    def _blend_of_means(self, outcomes: Floats) -> Blend:
        sample = self.weighting.sample
        roles = {"outcome": Columns(sample.names("outcome"), outcomes)}
        sample = replace(sample, roles=roles, nuisances={}, controls=None, observed={})
        return Blend(replace(self.weighting, sample=sample), Mean(), Mean().equations(sample))

    def _choose(self, problem: Problem, linear: LinearMoment, context: Context) -> dict[str, Any]:
        if not (learnt := super()._choose(problem, linear, context)):
            return {}
        sample, self.learnt = problem.sample, learnt
        slopes = super().predict(Queries.training(sample), context).estimate
        slopes = np.where(np.isnan(slopes), linear.level(), slopes)
        departures = sample.roles["regressors"].values - self._averages
        outcomes = sample.roles["outcome"].values - along(departures, slopes)
        means = self._blend_of_means(outcomes)
        of_means = Problem(problem.grower.on(means.weighting.sample), Mean(), problem.name)
        found = means.learn(of_means, context)
        return learnt | {"at_averages": {"outcomes": outcomes, "learnt": found}} if found else {}

    @cached_property
    def _means(self) -> Blend:
        means = self._blend_of_means(self.learnt["at_averages"]["outcomes"])
        means.learnt = self.learnt["at_averages"]["learnt"]
        return means

    @property
    def noise_share(self) -> float:
        return max(super().noise_share, self._means.noise_share)

    def mixture(self) -> None:
        """It has two."""

    def top_up(self, problem: Problem, plain_trees: int, context: Context) -> None:
        super().top_up(problem, plain_trees, context)
        del self._means  # it has the smaller forest

    def predict(
        self, queries: Queries, context: Context, errors: bool = False, label: str = ""
    ) -> Solution:
        def listed(intercepts: Floats, slopes: Floats) -> Floats:
            slopes = slopes.reshape(*intercepts.shape, self._averages.size)
            return np.dstack([intercepts, slopes]).reshape(
                len(queries), len(self.equations.parameters)
            )

        solution = super().predict(queries, context, errors, label)
        means, slopes = self._means.predict(queries, context, errors), solution.estimate
        solution.estimate = listed(means.estimate - along(self._averages, slopes), slopes)
        if solution.std_error is not None and means.std_error is not None:
            variance = means.std_error**2 + along(self._averages**2, solution.std_error**2)
            solution.std_error = listed(np.sqrt(variance), solution.std_error)
        return solution
