"""A panel with a staggered, lasting treatment, and trends that are parallel given the covariates.

The forest compares the rows of `Differences.rewritten`. A partitioned table is first regrouped into
blocks of whole units, and its rewritten rows are then sent back.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.learners.nuisances import NuisancesOn
from grf_pipeline.runtime.cautions import Caution, Warn
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.design.checks import Check
from grf_pipeline.strategies.design.panel_blocks import (
    as_first_seen,
    compare_units,
    differences_of,
    tally_left_out,
)
from grf_pipeline.strategies.design.panel_fits import PanelFits
from grf_pipeline.strategies.rewritten import Rewriting, Rewritten
from grf_pipeline.strategies.scores.contrast import Contrast
from grf_pipeline.strategies.scores.differences import (
    Block,
    Differences,
    PanelContrast,
    Wanted,
)
from grf_pipeline.strategies.unconfounded import Unconfounded
from grf_pipeline.tables.panel import Panel
from grf_pipeline.tables.partitions import (
    PartitionedTable,
)
from grf_pipeline.tables.sample import Sample
from grf_pipeline.tables.unit_blocks import Regrouping
from grf_pipeline.tables.whole_table import AnyTable, WholeTable

FEW_TREATED = 10  # clusters


def _warn_of_units(sample: Sample, first_seen: Sample, panel: Panel, warn: Warn) -> None:
    if pair := next(panel.split_units(sample.roles["unit"].labels or []), None):
        message = (
            f"{pair[0]!r} and {pair[1]!r} count as two units. If they are one, spell it alike."
        )
        warn(Caution("unit_spelt_twice", message))
    known = sample.confounders
    changes = (known.ranks != first_seen.confounders.ranks).any(axis=1)
    if changing := np.array(known.names)[changes].tolist():
        warn(
            Caution(
                "covariates_change",
                f"The covariates {changing} change within units, perhaps because of the treatment. "
                "Each unit keeps their values of its first period.",
            )
        )


class PanelStrategy(Rewritten, Unconfounded):
    name = "panel"

    @classmethod
    def rewrite(
        cls, table: AnyTable, moment: Any, nuisances_on: NuisancesOn, context: Context
    ) -> Rewriting:
        panel, never_only = Panel.of(table.core), moment.comparison == "never"
        core = as_first_seen(table.core, panel)
        _warn_of_units(table.core, core, panel, context.warn)
        if len(panel.cohorts) < 2:
            raise InputError("All the units start the treatment together, so none is a comparison.")
        table, varies = table.recoded(core), core.confounders.varies
        fits = PanelFits.of(core, panel, never_only, nuisances_on) if varies else None
        differences = compare_units(table, panel, fits, never_only, context)
        (effect, error, *_), rewritten = differences.overall(), differences.rewritten()
        design: dict[str, Any] = {"left_out": tally_left_out(rewritten, context)}
        if isinstance(table, PartitionedTable):
            keys = "outcome", "sample_weight", "covariates", "controls"
            layer = Regrouping(table, context).returned(rewritten, *keys)
            rewritten = table.with_layer(layer)
        else:
            block = cast(WholeTable, differences.blocks).arrays["block"]
            design |= {"panel": panel.state(), "trends": block.trends, "chances": block.chances}
            rewritten = rewritten.with_layer([{"treatment": core.roles["treatment"].values}])
        roles = {
            "outcome": (core.names("outcome"), effect / 2),
            "treatment": (core.names("treatment"), 0.5),
        }
        level_error = 0.0 if core.covariates.varies else error
        return Rewriting(rewritten, roles, np.full(2, 0.5), design, level_error, differences)

    @cached_property
    def differences(self) -> Differences | None:
        """None for a partitioned table, which keeps its own."""
        if "panel" not in (design := self.design):
            return None
        block = Block(panel := Panel(**design["panel"]), design["trends"], design["chances"])
        wanted = Wanted(panel.cohorts, self.moment.options()["comparison"] == "never")
        return differences_of(
            WholeTable(self.sample, {"block": block}), panel, wanted, self.context
        )

    def contrasts_on(self, outcome: int, effects: Floats, names: list[str]) -> Sequence[Contrast]:
        (plain,) = super().contrasts_on(outcome, effects, names)
        return [PanelContrast(**vars(plain), differences=self.differences)]

    def fitted_checks(self) -> Iterator[Check]:
        counts = self.design["left_out"]
        already, unused = counts["already"], counts["unused"]
        concern = Caution(
            "treated_left_out",
            f"{already:,} unit(s) are treated from their first period on, such as that of data row "
            f"{counts['first_already'] + 1}. Nothing shows their effect, so they are left out.",
        )
        yield Check("units treated from the start", already, concern.only_if(already))
        concern = Caution(
            "treated_left_out",
            f"{unused:,} of {counts['treated']:,} treated rows are left out: no unit is untreated "
            "then, or their own unit is absent in the period before its start.",
        )
        yield Check("treated rows without a comparison", unused, concern.only_if(unused))

    def checks(self) -> Iterator[Check]:
        sample = self.sample
        treated = (sample.roles["treatment"].values[:, 0] > 0) & (sample.weights > 0)
        clusters = len(np.unique(sample.units[treated]))
        concern = Caution(
            "few_clusters",
            f"Only {clusters} unit(s) or cluster(s) are treated, so the intervals are rough.",
        )
        yield Check("treated clusters", clusters, concern.only_if(clusters < FEW_TREATED))
