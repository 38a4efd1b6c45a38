"""A panel with a staggered, lasting treatment, and trends that are parallel given the covariates.

The forest compares the rows of `Differences.rewritten`. A partitioned table is first regrouped into
blocks of whole units, and its rewritten rows are then sent back.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.learners.nuisances import NuisancesOn
from grf_pipeline.runtime.backend import Carried
from grf_pipeline.runtime.cautions import Caution, Warn
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.design.checks import Check
from grf_pipeline.strategies.design.panel_fits import PanelFits
from grf_pipeline.strategies.rewritten import Rewriting, Rewritten
from grf_pipeline.strategies.scores.contrast import Contrast
from grf_pipeline.strategies.scores.differences import (
    Block,
    Differences,
    PanelContrast,
    Wanted,
    merging,
)
from grf_pipeline.strategies.scores.population import Population
from grf_pipeline.strategies.unconfounded import Unconfounded
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.panel import ALREADY, Panel
from grf_pipeline.tables.partitions import (
    LABELS,
    Arrays,
    Partition,
    PartitionedTable,
    add_up,
    renumbering,
)
from grf_pipeline.tables.pooling import count_units
from grf_pipeline.tables.sample import Sample
from grf_pipeline.tables.unit_blocks import Regrouping
from grf_pipeline.tables.whole_table import AnyTable, WholeTable

FEW_TREATED = 10  # clusters
SUMS_PER_PERIOD = 8  # that an event study keeps of each unit


def _as_first_seen(sample: Sample, panel: Panel) -> Sample:
    """With each unit's earliest covariates in all its rows, since treatment may change them."""
    firsts = panel.by_row(panel.first_rows[:, None])
    controls = sample.controls and sample.controls.take(firsts)
    return replace(sample, covariates=sample.covariates.take(firsts), controls=controls)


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


def _lay_out(block: Partition, periods: Floats, unit_names: list[str]) -> Arrays:
    def codes(hashes: Any) -> Counts:
        return np.unique(hashes.ravel(), return_inverse=True)[1]

    sample, units = (
        block.sample,
        Columns(unit_names, codes(block.arrays[LABELS])[:, None].astype(float)),
    )
    sample = replace(
        sample,
        roles=sample.roles | {"unit": units},
        cluster=codes(block.arrays["keys"]).astype(np.uint32),
    )
    with renumbering(block.arrays["position"]):
        panel = Panel.of(sample, periods)
    first_seen = _as_first_seen(sample, panel)
    controls = {"controls": first_seen.controls.ranks} if first_seen.controls else {}
    return {"panel": panel, "covariates": first_seen.covariates.ranks, **controls}


def _count_starts(block: Partition) -> Counts:
    panel = block.arrays["panel"]
    return np.bincount(panel.starts[panel.starts != ALREADY], minlength=len(panel.periods) + 1)


def _apply_fits(block: Partition, fits: Carried, sizes: Counts) -> Arrays:
    sample, panel, context = block.sample, block.arrays["panel"], block.context
    if fits.value is None:
        return {"block": Block(panel, None, None)}
    trends = fits.value.trends_of(sample, panel, context)
    return {"block": Block(panel, trends, fits.value.chances_of(sample, panel, sizes, context))}


def _merged_units(block: Partition, most: int) -> Any:
    return block.arrays["keys"][block.arrays["panel"].first_rows] % np.uint64(most)


def _distinct_units(block: Partition, most: int) -> Any:
    return np.unique(_merged_units(block, most))


def _union(parts: list[Any]) -> Any:
    return np.unique(np.concatenate(parts))


def _merge_units(block: Partition, most: int, merged: Carried) -> Arrays:
    units = merged.value.searchsorted(_merged_units(block, most))
    return {"merged": merging(units, len(merged.value))}


def _differences(
    blocks: AnyTable, calendar: Panel, wanted: Wanted, context: Context
) -> Differences:
    if isinstance(blocks, WholeTable):
        clusters = blocks.core.units[calendar.first_rows]
    else:
        most = count_units(blocks.core, SUMS_PER_PERIOD * len(calendar.periods))
        clusters = blocks.total(context, _distinct_units, _union, most)
        blocks = blocks.derive(context, _merge_units, most, Carried(clusters))
    units = Population.of(np.ones(len(clusters)), clusters)
    return Differences(blocks, calendar, wanted, units, context)


def _left_out(block: Partition) -> tuple[list[int], list[int]]:
    """Counts of the units treated from the start, the treated rows, and those of them not compared.

    Then the first row of such a unit, if there is one.
    """
    panel, arrays = block.arrays["panel"], block.arrays
    already = panel.starts == ALREADY
    counted = panel.by_row((~already & (panel.weights > 0))[:, None])
    treated = counted & (block.sample.roles["treatment"].values[:, 0] > 0)
    counts = already.sum(), treated.sum(), (treated & (arrays["sample_weight"] == 0)).sum()
    rows = arrays.get("position", np.arange(len(treated)))[panel.first_rows[already]]
    return list(map(int, counts)), np.sort(rows)[:1].tolist()


def _tally(rewritten: AnyTable, context: Context) -> dict[str, int]:
    counts, rows = zip(*rewritten.map(context, _left_out), strict=True)
    tallies = dict(zip(("already", "treated", "unused"), add_up(list(counts)), strict=True))
    return tallies | {"first_already": min((row for own in rows for row in own), default=0)}


class PanelStrategy(Rewritten, Unconfounded):
    name = "panel"

    @classmethod
    def rewrite(
        cls, table: AnyTable, moment: Any, nuisances_on: NuisancesOn, context: Context
    ) -> Rewriting:
        panel, never_only = Panel.of(table.core), moment.comparison == "never"
        core = _as_first_seen(table.core, panel)
        _warn_of_units(table.core, core, panel, context.warn)
        if len(panel.cohorts) < 2:
            raise InputError("All the units start the treatment together, so none is a comparison.")
        blocks: AnyTable = WholeTable(core, {"panel": panel})
        if isinstance(table, PartitionedTable):
            blocks = Regrouping(table, context).blocks()
            blocks = blocks.derive(context, _lay_out, panel.periods, core.names("unit"))
        varies, sizes = core.confounders.varies, blocks.total(context, _count_starts, add_up)
        fits = PanelFits.of(core, panel, never_only, nuisances_on) if varies else None
        blocks = blocks.derive(
            context, _apply_fits, Carried(fits), sizes, label="Applying the fits"
        )
        wanted = Wanted(np.flatnonzero(sizes), never_only)
        differences = _differences(blocks, panel, wanted, context)
        (effect, error, *_), rewritten = differences.overall(), differences.rewritten()
        design: dict[str, Any] = {"left_out": _tally(rewritten, context)}
        if isinstance(table, PartitionedTable):
            keys = "outcome", "sample_weight", "covariates", "controls"
            layer = Regrouping(table, context).returned(rewritten, *keys)
            rewritten = table.with_layer(layer).recoded(core)
        else:
            block = blocks.arrays["block"]  # type: ignore[union-attr]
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
        return _differences(WholeTable(self.sample, {"block": block}), panel, wanted, self.context)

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
