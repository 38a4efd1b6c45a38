"""Notice a panel that was given as a cross-section."""

from collections.abc import Iterator

import numpy as np

from grf_kernels.arrays import Counts, Flags
from grf_pipeline.runtime.cautions import Caution
from grf_pipeline.strategies.design.checks import Check
from grf_pipeline.tables.panel import MOST_PERIODS
from grf_pipeline.tables.sample import Sample

FEWEST_UNITS, MOST_TRIED = 10, 5


def _is_staggered(units: Counts, periods: Counts, treated: Flags) -> bool:
    """Whether each unit has a row for each of its periods, and stays treated once it starts."""
    order = np.lexsort((periods, units))
    same, later = np.diff(units[order]) == 0, np.diff(periods[order]) != 0
    steps = np.diff(treated[order].astype(int))[same]
    starts = (steps > 0).sum()
    return bool(later[same].all() and steps.min(initial=0) == 0 and starts >= FEWEST_UNITS)


def check_for_panel(sample: Sample) -> Iterator[Check]:
    """The treatment is 0 or 1. Units may be a cluster, a covariate or a control."""
    table, treated = sample.confounders, sample.roles["treatment"].values[:, 0] > 0
    by_unit, by_time = {}, {}
    if sample.cluster is not None:
        by_unit["the cluster"] = sample.cluster.astype(np.int64)
    for name, ranks, count in zip(table.names, table.ranks, table.level_counts, strict=True):
        if FEWEST_UNITS <= count <= len(sample) / 2 and len(by_unit) < MOST_TRIED:
            by_unit[repr(name)] = ranks.astype(np.int64)
        if 2 <= count <= MOST_PERIODS and ranks[treated].min() > ranks.min():
            by_time[repr(name)] = ranks.astype(np.int64)
    for time, periods in list(by_time.items())[:MOST_TRIED]:
        for unit, units in by_unit.items():
            if _is_staggered(units, periods, treated):
                concern = Caution(
                    "looks_like_panel",
                    f"This looks like a panel, with {unit} marking units and {time} periods. A "
                    "causal forest compares the units' levels, and may be far off. For "
                    'difference-in-differences, use PanelForest, or moment = "panel".',
                )
                yield Check("looks like a panel", 1, concern)
                return
