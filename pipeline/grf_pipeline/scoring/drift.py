"""How some rows differ from earlier ones, of which only a profile is kept."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from grf_kernels.arrays import Floats
from grf_pipeline.runtime.cautions import Caution
from grf_pipeline.runtime.checkpoints import State
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.kinds import UNSEEN

CUTS, MOST_LEVELS = 50, 200
MOST_PROFILED = 100_000  # rows
MOST_NAMED = 10  # in the warning
# A change is drift if it passes both its bar here and what chance gives about once in 1,000.
BARS = {"values": 0.1, "blanks": 0.05, "unseen levels": 0.01, "mean estimate": 0.25}
CHANCE_IN_MEAN, CHANCE_IN_RANGE = 3.3, 2.3  # the normal quantile, and that of Kuiper's statistic


def _bins(profile: State, covariates: Covariates, column: int, values: Floats) -> Floats:
    """Counts of the filled values: between the profile's cuts, or by level with the rest last."""
    if "cuts" in profile:
        seen = np.sort(values[~np.isnan(values)])
        return np.diff(seen.searchsorted(profile["cuts"], "right"), prepend=0.0, append=len(seen))
    bins = {label: number for number, label in enumerate(profile["levels"])}
    by_code = np.array([bins.get(label, len(bins)) for label in covariates.labels[column]], int)
    found = by_code[values[values > 0].astype(int) - 1]
    return np.bincount(found, minlength=len(bins) + 1).astype(float)


def spaced_rows(covariates: Covariates) -> slice:
    return slice(None, None, -(-covariates.ranks.shape[1] // MOST_PROFILED))


def profile_of(covariates: Covariates) -> State:
    """Of the rows that `covariates` holds, as plain values."""
    profiles, rows = {}, spaced_rows(covariates)
    for column, name in enumerate(covariates.names):
        values, own = covariates.column(column, rows), dict[str, Any]()
        if covariates.is_category[column]:
            codes = covariates.commonest(column)[: min(MOST_LEVELS, len(covariates.labels[column]))]
            own["levels"] = [covariates.show(column, code) for code in codes]
        else:
            seen = np.sort(values[np.isfinite(values)])
            own["cuts"] = np.unique(seen[:: max(1, len(seen) // CUTS)]).tolist()
        counts = _bins(own, covariates, column, values).tolist()
        profiles[name] = own | {"counts": counts, "rows": len(values)}
    return profiles


def moments_of(estimates: Floats) -> list[list[float]]:
    """For each parameter: how many rows have an estimate, their mean and standard deviation."""
    return pd.DataFrame(estimates).agg(["count", "mean", "std"]).fillna(0).T.to_numpy().tolist()


class Change(NamedTuple):
    """A row of the drift table."""

    name: str
    measure: str
    before: float
    now: float
    change: float
    drifted: bool


def _of_share(name: str, measure: str, counts: Any, rows: Any) -> Change:
    (before, now), pooled = np.divide(counts, rows), sum(counts) / sum(rows)
    chance = CHANCE_IN_MEAN * np.sqrt(pooled * (1 - pooled) * (1 / rows[0] + 1 / rows[1]))
    change = abs(now - before)
    return Change(name, measure, before, now, change, change > max(BARS[measure], chance))


def _of_values(name: str, before: Floats, now: Floats, ordered: bool) -> Change:
    """The most by which the share of any range, or of any set of levels, has changed."""
    gaps = now / now.sum() - before / before.sum()
    noise = np.sqrt(1 / before.sum() + 1 / now.sum())
    change, chance = np.ptp(np.cumsum(gaps)), CHANCE_IN_RANGE * noise
    if not ordered:
        expected = np.sqrt((before + now) / (before + now).sum() / (2 * np.pi)).sum()
        change, chance = abs(gaps).sum() / 2, (expected + CHANCE_IN_MEAN / 2) * noise
    return Change(name, "values", np.nan, np.nan, change, change > max(BARS["values"], chance))


def estimate_change(name: str, before: list[float], now: list[float]) -> Change:
    """From `moments_of` each. The change is in standard deviations."""
    counts, means, spreads = np.array([before, now]).T
    change = abs(means[1] - means[0]) / (spreads.max() + 1e-9 * abs(means).max() or 1)
    bar = max(BARS["mean estimate"], CHANCE_IN_MEAN * np.sqrt((1 / counts.clip(1e-9)).sum()))
    return Change(name, "mean estimate", means[0], means[1], change, change > bar)


class Watch:
    """Counts rows, a batch at a time, for the covariates that the profile has as the same kind."""

    def __init__(self, profile: State, covariates: Covariates) -> None:
        self._covariates, self._rows = covariates, 0
        self._profiles = {
            column: profile[name]
            for column, name in enumerate(covariates.names)
            if name in profile and ("levels" in profile[name]) == covariates.is_category[column]
        }
        self._counts = {j: np.zeros(len(own["counts"])) for j, own in self._profiles.items()}
        self._unseen = dict.fromkeys(self._profiles.keys() & covariates.categorical, 0)

    def add(self, points: Floats) -> "Watch":
        self._rows += len(points)
        for column, profile in self._profiles.items():
            self._counts[column] += _bins(profile, self._covariates, column, points[:, column])
        for column in self._unseen:
            self._unseen[column] += int((points[:, column] == UNSEEN).sum())
        return self

    def changes(self) -> Iterator[Change]:
        for column, profile in self._profiles.items():
            name, before = self._covariates.names[column], np.array(profile["counts"])
            now, rows = self._counts[column], (profile["rows"], self._rows)
            if before.any() and now.any():
                yield _of_values(name, before, now, "cuts" in profile)
            unseen = self._unseen.get(column, 0)
            blanks = rows[0] - before.sum(), rows[1] - now.sum() - unseen
            yield _of_share(name, "blanks", blanks, rows)
            if column in self._unseen:
                yield _of_share(name, "unseen levels", (0, unseen), rows)


def drift_table(changes: list[Change]) -> pd.DataFrame:
    """What has drifted comes first."""
    types = {"name": "str", "measure": "str", "drifted": bool}
    table = pd.DataFrame(changes, columns=list(Change._fields)).astype(types)
    return table.sort_values(["drifted", "change"], ascending=False, ignore_index=True)


def drift_caution(table: pd.DataFrame, earlier: str) -> Caution | None:
    def describe(row: Any) -> str:
        if row.measure == "values":
            return f"the values of {row.name!r} ({row.change:.0%} of the rows have moved)"
        form = ".3g" if row.measure == "mean estimate" else ".1%"
        return f"the {row.measure} of {row.name!r} (from {row.before:{form}} to {row.now:{form}})"

    named = list(map(describe, table[table["drifted"]].itertuples()))
    listed = "; ".join(named[:MOST_NAMED]) + "; and more" * (len(named) > MOST_NAMED)
    return Caution("drift", f"Drifted since {earlier}: {listed}.").only_if(named)
