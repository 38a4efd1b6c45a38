"""A trial, or a treatment that is as good as random given the covariates: arms or doses."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.local_fit import full_rank, or_identity
from grf_pipeline.strategies.base import Strategy
from grf_pipeline.strategies.design.checks import Check, arm_names
from grf_pipeline.strategies.design.overlap import by_arm
from grf_pipeline.strategies.scores.comparison import Comparison, arm_contrasts
from grf_pipeline.strategies.scores.contrast import Contrast
from grf_pipeline.strategies.scores.intervals import Row, row
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.uniform import UniformWeighting


class Unconfounded(Strategy):
    name = "unconfounded"

    def _arms(self) -> tuple[Counts, list[str]] | None:
        """The arms' columns and labels, baseline first, if propensities alone give the scores."""
        sample, names = self.sample, self.sample.names("treatment")
        if "regressors" in sample.roles:
            return None
        if (baseline := self.moment.baseline_of(sample)) is not None:
            order = np.argsort([name != baseline for name in names], kind="stable")
            return order, [names[arm] for arm in order]
        return (
            (np.arange(2), arm_names(self.overlap, names))
            if sample.is_discrete("treatment")
            else None
        )

    def contrasts_on(self, outcome: int, effects: Floats, names: list[str]) -> Sequence[Contrast]:
        if not (arms := self._arms()):
            return self._of_doses(outcome, effects, names)
        (order, labels), sample, outcomes = arms, self.sample, self.sample.roles["outcome"]
        assert self.overlap.chance is not None
        member, centring, lacking, chance = (
            by_arm(columns)[:, order]
            for columns in (
                sample.roles["treatment"].values,
                sample.nuisances["treatment"],
                self.overlap.lacking,
                self.overlap.chance,
            )
        )
        overlap = replace(self.overlap, lacking=lacking, chance=chance)
        lead = f"{outcomes.names[outcome]}:" * (len(outcomes.names) > 1)
        observed = outcomes.values[:, outcome], sample.nuisances["outcome"][:, outcome]
        labels = [lead + label for label in labels]
        return arm_contrasts(observed, (member, centring), overlap, effects, (names, labels))

    def _of_doses(self, outcome: int, effects: Floats, names: list[str]) -> list[Comparison]:
        if self.sample.roles["treatment"].labels:
            raise InputError(
                "Scores for arms cannot adjust for regressors. Pass those as controls."
            )
        alone = len(names) == 1 and "regressors" not in self.sample.roles
        return [
            Comparison(**parts, debias=functools.partial(self._dose_weight, dose), alone=alone)
            for dose, parts in enumerate(self.residuals_by_treatment(outcome, effects, names))
        ]

    def _dose_weight(self, dose: int) -> Floats:
        return self._dose_weights[:, dose]

    @cached_property
    def _dose_weights(self) -> Floats:
        """γ = E[W̃W̃′ | X]⁻¹W̃, (n, treatments), by a forest. For one dose that is W̃/v̂."""
        w = np.hstack([self.sample.residuals(role) for role in ("treatment", "regressors")])
        unit, count = w.std(axis=0), len(self.sample.names("treatment"))
        products = (w := w / unit)[:, :, None] * w[:, None, :]
        fitted = self.regress(products.reshape(len(w), -1), "variance").reshape(products.shape)
        usable = full_rank(fitted, np.full(w.shape, 1e6))
        weights = np.linalg.solve(or_identity(fitted, usable), w[:, :, None])
        return np.where(usable[:, None], weights[:, :count, 0] / unit[:count], np.nan)

    def checks(self) -> Iterator[Check]:
        overlap, counted = self.overlap, self.sample.weights > 0
        if overlap.chance is not None and not overlap.decided:
            names = arm_names(overlap, self.sample.names("treatment"))
            for name, chance in zip(names, overlap.chance.T, strict=True):
                yield Check(f"least chance of {name}", chance[counted].min())
        yield from super().checks()

    def unadjusted(self, sample: Sample, contrasts: Sequence[Contrast]) -> Iterator[Row]:
        """The difference in means, or least squares."""
        population, anywhere = self.population, Queries(rows=np.zeros(1, int))
        everyone = UniformWeighting(sample, small_sample=True)
        pooled = everyone.solve(self.moment.equations(sample), anywhere, Context(), errors=True)
        outcomes = sample.roles["outcome"].values.T
        outcomes = outcomes.repeat(len(contrasts) // len(outcomes), 0)
        for contrast, y, estimate, error in zip(
            contrasts, outcomes, pooled.estimate[0], pooled.bounds()[0][0], strict=True
        ):
            if contrast.arms is None:
                yield row("least_squares", contrast.name, estimate, error, population.degrees)
                continue
            shares = np.array([population.average(member) for member in contrast.arms.member])
            baseline, other = contrast.arms.member[:, population.rows] / shares[:, None]
            residual = y[population.rows] - population.average(y)
            judged = population.judge(estimate, error**2, other - baseline, residual)
            yield row("difference_in_means", contrast.name, *judged)
