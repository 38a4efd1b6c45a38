"""A long table laid out by unit and period, with the period in which each unit is first treated."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.sample import Sample

ABSENT = -1  # in place of a row
ALREADY = -1  # the start of a unit that is treated when it is first seen
MOST_PERIODS, MOST_CELLS = 500, 30_000_000


def _unit(sample: Sample, row: int) -> str:
    units = sample.roles["unit"]
    if not units.labels:  # a block of a partitioned table has only their hashes
        return units.names[0]
    return f"{units.names[0]} {units.labels[int(units.values[row, 0])]!r}"


def _period_names(sample: Sample, periods: Floats) -> list[str]:
    return sample.roles["time"].labels or [f"{period:.15g}" for period in periods]


def _lay_out(sample: Sample, periods: Floats) -> Counts:
    """Each unit's row in each period."""
    units, time = sample.roles["unit"].values[:, 0].astype(np.int64), sample.roles["time"]
    places = periods.searchsorted(time.values[:, 0])
    if len(periods) > MOST_PERIODS or (units.max() + 1) * len(periods) > MOST_CELLS:
        raise InputError(
            f"The time {time.names[0]!r} has {len(periods):,} periods, for {units.max() + 1:,} "
            f"units. The limits are {MOST_PERIODS} periods and {MOST_CELLS:,} of both together. "
            "Use longer periods."
        )
    rows = np.full((units.max() + 1, len(periods)), ABSENT)
    rows[units, places] = np.arange(len(units))
    for row in np.flatnonzero(rows[units, places] != np.arange(len(units)))[:1]:
        raise InputError(
            f"The {_unit(sample, row)} is repeated in the period "
            f"{_period_names(sample, periods)[places[row]]}, in data row {row + 1} and "
            f"data row {rows[units[row], places[row]] + 1}. Keep one row for each unit and period."
        )
    return rows


def _find_starts(sample: Sample, rows: Counts, periods: Floats) -> Counts:
    name, treatment = sample.names("treatment")[0], sample.roles["treatment"].values[:, 0]
    if not sample.is_discrete("treatment"):
        raise InputError(
            f"The treatment {name!r} of a panel must be 0 or 1: 1 from the unit's start on."
        )
    seen = rows != ABSENT
    treated = seen & (treatment[rows] > 0)
    starts = np.where(treated.any(axis=1), treated.argmax(axis=1), len(periods))
    relapsed = seen & ~treated & (np.arange(len(periods)) > starts[:, None])
    for unit, period in np.argwhere(relapsed)[:1]:
        row = rows[unit, period]
        raise InputError(
            f"The treatment {name!r} switches off for the {_unit(sample, row)} in the "
            f"period {_period_names(sample, periods)[period]}, in data row {row + 1}. "
            "It must last. Keep it at 1, for the effect of ever having been treated, or drop such "
            "rows."
        )
    starts[starts == seen.argmax(axis=1)] = ALREADY
    return starts


@dataclass(frozen=True)
class Panel:
    rows: Counts  # (units, periods), or ABSENT
    periods: Floats  # their times
    names: list[str]  # of the periods
    starts: Counts  # each unit's first treated period; the number of periods if none; or ALREADY
    outcomes: Floats  # (units, periods), NaN where absent
    weights: Floats  # each unit's: the mean of its rows'

    @classmethod
    def of(cls, sample: Sample, periods: Floats | None = None) -> "Panel":
        """Refuses what is no panel with a lasting treatment. `periods` are a longer table's."""
        periods = np.unique(sample.roles["time"].values) if periods is None else periods
        rows = _lay_out(sample, periods)
        seen, starts = rows != ABSENT, _find_starts(sample, rows, periods)
        outcomes = np.where(seen, sample.roles["outcome"].values[rows, 0], np.nan)
        weights = np.mean(sample.weights[rows], axis=1, where=seen)
        panel = cls(rows, periods, _period_names(sample, periods), starts, outcomes, weights)
        if sample.cluster is not None:
            moved = seen & (sample.cluster[rows] != sample.cluster[panel.first_rows, None])
            for row in rows[moved][:1]:
                raise InputError(
                    f"The {_unit(sample, row)} changes its cluster in data row {row + 1}. Each "
                    "unit must stay in one. Without a cluster, errors are clustered by unit."
                )
        return panel

    @cached_property
    def first_rows(self) -> Counts:
        """Each unit's earliest."""
        return self.rows[np.arange(len(self.rows)), (self.rows != ABSENT).argmax(axis=1)]

    @cached_property
    def cohorts(self) -> Counts:
        """The distinct starts, of which the last may be that of the never treated."""
        return np.unique(self.starts[self.starts != ALREADY])

    @cached_property
    def seldom_changes(self) -> bool:
        """Whether most outcomes are those of the period before, as with a rare event."""
        steps = np.diff(self.outcomes)
        return bool((steps == 0).sum() > np.isfinite(steps).sum() / 2)

    def split_units(self, labels: list[str]) -> Iterator[tuple[str, str]]:
        """Labels that differ only in case, accents or punctuation, and never share a period."""
        first, seen = dict[str, int](), self.rows != ABSENT
        for unit in np.flatnonzero(~seen.all(axis=1)).tolist():
            letters = unicodedata.normalize("NFKD", labels[unit]).casefold()
            other = first.setdefault("".join(filter(str.isalnum, letters)), unit)
            if not (seen[unit] & seen[other]).any() and any(map(str.isalpha, letters)):
                yield labels[other], labels[unit]

    def by_row(self, values: Any) -> Any:
        """From (units, periods), or (units, 1), to the rows of the long table."""
        seen = self.rows != ABSENT
        out = np.empty(seen.sum(), values.dtype)
        out[self.rows[seen]] = np.broadcast_to(values, seen.shape)[seen]
        return out

    def state(self) -> dict[str, Any]:
        keys = "rows", "periods", "names", "starts", "outcomes", "weights"
        return {key: getattr(self, key) for key in keys}
