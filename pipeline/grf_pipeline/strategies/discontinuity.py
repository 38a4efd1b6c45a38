"""A treatment that starts, or becomes likelier, where a running variable reaches a cutoff.

The forest sees the rows near the cutoff, weighted by the kernel. Their outcome, treatment and side
come less a line with a kink at the cutoff, so that only the jump is left to explain.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Flags, Floats
from grf_pipeline.learners.blend import Blend
from grf_pipeline.learners.instrumented_blend import InstrumentedBlend
from grf_pipeline.learners.nuisances import NuisancesOn
from grf_pipeline.runtime.cautions import Caution, Warn
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.linear import WEAK_FIRST_STAGE
from grf_pipeline.strategies.design.checks import Check
from grf_pipeline.strategies.design.cutoff import Bandwidths, kernel
from grf_pipeline.strategies.design.overlap import Overlap
from grf_pipeline.strategies.rewritten import Rewritten
from grf_pipeline.strategies.scores.contrast import Contrast
from grf_pipeline.strategies.scores.intervals import SummaryRow
from grf_pipeline.strategies.scores.jumps import Jump, JumpContrast
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.features import numeric_columns
from grf_pipeline.tables.sample import Sample

SUSPICIOUS = 0.01  # a p-value, after allowing for the number of covariates
FEWEST_BINS, MOST_BINS = 8, 200  # of the histogram, within a bandwidth
MOST_CHECKED = 50  # covariates


def _jump(design: dict[str, Any], sample: Sample) -> Jump:
    columns = design["outcome"], design["treatment"]
    return Jump(design["distances"], design["weights"], sample.cluster, *columns)


def _less_kinked_line(values: Floats, distances: Floats, weights: Floats) -> Floats:
    """The residuals of a line that may bend at the cutoff but not jump; 0 without weight."""
    near = np.flatnonzero(weights)
    scaled = distances[near] / abs(distances[near]).max()
    design = np.array([np.ones(len(near)), scaled, scaled.clip(0)])
    weighted, residuals = design * weights[near], np.zeros(len(values))
    sums = np.einsum("ai,bi->ab", weighted, design), np.einsum("ai,i->a", weighted, values[near])
    residuals[near] = values[near] - np.einsum("a,ai->i", np.linalg.solve(*sums), design)
    return residuals


def _fit_sides(values: Floats, above: Flags, near: Sample, nuisances_on: NuisancesOn) -> Floats:
    """(2, n): each side's fit on the covariates, less its mean over the rows of both sides."""
    fits = []
    for side in (~above, above):
        nuisances = nuisances_on(replace(near, sample_weight=near.weights * side))
        fitted = nuisances.regress(Columns(["outcome"], values[:, None]), "outcome")[:, 0]
        fits.append(fitted - np.average(fitted, weights=near.weights))
    return np.array(fits)


def _density_jump(jump: Jump, bandwidths: Bandwidths) -> SummaryRow:
    """McCrary's test: the jump in a fine histogram. Bins hold whole steps of rounded values."""
    reach, counted = max(bandwidths), jump.weights > 0
    near = jump.distances[counted & (abs(jump.distances) < reach)]
    step = np.diff(distinct := np.unique(near)).min()
    width = reach / np.clip(np.sqrt(len(near)), FEWEST_BINS, MOST_BINS)
    width = step * max(1, round(width / step))
    bins = np.arange(-(count := max(3, int(reach / width))), count)
    nudge = step / 1000 if distinct[distinct < 0][-1] < -step / 1000 else 0.0
    places = np.floor((jump.distances[counted] + nudge) / width)
    heights = np.histogram(places, np.append(bins, count) - 0.5, weights=jump.weights[counted])[0]
    histogram = Jump(bins.astype(float) + 0.5, np.ones(len(bins)), None, heights, None)
    return histogram.summary(Bandwidths(count + 0.5, count + 0.5), "", "")


