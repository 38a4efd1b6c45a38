"""The usual picture of a cutoff: the outcome's means in bins, and the two lines."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from grf_pipeline.inference.results import Table, figures
from grf_pipeline.strategies.scores.jumps import Jump

BINS = 20  # on each side
SHOWN = 3.0  # bandwidths


@dataclass(frozen=True, repr=False)
class BinnedOutcome(Table):
    """The mean outcome in even bins of the running variable, within three bandwidths of the cutoff.

    Attributes
    ----------
    table : DataFrame
        A row for each bin: its `side`, the mean `value` of the running variable, its `rows` and
        their `mean` outcome.
    lines : DataFrame
        The `value` and the `fitted` outcome at both ends of each `side`'s line.
    axis : str
        The running variable's name.
    label : str
        The outcome's name.

    Examples
    --------
    >>> from grf_pipeline import DiscontinuityForest
    {example covariates}
    {example cutoff}
    >>> result = DiscontinuityForest(cutoff=50, n_estimators=50).fit(None, y, running=score)
    >>> result = result.binned_outcome()
    >>> result.to_frame().columns.tolist()
    ['side', 'value', 'rows', 'mean']
    """

    lines: pd.DataFrame
    axis: str
    label: str

    def plot(self, ax: Any = None) -> Any:
        """Draw a point for each bin, and the line on each side.

        Parameters
        ----------
        {ax}

        Examples
        --------
        >>> result.plot().get_xlabel()
        'score'
        """
        return figures().cutoff(self.table, self.lines, self.axis, self.label, ax=ax)


def bin_outcome(
    jump: Jump, bandwidth: float, cutoff: float, names: tuple[str, str]
) -> BinnedOutcome:
    """`names` are those of the running variable and the outcome."""
    bins, lines = [], []
    for name, sign, side in zip(("below", "above"), (-1, 1), jump.sides.both, strict=True):
        reach = min(SHOWN * bandwidth, side.reaches[-1])
        shown = abs(side.distances) <= reach
        places = np.minimum(abs(side.distances[shown]) / reach * BINS, BINS - 1).astype(int)
        weights = side.weights[shown]
        counts = np.bincount(places, jump.counts[side.rows][shown]).round().astype(int)
        mass, value, mean = (
            np.bincount(places, weights * own)[counts > 0]
            for own in (1, side.distances[shown], side.values[shown])
        )
        columns = {"value": cutoff + value / mass, "rows": counts[counts > 0], "mean": mean / mass}
        bins.append(pd.DataFrame({"side": name} | columns)[::sign])
        span = np.array([0, sign * min(bandwidth, reach)])
        fitted = side.fitted(bandwidth, 1, span)
        lines.append(pd.DataFrame({"side": name, "value": cutoff + span, "fitted": fitted}))
    points, ends = (pd.concat(own, ignore_index=True) for own in (bins, lines))
    return BinnedOutcome(points, ends, *names)
