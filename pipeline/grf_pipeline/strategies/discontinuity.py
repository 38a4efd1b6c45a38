"""A treatment that starts, or becomes likelier, where a running variable reaches a cutoff.

The forest sees the rows near the cutoff, weighted by the kernel. Their outcome, treatment and side
come less a line with a kink at the cutoff, so that only the jump is left to explain.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Flags, Floats
from grf_pipeline.learners.base import Predictor
from grf_pipeline.learners.blend import Blend
from grf_pipeline.learners.instrumented_blend import InstrumentedBlend
from grf_pipeline.learners.nuisances import NuisancesOn, fitted_at
from grf_pipeline.runtime.backend import Carried
from grf_pipeline.runtime.cautions import Caution
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.linear import WEAK_FIRST_STAGE
from grf_pipeline.strategies.design.checks import Check
from grf_pipeline.strategies.design.cutoff import Bandwidths, kernel
from grf_pipeline.strategies.rewritten import Rewriting, Rewritten
from grf_pipeline.strategies.scores.contrast import Contrast
from grf_pipeline.strategies.scores.intervals import SummaryRow
from grf_pipeline.strategies.scores.jumps import Jump, JumpContrast, Steps
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.features import numeric_columns
from grf_pipeline.tables.partitions import Arrays, Partition, add_up
from grf_pipeline.tables.sample import Sample
from grf_pipeline.tables.whole_table import AnyTable

SUSPICIOUS = 0.01  # a p-value, after allowing for the number of covariates
FEWEST_BINS, MOST_BINS = 8, 200  # of the histogram, within a bandwidth
ROLES = "outcome", "treatment", "instrument"  # the last is the side
MOST_CHECKED = 50  # covariates


def _design_columns(partition: Partition, moment: Any) -> Arrays:
    sample = partition.sample
    columns = {"weight": sample.weights, "distance": moment.distances(sample)}
    roles = {"instrument": moment.side(sample)} | sample.roles
    roles.setdefault("treatment", roles["instrument"])
    return {"cutoff": columns | {role: roles[role].values[:, 0].copy() for role in ROLES}}


def _count_strays(partition: Partition) -> int:
    columns = partition.arrays["cutoff"]
    return int((columns["treatment"] != columns["instrument"]).sum())


def _kinked_terms(distances: Floats, reach: float) -> Floats:
    """Those of a line that may bend at the cutoff, but not jump."""
    return np.array([np.ones(len(distances)), distances / reach, (distances / reach).clip(0)])


@dataclass(frozen=True)
class _Lines:
    """Each column's kinked line within the `reach` of the kernel."""

    reach: float
    coefficients: dict[str, Floats]

    @classmethod
    def of(cls, columns: dict[str, Floats], weights: Floats, reach: float) -> "_Lines":
        near = np.flatnonzero(weights := weights * kernel(columns["distance"], reach))
        weighted = (terms := _kinked_terms(columns["distance"][near], reach)) * weights[near]
        loadings = np.einsum(
            "ab,bi->ai", np.linalg.inv(np.einsum("ai,bi->ab", weighted, terms)), weighted
        )
        names = (name for name in (*ROLES, "mean fit") if name in columns)
        return cls(
            reach, {name: np.einsum("ai,i->a", loadings, columns[name][near]) for name in names}
        )

    def residuals(self, columns: dict[str, Floats]) -> dict[str, Floats]:
        """0 out of reach. The outcome's is also less that of any fit on the covariates."""
        distances = columns["distance"]
        terms, near = _kinked_terms(distances, self.reach), abs(distances) < self.reach
        found = {
            name: near * (columns[name] - np.einsum("a,ai->i", line, terms))
            for name, line in self.coefficients.items()
        }
        found["outcome"] -= found.pop("mean fit", 0)
        return found


def _fit_sides(
    values: Floats, above: Flags, near: Sample, nuisances_on: NuisancesOn
) -> list[tuple[Predictor, float]]:
    """Each side's fit on the covariates, and its mean over the rows of both sides."""
    fits = []
    for side in (~above, above):
        nuisances = nuisances_on(replace(near, sample_weight=near.weights * side))
        fit = nuisances.fit(Columns(["outcome"], values[:, None]), "outcome")
        fitted = fitted_at(near, fit, nuisances.context)[:, 0]
        fits.append((fit, float(np.average(fitted, weights=near.weights))))
    return fits


def _with_side_fits(partition: Partition, fits: Carried) -> Arrays:
    columns, (sample, context) = partition.arrays["cutoff"], (partition.sample, partition.context)
    below, above = (fitted_at(sample, fit, context)[:, 0] - mean for fit, mean in fits.value)
    own = np.where(columns["distance"] < 0, below, above)
    return {"cutoff": columns | {"own fit": own, "mean fit": (below + above) / 2}}


def _rewritten_rows(partition: Partition, lines: _Lines, shift: float) -> Arrays:
    columns = partition.arrays["cutoff"]
    roles = lines.residuals(columns)
    roles["outcome"] += shift * roles["treatment"]
    weights = columns["weight"] * kernel(columns["distance"], lines.reach)
    return {role: own[:, None] for role, own in roles.items()} | {"sample_weight": weights}