class DiscontinuityStrategy(Rewritten):
    name = "discontinuity"

    @classmethod
    def blend_for(cls, sample: Sample) -> type[Blend]:
        return InstrumentedBlend if "instrument" in sample.roles else Blend

    @classmethod
    def rewrite(
        cls, sample: Sample, moment: Any, nuisances_on: NuisancesOn, warn: Warn
    ) -> tuple[Sample, Overlap, dict[str, Any]]:
        side, distances = moment.side(sample), moment.distances(sample)
        treatment = sample.roles.get("treatment", side)
        sharp = np.array_equal(treatment.values, side.values)
        design: dict[str, Any] = {"distances": distances, "weights": sample.weights}
        design["outcome"] = sample.roles["outcome"].values[:, 0].copy()
        design["treatment"] = None if sharp else treatment.values[:, 0].copy()
        jump, given = _jump(design, sample), moment.bandwidth
        bandwidths = Bandwidths(given, given) if given else jump.choose_bandwidths()
        weights = sample.weights * kernel(distances, max(bandwidths))
        roles = {"outcome": sample.roles["outcome"], "treatment": treatment}
        roles |= {} if sharp else {"instrument": side}
        near = replace(sample, roles=roles, sample_weight=weights)

        def residuals(values: Floats) -> Floats:
            return _less_kinked_line(values, distances, weights)

        columns = {role: residuals(own.values[:, 0]) for role, own in roles.items()}
        effect = jump.summary(bandwidths, "", "").estimate
        unexplained = columns["outcome"] - effect * columns["treatment"]
        if sample.confounders.varies:
            fits = _fit_sides(unexplained, distances >= 0, near, nuisances_on)
            jump = replace(jump, outcome=jump.outcome - np.where(distances < 0, *fits))
            effect = jump.summary(bandwidths, "", "").estimate
            unexplained = residuals(unexplained - fits.mean(axis=0))
        # The wide window shows how the effect varies. Its level is that of the narrow one.
        lever = weights * columns.get("instrument", columns["treatment"])
        moved = (lever * columns["treatment"]).sum()
        if np.isfinite(level := (lever * unexplained).sum() / moved):
            columns["outcome"] = unexplained + (effect - level) * columns["treatment"]
        design["level_error"] = jump.robust_error(bandwidths)  # of which the forest knows nothing
        roles = {role: Columns(roles[role].names, own[:, None]) for role, own in columns.items()}
        zeros = dict.fromkeys(roles, np.zeros((len(sample), 1)))
        overlap = Overlap(np.zeros((len(sample), 1), bool), known=True)
        design |= {"bandwidths": list(bandwidths), "running": sample.names("running")[0]}
        return replace(near, roles=roles, nuisances=zeros), overlap, design

    @cached_property
    def jump(self) -> Jump:
        return _jump(self.design, self.sample)

    @property
    def bandwidths(self) -> Bandwidths:
        return Bandwidths(*self.design["bandwidths"])

    @property
    def calibrates(self) -> bool:  # type: ignore[override]
        return self.jump.treatment is None

    def contrasts_on(self, outcome: int, effects: Floats, names: list[str]) -> Sequence[Contrast]:
        (parts,) = self.residuals_by_treatment(outcome, effects, names)
        side = self.sample.residuals("treatment" if self.calibrates else "instrument")[:, 0]
        debias = side / self.population.average(side * parts["treatment"])
        design: dict[str, Any] = {"jump": self.jump, "bandwidths": self.bandwidths}
        return [JumpContrast(**parts, debias=lambda: debias, **design)]

    def unadjusted(self, sample: Sample, contrasts: Sequence[Contrast]) -> Iterator[SummaryRow]:
        """The headline already ignores the covariates. These show what its bandwidth does."""
        for name, factor in (("half", 0.5), ("double", 2.0)):
            with suppress(InputError):
                bandwidths = Bandwidths(*(factor * own for own in self.bandwidths))
                yield self.jump.summary(bandwidths, f"{name}_bandwidth", contrasts[0].name)

    def _covariate_checks(self) -> Iterator[Check]:
        p_values, jump = dict[str, float](), self.jump
        for name, values in numeric_columns(self.sample.confounders, slice(None)):
            seen = values[np.isfinite(values)]
            own = replace(jump, outcome=values, treatment=None)
            is_running = len(seen) == len(values) and np.ptp(values - jump.distances) < 1e-9
            if len(p_values) < MOST_CHECKED and len(seen) and np.ptp(seen) and not is_running:
                with suppress(InputError):  # it is blank near the cutoff
                    p_values[name] = own.summary(self.bandwidths, "", "").p_value
        for name, p_value in p_values.items():
            concern = Caution(
                "covariate_jump",
                f"The covariate {name} jumps at the cutoff (p = {p_value:.2g}). Either the "
                "sides are not alike, or it was measured after the treatment and must be left out.",
            )
            jumps = p_value * len(p_values) < SUSPICIOUS
            yield Check(f"p-value of a jump in {name}", p_value, concern.only_if(jumps))

    def checks(self) -> Iterator[Check]:
        yield Check("bandwidth", self.bandwidths.estimate)
        near = (self.jump.weights > 0) & (abs(self.jump.distances) < self.bandwidths.estimate)
        yield Check("rows within the bandwidth", near.sum())
        p_value = _density_jump(self.jump, self.bandwidths).p_value
        concern = Caution(
            "density_jump",
            f"The density of {self.design['running']} jumps at the cutoff (p = {p_value:.2g}). If "
            "rows could choose their side, the two sides are not alike.",
        )
        yield Check(
            "p-value of a jump in the density", p_value, concern.only_if(p_value < SUSPICIOUS)
        )
        yield from self._covariate_checks()
        if self.jump.treatment is not None:
            strength = self.jump.strength(self.bandwidths)
            concern = Caution(
                "weak_instrument",
                f"The treatment hardly jumps at the cutoff: its F is {strength:.3g}, below 10. The "
                "interval allows for that, and may be unbounded.",
            )
            yield Check("first-stage F", strength, concern.only_if(strength < WEAK_FIRST_STAGE))
