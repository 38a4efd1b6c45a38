"""A treatment that starts, or becomes likelier, where a running variable reaches a cutoff."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.learners.blend import Blend
from grf_pipeline.learners.instrumented_blend import InstrumentedBlend
from grf_pipeline.learners.nuisances import NuisancesOn
from grf_pipeline.runtime.cautions import Caution
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.linear import WEAK_FIRST_STAGE
from grf_pipeline.strategies.design.checks import Check
from grf_pipeline.strategies.design.cutoff import Bandwidths, Sides
from grf_pipeline.strategies.design.cutoff_rows import (
    ROLES,
    PooledRows,
    design_columns,
    rewrite_rows,
    roles_at_cutoff,
)
from grf_pipeline.strategies.rewritten import Rewriting, Rewritten
from grf_pipeline.strategies.scores.contrast import Contrast
from grf_pipeline.strategies.scores.intervals import SummaryRow
from grf_pipeline.strategies.scores.jumps import Jump, JumpContrast
from grf_pipeline.tables.features import numeric_columns
from grf_pipeline.tables.sample import Sample
from grf_pipeline.tables.whole_table import AnyTable

SUSPICIOUS = 0.01  # a p-value, after allowing for the number of covariates
FEWEST_BINS, MOST_BINS = 8, 200  # of the histogram, within a bandwidth
MOST_CHECKED = 50  # covariates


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
        core, table = table.core, table.derive(context, design_columns, moment)
        pooled = PooledRows.of(table, moment, context)
        distances, bandwidths = pooled.in_core["distance"], Bandwidths(*[moment.bandwidth] * 2)
        if not moment.bandwidth:
            pilot = Sides.of(distances, core.weights, None, distances).pilot(len(table) / len(core))
            bandwidths = pooled.jump.choose_bandwidths(pilot)
        layer, level_error = rewrite_rows(table, pooled, bandwidths, nuisances_on, context)
        design = {
            "jump": pooled.jump.state(),
            "bandwidths": list(bandwidths),
            "running": core.names("running")[0],
            "distances": distances,
            "weights": core.weights,
        }
        named = roles_at_cutoff(core, moment)
        roles = {role: (named[role].names, 0.0) for role in ROLES[: 2 if pooled.steps.sharp else 3]}
        return Rewriting(table.with_layer(layer), roles, None, design, level_error, pooled.steps)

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
        side = "treatment" if self.calibrates else "instrument"
        core = self.forest.sample.as_observed()  # a partition's scores take its scale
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
