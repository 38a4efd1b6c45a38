"""An estimate with its interval and p-value, as a row of a summary."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit


class SummaryRow(NamedTuple):
    """A row of summary.parquet. The fields are its columns."""

    quantity: str
    term: str
    estimate: float
    std_error: float
    ci_low: float
    ci_high: float
    p_value: float


class Estimate(NamedTuple):
    """A value, and what its interval needs."""

    value: float
    error: float
    degrees: float = np.inf
    stretch: float = 1.0  # of the error, where a few clusters carry much of the estimate

    def row(self, quantity: str, term: str, *, one_sided: bool = False) -> SummaryRow:
        """With a 95% interval and a p-value from t. A one-sided test's alternative is positive."""
        value, error, degrees, stretch = self
        margin = stdtrit(degrees, 0.975) * error * stretch
        with np.errstate(divide="ignore", invalid="ignore"):
            t = 0.0 if value == error == 0 else np.divide(value, error * stretch)
        p_value = stdtr(degrees, -t) if one_sided else 2 * stdtr(degrees, -abs(t))
        return SummaryRow(quantity, term, value, error, value - margin, value + margin, p_value)
