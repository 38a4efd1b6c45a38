"""A fitted causal or instrumental forest's contrasts, and the refits that they need."""

import functools
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.backends.base import Backend
from grf_pipeline.errors import InputError
from grf_pipeline.forest.guards import Guards
from grf_pipeline.forest.nuisances import NuisanceForests
from grf_pipeline.forest.overlap import (
    Overlap,
    assigned_role,
    by_arm,
    find_overlap,
    find_strata,
    is_discrete,
)
from grf_pipeline.forest.settings import ForestSettings, resolve
from grf_pipeline.forest.weighting import ForestWeighting
from grf_pipeline.inference.contrast import Complied, Contrast, arm_contrasts
from grf_pipeline.inference.instruments import Instrument
from grf_pipeline.inference.population import Population
from grf_pipeline.moments.base import Moment, variables
from grf_pipeline.solvers.linear import WEAK_FIRST_STAGE, LinearEquations
from grf_pipeline.solvers.local_fit import full_rank, or_identity
from grf_pipeline.tables.chances import contradiction
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries

AUXILIARY_TREES = 500
COMPLIANCE_GROUPS = 5, 20  # the fewest and the most in which the first stage must hold


@dataclass
class ForestScores:
    forest: ForestWeighting
    moment: Moment
    guards: Guards | None  # a model of format 1 or 2 has none
    parameters: list[str]
    seed: int
    backend: Backend

    def _auxiliary(self) -> NuisanceForests:
        """They keep the weights and clusters, and otherwise have the default settings."""
        sample, equalize = self.forest.sample, self.forest.settings.equalize_cluster_weights
        settings = ForestSettings(
            n_estimators=AUXILIARY_TREES, bag_size=1, equalize_cluster_weights=equalize
        )
        return NuisanceForests(sample, resolve(settings, sample, True), self.seed, self.backend)

    @cached_property
    def _design(self) -> tuple[Overlap, Sample]:
        sample = self.forest.sample
        if self.guards:
            return self.guards.overlap, sample.as_observed()
        varying = {role for role, own in sample.nuisances.items() if np.ptp(own, axis=0).any()}
        return find_overlap(self._auxiliary(), sample, varying, find_strata(sample, varying))

    @property
    def overlap(self) -> Overlap:
        return self._design[0]

    @property
    def sample(self) -> Sample:
        return self._design[1]

    @cached_property
    def population(self) -> Population:
        everyone = Population.of(self.forest.target_weights, self.sample.cluster)
        return replace(everyone, inflation=self.overlap.inflation)

    def _regress(self, columns: Floats, stage: str) -> Floats:
        return self._auxiliary().regress(Columns([], columns), stage)

    @cached_property
    def _dose_weights(self) -> Floats:
        """γ = E[W̃W̃′ | X]⁻¹W̃, (n, treatments), by a forest. For one dose that is W̃/v̂."""
        w = np.hstack([self.sample.residuals(role) for role in ("treatment", "regressors")])
        unit, count = w.std(axis=0), len(self.sample.names("treatment"))
        products = (w := w / unit)[:, :, None] * w[:, None, :]
        fitted = self._regress(products.reshape(len(w), -1), "variance").reshape(products.shape)
        usable = full_rank(fitted, np.full(w.shape, 1e6))
        weights = np.linalg.solve(or_identity(fitted, usable), w[:, :, None])
        return np.where(usable[:, None], weights[:, :count, 0] / unit[:count], np.nan)

    @cached_property
    def _robust_scores(self) -> Floats:
        """Those of the instrument's effect on the outcome and on the treatment, then γ: (3, n)."""
        sample, roles = self.sample, ("outcome", "treatment")
        z, everyone = variables(sample, "instrument"), Queries(rows=np.arange(len(sample)))
        reduced = LinearEquations(variables(sample, *roles), z, sample.weights)
        local = self.forest.first(AUXILIARY_TREES).solve(reduced, everyone, False, self.backend, "")
        arms, found = (by_arm(z.values), by_arm(sample.nuisances["instrument"])), []
        for role, effect in zip(roles, local.estimate.T, strict=True):
            effect = np.nan_to_num(effect, nan=np.nanmean(effect))[:, None]
            own = sample.roles[role].values[:, 0], sample.nuisances[role][:, 0]
            found += arm_contrasts(own, arms, self.overlap, effect, ([role], ["0", "1"]))
        return np.array([found[0].scores, found[1].scores, found[0].debias()])

    def instrument(self, treatment: int) -> Instrument:
        sample, found = self.sample, Instrument.of(self.sample, treatment)
        binary = all(is_discrete(sample, role) for role in ("treatment", "instrument"))
        if binary and "regressors" not in sample.roles:
            return replace(found, robust=lambda: self._robust_scores)
        return found

    @cached_property
    def _everyones_weights(self) -> Floats:
        """γ that divides by the compliance, which is its mean in groups ranked by a forest."""
        inside, everyone = self.population.tilt(~self.overlap.outside), np.arange(len(self.sample))
        ratio = self.instrument(0).ratio(inside, everyone)
        first, remedy = np.nan_to_num(ratio.denominator), "Leave the target out, for the compliers."
        if not ratio.alone:
            raise InputError(f"The average over everyone needs a single treatment. {remedy}")
        ranked = self._regress(first[:, None], "compliance")[inside.rows, 0]
        strength = np.prod(inside.mean(first)[:2] ** np.array([2.0, -2.0]))
        count = int(np.clip(strength / (5 * WEAK_FIRST_STAGE), *COMPLIANCE_GROUPS))
        compliance = np.full(len(first), np.nan)
        for positions in np.array_split(np.argsort(ranked, kind="stable"), count):
            found = inside.take(positions).mean(first)
            if not found.estimate**2 >= WEAK_FIRST_STAGE * found.error**2:
                raise InputError(
                    f"The instrument shows no clear effect on the treatment in {len(positions):,} "
                    f"rows, so the average over everyone is not identified. {remedy}"
                )
            compliance[inside.rows[positions]] = found.estimate
        return ratio.lever / compliance

    def _arm_order(self) -> tuple[Counts, list[str]] | None:
        """The arms' columns and labels, baseline first, if propensities alone give the scores."""
        sample, treatment = self.sample, self.sample.roles["treatment"]
        if sample.roles.keys() & {"instrument", "regressors"}:
            return None
        if (baseline := self.moment.baseline_of(sample)) is not None:
            order = np.argsort([name != baseline for name in treatment.names], kind="stable")
            return order, [treatment.names[arm] for arm in order]
        if is_discrete(sample, "treatment"):
            return np.arange(2), [f"{treatment.names[0]} = {value}" for value in (0, 1)]
        return None

    def _of_arms(self, index: int, effects: Floats, names: list[str]) -> list[Contrast]:
        sample, overlap, outcomes = self.sample, self.overlap, self.sample.roles["outcome"]
        order, labels = self._arm_order() or (np.arange(0), [])
        assert overlap.chance is not None
        member, centring = (
            by_arm(own)[:, order]
            for own in (sample.roles["treatment"].values, sample.nuisances["treatment"])
        )
        overlap = replace(
            overlap, lacking=overlap.lacking[:, order], chance=overlap.chance[:, order]
        )
        lead = f"{outcomes.names[index]}:" * (len(outcomes.names) > 1)
        outcome = outcomes.values[:, index], sample.nuisances["outcome"][:, index]
        labels = [lead + label for label in labels]
        return arm_contrasts(outcome, (member, centring), overlap, effects, (names, labels))

    def _of_doses(self, index: int, effects: Floats, names: list[str]) -> list[Contrast]:
        sample, found = self.sample, list[Contrast]()
        if sample.roles["treatment"].labels:
            raise InputError(
                "Scores for arms cannot adjust for regressors. Pass those as controls."
            )
        outcome, w = sample.residuals("outcome")[:, index], sample.residuals("treatment")
        residual = outcome - (effects * w).sum(axis=1)
        for k, name in enumerate(names):
            columns = name, effects[:, k], residual, outcome, w[:, k]
            design = sample.roles["treatment"].values[:, k], self.overlap
            if "instrument" in sample.roles:
                more = {"instrument": self.instrument(k), "everyone": self.population}
                found.append(Complied(*columns, lambda: self._everyones_weights, *design, **more))  # type: ignore[arg-type]
            else:
                weights = functools.partial(lambda k: self._dose_weights[:, k], k)
                alone = len(names) == 1 and "regressors" not in sample.roles
                found.append(Contrast(*columns, weights, *design, alone=alone))
        return found

    def contrasts(self, estimates: Floats) -> list[Contrast]:
        """From held-out `estimates` (n, parameters)."""
        sample, role, found = self.sample, assigned_role(self.sample), []
        if self.overlap.known and (fault := contradiction(sample, role)):
            raise InputError(f"{fault} An average needs the true chances. Correct or remove it.")
        build = self._of_arms if self._arm_order() else self._of_doses
        limits = self.moment.largest_effects(sample)
        for index, own in enumerate(self.moment.effect_columns(sample, len(self.parameters))):
            largest = limits[index] if is_discrete(sample, "treatment") else np.inf
            contrasts = build(index, estimates[:, own], [self.parameters[k] for k in own])
            found += [replace(contrast, largest=largest) for contrast in contrasts]
        return found
