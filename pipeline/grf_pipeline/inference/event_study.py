"""A panel's effects by time since the start, with a band and a test of earlier trends."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri, stdtrit

from grf_kernels.arrays import Floats
from grf_pipeline.inference.results import Curve, Estimates, figures
from grf_pipeline.strategies.scores.differences import Differences, after_start
from grf_pipeline.strategies.scores.intervals import SummaryRow

DRAWS = 20_000


@dataclass(frozen=True, repr=False)
class EventStudy(Curve):
    """The effect on the treated by the time since their start. Before it, there should be none.

    Attributes
    ----------
    table : DataFrame
        As in `Curve`. The `value` is the time since the start. For dates, and for uneven steps,
        it counts periods. Each cohort's last untreated period is the reference, and has no row.
        `band_low` and `band_high` hold all the true values at once, 95% of the time.
    axis : str
        What the values are.
    label : str
        What the estimates are.
    earlier_trends : Estimates
        The test that all effects before the start are 0: their largest t, and its `p_value`.
        It has no row if no cohort has two untreated periods.

    Examples
    --------
    >>> from grf_pipeline import PanelForest
    {example panel}
    >>> forest = PanelForest(n_estimators=50).fit(None, y, treatment=treated, unit=unit, time=year)
    >>> result = forest.event_study()
    >>> result.to_frame().set_index("value").estimate.round().abs().to_dict()
    {-3.0: 0.0, -2.0: 0.0, 0.0: 2.0, 1.0: 2.0}
    >>> result.earlier_trends.p_value > 0.01
    True
    """

    earlier_trends: Estimates

    def plot(self, ax: Any = None) -> Any:
        """Draw each estimate with its interval, and the simultaneous band behind it.

        Parameters
        ----------
        {ax}

        Examples
        --------
        >>> result.plot().get_xlabel()
        'time since the start'
        """
        return figures().event_study(self.table, self.axis, self.label, ax=ax)


def _largest(covariance: Floats, seed: int) -> Floats:
    """Draws of the largest |z| among estimates that have this covariance."""
    errors = np.sqrt(np.diag(covariance)) + 1e-150
    values, vectors = np.linalg.eigh(covariance / np.outer(errors, errors))
    noise = np.random.default_rng(seed).standard_normal((DRAWS, len(values)))
    return abs(noise @ (vectors * np.sqrt(values.clip(0))).T).max(axis=1)


def event_study(differences: Differences, term: str, seed: int) -> EventStudy:
    periods, axis = differences.calendar.periods, "time since the start"
    if not np.allclose(steps := np.diff(periods), steps[0]):  # such as 202012 and 202101
        periods, axis = np.arange(len(periods), dtype=float), "periods since the start"
    found = differences.averages(lambda start, period: round(periods[period] - periods[start], 9))
    estimates, times = [own.estimate for own in found.values()], np.array(list(found))
    rows = [estimate.row("event", term) for estimate in estimates]
    influences = np.column_stack([own.influence for own in found.values()])
    covariance, early = differences.units.covariance(influences), np.flatnonzero(times < 0)
    level = ndtr(max(np.quantile(_largest(covariance, seed), 0.95), ndtri(0.975)))
    margins = np.array([stdtrit(own.degrees, level) * own.error * own.stretch for own in estimates])
    tests = []
    if len(early):
        first = min((rows[position] for position in early), key=lambda row: row.p_value)
        draws = _largest(covariance[np.ix_(early, early)], seed)
        p_value = max(np.mean(draws >= -ndtri(first.p_value / 2)), first.p_value)
        statistic = abs(first.estimate) / (first.std_error or np.inf)
        tests.append(SummaryRow("earlier_trends", term, statistic, np.nan, np.nan, np.nan, p_value))
    table = Curve.of(times, rows, "", "").table
    table = table.assign(
        band_low=table["estimate"] - margins, band_high=table["estimate"] + margins
    )
    return EventStudy(table, axis, "effect on the treated", Estimates.of(tests))


def by_cohort(differences: Differences, parameter: str) -> Estimates:
    """Each cohort's average over its treated periods."""
    found = differences.averages(
        lambda start, period: start if after_start(start, period) else None
    )
    names = differences.calendar.names
    rows = (own.estimate.row("att", f"cohort = {names[start]}") for start, own in found.items())
    return Estimates.of(rows).grouped((parameter, {"cohort": str(names[k])}) for k in found)
