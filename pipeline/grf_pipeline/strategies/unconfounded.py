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
from grf_pipeline.strategies.design.hidden_panel import check_for_panel
from grf_pipeline.strategies.design.overlap import by_arm
from grf_pipeline.strategies.scores.comparison import Comparison, arm_contrasts
from grf_pipeline.strategies.scores.contrast import Contrast
from grf_pipeline.strategies.scores.intervals import Estimate, SummaryRow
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
        binary = sample.is_discrete("treatment")
        return (np.arange(2), arm_names(self.overlap, names)) if binary else None

    def contrasts_on(self, outcome: int, effects: Floats, names: list[str]) -> Sequence[Contrast]:
        if not (arms := self._arms()):
            return self._of_doses(outcome, effects, names)
        (order, labels), sample, outcomes = arms, self.sample, self.sample.roles["outcome"]
        member = by_arm(sample.roles["treatment"].values)[:, order]
        centring = by_arm(sample.nuisances["treatment"])[:, order]
        off_support, propensity = self.overlap.off_support[:, order], self.overlap.propensity
        assert propensity is not None
        overlap = replace(self.overlap, off_support=off_support, propensity=propensity[:, order])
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
        own, w = (
            np.hstack([sample.residuals(role) for role in ("treatment", "regressors")])
            for sample in (self.forest.sample.as_observed(), self.sample)
        )
        unit, count = own.std(axis=0), len(self.sample.names("treatment"))
        products = (w := w / unit)[:, :, None] * w[:, None, :]
        fitted = self.regress(products.reshape(len(w), -1), "variance").reshape(products.shape)
        usable = full_rank(fitted, np.full(w.shape, 1e6))
        weights = np.linalg.solve(or_identity(fitted, usable), w[:, :, None])
        return np.where(usable[:, None], weights[:, :count, 0] / unit[:count], np.nan)

    def checks(self) -> Iterator[Check]:
        overlap, counted = self.overlap, self.sample.weights > 0
        if overlap.propensity is not None and not overlap.decided:
            names = arm_names(overlap, self.sample.names("treatment"))
            for name, propensity in zip(names, overlap.propensity.T, strict=True):
                yield Check(f"least chance of {name}", propensity[counted].min())
        if self.sample.is_discrete("treatment") and len(self.sample.names("treatment")) == 1:
            yield from check_for_panel(self.sample)
        yield from super().checks()

    def unadjusted(self, sample: Sample, contrasts: Sequence[Contrast]) -> Iterator[SummaryRow]:
        """The difference in means, or least squares."""
        population, anywhere = self.population, Queries(rows=np.zeros(1, int))
        everyone = UniformWeighting(sample, small_sample=True)
        pooled = everyone.solve(self.moment.equations(sample), anywhere, Context(), errors=True)
        outcomes = sample.roles["outcome"].values.T
        outcomes = outcomes.repeat(len(contrasts) // len(outcomes), 0)
        fits = zip(pooled.estimate[0], pooled.bounds()[0][0], strict=True)
        for contrast, y, (estimate, error) in zip(contrasts, outcomes, fits, strict=True):
            if contrast.arms is None:
                yield Estimate(estimate, error, population.degrees).row(
                    "least_squares", contrast.name
                )
                continue
            shares = np.array([population.average(member) for member in contrast.arms.member])
            baseline, other = contrast.arms.member[:, population.rows] / shares[:, None]
            residual = y[population.rows] - population.average(y)
            difference = population.estimate(estimate, error**2, other - baseline, residual)
            yield difference.row("difference_in_means", contrast.name)
