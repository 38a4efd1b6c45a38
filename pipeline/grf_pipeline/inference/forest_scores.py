"""A fitted causal or instrumental forest's contrasts, and the refits that they need."""

import functools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.backends.base import Backend
from grf_pipeline.errors import InputError
from grf_pipeline.forest.nuisances import NuisanceForests
from grf_pipeline.forest.settings import ForestSettings, resolve
from grf_pipeline.forest.weighting import ForestWeighting
from grf_pipeline.inference.contrast import Contrast, arm_contrasts
from grf_pipeline.moments.base import Moment, variables
from grf_pipeline.moments.multi_arm import MultiArm
from grf_pipeline.solvers.base import standardise
from grf_pipeline.solvers.linear import LinearEquations
from grf_pipeline.solvers.local_fit import full_rank, or_identity
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.sample import Sample

AUXILIARY_TREES = 500


def is_binary(sample: Sample, role: str) -> bool:
    values = sample.roles[role].values
    return values.shape[1] == 1 and bool(np.isin(values, (0, 1)).all())


@dataclass
class ForestScores:
    forest: ForestWeighting
    moment: Moment
    parameters: list[str]
    seed: int
    backend: Backend

    @property
    def sample(self) -> Sample:
        return self.forest.sample

    def _auxiliary(self) -> NuisanceForests:
        """They keep the weights and clusters, and otherwise have the default settings."""
        equalize = self.forest.settings.equalize_cluster_weights
        settings = ForestSettings(
            n_estimators=AUXILIARY_TREES, bag_size=1, equalize_cluster_weights=equalize
        )
        return NuisanceForests(
            self.sample, resolve(settings, self.sample, True), self.seed, self.backend
        )

    @cached_property
    def compliance(self) -> Floats:
        """κ̂: the effect of a single instrument on a single treatment, at each row."""
        w, z = (variables(self.sample, role) for role in ("treatment", "instrument"))
        first_stage = LinearEquations(w, z, self.sample.weights)
        return self._auxiliary().solve(first_stage, "compliance")[:, 0]

    @cached_property
    def _debiasing(self) -> Floats:
        """γ (n, treatments), such that E[γW̃′ | X] is the identity.

        For a binary instrument γ = Z̃/(ẑ(1 − ẑ)κ̂). Otherwise γ = (G′S⁻¹G)⁻¹G′S⁻¹Z̃, with
        G = E[Z̃W̃′ | X] and S = E[Z̃Z̃′ | X] from a forest. For one dose that is W̃/v̂.
        """
        sample = self.sample
        lever = "instrument" if "instrument" in sample.roles else "treatment"
        w, z = (
            np.hstack([sample.residuals(r), sample.residuals("regressors")])
            for r in ("treatment", lever)
        )
        if lever == "instrument" and z.shape[1] == 1 and is_binary(sample, lever):
            chance = sample.nuisances[lever]
            divisor = (chance * (1 - chance)).clip(0) * self.compliance[:, None]
            return z / np.where(abs(divisor) > 1e-12 * w.std(), divisor, np.nan)
        unit, count, square = w.std(axis=0), len(sample.names("treatment")), w.shape == z.shape
        w, z = w / unit, z / z.std(axis=0)
        products = z[:, :, None] * (w if square else np.hstack([w, z]))[:, None, :]
        fitted = self._auxiliary().regress(Columns([], products.reshape(len(z), -1)), "variance")
        cross, second = np.split(fitted.reshape(products.shape), [w.shape[1]], axis=2)
        first_stage = cross if square else np.linalg.pinv(second) @ cross
        explained = first_stage.mT @ cross
        usable = full_rank(explained, np.ones(w.shape))
        weights = np.linalg.solve(or_identity(explained, usable), first_stage.mT @ z[:, :, None])
        return np.where(usable[:, None], weights[:, :count, 0] / unit[:count], np.nan)

    def _arms(self) -> tuple[Floats, Floats, list[str]] | None:
        """Indicators, chances and labels, baseline first, if propensities alone give the scores."""
        sample = self.sample
        treatment, chance = sample.roles["treatment"], sample.nuisances["treatment"]
        if sample.roles.keys() & {"instrument", "regressors"}:
            return None
        if isinstance(self.moment, MultiArm):
            first = self.moment.baseline_arm(treatment)
            order = [first, *(arm for arm in range(len(treatment.names)) if arm != first)]
            return (
                treatment.values[:, order],
                chance[:, order],
                [treatment.names[arm] for arm in order],
            )
        if is_binary(sample, "treatment"):
            labels = [f"{treatment.names[0]} = {value}" for value in (0, 1)]
            return (
                np.hstack([1 - treatment.values, treatment.values]),
                np.hstack([1 - chance, chance]),
                labels,
            )
        return None

    def _doses(self, outcome: Floats, effects: Floats, names: list[str]) -> list[Contrast]:
        sample = self.sample
        if isinstance(self.moment, MultiArm):
            raise InputError(
                "Scores for arms cannot adjust for regressors. Pass those as controls."
            )
        w, z = sample.residuals("treatment"), sample.residuals("instrument")
        residual, lever = outcome - (effects * w).sum(axis=1), None
        if z.shape[1]:
            z = standardise(z)[0]
            root = np.sqrt(self.forest.target_weights)[:, None]
            lever = np.einsum(
                "ia,ak->ik", z, np.linalg.lstsq(z * root, (w - w.mean(axis=0)) * root)[0]
            )
        return [
            Contrast(
                name,
                effects[:, k],
                residual,
                outcome,
                w[:, k],
                functools.partial(lambda k: self._debiasing[:, k], k),
                instrument=None if lever is None else lever[:, k],
                alone=len(names) == 1 and "regressors" not in sample.roles,
            )
            for k, name in enumerate(names)
        ]

    def contrasts(self, estimates: Floats) -> list[Contrast]:
        """From held-out `estimates` (n, parameters)."""
        sample, arms, found = self.sample, self._arms(), []
        outcomes = sample.roles["outcome"]
        columns = np.arange(len(self.parameters)).reshape(len(outcomes.names), -1)
        if getattr(self.moment, "all_coefficients", False):
            columns = columns[:, 1 : 1 + len(sample.names("treatment"))]
        for index, own in enumerate(columns):
            y, fitted = outcomes.values[:, index], sample.nuisances["outcome"][:, index]
            names = [self.parameters[column] for column in own]
            if arms is None:
                found += self._doses(y - fitted, estimates[:, own], names)
            else:
                lead = f"{outcomes.names[index]}:" * (len(columns) > 1)
                found += arm_contrasts(
                    (y, fitted), arms[:2], estimates[:, own], names, [lead + x for x in arms[2]]
                )
        return found