def _wide_effect(jump: Jump, columns: dict[str, Floats], lines: _Lines) -> float:
    """That which the rows within the lines' reach would show the forest."""
    roles = lines.residuals(columns)
    lever = jump.weights * kernel(jump.distances, lines.reach) * roles["instrument"]
    return float((lever * roles["outcome"]).sum() / (lever * roles["treatment"]).sum())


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
        cls, table: AnyTable, moment: Any, nuisances_on: NuisancesOn, context: Context
    ) -> Rewriting:
        core, table = table.core, table.derive(context, _design_columns, moment)
        in_core = _design_columns(Partition({}, core), moment)["cutoff"]
        distances, sharp = in_core["distance"], not table.total(context, _count_strays, add_up)
        of_core = Jump(distances, core.weights, core.cluster, in_core["outcome"], None)
        steps = Steps.of(distances[core.weights > 0], sharp)
        (jump, columns), given = steps.pool(table, context), moment.bandwidth
        if given:
            bandwidths = Bandwidths(given, given)
        else:
            bandwidths = jump.choose_bandwidths(of_core.sides.pilot(len(table) / len(core)))
        design = {"jump": jump.state(), "bandwidths": list(bandwidths)}
        design |= {
            "running": core.names("running")[0],
            "distances": distances,
            "weights": core.weights,
        }
        effect, reach = jump.summary(bandwidths, "", "").estimate, max(bandwidths)
        adjusted = table
        if core.confounders.varies:
            roles = _Lines.of(columns, jump.weights, reach).residuals(in_core)
            near = replace(core, roles={}, sample_weight=core.weights * kernel(distances, reach))
            unexplained = roles["outcome"] - effect * roles["treatment"]
            fits = _fit_sides(unexplained, distances >= 0, near, nuisances_on)
            adjusted = table.derive(context, _with_side_fits, Carried(fits))
            jump, columns = steps.pool(adjusted, context)
            jump = replace(jump, outcome=jump.outcome - columns["own fit"])
            effect = jump.summary(bandwidths, "", "").estimate
        # The wide window shows how the effect varies. Its level is that of the narrow one.
        lines = _Lines.of(columns, jump.weights, reach)
        shift = np.nan_to_num(effect - _wide_effect(jump, columns, lines), posinf=0, neginf=0)
        table = table.with_layer(adjusted.store(context, _rewritten_rows, lines, shift))
        named = {"treatment": moment.side(core), "instrument": moment.side(core)} | core.roles
        names = {role: (named[role].names, 0.0) for role in ROLES[: 2 if sharp else 3]}
        return Rewriting(table, names, None, design, jump.robust_error(bandwidths), steps)

    @cached_property
    def jump(self) -> Jump:
        """Of all the rows, or of their stand-ins."""
        return Jump(**self.design["jump"])

    @cached_property
    def _jump_of_core(self) -> Jump:
        distances, weights = self.design["distances"], self.design["weights"]
        return Jump(distances, weights, self.sample.cluster, distances, None)

    @property
    def bandwidths(self) -> Bandwidths:
        return Bandwidths(*self.design["bandwidths"])

    @property
    def calibrates(self) -> bool:  # type: ignore[override]
        return self.jump.treatment is None

    def contrasts_on(self, outcome: int, effects: Floats, names: list[str]) -> Sequence[Contrast]:
        (parts,) = self.residuals_by_treatment(outcome, effects, names)
        side, core = (
            "treatment" if self.calibrates else "instrument",
            self.forest.sample.as_observed(),
        )
        moved = self.population.average((core.residuals(side) * core.residuals("treatment"))[:, 0])
        debias = self.sample.residuals(side)[:, 0] / moved
        design: dict[str, Any] = {"jump": self.jump, "bandwidths": self.bandwidths}
        return [JumpContrast(**parts, debias=lambda: debias, **design)]

    def unadjusted(self, sample: Sample, contrasts: Sequence[Contrast]) -> Iterator[SummaryRow]:
        """The headline already ignores the covariates. These show what its bandwidth does."""
        for name, factor in (("half", 0.5), ("double", 2.0)):
            with suppress(InputError):
                bandwidths = Bandwidths(*(factor * own for own in self.bandwidths))
                yield self.jump.summary(bandwidths, f"{name}_bandwidth", contrasts[0].name)

    def _covariate_checks(self) -> Iterator[Check]:
        p_values, jump = dict[str, float](), self._jump_of_core
        for name, values in numeric_columns(self.sample.confounders, slice(None)):
            seen = values[np.isfinite(values)]
            own = replace(jump, outcome=values)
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
        p_value = _density_jump(self._jump_of_core, self.bandwidths).p_value
        concern = Caution(
            "density_jump",
            f"The density of {self.design['running']} jumps at the cutoff (p = {p_value:.2g}). If "
            "rows could choose their side, the two sides are not alike.",
        )
        yield Check(
            "p-value of a jump in the density", p_value, concern.only_if(p_value < SUSPICIOUS)
        )
        yield from self._covariate_checks()

    def fitted_checks(self) -> Iterator[Check]:
        yield Check("bandwidth", self.bandwidths.estimate)
        near = abs(self.jump.distances) < self.bandwidths.estimate
        yield Check("rows within the bandwidth", self.jump.counts[near].sum().round())
        if self.jump.treatment is not None:
            strength = self.jump.strength(self.bandwidths)
            concern = Caution(
                "weak_instrument",
                f"The treatment hardly jumps at the cutoff: its F is {strength:.3g}, below 10. The "
                "interval allows for that, and may be unbounded.",
            )
            yield Check("first-stage F", strength, concern.only_if(strength < WEAK_FIRST_STAGE))
