"""A panel as blocks of whole units. One that a process holds is a single block."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.runtime.backend import Carried
from grf_pipeline.runtime.context import Context
from grf_pipeline.strategies.design.panel_fits import PanelFits
from grf_pipeline.strategies.scores.differences import (
    Block,
    Differences,
    Wanted,
)
from grf_pipeline.strategies.scores.population import Population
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

SUMS_PER_PERIOD = 8  # that an event study keeps of each unit


def as_first_seen(sample: Sample, panel: Panel) -> Sample:
    """With each unit's earliest covariates in all its rows, since treatment may change them."""
    firsts = panel.by_row(panel.first_rows[:, None])
    controls = sample.controls and sample.controls.take(firsts)
    return replace(sample, covariates=sample.covariates.take(firsts), controls=controls)


def _lay_out(block: Partition, periods: Floats, unit_names: list[str]) -> Arrays:
    def codes(hashes: Any) -> Counts:
        return np.unique(hashes.ravel(), return_inverse=True)[1]

    units = Columns(unit_names, codes(block.arrays[LABELS])[:, None].astype(float))
    cluster = codes(block.arrays["keys"]).astype(np.uint32)
    sample = replace(block.sample, roles=block.sample.roles | {"unit": units}, cluster=cluster)
    with renumbering(block.arrays["position"]):
        panel = Panel.of(sample, periods)
    first_seen = as_first_seen(sample, panel)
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
    """A matrix that sums the block's units into the merged ones."""
    units = merged.value.searchsorted(_merged_units(block, most))
    entries = np.ones(len(units)), units, np.arange(len(units) + 1)
    return {"merged": scipy.sparse.csr_array(entries, shape=(len(units), len(merged.value)))}


def differences_of(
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


def compare_units(
    table: AnyTable, panel: Panel, fits: PanelFits | None, never_only: bool, context: Context
) -> Differences:
    """`panel` is that of the table's core."""
    blocks: AnyTable = WholeTable(table.core, {"panel": panel})
    if isinstance(table, PartitionedTable):
        blocks = Regrouping(table, context).blocks()
        blocks = blocks.derive(context, _lay_out, panel.periods, table.core.names("unit"))
    sizes = blocks.total(context, _count_starts, add_up)
    blocks = blocks.derive(context, _apply_fits, Carried(fits), sizes, label="Comparing units")
    return differences_of(blocks, panel, Wanted(np.flatnonzero(sizes), never_only), context)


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


def tally_left_out(rewritten: AnyTable, context: Context) -> dict[str, int]:
    counts, rows = zip(*rewritten.map(context, _left_out), strict=True)
    tallies = dict(zip(("already", "treated", "unused"), add_up(list(counts)), strict=True))
    return tallies | {"first_already": min((row for own in rows for row in own), default=0)}
